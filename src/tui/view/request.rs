//! One request: what an answer rests on, then all of its evidence and what came of it.

use ratatui::text::Span;

use super::sheet::Sheet;
use crate::model::text::count;
use crate::model::units::{Size, Span as Length};
use crate::model::*;
use crate::tui::data::full_name;
use crate::tui::stats::latency;
use crate::tui::tables::actions;

/// The summary names no more of a list than this.
const NAMED: usize = 3;

/// All that approving it would allow, and the gist of the evidence. It must be read to its end.
pub fn summary(sheet: &mut Sheet, action: &Action) {
    let (paint, theme) = (sheet.paint, sheet.paint.theme);
    sheet.field("VM", action.vm_name());
    let verb = if action.state == ActionState::Delayed { "runs" } else { "lapses" };
    let due = actions::deadline(action).map(|at| format!(", {verb} in {}", paint.countdown(at)).into());
    let (risk, state) = (actions::risk(action.risk, paint), actions::state(action.state, paint));
    sheet.styled("State", [risk, "  ".into(), state].into_iter().chain(due));
    sheet.command(&action.command);
    sheet.optional("In", action.cwd.as_ref());
    allowance(sheet, &action.allowance);
    if let Some(undo) = &action.compensation {
        sheet.styled("Undone by", []);
        sheet.command(&undo.command);
        allowance(sheet, &undo.allowance);
    }
    sheet.gap();
    alarms(sheet, action);
    sheet.optional("Reason", action.reason.as_ref());
    sheet.optional("Rated", Some(&action.risk_reason).filter(|it| !it.is_empty()));
    if let Some(evidence) = &action.evidence {
        gist(sheet, evidence);
    } else if action.state == ActionState::Preparing {
        sheet.tinted("Dry run", "under way", theme.accent);
    }
    let others: String = action.also_requested_by.iter().map(|by| format!(" and {by}")).collect();
    sheet.field("Asked by", format!("{}{others}, {}", action.requested_by, paint.ago(action.created_at)));
    if action.approvals_needed > 1 {
        let by: String = action.approvals.iter().map(|it| format!(", by {}", it.by)).collect();
        sheet.field("Approvals", format!("{} of {}{by}", action.approvals.len(), action.approvals_needed));
    }
    if action.delay_seconds > 0 && action.state == ActionState::Pending {
        let delay = Length(std::time::Duration::from_secs(action.delay_seconds));
        sheet.field("Delay", format!("once approved, it can be cancelled for {delay}"));
    }
}

fn allowance(sheet: &mut Sheet, allowance: &Allowance) {
    sheet.list("May reach", &allowance.egress);
    sheet.list("Is handed", &allowance.credentials);
}

fn alarms(sheet: &mut Sheet, action: &Action) {
    let (paint, style) = (sheet.paint, sheet.paint.theme.warning.bold());
    if let Some(last) = action.earlier.last() {
        let (times, vm) = (count(action.earlier.len(), "time"), full_name(&action.namespace, &last.vm));
        let last = format!("{times}, last on {vm} {} ({})", paint.ago(last.started_at), last.state);
        sheet.tinted("Ran before", &format!("! {last}"), style);
    }
    if let Some(drift) = action.evidence.as_ref().and_then(|it| it.drift.as_ref()) {
        sheet.tinted("Drifted", &format!("! since it was last approved: {}", named(drift)), style);
    }
    let why_again = action.detail.iter().filter(|_| !action.state.has_ended());
    for warning in why_again.chain(&action.warnings) {
        sheet.tinted("Warning", &format!("! {warning}"), style);
    }
}

fn gist(sheet: &mut Sheet, evidence: &Evidence) {
    let (paint, dry_run) = (sheet.paint, &evidence.dry_run);
    let restored = format!("✓ its snapshot woke in a fork in {}", latency(evidence.restored_ms));
    sheet.styled("Restore", [Span::styled(restored, paint.theme.good)]);
    let outcome = actions::dry_run(dry_run.outcome, paint);
    let sign = String::from_iter(outcome.content.chars().take(2));
    sheet.signed("Dry run", &sign, &dry_run.summary, outcome.style);
    sheet.optional("Previewed", dry_run.preview.as_ref());
    let more = dry_run.connections.len().checked_sub(NAMED + 1).map(|more| format!("{} more", more + 1));
    sheet.list("Tried", dry_run.connections.iter().take(NAMED).cloned().chain(more));
    sheet.field("Changes", named(&dry_run.changes));
}

/// `2 files: /a, /b`.
fn named(changes: &FileChanges) -> String {
    let total = changes.files.len().saturating_add(changes.unlisted as usize);
    let paths =
        Vec::from_iter(changes.files.iter().take(NAMED).map(|it| text::shorten(&it.path, 60))).join(", ");
    match (total, &changes.incomplete) {
        (0, None) => "no file".into(),
        (0, Some(why)) => format!("unknown: {why}"),
        (_, incomplete) => {
            let least = if incomplete.is_some() { "at least " } else { "" };
            format!("{least}{}: {paths}{}", count(total, "file"), if total > NAMED { ", …" } else { "" })
        }
    }
}

