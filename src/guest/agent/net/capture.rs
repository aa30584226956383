//! Sees each outgoing TCP connection from its SYN to the tunnel that carries it.
//!
//! The SYN is held until the host has connected or refused, so `connect` itself tells a client the outcome.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::addresses::{self, RESOLVER};
use super::device::Device;
use super::dns;
use super::mirror::Mirror;
use super::names::Names;
use super::packet::{Ends, Segment};
use crate::cgroups::Cgroups;
use crate::flow::Io;
use crate::opener;
use crate::poller::Token;
use crate::tunnels::{self, Answer, Tunnels};
use crate::wire::{Open, Service};

/// Past this many, a SYN is dropped and its client sends it again.
const MAX_OPENINGS: usize = 1024;
/// Only a SYN with data is larger. It is dropped, and its client then sends one without.
const MAX_SYN_BYTES: usize = 2048;
/// How often waiting clients are probed, to find those that have given up.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The host may take ten minutes to answer while a person decides.
const OPENING_TIMEOUT: Duration = Duration::from_secs(11 * 60);
/// With this many retries a client waits for 12 minutes, and not the usual two.
pub const SYN_RETRIES: &str = "11";

/// The parts of the agent through which a captured connection reaches the host.
pub struct Uplink<'a> {
    pub tunnels: &'a mut Tunnels,
    pub cgroups: &'a Cgroups,
    pub io: &'a mut Io,
}

pub struct Capture {
    pub device: Device,
    /// Whether there is a session whose host takes `Service::Connect`.
    pub host_connects: bool,
    mirror: Mirror,
    /// In the order of their arrival.
    openings: Vec<Opening>,
    next_probe: Instant,
}

/// A connection whose socket the agent has not accepted yet.
struct Opening {
    packet: Vec<u8>,
    syn: Segment,
    started: Instant,
    stage: Stage,
}

enum Stage {
    /// It waits for one of the guest's streams to become free.
    Queued(Open),
    /// It waits for the host's answer on this stream.
    Asked(u32),
    /// The host has connected this stream, and the handshake with the listener is under way.
    Allowed(u32),
    /// It is for the agent's resolver, and the handshake is under way.
    ForResolver,
}

impl Opening {
    fn is_held(&self) -> bool {
        matches!(self.stage, Stage::Queued(_) | Stage::Asked(_))
    }

    fn abandon_stream(&self, uplink: &mut Uplink) {
        if let Stage::Asked(stream) | Stage::Allowed(stream) = self.stage {
            uplink.tunnels.abandon(stream, uplink.io);
        }
    }
}

impl Capture {
    pub fn new(device: Device, mirror: Mirror) -> Self {
        Self { device, host_connects: false, mirror, openings: Vec::new(), next_probe: Instant::now() }
    }

    pub fn receive(&mut self, packet: &mut [u8], segment: &Segment, names: &mut Names, uplink: &mut Uplink) {
        let reflected = self.mirror.reflect(packet, segment, &self.device);
        if segment.is_reset() {
            self.forget(reflected.unwrap_or(segment.ends), uplink);
        } else if reflected.is_none() && segment.is_opening() {
            self.hold(packet, segment, names, uplink);
        } else if reflected.is_none() {
            self.device.send(&segment.reset());
        }
    }

    fn take_opening(&mut self, ends: Ends) -> Option<Opening> {
        let position = self.openings.iter().position(|opening| opening.syn.ends == ends)?;
        Some(self.openings.remove(position))
    }

    fn forget(&mut self, ends: Ends, uplink: &mut Uplink) {
        self.mirror.forget(ends);
        if let Some(opening) = self.take_opening(ends) {
            opening.abandon_stream(uplink);
        }
    }

    fn hold(&mut self, packet: &[u8], syn: &Segment, names: &mut Names, uplink: &mut Uplink) {
        let is_repeated =
            |opening: &Opening| opening.syn.sequence == syn.sequence && opening.syn.ends == syn.ends;
        if self.openings.iter().any(is_repeated) {
            return;
        }
        // The client may be using the port of an earlier connection again.
        self.forget(syn.ends, uplink);
        if self.openings.len() == MAX_OPENINGS || packet.len() > MAX_SYN_BYTES {
            return;
        }
        let Some(stage) = self.first_stage(syn.ends, names, uplink.cgroups) else {
            return self.device.send(&syn.reset());
        };
        let mut opening = Opening { packet: packet.to_vec(), syn: *syn, started: Instant::now(), stage };
        if !opening.is_held() && !self.release(&mut opening, uplink.io) {
            return self.device.send(&syn.reset());
        }
        if self.openings.is_empty() {
            self.next_probe = opening.started + PROBE_INTERVAL;
        }
        self.openings.push(opening);
        uplink.io.poller.again(Token::Openings);
    }

