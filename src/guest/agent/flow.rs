//! The agent's end of one stream: its credit, and what the host sent that is not yet written out.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;

use crate::poller::Poller;
use crate::wire::{self, CREDIT_STEP, Frame, MAX_DATA, Outbox, Reply, WINDOW, kind};

/// How many times one descriptor is read before the others get their turn.
pub const READS_PER_TURN: usize = 8;

/// The poller, outbox and read buffer that every part of the event loop shares.
pub struct Io {
    pub poller: Poller,
    pub outbox: Outbox,
    /// `MAX_DATA` bytes to read into.
    pub scratch: Vec<u8>,
}

impl Io {
    pub fn reply(&mut self, id: u32, reply: &Reply) {
        self.outbox.send(kind::REPLY, id, &wire::json(reply));
    }
}

pub struct Flow {
    pub id: u32,
    /// How many more bytes the host will accept.
    credit: usize,
    pub inbound: Vec<u8>,
    /// Inbound bytes that were written out, for which the host has not been given credit yet.
    consumed: usize,
    pub got_eof: bool,
    pub got_close: bool,
    pub sent_close: bool,
}

impl Flow {
    pub fn new(id: u32) -> Self {
        Self {
            id,
            credit: WINDOW,
            inbound: Vec::new(),
            consumed: 0,
            got_eof: false,
            got_close: false,
            sent_close: false,
        }
    }

    pub fn receive(&mut self, frame: &Frame) {
        match frame.kind {
            kind::DATA if self.inbound.len() + frame.payload.len() <= WINDOW => {
                self.inbound.extend_from_slice(frame.payload);
            }
            kind::CREDIT => self.credit = WINDOW.min(self.credit + frame.number().unwrap_or(0) as usize),
            kind::EOF => self.got_eof = true,
            // Data past the window cannot be kept, and a stream with a hole in it must not go on.
            kind::CLOSE | kind::DATA => self.got_close = true,
            _ => {}
        }
    }

    /// Takes one inbound byte that is meant for the agent itself.
    pub fn take_byte(&mut self) -> Option<u8> {
        if self.inbound.is_empty() {
            return None;
        }
        self.consumed += 1;
        Some(self.inbound.remove(0))
    }

    /// How much the next frame may carry.
    pub fn room(&self) -> usize {
        if self.sent_close || self.got_close { 0 } else { self.credit.min(MAX_DATA) }
    }

    pub fn send(&mut self, outbox: &mut Outbox, kind: u8, bytes: &[u8]) {
        self.credit -= bytes.len();
        outbox.send(kind, self.id, bytes);
    }

    pub fn close(&mut self, outbox: &mut Outbox, payload: &[u8]) {
        if !self.sent_close {
            self.sent_close = true;
            outbox.send(kind::CLOSE, self.id, payload);
        }
    }

    /// Writes what `sink` will take, and credits the host for it. With no sink, or one that
    /// fails, the data is dropped.
    pub fn drain(&mut self, sink: Option<&OwnedFd>, outbox: &mut Outbox) -> io::Result<()> {
        let mut done = 0;
        let mut outcome = Ok(());
        while done < self.inbound.len() {
            match sink.map(|sink| rustix::io::write(sink, &self.inbound[done..])) {
                Some(Ok(0) | Err(Errno::AGAIN)) => break,
                Some(Ok(count)) => done += count,
                Some(Err(Errno::INTR)) => {}
                Some(Err(error)) => {
                    done = self.inbound.len();
                    outcome = Err(error.into());
                }
                None => done = self.inbound.len(),
            }
        }
        if done > 0 {
            self.inbound.drain(..done);
            self.consumed += done;
        }
        if self.consumed >= CREDIT_STEP && !self.sent_close {
            outbox.send(kind::CREDIT, self.id, &(std::mem::take(&mut self.consumed) as u32).to_le_bytes());
        }
        outcome
    }
}
