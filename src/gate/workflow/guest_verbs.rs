//! What an agent inside a guest can ask of the gate: always as its own VM, and never an answer to a request.

use std::sync::Arc;

use clap::{Args, Parser};

use super::services::{Actor, Services};
use super::{answers, intake, views};
use crate::fleet::{GuestReply, GuestRequest};
use crate::gate::records::{Operation, Record};
use crate::model::units::Span;
use crate::model::*;

const VERBS: [(&str, &str); 5] = [
    (
        "act",
        "act [--risk TIER] [--compensate CMD] [--reason R] [--prompt P] [--source S] [--key K] [--timeout T] [--no-wait] [--json] -- CMD...",
    ),
    ("action", "action ID [--wait] [--json]"),
    ("cancel", "cancel ID"),
    ("checkpoint", "checkpoint [--json]"),
    ("restore-workspace", "restore-workspace SNAPSHOT [--reason R] [--key K] [--no-wait] [--json]"),
];

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true, disable_help_subcommand = true)]
enum Verb {
    Act {
        #[command(flatten)]
        asking: Asking,
        #[arg(long, allow_hyphen_values = true)]
        compensate: Option<String>,
        #[arg(long)]
        timeout: Option<Span>,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    Action {
        id: String,
        #[arg(long)]
        wait: bool,
        #[arg(long)]
        json: bool,
    },
    Cancel {
        id: String,
    },
    Checkpoint {
        #[arg(long)]
        json: bool,
    },
    RestoreWorkspace {
        snapshot: String,
        #[command(flatten)]
        asking: Asking,
    },
}

#[derive(Args)]
struct Asking {
    #[arg(long)]
    risk: Option<Risk>,
    #[arg(long, allow_hyphen_values = true)]
    reason: Option<String>,
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
    #[arg(long)]
    source: Vec<String>,
    #[arg(long)]
    key: Option<String>,
    #[arg(long)]
    no_wait: bool,
    #[arg(long)]
    json: bool,
}

pub fn offer(services: &Arc<Services>) {
    for (name, usage) in VERBS {
        let for_handler = services.clone();
        services.fleet.on_guest_verb(name, usage, move |vm, request| {
            let services = for_handler.clone();
            async move { answer(services, vm, request, usage).await.unwrap_or_else(GuestReply::from) }
        });
    }
}

async fn answer(services: Arc<Services>, vm: VmId, request: GuestRequest, usage: &str) -> Result<GuestReply> {
    let verb = Verb::try_parse_from(&request.argv).map_err(|error| {
        let words = error.render().to_string();
        let words = words.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        let words = Vec::from_iter(words.split_whitespace()).join(" ");
        Error::invalid(text::shorten(&words, 200)).hint(format!("torpor-guest {usage}"))
    })?;
    let vm = services.fleet.vm(&vm.into())?;
    let agent = Agent { actor: Actor::in_guest(&vm), services, vm };
    match verb {
        Verb::Act { asking, compensate, timeout, command } => {
            let cwd = Some(request.cwd).filter(|cwd| !cwd.is_empty());
            agent.ask(asking, ActRequest { command, compensate, timeout, cwd, ..ActRequest::default() }).await
        }
        Verb::RestoreWorkspace { snapshot, asking } => {
            let malformed = || Error::invalid(format!("{} is not a snapshot's id", text::quote(&snapshot)));
            let restore_workspace = Some(SnapshotId::parse(&snapshot).ok_or_else(malformed)?);
            agent.ask(asking, ActRequest { restore_workspace, ..ActRequest::default() }).await
        }
        Verb::Action { id, wait: true, json } => {
            result(&agent.wait(&agent.own_action(&id)?.action.id, Until::Ended).await?, json)
        }
        Verb::Action { id, wait: false, json } => status(&agent.view(&agent.own_action(&id)?), json),
        Verb::Cancel { id } => agent.cancel(&id).await,
        Verb::Checkpoint { json } => agent.checkpoint(json).await,
    }
}

/// A process in a guest, which acts as its VM.
struct Agent {
    services: Arc<Services>,
    vm: Vm,
    actor: Actor,
}

impl Agent {
    async fn ask(&self, asking: Asking, work: ActRequest) -> Result<GuestReply> {
        let Asking { risk, reason, prompt, source: sources, key, no_wait, json } = asking;
        let request = ActRequest { risk, reason, prompt, sources, key, ..work };
        let id = intake::submit(&self.services, &self.vm.id.clone().into(), request, &self.actor).await?;
        if no_wait {
            return status(&self.wait(&id, Until::Prepared).await?, json);
        }
        let action = self.wait(&id, Until::Recorded).await?;
        // The wait is a call of its own, which the guest makes again after each sleep.
        let again = ["action", id.as_str(), "--wait"].into_iter().chain(json.then_some("--json"));
        let mut reply = GuestReply { again: again.map(String::from).collect(), ..GuestReply::default() };
        if action.approvals_needed > 0 && !action.state.has_ended() {
            reply.stderr = format!("{id} is {} risk: it waits for approval\n", action.risk);
        }
        Ok(reply)
    }

