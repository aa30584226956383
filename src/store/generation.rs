//! The generation: a counter in the catalog that rises with every change.
//!
//! It is copied out of the catalog only after the commit that raised it is durable. So no crash can
//! leave a copy that is higher than the catalog's own, and a higher copy proves that the catalog is old.

use std::os::unix::fs::FileExt;
use std::path::Path;

use rusqlite::{Connection, OptionalExtension};

use super::{database, schema};
use crate::host;
use crate::model::{Context, Result};

#[derive(Debug, Clone, PartialEq)]
pub struct Generation {
    /// A random id, which tells this store's catalog from that of another home.
    pub store: String,
    pub number: i64,
}

impl Generation {
    pub fn first() -> Self {
        Self { store: format!("{:016x}", u64::from_le_bytes(host::random())), number: 1 }
    }

    /// Whether a database at this generation has every change up to `other`.
    pub fn includes(&self, other: &Self) -> bool {
        self.store == other.store && self.number >= other.number
    }

    /// A catalog that only an earlier release has opened has none.
    pub fn read(database: &Connection) -> Result<Option<Self>> {
        if !database.prepare_cached("SELECT 1 FROM sqlite_schema WHERE name = 'generation'")?.exists([])? {
            return Ok(None);
        }
        let mut select = database.prepare_cached("SELECT store, number FROM generation")?;
        Ok(select.query_row([], |row| Ok(Self { store: row.get(0)?, number: row.get(1)? })).optional()?)
    }

    pub fn write(&self, database: &Connection) -> Result<()> {
        let mut put =
            database.prepare_cached("REPLACE INTO generation (rowid, store, number) VALUES (1, ?, ?)")?;
        put.execute((&self.store, self.number))?;
        Ok(())
    }

    /// Starts a catalog counting from this generation.
    ///
    /// Triggers count each changed row, so that the changes of an earlier release, which knows nothing
    /// of the generation, count too. The format's version stays the same, so that release can still open it.
    pub fn install(&self, catalog: &Connection) -> Result<()> {
        catalog.execute_batch(
            "CREATE TABLE IF NOT EXISTS generation (store TEXT NOT NULL, number INTEGER NOT NULL)",
        )?;
        for table in schema::COPIED_TABLES {
            for event in ["insert", "update", "delete"] {
                catalog.execute_batch(&format!(
                    "CREATE TRIGGER IF NOT EXISTS count_{event}_{table} AFTER {event} ON {table}
                     BEGIN UPDATE generation SET number = number + 1; END"
                ))?;
            }
        }
        self.write(catalog)
    }

    pub fn advance(catalog: &Connection) -> Result<()> {
        catalog.prepare_cached("UPDATE generation SET number = number + 1")?.execute([])?;
        Ok(())
    }

    /// The copy in a file of its own, which still shows an old catalog when the inventory is lost.
    pub fn read_file(home: &Path) -> Result<Option<Self>> {
        let path = schema::generation_path(home);
        if !database::has_content(&path)? {
            return Ok(None);
        }
        let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let parse = |line: &str| {
            let (store, number) = line.split_once(' ')?;
            Some(Self { store: store.into(), number: number.parse().ok()? })
        };
        Ok(String::from_utf8_lossy(&bytes).lines().next().and_then(parse))
    }

    /// The line has a fixed length and is written in place, so it needs no room on a full disk.
    /// It is not synced, because a copy that lags does no harm.
    pub fn write_file(&self, home: &Path) -> Result<()> {
        let path = schema::generation_path(home);
        let line = format!("{} {:020}\n", self.store, self.number);
        let file = std::fs::File::options().write(true).create(true).truncate(false).open(&path);
        file.and_then(|file| file.write_all_at(line.as_bytes(), 0))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
