//! Restore latency over time: one mark for each restore, on a logarithmic scale, against the target.

use std::collections::HashMap;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::chart::TimeAxis;
use super::{frame, put, put_empty};
use crate::model::Temperature;
use crate::tui::data::Wake;
use crate::tui::paint::{Paint, fit_parts};
use crate::tui::state::Hit;
use crate::tui::stats::{TARGET_MS, is_crowded, latency};
use crate::tui::tables::wakes::{look, mark};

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

    /// The round latency to write beside each row, if one falls on it. Powers of ten come first.
    fn labels(&self) -> Vec<Option<f64>> {
        let mut labels = vec![None; self.rows as usize];
        labels[self.target_row as usize] = Some(TARGET_MS);
        for first_digit in [1.0, 5.0, 2.0] {
            for millis in (0..7).map(|power| first_digit * 10f64.powi(power)) {
                let row = (self.target_row - (millis / TARGET_MS).ln() / self.step).round();
                if let Some(label @ None) = labels.get_mut(row as usize).filter(|_| row >= 0.0) {
                    *label = Some(millis);
                }
            }
        }
        labels
    }
}

pub fn draw(paint: &Paint, chosen: Option<&Wake>, area: Rect, buffer: &mut Buffer) {
    let theme = paint.theme;
    let block =
        paint.panel("Restore latency").title_bottom(legend(paint, usize::from(area.width).saturating_sub(2)));
    if paint.data.all_wakes().next().is_none() {
        let inner = frame(block, area, buffer);
        return put_empty(paint, "No restores yet.", inner, buffer);
    }
    let width = area.width.saturating_sub(AXIS_WIDTH + 3);
    let axis = TimeAxis::new(paint, paint.state.zoom.of_wakes(paint.data), width.into());
    let inner = frame(block.title(axis.title(paint)), area, buffer);
    if width < 3 || inner.height < 4 {
        return;
    }
    let plot = Rect { x: inner.x + AXIS_WIDTH, width, height: inner.height - 1, ..inner };
    let shown = paint.data.all_wakes().filter_map(|wake| Some((wake, axis.column(wake.restore.at)?)));
    let scale = Scale::new(shown.clone().map(|(wake, _)| wake.restore.latency_ms), plot.height);
    for (row, label) in scale.labels().into_iter().enumerate() {
        let style = if label == Some(TARGET_MS) { theme.warning } else { theme.dim };
        let label = label.map(|millis| {
            if millis < 1000.0 { format!("{millis} ms") } else { format!("{} s", millis / 1000.0) }
        });
        let line = vec![
            Span::styled(format!("{:>7}", label.unwrap_or_default()), style),
            Span::styled("│", theme.border),
        ];
        put(line, inner, row, buffer);
    }
    put(Span::styled("┄".repeat(plot.width.into()), theme.warning), plot, scale.target_row as usize, buffer);
    put(axis.labels(paint), Rect { height: inner.height, ..plot }, plot.height.into(), buffer);

    // Where several wakes fall on one cell, it stands for the chosen one or else the slowest.
    let is_chosen = |wake: &Wake| chosen.is_some_and(|chosen| chosen.number == wake.number);
    let mut cells: HashMap<(usize, usize), &Wake> = HashMap::new();
    for (wake, column) in shown {
        let other = cells.entry((column, scale.row(wake.restore.latency_ms))).or_insert(wake);
        if is_chosen(wake) || (!is_chosen(other) && wake.restore.latency_ms > other.restore.latency_ms) {
            *other = wake;
        }
    }
    for ((column, row), wake) in cells {
        let cell = Rect::new(plot.x + column as u16, plot.y + row as u16, 1, 1);
        let symbol = mark(&wake.restore, paint);
        put(if is_chosen(wake) { symbol.reversed() } else { symbol }, cell, 0, buffer);
        paint.clickable(cell, Hit::Wake(wake.number));
    }
}

/// The figures are of the wakes that had the host to themselves.
fn legend(paint: &Paint, width: usize) -> Line<'static> {
    let mut seen = Temperature::ALL.to_vec();
    seen.retain(|temperature| paint.data.all_wakes().any(|wake| wake.restore.temperature == *temperature));
    let legend = |(percents, explains_hollow): (&[usize], bool)| {
        let mut spans = Vec::new();
        for &temperature in &seen {
            let (symbol, style) = look(temperature, paint);
            spans.push(Span::styled(format!(" {symbol} {temperature} "), style));
            for &percent in percents {
                if let Some(millis) = paint.data.summary.series(temperature).percentile(percent) {
                    spans.push(Span::styled(format!("p{percent} "), paint.theme.dim));
                    spans.push(Span::styled(format!("{} ", latency(millis)), paint.theme.text));
                }
            }
        }
        if explains_hollow && paint.data.all_wakes().any(|wake| is_crowded(&wake.restore)) {
            spans.push(Span::styled(" hollow: in a crowd ", paint.theme.dim));
        }
        fit_parts(vec![(0, spans)], width)
    };
    [(&[50, 99][..], true), (&[50], true), (&[50], false), (&[], false)]
        .into_iter()
        .map(legend)
        .find(|line| line.width() > 0)
        .unwrap_or_default()
}
