//! Finds the pages that a QEMU guest has changed.
//!
//! Its memory is a private mapping of a file, so each page that it wrote has become anonymous,
//! and the kernel's page map says which those are.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use procfs::process::{MemoryMap, MemoryMaps};

use crate::host::files;
use crate::host::sparse::{self, PAGE, Ranges};
use crate::model::units::GIB;
use crate::model::{Context, Error, Result};
use crate::runtime::procfile;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
/// Devices occupy the gigabyte from here up, and memory goes on after it.
const DEVICE_GAP: u64 = 3 * GIB;

/// Guest memory as it lies in a QEMU process.
pub struct GuestMemory {
    pid: u32,
    length: u64,
    address: u64,
    /// The mapped file. It is opened through the process, so it may have lost its name.
    pub backing: File,
}

impl GuestMemory {
    pub fn find(pid: u32, length: u64) -> Result<Self> {
        let maps = procfile::read::<MemoryMaps>(pid, "maps").context("cannot read QEMU's memory map")?;
        let is_memory =
            |mapping: &MemoryMap| mapping.address.1 - mapping.address.0 == length && mapping.inode != 0;
        let found = maps.into_iter().flatten().find(is_memory);
        let mapping = found.ok_or_else(|| Error::failed("cannot find the guest's memory in QEMU"))?;
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).context("cannot list QEMU's files")?;
        let is_backing = |path: &PathBuf| {
            path.metadata().is_ok_and(|file| file.ino() == mapping.inode && file.len() == length)
        };
        let backing = descriptors.flatten().map(|entry| entry.path()).find(is_backing);
        let path =
            backing.ok_or_else(|| Error::damaged("the file that backs the guest's memory was cut short"))?;
        Ok(Self { pid, length, address: mapping.address.0, backing: files::open(&path)? })
    }

    pub fn changed(&self) -> Result<Ranges> {
        const ENTRIES: u64 = 512;
        let pagemap = files::open(Path::new(&format!("/proc/{}/pagemap", self.pid)))?;
        let mut changed = Ranges::new();
        let mut buffer = [0; ENTRIES as usize * 8];
        for piece in sparse::pieces(0..self.length, ENTRIES * PAGE) {
            let entries = &mut buffer[..((piece.end - piece.start) / PAGE * 8) as usize];
            pagemap
                .read_exact_at(entries, (self.address + piece.start) / PAGE * 8)
                .context("cannot read QEMU's page map")?;
            if sparse::is_zero(entries) {
                continue;
            }
            for (page, entry) in sparse::pieces(piece, PAGE).zip(entries.as_chunks().0) {
                let entry = u64::from_ne_bytes(*entry);
                if entry & SWAPPED != 0 || entry & (PRESENT | FILE_BACKED) == PRESENT {
                    sparse::push_range(&mut changed, page);
                }
            }
        }
        Ok(changed)
    }

    /// Returns false if the kernel does not let this process read another's memory.
    pub fn copy_directly(&self, ranges: &[Range<u64>], to: &File) -> Result<bool> {
        let Ok(memory) = File::open(format!("/proc/{}/mem", self.pid)) else { return Ok(false) };
        sparse::copy_into_holes(&memory, self.address as i64, to, ranges)
            .context("cannot copy the guest's memory")?;
        Ok(true)
    }
}

/// Few stretches of the file that cover `ranges`, each with the guest address at which it starts.
pub fn stretches(ranges: &[Range<u64>]) -> Vec<(Range<u64>, u64)> {
    // Each costs a request, so near ranges are joined. `DEVICE_GAP` is a multiple of `WINDOW`.
    const NEAR: u64 = 256 << 10;
    const WINDOW: u64 = 32 << 20;
    let mut stretches = Vec::new();
    for window in sparse::pieces(0..ranges.last().map_or(0, |last| last.end), WINDOW) {
        let mut joined = Ranges::new();
        for range in sparse::clip(ranges, window) {
            let start = joined.last().map(|last| last.end).filter(|end| range.start - end <= NEAR);
            sparse::push_range(&mut joined, start.unwrap_or(range.start)..range.end);
        }
        let address = |offset: u64| if offset < DEVICE_GAP { offset } else { offset + GIB };
        stretches.extend(joined.into_iter().map(|stretch| (stretch.clone(), address(stretch.start))));
    }
    stretches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_from_three_gibibytes_up_is_addressed_past_the_device_gap() {
        let across = 3 * GIB - PAGE..3 * GIB + PAGE;
        let expected = [(3 * GIB - PAGE..3 * GIB, 3 * GIB - PAGE), (3 * GIB..3 * GIB + PAGE, 4 * GIB)];
        assert_eq!(stretches(&[across]), expected);
    }
}
