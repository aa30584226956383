//! Forks. A child is born asleep, as one more record of its parent's manifest, and costs nothing until it wakes.

use std::sync::Arc;

use super::{capture, fetch, snapshots, wake, warm};
use crate::fleet::capacity::quota;
use crate::fleet::commit::Changes;
use crate::fleet::record::{Asleep, Lifecycle, VmRecord};
use crate::fleet::vm::driver::Driver;
use crate::host::{self, failpoint::failpoint};
use crate::model::idle::Schedule;
use crate::model::lifecycle::Verb;
use crate::model::{
    Cause, EgressFilter, Error, EventType, ForkRequest, FullName, MAX_FORKS_AT_ONCE, Name, PURPOSE_LABEL,
    Result, SnapshotId, VmId, VmState, text,
};
use crate::store::{SnapshotRecord, Temporary};

pub async fn fork(vm: &mut Driver, request: ForkRequest, purpose: Option<Temporary>) -> Result<Vec<VmId>> {
    try_fork(vm, request, purpose).await.map_err(|error| vm.explain(Verb::Fork, error))
}

pub async fn make_permanent(vm: &Driver) -> Result<()> {
    vm.recorder.update(|record| set_purpose(record, None)).await
}

async fn try_fork(vm: &mut Driver, request: ForkRequest, purpose: Option<Temporary>) -> Result<Vec<VmId>> {
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_FORKS_AT_ONCE).contains(&count) {
        return Err(Error::invalid(format!(
            "a fork makes from 1 to {MAX_FORKS_AT_ONCE} children, not {count}"
        )));
    }
    let namespace = vm.record().namespace.clone();
    let prefix = request.prefix.clone().unwrap_or_else(|| vm.record().name.clone());
    let registry = &vm.shared.clone().registry;
    // An exact name is held from now on, so that no snapshot is taken for a fork that cannot have it.
    let exact = match &request.name {
        Some(_) if count > 1 || request.prefix.is_some() => {
            return Err(Error::invalid("an exact name is for one child, and takes no prefix"));
        }
        Some(name) => Some((
            FullName { namespace: namespace.clone(), name: name.clone() },
            VmId::from_random(host::random()),
        )),
        None => {
            child_name(&prefix, count)?;
            None
        }
    };
    let _held = match &exact {
        Some((name, id)) => Some(registry.reserve_name(name.clone(), id, 0, |_| Ok(()))?),
        None => None,
    };
    let places = if purpose == Some(Temporary::Sealed) { 0 } else { count as usize };
    let settings = vm.shared.settings();
    let check_vm_quota = |present| quota::check_vms(&settings.config, &namespace, present, places);
    // The quotas are checked before any work is done. Names and memory are checked again as they are claimed.
    if places > 0 {
        quota::check_storage(&vm.shared, &namespace)?;
        check_vm_quota(vm.shared.registry.vms_in(&namespace))?;
        if !request.hibernated {
            vm.services
                .memory
                .check_quota(&namespace, u64::from(count) * vm.record().machine.memory_bytes)?;
        }
    }

    fetch::bring_back(vm).await?;
    let source = match (request.snapshot.clone(), vm.state(), vm.head()) {
        (Some(id), ..) => snapshots::with_memory(vm, &id)?,
        (None, VmState::Hibernated, Some(head)) => head,
        (None, ..) => capture::checkpoint(vm, Cause::Fork).await?,
    };
    if !request.hibernated {
        warm::share_with_forks(vm, &source).await?;
    }

    let reserved = match exact {
        Some((name, id)) => registry.reserve_name(name, &id, places, check_vm_quota)?,
        None => {
            let candidates =
                (request.first_number.unwrap_or(1)..=u32::MAX).map(|number| child_name(&prefix, number));
            let used_up = std::iter::once(Err(Error::invalid("no higher number is left for a child's name")));
            registry.reserve_free_names(
                &namespace,
                candidates.chain(used_up),
                count as usize,
                places,
                check_vm_quota,
            )?
        }
    };
    let template = child_template(vm, &source, &request, purpose);
    let mut changes = Changes::default();
    for (name, id) in &reserved.names {
        let mut child = VmRecord { id: id.clone(), name: name.name.clone(), ..template.clone() };
        let head = SnapshotRecord {
            id: SnapshotId::from_random(host::random()),
            vm: id.clone(),
            cause: Cause::Fork,
            kept: false,
            since: child.since,
            retain: None,
            written_bytes: 0,
            ..source.clone()
        };
        child.lifecycle.set_head(head.id.clone());
        changes.vms.push(Arc::new(child));
        changes.snapshots.push(head);
    }
    failpoint("fork.reserved")?;
    vm.services.committer.commit(changes).await?;
    failpoint("fork.committed").unwrap_or_default();
    if purpose != Some(Temporary::Sealed) {
        vm.note(EventType::Fork, format!("made {} of {}", text::count(count as usize, "fork"), vm.name()));
    }
    Ok(reserved.names.iter().map(|(_, id)| id.clone()).collect())
}

