//! An action's way from request to result. Each step is committed before it is taken, so an
//! approval runs its command at most once, whatever crashes.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::fleet::Fleet;
use crate::guest::SpawnOptions;
use crate::host::{self, failpoint::failpoint};
use crate::model::*;

const LONGEST_COMMAND: usize = 128 << 10;
const LONGEST_REASON: usize = 4 << 10;
/// How much of the end of each output stream is kept.
const KEPT_OUTPUT: usize = 64 << 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Record {
    action: Action,
    argv: Vec<String>,
}

pub struct Gate {
    fleet: Arc<Fleet>,
    /// Held from reading an action until its change is committed.
    deciding: Mutex<()>,
    changed: watch::Sender<()>,
}

impl Gate {
    /// Takes up the actions that an earlier orchestrator left open.
    pub fn open(fleet: Arc<Fleet>) -> Result<Arc<Self>> {
        let gate = Arc::new(Self { fleet, deciding: Mutex::default(), changed: watch::Sender::default() });
        for action in gate.actions(0)? {
            let (state, detail) = match action.state {
                ActionState::Preparing => {
                    (ActionState::Failed, "the orchestrator ended before it was ready; it did not run")
                }
                ActionState::Running => (ActionState::Unknown, "the orchestrator ended while it ran"),
                _ => {
                    gate.publish(&action);
                    tokio::spawn(gate.clone().expire_unanswered(action));
                    continue;
                }
            };
            gate.advance(&action.id, action.state, state, |it| it.detail = Some(detail.into()))?;
        }
        Ok(gate)
    }

    pub fn actions(&self, recent: u32) -> Result<Vec<Action>> {
        Ok(self
            .fleet
            .store
            .catalog
            .actions::<Record>(recent)?
            .into_iter()
            .map(|record| record.action)
            .collect())
    }

    pub fn action(&self, id: &ActionId) -> Result<Action> {
        Ok(self.record(id)?.action)
    }

    fn record(&self, id: &ActionId) -> Result<Record> {
        let record = self.fleet.store.catalog.action(id)?;
        record.ok_or_else(|| Error::not_found(format!("there is no action {id}")).hint("torpor actions"))
    }

    pub async fn ended(&self, id: &ActionId) -> Result<Action> {
        let mut changed = self.changed.subscribe();
        loop {
            let action = self.action(id)?;
            if action.state.has_ended() || changed.changed().await.is_err() {
                return Ok(action);
            }
        }
    }

    /// Every action counts as high: it gets a full snapshot, and waits for a person.
    pub async fn submit(
        self: &Arc<Self>,
        vm: &VmRef,
        request: ActRequest,
        requested_by: String,
    ) -> Result<Action> {
        let command = text::shell_line(&request.command);
        if request.command.is_empty() || command.len() > LONGEST_COMMAND {
            return Err(Error::invalid(format!("a command has from 1 to {LONGEST_COMMAND} bytes")));
        }
        if request.risk == Some(Risk::Critical) {
            return Err(Error::invalid("a critical action needs a compensating command"));
        }
        let vm = self.fleet.vm(vm)?;
        let action = Action {
            id: ActionId::from_random(host::random()),
            vm: vm.name,
            vm_id: vm.id,
            namespace: vm.namespace,
            risk: Risk::High,
            state: ActionState::Preparing,
            command,
            exit_code: None,
            reason: request.reason.map(|reason| text::shorten(&reason, LONGEST_REASON).into_owned()),
            requested_by,
            created_at: host::now(),
            expires_at: None,
            decided_by: None,
            ended_at: None,
            detail: None,
            snapshot: None,
            stdout: String::new(),
            stderr: String::new(),
            risk_reason: Default::default(),
            cwd: Default::default(),
            prompt: Default::default(),
            sources: Default::default(),
            key: Default::default(),
            also_requested_by: Default::default(),
            revision: Default::default(),
            approvals_needed: Default::default(),
            approvals: Default::default(),
            delay_seconds: Default::default(),
            runs_at: Default::default(),
            started_at: Default::default(),
            evidence: Default::default(),
            earlier: Default::default(),
            allowance: Default::default(),
            compensation: Default::default(),
            dropped_bytes: Default::default(),
            changes: Default::default(),
            evidence_kept_until: Default::default(),
            kept_until: Default::default(),
            warnings: Default::default(),
        };
        self.save(&Record { action: action.clone(), argv: request.command })?;
        tokio::spawn(self.clone().prepare(action)).await.map_err(|panic| Error::failed(panic.to_string()))?
    }

