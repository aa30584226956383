//! The state of one session, and the rules that a guest's frames must keep. No I/O.
//!
//! Every frame must be one that the host made room for: a reply to a request, data within the
//! window, credit for data sent. Anything else ends the session, which is what bounds its memory.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;

use bytes::BytesMut;
use tokio::sync::oneshot;

use crate::guest::wire::{self, Frame, Open, Outbox, Reply, WINDOW, kind};
use crate::model::{Error, Result};

/// Past this many pieces, a stream keeps the order within stdout and stderr but not between them.
const MAX_PIECES: usize = 256;
const MAX_UNANSWERED: usize = 4096;
const MAX_UNSENT: usize = 32 << 20;

#[derive(Default)]
pub struct Session {
    pub outbox: Outbox,
    pub received: u64,
    pub streams: HashMap<u32, StreamState>,
    pub unaccepted: VecDeque<(u32, Open)>,
    /// Whether a socket is carrying the frames.
    pub linked: bool,
    pub closed: Option<Error>,
    requests: HashMap<u32, Pending>,
    guest_streams: usize,
    requests_made: u32,
}

struct Pending {
    reply: oneshot::Sender<Result<Reply>>,
    urgent: bool,
}

#[derive(Default)]
pub struct StreamState {
    /// Unread data, in pieces that each have their frame kind.
    pub inbox: VecDeque<(u8, BytesMut)>,
    /// Bytes that were received and not yet credited back to the guest.
    pub uncredited: usize,
    /// The part of `uncredited` that has been read.
    pub consumed: usize,
    /// Bytes that were sent and not yet credited by the guest.
    pub in_flight: usize,
    pub got_eof: bool,
    pub sent_eof: bool,
    pub end: Option<End>,
    /// Whether the stream's owner is gone, so that only the guest's close is awaited.
    abandoned: bool,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
}

#[derive(Clone)]
pub enum End {
    /// The guest closed the stream. A command's stream ends with its exit status.
    Closed(Option<i32>),
    Lost(Error),
}

impl StreamState {
    fn push_inbox(&mut self, kind: u8, payload: &[u8]) {
        let mergeable = if self.inbox.len() < MAX_PIECES { 1 } else { 2 };
        match self.inbox.iter_mut().rev().take(mergeable).find(|(piece_kind, _)| *piece_kind == kind) {
            Some((_, piece)) => piece.extend_from_slice(payload),
            None => self.inbox.push_back((kind, payload.into())),
        }
    }

    fn wake(&mut self) {
        for waker in [self.reader.take(), self.writer.take()].into_iter().flatten() {
            waker.wake();
        }
    }
}

impl Session {
    /// Queues a request, and returns its id and its future reply. An urgent one goes out even while the
    /// channel is quiet.
    pub fn request(
        &mut self,
        payload: &[u8],
        urgent: bool,
    ) -> Result<(u32, oneshot::Receiver<Result<Reply>>)> {
        if self.requests.len() >= MAX_UNANSWERED {
            self.close(Error::unavailable("the guest has stopped answering"));
        }
        if let Some(reason) = &self.closed {
            return Err(reason.clone());
        }
        if payload.len() > wire::MAX_PAYLOAD {
            return Err(Error::invalid("the request is larger than the 1 MiB that a guest takes"));
        }
        if urgent && !self.linked {
            return Err(hung_up());
        }
        let id = loop {
            self.requests_made = self.requests_made.wrapping_add(1);
            let id = self.requests_made << 1 | 1;
            if !self.streams.contains_key(&id) && !self.requests.contains_key(&id) {
                break id;
            }
        };
        let (reply, answer) = oneshot::channel();
        self.requests.insert(id, Pending { reply, urgent });
        if urgent {
            self.outbox.send_now(kind::REQUEST, id, payload);
        } else {
            self.outbox.send(kind::REQUEST, id, payload);
        }
        Ok((id, answer))
    }

