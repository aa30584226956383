//! Restores a snapshot. The guest's workloads stay frozen until the catalog says that the VM runs, so a crash
//! before that commit leaves the VM asleep, and a crash after it leaves the VM running.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use super::load::{self, Paging};
use super::{checks, fetch, guest, standby};
use crate::fleet::capacity::{MemoryClaim, Quota};
use crate::fleet::events::Message;
use crate::fleet::record::{Lifecycle, Readiness};
use crate::fleet::request::{Arrival, Connect, Outcome, Refusal};
use crate::fleet::vm::driver::Driver;
use crate::fleet::vm::inline::{self, millis};
use crate::fleet::vm::standby::Standby;
use crate::host::{self, failpoint::failpoint};
use crate::model::lifecycle::Verb;
use crate::model::retention::Moment;
use crate::model::{
    Change, Conditions, Context, EventType, Phases, Restore, Result, Temperature, Tier, VmState,
};
use crate::runtime::{Instance, Stages};
use crate::store::SnapshotRecord;

/// The least part of a memory file that must be in the page cache for a wake to count as warm.
const WARM_FRACTION: f64 = 0.99;

/// Where a woken guest's process came from.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Source {
    Standby,
    Snapshot,
}

/// Counts a restore as under way until it is dropped.
struct CountedRestore<'a>(&'a AtomicU32);

impl Drop for CountedRestore<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Wakes a sleeping VM, or makes sure that a running one can be reached.
pub async fn wake(vm: &mut Driver, arrival: Arrival) -> Result<Restore> {
    let woken = match (vm.state(), vm.head()) {
        (VmState::Hibernated, Some(head)) => restore(vm, head, arrival).await,
        _ => guest::reach(vm).await.map(|_| inline::already_running(&vm.record(), arrival)),
    };
    vm.shared.idle_tracker(&vm.id).note_activity();
    woken.map_err(|error| vm.explain(Verb::Restore, error))
}

pub async fn connect(vm: &mut Driver, connect: Connect) -> Result<Outcome> {
    match connect.wake {
        Some(arrival) => drop(wake(vm, arrival).await?),
        None => drop(guest::reach(vm).await.with_context(|| vm.name().to_string())?),
    }
    let record = vm.record();
    if record.lifecycle.blocked().is_some() && !connect.despite_checks {
        return Err(Refusal::Blocked.explain(&record));
    }
    inline::connection(vm.running()?.open_session(), &vm.connections)
}

/// Runs every check again, which also brings a running VM fresh credentials.
pub async fn recheck(vm: &mut Driver, arrival: Arrival) -> Result<Restore> {
    let found = wake(vm, arrival).await?;
    if !found.already_running {
        return Ok(found);
    }
    let checks = checks::run_all_checks(vm).await.with_context(|| format!("cannot check {}", vm.name()))?;
    Ok(Restore { checks, blocked: blocked_reason(vm), ..found })
}

fn blocked_reason(vm: &Driver) -> Option<String> {
    vm.record().lifecycle.blocked().map(|blocked| blocked.reason.clone())
}

/// Wakes the VM in `snapshot`, which becomes its head.
pub async fn restore(vm: &mut Driver, snapshot: SnapshotRecord, arrival: Arrival) -> Result<Restore> {
    load::check_backend_is_allowed(vm, &snapshot)?;
    let was_away = vm.record().is_away();
    let before_fetch = Instant::now();
    fetch::bring_back(vm).await?;
    fetch::lift_fence(vm).await?;
    let fetch_time = before_fetch.elapsed();
    let machine = &snapshot.origin.hardware;
    let services = vm.services.clone();
    let record = vm.record();
    let claim = services.memory.claim(&record, machine.memory_bytes, arrival.at + fetch_time, Quota::Applies);
    let memory = vm.interruptible(claim).await?;

    let begun = Instant::now();
    vm.begin_starting(VmState::Restoring)?;
    let concurrent_restores = services.restores_under_way.fetch_add(1, Ordering::Relaxed) + 1;
    let _counted = CountedRestore(&services.restores_under_way);
    let standby = standby::take(vm, &snapshot).await;
    let cached = if let Some(standby) = &standby {
        Some(standby.cached_fraction)
    } else if was_away || arrival.was_during_sleep {
        None
    } else {
        vm.shared.store.warm.find(&snapshot.manifest).and_then(|warm| warm.cached_fraction())
    };
    let mut conditions = Conditions {
        tier: match cached {
            _ if was_away => Tier::Archive,
            Some(_) => Tier::Warm,
            None => Tier::Cold,
        },
        cached_fraction: cached.unwrap_or(0.0),
        memory_bytes: machine.memory_bytes,
        backend: machine.backend,
        accelerator: machine.accelerator,
        concurrent_restores,
    };
    let at = host::now();

    let (stages, source) = match load_and_commit(vm, &snapshot, standby, memory, arrival).await {
        Ok(started) => started,
        Err(error) => {
            vm.clear_directory();
            services.housekeeper.ask();
            return Err(error);
        }
    };
    let committed = Instant::now();
    failpoint("wake.committed").unwrap_or_default();
    let checks = checks::run_all_checks(vm).await?;

    let done = Instant::now();
    // The first of a crowd begins alone, and is slowed as much as the others.
    conditions.concurrent_restores =
        concurrent_restores.max(services.restores_under_way.load(Ordering::Relaxed));
    let restore = Restore {
        vm_id: record.id.clone(),
        name: record.name.clone(),
        namespace: record.namespace.clone(),
        at,
        latency_ms: millis(done - arrival.at),
        temperature: match source {
            Source::Standby => Temperature::Hot,
            Source::Snapshot if cached >= Some(WARM_FRACTION) => Temperature::Warm,
            Source::Snapshot => Temperature::Cold,
        },
        phases: Phases {
            queue: millis(begun - arrival.at - fetch_time),
            memory: millis(stages.files_ready - begun + fetch_time),
            spawn: millis(stages.spawned - stages.files_ready),
            load: millis(stages.loaded - stages.spawned),
            guest: millis(stages.answered - stages.loaded),
            checks: millis(done - stages.answered),
        },
        commit_ms: millis(committed - stages.answered),
        conditions,
        checks,
        blocked: blocked_reason(vm),
        already_running: false,
        warnings: Vec::new(),
    };
    record_wake(vm, &restore).await;
    Ok(restore)
}

