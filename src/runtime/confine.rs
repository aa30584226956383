//! What root does so that no VMM runs as root. Each gets a user id that nothing else has.
//!
//! Such a user cannot walk through the home, so all that a VMM opens is linked into its own directory.
//! The modes given here open those files to it and to nobody else: every other way to them is private.

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use rustix::fs::{CWD, Dev, FileType, Mode};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{self, CapabilitySet, Gid, Uid, UnshareFlags};

use crate::host::{self, files, sparse};
use crate::model::{Context, Error, Result};

/// Above the ranges that distributions and systemd hand out, and below 2³¹.
const FIRST_ID: u32 = 0x7100_0000;
const IDS: u32 = 1 << 24;
const OPT_OUT: &str = "TORPOR_UNCONFINED";

const GROUP_READ_WRITE: u32 = 0o060;

pub const READ: u32 = 0o044;
pub const RUN: u32 = 0o055;
pub const WRITE: u32 = 0o066;

static VERDICT: LazyLock<Option<Result<()>>> =
    LazyLock::new(|| rustix::process::geteuid().is_root().then(examine));

/// Nothing for an ordinary user, whose VMMs run as that user. For root, whether they can be confined.
pub fn verdict() -> Option<Result<()>> {
    VERDICT.clone()
}

pub fn is_on() -> bool {
    matches!(*VERDICT, Some(Ok(())))
}

fn examine() -> Result<()> {
    let refuse = |why: &str| {
        Err(Error::unavailable(format!("VMMs run as root: {why}")).hint("run Torpor as an ordinary user"))
    };
    let needed = CapabilitySet::SETUID
        | CapabilitySet::SETGID
        | CapabilitySet::KILL
        | CapabilitySet::SYS_PTRACE
        | CapabilitySet::DAC_OVERRIDE;
    let maps_all_ids = |file: &str| {
        std::fs::read_to_string(file).is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
    };
    if std::env::var_os(OPT_OUT).is_some_and(|value| !value.is_empty()) {
        refuse(&format!("{OPT_OUT} is set"))
    } else if !thread::capabilities(None)?.effective.contains(needed) {
        refuse("this container cannot run and inspect another user's process")
    } else if !["/proc/self/uid_map", "/proc/self/gid_map"].into_iter().all(maps_all_ids) {
        refuse("this user namespace has no spare user ids")
    } else {
        Ok(())
    }
}

/// For a user and a group. No process has it.
pub fn fresh_id() -> u32 {
    let processes = files::entries(Path::new("/proc"));
    let taken: Vec<u32> =
        processes.iter().filter_map(|(_, process)| Some(process.metadata().ok()?.uid())).collect();
    let mut drawn = std::iter::repeat_with(|| FIRST_ID + u32::from_le_bytes(host::random()) % IDS);
    drawn.find(|id| !taken.contains(id)).unwrap_or(FIRST_ID)
}

/// Has the command run under a fresh id, from after it has entered its directory.
pub fn drop_root(command: &mut Command, needs_kvm: bool) -> Result<()> {
    let id = fresh_id();
    let user = Uid::from_raw(id);
    let group = Gid::from_raw(id);
    let mut groups = Vec::new();
    let mut private_device = None;
    if needs_kvm {
        let device = Path::new("/dev/kvm").metadata().context("cannot examine /dev/kvm")?;
        if device.mode() & GROUP_READ_WRITE == GROUP_READ_WRITE {
            groups.push(Gid::from_raw(device.gid()));
        } else {
            check_can_mount()?;
            private_device = Some(device.rdev());
        }
    }
    // SAFETY: these are plain system calls that allocate nothing, which is safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            if let Some(device) = private_device {
                mount_private_kvm(device, user)?;
            }
            thread::set_thread_groups(&groups)?;
            thread::set_thread_res_gid(group, group, group)?;
            Ok(thread::set_thread_res_uid(user, user, user)?)
        });
    }
    Ok(())
}

fn check_can_mount() -> Result<()> {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::MKNOD | CapabilitySet::CHOWN;
    if thread::capabilities(None)?.effective.contains(needed) {
        return Ok(());
    }
    Err(Error::unavailable(
        "/dev/kvm is root's alone, and this container cannot give a VMM a node of its own",
    )
    .hint("chmod g+rw /dev/kvm"))
}

/// Covers `/dev/kvm` with a node that `owner` may open, in a mount namespace that only this process has.
///
/// This is for a host without udev, where the device is root's alone. QEMU before 9.0 cannot be handed
/// an open descriptor, and the host's own node must stay as it is.
fn mount_private_kvm(device: Dev, owner: Uid) -> rustix::io::Result<()> {
    // SAFETY: a new mount namespace leaves every descriptor as it is.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS)? };
    mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    // The node needs a filesystem, which is mounted for a moment on a directory that every host has.
    mount::mount(c"tmpfs", c"/proc", c"tmpfs", MountFlags::NOSUID | MountFlags::NOEXEC, None)?;
    rustix::fs::mknodat(CWD, c"/proc/kvm", FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, device)?;
    rustix::fs::chown(c"/proc/kvm", Some(owner), None)?;
    mount::mount_bind(c"/proc/kvm", c"/dev/kvm")?;
    mount::unmount(c"/proc", UnmountFlags::DETACH)
}

/// Adds to a file's mode.
pub fn permit(path: &Path, mode: u32) -> Result<()> {
    let permitted = path.metadata().and_then(|file| {
        if file.mode() & mode == mode {
            return Ok(());
        }
        std::fs::set_permissions(path, Permissions::from_mode(file.mode() | mode))
    });
    permitted.with_context(|| format!("cannot open {} to its VMM", path.display()))
}

/// Lets a confined VMM open these files of its directory. A symbolic link gives way to its target.
pub fn expose(directory: &Path, wanted: &[(&str, u32)]) -> Result<()> {
    if !is_on() {
        return Ok(());
    }
    for &(name, mode) in wanted {
        let path = directory.join(name);
        if let Ok(target) = std::fs::read_link(&path) {
            files::remove(&path)?;
            if std::fs::hard_link(&target, &path).is_err() {
                sparse::copy(&target, &path)?;
            }
        }
        permit(&path, mode)?;
    }
    Ok(())
}

/// An empty file for a VMM to write, which it cannot swap for a link to another.
pub fn create_output(path: &Path) -> Result<()> {
    files::create(path)?;
    permit(path, WRITE)
}

/// Closes it again, since other VMMs may come to map it.
pub fn take_output(path: &Path) -> Result<()> {
    Ok(std::fs::set_permissions(path, Permissions::from_mode(0o600))?)
}
