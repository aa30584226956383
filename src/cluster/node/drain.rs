//! Moves a draining node's VMs to others. A VM is stopped only once a node that can wake it has been found.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use super::context::{DrainState, Node, key_of_vm};
use crate::cluster::kubernetes::microvm::{MOVABLE, MOVING, MicroVm, Status, Trouble};
use crate::cluster::kubernetes::{Placement, Wish};
use crate::cluster::service::Question;
use crate::host::failpoint::failpoint;
use crate::model::{
    Cause, Error, ErrorKind, HibernateRequest, RestoreRequest, Result, Tier, Vm, VmId, VmRef, VmState,
};

const MOVES_AT_ONCE: usize = 4;
const STEP: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(5);
const REGISTRATION_PATIENCE: Duration = Duration::from_secs(30);
/// How long a drain waits for a running action, which a move would end.
const ACTION_PATIENCE: Duration = Duration::from_secs(300);
/// How long requests for a VM are held back for its adoption. After that, one of them wakes it here.
const ADOPTION_PATIENCE: Duration = Duration::from_secs(120);

/// Never returns.
pub async fn run(node: &Node) {
    let mut state = node.drain.subscribe();
    while state.wait_for(|state| *state == DrainState::Draining).await.is_ok() {
        tracing::info!("this node is being drained");
        let held_up_since = Mutex::default();
        let mut failed_at = HashMap::<VmId, Instant>::new();
        while node.drain_state() == DrainState::Draining {
            failed_at.retain(|_, at| at.elapsed() < RETRY_AFTER);
            let mut due = node.handover().residents();
            due.retain(|id| !failed_at.contains_key(id));
            let attempts =
                stream::iter(due).map(|id| attempt(node, id, &held_up_since)).buffer_unordered(MOVES_AT_ONCE);
            let failed: Vec<Option<VmId>> = attempts.collect().await;
            failed_at.extend(failed.into_iter().flatten().map(|id| (id, Instant::now())));
            tokio::time::sleep(STEP).await;
        }
        for id in std::mem::take(&mut *node.obstacles.lock()).into_keys() {
            node.fleet().vm(&id.into()).into_iter().for_each(|vm| node.queue.add(key_of_vm(&vm)));
        }
    }
}

/// Returns the id if the VM is still here for a reason that will not pass at once.
async fn attempt(node: &Node, id: VmId, held_up_since: &Mutex<HashMap<VmId, Instant>>) -> Option<VmId> {
    let vm = node.fleet().vm(&id.clone().into()).ok()?;
    if node.drain_state() != DrainState::Draining || vm.state == VmState::Creating {
        return None;
    }
    let held_up_for = || held_up_since.lock().entry(id.clone()).or_insert_with(Instant::now).elapsed();
    let trouble = match node.assigned.get(&key_of_vm(&vm)) {
        // It has been handed on, or is too new to have a MicroVM.
        None if vm.tier == Some(Tier::Archive) || held_up_for() < REGISTRATION_PATIENCE => return None,
        None => Trouble::new(
            "MoveFailed",
            format!("it has no MicroVM; does Kubernetes have the namespace {}?", vm.namespace),
        ),
        Some(resource) if resource.is_being_deleted() => return None,
        Some(_) if node.service.services.gate.is_acting_in(&id) && held_up_for() < ACTION_PATIENCE => {
            Trouble::new("ActionRunning", "one of its actions is running, and a move would end it")
        }
        Some(resource) => match move_vm(node, &resource, &vm).await {
            Ok(()) => {
                node.obstacles.lock().remove(&id);
                return None;
            }
            Err(error) if error.kind == ErrorKind::Exhausted => Trouble::new("Unschedulable", error),
            Err(error) => Trouble::new("MoveFailed", error),
        },
    };
    if node.obstacles.lock().insert(id.clone(), trouble.clone()).as_ref() != Some(&trouble) {
        node.fleet().warn(Some(&id), format!("{} holds up the drain: {}", vm.full_name(), trouble.message));
        node.queue.add(key_of_vm(&vm));
    }
    Some(id)
}

