//! The SQLite catalog. A commit here is the moment at which a change becomes true.

use std::path::Path;

use parking_lot::Mutex;
use rusqlite::{Connection, Params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{MeterRecord, SnapshotRecord, VmRecord, open_database};
use crate::model::{Context, Error, Restore, Result, SnapshotId, VmId};

/// One step for each version of the format. Released steps never change.
const SCHEMA: &[&str] = &["
    CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE vms (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE snapshots (
        id TEXT PRIMARY KEY,
        vm TEXT NOT NULL REFERENCES vms ON DELETE CASCADE,
        record TEXT NOT NULL
    );
    CREATE INDEX snapshots_by_vm ON snapshots (vm);
    CREATE TABLE deliveries (
        receiver TEXT NOT NULL,
        seq INTEGER NOT NULL,
        id TEXT NOT NULL,
        created INTEGER NOT NULL,
        due INTEGER NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (receiver, seq),
        UNIQUE (receiver, id)
    );
    CREATE INDEX deliveries_in_order ON deliveries (receiver, due, seq);
    CREATE TABLE archive_debts (vm TEXT PRIMARY KEY);
    CREATE TABLE meters (vm TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE restores (record TEXT NOT NULL);
    CREATE TABLE actions (
        id TEXT PRIMARY KEY,
        vm TEXT NOT NULL,
        open INTEGER NOT NULL,
        key TEXT,
        likeness TEXT,
        due INTEGER,
        record TEXT NOT NULL
    );
    CREATE INDEX open_actions ON actions (open) WHERE open;
    CREATE INDEX actions_by_vm ON actions (vm);
    CREATE UNIQUE INDEX actions_by_key ON actions (vm, key) WHERE key IS NOT NULL;
    CREATE INDEX actions_by_likeness ON actions (likeness);
    CREATE INDEX actions_by_due ON actions (due);
    CREATE TABLE audit (seq INTEGER PRIMARY KEY, line TEXT NOT NULL);
"];

const RESTORES_KEPT: u32 = 10_000;

pub struct Catalog {
    pub(super) connection: Mutex<Connection>,
}

pub struct Transaction<'a>(rusqlite::Transaction<'a>);

impl Catalog {
    /// With `has_snapshots`, an absent catalog is a loss to report: an empty one would have them collected.
    pub fn open(path: &Path, has_snapshots: bool) -> Result<Self> {
        if has_snapshots && !path.metadata().is_ok_and(|file| file.len() > 0) {
            return Err(Error::damaged(format!("the catalog {} is missing or empty", path.display()))
                .safe("the snapshots' data was left as it is")
                .hint("put the catalog back from a backup, or use another TORPOR_HOME"));
        }
        let connection = open_database(path, "FULL", SCHEMA).and_then(|connection| {
            // An action's exact command must leave the file when it leaves its row.
            Ok(connection.execute_batch("PRAGMA secure_delete = ON").map(|()| connection)?)
        });
        Ok(Self {
            connection: Mutex::new(connection.with_context(|| format!("cannot open {}", path.display()))?),
        })
    }

    /// Durable when it returns.
    pub fn commit<T>(&self, change: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        self.transact("FULL", change)
    }

    /// For history that a power cut may cost its last lines: it waits for no disk.
    pub fn commit_lazily<T>(&self, change: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        self.transact("NORMAL", change)
    }

    fn transact<T>(&self, synchronous: &str, change: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        let committed = tokio::task::block_in_place(|| -> Result<T> {
            let mut connection = self.connection.lock();
            connection.pragma_update(None, "synchronous", synchronous)?;
            let transaction = Transaction(connection.transaction()?);
            let result = change(&transaction)?;
            transaction.0.commit()?;
            Ok(result)
        });
        committed.context("cannot write the catalog")
    }

    pub fn setting<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.select("SELECT value FROM settings WHERE key = ?", [key])?.pop())
    }

    pub fn vms(&self) -> Result<Vec<VmRecord>> {
        self.select("SELECT record FROM vms", [])
    }

    /// Oldest first.
    pub fn snapshots(&self) -> Result<Vec<SnapshotRecord>> {
        self.select("SELECT record FROM snapshots ORDER BY rowid", [])
    }

    /// The VMs that were deleted here, and may still be in the archive.
    pub fn archive_debts(&self) -> Result<Vec<VmId>> {
        self.select("SELECT json_quote(vm) FROM archive_debts", [])
    }

    pub fn meters(&self) -> Result<Vec<MeterRecord>> {
        self.select("SELECT record FROM meters", [])
    }

    /// The latest, oldest first.
    pub fn restores(&self, limit: u32) -> Result<Vec<Restore>> {
        self.select(
            "SELECT record FROM restores WHERE rowid > (SELECT max(rowid) FROM restores) - ?",
            [limit],
        )
    }

    pub(super) fn select<T: DeserializeOwned>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        let selected = tokio::task::block_in_place(|| -> Result<Vec<T>> {
            let connection = self.connection.lock();
            let mut statement = connection.prepare_cached(sql)?;
            let rows = statement.query_map(params, |row| row.get::<_, String>(0))?;
            rows.map(|json| Ok(serde_json::from_str(&json?)?)).collect()
        });
        selected.context("cannot read the catalog")
    }
}

impl Transaction<'_> {
    pub fn put_setting(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", [key, &serde_json::to_string(value)?])
    }

    pub fn put_vm(&self, vm: &VmRecord) -> Result<()> {
        let sql = "INSERT INTO vms VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2";
        self.execute(sql, [vm.id.as_str(), &serde_json::to_string(vm)?])
    }

    /// Its snapshots go with it.
    pub fn delete_vm(&self, id: &VmId) -> Result<()> {
        self.execute("DELETE FROM vms WHERE id = ?", [id.as_str()])
    }

    pub fn set_archive_debt(&self, vm: &VmId, is_owed: bool) -> Result<()> {
        match is_owed {
            true => self.execute("INSERT OR IGNORE INTO archive_debts VALUES (?)", [vm.as_str()]),
            false => self.execute("DELETE FROM archive_debts WHERE vm = ?", [vm.as_str()]),
        }
    }

    pub fn put_snapshot(&self, snapshot: &SnapshotRecord) -> Result<()> {
        let sql = "INSERT INTO snapshots VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET record = ?3";
        self.execute(sql, [snapshot.id.as_str(), snapshot.vm.as_str(), &serde_json::to_string(snapshot)?])
    }

    pub fn delete_snapshot(&self, id: &SnapshotId) -> Result<()> {
        self.execute("DELETE FROM snapshots WHERE id = ?", [id.as_str()])
    }

    /// A meter outlasts its VM until it is set to `None`, so that what it counted is never lost.
    pub fn set_meter(&self, vm: &VmId, meter: Option<&MeterRecord>) -> Result<()> {
        match meter.map(serde_json::to_string).transpose()? {
            Some(meter) => self.execute("INSERT OR REPLACE INTO meters VALUES (?, ?)", [vm.as_str(), &meter]),
            None => self.execute("DELETE FROM meters WHERE vm = ?", [vm.as_str()]),
        }
    }

    pub fn add_restore(&self, restore: &Restore) -> Result<()> {
        self.execute("INSERT INTO restores VALUES (?)", [serde_json::to_string(restore)?])?;
        self.execute("DELETE FROM restores WHERE rowid <= last_insert_rowid() - ?", [RESTORES_KEPT])
    }

    pub(super) fn execute(&self, sql: &str, params: impl Params) -> Result<()> {
        self.0.prepare_cached(sql)?.execute(params)?;
        Ok(())
    }
}
