//! Published ports. They listen whether their VM runs or sleeps, and hold a connection while it wakes.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::Tunnels;
use super::relay::{Asker, relay, reset_on_close};
use crate::fleet::record::VmRecord;
use crate::fleet::registry::WarningSource;
use crate::fleet::request::{Connect, Connection, Refusal, Request};
use crate::fleet::shared::Shared;
use crate::guest::{Guest, Stream};
use crate::model::idle::WakeCause;
use crate::model::{Error, PublishedPort, Result, VmId, VmState};

/// The most connections that one port carries at a time. Further ones wait in the kernel's backlog.
const MOST_CONNECTIONS: usize = 256;
const BACKLOG: u32 = 1024;
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How many hibernations may overtake one connection between its wake and its dial.
const DIAL_ATTEMPTS: u32 = 8;

pub struct Ports {
    shared: Arc<Shared>,
    tunnels: Arc<Tunnels>,
    listeners: Mutex<HashMap<VmId, Vec<Arc<Listener>>>>,
}

/// Ports that are taken for a change which is not committed yet. Dropping this frees them.
#[derive(Default)]
pub struct BoundPorts(HashMap<SocketAddr, TcpListener>);

struct Listener {
    shared: Arc<Shared>,
    tunnels: Arc<Tunnels>,
    id: VmId,
    address: SocketAddr,
    /// Absent while another program has the port, and once it is closed.
    socket: Mutex<Option<TcpListener>>,
    closed: CancellationToken,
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

/// Has the kernel end a connection whose client has vanished, so that it cannot keep a VM up for ever.
fn watch_for_lost_peer(socket: &TcpStream) -> io::Result<()> {
    sockopt::set_tcp_keepidle(socket, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(socket, KEEPALIVE_INTERVAL)?;
    Ok(sockopt::set_socket_keepalive(socket, true)?)
}

impl Ports {
    pub fn new(shared: Arc<Shared>, tunnels: Arc<Tunnels>) -> Self {
        Self { shared, tunnels, listeners: Mutex::default() }
    }

    /// Takes those of `ports` that the VM does not have yet, and fills in the numbers that were left to chance.
    pub fn bind(&self, id: &VmId, ports: &mut [PublishedPort]) -> Result<BoundPorts> {
        let present = self.listeners.lock().get(id).cloned().unwrap_or_default();
        let mut bound = BoundPorts::default();
        for port in ports {
            if !present.iter().any(|listener| listener.address == port.socket()) {
                let socket = bind(port.socket())?;
                port.host_port = socket.local_addr()?.port();
                bound.0.insert(port.socket(), socket);
            }
        }
        Ok(bound)
    }

    /// Makes a VM's listeners match its record. A port that another program has taken is waited for.
    pub fn publish(&self, record: &VmRecord, mut bound: BoundPorts) {
        let ports = if record.state() == VmState::Removed { &[][..] } else { &record.network.ports };
        let mut listeners = self.listeners.lock().remove(&record.id).unwrap_or_default();
        let is_unwanted =
            |listener: &mut Arc<Listener>| !ports.iter().any(|port| port.socket() == listener.address);
        for listener in listeners.extract_if(.., is_unwanted) {
            listener.close();
        }
        for address in ports.iter().map(PublishedPort::socket) {
            if listeners.iter().any(|listener| listener.address == address) {
                continue;
            }
            let listener = Arc::new(Listener {
                shared: self.shared.clone(),
                tunnels: self.tunnels.clone(),
                id: record.id.clone(),
                address,
                socket: Mutex::new(bound.0.remove(&address)),
                closed: CancellationToken::new(),
            });
            if let Some(warning) = listener.bind_if_needed() {
                self.shared.warn(Some(&record.id), format!("{}: {warning}", record.full_name()));
            }
            tokio::spawn(listener.closed.clone().run_until_cancelled_owned(listener.clone().serve()));
            listeners.push(listener);
        }
        if !listeners.is_empty() {
            self.listeners.lock().insert(record.id.clone(), listeners);
        }
    }

    /// Frees all the ports of a VM that has been deleted.
    pub fn close(&self, id: &VmId) {
        let listeners = self.listeners.lock().remove(id);
        for listener in listeners.into_iter().flatten() {
            listener.close();
        }
    }
}

impl Listener {
    /// Frees the port at once, and cuts its connections.
    fn close(&self) {
        let mut socket = self.socket.lock();
        self.closed.cancel();
        *socket = None;
        self.shared.registry.set_warning(&self.id, WarningSource::Port(self.address), None);
    }

    /// Returns the VM's warning if the port still cannot be had.
    fn bind_if_needed(&self) -> Option<String> {
        let mut socket = self.socket.lock();
        if socket.is_some() || self.closed.is_cancelled() {
            return None;
        }
        let bound = bind(self.address);
        let warning = bound.as_ref().err().map(|error| format!("{error}; it is tried again every second"));
        *socket = bound.ok();
        self.shared.registry.set_warning(&self.id, WarningSource::Port(self.address), warning.clone());
        warning
    }

    async fn serve(self: Arc<Self>) {
        self.shared.lifetime.started().await;
        let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        loop {
            let place = places.clone().acquire_owned().await;
            let accepted = poll_fn(|context| match &*self.socket.lock() {
                Some(socket) => socket.poll_accept(context).map(Result::ok),
                None => Poll::Ready(None),
            });
            let Some((mut socket, _)) = accepted.await else {
                tokio::time::sleep(RETRY_AFTER).await;
                self.bind_if_needed();
                continue;
            };
            let listener = self.clone();
            tokio::spawn(async move {
                reset_on_close(&socket, true);
                let _ = watch_for_lost_peer(&socket);
                match listener.closed.run_until_cancelled(listener.carry(&mut socket)).await {
                    Some(Ok(())) => reset_on_close(&socket, false),
                    Some(Err(error)) => {
                        tracing::debug!("a connection to {} failed: {error}", listener.address)
                    }
                    None => {}
                }
                drop(place);
            });
        }
    }

    async fn carry(&self, socket: &mut TcpStream) -> Result<()> {
        let held = || Error::conflict("its VM is held");
        let egress = self.tunnels.egress(&self.id);
        let record = self.shared.registry.record(&self.id)?;
        if record.schedule.held {
            return Err(held());
        }
        let port = record.network.ports.iter().find(|port| port.socket() == self.address);
        let port = *port.ok_or_else(|| Error::conflict("it is no longer published"))?;
        // The flow is opened before the wake, so that no idle sleep is decided from here on.
        let flow = (!port.probe).then(|| self.shared.idle_tracker(&self.id).open_flow());
        let carried = async {
            let (guest, stream) = self.dial_guest(port).await?;
            Ok(relay(guest, stream, socket, Asker::Outside, flow.as_ref()).await?)
        };
        tokio::select! {
            biased;
            () = egress.shut() => Err(held()),
            carried = carried => carried,
        }
    }

    async fn dial_guest(&self, port: PublishedPort) -> Result<(Guest, Stream)> {
        let mut attempts_left = DIAL_ATTEMPTS;
        loop {
            let guest = if port.probe {
                self.guest_for_probe()?
            } else {
                let connect = Request::Connect(Connect::waking(WakeCause::Connection));
                self.shared.ask::<Connection>(&self.id, connect).await?.guest
            };
            attempts_left -= 1;
            match guest.dial(port.guest_port).await {
                Err(_) if guest.is_closed() && attempts_left > 0 => {}
                dialled => return dialled.map(|stream| (guest, stream)),
            }
        }
    }

    /// A probe wakes nothing, and a blocked VM must not look healthy to it.
    fn guest_for_probe(&self) -> Result<Guest> {
        let record = self.shared.registry.record(&self.id)?;
        if record.lifecycle.blocked().is_some() {
            return Err(Refusal::Blocked.explain(&record));
        }
        let running = self.shared.registry.running(&self.id);
        running.map(|running| running.guest).ok_or_else(|| Error::conflict("its VM is not running"))
    }
}
