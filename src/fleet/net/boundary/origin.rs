//! The server's end of an HTTP connection: the host's own connections to it, which are made as they are needed.

use std::io::ErrorKind::WouldBlock;
use std::sync::Arc;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, Uri, Version};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio_util::io::{InspectReader, InspectWriter};

use super::client::{Duplex, LONGEST_HEAD};
use super::site::FleetState;
use crate::fleet::net::route::{Lease, Outbound, Purpose, Route};
use crate::guest::Secret;
use crate::model::config::UpstreamProxy;
use crate::model::{Destination, Error, Host, Result};

pub struct Origin {
    route: Arc<Route>,
    fleet: Arc<FleetState>,
    /// The name that the server must prove, if the guest spoke TLS.
    tls_name: Option<Host>,
    /// Whether the guest speaks HTTP/2.
    wants_http_2: bool,
    /// The socket that was dialled before it was known what the connection carries.
    spare: Mutex<Option<Outbound>>,
    kept: Mutex<Vec<Link>>,
}

/// One connection to the server.
pub struct Link {
    sender: Sender,
    pub lease: Lease,
    /// Whether a key may be sent over it.
    pub is_confidential: bool,
    forward_proxy: Option<UpstreamProxy>,
    to: Destination,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Origin {
    pub fn new(
        route: Arc<Route>,
        fleet: Arc<FleetState>,
        tls_name: Option<Host>,
        wants_http_2: bool,
        spare: Option<Outbound>,
    ) -> Self {
        Self { route, fleet, tls_name, wants_http_2, spare: Mutex::new(spare), kept: Mutex::default() }
    }

    /// A connection that can take a request now.
    pub async fn link(&self) -> Result<Link> {
        match self.take_kept() {
            Some(link) => Ok(link),
            None => self.connect().await,
        }
    }

    fn take_kept(&self) -> Option<Link> {
        let mut kept = self.kept.lock();
        kept.retain(|link| !link.is_closed());
        if let Some(shared) = kept.iter().find_map(Link::share) {
            return Some(shared);
        }
        let ready = kept
            .iter()
            .position(|link| matches!(&link.sender, Sender::Http1(sender) if sender.is_ready()))?;
        Some(kept.swap_remove(ready))
    }

    /// Keeps a connection for further requests, once its present reply has ended.
    pub fn keep(&self, link: Link) {
        let mut kept = self.kept.lock();
        if !kept.iter().any(|other| matches!(other.sender, Sender::Http2(_))) {
            kept.push(link);
        }
    }

    /// Closes the connections that are not in use, so that no server waits while a person decides.
    pub fn hang_up(&self) {
        self.spare.lock().take();
        self.kept.lock().clear();
    }

    async fn connect(&self) -> Result<Link> {
        // A server closes a socket that stays silent for long.
        let is_quiet =
            |spare: &Outbound| spare.socket.try_read(&mut [0]).is_err_and(|error| error.kind() == WouldBlock);
        let spare = self.spare.lock().take().filter(is_quiet);
        let is_plain_http_1 = self.tls_name.is_none() && !self.wants_http_2;
        let outbound = match spare {
            Some(outbound) => outbound,
            None => {
                self.route.dial(if is_plain_http_1 { Purpose::PlainHttp } else { Purpose::Tunnel }).await?
            }
        };
        self.shake_hands(outbound).await.inspect_err(|error| self.route.note_failure(error))
    }

    async fn shake_hands(&self, outbound: Outbound) -> Result<Link> {
        let is_confidential = self.tls_name.is_some() || outbound.is_private();
        let Outbound { socket, lease, forward_proxy } = outbound;
        socket.set_nodelay(true)?;
        let [for_reads, for_writes] = [self.route.clone(), self.route.clone()];
        let socket = InspectReader::new(socket, move |bytes| for_reads.count_received(bytes));
        let socket = InspectWriter::new(socket, move |bytes| for_writes.count_sent(bytes));
        let mut speaks_http_2 = self.wants_http_2;
        let io: Box<dyn Duplex> = match &self.tls_name {
            Some(name) => {
                let settings = self.route.dialer.shared.settings();
                let stream = self.fleet.roots.connect(&settings, name, self.wants_http_2, socket).await?;
                speaks_http_2 = stream.speaks_http_2();
                Box::new(stream)
            }
            None => Box::new(socket),
        };
        let to = self.route.to.clone();
        let sender = start_http(io, speaks_http_2, &lease).await.map_err(|error| broken(&to, &error))?;
        Ok(Link { sender, lease, is_confidential, forward_proxy, to })
    }
}

async fn start_http(io: Box<dyn Duplex>, speaks_http_2: bool, lease: &Lease) -> hyper::Result<Sender> {
    if speaks_http_2 {
        let (sender, connection) = http2::Builder::new(lease.clone()).handshake(TokioIo::new(io)).await?;
        lease.spawn(connection);
        return Ok(Sender::Http2(sender));
    }
    let (sender, connection) = http1::Builder::new()
        .preserve_header_case(true)
        .title_case_headers(true)
        .max_buf_size(LONGEST_HEAD)
        .handshake(TokioIo::new(io))
        .await?;
    lease.spawn(connection.with_upgrades());
    Ok(Sender::Http1(sender))
}

impl Link {
    fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_closed(),
            Sender::Http2(sender) => sender.is_closed(),
        }
    }

    /// The encoded password that goes to an upstream proxy with each request.
    pub fn proxy_login(&self) -> Option<Secret> {
        let authorization = self.forward_proxy.as_ref()?.authorization.as_ref()?;
        Some(Secret(authorization.as_bytes().strip_prefix(b"Basic ")?.into()))
    }

    /// HTTP/2 carries many requests at once.
    fn share(&self) -> Option<Self> {
        let Sender::Http2(sender) = &self.sender else { return None };
        Some(Self {
            sender: Sender::Http2(sender.clone()),
            lease: self.lease.clone(),
            is_confidential: self.is_confidential,
            forward_proxy: None,
            to: self.to.clone(),
        })
    }

    pub async fn send(&mut self, mut request: Request<Body>) -> Result<Response<Incoming>> {
        let response = match &mut self.sender {
            Sender::Http2(sender) => sender.send_request(request).await,
            Sender::Http1(sender) => {
                if request.version() == Version::HTTP_2 {
                    to_http_1(&mut request)?;
                }
                if let Some(proxy) = &self.forward_proxy {
                    address_to_proxy(&mut request, proxy, &self.to)?;
                }
                sender.send_request(request).await
            }
        };
        response.map_err(|error| broken(&self.to, &error))
    }
}

