//! A MicroVM is assigned to this node, and its VM is not here: it is new, it is on its way, or it was purged.

use std::time::Duration;

use kube::ResourceExt;
use kube::runtime::events::EventType;

use super::context::Node;
use super::spec;
use crate::cluster::kubernetes::microvm::{Failover, LOST, MOVING, MicroVm, PENDING, Status, Trouble};
use crate::cluster::kubernetes::{Next, call, is_ready, unless_gone};
use crate::fleet::{Availability, Offer};
use crate::host::{self, failpoint::failpoint};
use crate::model::units::Span;
use crate::model::{Error, ErrorKind, Result, VmState};

const WATCH_LEASE_EVERY: Duration = Duration::from_secs(2);
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// `has_copy` says that this node still has what was left when another adopted the VM.
pub async fn arrive(node: &Node, resource: &MicroVm, has_copy: bool) -> Result<Next> {
    let next = take_or_refuse(node, resource, has_copy).await?;
    let id = resource.vm_id();
    let has_come = node.fleet().vm(&id.clone().into()).is_ok_and(|vm| vm.adopted_by.is_none());
    if next == Next::Done && !has_come {
        node.service.scheduler.placeholders.delete_those_of(&id, node.name()).await?;
    }
    Ok(next)
}

async fn take_or_refuse(node: &Node, resource: &MicroVm, has_copy: bool) -> Result<Next> {
    let (id, status) = (resource.vm_id(), &resource.status);
    if node.fleet().is_unreadable(&id) {
        return wait(node, resource, Trouble::new("Failed", "its record is damaged; try: torpor repair"))
            .await;
    }
    let was_here = status.home == Some(node.handover().home()?);
    let was_being_created =
        status.node.as_deref() == Some(node.name()) && status.has_state(VmState::Creating.as_str());
    let is_new = id == resource.own_id() && (status.node.is_none() || was_being_created);
    if is_new && !resource.is_being_deleted() {
        return create(node, resource).await.map(|()| Next::Done);
    } else if is_new || (was_here && !has_copy) {
        return node.resources.delete(resource).await.map(|()| Next::Done);
    }

    let availability = match node.handover().availability(&id, resource.spec.failover).await {
        Ok(availability) => availability,
        Err(error) => return wait(node, resource, Trouble::new("NoCopy", error)).await,
    };
    match availability {
        Availability::Free(offer) if offer.namespace().as_str() == resource.namespace_name() => {
            adopt(node, resource, *offer).await.map(|()| Next::Done)
        }
        Availability::Removed if status.node.is_some() => {
            node.resources.delete(resource).await.map(|()| Next::Done)
        }
        Availability::Owned(owner) if is_other_member(node, &owner) => give_to(node, resource, &owner).await,
        Availability::Leased(owner)
            if is_other_member(node, &owner) && is_node_ready(node, &owner).await? =>
        {
            give_to(node, resource, &owner).await
        }
        Availability::Leased(owner) => {
            let trouble = Trouble::new(
                "WaitingForLease",
                format!("{owner} may still run it, until its lease runs out"),
            );
            node.resources.change_status(resource, |status| status.set_unready(MOVING, trouble)).await?;
            Ok(Next::Recheck(WATCH_LEASE_EVERY))
        }
        _ if resource.is_being_deleted() => {
            match status.node.as_ref().filter(|last| is_other_member(node, last)) {
                Some(last) => give_to(node, resource, last).await,
                None => node.resources.delete(resource).await.map(|()| Next::Done),
            }
        }
        Availability::Owned(owner) => {
            let why = format!("{owner} owns it; if that host is lost, try: torpor adopt {id} --yes");
            wait(node, resource, Trouble::new("NodeLost", why)).await
        }
        Availability::Absent | Availability::Removed | Availability::Free(_) => {
            wait(node, resource, Trouble::new("NoCopy", "the archive has no copy of it")).await
        }
    }
}

