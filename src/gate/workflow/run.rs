//! Starts a command whose launch is committed, and finds its outcome, if need be after a sleep or a restart.
//!
//! Nothing here starts a command twice. One that cannot be found again has an unknown outcome.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::fleet::EgressGrant;
use crate::gate::Gate;
use crate::gate::evidence::changes::{self, DIGESTS, bind, paths_of};
use crate::gate::evidence::trace::{MOST_OUTPUT, Trace};
use crate::gate::policy::classify;
use crate::gate::records::machine::{End, Input, Outcome};
use crate::gate::records::record::{Binding, Job, Launch, Record, Work};
use crate::gate::secrets::patterns::Redactor;
use crate::gate::workflow::driver::{RETRY_AFTER, differences, next_change};
use crate::guest::Guest;
use crate::host::failpoint::failpoint;
use crate::model::units::Size;
use crate::model::*;

/// How often in a row a running guest may fail to answer before its command is given up for lost.
const MOST_FAILURES: u32 = 5;

/// What an approved command is given, and nothing else in its VM is.
#[derive(Default)]
pub struct Permit {
    egress: Vec<EgressRule>,
    credentials: BTreeMap<String, String>,
}

/// One command under way.
struct Run<'a> {
    record: &'a Record,
    job: &'a Job,
    launch: &'a Launch,
    permit: Permit,
    trace: Trace,
    /// Set once its output may have a gap.
    was_rejoined: bool,
}

impl Gate {
    pub(in crate::gate) fn check_allowance(
        &self,
        namespace: &Name,
        allowance: &Allowance,
    ) -> Result<(Vec<EgressRule>, Vec<Name>)> {
        let egress = allowance.egress.iter().map(|rule| rule.parse()).collect::<Result<_>>();
        let names = allowance.credentials.iter().map(|name| name.parse()).collect::<Result<Vec<Name>>>();
        let names = names.and_then(|names| self.fleet.check_credentials(namespace, &names).map(|()| names));
        egress.and_then(|egress| Ok((egress, names?))).context("policy grants what cannot be given")
    }

    pub(in crate::gate) async fn permit(&self, action: &Action, allowance: &Allowance) -> Result<Permit> {
        let (egress, names) = self.check_allowance(&action.namespace, allowance)?;
        let mut credentials = BTreeMap::new();
        for (name, secret) in self.fleet.fetch_credentials(&action.namespace, &names).await? {
            let value = String::from_utf8(secret.0).ok().filter(|value| !value.contains('\0'));
            let value = value.ok_or_else(|| Error::invalid(format!("the credential {name} is not text")))?;
            credentials
                .insert(format!("TORPOR_CREDENTIAL_{}", name.to_uppercase().replace(['-', '.'], "_")), value);
        }
        Ok(Permit { egress, credentials })
    }

    pub(in crate::gate) async fn run(&self, record: &Record, guest: Guest, permit: Permit) -> Outcome {
        let Some(mut run) = Run::of(record, permit) else { return Outcome::default() };
        let (vm, not_started) = (&record.action.vm_id, |error| {
            (End::NotStarted, Some(record.explain("it could not start", error)))
        });
        let end = match &run.job.work {
            _ if guest.is_closed() => not_started(guest.closed().await),
            Work::RestoreWorkspace(id) => match self.fleet.open_workspace(vm, id).await {
                Err(error) => not_started(error),
                Ok(workspace) => match workspace.write_to(&guest).await {
                    Ok(()) => (End::Exited(0), None),
                    Err(error) => {
                        (End::Exited(1), Some(record.explain("some files were not restored", error)))
                    }
                },
            },
            Work::Command(command) => {
                let spec = CommandSpec {
                    argv: classify::argv(command),
                    env: run.permit.credentials.clone(),
                    cwd: run.job.cwd.clone(),
                    timeout_ms: run.job.timeout.map(|timeout| timeout.as_millis() as u64),
                    ..CommandSpec::default()
                };
                let listed = vec![run.launch.tag.clone(), run.redactor().hide(&run.job.work.line())];
                let grant = self.fleet.grant_egress(vm, run.permit.egress.clone());
                let command = guest.spawn_gated(&spec, listed).await;
                failpoint("action.spawned").unwrap_or_default();
                match run.follow(command, grant).await {
                    Ok(status) => (End::Exited(status), None),
                    Err(_) => self.find_again(&mut run).await,
                }
            }
        };
        self.outcome(run, end).await
    }

