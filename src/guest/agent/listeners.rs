//! The sockets through which workloads reach the host: the proxy, forwards and the control socket.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use crate::cgroups::Cgroups;
use crate::flow::Io;
use crate::poller::{Poller, Token};
use crate::tunnels::{self, Tunnels};
use crate::wire::{Open, Service};
use crate::{Doing, opener};

pub const PROXY_PORT: u16 = 3128;
pub const CONTROL_SOCKET: &str = "/run/torpor/control.sock";
pub const BACKLOG: i32 = 1024;

pub struct Listeners {
    control: OwnedFd,
    proxy: OwnedFd,
    forwards: BTreeMap<u16, OwnedFd>,
}

fn listen(port: u16, poller: &Poller) -> io::Result<OwnedFd> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .doing(format_args!("cannot listen on port {port} in the guest"))?;
    net::listen(&listener, BACKLOG)?;
    poller.watch(&listener, Token::Listeners)?;
    Ok(listener.into())
}

pub fn accept(listener: &OwnedFd) -> Option<OwnedFd> {
    loop {
        match net::accept_with(listener, SocketFlags::CLOEXEC) {
            Err(Errno::CONNABORTED | Errno::INTR) => {}
            outcome => return outcome.ok(),
        }
    }
}

impl Listeners {
    pub fn new(poller: &Poller) -> io::Result<Self> {
        let control =
            UnixListener::bind(CONTROL_SOCKET).doing(format_args!("cannot listen on {CONTROL_SOCKET}"))?;
        fs::set_permissions(CONTROL_SOCKET, Permissions::from_mode(0o666))?;
        poller.watch(&control, Token::Listeners)?;
        Ok(Self { control: control.into(), proxy: listen(PROXY_PORT, poller)?, forwards: BTreeMap::new() })
    }

    /// Listens on as many of these ports as it can, and on no others.
    pub fn set_forwards(&mut self, ports: &[u16], poller: &Poller) -> io::Result<()> {
        self.forwards.retain(|port, _| ports.contains(port));
        let mut outcome = Ok(());
        for port in ports {
            if self.forwards.contains_key(port) {
                continue;
            }
            match listen(*port, poller) {
                Ok(listener) => {
                    self.forwards.insert(*port, listener);
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    fn all(&self) -> impl Iterator<Item = (Service, &OwnedFd)> {
        let forwards = self.forwards.iter().map(|(port, listener)| (Service::Forward(*port), listener));
        [(Service::Control, &self.control), (Service::Proxy, &self.proxy)].into_iter().chain(forwards)
    }

    /// Opens a tunnel for each waiting connection. Past the limit on streams, they wait in the kernel's
    /// backlog.
    pub fn accept_all(&self, tunnels: &mut Tunnels, cgroups: &Cgroups, io: &mut Io) {
        for (service, listener) in self.all() {
            while !tunnels.is_full()
                && let Some(socket) = accept(listener)
            {
                let gated_command = match service {
                    Service::Control => opener::of_unix_socket(&socket, cgroups),
                    _ => opener::of_tcp_socket(&socket, cgroups),
                };
                tunnels.open(socket, &Open { service: service.clone(), gated_command }, io);
            }
        }
    }

    /// Resets every waiting connection, so that clients fail at once while no host can answer them.
    pub fn refuse_all(&self) {
        // Every wake runs this, and a poll is cheaper than an `accept`, which builds a socket even if
        // nobody waits.
        let mut polled = Vec::from_iter(self.all().map(|(_, listener)| PollFd::new(listener, PollFlags::IN)));
        if poll(&mut polled, Some(&Timespec::default())) == Ok(0) {
            return;
        }
        for (_, listener) in self.all() {
            for socket in std::iter::from_fn(|| accept(listener)).take(BACKLOG as usize * 4) {
                tunnels::reset(socket);
            }
        }
    }
}
