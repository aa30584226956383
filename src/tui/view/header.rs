//! The top rows: the host, who the console acts as, the fleet's totals, and the views.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::put;
use crate::model::text::count;
use crate::model::units::Size;
use crate::model::{Caller, Name, Status, text};
use crate::tui::command::Command;
use crate::tui::paint::{Paint, fit_parts};
use crate::tui::state::{Hit, View};

/// Below this width the totals have a row of their own.
const NARROW: u16 = 130;
/// Below this width the tabs stand closer together.
const CRAMPED: u16 = 96;

/// A part of a row, with its priority for when not all fit.
type Part = (u8, Vec<Span<'static>>);

pub fn height(width: u16) -> u16 {
    if width < NARROW { 3 } else { 2 }
}

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let width = usize::from(area.width);
    let last_row = usize::from(height(area.width)) - 1;
    let tabs_width = draw_tabs(paint, area, last_row, buffer);
    let mut first = vec![(9, vec![Span::styled(" torpor", paint.theme.accent.bold())])];
    if let Some(context) = &paint.state.context {
        first.push(part(paint, 11, "", paint.safe(&text::shorten(context, 20)), paint.theme.warning.bold()));
    }
    let mut totals = Vec::new();
    if let Some(status) = &paint.data.status {
        first.extend(host(paint, status));
        totals = self::totals(paint, status);
    }
    if area.width < NARROW {
        let identity = identity(paint, width / 2);
        put(fit_parts(first, width.saturating_sub(identity.width())), area, 0, buffer);
        put(identity, area, 0, buffer);
        // This row starts with the gap before its first part, which is one column too wide.
        let mut totals = fit_parts(totals, width + 1);
        if let Some(gap) = totals.spans.first_mut() {
            gap.content = gap.content[1..].to_owned().into();
        }
        put(totals, area, 1, buffer);
    } else {
        first.extend(totals);
        put(fit_parts(first, width), area, 0, buffer);
        put(identity(paint, width.saturating_sub(tabs_width + 1)), area, 1, buffer);
    }
}

fn part(paint: &Paint, priority: u8, label: &str, value: String, style: Style) -> Part {
    (priority, vec![Span::styled(format!("  {label}"), paint.theme.dim), Span::styled(value, style)])
}

fn host(paint: &Paint, status: &Status) -> [Part; 2] {
    let theme = paint.theme;
    let name = part(paint, 10, "", paint.safe(&text::shorten(&status.host, 24)), theme.text.bold());
    if let [first, more @ ..] = status.silent_nodes.as_slice() {
        let others = if more.is_empty() { String::new() } else { format!(" +{}", more.len()) };
        let missing = format!("{}{others} missing", paint.safe(&text::shorten(first, 24)));
        return [name, part(paint, 10, "", missing, theme.danger.bold())];
    }
    match status.backend.zip(status.accelerator) {
        Some((backend, accelerator)) => {
            [name, part(paint, 8, "", format!("{backend}/{accelerator}"), theme.text)]
        }
        None => [name, part(paint, 8, "", "no usable VMM".into(), theme.danger.bold())],
    }
}

fn totals(paint: &Paint, status: &Status) -> Vec<Part> {
    let (theme, summary) = (paint.theme, &paint.data.summary);
    let fleet = &summary.fleet;
    let mut parts = Vec::new();
    for (priority, number, word, style) in [
        (7, fleet.starting, "starting", theme.accent),
        (7, fleet.running, "running", theme.good),
        (7, fleet.hibernated, "hibernated", theme.asleep),
        (6, fleet.failed, "failed", theme.danger.bold()),
        (0, fleet.expired, "expired", theme.dim),
    ] {
        if number > 0 {
            parts.push(part(paint, priority, "", format!("{number} {word}"), style));
        }
    }
    // A VM that has just started has not been measured yet.
    let in_use = paint.data.memory_in_use();
    if in_use > 0 || fleet.awake() == 0 {
        parts.push(part(paint, 5, "mem ", Size(in_use).to_string(), theme.text));
    }
    match (&paint.data.disk, &paint.data.caller) {
        (Some(disk), _) => {
            parts.push(part(paint, 4, "disk ", Size(disk.home_bytes).to_string(), theme.text));
            parts.push(part(paint, 4, "free ", Size(disk.free_bytes).to_string(), theme.text));
        }
        (None, Some(caller)) if !caller.sees_everything() => {
            parts.push(part(paint, 4, "stored ", Size(status.stored_bytes).to_string(), theme.text));
        }
        (None, _) => {}
    }
    if let Some(saved) = paint.data.saved_fraction() {
        parts.push(part(paint, 3, "saved ", format!("{:.0}%", (saved * 100.0).floor()), theme.good));
    }
    if !summary.pending.is_empty() {
        parts.push(part(paint, 1, "", count(summary.pending.len(), "approval"), theme.warning.bold()));
    }
    parts
}

/// Who the console acts as, and what limits it.
fn identity(paint: &Paint, width: usize) -> Line<'static> {
    let theme = paint.theme;
    let mut parts = Vec::new();
    if let Some(caller) = &paint.data.caller {
        parts.push((
            2,
            vec![Span::styled(
                format!("{} ", paint.safe(&text::shorten(&caller.name, 20))),
                theme.text.bold(),
            )],
        ));
        parts.push((1, vec![Span::styled(format!("({}) ", text::shorten(&roles(caller), 28)), theme.dim)]));
    }
    if paint.state.stale_since.is_some() {
        parts.push((3, vec![Span::styled(" STALE ", theme.danger.bold().reversed())]));
    }
    if paint.state.read_only {
        parts.push((3, vec![Span::styled(" READ-ONLY ", theme.warning.bold().reversed())]));
    }
    fit_parts(parts, width).right_aligned()
}

fn roles(caller: &Caller) -> String {
    let roles = caller.grants.iter().map(|grant| match &grant.namespaces {
        Some(namespaces) => {
            format!("{} in {}", grant.role, Vec::from_iter(namespaces.iter().map(Name::as_str)).join(", "))
        }
        None => grant.role.to_string(),
    });
    Vec::from_iter(roles).join("; ")
}

/// Returns how wide they are.
fn draw_tabs(paint: &Paint, area: Rect, row: usize, buffer: &mut Buffer) -> usize {
    let (theme, pending) = (paint.theme, paint.data.summary.pending.len());
    let space = if area.width < CRAMPED { "" } else { " " };
    let mut line = Line::from(if area.width < CRAMPED { " " } else { "" });
    for &view in View::ALL {
        let key = paint.state.keymap.keys(Command::Show(view)).next().map(|key| key.to_string());
        let key = format!("{space}{}{space}", key.unwrap_or_default());
        let (title, style) = match view {
            View::Approvals if pending > 0 => {
                (format!("{}({pending}){space}", view.title()), theme.warning.bold())
            }
            _ => (format!("{}{space}", view.title()), theme.dim),
        };
        let start = line.width() as u16;
        if view == paint.state.view {
            line.push_span(Span::styled(key + &title, theme.accent.bold().reversed()));
        } else {
            line.extend([Span::styled(key, theme.accent), Span::styled(title, style)]);
        }
        let tab = Rect::new(area.x + start, area.y + row as u16, line.width() as u16 - start, 1);
        paint.clickable(tab.intersection(area), Hit::Tab(view));
        line.push_span(if area.width < CRAMPED { " " } else { "" });
    }
    let width = line.width();
    put(line, area, row, buffer);
    width
}
