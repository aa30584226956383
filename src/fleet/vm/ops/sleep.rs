//! Hibernation. The machine stays paused until the snapshot is committed, so any failure before that just resumes it.

use super::capture::{self, Base, Staged, Stored};
use super::{checks, guest, standby, warm};
use crate::fleet::capacity::spare_since;
use crate::fleet::record::{Asleep, Lifecycle};
use crate::fleet::request::{Sleep, SleepReason};
use crate::fleet::vm::driver::{DiskUse, Driver};
use crate::host::{self, failpoint::failpoint};
use crate::model::lifecycle::Verb;
use crate::model::standby::WantedBy;
use crate::model::units::Idle;
use crate::model::{Error, ErrorKind, EventType, Result, VmState};

/// When a busy VM that was put to sleep for lack of memory tries to wake again.
const WAKE_AFTER_SHORTAGE: std::time::Duration = std::time::Duration::from_secs(60);

pub async fn hibernate(vm: &mut Driver, how: Sleep) -> Result<()> {
    if vm.state() == VmState::Running {
        sleep(vm, how).await.map_err(|error| vm.explain(Verb::Hibernate, error))?;
        if vm.state() == VmState::Running {
            tracing::info!("{} stays awake, because it was called as it fell asleep", vm.name());
        } else {
            vm.note(EventType::Sleep, format!("hibernated {}{}", vm.name(), why(how.reason)));
        }
    } else if how.cold {
        drop_warm_copy(vm).await.map_err(|error| vm.explain(Verb::Hibernate, error))?;
    }
    if how.standby {
        standby::begin(vm, WantedBy::User).await;
    }
    Ok(())
}

/// The end of the sentence that tells of a sleep.
fn why(reason: Option<SleepReason>) -> &'static str {
    match reason {
        None => "",
        Some(SleepReason::Idle) => ", which had nothing to do",
        Some(SleepReason::MemoryWanted) => ", which was idle while its memory was needed",
        Some(SleepReason::MemoryExhausted) => ", because the host was nearly out of memory",
        Some(SleepReason::Stop) => ", because the orchestrator was stopping",
        Some(SleepReason::Fenced) => ", because the lease in the archive had lapsed",
    }
}

async fn drop_warm_copy(vm: &Driver) -> Result<()> {
    let warm = &vm.shared.store.warm;
    let Some(head) = vm.head() else { return Ok(()) };
    if warm.has(&head.manifest) && capture::sound_head(vm).await?.is_none() {
        return Err(Error::damaged("its cold copy is damaged, so its warm one must stay")
            .hint("torpor verify, which mends it"));
    }
    tokio::task::block_in_place(|| warm.withdraw(&head.manifest));
    vm.services.housekeeper.trim_warm_now();
    Ok(())
}

/// Hibernates a running VM even if its agent does not answer.
pub async fn hibernate_if_running(vm: &mut Driver, reason: Option<SleepReason>) -> Result<()> {
    if vm.state() != VmState::Running {
        return Ok(());
    }
    hibernate(vm, Sleep { force: true, reason, ..Sleep::default() }).await
}

