//! Keeps the archive in step with the fleet: mirrors, moves, deletions, and news of adoptions.
//!
//! Uploads run here and not on a VM's actor, so a slow archive holds up no wake.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::link::ArchiveLink;
use crate::fleet::record::VmRecord;
use crate::fleet::registry::{Entry, WarningSource};
use crate::fleet::request::{ArchiveStep, Refusal, Request};
use crate::fleet::shared::Shared;
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::model::{Error, ErrorKind, Result, VmId, VmState};
use crate::store::archive::{Archive, Upload};

/// What a restart or an adoption left is collected this often. An upload that was cut off has until then to go on.
const SWEEP_EVERY: Duration = Duration::from_secs(6 * 3600);
/// Changes come in bursts, and one pass serves a whole burst.
const PAUSE: Duration = Duration::from_millis(500);

pub struct Archivist {
    shared: Arc<Shared>,
    link: Arc<ArchiveLink>,
    /// The VMs that have changed since the last pass.
    pending: Mutex<BTreeSet<VmId>>,
    /// The VMs whose last upload failed.
    behind: Mutex<BTreeSet<VmId>>,
    changed: Notify,
    has_garbage: AtomicBool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Purpose {
    Mirror,
    /// The local copy is about to go, so nothing that the archive is thought to have is taken on trust.
    Move,
}

impl Archivist {
    pub fn new(shared: Arc<Shared>, link: Arc<ArchiveLink>) -> Self {
        Self {
            shared,
            link,
            pending: Mutex::default(),
            behind: Mutex::default(),
            changed: Notify::new(),
            has_garbage: AtomicBool::new(false),
        }
    }

    pub fn note_changes(&self, vms: impl IntoIterator<Item = VmId>) {
        if self.shared.settings().config.archive.url.is_some() {
            self.pending.lock().extend(vms);
            self.changed.notify_one();
        }
    }

    /// Has the next pass look at every VM.
    pub fn reconsider_all(&self) {
        self.note_changes(std::iter::once_with(|| self.shared.registry.ids(true)).flatten());
    }

    /// Moves a sleeping VM to the archive.
    pub async fn move_vm(&self, id: &VmId) -> Result<()> {
        let archive = self.link.open().await?;
        let _turn = self.link.turn.lock().await;
        if !self.shared.registry.record(id)?.is_away() {
            let manifests = self.copy(&archive, id, Purpose::Move).await?;
            self.ask(id, ArchiveStep::Leave(manifests)).await?;
        }
        Ok(())
    }

    async fn ask(&self, id: &VmId, step: ArchiveStep) -> Result<()> {
        self.shared.send(id, Request::Archive(step)).await.map(drop)
    }

    /// Brings a local VM's entry up to date, and returns the manifests that it holds. The caller has the turn.
    async fn copy(&self, archive: &Archive, id: &VmId, purpose: Purpose) -> Result<BTreeSet<Digest>> {
        let former = archive.entry(id).await?;
        let export = self.link.export(id)?.ok_or_else(|| Error::conflict("it has no snapshot to archive"))?;
        let record = self.shared.registry.record(id)?;
        if let Some(former) = &former
            && (!archive.owns(former)
                || former.is_ahead_of(&export.vm, &export.snapshots, record.archive.as_deref()))
        {
            self.ask(id, ArchiveStep::Surrender(former.host.clone())).await?;
            return Err(Refusal::adopted(&*self.shared.registry.record(id)?));
        }
        let term = former.as_ref().map_or(1, |former| former.term);
        let former = former.map(|former| former.contents);
        let upload = Upload {
            vm: &export.vm,
            snapshots: &export.snapshots,
            former: former.as_ref(),
            trusts_nothing: purpose == Purpose::Move,
        };
        let tell_clients = self.link.transfer_progress(id, format!("uploading {}", record.full_name()));
        let progress = |done, total| {
            if purpose == Purpose::Move {
                tell_clients(done, total);
            }
        };
        let contents = archive.upload(&self.shared.store, upload, &progress).await?;
        let manifests = contents.manifests.clone();
        let has_replaced_data = former.is_some_and(|former| contents.frees_any_of(&former));
        let mark = self.link.write_entry(archive, export, term, contents).await?;
        self.has_garbage.fetch_or(has_replaced_data, Ordering::Relaxed);
        self.note_caught_up(id);
        failpoint("archive.written")?;
        self.ask(id, ArchiveStep::Mark(mark)).await?;
        Ok(manifests)
    }

