//! Restore latency over time: one mark for each restore, on a logarithmic scale, against the target.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};

use super::{frame, put, put_empty};
use crate::model::Temperature;
use crate::tui::data::Wake;
use crate::tui::paint::{Paint, fit_parts};
use crate::tui::stats::{TARGET_MS, latency};
use crate::tui::tables::wakes::look;

const AXIS_WIDTH: u16 = 8;

/// Rows are whole steps of a logarithmic scale, and the target falls exactly on one of them.
struct Scale {
    target_row: f64,
    /// The natural logarithm of the ratio between one row and the next.
    step: f64,
    rows: f64,
}

impl Scale {
    fn new(latencies: impl Iterator<Item = f64> + Clone, rows: u16) -> Self {
        let rows = f64::from(rows.max(3));
        let above = (latencies.clone().fold(TARGET_MS, f64::max) / TARGET_MS).ln();
        let below = (TARGET_MS / latencies.fold(TARGET_MS / 4.0, f64::min).max(1.0)).ln();
        let target_row = (above / (above + below) * (rows - 1.0)).ceil().min(rows - 2.0);
        let step = (below / (rows - 1.0 - target_row)).max(above / target_row.max(1.0));
        Self { target_row, step, rows }
    }

    /// No latency is drawn on the target's row, so each mark is plainly on one side of it.
    fn row(&self, millis: f64) -> usize {
        let steps = (millis.max(0.001) / TARGET_MS).ln() / self.step;
        let steps = if millis > TARGET_MS { steps.round().max(1.0) } else { steps.round().min(-1.0) };
        (self.target_row - steps).clamp(0.0, self.rows - 1.0) as usize
    }

    fn label(&self, row: usize) -> String {
        let millis = TARGET_MS * ((self.target_row - row as f64) * self.step).exp();
        if row == self.target_row as usize { "1 s".into() } else { latency(millis) }
    }
}

pub fn draw(paint: &Paint, chosen: Option<&Wake>, area: Rect, buffer: &mut Buffer) {
    let theme = paint.theme;
    let block =
        paint.panel("Restore latency").title_bottom(legend(paint, usize::from(area.width).saturating_sub(2)));
    let inner = frame(block, area, buffer);
    let wakes = &paint.data.wakes;
    if wakes.is_empty() {
        return put_empty(paint, "No restores yet.", inner, buffer);
    }
    if inner.width < AXIS_WIDTH + 4 || inner.height < 4 {
        return;
    }
    let plot = Rect {
        x: inner.x + AXIS_WIDTH,
        width: inner.width - AXIS_WIDTH - 1,
        height: inner.height - 1,
        ..inner
    };
    let shown = wakes.range(wakes.len().saturating_sub(plot.width.into())..);
    let scale = Scale::new(shown.clone().map(|it| it.restore.latency_ms), plot.height);
    let (target_row, last_row) = (scale.target_row as usize, usize::from(plot.height) - 1);
    for row in 0..=last_row {
        let is_labelled = row == last_row || (row.abs_diff(target_row) % 2 == 0 && row + 1 < last_row);
        let style = if row == target_row { theme.warning } else { theme.dim };
        let label =
            if is_labelled || row == target_row || row == 0 { scale.label(row) } else { String::new() };
        put(
            vec![Span::styled(format!("{label:>7}"), style), Span::styled("│", theme.border)],
            inner,
            row,
            buffer,
        );
    }
    put(Span::styled("┄".repeat(plot.width.into()), theme.warning), plot, target_row, buffer);

    let stride = (usize::from(plot.width) / shown.len()).min(3);
    for (wake, from_right) in shown.clone().rev().zip((1..).step_by(stride)) {
        let (symbol, style) = look(wake.restore.temperature, paint);
        let style = if chosen.is_some_and(|it| it.number == wake.number) { style.reversed() } else { style };
        let column = Rect { x: plot.right() - from_right as u16, width: 1, ..plot };
        put(Span::styled(symbol, style), column, scale.row(wake.restore.latency_ms), buffer);
    }
    let ages =
        [shown.clone().next(), shown.clone().next_back()].map(|it| it.map(|it| paint.ago(it.restore.at)));
    if let [Some(first), Some(last)] = ages {
        let span = if first == last { last } else { format!("{first} to {last}") };
        let caption = Line::styled(format!("last {}, {span}", shown.len()), theme.dim).right_aligned();
        put(caption, Rect { width: inner.width - 1, ..inner }, last_row + 1, buffer);
    }
}

fn legend(paint: &Paint, width: usize) -> Line<'static> {
    let legend = |percents: &[usize]| {
        let mut spans = Vec::new();
        for &temperature in Temperature::ALL {
            let (symbol, style) = look(temperature, paint);
            spans.push(Span::styled(format!(" {symbol} {temperature} "), style));
            for &percent in percents {
                if let Some(millis) = paint.data.summary.series(temperature).percentile(percent) {
                    spans.push(Span::styled(format!("p{percent} "), paint.theme.dim));
                    spans.push(Span::styled(format!("{} ", latency(millis)), paint.theme.text));
                }
            }
        }
        fit_parts(vec![(0, spans)], width)
    };
    [&[50, 99][..], &[50], &[]].into_iter().map(legend).find(|line| line.width() > 0).unwrap_or_default()
}
