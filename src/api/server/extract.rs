//! Reads requests and writes failures, so that every refusal has the same JSON form.

use axum::Json;
use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, FromRequest, FromRequestParts, RawPathParams, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::serve::IncomingStream;
use serde::de::DeserializeOwned;
use tokio::net::UnixListener;

use crate::host::facts;
use crate::model::units::Size;
use crate::model::{ActionId, Caller, Error, ErrorKind, Result, VmRef, text};

const LARGEST_BODY: usize = 2 << 20;

pub type Reply<T> = Result<Json<T>>;

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self.kind {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::Exhausted => StatusCode::INSUFFICIENT_STORAGE,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Damaged | ErrorKind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(serde_json::json!({ "error": self }))).into_response()
    }
}

/// Who is at the other end of the socket, by the kernel's word.
#[derive(Debug, Clone, Copy)]
pub struct Peer {
    uid: Option<u32>,
}

impl Connected<IncomingStream<'_, UnixListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        Self { uid: stream.io().peer_cred().ok().map(|it| it.uid()) }
    }
}

impl Peer {
    pub fn of(parts: &Parts) -> Self {
        parts.extensions.get::<ConnectInfo<Self>>().map_or(Self { uid: None }, |it| it.0)
    }

    pub fn name(self) -> String {
        self.uid.map_or("an unknown user".into(), facts::user_name)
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

pub async fn json<T: DeserializeOwned>(body: axum::body::Body) -> Result<T> {
    let bytes = axum::body::to_bytes(body, LARGEST_BODY).await.map_err(|_| {
        Error::invalid(format!("the request is cut off, or larger than {}", Size(LARGEST_BODY as u64)))
    })?;
    let json = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).trim_ascii();
    serde_json::from_slice(if json.is_empty() { b"{}" } else { json }).map_err(malformed)
}

/// Whom the guard let through.
impl<S: Send + Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().ok_or_else(|| Error::failed("this route does not know its caller"))
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        axum::extract::Query::try_from_uri(&parts.uri).map(|query| Self(query.0)).map_err(malformed)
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
