//! Changes a living VM's settings, all together or not at all.

use std::time::Duration;

use super::{boot, checks, main_command, wake};
use crate::fleet::credentials::{self, Recipient};
use crate::fleet::record::{Readiness, VmRecord};
use crate::fleet::vm::driver::Driver;
use crate::fleet::vm::recorder::Draft;
use crate::guest::{Guest, blocking_failure};
use crate::model::config::RetentionConfig;
use crate::model::lifecycle::Verb;
use crate::model::{
    Context, Error, EventType, FullName, Name, Result, RetainRequest, SetRequest, check_checkpoint_interval,
    idle, retention, text,
};

pub async fn set(vm: &mut Driver, request: &SetRequest) -> Result<()> {
    if let Err(error) = try_set(vm, request).await {
        return Err(vm.explain(Verb::Set, error).safe("none of its settings was changed"));
    }
    vm.services.tunnels.egress(&vm.id).rules_changed();
    if !request.allow.is_empty() {
        vm.shared.registry.update(&vm.id, |transient| {
            transient.refused.retain(|refused| !request.allow.contains(&refused.rule))
        });
    }
    if request.idle.is_some() {
        vm.shared.idle_tracker(&vm.id).note_activity();
        vm.services.review_standby(&vm.id, Duration::ZERO);
    }
    tracing::info!("changed the settings of {}", vm.name());
    let is_ready = vm.record().lifecycle.readiness() == Some(&Readiness::Ready);
    if is_ready
        && let Some(guest) = vm.running()?.open_session()
        && let Err(error) = main_command::start_if_owed(vm).await
    {
        vm.warn(format!("{}: {error}", vm.name()));
        // The next request opens a new session, and so tries again.
        guest.close(error);
    }
    Ok(())
}

pub async fn set_runner_terms(vm: &Driver, terms: Box<crate::model::RunnerTerms>) -> Result<()> {
    vm.recorder.update(|record| record.runner = Some(terms)).await?;
    vm.services.tunnels.egress(&vm.id).rules_changed();
    Ok(())
}

pub async fn rename(vm: &Driver, name: Name) -> Result<()> {
    let former = vm.name();
    if let Err(error) = try_rename(vm, name).await {
        return Err(vm.explain(Verb::Rename, error).safe("no VM was changed"));
    }
    vm.note(EventType::Settings, format!("renamed {former} to {}", vm.name()));
    Ok(())
}

async fn try_rename(vm: &Driver, name: Name) -> Result<()> {
    // An action's record holds the name, and its approver must not be shown one that now means another VM.
    if let Some(reason) = vm.entry(|entry| entry.pin().cloned()).flatten() {
        return Err(Error::conflict(format!("it is pinned: {reason}")).hint("again, once that has ended"));
    }
    let full_name = FullName { namespace: vm.record().namespace.clone(), name: name.clone() };
    let _reserved = vm.shared.registry.reserve_name(full_name, &vm.id, 0, |_| Ok(()))?;
    let mut draft = vm.recorder.draft().await;
    draft.record.name = name;
    tell_guest_and_commit(vm, draft).await
}

/// A new retention counts from now, so that it can never expire a VM on the spot.
pub async fn retain(vm: &Driver, request: RetainRequest) -> Result<()> {
    let request = SetRequest { retain: request.retain, renew: request.renew, ..SetRequest::default() };
    try_set(vm, &request).await.map_err(|error| vm.explain(Verb::Retain, error))
}

async fn try_set(vm: &Driver, request: &SetRequest) -> Result<()> {
    let former = vm.record();
    let settings = vm.shared.settings();
    let recipient = Recipient { namespace: &former.namespace, vm: Some(&former.name) };
    credentials::check(&settings, recipient, &request.credentials)?;
    let mut draft = vm.recorder.draft().await;
    apply(request, &mut draft.record, &settings.config.retention)?;
    if request.retain.is_some() {
        draft.restart_countdowns();
    }
    let changes_ports = draft.record.network.ports != former.network.ports;
    let ports = if changes_ports {
        Some(vm.services.ports.bind(&vm.id, &mut draft.record.network.ports)?)
    } else {
        None
    };
    let wanted = draft.record.clone();
    tell_guest_and_commit(vm, draft).await?;
    if let Some(ports) = ports {
        vm.services.ports.publish(&wanted, ports);
    }
    if request.retain.is_some() || request.renew.is_some() {
        vm.services.timers.set_warned_for(&vm.id, None);
        wake::warn_of_long_absences(vm);
    }
    Ok(())
}

