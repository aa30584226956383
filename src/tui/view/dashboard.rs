//! A VM's page. A wide screen is filled with graphs and panels, and a narrow one gets the same as one text.

use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::chart::{self, TimeAxis};
use super::sheet::{LABEL_WIDTH, Sheet};
use super::table::{self, Role};
use super::{frame, padded, put, put_empty, vm as sections};
use crate::model::units::{Size, Span as TimeSpan};
use crate::model::{GraphPoint, Vm, VmState};
use crate::tui::command::Command;
use crate::tui::dialog::Scroll;
use crate::tui::list::Item;
use crate::tui::message::Feed;
use crate::tui::paint::Paint;
use crate::tui::state::Hit;

const WIDE: (u16, u16) = (120, 28);
/// From this width on there is a third column of panels.
const VERY_WIDE: u16 = 170;
const PROCESSES_IN_TEXT: usize = 3;
/// A network graph is scaled to at least this, so that a few packets do not look like a flood.
const LEAST_TRAFFIC: f64 = 16.0 * 1024.0;

/// One of the four graphs.
struct Graph {
    title: &'static str,
    value: fn(&GraphPoint) -> f64,
    word: fn(f64) -> String,
    /// The least that its full height stands for.
    limit: f64,
    style: Style,
    /// How it stands now.
    present: String,
}

fn graphs(paint: &Paint, vm: &Vm) -> [Graph; 4] {
    let theme = paint.theme;
    let health = vm.health.as_deref();
    let size = |bytes: f64| Size(bytes as u64).to_string();
    let of = |used: u64, whole: u64| format!("{} of {}", Size(used), Size(whole));
    let traffic = health.filter(|_| vm.pid.is_some());
    [
        Graph {
            title: "CPU",
            value: |point| point.cpu_percent.into(),
            word: |percent| format!("{percent:.0}%"),
            limit: 100.0 * f64::from(vm.cpus),
            style: theme.accent,
            present: vm.cpu_percent.map(|percent| format!("{percent:.0}%")).unwrap_or_default(),
        },
        Graph {
            title: "Memory",
            value: |point| point.guest_memory_bytes as f64,
            word: size,
            limit: vm.memory_limit_bytes as f64,
            style: theme.good,
            present: health
                .map(|health| of(health.memory_used_bytes, health.memory_bytes))
                .unwrap_or_default(),
        },
        Graph {
            title: "Disk",
            value: |point| point.guest_disk_bytes as f64,
            word: size,
            limit: health.map_or(vm.disk_bytes, |health| health.disk_bytes) as f64,
            style: theme.cold,
            present: health.map(|health| of(health.disk_used_bytes, health.disk_bytes)).unwrap_or_default(),
        },
        Graph {
            title: "Network",
            value: |point| point.received_bytes_per_second as f64 + point.sent_bytes_per_second as f64,
            word: |rate| format!("{}/s", Size(rate as u64)),
            limit: LEAST_TRAFFIC,
            style: theme.warm,
            present: traffic
                .map(|health| {
                    format!(
                        "↓ {}/s ↑ {}/s",
                        Size(health.received_bytes_per_second),
                        Size(health.sent_bytes_per_second)
                    )
                })
                .unwrap_or_default(),
        },
    ]
}

fn time_axis(paint: &Paint, width: usize) -> TimeAxis {
    TimeAxis::new(paint, paint.state.zoom.of_vm(paint.data), width)
}

impl Graph {
    /// Its rows from the top down, and what their full height stands for.
    fn rows(&self, paint: &Paint, axis: &TimeAxis, height: usize) -> (Vec<Span<'static>>, f64) {
        let measured = &paint.data.inspection.graphs;
        let step = Duration::from_secs(measured.step_seconds);
        let columns = axis.resample(measured.points.iter(), step, self.value, |_| false);
        let values = Vec::from_iter(columns.into_iter().map(|point| point.map(self.value)));
        let peak = values.iter().flatten().copied().fold(self.limit, f64::max);
        (chart::bars(&values, peak, height, self.style), peak)
    }

    fn draw(&self, paint: &Paint, area: Rect, buffer: &mut Buffer) {
        let axis = time_axis(paint, usize::from(area.width).saturating_sub(4));
        let height = usize::from(area.height).saturating_sub(3);
        let (rows, peak) = self.rows(paint, &axis, height);
        let scale = format!(" 0 to {}, last {} ", (self.word)(peak), TimeSpan(axis.span));
        let mut block =
            paint.panel(self.title).title_bottom(Line::styled(scale, paint.theme.dim).right_aligned());
        if !self.present.is_empty() {
            block =
                block.title(Line::styled(format!(" {} ", self.present), paint.theme.text).right_aligned());
        }
        let inner = padded(frame(block, area, buffer));
        if paint.data.inspection.graphs.points.is_empty() {
            return put_empty(paint, "It was not running at any sample of this time.", inner, buffer);
        }
        for (row, bars) in rows.into_iter().enumerate() {
            put(bars, inner, row, buffer);
        }
        put(axis.labels(paint), inner, height, buffer);
    }
}

pub fn draw(
    paint: &Paint,
    vm: &Vm,
    scroll: &Scroll,
    processes_have_keys: bool,
    area: Rect,
    buffer: &mut Buffer,
) {
    if area.width >= WIDE.0 && area.height >= WIDE.1 {
        draw_wide(paint, vm, scroll, processes_have_keys, area, buffer);
    } else if processes_have_keys {
        draw_processes(paint, vm, true, area, buffer);
    } else {
        panel(paint, &vm.label(), scroll, area, buffer, |sheet| write_all(sheet, vm));
    }
}

