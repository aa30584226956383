//! Makes a VM as its MicroVM's spec says. A field that the spec leaves out stays with Torpor's own verbs.

use std::str::FromStr;
use std::time::Duration;

use super::context::Node;
use crate::cluster::kubernetes::microvm::{MicroVm, OperatingMode, READY, SYNCED, Spec};
use crate::model::units::Limit;
use crate::model::{Cause, CreateRequest, EgressRule, Error, Result, SetRequest, Vm, VmRef, VmState};

const USUAL_CHECKPOINTS: Limit = Limit::After(Duration::from_secs(300));

fn parse<T: FromStr<Err = Error>>(field: &Option<String>) -> Result<Option<T>> {
    field.as_deref().map(str::parse).transpose()
}

fn rules(written: &[String]) -> Result<Vec<EgressRule>> {
    written.iter().map(|rule| rule.parse()).collect()
}

pub fn creation(resource: &MicroVm) -> Result<CreateRequest> {
    let (spec, name) = (&resource.spec, resource.full_name()?);
    Ok(CreateRequest {
        id: Some(resource.vm_id()),
        name: name.name,
        namespace: name.namespace,
        image: parse(&spec.image)?,
        memory: parse(&spec.memory)?,
        cpus: spec.cpus,
        disk: parse(&spec.disk)?,
        run: spec.run.clone(),
        idle: parse(&spec.idle)?,
        retain: parse(&spec.retain)?,
        checkpoint_every: parse(&spec.checkpoint_every)?,
        allow: rules(&spec.egress)?,
        ..CreateRequest::default()
    })
}

/// A hold that an approver made is not this one's to release. The status tells the two apart, so it is written first.
pub async fn apply_operating_mode(node: &Node, resource: &MicroVm, vm: &Vm) -> Result<MicroVm> {
    let target = VmRef::Id(vm.id.clone());
    match resource.spec.operating_mode {
        OperatingMode::Suspended if !vm.held && !matches!(vm.state, VmState::Expired | VmState::Failed) => {
            if resource.status.suspended {
                node.fleet().warn(
                    Some(&vm.id),
                    format!("{} is held again, because its MicroVM says Suspended", vm.full_name()),
                );
            }
            let resource = node.resources.change_status(resource, |status| status.suspended = true).await?;
            node.audit("hold", &vm.id, Some(vm.full_name()));
            node.fleet().hold(&target).await.map(|_| resource)
        }
        OperatingMode::Running if resource.status.suspended => {
            // This write fails if the copy is stale, and then the hold may be a later one of an approver's.
            let resource =
                node.resources.change_status(resource, |status| status.remove_condition(READY)).await?;
            node.audit("release", &vm.id, Some(vm.full_name()));
            node.fleet().release(&target).await?;
            node.resources.change_status(&resource, |status| status.suspended = false).await
        }
        _ => Ok(resource.clone()),
    }
}

/// Returns the egress rules that the VM now has because of its spec, or nothing if it takes no settings now.
pub async fn apply(node: &Node, resource: &MicroVm, vm: &Vm) -> Result<Option<Vec<String>>> {
    if matches!(vm.state, VmState::Expired | VmState::Failed) {
        return Ok(None);
    }
    let (spec, target) = (&resource.spec, VmRef::Id(vm.id.clone()));
    let changes = changes(spec, &resource.status.egress, vm)?;
    if changes != SetRequest::default() {
        let was_in_step = resource.status.conditions.iter().any(|condition| {
            condition.reason == SYNCED && condition.observed_generation == resource.metadata.generation
        });
        if was_in_step {
            node.fleet().warn(
                Some(&vm.id),
                format!("{} gets the settings of its MicroVM back; change them there", vm.full_name()),
            );
        }
        node.audit("set", &vm.id, Some(vm.full_name()));
        node.fleet().set(&target, changes).await?;
    }
    if spec.failover != vm.failover {
        let changed = node.handover().set_failover(&vm.id, spec.failover).await;
        changed.map_err(|error| error.context("cannot change its failover"))?;
    }
    if spec.failover && vm.snapshot.is_none() {
        node.fleet().snapshot(&target, Cause::Timer).await?;
    }
    Ok(Some(spec.egress.clone()))
}

fn changes(spec: &Spec, former_egress: &[String], vm: &Vm) -> Result<SetRequest> {
    let wanted = rules(&spec.egress)?;
    let mut disallow = rules(former_egress)?;
    disallow.retain(|rule| !wanted.contains(rule) && vm.egress.contains(rule));
    let mut checkpoint_every = parse(&spec.checkpoint_every)?;
    if spec.failover && vm.checkpoint_every == Limit::Never {
        checkpoint_every.get_or_insert(USUAL_CHECKPOINTS);
    }
    Ok(SetRequest {
        idle: parse(&spec.idle)?.filter(|idle| *idle != vm.idle),
        retain: parse(&spec.retain)?.filter(|retain| *retain != vm.retain),
        checkpoint_every: checkpoint_every.filter(|every| *every != vm.checkpoint_every),
        run: spec.run.clone().filter(|run| Some(run) != vm.run.as_ref()),
        allow: wanted.into_iter().filter(|rule| !vm.egress.contains(rule)).collect(),
        disallow,
        ..SetRequest::default()
    })
}
