//! One command: its pipes, its kept output, and the streams that are attached to it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::io::Errno;
use rustix::process::Pid;

use crate::console::Console;
use crate::flow::{Flow, Io, TURN};
use crate::log::Log;
use crate::poller::Token;
use crate::wire::{CommandInfo, Frame, kind};

const KEPT_OUTPUT: u64 = 64 << 10;
const KEPT_MAIN_OUTPUT: u64 = 256 << 10;
/// More than a pty can have buffered.
const PTY_CAPACITY: usize = 256 << 10;
const END_OF_INPUT: u8 = 4;
const OUTPUT_KINDS: [u8; 2] = [kind::DATA, kind::STDERR];

pub struct Process {
    pub info: CommandInfo,
    pub pid: Pid,
    pub stdin: Option<OwnedFd>,
    pub outputs: [Option<OwnedFd>; 2],
    pub log: Log,
    pub readers: Vec<Reader>,
    /// Only the main command has one.
    pub console: Option<Console<File>>,
    pub detached: bool,
    pub internal: bool,
    /// The host has acknowledged the exit status.
    pub collected: bool,
    pub deadline: Option<Instant>,
    pub frozen_at: Option<Instant>,
    pub timed_out: bool,
}

/// It stays after its stream has closed, until the input that it brought is written.
pub struct Reader {
    pub flow: Flow,
    offset: u64,
}

impl Reader {
    pub fn new(stream: u32) -> Self {
        Self { flow: Flow::new(stream), offset: 0 }
    }
}

impl Process {
    pub fn token(&self) -> Token {
        Token::Command(self.info.id as u32)
    }

    pub fn is_attached(&self) -> bool {
        self.readers.iter().any(|reader| !reader.flow.sent_close)
    }

    /// Nobody will ask after it again.
    pub fn is_spent(&self) -> bool {
        self.info.status.is_some() && (self.internal || (self.collected && !self.detached))
    }

    pub fn receive(&mut self, frame: &Frame, io: &mut Io) {
        let reader = self.readers.iter_mut().find(|it| it.flow.id == frame.id && !it.flow.got_close);
        let Some(Reader { flow, .. }) = reader else { return };
        flow.receive(frame);
        if frame.kind == kind::EOF && self.info.pty {
            // A terminal has no end, only a key that stands for one.
            flow.inbound.extend((!self.detached).then_some(END_OF_INPUT));
            flow.got_eof = false;
        }
        if flow.got_close {
            self.collected |= flow.sent_close;
            flow.close(&mut io.outbox, &[]);
            if self.info.pty && !self.detached && !self.is_attached() {
                (self.stdin, self.outputs) = (None, [None, None]);
            }
        }
        io.poller.again(self.token());
    }

    /// The session is over. Stdin stays open for whoever attaches next.
    pub fn detach(&mut self) {
        for Reader { flow, .. } in &mut self.readers {
            (flow.got_close, flow.sent_close) = (true, true);
        }
    }

    /// Moves input and output until something blocks or its turn is over.
    pub fn pump(&mut self, io: &mut Io) {
        self.feed(io);
        for _ in 0..TURN {
            if !self.deliver(io) || self.read(0, io) + self.read(1, io) == 0 {
                return;
            }
        }
        io.poller.again(self.token());
    }

    fn feed(&mut self, io: &mut Io) {
        for Reader { flow, .. } in &mut self.readers {
            let failed = flow.drain(self.stdin.as_ref(), &mut io.outbox).is_err();
            if failed || (flow.got_eof && flow.inbound.is_empty()) {
                self.stdin = None;
            }
        }
        self.readers.retain(|reader| !reader.flow.got_close || !reader.flow.inbound.is_empty());
    }

    /// Sends what readers have credit for, and says whether there is room for more output.
    fn deliver(&mut self, io: &mut Io) -> bool {
        let mut needed = self.log.end();
        for Reader { flow, offset } in self.readers.iter_mut().filter(|reader| !reader.flow.sent_close) {
            while flow.room() > 0
                && let Some((kind, bytes)) = self.log.read(offset)
            {
                let count = bytes.len().min(flow.room());
                flow.send(&mut io.outbox, kind, &bytes[..count]);
                *offset += count as u64;
            }
            if let Some(status) = self.info.status.filter(|_| *offset == self.log.end()) {
                flow.close(&mut io.outbox, &status.to_le_bytes());
            }
            if !self.info.main {
                needed = needed.min(*offset);
            }
        }
        if let Some(console) = &mut self.console {
            console.copy_from(&self.log, Instant::now());
        }
        self.log.trim(if self.info.main { KEPT_MAIN_OUTPUT } else { KEPT_OUTPUT }, needed);
        needed == self.log.end()
    }

    fn read(&mut self, index: usize, io: &mut Io) -> usize {
        let Some(output) = &self.outputs[index] else { return 0 };
        match rustix::io::read(output, &mut io.scratch[..]) {
            Ok(count @ 1..) => {
                self.log.push(OUTPUT_KINDS[index], &io.scratch[..count]);
                return count;
            }
            Err(Errno::AGAIN) => {}
            // Closing a pty would hang up on a command that has only closed its own descriptors.
            _ if self.info.pty => {}
            _ => self.outputs[index] = None,
        }
        0
    }

    /// Takes in all that was written before the exit, and returns the pipes that daemons may still hold.
    pub fn finish(&mut self, status: i32, io: &mut Io) -> Vec<OwnedFd> {
        for index in 0..2 {
            let Some(output) = &self.outputs[index] else { continue };
            let mut left = rustix::pipe::fcntl_getpipe_size(output).unwrap_or(PTY_CAPACITY);
            while left > 0
                && let count @ 1.. = self.read(index, io)
            {
                left = left.saturating_sub(count);
            }
        }
        self.info.status = Some(if self.timed_out { crate::wire::TIMED_OUT } else { status });
        (self.stdin, self.deadline) = (None, None);
        self.outputs.iter_mut().filter_map(Option::take).collect()
    }
}
