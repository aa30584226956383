//! Where each object is. The index can be rebuilt from the packs, so its commits wait for no disk.
//!
//! An object that is missing or fails its checksum is flagged, never forgotten: the file may come
//! back, and until then the next snapshot that holds the same content writes it again. A failure
//! to look, such as a refused permission or a lack of descriptors, is an error and flags nothing.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rusqlite::{Connection, OpenFlags, OptionalExtension, Row, params};

use super::pack::{self, Location, PackId, PackWriter};
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::files;
use crate::model::{Context, ErrorKind, Result};
use crate::store::database;
use crate::store::reserve::{Purpose, Reserve};

const SCHEMA: &[&str] = &["
    CREATE TABLE packs (id INTEGER PRIMARY KEY, bytes INTEGER NOT NULL);
    CREATE TABLE objects (
        digest BLOB PRIMARY KEY,
        pack INTEGER NOT NULL,
        offset INTEGER NOT NULL,
        length INTEGER NOT NULL,
        damaged INTEGER NOT NULL DEFAULT 0
    ) WITHOUT ROWID;
    CREATE INDEX objects_by_pack ON objects (pack, offset);
    CREATE INDEX damaged_objects ON objects (damaged) WHERE damaged;
"];

pub struct Index {
    connection: Connection,
    pub packs_directory: PathBuf,
    pub reserve: Arc<Reserve>,
}

#[derive(Debug, Clone, Copy)]
pub struct Pack {
    pub id: PackId,
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Object {
    pub digest: Digest,
    pub location: Location,
    pub damaged: bool,
}

/// Whether a new pack's records take over from objects that are already known.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Replace {
    Damaged,
    All,
}

impl Index {
    pub fn open(directory: &Path, reserve: Arc<Reserve>) -> Result<Self> {
        let packs_directory = directory.join("packs");
        files::create_private_dir(&packs_directory)?;
        files::sync(directory)?;
        let path = directory.join("index.db");
        let connection = match database::open(&path, "NORMAL", SCHEMA) {
            Err(error) if error.kind == ErrorKind::Damaged => {
                tracing::warn!("rebuilding {} from the packs: {error}", path.display());
                database::remove(&path)?;
                database::open(&path, "NORMAL", SCHEMA)
            }
            opened => opened,
        };
        let connection = connection.with_context(|| format!("cannot open {}", path.display()))?;
        for (name, path) in files::entries(&packs_directory) {
            if name.starts_with(pack::PARTIAL_PREFIX) {
                files::discard(&path);
            }
        }
        let mut index = Self { connection, packs_directory, reserve };
        index.reconcile()?;
        Ok(index)
    }

    /// For a process other than the orchestrator. It changes nothing, and flags no damage.
    pub fn open_to_read(directory: &Path) -> Result<Self> {
        let connection =
            Connection::open_with_flags(directory.join("index.db"), OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        Ok(Self { connection, packs_directory: directory.join("packs"), reserve: Arc::new(Reserve::none()) })
    }

    fn is_read_only(&self) -> bool {
        self.connection.is_readonly("main").unwrap_or(true)
    }

    /// Flags what is in packs that are missing or cut short, and takes in packs that it does not know.
    pub fn reconcile(&mut self) -> Result<()> {
        if self.is_read_only() {
            return Ok(());
        }
        let mut on_disk = pack::sizes(&self.packs_directory)?;
        for pack in self.packs()? {
            let bytes = on_disk.remove(&pack.id).unwrap_or(0);
            if bytes < pack.bytes {
                let sql =
                    "UPDATE objects SET damaged = 1 WHERE pack = ? AND offset + length > ? AND NOT damaged";
                self.connection.execute(sql, [pack.id, bytes as i64])?;
            }
        }
        for (id, bytes) in on_disk {
            match pack::scan(&pack::path(&self.packs_directory, id), id) {
                Ok(records) => self.insert(Pack { id, bytes }, &records, Replace::Damaged)?,
                Err(error) if error.kind == ErrorKind::Damaged => tracing::warn!("{error}"),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Names a synced pack and lists its records. The caller syncs the directory.
    pub fn add(&mut self, writer: PackWriter, replace: Replace) -> Result<()> {
        let pack = Pack { id: writer.id, bytes: writer.bytes };
        let records = writer.publish(&self.packs_directory)?;
        failpoint("pack.named")?;
        self.insert(pack, &records, replace)
    }

    fn insert(&mut self, pack: Pack, records: &[(Digest, Location)], replace: Replace) -> Result<()> {
        self.write(Purpose::Compaction, |transaction| {
            transaction.execute("INSERT INTO packs VALUES (?, ?)", [pack.id, pack.bytes as i64])?;
            let mut upsert = transaction.prepare_cached(
                "INSERT INTO objects VALUES (?1, ?2, ?3, ?4, 0)
             ON CONFLICT DO UPDATE SET pack = ?2, offset = ?3, length = ?4, damaged = 0 WHERE damaged OR ?5",
            )?;
            for (digest, at) in records {
                upsert.execute(params![digest.0, at.pack, at.offset, at.length, replace == Replace::All])?;
            }
            Ok(())
        })
    }

    /// Runs `change` in a transaction, with room from the reserve if the disk is full.
    fn write(&self, purpose: Purpose, change: impl Fn(&Connection) -> Result<()>) -> Result<()> {
        self.reserve.with_room(purpose, || {
            let transaction = self.connection.unchecked_transaction()?;
            change(&transaction)?;
            Ok(transaction.commit()?)
        })
    }

    pub fn find(&self, digests: &[Digest]) -> Result<Vec<Option<Object>>> {
        // One read transaction for all, or SQLite would lock and unlock the file for each.
        let transaction = self.connection.unchecked_transaction()?;
        let mut select = transaction.prepare_cached("SELECT * FROM objects WHERE digest = ?")?;
        digests.iter().map(|digest| Ok(select.query_row([digest.0], object).optional()?)).collect()
    }

    /// The next few thousand objects in the order of their digests, so that a sweep holds the lock briefly.
    pub fn page_after(&self, last: Option<Digest>) -> Result<Vec<Object>> {
        let sql = "SELECT * FROM objects WHERE digest > ? ORDER BY digest LIMIT 4096";
        let after: &[u8] = last.as_ref().map_or(&[], |digest| &digest.0);
        Ok(self
            .connection
            .prepare_cached(sql)?
            .query_map([after], object)?
            .collect::<rusqlite::Result<_>>()?)
    }

    /// In the order in which they were written, which is the order in which a restore reads them.
    pub fn objects_in(&self, pack: PackId) -> Result<Vec<Object>> {
        let mut select =
            self.connection.prepare_cached("SELECT * FROM objects WHERE pack = ? ORDER BY offset")?;
        Ok(select.query_map([pack], object)?.collect::<rusqlite::Result<_>>()?)
    }

    pub fn has_damage(&self) -> Result<bool> {
        Ok(self.connection.prepare_cached("SELECT 1 FROM objects WHERE damaged")?.exists([])?)
    }

    /// Does nothing if the object has moved since it was looked up.
    pub fn set_damaged(&self, object: &Object, damaged: bool) -> Result<()> {
        if self.is_read_only() {
            return Ok(());
        }
        let sql = "UPDATE objects SET damaged = ? WHERE digest = ? AND pack = ?";
        self.connection.execute(sql, params![damaged, object.digest.0, object.location.pack])?;
        Ok(())
    }

    pub fn forget(&mut self, objects: &[Object]) -> Result<()> {
        self.write(Purpose::Cleanup, |transaction| {
            let mut delete = transaction.prepare_cached("DELETE FROM objects WHERE digest = ?")?;
            for object in objects {
                delete.execute([object.digest.0])?;
            }
            Ok(())
        })
    }

    pub fn packs(&self) -> Result<Vec<Pack>> {
        let mut select = self.connection.prepare_cached("SELECT id, bytes FROM packs")?;
        let packs =
            select.query_map([], |row| Ok(Pack { id: row.get(0)?, bytes: row.get::<_, i64>(1)? as u64 }))?;
        Ok(packs.collect::<rusqlite::Result<_>>()?)
    }

    /// Deletes a pack that no object is in any more.
    pub fn remove_pack(&self, pack: PackId) -> Result<()> {
        self.write(Purpose::Cleanup, |transaction| {
            transaction.execute("DELETE FROM packs WHERE id = ?", [pack])?;
            Ok(())
        })?;
        failpoint("pack.unlisted")?;
        files::remove(&pack::path(&self.packs_directory, pack))
    }

    /// Gives the space of the write-ahead log back.
    pub fn checkpoint(&self) -> Result<()> {
        self.reserve.with_room(Purpose::Cleanup, || database::checkpoint(&self.connection))
    }
}

fn object(row: &Row) -> rusqlite::Result<Object> {
    let location = Location { pack: row.get(1)?, offset: row.get(2)?, length: row.get(3)? };
    Ok(Object { digest: Digest(row.get(0)?), location, damaged: row.get(4)? })
}