    /// Returns `None` for a connection that fails without the host being asked.
    fn first_stage(&self, ends: Ends, names: &mut Names, cgroups: &Cgroups) -> Option<Stage> {
        let address = ends.to.ip();
        let port = ends.to.port();
        if RESOLVER.contains(address) && port == dns::PORT {
            return Some(Stage::ForResolver);
        }
        if !self.host_connects || port == 0 {
            return None;
        }
        let host = if addresses::is_synthetic(address) {
            names.name_at(address)?.into()
        } else {
            address.to_string()
        };
        let gated_command = opener::of_connection(ends.from, ends.to, cgroups);
        Some(Stage::Queued(Open { service: Service::Connect { host, port }, gated_command }))
    }

    /// Lets a held SYN through to the listener. Returns whether it could.
    fn release(&mut self, opening: &mut Opening, io: &Io) -> bool {
        self.mirror.admit(&opening.syn, &io.poller)
            && self.mirror.reflect(&mut opening.packet, &opening.syn, &self.device).is_some()
    }

    /// Takes every opening as far as it can go. Returns the new connections to the resolver.
    pub fn advance(&mut self, uplink: &mut Uplink) -> Vec<OwnedFd> {
        for mut opening in std::mem::take(&mut self.openings) {
            if self.advance_held(&mut opening, uplink) {
                self.openings.push(opening);
            } else {
                self.refuse(&opening, uplink);
            }
        }
        let mut for_resolver = Vec::new();
        while let Some((ends, socket)) = self.mirror.accept() {
            match self.take_opening(ends).map(|opening| opening.stage) {
                Some(Stage::Allowed(stream)) => uplink.tunnels.attach(stream, socket, uplink.io),
                Some(Stage::ForResolver) => for_resolver.push(socket),
                _ => tunnels::reset(socket),
            }
        }
        for_resolver
    }

    /// Returns false if the connection is to be refused.
    fn advance_held(&mut self, opening: &mut Opening, uplink: &mut Uplink) -> bool {
        match &opening.stage {
            Stage::Queued(open) if !uplink.tunnels.is_full() => {
                opening.stage = Stage::Asked(uplink.tunnels.ask(open, uplink.io));
                true
            }
            &Stage::Asked(stream) => match uplink.tunnels.take_answer(stream) {
                Answer::NotYet => true,
                Answer::Refused => false,
                Answer::Connected => {
                    opening.stage = Stage::Allowed(stream);
                    self.release(opening, uplink.io)
                }
            },
            _ => true,
        }
    }

    fn refuse(&mut self, opening: &Opening, uplink: &mut Uplink) {
        self.device.send(&opening.syn.reset());
        self.mirror.forget(opening.syn.ends);
        opening.abandon_stream(uplink);
    }

    /// Refuses the connections that wait for the host. The others are reset with their tunnels.
    pub fn end_session(&mut self) {
        self.host_connects = false;
        for opening in self.openings.extract_if(.., |opening| opening.is_held()) {
            self.device.send(&opening.syn.reset());
        }
    }

    /// Probes the waiting clients if that is due, and returns when it is due next.
    pub fn probe_clients(&mut self, uplink: &mut Uplink) -> Option<Instant> {
        if self.openings.is_empty() {
            return None;
        }
        let now = Instant::now();
        if now < self.next_probe {
            return Some(self.next_probe);
        }
        self.next_probe = now + PROBE_INTERVAL;
        for opening in std::mem::take(&mut self.openings) {
            if now > opening.started + OPENING_TIMEOUT {
                self.refuse(&opening, uplink);
                // This runs before the agent waits, and the stream's close is sent only after a round.
                uplink.io.poller.again(Token::Openings);
                continue;
            }
            if opening.is_held() {
                self.device.send(&opening.syn.probe());
            }
            self.openings.push(opening);
        }
        Some(self.next_probe)
    }
}
