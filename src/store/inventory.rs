//! The inventory: the store's own description of itself, from which a catalog can be rebuilt.
//!
//! It is a second database beside the snapshots, with a copy of the catalog's VMs, snapshots, settings
//! and archive debts. It follows each durable commit of the catalog, deletions included. What it lacks
//! was therefore deleted, and it needs no tombstones to keep a purged VM from coming back.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rusqlite::Connection;

use super::generation::Generation;
use super::reserve::{Purpose, Reserve};
use super::tables::{self, RowKey};
use super::{database, schema};
use crate::host::files;
use crate::model::{Context, Error, ErrorKind, Result};

pub struct Inventory {
    home: PathBuf,
    connection: Connection,
    backlog: Backlog,
}

/// What the catalog has changed and the inventory has not copied yet.
#[derive(Default)]
struct Backlog {
    /// Which rows changed is not known, so all must be compared.
    is_everything: bool,
    /// In the order of their first change, which keeps a VM's snapshots in theirs.
    rows: Vec<RowKey>,
    listed: HashSet<RowKey>,
}

impl Inventory {
    /// Unless it `is_up_to_date`, the next `catch_up` compares it with the whole catalog.
    pub fn open(home: &Path, is_up_to_date: bool) -> Result<Self> {
        let backlog = Backlog { is_everything: !is_up_to_date, ..Backlog::default() };
        Ok(Self { home: home.into(), connection: connect(home)?, backlog })
    }

    pub fn note_changes(&mut self, rows: Vec<RowKey>) {
        for row in rows {
            if !self.backlog.is_everything && self.backlog.listed.insert(row.clone()) {
                self.backlog.rows.push(row);
            }
        }
    }

    pub fn has_backlog(&self) -> bool {
        self.backlog.is_everything || !self.backlog.rows.is_empty()
    }

    /// Copies what has changed. All that `catalog` holds must be durable.
    ///
    /// After a failure the backlog is kept for the next call.
    pub fn catch_up(&mut self, catalog: &Connection, reserve: &Reserve, purpose: Purpose) -> Result<()> {
        let generation =
            Generation::read(catalog)?.ok_or_else(|| Error::damaged("the catalog has no generation"))?;
        let copied = reserve.with_room(purpose, || match self.copy(catalog, &generation) {
            // Either database may be the damaged one, and the only sound copy must not be the one to go.
            Err(error) if error.kind == ErrorKind::Damaged && database::check_integrity(catalog).is_ok() => {
                tracing::warn!("rebuilding the store's inventory from the catalog: {error}");
                self.start_afresh()?;
                self.copy(catalog, &generation)
            }
            copied => copied,
        });
        let noted = reserve.with_room(purpose, || generation.write_file(&self.home));
        copied.and(noted).context("cannot update the store's inventory")
    }

    fn copy(&mut self, catalog: &Connection, generation: &Generation) -> Result<()> {
        // One read transaction for all, or SQLite would lock and unlock the catalog for each row.
        let catalog = catalog.unchecked_transaction()?;
        let transaction = self.connection.transaction()?;
        if self.backlog.is_everything {
            tables::copy_all(&catalog, &transaction)?;
        } else {
            self.backlog.rows.iter().try_for_each(|row| tables::copy_row(&catalog, &transaction, row))?;
        }
        generation.write(&transaction)?;
        transaction.commit()?;
        self.backlog = Backlog::default();
        Ok(())
    }

    fn start_afresh(&mut self) -> Result<()> {
        self.backlog.is_everything = true;
        // Closing a database deletes its log by name, so the old one is closed before the new one exists.
        // Until that opens, this stand-in has no tables, and every copy fails.
        self.connection = Connection::open_in_memory()?;
        database::remove(&schema::inventory_path(&self.home))?;
        self.connection = connect(&self.home)?;
        Ok(())
    }

    pub fn checkpoint(&self) -> Result<()> {
        database::checkpoint(&self.connection)
    }
}

fn connect(home: &Path) -> Result<Connection> {
    let path = schema::inventory_path(home);
    let is_new = !database::has_content(&path)?;
    files::create_private_dir(&schema::inventory_directory(home))?;
    let connection = database::open(&path, "FULL", schema::INVENTORY)
        .with_context(|| format!("cannot open {}", path.display()))?;
    connection.execute_batch("PRAGMA secure_delete = ON")?;
    if is_new {
        files::sync(&schema::store_directory(home))?;
    }
    Ok(connection)
}
