//! Sends one request to every node, and collects the answers.

use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::Value;

use super::forward::{Head, pass_on};
use super::peers::{Peer, Peers};
use crate::api::WARNING_HEADER;
use crate::model::{Context, Result};

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Answer {
    pub peer: Arc<Peer>,
    pub headers: HeaderMap,
    body: Bytes,
}

impl Answer {
    pub fn read<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        serde_json::from_slice(&self.body)
            .with_context(|| format!("the answer of the node {}", self.peer.name()))
    }
}

pub struct Gathered {
    /// This node's comes first.
    pub answers: Vec<Answer>,
    pub silent: Vec<String>,
}

/// What a client is told of the nodes that an answer leaves out.
pub fn warning_about(silent: &[String]) -> Option<String> {
    match silent {
        [] => None,
        [node] => Some(format!("the node {node} does not answer, so what it has is left out")),
        nodes => Some(format!("the nodes {} do not answer, so what they have is left out", nodes.join(", "))),
    }
}

impl Gathered {
    pub fn respond(&self, merged: impl IntoResponse) -> Response {
        let mut response = merged.into_response();
        let of_a_node = self.answers.iter().find_map(|answer| answer.headers.get(WARNING_HEADER).cloned());
        let warning = warning_about(&self.silent).and_then(|warning| HeaderValue::try_from(warning).ok());
        if let Some(warning) = warning.or(of_a_node) {
            response.headers_mut().insert(WARNING_HEADER, warning);
        }
        response
    }
}

/// A request that this node refuses is refused as a whole, with that answer.
pub async fn gather(peers: &Peers, head: &Head) -> Result<Result<Gathered, Box<Response>>> {
    let fetch = |peer: Arc<Peer>| async move {
        let answer = head.request_to(peers, &peer)?.timeout(PATIENCE).send().await;
        let answer = answer.map_err(|error| peers.explain(&peer, &error))?;
        if !answer.status().is_success() {
            return Ok(Err(Box::new(pass_on(answer))));
        }
        let headers = answer.headers().clone();
        let body = answer.bytes().await.map_err(|error| peers.explain(&peer, &error))?;
        Ok(Ok(Answer { peer, headers, body }))
    };
    let (down, up): (Vec<_>, Vec<_>) = peers.all().into_iter().partition(|peer| peer.is_down());
    let outcomes: Vec<Result<_>> = join_all(up.iter().cloned().map(fetch)).await;
    let (mut answers, mut silent) = (Vec::new(), down);
    for (peer, outcome) in up.into_iter().zip(outcomes) {
        match outcome {
            Ok(Ok(answer)) => answers.push(answer),
            Ok(Err(refusal)) if peers.is_own(&peer) => return Ok(Err(refusal)),
            Err(error) if peers.is_own(&peer) => return Err(error),
            _ => silent.push(peer),
        }
    }
    let silent =
        silent.iter().filter(|peer| !peer.member.is_drained).map(|peer| peer.name().into()).collect();
    Ok(Ok(Gathered { answers, silent }))
}

/// Adds up two nodes' figures: numbers are summed, arrays joined, and of any other two values the first stands.
pub fn add(total: &mut Value, part: Value) {
    match (total, part) {
        (total @ Value::Null, part) => *total = part,
        (Value::Number(total), Value::Number(part)) => {
            let whole = total.as_u64().zip(part.as_u64()).map(|(a, b)| a.saturating_add(b).into());
            let sum = whole.or_else(|| serde_json::Number::from_f64(total.as_f64()? + part.as_f64()?));
            *total = sum.unwrap_or(part);
        }
        (Value::Array(total), Value::Array(part)) => total.extend(part),
        (Value::Object(total), Value::Object(part)) => {
            for (key, value) in part {
                add(total.entry(key).or_insert(Value::Null), value);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn figures_add_up_and_words_do_not() {
        let mut total = json!({ "bytes": 1, "cost": null, "host": "a", "pool": { "cpu": 0.5 }, "vms": [1] });
        add(&mut total, json!({ "bytes": 2, "cost": 1.5, "host": "b", "pool": { "cpu": 1 }, "vms": [2] }));
        assert_eq!(
            total,
            json!({ "bytes": 3, "cost": 1.5, "host": "a", "pool": { "cpu": 1.5 }, "vms": [1, 2] })
        );
    }
}
