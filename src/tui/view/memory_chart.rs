//! Memory over time: what the fleet uses, what hibernation released, and one VM's part of it.

use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};

use super::{frame, put, put_empty};
use crate::model::units::{Size, Span as Length};
use crate::model::{Timestamp, Vm, VmId};
use crate::tui::data::Reading;
use crate::tui::paint::{Paint, fit_parts};

const AXIS_WIDTH: u16 = 9;
pub const EIGHTHS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];
/// While VMs run, a reading stands for no longer than this. Beyond it nothing was measured.
const READING_LASTS: Duration = Duration::from_secs(30);
const SECONDS_PER_COLUMN: [u64; 6] = [1, 2, 5, 10, 15, 30];

/// The reading for each column, oldest first, and the time that the columns cover.
pub struct Timeline {
    columns: Vec<Option<Reading>>,
    pub length: Duration,
    pub end: Timestamp,
}

impl Timeline {
    pub fn new(paint: &Paint, width: usize) -> Option<Self> {
        let readings = &paint.data.readings;
        let (first, last) = (readings.front()?, readings.back()?);
        let seconds = last.at.since(first.at).as_secs();
        let fitting = SECONDS_PER_COLUMN.into_iter().find(|step| step * width as u64 >= seconds);
        let step = 1000 * fitting.unwrap_or(SECONDS_PER_COLUMN[SECONDS_PER_COLUMN.len() - 1]);
        // Readings stop with the last VM. The graph runs on a little, to show the fall, and then rests.
        let mut end = last.at.millis().next_multiple_of(step);
        if last.in_use == 0 {
            let rest = end + step * (width as u64 / 6);
            end = (paint.state.now.millis() / step * step).clamp(end, rest);
            if end < rest {
                paint.changes_at(Timestamp::from_millis(end + step));
            }
        }
        let column = |from_end: u64| {
            let at = Timestamp::from_millis(end.checked_sub(from_end * step)?);
            let reading = *readings.get(readings.partition_point(|it| it.at <= at).checked_sub(1)?)?;
            (reading.in_use == 0 || at.since(reading.at) <= READING_LASTS).then_some(reading)
        };
        let columns = (0..width as u64).rev().map(column).collect();
        Some(Self {
            columns,
            length: Duration::from_millis(step * width as u64),
            end: Timestamp::from_millis(end),
        })
    }

    /// One VM's memory as a row of bars, with gaps where it slept, and its peak.
    pub fn of_vm(&self, paint: &Paint, vm: &VmId) -> (String, u64) {
        let value = |reading: &Option<Reading>| {
            let (history, at) = (paint.data.memory_of.get(vm)?, reading.as_ref()?.at);
            Some(history[history.binary_search_by_key(&at, |it| it.0).ok()?].1)
        };
        let peak = self.columns.iter().filter_map(value).max().unwrap_or(0);
        let bar = |bytes: u64| EIGHTHS[((bytes as f64 / peak as f64 * 7.0).ceil() as usize).clamp(1, 7)];
        (self.columns.iter().map(|reading| value(reading).map_or(" ", bar)).collect(), peak)
    }
}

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
    let timeline = Timeline::new(paint, width.into());
    if let Some(timeline) = &timeline {
        let span = match paint.ago(timeline.end).as_str() {
            "just now" => format!(" last {} ", Length(timeline.length)),
            ago => format!(" {} until {ago} ", Length(timeline.length)),
        };
        block = block.title(Line::styled(span, theme.dim).right_aligned());
    }
    let inner = frame(block, area, buffer);
    let Some(timeline) = timeline else { return put_empty(paint, "Nothing measured yet.", inner, buffer) };
    let height = usize::from(inner.height).saturating_sub(usize::from(vm.is_some()));
    if width == 0 || height < 2 {
        return;
    }

    let total = |reading: &Reading| reading.in_use.saturating_add(reading.released);
    let peak = timeline.columns.iter().flatten().map(total).max().unwrap_or(0);
    let eighths = |bytes: u64| (bytes as f64 / peak.max(1) as f64 * (height * 8) as f64).ceil() as usize;
    let axis =
        |label: String| vec![Span::styled(format!("{label:>8}"), theme.dim), Span::styled("│", theme.border)];
    for row in 0..height {
        let floor = (height - 1 - row) * 8;
        let label = match row {
            0 => Size(peak).to_string(),
            _ if floor == 0 => "0".into(),
            _ => String::new(),
        };
        let mut line = axis(label);
        line.extend(timeline.columns.iter().map(|reading| {
            let Some(reading) = reading else { return Span::raw(" ") };
            let used = eighths(reading.in_use).saturating_sub(floor).min(8);
            // A cell shows one thing, so under a released part the use is rounded to whole cells.
            let is_under_released = reading.released > 0 && eighths(total(reading)) >= floor + 4 + used / 2;
            match used {
                0..4 if is_under_released && (used == 0 || floor > 0) => Span::styled("░", theme.asleep),
                _ if is_under_released => Span::styled(EIGHTHS[8], theme.good),
                _ => Span::styled(EIGHTHS[used], theme.good),
            }
        }));
        put(line, inner, row, buffer);
    }
    if let Some(vm) = vm {
        let mut line = axis("selected".into());
        line.push(Span::styled(timeline.of_vm(paint, &vm.id).0, theme.accent));
        put(line, inner, height, buffer);
    }
}
