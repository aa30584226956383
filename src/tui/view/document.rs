//! Draws a script, a diff or some output. Only the rows in view are laid out, whatever its size.

use std::ops::Range;

use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::request::capitalised;
use super::sheet::Sheet;
use crate::model::{Action, FileChangeKind, text};
use crate::present::{self, Document, DocumentKind};
use crate::tui::command::{Command, Motion};
use crate::tui::paint::Paint;
use crate::tui::review::{Pager, Viewport};

/// Beside the queue, a group shows this many documents, and each of them this many rows.
const EXCERPTS_OF_A_GROUP: usize = 8;
const ROWS_OF_AN_EXCERPT: usize = 20;
const MOST_WARNINGS: usize = 4;
const LONGEST_HEADING: usize = 300;
/// The rule before each row, and the space after it.
const RULE_WIDTH: usize = 2;

/// The matches of a search, as bytes of the text.
#[derive(Default)]
pub struct Highlights {
    pub matches: Vec<Range<usize>>,
    /// Where the match that was gone to starts.
    pub current: Option<usize>,
}

/// The start of each document, or the end of it if it is output.
pub fn excerpts(sheet: &mut Sheet, action: &Action) {
    let (paint, theme) = (sheet.paint, sheet.paint.theme);
    let key = paint.key(Command::Review);
    for group in present::documents(action).iter().filter(|group| !group.is_background) {
        sheet.heading(&capitalised(group.title));
        for document in group.documents.iter().take(EXCERPTS_OF_A_GROUP) {
            heading(sheet, document);
            let mut pager = Pager::default();
            if document.kind == DocumentKind::Output {
                pager.go("", Motion::Bottom);
            }
            let rows = pager.rows(document.text, viewport(sheet, document, ROWS_OF_AN_EXCERPT));
            body(sheet, document, &rows, &Highlights::default());
            if rows.iter().map(Range::len).sum::<usize>() < document.text.len() {
                sheet.text(&format!("… {key} shows all of it"), theme.dim);
            }
        }
        if let more @ 1.. = group.documents.len().saturating_sub(EXCERPTS_OF_A_GROUP) {
            sheet.text(&format!("… {key} shows {more} more"), theme.dim);
        }
        group.missing.iter().for_each(|missing| warning(sheet, missing));
    }
}

pub fn change_style(paint: &Paint, change: FileChangeKind) -> Style {
    match change {
        FileChangeKind::Added => paint.theme.good,
        FileChangeKind::Modified => paint.theme.warning,
        FileChangeKind::Deleted => paint.theme.danger,
    }
}

pub fn heading_style(paint: &Paint, document: &Document) -> Style {
    match document.kind {
        DocumentKind::Change(change) => change_style(paint, change),
        _ => paint.theme.text,
    }
}

/// The document's name, and what is wrong with it.
pub fn heading(sheet: &mut Sheet, document: &Document) {
    let style = heading_style(sheet.paint, document).bold();
    sheet.text(&text::shorten(&document.heading(), LONGEST_HEADING), style);
    document.warnings.iter().take(MOST_WARNINGS).for_each(|text| warning(sheet, text));
    if let more @ 1.. = document.warnings.len().saturating_sub(MOST_WARNINGS) {
        warning(sheet, &format!("and {more} more"));
    }
}

pub fn warning(sheet: &mut Sheet, warning: &str) {
    let style = sheet.paint.theme.warning;
    sheet.hanging(Span::styled("! ", style.bold()), &text::shorten(warning, LONGEST_HEADING), style);
}

/// The room for a document's text on a sheet.
pub fn viewport(sheet: &Sheet, document: &Document, height: usize) -> Viewport {
    let width = sheet.width.saturating_sub(number_width(document) + RULE_WIDTH);
    Viewport { width, height, unicode: sheet.paint.theme.abilities.unicode }
}

/// Only a script's lines are numbered.
fn number_width(document: &Document) -> usize {
    if document.kind == DocumentKind::Script {
        line_number(document.text, document.text.len()).to_string().len()
    } else {
        0
    }
}

fn line_number(text: &str, offset: usize) -> usize {
    1 + text[..offset].matches('\n').count()
}

/// Adds these rows of the text. Each is behind a rule, so that it cannot pass for the console's own words.
/// The rule is dotted where a long line goes on, so that such a row cannot pass for a line either.
pub fn body(sheet: &mut Sheet, document: &Document, rows: &[Range<usize>], highlights: &Highlights) {
    let (theme, text) = (sheet.paint.theme, document.text);
    let Some(first) = rows.first() else { return };
    let viewport = viewport(sheet, document, rows.len());
    let digits = number_width(document);
    let mut number = line_number(text, first.start);
    let mut line_start = text[..first.start].rfind('\n').map_or(0, |newline| newline + 1);
    for row in rows {
        let starts_line = row.start == line_start;
        let label = if starts_line && digits > 0 { number.to_string() } else { String::new() };
        let rule = if starts_line { "│ " } else { "┆ " };
        let mut line = Line::from(vec![
            Span::styled(format!("{label:>digits$}"), theme.dim),
            Span::styled(rule, theme.border),
        ]);
        let plain = match (document.kind, text.as_bytes().get(line_start)) {
            (DocumentKind::Change(_), Some(b'+')) => theme.good,
            (DocumentKind::Change(_), Some(b'-')) => theme.danger,
            (DocumentKind::Change(_), Some(b'@')) => theme.dim,
            _ => theme.text,
        };
        let mut spans: Vec<Span> = Vec::new();
        for (index, character) in text[row.clone()].char_indices() {
            let at = row.start + index;
            let style = match highlights.matches.iter().find(|found| found.contains(&at)) {
                Some(found) if highlights.current == Some(found.start) => theme.accent.reversed().bold(),
                Some(_) => theme.warning.reversed(),
                None => plain,
            };
            let shown = viewport.shown(&text[at..at + character.len_utf8()]);
            match spans.last_mut() {
                Some(span) if span.style == style => span.content.to_mut().push_str(&shown),
                _ => spans.push(Span::styled(shown.into_owned(), style)),
            }
        }
        line.extend(spans);
        sheet.lines.push(line);
        if text[row.clone()].ends_with('\n') {
            number += 1;
            line_start = row.end;
        }
    }
}
