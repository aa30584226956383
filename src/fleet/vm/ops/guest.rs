//! Keeps a running guest usable after trouble: a restarted orchestrator, a broken channel, a full disk, a
//! failed check, or a machine that died.

use super::{checks, main_command};
use crate::fleet::record::{Failure, Lifecycle, Readiness};
use crate::fleet::vm::driver::Driver;
use crate::guest::Guest;
use crate::model::lifecycle::KEPT_AFTER_FAILURE;
use crate::model::{Capability, Context, Error, EventType, Result, VmState};
use crate::runtime::{self, guarded};

/// The session with a running guest whose checks have run. On the way this resumes and thaws a guest that a
/// crash left in the middle of a capture or a wake.
pub async fn reach(vm: &mut Driver) -> Result<Guest> {
    let guest = connect(vm).await?;
    if !vm.running()?.is_checked {
        checks::run_due_checks(vm).await?;
        if let Some(Readiness::Checking { .. }) = vm.record().lifecycle.readiness() {
            vm.recorder.update(|record| record.lifecycle.set_readiness(Readiness::Ready)).await?;
        }
    }
    Ok(guest)
}

/// The session with a running guest, whether or not its checks have run. It is opened if there is none.
pub async fn connect(vm: &mut Driver) -> Result<Guest> {
    if let Some(guest) = vm.running()?.open_session() {
        return Ok(guest);
    }
    resume_if_room(vm).await?;
    if let Some(guest) = vm.running()?.open_session() {
        return Ok(guest);
    }
    let limit = vm.timeouts().guest.0;
    let running = vm.running()?;
    let process = running.process();
    let connected = guarded(&process, limit, async {
        running.machine.resume().await?;
        Guest::connect(running.machine.connect().await?, limit).await
    });
    let guest = connected.await.context("cannot reach its guest")?;
    running.guest = guest.clone();
    running.is_checked = false;
    vm.publish();
    Ok(guest)
}

/// Fails while the disk is too full for the guest to run. An earlier orchestrator may have paused it for that.
async fn resume_if_room(vm: &mut Driver) -> Result<()> {
    let running = vm.running()?;
    let (is_paused, stops_by_itself) = (running.is_paused_for_disk, running.pauses_when_disk_is_full);
    if stops_by_itself && !is_paused {
        return Ok(());
    }
    if let Err(full) = vm.services.disk.check_room(stops_by_itself) {
        pause_for_disk(vm).await?;
        return Err(full.context("it is paused"));
    }
    if !is_paused {
        return Ok(());
    }
    let limit = vm.timeouts().guest.0;
    let running = vm.running()?;
    running.is_paused_for_disk = false;
    if !running.guest.is_closed()
        && let Err(error) = running.resume(false, limit).await
    {
        tracing::warn!("{} did not answer after its pause: {error}", vm.name());
    }
    tracing::info!("{} goes on, since the disk has room again", vm.name());
    vm.publish();
    Ok(())
}

/// Stops a guest that would lose its writes if the disk filled. Its streams go on when it does.
pub async fn pause_for_disk(vm: &mut Driver) -> Result<()> {
    let limit = vm.timeouts().guest.0;
    let running = vm.running()?;
    if running.is_paused_for_disk {
        return Ok(());
    }
    let process = running.process();
    if let Some(guest) = running.open_session() {
        // A guest that does not freeze is paused all the same, which costs only its open streams.
        let _ = guarded(&process, limit, guest.freeze()).await;
    }
    let paused = guarded(&process, limit, running.machine.pause()).await;
    vm.note_paused_for_disk();
    paused
}

/// Awaits long work that cannot be given up and during which the guest runs on. If the disk fills meanwhile,
/// the guest is paused without waiting for the work to end.
pub async fn minding_disk<T>(vm: &mut Driver, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    if let Some(outcome) = vm.overtaken.run_until_cancelled(&mut work).await {
        return outcome;
    }
    let is_watched = vm.running.as_ref().is_some_and(|running| !running.pauses_when_disk_is_full);
    if is_watched
        && vm.services.disk.check_room(false).is_err()
        && let Err(error) = pause_for_disk(vm).await
    {
        tracing::warn!("cannot pause {}: {error}", vm.name());
    }
    work.await
}

/// Lets work in although a check failed, until the next wake.
pub async fn unblock(vm: &mut Driver) -> Result<()> {
    let name = vm.name();
    if vm.state() != VmState::Running {
        return Err(Error::conflict(format!("cannot unblock {name}: it is asleep"))
            .hint(format!("torpor restore {name}, which checks it afresh")));
    }
    try_unblock(vm).await.with_context(|| format!("cannot unblock {name}"))
}

async fn try_unblock(vm: &mut Driver) -> Result<()> {
    let guest = reach(vm).await?;
    let record = vm.record();
    let Some(blocked) = record.lifecycle.blocked() else { return Ok(()) };
    let message = checks::message_with_hooks(vm);
    if !record.is_sealed() {
        guest.thaw().await?;
    }
    vm.recorder.update(|record| record.lifecycle.set_readiness(Readiness::Ready)).await?;
    vm.warn(format!("{} takes work although {}", vm.name(), blocked.reason));
    if blocked.is_frozen && !record.is_sealed() {
        let results = checks::run_wake_hooks(vm, &message).await;
        checks::warn_of_hooks(vm, "wake", results);
    }
    main_command::start_if_owed(vm).await
}

/// `how` says in what way the machine's process ended.
pub async fn machine_ended(vm: &mut Driver, how: String) {
    let last_words = runtime::last_words(&vm.directory()).map(|words| format!(": {words}"));
    fail(vm, format!("its VMM {how}{}", last_words.unwrap_or_default())).await;
}

/// Marks a running VM whose machine has gone as failed. A disk that can be booted stays in its directory.
pub async fn fail(vm: &mut Driver, mut reason: String) {
    let has_loose_disk = vm.record().machine.backend.has(Capability::Reboot);
    if !has_loose_disk {
        reason += if vm.head().is_some() {
            "; what it wrote after its last snapshot is lost"
        } else {
            "; it had no snapshot, so its files are lost"
        };
    }
    let message = format!("{} has failed: {reason}", vm.name());
    let health = vm.last_health();
    let mut draft = vm.recorder.draft().await;
    draft.record.health = health;
    let head = draft.record.lifecycle.head().cloned();

    draft.enter(Lifecycle::Failed(Failure { reason, head, has_loose_disk }));
    // The history is written first, so that whoever sees the failure and kills the orchestrator still finds it.
    vm.shared.note(Some(&vm.id), EventType::Failure, message.clone());
    vm.shared.history.flush();
    draft.commit_or_remember().await;
    vm.shut_down(Error::unavailable(&message).safe(KEPT_AFTER_FAILURE)).await;
    vm.shared.bus.warn(Some(&vm.id), message);
    vm.clear_directory();
}
