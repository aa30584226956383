//! The table of the audit trail, newest first.

use std::cmp::Ordering;

use ratatui::text::{Line, Span};

use super::actions;
use crate::model::filter::{Key, Kind, Value};
use crate::model::{AuditEntry, AuditEvent};
use crate::tui::data::{Data, full_name};
use crate::tui::list::{Column, Item, SortKey, Width};
use crate::tui::paint::{Paint, day_and_clock};

impl Item for AuditEntry {
    type Id = u64;

    const COLUMNS: &[Column<Self>] = &[
        super::label_column("VM", 8),
        Column {
            title: "AT UTC",
            width: Width::Left(14),
            priority: 7,
            cell: |entry, paint| Line::styled(day_and_clock(entry.at), paint.theme.dim),
            key: |entry, _| SortKey::Number(entry.seq),
        },
        Column {
            title: "EVENT",
            width: Width::Left(14),
            priority: 8,
            cell: event,
            key: |entry, _| SortKey::text(entry.event),
        },
        Column {
            title: "BY",
            width: Width::Left(10),
            priority: 5,
            cell: |entry, paint| paint.glimpse(entry.by.as_deref().unwrap_or_default()).into(),
            key: |entry, _| entry.by.as_ref().map_or(SortKey::Absent, SortKey::text),
        },
        Column {
            title: "RISK",
            width: Width::Left(8),
            priority: 3,
            cell: |entry, paint| entry.risk.map(|risk| actions::risk(risk, paint).into()).unwrap_or_default(),
            key: |entry, _| SortKey::maybe(entry.risk.map(|risk| risk as u64)),
        },
        Column {
            title: "WHAT",
            width: Width::Fill(20),
            priority: 6,
            cell: what_cell,
            key: |entry, _| SortKey::text(what(entry)),
        },
        Column {
            title: "FROM",
            width: Width::Left(22),
            priority: 2,
            cell: |entry, paint| {
                Line::styled(paint.glimpse(entry.from.as_deref().unwrap_or_default()), paint.theme.dim)
            },
            key: |entry, _| entry.from.as_ref().map_or(SortKey::Absent, SortKey::text),
        },
    ];

    const KEYS: &[Key] = &[
        Key::new(&["name", "vm"], Kind::Searched),
        Key::new(&["ns", "namespace"], Kind::Whole),
        Key::new(&["event"], Kind::Searched),
        Key::new(&["by"], Kind::Searched),
        Key::new(&["verb"], Kind::Searched),
        Key::new(&["from"], Kind::Searched),
        Key::new(&["risk"], Kind::Searched),
        Key::new(&["id"], Kind::Searched),
        Key::new(&["command"], Kind::Searched),
        Key::new(&["detail"], Kind::Searched),
        Key::new(&["age"], Kind::Duration),
    ];

    fn all(data: &Data) -> impl Iterator<Item = &Self> {
        data.audit.iter()
    }

    fn find<'a>(data: &'a Data, seq: &u64) -> Option<&'a Self> {
        data.audit.get(data.audit.binary_search_by_key(seq, |entry| entry.seq).ok()?)
    }

    fn id(&self) -> &u64 {
        &self.seq
    }

    fn label(&self) -> String {
        let name = self.namespace.as_ref().zip(self.vm.as_ref());
        name.map_or("-".into(), |(namespace, vm)| full_name(namespace, vm))
    }

    fn value(&self, key: &str, data: &Data) -> Value {
        match key {
            "name" => Value::text(self.label()),
            "ns" => Value::texts(&self.namespace),
            "event" => Value::text(self.event),
            "by" => Value::texts(&self.by),
            "verb" => Value::texts(&self.verb),
            "from" => Value::texts(&self.from),
            "risk" => Value::texts(self.risk),
            "id" => Value::texts(&self.action),
            "command" => Value::texts(&self.command),
            "detail" => Value::texts(&self.detail),
            "age" => Value::duration(Some(data.now.since(self.at))),
            _ => Value::Absent,
        }
    }

    fn compare(&self, other: &Self) -> Ordering {
        other.seq.cmp(&self.seq)
    }
}

fn what(entry: &AuditEntry) -> &str {
    entry.command.as_deref().or(entry.detail.as_deref()).unwrap_or_default()
}

/// A sign comes first if a part of the entry was redacted or cut. Its page says how much.
fn what_cell(entry: &AuditEntry, paint: &Paint) -> Line<'static> {
    let is_partial = [entry.hidden_bytes, entry.cut_bytes].into_iter().flatten().any(|bytes| bytes > 0);
    let sign = is_partial.then(|| Span::styled("! ", paint.theme.warning.bold()));
    Line::from_iter(sign.into_iter().chain([paint.glimpse(what(entry)).into()]))
}

fn event(entry: &AuditEntry, paint: &Paint) -> Line<'static> {
    use AuditEvent::*;
    let verb = paint.glimpse(entry.verb.as_deref().unwrap_or("operation"));
    match (entry.event, entry.state) {
        (Operation, _) => verb.into(),
        (OperationFailed, _) => Line::styled(format!("✗ {verb}"), paint.theme.danger),
        (EntriesDropped, _) => Line::styled("log trimmed", paint.theme.warning),
        (CatalogRepaired, _) => Line::styled("repaired", paint.theme.warning),
        (Ended, Some(state)) => actions::state(state, paint).into(),
        (CompensationStarted, _) => "undo started".into(),
        (CompensationEnded, _) => "undo ended".into(),
        (Approved, _) => Line::styled("approved", paint.theme.good),
        (
            event @ (Denied | Cancelled | Expired | Drifted | RolledBack | PolicyChanged | Amended
            | StopRequested),
            _,
        ) => Line::styled(event.as_str().replace('_', " "), paint.theme.warning),
        (event, _) => event.as_str().into(),
    }
}