/// The reason is checked here, after every earlier request, so that a command which has just arrived wins.
pub async fn auto_sleep(vm: &mut Driver, reason: SleepReason) -> Result<()> {
    let config = vm.shared.settings().config.idle.clone();
    let idle = vm.shared.idle_tracker(&vm.id);
    match reason {
        SleepReason::Stop | SleepReason::Fenced => return hibernate_if_running(vm, Some(reason)).await,
        SleepReason::Idle if vm.record().schedule.held => return hibernate_if_running(vm, None).await,
        SleepReason::MemoryExhausted => {
            let soon = vm.shared.clock.now() + WAKE_AFTER_SHORTAGE;
            vm.recorder
                .update(|record| record.schedule.wakes_at = record.schedule.wakes_at.or(Some(soon)))
                .await?;
            vm.warn(format!("the host is nearly out of memory, so {} sleeps until there is room", vm.name()));
            return hibernate_if_running(vm, Some(reason)).await;
        }
        SleepReason::Idle | SleepReason::MemoryWanted => {}
    }
    let Some(guest) = vm.running()?.open_session() else { return Ok(()) };
    if vm.interruptible(idle.observe(&guest, &config)).await.is_err() {
        return Ok(());
    }
    if reason == SleepReason::MemoryWanted {
        let now = vm.shared.clock.now();
        if vm.entry(|entry| spare_since(entry, &config, now)).flatten().is_none() {
            return Ok(());
        }
        tracing::info!("{} is idle and its memory is needed", vm.name());
        return hibernate(vm, Sleep { reason: Some(reason), ..Sleep::default() }).await;
    }
    if !idle.status(&vm.record().schedule, &config).sleep_now {
        return Ok(());
    }
    if vm.record().schedule.idle != Idle::Auto {
        return hibernate(vm, Sleep { reason: Some(reason), ..Sleep::default() }).await;
    }
    // Such a VM falls asleep so often that many calls would otherwise wait for both a sleep and a wake.
    let has_asked_to_sleep = idle.activity().asked_to_sleep;
    hibernate(vm, Sleep { reason: Some(reason), yields_to_calls: !has_asked_to_sleep, ..Sleep::default() })
        .await?;
    if vm.state() == VmState::Hibernated {
        standby::note_idle_sleep(vm, has_asked_to_sleep);
    }
    Ok(())
}

/// The hold is committed first, so it stands even if the sleep fails, and a later orchestrator finishes it.
pub async fn hold(vm: &mut Driver) -> Result<()> {
    vm.recorder
        .update(|record| record.schedule.held = true)
        .await
        .map_err(|error| vm.explain(Verb::Hold, error))?;
    failpoint("hold.committed").unwrap_or_default();
    vm.note(EventType::Hold, format!("holding {}", vm.name()));
    vm.shared.idle_tracker(&vm.id).reconsider();
    let slept = hibernate_if_running(vm, None).await;
    slept.map_err(|error| {
        error.safe(format!("{} is held and cut off from the network, but it has not slept", vm.name()))
    })
}

/// Captures the guest into a new head and ends its machine.
pub async fn sleep(vm: &mut Driver, how: Sleep) -> Result<()> {
    vm.set_phase(Some(VmState::Hibernating));
    if !vm.record().schedule.held {
        // A command whose caller has just been given the guest starts before the guest goes.
        let _ = tokio::time::timeout(
            vm.timeouts().guest.0,
            vm.interruptible(async { Ok(vm.connections.write().await) }),
        )
        .await;
    }
    let ran_hooks = checks::run_sleep_hooks(vm).await;
    let mut outcome = try_sleep(vm, how).await;
    if outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Damaged) {
        // The base has been found damaged, so the second try builds on nothing.
        outcome = try_sleep(vm, how).await;
    }
    if ran_hooks && vm.state() == VmState::Running {
        let undone = match guest::reach(vm).await {
            Ok(_) => checks::undo_sleep_hooks(vm).await,
            Err(error) => Err(error),
        };
        if undone.is_err() {
            checks::owe_wake_hooks(vm).await;
        }
        checks::warn_of_hooks(vm, "wake", undone.map(|()| Vec::new()));
    }
    vm.clear_directory();
    vm.services.housekeeper.trim_warm_now();
    outcome
}

