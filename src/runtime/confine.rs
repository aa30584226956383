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

use rustix::thread::{self, CapabilitySet, Gid, Uid};

use crate::host::{self, files, sparse};
use crate::model::{Context, Error, Result};

/// Above the ranges that distributions and systemd hand out, and below 2³¹.
const FIRST_ID: u32 = 0x7100_0000;
const IDS: u32 = 1 << 24;
const OPT_OUT: &str = "TORPOR_UNCONFINED";

pub const READ: u32 = 0o044;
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
pub fn drop_root(command: &mut Command, needs_kvm: bool) {
    let kvm = Path::new("/dev/kvm").metadata().ok().filter(|_| needs_kvm);
    let (id, groups) = (fresh_id(), Vec::from_iter(kvm.map(|device| Gid::from_raw(device.gid()))));
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    // SAFETY: these are plain system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            thread::set_thread_groups(&groups)?;
            thread::set_thread_res_gid(group, group, group)?;
            Ok(thread::set_thread_res_uid(user, user, user)?)
        });
    }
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
