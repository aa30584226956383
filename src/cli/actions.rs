//! Verbs of the risk gate: `act`, `actions`, `action`, `approve` and `deny`.

use std::io;
use std::process::ExitCode;

use clap::Args;

use super::output::{self, or_absent};
use super::table::{Fields, table};
use super::{Invocation, Verb, progress, succeeded_if, usage};
use crate::api::Client;
use crate::model::{self, *};

/// How much of a command a row of the list shows.
const COMMAND_COLUMN: usize = 60;

/// Run a command through the risk gate, which may ask a person first
///
/// It waits for the action to end, and exits 0 only if it succeeded.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor act billing --risk high --reason 'schema 42' -- ./migrate up
  torpor act billing --risk high --no-wait --json -- ./migrate up")]
pub struct Act {
    /// The VM to run it in
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// low, medium, high or critical
    #[arg(long, value_name = "TIER")]
    risk: Option<Risk>,
    /// Why it is needed, for the person who decides
    #[arg(long)]
    reason: Option<String>,
    /// Return once the action waits for approval, or runs
    #[arg(long)]
    no_wait: bool,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Verb for Act {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let request = ActRequest {
            command: self.command,
            risk: self.risk,
            reason: self.reason,
            ..ActRequest::default()
        };
        let client = call.connect().await?;
        let action = progress::during("preparing the action", client.act(&self.vm, &request)).await?;
        if action.state == ActionState::Pending {
            output::note(how_to_decide(&action));
        }
        if self.no_wait && !action.state.has_ended() {
            return call.report(&action, summary);
        }
        let action = follow(call, &client, action).await?;
        Ok(succeeded_if(action.state == ActionState::Succeeded))
    }
}

fn how_to_decide(action: &model::Action) -> String {
    let model::Action { id, risk, .. } = action;
    let lapse = action.expires_at.map(|at| format!(", and expires in {}", output::time_left(at)));
    format!(
        "{id} is {risk} risk: it waits for approval{}\n  \
         torpor approve {id}, or press a in the console\n  \
         torpor deny {id}",
        lapse.unwrap_or_default()
    )
}

/// Waits for an action's end, prints its output, and says why if it did not succeed.
async fn follow(call: &Invocation, client: &Client, mut action: model::Action) -> Result<model::Action> {
    if !action.state.has_ended() {
        let id = action.id;
        let ended = progress::during(&format!("waiting for {id}"), client.await_action(&id)).await;
        action = ended.map_err(|error| {
            Error::new(error.kind, format!("cannot follow {id}: {error}"))
                .safe("it is on record, and runs at most once")
                .hint(format!("torpor action {id}"))
        })?;
    }
    if call.json {
        output::print_json(&action)?;
    } else {
        output::write_guest_text(io::stdout(), &action.stdout)?;
        output::write_guest_text(io::stderr(), &action.stderr)?;
    }
    if action.state != ActionState::Succeeded {
        output::note(failure(&action).report());
    }
    Ok(action)
}

fn failure(action: &model::Action) -> Error {
    let (id, vm) = (&action.id, vm_of(action));
    let by = action.decided_by.as_ref().map(|who| format!(" by {who}")).unwrap_or_default();
    let what = match (action.state, action.exit_code) {
        (ActionState::Denied | ActionState::Cancelled, _) => format!("was {}{by}", action.state),
        (ActionState::Expired, _) => "expired".into(),
        (ActionState::Unknown, _) => "has an unknown outcome".into(),
        (ActionState::Failed, Some(status)) => format!("failed with status {status}"),
        (ActionState::Failed, None) => "failed".into(),
        (state, _) => format!("is {state}"),
    };
    let why = action.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    let error = Error::failed(format!("{id} {what}{why}"));
    match (action.state, &action.snapshot) {
        (ActionState::Denied | ActionState::Cancelled | ActionState::Expired, _) => {
            error.safe("the command did not run")
        }
        (_, Some(before)) => error
            .safe(format!("a snapshot holds {vm} as it was before"))
            .hint(format!("torpor restore {vm} --snapshot {before}")),
        (_, None) => error,
    }
}

