//! Puts a sleeping VM on standby, and takes it off again. Nothing here fails a request: without its standby
//! process, a VM just wakes from its snapshot.

use std::time::Duration;

use super::{checks, load};
use crate::fleet::registry::{StandbyProcess, StandbyState};
use crate::fleet::request::{Operation, Request, Timer};
use crate::fleet::vm::driver::Driver;
use crate::fleet::vm::standby::Standby;
use crate::host::{self, failpoint::failpoint};
use crate::model::retention::Due;
use crate::model::standby::WantedBy;
use crate::model::units::Idle;
use crate::model::{Error, Result, VmState};
use crate::store::{Part, SnapshotRecord};

/// Whether a standby process may live on through this request. These requests leave the VM asleep in the same
/// state and its directory alone, or else they wake it. Every other one ends the process before it starts.
pub fn outlasts(request: &Request) -> bool {
    match request {
        Request::Wake(_) | Request::Connect(_) | Request::Recheck(_) | Request::Unblock => true,
        // The guest is told its settings and its name when it wakes.
        Request::Set(_) | Request::Rename(_) => true,
        Request::Hibernate(sleep) => sleep.standby,
        Request::Timer(Timer::Alarm | Timer::WarmAhead | Timer::ReviewStandby) => true,
        Request::Timer(Timer::Retention(Due::WarnOfExpiry)) => true,
        other => Operation::of(other) == Operation::Background,
    }
}

/// If the VM cannot go on standby, it shows why.
pub async fn begin(vm: &mut Driver, wanted_by: WantedBy) {
    let is_listed = vm.shared.registry.update(&vm.id, |transient| {
        let listed = transient.standby.process.as_mut()?;
        listed.wanted_by = listed.wanted_by.max(wanted_by);
        Some(())
    });
    if is_listed.flatten().is_some() {
        return;
    }
    // A process that has just given way may not have been cleared up yet.
    end(vm).await;
    match start(vm, wanted_by).await {
        Ok(standby) => {
            vm.standby = Some(Box::new(standby));
            vm.services.committer.fill_pool();
            // The host's memory is watched only while some process could give memory back.
            vm.services.sampler.note_running_changed();
            tracing::info!("{} is on standby", vm.name());
        }
        Err(error) => {
            tracing::info!("{} is not on standby: {error}", vm.name());
            vm.shared.registry.update(&vm.id, |transient| transient.standby.obstacle = Some(error.message));
            vm.clear_directory();
            if !vm.overtaken.is_cancelled() {
                mend_warm_copy(vm).await;
            }
        }
    }
}

async fn start(vm: &Driver, wanted_by: WantedBy) -> Result<Standby> {
    let _turn = vm.interruptible(vm.services.standby.wait_for_turn_to_load(&vm.called)).await?;
    let head = wakeable_head(vm)?;
    vm.shared.lifetime.check_guests_may_start()?;
    vm.check_not_overtaken()?;
    let copied_bytes = load::copied_bytes(vm, &head).await?;
    let least_bytes = copied_bytes.min(head.origin.hardware.memory_bytes).max(1);
    vm.services.standby.check_room(least_bytes)?;
    vm.services.memory.check_room_for_standby(&vm.id, least_bytes)?;

    // A load is not given up half-way, because its work on the VM's directory would go on behind the next request.
    let instance = load::load_for_standby(vm, &head, copied_bytes).await?;
    failpoint("standby.loaded")?;
    let wake = checks::wake_message(vm, &vm.record());
    let prepared = Standby::prepare(instance, head.manifest, &wake, vm.timeouts().guest.0);
    let standby = vm.interruptible(prepared).await?;

    let process = standby.process().clone();
    let memory_bytes = process.private_bytes();
    vm.services.memory.check_room_for_standby(&vm.id, memory_bytes)?;
    let listed = StandbyProcess { process, wanted_by, since: vm.shared.clock.now(), memory_bytes };
    vm.services.standby.admit(&vm.id, listed).await?;
    Ok(standby)
}

/// The snapshot that a wake would restore from this host, or else why there can be no such wake.
fn wakeable_head(vm: &Driver) -> Result<SnapshotRecord> {
    let record = vm.record();
    if record.schedule.held {
        return Err(Error::conflict("it is held"));
    }
    if record.adopted_by().is_some() {
        return Err(Error::conflict("another host has adopted it"));
    }
    if record.is_away() {
        return Err(Error::conflict("it is in the archive"));
    }
    match (record.state(), vm.head()) {
        (VmState::Hibernated, Some(head)) => Ok(head),
        (state, _) => Err(Error::conflict(format!("it is {state}"))),
    }
}

