//! Forks a VM and wakes the children, and looks after the forks that last only as long as some piece of work.
//!
//! The catalog marks a temporary fork from its birth, so the next orchestrator deletes any that a crash left.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use crate::fleet::idle::KeepAwake;
use crate::fleet::request::{Arrival, Connect, Connection, Request};
use crate::fleet::services::Services;
use crate::fleet::shared::{Shared, vms_at_once};
use crate::guest::Guest;
use crate::host;
use crate::model::idle::WakeCause;
use crate::model::{
    Context, Error, ErrorKind, ForkRequest, MAX_FORKS_AT_ONCE, Restore, Result, SnapshotId, Vm, VmId, VmRef,
};
use crate::store::Temporary;

pub async fn fork(services: &Services, vm: &VmRef, request: ForkRequest) -> Result<Vec<VmId>> {
    let shared = &services.shared;
    let parent = shared.registry.find(vm)?;
    let stay_asleep = request.hibernated;
    if !stay_asleep && let Some(count @ ..=MAX_FORKS_AT_ONCE) = request.count {
        let size = parent.machine.memory_bytes.saturating_mul(count.into());
        services
            .memory
            .check_budget_for_forks(size)
            .with_context(|| format!("cannot fork {vm} {count} ways"))?;
    }
    let children: Vec<VmId> = shared.ask(&parent.id, Request::Fork(request, None)).await?;
    if stay_asleep {
        return Ok(children);
    }
    let wakes = stream::iter(children.clone())
        .map(async |child| shared.send(&child, Request::Wake(Arrival::now(WakeCause::Request))).await.err());
    let failures: Vec<Error> = wakes.buffered(vms_at_once()).filter_map(std::future::ready).collect().await;
    if let Some(first) = failures.first() {
        let (made, asleep) = (children.len(), failures.len());
        return Err(first
            .clone()
            .safe(format!("all {made} forks of {vm} were made; {asleep} of them are still asleep")));
    }
    tokio::task::block_in_place(|| children.iter().for_each(|child| services.sampler.measure(child)));
    Ok(children)
}

/// A fork that is kept awake, and is purged when this is dropped.
pub struct TemporaryFork {
    pub(super) id: VmId,
    shared: Arc<Shared>,
    awake: Option<KeepAwake>,
    /// It has been purged or made permanent.
    is_settled: bool,
}

impl TemporaryFork {
    pub fn vm(&self) -> VmRef {
        self.id.clone().into()
    }

    /// The same as dropping it, but this returns when the fork has gone.
    pub async fn purge(mut self) {
        purge(&self.shared, &self.id).await;
        self.is_settled = true;
    }

    pub(super) fn allow_sleep(&mut self) {
        self.awake = None;
    }

    /// Makes it a VM like any other.
    pub(super) async fn keep(mut self) -> Result<Vm> {
        self.allow_sleep();
        let kept = self.shared.ask(&self.id, Request::MakePermanent).await?;
        self.is_settled = true;
        Ok(kept)
    }
}

impl Drop for TemporaryFork {
    fn drop(&mut self) {
        if !self.is_settled
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (shared, id) = (self.shared.clone(), self.id.clone());
            runtime.spawn(async move { purge(&shared, &id).await });
        }
    }
}

async fn purge(shared: &Shared, id: &VmId) {
    if let Err(error) = shared.send(id, Request::Purge).await
        && error.kind != ErrorKind::NotFound
    {
        tracing::warn!("{error}; the next orchestrator removes it");
    }
}

/// The children are asleep. Their guards are made on a task of its own, so a caller that goes away leaves no fork.
pub(super) async fn fork_temporary(
    shared: &Arc<Shared>,
    parent: &VmId,
    request: ForkRequest,
    purpose: Temporary,
) -> Result<Vec<TemporaryFork>> {
    let (shared, parent) = (shared.clone(), parent.clone());
    host::finish(async move {
        let children: Vec<VmId> = shared.ask(&parent, Request::Fork(request, Some(purpose))).await?;
        let guard = |id: VmId| TemporaryFork {
            awake: Some(shared.idle_tracker(&id).keep_awake("the work that it was forked for".into())),
            shared: shared.clone(),
            is_settled: false,
            id,
        };
        Ok(children.into_iter().map(guard).collect())
    })
    .await
}

/// A running fork for a dry run, in which only new commands run. It is purged when this is dropped.
pub struct Sealed {
    pub fork: TemporaryFork,
    pub guest: Guest,
    /// Its wake, which is in no history.
    pub restore: Restore,
}

/// Wakes a copy of a snapshot, or of the VM as it is, with its workloads left frozen. The copy gets no fresh
/// credentials and no egress, runs no hooks, and never sleeps by itself.
pub async fn fork_sealed(shared: &Arc<Shared>, vm: &VmRef, snapshot: Option<SnapshotId>) -> Result<Sealed> {
    let parent = shared.registry.find(vm)?;
    let prefix = Some(format!("{:.40}-sealed", parent.name).parse()?);
    let request = ForkRequest { prefix, snapshot, ..ForkRequest::default() };
    let fork = fork_temporary(shared, &parent.id, request, Temporary::Sealed).await?.pop();
    let fork = fork.ok_or_else(|| Error::failed("no fork was made"))?;
    let restore = shared.ask(&fork.id, Request::Wake(Arrival::now(WakeCause::Request))).await?;
    let connection: Connection =
        shared.ask(&fork.id, Request::Connect(Connect::waking(WakeCause::Command))).await?;
    Ok(Sealed { guest: connection.guest, fork, restore })
}