    fn note_caught_up(&self, id: &VmId) {
        if self.behind.lock().remove(id) {
            self.shared.registry.set_warning(id, WarningSource::Archive, None);
        }
    }

    pub async fn run(self: Arc<Self>) {
        self.reconsider_all();
        let mut polled_at = None::<Instant>;
        let mut next_collection = Instant::now();
        let mut swept_at = Instant::now();
        loop {
            if swept_at.elapsed() > SWEEP_EVERY {
                swept_at = Instant::now();
                self.has_garbage.store(true, Ordering::Relaxed);
            }
            let config = self.shared.settings().config.archive.clone();
            if config.url.is_none() {
                self.pending.lock().clear();
                self.changed.notified().await;
                continue;
            }
            let interval = config.poll.0.max(PAUSE);
            let is_poll_due = polled_at.is_none_or(|polled_at| polled_at.elapsed() >= interval);
            if is_poll_due {
                polled_at = Some(Instant::now());
            }
            let outcome = self.pass(is_poll_due, &mut next_collection).await;
            let was_cut_off = self.link.set_cut_off(outcome.is_err());
            if let Err(outage) = outcome {
                if !was_cut_off && !self.shared.lifetime.is_stopping() {
                    self.shared.warn(None, format!("{outage}; it is tried again every {}", config.poll));
                }
                tokio::time::sleep(interval).await;
                continue;
            }
            if was_cut_off {
                tracing::info!("the archive answers again");
            }
            if tokio::time::timeout(interval, self.changed.notified()).await.is_ok() {
                tokio::time::sleep(PAUSE).await;
            }
        }
    }

    /// Fails only if the archive cannot be used at all.
    async fn pass(&self, is_poll_due: bool, next_collection: &mut Instant) -> Result<()> {
        let archive = self.link.open().await?;
        if is_poll_due {
            self.queue_due_vms();
            self.look_for_adoptions(&archive).await?;
        }
        let pending = self.pending.lock().clone();
        for id in pending {
            self.pending.lock().remove(&id);
            let Err(error) = self.catch_up(&archive, &id).await else { continue };
            let Ok(record) = self.shared.registry.record(&id) else { continue };
            if self.shared.lifetime.is_stopping() {
                continue;
            }
            let warning = format!("its copy in the archive is behind: {error}");
            self.shared.registry.set_warning(&id, WarningSource::Archive, Some(warning));
            if self.behind.lock().insert(id.clone()) {
                self.shared.warn(Some(&id), format!("cannot archive {}: {error}", record.full_name()));
            }
            if error.kind == ErrorKind::Unavailable {
                return Err(error);
            }
        }
        let _turn = self.link.turn.lock().await;
        self.delete_purged(&archive).await?;
        // What a failed upload left is kept for the next try.
        let may_collect = *next_collection <= Instant::now() && self.behind.lock().is_empty();
        if may_collect && self.has_garbage.swap(false, Ordering::Relaxed) {
            let start = Instant::now();
            if let Err(error) = archive.collect().await {
                self.shared.warn(None, format!("cannot reclaim space in the archive: {error}"));
            }
            // A collection reads every entry, so a large archive is given a fiftieth of the time at most.
            *next_collection = Instant::now() + start.elapsed() * 50;
        }
        Ok(())
    }

