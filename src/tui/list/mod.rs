//! A filtered, sorted list with a selection and marks. It holds ids, so rows may move under it.
//!
//! The order is worked out when the data changes, never for a key that moves or for a frame.

mod item;
mod tree;

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

pub use self::item::{Column, Item, SortKey, Width};
use self::tree::{Tree, by_urgency, in_order};
use super::command::Motion;
use super::data::Data;
use crate::model::filter::{Filter, Key, Value};
use crate::model::text::natural;
use crate::model::vm_filter::VmOrder;
use crate::model::{Result, Timestamp};

/// A filter such as `expires<12h` is applied afresh this often.
const FILTER_LASTS: Duration = Duration::from_secs(30);
const MOST_RANKED: usize = 100;

#[derive(Debug, Clone)]
pub struct Row<Id> {
    pub id: Id,
    /// The lines that tie a fork to its parent.
    pub branch: String,
    /// The row stands for the folded children of `id`, and is no target for any key.
    pub is_fold: bool,
}

impl<Id: Clone> Row<Id> {
    fn of(item: &impl Item<Id = Id>) -> Self {
        Self { id: item.id().clone(), branch: String::new(), is_fold: false }
    }
}

/// The part of a list that does not depend on what it lists.
#[derive(Debug, Default)]
pub struct Order {
    /// The filter as it was typed.
    pub written: String,
    pub filter: Filter,
    /// An index into the columns.
    pub column: Option<usize>,
    /// The order of a saved view. A chosen column overrides it.
    pub saved: Option<VmOrder>,
    pub reversed: bool,
    /// What needs attention stays in its place in the tree.
    pub is_plain_tree: bool,
}

pub struct List<T: Item> {
    pub columns: &'static [Column<T>],
    /// Which items belong in this list at all.
    admits: fn(&T) -> bool,
    pub rows: Vec<Row<T::Id>>,
    pub marks: BTreeSet<T::Id>,
    pub order: Order,
    pub widest_label: usize,
    /// How many of the listed items are in trouble.
    pub troubled: usize,
    /// The first of those, the most urgent first.
    pub most_troubled: Vec<T::Id>,
    /// Whether the chosen column's values fall from the top down.
    pub is_falling: bool,
    /// When the passing of time alone may move a row.
    pub stale_at: Option<Timestamp>,
    /// Whether a parent's children are folded, for the parents where the user has chosen that.
    folds: HashMap<T::Id, bool>,
    cursor: usize,
    /// A row to select as soon as it is listed.
    wanted: Option<T::Id>,
    is_stale: bool,
    /// The first row and the number of rows of the last frame.
    window: Cell<(usize, usize)>,
}

impl<T: Item> Default for List<T> {
    fn default() -> Self {
        Self::new(T::COLUMNS, |_| true, None)
    }
}

impl<T: Item> List<T> {
    pub fn new(columns: &'static [Column<T>], admits: fn(&T) -> bool, sorted_by: Option<usize>) -> Self {
        Self {
            columns,
            admits,
            rows: Vec::new(),
            marks: BTreeSet::new(),
            order: Order { column: sorted_by, ..Order::default() },
            widest_label: 0,
            troubled: 0,
            most_troubled: Vec::new(),
            is_falling: false,
            stale_at: None,
            folds: HashMap::new(),
            cursor: 0,
            wanted: None,
            is_stale: true,
            window: Cell::new((0, 1)),
        }
    }

    pub fn selected(&self) -> Option<&T::Id> {
        self.rows.get(self.cursor).filter(|row| !row.is_fold).map(|row| &row.id)
    }

