//! The files in a VM's directory.
//!
//! A VMM runs in that directory and opens everything by the fixed relative names below, so a snapshot
//! holds no path and a fork cannot reach its parent's disk.

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use tempfile::TempDir;

use crate::host::files;
use crate::model::{Context, Error, Result, text};

/// The guest's writable disk, for every runtime.
pub const DISK_FILE: &str = "disk";
/// The read-only base image.
pub const BASE_FILE: &str = "base";
/// The name of each mounted image starts with this.
pub const MOUNT_PREFIX: &str = "mount_";
/// The guest's memory, which the VMM maps privately and never writes.
pub const MEMORY_FILE: &str = "memory";
pub const STATE_FILE: &str = "state";
/// The kernel and the initramfs are there only while a guest is being booted.
pub const KERNEL_FILE: &str = "kernel";
pub const INITRAMFS_FILE: &str = "initramfs";
/// The name of every file that a capture stages starts with this.
pub const CAPTURED_PREFIX: &str = "captured";
/// Where the pager of a lazily restored guest listens.
pub const PAGER_SOCKET: &str = "pager.sock";
/// Names the pager's process, and is there for as long as the guest's memory is incomplete.
pub const PAGER_FILE: &str = "pager.json";
/// Lists the pages that the guest touches first after a cold wake. It outlasts sleeps.
pub const WORKING_SET_FILE: &str = "working-set";
pub const CONSOLE_LOG: &str = "console.log";
/// The VMM's own messages. It exists only while a VMM may be running.
pub const VMM_LOG: &str = "vmm.log";

/// As much of a log as is kept.
pub const CONSOLE_BYTES: u64 = 512 << 10;

/// The files of a machine's mounted images, in the order of their disks.
pub fn mount_files(count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{MOUNT_PREFIX}{index}")).collect()
}

/// A private place in the cache for a throwaway guest. That guest's directory must be one level further down,
/// since a confined process's directory is open to whoever can reach it.
pub fn scratch_for_probe(cache: &Path) -> Result<TempDir> {
    tempfile::Builder::new()
        .prefix("probe-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(cache)
        .context("cannot make a scratch directory")
}

/// After this a guest's own `fsync` is enough to make its writes survive a power cut.
pub async fn make_disk_durable(directory: &Path) -> Result<()> {
    let directory = directory.to_owned();
    crate::host::blocking(move || {
        files::sync(&directory.join(DISK_FILE))?;
        directory.ancestors().take(2).try_for_each(files::sync)
    })
    .await
}

/// Cuts each log down to its end. The VMM appends, so it carries on at the new end.
pub fn bound_logs(directory: &Path) {
    for name in [CONSOLE_LOG, VMM_LOG] {
        let log = directory.join(name);
        // A sandbox's guest holds its console's file, and can allocate space in it without writing.
        if log.metadata().is_ok_and(|file| file.len().max(file.blocks() * 512) > 2 * CONSOLE_BYTES) {
            let _ = std::fs::write(&log, files::tail(&log, CONSOLE_BYTES));
        }
    }
}

/// Explains why a process did not start, and removes its log.
pub fn with_last_words(mut error: Error, directory: &Path) -> Error {
    if let Some(words) = last_words(directory) {
        error.message += &format!(": {words}");
    }
    files::discard(&directory.join(VMM_LOG));
    error
}

/// The last thing that the VMM or its guest said, to explain an exit.
pub fn last_words(directory: &Path) -> Option<String> {
    let console = files::tail(&directory.join(CONSOLE_LOG), 16 << 10);
    // The trace that follows a panic has no fixed length, and is not counted among the last lines.
    let mut lines: Vec<&str> = console.lines().collect();
    if let Some(panic) = lines.iter().rposition(|line| line.contains("Kernel panic"))
        && lines[panic..].iter().rev().take(3).any(|line| ends_a_panic(line))
    {
        lines.truncate(panic + 1);
    }
    let this_run = lines[lines.len().saturating_sub(40)..].iter();
    let fatal =
        this_run.copied().find(|line| line.starts_with("torpor-guest: ") || line.contains("Kernel panic"));
    let log = files::tail(&directory.join(VMM_LOG), 4096);
    let line = fatal.or_else(|| log.lines().rfind(|line| may_be_a_cause(line)))?;
    Some(text::shorten(line.trim(), 300).into_owned())
}

/// Whether this is one of the lines that the kernel prints between a panic's trace and its restart.
fn ends_a_panic(line: &str) -> bool {
    line.contains("Kernel Offset:") || line.contains("Rebooting in")
}

/// A VMM runs on after a warning, such as one about a deprecated option, so no warning explains its exit.
fn may_be_a_cause(line: &str) -> bool {
    let is_warning = line.contains("warning: ") || line.contains("deprecated");
    !line.trim().is_empty() && !is_warning
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_never_given_as_the_cause_of_an_exit() {
        let directory = tempfile::tempdir().unwrap();
        let last_words_of = |log: &str| {
            std::fs::write(directory.path().join(VMM_LOG), log).unwrap();
            last_words(directory.path())
        };
        let warning = "qemu: -mon chardev=c: warning: '-mon' is deprecated, use '-object' instead\n";
        assert_eq!(last_words_of(warning), None);
        assert_eq!(
            last_words_of(&format!("qemu: load failed\n{warning}\n")).as_deref(),
            Some("qemu: load failed")
        );
    }

    #[test]
    fn a_panic_is_found_however_long_its_trace() {
        let directory = tempfile::tempdir().unwrap();
        let trace = " ? do_syscall_64+0x55/0xb0\n".repeat(120);
        let log = format!("Kernel panic - not syncing: sysrq\n{trace}Kernel Offset: disabled\n");
        std::fs::write(directory.path().join(CONSOLE_LOG), log).unwrap();
        assert_eq!(last_words(directory.path()).as_deref(), Some("Kernel panic - not syncing: sysrq"));
    }
}
