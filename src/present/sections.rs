//! The facts about an action, apart from its long texts, in the order in which they are read.

use std::time::Duration;

use super::documents::{STORED_FORM, scripts_of};
use super::{Item, Time, Tone, alarms, boundary, count, first_few, paths, summary, total};
use crate::model::units::{Size, Span};
use crate::model::*;

const MOST_NAMED: usize = 3;
const LONGEST_OUTPUT_LINE: usize = 200;

/// What a decision rests on, in the order of its fields. A layout may cut a long command short at first,
/// so that the alarms and the effects stay in view, and then shows all of it before the terms.
#[derive(Debug)]
pub struct Brief {
    pub command: Item,
    pub alarms: Vec<Item>,
    /// How the real run went or, failing that, the dry run, and the summary of what it changed.
    pub effects: Vec<Item>,
    /// All else that an approval allows.
    pub terms: Vec<Item>,
    /// Who asks and why, and the rest of the evidence.
    pub context: Vec<Item>,
}

#[derive(Debug)]
pub struct Section {
    pub title: &'static str,
    pub items: Vec<Item>,
}

/// Which action it is, and where it stands.
pub fn identity(action: &Action) -> Vec<Item> {
    let state = match progress(action) {
        Some(progress) => format!("{} {progress}", action.state),
        None => action.state.to_string(),
    };
    vec![
        Item::plain("id", &action.id),
        Item::plain("vm", action.vm_name()),
        Item::plain("state", state),
        Item::plain("risk", action.risk),
    ]
}

/// Such as `1/2`, for a pending action that needs several approvals.
pub fn progress(action: &Action) -> Option<String> {
    let needs_several = action.state == ActionState::Pending && action.approvals_needed > 1;
    needs_several.then(|| format!("{}/{}", action.approvals.len(), action.approvals_needed))
}

pub fn brief(action: &Action) -> Brief {
    Brief {
        command: Item::new(boundary::noun(action), &action.command, Tone::Command),
        alarms: alarms(action),
        effects: effects(action),
        terms: terms(action),
        context: context(action),
    }
}

/// What came of it, and what is on record. No section is empty.
pub fn history(action: &Action) -> Vec<Section> {
    let mut sections = vec![
        Section { title: "result", items: result(action) },
        Section { title: "compensation", items: action.compensation.iter().flat_map(compensation).collect() },
        Section { title: "earlier runs", items: action.earlier.iter().rev().map(earlier_run).collect() },
        Section { title: "record", items: record(action) },
    ];
    sections.retain(|section| !section.items.is_empty());
    sections
}

fn optional(label: &'static str, value: Option<impl ToString>) -> Option<Item> {
    value.map(|value| Item::plain(label, value))
}

fn dated(label: &'static str, at: Option<Timestamp>) -> Option<Item> {
    at.map(|at| Item::plain(label, "").at(Time::Date(at)))
}

fn effects(action: &Action) -> Vec<Item> {
    if action.is_at_boundary() {
        return boundary::effects(action);
    }
    let mut items = Vec::new();
    items.extend(action.amended_to.as_ref().map(|new| {
        Item::new("amended", format!("{new} takes its place, and this one can never run"), Tone::Warning)
    }));
    items.extend(real_run(action));
    match (&action.changes, &action.evidence) {
        (Some(changes), _) => items.extend(summary(changes)),
        (None, Some(evidence)) => {
            items.push(dry_run(&evidence.dry_run));
            items.extend(summary(&evidence.dry_run.changes));
        }
        (None, None) if action.state == ActionState::Preparing && action.risk >= Risk::High => {
            items.push(Item::plain("dry run", "under way"));
        }
        (None, None) => {}
    }
    items
}

