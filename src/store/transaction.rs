//! The changes of one commit to the catalog.
//!
//! They are gathered first and written afterwards, so that a write to a full disk can be tried again.

use std::cell::{Cell, RefCell};

use rusqlite::{Connection, Params};
use serde::Serialize;
use serde_json::to_string;

use super::reserve::Purpose;
use super::tables::{RowKey, Table};
use super::{ActionRow, MeterRecord, SnapshotRecord, VmRow};
use crate::model::{ActionId, Delivery, Name, Restore, Result, SnapshotId, Timestamp, VmId};

const RESTORES_KEPT: u32 = 10_000;
/// A receiver's oldest message is dropped once this many later ones have been queued.
pub(super) const DELIVERIES_KEPT: u32 = 10_000;

type Statement = Box<dyn Fn(&Connection) -> rusqlite::Result<usize>>;

#[derive(Default)]
pub struct Transaction {
    statements: RefCell<Vec<Statement>>,
    /// The changed rows that the inventory has a copy of.
    changed: RefCell<Vec<RowKey>>,
    frees_space: Cell<bool>,
}

impl Transaction {
    pub fn put_setting(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.touch(Table::Settings, key);
        self.add("INSERT OR REPLACE INTO settings VALUES (?, ?)", [key.to_owned(), to_string(value)?])
    }

    pub fn delete_setting(&self, key: &str) -> Result<()> {
        self.touch(Table::Settings, key);
        self.add("DELETE FROM settings WHERE key = ?", [key.to_owned()])
    }

    pub fn put_vm(&self, vm: &VmRow) -> Result<()> {
        self.touch(Table::Vms, vm.id.as_str());
        let sql = "INSERT INTO vms VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2";
        self.add(sql, [vm.id.to_string(), to_string(vm)?])
    }

    /// The VM's snapshots are deleted with it.
    pub fn delete_vm(&self, id: &VmId) -> Result<()> {
        self.touch(Table::Vms, id.as_str());
        self.frees_space.set(true);
        self.add("DELETE FROM vms WHERE id = ?", [id.to_string()])
    }

    pub fn set_archive_debt(&self, vm: &VmId, is_owed: bool) -> Result<()> {
        self.touch(Table::ArchiveDebts, vm.as_str());
        if is_owed {
            self.add("INSERT OR IGNORE INTO archive_debts VALUES (?)", [vm.to_string()])
        } else {
            self.add("DELETE FROM archive_debts WHERE vm = ?", [vm.to_string()])
        }
    }

    pub fn put_snapshot(&self, snapshot: &SnapshotRecord) -> Result<()> {
        self.touch(Table::Snapshots, snapshot.id.as_str());
        let sql = "INSERT INTO snapshots VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET record = ?3";
        self.add(sql, [snapshot.id.to_string(), snapshot.vm.to_string(), to_string(snapshot)?])
    }

    pub fn delete_snapshot(&self, id: &SnapshotId) -> Result<()> {
        self.touch(Table::Snapshots, id.as_str());
        self.frees_space.set(true);
        self.add("DELETE FROM snapshots WHERE id = ?", [id.to_string()])
    }

    /// A meter outlasts its VM until it is set to `None`, so that what it counted is never lost.
    pub fn set_meter(&self, vm: &VmId, meter: Option<&MeterRecord>) -> Result<()> {
        match meter {
            Some(meter) => {
                self.add("INSERT OR REPLACE INTO meters VALUES (?, ?)", [vm.to_string(), to_string(meter)?])
            }
            None => self.add("DELETE FROM meters WHERE vm = ?", [vm.to_string()]),
        }
    }

    pub fn add_restore(&self, restore: &Restore) -> Result<()> {
        self.add("INSERT INTO restores VALUES (?)", [to_string(restore)?])?;
        self.add("DELETE FROM restores WHERE rowid <= last_insert_rowid() - ?", [RESTORES_KEPT])
    }

