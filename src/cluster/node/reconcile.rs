//! Brings one VM and its MicroVM into step, whenever either changes. When they are in step, it writes nothing.

use std::sync::Arc;
use std::time::Duration;

use kube::runtime::events::EventType;
use kube::runtime::watcher;
use tokio::sync::broadcast::error::RecvError;

use super::context::{DrainState, Key, Node, key_of_resource, key_of_vm};
use super::{arrival, registration, spec};
use crate::cluster::kubernetes::microvm::{MOVABLE, MicroVm, READY, SYNCED, Status, Trouble};
use crate::cluster::kubernetes::{Next, Resources};
use crate::model::units::{DAY, Limit};
use crate::model::{
    Change, ErrorKind, RemoveRequest, RestoreRequest, Result, RetainRequest, Tier, Timestamp, Vm, VmRef,
    VmState,
};

const RECHECK_MOVE: Duration = Duration::from_secs(1);
const RETRY_SPEC: Duration = Duration::from_secs(15);
/// An expiry is worked out from the host's uptime, so its date wanders a little.
const EXPIRY_TOLERANCE: Duration = Duration::from_secs(30);

/// Never returns.
pub async fn run(node: &Arc<Node>) {
    let own = watcher::Config::default().fields(&Resources::assigned_to(node.name()));
    let work = async {
        node.assigned.filled().await;
        node.queue.run(|key| reconcile(node.clone(), key)).await;
    };
    let resources =
        node.assigned.follow(node.resources.everywhere(), own, key_of_resource, |key| node.queue.add(key));
    tokio::join!(work, resources, follow_fleet(node));
}

async fn follow_fleet(node: &Node) {
    let add_all = || {
        let keys = node.fleet().vms(true).map(|vm| key_of_vm(&vm)).chain(node.assigned.keys());
        keys.for_each(|key| node.queue.add(key));
    };
    let mut events = node.fleet().bus.subscribe();
    let (mut drain, mut is_ready) = (node.drain.subscribe(), node.is_ready.subscribe());
    add_all();
    loop {
        let event = tokio::select! {
            event = events.recv() => Some(event),
            _ = drain.changed() => None,
            _ = is_ready.changed() => None,
        };
        let Some(event) = event else {
            add_all();
            continue;
        };
        match event.as_ref().map(|event| &event.change) {
            Ok(Change::Vm(vm)) => node.queue.add(key_of_vm(vm)),
            Ok(Change::VmDeleted(id)) => {
                let keys = node.assigned.keys_from((id.clone(), String::new()), |(other, _)| other == id);
                keys.into_iter().for_each(|key| node.queue.add(key));
            }
            Ok(Change::Gap(_)) | Err(RecvError::Lagged(_)) => add_all(),
            Ok(_) => {}
            Err(RecvError::Closed) => return,
        }
    }
}

async fn reconcile(node: Arc<Node>, key: Key) -> Result<Next> {
    let id = &key.0;
    if node.handover().is_temporary(id) {
        return Ok(Next::Done);
    }
    // What a stop does to VMs is undone by the next start, and a move is the drain's business.
    if node.fleet().is_stopping() || node.service.answerer.is_moving(id) {
        return Ok(Next::Recheck(RECHECK_MOVE));
    }
    let vm = node.fleet().vm(&id.clone().into()).ok().filter(|vm| key_of_vm(vm) == key);
    let resource = node.assigned.get(&key);
    // The controller has the word on a node that is not ready, and the two must not overwrite each other for ever.
    if !*node.is_ready.borrow() && !resource.as_ref().is_some_and(|resource| resource.is_being_deleted()) {
        return Ok(Next::Done);
    }
    match (resource, vm) {
        (None, None) => Ok(Next::Done),
        (_, Some(vm)) if vm.state == VmState::Creating => Ok(Next::Done),
        (None, Some(vm)) if vm.adopted_by.is_some() => retire_copy(&node, &vm).await.map(|()| Next::Done),
        (None, Some(vm)) if vm.state == VmState::Removed => Ok(Next::Done),
        (None, Some(vm)) => registration::register(&node, &vm).await,
        (Some(resource), Some(vm)) if vm.adopted_by.is_none() => keep_in_step(&node, &resource, vm).await,
        (Some(resource), copy) => arrival::arrive(&node, &resource, copy.is_some()).await,
    }
}

