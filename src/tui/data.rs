//! The console's copy of what the orchestrator knows, kept up by events. Every history is bounded.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::stats::{Series, Tally, is_crowded};
use crate::model::vm_filter::Subject;
use crate::model::*;

pub const KEPT_WAKES: usize = 1000;
pub const KEPT_SAMPLES: usize = 600;
pub const KEPT_LOG_LINES: usize = 2000;
pub const KEPT_ENDED_ACTIONS: usize = 200;
const LONGEST_LOG_LINE: usize = 1000;

/// A restore, numbered so that a list can hold on to it.
#[derive(Debug, Clone, serde::Serialize)]
#[serde(transparent)]
pub struct Wake {
    #[serde(skip)]
    pub number: u64,
    pub restore: Restore,
}

impl Wake {
    /// A wake from the history. Its number comes from its time, and is above all that are counted from zero.
    pub fn earlier(restore: Restore) -> Self {
        Self { number: restore.at.millis() * 4 + restore.temperature as u64, restore }
    }
}

/// The latest request for the home's account. No other is made before it is answered, so that a busy store
/// cannot keep the answer from ever arriving.
#[derive(Debug, Default)]
pub struct DiskRequest {
    /// The size of the snapshots and warm copies when it was made.
    pub stored_bytes: u64,
    pub is_answered: bool,
}

/// What the feeds have told of the VM whose page was last opened.
#[derive(Debug, Default)]
pub struct Inspection {
    /// Oldest first.
    pub connections: Vec<LoggedConnection>,
    /// Absent until they have been listed.
    pub processes: Option<Vec<GuestProcess>>,
    pub graphs: Graphs,
}

#[derive(Debug, Default)]
pub struct Data {
    /// Absent until the first overview.
    pub status: Option<Status>,
    pub vms: HashMap<VmId, Vm>,
    pub snapshots: HashMap<SnapshotId, Snapshot>,
    pub actions: BTreeMap<ActionId, Action>,
    pub wakes: VecDeque<Wake>,
    /// The slowest wakes of the time that the graphs show, from before those in `wakes`.
    pub earlier_wakes: Vec<Wake>,
    /// The host's samples since shortly before the console started.
    pub readings: VecDeque<GraphPoint>,
    /// The host's graphs as the history has them, for the time before that.
    pub history: Graphs,
    pub memory_of: HashMap<VmId, VecDeque<(Timestamp, u64)>>,
    pub logs: VecDeque<LogLine>,
    /// The end of the audit trail, oldest first, as of when it was last on screen.
    pub audit: Vec<AuditEntry>,
    /// The entries that the Events view lists, oldest first.
    pub timeline: Vec<TimelineEntry>,
    /// The entries that the open page shows, oldest first. Absent until they have been read.
    pub page_history: Option<Vec<TimelineEntry>>,
    pub inspection: Inspection,
    /// Who the orchestrator takes this console for.
    pub caller: Option<Caller>,
    pub disk: Option<DiskReport>,
    pub disk_request: DiskRequest,
    /// The only namespace that is listed, if one was chosen.
    pub namespace: Option<Name>,
    /// The time by which filters and troubles are judged.
    pub now: Timestamp,
    /// As of the last `refresh`.
    pub summary: Summary,
    summary_is_stale: bool,
}

/// What every frame needs and would otherwise have to count.
#[derive(Debug, Default)]
pub struct Summary {
    pub fleet: Tally,
    pub namespaces: BTreeMap<Name, Tally>,
    /// Requests that wait for an answer, the most urgent first.
    pub pending: Vec<ActionId>,
    /// Approved requests that wait out their delay, the one that runs soonest first.
    pub delayed: Vec<ActionId>,
    /// Each waiting VM's most urgent request.
    pub waiting: HashMap<VmId, ActionId>,
    /// The forks of each VM that has any.
    pub forks: HashMap<VmId, Forks>,
    /// The wakes that had the host to themselves, by temperature. A crowded one would not compare.
    lone_wakes: Vec<Series>,
}

#[derive(Debug)]
pub struct Forks {
    pub parent: Name,
    pub by_state: BTreeMap<VmState, usize>,
}

impl Summary {
    pub fn series(&self, temperature: Temperature) -> &Series {
        self.lone_wakes.get(temperature as usize).unwrap_or(Series::EMPTY)
    }

    fn count(&mut self, vm: &Vm) {
        self.fleet.add(vm);
        if let Some(tally) = self.namespaces.get_mut(&vm.namespace) {
            tally.add(vm);
        } else {
            let mut tally = Tally { namespace: vm.namespace.clone(), ..Tally::default() };
            tally.add(vm);
            self.namespaces.insert(vm.namespace.clone(), tally);
        }
        if let (Some(id), Some(parent)) = (&vm.parent_id, &vm.parent)
            && vm.state != VmState::Removed
            && !vm.is_dry_run
        {
            let none_yet = || Forks { parent: parent.clone(), by_state: BTreeMap::new() };
            *self.forks.entry(id.clone()).or_insert_with(none_yet).by_state.entry(vm.state).or_default() += 1;
        }
    }
}

