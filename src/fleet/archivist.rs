//! Keeps the archive in step with the fleet: mirrors, moves, deletions, and news of adoptions.
//!
//! Uploads run here and not on a VM's task, so a slow store holds up no wake.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Fleet;
use super::roster::Entry as Listed;
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::{self, facts};
use crate::image;
use crate::model::units::Size;
use crate::model::{Error, ErrorKind, Problem, Result, Vm, VmId, VmState};
use crate::store::archive::{Access, Archive, Contents, Entry, Upload};
use crate::store::{ArchiveMark, SnapshotRecord, VmRow};

const HOME_ID: &str = "home_id";
const LAST_URL: &str = "archive_url";
/// What a restart or an adoption left is collected this often. An upload that was cut off has until then to go on.
const SWEEP_EVERY: Duration = Duration::from_secs(6 * 3600);
/// Changes come in bursts, and one pass serves a whole burst.
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Archivist {
    opened: Mutex<Option<Arc<Archive>>>,
    /// Held through an upload, a collection or a claim of another host's VM. No VM's task takes it.
    pub turn: tokio::sync::Mutex<()>,
    /// VMs that have changed since the last pass.
    pending: Mutex<BTreeSet<VmId>>,
    changed: Notify,
    has_garbage: AtomicBool,
    /// Why the last pass ended early.
    outage: Mutex<Option<String>>,
    /// Why a VM's last upload failed.
    faults: Mutex<BTreeMap<VmId, String>>,
}

impl Archivist {
    pub fn note_changes(&self, vms: impl IntoIterator<Item = VmId>) {
        self.pending.lock().extend(vms);
        self.changed.notify_one();
    }

    pub fn is_cut_off(&self) -> bool {
        self.outage.lock().is_some()
    }

    pub fn fault(&self, id: &VmId) -> Option<String> {
        self.faults.lock().get(id).cloned()
    }
}

/// A VM as it stood at one instant.
pub struct Portrait {
    pub vm: VmRow,
    pub snapshots: Vec<SnapshotRecord>,
    /// The mark that it gets once the archive has it so, but for the term and the size.
    pub mark: ArchiveMark,
}

impl Fleet {
    /// Secrets are read again each time, so that a rotated one needs no reload.
    pub(super) async fn archive(&self) -> Result<Arc<Archive>> {
        let access = Access::read(&self.settings)?;
        let opened = self.archivist.opened.lock().clone().filter(|it| it.is_opened_with(&access));
        if let Some(archive) = opened {
            return archive.check_presence().await.map(|()| archive);
        }
        let url = &self.settings.config.archive.url;
        let was_used = self.store.catalog.setting(LAST_URL)? == *url;
        let holds_vms = was_used && self.roster.lock().entries.values().any(|it| it.record.archive.is_some());
        let archive = Arc::new(Archive::open(access, self.home_id()?, holds_vms).await?);
        if !was_used {
            self.store.catalog.commit(|transaction| transaction.put_setting(LAST_URL, url))?;
        }
        Ok(self.archivist.opened.lock().insert(archive).clone())
    }

    fn home_id(&self) -> Result<String> {
        let _one_at_a_time = self.archivist.opened.lock();
        if let Some(id) = self.store.catalog.setting(HOME_ID)? {
            return Ok(id);
        }
        let id = format!("{:016x}", u64::from_le_bytes(host::random()));
        self.store.catalog.commit(|transaction| transaction.put_setting(HOME_ID, &id)).map(|()| id)
    }

    /// Nothing for a VM that has no place in the archive.
    pub(super) fn portrait(&self, id: &VmId) -> Option<Portrait> {
        let roster = self.roster.lock();
        let entry = roster
            .entries
            .get(id)
            .filter(|it| it.record.temporary.is_none() && it.record.adopted_by().is_none())?;
        let safe = Some((entry.head()?.manifest, entry.captured_until()?));
        let vm = VmRow { process: None, last_wake: None, archive: None, ..entry.record.clone() };
        let snapshots: Vec<SnapshotRecord> = entry.snapshots.iter().map(|held| held.record.clone()).collect();
        let is_away = entry.record.is_away();
        let written =
            serde_json::to_vec(&(&self.settings.config.archive.url, &vm, &snapshots, is_away)).ok()?;
        let mark =
            ArchiveMark { is_away, written: Some(Digest::of(&written)), safe, ..ArchiveMark::default() };
        Some(Portrait { vm, snapshots, mark })
    }