fn to_http_1(request: &mut Request<Body>) -> Result<()> {
    let uri = request.uri().clone();
    *request.version_mut() = Version::HTTP_11;
    *request.uri_mut() = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let headers = request.headers_mut();
    if let Some(authority) = uri.authority() {
        headers.insert(header::HOST, header_value(authority.as_str().as_bytes())?);
    }
    // HTTP/2 splits this header, and HTTP/1 allows only one.
    let cookies = Vec::from_iter(headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes));
    if cookies.len() > 1 {
        let joined = header_value(&cookies.join(&b"; "[..]))?;
        headers.insert(header::COOKIE, joined);
    }
    Ok(())
}

/// The URL names what was checked, since the proxy goes by that.
fn address_to_proxy(request: &mut Request<Body>, proxy: &UpstreamProxy, to: &Destination) -> Result<()> {
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    let url = Uri::builder().scheme("http").authority(to.to_string()).path_and_query(target).build();
    *request.uri_mut() = url.map_err(|error| Error::invalid(error.to_string()))?;
    if let Some(authorization) = &proxy.authorization {
        request.headers_mut().insert(header::PROXY_AUTHORIZATION, authorization.clone());
    }
    Ok(())
}

fn header_value(bytes: &[u8]) -> Result<HeaderValue> {
    HeaderValue::from_bytes(bytes).map_err(|error| Error::invalid(error.to_string()))
}

fn broken(to: &Destination, error: &hyper::Error) -> Error {
    let cause = std::error::Error::source(error).map(|cause| format!(": {cause}")).unwrap_or_default();
    Error::unavailable(format!("the request to {to} failed: {error}{cause}"))
}
