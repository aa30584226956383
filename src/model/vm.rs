//! A VM as clients see it, and the requests that make or change one.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::idle::WakeCause;
use super::units::{Idle, Limit, Size};
use super::{Accelerator, Backend, BackendChoice};
use super::{EgressMode, EgressRule, Forward, LoggedConnection, PublishedPort, RefusedEgress};
use super::{
    FullName, MainStatus, Mount, Name, Restart, Restore, RunnerTerms, SnapshotId, Tier, Timestamp, VmId,
    word_enum,
};

word_enum! {
    VmState {
        Creating = "creating",
        Running = "running",
        Hibernating = "hibernating",
        Hibernated = "hibernated",
        Restoring = "restoring",
        /// Its retention ran out; its data is kept for the grace period.
        Expired = "expired",
        /// Its VMM or host died; its disk and its last snapshot are kept.
        Failed = "failed",
        /// Removed but still recoverable. Listed only on request.
        Removed = "removed",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Vm {
    pub id: VmId,
    pub name: Name,
    pub namespace: Name,
    pub state: VmState,
    /// The VMM's process id. It is absent while the VM sleeps, also on standby.
    pub pid: Option<u32>,
    /// The paused process that has already loaded a sleeping VM's snapshot.
    #[serde(default)]
    pub standby_pid: Option<u32>,
    /// Why a sleeping VM is not on standby, although its user or `--idle auto` wanted it to be.
    #[serde(default)]
    pub no_standby_reason: Option<String>,
    /// Where a sleeping VM's snapshot is.
    pub tier: Option<Tier>,
    /// The name of the VM that this one was forked from.
    pub parent: Option<Name>,
    pub parent_id: Option<VmId>,
    /// The agent that made this fork, and so may remove it.
    #[serde(default)]
    pub forked_by: Option<String>,
    /// Set if a runner made it, or anyone did through E2B's API.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runner: Option<Box<RunnerTerms>>,
    /// Whether it is the fork in which an action has its dry run. It goes when that ends.
    #[serde(default)]
    pub is_dry_run: bool,
    /// Host memory in use now, with shared pages divided among their users. While the VM sleeps, this is
    /// the private memory of its standby process, or else zero.
    pub memory_bytes: u64,
    /// Host memory that it held when it last went to sleep. Zero while it runs.
    pub released_bytes: u64,
    /// Its fair share of the chunk store, over all of its snapshots.
    pub stored_bytes: u64,
    pub expires_at: Option<Timestamp>,
    /// When an expired or removed VM's data is deleted for good.
    pub deletes_at: Option<Timestamp>,
    /// Why the countdown to expiry is suspended.
    pub pinned: Option<String>,
    pub retain: Limit,
    /// Whether it is checked and captured afresh before it expires.
    pub renew: bool,
    /// How long it may have nothing to do before it is hibernated.
    pub idle: Idle,
    /// With `--idle auto`, what the policy has decided for it and why, in words.
    #[serde(default)]
    pub idle_decision: Option<String>,
    /// When it will be hibernated, if nothing more happens.
    pub sleeps_at: Option<Timestamp>,
    pub kept_awake_by: Vec<String>,
    /// When its guest asked to be woken.
    pub wakes_at: Option<Timestamp>,
    pub woken_by: Option<WakeCause>,
    /// Whether it is on hold: it has no network, cannot wake and does not expire until it is released.
    pub held: bool,
    pub ports: Vec<PublishedPort>,
    pub forwards: Vec<Forward>,
    /// The VM's own egress rules.
    pub egress: Vec<EgressRule>,
    /// Its namespace's egress rules, if they apply.
    pub namespace_egress: Vec<EgressRule>,
    /// Whether only its own rules apply, as in a new fork.
    pub isolated: bool,
    /// The destinations most recently refused, the latest last. The list starts afresh with the orchestrator.
    pub refused: Vec<RefusedEgress>,
    /// Its open connections and its 200 latest ended ones, oldest first. Only `show` gives them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connections: Option<Vec<LoggedConnection>>,
    /// CPU use, as a percentage of one host core.
    pub cpu_percent: Option<f32>,
    /// What its guest last reported. Absent until it has run, and while its guest has an older agent.
    #[serde(default)]
    pub health: Option<Box<super::Health>>,
    /// The guest's memory size.
    pub memory_limit_bytes: u64,
    pub cpus: u8,
    pub disk_bytes: u64,
    pub image: Name,
    #[serde(default)]
    pub mounts: Vec<Mount>,
    /// Its images whose names now stand for other contents. Only the description of one VM lists them.
    #[serde(default)]
    pub replaced_images: Vec<Name>,
    pub backend: Backend,
    pub accelerator: Accelerator,
    pub labels: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub slept_at: Option<Timestamp>,
    pub longest_absence_seconds: Option<u64>,
    /// The median of its latest sleeps.
    #[serde(default)]
    pub usual_absence_seconds: Option<u64>,
    /// Its latest snapshot: the one it wakes from, or rolls back to after a failure.
    pub snapshot: Option<SnapshotId>,
    /// How often it is captured while it runs.
    #[serde(default)]
    pub checkpoint_every: Limit,
    /// The time of its latest safe copy: one in the archive with `archive.mirror`, or else any snapshot.
    pub last_safe_at: Option<Timestamp>,
    /// Whether it has not run since that copy, so that the copy's age puts nothing at risk.
    #[serde(default)]
    pub is_safe: bool,
    /// The size of its copy in the archive. Other VMs may share much of that.
    #[serde(default)]
    pub archived_bytes: u64,
    /// The host that has taken it over from the archive. It does not wake here again.
    pub adopted_by: Option<String>,
    /// In a cluster, the node that has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Whether another node takes it over, from its copy in the archive, when its own is lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failover: bool,
    pub last_wake: Option<Restore>,
    /// The failed wake check that holds its work back.
    #[serde(default)]
    pub blocked: Option<String>,
    /// The shell line that it starts at each boot.
    #[serde(default)]
    pub run: Option<String>,
    #[serde(default)]
    pub restart: Restart,
    /// How that command has fared. A guest with an older agent does not say.
    #[serde(default)]
    pub main: Option<MainStatus>,
    /// The names of its variables. Their values are often secrets, and are not shown.
    #[serde(default)]
    pub variables: Vec<String>,
    /// The names of the credentials that it is handed at each boot and wake.
    #[serde(default)]
    pub credentials: Vec<Name>,
    /// Why it failed.
    pub reason: Option<String>,
    pub warnings: Vec<String>,
}

impl Vm {
    /// When its countdown ends: in its deletion if it has expired or was removed, and otherwise in its expiry.
    pub fn runs_out_at(&self) -> Option<Timestamp> {
        self.deletes_at.or(self.expires_at)
    }

    pub fn full_name(&self) -> FullName {
        FullName { namespace: self.namespace.clone(), name: self.name.clone() }
    }
}

/// Absent values come from the configuration's `[defaults]`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateRequest {
    pub name: Name,
    #[serde(default)]
    pub namespace: Name,
    pub image: Option<Name>,
    /// By default, that of its namespace or of the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<BackendChoice>,
    /// Images to attach read-only.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    pub idle: Option<Idle>,
    pub checkpoint_every: Option<Limit>,
    #[serde(default)]
    pub publish: Vec<PublishedPort>,
    #[serde(default)]
    pub allow: Vec<EgressRule>,
    #[serde(default)]
    pub forward: Vec<Forward>,
    pub egress: Option<EgressMode>,
    /// A shell line to start at each boot.
    pub run: Option<String>,
    /// When that line is started again, by default never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart: Option<Restart>,
    /// Variables for every command in the VM.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Names from the configuration's `[credentials]`.
    #[serde(default)]
    pub credentials: Vec<Name>,
    pub memory: Option<Size>,
    pub cpus: Option<u8>,
    pub disk: Option<Size>,
    pub retain: Option<Limit>,
    #[serde(default)]
    pub renew: bool,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// The server sets it.
    #[serde(skip)]
    pub runner: Option<Box<RunnerTerms>>,
    /// A cluster sets it, so that a creation which is repeated makes no second VM.
    #[serde(skip)]
    pub id: Option<VmId>,
}

/// Lists add to what the VM has, or take from it. What is absent stays as it is.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SetRequest {
    pub idle: Option<Idle>,
    pub checkpoint_every: Option<Limit>,
    pub publish: Vec<PublishedPort>,
    /// The host ports to stop publishing.
    pub unpublish: Vec<u16>,
    pub allow: Vec<EgressRule>,
    pub disallow: Vec<EgressRule>,
    pub forward: Vec<Forward>,
    /// The guest ports to stop forwarding.
    pub unforward: Vec<u16>,
    /// The egress mode, which is applied before `allow`.
    pub egress: Option<EgressMode>,
    pub labels: BTreeMap<String, String>,
    pub unlabel: Vec<String>,
    pub retain: Option<Limit>,
    pub renew: Option<bool>,
    /// Variables for the commands that start from now on.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// The names of the variables to remove.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unenv: Vec<String>,
    /// Names from the configuration's `[credentials]`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub credentials: Vec<Name>,
    /// The credentials to take away.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub uncredentials: Vec<Name>,
    /// A shell line that takes the place of the main command.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// Leave the VM with no main command.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_run: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart: Option<Restart>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RenameRequest {
    /// The new name. A VM never changes its namespace.
    pub name: Name,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HibernateRequest {
    /// Also drop the warm copy.
    pub cold: bool,
    /// Move it to the archive, and keep nothing of it here.
    pub archive: bool,
    /// Keep a paused process that has loaded the snapshot, if the standby budget has room for it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub standby: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RestoreRequest {
    /// Roll back to this snapshot.
    pub snapshot: Option<SnapshotId>,
}

/// The label that says what a temporary fork is for.
pub const PURPOSE_LABEL: &str = "torpor.temporary";

pub const MAX_FORKS_AT_ONCE: u32 = 10_000;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ForkRequest {
    pub count: Option<u32>,
    pub prefix: Option<Name>,
    /// The lowest number that a child's name may have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_number: Option<u32>,
    /// The exact name of the one child.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<Name>,
    /// Leave the children asleep.
    pub hibernated: bool,
    /// Give the children the parent's egress, and so the means to repeat its side effects.
    pub inherit_egress: bool,
    /// Fork this snapshot of the VM, not its present state.
    pub snapshot: Option<SnapshotId>,
    /// The caller who may remove the children without being an operator. The server sets it.
    #[serde(skip)]
    pub owner: Option<String>,
    /// The children's terms. With them, they keep their namespace's egress rules. The server sets it.
    #[serde(skip)]
    pub runner: Option<Box<RunnerTerms>>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RemoveRequest {
    /// Delete at once, with no way back.
    pub purge: bool,
}

pub const MAX_PURGES_AT_ONCE: usize = 1000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PurgeRequest {
    /// The names or ids of up to 1,000 VMs.
    pub vms: Vec<String>,
}

/// What became of one VM of a purge.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PurgeOutcome {
    /// The VM as it last was.
    Vm(Box<Vm>),
    Error(super::Error),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RetainRequest {
    pub retain: Option<Limit>,
    pub renew: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RecoverRequest {
    /// A new name, for when the old one has been taken.
    pub name: Option<Name>,
}

/// Boots a VM's files afresh. Its memory is kept in a snapshot, if it has any.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RebootRequest {
    /// Boot this snapshot's disk, not the present one.
    pub snapshot: Option<SnapshotId>,
    /// Boot this image, with nothing of the VM's files but `/workspace`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Name>,
    /// Images to attach read-only. Each takes the place of any mount on the same path.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    /// The paths of the mounts to remove.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unmount: Vec<String>,
    pub memory: Option<Size>,
    pub cpus: Option<u8>,
    pub disk: Option<Size>,
}

/// Tells a VMM from any later process that is given the same pid.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ProcessIdentity {
    pub pid: u32,
    /// When the process started, in clock ticks after the host's start.
    pub started: u64,
    pub boot: String,
    /// Sets the VMM's sockets apart from those of another VMM in the same directory.
    pub tag: String,
}
