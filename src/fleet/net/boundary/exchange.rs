//! Judges each HTTP request of a connection: it is passed on, held for approval, recorded for a dry run, or refused.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::body::Body;
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};

use super::client::{Client, own_reply};
use super::delivery::{self, Terms};
use super::headers;
use super::origin::Origin;
use super::site::{Site, first_ruled};
use crate::fleet::net::review::{Delivery, HeldClient, HeldRequest};
use crate::fleet::net::route::Route;
use crate::model::units::{MIB, Size, Span};
use crate::model::*;

/// A held request's body is kept whole. Any other is streamed, and has no limit.
const LARGEST_HELD_BODY: u64 = 16 * MIB;
/// Only a few bodies are read at once, so one that never ends must give way.
const BODY_PATIENCE: Duration = Duration::from_secs(300);
const LONGEST_HELD_URL: usize = 16 << 10;

pub struct Exchange {
    pub site: Arc<Site>,
    pub route: Arc<Route>,
    pub origin: Arc<Origin>,
    pub security: Security,
}

/// How the guest's end of the connection is protected.
pub enum Security {
    Plain,
    /// With the name that the guest asked for in its hello.
    Tls(Option<Host>),
}

/// A request whose body has been read.
struct Buffered {
    shown: HttpRequest,
    body: Bytes,
}

impl Exchange {
    /// `client` is absent for HTTP/2.
    pub async fn answer(
        &self,
        request: Request<Incoming>,
        client: Option<&Client>,
    ) -> Result<Response<Body>> {
        let site = &self.site;
        let _busy = site.dialer.idle.open_flow();
        let (head, body) = request.into_parts();
        let named = headers::named_hosts(&head, self.usual_port())?;
        if let Security::Tls(Some(name)) = &self.security
            && let Some(other) = named.iter().find(|named| named.host != *name)
        {
            let refusal =
                self.route.refuse(&format!("a request for {} came under the TLS name {name}", other.host));
            return Ok(own_reply(StatusCode::MISDIRECTED_REQUEST, &refusal));
        }
        let ruled = site.ruled_hosts();
        // A server does not go by the port in a `Host` header, so that counts with the real port as well.
        let at_real_port = named.iter().map(|named| Destination { port: site.to.port, ..named.clone() });
        let mut hosts = Vec::from_iter(named.iter().cloned().chain(at_real_port));
        if let Security::Tls(Some(name)) = &self.security {
            hosts.push(Destination { host: name.clone(), port: site.to.port });
        }
        hosts.extend(site.identities(&ruled).await);
        let ruled_host = first_ruled(&ruled, &hosts).map(|ruled| ruled.host.clone());
        let terms = Terms {
            is_plainly_addressed: !named.is_empty() && named.iter().all(|named| named.host == site.to.host),
            is_ruled: ruled_host.is_some(),
            is_tls: matches!(self.security, Security::Tls(_)),
        };
        if let Some(host) = &ruled_host {
            if head.method == Method::CONNECT {
                return Err(self
                    .route
                    .refuse(&format!("{host} has a request rule, which a tunnel would go round")));
            }
            if site.record.is_sealed() {
                return self.rehearse(&head, body, host).await;
            }
            let target =
                RequestTarget { hosts, methods: headers::methods(&head), path: head.uri.path().into() };
            if let Some(rating) = site.reviewer.rate(&target) {
                return self.hold(Waiting { exchange: self, head, terms, client }, body, rating).await;
            }
        }
        let request = Request::from_parts(head, Body::new(body));
        let answered = async { delivery::prepare(site, &self.origin, request, terms).await?.await };
        answered.await.inspect_err(|error| self.route.note_failure(error))
    }

    fn usual_port(&self) -> u16 {
        match self.security {
            Security::Plain => 80,
            Security::Tls(_) => 443,
        }
    }

    async fn rehearse(&self, head: &Parts, body: Incoming, host: &Host) -> Result<Response<Body>> {
        let _turn = self.site.vm.turn_to_read_body().await?;
        let Some(request) = self.read(head, body, host).await? else { return Ok(too_large()) };
        self.site.vm.rehearse(request.shown);
        let error = Error::unavailable("this is a dry run, so the request was recorded and not sent");
        Ok(own_reply(StatusCode::SERVICE_UNAVAILABLE, &error))
    }

