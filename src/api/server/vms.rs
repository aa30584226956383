//! Routes for VMs, snapshots and the fleet as a whole.

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Services;
use super::extract::{Body, Query, Reply};
use super::guard::refusal;
use super::many::Many;
use crate::gate::Actor;
use crate::model::*;

type Api = State<Services>;

pub async fn health() -> Json<()> {
    Json(())
}

pub async fn status(State(api): Api, caller: Caller) -> Json<Status> {
    api.fleet.refresh(None).await;
    Json(if caller.sees_everything() {
        api.fleet.status()
    } else {
        api.fleet.status_within(|namespace| caller.sees(namespace))
    })
}

pub async fn stop(State(api): Api) -> Reply<Vec<Vm>> {
    // This runs on a task of its own, so that a client that goes away cannot leave the fleet half stopped.
    crate::host::finish(async move { api.fleet.stop().await.inspect(|_| api.stopped.cancel()) })
        .await
        .map(Json)
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Listing {
    removed: bool,
}

pub async fn list(State(api): Api, Query(listing): Query<Listing>) -> Many<Vm> {
    api.fleet.refresh(None).await;
    api.fleet.refresh_health().await;
    Many::new(api.fleet.vms(listing.removed))
}

pub async fn show(State(api): Api, vm: VmRef) -> Reply<Vm> {
    api.fleet.describe(&vm).await.map(Json)
}

pub async fn create(State(api): Api, caller: Caller, Body(mut request): Body<CreateRequest>) -> Reply<Vm> {
    if caller.is_runner_in(&request.namespace) {
        request.runner = Some(runners_terms(&request.image.clone().unwrap_or_default()));
    }
    api.fleet.create(request).await.map(Json)
}

fn runners_terms(image: &Name) -> Box<RunnerTerms> {
    Box::new(RunnerTerms::unlimited(image, crate::host::now()))
}

pub async fn remove(State(api): Api, vm: VmRef, Query(request): Query<RemoveRequest>) -> Reply<Vm> {
    api.fleet.remove(&vm, request).await.map(Json)
}

pub async fn purge(State(api): Api, Body(request): Body<PurgeRequest>) -> Reply<Vec<PurgeOutcome>> {
    if request.vms.len() > MAX_PURGES_AT_ONCE {
        let count = request.vms.len();
        return Err(Error::invalid(format!(
            "one request purges at most {MAX_PURGES_AT_ONCE} VMs, not {count}"
        )));
    }
    let vms: Vec<VmRef> = request.vms.iter().map(|vm| vm.parse()).collect::<Result<_>>()?;
    let outcomes = api.fleet.purge_all(&vms).await.into_iter().map(|outcome| match outcome {
        Ok(vm) => PurgeOutcome::Vm(Box::new(vm)),
        Err(error) => PurgeOutcome::Error(error),
    });
    Ok(Json(outcomes.collect()))
}

pub async fn hibernate(State(api): Api, vm: VmRef, Body(request): Body<HibernateRequest>) -> Reply<Vm> {
    api.fleet.hibernate(&vm, request).await.map(Json)
}

pub async fn restore(
    State(api): Api,
    actor: Actor,
    vm: VmRef,
    Body(request): Body<RestoreRequest>,
) -> Reply<Restore> {
    api.gate.restore(&vm, request, &actor).await.map(Json)
}

pub async fn fork(
    State(api): Api,
    caller: Caller,
    vm: VmRef,
    Body(mut request): Body<ForkRequest>,
) -> Result<Many<Vm>> {
    let parent = api.fleet.vm(&vm)?;
    if caller.is_runner_in(&parent.namespace) && caller.may_run_in(&parent) {
        let egress = parent.runner.map(|terms| terms.egress).unwrap_or_default();
        request.runner = Some(Box::new(RunnerTerms { egress, ..*runners_terms(&parent.image) }));
    }
    if !caller.may(Permission::Operate, &parent.namespace) {
        request.owner = Some(caller.name);
    }
    api.fleet.fork(&vm, request).await.map(Many::new)
}

pub async fn retain(State(api): Api, vm: VmRef, Body(request): Body<RetainRequest>) -> Reply<Vm> {
    api.fleet.retain(&vm, request).await.map(Json)
}

pub async fn set(State(api): Api, vm: VmRef, Body(request): Body<SetRequest>) -> Reply<Vm> {
    api.fleet.set(&vm, request).await.map(Json)
}

pub async fn rename(State(api): Api, vm: VmRef, Body(request): Body<RenameRequest>) -> Reply<Vm> {
    api.fleet.rename(&vm, request).await.map(Json)
}

pub async fn hold(State(api): Api, vm: VmRef) -> Reply<Vm> {
    api.fleet.hold(&vm).await.map(Json)
}

pub async fn release(State(api): Api, vm: VmRef) -> Reply<Vm> {
    api.fleet.release(&vm).await.map(Json)
}

pub async fn recover(State(api): Api, vm: VmRef, Body(request): Body<RecoverRequest>) -> Reply<Vm> {
    api.fleet.recover(&vm, request).await.map(Json)
}

pub async fn reboot(State(api): Api, vm: VmRef, Body(request): Body<RebootRequest>) -> Reply<Vm> {
    api.fleet.reboot(&vm, request).await.map(Json)
}

pub async fn commit_image(
    State(api): Api,
    caller: Caller,
    vm: VmRef,
    Body(request): Body<CommitRequest>,
) -> Reply<ImageInfo> {
    if request.share && !caller.may_everywhere(Permission::Operate) {
        return Err(refusal(&caller, Permission::Operate, "sharing an image", "every namespace"));
    }
    api.fleet.commit_image(&vm, request).await.map(Json)
}

pub async fn logs(State(api): Api, vm: VmRef) -> Result<String> {
    api.fleet.console_log(&vm)
}

pub async fn snapshot(State(api): Api, vm: VmRef) -> Reply<Snapshot> {
    api.fleet.snapshot(&vm, Cause::Manual).await.map(Json)
}

pub async fn snapshots_of(State(api): Api, vm: VmRef) -> Reply<Vec<Snapshot>> {
    api.fleet.refresh(Some(&vm)).await;
    api.fleet.snapshots_of(&vm).map(Json)
}

pub async fn snapshots(State(api): Api) -> Many<Snapshot> {
    api.fleet.refresh(None).await;
    Many::new(api.fleet.snapshots())
}

pub async fn archived(State(api): Api) -> Reply<Vec<ArchivedVm>> {
    api.fleet.archived().await.map(Json)
}

pub async fn adopt(State(api): Api, Body(request): Body<AdoptRequest>) -> Reply<Vm> {
    api.fleet.adopt(request).await.map(Json)
}

pub async fn prune(State(api): Api, Body(request): Body<PruneRequest>) -> Reply<PruneReport> {
    api.fleet.prune(request).await.map(Json)
}

pub async fn verify(State(api): Api) -> Reply<VerifyReport> {
    api.gate.verify().await.map(Json)
}
