//! The orchestrator's core: every VM of one home.
//!
//! [`Fleet`] is all that the rest of Torpor sees, and it only passes requests on. The modules below import
//! each other in this order and never the other way:
//!
//! 1. `workflows`: work that spans several requests or VMs.
//! 2. `vm`: the actor that owns a VM, and its operations.
//! 3. `services` and `commit`, which wire together the services that own their own state: `timers`,
//!    `capacity`, `storage`, `archive`, `metering` and `net`.
//! 4. `shared`, with what they all use: the `registry` of VMs, the `request` router, `events` and the `clock`.
//!
//! A change becomes true when the catalog commits it. Before that, all that a crash can leave is a stray
//! process or file, which the next orchestrator removes.

mod archive;
mod capacity;
mod clock;
mod commit;
mod credentials;
mod events;
mod idle;
mod lease;
mod lifetime;
mod metering;
mod net;
mod per_vm;
mod record;
mod registry;
mod request;
mod services;
mod shared;
mod storage;
#[cfg(test)]
mod tests;
mod timers;
mod vm;
mod workflows;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

pub use archive::{ActionRecords, ArrivingActions};
pub use credentials::Fingerprints;
pub use events::{Bus, History, Message, Subscription};
use futures_util::Stream;
pub use idle::KeepAwake;
pub use net::{EgressGrant, Granted, GuestReply, GuestRequest, Tunnels, review};
pub use request::Connection;
use request::{Arrival, Connect, Outcome, Request, Sleep};
use services::Services;
use shared::Shared;
use tokio::task::block_in_place;
pub use workflows::forks::Sealed;
#[cfg(feature = "kubernetes")]
pub use workflows::handover::{Availability, Handover, Offer, WakeNeeds};
use workflows::shutdown::Shutdown;
pub use workflows::ssh::SshSession;
use workflows::workspace::WorkspaceCapturer;
pub use workflows::workspace::{ChangedPath, Workspace, WorkspaceChanges};
use workflows::{
    adopt, commands, commit_image, console, create, fence, forks, inspect, monitor, race, remove_image,
    sleep_verbs, ssh, startup,
};

use crate::guest::{Files, Guest, Secret, SpawnOptions};
use crate::host::settings::{Reloadable, Settings};
use crate::host::{self, files};
use crate::image;
use crate::model::idle::WakeCause;
use crate::model::retention::Moment;
use crate::model::*;
use crate::runtime::Runtimes;
use crate::store::archive::Access;
use crate::store::{Part, Store, Transaction};

/// How far back a VM's ancestors are followed.
const MOST_ANCESTORS: usize = 64;

pub struct Fleet {
    pub store: Arc<Store>,
    pub bus: Arc<Bus>,
    pub history: Arc<History>,
    shared: Arc<Shared>,
    services: Arc<Services>,
    shutdown: Arc<Shutdown>,
    workspaces: WorkspaceCapturer,
}

impl Fleet {
    // The fleet's own life.

    /// The caller holds the home's lock. Nothing that nobody asked for happens until `start`.
    pub async fn open(settings: Settings, bus: Arc<Bus>) -> Result<Arc<Self>> {
        let store = Arc::new(Store::open(&settings.home)?);
        let settings = Arc::new(Reloadable::from(settings));
        let runtimes = Runtimes::installed(settings.clone(), store.clone());
        Self::open_with(settings, store, bus, runtimes).await
    }

    async fn open_with(
        settings: Arc<Reloadable>,
        store: Arc<Store>,
        bus: Arc<Bus>,
        runtimes: Runtimes,
    ) -> Result<Arc<Self>> {
        let (shared, new_inboxes) = Shared::open(settings, store.clone(), bus.clone())?;
        let shared = Arc::new(shared);
        let services = Arc::new(Services::new(shared.clone(), runtimes));
        sleep_verbs::offer(&services);
        tokio::spawn(shared.history.clone().write_forever());
        tokio::spawn(vm::start_actors(services.clone(), new_inboxes));
        startup::open(&services).await?;
        if store.health().is_ok() {
            // A guest may hold one from a release that kept no fingerprints.
            shared.handed_out.remember(&credentials::read_files(&shared.settings()).await);
        }
        Ok(Arc::new(Self {
            shutdown: Arc::new(Shutdown::new(services.clone())),
            workspaces: WorkspaceCapturer::new(services.clone()),
            store,
            bus,
            history: shared.history.clone(),
            shared,
            services,
        }))
    }

