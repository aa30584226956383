//! One stream of a session, read and written within its credit.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::link::Shared;
use super::session::{End, broke_protocol, hung_up};
use crate::guest::wire::{self, CREDIT_STEP, MAX_DATA, WINDOW, kind};
use crate::model::Output;

/// Writers wait while this much is unsent, because a guest can grant credit without reading.
pub(super) const MAX_QUEUED: usize = 256 << 10;

/// A connection in the guest. Shutting it down half-closes it; dropping it closes it once what
/// was written has been delivered.
pub struct Stream {
    pub(super) shared: Arc<Shared>,
    pub(super) id: u32,
}

enum Received {
    /// Bytes, with the kind of the frame that carried them.
    Data(u8, Bytes),
    Eof,
    End(End),
}

impl Stream {
    /// Reads the stream as the output of a command. Cancel-safe.
    pub(super) async fn next_output(&self) -> Output {
        match poll_fn(|context| self.poll_receive(context, MAX_DATA)).await {
            Received::Data(kind::STDERR, bytes) => Output::Stderr(bytes),
            Received::Data(_, bytes) => Output::Stdout(bytes),
            Received::End(End::Closed(Some(status))) => Output::Exit(status),
            Received::End(End::Lost(reason)) => Output::Lost(reason),
            Received::End(End::Closed(None)) | Received::Eof => {
                Output::Lost(broke_protocol("no exit status"))
            }
        }
    }

    fn poll_receive(&self, context: &mut Context, limit: usize) -> Poll<Received> {
        self.shared.with(|session| {
            let Some(stream) = session.streams.get_mut(&self.id) else {
                return Poll::Ready(Received::End(End::Lost(hung_up())));
            };
            let Some((kind, piece)) = stream.inbox.front_mut() else {
                return match &stream.end {
                    _ if stream.got_eof => Poll::Ready(Received::Eof),
                    Some(end) => Poll::Ready(Received::End(end.clone())),
                    None => {
                        stream.reader = Some(context.waker().clone());
                        Poll::Pending
                    }
                };
            };
            let kind = *kind;
            let bytes = piece.split_to(limit.min(piece.len())).freeze();
            if piece.is_empty() {
                stream.inbox.pop_front();
            }
            stream.consumed += bytes.len();
            if stream.consumed >= CREDIT_STEP && stream.end.is_none() {
                let credit = std::mem::take(&mut stream.consumed);
                stream.uncredited -= credit;
                session.outbox.send(kind::CREDIT, self.id, &(credit as u32).to_le_bytes());
            }
            Poll::Ready(Received::Data(kind, bytes))
        })
    }

    pub(super) fn poll_send(&self, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.shared.with(|session| {
            let stream = session.streams.get_mut(&self.id);
            let Some(stream) = stream.filter(|stream| stream.end.is_none() && !stream.sent_eof) else {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            };
            if bytes.is_empty() {
                return Poll::Ready(Ok(0));
            }
            if stream.in_flight == WINDOW || session.outbox.quiet || session.outbox.ready.len() >= MAX_QUEUED
            {
                stream.writer = Some(context.waker().clone());
                return Poll::Pending;
            }
            let bytes = &bytes[..bytes.len().min(MAX_DATA).min(WINDOW - stream.in_flight)];
            // A delimiter in the data is split over two frames, or the agent would take it for a greeting.
            let count = wire::find_delimiter(bytes).map_or(bytes.len(), |start| start + 1);
            stream.in_flight += count;
            session.outbox.send(kind::DATA, self.id, &bytes[..count]);
            Poll::Ready(Ok(count))
        })
    }

    pub(super) fn send_eof(&self) {
        self.shared.with(|session| {
            let stream = session.streams.get_mut(&self.id);
            if let Some(stream) = stream.filter(|stream| stream.end.is_none() && !stream.sent_eof) {
                stream.sent_eof = true;
                session.outbox.send(kind::EOF, self.id, &[]);
            }
        });
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.shared.with(|session| session.abandon(self.id));
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Stream({})", self.id)
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Poll::Ready(match ready!(self.poll_receive(context, buffer.remaining())) {
            Received::Data(_, bytes) => {
                buffer.put_slice(&bytes);
                self.shared.bytes_from_guest.fetch_add(bytes.len() as u64, Ordering::Relaxed);
                Ok(())
            }
            Received::Eof => Ok(()),
            Received::End(End::Closed(_)) => Err(io::ErrorKind::ConnectionReset.into()),
            Received::End(End::Lost(reason)) => Err(io::Error::new(io::ErrorKind::ConnectionReset, reason)),
        })
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let count = ready!(self.poll_send(context, bytes))?;
        self.shared.bytes_to_guest.fetch_add(count as u64, Ordering::Relaxed);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.send_eof();
        Poll::Ready(Ok(()))
    }
}
