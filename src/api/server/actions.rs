//! Routes for the risk gate.

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Services;
use super::extract::{Body, Query, Reply};
use crate::model::{ActRequest, Action, ActionId, Caller, DenyRequest, VmRef};

type Api = State<Services>;

pub async fn submit(
    State(api): Api,
    caller: Caller,
    vm: VmRef,
    Body(request): Body<ActRequest>,
) -> Reply<Action> {
    api.gate.submit(&vm, request, caller.name).await.map(Json)
}

pub async fn list(State(api): Api) -> Reply<Vec<Action>> {
    api.gate.actions(u32::MAX).map(Json)
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Showing {
    wait: bool,
}

pub async fn show(State(api): Api, id: ActionId, Query(showing): Query<Showing>) -> Reply<Action> {
    if showing.wait { api.gate.ended(&id).await } else { api.gate.action(&id) }.map(Json)
}

pub async fn approve(State(api): Api, caller: Caller, id: ActionId) -> Reply<Action> {
    api.gate.approve(&id, caller.name).map(Json)
}

pub async fn deny(
    State(api): Api,
    caller: Caller,
    id: ActionId,
    Body(request): Body<DenyRequest>,
) -> Reply<Action> {
    api.gate.deny(&id, request.reason, caller.name).map(Json)
}
