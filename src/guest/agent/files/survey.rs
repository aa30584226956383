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

/// Hidden in this process alone, which has no terminal to open.
const MOUNT_POINT: &str = "/dev/pts";
/// Where each tree is walked, and where commands see it.
const TREES: [(&str, &str); 4] =
    [("/dev/pts/upper", "/"), ("/tmp", "/tmp"), ("/run", "/run"), ("/dev/shm", "/dev/shm")];

/// Each path's inode and time of change.
pub struct Mark(BTreeMap<String, (u64, i64, i64)>);

impl Mark {
    pub fn take() -> io::Result<Self> {
        // SAFETY: it takes only a number, and this process has one thread.
        checked(unsafe { libc::unshare(libc::CLONE_NEWNS) }).doing("cannot make a mount namespace")?;
        let private =
            rustix::mount::MountPropagationFlags::PRIVATE | rustix::mount::MountPropagationFlags::REC;
        rustix::mount::mount_change("/", private).doing("cannot make a mount namespace")?;
        let disk = format!("/dev/{}", boot::find_disk(false)?);
        rustix::mount::mount(disk, MOUNT_POINT, "ext4", MountFlags::NOATIME, None)
            .doing("cannot mount the disk")?;
        Self::now()
    }

    fn now() -> io::Result<Self> {
        let mut files = BTreeMap::new();
        for (tree, place) in TREES {
            walk(Path::new(tree), &mut |path, metadata| {
                let path =
                    Path::new(place).components().chain(path.strip_prefix(tree).unwrap_or(path).components());
                let path: std::path::PathBuf = path.collect();
                files.insert(encode(&path), (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()));
                Ok(())
            })?;
        }
        Ok(Self(files))
    }

    pub fn compare(self, limit: usize) -> io::Result<(Vec<String>, u64)> {
        let (before, after) = (self.0, Self::now()?.0);
        let known = before.iter().filter(|(path, state)| after.get(*path) != Some(state));
        let mut touched = known.chain(after.iter().filter(|(path, _)| !before.contains_key(*path)));
        let paths = touched.by_ref().take(limit).map(|(path, _)| path.clone()).collect();
        Ok((paths, touched.count() as u64))
    }
}
