//! Removes the files that a VM's directory no longer needs.

use std::path::Path;

use super::directory::{
    BASE_FILE, CAPTURED_PREFIX, DISK_FILE, INITRAMFS_FILE, KERNEL_FILE, MEMORY_FILE, MOUNT_PREFIX,
    PAGER_FILE, STATE_FILE, VMM_LOG,
};
use super::firecracker::jail;
use super::gvisor;
use super::process::Process;
use crate::host::files;

/// Removes Torpor's own files, except those that `process` uses. Without a process the disk goes too,
/// unless `keep_disk` is set. It blocks.
pub fn clear_directory(directory: &Path, process: Option<&Process>, keep_disk: bool) {
    for (name, path) in files::entries(directory) {
        if is_unused(&name, process, keep_disk) {
            files::discard(&path);
        }
    }
}

fn is_unused(name: &str, process: Option<&Process>, keep_disk: bool) -> bool {
    match name {
        DISK_FILE => process.is_none() && !keep_disk,
        BASE_FILE | MEMORY_FILE | STATE_FILE | VMM_LOG | PAGER_FILE => process.is_none(),
        KERNEL_FILE | INITRAMFS_FILE => true,
        _ if name.starts_with(MOUNT_PREFIX)
            || jail::FILES.contains(&name)
            || gvisor::FILES.contains(&name) =>
        {
            process.is_none()
        }
        // The name of a socket holds the tag of the process that it belongs to.
        _ if name.ends_with(".sock") => process.is_none_or(|process| !name.contains(&process.identity().tag)),
        _ => name.starts_with(CAPTURED_PREFIX),
    }
}
