//! The table of the timeline, newest first.

use std::cmp::Ordering;

use ratatui::style::Style;
use ratatui::text::Line;

use super::words;
use crate::model::filter::{Key, Kind, Value};
use crate::model::{EventType, TimelineEntry, Timestamp};
use crate::tui::data::Data;
use crate::tui::list::{Column, Item, SortKey, Width};
use crate::tui::paint::{Paint, day_and_clock};

impl Item for TimelineEntry {
    type Id = u64;

    const COLUMNS: &[Column<Self>] = &[
        super::label_column("VM", 6),
        Column {
            title: "AT UTC",
            width: Width::Left(14),
            priority: 8,
            cell: |entry, paint| Line::styled(day_and_clock(entry.at), paint.theme.dim),
            key: |entry, _| SortKey::Number(entry.id),
        },
        Column {
            title: "TYPE",
            width: Width::Left(12),
            priority: 4,
            cell: |entry, paint| Line::styled(entry.kind.as_str(), style(entry.kind, paint)),
            key: |entry, _| SortKey::text(entry.kind),
        },
        Column {
            title: "BY",
            width: Width::Left(8),
            priority: 6,
            cell: |entry, paint| paint.glimpse(entry.by.as_deref().unwrap_or_default()).into(),
            key: |entry, _| entry.by.as_ref().map_or(SortKey::Absent, SortKey::text),
        },
        Column {
            title: "WHAT",
            width: Width::Fill(36),
            priority: 7,
            cell: |entry, paint| Line::styled(paint.glimpse(&entry.message), style(entry.kind, paint)),
            key: |entry, _| SortKey::text(&entry.message),
        },
    ];

    const KEYS: &[Key] = &[
        Key::new(&["vm", "name"], Kind::Searched),
        Key::new(&["type", "kind"], Kind::Word(|| words(EventType::ALL, EventType::as_str))),
        Key::new(&["by"], Kind::Searched),
        Key::new(&["age"], Kind::Duration),
        Key::new(&["ns", "namespace"], Kind::Whole),
        Key::new(&["message"], Kind::Searched),
    ];

    fn all(data: &Data) -> impl Iterator<Item = &Self> {
        data.timeline.iter()
    }

    fn find<'a>(data: &'a Data, id: &u64) -> Option<&'a Self> {
        data.timeline.get(data.timeline.binary_search_by_key(id, |entry| entry.id).ok()?)
    }

    fn id(&self) -> &u64 {
        &self.id
    }

    fn label(&self) -> String {
        self.vm_name().map_or("-".into(), |name| name.to_string())
    }

    fn value(&self, key: &str, data: &Data) -> Value {
        value(self, key, data.now)
    }

    fn copied(&self) -> String {
        format!("{} {}", self.at, self.message)
    }

    fn compare(&self, other: &Self) -> Ordering {
        other.id.cmp(&self.id)
    }
}

/// The feed filters by this too, so that a filter searches the whole timeline and not only what is listed.
pub fn value(entry: &TimelineEntry, key: &str, now: Timestamp) -> Value {
    match key {
        "vm" => Value::texts(entry.vm_name()),
        "type" => Value::text(entry.kind),
        "by" => Value::texts(&entry.by),
        "age" => Value::duration(Some(now.since(entry.at))),
        "ns" => Value::texts(&entry.namespace),
        "message" => Value::text(&entry.message),
        _ => Value::Absent,
    }
}

pub fn style(kind: EventType, paint: &Paint) -> Style {
    match kind {
        EventType::Failure | EventType::Health => paint.theme.danger,
        EventType::Warning | EventType::Refusal | EventType::Hold => paint.theme.warning,
        EventType::Approval | EventType::Orchestrator => paint.theme.accent,
        _ => paint.theme.text,
    }
}
