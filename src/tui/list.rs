//! A filtered, sorted list with a selection and marks. It holds ids, so rows may move under it.
//!
//! The order is worked out when the data changes, never for a key that moves or for a frame.

use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::ops::Range;

use ratatui::text::Line;

use super::command::Motion;
use super::data::Data;
use super::paint::Paint;

/// Forks of forks are indented no further than this.
const DEEPEST_BRANCH: usize = 4;

/// Something that a table lists. Its first column is its `label`, as wide as the widest.
pub trait Item: Sized + 'static {
    type Id: Clone + Ord + Hash + std::fmt::Debug;
    const COLUMNS: &[Column<Self>];

    fn all(data: &Data) -> impl Iterator<Item = &Self>;
    fn find<'a>(data: &'a Data, id: &Self::Id) -> Option<&'a Self>;
    fn id(&self) -> &Self::Id;
    fn label(&self) -> String;
    /// What a filter searches, as pairs of field and value.
    fn fields(&self, data: &Data) -> Vec<(&'static str, String)>;
    /// The order when no column is chosen.
    fn compare(&self, other: &Self) -> Ordering;

    /// What it is listed under when no column is chosen.
    fn parent(&self) -> Option<&Self::Id> {
        None
    }

    fn is_listed(&self, _filter: &str) -> bool {
        true
    }
}

pub struct Column<T> {
    pub title: &'static str,
    pub width: Width,
    /// On a narrow screen the lowest goes first.
    pub priority: u8,
    pub cell: fn(&T, &Paint) -> Line<'static>,
    pub key: fn(&T, &Data) -> SortKey,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Left(u16),
    Right(u16),
    /// At least this, and whatever is left over.
    Fill(u16),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum SortKey {
    Number(u64),
    Text(String),
    Absent,
}

impl SortKey {
    pub fn text(text: impl ToString) -> Self {
        Self::Text(text.to_string())
    }

    pub fn maybe(number: Option<u64>) -> Self {
        number.map_or(Self::Absent, Self::Number)
    }
}

#[derive(Debug, Clone)]
pub struct Row<Id> {
    pub id: Id,
    /// The lines that tie a fork to its parent.
    pub branch: String,
}

/// The part of a list that does not depend on what it lists.
#[derive(Debug, Default)]
pub struct Order {
    pub filter: String,
    /// An index into the columns.
    pub column: Option<usize>,
    pub reversed: bool,
}

pub struct List<T: Item> {
    pub rows: Vec<Row<T::Id>>,
    pub marks: BTreeSet<T::Id>,
    pub order: Order,
    pub widest_label: usize,
    cursor: usize,
    /// A row to select as soon as it is listed.
    wanted: Option<T::Id>,
    is_stale: bool,
    /// The first row and the number of rows of the last frame.
    window: Cell<(usize, usize)>,
}

impl<T: Item> Default for List<T> {
    fn default() -> Self {
        Self {
            rows: Vec::new(),
            marks: BTreeSet::new(),
            order: Order::default(),
            widest_label: 0,
            cursor: 0,
            wanted: None,
            is_stale: true,
            window: Cell::new((0, 1)),
        }
    }
}

impl<T: Item> List<T> {
    pub fn selected(&self) -> Option<&T::Id> {
        self.rows.get(self.cursor).map(|row| &row.id)
    }

    pub fn selected_item<'a>(&self, data: &'a Data) -> Option<&'a T> {
        T::find(data, self.selected()?)
    }

    /// The marked rows in their order, or else the selected one.
    pub fn targets(&self) -> Vec<T::Id> {
        match self.marks.is_empty() {
            true => self.selected().cloned().into_iter().collect(),
            false => {
                self.rows.iter().map(|row| &row.id).filter(|id| self.marks.contains(id)).cloned().collect()
            }
        }
    }

    /// Selects a row at the next refresh, and clears a filter that hides it.
    pub fn reveal(&mut self, id: T::Id) {
        if !self.rows.iter().any(|row| row.id == id) {
            self.order.filter.clear();
        }
        self.wanted = Some(id);
        self.is_stale = true;
    }

    pub fn invalidate(&mut self) {
        self.is_stale = true;
    }

    /// Whether a change to any field could move or hide a row.
    pub fn is_customised(&self) -> bool {
        self.order.column.is_some() || !self.order.filter.is_empty()
    }

    /// The rows that a table of this height shows. It scrolls no further than the selection needs.
    pub fn window(&self, height: usize) -> Range<usize> {
        let first = self.window.get().0.min(self.cursor).max((self.cursor + 1).saturating_sub(height.max(1)));
        let first = first.min(self.rows.len().saturating_sub(height));
        self.window.set((first, height));
        first..self.rows.len().min(first + height)
    }

    pub fn cursor(&self) -> usize {
        self.cursor
    }

    fn arrange<'a>(&self, data: &'a Data) -> Vec<(&'a T, String)> {
        let filter = self.order.filter.to_lowercase();
        let passes = |item: &&T| {
            item.is_listed(&filter) && (filter.is_empty() || matches(&filter, &item.fields(data)))
        };
        let mut items: Vec<&T> = T::all(data).filter(passes).collect();
        items.sort_unstable_by(|a, b| a.compare(b).then_with(|| a.id().cmp(b.id())));
        if let Some(column) = self.order.column.filter(|&index| index > 0).and_then(|it| T::COLUMNS.get(it)) {
            items.sort_by_cached_key(|item| (column.key)(item, data));
        } else if self.order.column.is_some() {
            let mut keyed: Vec<(String, &T)> = items.iter().map(|item| (item.label(), *item)).collect();
            keyed.sort_by(|a, b| natural(&a.0, &b.0));
            items = keyed.into_iter().map(|it| it.1).collect();
        }
        if self.order.reversed {
            items.reverse();
        }
        match self.order.column {
            None => tree(&items),
            Some(_) => items.into_iter().map(|item| (item, String::new())).collect(),
        }
    }
}

