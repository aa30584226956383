//! A list as a table. Only the rows on screen are looked at.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};
use ratatui::widgets::Block;

use super::{frame, put, put_empty};
use crate::tui::command::Command;
use crate::tui::list::{Item, List, Width};
use crate::tui::paint::Paint;
use crate::tui::state::Hit;

/// Room for the selection's arrow and a mark.
const GUTTER: u16 = 2;
const WIDEST_GAP: u16 = 3;
/// A notice needs this much of the last column. With less, it covers the columns from `FIRST_COVERED` on.
const NOTICE_WIDTH: u16 = 36;
const FIRST_COVERED: usize = 3;

/// How a table takes part in the screen.
#[derive(Clone, Copy)]
pub struct Role {
    /// It shows its selection only while it has the keys.
    pub has_keys: bool,
    /// What a click on one of its rows stands for.
    pub hit: fn(usize) -> Hit,
}

/// Draws the list that has the keys. `empty` says why there may be nothing to list.
pub fn draw<T: Item>(
    paint: &Paint,
    title: &str,
    list: &List<T>,
    empty: &str,
    area: Rect,
    buffer: &mut Buffer,
) {
    draw_as(Role { has_keys: true, hit: Hit::Row }, paint, title, list, empty, area, buffer);
}

pub fn draw_as<T: Item>(
    role: Role,
    paint: &Paint,
    title: &str,
    list: &List<T>,
    empty: &str,
    area: Rect,
    buffer: &mut Buffer,
) {
    let theme = paint.theme;
    let window = list.window(usize::from(area.height).saturating_sub(3));
    if let Some(at) = list.stale_at {
        paint.changes_at(at);
    }
    let inner = frame(border(paint, title, list, window.len()), area, buffer);
    if list.rows.is_empty() {
        let why = if paint.data.status.is_none() {
            "Connecting…".into()
        } else if list.order.filter.is_empty()
            && let Some(namespace) = &paint.data.namespace
            && T::KEYS.iter().any(|key| key.name() == "ns")
        {
            format!("Nothing in the namespace {namespace}. :ns lists every namespace again.")
        } else if list.order.filter.is_empty() {
            empty.into()
        } else {
            format!("Nothing matches the filter. {} clears it.", paint.key(Command::Back))
        };
        return put_empty(paint, &why, inner, buffer);
    }

    let columns = lay_out(paint, list, inner);
    draw_titles(paint, list, &columns, inner, buffer);
    for (position, y) in window.zip(1..) {
        let row_area = Rect { y: inner.y + y as u16, height: 1, ..inner };
        let is_selected = role.has_keys && position == list.cursor();
        draw_row(paint, list, position, is_selected, &columns, row_area, buffer);
        if is_selected {
            buffer.set_style(row_area, theme.selection);
        }
        paint.clickable(row_area, (role.hit)(position));
    }
}

fn border<T: Item>(paint: &Paint, title: &str, list: &List<T>, rows_shown: usize) -> Block<'static> {
    let theme = paint.theme;
    let mut block = paint.panel(title);
    if let Some(namespace) =
        paint.data.namespace.as_ref().filter(|_| T::KEYS.iter().any(|key| key.name() == "ns"))
    {
        block = block.title(Span::styled(format!(" in {namespace} "), theme.warning));
    }
    if !list.order.filter.is_empty() {
        block = block.title(Span::styled(format!(" /{} ", paint.safe(&list.order.written)), theme.warning));
    }
    if !list.marks.is_empty() {
        block = block.title(Span::styled(format!(" {} marked ", list.marks.len()), theme.warning.bold()));
    }
    if list.troubled > 0 {
        let verb = if list.troubled == 1 { "needs" } else { "need" };
        let remark =
            format!(" {} {verb} attention: {} says why ", list.troubled, paint.key(Command::Troubles));
        block = block.title(Line::styled(remark, theme.warning.bold()).right_aligned());
    }
    if rows_shown < list.rows.len() {
        let position = format!(" {} of {} ", list.cursor() + 1, list.rows.len());
        block = block.title_bottom(Line::styled(position, theme.dim).right_aligned());
    }
    block
}

