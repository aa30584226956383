//! The network that workloads see: a resolver, and a default route on which TCP connections are captured.
//!
//! The resolver gives every name a synthetic address without asking anyone. A connection to such an
//! address is offered to the host by name, and the host alone decides and looks the name up.
//! `docs/guest-protocol.md` gives the design and its limits.

mod addresses;
mod bpf;
mod capture;
mod device;
mod dns;
mod dns_streams;
#[cfg(test)]
mod fuzzing;
mod mirror;
mod names;
mod packet;
mod packet_socket;
mod reflections;
mod routes;
mod shortcut;
mod trust;
mod tun;

use std::time::Instant;
use std::{fs, io};

use self::capture::Capture;
pub use self::capture::Uplink;
use self::device::Device;
use self::dns_streams::DnsStreams;
use self::mirror::Mirror;
use self::names::Names;
pub use self::packet::octets;
use self::packet::{Ends, Packet};
use self::packet_socket::PacketSocket;
use self::shortcut::Shortcut;
pub use self::trust::Trust;
use self::tun::Tun;
use crate::poller::{Poller, Token};
use crate::{say, system_file};

/// How many packets are read before other descriptors get their turn.
const PACKETS_PER_TURN: usize = 32;

/// The agent's place on the guest's default route.
pub struct Attachment {
    device: Device,
    shortcuts: Vec<Shortcut>,
}

impl Attachment {
    /// Makes a TUN device, and routes everything to it.
    pub fn tun() -> io::Result<Self> {
        let device = Device::Tun(Tun::create()?);
        Ok(Self { device, shortcuts: routes::set_up()? })
    }

    /// Listens on the interface to which the host has routed everything.
    pub fn interface() -> io::Result<Self> {
        Ok(Self { device: Device::Interface(PacketSocket::open()?), shortcuts: Vec::new() })
    }
}

pub struct Network {
    capture: Capture,
    names: Names,
    dns_streams: DnsStreams,
    /// Holds the packet that is being handled.
    buffer: Vec<u8>,
}

impl Network {
    pub fn start(Attachment { device, shortcuts }: Attachment, poller: &Poller) -> io::Result<Self> {
        poller.watch(&device, Token::Packets)?;
        let _ = fs::write("/proc/sys/net/ipv4/tcp_syn_retries", capture::SYN_RETRIES);
        let resolver = format!("nameserver {}\n", addresses::RESOLVER.v4);
        if let Err(error) = system_file::write("/etc/resolv.conf", &resolver) {
            say(error);
        }
        Ok(Self {
            capture: Capture::new(device, Mirror::new(shortcuts)),
            names: Names::default(),
            dns_streams: DnsStreams::default(),
            buffer: vec![0; device::LARGEST_PACKET],
        })
    }

    /// `host_connects` says whether this session's host takes `Service::Connect`.
    pub fn begin_session(&mut self, host_connects: bool) {
        self.capture.host_connects = host_connects;
    }

    pub fn end_session(&mut self) {
        self.capture.end_session();
    }

    pub fn read_packets(&mut self, uplink: &mut Uplink) {
        let Self { capture, names, buffer, .. } = self;
        for _ in 0..PACKETS_PER_TURN {
            let Some(bytes) = capture.device.receive(buffer) else { return };
            match packet::parse(bytes) {
                Some(Packet::Tcp(segment)) => capture.receive(bytes, &segment, names, uplink),
                // A query to any address is answered, since some programs have a public resolver built in.
                Some(Packet::Udp { ends, payload }) if ends.to.port() == dns::PORT => {
                    answer_query(ends, payload, names, &capture.device);
                }
                Some(Packet::Udp { ends, .. } | Packet::Ping(ends)) => {
                    capture.device.send(&packet::unreachable(ends, bytes));
                }
                None => {}
            }
        }
        uplink.io.poller.again(Token::Packets);
    }

    /// Acts on the host's answers, on streams that have become free, and on finished handshakes.
    pub fn advance_openings(&mut self, uplink: &mut Uplink) {
        for socket in self.capture.advance(uplink) {
            self.dns_streams.add(socket, &uplink.io.poller);
        }
    }

    pub fn serve_dns_streams(&mut self, uplink: &mut Uplink) {
        self.dns_streams.serve(&mut self.names, &mut uplink.io.poller);
    }

    /// Finds the clients that have stopped waiting for the host. Returns when to call it again.
    pub fn probe_clients(&mut self, uplink: &mut Uplink) -> Option<Instant> {
        self.capture.probe_clients(uplink)
    }
}

fn answer_query(ends: Ends, query: &[u8], names: &mut Names, device: &Device) {
    if let Some(response) = dns::answer(query, names) {
        device.send(&packet::udp(ends.reversed(), &response));
    }
}
