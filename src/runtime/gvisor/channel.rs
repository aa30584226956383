//! The channel to a sandbox's agent: two named pipes, which are its stdin and its stdout.
//!
//! A socket pair would end with the orchestrator that held its other end. Named pipes can be opened again by the next.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags};
use tokio::io::{BufReader, copy_buf};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio_util::task::AbortOnDropHandle;

use crate::host::files;
use crate::model::{Context, Result};

pub const TO_GUEST: &str = "to-guest.pipe";
pub const FROM_GUEST: &str = "from-guest.pipe";
const BUFFER_BYTES: usize = 64 << 10;

/// Makes the pipes, and returns the guest's ends of them.
pub fn create(directory: &Path) -> Result<(OwnedFd, OwnedFd)> {
    for name in [TO_GUEST, FROM_GUEST] {
        files::remove(&directory.join(name))?;
        rustix::fs::mkfifoat(CWD, directory.join(name), Mode::RUSR | Mode::WUSR)
            .context("cannot make a named pipe")?;
    }
    let open = |name: &str, access: OFlags| {
        rustix::fs::open(directory.join(name), access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
    };
    // A pipe opens for writing only while it has a reader.
    let _reader = open(FROM_GUEST, OFlags::RDONLY)?;
    Ok((open(TO_GUEST, OFlags::RDONLY)?, open(FROM_GUEST, OFlags::WRONLY)?))
}

/// Copies between the pipes and a socket, until either side closes or this is dropped.
pub struct Relay(AbortOnDropHandle<()>);

impl Relay {
    pub fn start(directory: &Path) -> Result<(Self, UnixStream)> {
        let options = pipe::OpenOptions::new();
        let from_guest =
            options.open_receiver(directory.join(FROM_GUEST)).context("cannot reach its agent")?;
        let mut to_guest = options.open_sender(directory.join(TO_GUEST)).context("cannot reach its agent")?;
        let (socket, relayed) = UnixStream::pair()?;
        let task = tokio::spawn(async move {
            let (from_host, mut to_host) = relayed.into_split();
            let mut from_host = BufReader::with_capacity(BUFFER_BYTES, from_host);
            let mut from_guest = BufReader::with_capacity(BUFFER_BYTES, from_guest);
            tokio::select! {
                _ = copy_buf(&mut from_host, &mut to_guest) => {}
                _ = copy_buf(&mut from_guest, &mut to_host) => {}
            }
        });
        Ok((Self(AbortOnDropHandle::new(task)), socket))
    }

    /// Returns once it can no longer take bytes that are meant for another relay.
    pub async fn stop(self) {
        self.0.abort();
        let _ = self.0.await;
    }
}
