//! Keeps each VM's meter current and saved. The work follows changes, so a sleeping VM costs none.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::fleet::record::VmRecord;
use crate::fleet::registry::Entry;
use crate::fleet::shared::Shared;
use crate::host;
use crate::model::retention::Moment;
use crate::model::{
    Amounts, Holding, Meter, Name, NamespaceUsage, Result, UsageReport, VmId, VmState, VmUsage,
};
use crate::store::MeterRecord;

/// A crash loses no CPU time, and only the changes of memory and storage since the last save.
const SAVE_EVERY: Duration = Duration::from_secs(30);
/// So that a change to the share of every fork does not keep the catalog from other commits.
const SAVED_AT_ONCE: usize = 1000;
/// The catalog's setting that holds `State::of_deleted`.
const DELETED_SETTING: &str = "usage of deleted vms";

pub struct Meters {
    shared: Arc<Shared>,
    /// Lock it before the registry.
    state: Mutex<State>,
    /// It is held through a save, so that an older save cannot overtake a newer one.
    saved_at: Mutex<Moment>,
}

#[derive(Default)]
struct State {
    of_vms: HashMap<VmId, MeterRecord>,
    /// One sum for each namespace, so that the forks of a thousand races leave nothing behind.
    of_deleted: BTreeMap<Name, Amounts>,
    unsaved: HashSet<VmId>,
    /// The deleted VMs whose meters are in `of_deleted`, and are still in the catalog too.
    retired: Vec<VmId>,
}

impl State {
    fn retire(&mut self, id: &VmId, now: Option<Moment>) {
        let Some(MeterRecord { namespace, meter, .. }) = self.of_vms.remove(id) else { return };
        *self.of_deleted.entry(namespace).or_default() +=
            now.map_or(meter.last_reading(), |now| meter.read(now));
        self.unsaved.remove(id);
        self.retired.push(id.clone());
    }
}