async fn load_and_commit(
    vm: &mut Driver,
    snapshot: &SnapshotRecord,
    standby: Option<Box<Standby>>,
    memory: MemoryClaim,
    arrival: Arrival,
) -> Result<(Stages, Source)> {
    let (started, adopter) = tokio::join!(start_guest(vm, snapshot, standby), fetch::find_adopter(vm));
    if let Some(host) = adopter {
        return Err(fetch::note_adoption(vm, host).await);
    }
    let (instance, stages, source) = started?;
    let running = load::into_running(vm, snapshot, instance, memory);
    failpoint("wake.answered")?;

    let mut draft = vm.recorder.draft().await;
    if let Some(asleep) = draft.record.lifecycle.asleep() {
        // A fork's memory is older than the fork, which cannot have been away for longer than it has existed.
        let absence = draft.now.since(asleep.captured_at).min(host::now().since(draft.record.created_at));
        draft.record.longest_absence_seconds =
            draft.record.longest_absence_seconds.max(Some(absence.as_secs()));
        draft.record.absences.add(absence);
    }
    if !load::sleeps_in(vm, snapshot) {
        draft.record.epoch += 1;
        // The snapshot may be from before a change to the main command.
        draft.record.owes_start = true;
        draft.record.machine = Arc::new(snapshot.origin.hardware.clone());
        draft.replace_head(&snapshot.id);
    }
    draft.enter(Lifecycle::Running {
        process: running.machine.process().identity().clone(),
        head: Some(snapshot.id.clone()),
        readiness: Readiness::Checking { captured_at: frozen_at(vm, snapshot) },
    });
    draft.record.renewal_error = None;
    draft.record.schedule.woken_by = Some(arrival.cause);
    draft.commit().await?;
    vm.install(running);
    Ok((stages, source))
}

/// When the workloads in one of the VM's snapshots last ran.
pub fn frozen_at(vm: &Driver, snapshot: &SnapshotRecord) -> Moment {
    match vm.record().lifecycle.asleep() {
        Some(asleep) if asleep.head == snapshot.id => asleep.captured_at,
        _ => vm.shared.clock.moment_of(snapshot.frozen_at.unwrap_or(snapshot.created_at)),
    }
}

/// Resumes the standby process if there is one that works, and otherwise loads the snapshot.
async fn start_guest(
    vm: &Driver,
    snapshot: &SnapshotRecord,
    standby: Option<Box<Standby>>,
) -> Result<(Instance, Stages, Source)> {
    if let Some(standby) = standby {
        vm.runtime_with_room(&snapshot.origin.hardware)?;
        match standby.resume(vm.timeouts().guest.0).await {
            Ok((instance, stages)) => return Ok((instance, stages, Source::Standby)),
            Err(error) => tracing::warn!("{} wakes without its standby process: {error}", vm.name()),
        }
    }
    let (instance, stages) = load::load(vm, snapshot, Paging::Allowed).await?;
    Ok((instance, stages, Source::Snapshot))
}

/// The wake of a dry run's fork is in no history.
async fn record_wake(vm: &Driver, restore: &Restore) {
    let mut draft = vm.recorder.draft().await;
    let is_history = !draft.record.is_sealed();
    if draft.record.lifecycle.blocked().is_none() {
        draft.record.lifecycle.set_readiness(Readiness::Ready);
    }
    draft.record.last_wake = Some(Box::new(restore.clone()));
    draft.changes.is_lazy = true;
    if is_history {
        draft.changes.restore = Some(restore.clone());
        draft.changes.webhooks.push(Message::restored(&draft.record, restore));
    }
    draft.commit_or_remember().await;
    if is_history {
        vm.shared.bus.publish(Change::Restored(Box::new(restore.clone())));
        vm.shared.history.add_wake(restore.clone());
        let cause = vm.record().schedule.woken_by.map(|cause| format!(", for a {cause}")).unwrap_or_default();
        vm.note(
            EventType::Wake,
            format!("restored {} in {:.0} ms, {}{cause}", vm.name(), restore.latency_ms, restore.temperature),
        );
        warn_of_long_absences(vm);
        vm.services.housekeeper.ask();
    }
}

pub fn warn_of_long_absences(vm: &Driver) {
    if let Some(warning) = vm.entry(|entry| entry.absence_warning()).flatten() {
        vm.warn(format!("{}: {warning}", vm.name()));
    }
}
