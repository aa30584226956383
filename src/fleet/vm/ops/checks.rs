//! Wake checks and hooks: what stands between a guest that runs and one that takes work.

use std::time::Duration;

use super::main_command;
use crate::fleet::credentials;
use crate::fleet::record::{Readiness, VmRecord};
use crate::fleet::vm::driver::Driver;
use crate::guest::{CheckKind, CheckResult, Wake, blocking_failure};
use crate::model::{Check, Result, VmState};
use crate::runtime::guarded;
use crate::store::Blocked;

/// Each hook has a time-out of its own. These bound all the hooks together, in such time-outs.
const WAKE_HOOKS_LIMIT: u32 = 66;
const SLEEP_HOOKS_LIMIT: u32 = 4;

/// What a guest with this record is told at a boot or a wake. Its workloads stay frozen unless `thaw` is set.
pub fn wake_message(vm: &Driver, record: &VmRecord) -> Wake {
    Wake {
        vm_id: record.id.to_string(),
        hostname: record.name.to_string(),
        epoch: record.epoch,
        forwards: record.network.forwards.iter().map(|forward| forward.guest_port).collect(),
        env: record.workload.env.clone(),
        authority: vm.services.tunnels.authority_certificate(),
        hook_timeout: Some(vm.timeouts().hook.0),
        ..Wake::default()
    }
}

/// The same for a guest that is to run its wake hooks.
pub fn message_with_hooks(vm: &Driver) -> Wake {
    let record = vm.record();
    let slept = match record.lifecycle.readiness() {
        Some(Readiness::Checking { captured_at }) => vm.shared.clock.now().since(*captured_at),
        Some(Readiness::Blocked(blocked)) => Duration::from_secs(blocked.slept_seconds),
        _ => Duration::ZERO,
    };
    Wake { slept: Some(slept), thaw: !record.is_sealed(), ..wake_message(vm, &record) }
}

/// Fetches the VM's credentials into `message`, and returns the fetches that failed. With any, the
/// workloads stay frozen.
pub async fn add_credentials(vm: &Driver, record: &VmRecord, message: &mut Wake) -> Vec<CheckResult> {
    let (secrets, failures) =
        credentials::fetch_for_vm(&vm.shared.settings(), &record.full_name(), &record.workload.credentials)
            .await;
    vm.shared.handed_out.remember(secrets.values());
    message.credentials = Some(secrets);
    message.thaw &= failures.is_empty();
    failures
}

/// Sets the guest's clock, entropy and identity, and lets its workloads run. After a sleep, or while the
/// VM is blocked, it also fetches credentials and runs the hooks.
pub async fn run_due_checks(vm: &mut Driver) -> Result<Vec<Check>> {
    let record = vm.record();
    if record.lifecycle.readiness() != Some(&Readiness::Ready) {
        return run_all_checks(vm).await;
    }
    let message = Wake { thaw: !record.is_sealed(), ..wake_message(vm, &record) };
    run_checks(vm, message).await
}

pub async fn run_all_checks(vm: &mut Driver) -> Result<Vec<Check>> {
    run_checks(vm, message_with_hooks(vm)).await
}

async fn run_checks(vm: &mut Driver, mut message: Wake) -> Result<Vec<Check>> {
    vm.set_checked(false);
    let running = vm.running()?;
    let (process, guest) = (running.process(), running.guest.clone());
    let concluded = async {
        let mut failed_fetches = Vec::new();
        if message.slept.is_some() && message.thaw {
            let fetch = async { Ok(add_credentials(vm, &vm.record(), &mut message).await) };
            failed_fetches = vm.interruptible(fetch).await?;
        }
        let limit = hooks_limit(vm, WAKE_HOOKS_LIMIT);
        let results = vm.wait_for_guest(guarded(&process, limit, guest.wake(&message))).await?;
        conclude(vm, &[results, failed_fetches].concat(), message.slept).await
    };
    let concluded = concluded.await;
    if let Err(error) = &concluded
        && !vm.overtaken.is_cancelled()
    {
        // The next request opens a new session, and runs the checks again there.
        guest.close(error.clone());
    }
    concluded
}

fn hooks_limit(vm: &Driver, hooks: u32) -> Duration {
    let timeouts = vm.timeouts();
    timeouts.hook.0.saturating_mul(hooks).saturating_add(timeouts.guest.0)
}

