//! What all graphs share: an axis of time, and measurements sorted into its columns.

use std::time::Duration;

use ratatui::style::Style;
use ratatui::text::{Line, Span};

use crate::model::units::Span as Length;
use crate::model::{GraphPoint, Timestamp};
use crate::tui::paint::Paint;
use crate::tui::zoom::Shown;

pub const EIGHTHS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];
/// While VMs run, a measurement stands for at least this long. Beyond it and its step nothing was measured.
const MEASUREMENT_LASTS: Duration = Duration::from_secs(5);
/// The distances at which an axis is labelled, in seconds.
const TICKS: [u64; 15] =
    [10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400, 172_800];
/// The room that a label takes with the gap after it.
const TICK_WIDTH: u64 = 7;

/// Columns of equal length that end with the present one.
pub struct TimeAxis {
    pub span: Duration,
    pub width: usize,
    start_ms: u64,
    step_ms: u64,
}

impl TimeAxis {
    pub fn new(paint: &Paint, Shown { span, outgrown_at }: Shown, width: usize) -> Self {
        let step_ms = (span.as_millis() as u64).div_ceil(width.max(1) as u64).max(1);
        // It moves only on whole seconds, so that it shares its frames with countdowns.
        let end_ms = (paint.state.now.millis() / 1000 * 1000 / step_ms + 1) * step_ms;
        // Each sample brings a frame, so the axis seldom needs one of its own.
        let next_column = Timestamp::from_millis(end_ms.next_multiple_of(1000));
        paint.changes_at(next_column.max(paint.state.now + MEASUREMENT_LASTS));
        outgrown_at.into_iter().for_each(|at| paint.changes_at(at));
        Self { span, width, start_ms: end_ms.saturating_sub(step_ms * width as u64), step_ms }
    }

    /// Nothing for a time before the axis. One after it is in the last column.
    pub fn column(&self, at: Timestamp) -> Option<usize> {
        let column = at.millis().checked_sub(self.start_ms)? / self.step_ms;
        Some((column as usize).min(self.width.checked_sub(1)?))
    }

    /// The point that stands for each column: the one with the greatest `weight` among those that last into it.
    /// A point lasts until the next, but no longer than `step` unless it `persists`.
    pub fn resample<'a>(
        &self,
        points: impl Iterator<Item = &'a GraphPoint>,
        step: Duration,
        weight: impl Fn(&GraphPoint) -> f64,
        persists: impl Fn(&GraphPoint) -> bool,
    ) -> Vec<Option<&'a GraphPoint>> {
        let mut columns: Vec<Option<&GraphPoint>> = vec![None; self.width];
        let mut points = points.peekable();
        while let Some(point) = points.next() {
            let mut until = points.peek().map_or(Timestamp::from_millis(u64::MAX), |next| next.at);
            if !persists(point) {
                until = until.min(point.at + step + MEASUREMENT_LASTS);
            }
            let Some(last) = self.column(until.before(Duration::from_millis(1)).max(point.at)) else {
                continue;
            };
            for column in &mut columns[self.column(point.at).unwrap_or(0)..=last] {
                if column.is_none_or(|other| weight(point) >= weight(other)) {
                    *column = Some(point);
                }
            }
        }
        columns
    }

    /// How long ago the columns were, at round distances: `10m     5m    now`.
    pub fn labels(&self, paint: &Paint) -> Line<'static> {
        let is_roomy = |tick: &u64| tick * 1000 >= TICK_WIDTH * self.step_ms;
        let tick = TICKS.into_iter().find(is_roomy).unwrap_or(self.span.as_secs()).max(1);
        let mut labels = format!("{:>width$}", "now", width = self.width);
        for ago in (tick..=self.span.as_secs()).step_by(tick as usize) {
            let label = format!("-{}", Length(Duration::from_secs(ago))).replace(' ', "");
            let column = self.width.saturating_sub((ago * 1000).div_ceil(self.step_ms) as usize);
            if labels.get(column..=column + label.len()).is_some_and(|room| room.trim().is_empty()) {
                labels.replace_range(column..column + label.len(), &label);
            }
        }
        Line::styled(labels, paint.theme.dim)
    }

    pub fn title(&self, paint: &Paint) -> Line<'static> {
        Line::styled(format!(" last {} ", Length(self.span)), paint.theme.dim).right_aligned()
    }
}

/// The rows of a bar chart, from the top down. A column that was measured shows at least a sliver.
pub fn bars(values: &[Option<f64>], peak: f64, height: usize, style: Style) -> Vec<Span<'static>> {
    let eighths = |value: f64| {
        ((value / peak.max(f64::MIN_POSITIVE)).min(1.0) * (height * 8) as f64).ceil().max(1.0) as usize
    };
    let row = |floor: usize| {
        let cells =
            values.iter().map(|value| EIGHTHS[value.map_or(0, eighths).saturating_sub(floor * 8).min(8)]);
        Span::styled(cells.collect::<String>(), style)
    };
    (0..height).rev().map(row).collect()
}
