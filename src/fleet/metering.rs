//! Keeps each VM's meter current and saved. The work follows changes: a sleeping VM costs none.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use parking_lot::Mutex;

use super::Fleet;
use super::roster::Roster;
use crate::host;
use crate::model::retention::Moment;
use crate::model::*;
use crate::runtime::Process;
use crate::store::{Catalog, MeterRecord, VmRow};

/// A crash loses no CPU time, and only the changes of memory and storage since the last save.
const SAVE_EVERY: Duration = Duration::from_secs(30);
/// Under this key the catalog has `Meters::of_deleted`.
const DELETED_KEY: &str = "usage of deleted vms";

#[derive(Default)]
pub struct Meters {
    of_vms: HashMap<VmId, MeterRecord>,
    /// One sum for each namespace, so that the forks of a thousand races leave nothing behind.
    of_deleted: BTreeMap<Name, Amounts>,
    unsaved: HashSet<VmId>,
}

/// When the meters were last saved. It is held through a save, so that an older one cannot overtake it.
pub type Saved = Mutex<Moment>;

impl Meters {
    pub fn load(catalog: &Catalog, vms: &[VmRow]) -> Result<Self> {
        let mut meters = Self {
            of_vms: catalog.meters()?.into_iter().map(|it| (it.vm.clone(), it)).collect(),
            of_deleted: catalog.setting(DELETED_KEY)?.unwrap_or_default(),
            unsaved: HashSet::new(),
        };
        let mut gone: HashSet<VmId> = meters.of_vms.keys().cloned().collect();
        for vm in vms {
            gone.remove(&vm.id);
            let Some(MeterRecord { meter, .. }) = meters.of_vms.get_mut(&vm.id) else { continue };
            let is_awake = vm.process.as_ref().map(Process::find).transpose()?.flatten().is_some();
            let released = if vm.state == VmState::Hibernated { vm.released_bytes } else { 0 };
            if vm.state == VmState::Running && !is_awake {
                meter.lose_vmm();
            } else if is_awake != meter.holding.is_awake {
                // A crash came between this change and its save.
                meter.hold(Holding { is_awake, memory_bytes: released, ..meter.holding }, vm.since);
            }
        }
        gone.iter().for_each(|id| meters.retire(id, None));
        Ok(meters)
    }

    fn retire(&mut self, id: &VmId, now: Option<Moment>) {
        let Some(MeterRecord { namespace, meter, .. }) = self.of_vms.remove(id) else { return };
        *self.of_deleted.entry(namespace).or_default() +=
            now.map_or(meter.last_reading(), |it| meter.read(it));
        self.unsaved.insert(id.clone());
    }
}

impl Fleet {
    /// Takes in what a VM holds now, and the CPU time of its VMM if that was just read.
    pub(super) fn meter(&self, roster: &mut Roster, id: &VmId, cpu_time: Option<Duration>) {
        let Some(entry) = roster.entries.get(id) else { return };
        let (vmm, is_awake) = (roster.running.get(id), entry.record.state == VmState::Running);
        // A VMM outlasts the commit of its VM's sleep, which is the last chance to read it.
        let cpu_time = cpu_time.or_else(|| vmm.filter(|_| !is_awake)?.cpu_time());
        let MeterRecord { meter, .. } = roster.meters.of_vms.entry(id.clone()).or_insert_with(|| {
            MeterRecord { vm: id.clone(), namespace: entry.record.namespace.clone(), meter: Meter::default() }
        });
        let holding = Holding {
            is_awake,
            memory_bytes: if is_awake { vmm.map_or(0, |it| it.memory_bytes) } else { entry.released_bytes() },
            stored_bytes: match entry.announced.1 {
                // No census has been taken since the orchestrator started.
                0 if !entry.snapshots.is_empty() => meter.holding.stored_bytes,
                bytes => bytes,
            },
        };
        if let Some((vmm, total)) = vmm.zip(cpu_time) {
            meter.count_cpu(&vmm.process.identity().tag, total);
        } else if holding == meter.holding {
            return;
        }
        meter.hold(holding, self.clock.now());
        roster.meters.unsaved.insert(id.clone());
    }

