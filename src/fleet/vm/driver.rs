//! What an operation works with: the VM's record, its running guest, and the fleet's services.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

use super::recorder::Recorder;
use super::session::{self, ReconnectDelay};
use super::standby::Standby;
use crate::fleet::capacity::MemoryClaim;
use crate::fleet::record::VmRecord;
use crate::fleet::registry::{Entry, RunningVm};
use crate::fleet::services::Services;
use crate::fleet::shared::Shared;
use crate::guest::Guest;
use crate::host::digest::Digest;
use crate::host::files;
use crate::model::config::Timeouts;
use crate::model::lifecycle::{self, Verb};
use crate::model::{Error, ErrorKind, EventType, FullName, Health, Result, SnapshotId, VmId, VmState, text};
use crate::runtime::{self, Instance, Machine, Process, Runtime};
use crate::store::{Chunks, MachineSpec, SnapshotRecord};

pub struct Driver {
    pub id: VmId,
    pub services: Arc<Services>,
    pub shared: Arc<Shared>,
    pub recorder: Arc<Recorder>,
    pub running: Option<Box<Running>>,
    /// Only a sleeping VM has one.
    pub standby: Option<Box<Standby>>,
    /// Each `Connection` that has been handed out holds this for reading.
    pub connections: Arc<RwLock<()>>,
    /// Cancelled when another request waits to overtake the operation under way.
    pub overtaken: CancellationToken,
    /// Cancelled when a request that would wake the VM waits for the operation under way.
    pub called: CancellationToken,
}

/// A machine, together with the session with its guest.
pub struct Running {
    pub machine: Box<dyn Machine>,
    pub guest: Guest,
    /// The snapshot that the machine's changes are counted from. Without one, a capture takes everything.
    pub baseline: Option<Digest>,
    /// The disk as it was at the last committed capture, or at the wake.
    pub stored_disk: DiskUse,
    /// The guest's checks have run in this session.
    pub is_checked: bool,
    pub is_paused_for_disk: bool,
    pub pauses_when_disk_is_full: bool,
    memory: MemoryClaim,
    reconnect_delay: ReconnectDelay,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct DiskUse {
    pub allocated: u64,
    pub written: u64,
}

impl DiskUse {
    pub fn measure(directory: &Path, process: &Process) -> Self {
        let allocated = files::allocated_bytes(&directory.join(runtime::DISK_FILE));
        Self { allocated, written: process.written_bytes() }
    }

    /// The most that can have changed: blocks that are new, and blocks that were written over.
    pub fn since(self, earlier: Self) -> u64 {
        let grown = self.allocated.saturating_sub(earlier.allocated);
        self.written.saturating_sub(earlier.written).clamp(grown, self.allocated)
    }
}

impl Running {
    pub fn new(instance: Instance, runtime: &dyn Runtime, memory: MemoryClaim) -> Box<Self> {
        Box::new(Self {
            machine: instance.machine,
            guest: instance.guest,
            baseline: None,
            stored_disk: DiskUse::default(),
            is_checked: false,
            is_paused_for_disk: false,
            pauses_when_disk_is_full: runtime.capabilities().pauses_when_disk_is_full,
            memory,
            reconnect_delay: ReconnectDelay::default(),
        })
    }

    pub fn process(&self) -> Process {
        self.machine.process().clone()
    }

    /// The session, if it is open and the guest is not paused.
    pub fn open_session(&self) -> Option<Guest> {
        (!self.guest.is_closed() && !self.is_paused_for_disk).then(|| self.guest.clone())
    }

    /// Lets a paused guest go on, with its streams intact.
    pub async fn resume(&mut self, is_new_process: bool, limit: Duration) -> Result<()> {
        let must_reconnect = is_new_process || self.machine.pause_disconnects();
        let process = self.process();
        let resumed = runtime::guarded(&process, limit, async {
            self.machine.resume().await?;
            let socket = if must_reconnect { Some(self.machine.connect().await?) } else { None };
            self.guest.resume(socket).await
        });
        // A closed session is opened again by the next request.
        resumed.await.inspect_err(|error| self.guest.close(error.clone()))
    }
}

impl Driver {
    pub fn new(services: Arc<Services>, record: Arc<VmRecord>) -> Self {
        Self {
            id: record.id.clone(),
            shared: services.shared.clone(),
            recorder: Arc::new(Recorder::new(services.clone(), record)),
            services,
            running: None,
            standby: None,
            connections: Arc::default(),
            overtaken: CancellationToken::new(),
            called: CancellationToken::new(),
        }
    }

