//! Wake checks, hooks and the VM's own command: what stands between a guest that runs and one that takes work.

use std::time::Duration;

use super::{Arrival, Driver};
use crate::fleet::roster::Changes;
use crate::guest::{Guest, SpawnOptions, Wake, blocking_failure};
use crate::host::failpoint::failpoint;
use crate::model::idle::WakeCause;
use crate::model::lifecycle::Verb;
use crate::model::*;
use crate::runtime::guarded;
use crate::store::{Blocked, Temporary, VmRow};

/// Each hook has a time-out of its own; these bound their sum, in such time-outs.
const WAKE_HOOKS_LIMIT: u32 = 66;
const SLEEP_HOOKS_LIMIT: u32 = 4;

impl Driver {
    pub(super) fn is_sealed(&self) -> bool {
        self.record.temporary == Some(Temporary::Sealed)
    }

    pub async fn wake_for_work(&mut self, arrival: Arrival) -> Result<Guest> {
        let guest = self.wake_despite_checks(arrival).await?;
        self.record.blocked.as_ref().map_or(Ok(guest), |it| Err(Error::blocked(&self.name(), &it.reason)))
    }

    pub async fn wake_despite_checks(&mut self, arrival: Arrival) -> Result<Guest> {
        self.restore(arrival.by(WakeCause::Command)).await?;
        Ok(self.running()?.guest.clone())
    }

    /// Sets the guest's clock, entropy and identity, and lets its workloads run. After a sleep, or while
    /// the VM is blocked, it also fetches credentials and runs the hooks.
    pub(super) async fn run_checks(&mut self) -> Result<Vec<Check>> {
        self.check(self.record.slept_at.is_some() || self.record.blocked.is_some()).await
    }

    async fn check(&mut self, in_full: bool) -> Result<Vec<Check>> {
        let mut message = self.checks_message(in_full);
        let mut failures = Vec::new();
        if in_full && message.thaw {
            failures = self.add_credentials(&mut message).await;
        }
        let limit = self.hooks_limit(WAKE_HOOKS_LIMIT);
        let live = self.running()?;
        let guest = live.guest.clone();
        let checks = guarded(live.machine.process(), limit, guest.wake(&message)).await;
        let concluded = match checks {
            Ok(checks) => self.conclude([checks, failures].concat(), message.slept).await,
            failed => failed,
        };
        // The next request opens a new session, and so runs the checks again.
        concluded.inspect_err(|error| guest.close(error.clone()))
    }

    fn checks_message(&self, with_hooks: bool) -> Wake {
        let message = self.wake_message(&self.record, !self.is_sealed());
        let earlier = self.record.blocked.as_ref().map_or(0, |it| it.slept_seconds);
        Wake { slept: with_hooks.then(|| message.slept.unwrap_or(Duration::from_secs(earlier))), ..message }
    }

    fn hooks_limit(&self, hooks: u32) -> Duration {
        let timeouts = &self.fleet.settings.config.timeouts;
        timeouts.hook.0.saturating_mul(hooks).saturating_add(timeouts.guest.0)
    }

    /// Returns the fetches that failed. With any, the workloads stay frozen.
    pub(super) async fn add_credentials(&self, message: &mut Wake) -> Vec<Check> {
        let (secrets, failures) =
            self.fleet.credentials_of(&self.name(), &self.record.workload.credentials).await;
        message.credentials = Some(secrets);
        message.thaw &= failures.is_empty();
        failures
    }

    /// Holds the VM's work back, or lets it in, as `checks` came out.
    async fn conclude(&mut self, checks: Vec<Check>, slept: Option<Duration>) -> Result<Vec<Check>> {
        let checks = self.discreetly(checks);
        let blocked = blocked_by(&checks, slept);
        if blocked != self.record.blocked {
            let mut record = VmRow { blocked, ..self.record.clone() };
            record.last_wake.iter_mut().for_each(|wake| wake.checks.clone_from(&checks));
            self.commit(record, Changes::default())?;
            self.warn_if_blocked();
        }
        self.start_main().await?;
        Ok(checks)
    }

    pub(super) fn warn_if_blocked(&self) {
        if let Some(Blocked { reason, .. }) = &self.record.blocked {
            self.fleet.warn(Some(&self.record.id), format!("{} takes no work: {reason}", self.name()));
        }
    }

    /// A hook may print a secret, and checks are stored, logged and served.
    fn discreetly(&self, mut checks: Vec<Check>) -> Vec<Check> {
        let has_secrets = !self.record.workload.credentials.is_empty();
        for check in checks.iter_mut().filter(|check| has_secrets && check.name.starts_with("hook:")) {
            if let Some((outcome, _)) = check.detail.split_once(": ") {
                check.detail = format!("{outcome} (its output is withheld, as this VM holds credentials)");
            }
        }
        checks
    }

