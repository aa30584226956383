//! One command: its pipes, its kept output, and the streams that are attached to it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::io::Errno;
use rustix::process::Pid;

use crate::console::Console;
use crate::flow::{Flow, Io, READS_PER_TURN};
use crate::log::Log;
use crate::poller::Token;
use crate::wire::{CommandInfo, Frame, JobHandle, ListedJob, kind};

const KEPT_OUTPUT: u64 = 64 << 10;
const KEPT_MAIN_OUTPUT: u64 = 256 << 10;
/// For a job that runs on from a wake until its reader is back.
const KEPT_FOR_LOST_READER: u64 = 8 << 20;
/// An upper bound on what a pty can have buffered.
const PTY_CAPACITY: usize = 256 << 10;
/// Each may hold a window of input that the command has not read.
const MOST_WAITING_READERS: usize = 256;
/// Ctrl-D.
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
    /// Whether the host has acknowledged the exit status.
    pub collected: bool,
    pub deadline: Option<Instant>,
    pub frozen_at: Option<Instant>,
    pub timed_out: bool,
    /// Set if it is a job.
    pub job: Option<ListedJob>,
    /// How far into its output any reader has come.
    pub sent_until: u64,
    /// Whether it is a job whose reader was lost with its session, and is expected back.
    pub awaits_reader: bool,
}

/// A stream that is attached to a command. It is kept after it closes, until its input has been written.
pub struct Reader {
    pub flow: Flow,
    offset: u64,
    /// Whether it only carries input.
    is_feed: bool,
}

impl Reader {
    pub fn new(stream: u32) -> Self {
        Self { flow: Flow::new(stream), offset: 0, is_feed: false }
    }
}

impl Process {
    pub fn token(&self) -> Token {
        Token::Command(self.info.id as u32)
    }

    pub fn is_attached(&self) -> bool {
        self.readers.iter().any(|reader| !reader.flow.sent_close)
    }

    pub fn as_job(&self, offset: u64) -> JobHandle {
        JobHandle {
            command: self.info.id,
            pid: self.pid.as_raw_pid() as u32,
            is_running: self.info.status.is_none(),
            has_pty: self.info.pty,
            offset,
        }
    }

    /// Adds a reader that starts at `from`, or else where the last one stopped.
    pub fn follow(&mut self, stream: u32, from: Option<u64>) -> JobHandle {
        let mut offset = from.unwrap_or(self.sent_until).min(self.log.end());
        // This moves the offset past what has been trimmed.
        self.log.read(&mut offset);
        self.awaits_reader = false;
        self.readers.push(Reader { offset, ..Reader::new(stream) });
        self.as_job(offset)
    }

    pub fn feed(&mut self, stream: u32) -> std::io::Result<()> {
        if self.stdin.is_none() {
            return Err(std::io::Error::other("its stdin is closed"));
        }
        if self.readers.len() >= MOST_WAITING_READERS {
            return Err(std::io::Error::other("it is not reading its input"));
        }
        self.readers.push(Reader { is_feed: true, ..Reader::new(stream) });
        Ok(())
    }

    /// Whether the command has ended and nobody will ask about it again.
    pub fn can_be_forgotten(&self) -> bool {
        self.info.status.is_some() && (self.internal || (self.collected && !self.detached))
    }

    pub fn receive(&mut self, frame: &Frame, io: &mut Io) {
        let reader =
            self.readers.iter_mut().find(|reader| reader.flow.id == frame.id && !reader.flow.got_close);
        let Some(Reader { flow, .. }) = reader else { return };
        flow.receive(frame);
        if frame.kind == kind::EOF && self.info.pty {
            // A terminal cannot be half-closed, so the command gets the key that stands for the end of input.
            if !self.detached {
                flow.inbound.push(END_OF_INPUT);
            }
            flow.got_eof = false;
        }
        if flow.got_close {
            // Nobody can attach to an internal command again, so its input has ended.
            flow.got_eof |= self.internal;
            self.collected |= flow.sent_close;
            flow.close(&mut io.outbox, &[]);
            if self.info.pty && !self.detached && !self.is_attached() {
                // Closing the pty hangs up on the command.
                self.stdin = None;
                self.outputs = [None, None];
            }
        }
        io.poller.again(self.token());
    }