    async fn hold(
        &self,
        waiting: Waiting<'_>,
        body: Incoming,
        rating: RequestRating,
    ) -> Result<Response<Body>> {
        let site = &self.site;
        self.origin.hang_up();
        let turn = site.vm.turn_to_read_body().await?;
        let Some(Buffered { shown, body }) = self.read(&waiting.head, body, &rating.host).await? else {
            return Ok(too_large());
        };
        let gone = async {
            match waiting.client {
                Some(client) => client.until_gone().await,
                None => pending().await,
            }
        };
        tokio::select! {
            // The request is recorded even if its client has gone already.
            biased;
            reply = site.reviewer.hold(&site.dialer.id, HeldRequest { shown, body, rating, turn }, &waiting) => reply,
            () = gone => Err(Error::unavailable("the client has gone")),
        }
    }

    /// `host` is the one with the rule. Returns nothing if the body is too large to keep.
    async fn read(&self, head: &Parts, body: Incoming, host: &Host) -> Result<Option<Buffered>> {
        let shown = self.describe(head, host)?;
        if body.size_hint().lower() > LARGEST_HELD_BODY {
            return Ok(None);
        }
        let collected =
            tokio::time::timeout(BODY_PATIENCE, Limited::new(body, LARGEST_HELD_BODY as usize).collect())
                .await;
        let is_late =
            |_| Error::invalid(format!("the request's body did not end within {}", Span(BODY_PATIENCE)));
        let body = match collected.map_err(is_late)? {
            Ok(collected) => collected.to_bytes(),
            Err(error) if error.is::<LengthLimitError>() => return Ok(None),
            Err(error) => return Err(Error::invalid(format!("the request's body cannot be read: {error}"))),
        };
        Ok(Some(Buffered { shown: shown.with_body(&body), body }))
    }

    fn describe(&self, head: &Parts, host: &Host) -> Result<HttpRequest> {
        let to = &self.site.to;
        let scheme = if let Security::Plain = self.security { "http" } else { "https" };
        let port = if to.port == self.usual_port() { String::new() } else { format!(":{}", to.port) };
        let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
        if target.len() > LONGEST_HELD_URL {
            return Err(Error::invalid(format!(
                "a held request's URL is at most {}",
                Size(LONGEST_HELD_URL as u64)
            )));
        }
        let mut headers = headers::bound(&head.headers);
        let named = headers::named_hosts(head, self.usual_port())?;
        if let Some(other) = named.iter().find(|named| named.host != *host && named.host != to.host) {
            headers.insert("host".into(), other.host.to_string());
        }
        Ok(HttpRequest {
            method: head.method.to_string(),
            url: format!("{scheme}://{host}{port}{target}"),
            headers,
            via: (to.host != *host).then(|| to.to_string()),
            ..HttpRequest::default()
        })
    }
}

fn too_large() -> Response<Body> {
    let error = Error::invalid(format!(
        "a request that needs approval has a body of at most {}",
        Size(LARGEST_HELD_BODY)
    ));
    own_reply(StatusCode::PAYLOAD_TOO_LARGE, &error.safe("nothing was sent"))
}

/// A request that waits for a decision.
struct Waiting<'a> {
    exchange: &'a Exchange,
    head: Parts,
    terms: Terms,
    client: Option<&'a Client>,
}

#[async_trait]
impl HeldClient for Waiting<'_> {
    async fn is_present(&self) -> bool {
        match self.client {
            Some(client) => client.is_present().await,
            None => true,
        }
    }

    async fn prepare(&self, body: Bytes) -> Result<Delivery> {
        let Exchange { site, origin, .. } = self.exchange;
        // On a connection that the server is just closing, nobody would know whether the request had arrived.
        origin.hang_up();
        let mut request = Request::from_parts(self.head.clone(), body.into());
        // The start of the reply is kept in the record.
        headers::ask_for_no_compression(request.headers_mut());
        delivery::prepare(site, origin, request, self.terms).await
    }
}
