//! Hibernation. The VMM stays paused until the snapshot is committed, so any failure before that just resumes it.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::Semaphore;

use super::Driver;
use super::capture::Staged;
use crate::fleet::Fleet;
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::{self, files};
use crate::model::lifecycle::Verb;
use crate::model::{Cause, Error, ErrorKind, Result, Vm, VmState};
use crate::runtime;
use crate::store::{Chunks, Lease, Part, Source};

#[derive(Debug, Clone, Copy)]
pub struct Sleep {
    pub cause: Cause,
    /// Keep no warm copy.
    pub cold: bool,
    /// Go on if the guest's agent does not answer.
    pub force: bool,
}

impl Default for Sleep {
    fn default() -> Self {
        Self { cause: Cause::Hibernate, cold: false, force: false }
    }
}

impl Driver {
    pub async fn hibernate(&mut self, how: Sleep) -> Result<Vm> {
        if self.admit(Verb::Hibernate)? {
            self.sleep(how).await.map_err(|error| self.explain(Verb::Hibernate, error))?;
            log::info!("hibernated {}", self.name());
        } else if let Some(head) = self.head().filter(|_| how.cold) {
            if self.fleet.store.warm.has(&head.manifest) && self.sound_head().await?.is_none() {
                let error = Error::damaged("its cold copy is damaged, so its warm one must stay");
                return Err(self.explain(Verb::Hibernate, error.hint("torpor verify, which mends it")));
            }
            tokio::task::block_in_place(|| self.fleet.store.warm.withdraw(&head.manifest));
            self.trim().await;
        }
        self.view()
    }

    pub async fn hibernate_if_running(&mut self) -> Result<Option<Vm>> {
        match self.record.state {
            VmState::Running => self.hibernate(Sleep { force: true, ..Sleep::default() }).await.map(Some),
            _ => Ok(None),
        }
    }

    pub(super) async fn sleep(&mut self, how: Sleep) -> Result<()> {
        self.set_phase(Some(VmState::Hibernating));
        let ran_hooks = self.run_sleep_hooks().await;
        let outcome = match self.try_sleep(how).await {
            // The base has been found damaged, so the second try builds on nothing.
            Err(error) if error.kind == ErrorKind::Damaged => self.try_sleep(how).await,
            outcome => outcome,
        };
        if ran_hooks && self.record.state == VmState::Running {
            self.undo_sleep_hooks().await;
        }
        self.clear_directory().await;
        self.trim().await;
        outcome
    }

    async fn try_sleep(&mut self, how: Sleep) -> Result<()> {
        self.running()?.machine.wait_until_capturable().await?;
        self.reach_guest().await.map(drop).or_else(|error| if how.force { Ok(()) } else { Err(error) })?;
        self.clear_free_memory().await;
        let base = self.sound_head().await?;
        self.make_room(base.as_ref(), false).await?;
        let (disk, was_running) =
            (self.directory().join(runtime::DISK_FILE), self.record.state == VmState::Running);
        let held_bytes = tokio::task::block_in_place(|| self.process()?.proportional_bytes());
        // Taken before the commit, which makes the former head's files fair game for eviction.
        let former_head = self.head().and_then(|head| self.fleet.store.warm.find(&head.manifest));
        let committed = async {
            let mut staged = self.pause(base.as_ref(), how.force).await?;
            staged.parts.push((Part::Disk, disk, Source::Whole));
            let stored = self.store(&staged, how.cause).await?;
            // The warm copy is patched by comparing the two indexes, and the commit makes the older one garbage.
            base.iter().for_each(|(digest, manifest)| stored.ingest.keep_index(digest, manifest));
            let mut record = self.entering(VmState::Hibernated);
            (record.process, record.has_loose_disk, record.renewal_error) = (None, false, None);
            if was_running {
                (record.slept_at, record.released_bytes) = (Some(record.since), held_bytes.unwrap_or(0));
            }
            let changes = self.replacing_head(&mut record, stored.record.clone());
            self.commit(record, changes).map(|()| (staged, stored))
        };
        let (staged, stored) = match committed.await {
            Ok(committed) => committed,
            Err(error) => {
                self.resume(false).await;
                return Err(error);
            }
        };
        failpoint("sleep.committed").unwrap_or_default();
        let mapped = self.live.as_ref().and_then(|live| live.machine.mapped());
        let name = self.name();
        self.shut_down(
            Error::unavailable(format!("{name} was hibernated"))
                .safe("the command goes on when the VM wakes"),
        )
        .await;
        failpoint("sleep.ended").unwrap_or_default();
        if !how.cold {
            let (fleet, chunks, manifest) = (self.fleet.clone(), self.chunks()?, stored.record.manifest);
            let seeds = Vec::from_iter(former_head.into_iter().chain(mapped));
            if let Err(error) =
                host::blocking(move || keep_warm(fleet, chunks, manifest, staged, seeds)).await
            {
                log::warn!("{name} has no warm copy: {error}");
            }
        }
        drop(stored);
        self.fleet.housekeeping.note_change(&self.record.namespace, true);
        Ok(())
    }

