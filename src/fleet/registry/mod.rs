//! Every VM and snapshot of the home, in memory. Clients are told of each change to it.
//!
//! Only this file locks the table, and never for longer than a page of VMs takes. A closure that is
//! given an entry runs under that lock, so it must not call the registry again.

mod entry;
mod table;
mod view;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

pub use entry::{Entry, RunningVm, StandbyProcess, StandbyState, Transient, WarningSource};
use parking_lot::{Mutex, MutexGuard};
use table::Table;
pub use table::{Heads, StoreEffect, VmChange};
use view::Viewer;

use super::clock::Clock;
use super::events::Bus;
use super::record::VmRecord;
use crate::host::digest::Digest;
use crate::host::settings::{Reloadable, Settings};
use crate::model::{
    Change, Error, FullName, Intent, Name, Notice, Result, Snapshot, SnapshotId, Vm, VmId, VmRef, VmState,
};
use crate::store::{Artifact, MachineSpec, Store};

/// How many VMs a walk over all of them looks at before it lets others have the lock.
const PAGE: usize = 256;
/// When more VMs than this change for one reason, clients are told to read the fleet again instead.
const MOST_ANNOUNCED: usize = 500;

pub struct Registry {
    table: Mutex<Table>,
    settings: Arc<Reloadable>,
    store: Arc<Store>,
    clock: Arc<Clock>,
    bus: Arc<Bus>,
}

/// Keeps names, and places in a namespace's quota, for VMs that are about to be listed.
pub struct Reservation<'a> {
    registry: &'a Registry,
    pub names: Vec<(FullName, VmId)>,
    namespace: Name,
    places: usize,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut table = self.registry.table.lock();
        table.namespaces.entry(self.namespace.clone()).or_default().vms -= self.places;
        for (name, id) in &self.names {
            let record = table.entries.get(id).map(|entry| &entry.record);
            let is_used = record.is_some_and(|vm| vm.state() != VmState::Removed && vm.full_name() == *name);
            if !is_used && table.names.get(name) == Some(id) {
                table.names.remove(name);
            }
        }
    }
}

impl Registry {
    pub fn new(settings: Arc<Reloadable>, store: Arc<Store>, clock: Arc<Clock>, bus: Arc<Bus>) -> Self {
        Self { table: Mutex::default(), settings, store, clock, bus }
    }

    pub fn find(&self, vm: &VmRef) -> Result<Arc<VmRecord>> {
        Ok(self.table.lock().find(vm)?.record.clone())
    }

    pub fn record(&self, id: &VmId) -> Result<Arc<VmRecord>> {
        self.find(&id.clone().into())
    }

    /// The VM that has the name and is `wanted`, or else the removed VM that had the name last.
    pub fn find_or_removed(&self, vm: &VmRef, is_wanted: impl Fn(&VmRecord) -> bool) -> Result<VmId> {
        let table = self.table.lock();
        let found = table.find(vm).map(|entry| &entry.record);
        if let VmRef::Name(name) = vm
            && !found.as_ref().is_ok_and(|record| is_wanted(record))
            && let Some(removed) = table.last_removed(name)
        {
            return Ok(removed.clone());
        }
        Ok(found?.id.clone())
    }

    /// The VMs whose ids begin with `written`, unless that is or was the name of one.
    pub fn abbreviated_by(&self, written: &FullName, intent: Intent) -> Vec<Arc<VmRecord>> {
        let Some(beginning) = VmId::beginning_for(&written.to_string(), intent) else { return Vec::new() };
        let table = self.table.lock();
        if table.names.contains_key(written) || table.last_removed(written).is_some() {
            return Vec::new();
        }
        let entries = table.entries.range(VmId::first_with(&beginning)..);
        let matching = entries.take_while(|(id, _)| id.as_str().starts_with(&beginning));
        matching.map(|(_, entry)| entry.record.clone()).collect()
    }

    pub fn read<T>(&self, id: &VmId, read: impl FnOnce(&Entry) -> T) -> Option<T> {
        self.table.lock().entries.get(id).map(read)
    }

