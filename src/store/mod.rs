//! Everything that Torpor keeps on disk.
//!
//! The catalog says what exists. The chunk store holds every snapshot durably. Warm files are a
//! cache of it, and artifacts are the base images and VMM binaries that snapshots need. The archive
//! holds all of these for some VMs, in a place that other hosts can reach.

mod actions;
pub mod archive;
mod artifacts;
mod catalog;
mod chunks;
mod deliveries;
mod machine;
mod records;
mod warm;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use actions::ActionRow;
pub use artifacts::{Artifact, Artifacts};
pub use catalog::{Catalog, Transaction};
pub use chunks::{
    BLOCK_BYTES, CHUNK_BYTES, Chunks, Closure, Ingest, Manifest, Part, Reader, Reclaim, Source, Tree,
};
pub use machine::{MachineSpec, Origin};
use parking_lot::Mutex;
pub use records::*;
pub use warm::{Lease, Warm};

use crate::host::files;
use crate::model::{Name, Result};

pub struct Store {
    pub catalog: Catalog,
    pub warm: Warm,
    pub artifacts: Artifacts,
    chunks_root: PathBuf,
    namespaces: Mutex<BTreeMap<Name, Arc<Chunks>>>,
}

impl Store {
    /// The caller holds the home's lock.
    pub fn open(home: &Path) -> Result<Self> {
        let chunks_root = home.join("store");
        let store = Self {
            catalog: Catalog::open(&home.join("catalog.db"), !files::entries(&chunks_root).is_empty())?,
            warm: Warm::open(&home.join("warm"))?,
            artifacts: Artifacts::open(&home.join("artifacts"))?,
            namespaces: Mutex::default(),
            chunks_root,
        };
        files::create_private_dir(&store.chunks_root)?;
        files::sync(home)?;
        Ok(store)
    }

    /// Namespaces share no chunks, so that one cannot learn what another holds from what a snapshot costs.
    pub fn chunks(&self, namespace: &Name) -> Result<Arc<Chunks>> {
        let mut namespaces = self.namespaces.lock();
        if let Some(chunks) = namespaces.get(namespace) {
            return Ok(chunks.clone());
        }
        let chunks = Arc::new(Chunks::open(&self.chunks_directory(namespace))?);
        files::sync(&self.chunks_root)?;
        namespaces.insert(namespace.clone(), chunks.clone());
        Ok(chunks)
    }

    pub fn chunks_directory(&self, namespace: &Name) -> PathBuf {
        self.chunks_root.join(namespace.as_str())
    }

    /// Those that have ever stored a snapshot.
    pub fn namespaces(&self) -> Vec<Name> {
        files::entries(&self.chunks_root).into_iter().filter_map(|(name, _)| name.parse().ok()).collect()
    }
}

impl From<rusqlite::Error> for crate::model::Error {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::{DatabaseCorrupt, DiskFull, NotADatabase};
        match error.sqlite_error_code() {
            Some(DiskFull) => Self::exhausted(error.to_string()),
            Some(DatabaseCorrupt | NotADatabase) => Self::damaged(error.to_string()),
            _ => Self::failed(error.to_string()),
        }
    }
}

/// Opens a SQLite file and brings its schema up to date.
fn open_database(path: &Path, synchronous: &str, schema: &[&str]) -> Result<rusqlite::Connection> {
    use rusqlite_migration::{M, Migrations};
    // SQLite maps its log's index, and on a filesystem with small blocks a full disk would then be a SIGBUS.
    if files::free_bytes(path.parent().unwrap_or(path))? < 128 << 10 {
        return Err(crate::model::Error::exhausted("the disk is full").hint("free a few megabytes of it"));
    }
    let mut connection = rusqlite::Connection::open(path)?;
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version as usize > schema.len() {
        let message =
            format!("its format is version {version}, and this Torpor reads up to {}", schema.len());
        return Err(crate::model::Error::conflict(message).safe("it was not changed").hint("upgrade Torpor"));
    }
    connection.execute_batch(&format!(
        "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = {synchronous};
         PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 1048576; PRAGMA foreign_keys = ON;"
    ))?;
    let migrations = Migrations::new(schema.iter().map(|step| M::up(step)).collect());
    migrations.to_latest(&mut connection).map_err(|error| crate::model::Error::failed(error.to_string()))?;
    Ok(connection)
}

#[cfg(test)]
mod released;
#[cfg(test)]
mod tests;
