//! Disk space that is set aside in a file, so that there is some to give up when the disk is full.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, RwLock};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::host::files;
use crate::model::units::MIB;
use crate::model::{Error, ErrorKind, Result};

/// Filling leaves this much free, for the log and other small files.
const MARGIN: u64 = MIB / 4;
const FIRST_STEP: u64 = MIB;

pub struct Reserve {
    path: PathBuf,
    bytes: u64,
    is_full: AtomicBool,
    /// Held while the file changes size.
    resizing: Mutex<()>,
    /// Held shared by work that was given space, so that the space is not taken back under it.
    lent: RwLock<()>,
}

/// What space is wanted for. Work that frees space may go deeper into the reserve than other work.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Routine,
    Compaction,
    /// Deleting, and opening the store in order to delete.
    Cleanup,
}

impl Reserve {
    /// Nothing is set aside until `fill` is called.
    pub fn new(path: PathBuf, bytes: u64) -> Self {
        Self {
            path,
            bytes,
            is_full: (bytes == 0).into(),
            resizing: Mutex::default(),
            lent: RwLock::default(),
        }
    }

    /// For a store that is only read.
    pub(super) fn none() -> Self {
        Self::new(PathBuf::new(), 0)
    }

    /// Sets aside as much of the reserve as there is room for. Returns whether all of it is now held.
    pub fn fill(&self) -> bool {
        let _resizing = self.resizing.lock();
        let is_full = self.grow().unwrap_or(false);
        self.is_full.store(is_full, Ordering::Relaxed);
        is_full
    }

    /// Whether all of the space is set aside.
    pub fn is_held(&self) -> bool {
        self.is_full.load(Ordering::Relaxed)
    }

    /// Gives all of the space back to the filesystem.
    pub fn release(&self) {
        self.shrink(u64::MAX, 0);
    }

    /// Runs `work`, and runs it again with more room for as long as it fails for lack of space.
    ///
    /// The reserve is given up in growing steps, so another program that takes every free block gets
    /// little of it. What is left over afterwards is taken back.
    pub(super) fn with_room<T>(&self, purpose: Purpose, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        let floor = match purpose {
            Purpose::Routine => self.bytes / 4 * 3,
            Purpose::Compaction => self.bytes / 8,
            Purpose::Cleanup => 0,
        };
        let lent = self.lent.read_recursive();
        let mut step = FIRST_STEP;
        let mut outcome = work();
        while outcome.as_ref().is_err_and(|error| self.is_lack_of_space(error)) && self.shrink(step, floor) {
            step *= 2;
            outcome = work();
        }
        drop(lent);
        if !self.is_full.load(Ordering::Relaxed)
            && let Some(_unused) = self.lent.try_write()
        {
            self.fill();
        }
        outcome
    }

    /// SQLite reports some writes to a full disk as plain I/O errors, so the disk is asked too.
    fn is_lack_of_space(&self, error: &Error) -> bool {
        match error.kind {
            ErrorKind::Exhausted => true,
            ErrorKind::Failed => files::free_bytes(self.directory()).is_ok_and(|free| free < MARGIN),
            _ => false,
        }
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// A copy of the home may have turned the file into a hole, which holds nothing.
    fn held_bytes(&self) -> u64 {
        let length = self.path.metadata().map_or(0, |file| file.len());
        length.min(files::allocated_bytes(&self.path))
    }

    fn grow(&self) -> Result<bool> {
        let held = self.held_bytes();
        if held >= self.bytes {
            return Ok(true);
        }
        let wanted = self.bytes.min(held + files::free_bytes(self.directory())?.saturating_sub(MARGIN));
        if wanted > held {
            let file = File::options().write(true).create(true).truncate(false).open(&self.path)?;
            match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, wanted) {
                Err(Errno::OPNOTSUPP) => write_noise(&file, held, wanted)?,
                allocated => allocated?,
            }
        }
        Ok(wanted == self.bytes)
    }

    /// Gives up `step` bytes, but keeps at least `floor`. Returns whether anything was given up.
    fn shrink(&self, step: u64, floor: u64) -> bool {
        let _resizing = self.resizing.lock();
        let held = self.held_bytes();
        if held <= floor {
            return false;
        }
        self.is_full.store(false, Ordering::Relaxed);
        let shrunk = File::options().write(true).open(&self.path).and_then(|file| {
            file.set_len(held.saturating_sub(step).max(floor))?;
            // A journalling filesystem hands freed blocks out again only after its next commit.
            file.sync_all()
        });
        if let Err(error) = &shrunk {
            tracing::warn!("cannot give up the space in {}: {error}", self.path.display());
        }
        shrunk.is_ok()
    }
}

/// For a filesystem that cannot allocate without writing. Zeros would be compressed to nothing.
fn write_noise(file: &File, start: u64, end: u64) -> Result<()> {
    let mut noise = blake3::Hasher::new().finalize_xof();
    for piece in crate::host::sparse::pieces(start..end, MIB) {
        let mut bytes = vec![0; (piece.end - piece.start) as usize];
        noise.fill(&mut bytes);
        file.write_all_at(&bytes, piece.start)?;
    }
    Ok(file.sync_all()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cleanup_may_use_the_last_of_a_reserve_and_it_is_filled_again_afterwards() {
        let directory = tempfile::tempdir().unwrap();
        let reserve = Reserve::new(directory.path().join("reserve"), 8 * MIB);
        assert!(reserve.fill());
        for (purpose, expected) in [
            (Purpose::Routine, &[8, 7, 6][..]),
            (Purpose::Compaction, &[8, 7, 5, 1]),
            (Purpose::Cleanup, &[8, 7, 5, 1, 0]),
        ] {
            let mut held = Vec::new();
            let outcome = reserve.with_room(purpose, || -> Result<()> {
                held.push(reserve.held_bytes() / MIB);
                Err(Error::exhausted("the disk is full"))
            });
            assert!(outcome.is_err());
            assert_eq!(held, expected);
        }
        assert_eq!(reserve.held_bytes(), 8 * MIB);
        reserve.release();
        assert_eq!(reserve.held_bytes(), 0);
    }
}