    /// Starts the timers and the background work, unless the catalog is behind the store.
    pub fn start(&self) {
        if self.store.health().is_err() {
            return;
        }
        let services = &self.services;
        self.shutdown.wake_owed();
        self.shared.lifetime.start();
        services.runtimes.start();
        services.committer.fill_pool();
        tokio::spawn(services.timers.clone().run());
        tokio::spawn(services.disk.clone().run());
        tokio::spawn(services.housekeeper.clone().run());
        tokio::spawn(services.archivist.clone().run());
        tokio::spawn(fence::run(services.clone()));
        tokio::spawn(monitor::sample_forever(services.clone()));
        tokio::spawn(monitor::announce_status_forever(services.clone()));
        tokio::spawn(startup::clear_leftovers(services.clone()));
    }

    /// The settings as they are now. A reload does not change the copy that is returned.
    pub fn settings(&self) -> Arc<Settings> {
        self.shared.settings()
    }

    /// Cuts the connections that are no longer allowed, and has every deadline worked out again.
    pub fn reconfigure(&self, settings: Settings) {
        let former = self.settings();
        if !self.shared.reloadable.replace(settings) {
            return;
        }
        let services = &self.services;
        services.tunnels.rules_changed();
        services.timers.reschedule_all();
        services.housekeeper.ask();
        services.archivist.reconsider_all();
        services.committer.fill_pool();
        tokio::spawn(services.standby.clone().enforce());
        for idle in self.shared.registry.collect_running(|_, running| Some(running.idle.clone())) {
            idle.reconsider();
        }
        services.announce_status();
        self.shared.registry.announce_settings(&former);
    }

    /// Hibernates every VM, and lets none start again. If one cannot sleep, all goes on as before.
    pub async fn stop(&self) -> Result<Vec<Vm>> {
        self.shutdown.stop().await
    }

    /// As `stop`, and the next orchestrator wakes the VMs that were awake.
    pub async fn suspend(&self) -> Result<Vec<Vm>> {
        self.shutdown.suspend().await
    }

    /// Lets the work under way finish, and takes no more. VMs run on.
    pub async fn drain(&self) {
        self.shared.lifetime.drain().await;
        if self.shared.lifetime.has_started() {
            self.services.standby.end_all().await;
            block_in_place(|| self.services.meters.save());
            self.services.runtimes.close().await;
        }
    }

    /// While this is true, a refusal says nothing about the VM that was asked for.
    pub fn is_stopping(&self) -> bool {
        self.shared.lifetime.is_stopping()
    }

    pub fn moment(&self) -> Moment {
        self.shared.clock.now()
    }

    // Looking.

    /// Brings the measured figures up to date for a client that is about to read them: those of one VM, or of all.
    pub async fn refresh(&self, only: Option<&VmRef>) {
        monitor::follow_date(&self.shared);
        self.services.housekeeper.settle().await;
        match only.map(|vm| self.id(vm)) {
            Some(Ok(id)) if self.shared.registry.running(&id).is_some() => {
                block_in_place(|| self.services.sampler.measure(&id));
            }
            Some(_) => {}
            None => drop(block_in_place(|| self.services.sampler.measure_all(true))),
        }
    }

    pub fn status(&self) -> Status {
        self.services.status(|_| true)
    }

    /// The status as it would be if only some namespaces existed.
    pub fn status_within(&self, is_seen: impl Fn(&Name) -> bool) -> Status {
        let namespaces = self.store.namespaces().into_iter().filter(&is_seen);
        let manifests: HashSet<_> =
            namespaces.flat_map(|name| self.shared.registry.manifests(&name).into_keys()).collect();
        let warm = manifests.iter().filter_map(|manifest| self.store.warm.find(manifest));
        let warm_files = warm.flat_map(|warm| Part::ALL.iter().map(move |&part| warm.path(part)));
        let warm_bytes = warm_files.map(|file| files::allocated_bytes(&file)).sum();
        Status { warm_bytes, pool: PoolStatus::default(), ..self.services.status(is_seen) }
    }

