//! The first screen: the VMs, above the two graphs.

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};

use super::{latency_chart, memory_chart, table};
use crate::model::EMULATION_ADVICE;
use crate::tui::command::Command;
use crate::tui::paint::Paint;

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let graph_height =
        if area.height < 16 || !paint.state.shows_graphs { 0 } else { (area.height * 2 / 5).clamp(8, 14) };
    let [list, graphs] = Layout::vertical([Fill(1), Length(graph_height)]).areas(area);
    let [latency, memory] = Layout::horizontal([Fill(1), Fill(1)]).areas(graphs);
    let by_key = format!("Press {} to create one, or run: torpor create NAME", paint.key(Command::New));
    let how = if paint.state.read_only { "To create one, run: torpor create NAME" } else { &by_key };
    let mut empty = format!("No VMs yet.\n\n{how}");
    if paint.data.is_emulated() {
        empty += &format!("\n\n{EMULATION_ADVICE}");
    }
    table::draw(paint, "Fleet", &paint.state.vms, &empty, list, buffer);
    if graph_height == 0 {
        return;
    }
    latency_chart::draw(paint, None, latency, buffer);
    memory_chart::draw(paint, paint.state.vms.selected_item(paint.data), memory, buffer);
}
