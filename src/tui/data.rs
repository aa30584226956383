//! The console's copy of what the orchestrator knows, kept up by events. Every history is bounded.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::stats::{Series, Tally};
use crate::model::*;

pub const KEPT_WAKES: usize = 1000;
pub const KEPT_SAMPLES: usize = 600;
pub const KEPT_LOG_LINES: usize = 2000;
pub const KEPT_ENDED_ACTIONS: usize = 200;
const LONGEST_LOG_LINE: usize = 1000;

/// A restore, numbered so that a list can hold on to it.
#[derive(Debug, Clone)]
pub struct Wake {
    pub number: u64,
    pub restore: Restore,
}

/// The fleet's memory at one moment.
#[derive(Debug, Clone, Copy)]
pub struct Reading {
    pub at: Timestamp,
    pub in_use: u64,
    pub released: u64,
}

#[derive(Debug, Default)]
pub struct Data {
    /// Absent until the first overview.
    pub status: Option<Status>,
    pub vms: HashMap<VmId, Vm>,
    pub snapshots: HashMap<SnapshotId, Snapshot>,
    pub actions: BTreeMap<ActionId, Action>,
    pub wakes: VecDeque<Wake>,
    pub readings: VecDeque<Reading>,
    pub memory_of: HashMap<VmId, VecDeque<(Timestamp, u64)>>,
    pub logs: VecDeque<LogLine>,
    /// The end of the audit trail, oldest first, as of when it was last on screen.
    pub audit: Vec<AuditEntry>,
    /// The connections of the VM whose page was last on screen, oldest first.
    pub connections: Option<(VmId, Vec<LoggedConnection>)>,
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
    pub hot: Series,
    pub warm: Series,
    pub cold: Series,
}

impl Summary {
    pub fn series(&self, temperature: Temperature) -> &Series {
        match temperature {
            Temperature::Hot => &self.hot,
            Temperature::Warm => &self.warm,
            Temperature::Cold => &self.cold,
        }
    }
}

/// The highest risk first, and then what lapses soonest.
pub fn urgency(action: &Action) -> impl Ord + use<> {
    (std::cmp::Reverse(action.risk), action.expires_at.is_none(), action.expires_at, action.created_at)
}

impl Data {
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
                        (vm.memory_bytes, vm.cpu_percent) =
                            (measured.memory_bytes, Some(measured.cpu_percent));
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
        let first = self.wakes.back().map_or(0, |it| it.number + 1);
        let surplus = overview.restores.len().saturating_sub(KEPT_WAKES);
        let wakes = (first..).zip(overview.restores.into_iter().skip(surplus));
        *self = Self {
            status: Some(overview.status),
            vms: overview.vms.into_iter().map(|vm| (vm.id.clone(), vm)).collect(),
            snapshots: overview.snapshots.into_iter().map(|it| (it.id.clone(), it)).collect(),
            wakes: wakes.map(|(number, restore)| Wake { number, restore }).collect(),
            audit: std::mem::take(&mut self.audit),
            summary_is_stale: true,
            ..Self::default()
        };
        overview.actions.into_iter().for_each(|it| self.add_action(it));
        overview.samples.into_iter().for_each(|it| self.add_sample(it));
        overview.logs.into_iter().for_each(|it| self.add_log(it));
    }

    fn add_wake(&mut self, restore: Restore) {
        let number = self.wakes.back().map_or(0, |it| it.number + 1);
        push_bounded(&mut self.wakes, Wake { number, restore }, KEPT_WAKES);
    }

    fn add_action(&mut self, action: Action) {
        let has_ended = action.state.has_ended();
        self.actions.insert(action.id.clone(), action);
        let ended = || self.actions.values().filter(|it| it.state.has_ended());
        if has_ended
            && ended().count() > KEPT_ENDED_ACTIONS
            && let Some(oldest) = ended().min_by_key(|it| it.ended_at).map(|it| it.id.clone())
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
        let in_use = sample.vms.iter().fold(0u64, |sum, it| sum.saturating_add(it.memory_bytes));
        let reading = Reading { at: sample.at, in_use, released: sample.released_bytes };
        push_bounded(&mut self.readings, reading, KEPT_SAMPLES);
        for vm in sample.vms.into_iter().filter(|it| self.vms.contains_key(&it.id)) {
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
        if !std::mem::take(&mut self.summary_is_stale) {
            return;
        }
        let restores = || self.wakes.iter().map(|it| &it.restore);
        let mut summary = Summary {
            hot: Series::of(restores(), Temperature::Hot),
            warm: Series::of(restores(), Temperature::Warm),
            cold: Series::of(restores(), Temperature::Cold),
            ..Summary::default()
        };
        for vm in self.vms.values() {
            summary.fleet.add(vm);
            let empty = || Tally { namespace: vm.namespace.clone(), ..Tally::default() };
            summary.namespaces.entry(vm.namespace.clone()).or_insert_with(empty).add(vm);
        }
        let mut pending: Vec<&Action> =
            self.actions.values().filter(|it| it.state == ActionState::Pending).collect();
        pending.sort_by_key(|it| urgency(it));
        summary.waiting = pending.iter().rev().map(|it| (it.vm_id.clone(), it.id.clone())).collect();
        summary.pending = pending.iter().map(|it| it.id.clone()).collect();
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
        let status = self.status.as_ref().filter(|it| it.logical_bytes > 0)?;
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
