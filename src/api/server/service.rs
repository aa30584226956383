//! Routes for whoever runs the orchestrator as a service.

use axum::Json;
use axum::extract::State;

use super::Services;
use super::extract::Reply;
use crate::api::metrics;
use crate::model::{Addresses, Reloaded, Result};

pub async fn reload(State(api): State<Services>) -> Reply<Reloaded> {
    api.reloader.reload().map(Json)
}

pub async fn metrics(State(api): State<Services>) -> Result<String> {
    metrics::render(&api)
}

pub async fn addresses(State(api): State<Services>) -> Json<Addresses> {
    Json(api.ports.describe(&api.fleet.settings()))
}
