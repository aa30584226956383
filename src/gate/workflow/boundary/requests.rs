//! A held HTTP request, from its arrival to the server's reply.
//!
//! It is sent only after the step `Launch` has been committed, and an action accepts that step once.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::Response;
use hyper::body::Frame;

use super::admission::{self, Asked};
use super::driver::voiding;
use crate::fleet::review::{Delivery, HeldClient, HeldRequest};
use crate::gate::policy::Verdict;
use crate::gate::records::{End, Outcome, Record, Step};
use crate::gate::subject::{ExactRequest, Work};
use crate::gate::workflow::driver::conclude;
use crate::gate::workflow::run::is_asked_to_stop;
use crate::gate::workflow::services::Services;
use crate::gate::workflow::waiting_rooms::Room;
use crate::host;
use crate::model::*;

/// A reply that ends within this size and this time is kept in the record, and given to every client that waits.
const LONGEST_KEPT_REPLY: usize = 64 << 10;
const REPLY_PATIENCE: Duration = Duration::from_secs(2);

pub async fn hold(
    services: &Arc<Services>,
    vm: &VmId,
    HeldRequest { shown, body, rating, turn }: HeldRequest,
    client: &dyn HeldClient,
) -> Result<Response<Body>> {
    let asked = Asked {
        work: Work::Request(ExactRequest::new(shown)),
        body: Some(body),
        verdict: Verdict::given(rating.risk, rating.reason, rating.approvers),
        compensate: rating.compensate,
    };
    let admitted =
        services.rate_limit.check(&services.fleet, vm).and_then(|()| admission::admit(services, vm, asked));
    let id = admitted
        .map_err(|error| error.context("cannot hold the request for approval").safe("nothing was sent"))?;
    drop(turn);

    let seat = services.waiting_rooms.take_seat(&id);
    admission::wait_for_decision(services, &id, &seat).await?;
    if let Some((record, delivery)) = launch(services, &id, &seat.room, client).await? {
        // The end is recorded even if the client goes away meanwhile.
        return host::finish(send(services.clone(), record, seat.room.clone(), delivery)).await;
    }
    let action = services.ledger.wait_for(&id, |record| record.action.state.has_ended()).await?.action;
    match (seat.room.reply.get(), action.http_status) {
        (Some(reply), _) => Ok(reply.clone().map(Body::from)),
        (None, Some(status)) => Err(Error::conflict(format!(
            "{id} was sent once, for another copy of this request, and the server answered {status}"
        ))),
        (None, None) => Err(admission::refusal(&action)),
    }
}

/// Commits the launch if this client is the one to send the request.
async fn launch(
    services: &Services,
    id: &ActionId,
    room: &Room,
    client: &dyn HeldClient,
) -> Result<Option<(Record, Delivery)>> {
    let _turn = room.turn.lock().await;
    let record = services.ledger.record(id)?;
    let (Some(job), 0) = (&record.job, record.launches) else { return Ok(None) };
    if !client.is_present().await {
        return Err(Error::unavailable("the client has gone"));
    }
    // The stored body is the one that was approved, and it is checked against its digest.
    let prepared = async {
        services.fleet.mirror_actions(&record.action.vm_id).await?;
        client.prepare(services.input_of(&record, job)?.unwrap_or_default()).await
    };
    let prepared = prepared.await;
    let epoch = services.fleet.check_can_act(&record.action.vm_id)?;
    let (step, delivery) = match (voiding(services, &record), prepared) {
        (Some(voiding), _) => (voiding, None),
        (None, Err(error)) => (Step::Abandoned(services.explain(&record, "it was not sent", &error)), None),
        (None, Ok(delivery)) => (Step::Launch { epoch, snapshot: None }, Some(delivery)),
    };
    match services.ledger.apply(id, step) {
        Ok(record) if record.launch.is_some() => Ok(delivery.map(|delivery| (record, delivery))),
        Ok(_) => Ok(None),
        // It was cancelled meanwhile.
        Err(error) if error.kind == ErrorKind::Conflict => Ok(None),
        Err(error) => Err(error.safe("nothing was sent")),
    }
}

async fn send(
    services: Arc<Services>,
    record: Record,
    room: Arc<Room>,
    delivery: Delivery,
) -> Result<Response<Body>> {
    let id = &record.action.id;
    let answered = tokio::select! {
        biased;
        answered = delivery => answered,
        _ = services.ledger.wait_for(id, is_asked_to_stop) => Err(Error::unavailable("it was cancelled before the server answered")),
    };
    let (head, body) = match answered {
        Ok(response) => response.into_parts(),
        Err(error) => {
            let detail =
                services.explain(&record, "it may have reached the server, and is not sent again", &error);
            conclude(&services, id, Outcome { detail: Some(detail), ..Outcome::default() }).await;
            return Err(error.safe(format!("{id} is not sent again")));
        }
    };
    let start = read_start(body).await;
    let stdout = record.redactor(services.redactor()).text(&String::from_utf8_lossy(&start.data));
    if start.is_whole && !head.status.is_informational() {
        let _ = room.reply.set(Response::from_parts(head.clone(), start.data));
    }
    conclude(
        &services,
        id,
        Outcome { end: End::Answered(head.status.as_u16()), stdout, ..Outcome::default() },
    )
    .await;
    Ok(Response::from_parts(head, start.body))
}

/// The start of a reply's body.
struct Start {
    data: Bytes,
    is_whole: bool,
    /// The body again from its first byte.
    body: Body,
}

async fn read_start(mut body: Body) -> Start {
    let mut frames = Vec::new();
    let mut data = Vec::new();
    let read_to_end = async {
        while let Some(frame) = body.frame().await {
            let piece = frame.as_ref().ok().and_then(Frame::data_ref).cloned();
            frames.push(frame);
            let Some(piece) = piece else { return false };
            data.extend(piece);
            if data.len() > LONGEST_KEPT_REPLY {
                return false;
            }
        }
        true
    };
    let is_whole = tokio::time::timeout(REPLY_PATIENCE, read_to_end).await.unwrap_or(false);
    data.truncate(LONGEST_KEPT_REPLY);
    let data = Bytes::from(data);
    let body = if is_whole {
        Body::from(data.clone())
    } else {
        Body::new(StreamBody::new(stream::iter(frames).chain(BodyStream::new(body))))
    };
    Start { data, is_whole, body }
}