    pub fn vm(&self, vm: &VmRef) -> Result<Vm> {
        self.shared.registry.vm(vm)
    }

    /// As `vm`, with fresh figures and all that only the description of a single VM holds.
    pub async fn describe(&self, vm: &VmRef) -> Result<Vm> {
        self.refresh(Some(vm)).await;
        inspect::describe(&self.services, vm).await
    }

    /// Has every running guest report its health now.
    pub async fn refresh_health(&self) {
        self.services.health.refresh_all().await;
    }

    /// The id that `name` abbreviates, among the VMs of the namespaces that pass `is_seen`.
    pub fn expand_id(
        &self,
        name: &FullName,
        intent: Intent,
        is_seen: impl Fn(&Name) -> bool,
    ) -> Result<Option<VmId>> {
        let matches =
            self.shared.registry.abbreviated_by(name, intent).into_iter().filter(|vm| is_seen(&vm.namespace));
        only_match(name.name.as_str(), "VM", matches.map(|vm| vm.id.clone()).collect())
    }

    pub async fn processes(&self, vm: &VmRef) -> Result<Vec<GuestProcess>> {
        inspect::processes(&self.shared, vm).await
    }

    pub async fn kill(&self, vm: &VmRef, request: &KillRequest) -> Result<()> {
        inspect::kill(&self.shared, vm, request).await
    }

    pub async fn disk(&self) -> Result<DiskReport> {
        let services = self.services.clone();
        host::blocking(move || services.disk_accounts.report()).await
    }

    /// Tells the log, the clients and the timeline of something that an operator should know.
    pub fn warn(&self, id: Option<&VmId>, message: String) {
        self.shared.warn(id, message);
    }

    /// By namespace and name, and then the removed ones. Each is read as it is reached, so the list is
    /// never in memory whole.
    pub fn vms(&self, include_removed: bool) -> impl Iterator<Item = Vm> + Send + use<> {
        let listed = self.views(self.shared.registry.ids(include_removed));
        listed.filter(move |vm| include_removed || vm.state != VmState::Removed)
    }

    fn views(&self, ids: Vec<VmId>) -> impl Iterator<Item = Vm> + Send + use<> {
        let shared = self.shared.clone();
        ids.into_iter().filter_map(move |id| shared.registry.vm(&id.into()).ok())
    }

    /// Oldest first.
    pub fn snapshots_of(&self, vm: &VmRef) -> Result<Vec<Snapshot>> {
        self.shared.registry.snapshots(vm)
    }

    /// The snapshots of all VMs but the removed ones, oldest first.
    pub fn snapshots(&self) -> impl Iterator<Item = Snapshot> + Send + use<> {
        let shared = self.shared.clone();
        let ids = shared.registry.snapshot_ids();
        ids.into_iter().filter_map(move |(vm, id)| shared.registry.snapshot(&vm, &id).ok())
    }

    pub fn usage(&self, is_seen: impl Fn(&Name) -> bool) -> UsageReport {
        block_in_place(|| self.services.meters.report(is_seen))
    }

    pub fn console_log(&self, vm: &VmRef) -> Result<String> {
        Ok(console::read(&self.shared, &self.id(vm)?))
    }

    pub fn follow_console(&self, vm: &VmRef) -> Result<impl Stream<Item = Vec<u8>> + use<>> {
        Ok(console::follow(self.shared.clone(), self.id(vm)?))
    }

    /// The connections that guests open.
    pub fn tunnels(&self) -> &Tunnels {
        &self.services.tunnels
    }

    // Verbs. Each is finished even if its caller goes away.

    fn id(&self, vm: &VmRef) -> Result<VmId> {
        Ok(self.shared.registry.find(vm)?.id.clone())
    }

    async fn ask<T: TryFrom<Outcome, Error = Error>>(&self, vm: &VmRef, request: Request) -> Result<T> {
        self.shared.ask(&self.id(vm)?, request).await
    }

    fn measured(&self, id: VmId) -> Result<Vm> {
        block_in_place(|| self.services.sampler.measure(&id));
        self.vm(&id.into())
    }

