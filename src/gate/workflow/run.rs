//! Starts a command whose launch is committed, and finds its outcome, if need be after a sleep or a restart.
//!
//! Nothing here starts a command twice. One that cannot be found again has an unknown outcome.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc;
use tokio::task::block_in_place;

use super::permit::Permit;
use super::services::Services;
use super::transcripts::{Recorder, Transcript};
use crate::fleet::{EgressGrant, Subscription};
use crate::gate::evidence::{self, MOST_OUTPUT, Survey};
use crate::gate::records::{End, Job, Launch, Outcome, Record};
use crate::gate::secrets::{Redacted, Redactor};
use crate::gate::subject::Work;
use crate::guest::Guest;
use crate::host::failpoint::failpoint;
use crate::model::units::Size;
use crate::model::*;

pub const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How often in a row a running guest may fail to answer before its command is given up for lost.
const MOST_FAILURES: u32 = 5;
/// How long a command that is asked to stop has to clean up.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// How often clients are told of new output, and how much of each stream.
const OUTPUT_EVERY: Duration = Duration::from_secs(1);
const OUTPUT_SHOWN: usize = 4 << 10;

/// One command under way: an action's, or its compensation's.
pub struct Run<'a> {
    services: &'a Services,
    record: &'a Record,
    job: &'a Job,
    launch: &'a Launch,
    permit: Permit,
    transcript: Transcript,
    /// Set once its output may have a gap.
    was_rejoined: bool,
}

/// How a command ended, before its output and its changes are added.
struct Ending {
    end: End,
    detail: Option<Redacted>,
}

impl<'a> Run<'a> {
    fn of(services: &'a Services, record: &'a Record, permit: Permit, recorder: &Recorder) -> Option<Self> {
        let job = record.jobs().next()?;
        let launch = record.launch.as_ref()?;
        Some(Self {
            services,
            record,
            job,
            launch,
            permit,
            transcript: recorder.transcript.clone(),
            was_rejoined: false,
        })
    }

    pub async fn start(
        services: &'a Services,
        record: &'a Record,
        guest: Guest,
        permit: Permit,
        survey: Option<Survey>,
        recorder: Recorder,
    ) -> Outcome {
        let Some(mut run) = Self::of(services, record, permit, &recorder) else { return Outcome::default() };
        let ending = match &run.job.subject.work {
            _ if guest.is_closed() => {
                run.failure(End::NotStarted, "it could not start", &guest.closed().await)
            }
            Work::RestoreWorkspace(id) => run.restore_workspace(id, &guest).await,
            _ => run.spawn(&guest).await,
        };
        drop(recorder);
        run.outcome(ending, survey).await
    }

    /// Takes up a command that an earlier orchestrator started.
    pub async fn rejoin(services: &'a Services, record: &'a Record) -> Outcome {
        let Some(launch) = &record.launch else { return Outcome::default() };
        let recorder = services.transcripts.open(&launch.tag);
        let Some(mut run) = Self::of(services, record, Permit::default(), &recorder) else {
            return Outcome::default();
        };
        let action = &record.action;
        run.permit =
            Permit::egress_only(&services.fleet, &action.namespace, &run.job.allowance).unwrap_or_default();
        let _awake = services.fleet.keep_awake(&action.vm_id, format!("the action {}", action.id));
        let ending = match run.job.subject.work {
            Work::RestoreWorkspace(_) => Ending {
                end: End::Unknown,
                detail: Some(Redacted::trusted("the orchestrator ended while it ran")),
            },
            _ => run.find_again().await,
        };
        drop(recorder);
        let mut outcome = run.outcome(ending, None).await;
        // The first release kept no fingerprints of the credentials that it handed out.
        if record.subject_digest.is_none() && !run.job.allowance.credentials.is_empty() {
            outcome.stdout = Redacted::default();
            outcome.stderr = Redacted::default();
            outcome
                .detail
                .get_or_insert(Redacted::trusted("its output is withheld: it may hold its credentials"));
        }
        outcome
    }

    fn redactor(&self) -> Redactor {
        self.record.redactor(self.services.redactor())
    }

    fn failure(&self, end: End, what: &str, error: &Error) -> Ending {
        Ending { end, detail: Some(self.redactor().failure(what, error)) }
    }

    async fn restore_workspace(&self, snapshot: &SnapshotId, guest: &Guest) -> Ending {
        let workspace = match self.services.fleet.open_workspace(&self.record.action.vm_id, snapshot).await {
            Ok(workspace) => workspace,
            Err(error) => return self.failure(End::NotStarted, "it could not start", &error),
        };
        match workspace.write_to(guest).await {
            Ok(()) => Ending { end: End::Exited(0), detail: None },
            Err(error) => self.failure(End::Exited(1), "some files were not restored", &error),
        }
    }

