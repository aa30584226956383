//! What clients can ask of the fleet. Each request is handed to the task that owns its VM.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;

use super::Fleet;
use super::driver::{self, Arrival, Driver, Sleep};
use crate::guest::{Guest, SpawnOptions};
use crate::host;
use crate::model::idle::WakeCause;
use crate::model::*;
use crate::store::archive::Access;

/// How long the end of an orchestrator waits for work under way. What is cut off, the next one undoes.
const DRAIN_PATIENCE: Duration = Duration::from_secs(60);

/// As many VMs as are woken or hibernated side by side for one request.
pub(super) fn width() -> usize {
    std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 8) * 2
}

impl Fleet {
    /// Runs `work` on the VM's task, after all earlier requests. It is finished even if the caller goes away.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        vm: &VmRef,
        work: impl for<'a> FnOnce(&'a mut Driver) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        let working = self.working.clone().try_read_owned().map_err(|_| driver::stopping())?;
        let (reply, answer) = oneshot::channel();
        let job = driver::job(move |driver| {
            Box::pin(async move {
                let result = work(driver).await;
                driver.set_phase(None);
                drop((reply.send(result), working));
            })
        });
        let _ = self.roster.lock().find(vm)?.jobs.send(job);
        answer.await.unwrap_or_else(|_| match self.roster.lock().find(vm) {
            Ok(_) => Err(Error::failed(format!("the request for {vm} was cut short")).hint("the same again")),
            Err(gone) => Err(gone),
        })
    }

    pub(super) fn arrival(&self, vm: &VmRef) -> Arrival {
        let roster = self.roster.lock();
        Arrival::now(roster.find(vm).is_ok_and(|entry| entry.phase == Some(VmState::Hibernating)))
    }

    async fn measured(&self, id: VmId) -> Result<Vm> {
        tokio::task::block_in_place(|| self.measure());
        self.vm(&id.into())
    }

    pub async fn create(self: &Arc<Self>, request: CreateRequest) -> Result<Vm> {
        let name = FullName { namespace: request.namespace.clone(), name: request.name.clone() };
        let fleet = self.clone();
        let created = host::finish(async move {
            let _working = fleet.working.try_read().map_err(|_| driver::stopping())?;
            driver::create(&fleet, request).await
        });
        self.measured(created.await.with_context(|| format!("cannot create {name}"))?).await
    }

    pub async fn hibernate(self: &Arc<Self>, vm: &VmRef, request: HibernateRequest) -> Result<Vm> {
        if request.archive {
            Access::read(&self.settings).with_context(|| format!("cannot archive {vm}"))?;
        }
        let how = Sleep { cold: request.cold, ..Sleep::default() };
        let asleep = self.call(vm, move |vm| Box::pin(vm.hibernate(how))).await?;
        if !request.archive {
            return Ok(asleep);
        }
        let (fleet, name) = (self.clone(), asleep.full_name());
        let moved = host::finish(async move { fleet.move_to_archive(&asleep.id).await }).await;
        self.housekeeping.reclaim().await;
        moved.map_err(|error| {
            error
                .context(format!("cannot archive {name}"))
                .safe(format!("{name} is whole on this host, and nothing was lost"))
        })
    }

    pub async fn restore(&self, vm: &VmRef, request: RestoreRequest) -> Result<Restore> {
        let arrival = self.arrival(vm);
        match request.snapshot {
            Some(snapshot) => self.call(vm, move |vm| Box::pin(vm.roll_back(snapshot, arrival))).await,
            None => self.call(vm, move |vm| Box::pin(vm.restore(arrival))).await,
        }
    }

    /// The way into a VM, which is woken if it sleeps.
    pub async fn guest(&self, vm: &VmRef) -> Result<Guest> {
        let arrival = self.arrival(vm);
        self.call(vm, move |vm| Box::pin(vm.wake_for_work(arrival))).await
    }

    pub(super) async fn guest_for_connection(&self, vm: &VmRef) -> Result<Guest> {
        let arrival = self.arrival(vm).by(WakeCause::Connection);
        self.call(vm, move |vm| Box::pin(vm.wake_for_work(arrival))).await
    }

    /// Starts a command, waking the VM if it sleeps. It is started on the VM's task, so no hibernation slips in between.
    pub async fn spawn(&self, vm: &VmRef, spec: CommandSpec, options: SpawnOptions) -> Result<Command> {
        let (arrival, name) = (self.arrival(vm), vm.to_string());
        self.call(vm, move |vm| {
            Box::pin(async move {
                let guest = match spec.force {
                    true => vm.wake_despite_checks(arrival).await?,
                    false => vm.wake_for_work(arrival).await?,
                };
                guest.spawn(&spec, options).await.with_context(|| format!("cannot run a command in {name}"))
            })
        })
        .await
    }

    /// The way into a VM that runs. It waits behind no other request.
    pub fn running_guest(&self, vm: &VmRef) -> Result<Guest> {
        let roster = self.roster.lock();
        roster.find(vm)?.guest.clone().ok_or_else(|| Error::conflict(format!("{vm} is not running")))
    }

    pub async fn snapshot(&self, vm: &VmRef, cause: Cause) -> Result<Snapshot> {
        self.call(vm, move |vm| Box::pin(vm.snapshot(cause))).await
    }

    pub async fn fork(self: &Arc<Self>, vm: &VmRef, request: ForkRequest) -> Result<Vec<Vm>> {
        let (fleet, vm) = (self.clone(), vm.clone());
        let forked = host::finish(async move {
            let asleep = request.hibernated;
            if let Some(count) = request.count.filter(|&count| !asleep && count <= MAX_FORKS_AT_ONCE) {
                let size = fleet.roster.lock().find(&vm)?.record.hardware.memory_bytes;
                fleet
                    .check_room_for_forks(count, size)
                    .with_context(|| format!("cannot fork {vm} {count} ways"))?;
            }
            let children = fleet.call(&vm, move |vm| Box::pin(vm.fork(request))).await?;
            let wakes = stream::iter(children.clone().into_iter().filter(|_| !asleep)).map(|child| {
                let fleet = fleet.clone();
                async move { fleet.restore(&child.into(), RestoreRequest::default()).await.err() }
            });
            let failures: Vec<Error> = wakes.buffered(width()).filter_map(std::future::ready).collect().await;
            if let Some(first) = failures.first() {
                let safe = format!(
                    "all {} forks of {vm} were made; {} of them are still asleep",
                    children.len(),
                    failures.len()
                );
                return Err(first.clone().safe(safe));
            }
            tokio::task::block_in_place(|| fleet.measure());
            children.into_iter().map(|child| fleet.vm(&child.into())).collect()
        });
        forked.await
    }

    pub async fn reboot(&self, vm: &VmRef, request: RebootRequest) -> Result<Vm> {
        self.measured(self.call(vm, move |vm| Box::pin(vm.reboot(request))).await?).await
    }

    pub async fn retain(&self, vm: &VmRef, request: RetainRequest) -> Result<Vm> {
        self.call(vm, move |vm| Box::pin(async move { vm.retain(request) })).await
    }

    pub async fn set(&self, vm: &VmRef, request: SetRequest) -> Result<Vm> {
        self.call(vm, move |vm| Box::pin(vm.set(request))).await
    }

    /// Egress is cut at once, however many requests the rest has to wait behind.
    pub async fn hold(self: &Arc<Self>, vm: &VmRef) -> Result<Vm> {
        let (fleet, vm, egress) = (self.clone(), vm.clone(), self.roster.lock().find(vm)?.egress.clone());
        host::finish(async move { egress.shut_during(fleet.call(&vm, |vm| Box::pin(vm.hold()))).await }).await
    }

    pub async fn release(&self, vm: &VmRef) -> Result<Vm> {
        self.call(&self.or_removed(vm, |_| true), |vm| Box::pin(async { vm.release() })).await
    }

    pub async fn remove(&self, vm: &VmRef, request: RemoveRequest) -> Result<Vm> {
        let vm = if request.purge { self.or_removed(vm, |_| true) } else { vm.clone() };
        let removed = self.call(&vm, move |vm| Box::pin(vm.remove(request.purge))).await?;
        if request.purge {
            self.housekeeping.reclaim().await;
        }
        Ok(removed)
    }

    pub async fn recover(&self, vm: &VmRef, request: RecoverRequest) -> Result<Vm> {
        let vm = self.or_removed(vm, |state| state == VmState::Expired);
        self.call(&vm, move |vm| Box::pin(async move { vm.recover(request.name) })).await
    }

    /// The VM that last had the name before it was removed, unless its present holder `fits`.
    fn or_removed(&self, vm: &VmRef, fits: impl Fn(VmState) -> bool) -> VmRef {
        let roster = self.roster.lock();
        match vm {
            VmRef::Name(name) if !roster.find(vm).is_ok_and(|entry| fits(entry.record.state)) => {
                roster.last_removed(name).map_or(vm.clone(), |entry| entry.record.id.clone().into())
            }
            _ => vm.clone(),
        }
    }

    /// Suspends a VM's expiry for as long as `holder` gives a reason.
    pub fn pin(&self, id: &VmId, holder: &str, reason: Option<String>) {
        let mut roster = self.roster.lock();
        let Some(entry) = roster.entries.get_mut(id) else { return };
        match reason {
            Some(reason) => entry.pins.insert(holder.into(), reason),
            None => entry.pins.remove(holder),
        };
        // An empty job makes the VM's task look at its deadline again.
        let _ = entry.jobs.send(driver::job(|_| Box::pin(async {})));
        self.announce(&mut roster, id);
    }

    /// Hibernates every VM, and lets none start again. If one cannot sleep, all goes on as before.
    pub async fn stop(&self) -> Result<Vec<Vm>> {
        self.stopping.store(true, Ordering::SeqCst);
        let awake: Vec<VmId> = {
            let roster = self.roster.lock();
            let awake = roster
                .entries
                .values()
                .filter(|it| it.phase.is_some() || it.record.state == VmState::Running);
            awake.map(|entry| entry.record.id.clone()).collect()
        };
        let sleeps = stream::iter(awake)
            .map(async |id| self.call(&id.into(), |vm| Box::pin(vm.hibernate_if_running())).await);
        let results: Vec<Result<Option<Vm>>> = sleeps.buffer_unordered(width()).collect().await;
        let results = results
            .into_iter()
            .filter(|it| !it.as_ref().is_err_and(|error| error.kind == ErrorKind::NotFound));
        let hibernated = results.filter_map(Result::transpose).collect::<Result<Vec<Vm>>>();
        hibernated.inspect_err(|_| self.stopping.store(false, Ordering::SeqCst)).context("cannot stop")
    }

    /// Lets work under way finish, and takes no more. VMs run on.
    pub async fn drain(&self) {
        // The guard is never given back: the process is about to end.
        std::mem::forget(tokio::time::timeout(DRAIN_PATIENCE, self.working.clone().write_owned()).await);
        tokio::task::block_in_place(|| self.save_meters());
        self.runtimes.close().await;
    }
}