async fn move_vm(node: &Node, resource: &MicroVm, vm: &Vm) -> Result<()> {
    if vm.state == VmState::Failed {
        return Err(Error::conflict("it has failed, and must be restored, rebooted or deleted"));
    }
    node.handover().check_archive().await?;
    let placement = find_node(node, resource, vm).await?;
    let moved = hand_over(node, resource, &placement.node).await;
    if moved.is_err() {
        node.service.scheduler.give_back(&placement.pod).await;
    }
    moved
}

/// Asks the scheduler again and again, each time without the nodes that cannot wake the VM.
async fn find_node(node: &Node, resource: &MicroVm, vm: &Vm) -> Result<Placement> {
    let service = &node.service;
    let mut refusals = Vec::<(String, Error)>::new();
    loop {
        let wish = Wish {
            vm: Some(&vm.id),
            new_name: None,
            memory_bytes: vm.memory_limit_bytes,
            constraints: resource.constraints(),
            excluded: refusals.iter().map(|(name, _)| name.clone()).chain([node.name().into()]).collect(),
            image: &service.peers.own.member.placeholder_image,
        };
        let placement = service.scheduler.place(wish).await.map_err(|mut error| {
            error.message.extend(refusals.iter().map(|(name, why)| format!("; {name}: {why}")));
            error
        })?;
        match check_can_wake(node, vm, &placement.node).await {
            Ok(()) => return Ok(placement),
            Err(error) => refusals.push((placement.node, error)),
        }
        service.scheduler.give_back(&placement.pod).await;
    }
}

async fn check_can_wake(node: &Node, vm: &Vm, other: &str) -> Result<()> {
    // Only a snapshot says what a wake needs. It also makes the last one, which the VM stops for, small.
    if node.handover().needs(&vm.id).is_none() {
        node.fleet().snapshot(&vm.id.clone().into(), Cause::Timer).await?;
    }
    let needs = node.handover().needs(&vm.id).ok_or_else(|| Error::failed("it has no snapshot"))?;
    let peers = &node.service.peers;
    peers.ask::<Result<()>>(&*peers.named(other)?, &Question::CanWake(needs)).await?
}

async fn hand_over(node: &Node, resource: &MicroVm, to: &str) -> Result<()> {
    let (id, fleet) = (resource.vm_id(), node.fleet());
    let target = VmRef::Id(id.clone());
    let _held_back = node.service.answerer.begin_move(&id);
    let vm = fleet.vm(&target)?;
    let was_awake = matches!(vm.state, VmState::Running | VmState::Restoring);
    let begin = |status: &mut Status| {
        status.wakes_on_arrival |= was_awake;
        status.remove_condition(MOVABLE);
        status.set_unready(MOVING, Trouble::new("Moving", format!("from {} to {to}", node.name())));
    };
    let resource = change_own_status(node, resource, begin).await?;
    node.audit("hibernate", &id, Some(vm.full_name()));
    let left = async {
        fleet.hibernate(&target, HibernateRequest { archive: true, ..HibernateRequest::default() }).await?;
        failpoint("cluster.archived")?;
        change_own_status(node, &resource, |status| status.assign_to(Some(to))).await
    };
    if let Err(error) = left.await {
        if was_awake && let Err(error) = fleet.restore(&target, RestoreRequest::default()).await {
            tracing::warn!("{error}");
        }
        return Err(error);
    }
    failpoint("cluster.handed-over").unwrap_or_default();
    let adopted = async {
        while node.handover().still_owns(&id).await.unwrap_or(true) {
            tokio::time::sleep(STEP / 2).await;
        }
    };
    let _ = tokio::time::timeout(ADOPTION_PATIENCE, adopted).await;
    Ok(())
}

/// Reads the resource afresh, since a move takes long enough for its user to have changed it.
async fn change_own_status(
    node: &Node,
    resource: &MicroVm,
    change: impl FnOnce(&mut Status),
) -> Result<MicroVm> {
    let name = resource.metadata.name.as_deref().unwrap_or_default();
    let fresh = node.resources.get(resource.namespace_name(), name).await?.filter(|fresh| {
        let is_own = fresh.status.assigned_node.as_deref() == Some(node.name());
        is_own && fresh.vm_id() == resource.vm_id() && !fresh.is_being_deleted()
    });
    let fresh =
        fresh.ok_or_else(|| Error::conflict("its MicroVM was deleted or assigned elsewhere meanwhile"))?;
    node.resources.change_status(&fresh, change).await
}
