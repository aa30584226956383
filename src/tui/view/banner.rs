//! The banner above the status line: what is about to run, and the most urgent request that waits.

use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};

use super::{clear, padded, put};
use crate::model::{Action, ActionState, text};
use crate::present;
use crate::tui::command::Command;
use crate::tui::list::Item;
use crate::tui::paint::{Paint, fit};
use crate::tui::tables::actions;

pub fn height(paint: &Paint) -> u16 {
    if paint.state.stale_since.is_some() || needs_repair(paint) { 1 } else { requests(paint).count() as u16 }
}

fn needs_repair(paint: &Paint) -> bool {
    paint.data.status.as_ref().is_some_and(|status| status.needs_repair)
}

/// Each has a row of its own, so that requests which wait cannot hide a countdown.
fn requests<'a>(paint: &Paint<'a>) -> impl Iterator<Item = &'a Action> {
    let data = paint.data;
    let most_urgent = data.summary.pending.first().and_then(|id| data.actions.get(id));
    data.about_to_run().into_iter().chain(most_urgent)
}

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    clear(paint, area, buffer);
    let area = padded(area);
    if let (Some(since), Some(context)) = (paint.state.stale_since, &paint.state.context) {
        let why = paint.state.link_fault.as_ref().map(|fault| paint.safe(&fault.message)).unwrap_or_default();
        let text = format!("Lost {} {}, so this is stale: {why}", paint.safe(context), paint.ago(since));
        return put(fit(Line::styled(text, paint.theme.danger.bold()), area.width.into()), area, 0, buffer);
    }
    if let Some(since) = paint.state.stale_since {
        let remedy = if paint.state.read_only {
            "Reconnecting…".into()
        } else {
            format!("{} starts one.", paint.key(Command::Start))
        };
        let text = format!("The orchestrator went away {}; this data is stale. {remedy}", paint.ago(since));
        return put(Line::styled(text, paint.theme.danger.bold()), area, 0, buffer);
    }
    if needs_repair(paint) {
        let text = "The catalog is behind the store, so this list is old. Try: torpor repair";
        return put(Line::styled(text, paint.theme.danger.bold()), area, 0, buffer);
    }
    for (action, row) in requests(paint).zip(area.rows()) {
        draw_request(paint, action, row, buffer);
    }
}

fn draw_request(paint: &Paint, action: &Action, area: Rect, buffer: &mut Buffer) {
    let theme = paint.theme;
    let mut right = Line::default();
    let summary = &paint.data.summary;
    let alike = if action.state == ActionState::Delayed { &summary.delayed } else { &summary.pending };
    if let Some(progress) = present::progress(action) {
        right.push_span(Span::styled(format!("  {progress} approved"), theme.warning));
    }
    if let others @ 1.. = alike.len().saturating_sub(1) {
        right.push_span(Span::styled(format!("  +{others} more"), theme.warning));
    }
    let runs_at = action.runs_at.filter(|_| action.state == ActionState::Delayed);
    if let Some(outcome) = actions::outcome(action).filter(|_| area.width >= 110) {
        right.extend(["  ".into(), actions::dry_run(outcome, paint)]);
    }
    if let Some(at) = action.expires_at.filter(|_| area.width >= 130 && runs_at.is_none()) {
        // In minutes, so that a request that waits does not cost a frame a second.
        let minutes = at.since(paint.state.now).as_millis().div_ceil(60_000) as u64;
        paint.changes_at(crate::model::Timestamp::from_millis(
            at.millis().saturating_sub(minutes.saturating_sub(1) * 60_000),
        ));
        let left = crate::model::units::Span(Duration::from_secs(minutes * 60));
        right.push_span(Span::styled(format!("  lapses in {left}"), theme.dim));
    }
    let verb = match runs_at {
        Some(at) => Span::styled(format!(" runs in {}: ", paint.countdown(at)), theme.warning.bold()),
        None if action.is_at_boundary() => Span::styled(" wants to send: ", theme.dim),
        None => Span::styled(" wants to run: ", theme.dim),
    };
    let (command, label) =
        if runs_at.is_some() { (Command::Cancel, " cancel") } else { (Command::Approve, " review") };
    let key_is_for_it = paint.state.request_to_cancel().is_some_and(|target| target.id == action.id);
    if command != Command::Cancel || key_is_for_it {
        right.push_span(Span::styled(format!("  {}", paint.key(command)), theme.accent.bold()));
        right.push_span(Span::styled(label, theme.dim));
    }
    let risk = actions::risk(action.risk, paint);
    let room = usize::from(area.width).saturating_sub(right.width());
    let longest_name = room.saturating_sub(risk.width() + verb.width() + 4).max(1);
    let left = Line::from(vec![
        Span::styled(format!(" {} ", risk.content), risk.style.reversed()),
        Span::styled(format!(" {}", text::shorten(&action.label(), longest_name)), theme.text.bold()),
        verb,
        paint.glimpse(&action.command).into(),
    ]);
    put(fit(left, room), area, 0, buffer);
    put(right.right_aligned(), area, 0, buffer);
}
