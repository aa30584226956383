//! The two verbs that replace a VM's present state: rollback and reboot. Both first keep a snapshot of it.

use super::boot::{check_sizes, prepare};
use super::capture::Staged;
use super::{Arrival, Driver, Live, Sleep};
use crate::fleet::roster::Changes;
use crate::host::{self, failpoint::failpoint, files};
use crate::model::lifecycle::Verb;
use crate::model::units::Size;
use crate::model::*;
use crate::runtime::{self, BaseImage, MachineRequest};
use crate::store::{Part, SnapshotRecord, Source, Tree, VmRow};

impl Driver {
    pub async fn roll_back(&mut self, id: SnapshotId, arrival: Arrival) -> Result<Restore> {
        self.admit(Verb::Rollback)?;
        let (was_running, epoch) = (self.record.state == VmState::Running, self.record.epoch);
        let outcome = self.try_roll_back(&id, arrival).await;
        match &outcome {
            Ok(_) => log::info!("rolled {} back to {id}", self.name()),
            Err(error) if self.record.epoch != epoch => {
                let context = format!("{} was rolled back to {id}, but is not ready", self.name());
                return Err(error.clone().context(context).safe("a snapshot of what it replaced is kept"));
            }
            Err(_) => self.undo_sleep(was_running).await,
        }
        outcome.map_err(|error| self.explain(Verb::Rollback, error))
    }

    async fn try_roll_back(&mut self, id: &SnapshotId, arrival: Arrival) -> Result<Restore> {
        let target = self.full_snapshot(id)?;
        self.bring_back().await?;
        self.check_needs(&target.origin)?;
        if self.record.state == VmState::Hibernated && self.record.head.as_ref() == Some(id) {
            return self.wake(target, arrival).await;
        }
        let target = self.keep(target)?;
        self.set_aside(Cause::Rollback).await?;
        failpoint("rollback.set-aside")?;
        self.wake(target, arrival).await
    }

    fn snapshot_with_disk(&self, id: &SnapshotId) -> Result<SnapshotRecord> {
        match self.own_snapshot(id)? {
            snapshot if snapshot.depth != Depth::Workspace => Ok(snapshot),
            _ => Err(Error::conflict(format!("{id} holds only the workspace"))
                .hint(format!("torpor restore-workspace {} {id}", self.name()))),
        }
    }

    pub(super) fn full_snapshot(&self, id: &SnapshotId) -> Result<SnapshotRecord> {
        match self.snapshot_with_disk(id)? {
            snapshot if snapshot.depth == Depth::Full => Ok(snapshot),
            _ => Err(Error::conflict(format!("{id} holds a disk and no memory"))
                .hint(format!("torpor reboot {} --snapshot {id}", self.name()))),
        }
    }

    /// Makes a snapshot outlast its time as the head.
    fn keep(&mut self, snapshot: SnapshotRecord) -> Result<SnapshotRecord> {
        if !snapshot.kept {
            let snapshots = vec![SnapshotRecord { kept: true, ..snapshot.clone() }];
            self.fleet.commit(Changes { snapshots, ..Changes::default() })?;
        }
        Ok(SnapshotRecord { kept: true, ..snapshot })
    }

    /// Leaves all of the VM's present state in its head, as a snapshot that is kept.
    pub(super) async fn set_aside(&mut self, cause: Cause) -> Result<()> {
        if self.record.state == VmState::Running {
            return self.sleep(Sleep { cause, cold: true, force: true }).await;
        }
        if let Some(head) = self.head() {
            self.keep(head)?;
        }
        if self.record.has_loose_disk && !self.directory().join(runtime::DISK_FILE).exists() {
            self.fleet
                .warn(Some(&self.record.id), format!("the disk that {} failed with is gone", self.name()));
            self.commit(VmRow { has_loose_disk: false, ..self.record.clone() }, Changes::default())?;
        }
        if self.record.has_loose_disk {
            let parts = vec![(Part::Disk, self.directory().join(runtime::DISK_FILE), Source::Whole)];
            let stored = self.store(&Staged { parts, paused: Default::default(), flat: None }, cause).await?;
            let mut record = VmRow { has_loose_disk: false, ..self.record.clone() };
            let changes =
                self.replacing_head(&mut record, SnapshotRecord { kept: true, ..stored.record.clone() });
            self.commit(record, changes)?;
            failpoint("disk.stored").unwrap_or_default();
            self.clear_directory().await;
        }
        Ok(())
    }

