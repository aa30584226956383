//! What every panel draws with: the state, the theme, and text made safe and made to fit.

use std::cell::Cell;
use std::time::Duration;

use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::command::Command;
use super::data::Data;
use super::state::{Hit, State};
use super::theme::Theme;
use crate::model::{Timestamp, text, units};

pub struct Paint<'a> {
    pub state: &'a State,
    pub data: &'a Data,
    pub theme: &'a Theme,
    /// When something that was drawn will next read differently. An idle console sleeps until then.
    pub next_change: Cell<Option<Timestamp>>,
}

impl<'a> Paint<'a> {
    pub fn new(state: &'a State) -> Self {
        Self { state, data: &state.data, theme: &state.theme, next_change: Cell::new(None) }
    }

    pub fn changes_at(&self, at: Timestamp) {
        if at > self.state.now {
            self.next_change.set(Some(self.next_change.get().map_or(at, |known| known.min(at))));
        }
    }

    /// Changes fall on whole seconds of the clock, so that many countdowns share one frame.
    fn changes_in(&self, millis: u64) {
        self.changes_at(Timestamp::from_millis(
            (self.state.now.millis() + millis.max(1)).next_multiple_of(1000),
        ));
    }

    pub fn countdown(&self, until: Timestamp) -> String {
        let left = until.since(self.state.now);
        let step = match left.as_secs() {
            ..3600 => 1000,
            3600..86_400 => 60_000,
            _ => 3_600_000,
        };
        if !left.is_zero() {
            self.changes_in(left.as_millis() as u64 % step + 1);
        }
        units::countdown(left)
    }

    /// As `countdown`, but in whole minutes until its end is near. Nearly every running VM has such a countdown,
    /// and its seconds would cost a frame each.
    pub fn calm_countdown(&self, until: Timestamp) -> String {
        let left = until.since(self.state.now);
        if !(120..3600).contains(&left.as_secs()) {
            return self.countdown(until);
        }
        self.changes_in(left.as_millis() as u64 % 60_000 + 1);
        format!("{}m", left.as_secs() / 60)
    }

    /// `just now`, `5m ago`.
    pub fn ago(&self, at: Timestamp) -> String {
        let age = self.state.now.since(at);
        let (step, unit) = match age.as_secs() {
            ..3600 => (60_000, 'm'),
            3600..86_400 => (3_600_000, 'h'),
            _ => (86_400_000, 'd'),
        };
        let age = age.as_millis() as u64;
        self.changes_in(step - age % step);
        if age < 60_000 { "just now".into() } else { format!("{}{unit} ago", age / step) }
    }

    /// A time in full, with its age.
    pub fn moment(&self, at: Timestamp) -> String {
        format!("{at} ({})", self.ago(at))
    }

    pub fn lasts(&self, from: Timestamp, duration: Duration) -> bool {
        self.changes_at(from + duration);
        self.state.now < from + duration
    }

    /// Text from outside, with whatever this terminal would hide or obey spelt out.
    pub fn safe(&self, raw: &str) -> String {
        let unicode = self.theme.abilities.unicode;
        spell_out(&text::escape(raw), |c| !unicode && c != '…')
    }

    /// As `safe`, and every character takes a cell of its own: for what a person is asked to approve.
    pub fn exact(&self, raw: &str) -> String {
        exact(raw, self.theme.abilities.unicode)
    }

    /// The start of text that may be of any length, for a place that holds one line.
    pub fn glimpse(&self, raw: &str) -> String {
        self.safe(&text::shorten(raw, 400))
    }

    /// Says what a click on a part of this frame stands for.
    pub fn clickable(&self, area: Rect, hit: Hit) {
        self.state.hits.borrow_mut().push((area, hit));
    }

    pub fn key(&self, command: Command) -> String {
        self.state.keymap.label(command)
    }

    /// A key, and what it does.
    pub fn hint(&self, key: &str, label: &str) -> [Span<'static>; 2] {
        [
            Span::styled(key.to_owned(), self.theme.accent.bold()),
            Span::styled(format!(" {label}  "), self.theme.dim),
        ]
    }

    pub fn panel(&self, title: &str) -> Block<'static> {
        let title = Span::styled(format!(" {title} "), self.theme.accent.bold());
        Block::bordered().border_type(BorderType::Rounded).border_style(self.theme.border).title(title)
    }

    /// Anything above nothing fills at least one cell.
    pub fn bar(&self, fraction: f64, width: usize, style: Style) -> [Span<'static>; 2] {
        let filled = ((fraction * width as f64).round() as usize).max(usize::from(fraction > 0.0)).min(width);
        [Span::styled("━".repeat(filled), style), Span::styled("╌".repeat(width - filled), self.theme.border)]
    }
}

