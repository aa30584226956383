//! Boots the guest: from the initramfs to a root filesystem that commands can run in.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, chown, chroot, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mount::{self, MountFlags};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit};

use crate::transport::Transport;
use crate::user::{Image, WORKSPACE};
use crate::{AGENT_PATH, Doing, checked, say};

const DEVICE_TIMEOUT: Duration = Duration::from_secs(30);
const LINK_DIRECTORY: &str = "/usr/local/bin";

pub fn boot() -> io::Result<(Transport, Image)> {
    mount_kernel_filesystems()?;
    let command_line = fs::read_to_string("/proc/cmdline").doing("cannot read the kernel command line")?;
    let channel = command_line.split_whitespace().find_map(|word| word.strip_prefix("torpor.channel="));
    let Some(channel @ ("vsock" | "serial")) = channel else {
        return Err(io::Error::other("the kernel command line needs torpor.channel=vsock or serial"));
    };
    load_modules("common")?;
    load_modules(channel)?;
    // The initramfs is memory that every snapshot would carry.
    let _ = fs::remove_dir_all("/modules");
    enter_root()?;
    set_up_system()?;
    let mut image = Image::load()?;
    // A full disk must not keep its owner from booting it to make room.
    if let Err(error) = make_workspace(&image) {
        say(error);
    }
    link_agent(&mut image);
    let transport = match channel {
        "vsock" => Transport::vsock().doing("cannot listen on vsock")?,
        _ => wait_for_device(Transport::serial).doing("cannot open the virtio-serial port")?,
    };
    Ok((transport, image))
}

/// Retries `attempt`, because devices appear some time after their drivers load and a node can exist
/// before it opens.
fn wait_for_device<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < DEVICE_TIMEOUT => std::thread::sleep(Duration::from_millis(2)),
            outcome => return outcome,
        }
    }
}

fn mount(
    source: impl AsRef<Path>,
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &str,
) -> io::Result<()> {
    let mounted = fs::create_dir_all(target).or_else(|_| {
        // An image, or a workload before a reboot, left something else there.
        fs::remove_file(target)?;
        fs::create_dir(target)
    });
    let options = CString::new(options)?;
    mounted
        .and_then(|()| Ok(mount::mount(source.as_ref(), target, kind, flags, options.as_c_str())?))
        .doing(format_args!("cannot mount {kind} on {target}"))
}

fn mount_kernel_filesystems() -> io::Result<()> {
    let no_programs = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", "/proc", "proc", no_programs, "")?;
    mount("sysfs", "/sys", "sysfs", no_programs, "")?;
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, "")
}

fn load_modules(set: &str) -> io::Result<()> {
    // A kernel with everything built in has none.
    let Ok(entries) = fs::read_dir(Path::new("/modules").join(set)) else { return Ok(()) };
    let mut paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        match rustix::system::finit_module(File::open(&path)?, c"", 0) {
            // A module for a CPU feature that is absent declines, and a generic one stands in.
            Ok(()) | Err(Errno::EXIST | Errno::NODEV) => {}
            Err(error) => return Err(error).doing(format_args!("cannot load {}", path.display())),
        }
    }
    Ok(())
}

fn disk_attribute(disk: &str, name: &str) -> String {
    fs::read_to_string(format!("/sys/block/{disk}/{name}")).unwrap_or_default().trim().into()
}

pub fn find_disk(read_only: bool) -> io::Result<String> {
    let names =
        fs::read_dir("/sys/block")?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    names
        .filter(|name| name.starts_with("vd") && Path::new("/dev").join(name).exists())
        .find(|name| disk_attribute(name, "ro") == if read_only { "1" } else { "0" })
        .ok_or_else(|| io::Error::other("no such virtio disk"))
}