    async fn prepare(self: Arc<Self>, action: Action) -> Result<Action> {
        let snapshot = match self.fleet.snapshot(&action.vm_id.into(), Cause::Action).await {
            Ok(snapshot) => snapshot,
            Err(error) => {
                self.advance(&action.id, ActionState::Preparing, ActionState::Failed, |it| {
                    it.detail = Some(error.message.clone())
                })?;
                return Err(error);
            }
        };
        let expires_at = host::now() + self.fleet.settings.config.gate.approval_timeout.0;
        let pending = self.advance(&action.id, ActionState::Preparing, ActionState::Pending, |it| {
            (it.snapshot, it.expires_at) = (Some(snapshot.id), Some(expires_at));
        })?;
        tokio::spawn(self.clone().expire_unanswered(pending.clone()));
        Ok(pending)
    }

    async fn expire_unanswered(self: Arc<Self>, action: Action) {
        tokio::time::sleep(action.expires_at.unwrap_or_default().since(host::now())).await;
        // It fails if the action was answered in time.
        let _ = self.advance(&action.id, ActionState::Pending, ActionState::Expired, |_| {});
    }

    pub fn approve(self: &Arc<Self>, id: &ActionId, by: String) -> Result<Action> {
        let running =
            self.advance(id, ActionState::Pending, ActionState::Running, |it| it.decided_by = Some(by));
        let running = running.with_context(|| format!("cannot approve {id}"))?;
        failpoint("action.approved").unwrap_or_default();
        tokio::spawn(self.clone().run(self.record(id)?));
        Ok(running)
    }

    pub fn deny(&self, id: &ActionId, reason: Option<String>, by: String) -> Result<Action> {
        let detail = reason.map(|reason| text::shorten(&reason, LONGEST_REASON).into_owned());
        let denied = self.advance(id, ActionState::Pending, ActionState::Denied, |it| {
            (it.decided_by, it.detail) = (Some(by), detail)
        });
        denied.with_context(|| format!("cannot deny {id}"))
    }

    async fn run(self: Arc<Self>, Record { action, argv }: Record) {
        let vm = VmRef::from(action.vm_id);
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let outcome = async {
            self.fleet.guest(&vm).await.map_err(|error| (ActionState::Failed, error))?;
            let (spec, options) = (
                CommandSpec { argv, ..CommandSpec::default() },
                SpawnOptions { gated: true, ..SpawnOptions::default() },
            );
            let Command { stdin, mut output, .. } =
                self.fleet.spawn(&vm, spec, options).await.map_err(|it| (ActionState::Unknown, it))?;
            drop(stdin);
            loop {
                let (kept, bytes) = match output.recv().await {
                    Some(Output::Stdout(bytes)) => (&mut stdout, bytes),
                    Some(Output::Stderr(bytes)) => (&mut stderr, bytes),
                    Some(Output::Exit(status)) => return Ok(status),
                    Some(Output::Lost(error)) => return Err((ActionState::Unknown, error)),
                    None => return Err((ActionState::Unknown, Error::unavailable("its guest went away"))),
                };
                kept.extend_from_slice(&bytes);
                kept.drain(..kept.len().saturating_sub(KEPT_OUTPUT));
            }
        };
        let (state, exit_code, detail) = match outcome.await {
            Ok(status) => {
                (if status == 0 { ActionState::Succeeded } else { ActionState::Failed }, Some(status), None)
            }
            Err((state, error)) => (state, None, Some(error.message)),
        };
        let ended = self.advance(&action.id, ActionState::Running, state, |it| {
            (it.exit_code, it.detail) = (exit_code, detail);
            [it.stdout, it.stderr] =
                [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        });
        if let Err(error) = ended {
            log::error!("cannot record the end of {}: {error}", action.id);
        }
    }

    /// Moves an action on, if it is still in the state `from`.
    fn advance(
        &self,
        id: &ActionId,
        from: ActionState,
        to: ActionState,
        change: impl FnOnce(&mut Action),
    ) -> Result<Action> {
        let _deciding = self.deciding.lock();
        let mut record = self.record(id)?;
        if record.action.state != from {
            return Err(Error::conflict(format!("it is {}, not {from}", record.action.state))
                .safe("nothing was run or changed"));
        }
        (record.action.state, record.action.ended_at) = (to, to.has_ended().then(host::now));
        change(&mut record.action);
        self.save(&record).map(|()| record.action)
    }

    fn save(&self, record: &Record) -> Result<()> {
        let action = &record.action;
        self.fleet
            .store
            .catalog
            .commit(|transaction| transaction.put_action(&action.id, !action.state.has_ended(), record))?;
        log::info!("the action {} on {} is {}", action.id, action.vm, action.state);
        self.publish(action);
        Ok(())
    }

    fn publish(&self, action: &Action) {
        let reason = (!action.state.has_ended()).then(|| format!("the action {} is open", action.id));
        self.fleet.pin(&action.vm_id, action.id.as_str(), reason);
        self.fleet.bus.publish(Change::Action(Box::new(action.clone())));
        self.changed.send_replace(());
    }
}
