//! The status line: what is being typed, what was last said, and the work under way.

use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::dialog::input;
use super::{clear, padded, put};
use crate::tui::command::Command;
use crate::tui::dialog::Dialog;
use crate::tui::paint::{Paint, wrap};
use crate::tui::state::{Note, Tone};

/// The most rows that a note takes from the view. The messages page has the rest.
const TALLEST_NOTE: usize = 6;
/// How long the orchestrator's word on slow work is shown when this console did not ask for the work.
const PROGRESS_LASTS: Duration = Duration::from_secs(10);

/// Returns how many rows it took above its area.
pub fn draw_status(paint: &Paint, area: Rect, buffer: &mut Buffer) -> u16 {
    let (state, inner) = (paint.state, padded(area));
    let typed = match &state.dialog {
        Some(Dialog::Filter(field, _) | Dialog::Search(field)) => Some(("/", field)),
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