fn real_run(action: &Action) -> Option<Item> {
    action.started_at?;
    let (text, tone) = match (action.state, action.exit_code) {
        (ActionState::Running, _) => match action.stdout.lines().last().or(action.stderr.lines().last()) {
            Some(line) => (
                format!("under way; last printed: {}", text::shorten(line, LONGEST_OUTPUT_LINE)),
                Tone::Plain,
            ),
            None => ("under way".to_owned(), Tone::Plain),
        },
        (ActionState::Cancelled, _) => ("stopped before its end".to_owned(), Tone::Warning),
        (_, Some(0)) => ("succeeded".to_owned(), Tone::Good),
        (_, Some(status)) => (format!("failed with status {status}"), Tone::Danger),
        (state, None) => (state.to_string(), Tone::Warning),
    };
    Some(Item::new("real run", text, tone))
}

fn dry_run(dry_run: &DryRun) -> Item {
    let tone = match dry_run.outcome {
        DryRunOutcome::Passed => Tone::Good,
        DryRunOutcome::Failed => Tone::Danger,
        DryRunOutcome::NotTestable => Tone::Warning,
    };
    Item::new("dry run", &dry_run.summary, tone)
}

/// What policy gives to a command, each as a phrase.
pub fn grants(allowance: &Allowance) -> impl Iterator<Item = String> {
    let egress = allowance.egress.iter().map(|to| format!("egress to {to}"));
    egress.chain(allowance.credentials.iter().map(|name| format!("the credential {name}")))
}

fn granted(label: &'static str, allowance: &Allowance) -> Option<Item> {
    let all = Vec::from_iter(grants(allowance));
    (!all.is_empty()).then(|| Item::plain(label, all.join(", ")))
}

fn terms(action: &Action) -> Vec<Item> {
    let mut items = action.request.as_ref().map(boundary::terms).unwrap_or_default();
    items.extend(optional("directory", action.cwd.as_ref()));
    items.extend(optional("user", action.user.as_ref()));
    let input = if action.request.is_some() { "body size" } else { "input" };
    items.extend(optional(input, action.input_bytes.map(Size)));
    items.extend(granted("grants", &action.allowance));
    if let Some(undo) = &action.compensation {
        items.push(Item::new("undo", &undo.command, Tone::Command));
        items.extend(granted("undo grants", &undo.allowance));
    }
    items
}

fn context(action: &Action) -> Vec<Item> {
    let mut items = alarms::remainder(action);
    items.extend(optional("reason", action.reason.as_ref()));
    if !action.risk_reason.is_empty() && !action.is_at_boundary() {
        items.push(Item::plain("rated", &action.risk_reason));
    }
    items.extend(action.evidence.iter().flat_map(|gathered| evidence(action, gathered)));
    let askers = Vec::from_iter([&action.requested_by].into_iter().chain(&action.also_requested_by).cloned());
    items.push(Item::plain("asked by", askers.join(" and ")).at(Time::Age(action.created_at)));
    let amends =
        action.amends.as_ref().map(|original| format!("{}, edited by {}", original.action, original.by));
    items.extend(optional("amends", amends));
    for approval in &action.approvals {
        items.push(Item::plain("approved by", &approval.by).at(Time::Age(approval.at)));
        items.extend(optional("note", approval.note.as_ref()));
    }
    if action.state == ActionState::Pending && action.delay_seconds > 0 {
        let delay = Span(Duration::from_secs(action.delay_seconds));
        items.push(Item::plain("delay", format!("once approved, it can be cancelled for {delay}")));
    }
    items
}