    /// After a failure, wakes a VM that was put to sleep only to be replaced.
    async fn undo_sleep(&mut self, was_running: bool) {
        if let Some(head) = self.head().filter(|_| was_running && self.record.state == VmState::Hibernated)
            && let Err(error) = self.wake(head, Arrival::now(false)).await
        {
            log::warn!("cannot wake {} again: {error}", self.name());
        }
    }

    pub async fn reboot(&mut self, request: RebootRequest) -> Result<VmId> {
        self.admit(Verb::Reboot)?;
        let was_running = self.record.state == VmState::Running;
        if let Err(error) = self.try_reboot(request).await {
            self.clear_directory().await;
            self.undo_sleep(was_running).await;
            return Err(self.explain(Verb::Reboot, error));
        }
        log::info!("rebooted {}", self.name());
        Ok(self.record.id.clone())
    }

    async fn try_reboot(&mut self, request: RebootRequest) -> Result<()> {
        let chosen = request
            .snapshot
            .map(|id| self.snapshot_with_disk(&id).and_then(|it| self.keep(it)))
            .transpose()?;
        let old = chosen.as_ref().map_or(&self.record.hardware, |it| &it.origin.hardware).clone();
        let cpus = request.cpus.unwrap_or(old.cpus);
        let (memory, disk) =
            (request.memory.unwrap_or(Size(old.memory_bytes)), request.disk.unwrap_or(Size(old.disk_bytes)));
        let (memory_bytes, disk_bytes) = check_sizes(memory, cpus, disk)?;
        if disk_bytes < old.disk_bytes {
            return Err(Error::invalid(format!("its disk holds {} and cannot shrink", Size(old.disk_bytes))));
        }
        self.bring_back().await?;
        let _room = self.fleet.claim_memory(&self.record, memory_bytes, std::time::Instant::now()).await?;
        let image = BaseImage::Kept(old.base_image);
        let hardware =
            prepare(&self.fleet, &MachineRequest { image, memory_bytes, cpus, disk_bytes }).await?;
        if chosen.is_none() {
            self.flush_guest().await;
        }
        self.set_aside(Cause::Reboot).await?;
        failpoint("reboot.set-aside")?;

        self.begin_starting(VmState::Creating)?;
        let source = chosen.or_else(|| self.head()).ok_or_else(|| Error::damaged("it has no disk"))?;
        let (chunks, directory, manifest) = (self.chunks()?, self.directory(), source.manifest);
        host::blocking(move || {
            files::create_private_dir(&directory)?;
            let disk = directory.join(runtime::DISK_FILE);
            chunks.write_file(
                &files::create(&disk)?,
                &Tree::default(),
                chunks.manifest(&manifest)?.part(Part::Disk)?,
            )
        })
        .await?;
        let mut record = VmRow { hardware, epoch: self.record.epoch + 1, ..self.record.clone() };
        let changes = self.replacing_head(&mut record, source);
        let runtime = self.fleet.runtimes.of(&record.hardware);
        let live = Live::new(runtime.boot(&record.hardware, &self.directory()).await?);
        self.commission(live, record, changes).await
    }

    /// Has the guest write out what only its memory holds, since only the disk is booted.
    ///
    /// A reboot is also the way out for a guest that cannot run, so a failure here is only reported.
    async fn flush_guest(&mut self) {
        let flushed = async {
            match (self.record.state, self.head()) {
                (VmState::Running, _) => self.reach_guest().await?.sync().await,
                (VmState::Hibernated, Some(head)) => {
                    self.visit(head, Cause::Reboot, async |guest| guest.sync().await).await
                }
                _ => Ok(()),
            }
        };
        if let Err(error) = flushed.await {
            let message =
                format!("{} boots without the writes that its guest had not flushed: {error}", self.name());
            self.fleet.warn(Some(&self.record.id), message);
        }
    }
}
