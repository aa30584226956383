//! `torpor-guest mount-images`: mounts each of the images that follow the base image on its path.
//!
//! A machine has them as read-only disks, and a sandbox as directories of its first root.

use std::ffi::{CString, OsString};
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};

use crate::Doing;
use crate::boot::sandbox;

const STAGING: &str = "/run/torpor/mounts";
/// An import adds this directory to every image. It is no part of the user's data.
const CONFIG_DIRECTORY: &str = ".torpor";

pub fn mount_all(paths: &[OsString]) -> io::Result<()> {
    if let Some(images) = sandbox::in_first_root("mounts") {
        for (number, path) in paths.iter().enumerate() {
            make_mount_point(Path::new(path))
                .and_then(|()| Ok(mount_bind(images.join(number.to_string()), path)?))
                .doing(format_args!("cannot mount an image on {}", path.display()))?;
        }
        return Ok(());
    }
    let disks = read_only_disks()?;
    if disks.len() != paths.len() + 1 {
        return Err(io::Error::other(format!("the guest has {} read-only disks", disks.len())));
    }
    for (disk, path) in disks[1..].iter().zip(paths) {
        mount_one(disk, Path::new(path))
            .doing(format_args!("cannot mount an image on {}", path.display()))?;
    }
    Ok(())
}

/// The kernel names disks in the order in which the host attached them.
fn read_only_disks() -> io::Result<Vec<String>> {
    let entries = fs::read_dir("/sys/block")?.flatten();
    let read_only =
        entries.filter(|entry| fs::read(entry.path().join("ro")).is_ok_and(|flag| flag == b"1\n"));
    let names = read_only.filter_map(|entry| entry.file_name().into_string().ok());
    let mut disks = Vec::from_iter(names.filter(|name| name.starts_with("vd")));
    disks.sort();
    Ok(disks)
}

fn make_mount_point(path: &Path) -> io::Result<()> {
    // The host has judged the path as it is written, and a link could lead anywhere.
    if let Some(link) = path.ancestors().find(|ancestor| ancestor.is_symlink()) {
        return Err(io::Error::other(format!("{} is a symbolic link", link.display())));
    }
    fs::create_dir_all(path)
}

fn mount_one(disk: &str, path: &Path) -> io::Result<()> {
    make_mount_point(path)?;
    let image = Path::new(STAGING).join(disk).join("image");
    let mask = image.with_file_name("mask");
    fs::create_dir_all(&image)?;
    fs::create_dir_all(&mask)?;
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    mount(format!("/dev/{disk}"), &image, "squashfs", flags, None)?;

    // In an overlay's layer, a device with the number zero hides that name in the layers below.
    rustix::fs::mknodat(CWD, mask.join(CONFIG_DIRECTORY), FileType::CharacterDevice, Mode::empty(), 0)?;
    let root = image.metadata()?;
    chown(&mask, Some(root.uid()), Some(root.gid()))?;
    fs::set_permissions(&mask, root.permissions())?;
    let layers = CString::new(format!("lowerdir={}:{}", mask.display(), image.display()))?;
    mount("overlay", path, "overlay", flags, layers.as_c_str())?;
    Ok(unmount(&image, UnmountFlags::DETACH)?)
}
