//! Finds a node for each MicroVM that has none, and frees those of a lost node to be placed again.
//!
//! It only writes `status.assignedNode`. Whether the assigned node may take the VM is the archive's decision, so
//! a wrong or repeated assignment does no harm, and two controllers need no election.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, ListParams};
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use tokio::signal::unix::{SignalKind, signal};

use super::kubernetes::members::Members;
use super::kubernetes::microvm::{LOST, MOVING, MicroVm, PENDING, Status, Trouble};
use super::kubernetes::placeholders::{LONGEST_PLACEMENT, Placeholders, age_of};
use super::kubernetes::{
    self, Mirror, Next, Resources, Scheduler, Wish, WorkQueue, call, is_ready, unless_gone,
};
use crate::host::failpoint::failpoint;
use crate::model::{Error, ErrorKind, Result, VmState};

/// How long a node has to claim a MicroVM that it has just made for one of its VMs.
const CLAIM_PATIENCE: Duration = Duration::from_secs(60);
const PLACE_AGAIN_AFTER: Duration = Duration::from_secs(10);
const LOOK_FOR_LOSSES_EVERY: Duration = Duration::from_secs(1);
/// While a node stays lost, its MicroVMs are listed again this often.
const LIST_AGAIN_AFTER: Duration = Duration::from_secs(30);
const PAGE: u32 = 500;

/// A namespace and a name.
type Key = (String, String);

struct Controller {
    resources: Resources,
    scheduler: Scheduler,
    members: Members,
    nodes: Mirror<String, Node>,
    unassigned: Mirror<Key, MicroVm>,
}

