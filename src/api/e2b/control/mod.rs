//! The routes that manage sandboxes. Each request needs the token of a runner or an operator, as `X-API-Key`.

mod create;
mod describe;
mod lifecycle;
mod listing;
mod network;
mod snapshots;

use axum::Router;
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};

pub use self::create::Repeats;
pub use self::listing::{Paging, Position, Positions};
pub use self::snapshots::find_for as find_snapshot;
use super::Server;
use super::auth::{self, API_KEY_HEADER, Client};
use super::failure::{Answer, Failure};
use super::sandboxes::{self, Locked, Sandbox};
use crate::host;
use crate::model::{Error, VmId};

#[rustfmt::skip]
pub fn routes(server: &Server) -> Router<Server> {
    Router::new()
        .route("/sandboxes", post(create::create).get(listing::running))
        .route("/v2/sandboxes", post(create::create).get(listing::paged))
        .route("/sandboxes/metrics", get(describe::latest_metrics))
        .route("/sandboxes/{id}", get(describe::info).delete(lifecycle::kill))
        .route("/sandboxes/{id}/metrics", get(describe::metrics))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/resume", post(lifecycle::resume))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(lifecycle::refresh))
        .route("/sandboxes/{id}/paused-retention", put(lifecycle::set_retention))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/fork", post(create::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::take))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{id}", delete(snapshots::remove))
        .route("/templates/aliases/{id}", get(create::find_template))
        .fallback(not_served)
        .method_not_allowed_fallback(not_served)
        
        .layer(from_fn_with_state(server.clone(), guard))
}

async fn guard(State(server): State<Server>, mut request: Request, next: Next) -> Answer<Response> {
    let holder = match auth::header(request.headers(), API_KEY_HEADER) {
        Some(key) => server.access.tokens.identify(key),
        None => Err(auth::unauthenticated("the request has no API key")),
    };
    let holder = holder
        .map_err(|error| error.hint("set E2B_API_KEY to a token from torpor token create --role runner"));
    let client = Client::admit(&server, auth::peer_of(&request)?, holder)?;
    request.extensions_mut().insert(client.clone());
    // These requests take several steps, so a client that hangs up must not stop one half-way.
    let finish = host::finish(async move { Ok(next.run(request).await) });
    client.run(async { finish.await.unwrap_or_else(|error| Failure::from(error).into_response()) }).await
}

async fn not_served(uri: Uri) -> Failure {
    let words = Vec::from_iter(uri.path().split('/'));
    if words.contains(&"templates") {
        Failure::not_served(
            "template builds or tags",
            "build a container image, and run torpor image import NAME SOURCE",
        )
    } else if words.contains(&"volumes") || words.contains(&"volumecontent") {
        no_volumes()
    } else if words.contains(&"secrets") {
        no_secrets()
    } else if words.contains(&"logs") {
        Failure::not_served("sandbox logs", "use torpor logs, or torpor events")
    } else {
        Failure::not_served("this route", "docs/e2b.md lists what it does serve")
    }
}

fn no_volumes() -> Failure {
    Failure::not_served("volumes", "use a snapshot, or put the data in an image")
}

fn no_secrets() -> Failure {
    Failure::not_served("secrets", "configure [credentials] with inject, and name them in e2b.credentials")
}

/// A request's client, and the server that it came to.
pub struct Call {
    server: Server,
    client: Client,
}

impl FromRequestParts<Server> for Call {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, server: &Server) -> Answer<Self> {
        let client =
            parts.extensions.get().cloned().ok_or_else(|| Error::failed("the caller is not known"))?;
        Ok(Self { server: server.clone(), client })
    }
}

/// The `{id}` of a route's path.
pub struct Id(String);

impl FromRequestParts<Server> for Id {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, server: &Server) -> Answer<Self> {
        Path::from_request_parts(parts, server).await.map(|Path(id)| Self(id)).map_err(Failure::malformed)
    }
}

impl Call {
    /// One that the client may not use gets the same answer as one that does not exist.
    fn find(&self, id: &str) -> Answer<Sandbox> {
        let sandbox = VmId::parse(id).and_then(|id| self.server.sandboxes.get(&id));
        let usable =
            sandbox.filter(|sandbox| sandbox.terms.snapshot.is_none() && self.client.may_use(&sandbox.vm));
        usable.ok_or_else(|| sandboxes::not_found(id))
    }

    /// Finds a sandbox that is to be changed, and audits that.
    async fn lock(
        &self,
        id: &str,
        verb: &str,
        arguments: impl IntoIterator<Item = String>,
    ) -> Answer<Locked> {
        let vm = self.find(id)?.vm;
        self.client.audit(&self.server, &vm, auth::operation(verb, arguments));
        self.server.sandboxes.lock(&vm.id).await
    }

    /// The sandboxes and the snapshots that the client may use.
    fn visible(&self) -> impl Iterator<Item = Sandbox> {
        self.server.sandboxes.all().filter(|sandbox| self.client.may_use(&sandbox.vm))
    }
}

const DONE: StatusCode = StatusCode::NO_CONTENT;
