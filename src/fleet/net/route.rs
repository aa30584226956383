//! The way from one connection of a guest to its destination. Its sockets are cut when it is no longer allowed.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::io::{InspectReader, InspectWriter};

use super::dialer::Dialer;
use super::log::OpenEntry;
use super::relay::{Asker, relay, reset_on_close};
use super::upstream;
use crate::model::config::UpstreamProxy;
use crate::model::{ConnectionOutcome, Destination, Error, ErrorKind, Host, Result, is_public};

const CONNECT_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Route {
    pub dialer: Dialer,
    pub to: Destination,
    /// The addresses that were checked.
    pub addresses: Vec<IpAddr>,
    entry: OpenEntry,
}

/// What a socket is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Tunnel,
    /// An upstream proxy is given such requests whole, because most allow tunnels only to port 443.
    PlainHttp,
}

/// A socket to the destination, or to the upstream proxy that leads there.
pub(super) struct Outbound {
    pub socket: TcpStream,
    pub lease: Lease,
    /// Set if the other end is a proxy that takes requests with whole URLs.
    pub forward_proxy: Option<UpstreamProxy>,
}

/// The right to use one socket.
#[derive(Clone)]
pub(super) struct Lease {
    route: Arc<Route>,
    address: Option<IpAddr>,
    _place: Arc<OwnedSemaphorePermit>,
}

impl Route {
    pub fn new(dialer: Dialer, to: Destination, addresses: Vec<IpAddr>) -> Arc<Self> {
        Arc::new(Self { entry: dialer.log.open(&to), dialer, to, addresses })
    }

    /// Refuses a connection that egress rules allow, for what it carries.
    pub fn refuse(&self, reason: &str) -> Error {
        self.entry.set_outcome(ConnectionOutcome::Refused, reason);
        let message = format!("a connection of {} to {} is refused: {reason}", self.dialer.name(), self.to);
        self.dialer.warn(message.clone());
        Error::new(ErrorKind::Forbidden, message)
    }

    /// A refusal is in the log already.
    pub fn note_failure(&self, error: &Error) {
        if error.kind != ErrorKind::Forbidden {
            self.entry.set_outcome(ConnectionOutcome::Failed, &error.message);
        }
    }

    /// Whether plain HTTP goes to an upstream proxy as whole requests. The proxy cannot resolve a static name.
    pub fn has_forward_proxy(&self) -> bool {
        let config = &self.dialer.shared.settings().config.network;
        upstream::proxy_for(config, &self.to).is_some() && !config.hosts.contains_key(&self.to.host)
    }

    pub async fn dial(self: &Arc<Self>, purpose: Purpose) -> Result<Outbound> {
        let Self { dialer, to, .. } = &**self;
        let mut addresses = self.addresses.clone();
        addresses.retain(|address| dialer.may_reach(to, Some(*address)));
        if !dialer.may_reach(to, None) || (addresses.is_empty() && !self.addresses.is_empty()) {
            return Err(self.refuse("it is no longer allowed"));
        }
        let _busy = dialer.idle.open_flow();
        let dialled = tokio::time::timeout(CONNECT_PATIENCE, self.connect(&addresses, purpose)).await;
        let dialled = dialled.unwrap_or_else(|_| Err(Error::unavailable(format!("{to} did not answer"))));
        dialled.inspect_err(|error| self.note_failure(error))
    }

    async fn connect(self: &Arc<Self>, addresses: &[IpAddr], purpose: Purpose) -> Result<Outbound> {
        let Self { dialer, to, .. } = &**self;
        let place = Arc::new(dialer.egress.place_for_socket()?);
        let lease = |address| Lease { route: self.clone(), address, _place: place };
        let settings = dialer.shared.settings();
        let config = &settings.config.network;
        let Some(proxy) = upstream::proxy_for(config, to) else {
            let (address, socket) = upstream::connect(to, addresses).await?;
            return Ok(Outbound { socket, lease: lease(Some(address)), forward_proxy: None });
        };
        let mut socket = upstream::connect_to_proxy(config, &dialer.egress.resolver, proxy).await?;
        let lease = lease(addresses.first().copied());
        if purpose == Purpose::PlainHttp && self.has_forward_proxy() {
            return Ok(Outbound { socket, lease, forward_proxy: Some(proxy.clone()) });
        }
        let host = upstream::known_address(config, &to.host).map_or(to.host.clone(), Host::Address);
        upstream::open_tunnel(&mut socket, proxy, &Destination { host, port: to.port }).await?;
        Ok(Outbound { socket, lease, forward_proxy: None })
    }

    pub fn count_sent(&self, bytes: &[u8]) {
        self.entry.count_sent(bytes.len());
    }

    pub fn count_received(&self, bytes: &[u8]) {
        self.entry.count_received(bytes.len());
    }
}

impl Lease {
    async fn until_forbidden(&self) {
        let Route { dialer, to, .. } = &*self.route;
        let mut changes = dialer.egress.watch_rules();
        while dialer.may_reach(to, self.address) {
            let _ = changes.changed().await;
        }
    }

    /// Runs work that owns the socket, until it is no longer allowed or its VM sleeps.
    pub fn spawn(&self, work: impl Future + Send + 'static) {
        let lease = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = lease.until_forbidden() => {}
                _ = work => {}
                _ = lease.route.dialer.guest.closed() => {}
            }
        });
    }
}

/// An HTTP/2 client hands its socket to a task of its own.
impl<Work: Future + Send + 'static> hyper::rt::Executor<Work> for Lease {
    fn execute(&self, work: Work) {
        self.spawn(work);
    }
}

impl Outbound {
    /// Whether neither the server nor a proxy on the way is known or suspected to have a public address.
    pub fn is_private(&self) -> bool {
        let peer = self.socket.peer_addr().ok().map(|peer| peer.ip());
        [peer, self.lease.address].iter().all(|address| address.is_some_and(|address| !is_public(address)))
    }

    /// Relays the bytes of a connection until it ends or is no longer allowed.
    pub async fn relay(self, inside: impl AsyncRead + AsyncWrite) {
        let Self { mut socket, lease, .. } = self;
        let route = &lease.route;
        let inside = InspectReader::new(inside, |bytes| route.count_sent(bytes));
        let inside = InspectWriter::new(inside, |bytes| route.count_received(bytes));
        let flow = route.dialer.idle.open_flow();
        // This future is dropped when the VM sleeps.
        reset_on_close(&socket, true);
        let ended_well = tokio::select! {
            biased;
            () = lease.until_forbidden() => false,
            relayed = relay(route.dialer.guest.clone(), inside, &mut socket, Asker::Guest, Some(&flow)) => relayed.is_ok(),
        };
        reset_on_close(&socket, !ended_well);
    }
}
