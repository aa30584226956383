//! What the orchestrator tells its clients, so that none of them has to poll.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Accelerator, Action, Backend, Restore, Snapshot, SnapshotId, Timestamp, Vm, VmId, word_enum};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    /// Rises by one with each event, for the life of one orchestrator.
    pub seq: u64,
    pub at: Timestamp,
    #[serde(flatten)]
    pub change: Change,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", content = "data", rename_all = "snake_case")]
pub enum Change {
    /// The whole state. It opens a stream, and replaces what a slow reader missed.
    Overview(Box<Overview>),
    Status(Status),
    /// A VM is new or changed. One in the state `removed` can still be recovered.
    Vm(Box<Vm>),
    VmDeleted(VmId),
    Snapshot(Box<Snapshot>),
    SnapshotDeleted(SnapshotId),
    Restored(Box<Restore>),
    Action(Box<Action>),
    Sample(Sample),
    /// How slow work, such as a first set-up, is getting on.
    Progress(Notice),
    /// Something that an operator should know, such as an expiry that is near.
    Warning(Notice),
    Log(LogLine),
    /// Events were left out here, so the reader should fetch the state again. A stream with overviews
    /// gets a new overview instead.
    Gap(Notice),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Overview {
    pub status: Status,
    pub vms: Vec<Vm>,
    pub snapshots: Vec<Snapshot>,
    /// All that are open, and the latest that ended.
    pub actions: Vec<Action>,
    /// The latest, oldest first.
    pub restores: Vec<Restore>,
    pub samples: Vec<Sample>,
    pub logs: Vec<LogLine>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub pid: u32,
    /// What new VMs run on. Absent when this host has no usable VMM.
    pub backend: Option<Backend>,
    pub accelerator: Option<Accelerator>,
    pub version: String,
    pub host: String,
    pub host_memory_bytes: u64,
    /// The chunk store's size on disk, which the VMs' `stored_bytes` add up to.
    pub stored_bytes: u64,
    /// The warm cache's size on disk.
    pub warm_bytes: u64,
    pub warm_budget_bytes: u64,
    /// What all snapshots would take as flat sparse files.
    pub logical_bytes: u64,
    pub pool: PoolStatus,
    #[serde(default)]
    pub standby: StandbyStatus,
    /// The catalog is behind the store, so lists may be out of date and nothing can be changed.
    #[serde(default)]
    pub needs_repair: bool,
    /// The nodes of a cluster that do not answer. What they have is left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub silent_nodes: Vec<String>,
}

/// The VMM processes that wait for a snapshot. They hold no guest's memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PoolStatus {
    pub processes: u32,
    pub memory_bytes: u64,
}

/// The paused processes of the VMs that are on standby.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StandbyStatus {
    pub processes: u32,
    pub memory_bytes: u64,
    pub budget_bytes: u64,
}

/// Taken every few seconds while any VM runs, and once more when the last one stops.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sample {
    pub at: Timestamp,
    /// What the sleeping VMs held when they went to sleep.
    pub released_bytes: u64,
    /// Running VMs only.
    pub vms: Vec<VmSample>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VmSample {
    pub id: VmId,
    pub memory_bytes: u64,
    pub cpu_percent: f32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Notice {
    pub vm_id: Option<VmId>,
    pub message: String,
}

word_enum! {
    LogLevel {
        Error = "error",
        Warn = "warn",
        Info = "info",
        Debug = "debug",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LogLine {
    pub at: Timestamp,
    pub level: LogLevel,
    pub target: String,
    pub message: String,
}