fn enter_root() -> io::Result<()> {
    let base = wait_for_device(|| find_disk(true)).doing("cannot find the base image")?;
    let disk = wait_for_device(|| find_disk(false)).doing("cannot find the writable disk")?;
    mount(format!("/dev/{base}"), "/base", "squashfs", MountFlags::RDONLY, "")?;
    // `noatime` and these two options keep the host's file sparse and its snapshots small.
    let options = match disk_attribute(&disk, "queue/discard_max_bytes").as_str() {
        "" | "0" => "noinit_itable",
        _ => "noinit_itable,discard",
    };
    mount(format!("/dev/{disk}"), "/disk", "ext4", MountFlags::NOATIME, options)?;
    for directory in ["/disk/upper", "/disk/work"] {
        fs::create_dir_all(directory).doing("cannot prepare the writable disk")?;
    }
    let layers = "lowerdir=/base,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on";
    mount("overlay", "/overlay", "overlay", MountFlags::NOATIME, layers)?;
    mount_agent().doing(format_args!("cannot mount {AGENT_PATH}"))?;
    std::env::set_current_dir("/overlay")?;
    mount::mount_move(".", "/").doing("cannot move the root filesystem")?;
    chroot(".").doing("cannot enter the root filesystem")?;
    std::env::set_current_dir("/")
}

fn mount_agent() -> io::Result<()> {
    let target = format!("/overlay{AGENT_PATH}");
    fs::create_dir_all("/overlay/.torpor")?;
    if !fs::symlink_metadata(&target).is_ok_and(|metadata| metadata.is_file()) {
        let _ = fs::remove_file(&target);
        File::create(&target)?;
    }
    mount::mount_bind("/init", &target)?;
    Ok(mount::mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, "")?)
}

/// Sets up what programs expect of a Linux system: the usual mounts, limits and the loopback interface.
fn set_up_system() -> io::Result<()> {
    mount_kernel_filesystems()?;
    let no_devices = MountFlags::NOSUID | MountFlags::NODEV;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, "gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", no_devices, "mode=1777")?;
    mount("tmpfs", "/tmp", "tmpfs", no_devices, "mode=1777")?;
    mount("tmpfs", "/run", "tmpfs", no_devices, "mode=755")?;
    // Without `favordynmods` (Linux 6.0), each command waits out an RCU grace period to join its cgroup.
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", no_devices, "favordynmods")
        .or_else(|_| mount("cgroup2", "/sys/fs/cgroup", "cgroup2", no_devices, ""))?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}")).doing("cannot fill /dev")?;
    }
    for directory in ["/run/torpor", "/run/lock"] {
        fs::create_dir(directory).doing("cannot fill /run")?;
    }
    let files = Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) };
    rustix::process::setrlimit(Resource::Nofile, files).doing("cannot raise the limit on open files")?;
    rustix::thread::set_thread_groups(&[rustix::process::Gid::ROOT]).doing("cannot join root's group")?;
    // As in a container, an image's user may listen on any port.
    let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    bring_up_loopback().doing("cannot bring up the loopback interface")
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

fn make_workspace(image: &Image) -> io::Result<()> {
    fs::create_dir_all(WORKSPACE).doing(format_args!("cannot create {WORKSPACE}"))?;
    let user = image.user()?;
    if user.uid != 0 && fs::metadata(WORKSPACE)?.uid() == 0 {
        chown(WORKSPACE, Some(user.uid), Some(user.gid))?;
    }
    let directory = image.directory();
    if !Path::new(directory).exists() {
        fs::create_dir_all(directory).doing(format_args!("cannot create {directory}"))?;
        chown(directory, Some(user.uid), Some(user.gid))?;
    }
    Ok(())
}

/// Puts the agent on the PATH. A link in a standard directory still works after a login shell resets PATH.
fn link_agent(image: &mut Image) {
    let link = Path::new(LINK_DIRECTORY).join("torpor-guest");
    let _ = fs::create_dir_all(LINK_DIRECTORY).and_then(|()| symlink(AGENT_PATH, &link));
    let path = image.path();
    if !link.exists() || !path.split(':').any(|directory| directory == LINK_DIRECTORY) {
        image.env.push(format!("PATH={path}:/.torpor"));
    }
}
