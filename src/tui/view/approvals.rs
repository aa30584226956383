//! The approvals view: the queue, and beside or under it the selected request.

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::text::Line;

use super::sheet::Sheet;
use super::{details, frame, padded, put, table};
use crate::tui::command::Command;
use crate::tui::paint::Paint;

const EMPTY: &str =
    "No requests yet. An agent asks for approval with:\n\ntorpor act NAME --risk high -- COMMAND";

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let list = &paint.state.actions;
    let Some(action) = list.selected_item(paint.data) else {
        return table::draw(paint, "Approvals", list, EMPTY, area, buffer);
    };
    let queue_height = (list.rows.len() + 3).min(usize::from(area.height) * 2 / 5) as u16;
    let [queue, request] = match area.width {
        130.. => Layout::horizontal([Fill(4), Fill(3)]).areas(area),
        _ => Layout::vertical([Length(queue_height), Fill(1)]).areas(area),
    };
    table::draw(paint, "Approvals", list, EMPTY, queue, buffer);

    let mut block = paint.panel(&format!("Request {}", action.id));
    let inner = padded(block.inner(request));
    let mut sheet = Sheet::new(paint, inner.width);
    details::action(&mut sheet, action);
    if let hidden @ 1.. = sheet.lines.len().saturating_sub(inner.height.into()) {
        let more = format!(" ↓ {hidden} more; {} shows all ", paint.key(Command::Details));
        block = block.title_bottom(Line::styled(more, paint.theme.warning).right_aligned());
    }
    frame(block, request, buffer);
    for (row, line) in sheet.lines.into_iter().enumerate() {
        put(line, inner, row, buffer);
    }
}
