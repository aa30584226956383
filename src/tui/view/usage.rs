//! The usage view: memory over time, the home's disk and what would free it, and each namespace's share.

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::{frame, memory_chart, padded, put, put_empty, table};
use crate::model::units::Size;
use crate::tui::paint::Paint;

/// From this width on the panels stand side by side, under the graph.
const WIDE: u16 = 130;

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let namespaces = &paint.state.namespaces;
    let (chart, totals, disk, savings, list);
    if area.width >= WIDE {
        let [top, middle, bottom] = Layout::vertical([Fill(4), Length(9), Fill(3)]).areas(area);
        chart = top;
        [totals, disk] = Layout::horizontal([Fill(3), Fill(2)]).areas(middle);
        [savings, list] = Layout::horizontal([Fill(3), Fill(2)]).areas(bottom);
    } else {
        let chart_height = area.height.saturating_sub(26) * u16::from(area.height >= 32);
        let rest;
        [chart, totals, savings, rest] = Layout::vertical([
            Length(chart_height),
            Length(8),
            Length(4 + u16::from(area.height > 18)),
            Fill(1),
        ])
        .areas(area);
        [disk, list] = Layout::horizontal([Length(36), Fill(1)]).areas(rest);
    }
    if !chart.is_empty() {
        memory_chart::draw(paint, None, chart, buffer);
    }
    draw_totals(paint, totals, buffer);
    draw_disk(paint, disk, buffer);
    draw_savings(paint, savings, buffer);
    table::draw(paint, "Namespaces", namespaces, "No VMs yet.", list, buffer);
}

/// Why the home's account cannot be shown.
fn no_account(paint: &Paint) -> &'static str {
    if paint.data.caller.as_ref().is_some_and(|caller| !caller.sees_everything()) {
        "This needs a role in every namespace."
    } else {
        "Measuring…"
    }
}

fn draw_disk(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let Some(disk) = &paint.data.disk else {
        let inner = frame(paint.panel("Home"), area, buffer);
        return put_empty(paint, no_account(paint), inner, buffer);
    };
    let title = format!("Home: {}, {} free", Size(disk.home_bytes), Size(disk.free_bytes));
    let inner = padded(frame(paint.panel(&title), area, buffer));
    for (row, part) in disk.parts.iter().enumerate() {
        let mut line = Line::from(Span::styled(format!("{:24}", paint.glimpse(&part.name)), paint.theme.dim));
        line.push_span(Span::styled(format!("{:>8}", Size(part.bytes)), paint.theme.text.bold()));
        if let width @ 4.. = usize::from(inner.width).saturating_sub(34).min(40) {
            line.push_span("  ");
            line.extend(paint.bar(
                part.bytes as f64 / disk.home_bytes.max(1) as f64,
                width,
                paint.theme.cold,
            ));
        }
        put(line, inner, row, buffer);
    }
}

fn draw_savings(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let inner = padded(frame(paint.panel("To gain the most in the whole home"), area, buffer));
    let Some(disk) = &paint.data.disk else { return put_empty(paint, no_account(paint), inner, buffer) };
    if disk.savings.is_empty() {
        return put_empty(paint, "Removing any one thing would free less than 1 MiB.", inner, buffer);
    }
    let width = disk.savings.iter().map(|saving| saving.command.len()).max().unwrap_or(0);
    for (row, saving) in disk.savings.iter().enumerate() {
        let line = vec![
            Span::styled(format!("{:>8}  ", Size(saving.bytes)), paint.theme.text.bold()),
            Span::styled(format!("{:width$}  ", paint.glimpse(&saving.command)), paint.theme.text),
            Span::styled(paint.glimpse(&saving.what), paint.theme.dim),
        ];
        put(line, inner, row, buffer);
    }
}

fn draw_totals(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let inner = padded(frame(paint.panel("Now"), area, buffer));
    let (Some(status), fleet, theme) = (&paint.data.status, &paint.data.summary.fleet, paint.theme) else {
        return;
    };
    let gauge = |label: &str, part: u64, whole: u64, style: Style, of: String| {
        let mut line = Line::from(Span::styled(format!("{label:16}"), theme.dim));
        line.push_span(Span::styled(format!("{:>8}  ", Size(part)), theme.text.bold()));
        let width = usize::from(inner.width).saturating_sub(64).min(40);
        line.extend(paint.bar(part as f64 / whole.max(1) as f64, width, style));
        line + Span::styled(format!("  of {} {of}", Size(whole)), theme.dim)
    };
    let always_on = fleet.memory_bytes.saturating_add(fleet.released_bytes);
    let saved =
        paint.data.saved_fraction().map(|fraction| format!(": {:.0}% saved", (fraction * 100.0).floor()));
    let as_files = format!("as flat files{}", saved.unwrap_or_default());
    let lines = [
        gauge(
            "Memory in use",
            paint.data.memory_in_use(),
            status.host_memory_bytes,
            theme.good,
            "on this host".into(),
        ),
        gauge(
            "VMM pool",
            status.pool.memory_bytes,
            paint.data.memory_in_use(),
            theme.warm,
            format!("in use: {} waiting", status.pool.processes),
        ),
        gauge(
            "Standby",
            status.standby.memory_bytes,
            status.standby.budget_bytes,
            theme.good,
            format!("allowed: {} standing by", status.standby.processes),
        ),
        gauge("Memory released", fleet.released_bytes, always_on, theme.asleep, "if none slept".into()),
        gauge("Snapshot store", status.stored_bytes, status.logical_bytes, theme.cold, as_files),
        gauge("Warm cache", status.warm_bytes, status.warm_budget_bytes, theme.warm, "allowed".into()),
    ];
    for (row, line) in lines.into_iter().enumerate() {
        put(line, inner, row, buffer);
    }
}
