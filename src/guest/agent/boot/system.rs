//! Sets up what programs expect of a Linux system: the usual mounts, devices, limits and the loopback
//! interface.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use rustix::mount::MountFlags;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit};

use super::{mount, mount_kernel_filesystems, path_of};
use crate::{Doing, checked, say};

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/core", "/proc/kcore"),
];

/// As in a container, an image's user may listen on any port and use `ping`.
const KERNEL_SETTINGS: [(&str, &str); 2] = [
    ("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0"),
    ("/proc/sys/net/ipv4/ping_group_range", "0 2147483647"),
];

/// The most memory that the image's files in `/run` may take.
const MOST_RUN_BYTES: u64 = 8 << 20;
const PAGE_BYTES: u64 = 4096;

pub fn set_up() -> io::Result<()> {
    mount_kernel_filesystems()?;
    let no_devices = MountFlags::NOSUID | MountFlags::NODEV;
    let no_programs = no_devices | MountFlags::NOEXEC;
    let terminals = "gid=5,mode=620,ptmxmode=666";
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, terminals)?;
    mount("tmpfs", "/dev/shm", "tmpfs", no_devices, "mode=1777")?;
    // Not every kernel has message queues.
    let _ = mount("mqueue", "/dev/mqueue", "mqueue", no_programs, "");
    mount_run()?;
    // Without `favordynmods` (Linux 6.0), each command waits out an RCU grace period to join its cgroup.
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", no_programs, "favordynmods")
        .or_else(|_| mount("cgroup2", "/sys/fs/cgroup", "cgroup2", no_programs, ""))?;
    for (link, target) in DEVICE_LINKS {
        symlink(target, link).doing("cannot fill /dev")?;
    }
    finish_like_a_container()?;
    for (setting, value) in KERNEL_SETTINGS {
        let _ = fs::write(setting, value);
    }
    bring_up_loopback().doing("cannot bring up the loopback interface")
}

/// Does what a container engine does last, whatever the kernel.
pub fn finish_like_a_container() -> io::Result<()> {
    // `fusermount` cannot unmount without this link.
    let _ = fs::create_dir_all("/etc").and_then(|()| symlink("/proc/mounts", "/etc/mtab"));
    let files = Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) };
    rustix::process::setrlimit(Resource::Nofile, files).doing("cannot raise the limit on open files")?;
    rustix::thread::set_thread_groups(&[rustix::process::Gid::ROOT]).doing("cannot join root's group")
}

/// Mounts `/run` in memory. It starts as a copy of the image's, where servers expect their directories.
pub fn mount_run() -> io::Result<()> {
    let in_image = File::open("/run");
    mount("tmpfs", "/run", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, "mode=755")?;
    fs::create_dir("/run/torpor").doing("cannot fill /run")?;
    if let Ok(in_image) = in_image
        && let Err(error) = copy_contents(&path_of(&in_image), Path::new("/run"))
    {
        say(format_args!("/run lacks some of the image's files: {error}"));
    }
    if fs::create_dir("/run/lock").is_ok() {
        fs::set_permissions("/run/lock", Permissions::from_mode(0o1777))?;
    }
    Ok(())
}

/// Copies directories, files and links with their owners and modes. What `to` has already is left alone.
fn copy_contents(from: &Path, to: &Path) -> io::Result<()> {
    let mut room = MOST_RUN_BYTES;
    let mut pending = vec![(from.to_owned(), to.to_owned())];
    while let Some((from, to)) = pending.pop() {
        for entry in fs::read_dir(&from)? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            let copy = to.join(entry.file_name());
            if copy.symlink_metadata().is_ok() {
                continue;
            }
            room = room.checked_sub(metadata.len().max(PAGE_BYTES)).ok_or(io::ErrorKind::FileTooLarge)?;
            if metadata.is_dir() {
                fs::create_dir(&copy)?;
                pending.push((entry.path(), copy.clone()));
            } else if metadata.is_file() {
                fs::write(&copy, fs::read(entry.path())?)?;
            } else if metadata.is_symlink() {
                symlink(fs::read_link(entry.path())?, &copy)?;
            } else {
                continue;
            }
            lchown(&copy, Some(metadata.uid()), Some(metadata.gid()))?;
            if !metadata.is_symlink() {
                fs::set_permissions(&copy, metadata.permissions())?;
            }
        }
    }
    Ok(())
}

fn bring_up_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as _;
    // SAFETY: this ioctl reads one `ifreq`, which outlives the call.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) }).map(drop)
}
