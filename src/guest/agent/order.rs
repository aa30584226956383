//! What a child of the agent is to run, and how it becomes that command.
//!
//! An order is flat, and the environment is the process's own, so that a spare process has next to nothing
//! left to do after a wake. It is a byte that says whether the command is Torpor's own, and then words that
//! each end in a zero: the directory, any `NAME=value`, an empty one, the program and its arguments.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::fchown;
use std::path::Path;

use rustix::process::chdir;

use crate::listeners::PROXY_PORT;
use crate::user::{DEFAULT_PATH, Image, User};
use crate::wire::Spawn;
use crate::{Doing, checked};

const NOT_FOUND: i32 = 127;
pub const CANNOT_RUN: i32 = 126;

/// `env` applies to every command.
pub fn write(spawn: &Spawn, env: &BTreeMap<String, String>) -> Vec<u8> {
    let mut order = Vec::with_capacity(256);
    order.push(spawn.internal.into());
    let mut put = |pieces: &[&str]| {
        pieces.iter().for_each(|piece| order.extend_from_slice(piece.as_bytes()));
        order.push(0);
    };
    put(&[spawn.cwd.as_deref().unwrap_or_default()]);
    env.iter().chain(&spawn.env).for_each(|(name, value)| put(&[name, "=", value]));
    put(&[]);
    spawn.argv.iter().for_each(|word| put(&[word]));
    order
}

fn set_variable(name: &str, value: &str, replaces: bool) {
    if let (Ok(name), Ok(value)) = (CString::new(name), CString::new(value)) {
        // SAFETY: the process has one thread, and the call copies both strings.
        unsafe { libc::setenv(name.as_ptr(), value.as_ptr(), replaces.into()) };
    }
}

/// Replaces this process's environment with what does not depend on the order.
pub fn set_common_environment(image: &Image, has_pty: bool) {
    // SAFETY: the process has one thread, and holds no pointer into its environment.
    unsafe { libc::clearenv() };
    let set = |(name, value): (&str, &str)| set_variable(name, value, true);
    set(("PATH", DEFAULT_PATH));
    if has_pty {
        set(("TERM", "xterm-256color"));
    }
    image.env.iter().filter_map(|pair| pair.split_once('=')).for_each(set);
    // Some clients refuse to start on a SOCKS URL that they have no library for, so all are HTTP.
    let proxy = format!("http://127.0.0.1:{PROXY_PORT}");
    for name in ["http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"] {
        set((name, &proxy));
    }
    ["no_proxy", "NO_PROXY"].into_iter().for_each(|name| set((name, "localhost,127.0.0.1,::1")));
}

/// Returns only if it fails, with the status that a shell would give.
pub fn carry_out(order: &[u8], image: &Image) -> (i32, io::Error) {
    let (is_internal, mut rest) = (order.first() == Some(&1), order.get(1..).unwrap_or_default());
    let mut words = std::iter::from_fn(|| {
        let word = CStr::from_bytes_until_nul(rest).ok()?;
        rest = &rest[word.count_bytes() + 1..];
        Some(word)
    });
    let user = if is_internal { User::look_up("0") } else { image.user() };
    let settled = user.and_then(|user| {
        become_user(&user).doing(format_args!("cannot become user {}", user.uid))?;
        set_variable("HOME", &user.home, false);
        enter(image, words.next().unwrap_or_default())
    });
    if let Err(error) = settled {
        return (CANNOT_RUN, error);
    }
    for pair in words.by_ref().take_while(|word| !word.is_empty()) {
        // SAFETY: the process has one thread, and ends or is replaced before the order is dropped.
        unsafe { libc::putenv(pair.as_ptr().cast_mut()) };
    }
    let Some(program) = words.next() else { return (CANNOT_RUN, io::Error::other("the command is empty")) };
    let mut argv = vec![program.as_ptr()];
    argv.extend(words.map(CStr::as_ptr));
    argv.push(std::ptr::null());
    // SAFETY: the list ends in a null pointer, and its strings outlive the call.
    unsafe { libc::execvp(program.as_ptr(), argv.as_ptr()) };
    explain(as_path(program), &io::Error::last_os_error())
}

fn as_path(word: &CStr) -> &Path {
    OsStr::from_bytes(word.to_bytes()).as_ref()
}

fn become_user(user: &User) -> io::Result<()> {
    if (user.uid, user.gid, &user.groups[..]) == (0, 0, &[0]) {
        // The agent is that user already.
        return Ok(());
    }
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

fn enter(image: &Image, cwd: &CStr) -> io::Result<()> {
    let usual = Path::new(image.directory());
    if !cwd.is_empty() {
        let directory = usual.join(as_path(cwd));
        return chdir(&directory).doing(format_args!("cannot enter {}", directory.display()));
    }
    match chdir(usual) {
        // A workload that deleted the directory must not lock everyone out.
        Err(_) if !usual.is_dir() => Ok(chdir("/")?),
        entered => entered.doing(format_args!("cannot enter {}", usual.display())),
    }
}

fn explain(program: &Path, error: &io::Error) -> (i32, io::Error) {
    let (status, cause) = match error.kind() {
        io::ErrorKind::NotFound if program.components().count() > 1 && program.exists() => {
            (NOT_FOUND, "its interpreter or loader was not found".into())
        }
        io::ErrorKind::NotFound => (NOT_FOUND, "command not found".into()),
        _ => (CANNOT_RUN, crate::cause(error)),
    };
    (status, io::Error::other(format!("{}: {cause}", program.display())))
}
