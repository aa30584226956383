//! Waits for descriptors. Events are edge-triggered: whoever is woken works until it would block.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

/// Names the part of the agent that an event is for. A token for something that is gone is harmless.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token {
    Channel,
    Children,
    Listeners,
    Command(u32),
    Tunnel(u32),
    /// The end of the guest's default route.
    Packets,
    /// Captured connections that are not carried by a tunnel yet.
    Openings,
    DnsStreams,
}

impl Token {
    fn encode(self) -> u64 {
        match self {
            Self::Channel => 0,
            Self::Children => 1 << 32,
            Self::Listeners => 2 << 32,
            Self::Command(id) => 3 << 32 | u64::from(id),
            Self::Tunnel(id) => 4 << 32 | u64::from(id),
            Self::Packets => 5 << 32,
            Self::Openings => 6 << 32,
            Self::DnsStreams => 7 << 32,
        }
    }

    fn decode(number: u64) -> Self {
        match number >> 32 {
            0 => Self::Channel,
            1 => Self::Children,
            2 => Self::Listeners,
            3 => Self::Command(number as u32),
            4 => Self::Tunnel(number as u32),
            5 => Self::Packets,
            6 => Self::Openings,
            _ => Self::DnsStreams,
        }
    }
}

pub struct Poller {
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    due: Vec<Token>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            events: Vec::with_capacity(64),
            due: Vec::new(),
        })
    }

    /// Makes the descriptor non-blocking, and watches it until it is closed.
    pub fn watch(&self, descriptor: impl AsFd, token: Token) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&descriptor, true)?;
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        Ok(epoll::add(&self.epoll, descriptor, EventData::new_u64(token.encode()), events)?)
    }

    /// Gives `token` a turn in the next round, even if none of its descriptors becomes ready.
    pub fn again(&mut self, token: Token) {
        if !self.due.contains(&token) {
            self.due.push(token);
        }
    }

    pub fn wait(&mut self, deadline: Option<Instant>) -> Vec<Token> {
        let timeout = if self.due.is_empty() {
            deadline.map(|deadline| {
                let left = deadline.saturating_duration_since(Instant::now());
                Timespec { tv_sec: left.as_secs().min(3600) as _, tv_nsec: left.subsec_nanos().into() }
            })
        } else {
            Some(Timespec::default())
        };
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut self.events), timeout.as_ref());
        while let Some(event) = self.events.pop() {
            self.again(Token::decode(event.data.u64()));
        }
        std::mem::take(&mut self.due)
    }
}
