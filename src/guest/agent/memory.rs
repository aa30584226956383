//! Gives free memory back before a capture, by zeroing it.
//!
//! The kernel hands out the pages that were freed last before those that it never used, so asking for
//! as much as was freed, and no more, clears mostly the former and leaves the latter untouched.

use std::io;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Clearing less than this is not worth the time.
const MIN_CLEARED_BYTES: u64 = 64 << 20;
/// This much is left free, so that the kernel drops nothing from its caches to make room.
const HEADROOM: u64 = 48 << 20;

pub fn clear_free(untouched_bytes: u64) -> io::Result<()> {
    let system = rustix::system::sysinfo();
    let free = system.freeram * u64::from(system.mem_unit);
    let length = free.saturating_sub(untouched_bytes.max(HEADROOM + free / 16));
    if length < MIN_CLEARED_BYTES {
        return Ok(());
    }
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::POPULATE;
    // SAFETY: the mapping is new, nothing refers to it, and it is removed at once.
    unsafe {
        Ok(munmap(mmap_anonymous(std::ptr::null_mut(), length as usize, access, flags)?, length as usize)?)
    }
}
