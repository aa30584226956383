//! A sandbox's life: it runs until its time-out, and can be paused, resumed and killed.
//!
//! To E2B's clients a sandbox runs until it is paused. Its VM sleeps and wakes beneath that without their knowing.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use super::failure::{Answer, Failure};
use super::timeouts::Timeouts;
use crate::fleet::{Connection, Fleet};
use crate::host;
use crate::model::idle::WakeCause;
use crate::model::*;

pub const USUAL_TIMEOUT_SECONDS: u32 = 300;
/// How often deadlines are read afresh. A time-out that could not be carried out is then tried again.
const RESCAN_INTERVAL: Duration = Duration::from_secs(60);
const KILLED: &str = "the sandbox was killed or reached its end of life";

/// A VM that has terms, and has neither been removed nor expired.
#[derive(Clone)]
pub struct Sandbox {
    pub vm: Vm,
    pub terms: RunnerTerms,
}

impl Sandbox {
    pub fn of(vm: Vm) -> Option<Self> {
        let has_ended = matches!(vm.state, VmState::Removed | VmState::Expired) || vm.adopted_by.is_some();
        if has_ended { None } else { Some(Self { terms: (**vm.runner.as_ref()?).clone(), vm }) }
    }

    pub fn target(&self) -> VmRef {
        self.vm.id.clone().into()
    }

    /// Starts its time-out afresh.
    pub fn run_for(&mut self, seconds: u32) {
        self.terms.timeout_seconds = seconds;
        self.terms.ends_at = Some(host::now() + Duration::from_secs(seconds.into()));
    }
}

/// A sandbox that nobody else changes meanwhile.
pub struct Locked {
    pub sandbox: Sandbox,
    _lock: OwnedMutexGuard<()>,
}

pub fn not_found(id: &str) -> Failure {
    Failure::new(StatusCode::NOT_FOUND, format!("the sandbox {} was not found", text::quote(id)))
}

pub struct Sandboxes {
    fleet: Arc<Fleet>,
    timeouts: Timeouts,
    locks: Mutex<HashMap<VmId, Weak<AsyncMutex<()>>>>,
}

