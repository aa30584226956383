//! The bottom rows: the status line and the key hints.

use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::dialog::{input, trimmed};
use super::{clear, padded, put};
use crate::model::{Action, ActionState};
use crate::tui::command::{self, Command, Direction, Motion};
use crate::tui::dialog::{Dialog, Prompt};
use crate::tui::paint::{Paint, fit_parts, wrap};
use crate::tui::review::Review;
use crate::tui::state::{Note, Page, Tone, View};

/// The most rows that a note takes from the view. The messages page has the rest.
const TALLEST_NOTE: usize = 6;
/// How long the orchestrator's word on slow work is shown when this console did not ask for the work.
const PROGRESS_LASTS: Duration = Duration::from_secs(10);

/// Returns how many rows it took above its area.
pub fn draw_status(paint: &Paint, area: Rect, buffer: &mut Buffer) -> u16 {
    let (state, inner) = (paint.state, padded(area));
    let typed = match &state.dialog {
        Some(Dialog::Filter(field) | Dialog::Search(field)) => Some(("/", field)),
        Some(Dialog::Prompt(prompt)) => Some((":", &prompt.field)),
        _ => None,
    };
    if let Some((sign, field)) = typed {
        let mut line = Line::from(Span::styled(sign, paint.theme.accent.bold()));
        line.extend(input(paint, field, true, usize::from(inner.width).saturating_sub(1)));
        put(line, inner, 0, buffer);
        return 0;
    }
    let note = state.note.as_ref().filter(|note| paint.lasts(note.at, note.until().since(note.at)));
    let mut lines = note.map(|note| note_lines(paint, note, inner.width.into())).unwrap_or_default();
    if lines.len() > TALLEST_NOTE {
        lines.truncate(TALLEST_NOTE - 1);
        lines.push(Line::styled(
            format!("  … {} shows the rest", paint.key(Command::Messages)),
            paint.theme.dim,
        ));
    }
    match progress(paint) {
        Some(progress) if note.is_some_and(|note| note.tone == Tone::Done) => lines = vec![progress],
        progress => lines.extend(progress),
    }
    if state.dialog.is_some() && paint.data.about_to_run().is_some() {
        // A lifted banner would be under the dialog, and its countdown must stay in view.
        lines.truncate(1);
    }
    let height = (lines.len() as u16).min(area.bottom()) * area.height;
    let grown = Rect { y: area.bottom() - height, height, ..area };
    clear(paint, grown, buffer);
    for (row, line) in lines.into_iter().enumerate() {
        put(line, padded(grown), row, buffer);
    }
    height.saturating_sub(area.height)
}

pub fn note_lines(paint: &Paint, note: &Note, width: usize) -> Vec<Line<'static>> {
    let theme = paint.theme;
    let (sign, style) = match note.tone {
        Tone::Plain => ("", theme.text),
        Tone::Done => ("✓ ", theme.good),
        Tone::Warning => ("! ", theme.warning),
        Tone::Error => ("error: ", theme.danger.bold()),
    };
    let rows = |text: String, style: Style, first_indent: &'static str| {
        let indents = std::iter::once(first_indent).chain(std::iter::repeat("  "));
        let rows = wrap(&text, width.saturating_sub(2)).into_iter().zip(indents);
        rows.map(|(row, indent)| Line::from(Span::styled(format!("{indent}{row}"), style)))
            .collect::<Vec<_>>()
    };
    let mut lines = rows(format!("{sign}{}", paint.safe(&note.message)), style, "");
    lines.extend(note.advice.iter().flat_map(|advice| rows(paint.safe(advice), theme.text, "  ")));
    lines
}

fn progress(paint: &Paint) -> Option<Line<'static>> {
    let (state, theme) = (paint.state, paint.theme);
    let job = state.jobs.values().max_by_key(|job| job.total);
    let said = state.progress.as_ref().filter(|(at, _)| job.is_some() || paint.lasts(*at, PROGRESS_LASTS));
    let mut line = Line::from(Span::styled("◐ ", theme.accent));
    if let Some(job) = job {
        let doing = job.first.request.doing();
        if job.total == 1 {
            line.push_span(format!("{doing} {}… ", job.first.subject));
        } else {
            line.push_span(format!("{} ", job.doing_all()));
            line.extend(paint.bar(job.answered as f64 / job.total as f64, 12, theme.accent));
            line.push_span(format!(" {}/{} ", job.answered, job.total));
        }
        if job.failed > 0 {
            line.push_span(Span::styled(format!("{} failed ", job.failed), theme.danger));
        }
        if state.jobs.len() > 1 {
            line.push_span(Span::styled(format!("(+{} more) ", state.jobs.len() - 1), theme.dim));
        }
    }
    line.extend(said.map(|(_, message)| Span::styled(paint.glimpse(message), theme.dim)));
    (job.is_some() || said.is_some()).then_some(line)
}