    /// Starts the VM's own command if this boot still owes it. The guest knows whether a crash came after the start.
    pub(super) async fn start_main(&mut self) -> Result<()> {
        let is_due = self.record.owes_start && self.record.blocked.is_none() && !self.is_sealed();
        let Some(line) = self.record.workload.run.clone().filter(|_| is_due) else { return Ok(()) };
        let guest = self.running()?.guest.clone();
        if !guest.commands().await?.iter().any(|command| command.main) {
            let spec = CommandSpec { argv: shell(line), ..CommandSpec::default() };
            let options = SpawnOptions { main: true, ..SpawnOptions::default() };
            guest.spawn(&spec, options).await.context("cannot start its command")?;
        }
        failpoint("main.started")?;
        self.commit(VmRow { owes_start: false, ..self.record.clone() }, Changes::default())
    }

    /// Runs every check again, which also brings a running VM fresh credentials.
    pub async fn recheck(&mut self, arrival: Arrival) -> Result<Restore> {
        let found = self.restore(arrival).await?;
        if !found.already_running {
            return Ok(found);
        }
        let checks = self.check(true).await.with_context(|| format!("cannot check {}", self.name()))?;
        Ok(Restore { checks, blocked: self.blocked_reason(), ..found })
    }

    pub(super) fn blocked_reason(&self) -> Option<String> {
        self.record.blocked.as_ref().map(|it| it.reason.clone())
    }

    /// Lets work in although a check failed, until the next wake.
    pub async fn unblock(&mut self) -> Result<Vm> {
        self.admit(Verb::Restore)?;
        if self.record.state != VmState::Running {
            return Err(Error::conflict(format!("cannot unblock {}: it is asleep", self.name()))
                .hint(format!("torpor restore {}, which checks it afresh", self.name())));
        }
        let unblocked = async {
            let guest = self.reach_guest().await?;
            let Some(blocked) = self.record.blocked.clone() else { return Ok(()) };
            let message = self.checks_message(true);
            if !self.is_sealed() {
                guest.thaw().await?;
            }
            self.commit(VmRow { blocked: None, ..self.record.clone() }, Changes::default())?;
            let warning = format!("{} takes work although {}", self.name(), blocked.reason);
            self.fleet.warn(Some(&self.record.id), warning);
            if blocked.is_frozen && !self.is_sealed() {
                self.warn_of_hooks("wake", guest.run_wake_hooks(&message).await);
            }
            self.start_main().await
        };
        unblocked.await.with_context(|| format!("cannot unblock {}", self.name()))?;
        self.view()
    }

    /// Says whether hooks were tried. None can keep a VM awake: a failure is only reported.
    pub(super) async fn run_sleep_hooks(&mut self) -> bool {
        let is_frozen = self.is_sealed() || self.record.blocked.as_ref().is_some_and(|it| it.is_frozen);
        // A runaway writes its own hooks, and must not delay its hold with them.
        let is_awake = self.record.state == VmState::Running && !is_frozen && !self.record.schedule.held;
        let Some(live) = self.live.as_ref().filter(|live| is_awake && !live.guest.is_closed()) else {
            return false;
        };
        let hooks = live.guest.run_sleep_hooks(self.fleet.settings.config.timeouts.hook.0);
        let outcome = guarded(live.machine.process(), self.hooks_limit(SLEEP_HOOKS_LIMIT), hooks).await;
        self.warn_of_hooks("sleep", outcome);
        true
    }

    /// The guest was told that it would sleep, and did not.
    pub(super) async fn undo_sleep_hooks(&mut self) {
        let (message, limit) = (self.checks_message(true), self.hooks_limit(WAKE_HOOKS_LIMIT));
        let undone = async {
            let guest = self.reach_guest().await?;
            let checks =
                guarded(self.running()?.machine.process(), limit, guest.run_wake_hooks(&message)).await?;
            self.conclude(checks, message.slept).await
        };
        if let Err(error) = undone.await {
            self.warn_of_hooks("wake", Err(error));
        }
    }

    fn warn_of_hooks(&self, moment: &str, outcome: Result<Vec<Check>>) {
        let faults = match outcome.map(|checks| self.discreetly(checks)) {
            Ok(checks) => {
                checks.iter().filter(|it| !it.ok).map(|it| format!("{}: {}", it.name, it.detail)).collect()
            }
            Err(error) => vec![error.message],
        };
        for fault in faults {
            self.fleet
                .warn(Some(&self.record.id), format!("a {moment} hook of {} failed: {fault}", self.name()));
        }
    }
}

pub fn blocked_by(checks: &[Check], slept: Option<Duration>) -> Option<Blocked> {
    blocking_failure(checks).map(|check| Blocked {
        reason: format!("its wake check {} failed: {}", check.name, check.detail),
        slept_seconds: slept.unwrap_or_default().as_secs(),
        is_frozen: !check.name.starts_with("hook"),
        checks: checks.to_vec(),
    })
}

pub fn shell(line: String) -> Vec<String> {
    vec!["/bin/sh".into(), "-c".into(), line]
}
