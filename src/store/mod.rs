//! Everything that Torpor keeps on disk.
//!
//! The catalog says what exists, and the inventory is a copy from which it can be rebuilt. The chunk
//! store holds every snapshot durably. Warm files and prefetch files are caches of the chunk store, and
//! artifacts are the base images and VMM binaries that snapshots need. The archive holds snapshots and
//! artifacts for some VMs, in a place that other hosts can reach.

pub mod archive;
mod artifacts;
mod catalog;
mod chunks;
mod database;
mod generation;
mod health;
pub mod history;
mod inventory;
mod machine;
mod prefetch;
mod records;
mod repair;
mod reserve;
mod schema;
mod tables;
mod transaction;
mod warm;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use artifacts::{Artifact, Artifacts};
pub use catalog::Catalog;
pub use chunks::{
    BLOCK_BYTES, CHUNK_BYTES, Chunks, Closure, Ingest, Manifest, Part, Reader, Reclaim, Source, Tree,
};
pub use health::examine_catalog;
pub use machine::{MachineSpec, MountedImage, Origin};
use parking_lot::Mutex;
pub use prefetch::{PAGES_PER_CHUNK, PrefetchCache, PrefetchFile};
pub use records::*;
pub use repair::{CLOCK_SETTING, RepairReport, TOKENS_SETTING, plan_repair, repair};
use reserve::Purpose;
pub use reserve::Reserve;
pub use schema::REPAIRED_SETTING;
pub use transaction::Transaction;
pub use warm::{Lease, Stamp, Warm};

use crate::host::files;
use crate::model::units::MIB;
use crate::model::{Context, Name, Result};

/// Enough to compact the largest pack, and still to commit afterwards.
const RESERVE_BYTES: u64 = 80 * MIB;

pub struct Store {
    pub catalog: Catalog,
    pub warm: Warm,
    pub prefetch: PrefetchCache,
    pub artifacts: Artifacts,
    reserve: Arc<Reserve>,
    chunks_root: PathBuf,
    namespaces: Mutex<BTreeMap<Name, Arc<Chunks>>>,
}

impl Store {
    /// Opens or creates a home's store. The caller holds the home's lock.
    pub fn open(home: &Path) -> Result<Self> {
        let reserve = Arc::new(reserve_of(home)?);
        reserve.with_room(Purpose::Cleanup, || {
            let store = Self {
                catalog: Catalog::open(home, reserve.clone())?,
                warm: Warm::open(&home.join("warm"))?,
                prefetch: PrefetchCache::new(home.join("prefetch")),
                artifacts: Artifacts::open(&home.join("artifacts"))?,
                reserve: reserve.clone(),
                chunks_root: schema::store_directory(home),
                namespaces: Mutex::default(),
            };
            files::sync(home)?;
            Ok(store)
        })
    }

    /// Fails if the catalog is behind the store. Its records may then be listed but must not be acted
    /// on, and every commit fails with the same error. The answer never changes while the store is open.
    pub fn health(&self) -> Result<()> {
        self.catalog.health()
    }

    /// Call it after an orchestrator's last commit. It makes `catalog.db` whole without its log, and
    /// spares the next start a full check.
    pub fn close(&self) {
        self.catalog.close().unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// Namespaces share no chunks, so that one cannot learn what another holds from what a snapshot costs.
    pub fn chunks(&self, namespace: &Name) -> Result<Arc<Chunks>> {
        let mut namespaces = self.namespaces.lock();
        if let Some(chunks) = namespaces.get(namespace) {
            return Ok(chunks.clone());
        }
        let open = || Chunks::open(&self.chunks_directory(namespace), self.reserve.clone());
        let chunks = Arc::new(self.reserve.with_room(Purpose::Cleanup, open)?);
        files::sync(&self.chunks_root)?;
        namespaces.insert(namespace.clone(), chunks.clone());
        Ok(chunks)
    }

    pub fn chunks_directory(&self, namespace: &Name) -> PathBuf {
        self.chunks_root.join(namespace.as_str())
    }

    /// The namespaces that have ever stored a snapshot.
    pub fn namespaces(&self) -> Vec<Name> {
        files::entries(&self.chunks_root).into_iter().filter_map(|(name, _)| name.parse().ok()).collect()
    }
}

/// The room that the store keeps for freeing more. A small filesystem gives up an eighth of itself at most.
fn reserve_of(home: &Path) -> Result<Reserve> {
    let filesystem =
        rustix::fs::statvfs(home).with_context(|| format!("cannot examine {}", home.display()))?;
    let bytes = RESERVE_BYTES.min(filesystem.f_blocks.saturating_mul(filesystem.f_frsize) / 8);
    Ok(Reserve::new(home.join("cleanup.reserve"), bytes))
}

#[cfg(test)]
mod recovery_tests;
#[cfg(test)]
mod released;
#[cfg(test)]
mod tests;
