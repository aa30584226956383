//! The approvals view: the queue, and under it the selected request.

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};

use super::sheet::Sheet;
use super::{document, padded, request, table};
use crate::tui::paint::Paint;

const EMPTY: &str =
    "No requests yet. An agent asks for approval with:\n\ntorpor act NAME --risk high -- COMMAND";

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let list = &paint.state.actions;
    let Some(action) = list.selected_item(paint.data) else {
        return table::draw(paint, "Approvals", list, EMPTY, area, buffer);
    };
    let queue_height = (list.rows.len() + 3).min(usize::from(area.height) * 2 / 5) as u16;
    let [queue, side] = Layout::vertical([Length(queue_height), Fill(1)]).areas(area);
    table::draw(paint, "Approvals", list, EMPTY, queue, buffer);

    let mut block = paint.panel(&format!("Request {}", action.id));
    let inner = padded(block.inner(side));
    let mut sheet = Sheet::new(paint, inner.width);
    request::overview(&mut sheet, action, inner.height.into());
    document::excerpts(&mut sheet, action);
    if sheet.lines.len() > inner.height.into() {
        block = block.title_bottom(request::scroll_hint(paint));
    }
    sheet.show(&paint.state.evidence.1, block, side, inner, buffer);
}
