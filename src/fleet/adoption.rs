//! `adopt`: takes a VM over from the archive, whether or not its host still exists.

use std::sync::Arc;

use super::Fleet;
use super::driver::{self, Driver};
use super::roster::Changes;
use crate::host::failpoint::failpoint;
use crate::model::{AdoptRequest, ArchivedVm, Context, Depth, Error, Result, Vm, VmRef, VmState};
use crate::store::archive::{Archive, Entry};
use crate::store::{ArchiveMark, Artifact, SnapshotRecord, VmRow};
use crate::{host, image};

impl Fleet {
    /// By namespace and name.
    pub async fn archived(&self) -> Result<Vec<ArchivedVm>> {
        let archive = self.archive().await?;
        let view = |entry: &Entry| ArchivedVm {
            id: entry.vm.id.clone(),
            name: entry.vm.name.clone(),
            namespace: entry.vm.namespace.clone(),
            host: entry.host.clone(),
            is_here: archive.owns(entry) && self.roster.lock().entries.contains_key(&entry.vm.id),
            is_at_rest: entry.is_at_rest,
            captured_at: entry.head().map(|head| head.created_at).unwrap_or_default(),
            snapshots: entry.snapshots.len(),
            stored_bytes: entry.contents.bytes,
        };
        let mut listed: Vec<ArchivedVm> = self.readable_entries(&archive).await?.iter().map(view).collect();
        listed.sort_by_key(|vm| (vm.full_name(), vm.captured_at));
        Ok(listed)
    }

    async fn readable_entries(&self, archive: &Archive) -> Result<Vec<Entry>> {
        let entries = archive.entries().await?.into_iter();
        Ok(entries
            .filter_map(|it| it.inspect_err(|error| self.warn(None, error.message.clone())).ok())
            .collect())
    }

    pub async fn adopt(self: &Arc<Self>, request: AdoptRequest) -> Result<Vm> {
        let (fleet, vm) = (self.clone(), request.vm.parse::<VmRef>()?);
        let context = format!("cannot adopt {vm}");
        crate::host::finish(async move {
            let _working = fleet.working.try_read().map_err(|_| driver::stopping())?;
            let archive = fleet.archive().await?;
            let entry = fleet.find_entry(&archive, &vm).await?;
            fleet.take_over(&archive, entry, request).await
        })
        .await
        .context(&context)
    }

    async fn find_entry(&self, archive: &Archive, vm: &VmRef) -> Result<Entry> {
        let mut found = match vm {
            VmRef::Id(id) => Vec::from_iter(archive.entry(id).await?),
            VmRef::Name(name) => {
                let entries = self.readable_entries(archive).await?.into_iter();
                entries.filter(|it| it.vm.full_name() == *name).collect()
            }
        };
        if found.len() > 1 {
            return Err(Error::conflict(format!("{} VMs in the archive have that name", found.len()))
                .hint("its id, which torpor adopt lists"));
        }
        found
            .pop()
            .ok_or_else(|| Error::not_found("the archive has no such VM").hint("torpor adopt, to list them"))
    }

    /// Everything is fetched before the claim, so a failure on the way leaves the VM with its owner.
    async fn take_over(
        self: &Arc<Self>,
        archive: &Archive,
        entry: Entry,
        request: AdoptRequest,
    ) -> Result<Vm> {
        let (mut record, snapshots) = self.naturalise(&entry);
        record.name = request.name.unwrap_or(record.name);
        let (id, name) = (record.id.clone(), record.full_name());
        let inbox = {
            let mut roster = self.roster.lock();
            if let Some(here) = roster.entries.get(&id).map(|it| it.record.full_name()) {
                return Err(match archive.owns(&entry) {
                    true => Error::conflict(format!("it is this host's already, as {here}")),
                    false => Error::conflict(format!("this host has an older copy of it, as {here}"))
                        .hint(format!("torpor rm {here} --purge, then the same again")),
                });
            }
            if !(entry.is_at_rest || request.force || archive.owns(&entry)) {
                return Err(Error::conflict(format!("the archive has only a copy, and {} may still run it", entry.host))
                    .hint(format!("torpor hibernate {name} --archive there or, if that host is lost, torpor adopt {id} --yes")));
            }
            self.check_vm_quota(&roster, &record.namespace, 1)?;
            let added = roster.add(record.clone(), Vec::new(), Some(VmState::Creating));
            added.map_err(|taken| taken.hint(format!("torpor adopt {id} --as NAME")))?
        };
        let image = entry.image.clone();
        let adopted = async {
            let progress = self.transfer_progress(&id, format!("fetching {name} from the archive"));
            let _pinned = archive.fetch(&self.store, &entry, &self.settings.home, &progress).await?;
            let _turn = self.archivist.turn.lock().await;
            let counts = archive.claim(entry).await?;
            if !archive.owns(&counts) {
                return Err(Error::conflict(format!("the host {} took it first", counts.host)));
            }
            failpoint("adopt.claimed")?;
            record.archive =
                Some(ArchiveMark { term: counts.term, bytes: counts.contents.bytes, ..Default::default() });
            let archive_debts = vec![(id.clone(), false)];
            self.commit(Changes { vms: vec![record.clone()], snapshots, archive_debts, ..Changes::default() })
        };
        if let Err(error) = adopted.await {
            self.forget(&mut self.roster.lock(), id);
            return Err(error.safe("the archive has it still, and nothing was changed here"));
        }
        log::info!("adopted {name}");
        let base = self.store.artifacts.path(Artifact::BaseImage(record.hardware.base_image));
        let listed =
            image.map(|image| tokio::task::block_in_place(|| image::take_in(&self.settings, image, &base)));
        self.sync_ports(&id);
        let driver = Driver::new(self.clone(), record);
        let obstacles = [listed.and_then(Result::err), driver.obstacle_to_wake()];
        driver.set_phase(None);
        driver.spawn(inbox);
        self.housekeeping.settle().await;
        let mut vm = self.vm(&id.into())?;
        vm.warnings.extend(obstacles.into_iter().flatten().map(|error| error.message));
        Ok(vm)
    }

    /// Another host's records as this one's: asleep in their latest snapshot, with as much time left as they had.
    fn naturalise(&self, entry: &Entry) -> (VmRow, Vec<SnapshotRecord>) {
        let (now, (their_moment, date)) = (self.clock.now(), entry.clock);
        let own_moment = now.before(host::now().since(date));
        let own = |moment: crate::model::retention::Moment| moment.translated(their_moment, own_moment);
        let (mut record, head) = (entry.vm.clone(), entry.head());
        record.since = if record.state == VmState::Hibernated { own(record.since) } else { now };
        record.slept_at = record.slept_at.or(head.map(|head| head.since)).map(own);
        record.schedule.wakes_at = record.schedule.wakes_at.map(own);
        record.schedule.awake_until = None;
        (record.state, record.reason) = match head.is_some_and(|head| head.depth == Depth::Full) {
            true => (VmState::Hibernated, None),
            false => (VmState::Failed, Some("its latest snapshot holds a disk and no memory".into())),
        };
        record.hardware = head.map_or(record.hardware, |head| head.origin.hardware.clone());
        (record.process, record.has_loose_disk, record.temporary) = (None, false, None);
        // The record of its actions stayed behind, so one that was caught half-way must not go on.
        record.epoch = record.epoch.saturating_add(1);
        let snapshots =
            entry.snapshots.iter().map(|it| SnapshotRecord { since: own(it.since), ..it.clone() });
        (record, snapshots.collect())
    }
}
