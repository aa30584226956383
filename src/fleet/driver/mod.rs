//! The one task that owns a VM. It takes requests in order, watches the VMM, and keeps the VM's deadlines.

mod archive;
mod boot;
mod capture;
mod checkpoints;
mod checks;
mod fork;
mod gated;
mod live;
mod recovery;
mod retention;
mod revive;
mod rollback;
mod schedule;
mod settings;
mod sleep;
mod wake;

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use boot::create;
pub use checks::shell;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use live::Live;
pub use sleep::Sleep;
use tokio::sync::mpsc;
pub use wake::Arrival;

use super::Fleet;
use super::roster::{Changes, Entry};
use super::sampler::Usage;
use crate::model::lifecycle::{self, Refusal, Transition, Verb};
use crate::model::retention::Moment;
use crate::model::{Error, FullName, Result, SnapshotId, Vm, VmState, text};
use crate::store::{Chunks, SnapshotRecord, VmRow};

pub type Job = Box<dyn for<'a> FnOnce(&'a mut Driver) -> BoxFuture<'a, ()> + Send>;
pub type Inbox = mpsc::UnboundedReceiver<Job>;

pub fn job(work: impl for<'a> FnOnce(&'a mut Driver) -> BoxFuture<'a, ()> + Send + 'static) -> Job {
    Box::new(work)
}

pub fn stopping() -> Error {
    Error::unavailable("the orchestrator is stopping")
        .safe("nothing was changed")
        .hint("the same again in a moment")
}

pub struct Driver {
    fleet: Arc<Fleet>,
    /// As the catalog has it.
    pub record: VmRow,
    live: Option<Box<Live>>,
    /// The start of the countdown whose warning has been given.
    warned_for: Option<Moment>,
    /// After a deadline's work failed, when to try it again.
    retry_at: Moment,
    alarm_retry_at: Moment,
    checkpoint_tried_at: Moment,
}

impl Driver {
    pub fn new(fleet: Arc<Fleet>, record: VmRow) -> Self {
        Self {
            fleet,
            record,
            live: None,
            warned_for: None,
            retry_at: Moment::default(),
            alarm_retry_at: Moment::default(),
            checkpoint_tried_at: Moment::default(),
        }
    }

    pub fn spawn(mut self, mut inbox: Inbox) {
        tokio::spawn(async move {
            // The inbox closes when the VM leaves the roster.
            while let Some(job) = self.next_job(&mut inbox).await.filter(|_| self.entry(|_| ()).is_some()) {
                if AssertUnwindSafe(job(&mut self)).catch_unwind().await.is_err() {
                    log::error!("a request for {} failed unexpectedly", self.name());
                }
                self.set_phase(None);
            }
        });
    }

    async fn next_job(&self, inbox: &mut Inbox) -> Option<Job> {
        let process = self.process();
        let exited = async { Some(process?.exited().await) };
        tokio::select! {
            biased;
            Some(how) = exited => Some(job(|vm| Box::pin(vm.vmm_ended(how)))),
            job = inbox.recv() => job,
            () = self.alarm_rings() => Some(job(|vm| Box::pin(vm.answer_alarm()))),
            () = self.deadline_reached() => Some(job(|vm| Box::pin(vm.meet_deadline()))),
            () = self.checkpoint_falls_due() => Some(job(|vm| Box::pin(vm.take_timed_checkpoint()))),
        }
    }

    fn process(&self) -> Option<&crate::runtime::Process> {
        self.live.as_ref().map(|live| live.machine.process())
    }

    fn name(&self) -> FullName {
        self.record.full_name()
    }

    fn directory(&self) -> PathBuf {
        self.fleet.directory(&self.record.id)
    }

    fn chunks(&self) -> Result<Arc<Chunks>> {
        self.fleet.store.chunks(&self.record.namespace)
    }

    fn entry<T>(&self, read: impl FnOnce(&Entry) -> T) -> Option<T> {
        self.fleet.roster.lock().entries.get(&self.record.id).map(read)
    }

    fn head(&self) -> Option<SnapshotRecord> {
        self.entry(|entry| entry.head().cloned())?
    }

    fn own_snapshot(&self, id: &SnapshotId) -> Result<SnapshotRecord> {
        self.entry(|entry| Some(entry.snapshot(id)?.record.clone())).flatten().ok_or_else(|| {
            Error::not_found(format!("it has no snapshot {}", text::quote(id.as_str())))
                .hint(format!("torpor snapshots {}", self.name()))
        })
    }

    fn view(&self) -> Result<Vm> {
        self.set_phase(None);
        self.fleet.vm(&self.record.id.clone().into())
    }

