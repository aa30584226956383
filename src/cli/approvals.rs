//! Verbs of those who answer for actions: `approve`, `deny`, `cancel`, `compensate`, `renew` and `audit`.

use std::io;
use std::process::ExitCode;

use clap::Args;

use super::review::{self, follow, summary};
use super::{Invocation, Verb, output, progress, succeeded_if, usage};
use crate::model::*;

/// Approve a pending action, and wait for it to end or for its delay to begin
///
/// It exits 0 once the approval is recorded, however the action then ends.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor approve act-5d1e20c4a9b7
  torpor approve act-5d1e20c4a9b7 --yes --revision 1")]
pub struct Approve {
    /// The action's id
    #[arg(value_parser = usage::action_id)]
    id: ActionId,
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
        let (id, client) = (self.id, call.connect().await?);
        let shown = client.action(&id).await?;
        let confirm = shown.confirmation().map(String::from);
        // The orchestrator refuses any other, and says why better than a question would.
        if !self.yes && shown.state == ActionState::Pending {
            let details = format!("{}\n\n{}\n", review::details(&shown), review::recap(&shown));
            let what = format!("approve {id} on {}", shown.vm_name());
            match &confirm {
                Some(word) => output::confirm_by_typing(&details, &what, word)?,
                None => output::confirm(&details, &what)?,
            }
        }
        // No pending action is at revision 0, so what became pending unseen is refused too.
        let is_seen = self.yes || shown.state == ActionState::Pending;
        let revision = if is_seen { self.revision.unwrap_or(shown.revision) } else { 0 };
        let action =
            client.approve(&id, &ApproveRequest { revision: Some(revision), confirm, note: None }).await?;
        output::note(format!("approved {id}"));
        match follow(call, &client, action, if self.no_wait { Until::Recorded } else { Until::Settled }).await
        {
            Ok(action) if action.state == ActionState::Succeeded => output::note(format!("{id} succeeded")),
            Ok(action) if action.is_waiting() => output::note(review::standing(&action)),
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
    #[arg(long, allow_hyphen_values = true)]
    reason: Option<String>,
}

impl Verb for Deny {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let request = DenyRequest { reason: self.reason };
        call.report(&call.connect().await?.deny(&self.id, &request).await?, summary)
    }
}

/// Stop an action that has not started, also in the delay after its approval
#[derive(Args)]
#[command(after_help = "Examples:
  torpor cancel act-5d1e20c4a9b7 --reason 'wrong order'")]
pub struct Cancel {
    /// The action's id
    #[arg(value_parser = usage::action_id)]
    id: ActionId,
    /// Why, for the record
    #[arg(long, allow_hyphen_values = true)]
    reason: Option<String>,
}

impl Verb for Cancel {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let request = DenyRequest { reason: self.reason };
        call.report(&call.connect().await?.cancel(&self.id, &request).await?, summary)
    }
}

/// Undo an action with the compensating command that was approved with it
#[derive(Args)]
#[command(after_help = "Examples:
  torpor compensate act-5d1e20c4a9b7")]
pub struct Compensate {
    /// The action's id
    #[arg(value_parser = usage::action_id)]
    id: ActionId,
}

impl Verb for Compensate {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let (id, client) = (self.id, call.connect().await?);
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
    #[arg(value_parser = usage::action_id)]
    id: ActionId,
}

impl Verb for Renew {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        call.report(&call.connect().await?.renew_evidence(&self.id).await?, |it| {
            let until = output::or_absent(it.evidence_kept_until.map(output::moment));
            format!("the evidence of {} is kept until {until}", it.id)
        })
    }
}

/// Export the audit log as JSON lines; verify checks its chain
#[derive(Args)]
#[command(after_help = "Examples:
  torpor audit > audit.jsonl
  torpor audit --after 1200 | jq 'select(.event == \"approved\")'")]
pub struct Audit {
    /// Start after the entry with this number
    #[arg(long, value_name = "SEQ", default_value_t = 0)]
    after: u64,
}

impl Verb for Audit {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let mut unfinished = Vec::new();
        let print_whole_lines = |piece: &[u8]| {
            unfinished.extend_from_slice(piece);
            let end = unfinished.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
            output::write_guest_text(
                io::stdout(),
                &String::from_utf8_lossy(unfinished.drain(..end).as_slice()),
            )
        };
        call.connect().await?.audit(self.after, print_whole_lines).await.map(|()| ExitCode::SUCCESS)
    }
}