/// Runs until it is signalled.
pub async fn run() -> Result<()> {
    crate::daemon::log_to_stderr();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let client = kubernetes::connect().await?;
    let controller = Arc::new(Controller {
        resources: Resources::new(client.clone(), "controller"),
        scheduler: Scheduler { placeholders: Arc::new(Placeholders::new(client.clone())) },
        members: Members::new(client.clone()),
        nodes: Mirror::default(),
        unassigned: Mirror::default(),
    });
    let queue = WorkQueue::default();
    let unassigned = watcher::Config::default().fields(&Resources::assigned_to(""));
    let key_of = |resource: &MicroVm| (resource.namespace_name().to_owned(), resource.name_any());
    let work = async {
        tokio::join!(controller.members.mirror.filled(), controller.nodes.filled());
        tracing::info!("the controller has started");
        tokio::join!(
            queue.run(|key| controller.clone().assign(key)),
            controller.watch_for_losses(),
            controller.delete_unplaced_pods_forever()
        );
    };
    tokio::select! {
        () = work => {}
        () = controller.members.follow() => {}
        () = controller.nodes.follow(Api::all(client), watcher::Config::default(), Node::name_any, drop) => {}
        () = controller.unassigned.follow(controller.resources.everywhere(), unassigned, key_of, |key| queue.add(key)) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}

impl Controller {
    async fn assign(self: Arc<Self>, key: Key) -> Result<Next> {
        let Some(resource) = self.unassigned.get(&key) else { return Ok(Next::Done) };
        if resource.registered_id().is_some()
            && resource.status.id.is_none()
            && age_of(&*resource) < CLAIM_PATIENCE
        {
            return Ok(Next::Recheck(CLAIM_PATIENCE));
        }
        if resource.is_being_deleted() {
            // Only the node that had the VM can remove it.
            match resource.status.node.as_ref().filter(|node| self.nodes.get(node).is_some()) {
                Some(node) => drop(
                    self.resources.change_status(&resource, |status| status.assign_to(Some(node))).await?,
                ),
                None => self.resources.delete(&resource).await?,
            }
            return Ok(Next::Done);
        }
        match self.place(&resource).await {
            Err(error) if matches!(error.kind, ErrorKind::Exhausted | ErrorKind::Invalid) => {
                self.resources.change_status(&resource, |status| note_no_place(status, &error)).await?;
                Ok(Next::Pause(PLACE_AGAIN_AFTER))
            }
            placed => placed.map(|()| Next::Done),
        }
    }

    async fn place(&self, resource: &MicroVm) -> Result<()> {
        let members = self.members.all();
        let member = members.first().ok_or_else(|| Error::exhausted("no node runs Torpor yet"))?;
        let wish = Wish {
            vm: Some(&resource.vm_id()),
            new_name: None,
            memory_bytes: resource.memory_bytes()?,
            constraints: resource.constraints(),
            excluded: resource.status.refusals.keys().cloned().collect(),
            image: &member.placeholder_image,
        };
        let placement = self.scheduler.place(wish).await?;
        failpoint("cluster.placed")?;
        let assigned = self.resources.change_status(resource, |status| {
            status.state.get_or_insert(PENDING.into());
            status.assign_to(Some(&placement.node));
        });
        if let Err(error) = assigned.await {
            self.scheduler.give_back(&placement.pod).await;
            return Err(error);
        }
        tracing::info!("{}/{} goes to {}", resource.namespace_name(), resource.name_any(), placement.node);
        Ok(())
    }

    async fn watch_for_losses(&self) {
        let mut listed_at = HashMap::<String, Instant>::new();
        loop {
            let mut lost = self.members.mirror.keys();
            lost.retain(|name| self.nodes.get(name).is_none_or(|node| !is_ready(&node)));
            listed_at.retain(|name, at| lost.contains(name) && at.elapsed() < LIST_AGAIN_AFTER);
            for node in lost {
                if listed_at.contains_key(&node) {
                    continue;
                }
                match self.free_vms_of(&node).await {
                    Ok(()) => drop(listed_at.insert(node, Instant::now())),
                    Err(error) => {
                        tracing::warn!("cannot see to the VMs of {node}, and will try again: {error}")
                    }
                }
            }
            tokio::time::sleep(LOOK_FOR_LOSSES_EVERY).await;
        }
    }

    async fn free_vms_of(&self, node: &str) -> Result<()> {
        let is_deleted = self.nodes.get(&node.into()).is_none();
        let mut params = ListParams::default().fields(&Resources::assigned_to(node)).limit(PAGE);
        let mut has_vms = false;
        loop {
            let page = call(self.resources.everywhere().list(&params)).await?;
            has_vms |= !page.items.is_empty();
            for resource in &page.items {
                if resource.is_being_deleted() && is_deleted {
                    self.resources.delete(resource).await?;
                } else {
                    let may_leave = resource.spec.failover && !resource.is_being_deleted();
                    self.resources
                        .change_status(resource, |status| note_loss(status, node, may_leave))
                        .await?;
                }
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                break;
            }
        }
        if is_deleted && !has_vms {
            unless_gone(call(self.members.api.delete(node, &DeleteParams::default())).await)?;
        }
        Ok(())
    }

    /// A node deletes the leftover placeholders that are bound to it. These never were.
    async fn delete_unplaced_pods_forever(&self) {
        let placeholders = &self.scheduler.placeholders;
        loop {
            let pods = call(placeholders.api.list(&ListParams::default().fields("spec.nodeName="))).await;
            for pod in pods.into_iter().flatten().filter(|pod| age_of(pod) > LONGEST_PLACEMENT) {
                self.scheduler.give_back(&pod).await;
            }
            tokio::time::sleep(LONGEST_PLACEMENT).await;
        }
    }
}

/// The refusals are forgotten, because what a node lacked may be there by the next try.
fn note_no_place(status: &mut Status, error: &Error) {
    let refusals = std::mem::take(&mut status.refusals);
    let trouble = if refusals.is_empty() {
        Trouble::new("Unschedulable", error)
    } else {
        Trouble::new(
            "Refused",
            Vec::from_iter(refusals.iter().map(|(node, why)| format!("{node}: {why}"))).join("; "),
        )
    };
    status.set_unready(PENDING, trouble);
}

fn note_loss(status: &mut Status, node: &str, has_failover: bool) {
    let has_arrived = status.node.as_deref() == Some(node);
    // A creation that was cut short is begun again when the node is back, and it knows that from the state.
    let was_being_created = status.has_state(VmState::Creating.as_str());
    if has_arrived && (was_being_created || !has_failover) {
        let state = if was_being_created { VmState::Creating.as_str() } else { LOST };
        return status.set_unready(
            state,
            Trouble::new("NodeLost", format!("{node} is not ready, and the VM waits for it")),
        );
    }
    status.wakes_on_arrival |= status.has_state(VmState::Running.as_str());
    status.assign_to(None);
    status.set_unready(
        MOVING,
        Trouble::new("NodeLost", format!("{node} is not ready, so another node is sought")),
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_loss(state: &str, node: &str, has_failover: bool) -> Status {
        let (node, assigned_node) = (Some(node.into()), Some("lost".into()));
        let mut status = Status { state: Some(state.into()), node, assigned_node, ..Status::default() };
        note_loss(&mut status, "lost", has_failover);
        status
    }

    #[test]
    fn only_a_vm_that_the_archive_can_have_leaves_a_lost_node() {
        let failed_over = after_loss("running", "lost", true);
        assert!(failed_over.assigned_node.is_none() && failed_over.wakes_on_arrival);
        assert!(!after_loss("hibernated", "lost", true).wakes_on_arrival);
        assert!(after_loss(MOVING, "drained", false).assigned_node.is_none());
        assert!(after_loss("running", "lost", false).has_state(LOST));
        let unborn = after_loss("creating", "lost", true);
        assert!(unborn.assigned_node.is_some() && unborn.has_state("creating"));
    }
}
