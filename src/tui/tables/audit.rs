//! The table of the audit trail, newest first.

use std::cmp::Ordering;

use ratatui::text::Line;

use super::actions;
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
            cell: |it, paint| Line::styled(day_and_clock(it.at), paint.theme.dim),
            key: |it, _| SortKey::Number(it.seq),
        },
        Column {
            title: "EVENT",
            width: Width::Left(14),
            priority: 8,
            cell: event,
            key: |it, _| SortKey::text(it.event),
        },
        Column {
            title: "BY",
            width: Width::Left(10),
            priority: 5,
            cell: |it, paint| paint.glimpse(it.by.as_deref().unwrap_or_default()).into(),
            key: |it, _| it.by.as_ref().map_or(SortKey::Absent, SortKey::text),
        },
        Column {
            title: "RISK",
            width: Width::Left(8),
            priority: 3,
            cell: |it, paint| it.risk.map(|risk| actions::risk(risk, paint).into()).unwrap_or_default(),
            key: |it, _| SortKey::maybe(it.risk.map(|risk| risk as u64)),
        },
        Column {
            title: "WHAT",
            width: Width::Fill(20),
            priority: 6,
            cell: |it, paint| paint.glimpse(what(it)).into(),
            key: |it, _| SortKey::text(what(it)),
        },
    ];

    fn all(data: &Data) -> impl Iterator<Item = &Self> {
        data.audit.iter()
    }

    fn find<'a>(data: &'a Data, seq: &u64) -> Option<&'a Self> {
        data.audit.get(data.audit.binary_search_by_key(seq, |it| it.seq).ok()?)
    }

    fn id(&self) -> &u64 {
        &self.seq
    }

    fn label(&self) -> String {
        let name = self.namespace.as_ref().zip(self.vm.as_ref());
        name.map_or("-".into(), |(namespace, vm)| full_name(namespace, vm))
    }

    fn fields(&self, _: &Data) -> Vec<(&'static str, String)> {
        fn text(value: &Option<impl ToString>) -> String {
            value.as_ref().map(ToString::to_string).unwrap_or_default()
        }
        vec![
            ("name", self.label()),
            ("namespace", text(&self.namespace)),
            ("event", self.event.to_string()),
            ("by", text(&self.by)),
            ("risk", text(&self.risk)),
            ("id", text(&self.action)),
            ("command", text(&self.command)),
            ("detail", text(&self.detail)),
        ]
    }

    fn compare(&self, other: &Self) -> Ordering {
        other.seq.cmp(&self.seq)
    }
}

fn what(entry: &AuditEntry) -> &str {
    entry.command.as_deref().or(entry.detail.as_deref()).unwrap_or_default()
}

fn event(entry: &AuditEntry, paint: &Paint) -> Line<'static> {
    use AuditEvent::*;
    match (entry.event, entry.state) {
        (Ended, Some(state)) => actions::state(state, paint).into(),
        (CompensationStarted, _) => "undo started".into(),
        (CompensationEnded, _) => "undo ended".into(),
        (Approved, _) => Line::styled("approved", paint.theme.good),
        (event @ (Denied | Cancelled | Expired | Drifted | RolledBack | PolicyChanged), _) => {
            Line::styled(event.as_str().replace('_', " "), paint.theme.warning)
        }
        (event, _) => event.as_str().into(),
    }
}
