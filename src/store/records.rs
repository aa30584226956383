//! What the catalog keeps about VMs and snapshots, as JSON. A new field needs a serde default.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::machine::{MachineSpec, Origin};
use crate::host::digest::Digest;
use crate::model::Network;
use crate::model::idle::Schedule;
use crate::model::retention::Moment;
use crate::model::units::Limit;
use crate::model::{
    ActionId, ActionState, Cause, Depth, Name, ProcessIdentity, Restore, SnapshotId, Timestamp, VmId, VmRef,
    VmState,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VmRow {
    pub id: VmId,
    pub name: Name,
    pub namespace: Name,
    /// This is always a settled state. A change under way is in memory only, so a crash undoes it.
    pub state: VmState,
    /// When it entered that state, or its countdown last started afresh.
    pub since: Moment,
    pub process: Option<ProcessIdentity>,
    /// The snapshot that it sleeps in, or its latest one while it runs.
    pub head: Option<SnapshotId>,
    /// Its directory has a disk that no snapshot holds: it runs, or it failed and that was not stored yet.
    pub has_loose_disk: bool,
    pub hardware: MachineSpec,
    pub image: Name,
    pub parent: Option<(VmId, Name)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forked_by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runner: Option<Box<crate::model::RunnerTerms>>,
    /// Rises at each rollback, which tells the guest's agent to kill gated commands caught half-way.
    pub epoch: u64,
    pub retain: Limit,
    pub renew: bool,
    #[serde(default)]
    pub schedule: Schedule,
    #[serde(default)]
    pub checkpoint_every: Limit,
    #[serde(default)]
    pub network: Network,
    pub labels: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub slept_at: Option<Moment>,
    pub longest_absence_seconds: Option<u64>,
    pub released_bytes: u64,
    pub last_wake: Option<Restore>,
    #[serde(default)]
    pub workload: crate::model::Workload,
    /// The VM has booted, and its own command is not known to have started.
    #[serde(default)]
    pub owes_start: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub main: Option<crate::model::MainStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Box<crate::model::Health>>,
    #[serde(default, skip_serializing_if = "crate::model::retention::Absences::is_empty")]
    pub absences: crate::model::retention::Absences,
    /// A failed wake check. It applies only while the VM runs.
    #[serde(default)]
    pub blocked: Option<Blocked>,
    #[serde(default)]
    pub temporary: Option<Temporary>,
    #[serde(default)]
    pub archive: Option<ArchiveMark>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failover: bool,
    /// Why it failed.
    pub reason: Option<String>,
    /// Why its last renewal failed.
    pub renewal_error: Option<String>,
}

impl VmRow {
    /// Whether its snapshots are in the archive, and not on this host.
    pub fn is_away(&self) -> bool {
        self.archive.as_ref().is_some_and(|mark| mark.is_away)
    }
}

/// What this host knows of a VM's entry in the archive.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ArchiveMark {
    pub term: u64,
    pub is_away: bool,
    /// A digest of the VM as it was last written there. Absent until this host has written it.
    pub written: Option<Digest>,
    /// The manifest of the latest snapshot there, and up to when that holds the VM's work.
    pub safe: Option<(Digest, Timestamp)>,
    pub bytes: u64,
    /// The host that holds a later term.
    pub adopted_by: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MeterRecord {
    pub vm: VmId,
    pub namespace: Name,
    pub meter: crate::model::Meter,
}

/// What an action is looked up by.
pub struct ActionRow<'a> {
    pub id: &'a ActionId,
    pub vm: &'a VmId,
    pub open: bool,
    pub key: Option<Digest>,
    /// A digest of the command, set once the action has started.
    pub likeness: Option<Digest>,
    /// When an ended action next has something to delete.
    pub due: Option<Moment>,
}

/// Which actions to list. An absent part does not narrow the list.
#[derive(Debug, Clone, Default)]
pub struct ActionSelection {
    pub state: Option<ActionState>,
    pub vm: Option<VmRef>,
    pub namespaces: Option<Vec<Name>>,
    /// Only those that are older than this one.
    pub before: Option<ActionId>,
    /// Only the latest so many.
    pub limit: Option<u32>,
}

/// A moment as a column holds it.
pub(super) fn millis(moment: Moment) -> i64 {
    moment.since(Moment::default()).as_millis().try_into().unwrap_or(i64::MAX)
}

/// A failed wake check, which holds a VM's work back.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Blocked {
    pub reason: String,
    pub checks: Vec<crate::model::Check>,
    /// What hooks are told when they are tried again.
    pub slept_seconds: u64,
    /// The check failed before the workloads were thawed.
    pub is_frozen: bool,
}

/// Why a fork exists that must not outlive the orchestrator that made it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Temporary {
    /// A fork for a dry run. Its workloads stay frozen.
    Sealed,
    /// A fork that takes part in a race.
    Attempt,
}

/// One VM's reference to a manifest. A fork has a record of its own, so it does not depend on its parent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SnapshotRecord {
    pub id: SnapshotId,
    pub vm: VmId,
    pub manifest: Digest,
    pub depth: Depth,
    pub cause: Cause,
    pub created_at: Timestamp,
    /// Whether it stays once it is no longer its VM's head.
    pub kept: bool,
    /// When its retention began to count.
    pub since: Moment,
    /// Set where it is kept for another time than its VM's retention.
    pub retain: Option<Limit>,
    pub written_bytes: u64,
    pub paused_ms: f64,
    /// When the guest was frozen for it, if that was before `created_at`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen_at: Option<Timestamp>,
    /// Most snapshots have the same origin, so the fleet keeps one copy of each in memory.
    pub origin: Arc<Origin>,
}
