//! What each table lists, and its columns. A column is one entry: title, width, cell and sort key.

pub mod actions;
mod audit;
pub mod events;
mod namespaces;
mod processes;
pub mod retention;
mod snapshots;
pub mod vms;
pub mod wakes;

use ratatui::text::Line;

use crate::model::units::Size;
use crate::tui::list::{Column, Item, SortKey, Width};

/// The column that names each row.
const fn label_column<T: Item>(title: &'static str, width: u16) -> Column<T> {
    Column {
        title,
        width: Width::Left(width),
        priority: 9,
        cell: |item, _| item.label().into(),
        key: |item, _| SortKey::text(item.label()),
    }
}

/// Nothing at all is left blank, so that the eye finds what is there.
fn size(bytes: u64) -> Line<'static> {
    if bytes == 0 { Line::default() } else { Size(bytes).to_string().into() }
}

/// The words of an enum, for a filter's key.
fn words<T: Copy>(all: &[T], word: fn(T) -> &'static str) -> Vec<&'static str> {
    all.iter().copied().map(word).collect()
}
