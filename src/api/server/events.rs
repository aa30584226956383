//! The event stream: one JSON object a line, for as long as the client listens.

use std::sync::Arc;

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
use super::scoped_events::ScopedEvents;
use crate::fleet::Subscription;
use crate::host;
use crate::model::{Caller, Change, Error, Event, Notice, Overview, Result};

pub const MEDIA_TYPE: &str = "application/x-ndjson";
/// How many ended actions an overview holds.
const RECENT_ACTIONS: u32 = 200;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Options {
    overview: Option<bool>,
}

pub async fn stream(State(api): State<Services>, caller: Caller, Query(options): Query<Options>) -> Response {
    let with_overviews = options.overview.unwrap_or(true);
    let (recent, subscription) = api.fleet.bus.subscribe_with_history();
    let subscription = if with_overviews { None } else { Some(subscription) };
    let scope = if caller.sees_everything() {
        None
    } else {
        Some(ScopedEvents::open(api.fleet.clone(), caller.clone()))
    };
    let closing = api.closing.clone().cancelled_owned();
    let feed = Feed { api, caller, subscription, with_overviews, last_seq: recent.seq, scope };
    let lines = stream::try_unfold(feed, async |mut feed| {
        Ok::<_, Error>(feed.next_line().await?.map(|line| (line, feed)))
    });
    ([(header::CONTENT_TYPE, MEDIA_TYPE)], Body::from_stream(lines.take_until(closing))).into_response()
}

struct Feed {
    api: Services,
    caller: Caller,
    /// This is `None` when an overview must be sent next.
    subscription: Option<Subscription>,
    with_overviews: bool,
    /// The number of the last event that was received or missed.
    last_seq: u64,
    scope: Option<ScopedEvents>,
}

impl Feed {
    async fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        while let Some(event) = self.next_event().await? {
            let event = match &mut self.scope {
                Some(scope) => match scope.pass(&event) {
                    Some(fitted) => Arc::new(fitted),
                    None => continue,
                },
                None => event,
            };
            let mut line = serde_json::to_vec(&*self.with_exact_actions(event))?;
            line.push(b'\n');
            return Ok(Some(line));
        }
        Ok(None)
    }

    /// Events hold actions as anyone may see them. A decider gets what `GET /v1/actions` would give them.
    fn with_exact_actions(&self, event: Arc<Event>) -> Arc<Event> {
        if !matches!(event.change, Change::Action(_) | Change::Overview(_)) {
            return event;
        }
        let reveal = |action| self.api.gate.reveal(action, &self.caller);
        let mut event = Arc::unwrap_or_clone(event);
        event.change = match event.change {
            Change::Action(action) => Change::Action(Box::new(reveal(*action))),
            Change::Overview(mut overview) => {
                overview.actions = overview.actions.into_iter().map(reveal).collect();
                Change::Overview(overview)
            }
            other => other,
        };
        Arc::new(event)
    }

    async fn next_event(&mut self) -> Result<Option<Arc<Event>>> {
        while let Some(events) = &mut self.subscription {
            let event = match events.recv().await {
                Ok(event) => event,
                Err(RecvError::Lagged(missed)) => Arc::new(gap(self.last_seq, missed)),
                Err(RecvError::Closed) => return Ok(None),
            };
            self.last_seq = event.seq;
            if self.with_overviews && matches!(event.change, Change::Gap(_)) {
                self.subscription = None;
            } else {
                return Ok(Some(event));
            }
        }
        let (event, events) = overview(&self.api)?;
        self.subscription = Some(events);
        Ok(Some(Arc::new(event)))
    }
}

/// Stands for the events that a slow reader missed, and takes the number of the last of them.
fn gap(last_seq: u64, missed: u64) -> Event {
    let message = format!("{missed} events were left out, because this client read too slowly");
    Event { seq: last_seq + missed, at: host::now(), change: Change::Gap(Notice { vm_id: None, message }) }
}

/// Subscribes first, so that a change meanwhile is at worst told twice.
fn overview(api: &Services) -> Result<(Event, Subscription)> {
    let (recent, events) = api.fleet.bus.subscribe_with_history();
    let overview = Overview {
        status: api.fleet.status(),
        vms: api.fleet.vms(true).collect(),
        snapshots: api.fleet.snapshots().collect(),
        actions: api.gate.open_and_recent(RECENT_ACTIONS)?,
        restores: recent.restores.into(),
        samples: recent.samples.into(),
        logs: recent.logs.into(),
    };
    Ok((Event { seq: recent.seq, at: host::now(), change: Change::Overview(Box::new(overview)) }, events))
}
