//! E2B's API, so that its SDKs, and the frameworks built on them, work with Torpor unchanged.
//!
//! One port serves three kinds of request. `control` routes manage sandboxes, and need a token. `guest` routes
//! run commands and handle files in one sandbox, and need its access token. All else that is addressed to a
//! sandbox goes to one of its `ports`. A sandbox is an ordinary VM whose record has `RunnerTerms`.

mod auth;
mod control;
mod failure;
mod guest;
mod lookup;
mod ports;
mod sandboxes;
mod timeouts;

use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn_with_state;

pub use self::control::{Paging, Position, Positions};
pub use self::failure::Failure;
pub use self::lookup::{Lookup, Route, Wanted};
use self::sandboxes::Sandboxes;
use super::Front;
use super::access::Access;
use super::network::Listener;
use super::server::Services;
use crate::fleet::Fleet;
use crate::gate::Gate;

#[derive(Clone)]
struct Server {
    fleet: Arc<Fleet>,
    gate: Arc<Gate>,
    access: Arc<Access>,
    sandboxes: Arc<Sandboxes>,
    repeats: Arc<control::Repeats>,
    address: std::net::SocketAddr,
}

pub async fn serve(listener: Listener, services: Services, front: Option<Arc<dyn Front>>) {
    let Services { fleet, gate, access, closing, .. } = services;
    let sandboxes = Arc::new(Sandboxes::new(fleet.clone()));
    if fleet.store.health().is_ok() {
        tokio::spawn(closing.clone().run_until_cancelled_owned(sandboxes.clone().enforce_timeouts()));
    }
    let server =
        Server { fleet, gate, access, sandboxes, repeats: Arc::default(), address: listener.port.address };
    tracing::info!("E2B's API is at {}", server.address);
    let routes = control::routes(&server).merge(guest::routes(&server)).with_state(server.clone());
    // A request for a guest's port may have any path, so it is taken out before the routes see it.
    let mut router =
        Router::new().fallback_service(routes).layer(from_fn_with_state(server.clone(), ports::divert));
    if let Some(front) = front {
        router = front.before_e2b(router, Lookup::new(server));
    }
    listener.serve(router, closing).await;
}