    async fn delete_purged(&self, archive: &Archive) -> Result<()> {
        let catalog = &self.shared.store.catalog;
        for id in catalog.archive_debts()? {
            match archive.discard(&id).await {
                Err(error) if error.kind == ErrorKind::Damaged => {
                    self.shared.warn(None, format!("cannot delete {error}"));
                }
                discarded => discarded?,
            }
            self.has_garbage.store(true, Ordering::Relaxed);
            catalog.commit_lazily(|transaction| transaction.set_archive_debt(&id, false))?;
        }
        Ok(())
    }

    /// Queues the VMs that have slept long enough to move, and those whose upload is to be tried again.
    fn queue_due_vms(&self) {
        let registry = &self.shared.registry;
        let mut due = registry.collect(|entry| self.is_due_to_move(entry).then(|| entry.record.id.clone()));
        due.extend(self.behind.lock().iter().cloned());
        self.pending.lock().extend(due);
    }

    fn is_due_to_move(&self, entry: &Entry) -> bool {
        let record = &entry.record;
        let Some(after) = self.shared.settings().config.archive.after.duration() else { return false };
        entry.state() == VmState::Hibernated
            && !record.is_away()
            && entry.pin().is_none()
            && record.since + after <= self.shared.clock.now()
    }

    /// Gives up each VM for which another host has begun a term.
    async fn look_for_adoptions(&self, archive: &Archive) -> Result<()> {
        let registry = &self.shared.registry;
        // An earlier surrender may have been cut short.
        let mut lost = registry
            .collect_running(|entry, _| Some((entry.record.id.clone(), entry.record.adopted_by()?.clone())));
        for (id, term) in archive.terms().await? {
            let is_contested = registry.read(&id, |entry| {
                // The term of a VM that is being adopted here is about to change.
                entry.state() != VmState::Creating
                    && entry.record.adopted_by().is_none()
                    && entry.record.archive.as_ref().is_none_or(|mark| mark.term < term)
            });
            if is_contested == Some(true)
                && let Ok(Some(entry)) = archive.entry(&id).await
                && !archive.owns(&entry)
            {
                lost.push((id, entry.host));
            }
        }
        for (id, host) in lost {
            if let Err(error) = self.ask(&id, ArchiveStep::Surrender(host)).await {
                self.shared.warn(Some(&id), format!("a VM that was adopted still runs here: {error}"));
            }
        }
        Ok(())
    }

    async fn catch_up(&self, archive: &Archive, id: &VmId) -> Result<()> {
        let is_due_to_move = self.shared.registry.read(id, |entry| self.is_due_to_move(entry)) == Some(true);
        if is_due_to_move && self.link.export(id)?.is_some() {
            return self.move_vm(id).await;
        }
        self.update_entry(archive, id).await
    }

    /// Returns once the archive has the VM's latest snapshot, and the records of its actions as they are now.
    pub async fn mirror_now(&self, id: &VmId) -> Result<()> {
        self.update_entry(&*self.link.open().await?, id).await
    }

    async fn update_entry(&self, archive: &Archive, id: &VmId) -> Result<()> {
        let _turn = self.link.turn.lock().await;
        if let Ok(record) = self.shared.registry.record(id)
            && self.is_kept_in_archive(&record)
            && let Some(export) = self.link.export(id)?
            && record.archive.as_ref().is_none_or(|mark| mark.written != export.mark.written)
        {
            if record.is_away() {
                self.ask(id, ArchiveStep::RewriteEntry).await?;
            } else {
                self.copy(archive, id, Purpose::Mirror).await?;
            }
        }
        self.note_caught_up(id);
        Ok(())
    }

    fn is_kept_in_archive(&self, record: &VmRecord) -> bool {
        // An adopted VM is copied once, so that it no longer depends on its former host's objects.
        let is_newly_adopted = record.archive.as_ref().is_some_and(|mark| mark.written.is_none());
        record.is_away()
            || record.failover
            || is_newly_adopted
            || self.shared.settings().config.archive.mirror
    }
}
