//! Commands that go through the risk gate.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ActionId, Name, SnapshotId, Timestamp, VmId, word_enum};

word_enum! {
    Risk {
        Low = "low",
        Medium = "medium",
        High = "high",
        Critical = "critical",
    }
}

word_enum! {
    ActionState {
        Preparing = "preparing",
        Pending = "pending",
        Delayed = "delayed",
        Running = "running",
        Succeeded = "succeeded",
        Failed = "failed",
        Denied = "denied",
        Cancelled = "cancelled",
        Expired = "expired",
        /// It may have run, and will not be tried again.
        Unknown = "unknown",
        Compensated = "compensated",
    }
}

impl ActionState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Preparing | Self::Pending | Self::Delayed | Self::Running)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Action {
    pub id: ActionId,
    pub vm: Name,
    pub vm_id: VmId,
    pub namespace: Name,
    pub risk: Risk,
    pub state: ActionState,
    /// As a shell line. It is raw text: escape it before showing it.
    pub command: String,
    pub exit_code: Option<i32>,
    /// Why the caller wants it.
    pub reason: Option<String>,
    pub requested_by: String,
    pub created_at: Timestamp,
    /// When it lapses if nobody answers.
    pub expires_at: Option<Timestamp>,
    pub decided_by: Option<String>,
    pub ended_at: Option<Timestamp>,
    /// Why it was denied, or why it could not run.
    pub detail: Option<String>,
    /// The state of the VM before it.
    pub snapshot: Option<SnapshotId>,
    /// The end of what it printed.
    pub stdout: String,
    pub stderr: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ActRequest {
    pub command: Vec<String>,
    pub risk: Option<Risk>,
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DenyRequest {
    pub reason: Option<String>,
}
