//! One VM in the registry: its record, its snapshots, and what is known only while the orchestrator runs.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::fleet::idle::IdleTracker;
use crate::fleet::record::VmRecord;
use crate::guest::Guest;
use crate::model::auto_idle::Outlook;
use crate::model::retention::{self, Countdown, Moment};
use crate::model::standby::WantedBy;
use crate::model::{ActionId, Cause, Health, RefusedEgress, SnapshotId, Tier, Timestamp, VmState};
use crate::runtime::Process;
use crate::store::SnapshotRecord;

pub struct Entry {
    pub record: Arc<VmRecord>,
    /// Oldest first.
    pub(super) snapshots: Vec<ListedSnapshot>,
    /// Most sleeping VMs have none, and there may be a hundred thousand of them.
    pub(super) transient: Option<Box<Transient>>,
    pub(super) announced: Figures,
}

pub(super) struct ListedSnapshot {
    pub record: SnapshotRecord,
    /// What clients were last told of it.
    pub announced: Option<SnapshotFigures>,
}

/// What is true of a VM only until the orchestrator ends.
#[derive(Default)]
pub struct Transient {
    /// The change under way, which clients see in place of the settled state.
    pub phase: Option<VmState>,
    /// Why the VM must not expire, by who says so.
    pub pins: BTreeMap<String, String>,
    pub running: Option<RunningVm>,
    pub standby: StandbyState,
    pub warnings: BTreeMap<WarningSource, String>,
    /// The destinations that the guest was refused, the latest last.
    pub refused: Vec<RefusedEgress>,
}

#[derive(Clone)]
pub struct RunningVm {
    pub process: Process,
    pub guest: Guest,
    /// The guest's checks have run in this session, and it is not paused.
    pub is_checked: bool,
    /// The guest stops by itself, before any write is lost, when the host's disk is full.
    pub pauses_when_disk_is_full: bool,
    pub is_paused_for_disk: bool,
    pub idle: Arc<IdleTracker>,
    pub memory_bytes: u64,
    pub cpu_percent: f32,
    /// Absent until the guest has reported since it booted or woke.
    pub health: Option<Arc<Health>>,
}

/// How a sleeping VM stands with standby. All of it is forgotten when the VM wakes.
#[derive(Default)]
pub struct StandbyState {
    /// Whoever takes this out decides the process's fate: the VM's actor resumes it, and others end it.
    pub process: Option<StandbyProcess>,
    /// Why there is no process, although one was wanted.
    pub obstacle: Option<String>,
    /// When a VM with `--idle auto` fell asleep for having nothing to do, for as long as that matters.
    pub fell_idle_at: Option<Moment>,
    /// When the policy is next asked about the VM.
    pub review_at: Option<Moment>,
}

#[derive(Clone)]
pub struct StandbyProcess {
    pub process: Process,
    pub wanted_by: WantedBy,
    pub since: Moment,
    /// Its private memory. The process is paused, so this is read only once.
    pub memory_bytes: u64,
}

