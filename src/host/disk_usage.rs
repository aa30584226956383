//! Measures directory trees as `du` does.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A file with several names counts once, for the first tree in which it is found.
#[derive(Default)]
pub struct DiskUsage {
    linked_files: HashSet<(u64, u64)>,
}

impl DiskUsage {
    /// Follows no symbolic link. What disappears meanwhile counts as nothing.
    pub fn measure(&mut self, root: &Path) -> u64 {
        let mut bytes = 0;
        let mut unvisited = vec![root.to_path_buf()];
        while let Some(path) = unvisited.pop() {
            let Ok(metadata) = fs::symlink_metadata(&path) else { continue };
            if metadata.is_dir() {
                unvisited
                    .extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
            } else if metadata.nlink() > 1 && !self.linked_files.insert((metadata.dev(), metadata.ino())) {
                continue;
            }
            bytes += metadata.blocks() * 512;
        }
        bytes
    }
}