impl Sandboxes {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        Self { fleet, timeouts: Timeouts::default(), locks: Mutex::default() }
    }

    /// Those that stand for snapshots are among them.
    pub fn all(&self) -> impl Iterator<Item = Sandbox> + use<> {
        self.fleet.vms(false).filter(|vm| vm.state != VmState::Creating).filter_map(Sandbox::of)
    }

    /// Each sandbox, with the tokens that may have signed a URL for it.
    pub fn holders(&self) -> Vec<(VmId, Vec<Name>)> {
        self.fleet.collect_runner_terms(|terms| terms.holders.clone())
    }

    pub fn get(&self, id: &VmId) -> Option<Sandbox> {
        self.fleet.vm(&id.clone().into()).ok().and_then(Sandbox::of)
    }

    pub async fn lock(&self, id: &VmId) -> Answer<Locked> {
        let lock = {
            let mut locks = self.locks.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(id.clone(), Arc::downgrade(&lock));
            lock
        };
        let lock = lock.lock_owned().await;
        Ok(Locked { sandbox: self.get(id).ok_or_else(|| not_found(id.as_str()))?, _lock: lock })
    }

    /// Makes its terms durable.
    pub async fn save(&self, Sandbox { vm, terms }: &Sandbox) -> Answer<()> {
        self.fleet.set_runner_terms(&vm.id, terms.clone()).await?;
        self.timeouts.set(&vm.id, terms.ends_at);
        Ok(())
    }

    /// Marks it paused first, so that its open streams do not wake it again.
    async fn stop(
        &self,
        sandbox: &Sandbox,
        boots_afresh: bool,
        stop: impl Future<Output = Result<Vm>>,
    ) -> Answer<()> {
        if sandbox.vm.held {
            return Err(Error::conflict("the sandbox is held by an approver, and stays as it is").into());
        }
        let terms = RunnerTerms { is_paused: true, ends_at: None, boots_afresh, ..sandbox.terms.clone() };
        self.save(&Sandbox { terms, vm: sandbox.vm.clone() }).await?;
        if let Err(error) = stop.await {
            self.save(sandbox).await?;
            return Err(error.into());
        }
        Ok(())
    }

    pub async fn pause(&self, Locked { sandbox, .. }: &Locked, keeps_memory: bool) -> Answer<()> {
        if !keeps_memory {
            sandbox.vm.backend.require(Capability::Reboot)?;
        }
        self.stop(
            sandbox,
            !keeps_memory,
            self.fleet.hibernate(&sandbox.target(), HibernateRequest::default()),
        )
        .await?;
        match sandbox.terms.paused_retention {
            Some(retention) => self.retain(sandbox, Some(retention)).await,
            None => Ok(()),
        }
    }

    /// Without `retention`, it gets the usual one.
    pub async fn retain(&self, sandbox: &Sandbox, retention: Option<units::Limit>) -> Answer<()> {
        let retain = retention.or(Some(self.fleet.settings().config.defaults.retain));
        self.fleet.retain(&sandbox.target(), RetainRequest { retain, renew: None }).await?;
        Ok(())
    }

    /// An operator can recover it for a day, and it then comes back paused.
    pub async fn kill(&self, Locked { sandbox, .. }: &Locked) -> Answer<()> {
        self.stop(sandbox, false, self.fleet.remove(&sandbox.target(), RemoveRequest::default())).await
    }

    /// With `reboot`, it boots afresh from its files, however it was paused.
    pub async fn resume(
        &self,
        Locked { sandbox, .. }: &mut Locked,
        seconds: u32,
        reboot: Option<RebootRequest>,
    ) -> Answer<()> {
        match reboot.or(sandbox.terms.boots_afresh.then(RebootRequest::default)) {
            Some(reboot) => sandbox.vm = self.fleet.reboot(&sandbox.target(), reboot).await?,
            None => drop(self.fleet.restore(&sandbox.target(), RestoreRequest::default()).await?),
        }
        if sandbox.terms.paused_retention.is_some() {
            self.retain(sandbox, None).await?;
        }
        sandbox.terms.is_paused = false;
        sandbox.terms.boots_afresh = false;
        sandbox.terms.started_at = host::now();
        sandbox.run_for(seconds);
        self.save(sandbox).await
    }

    /// Fails unless it runs, and resumes nothing.
    pub fn running(&self, id: &VmId) -> Answer<Sandbox> {
        let sandbox = self.get(id).filter(|sandbox| sandbox.terms.snapshot.is_none());
        let sandbox = sandbox.ok_or_else(|| Failure::not_running(KILLED))?;
        match (&sandbox.vm.reason, sandbox.terms.is_paused) {
            (Some(reason), _) => Err(Failure::not_running(&format!("it has failed: {reason}"))),
            (None, true) => Err(Failure::not_running(&format!("it is paused, or {KILLED}"))),
            (None, false) => Ok(sandbox),
        }
    }

    /// As `running`, and first resumes one that resumes on use.
    pub async fn for_use(self: &Arc<Self>, id: &VmId) -> Answer<Sandbox> {
        let wants_resuming = |sandbox: &Sandbox| {
            sandbox.terms.is_paused && sandbox.terms.resumes_on_use && !sandbox.terms.boots_afresh
        };
        let running = self.running(id);
        if running.is_ok() || !self.get(id).is_some_and(|sandbox| wants_resuming(&sandbox)) {
            return running;
        }
        let (sandboxes, id) = (self.clone(), id.clone());
        let resume = async move {
            if let Ok(mut locked) = sandboxes.lock(&id).await
                && wants_resuming(&locked.sandbox)
            {
                let seconds = locked.sandbox.terms.timeout_seconds.max(USUAL_TIMEOUT_SECONDS);
                sandboxes.resume(&mut locked, seconds, None).await?;
            }
            sandboxes.running(&id)
        };
        host::finish(async move { Ok(resume.await) }).await?
    }

    /// The session with its guest. It wakes the VM if that sleeps.
    pub async fn connect(&self, id: &VmId, cause: WakeCause) -> Answer<Connection> {
        let connection = self.fleet.connect(id, cause).await;
        connection.map_err(|error| self.running(id).err().unwrap_or(error.into()))
    }

    /// Finds the deadlines of VMs that came some other way: from an earlier orchestrator, or by adoption.
    fn track_all(&self) {
        for (id, deadline) in self.fleet.collect_runner_terms(|terms| terms.ends_at) {
            // The terms may have changed since they were read, so this must not put a deadline off.
            deadline.inspect(|deadline| self.timeouts.bring_forward(&id, *deadline));
        }
    }

    pub async fn enforce_timeouts(self: Arc<Self>) {
        let mut rescan = tokio::time::interval(RESCAN_INTERVAL);
        loop {
            let id = tokio::select! {
                id = self.timeouts.next_due() => id,
                _ = rescan.tick() => {
                    self.track_all();
                    continue;
                }
            };
            let sandboxes = self.clone();
            tokio::spawn(async move {
                let Ok(locked) = sandboxes.lock(&id).await else { return };
                if let Err(failure) = sandboxes.time_out(&locked).await {
                    if !locked.sandbox.vm.held {
                        tracing::warn!(
                            "{} has timed out, but {}",
                            locked.sandbox.vm.full_name(),
                            failure.message
                        );
                    }
                    sandboxes.timeouts.set(&id, None);
                }
            });
        }
    }

    async fn time_out(&self, locked: &Locked) -> Answer<()> {
        let Sandbox { vm, terms } = &locked.sandbox;
        // It may have been given more time while this waited for it.
        if terms.ends_at.is_none_or(|deadline| deadline > host::now()) {
            self.timeouts.set(&vm.id, terms.ends_at);
            return Ok(());
        }
        if !vm.held && vm.state != VmState::Failed {
            let message = format!("{} has timed out", vm.full_name());
            self.fleet.history.note(Some((vm.full_name(), vm.id.clone())), EventType::Retention, message);
        }
        match terms.on_timeout {
            OnTimeout::Kill => self.kill(locked).await,
            // There is nothing left to pause, and its client may still want its files.
            _ if vm.state == VmState::Failed => Ok(()),
            OnTimeout::Pause => self.pause(locked, true).await,
            OnTimeout::PauseFiles => self.pause(locked, false).await,
        }
    }
}