impl StandbyState {
    fn is_empty(&self) -> bool {
        self.process.is_none()
            && self.obstacle.is_none()
            && self.fell_idle_at.is_none()
            && self.review_at.is_none()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WarningSource {
    Archive,
    MainCommand,
    Port(SocketAddr),
}

/// The figures of a VM or a snapshot that change without a commit.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Figures {
    pub tier: Option<Tier>,
    pub stored_bytes: u64,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct SnapshotFigures {
    pub figures: Figures,
    pub is_latest: bool,
    pub expiry: Option<Moment>,
}

impl Figures {
    /// Shares of the store shift a little with every fork, so only a change of over 1% is worth an event.
    pub fn differ_visibly(self, earlier: Self) -> bool {
        self.tier != earlier.tier
            || self.stored_bytes.abs_diff(earlier.stored_bytes) > earlier.stored_bytes / 100
    }
}

impl SnapshotFigures {
    pub fn differ_visibly(self, earlier: Self) -> bool {
        self.figures.differ_visibly(earlier.figures)
            || self.is_latest != earlier.is_latest
            || self.expiry != earlier.expiry
    }
}

impl ListedSnapshot {
    pub fn is_news(&self, figures: SnapshotFigures) -> bool {
        self.announced.is_none_or(|announced| figures.differ_visibly(announced))
    }
}

impl Transient {
    pub(super) fn is_empty(&self) -> bool {
        self.phase.is_none()
            && self.pins.is_empty()
            && self.running.is_none()
            && self.standby.is_empty()
            && self.warnings.is_empty()
            && self.refused.is_empty()
    }
}

impl RunningVm {
    pub fn is_reachable(&self) -> bool {
        self.is_checked && !self.is_paused_for_disk && !self.guest.is_closed()
    }
}

impl Entry {
    pub fn new(record: Arc<VmRecord>) -> Self {
        Self { record, snapshots: Vec::new(), transient: None, announced: Figures::default() }
    }

    pub fn phase(&self) -> Option<VmState> {
        self.transient.as_ref()?.phase
    }

    /// The state that clients see.
    pub fn state(&self) -> VmState {
        self.phase().unwrap_or(self.record.state())
    }

    pub fn running(&self) -> Option<&RunningVm> {
        self.transient.as_ref()?.running.as_ref()
    }

    pub fn standby_state(&self) -> Option<&StandbyState> {
        self.transient.as_ref().map(|transient| &transient.standby)
    }

    pub fn standby(&self) -> Option<&StandbyProcess> {
        self.standby_state()?.process.as_ref()
    }

    /// What the policy of `--idle auto` knows of the VM's next wake. Nothing wakes a held VM.
    pub fn outlook(&self) -> Outlook {
        if self.record.schedule.held {
            return Outlook::default();
        }
        // Each open action pins its VM under the action's id.
        let mut holders = self.transient.iter().flat_map(|transient| transient.pins.keys());
        Outlook {
            fell_idle_at: self.standby_state().and_then(|standby| standby.fell_idle_at),
            wakes_at: self.record.schedule.wakes_at,
            has_open_action: holders.any(|holder| ActionId::parse(holder).is_some()),
        }
    }

    /// What the guest reported last, in this run or an earlier one.
    pub fn health(&self) -> Option<&Health> {
        self.running().and_then(|running| running.health.as_deref()).or(self.record.health.as_deref())
    }

    /// One of the reasons why the VM is pinned.
    pub fn pin(&self) -> Option<&String> {
        self.transient.as_ref()?.pins.values().next()
    }

    /// Oldest first.
    pub fn snapshots(&self) -> impl DoubleEndedIterator<Item = &SnapshotRecord> {
        self.snapshots.iter().map(|listed| &listed.record)
    }

    /// The snapshots whose data is on this host.
    pub fn local_snapshots(&self) -> impl Iterator<Item = &SnapshotRecord> {
        self.snapshots().take(if self.record.is_away() { 0 } else { usize::MAX })
    }

    pub fn snapshot(&self, id: &SnapshotId) -> Option<&SnapshotRecord> {
        self.snapshots().rfind(|snapshot| snapshot.id == *id)
    }

    pub fn head(&self) -> Option<&SnapshotRecord> {
        self.snapshot(self.record.lifecycle.head()?)
    }

    pub fn is_head(&self, id: &SnapshotId) -> bool {
        self.record.lifecycle.head() == Some(id)
    }

    /// Up to when the head holds the VM's work. The VM did nothing between that capture and its wake.
    pub fn captured_until(&self) -> Option<Timestamp> {
        let woken_at = self.record.last_wake.as_ref().map(|wake| wake.at);
        woken_at.max(Some(self.head()?.created_at))
    }

    pub fn countdown(&self, warned: bool) -> Countdown {
        let record = &self.record;
        let mut since = record.since;
        if record.state() == VmState::Expired {
            // Evidence outlasts the retention of the VM that it is about.
            let ends =
                self.snapshots().filter_map(|evidence| Some(evidence.since + evidence.retain?.duration()?));
            since = ends.fold(since, Moment::max);
        }
        Countdown {
            state: record.state(),
            since,
            retain: record.retain,
            renew: record.renew,
            pinned: self.pin().is_some(),
            held: record.schedule.held,
            warned,
        }
    }

    /// When a snapshot other than the head expires.
    pub fn expiry_of(&self, snapshot: &SnapshotRecord) -> Option<Moment> {
        if self.is_head(&snapshot.id) {
            return None;
        }
        Some(snapshot.since + snapshot.retain.unwrap_or(self.record.retain).duration()?)
    }

    pub fn is_protected(&self, snapshot: &SnapshotRecord) -> bool {
        self.protection(snapshot).is_some()
    }

    /// Why a snapshot may not be deleted, as the rest of a sentence that begins with its id.
    pub fn protection(&self, snapshot: &SnapshotRecord) -> Option<String> {
        let vm = || self.record.full_name();
        if self.is_head(&snapshot.id) {
            return Some(format!("is the latest snapshot of {}, and goes only with that VM", vm()));
        }
        if self.record.schedule.held {
            return Some(format!("belongs to {}, which is held", vm()));
        }
        if snapshot.cause != Cause::Action {
            return None;
        }
        self.pin().map(|reason| format!("is the state before an action, and {} is pinned: {reason}", vm()))
    }

    /// Says so if the VM has been seen to stay away for longer than it is kept.
    pub fn absence_warning(&self) -> Option<String> {
        let longest = self.record.longest_absence_seconds.map(std::time::Duration::from_secs);
        retention::absence_warning(longest, self.record.retain, self.record.renew)
    }
}
