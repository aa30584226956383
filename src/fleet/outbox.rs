//! Queues webhooks in the commit of the change that they tell of, so that a crash cannot part the two.

use serde_json::{Value, json};
use tokio::sync::watch;

use super::Fleet;
use super::roster::Changes;
use crate::host::{self, digest::Digest};
use crate::model::retention::Due;
use crate::model::{Cause, Delivery, Name, Restore, Result, Timestamp, Topic};
use crate::store::{Transaction, VmRow};

pub struct Message {
    pub topic: Topic,
    pub namespace: Name,
    /// Tells this occasion from every other of its topic. The message's id follows from it.
    pub occasion: String,
    /// Sent as it is, so it must hold no secret.
    pub data: Value,
}

impl Message {
    /// Adds the fields that name the VM to `data`.
    fn about(vm: &VmRow, topic: Topic, occasion: String, mut data: Value) -> Self {
        (data["vm"], data["vm_id"]) = (json!(vm.name), json!(vm.id));
        data["namespace"] = json!(vm.namespace);
        Self { topic, namespace: vm.namespace.clone(), occasion, data }
    }
}

impl Fleet {
    pub fn has_receivers(&self) -> bool {
        !self.settings.config.webhooks.is_empty()
    }

    pub fn queue(&self, transaction: &Transaction, message: &Message) -> Result<()> {
        let Message { topic, namespace, occasion, data } = message;
        for (receiver, _) in self.settings.config.webhooks.iter().filter(|it| it.1.wants(*topic, namespace)) {
            let created_at = host::now();
            let delivery = Delivery {
                id: format!("msg_{:.32}", Digest::of(format!("{topic} {occasion}").as_bytes())),
                body: json!({ "type": topic, "timestamp": created_at, "data": data }).to_string(),
                created_at,
                attempts: 0,
                due: Timestamp::default(),
            };
            transaction.add_delivery(receiver, &delivery)?;
            // Whoever this wakes reads the catalog, and so waits for the commit.
            self.queued.send_replace(());
        }
        Ok(())
    }

    /// Changes whenever a message is queued.
    pub fn watch_outbox(&self) -> watch::Receiver<()> {
        self.queued.subscribe()
    }

    pub(super) fn news_of_snapshots(&self, changes: &Changes) -> Vec<Message> {
        if !self.has_receivers() {
            return Vec::new();
        }
        let roster = self.roster.lock();
        let news = changes.snapshots.iter().filter_map(|snapshot| {
            let entry = roster.entries.get(&snapshot.vm).filter(|it| it.snapshot(&snapshot.id).is_none())?;
            let is_inherited =
                snapshot.cause == Cause::Fork && entry.record.parent.is_some() && entry.snapshots.is_empty();
            let data = json!({
                "snapshot": snapshot.id,
                "depth": snapshot.depth,
                "cause": snapshot.cause,
                "written_bytes": snapshot.written_bytes,
            });
            let occasion = snapshot.id.to_string();
            (!is_inherited).then(|| Message::about(&entry.record, Topic::SnapshotCreated, occasion, data))
        });
        news.collect()
    }

    /// Checks hold the guest's own text, so only their outcome is sent.
    pub(super) fn queue_restore(
        &self,
        transaction: &Transaction,
        vm: &VmRow,
        restore: &Restore,
    ) -> Result<()> {
        if !self.has_receivers() {
            return Ok(());
        }
        let data = json!({
            "snapshot": vm.head,
            "depth": crate::model::Depth::Full,
            "latency_ms": restore.latency_ms,
            "temperature": restore.temperature,
            "checks_passed": restore.checks.iter().all(|check| check.ok),
        });
        let occasion = format!("{} {}", vm.id, restore.at.millis());
        self.queue(transaction, &Message::about(vm, Topic::SnapshotRestored, occasion, data))
    }

    /// A later orchestrator warns of the same deadline again, under the same id.
    pub(super) fn queue_expiry(&self, vm: &VmRow, due: Due, deadline: Timestamp) -> Result<()> {
        if !self.has_receivers() {
            return Ok(());
        }
        let (then, keep) = match due {
            Due::WarnOfDeletion => ("deleted", format!("torpor recover {}", vm.full_name())),
            _ => ("expired", format!("torpor retain {} {}", vm.full_name(), vm.retain)),
        };
        let data = json!({ "deadline": deadline, "then": then, "keep": keep });
        let occasion = json!([vm.id, vm.since, then]).to_string();
        let message = Message::about(vm, Topic::ExpiryNear, occasion, data);
        self.store.catalog.commit(|transaction| self.queue(transaction, &message))
    }
}