    /// Memory that the guest has used and freed still holds its old bytes, and zeros cost nothing to store.
    async fn clear_free_memory(&self) {
        let Some(live) = self.live.as_ref().filter(|live| !live.guest.is_closed()) else { return };
        let Some(untouched) = live.machine.untouched_bytes_if_worth_clearing() else { return };
        if let Err(error) = live.guest.clear_free_memory(untouched).await {
            log::debug!("{} sleeps with its free memory as it was: {error}", self.name());
        }
    }

    /// Holds the warm tier to its budget now.
    pub(super) async fn trim(&self) {
        tokio::task::block_in_place(|| self.fleet.trim_warm(self.fleet.settings.config.store.warm_budget.0));
        self.fleet.housekeeping.ask();
    }
}

/// Gives a new snapshot flat files, by the cheapest way that leaves every other VM's files alone.
fn keep_warm(
    fleet: Arc<Fleet>,
    chunks: Arc<Chunks>,
    manifest: Digest,
    staged: Staged,
    mut seeds: Vec<Lease>,
) -> Result<()> {
    let warm = &fleet.store.warm;
    // A wake must make its disk durable, and finds nothing left to write if this has got there first.
    let disk = staged.parts.iter().filter(|it| it.0 == Part::Disk).find_map(|it| files::open(&it.1).ok());
    tokio::task::spawn_blocking(move || disk.map(|disk| disk.sync_data()));
    let file = |wanted: Part| -> PathBuf {
        staged.parts.iter().filter(|it| it.0 == wanted).map(|it| &it.1).collect()
    };
    if let Some(flat) = &staged.flat {
        warm.offer(flat, manifest, &[Part::Memory, Part::State]);
        return flat.put(Part::Disk, &file(Part::Disk));
    }
    seeds.dedup_by_key(|seed| seed.path(Part::Memory));
    let has_sleepers =
        |seed: &Lease| seed.holds().is_some_and(|held| fleet.roster.lock().heads(&held).asleep > 0);
    let mut patched = false;
    for seed in seeds.iter().filter(|seed| !(seed.is_offered() && has_sleepers(seed))) {
        patched = patched || warm.patch(seed, &chunks, manifest)?;
    }
    let lease = warm.lease(manifest)?;
    [Part::State, Part::Disk].into_iter().try_for_each(|part| lease.put(part, &file(part)))?;
    match seeds.into_iter().find(|seed| seed.is_trusted(Part::Memory)) {
        _ if patched => {}
        None => drop(lease.ensure(&chunks, &[Part::Memory])?),
        // Others use the seed, as forks do. A copy takes a while, and the sleep need not wait for it.
        Some(seed) => drop(tokio::spawn(build_later(fleet.clone(), chunks, lease, seed))),
    }
    Ok(())
}

async fn build_later(fleet: Arc<Fleet>, chunks: Arc<Chunks>, lease: Lease, seed: Lease) {
    static ONE_AT_A_TIME: Semaphore = Semaphore::const_new(1);
    let _turn = ONE_AT_A_TIME.acquire().await;
    let is_wanted =
        lease.is_offered() && lease.holds().is_some_and(|held| fleet.roster.lock().heads(&held).asleep > 0);
    let budget = fleet.settings.config.store.warm_budget.0;
    let built = host::blocking(move || {
        if is_wanted && lease.derive_memory(&chunks, &seed).is_err() {
            lease.ensure(&chunks, &[Part::Memory])?;
        }
        Ok(())
    });
    if let Err(error) = built.await {
        log::warn!("cannot build a warm copy: {error}");
    }
    tokio::task::block_in_place(|| fleet.trim_warm(budget));
    fleet.housekeeping.ask();
}
