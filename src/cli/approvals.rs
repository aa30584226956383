//! Verbs of those who answer for actions: `approve`, `deny`, `amend`, `cancel`, `compensate` and `renew`.

use std::io;
use std::process::ExitCode;

use clap::Args;

use super::follow::wait_and_show;
use super::ids::ActionArgument;
use super::review::{self, summary};
use super::{Invocation, Verb, output, progress, succeeded_if};
use crate::api::Client;
use crate::model::units::Limit;
use crate::model::*;

/// Approve pending actions, and wait for each to end or for its delay to begin
///
/// Each is shown and confirmed in turn. It exits 0 once all approvals are recorded, however the actions
/// then end.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor approve act-5d1e20c4a9b7 --note 'checked with the team'
  torpor approve act-5d1e20c4a9b7 --yes --revision 1
  torpor approve act-5d1e20c4a9b7 --for 1h")]
pub struct Approve {
    /// The actions' ids
    #[arg(value_name = "ID", required = true)]
    ids: Vec<ActionArgument>,
    /// A remark for the requester and the record
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    note: Option<String>,
    /// Allow a connection for this long, such as 1h, and not just once
    #[arg(long = "for", value_name = "DURATION", allow_hyphen_values = true)]
    allow_for: Option<Limit>,
    /// Allow a connection from now on, by giving its VM an egress rule
    #[arg(long, conflicts_with = "allow_for")]
    always: bool,
    /// Do not ask, not even for a critical action's typed confirmation
    #[arg(long, short)]
    yes: bool,
    /// Refuse unless its evidence is still this revision, the one that you read
    #[arg(long, value_name = "N")]
    revision: Option<u32>,
    /// Return once the approval is recorded
    #[arg(long)]
    no_wait: bool,
}

impl Verb for Approve {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        answer_each(call, &client, &self.ids, async |id| self.approve(call, &client, id).await).await
    }
}

impl Approve {
    async fn approve(&self, call: &Invocation, client: &Client, id: &ActionId) -> Result<Action> {
        let shown = client.action(id).await?;
        let confirm = shown.confirmation().map(String::from);
        // The orchestrator refuses one that is not pending, and says why better than a question would.
        let is_pending = shown.state == ActionState::Pending;
        if is_pending && !self.yes {
            let details = format!("{}\n\n{}\n", review::details(&shown), review::recap(&shown));
            let what = format!("approve {id} on {}", shown.vm_name());
            match &confirm {
                Some(word) => output::confirm_by_typing(&details, &what, word)?,
                None => output::confirm(&details, &what)?,
            }
        } else if is_pending && self.ids.len() > 1 {
            output::note(format!("\n{id} on {}\n{}", shown.vm_name(), review::recap(&shown)));
        }
        // No pending action is at revision 0, so what became pending unseen is refused too.
        let revision = if self.yes || is_pending { self.revision.unwrap_or(shown.revision) } else { 0 };
        let allow_for = if self.always { Some(Limit::Never) } else { self.allow_for };
        let request =
            ApproveRequest { revision: Some(revision), confirm, note: self.note.clone(), allow_for };
        let approved = client.approve(id, &request).await?;
        output::note(format!("approved {id}"));
        let until = if self.no_wait { Until::Recorded } else { Until::Settled };
        let action = match wait_and_show(call, client, approved.clone(), until).await {
            Ok(action) => action,
            Err(error) => {
                output::note(error.report());
                return Ok(approved);
            }
        };
        if action.state == ActionState::Succeeded {
            output::note(format!("{id} succeeded"));
        } else if action.is_waiting() || action.valid_until.is_some() {
            output::note(review::standing(&action));
        }
        Ok(action)
    }
}

/// Answers the actions in turn, whichever fail. As JSON, one id gives an object and several give an array.
async fn answer_each(
    call: &Invocation,
    client: &Client,
    ids: &[ActionArgument],
    answer: impl AsyncFn(&ActionId) -> Result<Action>,
) -> Result<ExitCode> {
    let mut answered = Vec::new();
    for id in ids {
        match async { answer(&id.id(client).await?).await }.await {
            Ok(action) => answered.push(action),
            Err(error) if ids.len() == 1 => return Err(error),
            Err(error) => output::note(error.report()),
        }
    }
    match answered.as_slice() {
        _ if !call.json => {}
        [action] if ids.len() == 1 => output::print_json(action)?,
        actions => output::print_json(&actions)?,
    }
    Ok(succeeded_if(answered.len() == ids.len()))
}

