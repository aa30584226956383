//! The task that takes one action from its request to its end. All that it knows is in the record, so
//! a new orchestrator starts it again from any step.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::broadcast::error::RecvError;

use crate::fleet::Subscription;
use crate::gate::Gate;
use crate::gate::evidence::changes::{DIGESTS, fingerprint, paths_of};
use crate::gate::records::machine::{Input, Outcome};
use crate::gate::records::record::{Binding, Job, Record, Work};
use crate::gate::workflow::run::Permit;
use crate::guest::Guest;
use crate::host::failpoint::failpoint;
use crate::model::*;

pub const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Timers stand still while the host is suspended, and deadlines do not.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const DRIFT_NAMED: usize = 3;

enum Start {
    Ready { guest: Guest, epoch: u64, snapshot: Option<SnapshotId>, permit: Permit },
    Drifted { snapshot: SnapshotId, detail: String },
}

impl Gate {
    pub(in crate::gate) async fn resume(self: Arc<Self>, id: ActionId) {
        match self.insist(&id, Input::Restarted).await {
            Some(record) if record.launch.is_some() => {
                let outcome = self.rejoin(&record).await;
                self.conclude(&id, outcome).await;
            }
            _ => self.drive(id).await,
        }
    }

    pub(in crate::gate) async fn drive(self: Arc<Self>, id: ActionId) {
        loop {
            let mut events = self.fleet.bus.subscribe();
            let Some(record) = self.record(&id).ok().filter(|it| !it.action.state.has_ended()) else {
                return;
            };
            let Some(job) = &record.job else { return };
            let input = match record.action.state {
                ActionState::Pending | ActionState::Delayed => Some(self.bide(&record, &mut events).await),
                ActionState::Preparing if record.action.approvals_needed > 0 => tokio::select! {
                    input = self.prepare(&record, job) => Some(input),
                    _ = self.wait(&id, Until::Ended) => return,
                },
                _ => self.start(&record, job).await,
            };
            match input {
                // What failed because the orchestrator is ending is left for the next one.
                Some(_) if self.fleet.is_stopping() => tokio::time::sleep(RETRY_AFTER).await,
                Some(input) => drop(self.insist(&id, input).await),
                None => return,
            }
        }
    }