    pub fn running(&self, id: &VmId) -> Option<RunningVm> {
        self.read(id, |entry| entry.running().cloned())?
    }

    /// Collects something of each VM that has a process.
    pub fn collect_running<T>(&self, mut read: impl FnMut(&Entry, &RunningVm) -> Option<T>) -> Vec<T> {
        let table = self.table.lock();
        let entries = table.running.iter().filter_map(|id| table.entries.get(id));
        entries.filter_map(|entry| read(entry, entry.running()?)).collect()
    }

    /// Collects something of each VM that is on standby.
    pub fn collect_on_standby<T>(&self, mut read: impl FnMut(&Entry, &StandbyProcess) -> T) -> Vec<T> {
        let table = self.table.lock();
        let entries = table.on_standby.iter().filter_map(|id| table.entries.get(id));
        entries.filter_map(|entry| Some(read(entry, entry.standby()?))).collect()
    }

    /// Collects something of each VM. A VM that is added or deleted meanwhile may be missed.
    pub fn collect<T>(&self, mut read: impl FnMut(&Entry) -> Option<T>) -> Vec<T> {
        let mut collected = Vec::new();
        self.walk(|table, id| collected.extend(table.entries.get(id).and_then(&mut read)));
        collected
    }

    fn walk(&self, mut visit: impl FnMut(&mut Table, &VmId)) {
        let mut start = Bound::Unbounded;
        loop {
            let mut table = self.table.lock();
            let page = table.entries.range((start, Bound::Unbounded)).take(PAGE);
            let mut ids: Vec<VmId> = page.map(|(id, _)| id.clone()).collect();
            for id in &ids {
                visit(&mut table, id);
            }
            MutexGuard::unlock_fair(table);
            let Some(last) = ids.pop() else { return };
            start = Bound::Excluded(last);
        }
    }

    /// The machines of the VMs that fell asleep last and are not on standby, the latest first.
    pub fn latest_sleepers(&self, count: usize) -> Vec<MachineSpec> {
        let table = self.table.lock();
        let ids = table.sleepers.iter().rev().map(|(_, id)| id).filter(|id| !table.on_standby.contains(id));
        let entries = ids.take(count).filter_map(|id| table.entries.get(id));
        entries.map(|entry| MachineSpec::clone(&entry.record.machine)).collect()
    }

    pub fn released_bytes(&self) -> u64 {
        self.table.lock().released_bytes
    }

    pub fn heads(&self, manifest: &Digest) -> Heads {
        self.table.lock().heads.get(manifest).copied().unwrap_or_default()
    }

    /// Every manifest that a namespace needs on this host, with the number of snapshots that have it.
    pub fn manifests(&self, namespace: &Name) -> HashMap<Digest, u32> {
        let table = self.table.lock();
        let manifests =
            table.namespaces.get(namespace).into_iter().flat_map(|namespace| &namespace.manifests);
        manifests.map(|(manifest, used)| (*manifest, used.snapshots)).collect()
    }

    /// Takes in what a census found each manifest's snapshots to cost together.
    pub fn set_stored_bytes(&self, namespace: &Name, costs: impl IntoIterator<Item = (Digest, u64)>) {
        let mut table = self.table.lock();
        let Some(namespace) = table.namespaces.get_mut(namespace) else { return };
        for (manifest, stored_bytes) in costs {
            namespace.manifests.entry(manifest).and_modify(|used| used.stored_bytes = stored_bytes);
        }
    }

    pub fn namespace_stored_bytes(&self, namespace: &Name) -> u64 {
        let table = self.table.lock();
        let manifests =
            table.namespaces.get(namespace).into_iter().flat_map(|namespace| &namespace.manifests);
        manifests.map(|(_, used)| used.stored_bytes).sum()
    }

    pub fn vm_stored_bytes(&self, id: &VmId) -> u64 {
        let table = self.table.lock();
        let Some(entry) = table.entries.get(id) else { return 0 };
        entry.snapshots().map(|snapshot| table.stored_bytes(entry, snapshot)).sum()
    }