    /// Writes a VM's entry in a term that this home holds, and returns the mark for its record.
    pub(super) async fn write_entry(
        &self,
        archive: &Archive,
        Portrait { vm, snapshots, mark }: Portrait,
        term: u64,
        contents: Contents,
    ) -> Result<ArchiveMark> {
        let bytes = contents.bytes;
        let entry = Entry {
            term,
            home: archive.home.clone(),
            host: facts::host_name(),
            is_at_rest: mark.is_away,
            clock: (self.clock.now(), host::now()),
            image: image::describe(&self.settings, &vm.image, vm.hardware.base_image),
            vm,
            snapshots,
            contents,
        };
        archive.write(&entry).await.map(|()| ArchiveMark { term, bytes, ..mark })
    }

    /// Tells clients how a transfer is getting on, once a second at most.
    pub(super) fn transfer_progress(&self, id: &VmId, doing: String) -> impl Fn(u64, u64) + Sync {
        let told_at = Mutex::new(None::<Instant>);
        move |done, total| {
            let mut told_at = told_at.lock();
            if told_at.is_none_or(|it| it.elapsed() >= Duration::from_secs(1)) {
                *told_at = Some(Instant::now());
                self.progress(Some(id), &format!("{doing}: {} of {}", Size(done), Size(total)));
            }
        }
    }

    /// Brings a local VM's entry up to date, and returns the manifests that it holds. The caller has the turn.
    async fn copy_to_archive(&self, archive: &Archive, id: &VmId, is_move: bool) -> Result<BTreeSet<Digest>> {
        let former = archive.entry(id).await?;
        let portrait = self.portrait(id).ok_or_else(|| Error::conflict("it has no snapshot to archive"))?;
        let Portrait { vm, snapshots, .. } = &portrait;
        let mark = self.roster.lock().entries.get(id).and_then(|it| it.record.archive.clone());
        let supersedes = |it: &&Entry| !archive.owns(it) || it.is_ahead_of(vm, snapshots, mark.as_ref());
        if let Some(host) = former.as_ref().filter(supersedes).map(|it| it.host.clone()) {
            return Err(self.call(&id.clone().into(), |vm| Box::pin(vm.surrender(host))).await?);
        }
        let (term, former) = former.map_or((1, None), |it| (it.term, Some(it.contents)));
        let upload = Upload { vm, snapshots, former: former.as_ref(), trusts_nothing: is_move };
        let tell = self.transfer_progress(id, format!("uploading {}", vm.full_name()));
        let progress = |done, total| {
            if is_move {
                tell(done, total);
            }
        };
        let contents = archive.upload(&self.store, upload, &progress).await?;
        let (manifests, differs) =
            (contents.manifests.clone(), former.is_some_and(|former| contents.frees_any_of(&former)));
        let mark = self.write_entry(archive, portrait, term, contents).await?;
        self.archivist.has_garbage.fetch_or(differs, Ordering::Relaxed);
        self.archivist.faults.lock().remove(id);
        failpoint("archive.written")?;
        self.call(&id.clone().into(), |vm| Box::pin(async { vm.set_mark(mark) })).await.map(|()| manifests)
    }

    /// Moves a sleeping VM to the archive.
    pub(super) async fn move_to_archive(&self, id: &VmId) -> Result<Vm> {
        let archive = self.archive().await?;
        let _turn = self.archivist.turn.lock().await;
        let vm = id.clone().into();
        if !self.roster.lock().find(&vm)?.record.is_away() {
            let manifests = self.copy_to_archive(&archive, id, true).await?;
            self.call(&vm, |vm| Box::pin(vm.leave_for_archive(manifests))).await?;
        }
        self.vm(&vm)
    }

