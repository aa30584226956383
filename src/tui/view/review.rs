//! The review page: a request's documents in a folding list, beside the one that is selected.

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::text::{Line, Span};
use ratatui::widgets::Block;

use super::document::{self, Highlights};
use super::request::{self, capitalised};
use super::sheet::Sheet;
use super::{frame, padded, put};
use crate::model::{Action, FileChangeKind};
use crate::present::{Document, DocumentKind, directory_of, short_path};
use crate::tui::dialog::Scroll;
use crate::tui::paint::Paint;
use crate::tui::review::{Outline, Place, Review, Row};

const WIDEST_LIST: u16 = 56;

/// `overview` is how far the list's first entry is scrolled.
pub fn draw(
    paint: &Paint,
    review: &Review,
    action: &Action,
    overview: &Scroll,
    area: Rect,
    buffer: &mut Buffer,
) {
    let outline = Outline::new(action, review.fetched.as_ref());
    let [left, right] = Layout::horizontal([Length((area.width / 3).min(WIDEST_LIST)), Fill(1)]).areas(area);
    list(paint, review, &outline, left, buffer);

    let mut block = paint.panel(&format!("Request {} of {}", action.id, action.vm_name()));
    let inner = padded(block.inner(right));
    let height = usize::from(inner.height);
    let mut sheet = Sheet::new(paint, inner.width);
    if let Some(document) = outline.document(review.selected) {
        block = open_document(&mut sheet, review, document, block, height);
    } else if let Some(group) = outline.group(review.selected) {
        group.missing.iter().for_each(|missing| document::warning(&mut sheet, missing));
        members(&mut sheet, outline.members(review.selected), height);
    } else {
        request::overview(&mut sheet, action, height);
        if sheet.lines.len() > height {
            block = block.title_bottom(request::scroll_hint(paint));
        }
        return sheet.show(overview, block, right, inner, buffer);
    }
    frame(block, right, buffer);
    for (row, line) in sheet.lines.into_iter().enumerate() {
        put(line, inner, row, buffer);
    }
}

/// Lays out the part of a document that is in view, and says on the border where that is.
fn open_document(
    sheet: &mut Sheet,
    review: &Review,
    document: &Document,
    block: Block<'static>,
    height: usize,
) -> Block<'static> {
    let (paint, theme, text) = (sheet.paint, sheet.paint.theme, document.text);
    document::heading(sheet, document);
    if text.is_empty() {
        let feed = paint.state.feed();
        match (feed.as_ref().and_then(|feed| paint.state.fault_of(feed)), feed.is_some()) {
            (Some(error), _) => sheet.text(&error.message, theme.danger),
            (None, true) => sheet.text("Fetching its text…", theme.dim),
            (None, false) => sheet.text("There is no text to show.", theme.dim),
        }
        return block;
    }
    // A heading of any length leaves most of the panel to the text.
    sheet.lines.truncate(height / 2);
    let rows = review.pager.rows(text, document::viewport(sheet, document, height - sheet.lines.len()));
    let (Some(first), Some(last)) = (rows.first(), rows.last()) else { return block };
    let mut highlights = Highlights::default();
    if let Some(search) = &review.search {
        highlights.matches = search.matches_near(text, first.start..last.end);
        highlights.current = search.hit.filter(|hit| hit.place == review.selected).and_then(|hit| hit.offset);
    }
    document::body(sheet, document, &rows, &highlights);
    let position = match (first.start, last.end) {
        (_, end) if end < text.len() => {
            Line::styled(format!(" ↓ {}% ", end * 100 / text.len()), theme.warning.bold())
        }
        (0, _) => return block,
        _ => Line::styled(" end ", theme.dim),
    };
    block.title_bottom(request::scroll_hint(paint)).title_bottom(position.right_aligned())
}

