//! The map of VMs, with the indexes that keep every question about it from costing a walk over all of them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use super::entry::{Entry, ListedSnapshot};
use crate::fleet::record::VmRecord;
use crate::host::digest::Digest;
use crate::model::retention::Moment;
use crate::model::{Error, FullName, Name, Result, SnapshotId, VmId, VmRef, VmState, text};
use crate::store::{MachineSpec, Origin, SnapshotRecord};

/// How many names on each side of a mistyped one are searched for a suggestion.
const NEIGHBOURS: usize = 500;

#[derive(Default)]
pub struct Table {
    pub entries: BTreeMap<VmId, Entry>,
    /// The names that are taken, or are reserved for a commit to come. A removed VM has given its name up.
    pub names: BTreeMap<FullName, VmId>,
    pub removed: BTreeSet<(FullName, Moment, VmId)>,
    pub running: BTreeSet<VmId>,
    pub on_standby: BTreeSet<VmId>,
    /// The VMs that sleep on this host and may wake, in the order in which they fell asleep.
    pub sleepers: BTreeSet<(Moment, VmId)>,
    pub namespaces: HashMap<Name, Namespace>,
    pub heads: HashMap<Digest, Heads>,
    /// The memory that all hibernated VMs have given back.
    pub released_bytes: u64,
    machines: Interned<MachineSpec>,
    origins: Interned<Origin>,
}

#[derive(Default)]
pub struct Namespace {
    /// The VMs that count against the quota, with the names that are reserved for more.
    pub vms: usize,
    /// The manifests that snapshots on this host lead to.
    pub manifests: HashMap<Digest, ManifestUse>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct ManifestUse {
    pub snapshots: u32,
    /// What those snapshots cost together.
    pub stored_bytes: u64,
}

/// How many VMs on this host have a manifest as their head.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Heads {
    pub asleep: u32,
    pub running: u32,
}

/// What one commit does to one VM.
#[derive(Default)]
pub struct VmChange {
    pub record: Option<Arc<VmRecord>>,
    pub snapshots: Vec<SnapshotRecord>,
    pub deleted_snapshots: Vec<SnapshotId>,
}

/// What a change means for the store.
#[derive(Debug, Clone, Copy, Default)]
pub struct StoreEffect {
    /// The shares that snapshots have of the store have moved.
    pub shares_changed: bool,
    /// Some chunks or artifacts may no longer be needed.
    pub made_garbage: bool,
    /// Some warm files may no longer be needed.
    pub freed_head: bool,
}

/// One copy of each value, since all the forks of a VM have the same.
struct Interned<T>(HashSet<Arc<T>>);

impl<T> Default for Interned<T> {
    fn default() -> Self {
        Self(HashSet::new())
    }
}

impl<T: Eq + Hash> Interned<T> {
    fn share(&mut self, value: &Arc<T>) -> Arc<T> {
        if let Some(shared) = self.0.get(value) {
            return shared.clone();
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|shared| Arc::strong_count(shared) > 1);
        }
        self.0.insert(value.clone());
        value.clone()
    }
}

pub fn counts_against_quota(record: &VmRecord) -> bool {
    record.state() != VmState::Removed && !record.is_sealed()
}

impl Table {
    pub fn find(&self, vm: &VmRef) -> Result<&Entry> {
        let id = match vm {
            VmRef::Id(id) => Some(id),
            VmRef::Name(name) => self.names.get(name),
        };
        let entry = id.and_then(|id| self.entries.get(id));
        // A removed VM's name may be reserved again for its recovery.
        let is_named =
            |entry: &&Entry| matches!(vm, VmRef::Id(_)) || entry.record.state() != VmState::Removed;
        entry.filter(is_named).ok_or_else(|| self.not_found(vm))
    }

    fn not_found(&self, vm: &VmRef) -> Error {
        let error = Error::not_found(format!("there is no VM named {vm}"));
        let VmRef::Name(name) = vm else { return error.hint("torpor ls") };
        if self.last_removed(name).is_some() {
            return error
                .safe("one of that name was removed, and its data is still kept")
                .hint(format!("torpor recover {vm}"));
        }
        let before = self.names.range(..name).rev().take(NEIGHBOURS);
        let after = self.names.range(name..).take(NEIGHBOURS);
        let neighbours = before.chain(after).filter(|(other, _)| other.namespace == name.namespace);
        let neighbours: Vec<String> = neighbours.map(|(other, _)| other.to_string()).collect();
        match text::nearest(&vm.to_string(), neighbours.iter().map(String::as_str)) {
            Some(nearest) => error.hint(format!("{nearest}, or torpor ls")),
            None => error.hint("torpor ls"),
        }
    }

    /// The VM of that name which was removed last.
    pub fn last_removed(&self, name: &FullName) -> Option<&VmId> {
        let first = (name.clone(), Moment::default(), VmId::from_random([0; 8]));
        let namesakes = self.removed.range(first..).take_while(|(other, ..)| other == name);
        namesakes.last().map(|(.., id)| id)
    }

    /// One snapshot's fair share of the chunk store.
    pub fn stored_bytes(&self, entry: &Entry, snapshot: &SnapshotRecord) -> u64 {
        if entry.record.is_away() {
            return 0;
        }
        let manifests = self.namespaces.get(&entry.record.namespace).map(|namespace| &namespace.manifests);
        let used = manifests.and_then(|manifests| manifests.get(&snapshot.manifest));
        used.map_or(0, |used| used.stored_bytes / u64::from(used.snapshots.max(1)))
    }