    pub async fn create(&self, request: CreateRequest) -> Result<Vm> {
        let name = FullName { namespace: request.namespace.clone(), name: request.name.clone() };
        let services = self.services.clone();
        let created = host::finish(async move { create::create(&services, request).await }).await;
        self.measured(created.with_context(|| format!("cannot create {name}"))?)
    }

    pub async fn hibernate(&self, vm: &VmRef, request: HibernateRequest) -> Result<Vm> {
        if request.standby && (request.cold || request.archive) {
            return Err(Error::invalid(
                "a VM on standby needs its warm copy, so it cannot be cold or archived too",
            )
            .safe("nothing was changed"));
        }
        if request.archive {
            Access::read(&self.settings()).with_context(|| format!("cannot archive {vm}"))?;
        }
        let how = Sleep { cold: request.cold, standby: request.standby, ..Sleep::default() };
        let asleep: Vm = self.ask(vm, Request::Hibernate(how)).await?;
        if !request.archive {
            return Ok(asleep);
        }
        let (archivist, id, name) = (self.services.archivist.clone(), asleep.id.clone(), asleep.full_name());
        let moved = host::finish(async move { archivist.move_vm(&id).await }).await;
        let moved = moved.and_then(|()| self.vm(&asleep.id.into()));
        self.services.housekeeper.reclaim().await;
        moved.map_err(|error| {
            error
                .context(format!("cannot archive {name}"))
                .safe(format!("{name} is whole on this host, and nothing was lost"))
        })
    }

    pub async fn restore(&self, vm: &VmRef, request: RestoreRequest) -> Result<Restore> {
        let arrival = Arrival::now(WakeCause::Request);
        match request.snapshot {
            Some(snapshot) => self.ask(vm, Request::RollBack(snapshot, arrival)).await,
            None => self.ask(vm, Request::Wake(arrival)).await,
        }
    }

    pub async fn recheck(&self, vm: &VmRef) -> Result<Restore> {
        self.ask(vm, Request::Recheck(Arrival::now(WakeCause::Request))).await
    }

    pub async fn unblock(&self, vm: &VmRef) -> Result<Vm> {
        self.ask(vm, Request::Unblock).await
    }

    pub async fn snapshot(&self, vm: &VmRef, cause: Cause) -> Result<Snapshot> {
        self.ask(vm, Request::Snapshot(cause)).await
    }

    pub async fn fork(
        &self,
        vm: &VmRef,
        request: ForkRequest,
    ) -> Result<impl Iterator<Item = Vm> + Send + use<>> {
        let (services, vm) = (self.services.clone(), vm.clone());
        Ok(self.views(host::finish(async move { forks::fork(&services, &vm, request).await }).await?))
    }

    pub async fn race(&self, vm: &VmRef, request: RaceRequest) -> Result<Race> {
        race::race(&self.shared, vm, request).await
    }

    pub async fn reboot(&self, vm: &VmRef, request: RebootRequest) -> Result<Vm> {
        self.measured(self.ask::<Vm>(vm, Request::Reboot(request)).await?.id)
    }

    pub async fn commit_image(&self, vm: &VmRef, request: CommitRequest) -> Result<ImageInfo> {
        let services = self.services.clone();
        let vm = vm.clone();
        host::finish(async move { commit_image::commit(&services, &vm, request).await }).await
    }

    pub async fn retain(&self, vm: &VmRef, request: RetainRequest) -> Result<Vm> {
        self.ask(vm, Request::Retain(request)).await
    }

    pub async fn set(&self, vm: &VmRef, request: SetRequest) -> Result<Vm> {
        self.ask(vm, Request::Set(Box::new(request))).await
    }

    /// Reads something from the terms of each VM that has some. It is far cheaper than listing the VMs.
    pub fn collect_runner_terms<T>(&self, read: impl Fn(&RunnerTerms) -> T) -> Vec<(VmId, T)> {
        self.shared.registry.collect(|entry| {
            let terms = entry.record.runner.as_ref().filter(|_| entry.record.state() != VmState::Removed)?;
            Some((entry.record.id.clone(), read(terms)))
        })
    }

