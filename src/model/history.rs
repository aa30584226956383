//! What has happened on a host: the timeline, and the measurements behind the graphs.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::{DAY, Span};
use super::{FullName, Name, Restore, Timestamp, VmId, word_enum};

word_enum! {
    EventType {
        Create = "create",
        Sleep = "sleep",
        Wake = "wake",
        Snapshot = "snapshot",
        Fork = "fork",
        Reboot = "reboot",
        Rollback = "rollback",
        /// A VM moved to the archive, or was adopted from it.
        Archive = "archive",
        /// A VM expired, was removed, deleted, renewed or recovered.
        Retention = "retention",
        Hold = "hold",
        Settings = "settings",
        /// Someone opened a shell or an SSH session, or signalled a process.
        Access = "access",
        /// A step of an action that needs approval.
        Approval = "approval",
        /// A connection, an action or a request was refused.
        Refusal = "refusal",
        /// A guest ran out of memory or disk.
        Health = "health",
        Warning = "warning",
        Failure = "failure",
        /// The orchestrator started, stopped, or was found to have died.
        Orchestrator = "orchestrator",
    }
}

/// One line of the timeline. Its message is raw: escape it before showing it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TimelineEntry {
    /// Rises with each entry.
    pub id: u64,
    pub at: Timestamp,
    /// The name that the VM had at the time. Absent for what concerns the host.
    pub vm: Option<Name>,
    pub namespace: Option<Name>,
    pub vm_id: Option<VmId>,
    #[serde(rename = "type")]
    pub kind: EventType,
    /// Who asked for it. Absent for what Torpor or a guest did by itself.
    pub by: Option<String>,
    pub message: String,
}

impl TimelineEntry {
    pub fn vm_name(&self) -> Option<FullName> {
        Some(FullName { namespace: self.namespace.clone()?, name: self.vm.clone()? })
    }
}

pub const MOST_TIMELINE_ENTRIES: u32 = 2000;

/// Entries come oldest first.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TimelineQuery {
    /// A VM's name or id. The VM need not exist any more.
    pub vm: Option<String>,
    pub namespace: Option<Name>,
    /// Types, with commas between them.
    #[serde(rename = "type")]
    pub kinds: Option<String>,
    pub by: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// Give the first entries after the one with this id. Without it, the latest entries are given.
    pub after: Option<u64>,
    /// At most 2,000, which is also the default.
    pub limit: Option<u32>,
    /// Do not answer until there is an entry to give.
    pub wait: bool,
}

/// One of the resolutions at which measurements are kept.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Resolution {
    pub step: Duration,
    /// How far back it goes.
    pub reach: Duration,
}

/// The finest first.
pub const RESOLUTIONS: [Resolution; 3] = [
    Resolution { step: Duration::from_secs(5), reach: Duration::from_secs(3600) },
    Resolution { step: Duration::from_secs(120), reach: DAY },
    Resolution { step: Duration::from_secs(1800), reach: DAY.saturating_mul(7) },
];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GraphQuery {
    /// How far back to go: an hour by default, and a week at most.
    pub span: Option<Span>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Graphs {
    /// How long each point stands for.
    pub step_seconds: u64,
    /// Oldest first. There are none for the times at which nothing ran.
    pub points: Vec<GraphPoint>,
    /// The slowest wake of each temperature in each step, oldest first. Their checks have no details.
    pub wakes: Vec<Restore>,
}

/// One step of a VM, or of the whole host. Rates are means over the step, and sizes are its peaks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GraphPoint {
    /// When the step began.
    pub at: Timestamp,
    /// As a percentage of one host core.
    pub cpu_percent: f32,
    /// Host memory in use.
    pub memory_bytes: u64,
    /// For the host: what its sleeping VMs had given back.
    pub released_bytes: u64,
    /// For a VM whose guest reports it: the memory and the disk in use inside the guest.
    pub guest_memory_bytes: u64,
    pub guest_disk_bytes: u64,
    pub received_bytes_per_second: u64,
    pub sent_bytes_per_second: u64,
}
