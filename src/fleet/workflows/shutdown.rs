//! Hibernates every VM when the orchestrator stops. After a shutdown of the host, it wakes them again.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::fleet::request::{Arrival, Request, Sleep, SleepReason};
use crate::fleet::services::Services;
use crate::fleet::shared::vms_at_once;
use crate::host::failpoint::failpoint;
use crate::model::idle::WakeCause;
use crate::model::standby::StandbyVm;
use crate::model::{Context, ErrorKind, Result, Vm, VmId, VmState};

/// The catalog's setting that lists the VMs which only a shutdown put to sleep. It also names their pin.
const OWED_WAKES: &str = "owed_wakes";
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Shutdown {
    services: Arc<Services>,
    /// Held while the list of owed wakes is read, changed and written.
    writing: Mutex<()>,
}

impl Shutdown {
    pub fn new(services: Arc<Services>) -> Self {
        Self { services, writing: Mutex::default() }
    }

    /// Hibernates every VM, and lets none start again. If one cannot sleep, all goes on as before.
    pub async fn stop(&self) -> Result<Vec<Vm>> {
        let shared = &self.services.shared;
        shared.lifetime.forbid_starts(true);
        let awake = shared.registry.collect(|entry| {
            (entry.phase().is_some() || entry.record.state() == VmState::Running)
                .then(|| entry.record.id.clone())
        });
        let sleeps = stream::iter(awake)
            .map(async |id| shared.ask::<Vm>(&id, Request::AutoSleep(SleepReason::Stop)).await);
        let mut outcomes: Vec<Result<Vm>> = sleeps.buffer_unordered(vms_at_once()).collect().await;
        outcomes.retain(|outcome| match outcome {
            Ok(vm) => vm.state == VmState::Hibernated,
            Err(error) => error.kind != ErrorKind::NotFound,
        });
        let hibernated: Result<Vec<Vm>> = outcomes.into_iter().collect();
        let hibernated =
            hibernated.inspect_err(|_| shared.lifetime.forbid_starts(false)).context("cannot stop")?;
        self.end_standby().await;
        Ok(hibernated)
    }

    /// A plain hibernation ends a VM's standby process and leaves its warm copy whole.
    async fn end_standby(&self) {
        let shared = &self.services.shared;
        let end = async |vm: StandbyVm| {
            if let Err(error) = shared.send(&vm.id, Request::Hibernate(Sleep::default())).await {
                tracing::debug!("{error}");
            }
        };
        stream::iter(self.services.standby.vms(None)).for_each_concurrent(vms_at_once(), end).await;
    }

    /// As `stop`, and the next orchestrator wakes the VMs that were awake.
    pub async fn suspend(&self) -> Result<Vec<Vm>> {
        let shared = &self.services.shared;
        shared.lifetime.forbid_starts(true);
        let awake = shared.registry.collect(|entry| {
            let is_awake = matches!(entry.state(), VmState::Creating | VmState::Restoring | VmState::Running);
            is_awake.then(|| entry.record.id.clone())
        });
        // They are noted first, because the power may go part of the way through.
        self.change_owed_wakes(|owed| owed.extend(awake.iter().cloned()));
        for id in &awake {
            self.pin_until_woken(id);
        }
        let hibernated = self.stop().await;
        failpoint("suspend.hibernated").and(hibernated)
    }

    /// Call it before timers run, because a VM that would still be awake must not expire for having slept.
    pub fn wake_owed(self: &Arc<Self>) {
        let mut owed = self.owed_wakes();
        // A VM whose record cannot be read is still owed its wake after a repair.
        owed.retain(|id| !self.services.shared.is_unreadable(id));
        for id in &owed {
            self.pin_until_woken(id);
        }
        let shutdown = self.clone();
        tokio::spawn(
            stream::iter(owed).for_each_concurrent(vms_at_once(), move |id| shutdown.clone().wake(id)),
        );
    }

    fn pin_until_woken(&self, id: &VmId) {
        self.services.pin(id, OWED_WAKES, Some("it is about to wake".into()));
    }

    /// The pin lasts for as long as the wake is owed, also through a stop, which may yet be called off.
    async fn wake(self: Arc<Self>, id: VmId) {
        failpoint("resume.begun").unwrap_or_default();
        let shared = &self.services.shared;
        while shared
            .registry
            .record(&id)
            .is_ok_and(|vm| vm.state() == VmState::Hibernated && !vm.schedule.held)
        {
            let wake = shared.send(&id, Request::Wake(Arrival::now(WakeCause::Startup)));
            let (Err(error), was_during_stop) = shared.lifetime.overlaps_stop(wake).await else { break };
            if !was_during_stop {
                shared.warn(Some(&id), format!("after the shutdown: {error}"));
                break;
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
        self.change_owed_wakes(|owed| {
            // A new shutdown may have noted the VM again.
            if shared.lifetime.check_guests_may_start().is_ok() {
                owed.remove(&id);
                self.services.pin(&id, OWED_WAKES, None);
            }
        });
    }

    fn owed_wakes(&self) -> HashSet<VmId> {
        let owed = self.services.shared.store.catalog.setting(OWED_WAKES);
        owed.inspect_err(|error| tracing::warn!("{error}")).ok().flatten().unwrap_or_default()
    }

    /// A failure costs a wake at most, so it stops no hibernation.
    fn change_owed_wakes(&self, change: impl FnOnce(&mut HashSet<VmId>)) {
        let noted = tokio::task::block_in_place(|| {
            let _turn = self.writing.lock();
            let mut owed = self.owed_wakes();
            change(&mut owed);
            self.services
                .shared
                .store
                .catalog
                .commit(|transaction| transaction.put_setting(OWED_WAKES, &owed))
        });
        if let Err(error) = noted {
            tracing::warn!("cannot note which VMs to wake at the next start: {error}");
        }
    }
}
