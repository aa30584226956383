//! Finds what a command touched anywhere in the guest, without walking the base image.
//!
//! Every write to the root filesystem lands in the overlay's upper directory, so only that is walked.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::mount::MountFlags;

use super::entry::{encode, walk};
use crate::{Doing, boot, checked};

/// The disk is mounted over this directory in a private namespace. This process opens no terminal, so it
/// can spare it.
const MOUNT_POINT: &str = "/dev/pts";
/// For each writable tree, where this process walks it and where commands see it.
const TREES: [(&str, &str); 4] =
    [("/dev/pts/upper", "/"), ("/tmp", "/tmp"), ("/run", "/run"), ("/dev/shm", "/dev/shm")];

/// The version of every writable file at one moment, by path.
pub struct Mark(BTreeMap<String, Version>);

#[derive(PartialEq)]
struct Version {
    inode: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

/// Lets this process, and no other, see the upper directory. A mark cannot be taken before that.
pub fn mount_disk() -> io::Result<()> {
    // SAFETY: it takes only a number, and this process has one thread.
    checked(unsafe { libc::unshare(libc::CLONE_NEWNS) }).doing("cannot make a mount namespace")?;
    let private = rustix::mount::MountPropagationFlags::PRIVATE | rustix::mount::MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).doing("cannot make a mount namespace")?;
    let disk = format!("/dev/{}", boot::find_disk(false)?);
    rustix::mount::mount(disk, MOUNT_POINT, "ext4", MountFlags::NOATIME, None).doing("cannot mount the disk")
}

impl Mark {
    pub fn now() -> io::Result<Self> {
        let mut files = BTreeMap::new();
        for (tree, seen_at) in TREES {
            walk(Path::new(tree), &mut |path, metadata| {
                let path = Path::new(seen_at)
                    .components()
                    .chain(path.strip_prefix(tree).unwrap_or(path).components());
                let path: std::path::PathBuf = path.collect();
                let version = Version {
                    inode: metadata.ino(),
                    changed_seconds: metadata.ctime(),
                    changed_nanoseconds: metadata.ctime_nsec(),
                };
                files.insert(encode(&path), version);
                Ok(())
            })?;
        }
        Ok(Self(files))
    }

    /// Returns at most `limit` paths that differ from the mark, and how many more there are.
    pub fn compare(self, limit: usize) -> io::Result<(Vec<String>, u64)> {
        let before = self.0;
        let after = Self::now()?.0;
        let changed = before.iter().filter(|(path, version)| after.get(*path) != Some(version));
        let created = after.iter().filter(|(path, _)| !before.contains_key(*path));
        let mut touched = changed.chain(created);
        let paths = touched.by_ref().take(limit).map(|(path, _)| path.clone()).collect();
        Ok((paths, touched.count() as u64))
    }
}