    async fn spawn(&mut self, guest: &Guest) -> Ending {
        let subject = &self.job.subject;
        let spec = CommandSpec {
            argv: subject.argv(&self.record.action.id),
            env: self.permit.variables.clone(),
            cwd: subject.cwd(),
            timeout_ms: self.job.timeout.map(|timeout| timeout.as_millis() as u64),
            ..CommandSpec::default()
        };
        let listed =
            vec![self.launch.tag.clone(), subject.work.as_command().redacted(&self.redactor()).into()];
        let grant = self.grant_egress();
        let command = guest.spawn_gated(&spec, listed).await;
        failpoint("action.spawned").unwrap_or_default();
        if let Ok(command) = command
            && let Ok(status) = self.follow(guest, command, grant).await
        {
            return Ending { end: End::Exited(status), detail: None };
        }
        self.find_again().await
    }

    fn grant_egress(&self) -> EgressGrant {
        self.services.fleet.grant_egress(&self.record.action.vm_id, self.permit.granted.clone())
    }

    /// A VM that was put to sleep is woken only to stop the command. Otherwise that goes on when the VM does.
    async fn find_again(&mut self) -> Ending {
        let fleet = &self.services.fleet;
        let vm = &self.record.action.vm_id;
        let mut failures = 0;
        let lost = loop {
            let mut events = fleet.bus.subscribe();
            // The grant is held during a sleep too, so that connections made at the wake wait for it to be bound.
            let grant = self.grant_egress();
            let attached = match fleet.guest_if_awake(vm, self.launch.epoch).await {
                Ok(Some(guest)) => self.attach(&guest, grant).await,
                Ok(None) => {
                    self.wait_for_wake(&mut events).await;
                    failures = 0;
                    continue;
                }
                Err(error) => Err(error),
            };
            let error = match attached {
                Ok(status) => return Ending { end: End::Exited(status), detail: None },
                Err(error) => error,
            };
            if matches!(error.kind, ErrorKind::Conflict | ErrorKind::NotFound) || failures == MOST_FAILURES {
                break error;
            }
            if fleet.is_stopping() {
                tokio::time::sleep(RETRY_AFTER).await;
            } else {
                tokio::time::sleep(RETRY_AFTER * failures).await;
                failures += 1;
            }
        };
        self.failure(End::Unknown, "it may have run, and is not tried again", &Error { hint: None, ..lost })
    }

    async fn wait_for_wake(&self, events: &mut Subscription) {
        let vm = &self.record.action.vm_id;
        let stirs = |change: &Change| match change {
            Change::Vm(changed) => changed.id == *vm && changed.state != VmState::Hibernated,
            change => *change == Change::VmDeleted(vm.clone()),
        };
        let wake_to_stop = async {
            self.stop_requested().await;
            // A held VM refuses, and the command is then stopped when the VM is next awake.
            if self.services.fleet.guest_in_epoch(vm, self.launch.epoch).await.is_err() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            () = next_change(events, stirs) => {}
            () = wake_to_stop => {}
        }
    }

    async fn attach(&mut self, guest: &Guest, grant: EgressGrant) -> Result<i32> {
        let listed = guest.commands().await?;
        let own =
            listed.iter().find(|command| command.gated && command.argv.first() == Some(&self.launch.tag));
        let command =
            guest.attach(own.ok_or_else(|| Error::not_found("its guest has no trace of it"))?.id).await?;
        self.was_rejoined = true;
        self.follow(guest, command, grant).await
    }

    /// Returns the exit status, or why the way to the command closed.
    async fn follow(&self, guest: &Guest, command: Command, grant: EgressGrant) -> Result<i32> {
        let Command { id, control, mut output, stdin: _stdin } = command;
        grant.bind(id);
        let status = tokio::select! {
            status = self.copy_output(&mut output, &control) => status?,
            never = self.stop_when_asked(&control) => match never {},
            never = self.announce_output() => match never {},
        };
        if self.services.ledger.record(&self.record.action.id).is_ok_and(|record| is_asked_to_stop(&record)) {
            // This ends whatever the command left behind. The command itself has ended, so a failure changes nothing.
            let _ = guest.control(id, Control::Signal(libc::SIGKILL)).await;
        }
        Ok(status)
    }

    async fn copy_output(
        &self,
        output: &mut mpsc::Receiver<Output>,
        control: &mpsc::Sender<Control>,
    ) -> Result<i32> {
        // A guest that is attached to again starts with all the output that it kept.
        let seen = self.transcript.captured();
        let mut replayed = [OutputStream::Stdout, OutputStream::Stderr]
            .map(|stream| seen.stream(stream).whole().unwrap_or_default());
        loop {
            let (stream, bytes) = match output.recv().await {
                Some(Output::Stdout(bytes)) => (OutputStream::Stdout, bytes),
                Some(Output::Stderr(bytes)) => (OutputStream::Stderr, bytes),
                Some(Output::Exit(status)) => return Ok(status),
                Some(Output::Lost(error)) => return Err(error),
                None => return Err(Error::unavailable("its guest went away")),
            };
            let new = without_replay(&mut replayed[stream as usize], &bytes);
            if !new.is_empty() {
                self.transcript.push(stream, new).await;
            }
            if self.has_flooded() {
                // A full queue already holds this signal.
                let _ = control.try_send(Control::Signal(libc::SIGKILL));
            }
        }
    }

