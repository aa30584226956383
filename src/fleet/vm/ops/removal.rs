//! Removes a VM, deletes it for good, or brings it back.

use super::rollback;
use crate::fleet::capacity::quota;
use crate::fleet::record::Lifecycle;
use crate::fleet::registry::Heads;
use crate::fleet::vm::driver::Driver;
use crate::host::{failpoint::failpoint, files};
use crate::model::lifecycle::Verb;
use crate::model::{Cause, Error, EventType, FullName, Name, Result, Vm, VmState};

pub async fn remove(vm: &mut Driver) -> Result<()> {
    if let Err(error) = try_remove(vm).await {
        let hint = Some(format!("torpor rm {} --purge, which keeps nothing", vm.name()));
        return Err(vm.explain(Verb::Remove, Error { hint, ..error }));
    }
    vm.services.ports.close(&vm.id);
    vm.services.housekeeper.trim_warm_now();
    vm.note(EventType::Retention, format!("removed {}", what_goes(vm)));
    Ok(())
}

/// An adopted VM lives on elsewhere, and the timeline must not say otherwise.
fn what_goes(vm: &Driver) -> String {
    if vm.record().adopted_by().is_some() {
        format!("this host's copy of {}", vm.name())
    } else {
        vm.name().to_string()
    }
}

async fn try_remove(vm: &mut Driver) -> Result<()> {
    if matches!(vm.state(), VmState::Running | VmState::Failed) {
        rollback::set_aside(vm, Cause::Hibernate).await?;
    }
    failpoint("remove.set-aside")?;
    let mut draft = vm.recorder.draft().await;
    let parked = draft.record.lifecycle.parked().ok_or_else(|| Error::conflict("it is still running"))?;
    draft.enter(Lifecycle::Removed(parked));
    draft.commit().await
}

/// Returns the VM as it last was.
pub async fn purge(vm: &mut Driver) -> Result<Vm> {
    let last = vm.shared.registry.vm(&vm.id.clone().into())?;
    let head = vm.head();
    let what = what_goes(vm);
    let mut draft = vm.recorder.draft().await;
    // The VM's first upload may be under way, and not marked yet.
    let may_be_archived = draft.record.archive.is_some() || vm.shared.settings().config.archive.url.is_some();
    if may_be_archived && draft.record.temporary.is_none() && draft.record.adopted_by().is_none() {
        draft.changes.archive_debts.push((vm.id.clone(), true));
    }
    draft.commit_deletion().await.map_err(|error| vm.explain(Verb::Remove, error))?;
    failpoint("purge.committed").unwrap_or_default();
    vm.services.ports.close(&vm.id);
    vm.shut_down(Error::unavailable(format!("{} was removed", vm.name()))).await;
    // Most sleeping forks have no directory, and share their warm files with others.
    let directory = vm.directory();
    if directory.exists() {
        tokio::task::block_in_place(|| files::discard(&directory));
    }
    if head.is_none_or(|head| vm.shared.registry.heads(&head.manifest) == Heads::default()) {
        vm.services.housekeeper.trim_warm_now();
    }
    vm.note(EventType::Retention, format!("deleted {what} for good"));
    Ok(Vm {
        state: VmState::Removed,
        pid: None,
        tier: None,
        memory_bytes: 0,
        stored_bytes: 0,
        deletes_at: None,
        expires_at: None,
        ..last
    })
}

/// A VM that had failed comes back as it was, because it has no memory to wake with.
pub async fn recover(vm: &Driver, new_name: Option<Name>) -> Result<()> {
    let former = vm.name();
    let name =
        FullName { namespace: former.namespace.clone(), name: new_name.unwrap_or(former.name.clone()) };
    // An expired VM has kept its place in the quota.
    let places = usize::from(vm.state() == VmState::Removed);
    let settings = vm.shared.settings();
    let check_quota = |present| quota::check_vms(&settings.config, &former.namespace, present, places);
    let _reserved =
        vm.shared.registry.reserve_name(name.clone(), &vm.id, places, check_quota).map_err(|error| {
            error
                .context(format!("cannot recover {former}"))
                .hint(format!("torpor recover {former} --as NAME"))
        })?;
    let mut draft = vm.recorder.draft().await;
    if let Some(parked) = draft.record.lifecycle.parked() {
        draft.enter(parked.into());
    }
    draft.record.name = name.name.clone();
    // Its time-out may have passed meanwhile, and would remove it again at once.
    if let Some(terms) = &mut draft.record.runner
        && terms.ends_at.take().is_some()
    {
        terms.is_paused = true;
    }
    draft.restart_countdowns();
    draft.commit().await.map_err(|error| vm.explain(Verb::Recover, error))?;
    vm.services.ports.publish(&vm.record(), Default::default());
    vm.note(EventType::Retention, format!("recovered {name}"));
    Ok(())
}
