//! The two top rows: the host and its totals, and the views.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::put;
use crate::model::text;
use crate::model::text::count;
use crate::model::units::Size;
use crate::tui::command::Command;
use crate::tui::paint::{Paint, fit, fit_parts};
use crate::tui::state::View;

/// Below this width the host's name moves down beside the views, to leave room for the totals.
const NARROW: usize = 110;

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    put(totals(paint, area.width.into()), area, 0, buffer);
    let tabs = tabs(paint);
    let room = usize::from(area.width).saturating_sub(tabs.width());
    put(tabs, area, 1, buffer);
    let flags = [
        (paint.state.stale_since.is_some(), " STALE ", paint.theme.danger),
        (paint.state.read_only, " READ-ONLY ", paint.theme.warning),
    ];
    let flags = flags
        .into_iter()
        .filter(|it| it.0)
        .map(|(_, flag, style)| Span::styled(flag, style.bold().reversed()));
    let mut corner = Line::from_iter(flags);
    if let Some(status) = &paint.data.status
        && corner.spans.is_empty()
        && usize::from(area.width) < NARROW
        && room > 4
    {
        corner = fit(Span::styled(paint.glimpse(&status.host), paint.theme.text.bold()).into(), room - 2);
        corner.push_span(" ");
    }
    put(corner.right_aligned(), area, 1, buffer);
}

fn totals(paint: &Paint, width: usize) -> Line<'static> {
    let (theme, summary) = (paint.theme, &paint.data.summary);
    let is_narrow = width < NARROW;
    let gap = if is_narrow { "  " } else { "   " };
    let part = |label: &str, value: String, style: Style| {
        vec![Span::styled(format!("{gap}{label}"), theme.dim), Span::styled(value, style)]
    };
    let mut parts = vec![(9, vec![Span::styled(" torpor", theme.accent.bold())])];
    let Some(status) = &paint.data.status else { return fit_parts(parts, width) };
    if !is_narrow {
        parts.push((2, part("", paint.safe(&text::shorten(&status.host, 24)), theme.text.bold())));
    }
    parts.push(match status.backend.zip(status.accelerator) {
        Some((backend, accelerator)) => (8, part("", format!("{backend}/{accelerator}"), theme.text)),
        None => (8, part("", "no usable VMM".into(), theme.danger.bold())),
    });
    let fleet = &summary.fleet;
    let counts = [
        (7, fleet.running, "running", theme.good),
        (7, fleet.hibernated, "hibernated", theme.asleep),
        (6, fleet.failed, "failed", theme.danger.bold()),
        (0, fleet.expired, "expired", theme.dim),
    ];
    for (priority, number, word, style) in counts.into_iter().filter(|it| it.1 > 0) {
        parts.push((priority, part("", format!("{number} {word}"), style)));
    }
    let of_host = if is_narrow { String::new() } else { format!("/{}", Size(status.host_memory_bytes)) };
    let memory = format!("{}{of_host}", Size(paint.data.memory_in_use()));
    parts.push((5, part("mem ", memory, theme.text)));
    let on_disk = status.stored_bytes.saturating_add(status.warm_bytes);
    parts.push((4, part("disk ", Size(on_disk).to_string(), theme.text)));
    if let Some(saved) = paint.data.saved_fraction() {
        parts.push((3, part("saved ", format!("{:.0}%", (saved * 100.0).floor()), theme.good)));
    }
    if !summary.pending.is_empty() {
        parts.push((1, part("", count(summary.pending.len(), "approval"), theme.warning.bold())));
    }
    fit_parts(parts, width)
}

fn tabs(paint: &Paint) -> Line<'static> {
    let (theme, pending) = (paint.theme, paint.data.summary.pending.len());
    let mut line = Line::default();
    for &view in View::ALL {
        let key = paint
            .state
            .keymap
            .keys(Command::Show(view))
            .next()
            .map(|key| format!(" {key}"))
            .unwrap_or_default();
        let (title, style) = match view {
            View::Approvals if pending > 0 => {
                (format!(" {}({pending}) ", view.title()), theme.warning.bold())
            }
            _ => (format!(" {} ", view.title()), theme.dim),
        };
        match view == paint.state.view {
            true => line.push_span(Span::styled(key + &title, theme.accent.bold().reversed())),
            false => line.extend([Span::styled(key, theme.accent), Span::styled(title, style)]),
        }
    }
    line
}
