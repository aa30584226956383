//! The event stream: one JSON object a line, for as long as the client listens.

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::broadcast::error::RecvError;

use super::Services;
use super::extract::Query;
use crate::fleet::Subscription;
use crate::host;
use crate::model::{Change, Event, Overview, Result};

pub const MEDIA_TYPE: &str = "application/x-ndjson";
/// How many ended actions an overview holds.
const RECENT_ACTIONS: u32 = 200;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Options {
    overview: Option<bool>,
}

pub async fn stream(State(api): State<Services>, Query(options): Query<Options>) -> Response {
    let with_overviews = options.overview.unwrap_or(true);
    let subscription = (!with_overviews).then(|| api.fleet.bus.subscribe());
    let closing = api.closing.clone().cancelled_owned();
    let lines = stream::try_unfold((api, subscription), move |(api, mut subscription)| async move {
        let mut line = loop {
            match &mut subscription {
                Some(events) => match events.recv().await {
                    Ok(event) => break serde_json::to_vec(&*event)?,
                    Err(RecvError::Lagged(_)) if with_overviews => subscription = None,
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return Ok::<_, crate::model::Error>(None),
                },
                None => {
                    let (event, events) = overview(&api)?;
                    subscription = Some(events);
                    break serde_json::to_vec(&event)?;
                }
            }
        };
        line.push(b'\n');
        Ok(Some((line, (api, subscription))))
    });
    ([(header::CONTENT_TYPE, MEDIA_TYPE)], Body::from_stream(lines.take_until(closing))).into_response()
}

/// Subscribes first, so that a change meanwhile is at worst told twice.
fn overview(api: &Services) -> Result<(Event, Subscription)> {
    let (recent, events) = api.fleet.bus.subscribe_with_history();
    let overview = Overview {
        status: api.fleet.status(),
        vms: api.fleet.vms(true),
        snapshots: api.fleet.snapshots(None)?,
        actions: api.gate.actions(RECENT_ACTIONS)?,
        restores: recent.restores.into(),
        samples: recent.samples.into(),
        logs: recent.logs.into(),
    };
    Ok((Event { seq: recent.seq, at: host::now(), change: Change::Overview(Box::new(overview)) }, events))
}
