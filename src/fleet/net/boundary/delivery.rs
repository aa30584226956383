//! Sends one request on to its server, with the keys that are due to it, and brings back the reply.

use std::io;
use std::sync::Arc;

use axum::body::Body;
use hyper::header;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, StatusCode, Version};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::origin::Origin;
use super::scrub::Scrubber;
use super::site::Site;
use super::{headers, reply};
use crate::fleet::idle::Flow;
use crate::fleet::net::review::Delivery;
use crate::model::Result;

const BUFFER: usize = 64 << 10;

/// What the exchange has found out about a request.
#[derive(Clone, Copy)]
pub struct Terms {
    /// Whether the connection, the TLS name and the request all name the same host.
    pub is_plainly_addressed: bool,
    pub is_ruled: bool,
    pub is_tls: bool,
}

/// Fetches the keys and connects. The host follows no redirect, so a key goes to no server but this one.
pub async fn prepare(
    site: &Site,
    origin: &Arc<Origin>,
    mut request: Request<Body>,
    terms: Terms,
) -> Result<Delivery> {
    let keys = site.fetch_keys().await?;
    let mut link = origin.link().await?;
    let is_connect = request.method() == Method::CONNECT;
    let upgrade = headers::allowed_upgrade(request.headers(), terms.is_ruled);
    let guest_upgrade = hyper::upgrade::on(&mut request);
    let may_upgrade = upgrade.is_some();
    headers::for_next_hop(request.headers_mut(), upgrade);

    let mut scrubber = Scrubber::default();
    for key in keys {
        scrubber.add(&key.secret);
        if !link.is_confidential {
            let name = site.record.full_name();
            site.dialer
                .warn(format!("{name} asked {} in the clear, so its request went without a key", site.to));
        } else if terms.is_plainly_addressed && !is_connect {
            request.headers_mut().insert(key.header, key.value);
        }
    }
    if let Some(login) = link.proxy_login() {
        // A proxy's own replies may quote the request.
        scrubber.add(&login);
    }
    if !scrubber.is_empty() {
        headers::ask_for_no_compression(request.headers_mut());
    }

    let origin = origin.clone();
    let idle = site.dialer.idle.clone();
    Ok(Box::pin(async move {
        let flow = idle.open_flow();
        let mut response = link.send(request).await?;
        let is_switching = response.status() == StatusCode::SWITCHING_PROTOCOLS && may_upgrade;
        let mut upgrade = None;
        if is_switching || (is_connect && response.status().is_success()) {
            upgrade = response.headers().get(header::UPGRADE).cloned();
            let ends = Upgraded { guest: guest_upgrade, server: hyper::upgrade::on(&mut response) };
            link.lease.spawn(ends.relay(scrubber.clone(), idle.open_flow(), terms.is_tls));
        } else {
            origin.keep(link);
        }
        let mut response = reply::for_guest(response, scrubber, flow)?;
        headers::for_next_hop(response.headers_mut(), upgrade);
        *response.version_mut() = Version::HTTP_11;
        Ok(response)
    }))
}

/// The two ends of a connection that has left HTTP, as a WebSocket does.
struct Upgraded {
    guest: OnUpgrade,
    server: OnUpgrade,
}

impl Upgraded {
    /// As for a relayed connection, a reply is awaited while the guest spoke last, and always under TLS.
    async fn relay(self, scrubber: Scrubber, flow: Flow, is_tls: bool) -> io::Result<()> {
        let (guest, server) = tokio::try_join!(self.guest, self.server).map_err(io::Error::other)?;
        let (from_guest, to_guest) = tokio::io::split(TokioIo::new(guest));
        let (from_server, to_server) = tokio::io::split(TokioIo::new(server));
        let outward = copy(from_guest, to_server, Scrubber::default(), || flow.note(true));
        let inward = copy(from_server, to_guest, scrubber, || flow.note(is_tls));
        tokio::try_join!(outward, inward).map(drop)
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut scrubber: Scrubber,
    note_traffic: impl Fn(),
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER);
    loop {
        buffer.clear();
        let ready = tokio::select! {
            biased;
            count = from.read_buf(&mut buffer) => if count? == 0 { break } else { scrubber.push(&buffer) },
            () = tokio::time::sleep(reply::WORD_PATIENCE_IN_MESSAGES), if !scrubber.is_drained() => scrubber.flush(),
        };
        note_traffic();
        to.write_all(&ready).await?;
        to.flush().await?;
    }
    to.write_all(&scrubber.flush()).await?;
    to.shutdown().await
}
