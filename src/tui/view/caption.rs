//! What the demo says, above the view.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};

use super::{padded, put};
use crate::tui::command::Command;
use crate::tui::paint::{Paint, wrap};

/// The same for every caption, so that the view stays where it is.
pub fn height(paint: &Paint, width: u16) -> u16 {
    paint.state.caption.as_ref().map_or(0, |_| if width < 160 { 3 } else { 2 })
}

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let (Some(caption), theme) = (&paint.state.caption, paint.theme) else { return };
    if theme.selection.bg != theme.base.bg {
        buffer.set_style(area, theme.selection);
    }
    let inner = padded(area);
    let mut heading = Line::default();
    if caption.number > 0 {
        heading.push_span(Span::styled(format!("{}/{}  ", caption.number, caption.of), theme.dim));
    }
    heading.push_span(Span::styled(caption.title, theme.warm.bold()));
    if caption.waits {
        heading.push_span("   ");
        heading.extend(paint.hint(&paint.key(Command::Next), "goes on"));
    }
    put(Line::styled(paint.glimpse(&caption.quote), theme.good.bold()).right_aligned(), inner, 0, buffer);
    put(heading, inner, 0, buffer);
    for (row, text) in wrap(&paint.safe(&caption.text), inner.width.into()).into_iter().enumerate() {
        put(Span::styled(text.trim_end().to_owned(), theme.text), inner, 1 + row, buffer);
    }
}
