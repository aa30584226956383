//! Reads requests and writes failures, so that every refusal has the same JSON form.

use std::io;
use std::time::Duration;

use axum::Json;
use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, RawPathParams, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use hyper::upgrade::OnUpgrade;
use serde::de::DeserializeOwned;

use super::guard::Revoked;
use crate::api::{LARGEST_ACTION_BODY, LARGEST_BODY};
use crate::gate::Actor;
use crate::model::units::Size;
use crate::model::{ActionId, Caller, Error, ErrorKind, Result, VmRef, text};

/// It allows for the largest body on a slow link.
const BODY_PATIENCE: Duration = Duration::from_secs(600);
/// How long an upload may send nothing.
pub const STALL_PATIENCE: Duration = Duration::from_secs(120);

pub type Reply<T> = Result<Json<T>>;

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self.kind {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            ErrorKind::Throttled => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::Exhausted => StatusCode::INSUFFICIENT_STORAGE,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Damaged | ErrorKind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let header = match self.kind {
            ErrorKind::Unauthenticated => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            ErrorKind::Throttled => Some([(header::RETRY_AFTER, "1")]),
            _ => None,
        };
        let body = Json(serde_json::json!({ "error": self }));
        // The guard finds the error among the extensions, to audit it.
        (status, header, axum::Extension(self), body).into_response()
    }
}

/// A JSON body. An empty one reads as `{}`.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        json(request.into_body()).await.map(Self)
    }
}

/// The body of a request for an action, which may carry a file.
pub struct LargeBody<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for LargeBody<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let bytes = bytes(request.into_body(), LARGEST_ACTION_BODY).await?;
        tokio::task::block_in_place(|| parse(&bytes)).map(Self)
    }
}

pub async fn json<T: DeserializeOwned>(body: axum::body::Body) -> Result<T> {
    parse(&bytes(body, LARGEST_BODY).await?)
}

pub async fn bytes(body: axum::body::Body, limit: usize) -> Result<Bytes> {
    let too_large =
        || Error::invalid(format!("the request is cut off, or larger than {}", Size(limit as u64)));
    // A large one is refused unread. A small one is read first, so that its sender gets to hear the refusal.
    if body.size_hint().lower() > LARGEST_ACTION_BODY as u64 {
        return Err(too_large());
    }
    let read = tokio::time::timeout(BODY_PATIENCE, axum::body::to_bytes(body, limit)).await;
    read.map_err(|_| Error::invalid("the request's body took too long to arrive"))?.map_err(|_| too_large())
}

/// Streams a body of any size. If its sender stalls, the stream fails with the kind `TimedOut`.
pub fn upload_pieces(body: axum::body::Body) -> impl Stream<Item = io::Result<Bytes>> {
    let pieces = stream::try_unfold(body.into_data_stream(), async |mut body| {
        let next = tokio::time::timeout(STALL_PATIENCE, body.next()).await?;
        Ok(next.transpose().map_err(io::Error::other)?.map(|piece| (piece, body)))
    });
    pieces.fuse()
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let json = text::decode(bytes).map_err(malformed)?;
    let json = json.trim_ascii();
    serde_json::from_str(if json.is_empty() { "{}" } else { json }).map_err(malformed)
}

/// Whom the guard let through, and from where.
impl<S: Send + Sync> FromRequestParts<S> for Actor {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().ok_or_else(|| Error::failed("this route does not know its caller"))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        Ok(Actor::from_request_parts(parts, state).await?.caller)
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        axum::extract::Query::try_from_uri(&parts.uri).map(|query| Self(query.0)).map_err(malformed)
    }
}

/// Takes over the connection of a request, which must have asked for an upgrade to `protocol`.
pub fn take_upgrade(parts: &mut Parts, protocol: &str) -> Result<(OnUpgrade, Revoked)> {
    let is_asked_for = parts.headers.get(header::UPGRADE).is_some_and(|asked| asked == protocol);
    let revoked = parts.extensions.remove().unwrap_or_default();
    match parts.extensions.remove() {
        Some(upgrade) if is_asked_for => Ok((upgrade, revoked)),
        _ => Err(Error::invalid(format!("this route needs the header Upgrade: {protocol}"))),
    }
}

pub fn malformed(error: impl ToString) -> Error {
    Error::invalid(format!("the request is malformed: {}", text::shorten(&error.to_string(), 400)))
}

async fn segment(parts: &mut Parts, name: &str) -> Result<String> {
    let segments = RawPathParams::from_request_parts(parts, &()).await.map_err(malformed)?;
    Ok(segments.iter().find(|(key, _)| *key == name).map_or("", |(_, value)| value).to_owned())
}

/// The route's `{vm}`: an id, a name, or `NAMESPACE%2FNAME`.
impl<S: Send + Sync> FromRequestParts<S> for VmRef {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        vm(parts).await
    }
}

pub async fn vm(parts: &mut Parts) -> Result<VmRef> {
    // The guard leaves the VM here if the path has only the beginning of its id.
    if let Some(expanded) = parts.extensions.get::<VmRef>() {
        return Ok(expanded.clone());
    }
    segment(parts, "vm").await?.parse()
}

impl<S: Send + Sync> FromRequestParts<S> for ActionId {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        action(parts).await
    }
}

pub async fn action(parts: &mut Parts) -> Result<ActionId> {
    let id = segment(parts, "action").await?;
    ActionId::parse(&id).ok_or_else(|| {
        Error::not_found(format!("there is no action {}", text::quote(&id))).hint("torpor actions")
    })
}

/// The route's `{command}`.
pub struct CommandId(pub u64);

impl<S: Send + Sync> FromRequestParts<S> for CommandId {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        segment(parts, "command").await?.parse().map(Self).map_err(malformed)
    }
}