/// For a wake: gives the standby process if it has loaded `snapshot`, and otherwise ends it.
pub async fn take(vm: &mut Driver, snapshot: &SnapshotRecord) -> Option<Box<Standby>> {
    let is_current = load::sleeps_in(vm, snapshot)
        && vm
            .standby
            .as_ref()
            .is_some_and(|standby| standby.manifest == snapshot.manifest && !standby.has_doubtful_memory());
    let mut standby = None;
    if is_current && vm.services.standby.unlist(&vm.id, None).is_some() {
        standby = vm.standby.take();
    }
    cancel(vm).await;
    standby
}

/// Ends the standby process, and forgets that one was wanted. Says whether there was one.
pub async fn cancel(vm: &mut Driver) -> bool {
    let had_process = end(vm).await;
    let registry = &vm.shared.registry;
    let former = registry.update_quietly(&vm.id, |transient| std::mem::take(&mut transient.standby));
    let was_shown = |former: StandbyState| former.obstacle.is_some() || former.fell_idle_at.is_some();
    if former.is_some_and(was_shown) && vm.entry(|entry| entry.phase().is_none()) == Some(true) {
        registry.announce(&vm.id);
    }
    had_process
}

/// Says whether there was a process to end.
async fn end(vm: &mut Driver) -> bool {
    let Some(standby) = vm.standby.take() else { return false };
    vm.services.standby.unlist(&vm.id, None);
    standby.process().kill().await;
    drop(standby);
    vm.clear_directory();
    vm.services.committer.fill_pool();
    vm.services.housekeeper.ask();
    true
}

/// `how` says in what way the process ended.
pub async fn standby_ended(vm: &mut Driver, how: String) {
    // A process that gave way to another use of its memory is already off the list, with that as the reason.
    let obstacle = format!("its standby process {how}");
    if vm.services.standby.unlist(&vm.id, Some(&obstacle)).is_some() {
        tracing::info!("{} is no longer on standby: {obstacle}", vm.name());
    }
    end(vm).await;
    if !vm.shared.lifetime.is_stopping() {
        mend_warm_copy(vm).await;
    }
}

/// A standby process runs on the warm copy's own disk file, and may write to it. Once that process has gone,
/// this unpacks the file again, so that the next wake does not have to.
pub async fn mend_warm_copy(vm: &Driver) {
    let Ok(head) = wakeable_head(vm) else { return };
    let warm = &vm.shared.store.warm;
    if !warm.has(&head.manifest) {
        return;
    }
    let Some(lease) = warm.find(&head.manifest) else { return };
    let chunks = vm.chunks();
    if let Err(error) = host::blocking(move || lease.ensure(&*chunks?, &[Part::Disk])).await {
        tracing::warn!("cannot complete the warm copy of {}: {error}", vm.name());
    }
    vm.services.housekeeper.ask();
}

/// Notes that a VM with `--idle auto` has just fallen asleep by itself. The standby is a later operation, so
/// that a call which came during the sleep does not wait for it too.
pub fn note_idle_sleep(vm: &Driver, has_asked_to_sleep: bool) {
    if !has_asked_to_sleep {
        let now = vm.shared.clock.now();
        vm.shared.registry.update_quietly(&vm.id, |transient| transient.standby.fell_idle_at = Some(now));
    }
    vm.services.review_standby(&vm.id, Duration::ZERO);
}

/// Does what the policy says of the sleeping VM now, and plans when to ask it again.
pub async fn review(vm: &mut Driver) {
    let config = vm.shared.settings().config.idle.clone();
    let now = vm.shared.clock.now();
    // This comes first, so that a review which is asked for from here on is not lost.
    vm.shared.registry.update_quietly(&vm.id, |transient| transient.standby.review_at = None);
    let is_auto = vm.record().schedule.idle == Idle::Auto;
    let outlook = if is_auto { vm.entry(|entry| entry.outlook()) } else { None };
    let outlook = outlook.unwrap_or_default();
    if let Some(at) = outlook.next_change(&config, now) {
        vm.services.review_standby(&vm.id, at.since(now));
    }
    if outlook.expectation(&config, now).is_some() {
        begin(vm, WantedBy::Policy).await;
    } else {
        end_unless_requested(vm).await;
    }
    if let Some(head) = vm.head() {
        vm.shared.store.warm.set_expected(&head.manifest, outlook.keeps_warm_copy(&config, now));
    }
}

/// Nothing is expected to wake the VM any more, which does not undo what a user asked for.
async fn end_unless_requested(vm: &mut Driver) {
    let wanted_by = vm.entry(|entry| entry.standby().map(|standby| standby.wanted_by)).flatten();
    let has_ended = wanted_by != Some(WantedBy::User) && end(vm).await;
    vm.shared.registry.update(&vm.id, |transient| {
        transient.standby.fell_idle_at = None;
        transient.standby.obstacle = None;
    });
    if has_ended {
        tracing::info!("{} is no longer on standby, since nothing is expected to wake it", vm.name());
        mend_warm_copy(vm).await;
    }
}
