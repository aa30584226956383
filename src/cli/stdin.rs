//! Reads the stdin of an action. It is read whole before the request, because it is rated and bound with it.

use std::io::{self, IsTerminal, Read};

use procfs::process::{FDTarget, Process};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::output;
use crate::model::{Content, Context, LARGEST_INPUT, Result};

/// Many programs start a command with a pipe that they never write to or close.
const PATIENCE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Where the pipe on stdin comes from.
enum Pipe {
    /// It is the parent's stdin too, and may hold the rest of a loop's list or of a script.
    Inherited,
    /// An earlier command of the same pipeline writes to it.
    OfPipeline,
    Other,
}

/// Whether stdin is meant for the command.
pub fn is_given() -> bool {
    let stdin = io::stdin();
    if stdin.is_terminal() {
        return false;
    }
    // A file that is partly read is the list of a loop that this command runs in.
    if let Ok(position) = rustix::fs::tell(&stdin) {
        return position == 0;
    }
    match pipe().unwrap_or(Pipe::Other) {
        Pipe::OfPipeline => true,
        Pipe::Inherited => {
            if rustix::io::ioctl_fionread(&stdin).is_ok_and(|waiting| waiting > 0) {
                output::warn(
                    "stdin is its caller's too, so the command gets none; say --stdin or --no-stdin",
                );
            }
            false
        }
        Pipe::Other => {
            let ready = poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&PATIENCE)).unwrap_or(0);
            if ready == 0 {
                output::warn(
                    "nothing came on stdin within a second, so the command gets none; say --stdin or --no-stdin",
                );
            }
            ready > 0
        }
    }
}

/// Returns `None` if the parent's descriptors cannot be read, or if stdin is a socket.
fn pipe() -> Option<Pipe> {
    let FDTarget::Pipe(own) = Process::myself().ok()?.fd_from_fd(0).ok()?.target else { return None };
    let parent = Process::new(std::os::unix::process::parent_id() as i32).ok()?;
    let mut pipe = Pipe::OfPipeline;
    for descriptor in parent.fd().ok()?.flatten() {
        if matches!(descriptor.target, FDTarget::Pipe(inode) if inode == own) {
            if descriptor.fd == 0 {
                return Some(Pipe::Inherited);
            }
            pipe = Pipe::Other;
        }
    }
    Some(pipe)
}

/// Reads all of stdin. Returns `None` if it is empty.
pub fn read() -> Result<Option<Content>> {
    let mut bytes = Vec::new();
    io::stdin().take(LARGEST_INPUT as u64 + 1).read_to_end(&mut bytes).context("cannot read stdin")?;
    if bytes.is_empty() {
        return Ok(None);
    }
    Content::of(&bytes)
        .map(Some)
        .map_err(|error| error.safe("nothing was run").hint("torpor cp, for a larger file"))
}
