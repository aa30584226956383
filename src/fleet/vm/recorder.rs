//! Changes one VM's record. An operation and a request answered beside it may both do so, one after the other.

use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::{Mutex, MutexGuard};

use crate::fleet::commit::Changes;
use crate::fleet::events::Message;
use crate::fleet::record::{Lifecycle, VmRecord};
use crate::fleet::services::Services;
use crate::model::retention::Moment;
use crate::model::{Error, Result, SnapshotId};
use crate::store::SnapshotRecord;

pub struct Recorder {
    pub services: Arc<Services>,
    /// The record as it was last committed. It is still here after the VM has been deleted.
    record: ArcSwap<VmRecord>,
    /// Held from the reading of the record until its commit.
    writing: Mutex<()>,
}

/// A change in the making. Dropping it changes nothing.
pub struct Draft<'a> {
    pub record: VmRecord,
    pub changes: Changes,
    pub now: Moment,
    recorder: &'a Recorder,
    _writing: MutexGuard<'a, ()>,
}

impl Recorder {
    pub fn new(services: Arc<Services>, record: Arc<VmRecord>) -> Self {
        Self { services, record: ArcSwap::new(record), writing: Mutex::default() }
    }

    pub fn record(&self) -> Arc<VmRecord> {
        self.record.load_full()
    }

    /// Waits for any other change to the VM to be committed, and begins one from the result.
    pub async fn draft(&self) -> Draft<'_> {
        let writing = self.writing.lock().await;
        Draft {
            record: VmRecord::clone(&self.record()),
            changes: Changes::default(),
            now: self.services.shared.clock.now(),
            recorder: self,
            _writing: writing,
        }
    }

    /// Commits a change that touches nothing but the record.
    pub async fn update(&self, change: impl FnOnce(&mut VmRecord)) -> Result<()> {
        let mut draft = self.draft().await;
        change(&mut draft.record);
        draft.commit().await
    }
}

impl Draft<'_> {
    /// Puts the VM in a state that begins now.
    pub fn enter(&mut self, lifecycle: Lifecycle) {
        self.record.lifecycle = lifecycle;
        self.record.since = self.now;
    }

    /// Lists a snapshot that has just been taken.
    pub fn add_snapshot(&mut self, snapshot: SnapshotRecord) {
        self.changes.webhooks.push(Message::snapshot_created(&self.record, &snapshot));
        self.changes.snapshots.push(snapshot);
    }

    pub fn delete_snapshot(&mut self, id: SnapshotId) {
        self.changes.deleted_snapshots.push((self.record.id.clone(), id));
    }

    /// Makes a snapshot the VM's head. The former head goes, unless it is one to keep.
    pub fn replace_head(&mut self, id: &SnapshotId) {
        let registry = &self.recorder.services.shared.registry;
        let former = registry.read(&self.record.id, |entry| entry.head().cloned()).flatten();
        match former.filter(|former| former.id != *id) {
            Some(former) if former.kept => {
                self.changes.snapshots.push(SnapshotRecord { since: self.now, ..former })
            }
            Some(former) => self.delete_snapshot(former.id),
            None => {}
        }
        self.record.lifecycle.set_head(id.clone());
    }

    /// Starts the VM's countdown afresh, and that of each snapshot which has outlived the VM's retention,
    /// so that nothing expires on the spot.
    pub fn restart_countdowns(&mut self) {
        self.record.since = self.now;
        let is_overdue = |snapshot: &&SnapshotRecord| {
            let retain = snapshot.retain.unwrap_or(self.record.retain).duration();
            retain.is_some_and(|retain| snapshot.since + retain <= self.now)
        };
        let registry = &self.recorder.services.shared.registry;
        let overdue = registry
            .read(&self.record.id, |entry| Vec::from_iter(entry.snapshots().filter(is_overdue).cloned()));
        for snapshot in overdue.into_iter().flatten() {
            self.changes.snapshots.push(SnapshotRecord { since: self.now, ..snapshot });
        }
    }

    pub async fn commit(self) -> Result<()> {
        let Self { record, mut changes, recorder, _writing, .. } = self;
        // A request that was answered beside a purge must not bring the VM back.
        recorder.services.shared.registry.record(&record.id)?;
        if record != *recorder.record() {
            changes.vms.push(Arc::new(record));
        }
        let committed = changes.vms.last().cloned();
        recorder.services.committer.commit(changes).await?;
        if let Some(record) = committed {
            recorder.record.store(record);
        }
        Ok(())
    }

    /// Commits a record that is true whether or not the catalog can be written. After a restart, the next
    /// orchestrator would come to the same conclusion.
    pub async fn commit_or_remember(self) {
        let Self { record, changes, recorder, _writing, .. } = self;
        let record = Arc::new(record);
        let committer = &recorder.services.committer;
        if let Err(error) = committer.commit(Changes { vms: vec![record.clone()], ..changes }).await {
            tracing::warn!("{error}");
            committer.apply(Changes { vms: vec![record.clone()], ..Changes::default() });
        }
        recorder.record.store(record);
    }

    /// Deletes the VM with all its snapshots, in the same commit as the draft's other changes.
    pub async fn commit_deletion(mut self) -> Result<(), Error> {
        self.changes.deleted_vms.push(self.record.id.clone());
        self.recorder.services.committer.commit(self.changes).await
    }
}
