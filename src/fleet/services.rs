//! The fleet's services, wired together. Each owns its own state, and reaches a VM only by a request.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use super::archive::{ArchiveLink, Archivist};
use super::capacity::{DiskWatch, MemoryAdmission, StandbyBudget};
use super::commit::{CommitQueue, Committer};
use super::events::Outbox;
use super::metering::{HealthWatch, Meters, Sampler};
use super::net::{Ports, Tunnels};
use super::shared::Shared;
use super::storage::{DiskAccounts, Housekeeper};
use super::timers::Timers;
use crate::host::facts;
use crate::model::units::Idle;
use crate::model::{BackendChoice, Change, Name, Result, Status, VmId, VmState};
use crate::runtime::{MachineRequest, Runtimes};
use crate::store::MachineSpec;

/// An action that needs no approval wakes its VM within this time, and must not find it busy going on standby.
const REVIEW_AFTER_PIN: Duration = Duration::from_secs(2);

pub struct Services {
    pub shared: Arc<Shared>,
    pub runtimes: Arc<Runtimes>,
    pub committer: Arc<Committer>,
    pub timers: Arc<Timers>,
    pub memory: Arc<MemoryAdmission>,
    pub standby: Arc<StandbyBudget>,
    pub disk: Arc<DiskWatch>,
    pub housekeeper: Arc<Housekeeper>,
    pub archive: Arc<ArchiveLink>,
    pub archivist: Arc<Archivist>,
    pub meters: Arc<Meters>,
    pub sampler: Sampler,
    pub health: HealthWatch,
    pub disk_accounts: DiskAccounts,
    pub tunnels: Arc<Tunnels>,
    pub ports: Ports,
    pub outbox: Arc<Outbox>,
    pub restores_under_way: AtomicU32,
}

impl Services {
    pub fn new(shared: Arc<Shared>, runtimes: Runtimes) -> Self {
        let runtimes = Arc::new(runtimes);
        let timers = Arc::new(Timers::new(shared.clone()));
        let meters = Arc::new(Meters::new(shared.clone()));
        let housekeeper = Arc::new(Housekeeper::new(shared.clone(), meters.clone()));
        let standby = Arc::new(StandbyBudget::new(shared.clone(), meters.clone()));
        let archive = Arc::new(ArchiveLink::new(shared.clone()));
        let archivist = Arc::new(Archivist::new(shared.clone(), archive.clone()));
        let tunnels = Arc::new(Tunnels::new(shared.clone()));
        let outbox = Arc::new(Outbox::new(shared.reloadable.clone()));
        Self {
            committer: Arc::new(Committer {
                shared: shared.clone(),
                outbox: outbox.clone(),
                meters: meters.clone(),
                timers: timers.clone(),
                housekeeper: housekeeper.clone(),
                archivist: archivist.clone(),
                runtimes: runtimes.clone(),
                queue: CommitQueue::default(),
            }),
            memory: Arc::new(MemoryAdmission::new(shared.clone(), standby.clone())),
            disk: Arc::new(DiskWatch::new(shared.clone())),
            sampler: Sampler::new(shared.clone(), meters.clone()),
            health: HealthWatch::new(shared.clone()),
            disk_accounts: DiskAccounts::new(shared.clone()),
            ports: Ports::new(shared.clone(), tunnels.clone()),
            restores_under_way: AtomicU32::new(0),
            shared,
            runtimes,
            timers,
            standby,
            housekeeper,
            archive,
            archivist,
            meters,
            tunnels,
            outbox,
        }
    }

    /// The status of the host, with the totals of the namespaces that pass `is_counted`.
    pub fn status(&self, is_counted: impl Fn(&Name) -> bool) -> Status {
        let preferred = self.runtimes.preferred();
        let totals = self.housekeeper.totals().borrow().clone();
        let counted = || totals.namespaces.iter().filter(|(namespace, _)| is_counted(namespace));
        let host_memory_bytes = facts::memory().map_or(0, |memory| memory.total);
        Status {
            pid: std::process::id(),
            backend: preferred.map(|(backend, _)| backend),
            accelerator: preferred.map(|(_, accelerator)| accelerator),
            version: env!("CARGO_PKG_VERSION").into(),
            host: facts::host_name(),
            host_memory_bytes,
            stored_bytes: counted().map(|(_, totals)| totals.stored_bytes).sum(),
            logical_bytes: counted().map(|(_, totals)| totals.logical_bytes).sum(),
            warm_bytes: totals.warm_bytes,
            warm_budget_bytes: self.shared.settings().config.store.warm_budget.0,
            pool: *self.runtimes.pool_status().borrow(),
            standby: self.standby.status(host_memory_bytes, &is_counted),
            needs_repair: self.shared.store.health().is_err(),
            silent_nodes: Vec::new(),
        }
    }

    /// Suspends a VM's expiry for as long as `holder` gives a reason.
    pub fn pin(&self, id: &VmId, holder: &str, reason: Option<String>) {
        self.shared.registry.update(id, |transient| match reason {
            Some(reason) => transient.pins.insert(holder.into(), reason),
            None => transient.pins.remove(holder),
        });
        self.timers.reschedule(id);
        self.review_standby(id, REVIEW_AFTER_PIN);
    }

    /// Has the policy of `--idle auto` decide again about a sleeping VM, within `delay`.
    pub fn review_standby(&self, id: &VmId, delay: Duration) {
        let registry = &self.shared.registry;
        let is_concerned = registry.read(id, |entry| {
            let is_auto = entry.record.schedule.idle == Idle::Auto;
            entry.record.state() == VmState::Hibernated && (is_auto || entry.standby().is_some())
        });
        if is_concerned == Some(true) {
            let latest = self.shared.clock.now() + delay;
            registry.update_quietly(id, |transient| {
                let review_at = &mut transient.standby.review_at;
                *review_at = Some(review_at.map_or(latest, |planned| planned.min(latest)));
            });
            self.timers.reschedule(id);
        }
    }

    pub fn announce_status(&self) {
        self.shared.bus.publish(Change::Status(self.status(|_| true)));
    }

    /// Chooses a runtime for a guest that is about to boot, and fetches or builds what that needs.
    pub async fn prepare_machine(
        &self,
        choice: BackendChoice,
        request: &MachineRequest,
    ) -> Result<MachineSpec> {
        let progress = |line: &str| self.shared.bus.progress(None, line);
        let assumed = self.runtimes.preferred();
        let runtime = self.runtimes.for_new_machine(choice, &progress).await?;
        if self.runtimes.preferred() != assumed {
            self.announce_status();
        }
        runtime.prepare(request, &progress).await
    }
}
