//! Relays between sockets in the guest and streams to the host, whichever side opened them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

use crate::flow::{Flow, Io};
use crate::poller::Token;
use crate::wire::{self, Frame, Open, Reply, kind};

/// A server's full backlog drops a dial. A kernel then waits twice as long before each new attempt, and on gVisor
/// a dial can stall for minutes. So a dial that takes this long starts again from a new socket.
const REDIAL_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Tunnels {
    table: BTreeMap<u32, Tunnel>,
    last_id: u32,
    opened_by_guest: usize,
    /// The tunnels that may still be dialling, with the time for each one's next attempt, soonest first.
    redials: VecDeque<(Instant, u32)>,
}

/// One relayed connection. It is kept after its socket has closed, until the host has closed the stream too.
struct Tunnel {
    socket: Option<OwnedFd>,
    flow: Flow,
    stage: Stage,
    read_done: bool,
    write_done: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The host's dial is not answered yet, and the socket is connecting to this address.
    Dialling(SocketAddr),
    /// The stream is for a captured connection, which gets its socket only after the host has connected.
    AwaitingSocket,
    Relaying,
}

/// What the host said to `Service::Connect`.
pub enum Answer {
    NotYet,
    Connected,
    Refused,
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

/// Starts to connect to `address`. The socket's events are for tunnel `id`.
fn connect(address: SocketAddr, id: u32, io: &Io) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket =
        net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => watched(socket, id, io),
        Err(error) => Err(error.into()),
    }
}

fn watched(socket: OwnedFd, id: u32, io: &Io) -> io::Result<OwnedFd> {
    io.poller.watch(&socket, Token::Tunnel(id))?;
    let _ = sockopt::set_tcp_nodelay(&socket, true);
    Ok(socket)
}

impl Tunnels {
    pub fn open_streams(&self) -> usize {
        let is_open = |tunnel: &&Tunnel| tunnel.socket.is_some() || tunnel.stage == Stage::AwaitingSocket;
        self.table.values().filter(is_open).count()
    }

    pub fn is_full(&self) -> bool {
        self.opened_by_guest >= wire::MAX_GUEST_STREAMS
    }

    fn add(&mut self, id: u32, socket: Option<OwnedFd>, stage: Stage) {
        let flow = Flow::new(id);
        self.table.insert(id, Tunnel { socket, flow, stage, read_done: false, write_done: false });
    }

    /// Connects to a loopback port in the guest. Request `id` is answered now or when the connection is made.
    pub fn dial(&mut self, id: u32, port: u16, io: &mut Io) {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        match connect(address, id, io) {
            Ok(socket) => {
                self.add(id, Some(socket), Stage::Dialling(address));
                self.redials.push_back((Instant::now() + REDIAL_AFTER, id));
                self.pump(id, io);
            }
            Err(error) => io.reply(id, &dial_failure(port, error)),
        }
    }

    /// Starts again each dial that has taken too long. Returns the time at which to call it next.
    pub fn redial(&mut self, io: &mut Io) -> Option<Instant> {
        while let Some(&(due, id)) = self.redials.front() {
            if let Some(tunnel) = self.table.get_mut(&id)
                && let Stage::Dialling(address) = tunnel.stage
            {
                if due > Instant::now() {
                    return Some(due);
                }
                let is_connected = tunnel.socket.as_ref().is_some_and(|it| net::getpeername(it).is_ok());
                if !is_connected && let Ok(socket) = connect(address, id, io) {
                    tunnel.socket = Some(socket);
                }
                io.poller.again(Token::Tunnel(id));
                self.redials.push_back((Instant::now() + REDIAL_AFTER, id));
            }
            self.redials.pop_front();
        }
        None
    }

    /// Offers the host a connection that was accepted in the guest.
    pub fn open(&mut self, socket: OwnedFd, open: &Open, io: &mut Io) {
        let id = self.ask(open, io);
        self.attach(id, socket, io);
    }

