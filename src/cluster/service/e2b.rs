//! Decides where a client's request to E2B's API goes.

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::context::Service;
use super::creation::{self, NewVm};
use super::forward::Head;
use super::gather::gather;
use super::lists;
use super::peers::Port;
use super::questions::{Question, Subject};
use crate::api::LARGEST_BODY;
use crate::api::access::Holder;
use crate::api::e2b::{Lookup, Paging, Position, Positions, Route};
use crate::api::network::NetworkPeer;
use crate::api::server::read_body;
use crate::model::Result;

const POSITIONS_HEADER: &str = "torpor-positions";

pub async fn route(
    service: &Service,
    lookup: &Lookup,
    client: &NetworkPeer,
    request: Request,
    next: Next,
) -> Result<Response> {
    let peers = &service.peers;
    let route = lookup.route(&request, client);
    let (head, body) = Head::of(request, Port::E2b, client);
    let peer = match route {
        Route::Anywhere => None,
        Route::Sandbox(id) => {
            client.admit();
            service.locator.locate(&Subject::Vm(id.to_string())).await?.map(|location| location.peer)
        }
        Route::Search(wanted) => {
            let found = peers.highest::<u64>(&Question::Search(wanted)).await;
            found.map(|(peer, _)| peer).inspect(|_| client.admit())
        }
        Route::Create(holder) => {
            client.admit();
            return create(service, lookup, &holder, head, body, next).await;
        }
        Route::Everywhere => {
            client.admit();
            return lists::merged(peers, &head, lists::total).await;
        }
        Route::Pages => {
            client.admit();
            return page(service, &head).await;
        }
    };
    head.deliver(peers, peer.as_deref(), body, next).await
}

async fn create(
    service: &Service,
    lookup: &Lookup,
    holder: &Holder,
    head: Head,
    body: Body,
    next: Next,
) -> Result<Response> {
    let body = read_body(body, LARGEST_BODY).await?;
    let Some(wish) = lookup.creation(holder, &head.parts.headers, &body) else {
        return Ok(head.answer_here(body.into(), next).await);
    };
    for tie in wish.ties {
        if let Some((peer, _)) = service.peers.highest::<u64>(&Question::Search(tie)).await {
            return head.deliver(&service.peers, Some(&peer), body.into(), next).await;
        }
    }
    service.services.access.count_request(&holder.caller)?;
    creation::create(
        service,
        head,
        body,
        NewVm { namespace: wish.namespace, name: None, memory_bytes: wish.memory_bytes },
    )
    .await
}

/// Tells the node that asked for a page where its items stand.
pub fn with_positions(mut response: Response) -> Response {
    let json =
        response.extensions().get::<Positions>().and_then(|positions| serde_json::to_string(positions).ok());
    if let Some(value) = json.and_then(|json| HeaderValue::try_from(json).ok()) {
        response.headers_mut().insert(POSITIONS_HEADER, value);
    }
    response
}

/// The cluster's next page is among the nodes' next pages.
async fn page(service: &Service, head: &Head) -> Result<Response> {
    let gathered = match gather(&service.peers, head).await? {
        Ok(gathered) => gathered,
        Err(refusal) => return Ok(*refusal),
    };
    let (mut items, mut has_more) = (Vec::<(Position, Value)>::new(), false);
    for answer in &gathered.answers {
        let header = answer.headers.get(POSITIONS_HEADER).map_or(&[][..], HeaderValue::as_bytes);
        let positions: Positions = serde_json::from_slice(header)?;
        has_more |= positions.has_more;
        items.extend(positions.of_items.into_iter().zip(answer.read::<Vec<Value>>()?));
    }
    items.sort_by(|(a, _), (b, _)| a.cmp(b));
    items.dedup_by(|(a, _), (b, _)| a == b);
    let page = Paging::of(&head.parts.uri).and_then(|paging| paging.page(items, has_more, Value::clone));
    Ok(gathered.respond(page.into_response()))
}
