//! What an agent inside a guest can ask of the gate: always as its own VM, and never an answer to a request.

use std::sync::Arc;

use clap::{Args, Parser};

use crate::fleet::{GuestReply, GuestRequest};
use crate::gate::Gate;
use crate::gate::no_such_action;
use crate::gate::records::record::redacted;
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

impl Gate {
    pub(in crate::gate) fn offer_guest_verbs(self: &Arc<Self>) {
        for (name, usage) in VERBS {
            let gate = self.clone();
            self.fleet.on_guest_verb(name, usage, move |vm, request| {
                let gate = gate.clone();
                async move { gate.answer_guest(vm, request, usage).await.unwrap_or_else(GuestReply::from) }
            });
        }
    }

    async fn answer_guest(
        self: &Arc<Self>,
        vm: VmId,
        request: GuestRequest,
        usage: &str,
    ) -> Result<GuestReply> {
        let verb = Verb::try_parse_from(&request.argv).map_err(|error| {
            let words = error.render().to_string();
            let words = words.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            let words = Vec::from_iter(words.split_whitespace()).join(" ");
            Error::invalid(text::shorten(&words, 200)).hint(format!("torpor-guest {usage}"))
        })?;
        let vm = self.fleet.vm(&vm.into())?;
        // No person's name has a colon, so a guest cannot pass for one.
        let by = format!("vm:{}", vm.full_name());
        let (asking, request) = match verb {
            Verb::Act { asking, compensate, timeout, command } => {
                let cwd = Some(request.cwd).filter(|cwd| !cwd.is_empty());
                (asking, ActRequest { command, compensate, timeout, cwd, ..ActRequest::default() })
            }
            Verb::RestoreWorkspace { snapshot, asking } => {
                let id = SnapshotId::parse(&snapshot);
                let id = id.ok_or_else(|| {
                    Error::invalid(format!("{} is not a snapshot's id", text::quote(&snapshot)))
                })?;
                (asking, ActRequest { restore_workspace: Some(id), ..ActRequest::default() })
            }
            Verb::Action { id, wait: true, json } => {
                return result(&self.wait(&self.own_action(&vm, &id)?.id, Until::Ended).await?, json);
            }
            Verb::Action { id, json, .. } => return status(&self.own_action(&vm, &id)?, json),
            Verb::Cancel { id } => {
                let action = self.own_action(&vm, &id)?;
                if action.requested_by != by || !action.also_requested_by.is_empty() {
                    return Err(Error::new(
                        ErrorKind::Forbidden,
                        format!("someone else asked for {}", action.id),
                    ));
                }
                return status(&self.cancel(&action.id, DenyRequest::default(), by)?, false);
            }
            Verb::Checkpoint { json } => {
                self.check_rate(&vm)?;
                let snapshot = self.fleet.snapshot_workspace(&vm.id, Cause::Checkpoint, None).await?;
                let Snapshot { id, depth, written_bytes, created_at, expires_at, .. } = snapshot;
                let shown = serde_json::json!({
                    "id": id, "vm": vm.name, "depth": depth, "written_bytes": written_bytes,
                    "created_at": created_at, "expires_at": expires_at,
                });
                return Ok(if json { GuestReply::line(shown) } else { GuestReply::line(id) });
            }
        };
        let Asking { risk, reason, prompt, source: sources, key, no_wait, json } = asking;
        let action = self
            .submit(&vm.id.into(), ActRequest { risk, reason, prompt, sources, key, ..request }, by)
            .await?;
        if no_wait {
            return status(&self.wait(&action.id, Until::Prepared).await?, json);
        }
        // The wait is a call of its own, which the guest makes again after each sleep.
        let again = ["action", action.id.as_str(), "--wait"].into_iter().chain(json.then_some("--json"));
        let note = (action.approvals_needed > 0 && !action.state.has_ended())
            .then(|| format!("{} is {} risk: it waits for approval\n", action.id, action.risk));
        Ok(GuestReply {
            stderr: note.unwrap_or_default(),
            again: again.map(String::from).collect(),
            ..GuestReply::default()
        })
    }

    /// Another VM's action reads as one that does not exist.
    fn own_action(&self, vm: &Vm, id: &str) -> Result<Action> {
        let id = ActionId::parse(id)
            .ok_or_else(|| Error::invalid(format!("{} is not an action's id", text::quote(id))))?;
        let own = self.action(&id).ok().filter(|action| action.vm_id == vm.id);
        own.ok_or_else(|| Error { hint: None, ..no_such_action(&id) })
    }
}

fn as_json(action: &Action) -> Result<GuestReply> {
    // What ran on its relatives is theirs.
    let mut action = redacted(action);
    action.earlier.retain(|run| run.vm == action.vm);
    Ok(GuestReply::line(serde_json::to_string(&action)?))
}

fn status(action: &Action, json: bool) -> Result<GuestReply> {
    if json { as_json(action) } else { Ok(GuestReply::line(format_args!("{} {}", action.id, action.state))) }
}

/// An ended action, as if the caller had run the command itself.
fn result(action: &Action, json: bool) -> Result<GuestReply> {
    let mut reply = match json {
        true => as_json(action)?,
        false => GuestReply {
            stdout: action.stdout.clone(),
            stderr: action.stderr.clone(),
            ..GuestReply::default()
        },
    };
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