/// What a group or a folder holds, a row for each document.
fn members(sheet: &mut Sheet, documents: &[Document], height: usize) {
    let paint = sheet.paint;
    let room = height.saturating_sub(sheet.lines.len());
    let listed = if documents.len() > room { room.saturating_sub(1) } else { documents.len() };
    for document in &documents[..listed] {
        let heading = paint.glimpse(&document.heading());
        sheet.lines.push(Span::styled(heading, document::heading_style(paint, document)).into());
    }
    if listed < documents.len() {
        sheet.text(&format!("and {} more", documents.len() - listed), paint.theme.dim);
    }
}

fn list(paint: &Paint, review: &Review, outline: &Outline, area: Rect, buffer: &mut Buffer) {
    let theme = paint.theme;
    let rows = outline.rows(&review.folds);
    let selected = rows.iter().position(|row| row.place == review.selected).unwrap_or(0);
    let height = usize::from(area.height).saturating_sub(2);
    let mut block = paint.panel("Review");
    if let Some(search) = &review.search {
        let number = search.hit.map_or(0, |hit| hit.number);
        let title = format!(" {number}/{} /{} ", search.total, paint.safe(&search.text));
        block = block.title_bottom(Line::styled(title, theme.warning));
    }
    if rows.len() > height {
        let position = format!(" {} of {} ", selected + 1, rows.len());
        block = block.title(Line::styled(position, theme.dim).right_aligned());
    }
    let inner = frame(block, area, buffer);
    let first = selected.saturating_sub(height / 2).min(rows.len().saturating_sub(height));
    for ((position, row), area) in rows.iter().enumerate().skip(first).zip(inner.rows()) {
        let mut line = Line::from(Span::styled(if position == selected { "▶" } else { " " }, theme.accent));
        line.extend(entry(paint, review, outline, row, usize::from(inner.width).saturating_sub(1)));
        put(line, area, 0, buffer);
        if position == selected {
            buffer.set_style(area, theme.selection);
        }
    }
}

/// One row of the list: signs, a name that is cut at its start to fit, and how many files it stands for.
fn entry(paint: &Paint, review: &Review, outline: &Outline, row: &Row, width: usize) -> Vec<Span<'static>> {
    let theme = paint.theme;
    let members = outline.members(row.place);
    let arrow = if row.is_folded == Some(true) { "▸ " } else { "▾ " };
    let (indent, path) = match (row.place, members.first()) {
        (Place::Group(title), _) => {
            let name = Span::styled(format!("{arrow}{}", capitalised(title)), theme.accent.bold());
            return vec![name, Span::styled(format!(" {}", members.len()), theme.dim)];
        }
        (Place::Folder(..), Some(first)) => (arrow, directory_of(first.name)),
        (Place::Document(..), Some(only)) if row.is_in_folder => {
            ("   ", &only.name[directory_of(only.name).len()..])
        }
        (Place::Document(..), Some(only)) => ("  ", only.name),
        _ => return vec![Span::styled("Overview", theme.accent.bold())],
    };
    let mut before = vec![Span::styled(indent, theme.dim)];
    if let Some(DocumentKind::Change(change)) = members.first().map(|first| first.kind) {
        let letter = match change {
            FileChangeKind::Added => "A ",
            FileChangeKind::Modified => "M ",
            FileChangeKind::Deleted => "D ",
        };
        before.push(Span::styled(letter, document::change_style(paint, change).bold()));
    }
    let mut after = Vec::new();
    if row.is_folded.is_some() {
        after.push(Span::styled(format!(" {}", members.len()), theme.dim));
    }
    if members.iter().any(|member| !member.warnings.is_empty()) {
        after.push(Span::styled(" !", theme.warning.bold()));
    }
    let room = width.saturating_sub(before.iter().chain(&after).map(Span::width).sum());
    let is_found = review.search.as_ref().is_some_and(|search| search.is_in(path));
    let style = if is_found { theme.warning.underlined() } else { theme.text };
    before.push(Span::styled(paint.safe(&short_path(path, room)), style));
    before.extend(after);
    before
}