/// The highest risk first, and then what lapses soonest.
pub fn urgency(action: &Action) -> impl Ord + use<> {
    (std::cmp::Reverse(action.risk), action.expires_at.is_none(), action.expires_at, action.created_at)
}

impl Data {
    /// Whether a new VM would be emulated.
    pub fn is_emulated(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.accelerator == Some(crate::model::Accelerator::Tcg))
    }

    pub fn apply(&mut self, change: Change) {
        self.summary_is_stale |= !matches!(change, Change::Log(_) | Change::Status(_));
        match change {
            Change::Overview(overview) => self.replace(*overview),
            Change::Status(status) => self.status = Some(status),
            Change::Vm(vm) => drop(self.vms.insert(vm.id.clone(), *vm)),
            Change::VmDeleted(id) => {
                self.vms.remove(&id);
                self.memory_of.remove(&id);
                self.snapshots.retain(|_, snapshot| snapshot.vm_id != id);
            }
            Change::Snapshot(snapshot) => drop(self.snapshots.insert(snapshot.id.clone(), *snapshot)),
            Change::SnapshotDeleted(id) => drop(self.snapshots.remove(&id)),
            Change::Restored(restore) => self.add_wake(*restore),
            Change::Action(action) => self.add_action(*action),
            Change::Sample(sample) => {
                for measured in &sample.vms {
                    let vm = self.vms.get_mut(&measured.id).filter(|vm| vm.state == VmState::Running);
                    if let Some(vm) = vm {
                        vm.memory_bytes = measured.memory_bytes;
                        vm.cpu_percent = Some(measured.cpu_percent);
                    }
                }
                self.add_sample(sample);
            }
            Change::Log(line) => self.add_log(line),
            Change::Progress(_) | Change::Warning(_) | Change::Gap(_) => {}
        }
    }

    fn replace(&mut self, overview: Overview) {
        // Numbers go on from the last, so that none comes to mean another restore.
        let first = self.wakes.back().map_or(0, |wake| wake.number + 1);
        let surplus = overview.restores.len().saturating_sub(KEPT_WAKES);
        let wakes = (first..).zip(overview.restores.into_iter().skip(surplus));
        *self = Self {
            status: Some(overview.status),
            vms: overview.vms.into_iter().map(|vm| (vm.id.clone(), vm)).collect(),
            snapshots: overview
                .snapshots
                .into_iter()
                .map(|snapshot| (snapshot.id.clone(), snapshot))
                .collect(),
            wakes: wakes.map(|(number, restore)| Wake { number, restore }).collect(),
            audit: std::mem::take(&mut self.audit),
            history: std::mem::take(&mut self.history),
            timeline: std::mem::take(&mut self.timeline),
            page_history: self.page_history.take(),
            inspection: std::mem::take(&mut self.inspection),
            caller: self.caller.take(),
            disk: self.disk.take(),
            namespace: self.namespace.take(),
            now: self.now,
            summary_is_stale: true,
            ..Self::default()
        };
        overview.actions.into_iter().for_each(|action| self.add_action(action));
        overview.samples.into_iter().for_each(|sample| self.add_sample(sample));
        overview.logs.into_iter().for_each(|line| self.add_log(line));
        self.find_earlier_wakes();
    }

    pub fn set_history(&mut self, history: Graphs) {
        self.history = history;
        self.find_earlier_wakes();
    }

    fn find_earlier_wakes(&mut self) {
        let first_known = self.wakes.front().map(|wake| wake.restore.at);
        let earlier =
            self.history.wakes.iter().filter(|restore| first_known.is_none_or(|first| restore.at < first));
        self.earlier_wakes = earlier.cloned().map(Wake::earlier).collect();
    }

    /// Every wake that is known, oldest first.
    pub fn all_wakes(&self) -> impl DoubleEndedIterator<Item = &Wake> + Clone {
        self.earlier_wakes.iter().chain(&self.wakes)
    }

    /// The host's measurements, oldest first: the history's, and then this console's own.
    pub fn host_points(&self) -> impl Iterator<Item = &GraphPoint> + Clone {
        let first_own = self.readings.front().map(|reading| reading.at);
        let earlier = self
            .history
            .points
            .iter()
            .take_while(move |point| first_own.is_none_or(|first| point.at < first));
        earlier.chain(&self.readings)
    }

    pub fn subject<'a>(&self, vm: &'a Vm) -> Subject<'a> {
        Subject { vm, is_waiting: self.summary.waiting.contains_key(&vm.id), now: self.now }
    }

    fn add_wake(&mut self, restore: Restore) {
        let number = self.wakes.back().map_or(0, |wake| wake.number + 1);
        push_bounded(&mut self.wakes, Wake { number, restore }, KEPT_WAKES);
    }

    fn add_action(&mut self, action: Action) {
        let has_ended = action.state.has_ended();
        self.actions.insert(action.id.clone(), action);
        let ended = || self.actions.values().filter(|action| action.state.has_ended());
        if has_ended
            && ended().count() > KEPT_ENDED_ACTIONS
            && let Some(oldest) = ended().min_by_key(|action| action.ended_at).map(|action| action.id.clone())
        {
            self.actions.remove(&oldest);
        }
    }

    fn add_sample(&mut self, sample: Sample) {
        // The graphs search by time, which a clock that was set back would leave out of order.
        if self.readings.back().is_some_and(|last| last.at > sample.at) {
            self.readings.clear();
            self.memory_of.clear();
        }
        let in_use = sample.vms.iter().fold(0u64, |sum, vm| sum.saturating_add(vm.memory_bytes));
        let reading = GraphPoint {
            at: sample.at,
            cpu_percent: sample.vms.iter().map(|vm| vm.cpu_percent).sum(),
            memory_bytes: in_use,
            released_bytes: sample.released_bytes,
            ..GraphPoint::default()
        };
        push_bounded(&mut self.readings, reading, KEPT_SAMPLES);
        for vm in sample.vms.into_iter().filter(|vm| self.vms.contains_key(&vm.id)) {
            push_bounded(
                self.memory_of.entry(vm.id).or_default(),
                (sample.at, vm.memory_bytes),
                KEPT_SAMPLES,
            );
        }
    }

    fn add_log(&mut self, line: LogLine) {
        let message = text::shorten(&line.message, LONGEST_LOG_LINE).into_owned();
        push_bounded(&mut self.logs, LogLine { message, ..line }, KEPT_LOG_LINES);
    }

    pub fn refresh(&mut self) {
        let stored_bytes =
            self.status.as_ref().map_or(0, |status| status.stored_bytes.saturating_add(status.warm_bytes));
        if self.disk_request.is_answered && self.disk_request.stored_bytes != stored_bytes {
            self.disk_request = DiskRequest { stored_bytes, is_answered: false };
        }
        if !std::mem::take(&mut self.summary_is_stale) {
            return;
        }
        let lone = || self.wakes.iter().map(|wake| &wake.restore).filter(|restore| !is_crowded(restore));
        let lone_wakes =
            Temperature::ALL.iter().map(|temperature| Series::of(lone(), *temperature)).collect();
        let mut summary = Summary { lone_wakes, ..Summary::default() };
        for vm in self.vms.values() {
            summary.count(vm);
        }
        let mut pending: Vec<&Action> =
            self.actions.values().filter(|action| action.state == ActionState::Pending).collect();
        pending.sort_by_key(|action| urgency(action));
        summary.waiting =
            pending.iter().rev().map(|action| (action.vm_id.clone(), action.id.clone())).collect();
        summary.pending = pending.iter().map(|action| action.id.clone()).collect();
        let mut delayed: Vec<&Action> =
            self.actions.values().filter(|action| action.state == ActionState::Delayed).collect();
        delayed.sort_by_key(|action| action.runs_at);
        summary.delayed = delayed.iter().map(|action| action.id.clone()).collect();
        self.summary = summary;
    }

    /// The approved request whose delay ends first.
    pub fn about_to_run(&self) -> Option<&Action> {
        self.actions.get(self.summary.delayed.first()?)
    }

    /// The state as the console words it: what needs an operator comes before running or hibernated.
    pub fn state_word(&self, vm: &Vm) -> &'static str {
        match vm.state {
            VmState::Running | VmState::Hibernated if vm.held => "held",
            VmState::Running if vm.blocked.is_some() => "blocked",
            VmState::Running | VmState::Hibernated if self.summary.waiting.contains_key(&vm.id) => "waiting",
            state => state.as_str(),
        }
    }

    /// The VMs', and that of the VMMs which wait for a wake.
    pub fn memory_in_use(&self) -> u64 {
        let pool = self.status.as_ref().map_or(0, |status| status.pool.memory_bytes);
        self.summary.fleet.memory_bytes.saturating_add(pool)
    }

    /// The part of the snapshots' flat size that the store does without.
    pub fn saved_fraction(&self) -> Option<f64> {
        let status = self.status.as_ref().filter(|status| status.logical_bytes > 0)?;
        Some((1.0 - status.stored_bytes as f64 / status.logical_bytes as f64).max(0.0))
    }
}

pub fn full_name(namespace: &Name, name: &Name) -> String {
    FullName { namespace: namespace.clone(), name: name.clone() }.to_string()
}

pub fn push_bounded<T>(history: &mut VecDeque<T>, item: T, limit: usize) {
    if history.len() >= limit {
        history.pop_front();
    }
    history.push_back(item);
}
