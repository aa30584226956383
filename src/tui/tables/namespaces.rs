//! The table of what each namespace uses.

use std::cmp::Ordering;

use super::size;
use crate::model::Name;
use crate::model::filter::{Key, Kind, Value};
use crate::model::text::natural;
use crate::tui::data::Data;
use crate::tui::list::{Column, Item, SortKey, Width};
use crate::tui::stats::Tally;

impl Item for Tally {
    type Id = Name;

    const COLUMNS: &[Column<Self>] = &[
        super::label_column("NAMESPACE", 10),
        Column {
            title: "RUNNING",
            width: Width::Right(7),
            priority: 5,
            cell: |tally, _| tally.running.to_string().into(),
            key: |tally, _| SortKey::largest(tally.running),
        },
        Column {
            title: "HIBERNATED",
            width: Width::Right(10),
            priority: 4,
            cell: |tally, _| tally.hibernated.to_string().into(),
            key: |tally, _| SortKey::largest(tally.hibernated),
        },
        Column {
            title: "IN USE",
            width: Width::Right(8),
            priority: 8,
            cell: |tally, _| size(tally.memory_bytes),
            key: |tally, _| SortKey::size(tally.memory_bytes),
        },
        Column {
            title: "RELEASED",
            width: Width::Right(8),
            priority: 6,
            cell: |tally, _| size(tally.released_bytes),
            key: |tally, _| SortKey::size(tally.released_bytes),
        },
        Column {
            title: "STORED",
            width: Width::Right(8),
            priority: 7,
            cell: |tally, _| size(tally.stored_bytes),
            key: |tally, _| SortKey::size(tally.stored_bytes),
        },
    ];

    const KEYS: &[Key] = &[Key::new(&["name"], Kind::Searched), Key::new(&["ns", "namespace"], Kind::Whole)];

    fn all(data: &Data) -> impl Iterator<Item = &Self> {
        data.summary.namespaces.values()
    }

    fn find<'a>(data: &'a Data, namespace: &Name) -> Option<&'a Self> {
        data.summary.namespaces.get(namespace)
    }

    fn id(&self) -> &Name {
        &self.namespace
    }

    fn label(&self) -> String {
        self.namespace.to_string()
    }

    fn value(&self, key: &str, _: &Data) -> Value {
        match key {
            "name" | "ns" => Value::text(&self.namespace),
            _ => Value::Absent,
        }
    }

    fn compare(&self, other: &Self) -> Ordering {
        natural(self.namespace.as_str(), other.namespace.as_str())
    }
}
