//! Published ports. They listen whether their VM runs or sleeps, and hold a connection while it wakes.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::relay::{Asker, relay, reset_on_close};
use crate::fleet::Fleet;
use crate::guest::{Guest, Stream};
use crate::model::{Error, PublishedPort, Result, VmId, VmState};

/// For each port. Further connections wait in the kernel's backlog.
const MOST_CONNECTIONS: usize = 256;
const BACKLOG: u32 = 1024;
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How many hibernations may overtake one connection between its wake and its dial.
const DIAL_ATTEMPTS: u32 = 8;

/// Dropping it frees the port at once, and cuts its connections.
pub struct Listener(Arc<Shared>);

struct Shared {
    address: SocketAddr,
    /// Or why the port cannot be had at present.
    socket: Mutex<Result<TcpListener>>,
    closed: CancellationToken,
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.closed.cancel();
        *self.0.socket.lock() = Err(Error::unavailable("it is no longer published"));
    }
}

fn bind(address: SocketAddr) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|error| {
        let error = match error.kind() {
            io::ErrorKind::AddrInUse => Error::conflict("it is in use"),
            io::ErrorKind::AddrNotAvailable => Error::conflict("this host has no such address"),
            _ => Error::conflict(error.to_string()),
        };
        error.context(format!("cannot listen on {address}")).hint("another port, or 0 for any free one")
    })
}

impl Listener {
    fn new(address: SocketAddr, socket: Result<TcpListener>, fleet: &Arc<Fleet>, id: &VmId) -> Self {
        let shared =
            Arc::new(Shared { address, socket: Mutex::new(socket), closed: CancellationToken::new() });
        let serve = fleet.clone().serve_port(id.clone(), shared.clone());
        tokio::spawn(shared.closed.clone().run_until_cancelled_owned(serve));
        Self(shared)
    }

    pub fn fault(&self) -> Option<String> {
        self.0.socket.lock().as_ref().err().map(|error| format!("{error}; it is tried again every second"))
    }
}

impl Fleet {
    /// Takes those of `ports` that the VM does not have yet, or none, and fills in the ones left to chance.
    pub(in crate::fleet) fn bind_ports(
        self: &Arc<Self>,
        id: &VmId,
        ports: &mut [PublishedPort],
    ) -> Result<()> {
        let mut roster = self.roster.lock();
        let Some(entry) = roster.entries.get_mut(id) else { return Ok(()) };
        let mut bound = Vec::new();
        for port in
            ports.iter_mut().filter(|port| !entry.listeners.iter().any(|it| it.0.address == port.socket()))
        {
            let socket = bind(port.socket())?;
            port.host_port = socket.local_addr()?.port();
            bound.push(Listener::new(port.socket(), Ok(socket), self, id));
        }
        entry.listeners.extend(bound);
        Ok(())
    }

    /// Makes a VM's listeners match its record. A port that someone else has taken meanwhile is waited for.
    pub(in crate::fleet) fn sync_ports(self: &Arc<Self>, id: &VmId) {
        let mut roster = self.roster.lock();
        let Some(entry) = roster.entries.get_mut(id) else { return };
        let ports = entry.record.network.ports.iter().filter(|_| entry.record.state != VmState::Removed);
        let mut wanted: Vec<SocketAddr> = ports.map(PublishedPort::socket).collect();
        entry.listeners.retain(|listener| wanted.contains(&listener.0.address));
        wanted.retain(|address| !entry.listeners.iter().any(|it| it.0.address == *address));
        for address in wanted {
            let listener = Listener::new(address, bind(address), self, id);
            listener
                .fault()
                .inspect(|fault| self.warn(Some(id), format!("{}: {fault}", entry.record.full_name())));
            entry.listeners.push(listener);
        }
    }

    async fn serve_port(self: Arc<Self>, id: VmId, listener: Arc<Shared>) {
        self.started.cancelled().await;
        let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        loop {
            let place = places.clone().acquire_owned().await;
            let accepted = poll_fn(|context| match &*listener.socket.lock() {
                Ok(socket) => socket.poll_accept(context).map(Result::ok),
                Err(_) => Poll::Ready(None),
            });
            let Some((mut socket, _)) = accepted.await else {
                tokio::time::sleep(RETRY_AFTER).await;
                if listener.bind_again() {
                    self.announce(&mut self.roster.lock(), &id);
                }
                continue;
            };
            let (fleet, id, listener) = (self.clone(), id.clone(), listener.clone());
            tokio::spawn(async move {
                reset_on_close(&socket, true);
                let carried = fleet.carry_inbound(&id, listener.address, &mut socket);
                match listener.closed.run_until_cancelled(carried).await {
                    Some(Ok(())) => reset_on_close(&socket, false),
                    Some(Err(error)) => log::debug!("a connection to {} failed: {error}", listener.address),
                    None => {}
                }
                drop(place);
            });
        }
    }

    async fn carry_inbound(
        self: &Arc<Self>,
        id: &VmId,
        address: SocketAddr,
        socket: &mut TcpStream,
    ) -> Result<()> {
        let found = self.roster.lock().entries.get(id).and_then(|entry| {
            let port = entry.record.network.ports.iter().find(|port| port.socket() == address)?;
            Some((*port, entry.vigil.clone(), entry.egress.clone())).filter(|_| !entry.record.schedule.held)
        });
        let (port, vigil, egress) = found.ok_or_else(|| Error::conflict("its VM is held, or gone"))?;
        // Opened before the wake, so that no idle sleep is decided from here on.
        let flow = (!port.probe).then(|| vigil.open_flow(self));
        let carried = async {
            let (guest, stream) = self.dial_guest(id, port).await?;
            Ok(relay(guest, stream, socket, Asker::Outside, flow.as_ref()).await?)
        };
        tokio::select! {
            biased;
            () = egress.hold_begins() => Err(Error::conflict("its VM is held")),
            carried = carried => carried,
        }
    }

    async fn dial_guest(&self, id: &VmId, port: PublishedPort) -> Result<(Guest, Stream)> {
        let (vm, mut attempts_left) = (id.clone().into(), DIAL_ATTEMPTS);
        loop {
            let guest =
                if port.probe { self.guest_for_probe(&vm) } else { self.guest_for_connection(&vm).await }?;
            attempts_left -= 1;
            match guest.dial(port.guest_port).await {
                Err(_) if guest.is_closed() && attempts_left > 0 => {}
                dialled => return dialled.map(|stream| (guest, stream)),
            }
        }
    }
}

impl Shared {
    /// Whether a port that was not to be had is listening now.
    fn bind_again(&self) -> bool {
        let mut socket = self.socket.lock();
        let is_wanting = socket.is_err() && !self.closed.is_cancelled();
        if is_wanting {
            *socket = bind(self.address);
        }
        is_wanting && socket.is_ok()
    }
}
