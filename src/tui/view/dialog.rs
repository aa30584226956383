//! Dialogs, drawn over the middle of the view.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};
use unicode_width::UnicodeWidthStr;

use super::sheet::Sheet;
use super::{clear, padded, put, request};
use crate::model::text::count;
use crate::model::{Action, text};
use crate::present;
use crate::tui::command::Command;
use crate::tui::dialog::{Approving, Dialog, Field, Form, Purpose, Scroll};
use crate::tui::paint::{Paint, fit, fit_parts};
use crate::tui::state::advice;

const WIDTH: u16 = 68;
const WIDTH_OF_APPROVAL: u16 = 100;
/// The border, and the row of keys with the blank one above it.
const CHROME_HEIGHT: u16 = 4;

pub fn draw(paint: &Paint, body: Rect, buffer: &mut Buffer) {
    let (Some(dialog), theme) = (&paint.state.dialog, paint.theme) else { return };
    let is_approval = matches!(dialog, Dialog::Approve(_));
    let width = if is_approval { WIDTH_OF_APPROVAL } else { WIDTH };
    // The approval dialog may cover the header, so that its first screen holds more.
    let tallest = if is_approval { body.bottom() - buffer.area.y } else { body.height };
    let width = width.min(body.width.saturating_sub(4));
    let mut sheet = Sheet::new(paint, width.saturating_sub(4));
    let unscrolled = Scroll::default();
    let [deny, review, amend, note] =
        [Command::Deny, Command::Review, Command::Amend, Command::Note].map(|command| paint.key(command));
    let approval_title;
    let (title, style, scroll, keys) = match dialog {
        Dialog::Filter(..) | Dialog::Search(_) | Dialog::Prompt(_) => return,
        Dialog::Form(open_form) => {
            form(&mut sheet, open_form);
            let mut keys = vec![("Enter", open_form.verb), ("Esc", "cancel")];
            keys.extend((open_form.fields.len() > 1).then_some(("Tab", "next field")));
            let overflows = sheet.lines.len() + usize::from(CHROME_HEIGHT) > tallest.into();
            keys.extend(overflows.then_some(("PageDown", "scroll")));
            let style =
                if matches!(open_form.purpose, Purpose::Approve(..)) { theme.danger } else { theme.accent };
            (open_form.title.as_str(), style, &open_form.scroll, keys)
        }
        Dialog::Confirm(confirm) => {
            sheet.text(&confirm.consequence, theme.text);
            sheet.gap();
            confirm.targets.iter().for_each(|target| sheet.hanging("  ".into(), target, theme.text.bold()));
            if !confirm.warnings.is_empty() {
                sheet.gap();
            }
            for warning in &confirm.warnings {
                sheet.hanging(Span::styled("! ", theme.warning.bold()), warning, theme.warning);
            }
            (
                confirm.title.as_str(),
                theme.danger,
                &confirm.scroll,
                vec![("y", confirm.verb), ("Enter/Esc", "no")],
            )
        }
        Dialog::Approve(approving) => {
            let room = usize::from(tallest.saturating_sub(CHROME_HEIGHT));
            approval(&mut sheet, approving, room);
            let action = paint.data.actions.get(&approving.action);
            let mut keys = vec![("y", "approve")];
            if action.is_some_and(|action| action.connection.is_some()) {
                keys = vec![("y", "allow once"), ("t", "for a time, or always")];
            }
            keys.push(if approving.rest.is_empty() { ("Esc", "not now") } else { ("n", "skip") });
            keys.extend((sheet.lines.len() > room).then_some(("Space", "more")));
            keys.extend([(&review[..], "review"), (&deny, "deny")]);
            if !action.is_some_and(Action::is_at_boundary) {
                keys.push((&amend, "amend"));
            }
            keys.push((&note, "note"));
            approval_title = title_of(approving, action.map_or("command", present::noun));
            (approval_title.as_str(), theme.warning, &approving.scroll, keys)
        }
        Dialog::Quit => {
            let running = count(paint.data.summary.fleet.awake() as usize, "running VM");
            sheet.text(&format!("This console holds the orchestrator, with {running}."), theme.text);
            sheet.gap();
            sheet.text(
                "Hibernate them all and stop, or keep them running under an orchestrator in the background?",
                theme.text,
            );
            (
                "Quit",
                theme.accent,
                &unscrolled,
                vec![("h", "hibernate all"), ("k/Enter", "keep running"), ("Esc", "stay")],
            )
        }
    };

    let height = (sheet.lines.len() + usize::from(CHROME_HEIGHT)).min(tallest.into()) as u16;
    let y = body.bottom() - height - body.height.saturating_sub(height).div_ceil(2);
    let area = Rect { x: body.x + (body.width - width) / 2, y, width, height };
    if y < body.y {
        // The ends of the header would read as stray letters beside the dialog.
        clear(paint, Rect { y, height: body.y - y, ..body }, buffer);
    }
    for position in body.positions() {
        buffer[position].set_style(theme.border.not_bold());
    }
    clear(paint, area, buffer);
    let block = paint.panel(title).border_style(style);
    let inner = padded(block.inner(area));
    sheet.show(scroll, block, area, Rect { height: inner.height.saturating_sub(2), ..inner }, buffer);
    let keys = keys.into_iter().map(|(key, label)| (0, paint.hint(key, label).to_vec())).collect();
    put(
        trimmed(fit_parts(keys, usize::from(inner.width) + 2)),
        inner,
        usize::from(inner.height).saturating_sub(1),
        buffer,
    );
}