    async fn wait(&self, id: &ActionId, until: Until) -> Result<Action> {
        Ok(self.view(&self.services.ledger.wait_for(id, |record| until.is_met_by(&record.action)).await?))
    }

    fn view(&self, record: &Record) -> Action {
        let mut action = views::shown(&self.services, record, &self.actor.caller);
        // What ran on its relatives is theirs.
        action.earlier.retain(|run| run.vm == record.action.vm);
        action
    }

    /// Another VM's action reads as one that does not exist.
    fn own_action(&self, id: &str) -> Result<Record> {
        let malformed = || Error::invalid(format!("{} is not an action's id", text::quote(id)));
        let id = ActionId::parse(id).ok_or_else(malformed)?;
        let own = self.services.ledger.record(&id).ok().filter(|record| record.action.vm_id == self.vm.id);
        own.ok_or_else(|| Error::not_found(format!("there is no action {id}")))
    }

    async fn cancel(&self, id: &str) -> Result<GuestReply> {
        let action = self.own_action(id)?.action;
        if action.requested_by != self.actor.caller.name || !action.also_requested_by.is_empty() {
            return Err(Error::new(ErrorKind::Forbidden, format!("someone else asked for {}", action.id)));
        }
        let cancelled =
            answers::cancel(&self.services, &action.id, DenyRequest::default(), &self.actor).await;
        status(&self.view(&cancelled.with_context(|| format!("cannot cancel {}", action.id))?), false)
    }

    async fn checkpoint(&self, json: bool) -> Result<GuestReply> {
        let fleet = &self.services.fleet;
        self.services.rate_limit.check(fleet, &self.vm.id)?;
        let operation = Operation {
            verb: "checkpoint".into(),
            vm: Some(self.vm.full_name()),
            vm_id: Some(self.vm.id.clone()),
            ..Operation::default()
        };
        self.services.audit_operation(&operation, Some(self.actor.name()), &self.actor.from);
        let snapshot = fleet.snapshot_workspace(&self.vm.id, Cause::Checkpoint, None).await?;
        let Snapshot { id, depth, written_bytes, created_at, expires_at, .. } = snapshot;
        let shown = serde_json::json!({
            "id": id, "vm": self.vm.name, "depth": depth, "written_bytes": written_bytes,
            "created_at": created_at, "expires_at": expires_at,
        });
        Ok(if json { GuestReply::line(shown) } else { GuestReply::line(id) })
    }
}

fn as_json(action: &Action) -> Result<GuestReply> {
    Ok(GuestReply::line(serde_json::to_string(action)?))
}

fn status(action: &Action, json: bool) -> Result<GuestReply> {
    if json { as_json(action) } else { Ok(GuestReply::line(format_args!("{} {}", action.id, action.state))) }
}

/// An ended action, as if the caller had run the command itself.
fn result(action: &Action, json: bool) -> Result<GuestReply> {
    let mut reply = if json {
        as_json(action)?
    } else {
        GuestReply { stdout: action.stdout.clone(), stderr: action.stderr.clone(), ..GuestReply::default() }
    };
    if !json && action.output_redacted && action.output_hidden_bytes > 0 {
        reply.stderr += "warning: this is the stored form of its output, in which secrets are redacted\n";
    }
    if action.state != ActionState::Succeeded {
        reply.status = action.exit_code.filter(|status| *status != 0).unwrap_or(1);
        if action.exit_code.is_none_or(|status| status == 0) || action.detail.is_some() {
            let why = action.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
            reply.stderr +=
                &(Error::failed(format!("{} ended as {}{why}", action.id, action.state)).report() + "\n");
        }
    }
    Ok(reply)
}
