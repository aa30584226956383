//! The HTTP API's routes. Handlers only translate; the fleet and the gate decide.

mod actions;
mod commands;
mod events;
mod extract;
mod vms;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};
use extract::Peer;
use tokio::net::UnixListener;
use tokio_util::sync::CancellationToken;

use crate::fleet::Fleet;
use crate::gate::Gate;
use crate::model::Error;

#[derive(Clone)]
pub struct Services {
    pub fleet: Arc<Fleet>,
    pub gate: Arc<Gate>,
    /// Set once a client has had every VM hibernated.
    pub stopped: CancellationToken,
    /// Set when the orchestrator ends.
    pub closing: CancellationToken,
}

fn routes() -> Router<Services> {
    Router::new()
        .route("/v1/health", get(async || "null"))
        .route("/v1/status", get(vms::status))
        .route("/v1/stop", post(vms::stop))
        .route("/v1/events", get(events::stream))
        .route("/v1/vms", get(vms::list).post(vms::create))
        .route("/v1/vms/{vm}", get(vms::show).delete(vms::remove))
        .route("/v1/vms/{vm}/hibernate", post(vms::hibernate))
        .route("/v1/vms/{vm}/restore", post(vms::restore))
        .route("/v1/vms/{vm}/fork", post(vms::fork))
        .route("/v1/vms/{vm}/retain", post(vms::retain))
        .route("/v1/vms/{vm}/recover", post(vms::recover))
        .route("/v1/vms/{vm}/reboot", post(vms::reboot))
        .route("/v1/vms/{vm}/logs", get(vms::logs))
        .route("/v1/vms/{vm}/snapshots", get(vms::snapshots_of).post(vms::snapshot))
        .route("/v1/vms/{vm}/commands", post(commands::start))
        .route("/v1/vms/{vm}/commands/{command}/control", post(commands::control))
        .route("/v1/vms/{vm}/actions", post(actions::submit))
        .route("/v1/snapshots", get(vms::snapshots))
        .route("/v1/prune", post(vms::prune))
        .route("/v1/verify", post(vms::verify))
        .route("/v1/actions", get(actions::list))
        .route("/v1/actions/{action}", get(actions::show))
        .route("/v1/actions/{action}/approve", post(actions::approve))
        .route("/v1/actions/{action}/deny", post(actions::deny))
        .fallback(async || {
            Error::not_found("there is no such route")
                .hint("restart the orchestrator if it is older than this client")
        })
}

pub async fn serve(listener: UnixListener, services: Services) {
    let closing = services.closing.clone().cancelled_owned();
    let service = routes().with_state(services).into_make_service_with_connect_info::<Peer>();
    if let Err(error) = axum::serve(listener, service).with_graceful_shutdown(closing).await {
        log::error!("the API has stopped: {error}");
    }
}
