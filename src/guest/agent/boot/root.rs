//! Puts the root filesystem together: the read-only image, with the VM's disk laid over it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::chroot;
use std::path::Path;

use rustix::fs::FallocateFlags;
use rustix::mount::{MountFlags, mount_bind, mount_move, mount_remount};

use super::{mount, wait_for_device};
use crate::{AGENT_PATH, Doing};

/// This file holds room for the next boot. Without any, the overlay would be mounted read-only, and the
/// owner of a full disk could not delete anything.
const RESERVE_FILE: &str = "reserve";
const RESERVE_BYTES: u64 = 1 << 20;

fn disk_attribute(disk: &str, name: &str) -> String {
    fs::read_to_string(format!("/sys/block/{disk}/{name}")).unwrap_or_default().trim().into()
}

/// The first such disk that the host attached. The kernel names them in that order, and lists them in none.
pub fn find_disk(read_only: bool) -> io::Result<String> {
    let names =
        fs::read_dir("/sys/block")?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    names
        .filter(|name| name.starts_with("vd") && Path::new("/dev").join(name).exists())
        .filter(|name| disk_attribute(name, "ro") == if read_only { "1" } else { "0" })
        .min()
        .ok_or_else(|| io::Error::other("no such virtio disk"))
}

/// Mounts the root filesystem and moves into it. The disk stays mounted at `/disk` in the initramfs.
pub fn enter() -> io::Result<()> {
    let base = wait_for_device(|| find_disk(true)).doing("cannot find the base image")?;
    let disk = wait_for_device(|| find_disk(false)).doing("cannot find the writable disk")?;
    mount(format!("/dev/{base}"), "/base", "squashfs", MountFlags::RDONLY, "")?;
    // `noatime` and these two options keep the host's file sparse and its snapshots small.
    let options = match disk_attribute(&disk, "queue/discard_max_bytes").as_str() {
        "" | "0" => "noinit_itable",
        _ => "noinit_itable,discard",
    };
    mount(format!("/dev/{disk}"), "/disk", "ext4", MountFlags::NOATIME, options)?;
    let _ = fs::remove_file(Path::new("/disk").join(RESERVE_FILE));
    for directory in ["/disk/upper", "/disk/work"] {
        fs::create_dir_all(directory).doing("cannot prepare the writable disk")?;
    }
    // Each boot starts with the image's own `/tmp`. Whatever cannot be removed only stays.
    let _ = fs::remove_dir_all("/disk/upper/tmp").or_else(|_| fs::remove_file("/disk/upper/tmp"));
    let layers = "lowerdir=/base,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on";
    mount("overlay", "/overlay", "overlay", MountFlags::NOATIME, layers)?;
    mount_agent().doing(format_args!("cannot mount {AGENT_PATH}"))?;
    std::env::set_current_dir("/overlay")?;
    mount_move(".", "/").doing("cannot move the root filesystem")?;
    chroot(".").doing("cannot enter the root filesystem")?;
    std::env::set_current_dir("/")
}

/// Takes back the room that this boot was given. The blocks are never written, so no snapshot stores them.
pub fn reserve_room(disk: &Path) -> io::Result<()> {
    let file = File::create(disk.join(RESERVE_FILE))?;
    Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES)?)
}

pub fn mount_agent() -> io::Result<()> {
    let target = format!("/overlay{AGENT_PATH}");
    fs::create_dir_all("/overlay/.torpor")?;
    if !fs::symlink_metadata(&target).is_ok_and(|metadata| metadata.is_file()) {
        let _ = fs::remove_file(&target);
        File::create(&target)?;
    }
    mount_bind("/init", &target)?;
    Ok(mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, "")?)
}
