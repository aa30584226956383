//! The home's history: its timeline and the measurements behind its graphs.
//!
//! It has a file of its own, so that its many small writes never hold up the catalog, and losing it loses
//! no VM. Every table has a limit, and a benchmark checks the size that they add up to.

mod graphs;
#[cfg(test)]
mod tests;
mod timeline;

use std::path::Path;

pub use graphs::{GraphTables, Measurement};
use rusqlite::{Connection, OptionalExtension};
pub use timeline::{Selection, TimelineTable};

use super::database;
use crate::host::files;

use crate::model::{ErrorKind, Restore, Result, TimelineEntry, Timestamp};

pub const HISTORY_FILE: &str = "history.db";
/// The tables are trimmed after this many new rows.
const TRIM_EVERY: usize = 1000;

const SCHEMA: &[&str] = &["
    CREATE TABLE events (
        id INTEGER PRIMARY KEY AUTOINCREMENT, at INTEGER NOT NULL, class INTEGER NOT NULL, type TEXT NOT NULL,
        namespace TEXT, vm TEXT, vm_id TEXT, by TEXT, message TEXT NOT NULL
    );
    CREATE INDEX events_by_class ON events (class);
    CREATE INDEX events_by_vm_id ON events (vm_id);
    CREATE INDEX events_by_vm ON events (vm);
    CREATE TABLE points (
        resolution INTEGER, vm_id TEXT, at INTEGER, samples INTEGER, cpu REAL, memory INTEGER, released INTEGER,
        guest_memory INTEGER, guest_disk INTEGER, received REAL, sent REAL,
        PRIMARY KEY (resolution, at, vm_id)
    ) WITHOUT ROWID;
    CREATE TABLE wakes (
        resolution INTEGER, at INTEGER, namespace TEXT, temperature TEXT, latency REAL, record TEXT,
        UNIQUE (resolution, at, namespace, temperature)
    );
    CREATE TABLE serving (since INTEGER NOT NULL);
"];

pub struct HistoryFile {
    connection: Connection,
    rows_since_trim: usize,
}

/// What is written in one transaction.
#[derive(Default)]
pub struct Batch {
    /// Their ids are given as they are written.
    pub entries: Vec<TimelineEntry>,
    pub measurements: Vec<Measurement>,
    pub wakes: Vec<Restore>,
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.entries.len() + self.measurements.len() + self.wakes.len()
    }
}

impl HistoryFile {
    /// A damaged file is put aside, and a new one is begun.
    pub fn open(home: &Path) -> Result<Self> {
        let path = home.join(HISTORY_FILE);
        let connection = match database::open(&path, "NORMAL", SCHEMA) {
            Err(error) if error.kind == ErrorKind::Damaged => {
                tracing::warn!("{HISTORY_FILE} is damaged, so the history starts afresh: {error}");
                files::rename(&path, &path.with_extension("damaged"))?;
                database::remove(&path)?;
                database::open(&path, "NORMAL", SCHEMA)?
            }
            opened => opened?,
        };
        Ok(Self { connection, rows_since_trim: TRIM_EVERY })
    }

    pub fn in_memory() -> Result<Self> {
        Ok(Self { connection: database::open_in_memory(SCHEMA)?, rows_since_trim: 0 })
    }

    pub fn timeline(&self) -> TimelineTable<'_> {
        TimelineTable(&self.connection)
    }

    pub fn graphs(&self) -> GraphTables<'_> {
        GraphTables(&self.connection)
    }

    pub fn write(&mut self, batch: &Batch, now: Timestamp) -> Result<()> {
        self.rows_since_trim += batch.rows();
        let transaction = self.connection.transaction()?;
        let (timeline, graphs) = (TimelineTable(&transaction), GraphTables(&transaction));
        batch.entries.iter().try_for_each(|entry| timeline.add(entry))?;
        batch.measurements.iter().try_for_each(|measurement| graphs.add(measurement))?;
        batch.wakes.iter().try_for_each(|wake| graphs.add_wake(wake))?;
        if self.rows_since_trim >= TRIM_EVERY {
            timeline.trim()?;
            graphs.trim(now)?;
            self.rows_since_trim = 0;
        }
        Ok(transaction.commit()?)
    }

    /// Notes that an orchestrator serves the home, until `end_serving`.
    pub fn begin_serving(&self, now: Timestamp) -> Result<()> {
        self.connection
            .execute("INSERT OR REPLACE INTO serving (rowid, since) VALUES (1, ?)", [to_sql(now.millis())])?;
        Ok(())
    }

    /// When the last orchestrator began to serve, if it never noted its end. Only the first call tells.
    pub fn take_unclean_stop(&self) -> Result<Option<Timestamp>> {
        let since: Option<i64> = self
            .connection
            .query_row("DELETE FROM serving RETURNING since", [], |row| row.get(0))
            .optional()?;
        Ok(since.map(|since| Timestamp::from_millis(since as u64)))
    }

    pub fn end_serving(&self) -> Result<()> {
        self.connection.execute("DELETE FROM serving", [])?;
        database::checkpoint(&self.connection)
    }
}

/// SQLite's integers are signed, and a guest can report any figure.
fn to_sql(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
