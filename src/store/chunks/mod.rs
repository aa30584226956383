//! The cold tier of one namespace: compressed, checksummed objects, named by their content.
//!
//! An object is a chunk of a file, an index block that lists chunks, or a manifest that lists index
//! blocks. Objects live in append-only packs, which are the truth; the index only says where each is.

mod census;
mod collect;
mod flat;
#[cfg(test)]
mod fuzz;
mod index;
mod ingest;
mod manifest;
mod pack;
mod read;
mod transfer;

use std::collections::HashSet;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

pub use collect::Reclaim;
use index::Index;
pub use ingest::{Ingest, Source};
pub use manifest::{BLOCK_BYTES, CHUNK_BYTES, Manifest, Part, Tree};
use parking_lot::Mutex;
pub use read::Reader;
pub use transfer::{Closure, Listed};

use crate::host::digest::Digest;
use crate::model::Result;
use crate::store::Reserve;

pub struct Chunks {
    /// Take this lock before that of `pins`.
    index: Mutex<Index>,
    pins: Mutex<Pins>,
    /// Held by the one collection that may run at a time.
    collecting: Mutex<()>,
}

/// The start of a digest. Two objects that share one are both kept, so a collision costs only space.
type Key = u64;

fn key(digest: &Digest) -> Key {
    u64::from_le_bytes(digest.0.as_chunks().0[0])
}

type PinSet = Mutex<HashSet<Key>>;

/// Objects that snapshots being written rely on, and that the catalog does not lead to yet.
#[derive(Default)]
struct Pins {
    ingests: Vec<Weak<PinSet>>,
    /// While a collection runs: every ingest that overlapped it, since it may have read the catalog too early.
    held: Option<Vec<Arc<PinSet>>>,
}

impl Chunks {
    pub fn open(directory: &Path, reserve: Arc<Reserve>) -> Result<Self> {
        Index::open(directory, reserve).map(Self::with)
    }

    /// Opens the store beside a running orchestrator, which may move a chunk between its look-up and its reading.
    pub fn open_to_read(directory: &Path) -> Result<Self> {
        Index::open_to_read(directory).map(Self::with)
    }

    fn with(index: Index) -> Self {
        Self { index: Mutex::new(index), pins: Mutex::default(), collecting: Mutex::default() }
    }

    /// The size of the packs on disk.
    pub fn stored_bytes(&self) -> Result<u64> {
        Ok(self.index.lock().packs()?.iter().map(|pack| pack.bytes).sum())
    }

    fn new_pin_set(&self) -> Arc<PinSet> {
        let set = Arc::<PinSet>::default();
        let mut pins = self.pins.lock();
        pins.ingests.retain(|ingest| ingest.strong_count() > 0);
        pins.ingests.push(Arc::downgrade(&set));
        if let Some(held) = &mut pins.held {
            held.push(set.clone());
        }
        set
    }
}

/// Maps `items` on a few threads, each with a `State` of its own, and stops at the first error.
fn in_parallel<Item: Sync, State: Default, Output: Send>(
    items: &[Item],
    work: impl Fn(&mut State, &Item) -> Result<Output> + Sync,
) -> Result<Vec<Output>> {
    // Each thread holds two index blocks' worth of data, so this also bounds memory.
    const MOST_THREADS: usize = 6;
    let next = AtomicUsize::new(0);
    let worker = || -> Result<Vec<Output>> {
        let mut state = State::default();
        std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed)))
            .map(|item| work(&mut state, item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed)))
            .collect()
    };
    if items.len() < 2 {
        return worker();
    }
    let threads =
        std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS).min(items.len());
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(worker)).collect();
        let mut outputs = worker()?;
        for other in others {
            outputs.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(outputs)
    })
}
