//! Snapshots as clients see them, and the reports of the verbs that look after them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::Limit;
use super::{Accelerator, Backend, Error, Name, Result, SnapshotId, Timestamp, VmId, word_enum};

word_enum! {
    Tier {
        /// Flat files that a VMM can map, beside the cold form.
        Warm = "warm",
        /// Compressed chunks only.
        Cold = "cold",
        /// The same chunks in an object store, and not on this host.
        Archive = "archive",
    }
}

word_enum! {
    Depth {
        /// Memory, machine state and disk, from one pause.
        Full = "full",
        /// The disk that a failed VM left. It can be booted, but not resumed.
        Disk = "disk",
        /// The files under `/workspace`.
        Workspace = "workspace",
    }
}

word_enum! {
    /// Why a snapshot was taken.
    Cause {
        Hibernate = "hibernate",
        Fork = "fork",
        Manual = "manual",
        /// The snapshot keeps the state that a rollback replaced.
        Rollback = "rollback",
        /// The snapshot keeps the state that a reboot replaced.
        Reboot = "reboot",
        /// The state before a gated action.
        Action = "action",
        /// The guest asked for it.
        Checkpoint = "checkpoint",
        /// The interval of `--checkpoint-every` passed.
        Timer = "timer",
    }
}

impl Cause {
    /// Whether the snapshot stays once its VM has a newer one.
    pub fn is_kept(self) -> bool {
        !matches!(self, Self::Hibernate | Self::Fork | Self::Timer)
    }
}

pub fn check_checkpoint_interval(every: Limit) -> Result<Limit> {
    match every.duration() {
        Some(short) if short.as_secs() == 0 => {
            Err(Error::invalid(format!("checkpoints are at least 1s apart, not {every}"))
                .hint("--checkpoint-every 10m, or --checkpoint-every never"))
        }
        _ => Ok(every),
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub vm: Name,
    pub vm_id: VmId,
    pub namespace: Name,
    pub depth: Depth,
    pub tier: Tier,
    pub cause: Cause,
    /// The snapshot's fair share of the chunk store.
    pub stored_bytes: u64,
    /// What taking the snapshot added to the chunk store.
    pub written_bytes: u64,
    /// How long the guest stood still for the capture.
    pub paused_ms: f64,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// Whether it is its VM's latest snapshot, which is never pruned.
    pub latest: bool,
    pub needs: Needs,
    /// The names of the images that it needs.
    #[serde(default)]
    pub images: Vec<Name>,
}

/// What a snapshot depends on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Needs {
    pub backend: Backend,
    pub accelerator: Accelerator,
    pub vmm_version: String,
    /// The digest of the VMM binary that the home keeps for it.
    pub vmm_digest: Option<String>,
    pub cpu_vendor: String,
    pub cpu_model: String,
    /// Instruction sets that the guest may be using.
    pub cpu_features: Vec<String>,
    pub host_kernel: String,
    pub guest_kernel: String,
    /// The digest of the read-only base image.
    pub base_image: String,
    pub memory_bytes: u64,
    pub cpus: u8,
}

/// Names snapshots, or asks for all but the last `keep` of each VM, or neither to only reclaim dead space.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PruneRequest {
    pub snapshots: Vec<SnapshotId>,
    pub keep: Option<usize>,
    /// Limits `keep` to one VM.
    pub vm: Option<String>,
    pub dry_run: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PruneReport {
    pub removed: Vec<SnapshotId>,
    /// The disk space that was freed, or would be in a dry run.
    pub freed_bytes: u64,
    pub dry_run: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VerifyReport {
    /// Whether no problem is left unrepaired.
    pub ok: bool,
    pub snapshots: usize,
    pub chunks: u64,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub snapshot: Option<SnapshotId>,
    /// The VM, as `NAME` or `NAMESPACE/NAME`.
    pub vm: Option<String>,
    /// What is wrong, with the name of the chunk or file.
    pub detail: String,
    pub repaired: bool,
}
