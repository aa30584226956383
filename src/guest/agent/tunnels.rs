//! Relays between sockets in the guest and streams to the host, whichever side opened them.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

use crate::flow::{Flow, Io};
use crate::poller::Token;
use crate::wire::{self, Frame, Open, Reply, kind};

#[derive(Default)]
pub struct Tunnels {
    table: BTreeMap<u32, Tunnel>,
    last_id: u32,
    opened_by_guest: usize,
}

/// One relayed connection. It is kept after its socket has closed, until the host has closed the stream too.
struct Tunnel {
    socket: Option<OwnedFd>,
    flow: Flow,
    /// The port of a dial that is not yet answered.
    dialling: Option<u16>,
    read_done: bool,
    write_done: bool,
}

/// Closes a socket so that its peer sees a failure, not an orderly end.
pub fn reset(socket: OwnedFd) {
    let _ = sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
}

fn dial_failure(port: u16, error: io::Error) -> Reply {
    Reply::Failed(match error.kind() {
        io::ErrorKind::ConnectionRefused => format!("nothing listens on port {port} in the guest"),
        _ => format!("cannot connect to port {port} in the guest: {}", crate::without_errno(&error)),
    })
}

impl Tunnels {
    pub fn open_streams(&self) -> usize {
        self.table.values().filter(|tunnel| tunnel.socket.is_some()).count()
    }

    pub fn is_full(&self) -> bool {
        self.opened_by_guest >= wire::MAX_GUEST_STREAMS
    }

    fn add(&mut self, id: u32, socket: OwnedFd, dialling: Option<u16>, io: &mut Io) -> io::Result<()> {
        io.poller.watch(&socket, Token::Tunnel(id))?;
        let _ = sockopt::set_tcp_nodelay(&socket, true);
        let flow = Flow::new(id);
        self.table
            .insert(id, Tunnel { socket: Some(socket), flow, dialling, read_done: false, write_done: false });
        Ok(())
    }

    /// Connects to a port in the guest. Request `id` is answered now or when the connection is made.
    pub fn dial(&mut self, id: u32, port: u16, io: &mut Io) {
        let connect = || {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
            match net::connect(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port)) {
                Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
                Err(error) => Err(io::Error::from(error)),
            }
        };
        match connect().and_then(|socket| self.add(id, socket, Some(port), io)) {
            Ok(()) => self.pump(id, io),
            Err(error) => io.reply(id, &dial_failure(port, error)),
        }
    }

    /// Offers the host a connection that was accepted in the guest.
    pub fn open(&mut self, socket: OwnedFd, open: &Open, io: &mut Io) {
        self.last_id = self.last_id.wrapping_add(2);
        while self.table.contains_key(&self.last_id) {
            self.last_id = self.last_id.wrapping_add(2);
        }
        if self.add(self.last_id, socket, None, io).is_ok() {
            self.opened_by_guest += 1;
            io.outbox.send(kind::OPEN, self.last_id, &wire::json(open));
        }
    }

    pub fn receive(&mut self, frame: &Frame, io: &mut Io) {
        if let Some(tunnel) = self.table.get_mut(&frame.id) {
            tunnel.flow.receive(frame);
            io.poller.again(Token::Tunnel(frame.id));
        }
    }

    pub fn pump(&mut self, id: u32, io: &mut Io) {
        if self.table.get_mut(&id).is_none_or(|tunnel| tunnel.pump(io)) {
            return;
        }
        self.table.remove(&id);
        if wire::opened_by_guest(id) {
            if self.is_full() {
                io.poller.again(Token::Listeners);
            }
            self.opened_by_guest -= 1;
        }
    }

    pub fn reset_all(&mut self) {
        for socket in std::mem::take(&mut self.table).into_values().filter_map(|tunnel| tunnel.socket) {
            reset(socket);
        }
        self.opened_by_guest = 0;
    }
}

impl Tunnel {
    /// Moves data both ways until something blocks. Returns false once both sides have closed the tunnel.
    fn pump(&mut self, io: &mut Io) -> bool {
        let Self { flow, socket: Some(socket), .. } = self else { return !self.flow.got_close };
        if let Some(port) = self.dialling {
            let failure = match sockopt::socket_error(&*socket) {
                Ok(Err(error)) | Err(error) => Some(error),
                Ok(Ok(())) if flow.got_close => Some(Errno::TIMEDOUT),
                Ok(Ok(())) if net::getpeername(&*socket).is_err() => return true,
                Ok(Ok(())) => None,
            };
            io.reply(flow.id, &failure.map_or(Reply::Done, |error| dial_failure(port, error.into())));
            if failure.is_some() {
                return false;
            }
            self.dialling = None;
        }
        // After a failed write there may still be an answer to read.
        let sink = if self.write_done { None } else { Some(&*socket) };
        if flow.drain(sink, &mut io.outbox).is_err() {
            self.write_done = true;
        }
        if flow.got_eof && flow.inbound.is_empty() && !self.write_done {
            self.write_done = true;
            let _ = net::shutdown(&*socket, Shutdown::Write);
        }
        let mut broken = false;
        while !self.read_done && flow.room() > 0 {
            match rustix::io::read(&*socket, &mut io.scratch[..flow.room()]) {
                Ok(0) => {
                    self.read_done = true;
                    flow.send(&mut io.outbox, kind::EOF, &[]);
                }
                Ok(count) => flow.send(&mut io.outbox, kind::DATA, &io.scratch[..count]),
                Err(error) => {
                    broken = error != Errno::AGAIN;
                    break;
                }
            }
        }
        if broken || (self.read_done && self.write_done) || (flow.got_close && flow.inbound.is_empty()) {
            flow.close(&mut io.outbox, &[]);
            self.socket = None;
        }
        self.socket.is_some() || !self.flow.got_close
    }
}
