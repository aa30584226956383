//! Forks that last only as long as the work that needs them.
//!
//! The catalog marks them from birth, so the next orchestrator deletes any that a crash left.

use std::sync::Arc;

use super::Fleet;
use super::vigil::KeepAwake;
use crate::guest::Guest;
use crate::model::*;
use crate::store::{Catalog, Temporary, VmRow};

/// The label that says what a temporary fork is for.
pub const LABEL: &str = "torpor.temporary";

/// A temporary fork. It is kept awake, and purged when this is dropped.
pub struct Scratch {
    fleet: Arc<Fleet>,
    id: VmId,
    is_settled: bool,
    pub(super) awake: Option<KeepAwake>,
}

impl Scratch {
    pub fn vm(&self) -> VmRef {
        self.id.clone().into()
    }

    /// Like dropping it, but returns when the fork is gone.
    pub async fn purge(mut self) {
        purge(&self.fleet, self.vm()).await;
        self.is_settled = true;
    }

    /// Makes it a VM like any other.
    pub(super) async fn keep(mut self) -> Result<Vm> {
        self.awake = None;
        let kept = self.fleet.call(&self.vm(), |vm| Box::pin(async { vm.make_lasting() })).await?;
        self.is_settled = true;
        Ok(kept)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !self.is_settled) {
            let (fleet, vm) = (self.fleet.clone(), self.vm());
            runtime.spawn(async move { purge(&fleet, vm).await });
        }
    }
}

async fn purge(fleet: &Fleet, vm: VmRef) {
    match fleet.call(&vm, |vm| Box::pin(vm.remove(true))).await {
        Err(error) if error.kind != ErrorKind::NotFound => {
            log::warn!("{error}; the next orchestrator removes it")
        }
        _ => {}
    }
}

/// A running fork in which only new commands run. It is purged when this is dropped.
pub struct Sealed {
    pub fork: Scratch,
    pub guest: Guest,
    /// Its wake, which is in no history.
    pub restore: Restore,
}

impl Fleet {
    /// Wakes a copy of a snapshot, or of the VM as it is, with its workloads left frozen. The copy gets
    /// no fresh credentials and no egress, runs no hooks, and never sleeps by itself.
    pub async fn fork_sealed(self: &Arc<Self>, vm: &VmRef, snapshot: Option<SnapshotId>) -> Result<Sealed> {
        let prefix = Some(format!("{:.40}-sealed", self.vm(vm)?.name).parse()?);
        let request = ForkRequest { prefix, snapshot, ..ForkRequest::default() };
        let fork = self.fork_temporary(vm, request, Temporary::Sealed).await?.pop();
        let fork = fork.ok_or_else(|| Error::failed("no fork was made"))?;
        let restore = self.restore(&fork.vm(), RestoreRequest::default()).await?;
        Ok(Sealed { guest: self.guest(&fork.vm()).await?, fork, restore })
    }

    /// The children are asleep. They are guarded from the parent's task on, so a caller that goes away leaves none.
    pub(super) async fn fork_temporary(
        self: &Arc<Self>,
        vm: &VmRef,
        request: ForkRequest,
        purpose: Temporary,
    ) -> Result<Vec<Scratch>> {
        let fleet = self.clone();
        self.call(vm, move |vm| {
            Box::pin(async move {
                let children = vm.fork_as(request, Some(purpose)).await?.into_iter();
                let guard = |id| {
                    let awake = Some(fleet.keep_awake(&id, "the work that it was forked for"));
                    Scratch { fleet: fleet.clone(), id, is_settled: false, awake }
                };
                Ok(children.map(guard).collect())
            })
        })
        .await
    }
}

impl VmRow {
    pub(super) fn with_purpose(mut self, temporary: Option<Temporary>) -> Self {
        self.temporary = temporary;
        match temporary {
            Some(Temporary::Sealed) => self.labels.insert(LABEL.into(), "sealed fork for a test".into()),
            Some(Temporary::Attempt) => self.labels.insert(LABEL.into(), "attempt in a race".into()),
            None => self.labels.remove(LABEL),
        };
        self
    }
}

/// Deletes what an earlier orchestrator left, and returns the other VMs. The VMMs and files are then litter.
pub fn clear_leftovers(catalog: &Catalog, vms: Vec<VmRow>) -> Result<Vec<VmRow>> {
    let (leftovers, lasting): (Vec<_>, Vec<_>) = vms.into_iter().partition(|it| it.temporary.is_some());
    if !leftovers.is_empty() {
        catalog.commit(|transaction| leftovers.iter().try_for_each(|it| transaction.delete_vm(&it.id)))?;
        log::info!("deleted {} temporary forks, which unfinished work left behind", leftovers.len());
    }
    Ok(lasting)
}