    pub fn record(&self) -> Arc<VmRecord> {
        self.recorder.record()
    }

    pub fn name(&self) -> FullName {
        self.record().full_name()
    }

    pub fn state(&self) -> VmState {
        self.record().state()
    }

    pub fn directory(&self) -> PathBuf {
        self.shared.directory(&self.id)
    }

    pub fn timeouts(&self) -> Timeouts {
        self.shared.settings().config.timeouts.clone()
    }

    pub fn chunks(&self) -> Result<Arc<Chunks>> {
        self.shared.store.chunks(&self.record().namespace)
    }

    pub fn entry<T>(&self, read: impl FnOnce(&Entry) -> T) -> Option<T> {
        self.shared.registry.read(&self.id, read)
    }

    pub fn head(&self) -> Option<SnapshotRecord> {
        self.entry(|entry| entry.head().cloned())?
    }

    pub fn snapshot(&self, id: &SnapshotId) -> Result<SnapshotRecord> {
        self.entry(|entry| entry.snapshot(id).cloned()).flatten().ok_or_else(|| {
            Error::not_found(format!("it has no snapshot {}", text::quote(id.as_str())))
                .hint(format!("torpor snapshots {}", self.name()))
        })
    }

    pub fn running(&mut self) -> Result<&mut Running> {
        self.running.as_deref_mut().ok_or_else(|| Error::unavailable("it has no VMM"))
    }

    /// Tells the log and the timeline what has been done to the VM.
    pub fn note(&self, kind: EventType, message: String) {
        tracing::info!("{message}");
        let record = self.record();
        if !record.is_sealed() {
            self.shared.history.note(Some((record.full_name(), self.id.clone())), kind, message);
        }
    }

    pub fn warn(&self, message: String) {
        self.shared.warn(Some(&self.id), message);
    }

    /// Runs a wait that may be long, and gives it up as soon as another request overtakes this operation.
    /// These waits are the operation's safe points, so `work` must be safe to drop.
    pub async fn interruptible<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.overtaken.run_until_cancelled(work).await;
        outcome.unwrap_or_else(|| Err(overtaken_error()))
    }

    /// As `interruptible`, for an answer from the guest. None comes once a full disk has stopped the guest.
    pub async fn wait_for_guest<T>(&mut self, answer: impl Future<Output = Result<T>>) -> Result<T> {
        let overtaken = self.overtaken.clone();
        let machine = &mut self.running()?.machine;
        tokio::select! {
            biased;
            outcome = overtaken.run_until_cancelled(answer) => return outcome.unwrap_or_else(|| Err(overtaken_error())),
            () = machine.stopped_by_full_disk() => {}
        }
        self.note_paused_for_disk();
        Err(Error::exhausted("it is paused, because the host's disk is full"))
    }

    /// A safe point without a wait, for just before a step that cannot be taken back.
    pub fn check_not_overtaken(&self) -> Result<()> {
        if self.overtaken.is_cancelled() { Err(overtaken_error()) } else { Ok(()) }
    }

    pub fn note_paused_for_disk(&mut self) {
        if let Some(running) = &mut self.running {
            running.is_paused_for_disk = true;
        }
        self.publish();
        self.warn(format!(
            "the host's disk is full, so {} is paused; it goes on when there is room",
            self.name()
        ));
    }

    /// Counts a failure of `verb`, and says what is safe in the state that the VM is in now.
    pub fn explain(&self, verb: Verb, error: Error) -> Error {
        let name = self.name();
        if !self.overtaken.is_cancelled() && self.shared.bus.tally.failed(verb, &error) {
            let kind =
                if error.kind == ErrorKind::Exhausted { EventType::Refusal } else { EventType::Failure };
            self.shared.note(Some(&self.id), kind, format!("cannot {verb} {name}: {error}"));
        }
        let is_alive = self.running.as_ref().is_some_and(|running| !running.machine.process().has_exited());
        let safe = match self.state() {
            VmState::Running if is_alive => format!("{name} is still running and nothing was lost"),
            VmState::Running | VmState::Failed => {
                format!("{name} has failed; {}", lifecycle::KEPT_AFTER_FAILURE)
            }
            state => format!("{name} is still {state} and its snapshots were not changed"),
        };
        error.context(format!("cannot {verb} {name}")).safe(safe)
    }

