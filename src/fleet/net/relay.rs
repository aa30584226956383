//! Copies one connection both ways, a buffer at a time, and notes whether a reply is awaited.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::fleet::vigil::Flow;
use crate::guest::Guest;

const BUFFER: usize = 64 << 10;
/// A half-closed connection that is silent this long is taken for dead.
const HALF_CLOSED_PATIENCE: Duration = Duration::from_secs(900);
const TLS_HANDSHAKE: u8 = 0x16;

/// The side that opened a connection. A reply is awaited while it was the last to speak.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Asker {
    Outside,
    Guest,
    /// The guest, for one HTTP request: the reply is awaited until the connection ends.
    GuestOnce,
}

/// Closes a socket so that its peer sees a failure, not an orderly end.
pub fn reset(socket: TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
}

struct Conversation<'a> {
    flow: Option<&'a Flow>,
    is_half_closed: AtomicBool,
    /// Who spoke last says nothing. Under TLS a server sends tickets and pings before its reply.
    is_opaque: AtomicBool,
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
    let is_opaque = AtomicBool::new(asker == Asker::GuestOnce);
    let conversation = Conversation { flow, is_half_closed: AtomicBool::new(false), is_opaque };
    let guest_asks = asker != Asker::Outside;
    // What the guest sent before it slept is still delivered, so only this direction ends with the session.
    let inward = async {
        tokio::select! {
            copied = conversation.copy(from_outside, to_guest, !guest_asks, false) => copied,
            _ = guest.closed() => Ok(()),
        }
    };
    tokio::try_join!(conversation.copy(from_guest, to_outside, guest_asks, guest_asks), inward).map(drop)
}

impl Conversation<'_> {
    async fn copy(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        asks: bool,
        mut may_begin_tls: bool,
    ) -> io::Result<()> {
        let mut buffer = Vec::with_capacity(BUFFER);
        loop {
            buffer.clear();
            match tokio::time::timeout(HALF_CLOSED_PATIENCE, from.read_buf(&mut buffer)).await {
                Ok(Ok(0)) => break,
                Ok(read) => drop(read?),
                Err(silence) if self.is_half_closed.load(Relaxed) => return Err(silence.into()),
                Err(_) => continue,
            }
            if std::mem::take(&mut may_begin_tls) && buffer[0] == TLS_HANDSHAKE {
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
        self.is_half_closed.store(true, Relaxed);
        if !asks {
            self.note(false);
        }
        let _ = to.shutdown().await;
        Ok(())
    }

    fn note(&self, awaits_reply: bool) {
        self.flow.inspect(|flow| flow.note(awaits_reply));
    }
}
