//! Starts a command's first process.
//!
//! Whatever can block or fail (the user's files, the directory, the program) is left to the child,
//! which reports on its own stderr as a shell would. The agent never waits for it.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use crate::order::{self, CANNOT_RUN};
use crate::user::Image;
use crate::{Doing, checked, say};

pub struct Launched {
    pub pid: Pid,
    pub stdin: OwnedFd,
    /// Stdout and stderr, or a pty alone.
    pub outputs: [Option<OwnedFd>; 2],
}

/// What applies to every command.
pub struct Defaults {
    pub image: Image,
    pub env: BTreeMap<String, String>,
}

/// The child gets its streams, a session and its cgroup, and then carries out the order that `decide` returns.
/// Of the agent's descriptors it keeps only `kept`.
///
/// `prepare` sees the agent's ends before there is a process to clean up after.
pub fn fork(
    size: Option<(u16, u16)>,
    (image, cgroup): (&Image, &str),
    kept: Option<&OwnedFd>,
    prepare: impl FnMut(&OwnedFd) -> io::Result<()>,
    decide: impl FnOnce() -> io::Result<Vec<u8>>,
) -> io::Result<Launched> {
    let (stdin, outputs, theirs) = match size {
        Some((rows, columns)) => {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let master = pty::openpt(flags)?;
            pty::unlockpt(&master)?;
            resize(&master, rows, columns)?;
            let terminal = pty::ioctl_tiocgptpeer(&master, flags)?;
            (
                master.try_clone()?,
                [Some(master), None],
                [terminal.try_clone()?, terminal.try_clone()?, terminal],
            )
        }
        None => {
            let pipe = || pipe_with(PipeFlags::CLOEXEC);
            let (input, output, errors) = (pipe()?, pipe()?, pipe()?);
            (input.1, [Some(output.0), Some(errors.0)], [input.0, output.1, errors.1])
        }
    };
    outputs.iter().flatten().chain([&stdin]).try_for_each(prepare)?;
    // SAFETY: the agent has one thread, so the child may do anything that the parent could.
    if let Some(pid) = Pid::from_raw(checked(unsafe { libc::fork() })?) {
        return Ok(Launched { pid, stdin, outputs });
    }
    let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        order::set_common_environment(image, size.is_some());
        let (status, error) = match detach(&theirs, kept, size.is_some(), cgroup).and_then(|()| decide()) {
            Ok(order) => order::carry_out(&order, image),
            Err(error) => (CANNOT_RUN, error),
        };
        say(error);
        status
    }));
    // SAFETY: it ends the process without dropping descriptors that are closed already.
    unsafe { libc::_exit(status.unwrap_or(CANNOT_RUN)) }
}

pub fn resize(master: &OwnedFd, rows: u16, columns: u16) -> io::Result<()> {
    Ok(termios::tcsetwinsize(master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}

fn detach(
    [stdin, stdout, stderr]: &[OwnedFd; 3],
    kept: Option<&OwnedFd>,
    has_pty: bool,
    cgroup: &str,
) -> io::Result<()> {
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    rustix::stdio::dup2_stderr(stderr)?;
    // A child that freezes before its exec must not hold the agent's sockets and pipes open.
    let kept = kept.map_or(2, |it| it.as_raw_fd() as u32);
    for (first, last) in
        [(3, kept - 1), (kept + 1, u32::MAX)].into_iter().filter(|(first, last)| first <= last)
    {
        // SAFETY: this process uses and drops none of those descriptors from here on.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
    }
    rustix::process::setsid()?;
    if has_pty {
        rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
    }
    fs::write(cgroup, "0").doing("cannot join the command's cgroup")?;
    // SAFETY: the default installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    // SAFETY: zeros are the empty signal set, which outlives the call.
    checked(unsafe { libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut()) })
        .map(drop)
}
