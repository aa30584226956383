//! Reads the stdin of an action. It is read whole before the request, because it is rated and bound with it.

use std::io::{self, IsTerminal, Read};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::output;
use crate::model::{Content, Context, LARGEST_INPUT, Result};

/// Many programs start a command with a pipe that they never write to or close.
const PATIENCE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Whether stdin is meant for the command.
pub fn is_given() -> bool {
    let stdin = io::stdin();
    // A file that is partly read is the list of a loop that this command runs in.
    if stdin.is_terminal() || rustix::fs::tell(&stdin).is_ok_and(|position| position > 0) {
        return false;
    }
    let is_ready =
        poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&PATIENCE)).is_ok_and(|ready| ready > 0);
    if !is_ready {
        output::warn(
            "nothing came on stdin within a second, so the command gets none; --stdin waits, and --no-stdin does not look",
        );
    }
    is_ready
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