pub fn draw_hints(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let (state, width) = (paint.state, usize::from(area.width).saturating_sub(1));
    let hint = |priority: u8, key: &str, label: &str| (priority, paint.hint(key, label).to_vec());
    let named = |priority: u8, command: Command, label: &str| hint(priority, &paint.key(command), label);
    let offered = |view: View| {
        let is_usable =
            |spec: &&command::Spec| !(state.read_only && spec.changes_fleet) && applies(paint, spec.command);
        let specs = command::all().filter(move |spec| spec.hinted_in.contains(&view)).filter(is_usable);
        specs
            .filter(|spec| state.page.is_none() || spec.changes_fleet || spec.command == Command::Approve)
            .map(move |spec| match (spec.command, view) {
                (Command::Approve, View::Fleet) => named(2, spec.command, "approvals"),
                (Command::Details, View::Approvals) => named(2, spec.command, "review"),
                (Command::Amend | Command::Rollback, View::Approvals) => named(1, spec.command, spec.name),
                (Command::Approve | Command::Deny | Command::Cancel, _) => named(3, spec.command, spec.name),
                (Command::Filter, View::Logs) => named(2, spec.command, "search"),
                (Command::Audit, _) if state.log.is_audit => named(2, spec.command, "log"),
                (Command::Release | Command::Allow | Command::Recheck | Command::Unblock, _) => {
                    named(3, spec.command, spec.name)
                }
                (Command::Move(Motion::Bottom), _) => named(2, spec.command, "follow"),
                (Command::Shell | Command::Hold | Command::Details | Command::Mark | Command::Sort, _) => {
                    named(1, spec.command, spec.name)
                }
                _ => named(2, spec.command, spec.name),
            })
    };
    let mut parts = match (&state.dialog, &state.page) {
        (Some(Dialog::Prompt(prompt)), _) => completions(paint, prompt),
        (Some(Dialog::Filter(_)), _) => {
            let mut parts = vec![hint(2, "Enter", "keep"), hint(2, "Esc", "clear")];
            if state.view != View::Logs {
                parts.push((
                    1,
                    vec![Span::styled("text  state:running  ns:team  label:k=v  !not", paint.theme.dim)],
                ));
            }
            parts
        }
        (Some(Dialog::Search(_)), _) => vec![hint(2, "Enter", "search"), hint(2, "Esc", "cancel")],
        (Some(_), _) => return,
        (None, None) => offered(state.view).collect(),
        (None, Some((page, _))) => {
            let mut parts = vec![named(3, Command::Back, "back")];
            match page {
                Page::Vm(_) => parts.extend(offered(View::Fleet).skip(usize::from(!state.read_only))),
                Page::Review(review) => {
                    parts.extend(review_hints(paint, review).into_iter().chain(offered(View::Approvals)))
                }
                Page::Snapshot(_) => parts.extend(offered(View::Snapshots)),
                Page::GuestLog(..) => parts.push(named(2, Command::Move(Motion::Bottom), "follow")),
                Page::Help | Page::Messages | Page::Audit(_) => {}
            }
            parts
        }
    };
    if state.dialog.is_none() {
        parts.extend([named(4, Command::Help, "help"), named(4, Command::Quit, "quit")]);
    }
    let line = trimmed(fit_parts(parts, width + 2));
    put(line, Rect { x: area.x + area.width.min(1), width: width as u16, ..area }, 0, buffer);
}

fn review_hints(paint: &Paint, review: &Review) -> Vec<(u8, Vec<Span<'static>>)> {
    let hint = |priority: u8, commands: &[Command], label: &str| {
        let keys = Vec::from_iter(commands.iter().map(|command| paint.key(*command)));
        (priority, paint.hint(&keys.join(" "), label).to_vec())
    };
    let both = [Direction::Next, Direction::Previous];
    vec![
        hint(3, &both.map(Command::File), "file"),
        match review.search {
            Some(_) => hint(3, &both.map(Command::Match), "match"),
            None => hint(3, &[Command::Filter], "search"),
        },
        hint(2, &[Command::Details], "fold"),
    ]
}

/// Keys for rare cases are offered only when the selected row is such a case.
fn applies(paint: &Paint, command: Command) -> bool {
    let (state, data) = (paint.state, paint.data);
    let (vm, action) = match &state.page {
        Some((Page::Vm(id), _)) => (data.vms.get(id), None),
        Some((Page::Review(review), _)) => (None, data.actions.get(&review.action)),
        _ => (state.vms.selected_item(data), state.actions.selected_item(data)),
    };
    match command {
        Command::Hold => vm.is_some_and(|vm| !vm.held),
        Command::Release => vm.is_some_and(|vm| vm.held),
        Command::Allow => vm.is_some_and(|vm| !vm.refused.is_empty()),
        Command::Recheck | Command::Unblock => vm.is_some_and(|vm| vm.blocked.is_some()),
        Command::Cancel => {
            action.is_some_and(|action| !action.state.has_ended() && action.state != ActionState::Pending)
        }
        Command::Amend => {
            action.is_some_and(|action| action.state == ActionState::Pending && !action.is_at_boundary())
        }
        Command::Compensate => action.is_some_and(Action::can_be_compensated),
        Command::Level | Command::Move(_) => !state.log.is_audit,
        _ => true,
    }
}

fn completions(paint: &Paint, prompt: &Prompt) -> Vec<(u8, Vec<Span<'static>>)> {
    let first = prompt.chosen.unwrap_or(0).saturating_sub(2);
    let mut parts = vec![(2, paint.hint("Tab", "completes").to_vec())];
    for (index, line) in prompt.completions.iter().enumerate().skip(first) {
        let style =
            if prompt.chosen == Some(index) { paint.theme.accent.reversed() } else { paint.theme.text };
        let word = line.rsplit(' ').next().unwrap_or_default();
        parts.push((1, vec![Span::styled(word.to_owned(), style), "  ".into()]));
    }
    let name = prompt.field.value().split(' ').next().unwrap_or_default();
    if let Some(spec) = command::named(name).filter(|_| prompt.completions.len() <= 1) {
        let argument = spec.argument.map(|it| format!("[{it}]  ")).unwrap_or_default();
        parts.push((1, vec![Span::styled(format!("{argument}{}", spec.about), paint.theme.dim)]));
    }
    parts
}