fn aligned(line: Line<'static>, width: Width) -> Line<'static> {
    if matches!(width, Width::Right(_)) { line.right_aligned() } else { line }
}

fn draw_titles<T: Item>(
    paint: &Paint,
    list: &List<T>,
    columns: &[(usize, Rect)],
    inner: Rect,
    buffer: &mut Buffer,
) {
    for &(index, area) in columns {
        let column = &list.columns[index];
        if list.order.column != Some(index) {
            put(aligned(Line::styled(column.title, paint.theme.dim.bold()), column.width), area, 0, buffer);
            continue;
        }
        // The arrow may hang into the gap.
        let arrow = if list.is_falling { '↓' } else { '↑' };
        let title = Line::from(Span::styled(format!("{}{arrow}", column.title), paint.theme.accent.bold()));
        put(
            aligned(title, column.width),
            Rect { width: area.width + 1, ..area }.intersection(inner),
            0,
            buffer,
        );
    }
}

fn draw_row<T: Item>(
    paint: &Paint,
    list: &List<T>,
    position: usize,
    is_selected: bool,
    columns: &[(usize, Rect)],
    area: Rect,
    buffer: &mut Buffer,
) {
    let theme = paint.theme;
    let row = &list.rows[position];
    let is_marked = !row.is_fold && list.marks.contains(&row.id);
    let arrow = Span::styled(if is_selected { "▶" } else { " " }, theme.accent);
    let mut start = Line::from(vec![arrow, Span::styled(if is_marked { "■" } else { " " }, theme.warning)]);
    let branch = Span::styled(row.branch.clone(), theme.dim);
    if row.is_fold {
        start.extend([branch].into_iter().chain(T::fold_row(&row.id, paint)));
        return put(start, area, 0, buffer);
    }
    put(start, area, 0, buffer);
    let Some(item) = T::find(paint.data, &row.id) else { return };

    let has_own_column = |&(index, cell): &(usize, Rect)| {
        matches!(list.columns[index].width, Width::Fill(_)) && cell.width >= NOTICE_WIDTH
    };
    // A list that is sorted or left as a tree is read for its columns.
    let puts_trouble_first =
        list.order.column.is_none() && list.order.saved.is_none() && !list.order.is_plain_tree;
    let notice =
        if puts_trouble_first && !columns.iter().any(has_own_column) { item.notice(paint) } else { None };
    for &(index, cell) in columns {
        let cell = Rect { y: area.y, height: 1, ..cell };
        if let Some(notice) = notice.as_ref().filter(|_| index >= FIRST_COVERED) {
            let rest = Rect { x: cell.x + 1, width: area.right().saturating_sub(cell.x + 2), ..cell };
            return put(notice.clone(), rest, 0, buffer);
        }
        let mut line = (list.columns[index].cell)(item, paint);
        if index == 0 {
            line.spans.insert(0, branch.clone());
            line.style = if is_selected || is_marked { theme.text.bold() } else { theme.text };
        }
        put(aligned(line, list.columns[index].width), cell, 0, buffer);
    }
}

/// Which columns fit, and where.
fn lay_out<T: Item>(paint: &Paint, list: &List<T>, area: Rect) -> Vec<(usize, Rect)> {
    let room = area.width.saturating_sub(GUTTER + 1);
    let width = |index: usize| {
        let (Width::Left(least) | Width::Right(least) | Width::Fill(least)) = list.columns[index].width;
        if index == 0 { least.max(list.widest_label.min(usize::from(room) * 3 / 5) as u16) } else { least }
    };
    let mut by_priority: Vec<usize> = (1..list.columns.len()).collect();
    by_priority.retain(|&index| T::has_column(list.columns[index].title, paint.data));
    by_priority.sort_by_key(|&index| (list.order.column != Some(index), !list.columns[index].priority));
    let mut shown = vec![0];
    let mut spare = room.saturating_sub(width(0));
    for index in by_priority {
        if let Some(left) = spare.checked_sub(width(index) + 1) {
            shown.push(index);
            spare = left;
        }
    }
    shown.sort_unstable();

    let is_fill = |index: usize| matches!(list.columns[index].width, Width::Fill(_));
    let gaps = (shown.len() as u16 - 1).max(1);
    // A column of text has more use for the room than the gaps have.
    let for_gaps = if shown.iter().copied().any(is_fill) { spare / 3 } else { spare };
    let widening = (for_gaps / gaps).min(WIDEST_GAP - 1);
    let mut x = area.x + GUTTER;
    let place = |index: usize| {
        let width = width(index) + if is_fill(index) { spare - widening * gaps } else { 0 };
        let column = Rect { x, width, ..area }.intersection(area);
        x += width + 1 + widening;
        (index, column)
    };
    shown.into_iter().map(place).collect()
}
