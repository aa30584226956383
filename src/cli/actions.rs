//! Verbs that ask the risk gate and look at its actions: `classify`, `act`, `restore-workspace`, `actions`
//! and `action`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::output::{self, or_absent};
use super::review::{self, follow};
use super::table::{Fields, table};
use super::{Invocation, Verb, progress, succeeded_if, usage};
use crate::daemon;
use crate::gate::{InForce, PolicyFile};
use crate::model::units::Span;
use crate::model::{self, *};

/// How much of a command a row of the list shows.
const COMMAND_COLUMN: usize = 60;

/// Say which tier a command would get, and why; nothing is run
#[derive(Args)]
#[command(after_help = "Examples:
  torpor classify -- git push --force
  torpor classify -- 'cat ids | xargs kubectl delete pod'
  torpor classify --policy new.toml --namespace dev -- ./migrate up")]
pub struct Classify {
    /// Rate it as in this namespace
    #[arg(long, value_name = "N")]
    namespace: Option<Name>,
    /// Try this policy file in place of the one in force
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// One shell line, or a program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Verb for Classify {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let request =
            ClassifyRequest { command: self.command, namespace: self.namespace.unwrap_or_default() };
        let rating = if let Some(file) = self.policy {
            let rules =
                InForce::of_file(&file).map_err(|error| Error { kind: ErrorKind::Failed, ..error })?;
            rules.rate(&request)?
        } else if call.settings.remote_socket.is_some() {
            call.connect().await?.classify(&request).await?
        } else if let Some(client) = daemon::connect_existing(&call.settings).await {
            client.classify(&request).await?
        } else {
            // A question is no reason to start an orchestrator.
            PolicyFile::new(&call.settings).in_force().rate(&request)?
        };
        rating.warnings.iter().for_each(|warning| output::warn(warning));
        call.report(&rating, |it| {
            Fields::default()
                .add("risk", it.risk)
                .add("reason", &it.reason)
                .each("approvers", Some(it.approvals_needed).filter(|count| *count > 0))
                .each("preview", &it.preview)
                .each("if approved", review::grants(&it.allowance))
                .render()
        })
    }
}

/// What every request to the gate can say.
#[derive(Args)]
struct Asking {
    /// Raise it to medium, high or critical; it is never lowered
    #[arg(long, value_name = "TIER")]
    risk: Option<Risk>,
    /// A shell line that undoes it; a critical action needs one
    #[arg(long, value_name = "CMD", allow_hyphen_values = true)]
    compensate: Option<String>,
    /// Why it is needed, for the person who decides
    #[arg(long, allow_hyphen_values = true)]
    reason: Option<String>,
    /// What the agent was asked, for the record
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// What the agent read, for the record; may be repeated
    #[arg(long = "source", value_name = "TEXT")]
    sources: Vec<String>,
    /// A request that repeats this key gets the first action, and runs nothing
    #[arg(long)]
    key: Option<String>,
    /// Return once the action waits for approval, or runs
    #[arg(long)]
    no_wait: bool,
}

impl Asking {
    async fn ask(self, call: &Invocation, vm: &VmRef, work: ActRequest) -> Result<model::Action> {
        let Self { risk, compensate, reason, prompt, sources, key, no_wait } = self;
        let request = ActRequest { risk, compensate, reason, prompt, sources, key, ..work };
        let client = call.connect().await?;
        let action = progress::during("preparing the action", client.act(vm, &request)).await?;
        action.warnings.iter().for_each(|warning| output::warn(warning));
        if action.is_waiting() {
            output::note(review::standing(&action));
        }
        follow(call, &client, action, if no_wait { Until::Recorded } else { Until::Ended }).await
    }
}

fn status(action: &model::Action) -> ExitCode {
    succeeded_if(action.state == ActionState::Succeeded || !action.state.has_ended())
}

/// Run a command through the risk gate, which may ask a person first
///
/// It waits for the action to end, and exits 0 only if it succeeded. Interrupting it cancels nothing.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor act billing --reason 'schema 42' -- ./migrate up
  torpor act billing --key order-1182 --compensate 'charge --order 1182' --no-wait -- refund --order 1182")]