/// After a drain, nothing is left here that the adopter lacks. After a failover the copy may hold later work.
async fn retire_copy(node: &Node, vm: &Vm) -> Result<()> {
    node.service.services.gate.forget(&vm.id)?;
    let target = VmRef::Id(vm.id.clone());
    if vm.tier == Some(Tier::Archive) {
        return node.handover().discard_copy(&vm.id).await;
    }
    // The retention also marks a copy that has been seen to, so that one which an operator recovers stays.
    if matches!(vm.state, VmState::Hibernated | VmState::Failed) && vm.retain != Limit::After(DAY) {
        node.fleet().retain(&target, RetainRequest { retain: Some(Limit::After(DAY)), renew: None }).await?;
        // A failed VM would never expire.
        if vm.state == VmState::Failed {
            node.fleet().remove(&target, RemoveRequest::default()).await?;
        }
    }
    Ok(())
}

async fn keep_in_step(node: &Node, resource: &MicroVm, vm: Vm) -> Result<Next> {
    let target = VmRef::Id(vm.id.clone());
    if resource.is_being_deleted() || vm.state == VmState::Removed {
        if vm.state != VmState::Removed {
            node.audit("rm", &vm.id, Some(vm.full_name()));
            node.fleet().remove(&target, RemoveRequest::default()).await?;
        }
        return node.resources.delete(resource).await.map(|()| Next::Done);
    }
    let resource = node.resources.bind(resource).await?;
    let resource = spec::apply_operating_mode(node, &resource, &vm).await?;
    let applied = spec::apply(node, &resource, &vm).await;
    let is_serving = node.drain_state() == DrainState::Serving;
    let owes_wake =
        resource.status.wakes_on_arrival && !(is_serving && wake_on_arrival(node, &resource).await?);
    let next =
        if applied.is_err() || (owes_wake && is_serving) { Next::Recheck(RETRY_SPEC) } else { Next::Done };

    let vm = node.fleet().vm(&target)?;
    // A sleep or a wake is told once it has ended.
    if matches!(vm.state, VmState::Hibernating | VmState::Restoring) || vm.adopted_by.is_some() {
        return Ok(next);
    }
    let home = node.handover().home()?;
    let former_node = resource.status.node.clone().filter(|former| former != node.name());
    let obstacle = node.obstacles.lock().get(&vm.id).cloned();
    let report = |status: &mut Status| {
        status.node = Some(node.name().into());
        status.home = Some(home);
        status.wakes_on_arrival = owes_wake;
        describe(status, &vm);
        status.set_condition(SYNCED, applied.as_ref().err().map(|error| Trouble::new("Rejected", error)));
        if let Ok(Some(egress)) = applied {
            status.egress = egress;
        }
        match obstacle {
            Some(obstacle) => status.set_condition(MOVABLE, Some(obstacle)),
            None => status.remove_condition(MOVABLE),
        }
    };
    node.resources.change_status(&resource, report).await?;
    if let Some(former) = former_node {
        node.resources
            .tell(&resource, EventType::Normal, "Moved", &format!("from {former} to {}", node.name()))
            .await;
    }
    Ok(next)
}

/// Returns false if it is worth trying again.
async fn wake_on_arrival(node: &Node, resource: &MicroVm) -> Result<bool> {
    let vm = node.fleet().vm(&resource.vm_id().into())?;
    if vm.state != VmState::Hibernated || vm.held {
        return Ok(true);
    }
    let Err(error) = node.fleet().restore(&vm.id.into(), RestoreRequest::default()).await else {
        return Ok(true);
    };
    node.resources.tell(resource, EventType::Warning, "WakeFailed", &Trouble::new("", &error).message).await;
    Ok(!matches!(error.kind, ErrorKind::Exhausted | ErrorKind::Unavailable))
}

fn describe(status: &mut Status, vm: &Vm) {
    status.name = Some(vm.name.to_string());
    status.state = Some(vm.state.to_string());
    status.tier = vm.tier.map(|tier| tier.to_string());
    status.memory_bytes = Some(vm.memory_limit_bytes);
    status.last_safe_at = if vm.failover { vm.last_safe_at } else { None };
    let is_near =
        |(told, now): (Timestamp, Timestamp)| told.since(now).max(now.since(told)) <= EXPIRY_TOLERANCE;
    if !status.expires_at.zip(vm.expires_at).is_some_and(is_near) {
        status.expires_at = vm.expires_at;
    }
    status.refusals.clear();
    let trouble = if vm.state == VmState::Failed {
        Some(Trouble::new("Failed", vm.reason.as_deref().unwrap_or_default()))
    } else if vm.state == VmState::Expired {
        Some(Trouble::new(
            "Expired",
            format!("its retention ran out; try: torpor recover {}", vm.full_name()),
        ))
    } else if vm.held && status.suspended {
        Some(Trouble::new("Suspended", "its operatingMode refuses every wake"))
    } else if vm.held {
        Some(Trouble::new("Held", format!("it is held; try: torpor release {}", vm.full_name())))
    } else {
        vm.blocked.as_ref().map(|why| Trouble::new("Blocked", why))
    };
    status.set_condition(READY, trouble);
}
