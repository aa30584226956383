//! What a cluster must know of a request to E2B's API, in order to choose the node that answers it.

use std::net::SocketAddr;

use axum::body::Body;
use axum::extract::Request;
use axum::http::Method;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::auth::{self, API_KEY_HEADER, IDEMPOTENCY_HEADER};
use super::ports::{self, Address};
use super::{Server, control, guest};
use crate::api::access::Holder;
use crate::api::network::NetworkPeer;
use crate::api::server::parse_json;
use crate::model::units::MIB;
use crate::model::{Name, Permission, VmId};

#[derive(Clone)]
pub struct Lookup {
    server: Server,
}

pub enum Route {
    /// Any node gives the same answer, such as a refusal.
    Anywhere,
    Sandbox(VmId),
    /// It goes to the node that has this. If none has, any node can say so.
    Search(Wanted),
    Create(Holder),
    /// The answer is an array, or an object that the nodes each have a part of.
    Everywhere,
    Pages,
}

/// Something that has no id to be found by.
#[derive(Clone, Serialize, Deserialize)]
pub enum Wanted {
    /// The sandbox that a URL was signed for.
    Signer { writes: bool, uri: String, from: SocketAddr },
    /// `token` is the name of the client's.
    Snapshot { token: Name, name: String },
    /// The sandbox that an earlier request with this idempotency key made.
    Repeat { token: Name, key: String },
}

/// What a request for a new sandbox means for its placement.
pub struct Creation {
    pub namespace: Name,
    pub memory_bytes: u64,
    /// If a node has one of these, the request goes there.
    pub ties: Vec<Wanted>,
}

impl Lookup {
    pub(super) fn new(server: Server) -> Self {
        Self { server }
    }

    /// A request without valid credentials costs no other node anything, but for a signed URL within the limit.
    pub fn route(&self, request: &Request, peer: &NetworkPeer) -> Route {
        let server = &self.server;
        let (headers, uri) = (request.headers(), request.uri());
        let is_signed =
            uri.path() == "/files" && uri.query().is_some_and(|query| query.contains("signature="));
        let may_be_signed = is_signed && server.access.failures.is_within_limit(peer);
        let key =
            auth::header(headers, API_KEY_HEADER).and_then(|key| server.access.tokens.identify(key).ok());
        if let Some(Address { sandbox, .. }) = Address::of(headers) {
            let may_be_public = server.fleet.settings().config.e2b.public_ports == Some(true);
            if may_be_public || may_be_signed || ports::identify(server, headers, &sandbox).is_ok() {
                return Route::Sandbox(sandbox);
            }
        }
        if may_be_signed {
            let writes = request.method() == Method::POST;
            return Route::Search(Wanted::Signer { writes, uri: uri.to_string(), from: peer.address });
        }
        let Some(holder) = key.filter(|holder| holder.caller.may_somewhere(Permission::Run)) else {
            return Route::Anywhere;
        };
        let is_versioned = uri.path().starts_with("/v2/");
        let segments = Vec::from_iter(uri.path().split('/').skip(1 + usize::from(is_versioned)));
        match segments.as_slice() {
            ["sandboxes"] if request.method() == Method::POST => Route::Create(holder),
            ["sandboxes"] if is_versioned => Route::Pages,
            ["snapshots"] => Route::Pages,
            ["sandboxes"] | ["sandboxes", "metrics"] => Route::Everywhere,
            ["sandboxes", id, ..] => VmId::parse(id).map_or(Route::Anywhere, Route::Sandbox),
            ["templates", name] | ["templates", "aliases", name] => {
                let name = percent_decode_str(name).decode_utf8_lossy().into_owned();
                Route::Search(Wanted::Snapshot { token: holder.name, name })
            }
            _ => Route::Anywhere,
        }
    }

    /// Absent for a request that any node would refuse.
    pub fn creation(
        &self,
        holder: &Holder,
        headers: &axum::http::HeaderMap,
        body: &[u8],
    ) -> Option<Creation> {
        #[derive(Deserialize)]
        struct NewSandbox {
            #[serde(rename = "templateID")]
            template: String,
            #[serde(rename = "memoryMB")]
            memory_mb: Option<u32>,
        }
        let NewSandbox { template, memory_mb } = parse_json(body).ok()?;
        let settings = self.server.fleet.settings();
        let namespace = auth::namespace_of(&holder.caller);
        let key = auth::header(headers, IDEMPOTENCY_HEADER);
        let mut ties =
            Vec::from_iter(key.map(|key| Wanted::Repeat { token: holder.name.clone(), key: key.into() }));
        let is_image = template.parse::<Name>().is_ok_and(|image| {
            image.is_default() || crate::image::find(&settings, &namespace, &image).is_ok()
        });
        if !is_image {
            ties.push(Wanted::Snapshot { token: holder.name.clone(), name: template });
        }
        let memory_bytes =
            memory_mb.map_or(settings.config.e2b.memory.0, |mebibytes| u64::from(mebibytes) * MIB);
        Some(Creation { namespace, memory_bytes, ties })
    }

    /// If this host has it, when it was made. Of several snapshots with one name, the latest counts.
    pub fn search(&self, wanted: &Wanted) -> Option<u64> {
        let server = &self.server;
        let holder = |token: &Name| server.access.tokens.holder_of(token.as_str()).ok();
        match wanted {
            Wanted::Signer { writes, uri, from } => {
                let request = Request::builder().method(if *writes { Method::POST } else { Method::GET });
                let request = request.uri(uri).extension(NetworkPeer::new(*from)).body(Body::empty()).ok()?;
                let (id, _) = guest::identify(server, &request).ok()?;
                Some(server.sandboxes.get(&id)?.vm.created_at.millis())
            }
            Wanted::Snapshot { token, name } => {
                Some(control::find_snapshot(server, &holder(token)?.caller, name)?.terms.started_at.millis())
            }
            Wanted::Repeat { token, key } => server.repeats.has_seen(&holder(token)?, key).then_some(0),
        }
    }
}