    pub(super) async fn keep_archive_forever(self: Arc<Self>) {
        self.reconsider_archive();
        let (mut polled_at, mut next_collection) = (None::<Instant>, Instant::now());
        let mut swept_at = Instant::now();
        loop {
            if swept_at.elapsed() > SWEEP_EVERY {
                swept_at = Instant::now();
                self.archivist.has_garbage.store(true, Ordering::Relaxed);
            }
            let config = &self.settings.config.archive;
            let poll = config.poll.0.max(PAUSE);
            if config.url.is_none() {
                self.archivist.pending.lock().clear();
                self.archivist.changed.notified().await;
                continue;
            }
            let polls = polled_at.is_none_or(|it| it.elapsed() >= poll);
            if polls {
                polled_at = Some(Instant::now());
            }
            let outage = self.tend_archive(polls, &mut next_collection).await.err().map(|it| it.message);
            let former = std::mem::replace(&mut *self.archivist.outage.lock(), outage.clone());
            match (former, outage) {
                (None, Some(outage)) if !self.is_stopping() => {
                    self.warn(None, format!("{outage}; it is tried again every {}", config.poll))
                }
                (Some(_), None) => log::info!("the archive answers again"),
                _ => {}
            }
            if self.archivist.is_cut_off() {
                tokio::time::sleep(poll).await;
            } else if tokio::time::timeout(poll, self.archivist.changed.notified()).await.is_ok() {
                tokio::time::sleep(PAUSE).await;
            }
        }
    }

    /// Has the next pass look at every VM.
    pub(super) fn reconsider_archive(&self) {
        self.archivist.note_changes(Vec::from_iter(self.roster.lock().entries.keys().cloned()));
    }

    async fn tend_archive(&self, polls: bool, next_collection: &mut Instant) -> Result<()> {
        let archive = self.archive().await?;
        if polls {
            self.poll_archive(&archive).await?;
        }
        let pending = Vec::from_iter(self.archivist.pending.lock().iter().cloned());
        for id in pending {
            self.archivist.pending.lock().remove(&id);
            let Err(error) = self.tend_vm(&archive, &id).await else { continue };
            let Some(vm) = self.vm(&id.clone().into()).ok().filter(|_| !self.is_stopping()) else { continue };
            let fault = format!("its copy in the archive is behind: {error}");
            if self.archivist.faults.lock().insert(id.clone(), fault).is_none() {
                self.warn(Some(&id), format!("cannot archive {}: {error}", vm.full_name()));
            }
            if error.kind == ErrorKind::Unavailable {
                return Err(error);
            }
        }
        let _turn = self.archivist.turn.lock().await;
        for id in self.store.catalog.archive_debts()? {
            match archive.discard(&id).await {
                Err(error) if error.kind == ErrorKind::Damaged => {
                    self.warn(None, format!("cannot delete {error}"))
                }
                discarded => discarded?,
            }
            self.archivist.has_garbage.store(true, Ordering::Relaxed);
            self.store.catalog.commit_lazily(|transaction| transaction.set_archive_debt(&id, false))?;
        }
        // What a failed upload left is kept for the next try.
        let is_due = *next_collection <= Instant::now() && self.archivist.faults.lock().is_empty();
        if is_due && self.archivist.has_garbage.swap(false, Ordering::Relaxed) {
            let start = Instant::now();
            if let Err(error) = archive.collect().await {
                self.warn(None, format!("cannot reclaim space in the archive: {error}"));
            }
            // It reads every entry, so a large archive is given a fiftieth of the time at most.
            *next_collection = Instant::now() + start.elapsed() * 50;
        }
        Ok(())
    }