/// Deny pending actions, so that they never run
#[derive(Args)]
#[command(after_help = "Examples:
  torpor deny act-5d1e20c4a9b7 --reason 'not during business hours'")]
pub struct Deny {
    /// The actions' ids
    #[arg(value_name = "ID", required = true)]
    ids: Vec<ActionArgument>,
    /// Why, for whoever asked
    #[arg(long, allow_hyphen_values = true)]
    reason: Option<String>,
}

impl Verb for Deny {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let request = DenyRequest { reason: self.reason };
        let deny = async |id: &ActionId| {
            let denied = client.deny(id, &request).await?;
            if !call.json {
                output::print(summary(&denied))?;
            }
            Ok(denied)
        };
        answer_each(call, &client, &self.ids, deny).await
    }
}

/// Put an edited command in a pending action's place
///
/// The new action is rated and dry-run afresh, in the same directory and with the same stdin, and waits for
/// approval whatever its tier. The original can never run, and its requester is told.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor amend act-5d1e20c4a9b7 --note 'only the old ones' -- rm -r logs/2025")]
pub struct Amend {
    /// The action's id
    id: ActionArgument,
    /// A shell line that undoes the new command [default: the original's]
    #[arg(long, value_name = "CMD", allow_hyphen_values = true)]
    compensate: Option<String>,
    /// A remark for the requester and the record
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    note: Option<String>,
    /// One shell line, or a program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Verb for Amend {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { id, compensate, note, command } = self;
        let client = call.connect().await?;
        let id = id.id(&client).await?;
        let request = AmendRequest { command, compensate, note };
        let new = progress::during("preparing the new action", client.amend(&id, &request)).await?;
        call.report(&new, |new| format!("{} takes the place of {id}\n{}", new.id, review::standing(new)))?;
        if new.state.has_ended() {
            return Err(review::failure(&new));
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Withdraw an action, also in the delay after its approval, or stop it if it runs
///
/// A running command gets SIGTERM, and five seconds later SIGKILL. What it has done so far stays done.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor cancel act-5d1e20c4a9b7 --reason 'wrong order'")]
pub struct Cancel {
    /// The action's id
    id: ActionArgument,
    /// Why, for the record
    #[arg(long, allow_hyphen_values = true)]
    reason: Option<String>,
}

impl Verb for Cancel {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let request = DenyRequest { reason: self.reason };
        let client = call.connect().await?;
        call.report(&client.cancel(&self.id.id(&client).await?, &request).await?, summary)
    }
}

/// Undo an action with the compensating command that was approved with it
#[derive(Args)]
#[command(after_help = "Examples:
  torpor compensate act-5d1e20c4a9b7")]
pub struct Compensate {
    /// The action's id
    id: ActionArgument,
}

impl Verb for Compensate {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let id = self.id.id(&client).await?;
        let action = progress::during(&format!("compensating {id}"), client.compensate(&id)).await?;
        let undo =
            action.compensation.as_ref().ok_or_else(|| Error::failed(format!("{id} has no compensation")))?;
        if call.json {
            output::print_json(&action)?;
        } else {
            output::write_guest_text(io::stdout(), &undo.stdout)?;
            output::write_guest_text(io::stderr(), &undo.stderr)?;
        }
        let why = undo.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
        let status = undo.exit_code.map(|status| format!(" with status {status}")).unwrap_or_default();
        output::note(match undo.state {
            UndoState::Succeeded => summary(&action),
            UndoState::Failed => Error::failed(format!("the compensation of {id} failed{status}{why}"))
                .hint(format!("torpor compensate {id} again, once the cause is mended"))
                .report(),
            _ => Error::failed(format!("the compensation of {id} has an unknown outcome{why}"))
                .hint("look at what it acts on, and finish by hand")
                .report(),
        });
        Ok(succeeded_if(undo.state == UndoState::Succeeded))
    }
}

/// Keep an ended action's evidence for the retention maximum, from now
#[derive(Args)]
#[command(after_help = "Examples:
  torpor renew act-5d1e20c4a9b7")]
pub struct Renew {
    /// The action's id
    id: ActionArgument,
}

impl Verb for Renew {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        call.report(&client.renew_evidence(&self.id.id(&client).await?).await?, |action| {
            let until = output::or_absent(action.evidence_kept_until.map(output::moment));
            format!("the evidence of {} is kept until {until}", action.id)
        })
    }
}
