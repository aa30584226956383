//! Accepts TCP connections and serves HTTP on them: over TLS, or in the clear if both ends are on loopback.
//!
//! Anyone can connect, so a connection has a few seconds to show a token, and their number is limited.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;

use super::Port;
use crate::host::socket::TLS_HANDSHAKE;
use crate::model::Error;

const MOST_CONNECTIONS: usize = 4096;
const MOST_FROM_ONE_SOURCE: usize = 1024;
/// How long a connection may last before a request on it has been admitted.
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
/// How long it may then be idle between requests. E2B's Python client keeps a connection for five minutes.
const IDLE_PATIENCE: Duration = Duration::from_secs(330);
/// With these, the kernel ends a connection a minute after its client has vanished.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBES: u32 = 3;

pub struct Listener {
    pub port: Arc<Port>,
    pub(super) socket: TcpListener,
}

/// The other end of a request's connection.
#[derive(Debug, Clone)]
pub struct NetworkPeer {
    pub address: SocketAddr,
    is_admitted: Arc<AtomicBool>,
}

impl NetworkPeer {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, is_admitted: Arc::default() }
    }

    /// Lets the connection outlast a stranger's few seconds.
    pub fn admit(&self) {
        self.is_admitted.store(true, Ordering::Relaxed);
    }

    /// What limits are counted by.
    pub fn source(&self) -> IpAddr {
        source_of(self.address.ip())
    }
}

/// One machine usually has a whole IPv6 block of 64 bits.
fn source_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

fn may_be_plain(local: IpAddr, peer: IpAddr) -> bool {
    local.to_canonical().is_loopback() && peer.to_canonical().is_loopback()
}

/// Counts open connections, in all and by their source. Each holds a clone of two of these `Arc`s.
#[derive(Default)]
struct Places {
    all: Arc<()>,
    by_source: HashMap<IpAddr, Arc<()>>,
}

impl Places {
    fn take(&mut self, source: IpAddr) -> Option<[Arc<()>; 2]> {
        if self.by_source.len() > 2 * MOST_CONNECTIONS {
            self.by_source.retain(|_, place| Arc::strong_count(place) > 1);
        }
        let own = self.by_source.entry(source).or_default();
        if Arc::strong_count(own) > MOST_FROM_ONE_SOURCE || Arc::strong_count(&self.all) > MOST_CONNECTIONS {
            return None;
        }
        Some([own.clone(), self.all.clone()])
    }
}

impl Listener {
    /// Each request carries its `NetworkPeer` as an extension.
    pub async fn serve(mut self, router: Router, closing: CancellationToken) {
        let mut places = Places::default();
        while let Some((stream, address)) =
            closing.run_until_cancelled(axum::serve::Listener::accept(&mut self.socket)).await
        {
            let address = SocketAddr::new(address.ip().to_canonical(), address.port());
            let peer = NetworkPeer::new(address);
            let Some(place) = places.take(peer.source()) else { continue };
            let connection = Connection { peer, router: router.clone(), port: self.port.clone() };
            tokio::spawn(async move {
                tokio::select! {
                    _ = connection.serve(stream, place) => {}
                    () = connection.outstays() => {}
                }
            });
        }
    }
}

struct Connection {
    peer: NetworkPeer,
    router: Router,
    port: Arc<Port>,
}

impl Connection {
    async fn outstays(&self) {
        tokio::time::sleep(STRANGER_PATIENCE).await;
        if self.peer.is_admitted.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
    }

    async fn serve(&self, stream: TcpStream, place: [Arc<()>; 2]) -> io::Result<()> {
        stream.set_nodelay(true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_AFTER)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
        sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_PROBES)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        let mut first = [0];
        stream.peek(&mut first).await?;
        let may_be_plain = may_be_plain(stream.local_addr()?.ip(), self.peer.address.ip());
        // The stream owns its place, so that it still counts after an upgrade.
        let stream = InspectReader::new(stream, move |_| {
            let _held = &place;
        });
        if first == [TLS_HANDSHAKE] {
            let acceptor = TlsAcceptor::from(self.port.certificate.load().tls.clone());
            self.serve_http(acceptor.accept(stream).await?).await
        } else if may_be_plain {
            self.serve_http(stream).await
        } else {
            refuse_plain(stream).await
        }
    }

    async fn serve_http(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> io::Result<()> {
        let router = TowerToHyperService::new(self.router.clone());
        let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(self.peer.clone());
            router.call(request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_PATIENCE);
        http.serve_connection(TokioIo::new(stream), service).with_upgrades().await.map_err(io::Error::other)
    }
}

async fn refuse_plain(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let error = Error::invalid("plain HTTP is served on loopback only")
        .hint("https://, and revoke any token that this request carried");
    // Torpor's clients read `error`, and E2B's read `message`.
    let body = serde_json::json!({ "error": error, "code": 400, "message": error.message }).to_string();
    let head = "HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: application/json";
    stream.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with the request unread would reset the connection before the answer arrives.
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(written: &str) -> IpAddr {
        written.parse().unwrap()
    }

    #[test]
    fn plain_http_needs_loopback_at_both_ends() {
        assert!(may_be_plain(address("::ffff:127.0.0.1"), address("::1")));
        assert!(!may_be_plain(address("192.0.2.1"), address("192.0.2.1")));
        assert!(!may_be_plain(address("127.0.0.1"), address("192.0.2.2")));
    }

    #[test]
    fn one_source_cannot_take_every_place() {
        let mut places = Places::default();
        let in_one_block = |host: usize| source_of(address(&format!("2001:db8::{host:x}")));
        let mut held =
            Vec::from_iter((0..2 * MOST_FROM_ONE_SOURCE).filter_map(|host| places.take(in_one_block(host))));
        assert_eq!(held.len(), MOST_FROM_ONE_SOURCE);
        assert!(places.take(address("192.0.2.1")).is_some());
        held.pop();
        assert!(places.take(in_one_block(0)).is_some());

        held.extend((0..=u16::MAX).filter_map(|host| places.take(IpAddr::V4(u32::from(host).into()))));
        assert_eq!(held.len(), MOST_CONNECTIONS);
        assert!(places.by_source.len() <= 2 * MOST_CONNECTIONS + 1);
    }
}
