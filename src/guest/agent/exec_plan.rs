//! The plan that tells a child of the agent what to run, and the code with which it becomes that command.
//!
//! A plan is flat bytes, and variables go straight into the process's own environment, so that a spare
//! process has almost nothing left to do after a wake. The first byte says what kind of command it
//! is. Words follow, each ended by a NUL: the user, the directory, any number of `NAME=value`, an empty
//! word, the program and its arguments. An empty user or directory stands for the usual one.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::fchown;
use std::path::Path;

use rustix::process::chdir;

use crate::listeners::PROXY_PORT;
use crate::user::{DEFAULT_PATH, Image, User};
use crate::wire::{CANNOT_RUN, Spawn};
use crate::{Doing, checked};

const NOT_FOUND: i32 = 127;
/// The kinds of command.
const ORDINARY: u8 = 0;
const INTERNAL: u8 = 1;
const JOB: u8 = 2;

/// Encodes the plan for `spawn`. The variables in `env` apply to every command, and `spawn` may override
/// them.
pub fn encode(spawn: &Spawn, env: &BTreeMap<String, String>) -> Vec<u8> {
    let mut plan = Vec::with_capacity(256);
    plan.push(match (spawn.internal, &spawn.job) {
        (true, _) => INTERNAL,
        (false, Some(_)) => JOB,
        (false, None) => ORDINARY,
    });
    let mut push_word = |pieces: &[&str]| {
        for piece in pieces {
            plan.extend_from_slice(piece.as_bytes());
        }
        plan.push(0);
    };
    push_word(&[spawn.user.as_deref().unwrap_or_default()]);
    push_word(&[spawn.cwd.as_deref().unwrap_or_default()]);
    for (name, value) in env.iter().chain(&spawn.env) {
        push_word(&[name, "=", value]);
    }
    push_word(&[]);
    for word in &spawn.argv {
        push_word(&[word]);
    }
    plan
}

fn set_variable(name: &str, value: &str, replaces: bool) {
    if let (Ok(name), Ok(value)) = (CString::new(name), CString::new(value)) {
        // SAFETY: the process has one thread, and the call copies both strings.
        unsafe { libc::setenv(name.as_ptr(), value.as_ptr(), replaces.into()) };
    }
}

/// Some clients refuse to start on a SOCKS URL that they have no library for, so all get this HTTP one.
pub fn proxy_url() -> String {
    format!("http://127.0.0.1:{PROXY_PORT}")
}

/// The variables that every command has before its VM's and its own. If a name repeats, the last wins.
pub fn common_variables<'a>(image: &'a Image, proxy: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    let proxies = ["http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"];
    std::iter::once(("PATH", DEFAULT_PATH))
        .chain(image.env.iter().filter_map(|pair| pair.split_once('=')))
        .chain(proxies.map(|name| (name, proxy)))
        .chain(["no_proxy", "NO_PROXY"].map(|name| (name, "localhost,127.0.0.1,::1")))
}

/// Replaces this process's environment with the variables that do not depend on the plan.
pub fn set_common_environment(image: &Image, has_pty: bool) {
    // SAFETY: the process has one thread, and holds no pointer into its environment.
    unsafe { libc::clearenv() };
    if has_pty {
        set_variable("TERM", "xterm-256color", true);
    }
    for (name, value) in common_variables(image, &proxy_url()) {
        set_variable(name, value, true);
    }
}

/// Replaces this process with the plan's program. It returns only on failure, with the status that
/// a shell would give. A plan of Torpor's own that has no program only shows that one could start.
pub fn execute(plan: &[u8], image: &Image) -> (i32, io::Error) {
    let is_internal = plan.first() == Some(&INTERNAL);
    let is_job = plan.first() == Some(&JOB);
    let mut rest = plan.get(1..).unwrap_or_default();
    let mut words = std::iter::from_fn(|| {
        let word = CStr::from_bytes_until_nul(rest).ok()?;
        rest = &rest[word.count_bytes() + 1..];
        Some(word)
    });
    let user = match words.next().and_then(|word| word.to_str().ok()) {
        Some(named) if !named.is_empty() => User::look_up(named),
        _ if is_internal => User::look_up("0"),
        _ if is_job => image.user_of_jobs(),
        _ => image.user(),
    };
    let prepared = user.and_then(|user| {
        become_user(&user).doing(format_args!("cannot become user {}", user.uid))?;
        set_variable("HOME", &user.home, false);
        let cwd = words.next().unwrap_or_default();
        if is_job { prepare_job(image, &user, cwd) } else { enter_directory(image, cwd) }
    });
    if let Err(error) = prepared {
        return (CANNOT_RUN, error);
    }
    for pair in words.by_ref().take_while(|word| !word.is_empty()) {
        // SAFETY: the process has one thread, and ends or is replaced before the plan is dropped.
        unsafe { libc::putenv(pair.as_ptr().cast_mut()) };
    }
    let program = match words.next() {
        Some(program) => program,
        // SAFETY: it ends the process without dropping descriptors that are closed already.
        None if is_internal => unsafe { libc::_exit(0) },
        None => return (CANNOT_RUN, io::Error::other("the command is empty")),
    };
    let mut argv = vec![program.as_ptr()];
    argv.extend(words.map(CStr::as_ptr));
    argv.push(std::ptr::null());
    // SAFETY: the list ends in a null pointer, and its strings outlive the call.
    unsafe { libc::execvp(program.as_ptr(), argv.as_ptr()) };
    exec_failure(as_path(program), &io::Error::last_os_error())
}

fn as_path(word: &CStr) -> &Path {
    OsStr::from_bytes(word.to_bytes()).as_ref()
}

fn become_user(user: &User) -> io::Result<()> {
    if user.uid == 0 && user.gid == 0 && user.groups == [0] {
        // The agent is that user already.
        return Ok(());
    }
    if user.uid != 0 {
        // Unless the user owns these streams, it cannot open /dev/stdout.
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

fn prepare_job(image: &Image, user: &User, cwd: &CStr) -> io::Result<()> {
    set_variable("USER", &user.name, false);
    set_variable("LOGNAME", &user.name, false);
    let directory = image.path_for(user, as_path(cwd));
    match chdir(&directory) {
        Err(_) if cwd.is_empty() => Ok(chdir("/")?),
        entered => entered.doing(format_args!("cannot enter {}", directory.display())),
    }
}

fn enter_directory(image: &Image, cwd: &CStr) -> io::Result<()> {
    let default_directory = Path::new(image.directory());
    if !cwd.is_empty() {
        let directory = default_directory.join(as_path(cwd));
        return chdir(&directory).doing(format_args!("cannot enter {}", directory.display()));
    }
    match chdir(default_directory) {
        // A workload that deleted the directory must not lock everyone out.
        Err(_) if !default_directory.is_dir() => Ok(chdir("/")?),
        entered => entered.doing(format_args!("cannot enter {}", default_directory.display())),
    }
}

fn exec_failure(program: &Path, error: &io::Error) -> (i32, io::Error) {
    let (status, cause) = match error.kind() {
        io::ErrorKind::NotFound if program.components().count() > 1 && program.exists() => {
            (NOT_FOUND, "its interpreter or loader was not found".into())
        }
        io::ErrorKind::NotFound => (NOT_FOUND, "command not found".into()),
        _ => (CANNOT_RUN, crate::without_errno(error)),
    };
    (status, io::Error::other(format!("{}: {cause}", program.display())))
}
