//! Starts a guest under gVisor, which has no disks, no cgroup freezer, and no TUN device that it can save.
//!
//! The first root is a read-only filesystem from the host. It holds the agent, the image in `base` and each
//! mounted image in `mounts`. gVisor has mounted the guest's writable files on `disk`.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::os::unix::fs::{chroot, symlink};
use std::path::PathBuf;

use rustix::mount::MountFlags;

use super::{
    Booted, KernelFeatures, mount, mount_kernel_filesystems, patched_code, prepare_image, root, system,
};
use crate::cgroups::Cgroups;
use crate::net::Attachment;
use crate::transport::Transport;
use crate::{AGENT_PATH, Doing, checked};

const GVISOR: KernelFeatures =
    KernelFeatures { has_own_clock_and_entropy: false, has_fanotify: false, has_oom_killer: false };
/// The descriptor with which process 1 keeps the first root within root's reach.
const FIRST_ROOT: RawFd = 62;
/// gVisor cannot save a guest that is using one of these.
const UNSAVABLE_DEVICES: [&str; 2] = ["/dev/fuse", "/dev/net/tun"];

pub fn start() -> io::Result<Booted> {
    patched_code::move_agent()?;
    block_signals()?;
    let transport = Transport::standard_streams().doing("cannot take over the channel")?;
    hold_first_root()?;
    enter_root()?;
    patched_code::move_libraries();
    set_up_system()?;
    let image = prepare_image()?;
    let cgroups = Cgroups::without_freezer()?;
    Ok(Booted { transport, image, cgroups, network: Attachment::interface(), kernel: GVISOR })
}

/// A path in the first root, if this guest has one that holds it.
pub fn in_first_root(path: &str) -> Option<PathBuf> {
    let path = PathBuf::from(format!("/proc/1/fd/{FIRST_ROOT}/{path}"));
    if path.exists() { Some(path) } else { None }
}

/// Linux spares process 1 the signals that it does not handle, and gVisor does not.
fn block_signals() -> io::Result<()> {
    // SAFETY: zeros are a valid signal set, which outlives the calls.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigfillset(&mut signals);
        checked(libc::sigprocmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut())).map(drop)
    }
}

fn hold_first_root() -> io::Result<()> {
    let held = rustix::io::fcntl_dupfd_cloexec(fs::File::open("/")?, FIRST_ROOT)?;
    if held.as_raw_fd() != FIRST_ROOT {
        return Err(io::Error::other(format!("descriptor {FIRST_ROOT} is taken")));
    }
    let _ = held.into_raw_fd();
    Ok(())
}

fn enter_root() -> io::Result<()> {
    for directory in ["/disk/upper", "/disk/work"] {
        fs::create_dir(directory).doing("cannot prepare the writable files")?;
    }
    let layers = "lowerdir=/base,upperdir=/disk/upper,workdir=/disk/work";
    mount("overlay", "/overlay", "overlay", MountFlags::NOATIME, layers)?;
    root::mount_agent().doing(format_args!("cannot mount {AGENT_PATH}"))?;
    chroot("/overlay").doing("cannot enter the root filesystem")?;
    std::env::set_current_dir("/")
}

fn set_up_system() -> io::Result<()> {
    mount_kernel_filesystems()?;
    let no_devices = MountFlags::NOSUID | MountFlags::NODEV;
    let no_programs = no_devices | MountFlags::NOEXEC;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, "")?;
    mount("tmpfs", "/dev/shm", "tmpfs", no_devices, "mode=1777")?;
    system::mount_run()?;
    rustix::mount::mount("cgroup", "/sys/fs/cgroup", "cgroup", no_programs, c"cpuacct")
        .doing("cannot mount the cgroups")?;
    for device in UNSAVABLE_DEVICES {
        fs::remove_file(device).doing(format_args!("cannot remove {device}"))?;
    }
    symlink("/proc/1/fd/2", "/dev/console").doing("cannot fill /dev")?;
    fs::create_dir_all("/tmp")?;
    fs::set_permissions("/tmp", std::os::unix::fs::PermissionsExt::from_mode(0o1777))?;
    system::finish_like_a_container()
}