    /// Lists a new VM, or changes one.
    pub fn apply(&mut self, id: &VmId, change: VmChange) -> StoreEffect {
        let mut entry = match (self.take(id), &change.record) {
            (Some(entry), _) => entry,
            (None, Some(record)) => Entry::new(record.clone()),
            (None, None) => return StoreEffect::default(),
        };
        let before = Footprint::of(&entry);
        if let Some(mut record) = change.record {
            if record.name != entry.record.name {
                entry.snapshots.iter_mut().for_each(|listed| listed.announced = None);
            }
            let machine = self.machines.share(&record.machine);
            if !Arc::ptr_eq(&machine, &record.machine) {
                Arc::make_mut(&mut record).machine = machine;
            }
            entry.record = record;
        }
        entry.snapshots.retain(|listed| !change.deleted_snapshots.contains(&listed.record.id));
        // Most VMs have one snapshot, so no room is kept for more.
        entry.snapshots.reserve_exact(change.snapshots.len());
        let listed_before = entry.snapshots.len();
        for mut record in change.snapshots {
            record.origin = self.origins.share(&record.origin);
            match entry.snapshots[..listed_before].iter_mut().find(|listed| listed.record.id == record.id) {
                Some(listed) => listed.record = record,
                None => entry.snapshots.push(ListedSnapshot { record, announced: None }),
            }
        }
        let after = Footprint::of(&entry);
        let namespace = entry.record.namespace.clone();
        self.index(&entry, true);
        self.entries.insert(id.clone(), entry);
        self.settle(&namespace, before, after)
    }

    pub fn delete(&mut self, id: &VmId) -> Option<(Entry, StoreEffect)> {
        let entry = self.take(id)?;
        self.running.remove(id);
        self.on_standby.remove(id);
        let mut effect = self.settle(&entry.record.namespace, Footprint::of(&entry), Footprint::default());
        effect.made_garbage |= entry.head().is_none_or(|head| head.origin.hardware != *entry.record.machine);
        Some((entry, effect))
    }

    fn take(&mut self, id: &VmId) -> Option<Entry> {
        let entry = self.entries.remove(id)?;
        self.index(&entry, false);
        Some(entry)
    }

    /// Adds an entry to every index, or takes it out of them.
    fn index(&mut self, entry: &Entry, is_added: bool) {
        let record = &entry.record;
        let step = |count: &mut u32| *count = if is_added { *count + 1 } else { *count - 1 };
        if record.state() == VmState::Removed {
            toggle(&mut self.removed, (record.full_name(), record.since, record.id.clone()), is_added);
        } else if is_added {
            self.names.insert(record.full_name(), record.id.clone());
        } else {
            self.names.remove(&record.full_name());
        }
        if record.state() == VmState::Hibernated && !record.schedule.held && !record.is_away() {
            toggle(&mut self.sleepers, (record.since, record.id.clone()), is_added);
        }
        let namespace = self.namespaces.entry(record.namespace.clone()).or_default();
        let counted = usize::from(counts_against_quota(record));
        if is_added {
            namespace.vms += counted;
            self.released_bytes += record.released_bytes();
        } else {
            namespace.vms -= counted;
            self.released_bytes -= record.released_bytes();
        }
        for snapshot in entry.local_snapshots() {
            let new = ManifestUse { snapshots: 0, stored_bytes: snapshot.written_bytes };
            step(&mut namespace.manifests.entry(snapshot.manifest).or_insert(new).snapshots);
        }
        if let Some(manifest) = Footprint::local_head(entry) {
            let heads = self.heads.entry(manifest).or_default();
            step(if record.state() == VmState::Running { &mut heads.running } else { &mut heads.asleep });
        }
    }

    /// Drops what a change has left unused from the indexes.
    fn settle(&mut self, namespace: &Name, before: Footprint, after: Footprint) -> StoreEffect {
        let mut effect =
            StoreEffect { shares_changed: before.manifests != after.manifests, ..Default::default() };
        if let Some(head) = before.head
            && self.heads.get(&head) == Some(&Heads::default())
        {
            self.heads.remove(&head);
            effect.freed_head = true;
        }
        let manifests = &mut self.namespaces.entry(namespace.clone()).or_default().manifests;
        for manifest in &before.manifests {
            if let Some(&ManifestUse { snapshots: 0, stored_bytes }) = manifests.get(manifest) {
                manifests.remove(manifest);
                effect.made_garbage = true;
                // Its chunks are still on disk, and mostly its successor's. The next census says whose.
                if let Some(successor) = after.manifests.last().and_then(|latest| manifests.get_mut(latest)) {
                    successor.stored_bytes += stored_bytes;
                }
            }
        }
        effect
    }
}

/// The manifests that one VM needs on this host.
#[derive(Default)]
struct Footprint {
    manifests: Vec<Digest>,
    head: Option<Digest>,
}

impl Footprint {
    fn of(entry: &Entry) -> Self {
        let manifests = entry.local_snapshots().map(|snapshot| snapshot.manifest).collect();
        Self { manifests, head: Self::local_head(entry) }
    }

    /// The manifest whose warm files the VM maps, or would map at its next wake.
    fn local_head(entry: &Entry) -> Option<Digest> {
        if entry.record.is_away() || !matches!(entry.record.state(), VmState::Running | VmState::Hibernated) {
            return None;
        }
        Some(entry.head()?.manifest)
    }
}

fn toggle<T: Ord>(set: &mut BTreeSet<T>, member: T, is_added: bool) {
    if is_added {
        set.insert(member);
    } else {
        set.remove(&member);
    }
}