    pub fn selected_item<'a>(&self, data: &'a Data) -> Option<&'a T> {
        T::find(data, self.selected()?)
    }

    pub fn is_on_fold(&self) -> bool {
        self.rows.get(self.cursor).is_some_and(|row| row.is_fold)
    }

    fn listed(&self) -> impl Iterator<Item = &T::Id> {
        self.rows.iter().filter(|row| !row.is_fold).map(|row| &row.id)
    }

    /// The marked rows in their order, or else the selected one.
    pub fn targets(&self) -> Vec<T::Id> {
        if self.marks.is_empty() {
            return self.selected().cloned().into_iter().collect();
        }
        self.listed().filter(|id| self.marks.contains(id)).cloned().collect()
    }

    /// Selects a row at the next refresh, and clears a filter or opens a fold that hides it.
    pub fn reveal(&mut self, id: T::Id) {
        if !self.listed().any(|listed| *listed == id) {
            self.order.written.clear();
            self.order.filter = Filter::default();
        }
        self.wanted = Some(id);
        self.is_stale = true;
    }

    /// Folds or unfolds the selected row's children or, if it has none, its siblings. Returns whether it has either.
    pub fn toggle_fold(&mut self, data: &Data, has_children: impl Fn(&T::Id) -> bool) -> bool {
        let Some(row) = self.rows.get(self.cursor) else { return false };
        let parent =
            if has_children(&row.id) { Some(&row.id) } else { T::find(data, &row.id).and_then(T::parent) };
        let Some(parent) = parent.cloned() else { return false };
        let is_folded = self.rows.iter().any(|row| row.is_fold && row.id == parent);
        self.folds.insert(parent, !is_folded);
        self.is_stale = true;
        true
    }

    pub fn invalidate(&mut self) {
        self.is_stale = true;
    }

    /// Whether a change to any field could move or hide a row.
    pub fn is_customised(&self) -> bool {
        self.order.column.is_some() || self.order.saved.is_some() || !self.order.filter.is_empty()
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

    fn arrange(&mut self, data: &Data) {
        let namespace =
            data.namespace.as_ref().filter(|_| T::KEYS.iter().any(|key| key.name() == "ns")).map(Value::text);
        let passes = |item: &&T| {
            (self.admits)(item)
                && item.passes(&self.order.filter, data)
                && namespace.as_ref().is_none_or(|namespace| item.value("ns", data) == *namespace)
        };
        let items: Vec<&T> = T::all(data).filter(passes).collect();
        self.rank_troubled(&items, data);
        self.stale_at = items.iter().filter_map(|item| item.urgency_changes_at(data)).min();
        if !self.order.filter.is_empty() {
            self.stale_at = Some(data.now + FILTER_LASTS);
        }
        self.rows = if self.order.column.is_some() || self.order.saved.is_some() {
            self.sorted(items, data).into_iter().map(Row::of).collect()
        } else {
            // Whoever filters wants to see the matches.
            let folds = self.order.filter.is_empty().then_some(&self.folds);
            Tree {
                data,
                lifts_troubled: !self.order.is_plain_tree,
                folds,
                is_reversed: self.order.reversed,
                marks: &self.marks,
            }
            .rows(items)
        };
    }

    fn rank_troubled(&mut self, items: &[&T], data: &Data) {
        let mut troubled = Vec::from_iter(items.iter().filter_map(|item| Some((item.urgency(data)?, *item))));
        self.troubled = troubled.len();
        if troubled.len() > MOST_RANKED {
            troubled.select_nth_unstable_by(MOST_RANKED, by_urgency);
            troubled.truncate(MOST_RANKED);
        }
        troubled.sort_by(by_urgency);
        self.most_troubled = troubled.into_iter().map(|(_, item)| item.id().clone()).collect();
    }

    fn sorted<'a>(&mut self, mut items: Vec<&'a T>, data: &Data) -> Vec<&'a T> {
        items.sort_unstable_by(|a, b| in_order(*a, *b));
        let mut with_values = items.len();
        self.is_falling = self.order.reversed;
        match (self.order.column.and_then(|index| self.columns.get(index)), self.order.saved) {
            (Some(_), _) if self.order.column == Some(0) => {
                let mut labelled = Vec::from_iter(items.iter().map(|item| (item.label(), *item)));
                labelled.sort_by(|(a, _), (b, _)| natural(a, b));
                items = labelled.into_iter().map(|(_, item)| item).collect();
            }
            (Some(column), _) => {
                items.sort_by_cached_key(|item| (column.key)(item, data));
                with_values = items.partition_point(|item| (column.key)(item, data) != SortKey::Absent);
                self.is_falling ^=
                    items.first().is_some_and(|item| matches!((column.key)(item, data), SortKey::Largest(_)));
            }
            (None, Some(order)) => items.sort_by(|a, b| a.compare_as(b, order, data)),
            (None, None) => {}
        }
        if self.order.reversed {
            items[..with_values].reverse();
        }
        items
    }

    fn position(&self, id: &T::Id, is_fold: bool) -> Option<usize> {
        self.rows.iter().position(|row| row.id == *id && row.is_fold == is_fold)
    }

    /// Where the wanted row is, once its siblings are unfolded if that is what hides it.
    fn find_wanted(&mut self, data: &Data) -> Option<usize> {
        let wanted = self.wanted.take()?;
        if self.position(&wanted, false).is_none() {
            self.folds.insert(T::find(data, &wanted)?.parent()?.clone(), false);
            self.arrange(data);
        }
        self.position(&wanted, false)
    }

    /// Where a row is now or, if it has been folded away, where its fold is.
    fn find_again(&self, row: &Row<T::Id>, data: &Data) -> Option<usize> {
        self.position(&row.id, row.is_fold).or_else(|| self.position(T::find(data, &row.id)?.parent()?, true))
    }
}