/// A child's record, but for its id, name and head. Every field is spelt out, so that a new one does not
/// compile until someone has decided whether forks inherit it.
fn child_template(
    vm: &Driver,
    source: &SnapshotRecord,
    request: &ForkRequest,
    purpose: Option<Temporary>,
) -> VmRecord {
    let parent = vm.record();
    let asleep =
        Asleep { head: source.id.clone(), captured_at: wake::frozen_at(vm, source), released_bytes: 0 };
    // A child without terms would have no filter, and so more egress than its parent.
    let is_filtered = parent.runner.as_ref().is_some_and(|terms| terms.egress != EgressFilter::default());
    let is_kept_in_namespace = vm.shared.settings().config.forks.keep_egress.contains(&parent.namespace);
    let keeps_egress = request.runner.is_some() || (is_kept_in_namespace && !is_filtered);
    let network = if keeps_egress && !request.inherit_egress && purpose != Some(Temporary::Sealed) {
        parent.network.of_fork_in_namespace()
    } else {
        parent.network.of_fork(request.inherit_egress)
    };
    let mut child = VmRecord {
        id: parent.id.clone(),
        name: parent.name.clone(),
        namespace: parent.namespace.clone(),
        lifecycle: Lifecycle::Hibernated(asleep),
        since: vm.shared.clock.now(),
        machine: Arc::new(source.origin.hardware.clone()),
        image: parent.image.clone(),
        parent: Some((parent.id.clone(), parent.name.clone())),
        forked_by: request.owner.clone(),
        runner: request.runner.clone(),
        epoch: parent.epoch,
        retain: parent.retain,
        renew: parent.renew,
        schedule: Schedule::new(parent.schedule.idle),
        checkpoint_every: parent.checkpoint_every,
        network,
        labels: parent.labels.clone(),
        created_at: host::now(),
        longest_absence_seconds: None,
        absences: Default::default(),
        health: None,
        last_wake: None,
        workload: parent.workload.clone(),
        // An earlier snapshot may be from before a change to the main command.
        owes_start: parent.owes_start || request.snapshot.is_some(),
        main: parent.main.clone(),
        temporary: None,
        archive: None,
        failover: false,
        renewal_error: None,
    };
    set_purpose(&mut child, purpose);
    child
}

fn set_purpose(record: &mut VmRecord, purpose: Option<Temporary>) {
    record.temporary = purpose;
    match purpose {
        Some(Temporary::Sealed) => {
            record.labels.insert(PURPOSE_LABEL.into(), "sealed fork for a test".into())
        }
        Some(Temporary::Attempt) => record.labels.insert(PURPOSE_LABEL.into(), "attempt in a race".into()),
        None => record.labels.remove(PURPOSE_LABEL),
    };
}

fn child_name(prefix: &Name, number: u32) -> Result<Name> {
    format!("{prefix}-{number}")
        .parse()
        .map_err(|error: Error| Error { hint: None, ..error }.hint("a shorter --prefix"))
}