fn evidence(action: &Action, evidence: &Evidence) -> Vec<Item> {
    let mut items = Vec::new();
    if action.changes.is_some() {
        // The real run has taken the dry run's place among the effects.
        items.push(dry_run(&evidence.dry_run));
    }
    items.extend(optional("previewed", evidence.dry_run.preview.as_ref()));
    let connections = &evidence.dry_run.connections;
    if !connections.is_empty() {
        let named = connections.iter().map(|to| text::shorten(to, LONGEST_OUTPUT_LINE).into_owned());
        items.push(Item::plain("tried", first_few(named, MOST_NAMED, ", ") + " (refused)"));
    }
    items.extend(optional("bound to", code(action)));
    if let read @ 1.. = total([evidence.files_read.len() as u64, evidence.more_files_read]) {
        let entries = Vec::from_iter(evidence.files_read.iter().map(|path| paths::Entry::of_path(path)));
        let amount = count(read, "data file");
        let text = if entries.is_empty() { amount } else { paths::with_names(&amount, &entries) };
        items.push(Item::plain("only read", text));
    }
    let restored = format!("its snapshot woke in a fork in {:.0} ms", evidence.restored_ms);
    items.push(Item::new("restore", restored, Tone::Good));
    items
}

/// Names the scripts, and counts the programs and libraries.
fn code(action: &Action) -> Option<String> {
    let of_kind = |kind| scripts_of(action).iter().filter(move |script| script.kind == kind);
    let mut parts = Vec::new();
    if of_kind(ScriptKind::Script).next().is_some() {
        let names = of_kind(ScriptKind::Script).map(|script| paths::name(&script.path));
        parts.push(first_few(names, MOST_NAMED, ", "));
    }
    for (kind, noun) in [(ScriptKind::Binary, "compiled file"), (ScriptKind::Library, "library file")] {
        if let amount @ 1.. = of_kind(kind).count() {
            parts.push(text::count(amount, noun));
        }
    }
    (!parts.is_empty()).then(|| parts.join("; "))
}

fn result(action: &Action) -> Vec<Item> {
    let mut items = Vec::new();
    items.extend(optional("decided by", action.decided_by.as_ref()));
    if alarms::why_again(action).is_none() {
        items.extend(optional("detail", action.detail.as_ref()));
    }
    items.extend(dated("started", action.started_at));
    items.extend(dated("ended", action.ended_at));
    items.extend(optional("exit status", action.exit_code));
    if action.output_redacted && !(action.stdout.is_empty() && action.stderr.is_empty()) {
        items.push(Item::plain("output", STORED_FORM));
    }
    items
}

fn compensation(undo: &Compensation) -> Vec<Item> {
    if matches!(undo.state, UndoState::Ready | UndoState::Lapsed) {
        return Vec::new();
    }
    let mut items = vec![Item::plain("state", undo.state)];
    items.extend(optional("asked by", undo.requested_by.as_ref()));
    items.extend(optional("detail", undo.detail.as_ref()));
    items.extend(dated("ended", undo.ended_at));
    items.extend(optional("exit status", undo.exit_code));
    items
}

fn earlier_run(run: &EarlierRun) -> Item {
    Item::plain("ran", format!("{} on {} ({})", run.action, run.vm, run.state)).at(Time::Age(run.started_at))
}

fn record(action: &Action) -> Vec<Item> {
    let mut items = Vec::new();
    items.extend(optional("prompt", action.prompt.as_ref()));
    items.extend(action.sources.iter().map(|source| Item::plain("source", source)));
    items.extend(optional("key", action.key.as_ref()));
    items.extend(optional("revision", Some(action.revision).filter(|revision| *revision > 0)));
    items.extend(optional("snapshot", action.snapshot.as_ref().map(|id| format!("{id}, to roll back to"))));
    items.extend(optional("dry run on", action.evidence.as_ref().map(|evidence| &evidence.snapshot)));
    items.extend(dated("asked", Some(action.created_at)));
    match action.state {
        ActionState::Pending => items.extend(dated("expires", action.expires_at)),
        ActionState::Delayed => items.extend(dated("runs", action.runs_at)),
        state if state.has_ended() => {
            if action.evidence.is_some() {
                items.extend(dated("evidence to", action.evidence_kept_until));
            }
            items.extend(dated("kept to", action.kept_until));
        }
        _ => {}
    }
    items
}