    /// Only a command that changes nothing is safe to stop unasked.
    fn has_flooded(&self) -> bool {
        self.record.action.risk == Risk::Low && self.transcript.total() > MOST_OUTPUT
    }

    async fn stop_requested(&self) {
        if self.services.ledger.wait_for(&self.record.action.id, is_asked_to_stop).await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    async fn stop_when_asked(&self, control: &mpsc::Sender<Control>) -> Infallible {
        self.stop_requested().await;
        let mut signal = libc::SIGTERM;
        loop {
            // The command may have ended already.
            let _ = control.send(Control::Signal(signal)).await;
            tokio::time::sleep(STOP_GRACE).await;
            self.transcript.drop_stalled_readers();
            signal = libc::SIGKILL;
        }
    }

    async fn announce_output(&self) -> Infallible {
        let mut announced = 0;
        loop {
            tokio::time::sleep(OUTPUT_EVERY).await;
            if self.transcript.total() == announced || !self.services.fleet.bus.has_listeners() {
                continue;
            }
            let captured = self.transcript.captured();
            announced = captured.total();
            block_in_place(|| {
                let redactor = self.redactor();
                let [stdout, stderr] = [captured.stdout, captured.stderr].map(|tail| {
                    let text = tail.redacted_so_far(&redactor);
                    let surplus = text.as_str().len().saturating_sub(OUTPUT_SHOWN);
                    text.without_start(surplus)
                });
                self.services.ledger.publish_output(&self.record.action.id, stdout, stderr);
            });
        }
    }

    async fn outcome(&self, Ending { end, mut detail }: Ending, survey: Option<Survey>) -> Outcome {
        if self.has_flooded() {
            detail = Some(Redacted::trusted(format!(
                "it was stopped after printing more than {}",
                Size(MOST_OUTPUT)
            )));
        } else if self.was_rejoined
            && (end != End::Exited(0) || self.transcript.captured().dropped_bytes() > 0)
        {
            detail.get_or_insert(Redacted::trusted(
                "it was out of sight for a time, so some output may be missing or repeated",
            ));
        }
        let action = &self.record.action;
        let guest = self.services.fleet.running_guest(&action.vm_id.clone().into());
        if let (Some(_), Ok(guest)) = (self.job.subject.input, &guest) {
            evidence::remove_input(guest, &action.id).await;
        }
        let mut changes = None;
        if let (End::Exited(_), Some(before), Some(_)) = (end, &action.snapshot, &self.record.job) {
            changes = Some(self.changes(before, survey, guest).await);
        }
        let captured = self.transcript.captured();
        block_in_place(|| {
            let redactor = self.redactor();
            let stdout = captured.stdout.redacted(&redactor);
            let stderr = captured.stderr.redacted(&redactor);
            Outcome { end, detail, stdout, stderr, dropped_bytes: captured.dropped_bytes(), changes }
        })
    }

    /// What changed while it ran, and how that compares with its dry run.
    async fn changes(
        &self,
        before: &SnapshotId,
        survey: Option<Survey>,
        guest: Result<Guest>,
    ) -> FileChanges {
        let fleet = &self.services.fleet;
        let action = &self.record.action;
        let redactor = self.redactor();
        let is_of_workspace = fleet.check_workspace(&action.vm_id, before).is_ok();
        let changes = match (survey, guest) {
            (_, Err(error)) => Err(error),
            (_, Ok(guest)) if is_of_workspace => {
                evidence::workspace_changes(fleet, &action.vm_id, before, &guest, &redactor).await
            }
            (Some(survey), Ok(_)) if !self.was_rejoined => {
                survey.changes(fleet, &action.vm_id, before, &redactor).await
            }
            _ => Err(Error::unavailable("its VM slept, or the orchestrator ended, while it ran")),
        };
        let mut changes = changes.unwrap_or_else(|error| {
            evidence::unknown_changes(redactor.failure("its changes could not be read", &error))
        });
        if let Some(evidence) = &action.evidence {
            evidence::flag_unpredicted(&mut changes, &evidence.dry_run.changes);
        }
        changes
    }
}

pub fn is_asked_to_stop(record: &Record) -> bool {
    record.launch.as_ref().is_some_and(|launch| launch.stop.is_some())
}

/// Strips from `bytes` what repeats the start of `seen`, and uses that much of `seen` up.
fn without_replay<'a>(seen: &mut Vec<u8>, bytes: &'a [u8]) -> &'a [u8] {
    let length = seen.len().min(bytes.len());
    if seen[..length] != bytes[..length] {
        seen.clear();
        return bytes;
    }
    seen.drain(..length);
    &bytes[length..]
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
