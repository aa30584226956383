//! This node has a VM, and no MicroVM for it is assigned here. It makes one, or claims the one that there is.

use std::time::Duration;

use super::context::Node;
use crate::cluster::kubernetes::Next;
use crate::cluster::kubernetes::microvm::{MicroVm, Status};
use crate::model::{Context, ErrorKind, Result, Tier, Vm};

const RECHECK_ADOPTION: Duration = Duration::from_secs(2);

pub async fn register(node: &Node, vm: &Vm) -> Result<Next> {
    let may_be_archived = vm.archived_bytes > 0 || vm.failover;
    if may_be_archived && !node.handover().still_owns(&vm.id).await? {
        return Ok(Next::Done);
    }
    let resource = find_or_create(node, vm, may_be_archived).await;
    let resource = resource.with_context(|| format!("cannot make a MicroVM for {}", vm.full_name()))?;
    if resource.status.assigned_node.as_deref() == Some(node.name()) {
        return Ok(Next::Done);
    }
    // A drain has handed it on. Should it be woken here first, it is claimed after all.
    if vm.tier == Some(Tier::Archive) && resource.status.id.is_some() {
        return Ok(Next::Recheck(RECHECK_ADOPTION));
    }
    // With its home in the status, a purge is known for one even if it comes at once.
    let home = node.handover().home()?;
    let claim = |status: &mut Status| {
        status.assign_to(Some(node.name()));
        status.node = Some(node.name().into());
        status.home = Some(home);
    };
    node.resources.change_status(&resource, claim).await?;
    Ok(Next::Done)
}

/// A MicroVM has its VM's name or, if Kubernetes refuses that or it is taken, its VM's id.
async fn find_or_create(node: &Node, vm: &Vm, may_be_archived: bool) -> Result<MicroVm> {
    let namespace = vm.namespace.as_str();
    // Only a VM that has been in the archive can have been assigned elsewhere, and it may have been renamed since.
    if may_be_archived && let Some(resource) = node.resources.search(namespace, &vm.id).await? {
        return Ok(resource);
    }
    let take = async |name: &str| match node.resources.create(&MicroVm::registering(vm, name)).await {
        Err(error) if error.kind == ErrorKind::Conflict => node
            .resources
            .get(namespace, name)
            .await?
            .filter(|resource| resource.vm_id() == vm.id)
            .ok_or(error),
        created => created,
    };
    match take(vm.name.as_str()).await {
        Err(error) if matches!(error.kind, ErrorKind::Conflict | ErrorKind::Invalid) => {
            take(vm.id.as_str()).await
        }
        taken => taken,
    }
}
