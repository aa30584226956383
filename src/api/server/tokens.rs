//! Routes for callers and their tokens.

use axum::Json;
use axum::extract::{Path, State};

use super::Services;
use super::extract::{Body, Reply};
use crate::model::{Caller, NewToken, Token, TokenRequest};

type Api = State<Services>;

pub async fn caller(caller: Caller) -> Json<Caller> {
    Json(caller)
}

pub async fn list(State(api): Api) -> Json<Vec<Token>> {
    Json(api.access.tokens.list())
}

pub async fn create(State(api): Api, caller: Caller, Body(request): Body<TokenRequest>) -> Reply<NewToken> {
    api.access.tokens.create(request, caller.name).await.map(Json)
}

pub async fn revoke(State(api): Api, caller: Caller, Path(name): Path<String>) -> Reply<Token> {
    api.access.tokens.revoke(&name.parse()?, &caller.name).await.map(Json)
}
