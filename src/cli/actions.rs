//! Verbs that ask the risk gate and look at its actions: `classify`, `act`, `restore-workspace`, `actions`
//! and `action`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::follow::follow;
use super::ids::{ActionArgument, SnapshotArgument};
use super::output::{self, or_absent};
use super::table::{Fields, table};
use super::{Invocation, Verb, progress, succeeded_if};
use super::{review, stdin};
use crate::daemon;
use crate::gate::{Place, PolicyFile, Rules};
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
    /// Rate it for this VM, with its image's directory, its forwards and its egress
    #[arg(long, value_name = "NAME", conflicts_with_all = ["namespace", "policy"])]
    vm: Option<VmRef>,
    /// The directory that it would start in
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Try this policy file in place of the one in force
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// One shell line, or a program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Verb for Classify {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let namespace = self.namespace.unwrap_or_default();
        let place = Place::new(namespace.clone(), ImageConfig::default());
        let request = ClassifyRequest { command: self.command, namespace, cwd: self.cwd, vm: None };
        let rating = if let Some(file) = self.policy {
            let rules = Rules::of_file(&file).map_err(|error| Error { kind: ErrorKind::Failed, ..error })?;
            rules.rate(&place, &request)?
        } else if let Some(vm) = &self.vm {
            let client = call.connect().await?;
            let Vm { namespace, name, .. } = client.vm(vm).await?;
            client.classify(&ClassifyRequest { namespace, vm: Some(name), ..request }).await?
        } else if !call.settings.uses_own_home() {
            call.connect().await?.classify(&request).await?
        } else if let Some(client) = daemon::connect_existing(&call.settings).await {
            client.classify(&request).await?
        } else {
            // A question is no reason to start an orchestrator.
            PolicyFile::new(&call.settings).rules().rate(&place, &request)?
        };
        rating.warnings.iter().for_each(|warning| output::warn(warning));
        call.report(&rating, |rating| {
            let is_behind_snapshot = rating.risk == Risk::Medium && rating.full_snapshot;
            Fields::default()
                .add("risk", rating.risk)
                .add("reason", &rating.reason)
                .each("before it", is_behind_snapshot.then_some("a full snapshot"))
                .each("approvers", Some(rating.approvals_needed).filter(|count| *count > 0))
                .each("preview", &rating.preview)
                .each("if approved", crate::present::grants(&rating.allowance))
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
/// It prints the command's output as it comes, and exits 0 only if the action succeeded. Interrupting it
/// cancels nothing. A file or a pipe on stdin, of up to 64 MiB, is read first and given to the command.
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
    /// Read stdin to its end, however long it takes to begin
    #[arg(long, short = 'i')]
    stdin: bool,
    /// Leave stdin alone, as in a loop that reads from it
    #[arg(long, short, conflicts_with = "stdin")]
    no_stdin: bool,
    /// One shell line, or a program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Verb for Act {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { vm, asking, cwd, timeout, command, stdin: must_read, no_stdin } = self;
        let stdin = if !no_stdin && (must_read || stdin::is_given()) { stdin::read()? } else { None };
        let work = ActRequest { command, cwd, timeout, stdin, ..ActRequest::default() };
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
    snapshot: SnapshotArgument,
    #[command(flatten)]
    asking: Asking,
}

impl Verb for RestoreWorkspace {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { vm, snapshot, asking } = self;
        let snapshot = snapshot.id(&call.connect().await?).await?;
        let work = ActRequest { restore_workspace: Some(snapshot.clone()), ..ActRequest::default() };
        let action = asking.ask(call, &vm, work).await?;
        if !call.json
            && action.state == ActionState::Succeeded
            && let Some(saved) = &action.snapshot
        {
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
    /// Only the latest so many
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
    /// Only those that are older than this action
    #[arg(long, value_name = "ID")]
    before: Option<ActionArgument>,
}

impl Verb for Actions {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { vm, state, limit, before } = self;
        let when_empty = if vm.is_none() && state.is_none() && before.is_none() {
            "There are no actions. Request one with: torpor act NAME -- CMD..."
        } else {
            "There are no such actions."
        };
        let client = call.connect().await?;
        let before = match before {
            Some(before) => Some(before.id(&client).await?),
            None => None,
        };
        let filter =
            ActionFilter { state, vm: vm.map(|vm| vm.to_string()), limit, before, brief: !call.json };
        let actions = client.actions(&filter).await?;
        call.list(&actions, when_empty, |actions| {
            let rows = actions.iter().map(|action| {
                [
                    action.id.to_string(),
                    action.vm_name().to_string(),
                    action.risk.to_string(),
                    action.state.to_string(),
                    or_absent(action.exit_code),
                    output::age(action.created_at),
                    action.requested_by.clone(),
                    text::shorten(&action.command, COMMAND_COLUMN).into_owned(),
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
  torpor action act-5d1e20c4a9b7 --follow
  torpor action act-5d1e20c4a9b7 --script /usr/lib/python3.11/shutil.py
  torpor action act-5d1e20c4a9b7 --wait --json")]
pub struct Action {
    /// The action's id
    id: ActionArgument,
    /// Wait for it to end first
    #[arg(long)]
    wait: bool,
    /// Print its output as it comes, and exit as act would
    #[arg(long, short, conflicts_with = "wait")]
    follow: bool,
    /// Print the exact text of one of the scripts that it would run
    #[arg(long, value_name = "PATH", conflicts_with_all = ["wait", "follow"])]
    script: Option<String>,
}

impl Verb for Action {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let id = self.id.id(&client).await?;
        if let Some(path) = self.script {
            let script = client.script(&id, &ScriptRequest { path }).await?;
            if call.json {
                output::print_json(&script)?;
            } else {
                output::write_guest_text(std::io::stdout(), &script.text.unwrap_or_default())?;
            }
            return Ok(ExitCode::SUCCESS);
        }
        if self.follow {
            return Ok(status(&follow(call, &client, client.action(&id).await?, Until::Ended).await?));
        }
        let action = if self.wait {
            progress::during(&format!("waiting for {id}"), client.await_action(&id)).await?
        } else {
            client.action(&id).await?
        };
        call.report(&action, |action| {
            if action.is_waiting() || action.can_be_compensated() {
                format!("{}\n\n{}", review::details(action), review::standing(action))
            } else {
                review::details(action)
            }
        })
    }
}