    /// What the guest last reported, to be kept in the record of a VM that stops running.
    pub fn last_health(&self) -> Option<Box<Health>> {
        self.entry(|entry| entry.health().map(|health| Box::new(health.at_rest())))?
    }

    /// Shows clients a change under way, until the operation ends.
    pub fn set_phase(&self, phase: Option<VmState>) {
        self.shared.registry.set_phase(&self.id, phase);
    }

    /// The phase is set before the check, so that a stop either sees this VM or is seen by it.
    pub fn begin_starting(&self, phase: VmState) -> Result<()> {
        self.set_phase(Some(phase));
        self.shared.lifetime.check_guests_may_start()
    }

    /// The runtime for a guest that is about to start, if the disk has room for one.
    pub fn runtime_with_room(&self, machine: &MachineSpec) -> Result<Arc<dyn Runtime>> {
        let runtime = self.services.runtimes.of(machine);
        if !runtime.capabilities().pauses_when_disk_is_full {
            self.services.disk.check_room(false)?;
        }
        Ok(runtime)
    }

    /// Takes on a machine that the catalog names. From now on it outlives the orchestrator.
    pub fn install(&mut self, running: Box<Running>) {
        running.machine.process().keep();
        running.memory.mark_started();
        self.running = Some(running);
        self.publish();
    }

    /// Lets the rest of the fleet see the process and the session that this VM has now.
    pub fn publish(&self) {
        // A guest that is restored only to be checked is asleep as far as anybody else knows.
        let is_listed = self.record().lifecycle.process().is_some();
        let running = if is_listed { self.running.as_ref() } else { None };
        let former = self.shared.registry.running(&self.id);
        if running.is_none() && former.is_none() {
            return;
        }
        let idle = self.shared.idle_tracker(&self.id);
        if let Some(running) = running
            && !former.as_ref().is_some_and(|former| former.guest.is_same(&running.guest))
        {
            idle.begin_session();
            let (services, guest) = (self.services.clone(), running.guest.clone());
            tokio::spawn(session::watch(services, self.id.clone(), guest, running.reconnect_delay.clone()));
        }
        let listed = running.map(|running| RunningVm {
            process: running.process(),
            guest: running.guest.clone(),
            is_checked: running.is_checked,
            pauses_when_disk_is_full: running.pauses_when_disk_is_full,
            is_paused_for_disk: running.is_paused_for_disk,
            idle,
            memory_bytes: former.as_ref().map_or(0, |former| former.memory_bytes),
            cpu_percent: former.as_ref().map_or(0.0, |former| former.cpu_percent),
            health: former.as_ref().and_then(|former| former.health.clone()),
        });
        self.shared.registry.update(&self.id, |transient| transient.running = listed);
        self.services.meters.observe(&self.id, None);
        self.services.sampler.note_running_changed();
        self.services.disk.reconsider();
    }

    pub fn set_checked(&mut self, is_checked: bool) {
        if let Some(running) = &mut self.running {
            running.is_checked = is_checked;
        }
        self.shared.registry.update_quietly(&self.id, |transient| {
            if let Some(listed) = &mut transient.running {
                listed.is_checked = is_checked;
            }
        });
    }

    /// Ends the machine, if there is one. Attached commands are told `why`.
    pub async fn shut_down(&mut self, why: Error) {
        let Some(running) = self.running.take() else { return };
        running.guest.close(why);
        running.machine.process().kill().await;
        self.publish();
        drop(running);
        self.services.housekeeper.ask();
    }

    /// Removes the files that the VM has no use for in its present state.
    pub fn clear_directory(&self) {
        let process = match &self.running {
            Some(running) => Some(running.machine.process()),
            None => self.standby.as_deref().map(Standby::process),
        };
        let keeps_disk = self.record().lifecycle.has_loose_disk();
        tokio::task::block_in_place(|| runtime::clear_directory(&self.directory(), process, keeps_disk));
    }
}

fn overtaken_error() -> Error {
    Error::unavailable("a hold, a purge or a full disk overtook it")
}
