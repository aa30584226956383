//! Routes for the risk gate.

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Services;
use super::events::MEDIA_TYPE;
use super::extract::{Body, LargeBody, Query, Reply};
use super::many::Many;
use crate::gate::Actor;
use crate::model::*;

type Api = State<Services>;

pub async fn classify(
    State(api): Api,
    caller: Caller,
    Body(request): Body<ClassifyRequest>,
) -> Reply<Rating> {
    let mut rating = api.gate.classify(request).await?;
    if !caller.sees_everything() {
        // They quote the policy file, which is the host's.
        rating.warnings.clear();
    }
    Ok(Json(rating))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Waiting {
    /// How long the call waits. A request waits until it is `prepared`, and a look not at all.
    until: Option<Until>,
    /// The same as `until=ended`.
    wait: bool,
}

impl Waiting {
    fn or(self, usual: Until) -> Until {
        self.until.unwrap_or(if self.wait { Until::Ended } else { usual })
    }
}

pub async fn submit(
    State(api): Api,
    actor: Actor,
    vm: VmRef,
    Query(waiting): Query<Waiting>,
    LargeBody(request): LargeBody<ActRequest>,
) -> Reply<Action> {
    let id = api.gate.submit(&vm, request, &actor).await?;
    api.gate.wait(&id, waiting.or(Until::Prepared), &actor.caller).await.map(Json)
}

pub async fn list(
    State(api): Api,
    caller: Caller,
    Query(filter): Query<ActionFilter>,
) -> Result<Many<Action>> {
    api.gate.list(&filter, caller).map(Many::new)
}

pub async fn show(
    State(api): Api,
    caller: Caller,
    id: ActionId,
    Query(waiting): Query<Waiting>,
) -> Reply<Action> {
    api.gate.wait(&id, waiting.or(Until::Recorded), &caller).await.map(Json)
}

/// Answers at once, since the action may wait for hours before it prints anything.
pub async fn output(State(api): Api, caller: Caller, id: ActionId) -> Response {
    let gate = api.gate.clone();
    let started = stream::once(async move { gate.output(&id, &caller).await });
    let lines = started.map_ok(|pieces| pieces.map(|piece| json_line(&piece))).try_flatten();
    let body = axum::body::Body::from_stream(lines.take_until(api.closing.cancelled_owned()));
    ([(header::CONTENT_TYPE, MEDIA_TYPE)], body).into_response()
}

fn json_line(piece: &OutputPiece) -> Result<String> {
    let json = serde_json::to_string(piece).map_err(|error| Error::failed(error.to_string()))?;
    Ok(json + "\n")
}

pub async fn script(State(api): Api, id: ActionId, Query(request): Query<ScriptRequest>) -> Reply<Script> {
    api.gate.script(&id, request).await.map(Json)
}

pub async fn approve(
    State(api): Api,
    actor: Actor,
    id: ActionId,
    Body(request): Body<ApproveRequest>,
) -> Reply<Action> {
    api.gate.approve(&id, request, &actor).map(Json)
}

pub async fn deny(
    State(api): Api,
    actor: Actor,
    id: ActionId,
    Body(request): Body<DenyRequest>,
) -> Reply<Action> {
    api.gate.deny(&id, request, &actor).map(Json)
}

pub async fn amend(
    State(api): Api,
    actor: Actor,
    id: ActionId,
    Body(request): Body<AmendRequest>,
) -> Reply<Action> {
    api.gate.amend(&id, request, &actor).await.map(Json)
}

pub async fn cancel(
    State(api): Api,
    actor: Actor,
    id: ActionId,
    Body(request): Body<DenyRequest>,
) -> Reply<Action> {
    api.gate.cancel(&id, request, &actor).await.map(Json)
}

pub async fn compensate(State(api): Api, actor: Actor, id: ActionId) -> Reply<Action> {
    api.gate.compensate(&id, &actor).await.map(Json)
}

pub async fn renew(State(api): Api, actor: Actor, id: ActionId) -> Reply<Action> {
    api.gate.renew(&id, &actor).await.map(Json)
}

pub async fn snapshot_workspace(State(api): Api, vm: VmRef) -> Reply<Snapshot> {
    api.fleet.snapshot_workspace(&api.fleet.vm(&vm)?.id, Cause::Manual, None).await.map(Json)
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Exporting {
    /// Start after the entry with this number.
    after: u64,
}

/// The lines are sent as they are stored, so that their hashes can be checked.
pub async fn audit(State(api): Api, Query(Exporting { after }): Query<Exporting>) -> Response {
    let pages = stream::try_unfold((api, after), async |(api, after)| {
        let lines = api.gate.audit_lines(after)?;
        let page: String = lines.iter().flat_map(|(_, line)| [line, "\n"]).collect();
        Ok::<_, Error>(lines.last().map(|(last, _)| (page, (api, *last))))
    });
    ([(header::CONTENT_TYPE, MEDIA_TYPE)], axum::body::Body::from_stream(pages)).into_response()
}

/// The body names the last entry to delete.
pub async fn drop_audit_entries(State(api): Api, actor: Actor, Body(last): Body<AuditPosition>) -> Reply<()> {
    api.gate.drop_audit_entries(last, actor).await.map(Json)
}
