//! The catalog's VMs and snapshots in memory, with what is known only while the orchestrator runs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokio::sync::mpsc;

use super::Fleet;
use super::driver::{Inbox, Job};
use super::net::{Egress, Listener};
use super::sampler::Usage;
use super::vigil::Vigil;
use crate::guest::Guest;
use crate::host::digest::Digest;
use crate::model::{Change, Error, FullName, Result, SnapshotId, Tier, VmId, VmRef, VmState, text};
use crate::store::{SnapshotRecord, Transaction, VmRow};

#[derive(Default)]
pub struct Roster {
    pub entries: HashMap<VmId, Entry>,
    /// A removed VM has given up its name.
    pub names: BTreeMap<FullName, VmId>,
    pub running: HashMap<VmId, Usage>,
    /// The namespace and memory size of each VM that is starting.
    pub memory_claims: HashMap<VmId, (crate::model::Name, u64)>,
    pub meters: super::metering::Meters,
    heads: HashMap<Digest, Heads>,
    /// The sum of every entry's `released_bytes`.
    pub released_bytes: u64,
}

/// The VMs on this host whose head has a given manifest.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Heads {
    pub asleep: u32,
    pub running: u32,
}

pub struct Entry {
    pub record: VmRow,
    /// A change under way.
    pub phase: Option<VmState>,
    /// Oldest first.
    pub snapshots: Vec<Held>,
    /// Why it must not expire, by who says so.
    pub pins: BTreeMap<String, String>,
    /// The session with its guest, while it runs.
    pub guest: Option<Guest>,
    pub vigil: Arc<Vigil>,
    pub egress: Arc<Egress>,
    pub listeners: Vec<Listener>,
    pub jobs: mpsc::UnboundedSender<Job>,
    /// Held while a workspace snapshot is taken.
    pub workspace_turn: std::sync::Arc<tokio::sync::Mutex<()>>,
    /// What clients were last told of the figures that change without a commit.
    pub announced: (Option<Tier>, u64),
}

pub struct Held {
    pub record: SnapshotRecord,
    pub stored_bytes: u64,
}

/// What one commit does.
#[derive(Default)]
pub struct Changes {
    pub vms: Vec<VmRow>,
    pub snapshots: Vec<SnapshotRecord>,
    pub deleted_snapshots: Vec<(VmId, SnapshotId)>,
    pub deleted_vms: Vec<VmId>,
    /// Whether each of these is to be deleted from the archive.
    pub archive_debts: Vec<(VmId, bool)>,
}

impl Changes {
    pub fn write(&self, transaction: &Transaction) -> Result<()> {
        self.vms.iter().try_for_each(|vm| transaction.put_vm(vm))?;
        self.snapshots.iter().try_for_each(|snapshot| transaction.put_snapshot(snapshot))?;
        self.deleted_snapshots.iter().try_for_each(|(_, id)| transaction.delete_snapshot(id))?;
        self.archive_debts.iter().try_for_each(|(id, is_owed)| transaction.set_archive_debt(id, *is_owed))?;
        self.deleted_vms.iter().try_for_each(|id| transaction.delete_vm(id))
    }
}

impl VmRow {
    pub(super) fn full_name(&self) -> FullName {
        FullName { namespace: self.namespace.clone(), name: self.name.clone() }
    }
}

impl Entry {
    pub fn state(&self) -> VmState {
        self.phase.unwrap_or(self.record.state)
    }

    pub fn snapshot(&self, id: &SnapshotId) -> Option<&Held> {
        self.snapshots.iter().rfind(|held| held.record.id == *id)
    }

    pub fn head(&self) -> Option<&SnapshotRecord> {
        Some(&self.snapshot(self.record.head.as_ref()?)?.record)
    }

    /// Those whose data is on this host.
    pub fn local_snapshots(&self) -> impl Iterator<Item = &SnapshotRecord> {
        self.snapshots.iter().filter(|_| !self.record.is_away()).map(|held| &held.record)
    }

    /// Up to when its head holds its work. It did nothing between that capture and its wake.
    pub fn captured_until(&self) -> Option<crate::model::Timestamp> {
        self.record.last_wake.as_ref().map(|wake| wake.at).max(Some(self.head()?.created_at))
    }

    pub fn released_bytes(&self) -> u64 {
        if self.record.state == VmState::Hibernated { self.record.released_bytes } else { 0 }
    }
}

impl Roster {
    pub fn find(&self, vm: &VmRef) -> Result<&Entry> {
        let (id, name) = match vm {
            VmRef::Id(id) => (Some(id), None),
            VmRef::Name(name) => (self.names.get(name), Some(name)),
        };
        id.and_then(|id| self.entries.get(id)).ok_or_else(|| {
            let error = Error::not_found(format!("there is no VM named {vm}"));
            let neighbours =
                self.names.keys().filter(|it| name.is_some_and(|name| name.namespace == it.namespace));
            let neighbours: Vec<String> = neighbours.map(FullName::to_string).collect();
            match text::nearest(&vm.to_string(), neighbours.iter().map(String::as_str)) {
                _ if name.is_some_and(|name| self.last_removed(name).is_some()) => error
                    .safe("one of that name was removed, and its data is still kept")
                    .hint(format!("torpor recover {vm}")),
                Some(nearest) => error.hint(format!("{nearest}, or torpor ls")),
                None => error.hint("torpor ls"),
            }
        })
    }

    pub fn last_removed(&self, name: &FullName) -> Option<&Entry> {
        let removed = self
            .entries
            .values()
            .filter(|it| it.record.state == VmState::Removed && it.record.full_name() == *name);
        removed.max_by_key(|entry| entry.record.since)
    }