/// List actions, ended ones too, oldest first
#[derive(Args)]
#[command(after_help = "Examples:
  torpor actions --json | jq '.[] | select(.state == \"pending\")'")]
pub struct Actions {}

impl Verb for Actions {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let actions = call.connect().await?.actions().await?;
        call.list(&actions, "There are no actions. Request one with: torpor act NAME -- CMD...", |actions| {
            let rows = actions.iter().map(|it| {
                [
                    it.id.to_string(),
                    vm_of(it).to_string(),
                    it.risk.to_string(),
                    it.state.to_string(),
                    or_absent(it.exit_code),
                    output::age(it.created_at),
                    text::shorten(&it.command, COMMAND_COLUMN).into_owned(),
                ]
            });
            table(["ID", "VM", "RISK", "STATE", "EXIT", "AGE", "COMMAND"], rows)
        })
    }
}

/// Show an action, with the end of its output
#[derive(Args)]
#[command(after_help = "Examples:
  torpor action act-5d1e20c4a9b7")]
pub struct Action {
    /// The action's id
    #[arg(value_parser = usage::action_id)]
    id: ActionId,
}

impl Verb for Action {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        call.report(&call.connect().await?.action(&self.id).await?, details)
    }
}

/// Approve a pending action, and wait for it to end
///
/// It exits 0 once the approval is recorded, however the action then ends.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor approve act-5d1e20c4a9b7
  torpor approve act-5d1e20c4a9b7 --yes --no-wait")]
pub struct Approve {
    /// The action's id
    #[arg(value_parser = usage::action_id)]
    id: ActionId,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Return once the approval is recorded
    #[arg(long)]
    no_wait: bool,
}

impl Verb for Approve {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let (id, client) = (self.id, call.connect().await?);
        if !self.yes {
            let action = client.action(&id).await?;
            // The orchestrator refuses an ended one, and says why better than a question would.
            if !action.state.has_ended() {
                output::confirm(&details(&action), &format!("approve {id} on {}", vm_of(&action)))?;
            }
        }
        let action = client.approve(&id, &Default::default()).await?;
        if self.no_wait {
            return call.report(&action, summary);
        }
        output::note(format!("approved {id}"));
        match follow(call, &client, action).await {
            Ok(action) if action.state == ActionState::Succeeded => output::note(format!("{id} succeeded")),
            Ok(_) => {}
            Err(error) => output::note(error.report()),
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Deny a pending action, so that it never runs
#[derive(Args)]
#[command(after_help = "Examples:
  torpor deny act-5d1e20c4a9b7 --reason 'not during business hours'")]
pub struct Deny {
    /// The action's id
    #[arg(value_parser = usage::action_id)]
    id: ActionId,
    /// Why, for whoever asked
    #[arg(long)]
    reason: Option<String>,
}

impl Verb for Deny {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let request = DenyRequest { reason: self.reason };
        call.report(&call.connect().await?.deny(&self.id, &request).await?, summary)
    }
}

fn vm_of(action: &model::Action) -> FullName {
    FullName { namespace: action.namespace.clone(), name: action.vm.clone() }
}

fn summary(action: &model::Action) -> String {
    format!("{} on {} is {}", action.id, vm_of(action), action.state)
}

/// The command is whole, and follows the reason so that a long reason cannot push it off the screen.
fn details(action: &model::Action) -> String {
    Fields::default()
        .add("id", &action.id)
        .add("state", action.state)
        .each("detail", &action.detail)
        .add("requested", format!("{} by {}", output::moment(action.created_at), action.requested_by))
        .each("expires", action.expires_at.filter(|_| !action.state.has_ended()).map(output::moment))
        .each("decided by", &action.decided_by)
        .each("ended", action.ended_at.map(output::moment))
        .each("snapshot", &action.snapshot)
        .each("reason", &action.reason)
        .add("vm", vm_of(action))
        .add("risk", action.risk)
        .add("command", &action.command)
        .each("exit status", action.exit_code)
        .each("stdout", action.stdout.lines())
        .each("stderr", action.stderr.lines())
        .render()
}