impl Meters {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, state: Mutex::default(), saved_at: Mutex::default() }
    }

    /// Reads the saved meters, once the registry lists every VM. `has_process` says whose guest still runs.
    pub fn load(&self, has_process: impl Fn(&VmId) -> bool) -> Result<()> {
        let catalog = &self.shared.store.catalog;
        let mut state = self.state.lock();
        state.of_deleted = catalog.setting(DELETED_SETTING)?.unwrap_or_default();
        let saved = catalog.meters()?;
        state.of_vms.reserve(saved.len());
        for mut saved in saved {
            let id = saved.vm.clone();
            let record = self.shared.registry.read(&id, |entry| entry.record.clone());
            if let Some(record) = &record {
                catch_up(&mut saved.meter, record, has_process(&id));
            }
            state.of_vms.insert(id.clone(), saved);
            if record.is_none() {
                state.retire(&id, None);
            }
        }
        Ok(())
    }

    /// Takes in what a VM holds now, and the CPU time of its process if that was just read.
    pub fn observe(&self, id: &VmId, cpu_time: Option<Duration>) {
        let registry = &self.shared.registry;
        let mut state = self.state.lock();
        let found = registry
            .read(id, |entry| (entry.record.clone(), entry.running().cloned(), entry.standby().cloned()));
        let Some((record, running, standby)) = found else { return };
        let is_awake = record.state() == VmState::Running;
        let saved = state.of_vms.entry(id.clone()).or_insert_with(|| MeterRecord {
            vm: id.clone(),
            namespace: record.namespace.clone(),
            meter: Meter::default(),
        });
        let meter = &mut saved.meter;
        let mut holding = Holding {
            is_awake,
            memory_bytes: record.released_bytes(),
            standby_bytes: standby.as_ref().map_or(0, |standby| standby.memory_bytes),
            stored_bytes: registry.vm_stored_bytes(id),
        };
        let mut has_counted_cpu = false;
        if let Some(running) = running {
            if is_awake {
                holding.memory_bytes = running.memory_bytes;
            }
            // A process outlasts the commit of its VM's sleep, and this is the last chance to read it.
            let cpu_time = if is_awake { cpu_time } else { cpu_time_of(&running.process) };
            if let Some(total) = cpu_time {
                meter.count_cpu(&running.process.identity().tag, total);
                has_counted_cpu = true;
            }
        }
        if let Some(standby) = standby
            && let Some(total) = cpu_time_of(&standby.process)
        {
            meter.count_cpu(&standby.process.identity().tag, total);
            has_counted_cpu = true;
        }
        if has_counted_cpu || holding != meter.holding {
            meter.hold(holding, self.shared.clock.now());
            state.unsaved.insert(id.clone());
        }
    }

    /// Moves the meter of a VM that is about to be deleted into its namespace's sum.
    pub fn close(&self, id: &VmId) {
        let running = self.shared.registry.running(id);
        self.observe(id, running.and_then(|running| cpu_time_of(&running.process)));
        self.state.lock().retire(id, Some(self.shared.clock.now()));
    }

    pub fn save_if_due(&self) {
        if self.shared.clock.now().since(*self.saved_at.lock()) >= SAVE_EVERY {
            self.advance_live_meters(&mut self.state.lock(), self.shared.clock.now());
            self.save();
        }
    }

    pub fn save(&self) {
        let mut saved_at = self.saved_at.lock();
        let mut unsaved = Vec::from_iter(std::mem::take(&mut self.state.lock().unsaved));
        while !unsaved.is_empty() || !self.state.lock().retired.is_empty() {
            let page = unsaved.split_off(unsaved.len().saturating_sub(SAVED_AT_ONCE));
            *saved_at = self.shared.clock.now();
            if let Err(error) = self.save_page(&page) {
                tracing::warn!("usage is not saved yet: {error}");
                self.state.lock().unsaved.extend(page.into_iter().chain(unsaved));
                return;
            }
        }
    }

    /// Retired meters go in the same commit as the sums that now hold them, so nothing is counted twice.
    fn save_page(&self, ids: &[VmId]) -> Result<()> {
        let mut state = self.state.lock();
        let meters: Vec<MeterRecord> = ids.iter().filter_map(|id| state.of_vms.get(id).cloned()).collect();
        let retired = std::mem::take(&mut state.retired);
        let of_deleted = state.of_deleted.clone();
        drop(state);
        let saved = self.shared.store.catalog.commit_lazily(|transaction| {
            if !retired.is_empty() {
                transaction.put_setting(DELETED_SETTING, &of_deleted)?;
            }
            retired.iter().try_for_each(|id| transaction.set_meter(id, None))?;
            meters.iter().try_for_each(|meter| transaction.set_meter(&meter.vm, Some(meter)))
        });
        saved.inspect_err(|_| self.state.lock().retired.extend(retired))
    }

    /// After a crash, a process that has gone counts only up to its meter's last change. This moves that on.
    fn advance_live_meters(&self, state: &mut State, now: Moment) {
        let registry = &self.shared.registry;
        let mut ids = registry.collect_running(|entry, _| Some(entry.record.id.clone()));
        ids.extend(registry.collect_on_standby(|entry, _| entry.record.id.clone()));
        for id in ids {
            let Some(MeterRecord { meter, .. }) = state.of_vms.get_mut(&id) else { continue };
            meter.hold(meter.holding, now);
            state.unsaved.insert(id);
        }
    }

    /// What this reports has been saved, so no later report says less.
    pub fn report(&self, is_seen: impl Fn(&Name) -> bool) -> UsageReport {
        let settings = self.shared.settings();
        let prices = settings.config.prices.as_ref();
        let mut state = self.state.lock();
        let now = self.shared.clock.now();
        self.advance_live_meters(&mut state, now);
        let usage_of = |entry: &Entry| {
            let amounts = state.of_vms.get(&entry.record.id).map(|saved| saved.meter.read(now));
            VmUsage {
                id: entry.record.id.clone(),
                name: entry.record.name.clone(),
                namespace: entry.record.namespace.clone(),
                state: entry.state(),
                metered: amounts.unwrap_or_default().priced(prices),
            }
        };
        let mut vms =
            self.shared.registry.collect(|entry| is_seen(&entry.record.namespace).then(|| usage_of(entry)));
        let mut sums = state.of_deleted.clone();
        drop(state);
        self.save();

        sums.retain(|namespace, _| is_seen(namespace));
        vms.sort_by(|a, b| (&a.namespace, &a.name, &a.id).cmp(&(&b.namespace, &b.name, &b.id)));
        for vm in &vms {
            *sums.entry(vm.namespace.clone()).or_default() += vm.metered.amounts;
        }
        let mut total = Amounts::default();
        let mut namespaces = Vec::new();
        for (namespace, sum) in sums {
            total += sum;
            namespaces.push(NamespaceUsage { namespace, metered: sum.priced(prices) });
        }
        UsageReport {
            at: host::now(),
            currency: prices.map(|prices| prices.currency.clone()),
            vms,
            namespaces,
            total: total.priced(prices),
            disk: None,
        }
    }
}

/// Nothing once the process has ended, since its pid may be another's by then.
pub fn cpu_time_of(process: &crate::runtime::Process) -> Option<Duration> {
    let cpu_time = process.cpu_time();
    if process.has_exited() { None } else { cpu_time }
}

/// Brings a saved meter up to date with what happened after its last save.
fn catch_up(meter: &mut Meter, record: &VmRecord, is_awake: bool) {
    // No orchestrator takes over another's standby process.
    meter.holding.standby_bytes = 0;
    if record.state() == VmState::Running && !is_awake {
        meter.lose_vmm();
    } else if is_awake != meter.holding.is_awake {
        meter
            .hold(Holding { is_awake, memory_bytes: record.released_bytes(), ..meter.holding }, record.since);
    }
}
