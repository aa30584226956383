//! Opens a guest's connection, and decides from how it begins whether to relay it, to read it or to refuse it.

use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::{Request, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::client::{Client, Duplex, serve_http_2};
use super::exchange::{Exchange, Security};
use super::opening::{LONGEST_OPENING, Opening, recognise};
use super::origin::Origin;
use super::site::{FleetState, Site, VmState, first_ruled};
use super::tls;
use crate::fleet::net::dialer::Dialer;
use crate::fleet::net::route::{Outbound, Purpose, Route};
use crate::fleet::net::upstream;
use crate::guest::Guest;
use crate::model::{Destination, EgressRule, Error, Host, Result, may_ask_for};

/// After this long, a client that has not finished its first line is taken to be waiting for the server.
const STALL: Duration = Duration::from_millis(250);
/// How long a client may stay silent when there is no server yet that could speak first.
const OPENING_PATIENCE: Duration = Duration::from_secs(60);
const HTTP_PORT: u16 = 80;

/// Opens the connections of one guest.
pub struct Boundary {
    pub dialer: Dialer,
    pub fleet: Arc<FleetState>,
    pub vm: Arc<VmState>,
}

/// A connection that egress rules allow, before any of its bytes.
pub struct Passage {
    site: Arc<Site>,
    route: Arc<Route>,
    /// A host with a request rule is not dialled until a request may be sent.
    outbound: Option<Outbound>,
    /// The hosts with a request rule, as the policy last listed them.
    ruled_hosts: Vec<EgressRule>,
}

/// The first bytes from the guest, and what they show.
struct Start {
    opening: Opening,
    /// Those that the server has not been given.
    unsent: Vec<u8>,
    has_sent_some: bool,
}

impl Boundary {
    pub fn guest(&self) -> &Guest {
        &self.dialer.guest
    }

    /// An error of the kind `Forbidden` is a refusal.
    pub async fn open(&self, to: Destination) -> Result<Passage> {
        let mut passage = self.admit(to).await?;
        let is_for_forward_proxy = passage.site.to.port == HTTP_PORT && passage.route.has_forward_proxy();
        if !is_for_forward_proxy && passage.ruled_identity(None).await.is_none() {
            passage.outbound = Some(passage.route.dial(Purpose::Tunnel).await?);
        }
        Ok(passage)
    }

    /// Answers one plain request that came to the guest's proxy.
    pub async fn exchange(
        &self,
        to: Destination,
        request: Request<Incoming>,
        client: &Client,
    ) -> Result<Response<Body>> {
        let exchange = self.admit(to).await?.into_exchange(Security::Plain, None, false);
        exchange.answer(request, Some(client)).await
    }

    async fn admit(&self, to: Destination) -> Result<Passage> {
        let Dialer { shared, id, reviewer, .. } = &self.dialer;
        let mut site = Site {
            reviewer: reviewer.wait().await.clone(),
            record: shared.registry.record(id)?,
            addresses: Vec::from_iter(upstream::known_address(&shared.settings().config.network, &to.host)),
            dialer: self.dialer.clone(),
            fleet: self.fleet.clone(),
            vm: self.vm.clone(),
            to,
        };
        // A dry run has no egress. It may still begin requests to ruled hosts, which are recorded and never dialled.
        let ruled_hosts = site.ruled_hosts();
        let is_rehearsal = site.record.is_sealed()
            && first_ruled(&ruled_hosts, &site.identities(&ruled_hosts).await).is_some();
        if !is_rehearsal {
            site.addresses = site.dialer.check(&site.to).await?;
        }
        let route = Route::new(site.dialer.clone(), site.to.clone(), site.addresses.clone());
        Ok(Passage { site: Arc::new(site), route, outbound: None, ruled_hosts })
    }
}

impl Passage {
    /// Carries the connection until it ends or is no longer allowed.
    pub async fn carry(mut self, mut stream: impl Duplex) {
        let has_keys = self.site.has_keys();
        let has_rules = !self.ruled_hosts.is_empty();
        if self.outbound.is_some() && !has_keys && !has_rules {
            return self.relay(Box::new(stream), None).await;
        }
        let Some(Start { opening, unsent, has_sent_some }) = self.read_start(&mut stream).await else {
            return;
        };
        let (from_guest, to_guest) = tokio::io::split(stream);
        let stream = Box::new(tokio::io::join(Cursor::new(unsent).chain(from_guest), to_guest));
        // The guest chooses how long its first bytes take, and the policy may have changed meanwhile.
        self.ruled_hosts = self.site.ruled_hosts();
        let ruled = self.ruled_identity(opening.tls_name()).await;
        let must_be_read = match &opening {
            // Any later request on the connection could name a ruled host.
            Opening::Http1 | Opening::Http2 => true,
            Opening::Tls { may_be_http, .. } => *may_be_http && (has_keys || ruled.is_some()),
            Opening::Other | Opening::Unreadable => false,
        };
        let refusal = if must_be_read && has_sent_some {
            "its first line came too slowly to be read as HTTP".to_owned()
        } else if must_be_read {
            return self.serve(opening, ruled, stream).await;
        } else if let Some(host) = ruled {
            format!("{host} has a request rule, and this is not HTTP")
        } else if opening == Opening::Unreadable && !self.ruled_hosts.is_empty() {
            "it cannot be told which host it asks for".to_owned()
        } else {
            return self.relay(stream, Some(opening)).await;
        };
        self.route.refuse(&refusal);
    }

    /// The host with a request rule that this connection may lead to.
    async fn ruled_identity(&self, tls_name: Option<&Host>) -> Option<Host> {
        let ruled = &self.ruled_hosts;
        let mut hosts =
            Vec::from_iter(tls_name.map(|name| Destination { host: name.clone(), port: self.site.to.port }));
        hosts.extend(self.site.identities(ruled).await);
        first_ruled(ruled, &hosts).map(|ruled| ruled.host.clone())
    }

    /// Reads until the protocol is known. Returns nothing if the connection ends first.
    async fn read_start(&mut self, stream: &mut impl Duplex) -> Option<Start> {
        let mut bytes = Vec::with_capacity(LONGEST_OPENING);
        let mut sent = 0;
        let opening = loop {
            if let Some(opening) = recognise(&bytes) {
                break opening;
            }
            let Some(outbound) = &mut self.outbound else {
                match tokio::time::timeout(OPENING_PATIENCE, stream.read_buf(&mut bytes)).await {
                    Ok(Ok(1..)) => continue,
                    Ok(_) if bytes.is_empty() => return None,
                    _ => break Opening::Other,
                }
            };
            let has_unsent = sent < bytes.len();
            let mut first_from_server = [0];
            tokio::select! {
                biased;
                read = stream.read_buf(&mut bytes) => if read.ok()? == 0 { break Opening::Other },
                // Neither an HTTP server nor a TLS server speaks first.
                _ = outbound.socket.peek(&mut first_from_server) => break Opening::Other,
                () = tokio::time::sleep(STALL), if has_unsent => {
                    outbound.socket.write_all(&bytes[sent..]).await.ok()?;
                    self.route.count_sent(&bytes[sent..]);
                    sent = bytes.len();
                }
            }
        };
        Some(Start { opening, unsent: bytes.split_off(sent), has_sent_some: sent > 0 })
    }

    /// Relays the bytes unread, until a new request rule or key covers them. `opening` is absent if nobody looked at it.
    async fn relay(mut self, stream: Box<dyn Duplex>, opening: Option<Opening>) {
        let outbound = match self.outbound.take() {
            Some(outbound) => Ok(outbound),
            None => self.route.dial(Purpose::Tunnel).await,
        };
        let Ok(outbound) = outbound else { return };
        let route = self.route.clone();
        tokio::select! {
            biased;
            () = self.until_covered(opening) => drop(route.refuse("a new request rule or key may cover it")),
            () = outbound.relay(stream) => {}
        }
    }

    async fn until_covered(mut self, opening: Option<Opening>) {
        let had_keys = self.site.has_keys();
        let mut changes = self.site.dialer.egress.watch_rules();
        loop {
            self.ruled_hosts = self.site.ruled_hosts();
            let may_be_covered = match &opening {
                Some(opening) => self.ruled_identity(opening.tls_name()).await.is_some(),
                None => !self.ruled_hosts.is_empty(),
            };
            if may_be_covered || (!had_keys && self.site.has_keys()) {
                return;
            }
            let _ = changes.changed().await;
        }
    }

    async fn serve(self, opening: Opening, ruled: Option<Host>, stream: Box<dyn Duplex>) {
        let Opening::Tls { name, .. } = opening else {
            let is_http_2 = opening == Opening::Http2;
            return serve_requests(self.into_exchange(Security::Plain, None, is_http_2), stream, is_http_2)
                .await;
        };
        let own_name = &self.site.to.host;
        let settings = self.site.dialer.shared.settings();
        let stream = match tls::accept(&settings, name.as_ref().unwrap_or(own_name), stream).await {
            Ok(stream) => stream,
            Err(error) => return self.report_failed_handshake(&error),
        };
        // The server must prove the name that the key or the rule is for, and otherwise the one that the guest wanted.
        let is_name = matches!(own_name, Host::Name(_));
        let server_name = match (&name, ruled) {
            _ if self.site.has_keys() || (is_name && may_ask_for(&self.ruled_hosts, &self.site.to)) => {
                own_name.clone()
            }
            (Some(name), _) => name.clone(),
            (None, Some(alias)) if !is_name => alias,
            (None, _) => own_name.clone(),
        };
        let is_http_2 = stream.get_ref().1.alpn_protocol() == Some(tls::HTTP_2);
        let exchange = self.into_exchange(Security::Tls(name), Some(server_name), is_http_2);
        serve_requests(exchange, Box::new(stream), is_http_2).await;
    }

    fn report_failed_handshake(&self, error: &Error) {
        self.route.note_failure(error);
        let name = self.site.record.full_name();
        self.site.dialer.warn(format!("{name} could not connect to {}: {error}", self.site.to));
    }

    fn into_exchange(self, security: Security, server_name: Option<Host>, is_http_2: bool) -> Exchange {
        let Self { site, route, outbound, .. } = self;
        let origin =
            Arc::new(Origin::new(route.clone(), site.fleet.clone(), server_name, is_http_2, outbound));
        Exchange { site, route, origin, security }
    }
}

async fn serve_requests(exchange: Exchange, stream: Box<dyn Duplex>, is_http_2: bool) {
    if is_http_2 {
        let exchange = Arc::new(exchange);
        let answer = |request| {
            let exchange = exchange.clone();
            async move { exchange.answer(request, None).await }
        };
        return serve_http_2(stream, answer).await;
    }
    let client = match exchange.security {
        Security::Plain => Client::plain(stream, &exchange.site.dialer.guest),
        Security::Tls(_) => Client::under_tls(stream),
    };
    client.serve(|request| exchange.answer(request, Some(&client))).await;
}
