//! Routes for the risk gate.

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Services;
use super::events::MEDIA_TYPE;
use super::extract::{Body, Query, Reply};
use crate::gate::shown_to;
use crate::model::*;

type Api = State<Services>;

fn reply(caller: &Caller, action: Result<Action>) -> Reply<Action> {
    action.map(|action| Json(shown_to(caller, action)))
}

pub async fn classify(
    State(api): Api,
    caller: Caller,
    Body(request): Body<ClassifyRequest>,
) -> Reply<Rating> {
    let mut rating = api.gate.classify(request).await?;
    // They quote the policy file, which is the host's.
    rating.warnings.retain(|_| caller.sees_everything());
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
    caller: Caller,
    vm: VmRef,
    Query(waiting): Query<Waiting>,
    Body(request): Body<ActRequest>,
) -> Reply<Action> {
    let action = api.gate.submit(&vm, request, caller.name.clone()).await?;
    let reached = api.gate.wait(&action.id, waiting.or(Until::Prepared)).await;
    // Some are about this request, and are not on record.
    reply(&caller, reached.map(|reached| Action { warnings: action.warnings, ..reached }))
}

pub async fn list(State(api): Api, caller: Caller) -> Reply<Vec<Action>> {
    Ok(Json(api.gate.actions(u32::MAX)?.into_iter().map(|action| shown_to(&caller, action)).collect()))
}

pub async fn show(
    State(api): Api,
    caller: Caller,
    id: ActionId,
    Query(waiting): Query<Waiting>,
) -> Reply<Action> {
    reply(&caller, api.gate.wait(&id, waiting.or(Until::Recorded)).await)
}

pub async fn approve(
    State(api): Api,
    caller: Caller,
    id: ActionId,
    Body(request): Body<ApproveRequest>,
) -> Reply<Action> {
    api.gate.approve(&id, request, caller.name).map(Json)
}

pub async fn deny(
    State(api): Api,
    caller: Caller,
    id: ActionId,
    Body(request): Body<DenyRequest>,
) -> Reply<Action> {
    api.gate.deny(&id, request, caller.name).map(Json)
}

pub async fn cancel(
    State(api): Api,
    caller: Caller,
    id: ActionId,
    Body(request): Body<DenyRequest>,
) -> Reply<Action> {
    api.gate.cancel(&id, request, caller.name).map(Json)
}

pub async fn compensate(State(api): Api, caller: Caller, id: ActionId) -> Reply<Action> {
    api.gate.compensate(&id, caller.name).await.map(Json)
}

pub async fn renew(State(api): Api, caller: Caller, id: ActionId) -> Reply<Action> {
    api.gate.renew(&id, caller.name).await.map(Json)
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
