//! The entries of the audit log. Every text here is redacted but raw: escape it before showing it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ActionId, ActionState, Name, Risk, Timestamp, VmId, word_enum};

word_enum! {
    AuditEvent {
        Requested = "requested",
        /// An identical request joined it.
        Merged = "merged",
        /// It waits for approval, for the first time or again.
        Pending = "pending",
        Approved = "approved",
        Denied = "denied",
        Cancelled = "cancelled",
        Expired = "expired",
        /// What was approved is no longer what would run.
        Drifted = "drifted",
        Started = "started",
        Ended = "ended",
        CompensationStarted = "compensation_started",
        CompensationEnded = "compensation_ended",
        Renewed = "renewed",
        RolledBack = "rolled_back",
        PolicyChanged = "policy_changed",
        /// The catalog had lost changes. The detail names the entries that were lost with them.
        CatalogRepaired = "catalog_repaired",
        /// A decider put another action in its place.
        Amended = "amended",
        /// Someone asked for a running command to be stopped.
        StopRequested = "stop_requested",
        /// Someone used a verb outside the gate. The entry is written before the verb is carried out.
        Operation = "operation",
        /// That verb was refused, or failed.
        OperationFailed = "operation_failed",
        /// The oldest entries were exported and deleted.
        EntriesDropped = "entries_dropped",
    }
}

/// One line of the audit log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    /// The entry's number, counted from 1. A `catalog_repaired` or `entries_dropped` entry declares each gap.
    pub seq: u64,
    pub at: Timestamp,
    pub event: AuditEvent,
    /// Who did it. Absent for what Torpor did by itself.
    pub by: Option<String>,
    pub namespace: Option<Name>,
    pub vm: Option<Name>,
    pub vm_id: Option<VmId>,
    pub action: Option<ActionId>,
    pub risk: Option<Risk>,
    pub state: Option<ActionState>,
    pub revision: Option<u32>,
    pub command: Option<String>,
    pub exit_code: Option<i32>,
    pub detail: Option<String>,
    /// The verb of an operation, such as `exec` or `token create`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verb: Option<String>,
    /// Where the request came from, such as a user and a process on the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// How many bytes of the command and the detail were redacted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hidden_bytes: Option<u64>,
    /// How many bytes were cut from their middles to bound the entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut_bytes: Option<u64>,
    /// For `entries_dropped`: the last entry that was deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropped: Option<AuditPosition>,
    /// The hash of the entry before it.
    pub previous: String,
    /// The SHA-256 of the line without this member, which is its last.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub hash: String,
}

/// One entry of the chain, by its number and its hash.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditPosition {
    pub seq: u64,
    pub hash: String,
}