    /// The base images and programs that VMs on this host need. It is read under one lock, since a VM
    /// that was missed would lose its files.
    pub fn needed_artifacts(&self) -> HashSet<Artifact> {
        let table = self.table.lock();
        let mut needed = HashSet::new();
        let mut previous = None;
        for entry in table.entries.values().filter(|entry| !entry.record.is_away()) {
            let of_snapshots = entry.snapshots().map(|snapshot| &snapshot.origin.hardware);
            for machine in of_snapshots.chain([&*entry.record.machine]) {
                if previous.replace(machine) != Some(machine) {
                    needed.extend(machine.artifacts());
                }
            }
        }
        needed
    }

    pub fn vms_in(&self, namespace: &Name) -> usize {
        self.table.lock().namespaces.get(namespace).map_or(0, |namespace| namespace.vms)
    }

    /// Reserves one name for a VM. `check_quota` is given the number of VMs that the namespace has.
    pub fn reserve_name(
        &self,
        name: FullName,
        id: &VmId,
        places: usize,
        check_quota: impl FnOnce(usize) -> Result<()>,
    ) -> Result<Reservation<'_>> {
        let namespace = name.namespace.clone();
        self.reserve(&namespace, places, check_quota, |table| {
            if table.names.get(&name).is_some_and(|holder| holder != id) {
                return Err(
                    Error::conflict(format!("a VM named {name} already exists")).safe("it was not touched")
                );
            }
            Ok(vec![(name, id.clone())])
        })
    }

    /// Reserves the first `count` of `candidates` that are free, each for a new id.
    pub fn reserve_free_names(
        &self,
        namespace: &Name,
        candidates: impl Iterator<Item = Result<Name>>,
        count: usize,
        places: usize,
        check_quota: impl FnOnce(usize) -> Result<()>,
    ) -> Result<Reservation<'_>> {
        self.reserve(namespace, places, check_quota, |table| {
            let names = candidates.map(|name| Ok(FullName { namespace: namespace.clone(), name: name? }));
            let free = names.filter(|name| !name.as_ref().is_ok_and(|name| table.names.contains_key(name)));
            free.take(count)
                .map(|name| name.map(|name| (name, VmId::from_random(crate::host::random()))))
                .collect()
        })
    }

    fn reserve(
        &self,
        namespace: &Name,
        places: usize,
        check_quota: impl FnOnce(usize) -> Result<()>,
        choose: impl FnOnce(&Table) -> Result<Vec<(FullName, VmId)>>,
    ) -> Result<Reservation<'_>> {
        let mut table = self.table.lock();
        if places > 0 {
            check_quota(table.namespaces.get(namespace).map_or(0, |namespace| namespace.vms))?;
        }
        let names = choose(&table)?;
        table.names.extend(names.iter().cloned());
        table.namespaces.entry(namespace.clone()).or_default().vms += places;
        Ok(Reservation { registry: self, names, namespace: namespace.clone(), places })
    }

    /// Lists a VM that the catalog had at start-up. Nobody listens yet.
    pub fn load(&self, id: &VmId, change: VmChange) {
        self.table.lock().apply(id, change);
    }

    /// Mirrors a commit, and returns what it means for each namespace's store.
    pub fn apply(&self, changes: BTreeMap<VmId, VmChange>, deleted: &[VmId]) -> Vec<(Name, StoreEffect)> {
        let mut table = self.table.lock();
        let mut effects = Vec::new();
        let changed: Vec<VmId> = changes.keys().cloned().collect();
        for (id, change) in changes {
            for snapshot in &change.deleted_snapshots {
                self.bus.publish(Change::SnapshotDeleted(snapshot.clone()));
            }
            let effect = table.apply(&id, change);
            effects.extend(table.entries.get(&id).map(|entry| (entry.record.namespace.clone(), effect)));
        }
        // They are announced afterwards, because each new fork changes the share of all the others.
        for id in &changed {
            self.announce_locked(&mut table, id);
        }
        for id in deleted {
            let Some((entry, effect)) = table.delete(id) else { continue };
            for snapshot in entry.snapshots() {
                self.bus.publish(Change::SnapshotDeleted(snapshot.id.clone()));
            }
            self.bus.publish(Change::VmDeleted(id.clone()));
            effects.push((entry.record.namespace.clone(), effect));
        }
        effects
    }

    /// Changes what is known of a VM only in memory, and tells the clients.
    pub fn update<T>(&self, id: &VmId, change: impl FnOnce(&mut Transient) -> T) -> Option<T> {
        let mut table = self.table.lock();
        let result = update_transient(&mut table, id, change);
        self.announce_locked(&mut table, id);
        result
    }

    /// As `update`, for a change that is too small or too frequent for an event of its own.
    pub fn update_quietly<T>(&self, id: &VmId, change: impl FnOnce(&mut Transient) -> T) -> Option<T> {
        update_transient(&mut self.table.lock(), id, change)
    }

    pub fn set_phase(&self, id: &VmId, phase: Option<VmState>) {
        if self.read(id, Entry::phase).is_some_and(|present| present != phase) {
            self.update(id, |transient| transient.phase = phase);
        }
    }

    /// Sets or clears the warning from one source, and says whether there was one before.
    pub fn set_warning(&self, id: &VmId, source: WarningSource, warning: Option<String>) -> bool {
        let former = self.update_quietly(id, |transient| match warning.clone() {
            Some(warning) => transient.warnings.insert(source, warning),
            None => transient.warnings.remove(&source),
        });
        let former = former.flatten();
        if former != warning {
            self.announce(id);
        }
        former.is_some()
    }

    /// Tells the clients how a VM stands, and of those of its snapshots that have changed.
    pub fn announce(&self, id: &VmId) {
        self.announce_locked(&mut self.table.lock(), id);
    }

    fn announce_locked(&self, table: &mut Table, id: &VmId) {
        self.note_figures(table, id, self.bus.has_listeners());
    }

    /// Remembers a VM's figures as the ones that clients have, after sending them if `is_sent`.
    fn note_figures(&self, table: &mut Table, id: &VmId, is_sent: bool) {
        let viewer = self.viewer(table);
        let Some(entry) = table.entries.get(id) else { return };
        if is_sent {
            self.bus.publish(Change::Vm(Box::new(viewer.vm(entry))));
        }
        let mut changed = Vec::new();
        for (position, listed) in entry.snapshots.iter().enumerate() {
            let figures = viewer.snapshot_figures(entry, &listed.record);
            if listed.is_news(figures) {
                changed.push((position, figures));
                if is_sent {
                    self.bus.publish(Change::Snapshot(Box::new(viewer.snapshot(entry, &listed.record))));
                }
            }
        }
        let figures = viewer.figures(entry);
        let Some(entry) = table.entries.get_mut(id) else { return };
        entry.announced = figures;
        for (position, figures) in changed {
            entry.snapshots[position].announced = Some(figures);
        }
    }

    /// Announces the VMs whose tier or size has changed, or that of one of their snapshots, and returns them.
    pub fn announce_figures(&self) -> Vec<VmId> {
        self.announce_where("the sizes of many VMs have changed", |viewer, entry| {
            viewer.figures(entry).differ_visibly(entry.announced)
                || entry
                    .snapshots
                    .iter()
                    .any(|listed| listed.is_news(viewer.snapshot_figures(entry, &listed.record)))
        })
    }

    /// Announces the VMs that look different under the present settings than under `former`.
    pub fn announce_settings(&self, former: &Arc<Settings>) {
        self.announce_where("the configuration has changed many VMs", |viewer, entry| {
            Viewer { settings: former.clone(), ..*viewer }.vm(entry) != viewer.vm(entry)
        });
    }

    /// Announces the forks of a VM that was renamed, since each shows its parent's name.
    pub fn announce_forks_of(&self, parent: &VmId) {
        self.announce_where("the parent of many VMs was renamed", |_, entry| {
            entry.record.parent.as_ref().is_some_and(|(id, _)| id == parent)
        });
    }

    /// Announces that every date has moved with the host's.
    pub fn announce_dates(&self) {
        self.bus.publish(gap("the host's date was changed"));
    }

    fn announce_where(&self, reason: &str, has_changed: impl Fn(&Viewer, &Entry) -> bool) -> Vec<VmId> {
        let mut changed = Vec::new();
        self.walk(|table, id| {
            if table.entries.get(id).is_some_and(|entry| has_changed(&self.viewer(table), entry)) {
                changed.push(id.clone());
            }
        });
        let is_sent = changed.len() <= MOST_ANNOUNCED && self.bus.has_listeners();
        for id in &changed {
            self.note_figures(&mut self.table.lock(), id, is_sent);
        }
        if changed.len() > MOST_ANNOUNCED {
            self.bus.publish(gap(reason));
        }
        changed
    }

    fn viewer<'a>(&'a self, table: &'a Table) -> Viewer<'a> {
        Viewer { table, settings: self.settings.current(), clock: &self.clock, warm: &self.store.warm }
    }

    pub fn vm(&self, vm: &VmRef) -> Result<Vm> {
        let table = self.table.lock();
        Ok(self.viewer(&table).vm(table.find(vm)?))
    }

    /// The ids of all VMs by namespace and name, and then of the removed ones, the longest removed first.
    pub fn ids(&self, include_removed: bool) -> Vec<VmId> {
        let table = self.table.lock();
        let mut ids: Vec<VmId> = table.names.values().cloned().collect();
        if include_removed {
            let mut removed: Vec<_> = table.removed.iter().map(|(_, since, id)| (since, id)).collect();
            removed.sort();
            ids.extend(removed.into_iter().map(|(_, id)| id.clone()));
        }
        ids
    }

    /// The snapshots of all VMs but the removed ones, each with its VM, oldest first.
    pub fn snapshot_ids(&self) -> Vec<(VmId, SnapshotId)> {
        let mut all = Vec::new();
        self.walk(|table, id| {
            let entry = table.entries.get(id).filter(|entry| entry.record.state() != VmState::Removed);
            for snapshot in entry.into_iter().flat_map(Entry::snapshots) {
                all.push((snapshot.created_at, (id.clone(), snapshot.id.clone())));
            }
        });
        all.sort_by_key(|(created_at, _)| *created_at);
        all.into_iter().map(|(_, ids)| ids).collect()
    }

    pub fn snapshot(&self, vm: &VmId, id: &SnapshotId) -> Result<Snapshot> {
        let table = self.table.lock();
        let found = table.entries.get(vm).and_then(|entry| Some((entry, entry.snapshot(id)?)));
        let (entry, snapshot) =
            found.ok_or_else(|| Error::not_found(format!("there is no snapshot {id}")))?;
        Ok(self.viewer(&table).snapshot(entry, snapshot))
    }

    /// Oldest first.
    pub fn snapshots(&self, vm: &VmRef) -> Result<Vec<Snapshot>> {
        let table = self.table.lock();
        let entry = table.find(vm)?;
        let viewer = self.viewer(&table);
        Ok(entry.snapshots().map(|snapshot| viewer.snapshot(entry, snapshot)).collect())
    }
}

fn update_transient<T>(table: &mut Table, id: &VmId, change: impl FnOnce(&mut Transient) -> T) -> Option<T> {
    let entry = table.entries.get_mut(id)?;
    let result = change(entry.transient.get_or_insert_default());
    entry.transient.take_if(|transient| transient.is_empty());
    if entry.standby().is_some() {
        table.on_standby.insert(id.clone());
    } else {
        table.on_standby.remove(id);
    }
    if entry.running().is_some() {
        table.running.insert(id.clone());
    } else {
        table.running.remove(id);
    }
    Some(result)
}

fn gap(reason: &str) -> Change {
    Change::Gap(Notice { vm_id: None, message: reason.into() })
}
