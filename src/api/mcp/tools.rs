//! The list of tools, and those that need no action: VMs, snapshots and reads.

use std::collections::BTreeMap;

use rmcp::model::CallToolResult;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::actions::{ActionStatus, CancelAction, RestoreSnapshot, Run};
use super::write::{EditFile, WriteFile};
use super::{Call, Effect, Offer, Session, digest};
use crate::model::units::{Size, Span};
use crate::model::*;

const OF_VM: &[&str] = &[
    "id",
    "name",
    "namespace",
    "state",
    "image",
    "parent",
    "memory_limit_bytes",
    "cpus",
    "labels",
    "expires_at",
    "blocked",
    "reason",
    "warnings",
];
const OF_SNAPSHOT: &[&str] = &["id", "vm", "depth", "cause", "stored_bytes", "created_at", "expires_at"];

pub fn offers() -> Vec<Offer> {
    vec![
        CreateVm::offer(),
        ListVms::offer(),
        ForkVm::offer(),
        RaceForks::offer(),
        RemoveFork::offer(),
        CreateSnapshot::offer(),
        ListSnapshots::offer(),
        RestoreSnapshot::offer(),
        ReadFile::offer(),
        WriteFile::offer(),
        EditFile::offer(),
        Run::offer(),
        ActionStatus::offer(),
        CancelAction::offer(),
    ]
}

fn listing(name: &str, items: &[impl Serialize], fields: &[&str]) -> Result<CallToolResult> {
    let items = items.iter().map(|item| digest(item, fields)).collect::<Result<Vec<Value>>>()?;
    Ok(CallToolResult::structured(json!({ name: items })))
}

/// Boot a new VM.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CreateVm {
    /// Letters, digits, '-', '_' and '.'.
    name: Name,
    namespace: Option<Name>,
    /// An image that an operator has imported. By default BusyBox.
    image: Option<Name>,
    memory: Option<Size>,
    cpus: Option<u8>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

impl Call for CreateVm {
    const NAME: &str = "create_vm";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let Self { name, namespace, image, memory, cpus, labels } = self;
        let namespace = namespace.unwrap_or(session.namespace);
        let request =
            CreateRequest { name, namespace, image, memory, cpus, labels, ..CreateRequest::default() };
        digest(&session.client.create(&request).await?, OF_VM).map(CallToolResult::structured)
    }
}

/// List the VMs that you can reach. A hibernated one wakes by itself when you use it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListVms {
    /// Only those in this namespace.
    namespace: Option<Name>,
}

impl Call for ListVms {
    const NAME: &str = "list_vms";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let mut vms = session.client.vms(false).await?;
        vms.retain(|vm| self.namespace.as_ref().is_none_or(|namespace| *namespace == vm.namespace));
        listing("vms", &vms, OF_VM)
    }
}

/// Copy a VM as it is now, with its files and running processes, to try things side by side.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ForkVm {
    /// NAME, NAMESPACE/NAME or an id.
    vm: String,
    /// By default 1.
    count: Option<u32>,
    /// The copies are named PREFIX-1, PREFIX-2 and so on. By default the VM's name.
    prefix: Option<Name>,
    /// Leave the copies asleep until they are used.
    #[serde(default)]
    hibernated: bool,
}

impl Call for ForkVm {
    const NAME: &str = "fork_vm";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let Self { vm, count, prefix, hibernated } = self;
        let request = ForkRequest { count, prefix, hibernated, ..ForkRequest::default() };
        listing("vms", &session.client.fork(&session.vm(&vm)?, &request).await?, OF_VM)
    }
}

/// Try a shell line in several forks of a VM at once, judge each, and keep the best fork as a VM of its own. The
/// original is not changed. Neither line may be one that needs a person's approval.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RaceForks {
    /// NAME, NAMESPACE/NAME or an id.
    vm: String,
    count: u32,
    /// Each attempt has its number, from 1, in $TORPOR_RACE_INDEX.
    command: String,
    /// A shell line that exits with 0 to pass an attempt. If its last line is a number, the highest wins.
    judge: String,
    cwd: Option<String>,
    /// Kill an attempt, or its judge, after this long. The call lasts until all have ended.
    timeout: Option<Span>,
    /// End the race as soon as one attempt passes.
    #[serde(default)]
    first: bool,
}

impl Call for RaceForks {
    const NAME: &str = "race";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let Self { vm, count, command, judge, cwd, timeout, first } = self;
        let argv = vec!["sh".into(), "-c".into(), command];
        let timeout_ms = timeout.map(|span| span.0.as_millis() as u64);
        let request = RaceRequest { count, argv, judge, cwd, timeout_ms, first, ..RaceRequest::default() };
        let race = session.client.race(&session.vm(&vm)?, &request).await?;
        let winner = race.winner.map(|winner| digest(&winner, OF_VM)).transpose()?;
        Ok(CallToolResult::structured(json!({ "winner": winner, "attempts": race.attempts })))
    }
}

/// Remove a fork that you made with fork_vm or race.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RemoveFork {
    /// NAME, NAMESPACE/NAME or an id.
    vm: String,
}

impl Call for RemoveFork {
    const NAME: &str = "remove_fork";
    const EFFECT: Effect = Effect::Changes;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let removed = session.client.remove(&session.vm(&self.vm)?, &RemoveRequest::default()).await?;
        digest(&removed, OF_VM).map(CallToolResult::structured)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    #[default]
    Workspace,
    Full,
}

/// Save the files in /workspace, so that restore_snapshot can put them back.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CreateSnapshot {
    /// NAME, NAMESPACE/NAME or an id.
    vm: String,
    /// By default workspace. A full snapshot also holds memory and the whole disk, and only an operator can restore it.
    #[serde(default)]
    depth: Extent,
}

impl Call for CreateSnapshot {
    const NAME: &str = "create_snapshot";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let vm = session.vm(&self.vm)?;
        let snapshot = match self.depth {
            Extent::Workspace => session.client.snapshot_workspace(&vm).await?,
            Extent::Full => session.client.snapshot(&vm).await?,
        };
        digest(&snapshot, OF_SNAPSHOT).map(CallToolResult::structured)
    }
}

/// List a VM's latest 100 snapshots, oldest first. Those with the cause "action" were taken just before one.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListSnapshots {
    /// NAME, NAMESPACE/NAME or an id.
    vm: String,
}

impl Call for ListSnapshots {
    const NAME: &str = "list_snapshots";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let snapshots = session.client.snapshots(Some(&session.vm(&self.vm)?)).await?;
        listing("snapshots", &snapshots[snapshots.len().saturating_sub(100)..], OF_SNAPSHOT)
    }
}

/// Read a file exactly: as UTF-8 if it is text, or else as Base64. If next_offset is set, call again from there.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    /// NAME, NAMESPACE/NAME or an id.
    vm: String,
    /// Absolute, or from the directory that commands start in, which is usually /workspace.
    path: String,
    /// In bytes.
    #[serde(default)]
    offset: u64,
    /// In bytes: 65536 by default, and 1048576 at most.
    limit: Option<u32>,
}

impl Call for ReadFile {
    const NAME: &str = "read_file";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let request = ReadRequest { path: guest_path(&self.path)?, offset: self.offset, limit: self.limit };
        let part = session.client.read_file(&session.vm(&self.vm)?, &request).await?;
        Ok(CallToolResult::structured(serde_json::to_value(part)?))
    }
}