    pub fn heads(&self, manifest: &Digest) -> Heads {
        self.heads.get(manifest).copied().unwrap_or_default()
    }

    pub fn claim_name(&mut self, name: FullName, id: &VmId) -> Result<()> {
        match self.names.entry(name.clone()).or_insert_with(|| id.clone()) == id {
            true => Ok(()),
            false => {
                Err(Error::conflict(format!("a VM named {name} already exists")).safe("it was not touched"))
            }
        }
    }

    /// Lists a VM. Requests for it queue in the inbox until a driver takes that.
    pub fn add(
        &mut self,
        record: VmRow,
        snapshots: Vec<SnapshotRecord>,
        phase: Option<VmState>,
    ) -> Result<Inbox> {
        if record.state != VmState::Removed {
            self.claim_name(record.full_name(), &record.id)?;
        }
        let (jobs, inbox) = mpsc::unbounded_channel();
        let snapshots = snapshots.into_iter().map(|record| Held { record, stored_bytes: 0 }).collect();
        let id = record.id.clone();
        self.entries.insert(
            id.clone(),
            Entry {
                record,
                phase,
                snapshots,
                pins: BTreeMap::new(),
                guest: None,
                vigil: Arc::default(),
                egress: Arc::default(),
                listeners: Vec::new(),
                jobs,
                workspace_turn: Default::default(),
                announced: (None, 0),
            },
        );
        self.count(&id, true);
        Ok(inbox)
    }

    pub fn remove(&mut self, id: &VmId) -> Option<Entry> {
        self.count(id, false);
        let entry = self.entries.remove(id)?;
        self.release_name(&entry.record.full_name(), id);
        Some(entry)
    }

    pub fn release_name(&mut self, name: &FullName, id: &VmId) {
        if self.names.get(name) == Some(id) {
            self.names.remove(name);
        }
    }

    /// Adds an entry to the running totals, or takes it out of them.
    fn count(&mut self, id: &VmId, add: bool) {
        let Some(entry) = self.entries.get(id) else { return };
        let released = entry.released_bytes();
        self.released_bytes =
            if add { self.released_bytes + released } else { self.released_bytes - released };
        let Some(manifest) = entry.head().filter(|_| !entry.record.is_away()).map(|head| head.manifest)
        else {
            return;
        };
        let heads = self.heads.entry(manifest).or_default();
        match entry.record.state {
            VmState::Hibernated => heads.asleep = if add { heads.asleep + 1 } else { heads.asleep - 1 },
            VmState::Running => heads.running = if add { heads.running + 1 } else { heads.running - 1 },
            _ => {}
        }
        if *heads == Heads::default() {
            self.heads.remove(&manifest);
        }
    }
}

impl Fleet {
    /// Mirrors a commit, and tells the clients.
    pub(super) fn apply(&self, changes: Changes) {
        self.sleepers_changed.notify_one();
        let mut roster = self.roster.lock();
        let of_snapshots =
            changes.snapshots.iter().map(|it| &it.vm).chain(changes.deleted_snapshots.iter().map(|it| &it.0));
        let mut touched: Vec<VmId> =
            changes.vms.iter().map(|vm| &vm.id).chain(of_snapshots).cloned().collect();
        touched.sort();
        touched.dedup();
        touched.iter().for_each(|id| roster.count(id, false));

        for record in changes.vms {
            if record.state == VmState::Removed {
                roster.release_name(&record.full_name(), &record.id);
            }
            if let Some(entry) = roster.entries.get_mut(&record.id) {
                entry
                    .snapshots
                    .iter_mut()
                    .filter(|_| record.is_away())
                    .for_each(|held| held.stored_bytes = 0);
                entry.record = record;
            }
        }
        for record in changes.snapshots {
            let Some(entry) = roster.entries.get_mut(&record.vm) else { continue };
            self.housekeeping.note_change(&entry.record.namespace, false);
            match entry.snapshots.iter_mut().find(|held| held.record.id == record.id) {
                Some(held) => held.record = record,
                None => {
                    // Most VMs have one, and there may be ten thousand of them.
                    entry.snapshots.reserve_exact(1);
                    entry.snapshots.push(Held { stored_bytes: record.written_bytes, record });
                }
            }
        }
        for (vm, id) in changes.deleted_snapshots {
            let Some(entry) = roster.entries.get_mut(&vm) else { continue };
            let share: u64 =
                entry.snapshots.extract_if(.., |held| held.record.id == id).map(|it| it.stored_bytes).sum();
            // Its chunks are still on disk, and mostly its successor's; the next census says whose.
            entry.snapshots.last_mut().into_iter().for_each(|latest| latest.stored_bytes += share);
            self.housekeeping.note_change(&entry.record.namespace, true);
            self.bus.publish(Change::SnapshotDeleted(id));
        }
        for id in &touched {
            roster.count(id, true);
            self.announce(&mut roster, id);
        }
        if self.settings.config.archive.url.is_some() {
            self.archivist.note_changes(touched);
        }
        for id in changes.deleted_vms {
            self.forget(&mut roster, id);
        }
    }

    pub(super) fn forget(&self, roster: &mut Roster, id: VmId) {
        self.close_meter(roster, &id);
        let Some(entry) = roster.remove(&id) else { return };
        self.housekeeping.note_change(&entry.record.namespace, true);
        entry
            .snapshots
            .into_iter()
            .for_each(|held| self.bus.publish(Change::SnapshotDeleted(held.record.id)));
        self.bus.publish(Change::VmDeleted(id));
    }
}
