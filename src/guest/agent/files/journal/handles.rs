//! Where the journal lives between conversations: in two descriptors that process 1 holds and never uses.
//!
//! Both are in the guest's memory, so a fork or a rollback gets the journal that belongs to its files.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;

use rustix::fs::inotify::{self, CreateFlags};
use rustix::fs::{FlockOperation, MemfdFlags};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use super::state::State;
use crate::wire;

/// The descriptors' numbers in process 1.
const INOTIFY: RawFd = 60;
const STATE: RawFd = 61;
const STATE_NAME: &str = "torpor-journal";
const WATCH_LIMIT: &str = "/proc/sys/fs/inotify/max_user_watches";
/// A watch keeps its directory in the kernel's memory, so there is at most one for this much memory.
const MEMORY_PER_WATCH: u64 = 16 << 10;

pub fn most_watches() -> usize {
    (rustix::system::sysinfo().totalram / MEMORY_PER_WATCH) as usize
}

/// Makes the descriptors in process 1, which must keep them open.
pub fn create() -> io::Result<[OwnedFd; 2]> {
    let move_to = |number: RawFd, descriptor: OwnedFd| {
        let moved = rustix::io::fcntl_dupfd_cloexec(descriptor, number)?;
        if moved.as_raw_fd() != number {
            return Err(io::Error::other(format!("descriptor {number} is taken")));
        }
        Ok(moved)
    };
    // The journal must not use up the watches of root's workloads.
    let limit: usize = fs::read_to_string(WATCH_LIMIT)?.trim().parse().map_err(io::Error::other)?;
    fs::write(WATCH_LIMIT, (limit + most_watches()).to_string())?;
    Ok([
        move_to(INOTIFY, inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)?,
        move_to(STATE, rustix::fs::memfd_create(STATE_NAME, MemfdFlags::CLOEXEC)?)?,
    ])
}

/// The sole use of the journal, until this is dropped.
pub struct Handles {
    pub inotify: OwnedFd,
    state: File,
}

impl Handles {
    /// Fails rather than wait for another user, which may be frozen.
    pub fn borrow() -> io::Result<Self> {
        let path = format!("/proc/1/fd/{STATE}");
        if !fs::read_link(&path)?.to_string_lossy().starts_with(&format!("/memfd:{STATE_NAME} ")) {
            return Err(io::Error::other("process 1 holds no journal"));
        }
        let state = File::options().read(true).write(true).open(path)?;
        rustix::fs::flock(&state, FlockOperation::NonBlockingLockExclusive)?;
        let agent = rustix::process::pidfd_open(Pid::INIT, PidfdFlags::empty())?;
        let inotify = rustix::process::pidfd_getfd(agent, INOTIFY, PidfdGetfdFlags::empty())?;
        Ok(Self { inotify, state })
    }

    /// Leaves no state behind, so that a process which dies with events in hand leaves no cursor either.
    pub fn take_state(&mut self) -> io::Result<State> {
        let mut bytes = Vec::new();
        self.state.read_to_end(&mut bytes)?;
        self.state.set_len(0)?;
        Ok(serde_json::from_slice(&bytes).unwrap_or_default())
    }

    pub fn save(self, state: &State) {
        // A state that is cut short does not parse, which costs one full listing.
        let _ = self.state.write_all_at(&wire::json(state), 0);
    }
}