    pub fn put_action(&self, row: &ActionRow, record: &impl Serialize) -> Result<()> {
        let sql = "INSERT INTO actions VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
            ON CONFLICT (id) DO UPDATE SET open = ?3, key = ?4, likeness = ?5, due = ?6, record = ?7";
        let key = row.key.map(String::from);
        let likeness = row.likeness.map(String::from);
        let due = row.due.map(super::records::millis);
        self.add(
            sql,
            (row.id.to_string(), row.vm.to_string(), row.open, key, likeness, due, to_string(record)?),
        )
    }

    pub fn delete_action(&self, id: &ActionId) -> Result<()> {
        self.add("DELETE FROM actions WHERE id = ?", [id.to_string()])
    }

    pub fn delete_actions_of(&self, vm: &VmId) -> Result<()> {
        self.add("DELETE FROM actions WHERE vm = ?", [vm.to_string()])
    }

    pub fn add_audit_line(&self, seq: u64, line: &str) -> Result<()> {
        self.add("INSERT INTO audit VALUES (?, ?)", (i64::try_from(seq).unwrap_or(i64::MAX), line.to_owned()))
    }

    pub fn delete_audit_lines_through(&self, seq: u64) -> Result<()> {
        self.frees_space.set(true);
        self.add("DELETE FROM audit WHERE seq <= ?", [i64::try_from(seq).unwrap_or(i64::MAX)])
    }

    /// Puts a message at the end of a receiver's queue, unless one with its id is still queued.
    pub fn add_delivery(&self, receiver: &Name, delivery: &Delivery) -> Result<()> {
        self.add(
            "INSERT OR IGNORE INTO deliveries
            SELECT ?1, coalesce(max(seq), 0) + 1, ?2, ?3, 0, ?4 FROM deliveries WHERE receiver = ?1",
            (
                receiver.to_string(),
                delivery.id.clone(),
                delivery.created_at.millis() as i64,
                to_string(delivery)?,
            ),
        )?;
        self.add(
            "DELETE FROM deliveries
            WHERE receiver = ?1 AND seq <= (SELECT max(seq) FROM deliveries WHERE receiver = ?1) - ?2",
            (receiver.to_string(), DELIVERIES_KEPT),
        )
    }

    pub fn postpone_delivery(&self, receiver: &Name, delivery: &Delivery) -> Result<()> {
        self.add(
            "UPDATE deliveries SET due = ?, record = ? WHERE receiver = ? AND id = ?",
            (delivery.due.millis() as i64, to_string(delivery)?, receiver.to_string(), delivery.id.clone()),
        )
    }

    pub fn delete_delivery(&self, receiver: &Name, id: &str) -> Result<()> {
        self.add(
            "DELETE FROM deliveries WHERE receiver = ? AND id = ?",
            [receiver.to_string(), id.to_owned()],
        )
    }

    pub fn delete_deliveries_before(&self, time: Timestamp) -> Result<()> {
        self.add("DELETE FROM deliveries WHERE created < ?", [time.millis() as i64])
    }

    fn add(&self, sql: &'static str, params: impl Params + Clone + 'static) -> Result<()> {
        let statement = move |catalog: &Connection| catalog.prepare_cached(sql)?.execute(params.clone());
        self.statements.borrow_mut().push(Box::new(statement));
        Ok(())
    }

    fn touch(&self, table: Table, key: &str) {
        self.changed.borrow_mut().push(RowKey { table, key: key.to_owned() });
    }

    /// Runs the statements. The caller begins and commits SQLite's transaction.
    pub(super) fn write(&self, catalog: &Connection) -> Result<()> {
        for statement in self.statements.borrow().iter() {
            statement(catalog)?;
        }
        Ok(())
    }

    pub(super) fn purpose(&self) -> Purpose {
        if self.frees_space.get() { Purpose::Cleanup } else { Purpose::Routine }
    }

    pub(super) fn into_changed_rows(self) -> Vec<RowKey> {
        self.changed.into_inner()
    }
}
