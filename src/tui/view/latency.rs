//! The latency view: the graph, the distributions, each restore, and where the chosen one's time went.

use std::ops::RangeInclusive;

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::text::{Line, Span};

use super::chart::EIGHTHS;
use super::sheet::Sheet;
use super::wake::cell;
use super::{frame, latency_chart, padded, put, put_empty, table, wake};
use crate::model::Temperature;
use crate::tui::command::Command;
use crate::tui::data::Wake;
use crate::tui::list::Item;
use crate::tui::paint::Paint;
use crate::tui::stats::Series;
use crate::tui::tables::wakes::look;

const PERCENTS: [usize; 3] = [50, 95, 99];
const CROWDS: [(&str, RangeInclusive<u32>); 4] =
    [("1", 0..=1), ("2-3", 2..=3), ("4-7", 4..=7), ("8+", 8..=u32::MAX)];
/// The histograms run from 10 ms to 10 s.
const DECADES: [&str; 4] = ["10ms", "100ms", "1s", "10s"];

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let chosen = paint.state.wakes.selected_item(paint.data);
    let [left, right] = Layout::horizontal([Fill(1), Length((area.width * 2 / 5).max(40))]).areas(area);
    let [chart, list] = Layout::vertical([Length((area.height * 9 / 20).max(8)), Fill(1)]).areas(left);
    let series = Temperature::ALL.len() as u16;
    let crowd_height = if area.height < 26 { 0 } else { 3 + series };
    let [spread, crowd, phases] =
        Layout::vertical([Length(4 + 2 * series), Length(crowd_height), Fill(1)]).areas(right);
    let [list, crowd] = match crowd_height {
        0 => Layout::vertical([Fill(1), Length(3 + series)]).areas(list),
        _ => [list, crowd],
    };
    latency_chart::draw(paint, chosen, chart, buffer);
    let empty = format!("{} wakes a hibernated VM.", paint.key(Command::Restore));
    table::draw(paint, "Restores", &paint.state.wakes, &empty, list, buffer);
    draw_spread(paint, spread, buffer);
    draw_crowds(paint, crowd, buffer);
    draw_phases(paint, chosen, phases, buffer);
}

fn labelled(paint: &Paint, temperature: Temperature, rest: String) -> Line<'static> {
    let (symbol, style) = look(temperature, paint);
    Line::from(vec![Span::styled(format!("{symbol} {temperature:4} "), style), rest.into()])
}

fn draw_spread(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let inner = padded(frame(paint.panel("Distribution, waking alone"), area, buffer));
    let titles: String = PERCENTS.map(|percent| format!("{:>7}", format!("p{percent}"))).concat();
    put(Span::styled(format!("{:7}{titles}{:>8}", "", "samples"), paint.theme.dim.bold()), inner, 0, buffer);
    let decade = (usize::from(inner.width).saturating_sub(10) / 3).max(1);
    for (row, &temperature) in Temperature::ALL.iter().enumerate() {
        let series = paint.data.summary.series(temperature);
        let figures = PERCENTS.map(|percent| cell(series.percentile(percent))).concat();
        put(
            labelled(paint, temperature, format!("{figures}{:>8}", series.values().len())),
            inner,
            1 + row,
            buffer,
        );

        let mut bins = vec![0usize; 3 * decade + 1];
        for millis in series.values() {
            bins[(((millis.log10() - 1.0) * decade as f64) as usize).min(3 * decade)] += 1;
        }
        let tallest = bins.iter().copied().max().unwrap_or(0).max(1);
        let bars: String = bins.iter().map(|count| EIGHTHS[(count * 7).div_ceil(tallest)]).collect();
        let bars = Span::styled(bars, look(temperature, paint).1);
        put(
            labelled(paint, temperature, String::new()) + bars,
            inner,
            1 + Temperature::ALL.len() + row,
            buffer,
        );
    }
    let axis: String = DECADES.map(|label| format!("{label:decade$}")).concat();
    put(
        Span::styled(format!("{:7}{}", "", axis.trim_end()), paint.theme.dim),
        inner,
        1 + 2 * Temperature::ALL.len(),
        buffer,
    );
}

fn draw_crowds(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let inner = padded(frame(paint.panel("Median by restores at once"), area, buffer));
    let titles: String = CROWDS.iter().map(|(title, _)| format!("{title:>7}")).collect();
    put(Span::styled(format!("{:7}{titles}", ""), paint.theme.dim.bold()), inner, 0, buffer);
    for (row, &temperature) in Temperature::ALL.iter().enumerate() {
        let medians = CROWDS.iter().map(|(_, crowd)| {
            let restores = paint.data.wakes.iter().map(|wake| &wake.restore);
            let restores = restores.filter(|restore| crowd.contains(&restore.conditions.concurrent_restores));
            cell(Series::of(restores, temperature).percentile(50))
        });
        put(labelled(paint, temperature, medians.collect()), inner, 1 + row, buffer);
    }
}

fn draw_phases(paint: &Paint, chosen: Option<&Wake>, area: Rect, buffer: &mut Buffer) {
    let title = chosen.map_or("Phases".into(), |wake| format!("Phases of {}", wake.label()));
    let inner = padded(frame(paint.panel(&title), area, buffer));
    let Some(Wake { restore, .. }) = chosen else {
        return put_empty(paint, "No restore is selected.", inner, buffer);
    };
    let mut lines = wake::phase_lines(paint, restore, inner.width.into());
    if inner.height > 8 {
        lines.push(Line::default());
    }
    lines.extend(wake::conditions(restore).map(|text| Line::styled(text, paint.theme.dim)));
    lines.push(Line::default());
    let mut checks = Sheet::new(paint, inner.width);
    wake::checks(&mut checks, restore);
    lines.extend(checks.lines);
    for (row, line) in lines.into_iter().enumerate() {
        put(line, inner, row, buffer);
    }
}
