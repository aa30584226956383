//! What the fleet does for the gate alone.

use std::sync::atomic::Ordering;

use super::Fleet;
use crate::guest::Guest;
use crate::model::retention::Moment;
use crate::model::*;

const MOST_ANCESTORS: usize = 64;

impl Fleet {
    pub fn moment(&self) -> Moment {
        self.clock.now()
    }

    /// While this holds, a refusal says nothing about the VM.
    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst) || self.working.try_read().is_err()
    }

    /// Returns its epoch, which a rollback or a reboot ends.
    pub fn check_can_act(&self, id: &VmId) -> Result<u64> {
        let roster = self.roster.lock();
        let record = &roster.find(&id.clone().into())?.record;
        let name = record.full_name();
        match record.state {
            _ if record.schedule.held => Err(Error::conflict(format!("{name} is held, and runs no action"))
                .hint(format!("torpor release {name}"))),
            // It has the memory of an agent that may be in the middle of a request of its own.
            _ if record.temporary == Some(crate::store::Temporary::Sealed) => {
                Err(Error::conflict(format!("{name} is a dry run's fork, and runs no action")))
            }
            VmState::Running | VmState::Hibernated => Ok(record.epoch),
            state => Err(Error::conflict(format!("{name} is {state}")).hint(format!("torpor show {name}"))),
        }
    }

    /// A VM and its ancestors, as far back as they are known.
    pub fn lineage(&self, id: &VmId) -> Vec<VmId> {
        let roster = self.roster.lock();
        let parent = |id: &VmId| Some(roster.entries.get(id)?.record.parent.clone()?.0);
        std::iter::successors(Some(id.clone()), parent).take(MOST_ANCESTORS).collect()
    }

    /// A full snapshot that is kept to the retention maximum.
    pub async fn snapshot_as_evidence(&self, id: &VmId) -> Result<SnapshotId> {
        self.call(&id.clone().into(), |vm| {
            Box::pin(async {
                let id = vm.snapshot(Cause::Action).await?.id;
                vm.keep_as_evidence(std::slice::from_ref(&id)).map(|()| id)
            })
        })
        .await
    }

    pub async fn keep_as_evidence(&self, id: &VmId, snapshots: Vec<SnapshotId>) -> Result<()> {
        self.call(&id.clone().into(), |vm| Box::pin(async move { vm.keep_as_evidence(&snapshots) })).await
    }

    /// Wakes the VM if it sleeps. The session ends before the epoch does.
    pub async fn guest_in_epoch(&self, id: &VmId, epoch: u64) -> Result<Guest> {
        let vm = VmRef::from(id.clone());
        let arrival = self.arrival(&vm);
        self.call(&vm, move |vm| Box::pin(vm.guest_in_epoch(epoch, arrival))).await
    }

    /// Wakes nothing. An error of the kind `Conflict` or `NotFound` means that the epoch is over.
    pub async fn guest_if_awake(&self, id: &VmId, epoch: u64) -> Result<Option<Guest>> {
        self.call(&id.clone().into(), move |vm| Box::pin(vm.guest_if_awake(epoch))).await
    }
}