/// `Paint::exact`, for code that measures text outside a frame.
pub fn exact(raw: &str, unicode: bool) -> String {
    spell_out(&text::escape(raw), |c| !unicode || c.width() == Some(0))
}

fn spell_out(text: &str, needs_it: impl Fn(char) -> bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if !character.is_ascii() && needs_it(character) {
            shown.extend(character.escape_unicode());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// How many bytes of `text` fit in `width` cells.
fn fitting(text: &str, width: usize) -> usize {
    let mut used = 0;
    let overflows = |(_, character): &(usize, char)| {
        used += character.width().unwrap_or(0);
        used > width
    };
    text.char_indices().find(overflows).map_or(text.len(), |(index, _)| index)
}

/// Breaks after a space where one is near. No character is dropped, so the rows join up to the text.
pub fn wrap(mut text: &str, width: usize) -> Vec<&str> {
    let mut rows = Vec::new();
    loop {
        let end = fitting(text, width.max(2)).max(text.ceil_char_boundary(1));
        if end == text.len() {
            rows.push(text);
            return rows;
        }
        let end = text[..end].rfind(' ').filter(|&space| space > end / 2).map_or(end, |space| space + 1);
        rows.push(&text[..end]);
        text = &text[end..];
    }
}

/// Ends a line that is too long with an ellipsis.
pub fn fit(mut line: Line<'static>, width: usize) -> Line<'static> {
    if line.width() <= width {
        return line;
    }
    let mut room = width.saturating_sub(1);
    for span in std::mem::take(&mut line.spans) {
        let kept = &span.content[..fitting(&span.content, room)];
        room = room.saturating_sub(kept.width());
        if kept.len() < span.content.len() {
            line.spans.push(Span::styled(format!("{kept}…"), span.style));
            break;
        }
        line.spans.push(span);
    }
    line
}

/// Joins as many parts as fit, in their order. Those of the lowest priority are left out first.
pub fn fit_parts(mut parts: Vec<(u8, Vec<Span<'static>>)>, width: usize) -> Line<'static> {
    while parts.iter().flat_map(|part| &part.1).map(Span::width).sum::<usize>() > width {
        let Some(least) = (0..parts.len()).rev().min_by_key(|&index| parts[index].0) else { break };
        parts.remove(least);
    }
    Line::from_iter(parts.into_iter().flat_map(|part| part.1))
}

/// The time of day in UTC, as the log file has it.
pub fn clock(at: Timestamp) -> String {
    let seconds = at.millis() / 1000;
    format!("{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

/// `12-25 06:19:31`.
pub fn day_and_clock(at: Timestamp) -> String {
    format!("{} {}", &at.to_string()[5..10], clock(at))
}

/// What stands for one of the console's own symbols where only ASCII can be shown.
pub fn ascii(symbol: &str) -> &'static str {
    match symbol {
        "─" | "╌" | "┄" | "▾" => "-",
        "━" => "=",
        "│" | "├" | "┤" => "|",
        "╭" | "╮" | "╰" | "╯" | "✓" | "▸" => "+",
        "└" => "`",
        "▶" | "→" => ">",
        "▲" | "↑" => "^",
        "↓" => "v",
        "●" | "■" => "*",
        "○" => "z",
        "△" => "A",
        "◇" => "o",
        "◐" | "…" => "~",
        "◆" => "?",
        "✗" => "x",
        "░" | "┆" => ":",
        "·" | "▁" | "▂" | "▃" => ".",
        _ => "#",
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn wrapping_loses_nothing_and_overflows_no_row(text in "[a-c 日é]{0,60}", width in 2..20usize) {
            let rows = wrap(&text, width);
            prop_assert!(rows.iter().all(|row| row.width() <= width));
            prop_assert_eq!(rows.concat(), text);
        }

        #[test]
        fn a_line_that_was_cut_says_so(parts in prop::collection::vec("[a日]{0,6}", 0..4), width in 1..20usize) {
            let fitted = fit(Line::from_iter(parts.clone()), width).to_string();
            prop_assert!(fitted.width() <= width);
            prop_assert!(fitted == parts.concat() || fitted.ends_with('…'));
        }
    }
}
