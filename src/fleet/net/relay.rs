//! Copies one connection both ways, a buffer at a time, and notes whether a reply is awaited.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::fleet::idle::{Flow, KeepAwake};
use crate::guest::Guest;
use crate::host::socket::TLS_HANDSHAKE;

const BUFFER: usize = 64 << 10;
/// A connection whose asker may have gone is taken for dead once it has been silent this long.
const SILENCE_PATIENCE: Duration = Duration::from_secs(900);
const SSH_GREETING: &[u8] = b"SSH-";
/// The reply that turns an HTTP connection into a WebSocket, or another protocol.
const HTTP_UPGRADE: &[u8] = b"HTTP/1.1 101 ";

/// The side that opened a connection. A reply is awaited while it was the last to speak.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Asker {
    Outside,
    Guest,
}

/// Whether closing the socket shows its peer a failure, not an orderly end.
pub fn reset_on_close(socket: &TcpStream, resets: bool) {
    let _ = rustix::net::sockopt::set_socket_linger(socket, resets.then_some(Duration::ZERO));
}

struct Conversation<'a> {
    flow: Option<&'a Flow>,
    /// It is half-closed, so its asker's leaving cannot be seen from here.
    may_be_abandoned: AtomicBool,
    /// Reads that have ended, in either direction.
    reads: AtomicU64,
    /// Who spoke last says nothing. Under TLS a server sends tickets and pings before its reply, and
    /// in SSH or a WebSocket either side may speak at any time.
    is_opaque: AtomicBool,
    asker: Asker,
    /// Someone is logged in, which keeps the VM up as an attached command does.
    ssh_session: OnceLock<KeepAwake>,
}

pub async fn relay(
    guest: Guest,
    inside: impl AsyncRead + AsyncWrite,
    outside: &mut TcpStream,
    asker: Asker,
    flow: Option<&Flow>,
) -> io::Result<()> {
    outside.set_nodelay(true)?;
    let ((from_guest, to_guest), (from_outside, to_outside)) = (tokio::io::split(inside), outside.split());
    let conversation = Conversation {
        flow,
        may_be_abandoned: AtomicBool::new(false),
        reads: AtomicU64::new(0),
        is_opaque: AtomicBool::new(false),
        asker,
        ssh_session: OnceLock::new(),
    };
    let guest_asks = asker != Asker::Outside;
    // What the guest sent before it slept is still delivered, so only this direction ends with the session.
    let inward = async {
        tokio::select! {
            copied = conversation.copy(from_outside, to_guest, !guest_asks) => copied,
            _ = guest.closed() => Ok(()),
        }
    };
    tokio::try_join!(conversation.copy(from_guest, to_outside, guest_asks), inward).map(drop)
}

impl Conversation<'_> {
    async fn copy(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        asks: bool,
    ) -> io::Result<()> {
        let mut is_first = true;
        let mut buffer = Vec::with_capacity(BUFFER);
        loop {
            buffer.clear();
            let reads_before = self.reads.load(Relaxed);
            let Ok(read) = tokio::time::timeout(SILENCE_PATIENCE, from.read_buf(&mut buffer)).await else {
                if self.may_be_abandoned.load(Relaxed) && self.reads.load(Relaxed) == reads_before {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                continue;
            };
            self.reads.fetch_add(1, Relaxed);
            if read? == 0 {
                break;
            }
            if std::mem::take(&mut is_first) && asks {
                self.note_protocol(&buffer);
            }
            if !asks && buffer.starts_with(HTTP_UPGRADE) {
                self.is_opaque.store(true, Relaxed);
            }
            // A reply that a slow reader has not taken yet is still awaited.
            self.note(true);
            // After a failed write there may still be an answer to read.
            if to.write_all(&buffer).await.is_err() {
                break;
            }
            if !asks {
                self.note(self.is_opaque.load(Relaxed));
            }
        }
        self.may_be_abandoned.store(true, Relaxed);
        if !asks {
            self.note(false);
        }
        let _ = to.shutdown().await;
        Ok(())
    }

    /// `opening` is the first that the asker sent.
    fn note_protocol(&self, opening: &[u8]) {
        let is_ssh = opening.starts_with(SSH_GREETING);
        if self.asker != Asker::Outside {
            self.is_opaque.fetch_or(is_ssh || opening.starts_with(&[TLS_HANDSHAKE]), Relaxed);
        } else if is_ssh && let Some(flow) = self.flow {
            self.ssh_session.get_or_init(|| flow.keep_awake("an SSH session".into()));
        }
    }

    fn note(&self, awaits_reply: bool) {
        if let Some(flow) = self.flow {
            flow.note(awaits_reply);
        }
    }
}