    /// Closes the streams of a session that has ended. Stdin stays open for whoever attaches next.
    pub fn detach(&mut self) {
        self.awaits_reader |= self.job.is_some() && self.is_attached();
        for Reader { flow, .. } in &mut self.readers {
            flow.got_close = true;
            flow.sent_close = true;
        }
    }

    /// Moves input and output until something blocks or its turn is over.
    pub fn pump(&mut self, io: &mut Io) {
        self.write_input(io);
        for _ in 0..READS_PER_TURN {
            if !self.send_output(io) || self.read_output(0, io) + self.read_output(1, io) == 0 {
                return;
            }
        }
        io.poller.again(self.token());
    }

    fn write_input(&mut self, io: &mut Io) {
        for Reader { flow, .. } in &mut self.readers {
            let failed = flow.drain(self.stdin.as_ref(), &mut io.outbox).is_err();
            if failed || (flow.got_eof && flow.inbound.is_empty()) {
                self.stdin = None;
            }
            // What a later stream carries must not overtake this.
            if !flow.inbound.is_empty() {
                break;
            }
        }
        // A stream that has closed stays until its input is written, and also its end of input.
        let is_open = self.stdin.is_some();
        self.readers.retain(|Reader { flow, is_feed, .. }| {
            !flow.got_close || !flow.inbound.is_empty() || (*is_feed && flow.got_eof && is_open)
        });
    }

    /// Sends the output that readers have credit for. Returns whether more output may be read.
    fn send_output(&mut self, io: &mut Io) -> bool {
        let mut oldest_needed = self.log.end();
        for Reader { flow, offset, is_feed } in
            self.readers.iter_mut().filter(|reader| !reader.flow.sent_close)
        {
            if *is_feed {
                if let Some(status) = self.info.status {
                    flow.close(&mut io.outbox, &status.to_le_bytes());
                }
                continue;
            }
            while flow.room() > 0
                && let Some((kind, bytes)) = self.log.read(offset)
            {
                let count = bytes.len().min(flow.room());
                flow.send(&mut io.outbox, kind, &bytes[..count]);
                *offset += count as u64;
            }
            self.sent_until = self.sent_until.max(*offset);
            if let Some(status) = self.info.status
                && *offset == self.log.end()
            {
                flow.close(&mut io.outbox, &status.to_le_bytes());
            }
            // A slow reader holds a command up, unless it is the main command.
            if !self.info.main {
                oldest_needed = oldest_needed.min(*offset);
            }
        }
        if let Some(console) = &mut self.console {
            console.copy_from(&self.log, Instant::now());
        }
        let kept = match (self.info.main, self.awaits_reader) {
            (true, _) => KEPT_MAIN_OUTPUT,
            (false, true) => KEPT_FOR_LOST_READER,
            (false, false) => KEPT_OUTPUT,
        };
        self.log.trim(kept, oldest_needed);
        oldest_needed == self.log.end()
    }

    fn read_output(&mut self, index: usize, io: &mut Io) -> usize {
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

    /// Records the exit, after reading all earlier output. Returns the pipes, which daemons may still hold.
    pub fn finish(&mut self, status: i32, io: &mut Io) -> Vec<OwnedFd> {
        for index in 0..2 {
            let Some(output) = &self.outputs[index] else { continue };
            let mut left = rustix::pipe::fcntl_getpipe_size(output).unwrap_or(PTY_CAPACITY);
            while left > 0
                && let count @ 1.. = self.read_output(index, io)
            {
                left = left.saturating_sub(count);
            }
        }
        self.info.status = Some(if self.timed_out { crate::wire::TIMED_OUT } else { status });
        self.stdin = None;
        self.deadline = None;
        self.outputs.iter_mut().filter_map(Option::take).collect()
    }
}
