//! The HTTP API's server. `routes` lists what it offers, and handlers only translate: the fleet and the gate decide.

mod actions;
mod agents;
mod audit;
mod commands;
mod events;
mod extract;
mod files;
mod guard;
mod images;
mod many;
mod observe;
mod openapi;
mod route;
mod routes;
mod scoped_events;
mod service;
mod signature;
mod ssh;
mod tokens;
mod vms;

use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn_with_state;
use tokio::net::UnixListener;
use tokio_util::sync::CancellationToken;

pub use self::events::MEDIA_TYPE as LINES_MEDIA_TYPE;
pub use self::extract::{
    bytes as read_body, json as read_json, malformed, parse as parse_json, upload_pieces,
};
use super::Front;
use super::access::{Access, Listener, Peer};
use super::network::{self, Ports};
use crate::fleet::Fleet;
use crate::gate::Gate;
use crate::model::{Error, Reloaded, Result};

/// Reads the configuration again. Whoever runs the server provides it.
pub trait Reload: Send + Sync {
    fn reload(&self) -> Result<Reloaded>;

    /// Whether the latest reload was refused.
    fn has_failed(&self) -> bool;
}

#[derive(Clone)]
pub struct Services {
    pub fleet: Arc<Fleet>,
    pub gate: Arc<Gate>,
    pub access: Arc<Access>,
    pub ports: Arc<Ports>,
    pub reloader: Arc<dyn Reload>,
    /// Set once a client has had every VM hibernated.
    pub stopped: CancellationToken,
    /// Set when the orchestrator ends.
    pub closing: CancellationToken,
}

#[cfg(test)]
pub fn methods_and_paths() -> Vec<(axum::http::Method, &'static str)> {
    routes::table().into_iter().map(|route| (route.method, route.path)).collect()
}

fn router(services: Services) -> Router {
    let router = routes::table().into_iter().fold(Router::new(), |router, route| {
        let guard = from_fn_with_state((services.clone(), route.rule), guard::guard);
        router.route(route.path, route.handler.route_layer(guard))
    });
    let no_such_route = async || {
        Error::not_found("there is no such route")
            .hint("restart the orchestrator if it is older than this client")
    };
    router.fallback(no_such_route).method_not_allowed_fallback(no_such_route).with_state(services)
}

pub async fn serve(listener: UnixListener, services: Services) {
    let closing = services.closing.clone().cancelled_owned();
    let service = router(services).into_make_service_with_connect_info::<Peer>();
    if let Err(error) = axum::serve(Listener::from(listener), service).with_graceful_shutdown(closing).await {
        tracing::error!("the API has stopped: {error}");
    }
}

/// Serves the same routes on a TCP port, to the holders of tokens alone.
pub async fn serve_network(listener: network::Listener, services: Services, front: Option<Arc<dyn Front>>) {
    tracing::info!("the API is at https://{}", listener.port.address);
    let closing = services.closing.clone();
    let require_token = from_fn_with_state(services.clone(), guard::require_token);
    let mut routes = router(services).layer(require_token);
    if let Some(front) = front {
        routes = front.before_api(routes);
    }
    listener.serve(routes, closing).await;
}
