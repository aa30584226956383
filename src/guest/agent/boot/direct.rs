//! Directories that are mounted straight from the disk, so that they are ext4 and not the root's overlay.
//!
//! Linux does not let one overlay keep its upper directory on another, and container engines need
//! somewhere to keep theirs. A direct directory is the root overlay's own upper directory for that path,
//! mounted over it. Its files are therefore in the same place on the disk whether it is mounted or not.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::mount::{self, MountFlags};

use crate::say;

/// The directories that every boot mounts directly, unless the image has files in them.
pub const DIRECT_DIRECTORIES: [&str; 4] =
    ["/tmp", "/var/lib/docker", "/var/lib/containerd", "/var/lib/containers/storage"];

/// Mounts `DIRECT_DIRECTORIES`. `disk` is where the disk's own filesystem can be reached.
pub fn mount_all(disk: &Path) {
    for directory in DIRECT_DIRECTORIES {
        // After a failure the directory stays on the overlay, which serves for all but another overlay.
        let _ = fs::create_dir_all(directory).and_then(|()| mount_directly(Path::new(directory), disk));
    }
    if fs::set_permissions("/tmp", Permissions::from_mode(0o1777)).is_err() || !Path::new("/tmp").is_dir() {
        // A guest whose disk is full must still boot, so that its owner can make room.
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        if let Err(error) = super::mount("tmpfs", "/tmp", "tmpfs", flags, "mode=1777") {
            say(error);
        }
    }
}

/// Where the disk keeps what has been written to `directory`.
pub fn place_on_disk(directory: &Path, disk: &Path) -> io::Result<PathBuf> {
    let directory = directory.canonicalize()?;
    Ok(disk.join("upper").join(directory.strip_prefix("/").unwrap_or(&directory)))
}

pub fn is_on_root_overlay(directory: &Path) -> io::Result<bool> {
    Ok(directory.metadata()?.dev() == fs::metadata("/")?.dev())
}

/// Mounts the disk's copy of a directory of the root overlay over that directory.
pub fn mount_directly(directory: &Path, disk: &Path) -> io::Result<()> {
    let metadata = directory.metadata()?;
    if !metadata.is_dir() || !is_on_root_overlay(directory)? || directory.canonicalize()?.parent().is_none() {
        return Err(io::Error::other("it is not a directory below /"));
    }
    let on_disk = place_on_disk(directory, disk)?;
    if !on_disk.is_dir() {
        // Any change makes the overlay create its own copy of one of the image's directories.
        fs::set_permissions(directory, metadata.permissions())?;
    }
    if has_image_files(directory, &on_disk)? {
        return Err(io::Error::other("it holds files of the image"));
    }
    Ok(mount::mount_bind(&on_disk, directory)?)
}

/// Whether `directory` shows anything that `on_disk` lacks, which mounting the latter would hide.
fn has_image_files(directory: &Path, on_disk: &Path) -> io::Result<bool> {
    // An overlay reports one link for a directory that is in both of its layers. Any other is the disk's alone.
    if directory.metadata()?.nlink() != 1 {
        return Ok(false);
    }
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let copy = on_disk.join(entry.file_name());
        if copy.symlink_metadata().is_err()
            || (entry.file_type()?.is_dir() && has_image_files(&entry.path(), &copy)?)
        {
            return Ok(true);
        }
    }
    Ok(false)
}
