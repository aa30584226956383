//! The table of the timeline.

use rusqlite::types::Value;
use rusqlite::{Connection, Row, params, params_from_iter};

use super::to_sql;
use crate::model::{EventType, FullName, Name, Result, TimelineEntry, Timestamp, VmId};

/// The most bytes of a message, and of the name of whoever asked.
const LONGEST_MESSAGE: usize = 400;
const LONGEST_REQUESTER: usize = 64;

/// Each class of entry has a limit of its own, so that a flood of one cannot push out the others.
#[derive(Debug, Clone, Copy)]
enum Class {
    /// What a busy fleet does all day.
    Routine = 0,
    /// What a guest or an unauthorised caller can cause at will.
    Provoked = 1,
    Notable = 2,
    Approval = 3,
}

const ENTRIES_KEPT: [(Class, u32); 4] = [
    (Class::Routine, 50_000),
    (Class::Approval, 10_000),
    (Class::Provoked, 20_000),
    (Class::Notable, 20_000),
];

fn class_of(kind: EventType) -> Class {
    use EventType::*;
    match kind {
        Create | Sleep | Wake | Snapshot | Fork | Archive | Retention => Class::Routine,
        Refusal | Health | Warning => Class::Provoked,
        Reboot | Rollback | Hold | Settings | Access | Failure | Orchestrator => Class::Notable,
        Approval => Class::Approval,
    }
}

/// Which entries to read. What is absent or empty does not narrow them.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// An entry passes if it has this id or this name.
    pub vm_id: Option<VmId>,
    pub vm_name: Option<FullName>,
    /// With this, entries about the host are left out too.
    pub namespaces: Option<Vec<Name>>,
    pub kinds: Vec<EventType>,
    pub by: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// With this the first `limit` entries after that id are read, and otherwise the last.
    pub after: Option<u64>,
    pub limit: u32,
}

pub struct TimelineTable<'a>(pub(super) &'a Connection);

impl TimelineTable<'_> {
    pub(super) fn add(&self, entry: &TimelineEntry) -> Result<()> {
        let mut insert = self.0.prepare_cached("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)")?;
        insert.execute(params![
            to_sql(entry.at.millis()),
            class_of(entry.kind) as u8,
            entry.kind.as_str(),
            entry.namespace.as_ref().map(Name::as_str),
            entry.vm.as_ref().map(Name::as_str),
            entry.vm_id.as_ref().map(VmId::as_str),
            entry.by.as_deref().map(|by| cut(by, LONGEST_REQUESTER)),
            cut(&entry.message, LONGEST_MESSAGE),
        ])?;
        Ok(())
    }

    pub(super) fn trim(&self) -> Result<()> {
        let mut delete = self.0.prepare_cached(
            "DELETE FROM events WHERE class = ?1
             AND id <= (SELECT id FROM events WHERE class = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)",
        )?;
        for (class, kept) in ENTRIES_KEPT {
            delete.execute(params![class as u8, kept])?;
        }
        Ok(())
    }

    /// The id and the time of the latest entry.
    pub fn latest(&self) -> Result<Option<(u64, Timestamp)>> {
        let latest = self.select(&Selection { limit: 1, ..Selection::default() })?.pop();
        Ok(latest.map(|entry| (entry.id, entry.at)))
    }

    /// Oldest first.
    pub fn select(&self, selection: &Selection) -> Result<Vec<TimelineEntry>> {
        let mut conditions = vec!["TRUE"];
        let mut values: Vec<Value> = Vec::new();
        let text = |text: &str| Value::Text(text.into());
        match (&selection.vm_id, &selection.vm_name) {
            (None, None) => {}
            (Some(id), None) => {
                conditions.push("vm_id = ?");
                values.push(text(id.as_str()));
            }
            (id, Some(name)) => {
                conditions.push("(vm_id = ? OR (namespace = ? AND vm = ?))");
                values.push(id.as_ref().map_or(Value::Null, |id| text(id.as_str())));
                values.extend([text(name.namespace.as_str()), text(name.name.as_str())]);
            }
        }
        if let Some(namespaces) = &selection.namespaces {
            conditions.push("namespace IN (SELECT value FROM json_each(?))");
            values.push(serde_json::to_string(namespaces)?.into());
        }
        if !selection.kinds.is_empty() {
            conditions.push("type IN (SELECT value FROM json_each(?))");
            values.push(serde_json::to_string(&selection.kinds)?.into());
        }
        if let Some(by) = &selection.by {
            conditions.push("by = ?");
            values.push(text(by));
        }
        let bounds = [
            ("at >= ?", selection.since.map(Timestamp::millis)),
            ("at <= ?", selection.until.map(Timestamp::millis)),
            ("id > ?", selection.after),
        ];
        for (condition, bound) in bounds {
            if let Some(bound) = bound {
                conditions.push(condition);
                values.push(to_sql(bound).into());
            }
        }
        values.push(selection.limit.into());

        let order = if selection.after.is_some() { "ASC" } else { "DESC" };
        let sql =
            format!("SELECT * FROM events WHERE {} ORDER BY id {order} LIMIT ?", conditions.join(" AND "));
        let mut statement = self.0.prepare_cached(&sql)?;
        let mut entries = Vec::new();
        for entry in statement.query_map(params_from_iter(values), read_entry)? {
            entries.extend(entry?);
        }
        entries.sort_by_key(|entry| entry.id);
        Ok(entries)
    }
}

/// Nothing for an entry of a type that only a later version knows.
fn read_entry(row: &Row) -> rusqlite::Result<Option<TimelineEntry>> {
    let Ok(kind) = row.get::<_, String>("type")?.parse() else { return Ok(None) };
    let text = |column: &str| row.get::<_, Option<String>>(column);
    Ok(Some(TimelineEntry {
        id: row.get::<_, i64>("id")? as u64,
        at: Timestamp::from_millis(row.get::<_, i64>("at")? as u64),
        vm: text("vm")?.and_then(|name| name.parse().ok()),
        namespace: text("namespace")?.and_then(|name| name.parse().ok()),
        vm_id: text("vm_id")?.as_deref().and_then(VmId::parse),
        kind,
        by: text("by")?,
        message: row.get("message")?,
    }))
}

fn cut(text: &str, most_bytes: usize) -> String {
    if text.len() <= most_bytes {
        return text.into();
    }
    format!("{}…", &text[..text.floor_char_boundary(most_bytes - '…'.len_utf8())])
}
