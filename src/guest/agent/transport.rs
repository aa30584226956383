//! The byte stream to the host: a virtio-serial port, the latest vsock connection, or a pair of pipes.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::poller::{Poller, Token};
use crate::{checked, wire};

/// How long a serial port must report that the host is gone before that is believed. The port learns of
/// connections separately from its data, so a brief absence may be out of date.
const SERIAL_GRACE: Duration = Duration::from_secs(1);
const OUT_OF_MEMORY_PAUSE: Duration = Duration::from_millis(10);
const MAX_WRITE: usize = 32 << 10;
const VSOCK_ADDRESS_SIZE: libc::socklen_t = size_of::<libc::sockaddr_vm>() as _;

#[derive(Default)]
pub struct Transport {
    listener: Option<OwnedFd>,
    connection: Option<OwnedFd>,
    /// Where the host is written to, if that is not the connection.
    output: Option<OwnedFd>,
    sending: Vec<u8>,
    written: usize,
    grace_ends: Option<Instant>,
    retry_at: Option<Instant>,
}

pub enum Read {
    Bytes(usize),
    Nothing,
    HostGone,
}

fn vsock_address() -> libc::sockaddr_vm {
    libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port: wire::VSOCK_PORT,
        // A restored guest may be given another address.
        svm_cid: libc::VMADDR_CID_ANY,
        svm_zero: [0; 4],
    }
}

impl Transport {
    pub fn vsock() -> io::Result<Self> {
        let socket =
            rustix::net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let address = vsock_address();
        // SAFETY: the pointer is to an address of the stated size, which outlives the call.
        checked(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), VSOCK_ADDRESS_SIZE) })?;
        rustix::net::listen(&socket, 16)?;
        Ok(Self { listener: Some(socket), ..Self::default() })
    }

    pub fn serial() -> io::Result<Self> {
        for port in fs::read_dir("/sys/class/virtio-ports")?.flatten() {
            if fs::read_to_string(port.path().join("name"))
                .is_ok_and(|name| name.trim() == wire::SERIAL_PORT_NAME)
            {
                let file =
                    File::options().read(true).write(true).open(Path::new("/dev").join(port.file_name()))?;
                return Ok(Self { connection: Some(file.into()), ..Self::default() });
            }
        }
        Err(io::Error::other(format!("none is named {}", wire::SERIAL_PORT_NAME)))
    }

    /// Takes stdin and stdout, which are named pipes that the host opens for each connection. They behave as
    /// a serial port does. Afterwards stdout is the console.
    pub fn standard_streams() -> io::Result<Self> {
        let input = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 0)?;
        let output = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdout(), 0)?;
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        rustix::stdio::dup2_stdout(rustix::stdio::stderr())?;
        Ok(Self { connection: Some(input), output: Some(output), ..Self::default() })
    }

    pub fn watch(&self, poller: &Poller) -> io::Result<()> {
        self.listener
            .iter()
            .chain(&self.connection)
            .chain(&self.output)
            .try_for_each(|descriptor| poller.watch(descriptor, Token::Channel))
    }

    /// Replaces the connection with the host's newest one, if any waits. Returns whether it did.
    pub fn accept(&mut self, poller: &Poller) -> bool {
        let Some(listener) = &self.listener else { return false };
        let mut replaced = false;
        loop {
            let mut peer = vsock_address();
            let mut size = VSOCK_ADDRESS_SIZE;
            // SAFETY: the kernel writes at most `size` bytes to `peer`, and both outlive the call.
            let accepted = checked(unsafe {
                libc::accept4(listener.as_raw_fd(), (&raw mut peer).cast(), &mut size, libc::SOCK_CLOEXEC)
            });
            match accepted {
                Ok(descriptor) => {
                    // SAFETY: the descriptor is new, and nothing else owns it.
                    let socket = unsafe { OwnedFd::from_raw_fd(descriptor) };
                    if peer.svm_cid == libc::VMADDR_CID_HOST && poller.watch(&socket, Token::Channel).is_ok()
                    {
                        self.connection = Some(socket);
                        replaced = true;
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return replaced,
                Err(_) => {
                    self.retry_at = Some(Instant::now() + OUT_OF_MEMORY_PAUSE);
                    return replaced;
                }
            }
        }
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> Read {
        let Some(connection) = &self.connection else { return Read::Nothing };
        let grace_ends = self.grace_ends.take();
        match rustix::io::retry_on_intr(|| rustix::io::read(connection, &mut *buffer)) {
            Ok(count @ 1..) => Read::Bytes(count),
            Err(Errno::AGAIN) => Read::Nothing,
            _ if self.listener.is_some() => {
                self.connection = None;
                Read::HostGone
            }
            _ if grace_ends.is_some_and(|deadline| deadline <= Instant::now()) => Read::HostGone,
            _ => {
                self.grace_ends = grace_ends.or(Some(Instant::now() + SERIAL_GRACE));
                Read::Nothing
            }
        }
    }

    /// Writes as much of `ready` as the host will take. A dead connection is left for `read` to find.
    pub fn flush(&mut self, ready: &mut Vec<u8>) {
        let Some(connection) = self.output.as_ref().or(self.connection.as_ref()) else { return };
        loop {
            if self.written == self.sending.len() {
                self.sending = std::mem::take(ready);
                self.written = 0;
            }
            let rest = &self.sending[self.written..];
            if rest.is_empty() {
                return;
            }
            match rustix::io::write(connection, &rest[..rest.len().min(MAX_WRITE)]) {
                Ok(count @ 1..) => self.written += count,
                Err(Errno::NOMEM | Errno::NOBUFS | Errno::INTR) => {
                    self.retry_at = Some(Instant::now() + OUT_OF_MEMORY_PAUSE);
                    return;
                }
                _ => return,
            }
        }
    }

    pub fn discard_unsent(&mut self) {
        self.sending = Vec::new();
        self.written = 0;
    }

    /// When the channel needs a turn that no event will announce.
    pub fn deadline(&self) -> Option<Instant> {
        self.grace_ends.into_iter().chain(self.retry_at).min()
    }

    /// Whether the deadline has passed. A retry is reported only once.
    pub fn take_due(&mut self) -> bool {
        let due = self.deadline().is_some_and(|deadline| deadline <= Instant::now());
        if due {
            self.retry_at = None;
        }
        due
    }
}