    /// Waits out a catalog that cannot be written. Nothing if the action has moved on meanwhile.
    async fn insist(&self, id: &ActionId, input: Input) -> Option<Record> {
        let mut pause = RETRY_AFTER;
        loop {
            match self.apply(id, input.clone()) {
                Ok(record) => return Some(record),
                Err(error) if matches!(error.kind, ErrorKind::Conflict | ErrorKind::NotFound) => return None,
                Err(error) => tracing::warn!("cannot record a step of {id}, and will try again: {error}"),
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(RETRY_AFTER * 30);
        }
    }

    pub(in crate::gate) async fn conclude(&self, id: &ActionId, outcome: Outcome) -> Option<Record> {
        failpoint("action.exited").unwrap_or_default();
        let ended = self.insist(id, Input::Finished(Box::new(outcome))).await?;
        if !ended.snapshots.is_empty() {
            // They are kept for as long as the evidence, which counts from the end.
            let _ = self.fleet.keep_as_evidence(&ended.action.vm_id, ended.snapshots.clone()).await;
        }
        Some(ended)
    }

    /// Waits for an answer, a deadline, or the end of the VM.
    async fn bide(&self, record: &Record, events: &mut Subscription) -> Input {
        let action = &record.action;
        if !self.fleet.vm(&action.vm_id.clone().into()).is_ok_and(|vm| vm.state != VmState::Removed) {
            return Input::Cancel { by: None, reason: Some("its VM was removed".into()) };
        }
        let left = record.deadline.map_or(LONGEST_WAIT, |deadline| deadline.since(self.fleet.moment()));
        let news = next_change(events, |change| match change {
            Change::Action(it) => it.id == action.id,
            Change::Vm(vm) => vm.id == action.vm_id && vm.state == VmState::Removed,
            Change::VmDeleted(id) => *id == action.vm_id,
            _ => false,
        });
        let _ = tokio::time::timeout(left.min(LONGEST_WAIT), news).await;
        Input::Tick
    }

    async fn prepare(&self, record: &Record, job: &Job) -> Input {
        let gathered = async {
            self.fleet.check_can_act(&record.action.vm_id)?;
            // Better now than after a person has been woken for it.
            for job in std::iter::once(job).chain(&record.undo) {
                self.check_allowance(&record.action.namespace, &job.allowance)?;
            }
            self.gather_evidence(record, job).await
        };
        let gathered = gathered.await;
        failpoint("action.rehearsed").unwrap_or_default();
        match gathered {
            Ok(prepared) => Input::Prepared(Box::new(prepared)),
            Err(error) => Input::Abandoned(record.explain("its evidence could not be gathered", error)),
        }
    }

    /// Runs the action to its end, or else returns what stopped it from starting.
    async fn start(&self, record: &Record, job: &Job) -> Option<Input> {
        let action = &record.action;
        let _awake = self.fleet.keep_awake(&action.vm_id, format!("the action {}", action.id));
        let (guest, epoch, snapshot, permit) = match self.last_checks(record, job).await {
            Ok(Start::Ready { guest, epoch, snapshot, permit }) => (guest, epoch, snapshot, permit),
            Ok(Start::Drifted { snapshot, detail }) => return Some(Input::Drifted { snapshot, detail }),
            Err(error) if action.approvals_needed > 0 => {
                return Some(Input::Postponed(record.explain("it was approved, but could not start", error)));
            }
            Err(error) => return Some(Input::Abandoned(record.explain("it could not start", error))),
        };
        failpoint("action.checked").unwrap_or_default();
        // This is not tried again: by the time that it worked, the checks would be old.
        let record = match self.apply(&action.id, Input::Launch { epoch, snapshot }) {
            Ok(record) => record,
            Err(error) => return Some(Input::Abandoned(record.explain("it could not start", error))),
        };
        let outcome = self.run(&record, guest, permit).await;
        self.conclude(&action.id, outcome).await;
        None
    }

    async fn last_checks(&self, record: &Record, job: &Job) -> Result<Start> {
        let (action, vm) = (&record.action, &record.action.vm_id);
        let epoch = self.fleet.check_can_act(vm)?;
        self.fleet.guest_in_epoch(vm, epoch).await?;
        let permit = self.permit(action, &job.allowance).await?;
        let snapshot = match action.risk {
            Risk::Low => None,
            Risk::Medium => Some(self.checkpoint(vm, job).await?),
            Risk::High | Risk::Critical => Some(self.fleet.snapshot_as_evidence(vm).await?),
        };
        let guest = self.fleet.guest_in_epoch(vm, epoch).await?;
        // Last, so that as little time as can be lies between the look and the start.
        let drift = differences(&guest, job, &record.bindings()).await?;
        self.fleet.check_can_act(vm)?;
        Ok(match (drift, snapshot) {
            (Some(drift), Some(snapshot)) => {
                let detail =
                    record.redactor().hide(&format!("{drift} changed after the evidence was gathered"));
                Start::Drifted { snapshot, detail }
            }
            (_, snapshot) => Start::Ready { guest, epoch, snapshot, permit },
        })
    }

    /// A workspace that is too large for a snapshot of its own is kept in a full one.
    async fn checkpoint(&self, vm: &VmId, job: &Job) -> Result<SnapshotId> {
        let spare = match &job.work {
            Work::RestoreWorkspace(id) => Some(id.clone()),
            Work::Command(_) => None,
        };
        let taken = match self.fleet.snapshot_workspace(vm, Cause::Action, spare).await {
            Err(error) if error.kind == ErrorKind::Exhausted => {
                self.fleet.snapshot(&vm.clone().into(), Cause::Action).await
            }
            taken => taken,
        };
        Ok(taken?.id)
    }
}

/// Names the bound files that are no longer as they were.
pub async fn differences(guest: &Guest, job: &Job, bindings: &[Binding]) -> Result<Option<String>> {
    if bindings.is_empty() {
        return Ok(None);
    }
    let found = guest.files(job.cwd.clone()).await?.read(&paths_of(bindings), DIGESTS).await?;
    let differing = bindings
        .iter()
        .zip(&found)
        .filter(|(it, now)| it.fingerprint != fingerprint(now.as_ref(), it.with_entries));
    let mut paths =
        Vec::from_iter(differing.map(|(it, now)| now.as_ref().map_or(&it.path, |now| &now.entry.path)));
    paths.sort();
    paths.dedup();
    let named =
        Vec::from_iter(paths.iter().take(DRIFT_NAMED).map(|path| text::shorten(path, 200))).join(", ");
    Ok(match paths.len() {
        0 => None,
        count if count <= DRIFT_NAMED => Some(named),
        count => Some(format!("{named} and {} more", count - DRIFT_NAMED)),
    })
}

/// Also returns when events were missed.
pub async fn next_change(events: &mut Subscription, matters: impl Fn(&Change) -> bool) {
    loop {
        match events.recv().await {
            Ok(event) if !matters(&event.change) => {}
            Err(RecvError::Closed) => std::future::pending().await,
            _ => return,
        }
    }
}
