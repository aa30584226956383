//! An action as a person reads it: what it would do, its evidence, where it stands and how it ended.

use std::io;
use std::time::Duration;

use super::table::Fields;
use super::{Invocation, output, progress};
use crate::api::Client;
use crate::model::units::{Size, Span};
use crate::model::*;

pub fn summary(action: &Action) -> String {
    format!("{} on {} is {}", action.id, action.vm_name(), action.state)
}

/// What it waits for, and the commands that move it on.
pub fn standing(action: &Action) -> String {
    let Action { id, risk, .. } = action;
    let left = |until: Option<Timestamp>| output::or_absent(until.map(output::time_left));
    match action.state {
        ActionState::Pending => {
            let again =
                action.detail.as_ref().map(|why| format!("{id} did not run: {}\n", text::escape(why)));
            let wanted = match (action.approvals_needed, action.approvals.len()) {
                (1, _) => "approval".into(),
                (needed, given) => format!("approval {} of {needed}", given + 1),
            };
            format!(
                "{}{id} is {risk} risk: it waits for {wanted}, and expires in {}\n  \
                 torpor approve {id}, which shows its evidence first\n  \
                 torpor deny {id}",
                again.unwrap_or_default(),
                left(action.expires_at)
            )
        }
        ActionState::Delayed => {
            format!("{id} runs in {}\n  torpor cancel {id} stops it", left(action.runs_at))
        }
        _ if action.can_be_compensated() => format!("to undo it: torpor compensate {id}"),
        _ => summary(action),
    }
}

/// Waits for an action. If it has ended, prints its output, and says why if it did not succeed.
pub async fn follow(call: &Invocation, client: &Client, mut action: Action, until: Until) -> Result<Action> {
    if !until.is_met_by(&action) {
        let id = action.id;
        let reached = progress::during(&format!("waiting for {id}"), client.action_until(&id, until)).await;
        action = reached.map_err(|error| {
            Error::new(error.kind, format!("cannot follow {id}: {error}"))
                .safe("it is on record, and runs at most once")
                .hint(format!("torpor action {id} --wait"))
        })?;
    }
    if call.json || !action.state.has_ended() {
        call.report(&action, summary)?;
    } else {
        if action.dropped_bytes > 0 {
            output::warn(&format!("the first {} of its output was not kept", Size(action.dropped_bytes)));
        }
        output::write_guest_text(io::stdout(), &action.stdout)?;
        output::write_guest_text(io::stderr(), &action.stderr)?;
    }
    if action.state.has_ended() && action.state != ActionState::Succeeded {
        output::note(failure(&action).report());
    }
    Ok(action)
}

fn failure(action: &Action) -> Error {
    let (id, vm) = (&action.id, action.vm_name());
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
    match &action.snapshot {
        _ if action.started_at.is_none() => error.safe("the command did not run"),
        Some(before) if action.state != ActionState::Compensated => {
            error.safe(format!("{before} holds what {vm} had before")).hint(format!("torpor action {id}"))
        }
        _ => error,
    }
}

pub fn grants(allowance: &Allowance) -> impl Iterator<Item = String> {
    let egress = allowance.egress.iter().map(|to| format!("egress to {to}"));
    egress.chain(allowance.credentials.iter().map(|name| format!("the credential {name}")))
}

/// What a decision turns on. It comes last before a question, so that long evidence cannot hide it.
pub fn recap(action: &Action) -> String {
    Fields::default()
        .add("risk", format!("{}: {}", action.risk, action.risk_reason))
        .each("ran before", earlier(action))
        .each("dry run", action.evidence.iter().map(|it| &it.dry_run.summary))
        .each("undo", action.compensation.iter().map(|it| &it.command))
        .add("command", &action.command)
        .render()
}

fn earlier(action: &Action) -> impl Iterator<Item = String> {
    let line = |it: &EarlierRun| {
        format!("{} ago on {}: {}, {}", output::age(it.started_at), it.vm, it.action, it.state)
    };
    action.earlier.iter().map(line)
}

/// Every line has a label or is indented past them, so no text from a guest can pass for a field.
pub fn details(action: &Action) -> String {
    let mut fields = Fields::default();
    request(&mut fields, action);
    if let Some(evidence) = &action.evidence {
        self::evidence(fields.add("", ""), evidence);
    }
    if action.started_at.is_some() {
        result(fields.add("", ""), action);
    }
    if action.state.has_ended() {
        fields.each("evidence kept to", action.evidence_kept_until.filter(|_| action.evidence.is_some()));
        fields.each("record kept to", action.kept_until);
    }
    Vec::from_iter(fields.render().lines().map(str::trim_end)).join("\n")
}

