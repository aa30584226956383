//! Text laid out to a width, line by line, for pages and dialogs to scroll.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::{Line, Span};
use ratatui::widgets::Block;

use super::{frame, put};
use crate::model::text::count;
use crate::tui::dialog::Scroll;
use crate::tui::paint::{Paint, wrap};

pub const LABEL_WIDTH: usize = 11;

pub struct Sheet<'a> {
    pub paint: &'a Paint<'a>,
    pub width: usize,
    pub lines: Vec<Line<'static>>,
}

impl<'a> Sheet<'a> {
    pub fn new(paint: &'a Paint<'a>, width: u16) -> Self {
        Self { paint, width: width.into(), lines: Vec::new() }
    }

    pub fn gap(&mut self) {
        if self.lines.last().is_some_and(|line| line.width() > 0) {
            self.lines.push(Line::default());
        }
    }

    pub fn heading(&mut self, title: &str) {
        self.gap();
        self.lines.push(Line::styled(title.to_owned(), self.paint.theme.accent.bold()));
    }

    /// Wraps text that is already safe, behind a first prefix and a later one of the same width.
    fn wrapped(&mut self, first: Span<'static>, later: Span<'static>, safe: &str, style: Style) {
        let rows = wrap(safe, self.width.saturating_sub(first.width()));
        for (row, prefix) in rows.into_iter().zip(std::iter::once(first).chain(std::iter::repeat(later))) {
            self.lines.push(Line::from(vec![prefix, Span::styled(row.to_owned(), style)]));
        }
    }

    /// Raw text after a short prefix, which later rows are indented by.
    pub fn hanging(&mut self, prefix: Span<'static>, raw: &str, style: Style) {
        let indent = " ".repeat(prefix.width()).into();
        self.wrapped(prefix, indent, &self.paint.safe(raw), style);
    }

    pub fn text(&mut self, raw: &str, style: Style) {
        self.hanging(Span::default(), raw, style);
    }

    fn label(&self, label: &str) -> Span<'static> {
        Span::styled(format!("{label:LABEL_WIDTH$}"), self.paint.theme.dim)
    }

    pub fn field(&mut self, label: &str, raw: impl ToString) {
        self.tinted(label, &raw.to_string(), self.paint.theme.text);
    }

    pub fn tinted(&mut self, label: &str, raw: &str, style: Style) {
        self.hanging(self.label(label), raw, style);
    }

    /// A field of several values, left out if there are none.
    pub fn list(&mut self, label: &str, raw: impl IntoIterator<Item = impl ToString>) {
        let joined = Vec::from_iter(raw.into_iter().map(|value| value.to_string())).join(", ");
        self.optional(label, Some(joined).filter(|joined| !joined.is_empty()));
    }

    pub fn optional(&mut self, label: &str, raw: Option<impl ToString>) {
        raw.into_iter().for_each(|raw| self.field(label, raw));
    }

    /// A field whose value is styled already, and short.
    pub fn styled(&mut self, label: &str, value: impl IntoIterator<Item = Span<'static>>) {
        self.lines.push(Line::from_iter(std::iter::once(self.label(label)).chain(value)));
    }

    /// Every character of a command, behind a rule that text within it cannot forge.
    pub fn command(&mut self, raw: &str) {
        let rule = Span::styled("│ ", self.paint.theme.accent);
        self.wrapped(rule.clone(), rule, &self.paint.exact(raw), self.paint.theme.text.bold());
    }

    /// What a program printed, line by line.
    pub fn output(&mut self, raw: &str) {
        for line in raw.lines() {
            self.text(&line.trim_end_matches('\r').replace('\t', "    "), self.paint.theme.text);
        }
    }

    /// Draws the part in view at `inner`. The block's border says how much is out of it.
    pub fn show(self, scroll: &Scroll, mut block: Block, area: Rect, inner: Rect, buffer: &mut Buffer) {
        let theme = self.paint.theme;
        let is_legible = usize::from(inner.width) >= LABEL_WIDTH + 2;
        let window = scroll.window(self.lines.len(), if is_legible { inner.height.into() } else { 0 });
        if window.start > 0 {
            block = block.title(Line::styled(format!(" ↑ {} ", window.start), theme.dim).right_aligned());
        }
        if let below @ 1.. = self.lines.len() - window.end {
            let more = format!(" ↓ {} ", count(below, "more line"));
            block = block.title_bottom(Line::styled(more, theme.warning.bold()).right_aligned());
        }
        frame(block, area, buffer);
        for (row, line) in self.lines.into_iter().take(window.end).skip(window.start).enumerate() {
            put(line, inner, row, buffer);
        }
    }
}
