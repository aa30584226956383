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

use crate::boot::login;
use crate::user::Image;
use crate::wire::CANNOT_RUN;
use crate::{Doing, checked, exec_plan, say};

/// gVisor refuses a range of descriptors that goes beyond this.
const HIGHEST_DESCRIPTOR: u32 = i32::MAX as u32;

pub struct Launched {
    pub pid: Pid,
    pub stdin: OwnedFd,
    /// Stdout and stderr, or a pty alone.
    pub outputs: [Option<OwnedFd>; 2],
}

/// The settings that apply to every command.
pub struct Defaults {
    pub image: Image,
    pub env: BTreeMap<String, String>,
}

impl Defaults {
    pub fn new(image: Image) -> Self {
        let defaults = Self { image, env: BTreeMap::new() };
        defaults.publish_for_logins();
        defaults
    }

    /// Every wake calls this, so it touches no file unless a variable has changed.
    pub fn set_env(&mut self, env: BTreeMap<String, String>) {
        if env != self.env {
            self.env = env;
            self.publish_for_logins();
        }
    }

    fn publish_for_logins(&self) {
        let proxy = exec_plan::proxy_url();
        let own = self.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        if let Err(error) = login::publish(exec_plan::common_variables(&self.image, &proxy).chain(own)) {
            say(error);
        }
    }
}

/// What a child needs before it knows which command it will run.
pub struct ChildSetup<'a> {
    /// Rows and columns. Without them the child gets pipes.
    pub pty_size: Option<(u16, u16)>,
    pub image: &'a Image,
    /// The `cgroup.procs` file through which the child joins its cgroup.
    pub cgroup_procs: &'a str,
    /// The one descriptor of the agent's that stays open in the child.
    pub inherited: Option<&'a OwnedFd>,
}

/// Both ends of a command's standard streams.
struct Streams {
    stdin: OwnedFd,
    outputs: [Option<OwnedFd>; 2],
    child_ends: [OwnedFd; 3],
}

impl Streams {
    fn pty(rows: u16, columns: u16) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        resize(&master, rows, columns)?;
        let terminal =
            rustix::fs::open(pty::ptsname(&master, Vec::new())?, flags.into(), rustix::fs::Mode::empty())?;
        Ok(Self {
            stdin: master.try_clone()?,
            outputs: [Some(master), None],
            child_ends: [terminal.try_clone()?, terminal.try_clone()?, terminal],
        })
    }

    fn pipes() -> io::Result<Self> {
        let (child_stdin, stdin) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stdout, child_stdout) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stderr, child_stderr) = pipe_with(PipeFlags::CLOEXEC)?;
        Ok(Self {
            stdin,
            outputs: [Some(stdout), Some(stderr)],
            child_ends: [child_stdin, child_stdout, child_stderr],
        })
    }
}

/// Forks a child with its own streams, session and cgroup, which then executes what `get_plan` returns.
///
/// `watch` is given the agent's end of each stream before the fork, so its failure leaves no process behind.
pub fn fork(
    setup: &ChildSetup,
    watch: impl FnMut(&OwnedFd) -> io::Result<()>,
    get_plan: impl FnOnce() -> io::Result<Vec<u8>>,
) -> io::Result<Launched> {
    let Streams { stdin, outputs, child_ends } = match setup.pty_size {
        Some((rows, columns)) => Streams::pty(rows, columns)?,
        None => Streams::pipes()?,
    };
    outputs.iter().flatten().chain([&stdin]).try_for_each(watch)?;
    // SAFETY: the agent has one thread, so the child may do anything that the parent could.
    if let Some(pid) = Pid::from_raw(checked(unsafe { libc::fork() })?) {
        return Ok(Launched { pid, stdin, outputs });
    }
    let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        exec_plan::set_common_environment(setup.image, setup.pty_size.is_some());
        let (status, error) = match separate_from_agent(&child_ends, setup).and_then(|()| get_plan()) {
            Ok(plan) => exec_plan::execute(&plan, setup.image),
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

/// Runs in the child, and replaces the descriptors, session, cgroup and signal state that it got from the
/// agent.
fn separate_from_agent([stdin, stdout, stderr]: &[OwnedFd; 3], setup: &ChildSetup) -> io::Result<()> {
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    rustix::stdio::dup2_stderr(stderr)?;
    // A child that freezes before its exec must not hold the agent's sockets and pipes open.
    let kept = setup.inherited.map_or(2, |descriptor| descriptor.as_raw_fd() as u32);
    for (first, last) in [(3, kept - 1), (kept + 1, HIGHEST_DESCRIPTOR)] {
        if first <= last {
            // SAFETY: this process uses and drops none of those descriptors from here on.
            unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
        }
    }
    rustix::process::setsid()?;
    if setup.pty_size.is_some() {
        rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
    }
    fs::write(setup.cgroup_procs, "0").doing("cannot join the command's cgroup")?;
    // SAFETY: the default installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    // SAFETY: zeros are the empty signal set, which outlives the call.
    checked(unsafe { libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut()) })
        .map(drop)
}