/// What keys do to a list, whatever it lists.
pub trait AnyList {
    /// Returns whether the selected row went away, so that another is selected now.
    fn refresh(&mut self, data: &Data) -> bool;
    fn go(&mut self, motion: Motion);
    /// Returns whether that row was selected already.
    fn select(&mut self, position: usize) -> bool;
    fn order(&self) -> &Order;
    fn order_mut(&mut self) -> &mut Order;
    /// A filter with a fault changes nothing.
    fn set_filter(&mut self, written: &str) -> Result<()>;
    fn keys(&self) -> &'static [Key];
    fn titles(&self) -> Vec<&'static str>;
    fn toggle_mark(&mut self);
    fn mark_all(&mut self);
    /// Returns whether there were any.
    fn clear_marks(&mut self) -> bool;
    /// The selected row as it is copied, and as JSON.
    fn describe_selected(&self, data: &Data) -> Option<(String, String)>;
}

impl<T: Item> AnyList for List<T> {
    fn refresh(&mut self, data: &Data) -> bool {
        if !std::mem::take(&mut self.is_stale) && self.stale_at.is_none_or(|at| data.now < at) {
            return false;
        }
        let before = self.rows.get(self.cursor).cloned();
        self.arrange(data);
        let found = self.find_wanted(data).or_else(|| self.find_again(before.as_ref()?, data));
        self.cursor = found.unwrap_or(self.cursor.min(self.rows.len().saturating_sub(1)));

        let width =
            |row: &Row<T::Id>| Some(T::find(data, &row.id)?.label().len() + row.branch.chars().count());
        self.widest_label = self.rows.iter().filter(|row| !row.is_fold).filter_map(width).max().unwrap_or(0);
        // A mark that cannot be seen would still be acted on.
        if !self.marks.is_empty() {
            self.marks = self.listed().filter(|id| self.marks.contains(id)).cloned().collect();
        }
        before.is_some() && found.is_none()
    }

    fn go(&mut self, motion: Motion) {
        self.cursor = motion.apply(self.cursor, self.window.get().1, self.rows.len().saturating_sub(1));
    }

    fn select(&mut self, position: usize) -> bool {
        position < self.rows.len() && std::mem::replace(&mut self.cursor, position) == position
    }

    fn order(&self) -> &Order {
        &self.order
    }

    fn order_mut(&mut self) -> &mut Order {
        self.is_stale = true;
        &mut self.order
    }

    fn set_filter(&mut self, written: &str) -> Result<()> {
        let filter = Filter::parse(written, T::KEYS)?;
        let order = self.order_mut();
        order.filter = filter;
        order.written = written.to_owned();
        Ok(())
    }

    fn keys(&self) -> &'static [Key] {
        T::KEYS
    }

    fn titles(&self) -> Vec<&'static str> {
        self.columns.iter().map(|column| column.title).collect()
    }

    fn toggle_mark(&mut self) {
        if let Some(id) = self.selected().cloned()
            && !self.marks.remove(&id)
        {
            self.marks.insert(id);
        }
    }

    fn mark_all(&mut self) {
        self.marks = self.listed().cloned().collect();
    }

    fn clear_marks(&mut self) -> bool {
        !std::mem::take(&mut self.marks).is_empty()
    }

    fn describe_selected(&self, data: &Data) -> Option<(String, String)> {
        let item = self.selected_item(data)?;
        Some((item.copied(), serde_json::to_string_pretty(item).ok()?))
    }
}
