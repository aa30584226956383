//! A list as a table. Only the rows on screen are looked at.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};

use super::{frame, put, put_empty};
use crate::tui::command::Command;
use crate::tui::list::{Item, List, Width};
use crate::tui::paint::Paint;

/// Room for the selection's arrow and a mark.
const GUTTER: u16 = 2;
const WIDEST_GAP: u16 = 3;

/// `empty` says why there may be nothing to list.
pub fn draw<T: Item>(
    paint: &Paint,
    title: &str,
    list: &List<T>,
    empty: &str,
    area: Rect,
    buffer: &mut Buffer,
) {
    let theme = paint.theme;
    let window = list.window(usize::from(area.height).saturating_sub(3));
    let mut block = paint.panel(title);
    if !list.order.filter.is_empty() {
        block = block.title(Span::styled(format!(" /{} ", paint.safe(&list.order.filter)), theme.warning));
    }
    if !list.marks.is_empty() {
        block = block.title(Span::styled(format!(" {} marked ", list.marks.len()), theme.warning.bold()));
    }
    if window.len() < list.rows.len() {
        let position = format!(" {} of {} ", list.cursor() + 1, list.rows.len());
        block = block.title_bottom(Line::styled(position, theme.dim).right_aligned());
    }
    let inner = frame(block, area, buffer);
    if list.rows.is_empty() {
        let unmatched = format!("Nothing matches the filter. {} clears it.", paint.key(Command::Back));
        let why = match (&paint.data.status, list.order.filter.is_empty()) {
            (None, _) => "Connecting…",
            (_, true) => empty,
            (_, false) => &unmatched,
        };
        return put_empty(paint, why, inner, buffer);
    }

    let columns = lay_out(list, inner);
    let place = |line: Line<'static>, index: usize| match T::COLUMNS[index].width {
        Width::Right(_) => line.right_aligned(),
        _ => line,
    };
    for &(index, area) in &columns {
        let title = T::COLUMNS[index].title;
        if list.order.column != Some(index) {
            put(place(Line::styled(title, theme.dim.bold()), index), area, 0, buffer);
            continue;
        }
        // The arrow may hang into the gap.
        let arrow = if list.order.reversed { '↓' } else { '↑' };
        let line = place(Line::from(Span::styled(format!("{title}{arrow}"), theme.accent.bold())), index);
        put(line, Rect { width: area.width + 1, ..area }.intersection(inner), 0, buffer);
    }
    for (position, y) in window.zip(1..) {
        let row = &list.rows[position];
        let Some(item) = T::find(paint.data, &row.id) else { continue };
        let (is_selected, is_marked) = (position == list.cursor(), list.marks.contains(&row.id));
        let arrow = Span::styled(if is_selected { "▶" } else { " " }, theme.accent);
        put(vec![arrow, Span::styled(if is_marked { "■" } else { " " }, theme.warning)], inner, y, buffer);
        for &(index, area) in &columns {
            let mut line = (T::COLUMNS[index].cell)(item, paint);
            if index == 0 {
                line.spans.insert(0, Span::styled(row.branch.clone(), theme.dim));
                line.style = if is_selected || is_marked { theme.text.bold() } else { theme.text };
            }
            put(place(line, index), area, y, buffer);
        }
        if is_selected {
            buffer.set_style(Rect { y: inner.y + y as u16, height: 1, ..inner }, theme.selection);
        }
    }
}

/// Which columns fit, and where.
fn lay_out<T: Item>(list: &List<T>, area: Rect) -> Vec<(usize, Rect)> {
    let room = area.width.saturating_sub(GUTTER + 1);
    let width = |index: usize| {
        let (Width::Left(least) | Width::Right(least) | Width::Fill(least)) = T::COLUMNS[index].width;
        if index == 0 { least.max(list.widest_label.min(usize::from(room) * 3 / 5) as u16) } else { least }
    };
    let needed = |shown: &[usize]| shown.iter().map(|&index| width(index) + 1).sum::<u16>().saturating_sub(1);
    let mut by_priority: Vec<usize> = (0..T::COLUMNS.len()).collect();
    by_priority
        .sort_by_key(|&index| (index != 0, list.order.column != Some(index), !T::COLUMNS[index].priority));
    let fitting = (1..=by_priority.len()).rev().find(|&count| needed(&by_priority[..count]) <= room);
    let mut shown = by_priority[..fitting.unwrap_or(1)].to_vec();
    shown.sort_unstable();

    let spare = room.saturating_sub(needed(&shown));
    let gaps = (shown.len() as u16 - 1).max(1);
    let widening = (spare / gaps).min(WIDEST_GAP - 1);
    let mut x = area.x + GUTTER;
    let place = |index: usize| {
        let fills = matches!(T::COLUMNS[index].width, Width::Fill(_));
        let width = width(index) + if fills { spare - widening * gaps } else { 0 };
        let column = Rect { x, width, ..area }.intersection(area);
        x += width + 1 + widening;
        (index, column)
    };
    shown.into_iter().map(place).collect()
}
