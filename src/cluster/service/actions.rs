//! Lets a client that waits for an action, or for its output, follow the action to another node.

use std::sync::Arc;

use axum::body::{Body, BodyDataStream};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};

use super::context::Service;
use super::forward::Head;
use super::peers::Peer;
use super::questions::Subject;
use crate::model::{ActionId, Result};

struct Follower {
    service: Service,
    subject: Subject,
    head: Head,
    next: Next,
    /// The node that was asked last.
    peer: Option<Arc<Peer>>,
}

/// The request only reads, so it can be sent again.
pub async fn follow(service: &Service, id: ActionId, head: Head, next: Next) -> Result<Response> {
    let mut follower =
        Follower { service: service.clone(), subject: Subject::Action(id), head, next, peer: None };
    follower.find_new_node().await?;
    let mut answer = follower.ask().await?;
    while answer.status() == StatusCode::NOT_FOUND && follower.find_new_node().await? {
        answer = follower.ask().await?;
    }
    if !answer.status().is_success() || !follower.head.parts.uri.path().ends_with("/output") {
        return Ok(answer);
    }
    Ok(answer.map(|body| Body::from_stream(stream::once(follower.output(body.into_data_stream())).flatten())))
}

impl Follower {
    /// Returns whether the action is on another node than the one that was asked last.
    async fn find_new_node(&mut self) -> Result<bool> {
        let Some(location) = self.service.locator.locate(&self.subject).await? else { return Ok(false) };
        let former = self.peer.replace(location.peer.clone());
        Ok(former.is_none_or(|former| former.name() != location.peer.name()))
    }

    async fn ask(&mut self) -> Result<Response> {
        self.head
            .clone()
            .deliver(&self.service.peers, self.peer.as_deref(), Body::empty(), self.next.clone())
            .await
    }

    /// An action moves only before it has printed anything, and its stream then breaks.
    async fn output(
        mut self,
        mut pieces: BodyDataStream,
    ) -> BoxStream<'static, Result<bytes::Bytes, axum::Error>> {
        loop {
            let first = pieces.next().await;
            if matches!(first, Some(Err(_)))
                && self.find_new_node().await == Ok(true)
                && let Ok(answer) = self.ask().await
                && answer.status().is_success()
            {
                pieces = answer.into_body().into_data_stream();
            } else {
                return stream::iter(first).chain(pieces).boxed();
            }
        }
    }
}