pub fn whole(sheet: &mut Sheet, action: &Action) {
    summary(sheet, action);
    result(sheet, action);
    action.compensation.iter().for_each(|undo| compensation(sheet, undo));
    action.evidence.iter().for_each(|it| evidence(sheet, it));
    if !action.earlier.is_empty() {
        sheet.heading("Earlier runs");
    }
    for run in action.earlier.iter().rev() {
        let (when, what) = (sheet.paint.ago(run.started_at), format!("{} on {}", run.action, run.vm));
        sheet.field(&when, format!("{what}: {}", run.state));
    }
    sheet.heading("Record");
    sheet.optional("Prompt", action.prompt.as_ref());
    sheet.list("Sources", &action.sources);
    sheet.optional("Key", action.key.as_ref());
    sheet.optional("Snapshot", action.snapshot.as_ref().map(|id| format!("{id}, to roll back to")));
    sheet.field("Asked", action.created_at);
    sheet.optional("Evidence", action.evidence_kept_until.map(|at| format!("kept until {at}")));
}

fn result(sheet: &mut Sheet, action: &Action) {
    if !action.state.has_ended() {
        return sheet.optional("Decided by", action.decided_by.as_ref());
    }
    sheet.heading("Result");
    sheet.optional("Decided by", action.decided_by.as_ref());
    sheet.optional("Detail", action.detail.as_ref());
    sheet.optional("Ended", action.ended_at.map(|at| sheet.paint.moment(at)));
    sheet.optional("Exit code", action.exit_code);
    printed(sheet, &action.stdout, &action.stderr, action.dropped_bytes);
    action.changes.iter().for_each(|changes| files(sheet, "What it changed", changes));
}

fn compensation(sheet: &mut Sheet, undo: &Compensation) {
    if !matches!(undo.state, UndoState::Ready | UndoState::Lapsed) {
        sheet.heading("Compensation");
        sheet.field("State", undo.state);
        sheet.optional("Asked by", undo.requested_by.as_ref());
        sheet.optional("Detail", undo.detail.as_ref());
        sheet.optional("Exit code", undo.exit_code);
        printed(sheet, &undo.stdout, &undo.stderr, 0);
    }
}

fn evidence(sheet: &mut Sheet, evidence: &Evidence) {
    let (theme, dry_run) = (sheet.paint.theme, &evidence.dry_run);
    evidence.drift.iter().for_each(|drift| files(sheet, "What drifted", drift));
    files(sheet, "What the dry run changed", &dry_run.changes);
    if !dry_run.stdout.is_empty() || !dry_run.stderr.is_empty() {
        sheet.heading("What the dry run printed");
        printed(sheet, &dry_run.stdout, &dry_run.stderr, dry_run.dropped_bytes);
    }
    if dry_run.connections.len() > NAMED {
        sheet.heading("Connections that it tried, all refused");
        sheet.text(&dry_run.connections.join(", "), theme.text);
    }
    for script in &evidence.scripts {
        sheet.heading("Script");
        let fault = if script.digest.is_none() { " (no such file)" } else { "" };
        sheet.text(&format!("{}{fault}", script.path), theme.text.bold());
        sheet.quoted(script.text.as_deref().unwrap_or_default(), |_| theme.text);
    }
}

fn printed(sheet: &mut Sheet, stdout: &str, stderr: &str, dropped_bytes: u64) {
    let theme = sheet.paint.theme;
    if dropped_bytes > 0 {
        sheet.text(&format!("The first {} were not kept.", Size(dropped_bytes)), theme.dim);
    }
    sheet.quoted(stdout, |_| theme.text);
    if !stderr.is_empty() {
        sheet.text("On stderr:", theme.dim);
        sheet.quoted(stderr, |_| theme.warning);
    }
}

fn files(sheet: &mut Sheet, title: &str, changes: &FileChanges) {
    let theme = sheet.paint.theme;
    if changes.files.is_empty() {
        return;
    }
    sheet.heading(title);
    for file in &changes.files {
        let style = match file.change {
            FileChangeKind::Added => theme.good,
            FileChangeKind::Modified => theme.warning,
            FileChangeKind::Deleted => theme.danger,
        };
        let detail = if file.detail.is_empty() { String::new() } else { format!(" ({})", file.detail) };
        let kind = Span::styled(format!("{} ", file.change), style);
        sheet.hanging(kind, &format!("{}{detail}", file.path), theme.text.bold());
        sheet.quoted(file.diff.as_deref().unwrap_or_default(), |line| match line.bytes().next() {
            Some(b'+') => theme.good,
            Some(b'-') => theme.danger,
            Some(b'@') => theme.dim,
            _ => theme.text,
        });
    }
    let unlisted = (changes.unlisted > 0).then(|| format!("{} more are not listed", changes.unlisted));
    unlisted.iter().chain(&changes.incomplete).for_each(|gap| sheet.text(&format!("! {gap}"), theme.warning));
}
