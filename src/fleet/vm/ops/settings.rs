//! Changes a living VM's settings, all together or not at all.

use super::{boot, checks, wake};
use crate::fleet::record::VmRecord;
use crate::fleet::vm::driver::Driver;
use crate::model::config::RetentionConfig;
use crate::model::lifecycle::Verb;
use crate::model::{
    Context, Error, Result, RetainRequest, SetRequest, check_checkpoint_interval, idle, retention, text,
};

pub async fn set(vm: &Driver, request: &SetRequest) -> Result<()> {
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
    }
    tracing::info!("changed the settings of {}", vm.name());
    Ok(())
}

/// A new retention counts from now, so that it can never expire a VM on the spot.
pub async fn retain(vm: &Driver, request: RetainRequest) -> Result<()> {
    let request = SetRequest { retain: request.retain, renew: request.renew, ..SetRequest::default() };
    try_set(vm, &request).await.map_err(|error| vm.explain(Verb::Retain, error))
}

async fn try_set(vm: &Driver, request: &SetRequest) -> Result<()> {
    let former = vm.record();
    let mut draft = vm.recorder.draft().await;
    apply(request, &mut draft.record, &vm.shared.settings().config.retention)?;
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
    let committed = match tell_guest(vm, &former, &wanted).await {
        Ok(()) => draft.commit().await,
        Err(error) => Err(error),
    };
    if committed.is_err() {
        // The first error is the one to report, and the next wake sends the former settings anyway.
        let _ = tell_guest(vm, &wanted, &former).await;
        return committed;
    }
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
    Ok(())
}

/// Tells a running guest of new variables and forwards. A sleeping guest is told when it wakes.
async fn tell_guest(vm: &Driver, from: &VmRecord, to: &VmRecord) -> Result<()> {
    let (from, to) = (checks::wake_message(vm, from), checks::wake_message(vm, to));
    if from.env == to.env && from.forwards == to.forwards {
        return Ok(());
    }
    let Some(running) = &vm.running else { return Ok(()) };
    if running.is_paused_for_disk {
        return Err(Error::exhausted("it is paused because the host's disk is full"));
    }
    match running.open_session() {
        Some(guest) => guest.configure(&to.env, &to.forwards).await,
        None => Ok(()),
    }
}

/// Ends a hold. The VM's countdown starts afresh, so that it cannot expire on the spot.
pub async fn release(vm: &Driver) -> Result<()> {
    let mut draft = vm.recorder.draft().await;
    draft.record.schedule.held = false;
    draft.restart_countdowns();
    draft.commit().await.with_context(|| format!("cannot release {}", vm.name()))?;
    tracing::info!("released {}", vm.name());
    Ok(())
}