    /// Moves a VM that is about to be deleted into its namespace's sum.
    pub(super) fn close_meter(&self, roster: &mut Roster, id: &VmId) {
        let cpu_time = roster.running.get(id).and_then(|vmm| vmm.cpu_time());
        self.meter(roster, id, cpu_time);
        roster.meters.retire(id, Some(self.clock.now()));
    }

    pub(super) fn save_meters_if_due(&self) {
        if self.clock.now().since(*self.meters_saved.lock()) >= SAVE_EVERY {
            self.save_meters();
        }
    }

    pub(super) fn save_meters(&self) {
        let mut saved = self.meters_saved.lock();
        let (changes, of_deleted) = {
            let meters = &mut self.roster.lock().meters;
            let changes = meters.unsaved.drain().map(|id| (meters.of_vms.get(&id).cloned(), id));
            let changes: Vec<(Option<MeterRecord>, VmId)> = changes.collect();
            let of_deleted = changes.iter().any(|it| it.0.is_none()).then(|| meters.of_deleted.clone());
            (changes, of_deleted)
        };
        if changes.is_empty() {
            return;
        }
        *saved = self.clock.now();
        let written = self.store.catalog.commit_lazily(|transaction| {
            of_deleted.iter().try_for_each(|sums| transaction.put_setting(DELETED_KEY, sums))?;
            changes.iter().try_for_each(|(meter, id)| transaction.set_meter(id, meter.as_ref()))
        });
        if let Err(error) = written {
            log::warn!("usage is not saved yet: {error}");
            self.roster.lock().meters.unsaved.extend(changes.into_iter().map(|it| it.1));
        }
    }

    /// What it reports has been saved, so no later report says less.
    pub fn usage(&self, is_seen: impl Fn(&Name) -> bool) -> UsageReport {
        let prices = self.settings.config.prices.as_ref();
        let (mut vms, mut sums) = {
            let (roster, now) = (&mut *self.roster.lock(), self.clock.now());
            for id in roster.running.keys() {
                let Some(MeterRecord { meter, .. }) = roster.meters.of_vms.get_mut(id) else { continue };
                meter.hold(meter.holding, now);
                roster.meters.unsaved.insert(id.clone());
            }
            let entries = roster.entries.iter().filter(|(_, entry)| is_seen(&entry.record.namespace));
            let vms = entries.map(|(id, entry)| {
                let amounts = roster.meters.of_vms.get(id).map(|it| it.meter.read(now)).unwrap_or_default();
                let (name, namespace) = (entry.record.name.clone(), entry.record.namespace.clone());
                VmUsage {
                    id: id.clone(),
                    name,
                    namespace,
                    state: entry.state(),
                    metered: amounts.priced(prices),
                }
            });
            (Vec::from_iter(vms), roster.meters.of_deleted.clone())
        };
        tokio::task::block_in_place(|| self.save_meters());

        sums.retain(|namespace, _| is_seen(namespace));
        vms.sort_by(|a, b| (&a.namespace, &a.name, &a.id).cmp(&(&b.namespace, &b.name, &b.id)));
        vms.iter().for_each(|vm| *sums.entry(vm.namespace.clone()).or_default() += vm.metered.amounts);
        let mut total = Amounts::default();
        sums.values().for_each(|sum| total += *sum);
        let namespaces = sums
            .into_iter()
            .map(|(namespace, sum)| NamespaceUsage { namespace, metered: sum.priced(prices) });
        UsageReport {
            at: host::now(),
            currency: prices.map(|it| it.currency.clone()),
            vms,
            namespaces: namespaces.collect(),
            total: total.priced(prices),
        }
    }
}
