//! Pages that cover a view: help, messages, details and a guest's log.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};

use super::footer::note_lines;
use super::sheet::Sheet;
use super::{dashboard, details, padded, review, vm, wake};
use crate::model::text;
use crate::tui::command::{GROUPS, Spec};
use crate::tui::dialog::Scroll;
use crate::tui::list::Item;
use crate::tui::message::Feed;
use crate::tui::paint::{Paint, clock, fit};
use crate::tui::state::Page;

/// Help takes a further column for each time that this fits.
const HELP_COLUMN: usize = 76;

pub fn draw(paint: &Paint, page: &Page, scroll: &Scroll, area: Rect, buffer: &mut Buffer) {
    let (data, inner) = (paint.data, padded(paint.panel("").inner(area)));
    let mut sheet = Sheet::new(paint, inner.width);
    let title = match page {
        Page::Help => Some(help(&mut sheet)),
        Page::Messages => Some(messages(&mut sheet)),
        Page::Troubles => Some(troubles(&mut sheet)),
        Page::Vm(id) | Page::Processes(id) => match data.vms.get(id) {
            Some(vm) => {
                return dashboard::draw(paint, vm, scroll, matches!(page, Page::Processes(_)), area, buffer);
            }
            None => None,
        },
        Page::Wake(restore) => Some(wake::page(&mut sheet, restore)),
        Page::Event(entry) => {
            details::event(&mut sheet, entry);
            Some("Event".into())
        }
        Page::Json { title, text } => {
            sheet.output(text);
            Some(format!("JSON of {}", paint.glimpse(&text::shorten(title, 50))))
        }
        Page::Review(page) => match data.actions.get(&page.action) {
            Some(action) => return review::draw(paint, page, action, scroll, area, buffer),
            None => None,
        },
        Page::Snapshot(id) => data
            .snapshots
            .get(id)
            .inspect(|snapshot| details::snapshot(&mut sheet, snapshot))
            .map(|_| id.to_string()),
        Page::Audit(entry) => {
            details::audit(&mut sheet, entry);
            Some(format!("Audit entry {}", entry.seq))
        }
        Page::GuestLog(id, log) => data.vms.get(id).map(|vm| {
            match log.as_deref() {
                Some("") => sheet.text("The guest has printed nothing.", paint.theme.dim),
                log => sheet.output(log.unwrap_or_default()),
            }
            if let Some(error) = paint.state.fault_of(&Feed::GuestLog(id.clone())) {
                sheet.text(&error.message, paint.theme.danger);
            }
            format!("Console of {}", vm.label())
        }),
    };
    if title.is_none() {
        sheet.text("It no longer exists.", paint.theme.dim);
    }
    sheet.show(scroll, paint.panel(title.as_deref().unwrap_or("Gone")), area, inner, buffer);
}

fn help(sheet: &mut Sheet) -> String {
    let paint = sheet.paint;
    let entry = |spec: &Spec| {
        let keys: Vec<String> = paint.state.keymap.keys(spec.command).map(|key| key.to_string()).collect();
        Line::from(vec![
            Span::styled(format!("{:15} ", keys.join(" ")), paint.theme.accent.bold()),
            format!("{:44}", spec.about).into(),
            Span::styled(format!(":{}", spec.name), paint.theme.dim),
        ])
    };
    let mut lines = Vec::new();
    for (heading, specs) in GROUPS {
        lines.push(Line::styled(*heading, paint.theme.text.bold()));
        lines.extend(specs.iter().map(entry));
        lines.push(Line::default());
    }
    lines.pop();
    let columns = (sheet.width / HELP_COLUMN).max(1);
    let height = lines.len().div_ceil(columns);
    sheet.lines = vec![Line::default(); height];
    for (index, line) in lines.into_iter().enumerate() {
        let row = &mut sheet.lines[index % height];
        row.push_span(" ".repeat((index / height * (sheet.width / columns)).saturating_sub(row.width())));
        let line = fit(line, sheet.width / columns);
        row.extend(line.spans.into_iter().map(|span| span.patch_style(line.style)));
    }
    "Help".into()
}

fn troubles(sheet: &mut Sheet) -> String {
    let paint = sheet.paint;
    let list = &paint.state.vms;
    for troubled in list.most_troubled.iter().filter_map(|id| paint.data.vms.get(id)) {
        sheet.lines.push(Line::styled(troubled.label(), paint.theme.text.bold()));
        vm::causes(sheet, troubled, false);
    }
    if list.troubled == 0 {
        sheet.text("No listed VM needs attention.", paint.theme.dim);
    }
    if let more @ 1.. = list.troubled - list.most_troubled.len() {
        sheet.text(&format!("And {more} more, which the filter trouble:any lists."), paint.theme.dim);
    }
    "What needs attention".into()
}

fn messages(sheet: &mut Sheet) -> String {
    let paint = sheet.paint;
    for note in &paint.state.notes {
        let mut time = Some(format!("{} ", clock(note.at)));
        for mut line in note_lines(paint, note, sheet.width.saturating_sub(9)) {
            line.spans.insert(0, Span::styled(time.take().unwrap_or_else(|| " ".repeat(9)), paint.theme.dim));
            sheet.lines.push(line);
        }
    }
    if sheet.lines.is_empty() {
        sheet.text("Nothing yet.", paint.theme.dim);
    }
    "Messages".into()
}