    pub async fn set_runner_terms(&self, id: &VmId, terms: RunnerTerms) -> Result<()> {
        self.shared.send(id, Request::SetRunnerTerms(Box::new(terms))).await.map(drop)
    }

    pub async fn rename(&self, vm: &VmRef, request: RenameRequest) -> Result<Vm> {
        let renamed: Vm = self.ask(vm, Request::Rename(request.name)).await?;
        self.shared.registry.announce_forks_of(&renamed.id);
        Ok(renamed)
    }

    /// Egress is cut at once, before the operation under way has reached a safe point.
    pub async fn hold(&self, vm: &VmRef) -> Result<Vm> {
        let (shared, id) = (self.shared.clone(), self.id(vm)?);
        let egress = self.services.tunnels.egress(&id);
        host::finish(async move { egress.shut_during(shared.ask(&id, Request::Hold)).await }).await
    }

    pub async fn release(&self, vm: &VmRef) -> Result<Vm> {
        self.shared.ask(&self.shared.registry.find_or_removed(vm, |_| true)?, Request::Release).await
    }

    pub async fn remove(&self, vm: &VmRef, request: RemoveRequest) -> Result<Vm> {
        if !request.purge {
            return self.ask(vm, Request::Remove).await;
        }
        let purged = self.purge(vm).await?;
        self.services.housekeeper.reclaim().await;
        Ok(purged)
    }

    /// Purges the VMs side by side, so that they share their commits. The outcomes are in the order given.
    pub async fn purge_all(&self, vms: &[VmRef]) -> Vec<Result<Vm>> {
        let outcomes = futures_util::future::join_all(vms.iter().map(|vm| self.purge(vm))).await;
        self.services.housekeeper.reclaim().await;
        outcomes
    }

    async fn purge(&self, vm: &VmRef) -> Result<Vm> {
        self.shared.ask(&self.shared.registry.find_or_removed(vm, |_| true)?, Request::Purge).await
    }

    pub async fn recover(&self, vm: &VmRef, request: RecoverRequest) -> Result<Vm> {
        let id = self.shared.registry.find_or_removed(vm, |record| record.state() == VmState::Expired)?;
        self.shared.ask(&id, Request::Recover(request.name)).await
    }

    pub async fn spawn(&self, vm: &VmRef, spec: CommandSpec, options: SpawnOptions) -> Result<Command> {
        let (shared, vm) = (self.shared.clone(), vm.clone());
        host::finish(async move { commands::spawn(&shared, &vm, &spec, options).await }).await
    }

    pub async fn commands(&self, vm: &VmRef) -> Result<Vec<CommandEntry>> {
        commands::list(&self.shared, vm).await
    }

    pub async fn attach(&self, vm: &VmRef, command: u64) -> Result<Command> {
        commands::attach(&self.shared, vm, command).await
    }

    /// The session with a VM's guest. It wakes the VM if it sleeps.
    pub async fn connect(&self, id: &VmId, cause: WakeCause) -> Result<Connection> {
        self.shared.ask(id, Request::Connect(Connect::waking(cause))).await
    }

    pub fn remove_image(&self, image: &FullName) -> Result<RemovedImage> {
        block_in_place(|| remove_image::remove(&self.settings(), image, self.vms(true), self.snapshots()))
    }

    pub async fn open_ssh(&self, vm: &VmRef, request: &SshRequest) -> Result<SshSession> {
        ssh::open(&self.shared, vm, request).await
    }

    pub async fn prune(&self, request: PruneRequest) -> Result<PruneReport> {
        let services = self.services.clone();
        host::finish(async move { storage::prune(&services.shared, &services.housekeeper, request).await })
            .await
    }

    pub async fn verify(&self) -> Result<VerifyReport> {
        let in_archive = self.services.archive.verify().await;
        let shared = self.shared.clone();
        let mut report = host::blocking(move || storage::verify(&shared)).await?;
        report.problems.splice(..0, in_archive);
        report.ok = report.problems.iter().all(|problem| problem.repaired);
        Ok(report)
    }

    pub async fn archived(&self) -> Result<Vec<ArchivedVm>> {
        adopt::list(&self.services).await
    }

