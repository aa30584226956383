//! Passes a client's request on to another node, and recognises one that has been passed on.

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::peers::{KEY_HEADER, Peer, Peers, Port};
use crate::api::network::NetworkPeer;
use crate::model::{Error, ErrorKind, Result};

/// Carries the client's address, for the audit log and the limit on failed attempts.
const CLIENT_HEADER: &str = "torpor-client";

pub enum Sender {
    Client(NetworkPeer),
    /// A node has passed a client's request on. It is answered here, and has no right but its client's.
    Forwarder,
    /// A node asks for itself.
    Node,
}

/// Takes the nodes' own headers out, since a request may be on its way to a guest's port.
pub fn identify_sender(peers: &Peers, request: &mut Request) -> Result<Sender> {
    let (key, client) =
        (request.headers_mut().remove(KEY_HEADER), request.headers_mut().remove(CLIENT_HEADER));
    let sender = request.extensions_mut().get_mut::<NetworkPeer>();
    let sender = sender.ok_or_else(|| Error::failed("the caller is not known"))?;
    match key {
        None => Ok(Sender::Client(sender.clone())),
        Some(key) if peers.is_key(&key) => {
            sender.admit();
            let Some(client) = client else { return Ok(Sender::Node) };
            sender.address =
                client.to_str().ok().and_then(|client| client.parse().ok()).unwrap_or(sender.address);
            Ok(Sender::Forwarder)
        }
        Some(_) => Err(Error::new(ErrorKind::Unauthenticated, "that is not the key of this cluster's nodes")),
    }
}

/// A client's request without its body. It can be sent to any number of nodes.
#[derive(Clone)]
pub struct Head {
    pub parts: Parts,
    pub port: Port,
    /// The path and the query.
    pub target: String,
    client: NetworkPeer,
}

impl Head {
    pub fn of(request: Request, port: Port, client: &NetworkPeer) -> (Self, Body) {
        let (parts, body) = request.into_parts();
        let target = parts.uri.path_and_query().map_or("/".into(), ToString::to_string);
        (Self { parts, port, target, client: client.clone() }, body)
    }

    /// For a body other than the one that the client sent.
    pub fn forget_length(&mut self) {
        self.parts.headers.remove(header::CONTENT_LENGTH);
    }

    pub fn request_to(&self, peers: &Peers, peer: &Peer) -> Result<reqwest::RequestBuilder> {
        let request = peers.request(peer, self.port, self.parts.method.clone(), &self.target)?;
        Ok(request
            .headers(end_to_end(self.parts.headers.clone()))
            .header(CLIENT_HEADER, self.client.address.to_string()))
    }

    /// Streams both bodies, and joins the two connections if the node upgrades its own.
    pub async fn send(&self, peers: &Peers, peer: &Peer, body: Body) -> Result<Response> {
        let mut request = self.request_to(peers, peer)?;
        if !body.is_end_stream() {
            request = request.body(reqwest::Body::wrap_stream(body.into_data_stream()));
        }
        let answer = request.send().await.map_err(|error| peers.explain(peer, &error))?;
        let from_client = self.parts.extensions.get::<OnUpgrade>().cloned();
        let Some(from_client) = from_client.filter(|_| answer.status() == StatusCode::SWITCHING_PROTOCOLS)
        else {
            return Ok(pass_on(answer));
        };
        let mut response = Response::new(Body::empty());
        *response.status_mut() = answer.status();
        *response.headers_mut() = answer.headers().clone();
        tokio::spawn(async move {
            let (Ok(client), Ok(mut node)) = tokio::join!(from_client, answer.upgrade()) else { return };
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut node).await;
        });
        Ok(response)
    }

    pub async fn answer_here(self, body: Body, next: Next) -> Response {
        next.run(Request::from_parts(self.parts, body)).await
    }

    /// Without a node, this one answers, which is how a client hears that there is no such VM.
    pub async fn deliver(self, peers: &Peers, to: Option<&Peer>, body: Body, next: Next) -> Result<Response> {
        match to.filter(|peer| !peers.is_own(peer)) {
            Some(peer) => self.send(peers, peer, body).await,
            None => Ok(self.answer_here(body, next).await),
        }
    }
}

/// A node's answer, as the client gets it.
pub fn pass_on(answer: reqwest::Response) -> Response {
    let (mut parts, body) = axum::http::Response::from(answer).into_parts();
    parts.headers = end_to_end(parts.headers);
    Response::from_parts(parts, Body::new(body))
}

/// Without the headers that speak of one connection, unless they upgrade it.
fn end_to_end(mut headers: HeaderMap) -> HeaderMap {
    if !headers.contains_key(header::UPGRADE) {
        headers.remove(header::CONNECTION);
    }
    for name in ["keep-alive", "transfer-encoding", "expect"] {
        headers.remove(name);
    }
    headers
}