async fn try_sleep(vm: &mut Driver, how: Sleep) -> Result<()> {
    vm.running()?.machine.wait_until_capturable().await?;
    // A held guest runs no more hooks, and a guest that is only being renewed stays frozen.
    let skips_checks = vm.record().schedule.held || vm.state() != VmState::Running;
    let reached = if skips_checks { guest::connect(vm).await } else { guest::reach(vm).await };
    if !how.force {
        reached?;
    }
    if !skips_checks {
        vm.services.health.refresh(&vm.id).await;
    }
    clear_free_memory(vm).await;
    if should_yield(vm, how) {
        return Ok(());
    }
    let base = capture::sound_head(vm).await?;
    capture::make_room(vm, base.as_ref(), false).await?;
    // This is taken before the commit, which lets the former head's files be evicted.
    let former_head = vm.head().and_then(|head| vm.shared.store.warm.find(&head.manifest));
    let (staged, stored) = match capture_and_commit(vm, base.as_ref(), how).await {
        Ok(Some(committed)) => committed,
        still_awake => {
            capture::resume(vm, false).await;
            return still_awake.map(drop);
        }
    };
    failpoint("sleep.committed").unwrap_or_default();
    let mapped = vm.running()?.machine.mapped();
    let name = vm.name();
    vm.shut_down(
        Error::unavailable(format!("{name} was hibernated")).safe("the command goes on when the VM wakes"),
    )
    .await;
    failpoint("sleep.ended").unwrap_or_default();
    if !how.cold {
        let (services, chunks, manifest) = (vm.services.clone(), vm.chunks()?, stored.record.manifest);
        let seeds = Vec::from_iter(former_head.into_iter().chain(mapped));
        if let Err(error) =
            host::blocking(move || warm::keep_warm(&services, chunks, manifest, staged, seeds)).await
        {
            tracing::warn!("{name} has no warm copy: {error}");
        }
    }
    let record = vm.record();
    let runtime = vm.services.runtimes.of(&record.machine);
    let directory = vm.directory();
    if let Err(error) =
        runtime.prepare_cold_restore(&record.namespace, stored.record.manifest, &directory).await
    {
        tracing::warn!("a cold wake of {name} will be slower: {error}");
    }
    drop(stored);
    vm.services.housekeeper.note_garbage(&vm.record().namespace);
    Ok(())
}

fn should_yield(vm: &Driver, how: Sleep) -> bool {
    how.yields_to_calls && vm.called.is_cancelled()
}

/// Returns nothing if the sleep has yielded to a call. The capture is then kept as a checkpoint.
async fn capture_and_commit(
    vm: &mut Driver,
    base: Option<&Base>,
    how: Sleep,
) -> Result<Option<(Staged, Stored)>> {
    let process = vm.running()?.process();
    let held_bytes = tokio::task::block_in_place(|| process.proportional_bytes()).unwrap_or(0);
    let mut staged = capture::pause_and_stage(vm, base, how.force).await?;
    staged.parts.push(capture::whole_disk(vm));
    let stored = capture::store(vm, &staged, how.cause).await?;
    if should_yield(vm, how) {
        let disk = DiskUse::measure(&vm.directory(), &process);
        capture::commit_checkpoint(vm, &staged, &stored, disk).await?;
        return Ok(None);
    }
    if let Some(base) = base {
        // The warm copy is patched by comparing the two indexes, and the commit makes the older one garbage.
        stored.ingest.keep_index(&base.digest, &base.manifest);
    }
    let health = vm.last_health();
    let mut draft = vm.recorder.draft().await;
    draft.record.health = health;
    // A guest whose wake was cut short has not been told of its last sleep, which therefore still counts.
    let captured_at = draft.record.lifecycle.captured_at().unwrap_or(draft.now);
    let fresh = Asleep { head: stored.record.id.clone(), captured_at, released_bytes: held_bytes };
    // A renewal runs no workload, so the VM's earlier sleep goes on.
    let asleep = draft.record.lifecycle.asleep().cloned().unwrap_or(fresh);
    draft.enter(Lifecycle::Hibernated(asleep));
    draft.record.renewal_error = None;
    draft.replace_head(&stored.record.id);
    draft.add_snapshot(stored.record.clone());
    draft.commit().await?;
    Ok(Some((staged, stored)))
}

/// Memory that the guest has used and freed still holds its old bytes, and zeros cost nothing to store.
async fn clear_free_memory(vm: &Driver) {
    if let Some(running) = &vm.running
        && let Some(guest) = running.open_session()
        && let Some(untouched) = running.machine.untouched_bytes_if_worth_clearing()
        && let Err(error) = guest.clear_free_memory(untouched).await
    {
        tracing::debug!("{} sleeps with its free memory as it was: {error}", vm.name());
    }
}
