//! Draws the state. One file for each panel; none of them changes what a key would do.

mod approvals;
mod banner;
mod caption;
mod chart;
mod dashboard;
mod details;
mod dialog;
mod document;
mod fleet;
mod footer;
mod header;
mod hints;
mod latency;
mod latency_chart;
mod logs;
mod memory_chart;
mod page;
mod request;
mod review;
mod sheet;
mod table;
mod usage;
mod vm;
mod wake;

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::text::Line;
use ratatui::widgets::{Block, Widget};

use super::command::Command;
use super::message::Feed;
use super::paint::{Paint, ascii, fit, wrap};
use super::state::{State, View};
use crate::model::Timestamp;

/// Returns when the frame would next differ if nothing happened.
pub fn draw(state: &State, buffer: &mut Buffer) -> Option<Timestamp> {
    let (paint, screen) = (&Paint::new(state), buffer.area);
    buffer.set_style(screen, paint.theme.base);
    state.hits.borrow_mut().clear();
    let banner_height = banner::height(paint);
    let caption_height = caption::height(paint, screen.width);
    let [top, caption, body, banner, status, hints] = Layout::vertical([
        Length(header::height(screen.width)),
        Length(caption_height),
        Fill(1),
        Length(banner_height),
        Length(1),
        Length(1),
    ])
    .areas(screen);
    header::draw(paint, top, buffer);
    caption::draw(paint, caption, buffer);
    match (&state.page, state.view) {
        (Some((page, scroll)), _) => page::draw(paint, page, scroll, body, buffer),
        (None, View::Fleet) => fleet::draw(paint, body, buffer),
        (None, View::Approvals) => approvals::draw(paint, body, buffer),
        (None, View::Snapshots) => {
            let empty = format!(
                "No snapshots yet. Hibernating a VM takes one, and so does {}.",
                paint.key(Command::Snapshot)
            );
            table::draw(paint, "Snapshots", &state.snapshots, &empty, body, buffer);
        }
        (None, View::Latency) => latency::draw(paint, body, buffer),
        (None, View::Usage) => usage::draw(paint, body, buffer),
        (None, View::Events) => {
            let fault = state.feed().and_then(|feed| Some(paint.glimpse(&state.fault_of(&feed)?.message)));
            table::draw(
                paint,
                "Events",
                &state.events,
                fault.as_deref().unwrap_or("Nothing has happened yet."),
                body,
                buffer,
            );
        }
        (None, View::Retention) => {
            let empty = "No VM is counting down. A VM's retention runs while it sleeps.";
            table::draw(paint, "Retention", &state.expiring, empty, body, buffer);
        }
        (None, View::Logs) if state.log.is_audit => {
            let fault = state.fault_of(&Feed::Audit).map(|error| paint.glimpse(&error.message));
            let empty = fault.as_deref().unwrap_or("Nothing has been recorded yet.");
            table::draw(paint, "Audit trail", &state.audit, empty, body, buffer);
        }
        (None, View::Logs) => logs::draw(paint, body, buffer),
    }
    // A tall note grows upwards, and lifts the banner so that it never covers it.
    let lift = footer::draw_status(paint, status, buffer);
    banner::draw(paint, Rect { y: banner.y.saturating_sub(lift), ..banner }, buffer);
    hints::draw(paint, hints, buffer);
    dialog::draw(paint, body, buffer);
    if !paint.theme.abilities.unicode {
        for cell in buffer.content.iter_mut().filter(|cell| !cell.symbol().is_ascii()) {
            cell.set_symbol(ascii(cell.symbol()));
        }
    }
    paint.next_change.get()
}

/// Draws a panel's border, and returns the room inside it.
fn frame(block: Block, area: Rect, buffer: &mut Buffer) -> Rect {
    let inner = block.inner(area);
    block.render(area, buffer);
    inner
}

/// Leaves a column free on each side.
fn padded(area: Rect) -> Rect {
    Rect { x: area.x + area.width.min(1), width: area.width.saturating_sub(2), ..area }
}

/// Draws a line on one row of an area, if it has that row.
fn put(line: impl Into<Line<'static>>, area: Rect, row: usize, buffer: &mut Buffer) {
    if row < area.height.into() && area.width > 0 {
        fit(line.into(), area.width.into())
            .render(Rect { y: area.y + row as u16, height: 1, ..area }, buffer);
    }
}

/// Says, in the middle of a panel, why it is empty.
fn put_empty(paint: &Paint, text: &str, area: Rect, buffer: &mut Buffer) {
    let rows: Vec<&str> = text.lines().flat_map(|line| wrap(line, padded(area).width.into())).collect();
    let top = usize::from(area.height).saturating_sub(rows.len()) / 2;
    for (index, row) in rows.into_iter().enumerate() {
        put(Line::styled(row.to_owned(), paint.theme.dim).centered(), area, top + index, buffer);
    }
}

/// Blanks an area, for what is drawn over a view.
fn clear(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    // A wide character just outside would spill over the edge.
    for y in area.top()..area.bottom() {
        let before = area.x.checked_sub(1).and_then(|x| buffer.cell_mut((x, y)));
        if let Some(cell) = before.filter(|cell| Line::raw(cell.symbol()).width() > 1) {
            cell.set_symbol(" ");
        }
    }
    ratatui::widgets::Clear.render(area, buffer);
    buffer.set_style(area, paint.theme.base);
}
