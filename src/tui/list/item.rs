//! What a list needs to know of the things that it lists.

use std::cmp::{Ordering, Reverse};
use std::hash::Hash;

use ratatui::text::Line;

use crate::model::Timestamp;
use crate::model::filter::{Filter, Key, Value};
use crate::model::trouble::TroubleKind;
use crate::model::vm_filter::VmOrder;
use crate::tui::data::Data;
use crate::tui::paint::Paint;

/// Something that a table lists. Its first column is its `label`, as wide as the widest.
pub trait Item: Sized + serde::Serialize + 'static {
    type Id: Clone + Ord + Hash + std::fmt::Debug;
    const COLUMNS: &[Column<Self>];
    /// What a filter can ask about.
    const KEYS: &[Key];

    fn all(data: &Data) -> impl Iterator<Item = &Self>;
    fn find<'a>(data: &'a Data, id: &Self::Id) -> Option<&'a Self>;
    /// Whether one of the columns applies to this fleet at all.
    fn has_column(_title: &str, _data: &Data) -> bool {
        true
    }

    fn id(&self) -> &Self::Id;
    fn label(&self) -> String;
    /// Its value for one of `KEYS`.
    fn value(&self, key: &str, data: &Data) -> Value;
    /// The order when no column is chosen.
    fn compare(&self, other: &Self) -> Ordering;

    fn passes(&self, filter: &Filter, data: &Data) -> bool {
        filter.matches(|key| self.value(key, data))
    }

    /// What someone who copies the row would want to paste into a command.
    fn copied(&self) -> String {
        self.label()
    }

    // The rest matters only for VMs.

    /// What it is listed under when no column is chosen.
    fn parent(&self) -> Option<&Self::Id> {
        None
    }

    /// The worst trouble that it is in.
    fn urgency(&self, _data: &Data) -> Option<TroubleKind> {
        None
    }

    /// When the passing of time alone will change that.
    fn urgency_changes_at(&self, _data: &Data) -> Option<Timestamp> {
        None
    }

    /// That trouble in words, which take the place of its later columns if they have no column of their own.
    fn notice(&self, _paint: &Paint) -> Option<Line<'static>> {
        None
    }

    /// The row that stands for the folded children of `parent`.
    fn fold_row(_parent: &Self::Id, _paint: &Paint) -> Line<'static> {
        Line::default()
    }

    /// The order that a saved view asks for.
    fn compare_as(&self, _other: &Self, _order: VmOrder, _data: &Data) -> Ordering {
        Ordering::Equal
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
    /// An amount, of which the largest comes first.
    Largest(Reverse<u64>),
    Text(String),
    /// It comes last in either direction.
    Absent,
}

impl SortKey {
    pub fn text(text: impl ToString) -> Self {
        Self::Text(text.to_string())
    }

    pub fn maybe(number: Option<u64>) -> Self {
        number.map_or(Self::Absent, Self::Number)
    }

    pub fn largest(amount: impl Into<Option<u64>>) -> Self {
        amount.into().map_or(Self::Absent, |amount| Self::Largest(Reverse(amount)))
    }

    /// For a cell that is blank when its size is zero.
    pub fn size(bytes: u64) -> Self {
        if bytes == 0 { Self::Absent } else { Self::largest(bytes) }
    }
}