    /// Looks for terms that other hosts have begun, and for VMs that are due for a move or another try.
    async fn poll_archive(&self, archive: &Archive) -> Result<()> {
        let terms = archive.terms().await?;
        let (contested, due) = {
            let roster = self.roster.lock();
            let own = || roster.entries.iter().filter(|(_, it)| it.record.adopted_by().is_none());
            let contested = own()
                .filter(|(id, it)| terms.get(id).copied() > it.record.archive.as_ref().map(|it| it.term));
            let mut faults = self.archivist.faults.lock();
            faults.retain(|id, _| roster.entries.get(id).is_some_and(|it| it.record.adopted_by().is_none()));
            let due = own().filter(|(id, it)| faults.contains_key(id) || self.is_due_for_archive(it));
            (Vec::from_iter(contested.map(|it| it.0.clone())), Vec::from_iter(due.map(|it| it.0.clone())))
        };
        self.archivist.pending.lock().extend(due);
        // An earlier surrender may have been cut short.
        let mut lost: Vec<(VmId, String)> = {
            let roster = self.roster.lock();
            let adopter = |id: &VmId| roster.entries.get(id)?.record.adopted_by().cloned();
            roster.running.keys().filter_map(|id| Some((id.clone(), adopter(id)?))).collect()
        };
        for id in contested {
            // One that is being adopted here has no task yet, and its term is about to change.
            let is_settled = self.vm(&id.clone().into()).is_ok_and(|vm| vm.state != VmState::Creating);
            let other = archive.entry(&id).await.ok().flatten().filter(|it| is_settled && !archive.owns(it));
            lost.extend(other.map(|it| (id, it.host)));
        }
        for (id, host) in lost {
            if let Err(error) = self.call(&id.clone().into(), |vm| Box::pin(vm.surrender(host))).await {
                self.warn(Some(&id), format!("a VM that was adopted still runs here: {error}"));
            }
        }
        Ok(())
    }

    fn is_due_for_archive(&self, entry: &Listed) -> bool {
        let (record, after) = (&entry.record, self.settings.config.archive.after.duration());
        entry.state() == VmState::Hibernated
            && !record.is_away()
            && entry.pins.is_empty()
            && after.is_some_and(|after| record.since + after <= self.clock.now())
    }

    async fn tend_vm(&self, archive: &Archive, id: &VmId) -> Result<()> {
        let Some(Portrait { mark: wanted, .. }) = self.portrait(id) else { return Ok(()) };
        let vm = id.clone().into();
        let standing = |it: &Listed| (it.record.archive.clone(), self.is_due_for_archive(it));
        let (mark, is_due) = self.roster.lock().find(&vm).map(standing)?;
        if is_due {
            return self.move_to_archive(id).await.map(drop);
        }
        let _turn = self.archivist.turn.lock().await;
        // An adopted VM is copied once, so that it no longer depends on its former host's shelf.
        let is_newly_adopted = mark.as_ref().is_some_and(|it| it.written.is_none());
        if mark.is_none_or(|it| it.written != wanted.written) {
            if self.roster.lock().find(&vm)?.record.is_away() {
                self.call(&vm, |vm| Box::pin(vm.rewrite_entry())).await?;
            } else if is_newly_adopted || self.settings.config.archive.mirror {
                self.copy_to_archive(archive, id, false).await?;
            }
        }
        self.archivist.faults.lock().remove(id);
        Ok(())
    }

    /// Checks that the archive has every object of the VMs that are only there.
    pub(super) async fn verify_archive(&self) -> Vec<Problem> {
        let away: Vec<VmRow> = {
            let roster = self.roster.lock();
            let records = roster.entries.values().map(|entry| &entry.record);
            records.filter(|it| it.is_away() && it.adopted_by().is_none()).cloned().collect()
        };
        let mut problems = Vec::new();
        for record in away {
            let missing = async {
                let archive = self.archive().await?;
                let entry = archive.entry(&record.id).await?.ok_or_else(no_entry)?;
                archive.missing(&entry.contents).await
            };
            let (details, is_last) = match missing.await {
                Ok(names) => (
                    Vec::from_iter(names.iter().map(|it| format!("{it} is missing from the archive"))),
                    false,
                ),
                Err(error) => (vec![error.message], error.kind == ErrorKind::Unavailable),
            };
            let (snapshot, vm) = (record.head.clone(), Some(record.full_name().to_string()));
            let problem =
                |detail| Problem { snapshot: snapshot.clone(), vm: vm.clone(), detail, repaired: false };
            problems.extend(details.into_iter().map(problem));
            if is_last {
                break;
            }
        }
        problems
    }
}

pub fn no_entry() -> Error {
    Error::damaged("the archive has no entry for it").hint("the archive.url that it was moved to")
}
