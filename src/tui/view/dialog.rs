//! Dialogs, drawn over the middle of the view.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};
use unicode_width::UnicodeWidthStr;

use super::sheet::Sheet;
use super::{clear, padded, put, request};
use crate::model::text;
use crate::model::text::count;
use crate::tui::command::Command;
use crate::tui::dialog::{Dialog, Field, Form, Purpose, Scroll};
use crate::tui::paint::{Paint, fit, fit_parts};
use crate::tui::state::advice;

const WIDTH: u16 = 68;
const WIDTH_OF_APPROVAL: u16 = 100;
/// The border, and the row of keys with the blank one above it.
const CHROME_HEIGHT: u16 = 4;

pub fn draw(paint: &Paint, body: Rect, buffer: &mut Buffer) {
    let (Some(dialog), theme) = (&paint.state.dialog, paint.theme) else { return };
    let width = if matches!(dialog, Dialog::Approve { .. }) { WIDTH_OF_APPROVAL } else { WIDTH };
    let width = width.min(body.width.saturating_sub(4));
    let mut sheet = Sheet::new(paint, width.saturating_sub(4));
    let unscrolled = Scroll::default();
    let deny = paint.key(Command::Deny);
    let (title, style, scroll, keys) = match dialog {
        Dialog::Filter(_) | Dialog::Prompt(_) => return,
        Dialog::Form(it) => {
            form(&mut sheet, it);
            let mut keys = vec![("Enter", it.verb), ("Esc", "cancel")];
            keys.extend((it.fields.len() > 1).then_some(("Tab", "next field")));
            let style = if matches!(it.purpose, Purpose::Approve(..)) { theme.danger } else { theme.accent };
            (it.title.as_str(), style, &unscrolled, keys)
        }
        Dialog::Confirm(it) => {
            sheet.text(&it.consequence, theme.text);
            sheet.gap();
            it.targets.iter().for_each(|target| sheet.hanging("  ".into(), target, theme.text.bold()));
            (it.title.as_str(), theme.danger, &it.scroll, vec![("y", it.verb), ("Enter/Esc", "no")])
        }
        Dialog::Approve { action, scroll, .. } => {
            match paint.data.actions.get(action) {
                Some(action) => request::summary(&mut sheet, action),
                None => sheet.text("That request is no longer known.", theme.dim),
            }
            let mut keys = vec![("y", "approve"), ("Enter/Esc", "not now"), (deny.as_str(), "deny")];
            let overflows = sheet.lines.len() + usize::from(CHROME_HEIGHT) > body.height.into();
            keys.extend(overflows.then_some(("Space ↑ ↓", "scroll")));
            ("Approve this command?", theme.warning, scroll, keys)
        }
        Dialog::Quit => {
            let running = count(paint.data.summary.fleet.running as usize, "running VM");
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

    let height = (sheet.lines.len() + usize::from(CHROME_HEIGHT)).min(body.height.into()) as u16;
    let area =
        Rect { x: body.x + (body.width - width) / 2, y: body.y + (body.height - height) / 2, width, height };
    for position in body.positions() {
        buffer[position].set_style(theme.border.not_bold());
    }
    clear(paint, area, buffer);
    let block = paint.panel(title).border_style(style);
    let inner = padded(block.inner(area));
    sheet.show(scroll, block, area, Rect { height: inner.height.saturating_sub(2), ..inner }, buffer);
    let keys = keys.into_iter().map(|(key, label)| (0, paint.hint(key, label).to_vec())).collect();
    put(fit_parts(keys, inner.width.into()), inner, usize::from(inner.height).saturating_sub(1), buffer);
}

fn form(sheet: &mut Sheet, form: &Form) {
    let (paint, theme) = (sheet.paint, sheet.paint.theme);
    if let Purpose::Deny(action) | Purpose::Approve(action, _) = &form.purpose
        && let Some(action) = paint.data.actions.get(action)
    {
        sheet.command(&text::shorten(&action.command, 180));
    } else if !form.about.is_empty() {
        sheet.text(&form.about, theme.dim);
    }
    sheet.gap();
    for (index, field) in form.fields.iter().enumerate() {
        let has_focus = index == form.focus;
        let (arrow, style) = if has_focus { ('▶', theme.accent.bold()) } else { (' ', theme.dim) };
        let mut line = Line::from(Span::styled(format!("{arrow} {:10}", field.label), style));
        line.extend(input(paint, field, has_focus, sheet.width.saturating_sub(12)));
        sheet.lines.push(line);
    }
    if let Some(error) = &form.error {
        sheet.gap();
        sheet.hanging(Span::styled("✗ ", theme.danger), &error.message, theme.danger);
        advice(error).iter().for_each(|line| sheet.hanging("  ".into(), line, theme.text));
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
    let split = value.char_indices().nth(field.input.cursor()).map_or(value.len(), |it| it.0);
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
