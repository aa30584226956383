//! Makes changes durable in the catalog, and then visible in the registry and to every service.
//!
//! Changes that arrive while a commit is being written share the next one, so ten thousand expiries do not
//! wait for the disk ten thousand times.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::archive::Archivist;
use super::events::{Message, Outbox};
use super::metering::Meters;
use super::record::VmRecord;
use super::registry::VmChange;
use super::shared::Shared;
use super::storage::Housekeeper;
use super::timers::Timers;
use crate::model::{Error, Restore, Result, SnapshotId, VmId};
use crate::runtime::Runtimes;
use crate::store::{SnapshotRecord, Transaction};

/// Changes that become true together or not at all.
#[derive(Default)]
pub struct Changes {
    pub vms: Vec<Arc<VmRecord>>,
    pub snapshots: Vec<SnapshotRecord>,
    pub deleted_snapshots: Vec<(VmId, SnapshotId)>,
    pub deleted_vms: Vec<VmId>,
    /// Whether each of these VMs is to be deleted from the archive.
    pub archive_debts: Vec<(VmId, bool)>,
    pub webhooks: Vec<Message>,
    /// A wake, for the history of wakes.
    pub restore: Option<Restore>,
    /// A power cut may lose these changes, so they wait for no disk.
    pub is_lazy: bool,
}

pub struct Committer {
    pub shared: Arc<Shared>,
    pub outbox: Arc<Outbox>,
    pub meters: Arc<Meters>,
    pub timers: Arc<Timers>,
    pub housekeeper: Arc<Housekeeper>,
    pub archivist: Arc<Archivist>,
    pub runtimes: Arc<Runtimes>,
    pub queue: CommitQueue,
}

#[derive(Default)]
pub struct CommitQueue {
    waiting: Mutex<Vec<(Changes, oneshot::Sender<Result<()>>)>>,
    /// Its holder writes all that is waiting.
    writer: Mutex<()>,
}

impl Committer {
    pub async fn commit(self: &Arc<Self>, changes: Changes) -> Result<()> {
        let (sender, outcome) = oneshot::channel();
        let is_first = {
            let mut waiting = self.queue.waiting.lock();
            waiting.push((changes, sender));
            waiting.len() == 1
        };
        if is_first {
            // On a thread of its own, so that the caller's actor goes on answering requests meanwhile.
            let committer = self.clone();
            tokio::task::spawn_blocking(move || committer.write_waiting());
        }
        outcome.await.unwrap_or_else(|_| Err(Error::failed("a commit was cut short")))
    }

    fn write_waiting(&self) {
        let _writer = self.queue.writer.lock();
        let batch = std::mem::take(&mut *self.queue.waiting.lock());
        let catalog = &self.shared.store.catalog;
        let write = |transaction: &Transaction| {
            batch.iter().try_for_each(|(changes, _)| self.write(transaction, changes))
        };
        let is_lazy = batch.iter().all(|(changes, _)| changes.is_lazy);
        let written = if is_lazy { catalog.commit_lazily(write) } else { catalog.commit(write) };
        for (changes, sender) in batch {
            if written.is_ok() {
                self.apply(changes);
            }
            let _ = sender.send(written.clone());
        }
        self.fill_pool();
    }

    fn write(&self, transaction: &Transaction, changes: &Changes) -> Result<()> {
        for record in &changes.vms {
            transaction.put_vm(&record.to_row())?;
        }
        for snapshot in &changes.snapshots {
            transaction.put_snapshot(snapshot)?;
        }
        for (_, id) in &changes.deleted_snapshots {
            transaction.delete_snapshot(id)?;
        }
        for (id, is_owed) in &changes.archive_debts {
            transaction.set_archive_debt(id, *is_owed)?;
        }
        for id in &changes.deleted_vms {
            transaction.delete_vm(id)?;
        }
        for message in &changes.webhooks {
            self.outbox.queue(transaction, message)?;
        }
        changes.restore.iter().try_for_each(|restore| transaction.add_restore(restore))
    }

    /// Makes changes visible without writing them, which is right only for what a restart would find anyway.
    pub fn apply(&self, changes: Changes) {
        let mut by_vm = BTreeMap::<VmId, VmChange>::new();
        for record in changes.vms {
            let change = by_vm.entry(record.id.clone()).or_default();
            change.record = Some(record);
        }
        for snapshot in changes.snapshots {
            by_vm.entry(snapshot.vm.clone()).or_default().snapshots.push(snapshot);
        }
        for (vm, id) in changes.deleted_snapshots {
            by_vm.entry(vm).or_default().deleted_snapshots.push(id);
        }
        for id in &changes.deleted_vms {
            self.meters.close(id);
            self.shared.lease.forget(id);
        }
        let changed: Vec<VmId> = by_vm.keys().cloned().collect();
        for (namespace, effect) in self.shared.registry.apply(by_vm, &changes.deleted_vms) {
            self.housekeeper.note_effect(&namespace, effect);
        }
        for id in changed.iter().chain(&changes.deleted_vms) {
            self.meters.observe(id, None);
            self.timers.reschedule(id);
        }
        self.archivist.note_changes(changed);
    }

    /// Has processes wait for the VMs that slept last, which are the likeliest to wake next.
    pub fn fill_pool(&self) {
        let count = self.shared.settings().config.pool.vmms.into();
        self.runtimes.want_pooled(self.shared.registry.latest_sleepers(count));
    }
}
