//! Puts a sandbox in namespaces of its own, as `runsc` does for a user who is not root.
//!
//! There it is the user `nobody`, with the three capabilities that it needs to move into an empty root. It then
//! gives those up, and confines itself with seccomp.

use std::ffi::CStr;
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::process::{DumpableBehavior, getegid, geteuid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

const NOBODY: u32 = 65534;
const NAMESPACES: libc::c_int = libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS;
const CAPABILITIES: [CapabilitySet; 3] =
    [CapabilitySet::SYS_ADMIN, CapabilitySet::SYS_CHROOT, CapabilitySet::SETPCAP];

/// Tells which process runs the command.
pub struct RealChild(PipeReader);

impl RealChild {
    /// Call it once the command has been spawned and dropped. Nothing means that the namespaces were refused.
    pub fn pid(mut self) -> Option<u32> {
        let mut pid = [0; 4];
        self.0.read_exact(&mut pid).ok()?;
        Some(u32::from_ne_bytes(pid))
    }
}

/// Only a new process can be the first in a pid namespace. So the child that `command` spawns makes a sibling,
/// which goes on to run the command, and exits.
pub fn isolate(command: &mut Command) -> io::Result<RealChild> {
    let (reader, writer) = io::pipe()?;
    // SAFETY: between fork and exec this makes only system calls, and allocates nothing. Without a new stack,
    // `clone` returns twice as `fork` does.
    unsafe {
        command.pre_exec(move || {
            // A process that has dropped root may not write its own maps of ids without this.
            set_dumpable_behavior(DumpableBehavior::Dumpable)?;
            let (user, group) = (geteuid().as_raw(), getegid().as_raw());
            let flags = (NAMESPACES | libc::CLONE_PARENT) as libc::c_ulong;
            match libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) {
                0 => become_nobody(user, group),
                -1 => Err(io::Error::last_os_error()),
                pid => {
                    let _ = rustix::io::write(&writer, &(pid as u32).to_ne_bytes());
                    libc::_exit(0)
                }
            }
        });
    }
    Ok(RealChild(reader))
}

fn become_nobody(user: u32, group: u32) -> io::Result<()> {
    write_line(c"/proc/self/setgroups", format_args!("deny"))?;
    write_line(c"/proc/self/uid_map", format_args!("{NOBODY} {user} 1"))?;
    write_line(c"/proc/self/gid_map", format_args!("{NOBODY} {group} 1"))?;
    let kept = CapabilitySet::from_iter(CAPABILITIES);
    thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: kept })?;
    for capability in CAPABILITIES {
        thread::configure_capability_in_ambient_set(capability, true)?;
    }
    Ok(())
}

/// These files take their whole contents in one write.
fn write_line(path: &CStr, line: std::fmt::Arguments) -> io::Result<()> {
    let mut buffer = io::Cursor::new([0; 32]);
    buffer.write_fmt(line)?;
    let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, &buffer.get_ref()[..buffer.position() as usize])?;
    Ok(())
}
