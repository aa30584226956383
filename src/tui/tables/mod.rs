//! What each table lists, and its columns. A column is one entry: title, width, cell and sort key.

pub mod actions;
mod audit;
mod namespaces;
mod snapshots;
pub mod vms;
pub mod wakes;

use ratatui::text::Line;

use crate::model::units::Size;
use crate::tui::list::{Column, Item, SortKey, Width};

/// For a table whose rows are labelled with their VM's name.
const fn vm_column<T: Item>() -> Column<T> {
    Column {
        title: "VM",
        width: Width::Left(8),
        priority: 9,
        cell: |it, _| it.label().into(),
        key: |it, _| SortKey::text(it.label()),
    }
}

/// Nothing at all is left blank, so that the eye finds what is there.
fn size(bytes: u64) -> Line<'static> {
    if bytes == 0 { Line::default() } else { Size(bytes).to_string().into() }
}
