//! Finds what a command touched anywhere in the guest, without walking the base image.
//!
//! Every write to the root filesystem lands in the overlay's upper directory, so only that is walked.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::mount::MountFlags;

use super::entry::{encode, walk};
use crate::{Doing, boot};

/// The disk is mounted over this directory in a private namespace. This process opens no terminal, so it
/// can spare it.
const MOUNT_POINT: &str = "/dev/pts";
/// The writable trees that are not always part of the upper directory.
const OTHER_TREES: [&str; 3] = ["/tmp", "/run", "/dev/shm"];

/// The version of every writable file at one moment, by path.
pub struct Mark {
    upper: PathBuf,
    files: BTreeMap<String, Version>,
}

#[derive(PartialEq)]
struct Version {
    inode: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

/// Returns a path by which this process can walk the upper directory.
pub fn reach_upper_directory() -> io::Result<PathBuf> {
    if let Some(upper) = boot::sandbox::in_first_root("disk/upper") {
        return Ok(upper);
    }
    crate::enter_private_mount_namespace()?;
    let disk = format!("/dev/{}", boot::find_disk(false)?);
    rustix::mount::mount(disk, MOUNT_POINT, "ext4", MountFlags::NOATIME, None)
        .doing("cannot mount the disk")?;
    Ok(Path::new(MOUNT_POINT).join("upper"))
}

impl Mark {
    pub fn now(upper: &Path) -> io::Result<Self> {
        let mut files = BTreeMap::new();
        let others = OTHER_TREES.map(|tree| (Path::new(tree), tree));
        for (tree, seen_at) in [(upper, "/")].into_iter().chain(others) {
            walk(tree, &mut |path, metadata| {
                let path = Path::new(seen_at)
                    .components()
                    .chain(path.strip_prefix(tree).unwrap_or(path).components());
                let path: PathBuf = path.collect();
                let version = Version {
                    inode: metadata.ino(),
                    changed_seconds: metadata.ctime(),
                    changed_nanoseconds: metadata.ctime_nsec(),
                };
                files.insert(encode(&path), version);
                Ok(())
            })?;
        }
        Ok(Self { upper: upper.into(), files })
    }

    /// Returns at most `limit` paths that differ from the mark, and how many more there are.
    pub fn compare(self, limit: usize) -> io::Result<(Vec<String>, u64)> {
        let after = Self::now(&self.upper)?.files;
        let before = self.files;
        let changed = before.iter().filter(|(path, version)| after.get(*path) != Some(version));
        let created = after.iter().filter(|(path, _)| !before.contains_key(*path));
        let mut touched = changed.chain(created);
        let paths = touched.by_ref().take(limit).map(|(path, _)| path.clone()).collect();
        Ok((paths, touched.count() as u64))
    }
}