fn apply(request: &SetRequest, record: &mut VmRecord, config: &RetentionConfig) -> Result<()> {
    if let Some(retain) = request.retain {
        record.retain = retention::check(retain, config)?;
    }
    record.renew = request.renew.unwrap_or(record.renew);
    record.schedule.idle = idle::check(request.idle.unwrap_or(record.schedule.idle))?;
    record.checkpoint_every =
        check_checkpoint_interval(request.checkpoint_every.unwrap_or(record.checkpoint_every))?;
    for key in &request.unlabel {
        if record.labels.remove(key).is_none() {
            return Err(Error::not_found(format!("it has no label {}", text::quote(key))));
        }
    }
    record.labels.extend(request.labels.clone());
    boot::check_labels(&record.labels)?;
    record.network = record.network.changed(request)?;
    let workload = record.workload.changed(request)?;
    if workload.run != record.workload.run {
        record.main = None;
    }
    record.owes_start |= workload.run != record.workload.run || workload.restart != record.workload.restart;
    record.workload = workload;
    Ok(())
}

/// The guest is told first, because it may refuse a change, such as a forward from a port that is taken.
async fn tell_guest_and_commit(vm: &Driver, draft: Draft<'_>) -> Result<()> {
    let former = vm.record();
    let wanted = draft.record.clone();
    let committed = match tell_guest(vm, &former, &wanted).await {
        Ok(()) => draft.commit().await,
        Err(error) => Err(error),
    };
    if committed.is_err() {
        // The first error is the one to report, and the next wake sends the former settings anyway.
        let _ = tell_guest(vm, &wanted, &former).await;
    }
    committed
}

/// Tells a running guest of new variables, forwards and credentials, and of a new name. A sleeping guest is
/// told when it wakes.
async fn tell_guest(vm: &Driver, from: &VmRecord, to: &VmRecord) -> Result<()> {
    let Some(running) = &vm.running else { return Ok(()) };
    let former = checks::wake_message(vm, from);
    let wanted = checks::wake_message(vm, to);
    let has_new_settings = former.env != wanted.env || former.forwards != wanted.forwards;
    let has_new_credentials = from.workload.credentials != to.workload.credentials && !to.is_sealed();
    let has_new_name = from.name != to.name;
    if !(has_new_settings || has_new_credentials || has_new_name) {
        return Ok(());
    }
    if running.is_paused_for_disk {
        return Err(Error::exhausted("it is paused because the host's disk is full"));
    }
    let Some(guest) = running.open_session() else {
        // A new session brings the guest everything but its credentials.
        if has_new_credentials {
            return Err(Error::unavailable("its guest cannot be reached").hint("the same again"));
        }
        return Ok(());
    };
    if has_new_settings {
        guest.configure(&wanted.env, &wanted.forwards).await?;
    }
    if has_new_credentials || has_new_name {
        repeat_wake(vm, &guest, to, has_new_credentials).await?;
    }
    Ok(())
}

/// A wake's message is safe to repeat, and it is how every agent learns its name and its credentials.
/// This one thaws nothing and runs no hooks.
async fn repeat_wake(vm: &Driver, guest: &Guest, record: &VmRecord, with_credentials: bool) -> Result<()> {
    let mut message = checks::wake_message(vm, record);
    if with_credentials {
        let failed_fetches = checks::add_credentials(vm, record, &mut message).await;
        // A VM that several credentials block must be able to lose them one at a time.
        if let Some(failure) = failed_fetches.first()
            && record.lifecycle.blocked().is_none()
        {
            return Err(Error::failed(&failure.outcome));
        }
    }
    match blocking_failure(&guest.wake(&message).await?) {
        Some(failure) => {
            Err(Error::failed(format!("the guest failed its {} check: {}", failure.name, failure.outcome)))
        }
        None => Ok(()),
    }
}

/// Ends a hold. The VM's countdown starts afresh, so that it cannot expire on the spot.
pub async fn release(vm: &Driver) -> Result<()> {
    let mut draft = vm.recorder.draft().await;
    draft.record.schedule.held = false;
    draft.restart_countdowns();
    draft.commit().await.with_context(|| format!("cannot release {}", vm.name()))?;
    vm.note(EventType::Hold, format!("released {}", vm.name()));
    vm.services.review_standby(&vm.id, Duration::ZERO);
    Ok(())
}
