//! Starts a command's first process.
//!
//! Whatever can block or fail (the user's files, the directory, the program) is left to the child,
//! which reports on its own stderr as a shell would. The agent never waits for it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::{fs, io};

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use crate::listeners::PROXY_PORT;
use crate::user::{DEFAULT_PATH, Image, User};
use crate::wire::Spawn;
use crate::{Doing, checked, say};

const NOT_FOUND: i32 = 127;
const CANNOT_RUN: i32 = 126;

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

/// `prepare` sees the agent's ends before there is a process to clean up after.
pub fn launch(
    spawn: &Spawn,
    defaults: &Defaults,
    cgroup: &str,
    prepare: impl FnMut(&OwnedFd) -> io::Result<()>,
) -> io::Result<Launched> {
    fork(spawn.pty, cgroup, None, prepare, || command_for(spawn, &defaults.image, &defaults.env))
}

/// The child gets its streams, a session and its cgroup, and then runs what `decide` returns.
/// Of the agent's descriptors it keeps only `kept`.
pub fn fork(
    size: Option<(u16, u16)>,
    cgroup: &str,
    kept: Option<&OwnedFd>,
    prepare: impl FnMut(&OwnedFd) -> io::Result<()>,
    decide: impl FnOnce() -> io::Result<std::process::Command>,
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
        let (status, error) = match detach(&theirs, kept, size.is_some(), cgroup).and_then(|()| decide()) {
            Ok(command) => execute(command),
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
    // SAFETY: zeros are the empty signal set, which outlives the call.
    checked(unsafe { libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut()) })
        .map(drop)
}

/// Becomes the command's user in its directory. `env` applies to every command.
pub fn command_for(
    spawn: &Spawn,
    image: &Image,
    env: &BTreeMap<String, String>,
) -> io::Result<std::process::Command> {
    let user = if spawn.internal { User::look_up("0") } else { image.user() }?;
    become_user(&user).doing(format_args!("cannot become user {}", user.uid))?;
    let mut directory = Path::new(image.directory()).to_owned();
    match &spawn.cwd {
        Some(cwd) => directory.push(cwd),
        // A workload that deleted the directory must not lock everyone out.
        None if !directory.is_dir() => directory = "/".into(),
        None => {}
    }
    std::env::set_current_dir(&directory).doing(format_args!("cannot enter {}", directory.display()))?;

    let (program, arguments) =
        spawn.argv.split_first().ok_or_else(|| io::Error::other("the command is empty"))?;
    let mut command = std::process::Command::new(program);
    command.args(arguments).env_clear().env("PATH", DEFAULT_PATH).env("HOME", &user.home);
    if spawn.pty.is_some() {
        command.env("TERM", "xterm-256color");
    }
    command.envs(image.env.iter().filter_map(|pair| pair.split_once('=')));
    // Some clients refuse to start on a SOCKS URL that they have no library for, so all are HTTP.
    let proxy = format!("http://127.0.0.1:{PROXY_PORT}");
    for name in ["http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"] {
        command.env(name, &proxy);
    }
    command.envs(["no_proxy", "NO_PROXY"].map(|name| (name, "localhost,127.0.0.1,::1")));
    command.envs(env).envs(&spawn.env);
    Ok(command)
}

fn become_user(user: &User) -> io::Result<()> {
    if user.uid != 0 {
        // Or it could not open /dev/stdout.
        for stdio in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()] {
            fchown(stdio, Some(user.uid), None)?;
        }
    }
    // SAFETY: the list comes with its length, and the other calls take only numbers.
    unsafe {
        checked(libc::setgroups(user.groups.len(), user.groups.as_ptr()))?;
        checked(libc::setgid(user.gid))?;
        checked(libc::setuid(user.uid)).map(drop)
    }
}

fn execute(mut command: std::process::Command) -> (i32, io::Error) {
    let program = OsString::from(command.get_program());
    let error = command.exec();
    let program = Path::new(&program);
    let (status, cause) = match error.kind() {
        io::ErrorKind::NotFound if program.components().count() > 1 && program.exists() => {
            (NOT_FOUND, "its interpreter or loader was not found".into())
        }
        io::ErrorKind::NotFound => (NOT_FOUND, "command not found".into()),
        _ => (CANNOT_RUN, crate::cause(&error)),
    };
    (status, io::Error::other(format!("{}: {cause}", program.display())))
}
