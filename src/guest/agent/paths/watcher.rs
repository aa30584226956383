//! Hands a watch's changes over: as a stream, or from a process that collects them until it is asked.
//!
//! Nothing is attached to such a process, so it does not keep its VM awake, and it lives through a sleep.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::watch::Changes;
use super::{failure, reply};
use crate::checked;
use crate::wire::PathReply;

const DIRECTORY: &str = "/run/torpor/watchers";
/// A watcher that has this much to tell has been forgotten, and stops collecting.
const MOST_UNASKED_BYTES: usize = 4 << 20;
const COLLECT: u8 = b'c';
const STOP: u8 = b's';

/// Waits for a change or for `other`, and returns whether `other` is ready.
fn wait(changes: &Changes, other: impl AsFd) -> io::Result<bool> {
    let mut both = [PollFd::new(changes, PollFlags::IN), PollFd::new(&other, PollFlags::IN)];
    match poll(&mut both, None) {
        Ok(_) | Err(Errno::INTR) => Ok(!both[1].revents().is_empty()),
        Err(errno) => Err(errno.into()),
    }
}

fn write_events(changes: &mut Changes, out: &mut impl Write) -> io::Result<()> {
    changes.take()?.into_iter().try_for_each(|event| reply(out, &PathReply::Event(event)))
}

/// Ends when stdin does.
pub fn stream(mut changes: Changes, out: &mut impl Write) -> io::Result<()> {
    reply(out, &PathReply::Ready)?;
    loop {
        out.flush()?;
        if wait(&changes, io::stdin())? {
            return Ok(());
        }
        write_events(&mut changes, out)?;
    }
}

fn socket(id: u64) -> String {
    format!("{DIRECTORY}/{id}")
}

pub fn start(id: u64, changes: Changes) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(DIRECTORY)?;
    let listener = UnixListener::bind(socket(id))?;
    // SAFETY: this process has one thread, so the child may do anything that the parent could.
    if checked(unsafe { libc::fork() })? > 0 {
        return Ok(());
    }
    let _ = detach().and_then(|()| answer_until_stopped(changes, &listener));
    let _ = fs::remove_file(socket(id));
    std::process::exit(0)
}

fn detach() -> io::Result<()> {
    rustix::process::setsid()?;
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&nothing)?;
    rustix::stdio::dup2_stdout(&nothing)?;
    Ok(rustix::stdio::dup2_stderr(&nothing)?)
}

/// After a failure it waits to be asked once more, so that its client hears why.
fn answer_until_stopped(mut changes: Changes, listener: &UnixListener) -> io::Result<()> {
    let mut lines = Vec::new();
    loop {
        let is_asked = wait(&changes, listener)?;
        let mut outcome = write_events(&mut changes, &mut lines);
        if lines.len() > MOST_UNASKED_BYTES {
            outcome = Err(io::Error::other("the watcher stopped, because its events were not collected"));
        }
        if let Err(error) = &outcome {
            lines.clear();
            reply(&mut lines, &failure(error))?;
        } else if !is_asked {
            continue;
        }
        let (mut asker, _) = listener.accept()?;
        let mut request = [0];
        if asker.read_exact(&mut request).is_ok() && request == [COLLECT] && asker.write_all(&lines).is_ok() {
            lines.clear();
        }
        if request == [STOP] || outcome.is_err() {
            return Ok(());
        }
    }
}

fn ask(id: u64, request: u8, out: &mut impl Write) -> io::Result<()> {
    let unknown = |_| io::Error::new(ErrorKind::NotFound, "the sandbox has no such watcher");
    let mut watcher = UnixStream::connect(socket(id)).map_err(unknown)?;
    watcher.write_all(&[request])?;
    io::copy(&mut watcher, out).map(drop)
}

pub fn collect(id: u64, out: &mut impl Write) -> io::Result<()> {
    ask(id, COLLECT, out)
}

pub fn stop(id: u64) -> io::Result<()> {
    ask(id, STOP, &mut io::sink())
}