/// Holds the VM's work back, or lets it in, according to how its checks came out.
async fn conclude(vm: &mut Driver, results: &[CheckResult], slept: Option<Duration>) -> Result<Vec<Check>> {
    let record = vm.record();
    let checks = shown(&record, results);
    let blocked = blocked_by(&record, results, slept);
    if blocked.as_ref() != record.lifecycle.blocked() {
        let mut draft = vm.recorder.draft().await;
        draft.record.lifecycle.set_readiness(readiness_of(blocked));
        if let Some(wake) = &mut draft.record.last_wake {
            wake.checks.clone_from(&checks);
        }
        draft.commit().await?;
        warn_if_blocked(vm);
    }
    main_command::start_if_owed(vm).await?;
    vm.set_checked(true);
    Ok(checks)
}

pub fn readiness_of(blocked: Option<Blocked>) -> Readiness {
    blocked.map_or(Readiness::Ready, |blocked| Readiness::Blocked(Box::new(blocked)))
}

/// Checks are stored, logged and served. A hook may print a secret, so a VM with credentials shows no output.
fn shown(record: &VmRecord, results: &[CheckResult]) -> Vec<Check> {
    let withholds_output = !record.workload.credentials.is_empty();
    results.iter().map(|result| result.to_check(withholds_output)).collect()
}

pub fn blocked_by(record: &VmRecord, results: &[CheckResult], slept: Option<Duration>) -> Option<Blocked> {
    let failure = blocking_failure(results)?;
    let check = shown(record, std::slice::from_ref(failure)).pop()?;
    Some(Blocked {
        reason: format!("its wake check {} failed: {}", check.name, check.detail),
        slept_seconds: slept.unwrap_or_default().as_secs(),
        is_frozen: failure.kind == CheckKind::BeforeThaw,
        checks: shown(record, results),
    })
}

pub fn warn_if_blocked(vm: &Driver) {
    if let Some(blocked) = vm.record().lifecycle.blocked() {
        vm.warn(format!("{} takes no work: {}", vm.name(), blocked.reason));
    }
}

/// Says whether the hooks were tried. No hook can keep a VM awake, so a failure is only reported.
pub async fn run_sleep_hooks(vm: &mut Driver) -> bool {
    let record = vm.record();
    let is_frozen = record.is_sealed() || record.lifecycle.blocked().is_some_and(|blocked| blocked.is_frozen);
    // A runaway agent writes its own hooks, and must not delay its hold with them.
    if record.state() != VmState::Running || is_frozen || record.schedule.held {
        return false;
    }
    let Some(running) = &vm.running else { return false };
    let Some(guest) = running.open_session() else { return false };
    let hooks = guest.run_sleep_hooks(vm.timeouts().hook.0);
    let (process, limit) = (running.process(), hooks_limit(vm, SLEEP_HOOKS_LIMIT));
    let results = vm.wait_for_guest(guarded(&process, limit, hooks)).await;
    warn_of_hooks(vm, "sleep", results);
    true
}

/// Runs the wake hooks alone, in a guest whose workloads already run.
pub async fn run_wake_hooks(vm: &mut Driver, message: &Wake) -> Result<Vec<CheckResult>> {
    let running = vm.running()?;
    let (process, guest) = (running.process(), running.guest.clone());
    let limit = hooks_limit(vm, WAKE_HOOKS_LIMIT);
    vm.wait_for_guest(guarded(&process, limit, guest.run_wake_hooks(message))).await
}

/// Tells a guest that was told that it would sleep, and did not, that it is awake.
pub async fn undo_sleep_hooks(vm: &mut Driver) -> Result<()> {
    let message = message_with_hooks(vm);
    let results = run_wake_hooks(vm, &message).await?;
    conclude(vm, &results, message.slept).await.map(drop)
}

/// Has the wake hooks run before the guest next takes work.
pub async fn owe_wake_hooks(vm: &mut Driver) {
    vm.set_checked(false);
    let mut draft = vm.recorder.draft().await;
    if draft.record.lifecycle.readiness() == Some(&Readiness::Ready) {
        draft.record.lifecycle.set_readiness(Readiness::Checking { captured_at: draft.now });
        draft.commit_or_remember().await;
    }
}

pub fn warn_of_hooks(vm: &Driver, moment: &str, results: Result<Vec<CheckResult>>) {
    let faults = match results {
        Ok(results) => {
            let failed = shown(&vm.record(), &results).into_iter().filter(|check| !check.ok);
            failed.map(|check| format!("{}: {}", check.name, check.detail)).collect()
        }
        Err(error) => vec![error.message],
    };
    for fault in faults {
        vm.warn(format!("a {moment} hook of {} failed: {fault}", vm.name()));
    }
}