    pub async fn adopt(&self, request: AdoptRequest) -> Result<Vm> {
        let (services, vm) = (self.services.clone(), request.vm.parse::<VmRef>()?);
        let context = format!("cannot adopt {vm}");
        host::finish(async move { adopt::adopt(&services, &vm, request).await }).await.context(&context)
    }

    #[cfg(feature = "kubernetes")]
    pub fn handover(&self) -> Handover {
        Handover::new(self.services.clone())
    }

    // What the gate needs.

    pub fn carry_actions_with(&self, actions: Arc<dyn ActionRecords>) {
        self.services.archive.actions.get_or_init(|| actions);
    }

    /// Has the VM's entry in the archive, if it keeps one, brought up to date soon.
    pub fn note_changed_actions(&self, id: &VmId) {
        self.services.archivist.note_changes([id.clone()]);
    }

    /// If the VM has failover, waits until a host that took it over would learn of all its actions.
    pub async fn mirror_actions(&self, id: &VmId) -> Result<()> {
        if !self.shared.registry.record(id)?.failover {
            return Ok(());
        }
        let (archivist, id) = (self.services.archivist.clone(), id.clone());
        host::finish(async move { archivist.mirror_now(&id).await })
            .await
            .context("cannot record it in the archive")
    }

    /// Returns the VM's epoch, which a rollback or a reboot ends.
    pub fn check_can_act(&self, id: &VmId) -> Result<u64> {
        let record = self.shared.registry.record(id)?;
        let name = record.full_name();
        if record.schedule.held {
            return Err(Error::conflict(format!("{name} is held, and runs no action"))
                .hint(format!("torpor release {name}")));
        }
        // A sealed fork has the memory of an agent that may be in the middle of a request of its own.
        if record.is_sealed() {
            return Err(Error::conflict(format!("{name} is a dry run's fork, and runs no action")));
        }
        match record.state() {
            VmState::Running | VmState::Hibernated => Ok(record.epoch),
            state => Err(Error::conflict(format!("{name} is {state}")).hint(format!("torpor show {name}"))),
        }
    }

    /// The VM's epoch, whether or not it can act now.
    pub fn epoch(&self, id: &VmId) -> Result<u64> {
        Ok(self.shared.registry.record(id)?.epoch)
    }

    /// Whether the VM is missing only because its record cannot be read until a repair.
    pub fn is_unreadable(&self, id: &VmId) -> bool {
        self.shared.is_unreadable(id)
    }

    /// A VM and its ancestors, as far back as they are known.
    pub fn lineage(&self, id: &VmId) -> Vec<VmId> {
        let parent = |id: &VmId| Some(self.shared.registry.record(id).ok()?.parent.clone()?.0);
        std::iter::successors(Some(id.clone()), parent).take(MOST_ANCESTORS).collect()
    }

    /// Wakes the VM if it sleeps. The session ends before the epoch does.
    pub async fn guest_in_epoch(&self, id: &VmId, epoch: u64) -> Result<Guest> {
        let connect = Connect { epoch: Some(epoch), ..Connect::waking(WakeCause::Command) };
        Ok(self.shared.ask::<Connection>(id, Request::Connect(connect)).await?.guest)
    }

    /// Wakes nothing. An error of the kind `Conflict` or `NotFound` means that the epoch is over.
    pub async fn guest_if_awake(&self, id: &VmId, epoch: u64) -> Result<Option<Guest>> {
        let connect = Connect { epoch: Some(epoch), ..Connect::IF_AWAKE };
        match self.shared.send(id, Request::Connect(connect)).await? {
            Outcome::Connection(connection) => Ok(Some(connection.guest)),
            _ => Ok(None),
        }
    }

    /// The session that a running VM has at this instant. This waits for no request.
    pub fn running_guest(&self, vm: &VmRef) -> Result<Guest> {
        let running = self.shared.registry.running(&self.id(vm)?);
        running.map(|running| running.guest).ok_or_else(|| Error::conflict(format!("{vm} is not running")))
    }

    /// `reason` completes the sentence "kept awake by ...".
    pub fn keep_awake(&self, id: &VmId, reason: impl Into<String>) -> KeepAwake {
        self.shared.idle_tracker(id).keep_awake(reason.into())
    }

