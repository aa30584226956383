//! Queues webhooks in the commit of the change that they report, so that a crash cannot part the two.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::watch;

use crate::fleet::record::VmRecord;
use crate::host::settings::Reloadable;
use crate::host::{self, digest::Digest, facts};
use crate::model::retention::Due;
use crate::model::{AccessConfig, Delivery, Depth, Name, Restore, Result, Timestamp, Topic, text};
use crate::store::{SnapshotRecord, Transaction};

pub struct Message {
    pub topic: Topic,
    pub namespace: Name,
    /// Tells this occasion from every other of its topic. The message's id is made from it.
    pub occasion: String,
    /// The payload. It is sent as it is, so it must hold no secret.
    pub data: Value,
}

impl Message {
    /// Adds the fields that name the VM to `data`.
    fn about(vm: &VmRecord, topic: Topic, occasion: String, mut data: Value) -> Self {
        data["vm"] = json!(vm.name);
        data["vm_id"] = json!(vm.id);
        data["namespace"] = json!(vm.namespace);
        Self { topic, namespace: vm.namespace.clone(), occasion, data }
    }

    pub fn snapshot_created(vm: &VmRecord, snapshot: &SnapshotRecord) -> Self {
        let data = json!({
            "snapshot": snapshot.id,
            "depth": snapshot.depth,
            "cause": snapshot.cause,
            "written_bytes": snapshot.written_bytes,
        });
        Self::about(vm, Topic::SnapshotCreated, snapshot.id.to_string(), data)
    }

    /// Checks hold the guest's own text, so only their outcome is sent.
    pub fn restored(vm: &VmRecord, restore: &Restore) -> Self {
        let data = json!({
            "snapshot": vm.lifecycle.head(),
            "depth": Depth::Full,
            "latency_ms": restore.latency_ms,
            "temperature": restore.temperature,
            "checks_passed": restore.checks.iter().all(|check| check.ok),
        });
        Self::about(vm, Topic::SnapshotRestored, format!("{} {}", vm.id, restore.at.millis()), data)
    }

    /// A later orchestrator warns of the same deadline again, and gives its message the same id.
    pub fn expiry_near(vm: &VmRecord, due: Due, deadline: Timestamp) -> Self {
        let (then, keep) = match due {
            Due::WarnOfDeletion => ("deleted", format!("torpor recover {}", vm.full_name())),
            _ => ("expired", format!("torpor retain {} {}", vm.full_name(), vm.retain)),
        };
        let data = json!({ "deadline": deadline, "then": then, "keep": keep });
        Self::about(vm, Topic::ExpiryNear, json!([vm.id, vm.since, then]).to_string(), data)
    }
}

/// Adds the host, and for an action the command that opens it from another machine.
fn with_host(mut data: Value, access: &AccessConfig) -> Value {
    let host = facts::host_name();
    let url = access.announced_url(&host).to_string();
    if let Some(action) = data["action"].as_str() {
        data["open"] =
            text::shell_line(&["torpor", "--context", &url, "action", action].map(String::from)).into();
    }
    data["host"] = host.into();
    data["url"] = url.into();
    data
}

pub struct Outbox {
    settings: Arc<Reloadable>,
    queued: watch::Sender<()>,
}

impl Outbox {
    pub fn new(settings: Arc<Reloadable>) -> Self {
        Self { settings, queued: watch::Sender::default() }
    }

    pub fn has_receivers(&self) -> bool {
        !self.settings.current().config.webhooks.is_empty()
    }

    /// Queues the message for each receiver that wants it.
    pub fn queue(&self, transaction: &Transaction, message: &Message) -> Result<()> {
        let Message { topic, namespace, occasion, data } = message;
        let config = &self.settings.current().config;
        let data = with_host(data.clone(), &config.access);
        for (name, receiver) in &config.webhooks {
            if !receiver.wants(*topic, namespace) {
                continue;
            }
            let created_at = host::now();
            let delivery = Delivery {
                id: format!("msg_{:.32}", Digest::of(format!("{topic} {occasion}").as_bytes())),
                body: json!({ "type": topic, "timestamp": created_at, "data": data }).to_string(),
                created_at,
                attempts: 0,
                due: Timestamp::default(),
            };
            transaction.add_delivery(name, &delivery)?;
            // The sender that this wakes reads the catalog, and so waits for the commit.
            self.queued.send_replace(());
        }
        Ok(())
    }

    /// The receiver sees a change whenever a message is queued.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.queued.subscribe()
    }
}