    /// Whether there is work to do for `verb`; false if the VM is already as asked.
    fn admit(&self, verb: Verb) -> Result<bool> {
        self.refuse_if_held(verb)?;
        let runs_it = matches!(verb, Verb::Restore | Verb::Rollback | Verb::Reboot)
            || (verb == Verb::Fork && self.record.is_away());
        if let Some(host) = self.record.adopted_by().filter(|_| runs_it) {
            return Err(self.adopted(host).context(format!("cannot {verb} {}", self.name())));
        }
        match lifecycle::transition(self.record.state, verb) {
            Transition::To(_) => Ok(true),
            Transition::AlreadyThere => Ok(false),
            Transition::Refused(refusal) => {
                Err(match (refusal.explain(verb, &self.name()), &self.record.reason) {
                    (mut error, Some(reason)) if refusal == Refusal::Failed => {
                        error.message += &format!(" ({reason})");
                        error
                    }
                    (error, _) => error,
                })
            }
            Transition::Unsettled => {
                Err(Error::conflict(format!("{} is {}", self.name(), self.record.state)))
            }
        }
    }

    /// Counts and words a failure of `verb`, with what is safe in the state that the VM is in now.
    fn explain(&self, verb: Verb, error: Error) -> Error {
        let name = self.name();
        self.fleet.bus.tally.failed(verb, &error);
        error.context(format!("cannot {verb} {name}")).safe(match self.record.state {
            VmState::Running if self.process().is_some_and(|it| !it.has_exited()) => {
                format!("{name} is still running and nothing was lost")
            }
            VmState::Running | VmState::Failed => {
                format!("{name} has failed; its disk and its snapshots are kept")
            }
            state => format!("{name} is still {state} and its snapshots were not changed"),
        })
    }

    /// Shows a change under way. It is cleared after each request.
    pub fn set_phase(&self, phase: Option<VmState>) {
        let mut roster = self.fleet.roster.lock();
        if let Some(entry) = roster.entries.get_mut(&self.record.id).filter(|entry| entry.phase != phase) {
            entry.phase = phase;
            self.fleet.announce(&mut roster, &self.record.id);
        }
    }

    /// Sets the phase before it looks, so that `Fleet::stop` either sees the VM or is seen by it.
    fn begin_starting(&self, phase: VmState) -> Result<()> {
        self.set_phase(Some(phase));
        if self.fleet.stopping.load(Ordering::SeqCst) { Err(stopping()) } else { Ok(()) }
    }

    /// Commits a new record, with other changes that belong to it.
    fn commit(&mut self, record: VmRow, mut changes: Changes) -> Result<()> {
        changes.vms.push(record.clone());
        self.fleet.commit(changes)?;
        self.fleet.sync_ports(&record.id);
        self.record = record;
        Ok(())
    }

    /// The record, in a state that begins now.
    fn entering(&self, state: VmState) -> VmRow {
        VmRow { state, since: self.fleet.clock.now(), ..self.record.clone() }
    }

    /// Makes `head` the VM's latest snapshot. The former one goes, unless it is one to keep.
    fn replacing_head(&self, record: &mut VmRow, head: SnapshotRecord) -> Changes {
        let mut changes = Changes::default();
        match self.head().filter(|former| former.id != head.id) {
            Some(former) if former.kept => {
                changes.snapshots.push(SnapshotRecord { since: self.fleet.clock.now(), ..former })
            }
            Some(former) => changes.deleted_snapshots.push((former.vm, former.id)),
            None => {}
        }
        record.head = Some(head.id.clone());
        changes.snapshots.push(head);
        changes
    }

    /// Lets the rest of the fleet see the VMM and the guest that this VM has now.
    fn publish_process(&self) {
        let mut roster = self.fleet.roster.lock();
        let id = &self.record.id;
        match self.process() {
            Some(process)
                if roster.running.get(id).is_some_and(|it| it.process.identity() == process.identity()) =>
            {
                None
            }
            Some(process) => roster.running.insert(id.clone(), Usage::new(process.clone())),
            None => roster.running.remove(id),
        };
        if let Some(entry) = roster.entries.get_mut(id) {
            let former =
                std::mem::replace(&mut entry.guest, self.live.as_ref().map(|live| live.guest.clone()));
            if let Some(guest) =
                entry.guest.clone().filter(|it| !former.is_some_and(|former| former.is_same(it)))
            {
                entry.vigil.begin_session(self.fleet.clock.now());
                tokio::spawn(self.fleet.clone().serve_session(id.clone(), guest));
            }
        }
        self.fleet.announce(&mut roster, id);
        self.fleet.running_changed.notify_one();
        self.fleet.admission.freed.notify_waiters();
    }

    /// Ends the VMM. Attached commands are told `why`.
    async fn shut_down(&mut self, why: Error) {
        if let Some(live) = &self.live {
            live.guest.close(why);
        }
        if let Some(process) = self.process() {
            process.kill().await;
        }
        self.live = None;
        self.publish_process();
        self.fleet.housekeeping.ask();
    }
}
