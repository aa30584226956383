//! Memory over time: what the fleet uses, what hibernation released, and one VM's part of it.

use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};

use super::chart::{self, EIGHTHS, TimeAxis};
use super::{frame, put, put_empty};
use crate::model::units::{Size, Span as Length};
use crate::model::{GraphPoint, Vm};
use crate::tui::paint::{Paint, fit_parts};

const AXIS_WIDTH: u16 = 9;

pub fn draw(paint: &Paint, vm: Option<&Vm>, area: Rect, buffer: &mut Buffer) {
    let (theme, fleet) = (paint.theme, &paint.data.summary.fleet);
    let entry = |symbol: &str, label: &str, style, bytes| {
        (
            0,
            vec![
                Span::styled(format!(" {symbol} {label} "), style),
                Span::styled(format!("{} ", Size(bytes)), theme.text),
            ],
        )
    };
    let legend = |used: &str, released: &str| {
        vec![
            entry("█", used, theme.good, fleet.memory_bytes),
            entry("░", released, theme.asleep, fleet.released_bytes),
        ]
    };
    let legend = if area.width >= 44 { legend("in use", "released") } else { legend("used", "freed") };
    let mut block =
        paint.panel("Memory").title_bottom(fit_parts(legend, usize::from(area.width).saturating_sub(2)));
    let width = area.width.saturating_sub(AXIS_WIDTH + 3);
    let data = paint.data;

    if data.host_points().next().is_none() {
        let inner = frame(block, area, buffer);
        return put_empty(
            paint,
            &format!("Nothing ran in the last {}.", Length(paint.state.zoom.fetched())),
            inner,
            buffer,
        );
    }
    let axis = TimeAxis::new(paint, paint.state.zoom.of_host(data), width.into());
    block = block.title(axis.title(paint));
    let inner = frame(block, area, buffer);
    let own_row = vm.and_then(|vm| row_of(paint, &axis, vm));
    let height = usize::from(inner.height).saturating_sub(1 + usize::from(own_row.is_some()));
    if width == 0 || height < 2 {
        return;
    }

    // Nothing is measured while nothing runs, and nothing changes then either.
    let step = Duration::from_secs(data.history.step_seconds);
    let columns = axis.resample(
        data.host_points(),
        step,
        |point| point.memory_bytes as f64,
        |point| point.memory_bytes == 0,
    );
    let total = |point: &GraphPoint| point.memory_bytes.saturating_add(point.released_bytes);
    let peak = columns.iter().flatten().map(|point| total(point)).max().unwrap_or(0);
    let eighths = |bytes: u64| (bytes as f64 / peak.max(1) as f64 * (height * 8) as f64).ceil() as usize;
    let labelled = |label: String| {
        Line::from(vec![Span::styled(format!("{label:>8}"), theme.dim), Span::styled("│", theme.border)])
    };
    for row in 0..height {
        let floor = (height - 1 - row) * 8;
        let mut line = labelled(match row {
            0 => Size(peak).to_string(),
            _ if floor == 0 => "0".into(),
            _ => String::new(),
        });
        line.extend(columns.iter().map(|point| {
            let Some(point) = point else { return Span::raw(" ") };
            let used = eighths(point.memory_bytes).saturating_sub(floor).min(8);
            // A cell shows one thing, so under a released part the use is rounded to whole cells.
            let is_under_released = point.released_bytes > 0 && eighths(total(point)) >= floor + 4 + used / 2;
            match used {
                0..4 if is_under_released && (used == 0 || floor > 0) => Span::styled("░", theme.asleep),
                _ if is_under_released => Span::styled(EIGHTHS[8], theme.good),
                _ => Span::styled(EIGHTHS[used], theme.good),
            }
        }));
        put(line, inner, row, buffer);
    }
    if let Some(bars) = own_row {
        put(labelled("selected".into()) + bars, inner, height, buffer);
    }
    put(
        axis.labels(paint),
        Rect { x: inner.x + AXIS_WIDTH, width, ..inner },
        usize::from(inner.height) - 1,
        buffer,
    );
}

/// One VM's memory as a row of bars, with gaps where it slept. Nothing if this console has not seen it run.
fn row_of(paint: &Paint, axis: &TimeAxis, vm: &Vm) -> Option<Span<'static>> {
    let readings = paint.data.memory_of.get(&vm.id)?;
    let points = Vec::from_iter(readings.iter().map(|&(at, memory_bytes)| GraphPoint {
        at,
        memory_bytes,
        ..GraphPoint::default()
    }));
    let columns = axis.resample(points.iter(), Duration::ZERO, |point| point.memory_bytes as f64, |_| false);
    let values = Vec::from_iter(columns.iter().map(|point| point.map(|point| point.memory_bytes as f64)));
    let peak = values.iter().flatten().copied().fold(0.0, f64::max);
    chart::bars(&values, peak * 8.0 / 7.0, 1, paint.theme.accent).pop()
}