    /// Takes up a command that an earlier orchestrator started.
    pub(in crate::gate) async fn rejoin(&self, record: &Record) -> Outcome {
        let Some(mut run) = Run::of(record, Permit::default()) else { return Outcome::default() };
        let (namespace, allowance) = (&record.action.namespace, &run.job.allowance);
        let egress = self.check_allowance(namespace, allowance).map(|it| it.0).unwrap_or_default();
        run.permit.egress = egress;
        let _awake = self.fleet.keep_awake(&record.action.vm_id, format!("the action {}", record.action.id));
        let end = match run.job.work {
            Work::Command(_) => self.find_again(&mut run).await,
            Work::RestoreWorkspace(_) => (End::Unknown, Some("the orchestrator ended while it ran".into())),
        };
        // Its credentials were not kept, so they could not be told from the rest.
        let is_withheld = !allowance.credentials.is_empty();
        if is_withheld {
            run.trace = Trace::default();
        }
        let mut outcome = self.outcome(run, end).await;
        if is_withheld {
            outcome.detail.get_or_insert("its output is withheld: it may hold its credentials".into());
        }
        outcome
    }

    /// A VM that was put to sleep is not woken for this: the command goes on when the VM does.
    async fn find_again(&self, run: &mut Run<'_>) -> (End, Option<String>) {
        let (vm, mut failures) = (&run.record.action.vm_id, 0);
        let lost = loop {
            let mut events = self.fleet.bus.subscribe();
            let grant = self.fleet.grant_egress(vm, run.permit.egress.clone());
            let error = match self.fleet.guest_if_awake(vm, run.launch.epoch).await {
                Ok(Some(guest)) => match run.attach(&guest, grant).await {
                    Ok(status) => return (End::Exited(status), None),
                    Err(error) => error,
                },
                Ok(None) => {
                    // The grant stays, so that connections made at the wake wait for it to be bound.
                    let stirs = |change: &Change| match change {
                        Change::Vm(it) => it.id == *vm && it.state != VmState::Hibernated,
                        change => *change == Change::VmDeleted(vm.clone()),
                    };
                    next_change(&mut events, stirs).await;
                    failures = 0;
                    continue;
                }
                Err(error) => error,
            };
            failures += u32::from(!self.fleet.is_stopping());
            if matches!(error.kind, ErrorKind::Conflict | ErrorKind::NotFound) || failures > MOST_FAILURES {
                break error;
            }
            tokio::time::sleep(RETRY_AFTER * failures.saturating_sub(1).max(self.fleet.is_stopping().into()))
                .await;
        };
        (
            End::Unknown,
            Some(run.record.explain("it may have run, and is not tried again", Error { hint: None, ..lost })),
        )
    }

    async fn outcome(&self, run: Run<'_>, (end, detail): (End, Option<String>)) -> Outcome {
        let (record, redactor) = (run.record, run.redactor());
        let mut outcome = Outcome { end, detail, ..Outcome::default() };
        if run.trace.was_stopped {
            outcome.detail = Some(format!("it was stopped after printing more than {}", Size(MOST_OUTPUT)));
        } else if run.was_rejoined && outcome.end != End::Exited(0) {
            outcome
                .detail
                .get_or_insert("it was out of sight for a time, so some output may be missing".into());
        }
        if matches!(outcome.end, End::Exited(_)) && !record.action.state.has_ended() {
            let guest = self.fleet.running_guest(&record.action.vm_id.clone().into());
            if record.action.risk == Risk::Medium {
                let changes = self.workspace_changes(&record.action, &guest, &redactor).await;
                outcome.changes = Some(changes.unwrap_or_else(changes::unknown));
            }
            if let (Some(undo), Ok(guest)) = (&record.undo, &guest) {
                outcome.undo_bindings = adopt_new_scripts(guest, undo).await;
            }
        }
        (outcome.stdout, outcome.stderr, outcome.dropped_bytes) =
            tokio::task::block_in_place(|| run.trace.finish(&redactor));
        outcome
    }

