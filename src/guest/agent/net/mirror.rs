//! Reflects the packets of allowed connections to a listener of the agent's, and its replies back.
//!
//! The guest's kernel thus runs both ends of each TCP connection, and the agent gets an ordinary socket.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;

use rustix::net;

use super::addresses::{GUEST, MIRROR};
use super::device::Device;
use super::packet::{Ends, Segment};
use super::reflections::{Reflections, Side};
use super::shortcut::Shortcut;
use crate::listeners::{BACKLOG, accept};
use crate::poller::{Poller, Token};

pub struct Mirror {
    /// One for each family, made when it is first needed.
    listeners: Vec<Listener>,
    reflections: Reflections,
    shortcuts: Vec<Shortcut>,
}

struct Listener {
    socket: OwnedFd,
    address: SocketAddr,
}

impl Listener {
    fn bind(address: IpAddr, poller: &Poller) -> std::io::Result<Self> {
        let socket = TcpListener::bind((address, 0))?;
        net::listen(&socket, BACKLOG)?;
        poller.watch(&socket, Token::Openings)?;
        Ok(Self { address: socket.local_addr()?, socket: socket.into() })
    }
}

/// The ends with which the packets of the connection at `port` reach `listener`.
fn mirrored(port: u16, listener: SocketAddr) -> Ends {
    Ends { from: (MIRROR.like(listener.ip()), port).into(), to: listener }
}

impl Mirror {
    pub fn new(shortcuts: Vec<Shortcut>) -> Self {
        Self { listeners: Vec::new(), reflections: Reflections::default(), shortcuts }
    }

    fn listener_for(&self, ends: Ends) -> Option<SocketAddr> {
        let mut addresses = self.listeners.iter().map(|listener| listener.address);
        addresses.find(|address| address.is_ipv4() == ends.to.is_ipv4())
    }

    /// Starts to reflect the connection that `syn` opens. Returns whether there was room for it.
    pub fn admit(&mut self, syn: &Segment, poller: &Poller) -> bool {
        if self.listener_for(syn.ends).is_none() {
            let Ok(listener) = Listener::bind(GUEST.like(syn.ends.to.ip()), poller) else { return false };
            self.listeners.push(listener);
        }
        let Some(listener) = self.listener_for(syn.ends) else { return false };
        let Some(port) = self.reflections.add(syn.ends, syn.sequence) else { return false };
        let inner = mirrored(port, listener);
        for shortcut in &self.shortcuts {
            shortcut.add(syn.ends, inner);
            shortcut.add(inner.reversed(), syn.ends.reversed());
        }
        true
    }

    pub fn forget(&mut self, ends: Ends) {
        self.remove_shortcuts(ends);
        self.reflections.remove(ends);
    }

    fn remove_shortcuts(&self, ends: Ends) {
        let (Some(reflection), Some(listener)) = (self.reflections.between(ends), self.listener_for(ends))
        else {
            return;
        };
        for shortcut in &self.shortcuts {
            shortcut.remove(ends);
            shortcut.remove(mirrored(reflection.port, listener).reversed());
        }
    }

    /// Passes on a packet from either side, and returns the client's ends of its connection. Returns `None`
    /// if it belongs to no admitted connection.
    pub fn reflect(&mut self, packet: &mut [u8], segment: &Segment, device: &Device) -> Option<Ends> {
        let listener = self.listener_for(segment.ends)?;
        let is_from_agent = segment.ends.from == listener && MIRROR.contains(segment.ends.to.ip());
        let reflection = if is_from_agent {
            self.reflections.at_port(segment.ends.to.port())?
        } else {
            self.reflections.between(segment.ends)?
        };
        let is_new_connection = segment.is_opening() && segment.sequence != reflection.first_sequence;
        if is_new_connection || reflection.ends.to.is_ipv4() != listener.is_ipv4() {
            return None;
        }
        let (side, ends) = if is_from_agent {
            (Side::Agent, reflection.ends.reversed())
        } else {
            (Side::Client, mirrored(reflection.port, listener))
        };
        device.reflect(packet, segment, ends);
        if segment.is_last() {
            // Once the agent has finished, the table of reflections may forget the connection at any time.
            if is_from_agent {
                self.remove_shortcuts(reflection.ends);
            }
            self.reflections.finish(reflection.port, side);
        }
        Some(reflection.ends)
    }

    /// Returns the next connection whose handshake is complete: the client's ends, and the agent's socket.
    pub fn accept(&self) -> Option<(Ends, OwnedFd)> {
        for listener in &self.listeners {
            while let Some(socket) = accept(&listener.socket) {
                // A workload that connects to the listener directly is not on the mirror address.
                if let Ok(Some(peer)) = net::getpeername(&socket)
                    && let Ok(peer) = SocketAddr::try_from(peer)
                    && MIRROR.contains(peer.ip())
                    && let Some(reflection) = self.reflections.at_port(peer.port())
                {
                    return Some((reflection.ends, socket));
                }
            }
        }
        None
    }
}