pub struct Act {
    /// The VM to run it in
    #[arg(value_name = "NAME")]
    vm: VmRef,
    #[command(flatten)]
    asking: Asking,
    /// The directory to start in
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Kill the command after this long
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    timeout: Option<Span>,
    /// One shell line, or a program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Verb for Act {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { vm, asking, cwd, timeout, command } = self;
        let work = ActRequest { command, cwd, timeout, ..ActRequest::default() };
        Ok(status(&asking.ask(call, &vm, work).await?))
    }
}

/// Put /workspace back as a workspace snapshot has it; memory and processes stay
///
/// It is an action like any other, and first saves what it overwrites.
#[derive(Args)]
#[command(after_help = "Examples:
  id=$(torpor snapshot coder --workspace --json | jq -r .id)
  torpor restore-workspace coder $id")]
pub struct RestoreWorkspace {
    /// The VM whose files are restored
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// One of its workspace snapshots
    #[arg(value_parser = usage::snapshot_id)]
    snapshot: SnapshotId,
    #[command(flatten)]
    asking: Asking,
}

impl Verb for RestoreWorkspace {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { vm, snapshot, asking } = self;
        let work = ActRequest { restore_workspace: Some(snapshot.clone()), ..ActRequest::default() };
        let action = asking.ask(call, &vm, work).await?;
        if let (false, ActionState::Succeeded, Some(saved)) = (call.json, action.state, &action.snapshot) {
            output::print(format!(
                "restored the workspace of {vm} from {snapshot}; {saved} holds what it replaced"
            ))?;
        }
        Ok(status(&action))
    }
}

/// List actions, ended ones too, oldest first
#[derive(Args)]
#[command(after_help = "Examples:
  torpor actions --state pending
  torpor actions billing --json")]
pub struct Actions {
    /// Only those of this VM
    #[arg(value_name = "NAME")]
    vm: Option<VmRef>,
    /// Only those in this state
    #[arg(long)]
    state: Option<ActionState>,
}

impl Verb for Actions {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let mut actions = call.connect().await?.actions().await?;
        let when_empty = match actions.is_empty() {
            true => "There are no actions. Request one with: torpor act NAME -- CMD...",
            false => "There are no such actions.",
        };
        // By name and not by a look-up, because an action's record outlives its VM.
        actions.retain(|it| match &self.vm {
            Some(VmRef::Name(name)) => it.vm_name() == *name,
            Some(VmRef::Id(id)) => it.vm_id == *id,
            None => true,
        });
        actions.retain(|it| self.state.is_none_or(|state| it.state == state));
        call.list(&actions, when_empty, |actions| {
            let rows = actions.iter().map(|it| {
                [
                    it.id.to_string(),
                    it.vm_name().to_string(),
                    it.risk.to_string(),
                    it.state.to_string(),
                    or_absent(it.exit_code),
                    output::age(it.created_at),
                    it.requested_by.clone(),
                    text::shorten(&it.command, COMMAND_COLUMN).into_owned(),
                ]
            });
            table(["ID", "VM", "RISK", "STATE", "EXIT", "AGE", "BY", "COMMAND"], rows)
        })
    }
}

/// Show an action: what it would do, who asks and why, its evidence, and how it ended
#[derive(Args)]
#[command(after_help = "Examples:
  torpor action act-5d1e20c4a9b7
  torpor action act-5d1e20c4a9b7 --wait --json")]
pub struct Action {
    /// The action's id
    #[arg(value_parser = usage::action_id)]
    id: ActionId,
    /// Wait for it to end first
    #[arg(long)]
    wait: bool,
}

impl Verb for Action {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let (id, client) = (self.id, call.connect().await?);
        let action = match self.wait {
            true => progress::during(&format!("waiting for {id}"), client.await_action(&id)).await?,
            false => client.action(&id).await?,
        };
        call.report(&action, |it| match it.is_waiting() || it.can_be_compensated() {
            true => format!("{}\n\n{}", review::details(it), review::standing(it)),
            false => review::details(it),
        })
    }
}
