//! Keeps the listing of the latest checkpoint of a few VMs, so that the next one need not read it back.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::index::Index;
use crate::model::{SnapshotId, VmId};
use crate::store::Tree;

const MOST_VMS: usize = 64;
/// The newest listing is kept even if it alone is larger.
const MOST_BYTES: usize = 64 << 20;
/// An estimate of what an entry takes in memory besides its names.
const BYTES_PER_ENTRY: usize = 400;

/// A stored workspace snapshot, ready to be compared with or built on.
pub struct Base {
    pub snapshot: SnapshotId,
    pub index: Index,
    pub files: Tree,
    pub cursor: Option<Cursor>,
}

/// Names the moment of a listing in the guest's change journal.
pub struct Cursor {
    pub token: String,
    /// A rollback can bring back a journal that knows the token, with files older than those that were read.
    pub epoch: u64,
}

impl Base {
    /// The cursor's token, if it still holds for a VM at this epoch.
    pub fn token(&self, epoch: u64) -> Option<String> {
        self.cursor.as_ref().filter(|cursor| cursor.epoch == epoch).map(|cursor| cursor.token.clone())
    }

    fn memory_bytes(&self) -> usize {
        self.index.count() * BYTES_PER_ENTRY + 2 * self.index.name_bytes
    }
}

/// The least recently used comes first.
#[derive(Default)]
pub struct Recent(Mutex<VecDeque<(VmId, Base)>>);

impl Recent {
    /// A listing is taken out while it is used, so one that was left half changed is never seen again.
    pub fn take(&self, vm: &VmId, is_wanted: impl Fn(&Base) -> bool) -> Option<Base> {
        let mut bases = self.0.lock();
        let position = bases.iter().position(|(owner, base)| owner == vm && is_wanted(base))?;
        bases.remove(position).map(|(_, base)| base)
    }

    pub fn put(&self, vm: &VmId, base: Base) {
        let mut bases = self.0.lock();
        bases.retain(|(owner, _)| owner != vm);
        let mut bytes =
            base.memory_bytes() + bases.iter().map(|(_, base)| base.memory_bytes()).sum::<usize>();
        while (bytes > MOST_BYTES || bases.len() >= MOST_VMS)
            && let Some((_, oldest)) = bases.pop_front()
        {
            bytes -= oldest.memory_bytes();
        }
        bases.push_back((vm.clone(), base));
    }
}