/// What keys do to a list, whatever it lists.
pub trait AnyList {
    /// Returns whether the selected row went away, so that another is selected now.
    fn refresh(&mut self, data: &Data) -> bool;
    fn go(&mut self, motion: Motion);
    fn order(&self) -> &Order;
    fn order_mut(&mut self) -> &mut Order;
    fn titles(&self) -> Vec<&'static str>;
    fn toggle_mark(&mut self);
    fn mark_all(&mut self);
    /// Returns whether there were any.
    fn clear_marks(&mut self) -> bool;
}

impl<T: Item> AnyList for List<T> {
    fn refresh(&mut self, data: &Data) -> bool {
        if !std::mem::take(&mut self.is_stale) {
            return false;
        }
        let before = self.selected().cloned();
        let arranged = self.arrange(data);
        let widths = arranged.iter().map(|(item, branch)| item.label().len() + branch.chars().count());
        self.widest_label = widths.max().unwrap_or(0);
        self.rows =
            arranged.into_iter().map(|(item, branch)| Row { id: item.id().clone(), branch }).collect();
        // A mark that cannot be seen would still be acted on.
        if !self.marks.is_empty() {
            self.marks =
                self.rows.iter().map(|row| &row.id).filter(|id| self.marks.contains(id)).cloned().collect();
        }
        let position = |id: &T::Id| self.rows.iter().position(|row| row.id == *id);
        let found =
            self.wanted.take().as_ref().and_then(position).or_else(|| before.as_ref().and_then(position));
        self.cursor = found.unwrap_or(self.cursor.min(self.rows.len().saturating_sub(1)));
        before.is_some() && found.is_none()
    }

    fn go(&mut self, motion: Motion) {
        self.cursor = motion.apply(self.cursor, self.window.get().1, self.rows.len().saturating_sub(1));
    }

    fn order(&self) -> &Order {
        &self.order
    }

    fn order_mut(&mut self) -> &mut Order {
        self.is_stale = true;
        &mut self.order
    }

    fn titles(&self) -> Vec<&'static str> {
        T::COLUMNS.iter().map(|column| column.title).collect()
    }

    fn toggle_mark(&mut self) {
        if let Some(id) = self.selected().cloned()
            && !self.marks.remove(&id)
        {
            self.marks.insert(id);
        }
    }

    fn mark_all(&mut self) {
        self.marks = self.rows.iter().map(|row| row.id.clone()).collect();
    }

    fn clear_marks(&mut self) -> bool {
        !std::mem::take(&mut self.marks).is_empty()
    }
}

/// Every term must hold. One is `TEXT` or `FIELD:TEXT`, and `!` before it turns it round.
fn matches(filter: &str, fields: &[(&'static str, String)]) -> bool {
    filter.split_whitespace().all(|term| {
        let (wanted, term) = term.strip_prefix('!').map_or((true, term), |rest| (false, rest));
        let (field, text) = match term.split_once(':') {
            Some(("ns", text)) => (Some("namespace"), text),
            Some((field, text)) if fields.iter().any(|it| it.0 == field) => (Some(field), text),
            _ => (None, term),
        };
        // Most rows hold "default" in these two, which would match half the alphabet.
        let is_searched = |name| field.map_or(!["namespace", "image"].contains(&name), |field| field == name);
        let mut searched = fields.iter().filter(|it| is_searched(it.0));
        text.is_empty() || searched.any(|it| it.1.to_lowercase().contains(text)) == wanted
    })
}

/// Puts each item under its parent, if that is listed, and keeps the order among siblings.
fn tree<'a, T: Item>(items: &[&'a T]) -> Vec<(&'a T, String)> {
    let listed: HashSet<&T::Id> = items.iter().map(|item| item.id()).collect();
    let mut children: HashMap<Option<&T::Id>, Vec<&T>> = HashMap::new();
    for item in items {
        children.entry(item.parent().filter(|id| listed.contains(id))).or_default().push(item);
    }
    let roots = children.remove(&None).unwrap_or_default();
    let mut stack: Vec<(&T, String)> = roots.into_iter().rev().map(|item| (item, String::new())).collect();
    let mut rows = Vec::with_capacity(items.len());
    while let Some((item, branch)) = stack.pop() {
        if let Some(forks) = children.remove(&Some(item.id())) {
            let stem = branch.replace('├', "│").replace('└', " ");
            let stem: String = stem.chars().take(2 * (DEEPEST_BRANCH - 1)).collect();
            for (from_end, fork) in forks.into_iter().rev().enumerate() {
                stack.push((fork, format!("{stem}{} ", if from_end == 0 { '└' } else { '├' })));
            }
        }
        rows.push((item, branch));
    }
    rows
}

/// Compares runs of digits by value, so that `vm-2` comes before `vm-10`.
pub fn natural(a: &str, b: &str) -> Ordering {
    fn runs(text: &str) -> impl Iterator<Item = (usize, &[u8])> {
        let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run))
    }
    runs(a).cmp(runs(b))
}