fn draw_wide(
    paint: &Paint,
    vm: &Vm,
    scroll: &Scroll,
    processes_have_keys: bool,
    area: Rect,
    buffer: &mut Buffer,
) {
    let [top, rest] = Layout::vertical([Length((area.height / 4).clamp(8, 16)), Fill(1)]).areas(area);
    for (graph, area) in graphs(paint, vm).iter().zip(Layout::horizontal([Fill(1); 4]).areas::<4>(top)) {
        graph.draw(paint, area, buffer);
    }
    let has_third_column = area.width >= VERY_WIDE;
    let [left, middle, right] =
        Layout::horizontal([Fill(1), Fill(1), Fill(has_third_column.into())]).areas(rest);
    let [processes, below] = Layout::vertical([Fill(1), Fill(1)]).areas(middle);
    draw_processes(paint, vm, processes_have_keys, processes, buffer);

    // Only the first panel scrolls, so it also has all that does not get a panel of its own.
    panel(paint, &vm.label(), scroll, left, buffer, |sheet| {
        sections::troubles(sheet, vm);
        sheet.gap();
        sections::facts(sheet, vm);
        sections::health(sheet, vm);
        sections::sleep(sheet, vm);
        sections::network(sheet, vm);
        if !has_third_column {
            sheet.heading("Last wake");
            sections::last_wake(sheet, vm);
            sheet.heading("Connections");
            sections::connections(sheet);
        }
    });
    let fixed = &Scroll::default();
    if has_third_column {
        let [wake, history] = Layout::vertical([Fill(1), Fill(1)]).areas(right);
        panel(paint, "Connections", fixed, below, buffer, sections::connections);
        panel(paint, "Last wake", fixed, wake, buffer, |sheet| sections::last_wake(sheet, vm));
        panel(paint, "History", fixed, history, buffer, |sheet| sections::history(sheet, vm));
    } else {
        panel(paint, "History", fixed, below, buffer, |sheet| sections::history(sheet, vm));
    }
}

fn panel(
    paint: &Paint,
    title: &str,
    scroll: &Scroll,
    area: Rect,
    buffer: &mut Buffer,
    write: impl FnOnce(&mut Sheet),
) {
    let block = paint.panel(title);
    let inner = padded(block.inner(area));
    let mut sheet = Sheet::new(paint, inner.width);
    write(&mut sheet);
    sheet.show(scroll, block, area, inner, buffer);
}

/// Why there are no processes to list, if so.
fn no_processes(paint: &Paint, vm: &Vm) -> Option<String> {
    if vm.state != VmState::Running {
        return Some(format!("It is {}, and looking does not wake it.", vm.state));
    }
    match paint.state.fault_of(&Feed::Processes(vm.id.clone())) {
        Some(error) => Some(paint.glimpse(&error.message)),
        None => paint.data.inspection.processes.is_none().then(|| "Reading…".into()),
    }
}

fn draw_processes(paint: &Paint, vm: &Vm, has_keys: bool, area: Rect, buffer: &mut Buffer) {
    let title = format!("Processes of {}", vm.label());
    if let Some(why) = no_processes(paint, vm) {
        let inner = frame(paint.panel(&title), area, buffer);
        return put_empty(paint, &why, inner, buffer);
    }
    table::draw_as(
        Role { has_keys, hit: Hit::Process },
        paint,
        &title,
        &paint.state.processes,
        "None.",
        area,
        buffer,
    );
}

fn write_all(sheet: &mut Sheet, vm: &Vm) {
    sections::troubles(sheet, vm);
    sections::health(sheet, vm);
    write_graphs(sheet, vm);
    write_processes(sheet, vm);
    sheet.heading("Machine");
    sections::facts(sheet, vm);
    sections::sleep(sheet, vm);
    sections::network(sheet, vm);
    sheet.heading("Connections");
    sections::connections(sheet);
    sheet.heading("Last wake");
    sections::last_wake(sheet, vm);
    sheet.heading("History");
    sections::history(sheet, vm);
}

fn write_graphs(sheet: &mut Sheet, vm: &Vm) {
    let paint = sheet.paint;
    if paint.data.inspection.graphs.points.is_empty() {
        return;
    }
    let axis = time_axis(paint, sheet.width.saturating_sub(LABEL_WIDTH + 14));
    sheet.heading(&format!("The last {}; gaps are sleep", TimeSpan(axis.span)));
    for graph in graphs(paint, vm) {
        let (mut row, peak) = graph.rows(paint, &axis, 1);
        row.push(Span::styled(format!(" to {}", (graph.word)(peak)), paint.theme.dim));
        sheet.styled(graph.title, row);
    }
}

fn write_processes(sheet: &mut Sheet, vm: &Vm) {
    let paint = sheet.paint;
    if vm.state != VmState::Running {
        return;
    }
    sheet.heading(&format!("Busiest processes; {} lists all", paint.key(Command::Processes)));
    if let Some(why) = no_processes(paint, vm) {
        return sheet.text(&why, paint.theme.dim);
    }
    for process in paint.data.inspection.processes.iter().flatten().take(PROCESSES_IN_TEXT) {
        let figures = format!("{:3.0}% {:>8}  ", process.cpu_percent, Size(process.memory_bytes));
        sheet.styled(&process.pid.to_string(), [figures.into(), paint.glimpse(&process.command).into()]);
    }
}