fn is_other_member(node: &Node, host: &str) -> bool {
    host != node.name() && node.members.get(host).is_some()
}

async fn is_node_ready(node: &Node, name: &str) -> Result<bool> {
    Ok(unless_gone(call(node.nodes.get(name)).await)?.is_some_and(|found| is_ready(&found)))
}

async fn wait(node: &Node, resource: &MicroVm, trouble: Trouble) -> Result<Next> {
    node.resources.change_status(resource, |status| status.set_unready(LOST, trouble)).await?;
    Ok(Next::Recheck(LOOK_AGAIN_AFTER))
}

async fn give_to(node: &Node, resource: &MicroVm, owner: &str) -> Result<Next> {
    let give = |status: &mut Status| {
        status.node = Some(owner.into());
        status.assign_to(Some(owner));
    };
    node.resources.change_status(resource, give).await.map(|_| Next::Done)
}

/// The status names this node before the VM exists, so that no other node makes a second one.
async fn create(node: &Node, resource: &MicroVm) -> Result<()> {
    let begin = |status: &mut Status| {
        status.node = Some(node.name().into());
        status.state = Some(VmState::Creating.to_string());
        status.egress.clone_from(&resource.spec.egress);
    };
    let resource = node.resources.change_status(&node.resources.bind(resource).await?, begin).await?;
    node.audit("create", &resource.vm_id(), resource.full_name().ok());
    let Err(error) = async { node.fleet().create(spec::creation(&resource)?).await }.await else {
        return Ok(());
    };
    let give_up = |status: &mut Status| {
        status.node = None;
        refuse(status, node, &error);
    };
    if node.fleet().is_stopping() {
        return Err(error);
    }
    node.resources.change_status(&resource, give_up).await.map(drop)
}

fn refuse(status: &mut Status, node: &Node, error: &Error) {
    status.refusals.insert(node.name().into(), Trouble::new("", error).message);
    status.state = Some(PENDING.into());
    status.assign_to(None);
}

async fn adopt(node: &Node, resource: &MicroVm, offer: Offer) -> Result<()> {
    if let Some(Err(error)) = offer.needs().map(|needs| node.handover().check_can_wake(needs)) {
        return node.resources.change_status(resource, |status| refuse(status, node, &error)).await.map(drop);
    }
    let failover = offer.failover().map(|(from, copy_taken_at)| Failover {
        from: from.into(),
        at: host::now(),
        copy_taken_at,
        copy_age_seconds: host::now().since(copy_taken_at).as_secs(),
    });
    // The age of the copy is written first, because nothing would tell it after a crash.
    let begin = |status: &mut Status| {
        status.last_failover = failover.clone().or(status.last_failover.take());
        status.home = None;
        status.set_unready(MOVING, Trouble::new("Moving", format!("{} is fetching it", node.name())));
    };
    let begun = node.resources.change_status(resource, begin).await?;
    node.audit("adopt", &resource.vm_id(), resource.full_name().ok());
    if let Err(error) = node.handover().accept(offer).await {
        let may_pass = matches!(error.kind, ErrorKind::Conflict | ErrorKind::Unavailable);
        let give_up = |status: &mut Status| {
            status.last_failover.clone_from(&resource.status.last_failover);
            if !may_pass {
                refuse(status, node, &error);
            }
        };
        node.resources.change_status(&begun, give_up).await?;
        return if may_pass {
            Err(error.context(format!("cannot adopt {}", resource.vm_id())))
        } else {
            Ok(())
        };
    }
    failpoint("cluster.adopted")?;
    if let Some(Failover { from, copy_age_seconds, .. }) = failover {
        let age = Span(Duration::from_secs(copy_age_seconds));
        let message = format!("taken over from {from}, from a copy that was {age} old");
        node.resources.tell(resource, EventType::Warning, "FailedOver", &message).await;
        node.fleet().warn(
            Some(&resource.vm_id()),
            format!("{} was {message}; what it did since is lost", resource.name_any()),
        );
    }
    Ok(())
}