    /// Suspends a VM's expiry for as long as `holder` gives a reason.
    pub fn pin(&self, id: &VmId, holder: &str, reason: Option<String>) {
        self.services.pin(id, holder, reason);
    }

    /// Takes a full snapshot that is kept for the longest retention.
    pub async fn snapshot_as_evidence(&self, id: &VmId) -> Result<SnapshotId> {
        Ok(self.shared.ask::<Snapshot>(id, Request::SnapshotAsEvidence).await?.id)
    }

    pub async fn keep_as_evidence(&self, id: &VmId, snapshots: Vec<SnapshotId>) -> Result<()> {
        self.shared.send(id, Request::KeepAsEvidence(snapshots)).await.map(drop)
    }

    pub async fn fork_sealed(&self, vm: &VmRef, snapshot: Option<SnapshotId>) -> Result<Sealed> {
        forks::fork_sealed(&self.shared, vm, snapshot).await
    }

    pub async fn snapshot_workspace(
        &self,
        id: &VmId,
        cause: Cause,
        spare: Option<SnapshotId>,
    ) -> Result<Snapshot> {
        self.workspaces.capture(id, cause, spare).await
    }

    /// Fails unless the snapshot is one of this VM's workspace.
    pub fn check_workspace(&self, vm: &VmId, id: &SnapshotId) -> Result<()> {
        workflows::workspace::find_manifest(&self.shared, vm, id).map(drop)
    }

    pub async fn open_workspace(&self, vm: &VmId, id: &SnapshotId) -> Result<Workspace> {
        Workspace::open(&self.shared, vm, id).await
    }

    /// How the workspace differs from one of the VM's workspace snapshots. `files` is a conversation with
    /// its guest.
    pub async fn workspace_changes(
        &self,
        vm: &VmId,
        snapshot: &SnapshotId,
        files: &mut Files,
    ) -> Result<WorkspaceChanges> {
        self.workspaces.changes(vm, snapshot, files).await
    }

    pub fn grant_egress(&self, id: &VmId, granted: Granted) -> EgressGrant {
        self.services.tunnels.egress(id).grant(granted)
    }

    pub fn check_credentials(&self, namespace: &Name, names: &[Name]) -> Result<()> {
        credentials::check(&self.settings(), credentials::Recipient { namespace, vm: None }, names)
    }

    pub async fn fetch_credentials(
        &self,
        namespace: &Name,
        names: &[Name],
    ) -> Result<BTreeMap<String, Secret>> {
        let secrets = credentials::fetch_for_action(&self.settings(), namespace, names).await?;
        self.shared.handed_out.remember(secrets.values());
        Ok(secrets)
    }

    /// Recognises every credential that has been handed to a guest or an action.
    pub fn handed_out(&self) -> Arc<Fingerprints> {
        self.shared.handed_out.fingerprints()
    }

    /// How commands run in a VM's image. It is not known once that image has been replaced.
    pub fn image_config(&self, id: &VmId) -> Option<ImageConfig> {
        let record = self.shared.registry.record(id).ok()?;
        let name = record.image_name();
        if name.is_default() {
            return Some(ImageConfig::default());
        }
        block_in_place(|| {
            image::describe(&self.settings(), &record.namespace, name, record.machine.base_image)
        })
        .map(|image| image.config)
    }

    /// Adds a verb that guests can call with `torpor-guest`.
    pub fn on_guest_verb<Answer: Future<Output = GuestReply> + Send + 'static>(
        &self,
        name: &'static str,
        usage: &'static str,
        handler: impl Fn(VmId, GuestRequest) -> Answer + Send + Sync + 'static,
    ) {
        self.services.tunnels.guest_verbs.add(name, usage, handler);
    }

    // Webhooks.

    pub fn has_receivers(&self) -> bool {
        self.services.outbox.has_receivers()
    }

    pub fn queue(&self, transaction: &Transaction, message: &Message) -> Result<()> {
        self.services.outbox.queue(transaction, message)
    }

    pub fn watch_outbox(&self) -> tokio::sync::watch::Receiver<()> {
        self.services.outbox.watch()
    }
}
