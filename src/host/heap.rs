//! Keeps the allocator from holding on to what a capture or a wake needed for a moment.

/// Limits glibc's allocator, which would otherwise keep several megabytes in each of up to eight arenas a
/// core.
pub fn keep_lean() {
    // SAFETY: these take only numbers, and the allocator locks its own state.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 4);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 8 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// Gives free pages back to the kernel.
pub fn trim() {
    // SAFETY: it takes only a number, and the allocator locks its own state.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
