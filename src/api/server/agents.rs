//! Routes for wake checks, races, usage and the console's stream.

use std::convert::Infallible;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;

use super::Services;
use super::extract::{Body, Query, Reply};
use crate::model::*;

type Api = State<Services>;

pub const RAW: &str = "application/octet-stream";

pub async fn recheck(State(api): Api, vm: VmRef) -> Reply<Restore> {
    api.fleet.recheck(&vm).await.map(Json)
}

pub async fn unblock(State(api): Api, vm: VmRef) -> Reply<Vm> {
    api.fleet.unblock(&vm).await.map(Json)
}

/// A client that hangs up drops this future, and the race's forks with it.
pub async fn race(
    State(api): Api,
    caller: Caller,
    vm: VmRef,
    Body(request): Body<RaceRequest>,
) -> Reply<Race> {
    api.gate.race(&vm, request, &caller).await.map(Json)
}

#[derive(Default, serde::Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UsageScope {
    namespace: Option<Name>,
}

pub async fn usage(State(api): Api, caller: Caller, Query(scope): Query<UsageScope>) -> Reply<UsageReport> {
    api.fleet.refresh(None).await;
    let mut report = api.fleet.usage(|namespace| {
        caller.sees(namespace) && scope.namespace.as_ref().is_none_or(|only| only == namespace)
    });
    if caller.sees_everything() && scope.namespace.is_none() {
        report.disk = Some(api.fleet.disk().await?);
    }
    Ok(Json(report))
}

pub async fn follow_logs(State(api): Api, vm: VmRef) -> Result<Response> {
    let pieces = api.fleet.follow_console(&vm)?.take_until(api.closing.cancelled_owned());
    let content_type = [(axum::http::header::CONTENT_TYPE, RAW)];
    Ok((content_type, axum::body::Body::from_stream(pieces.map(Ok::<_, Infallible>))).into_response())
}
