//! Scrolls through a text of any size. The position is a byte offset, so that a frame or a key lays out
//! only the rows near it.

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;

use unicode_width::UnicodeWidthStr;

use crate::tui::command::Motion;
use crate::tui::paint;

/// To find the rows above, a very long line is wrapped afresh from this many bytes before what they can hold.
const LOOK_BACK: usize = 2048;

/// The room that the text is shown in.
#[derive(Debug, Clone, Copy, Default)]
pub struct Viewport {
    pub width: usize,
    pub height: usize,
    pub unicode: bool,
}

impl Viewport {
    /// What stands for a character on the screen.
    pub fn shown(self, character: &str) -> Cow<'_, str> {
        match character.as_bytes() {
            [b' '..=b'~'] => Cow::Borrowed(character),
            b"\t" => Cow::Borrowed("    "),
            b"\n" => Cow::Borrowed(""),
            _ => Cow::Owned(paint::exact(character, self.unicode)),
        }
    }

    /// Where the row that starts at `start` ends. It takes at least one character.
    fn row_end(self, text: &str, start: usize) -> usize {
        let mut used = 0;
        for (index, character) in text[start..].char_indices() {
            let at = start + index;
            if character == '\n' {
                return at + 1;
            }
            used += self.shown(&text[at..at + character.len_utf8()]).width();
            if used > self.width && index > 0 {
                return at;
            }
        }
        text.len()
    }

    /// Where the last rows of the line before `offset` start. `offset` must not be 0.
    fn row_starts_before(self, text: &str, offset: usize, rows: usize) -> Vec<usize> {
        let most_bytes = LOOK_BACK + rows * self.width * size_of::<char>();
        let earliest = text.floor_char_boundary(offset.saturating_sub(most_bytes));
        let last = text.floor_char_boundary(offset - 1);
        let mut start = text[earliest..last].rfind('\n').map_or(earliest, |newline| earliest + newline + 1);
        let mut starts = Vec::new();
        while start < offset {
            starts.push(start);
            start = self.row_end(text, start);
        }
        starts
    }

    fn rows_up(self, text: &str, mut offset: usize, mut rows: usize) -> usize {
        while rows > 0 && offset > 0 {
            let starts = self.row_starts_before(text, offset, rows);
            let taken = rows.min(starts.len());
            offset = starts[starts.len() - taken];
            rows -= taken;
        }
        offset
    }

    fn rows_down(self, text: &str, offset: usize, rows: usize) -> usize {
        (0..rows).fold(offset, |offset, _| self.row_end(text, offset))
    }
}

/// What the pager keeps in view. Only a frame knows the room, so it is turned into a first row each time.
#[derive(Debug, Clone, Copy, Default)]
enum Anchor {
    #[default]
    Start,
    /// The first row starts at this offset.
    Row(usize),
    /// This offset is a little below the top, so that what leads up to it shows too.
    Match(usize),
    End,
}

#[derive(Debug, Default)]
pub struct Pager {
    anchor: Anchor,
    /// As of the last frame.
    viewport: Cell<Viewport>,
}

impl Pager {
    /// The offset of the first row. The text may have changed since the last key, as running output does.
    pub fn top(&self, text: &str) -> usize {
        let viewport = self.viewport.get();
        match self.anchor {
            Anchor::Start => 0,
            Anchor::Row(offset) if offset < text.len() => text.floor_char_boundary(offset),
            Anchor::Match(offset) => {
                let after = text.ceil_char_boundary(offset + 1);
                viewport.rows_up(text, after, 1 + (viewport.height / 4).min(3))
            }
            Anchor::Row(_) | Anchor::End => viewport.rows_up(text, text.len(), viewport.height),
        }
    }

    pub fn rewind(&mut self) {
        self.anchor = Anchor::Start;
    }

    pub fn reveal(&mut self, offset: usize) {
        self.anchor = Anchor::Match(offset);
    }

    /// After `Motion::Bottom` it stays at the end as the text grows.
    pub fn go(&mut self, text: &str, motion: Motion) {
        let viewport = self.viewport.get();
        let top = self.top(text);
        let page = viewport.height.saturating_sub(1).max(1);
        let last = viewport.rows_up(text, text.len(), viewport.height).max(top);
        self.anchor = match motion {
            Motion::Top => Anchor::Start,
            Motion::Bottom => Anchor::End,
            Motion::Up => Anchor::Row(viewport.rows_up(text, top, 1)),
            Motion::PageUp => Anchor::Row(viewport.rows_up(text, top, page)),
            Motion::Down => Anchor::Row(viewport.rows_down(text, top, 1).min(last)),
            Motion::PageDown => Anchor::Row(viewport.rows_down(text, top, page).min(last)),
        };
    }

    /// The bytes of each row in view.
    pub fn rows(&self, text: &str, viewport: Viewport) -> Vec<Range<usize>> {
        self.viewport.set(viewport);
        let mut rows = Vec::new();
        let mut start = self.top(text);
        while rows.len() < viewport.height && start < text.len() {
            let end = viewport.row_end(text, start);
            rows.push(start..end);
            start = end;
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn paging_in_either_direction_skips_no_byte(
            text in "[ab\n\t日\u{301}\u{1b}]{1,200}",
            width in 0..12usize,
            height in 1..6usize,
        ) {
            let viewport = Viewport { width, height, unicode: true };
            for (start, motion) in [(Motion::Top, Motion::PageDown), (Motion::Bottom, Motion::PageUp)] {
                let mut pager = Pager::default();
                let mut seen = vec![false; text.len()];
                pager.go(&text, start);
                for _ in 0..=text.chars().count() {
                    pager.rows(&text, viewport).into_iter().for_each(|row| seen[row].fill(true));
                    pager.go(&text, motion);
                }
                prop_assert!(seen.iter().all(|&byte_was_shown| byte_was_shown));
            }
        }
    }

    #[test]
    fn the_end_of_a_line_of_megabytes_is_one_screen_of_rows() {
        let text = "日x".repeat(1 << 20) + "end";
        let mut pager = Pager::default();
        pager.go(&text, Motion::Bottom);
        let rows = pager.rows(&text, Viewport { width: 50, height: 10, unicode: true });
        assert!(rows.len() == 10 && rows[0].start > text.len() - 1000);
        assert_eq!(rows.last().unwrap().end, text.len());
    }
}