    async fn workspace_changes(
        &self,
        action: &Action,
        guest: &Result<Guest>,
        redactor: &Redactor,
    ) -> Result<FileChanges> {
        let id = action.snapshot.as_ref().ok_or_else(|| Error::failed("it has no checkpoint"))?;
        let checkpoint =
            self.fleet.open_workspace(&action.vm_id, id).await.map_err(|error| match error.kind {
                ErrorKind::Conflict => Error::exhausted("the workspace is too large to compare"),
                _ => error,
            })?;
        changes::since(&checkpoint, &guest.clone()?, redactor).await
    }

    /// Runs an action's compensating command, and returns when that has ended.
    pub async fn compensate(self: &Arc<Self>, id: &ActionId, by: String) -> Result<Action> {
        let (gate, own_id) = (self.clone(), id.clone());
        crate::host::finish(async move { gate.try_compensate(&own_id, by).await })
            .await
            .with_context(|| format!("cannot compensate {id}"))
    }

    async fn try_compensate(&self, id: &ActionId, by: String) -> Result<Action> {
        let record = self.record(id)?;
        record.check_compensable()?;
        let undo = record
            .undo
            .as_ref()
            .ok_or_else(|| Error::conflict("its compensating command is no longer kept"))?;
        let vm = &record.action.vm_id;
        let _awake = self.fleet.keep_awake(vm, format!("the action {id}"));
        let epoch = self.fleet.check_can_act(vm)?;
        let permit = self.permit(&record.action, &undo.allowance).await?;
        let guest = self.fleet.guest_in_epoch(vm, epoch).await?;
        if let Some(paths) = differences(&guest, undo, &undo.bindings).await? {
            return Err(Error::conflict(
                record.redactor().hide(&format!("{paths} changed after it was approved")),
            )
            .safe("nothing was run")
            .hint(format!("put it back, or ask afresh with torpor act {}", record.action.vm_name())));
        }
        let record = self.apply(id, Input::Compensate { by, epoch })?;
        let outcome = self.run(&record, guest, permit).await;
        self.conclude(id, outcome).await.map_or_else(|| self.action(id), |ended| Ok(ended.action))
    }
}

/// A command may write its own undo script. One that did not exist at the approval is bound as it is left.
async fn adopt_new_scripts(guest: &Guest, undo: &Job) -> Option<Vec<Binding>> {
    undo.bindings.iter().find(|it| it.fingerprint.is_none())?;
    let paths = paths_of(&undo.bindings);
    let found = guest.files(undo.cwd.clone()).await.ok()?.read(&paths, DIGESTS).await.ok()?;
    let bindings =
        undo.bindings.iter().zip(paths).zip(found).map(|((bound, path), found)| match bound.fingerprint {
            Some(_) => bound.clone(),
            None => bind(path, found.as_ref(), false),
        });
    Some(bindings.collect())
}

impl<'a> Run<'a> {
    fn of(record: &'a Record, permit: Permit) -> Option<Self> {
        let (job, launch) = (record.job.as_ref().or(record.undo.as_ref())?, record.launch.as_ref()?);
        Some(Self { record, job, launch, permit, trace: Trace::default(), was_rejoined: false })
    }

    fn redactor(&self) -> Redactor {
        self.record.redactor().with(self.permit.credentials.values().cloned())
    }

    async fn follow(&mut self, command: Result<Command>, grant: EgressGrant) -> Result<i32> {
        let command = command?;
        grant.bind(command.id);
        self.trace.follow(command, self.record.action.risk == Risk::Low).await
    }

    async fn attach(&mut self, guest: &Guest, grant: EgressGrant) -> Result<i32> {
        let listed = guest.commands().await?;
        let own = listed.iter().find(|it| it.gated && it.argv.first() == Some(&self.launch.tag));
        let command =
            guest.attach(own.ok_or_else(|| Error::not_found("its guest has no trace of it"))?.id).await?;
        // The guest sends again all that it kept.
        (self.trace, self.was_rejoined) = (Trace::default(), true);
        self.follow(Ok(command), grant).await
    }
}
