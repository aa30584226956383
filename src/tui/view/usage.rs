//! The usage view: memory over time, storage and its savings, and each namespace's share.

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::{frame, memory_chart, padded, put, table};
use crate::model::units::Size;
use crate::tui::paint::Paint;

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let [chart, totals, list] = Layout::vertical([Fill(4), Length(7), Fill(3)]).areas(area);
    memory_chart::draw(paint, None, chart, buffer);
    draw_totals(paint, totals, buffer);
    table::draw(paint, "Namespaces", &paint.state.namespaces, "No VMs yet.", list, buffer);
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
    let saved = paint.data.saved_fraction().map(|it| format!(": {:.0}% saved", (it * 100.0).floor()));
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
        gauge("Memory released", fleet.released_bytes, always_on, theme.asleep, "if none slept".into()),
        gauge("Snapshot store", status.stored_bytes, status.logical_bytes, theme.cold, as_files),
        gauge("Warm cache", status.warm_bytes, status.warm_budget_bytes, theme.warm, "allowed".into()),
    ];
    for (row, line) in lines.into_iter().enumerate() {
        put(line, inner, row, buffer);
    }
}