fn request(fields: &mut Fields, action: &Action) {
    let is = |state| action.state == state;
    let askers =
        Vec::from_iter(std::iter::once(&action.requested_by).chain(&action.also_requested_by).cloned());
    let approvals = action.approvals.iter().map(|it| format!("{} by {}", output::moment(it.at), it.by));
    let delay = Span(Duration::from_secs(action.delay_seconds));
    let delay =
        (is(ActionState::Pending) && action.delay_seconds > 0).then(|| format!("{delay} after approval"));
    let is_refused = is(ActionState::Denied) || is(ActionState::Cancelled);
    fields
        .add("id", &action.id)
        .add("state", action.state)
        .each("detail", &action.detail)
        .add("vm", action.vm_name())
        .add("risk", format!("{}: {}", action.risk, action.risk_reason))
        .add("command", &action.command)
        .each("directory", &action.cwd)
        .each("grants", grants(&action.allowance))
        .each("undo", action.compensation.iter().map(|it| &it.command))
        .each("undo grants", action.compensation.iter().flat_map(|it| grants(&it.allowance)))
        .each("ran before", earlier(action))
        .add("requested", format!("{} by {}", output::moment(action.created_at), askers.join(", ")))
        .each("reason", action.reason.iter().flat_map(|it| lines(it)))
        .each("prompt", action.prompt.iter().flat_map(|it| lines(it)))
        .each("sources", &action.sources)
        .each("key", &action.key)
        .each("revision", Some(action.revision).filter(|revision| *revision > 0))
        .each("expires", action.expires_at.filter(|_| is(ActionState::Pending)).map(output::moment))
        .each("delay", delay)
        .each("approved", approvals)
        .each("runs", action.runs_at.filter(|_| is(ActionState::Delayed)).map(output::moment))
        .each("stopped by", action.decided_by.iter().filter(|_| is_refused))
        .each("warnings", &action.warnings);
}

fn evidence(fields: &mut Fields, evidence: &Evidence) {
    let Evidence { snapshot, restored_ms, dry_run, .. } = evidence;
    if let Some(drift) = &evidence.drift {
        fields.each("changed since", changes(drift));
    }
    fields
        .add("dry run", &dry_run.summary)
        .each("  preview", &dry_run.preview)
        .each("  exit status", dry_run.exit_code)
        .each("  not kept", dropped(dry_run.dropped_bytes))
        .each("  stdout", lines(&dry_run.stdout))
        .each("  stderr", lines(&dry_run.stderr))
        .each("  connections", dry_run.connections.iter().map(|to| format!("{to}, refused")))
        .each("  files", changes(&dry_run.changes))
        .add("  snapshot", format!("{snapshot}, which restored in {restored_ms:.0} ms"));
    for script in &evidence.scripts {
        let remark = match (&script.digest, &script.text) {
            (None, _) => ", which does not exist",
            (_, None) => ", which is not shown: it is not text, or is too large",
            _ => "",
        };
        let text = script.text.iter().flat_map(|text| lines(text)).map(|line| format!("  {line}"));
        fields.each("script", std::iter::once(format!("{}{remark}", script.path)).chain(text));
    }
}

fn result(fields: &mut Fields, action: &Action) {
    fields
        .each("started", action.started_at.map(output::moment))
        .each("ended", action.ended_at.map(output::moment))
        .each("exit status", action.exit_code)
        .each("not kept", dropped(action.dropped_bytes))
        .each("stdout", lines(&action.stdout))
        .each("stderr", lines(&action.stderr))
        .each("files", action.changes.iter().flat_map(changes))
        .each("state before", &action.snapshot);
    if let Some(undo) = action.compensation.as_ref().filter(|it| it.state != UndoState::Ready) {
        fields
            .add("compensation", undo.state)
            .each("  detail", &undo.detail)
            .each("  asked by", &undo.requested_by)
            .each("  ended", undo.ended_at.map(output::moment))
            .each("  exit status", undo.exit_code)
            .each("  stdout", lines(&undo.stdout))
            .each("  stderr", lines(&undo.stderr));
    }
}

fn dropped(bytes: u64) -> Option<String> {
    (bytes > 0).then(|| format!("the first {} of its output", Size(bytes)))
}

fn lines(text: &str) -> impl Iterator<Item = String> {
    text.lines().map(|line| line.replace('\t', "    "))
}

fn changes(changes: &FileChanges) -> Vec<String> {
    let mut shown = Vec::new();
    for FileChange { path, change, detail, diff, .. } in &changes.files {
        shown.push(if detail.is_empty() {
            format!("{change} {path}")
        } else {
            format!("{change} {path} ({detail})")
        });
        shown.extend(diff.iter().flat_map(|diff| lines(diff)).map(|line| format!("  {line}")));
    }
    shown.extend((changes.unlisted > 0).then(|| format!("and {} more", changes.unlisted)));
    shown.extend(changes.incomplete.iter().map(|why| format!("the list is incomplete: {why}")));
    shown.extend(shown.is_empty().then(|| "none changed".into()));
    shown
}