    /// Opens a stream that has no socket yet, and returns its id. `attach` or `abandon` must follow.
    pub fn ask(&mut self, open: &Open, io: &mut Io) -> u32 {
        self.last_id = self.last_id.wrapping_add(2);
        while self.table.contains_key(&self.last_id) {
            self.last_id = self.last_id.wrapping_add(2);
        }
        self.add(self.last_id, None, Stage::AwaitingSocket);
        self.opened_by_guest += 1;
        io.outbox.send(kind::OPEN, self.last_id, &wire::json(open));
        self.last_id
    }

    fn awaiting_socket(&mut self, id: u32) -> Option<&mut Tunnel> {
        self.table.get_mut(&id).filter(|tunnel| tunnel.stage == Stage::AwaitingSocket)
    }

    /// Takes the first byte of a stream for `Service::Connect`.
    pub fn take_answer(&mut self, id: u32) -> Answer {
        let Some(Tunnel { flow, .. }) = self.awaiting_socket(id) else { return Answer::Refused };
        match flow.take_byte() {
            Some(wire::CONNECTED) => Answer::Connected,
            Some(wire::REFUSED | wire::UNREACHABLE) => Answer::Refused,
            None if !flow.got_eof && !flow.got_close => Answer::NotYet,
            // The host closed the stream without an answer, or gave one that this agent does not know.
            _ => Answer::Refused,
        }
    }

    /// Starts to relay between `socket` and a stream from `ask`. If the stream is gone, the socket is reset.
    pub fn attach(&mut self, id: u32, socket: OwnedFd, io: &mut Io) {
        let Some(tunnel) = self.awaiting_socket(id) else { return reset(socket) };
        match watched(socket, id, io) {
            Ok(socket) => {
                tunnel.socket = Some(socket);
                tunnel.stage = Stage::Relaying;
            }
            Err(_) => self.abandon(id, io),
        }
    }

    /// Closes a stream from `ask` that will get no socket.
    pub fn abandon(&mut self, id: u32, io: &mut Io) {
        let Some(tunnel) = self.awaiting_socket(id) else { return };
        tunnel.stage = Stage::Relaying;
        tunnel.flow.close(&mut io.outbox, &[]);
        self.pump(id, io);
    }

    pub fn receive(&mut self, frame: &Frame, io: &mut Io) {
        if let Some(tunnel) = self.table.get_mut(&frame.id) {
            tunnel.flow.receive(frame);
            let is_answer = tunnel.stage == Stage::AwaitingSocket;
            io.poller.again(if is_answer { Token::Openings } else { Token::Tunnel(frame.id) });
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
                io.poller.again(Token::Openings);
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
    /// Does what can be done without blocking. Returns false once the tunnel is to be forgotten.
    fn pump(&mut self, io: &mut Io) -> bool {
        match self.stage {
            Stage::Dialling(address) => self.finish_dial(address, io),
            Stage::AwaitingSocket => true,
            Stage::Relaying => self.relay(io),
        }
    }

    /// Answers the host's dial if its outcome is known.
    fn finish_dial(&mut self, address: SocketAddr, io: &mut Io) -> bool {
        let Some(socket) = &self.socket else { return false };
        let error = match sockopt::socket_error(socket) {
            Ok(Err(error)) | Err(error) => error,
            Ok(Ok(())) if self.flow.got_close => Errno::TIMEDOUT,
            Ok(Ok(())) if net::getpeername(socket).is_err() => return true,
            Ok(Ok(())) => {
                io.reply(self.flow.id, &Reply::Done);
                self.stage = Stage::Relaying;
                return self.relay(io);
            }
        };
        // A server that was told to listen on `localhost` may have taken only the IPv6 address.
        let other = SocketAddr::from((Ipv6Addr::LOCALHOST, address.port()));
        if error == Errno::CONNREFUSED
            && address != other
            && let Ok(socket) = connect(other, self.flow.id, io)
        {
            self.socket = Some(socket);
            self.stage = Stage::Dialling(other);
            return true;
        }
        io.reply(self.flow.id, &dial_failure(address.port(), error.into()));
        false
    }

    /// Moves data both ways until something blocks. Returns false once both sides have closed the tunnel.
    fn relay(&mut self, io: &mut Io) -> bool {
        let Self { flow, socket: Some(socket), .. } = self else { return !self.flow.got_close };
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
