//! Boots the guest: from the initramfs to a root filesystem that commands can run in.

mod direct;
mod drop_ins;
pub mod helpers;
pub mod login;
mod modules;
mod overlay;
mod patched_code;
mod root;
pub mod sandbox;
mod system;

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::mount::MountFlags;

pub use self::direct::DIRECT_DIRECTORIES;
pub use self::root::find_disk;
use crate::cgroups::Cgroups;
use crate::net::Attachment;
use crate::transport::Transport;
use crate::user::{Image, WORKSPACE};
use crate::{AGENT_PATH, Doing, say};

const DEVICE_TIMEOUT: Duration = Duration::from_secs(30);
const LINK_DIRECTORY: &str = "/usr/local/bin";

/// What the start-up hands to the agent's loop.
pub struct Booted {
    pub transport: Transport,
    pub image: Image,
    pub cgroups: Cgroups,
    /// Without it, only the proxy and forwards lead out of the guest.
    pub network: io::Result<Attachment>,
    pub kernel: KernelFeatures,
}

/// The things in which the kernels that a guest can run on differ.
#[derive(Clone, Copy)]
pub struct KernelFeatures {
    /// Its clock and its random generator are part of a snapshot. Otherwise they are the host's.
    pub has_own_clock_and_entropy: bool,
    pub has_fanotify: bool,
    pub has_oom_killer: bool,
}

const LINUX: KernelFeatures =
    KernelFeatures { has_own_clock_and_entropy: true, has_fanotify: true, has_oom_killer: true };

pub fn boot() -> io::Result<Booted> {
    mount_kernel_filesystems()?;
    let command_line = fs::read_to_string("/proc/cmdline").doing("cannot read the kernel command line")?;
    let channel = command_line.split_whitespace().find_map(|word| word.strip_prefix("torpor.channel="));
    let Some(channel @ ("vsock" | "serial")) = channel else {
        return Err(io::Error::other("the kernel command line needs torpor.channel=vsock or serial"));
    };
    modules::load_at_boot(channel)?;
    let initramfs = File::open("/")?;
    root::enter()?;
    system::set_up()?;
    let disk = path_of(&initramfs).join("disk");
    direct::mount_all(&disk);
    if let Err(error) = modules::offer_on_demand(&path_of(&initramfs)) {
        say(format_args!("no more kernel modules can be loaded: {error}"));
    }
    let image = prepare_image()?;
    helpers::link();
    let _ = root::reserve_room(&disk);
    let transport = match channel {
        "vsock" => Transport::vsock().doing("cannot listen on vsock")?,
        _ => wait_for_device(Transport::serial).doing("cannot open the virtio-serial port")?,
    };
    Ok(Booted {
        transport,
        image,
        cgroups: Cgroups::with_freezer()?,
        network: Attachment::tun(),
        kernel: LINUX,
    })
}

/// Reads the image's settings, and adds to its files what every guest has.
fn prepare_image() -> io::Result<Image> {
    let mut image = Image::load()?;
    // A full disk must not keep its owner from booting it to make room.
    if let Err(error) = make_workspace(&image) {
        say(error);
    }
    if let Err(error) = drop_ins::install() {
        say(error);
    }
    link_agent(&mut image);
    Ok(image)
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

/// A path to an open directory, which works even when a mount or a change of root has hidden its own.
fn path_of(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}", directory.as_raw_fd()).into()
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
        .and_then(|()| Ok(rustix::mount::mount(source.as_ref(), target, kind, flags, options.as_c_str())?))
        .doing(format_args!("cannot mount {kind} on {target}"))
}

fn mount_kernel_filesystems() -> io::Result<()> {
    let no_programs = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", "/proc", "proc", no_programs, "")?;
    mount("sysfs", "/sys", "sysfs", no_programs, "")?;
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, "")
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