/// Drops the gap after the last hint.
pub fn trimmed(mut hints: Line<'static>) -> Line<'static> {
    if let Some(last) = hints.spans.last_mut() {
        last.content = last.content.trim_end().to_owned().into();
    }
    hints
}

fn title_of(approving: &Approving, noun: &str) -> String {
    let with_note = if approving.note.is_some() { " (with your note)" } else { "" };
    match approving.total {
        1 => format!("Approve this {noun}?{with_note}"),
        total => format!("Approve this {noun}? {} of {total}{with_note}", total - approving.rest.len()),
    }
}

fn approval(sheet: &mut Sheet, approving: &Approving, room: usize) {
    let (paint, theme) = (sheet.paint, sheet.paint.theme);
    match paint.data.actions.get(&approving.action) {
        Some(action) => request::brief(sheet, action, room),
        None => sheet.text("That request is no longer known.", theme.dim),
    }
    if let Some(note) = &approving.note {
        sheet.hanging(request::label(paint, "your note"), note, theme.accent);
    }
}

fn form(sheet: &mut Sheet, form: &Form) {
    let (paint, theme) = (sheet.paint, sheet.paint.theme);
    let ids = match &form.purpose {
        Purpose::Deny(ids) => &ids[..],
        Purpose::Approve(id, _) | Purpose::Note(id) | Purpose::Amend(id) => std::slice::from_ref(id),
        _ => &[],
    };
    let actions = Vec::from_iter(ids.iter().filter_map(|id| paint.data.actions.get(id)));
    if let [action] = actions[..] {
        sheet.command(&text::shorten(&action.command, 180));
    }
    if !form.about.is_empty() {
        sheet.text(&form.about, theme.dim);
    }
    sheet.gap();
    for (index, field) in form.fields.iter().enumerate() {
        let has_focus = index == form.focus;
        let (arrow, style) = if has_focus { ('▶', theme.accent.bold()) } else { (' ', theme.dim) };
        let mut line = Line::from(Span::styled(format!("{arrow} {:10}", field.label), style));
        line.extend(input(paint, field, has_focus, sheet.width.saturating_sub(12)));
        sheet.lines.push(line);
        // Below the last field of a long form, it would be off a small screen.
        if has_focus && let Some(error) = &form.error {
            sheet.hanging(Span::styled("✗ ", theme.danger), &error.message, theme.danger);
            advice(error).iter().for_each(|line| sheet.hanging("  ".into(), line, theme.text));
        }
    }
    // These come after the fields, which must stay in view however many rows follow.
    if let (Purpose::Amend(_), Some(command)) = (&form.purpose, form.text("Command")) {
        sheet.heading("In its place");
        sheet.command(&command);
    }
    if actions.len() > 1 {
        sheet.gap();
        for action in actions {
            let name = Span::styled(format!("■ {}  ", action.vm_name()), theme.text.bold());
            sheet.lines.push(Line::from(vec![name, paint.glimpse(&action.command).into()]));
        }
    }
}

/// A field's text, moved along so that its cursor is in view.
pub fn input(paint: &Paint, field: &Field, has_focus: bool, width: usize) -> Vec<Span<'static>> {
    let (theme, value) = (paint.theme, field.input.value());
    let cursor = if has_focus { theme.text.reversed() } else { theme.text };
    if value.is_empty() {
        let cursor = has_focus.then(|| Span::styled(" ", cursor));
        return cursor
            .into_iter()
            .chain([Span::styled(field.placeholder.clone(), theme.dim.italic())])
            .collect();
    }
    let split = value.char_indices().nth(field.input.cursor()).map_or(value.len(), |(index, _)| index);
    let (before, mut after) = (paint.safe(&value[..split]), value[split..].chars());
    let mut before = before.chars();
    while before.as_str().width() + 3 > width && before.next().is_some() {}
    let under = paint.safe(&after.next().unwrap_or(' ').to_string());
    let spans = vec![
        before.as_str().to_owned().into(),
        Span::styled(under, cursor),
        paint.safe(after.as_str()).into(),
    ];
    fit(Line::from(spans), width).spans
}