    /// Takes one frame from the guest, or says which rule it breaks.
    pub fn receive(&mut self, frame: &Frame) -> Result<(), &'static str> {
        self.received += 1;
        if self.outbox.ready.len() > MAX_UNSENT {
            return Err("it sends and does not read");
        }
        match frame.kind {
            kind::REPLY => self.receive_reply(frame),
            kind::OPEN => self.receive_open(frame),
            _ => self.receive_on_stream(frame),
        }
    }

    fn receive_reply(&mut self, frame: &Frame) -> Result<(), &'static str> {
        let reply = serde_json::from_slice(frame.payload).map_err(|_| "a malformed reply")?;
        let pending = self.requests.remove(&frame.id).ok_or("a reply to no request")?;
        if matches!(reply, Reply::Unsupported | Reply::Failed(_) | Reply::NotFound(_)) {
            self.streams.remove(&frame.id);
        }
        let _ = pending.reply.send(Ok(reply));
        Ok(())
    }

    fn receive_open(&mut self, frame: &Frame) -> Result<(), &'static str> {
        if !wire::opened_by_guest(frame.id) || self.streams.contains_key(&frame.id) {
            return Err("a stream number that is not free");
        }
        if self.guest_streams >= wire::MAX_GUEST_STREAMS {
            return Err("too many streams");
        }
        let open = serde_json::from_slice(frame.payload).map_err(|_| "a malformed stream header")?;
        self.guest_streams += 1;
        self.streams.insert(frame.id, StreamState::default());
        self.unaccepted.push_back((frame.id, open));
        Ok(())
    }

    fn receive_on_stream(&mut self, frame: &Frame) -> Result<(), &'static str> {
        let stream = self.streams.get_mut(&frame.id).filter(|stream| stream.end.is_none());
        let stream = stream.ok_or("a frame for no stream")?;
        match frame.kind {
            kind::DATA | kind::STDERR => {
                stream.uncredited += frame.payload.len();
                if frame.payload.is_empty() || stream.got_eof || stream.uncredited > WINDOW {
                    return Err("data that it had no credit for");
                }
                if !stream.abandoned {
                    stream.push_inbox(frame.kind, frame.payload);
                }
            }
            kind::CREDIT => {
                let credit = frame.number().map(|credit| credit as usize);
                let credit = credit.filter(|credit| (1..=stream.in_flight).contains(credit));
                stream.in_flight -= credit.ok_or("credit for data that was never sent")?;
            }
            kind::EOF if !stream.got_eof => stream.got_eof = true,
            kind::CLOSE => stream.end = Some(End::Closed(frame.number().map(|status| status as i32))),
            _ => return Err("an unexpected frame"),
        }
        stream.wake();
        if stream.abandoned && stream.end.is_some() {
            self.forget(frame.id);
        }
        Ok(())
    }

    /// Closes a stream whose owner is done with it. Its id is free once both sides have closed it.
    pub fn abandon(&mut self, id: u32) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        stream.abandoned = true;
        stream.inbox = VecDeque::new();
        match stream.end {
            Some(End::Lost(_)) => drop(self.streams.remove(&id)),
            Some(End::Closed(_)) => {
                self.outbox.send(kind::CLOSE, id, &[]);
                self.forget(id);
            }
            None => self.outbox.send(kind::CLOSE, id, &[]),
        }
    }

    fn forget(&mut self, id: u32) {
        self.streams.remove(&id);
        if wire::opened_by_guest(id) {
            self.guest_streams = self.guest_streams.saturating_sub(1);
        }
    }

    pub fn wake_writers(&mut self) {
        for writer in self.streams.values_mut().filter_map(|stream| stream.writer.take()) {
            writer.wake();
        }
    }

    /// Records that the socket is gone. That closes the session, unless the channel is quiet for a snapshot.
    pub fn unlink(&mut self) {
        self.linked = false;
        if !self.outbox.quiet {
            return self.close(hung_up());
        }
        for (_, pending) in self.requests.extract_if(|_, pending| pending.urgent) {
            let _ = pending.reply.send(Err(hung_up()));
        }
    }

    /// Fails every request and stream. What a stream had already received can still be read.
    pub fn reset(&mut self, reason: &Error) {
        for (_, pending) in self.requests.drain() {
            let _ = pending.reply.send(Err(reason.clone()));
        }
        for (id, _) in self.unaccepted.drain(..) {
            self.streams.remove(&id);
        }
        self.streams.retain(|_, stream| !stream.abandoned);
        for (id, stream) in &mut self.streams {
            if stream.end.is_none() || wire::opened_by_guest(*id) {
                stream.end = Some(End::Lost(reason.clone()));
            }
            stream.wake();
        }
        let quiet = self.outbox.quiet;
        self.received = 0;
        self.guest_streams = 0;
        self.outbox = Outbox::default();
        self.outbox.quiet = quiet;
    }

    pub fn close(&mut self, reason: Error) {
        if self.closed.is_none() {
            self.reset(&reason);
            self.closed = Some(reason);
        }
    }
}

pub fn hung_up() -> Error {
    Error::unavailable("the guest's channel closed")
}

pub fn broke_protocol(how: &str) -> Error {
    Error::unavailable(format!("the guest broke the protocol: {how}"))
}
