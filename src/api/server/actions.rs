//! Routes for the risk gate.

use axum::Json;
use axum::extract::{ConnectInfo, State};
use serde::Deserialize;

use super::Services;
use super::extract::{Body, Peer, Query, Reply};
use crate::model::{ActRequest, Action, ActionId, DenyRequest, VmRef};

type Api = State<Services>;

pub async fn submit(
    State(api): Api,
    ConnectInfo(peer): ConnectInfo<Peer>,
    vm: VmRef,
    Body(request): Body<ActRequest>,
) -> Reply<Action> {
    api.gate.submit(&vm, request, peer.name()).await.map(Json)
}

pub async fn list(State(api): Api) -> Reply<Vec<Action>> {
    api.gate.actions(u32::MAX).map(Json)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Showing {
    wait: bool,
}

pub async fn show(State(api): Api, id: ActionId, Query(showing): Query<Showing>) -> Reply<Action> {
    if showing.wait { api.gate.ended(&id).await } else { api.gate.action(&id) }.map(Json)
}

pub async fn approve(State(api): Api, ConnectInfo(peer): ConnectInfo<Peer>, id: ActionId) -> Reply<Action> {
    api.gate.approve(&id, peer.name()).map(Json)
}

pub async fn deny(
    State(api): Api,
    ConnectInfo(peer): ConnectInfo<Peer>,
    id: ActionId,
    Body(request): Body<DenyRequest>,
) -> Reply<Action> {
    api.gate.deny(&id, request.reason, peer.name()).map(Json)
}
