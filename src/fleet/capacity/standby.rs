//! Keeps the standby processes within their budget, and ends them when their memory is needed.
//!
//! A standby process is a cache, so it is ended from here without waiting for its VM's actor. The actor sees
//! the process exit, and clears up after it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;

use crate::fleet::metering::Meters;
use crate::fleet::registry::{Entry, StandbyProcess};
use crate::fleet::shared::Shared;
use crate::host::facts;
use crate::model::standby::{self, StandbyVm};
use crate::model::units::Size;
use crate::model::{Error, Name, Result, StandbyStatus, VmId};
use crate::runtime::Process;

/// A process counts against the budget only once it is loaded, so this bounds how far loads can overshoot it.
const LOADS_AT_ONCE: usize = 2;

pub struct StandbyBudget {
    shared: Arc<Shared>,
    meters: Arc<Meters>,
    /// Held from the moment at which a process is found to fit until it is listed.
    admitting: Mutex<()>,
    changed: Notify,
    loads: Semaphore,
}

impl StandbyBudget {
    pub fn new(shared: Arc<Shared>, meters: Arc<Meters>) -> Self {
        Self {
            shared,
            meters,
            admitting: Mutex::default(),
            changed: Notify::new(),
            loads: Semaphore::new(LOADS_AT_ONCE),
        }
    }

    /// The processes of the namespaces that pass `is_counted`.
    pub fn status(&self, host_bytes: u64, is_counted: impl Fn(&Name) -> bool) -> StandbyStatus {
        let registry = &self.shared.registry;
        let all = registry.collect_on_standby(|entry, standby| (entry.record.clone(), standby.memory_bytes));
        let counted = || all.iter().filter(|(record, _)| is_counted(&record.namespace));
        StandbyStatus {
            processes: counted().count() as u32,
            memory_bytes: counted().map(|(_, memory_bytes)| memory_bytes).sum(),
            budget_bytes: self.shared.settings().config.memory.standby_budget_bytes(host_bytes),
        }
    }

    /// Resolves when a process has come or gone.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// The VMs on standby, but for `except`.
    pub fn vms(&self, except: Option<&VmId>) -> Vec<StandbyVm> {
        let describe = |entry: &Entry, standby: &StandbyProcess| StandbyVm {
            id: entry.record.id.clone(),
            wanted_by: standby.wanted_by,
            since: standby.since,
            memory_bytes: standby.memory_bytes,
        };
        let mut vms = self.shared.registry.collect_on_standby(describe);
        vms.retain(|vm| Some(&vm.id) != except);
        vms
    }

    fn budget_bytes(&self) -> Result<u64> {
        Ok(self.shared.settings().config.memory.standby_budget_bytes(facts::memory()?.total))
    }

    /// Gives up once the VM is `called`, so that a wake never waits for the loads of other VMs.
    pub async fn wait_for_turn_to_load(&self, called: &CancellationToken) -> Result<SemaphorePermit<'_>> {
        tokio::select! {
            biased;
            Ok(turn) = self.loads.acquire() => Ok(turn),
            () = called.cancelled() => Err(Error::conflict("it was called while other VMs were being loaded")),
        }
    }

    /// Fails if not even one more process like the smallest, and of at least `least_bytes`, would fit, so
    /// that none is started in vain.
    pub fn check_room(&self, least_bytes: u64) -> Result<()> {
        let budget = self.budget_bytes()?;
        let vms = self.vms(None);
        let smallest = vms.iter().map(|vm| vm.memory_bytes).min().unwrap_or(0).max(least_bytes);
        standby::make_room(vms, smallest, budget).map(drop).ok_or_else(|| budget_is_full(budget))
    }

    /// Lists a VM's process, and ends those that give way to it.
    pub async fn admit(&self, id: &VmId, process: StandbyProcess) -> Result<()> {
        let budget = self.budget_bytes()?;
        let displaced = {
            let _admitting = self.admitting.lock();
            let giving_way = standby::make_room(self.vms(None), process.memory_bytes, budget);
            let giving_way = giving_way.ok_or_else(|| budget_is_full(budget))?;
            let displaced = self.unlist_all(giving_way, &budget_is_full(budget).message);
            self.shared.registry.update(id, |transient| {
                transient.standby.process = Some(process);
                transient.standby.obstacle = None;
            });
            displaced
        };
        self.note_change(id);
        kill_all(displaced).await;
        Ok(())
    }

    /// Takes a VM's process off the list, and gives it to the caller unless somebody else got it first.
    /// `obstacle` is what the VM shows from now on as the reason why it is not on standby.
    pub fn unlist(&self, id: &VmId, obstacle: Option<&str>) -> Option<Process> {
        let unlisted = self.shared.registry.update_quietly(id, |transient| {
            let unlisted = transient.standby.process.take()?;
            transient.standby.obstacle = obstacle.map(String::from);
            Some(unlisted)
        })??;
        self.shared.registry.announce(id);
        self.note_change(id);
        Some(unlisted.process)
    }

    fn unlist_all(&self, vms: Vec<StandbyVm>, obstacle: &str) -> Vec<Process> {
        vms.iter().filter_map(|vm| self.unlist(&vm.id, Some(obstacle))).collect()
    }

    fn note_change(&self, id: &VmId) {
        self.meters.observe(id, None);
        self.changed.notify_one();
    }

    /// Ends processes until `bytes` of the host's memory are free or none is left, and says whether any ended.
    /// The process of `except` is spared.
    pub async fn free_memory(&self, bytes: u64, except: Option<&VmId>) -> bool {
        let chosen = standby::choose_to_end(self.vms(except), bytes);
        let processes = self.unlist_all(chosen, "the host needed the memory");
        let has_freed_some = !processes.is_empty();
        kill_all(processes).await;
        has_freed_some
    }

    /// Ends the processes that a lowered budget has no room for.
    pub async fn enforce(self: Arc<Self>) {
        let Ok(budget) = self.budget_bytes() else { return };
        let vms = self.vms(None);
        let excess = standby::total_bytes(&vms).saturating_sub(budget);
        kill_all(self.unlist_all(standby::choose_to_end(vms, excess), &budget_is_full(budget).message)).await;
    }

    /// No later orchestrator would use the processes, so they end with this one.
    pub async fn end_all(&self) {
        kill_all(self.unlist_all(self.vms(None), "the orchestrator is stopping")).await;
    }
}

async fn kill_all(processes: Vec<Process>) {
    futures_util::future::join_all(processes.iter().map(Process::kill)).await;
}

fn budget_is_full(budget: u64) -> Error {
    Error::exhausted(format!("the standby budget of {} has no room for it", Size(budget)))
}
