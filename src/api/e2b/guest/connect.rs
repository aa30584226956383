//! The Connect protocol, with JSON, as far as E2B's clients use it.
//!
//! A unary call is a plain JSON request and answer. In a stream, each message has a byte of flags and a
//! big-endian length before it, and a last message says how the stream ended.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::{BufMut, Bytes, BytesMut};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use tokio_util::io::StreamReader;

use crate::api::LARGEST_BODY;
use crate::api::e2b::auth;
use crate::api::e2b::failure::{Answer, Failure};

const STREAM_MEDIA_TYPE: &str = "application/connect+json";
const END_OF_STREAM: u8 = 2;
/// The flags and the length.
const PREFIX_BYTES: usize = 5;
const USUAL_KEEPALIVE_SECONDS: u64 = 90;
const FIRST_MESSAGE_PATIENCE: Duration = Duration::from_secs(60);

fn error_of(failure: &Failure) -> Value {
    let code = match failure.status {
        StatusCode::BAD_REQUEST => "invalid_argument",
        StatusCode::UNAUTHORIZED => "unauthenticated",
        StatusCode::FORBIDDEN => "permission_denied",
        StatusCode::NOT_FOUND => "not_found",
        StatusCode::CONFLICT => "already_exists",
        StatusCode::PRECONDITION_FAILED => "failed_precondition",
        StatusCode::TOO_MANY_REQUESTS | StatusCode::INSUFFICIENT_STORAGE => "resource_exhausted",
        StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE => "unavailable",
        StatusCode::GATEWAY_TIMEOUT => "deadline_exceeded",
        _ => "internal",
    };
    json!({ "code": code, "message": failure.message })
}

/// Gives a failure the code that Connect has for its status. A stream's client finds it in the stream's end.
pub async fn reword_failure(headers: HeaderMap, response: Response) -> Response {
    let Some(failure) = response.extensions().get::<Failure>() else { return response };
    let is_stream =
        auth::header(&headers, "content-type").is_some_and(|kind| kind.starts_with(STREAM_MEDIA_TYPE));
    // A caller that is turned away gets a plain status, which proxies and logs understand.
    let is_turned_away = matches!(failure.status.as_u16(), 401 | 403 | 429);
    if is_stream && !is_turned_away {
        return ([(header::CONTENT_TYPE, STREAM_MEDIA_TYPE)], end(Some(failure))).into_response();
    }
    (failure.status, Json(error_of(failure))).into_response()
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    let mut envelope = BytesMut::with_capacity(PREFIX_BYTES + json.len());
    envelope.put_u8(flags);
    envelope.put_u32(json.len() as u32);
    envelope.put_slice(json.as_bytes());
    envelope.freeze()
}

fn end(failure: Option<&Failure>) -> Bytes {
    envelope(END_OF_STREAM, &failure.map_or(json!({}), |failure| json!({ "error": error_of(failure) })))
}

/// The messages of a request that is a stream.
pub fn messages<T: DeserializeOwned>(body: Body) -> impl Stream<Item = Answer<T>> + Unpin {
    let codec = LengthDelimitedCodec::builder()
        .length_field_offset(1)
        .length_adjustment(PREFIX_BYTES as isize)
        .num_skip(0)
        .max_frame_length(LARGEST_BODY)
        .new_codec();
    let reader = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    FramedRead::new(reader, codec).map(|envelope| {
        let envelope = envelope.map_err(Failure::malformed)?;
        if envelope[0] != 0 {
            return Err(Failure::invalid("a message must be uncompressed JSON"));
        }
        serde_json::from_slice(&envelope[PREFIX_BYTES..]).map_err(Failure::malformed)
    })
}

/// The one message of a call whose answer is a stream.
pub async fn only_message<T: DeserializeOwned>(body: Body) -> Answer<T> {
    let first = tokio::time::timeout(FIRST_MESSAGE_PATIENCE, messages(body).next()).await;
    first.ok().flatten().unwrap_or_else(|| Err(Failure::invalid("the request has no message")))
}

/// How long a stream may last, and how long it may be silent.
pub struct Timing {
    pub limit: Option<Duration>,
    began: Instant,
    keepalive: Duration,
}

impl Timing {
    pub fn of(headers: &HeaderMap) -> Self {
        let number = |name| auth::header(headers, name).and_then(|value| value.parse::<u64>().ok());
        let seconds = number("keepalive-ping-interval").unwrap_or(USUAL_KEEPALIVE_SECONDS);
        Self {
            limit: number("connect-timeout-ms").filter(|ms| *ms > 0).map(Duration::from_millis),
            began: Instant::now(),
            keepalive: Duration::from_secs(seconds.clamp(1, USUAL_KEEPALIVE_SECONDS)),
        }
    }

    async fn deadline(&self) {
        match self.limit.and_then(|limit| self.began.checked_add(limit)) {
            Some(deadline) => tokio::time::sleep_until(deadline).await,
            None => std::future::pending().await,
        }
    }

    /// The next message of `source`, or `keepalive` if it is silent for too long.
    async fn next(
        &self,
        source: &mut (impl Stream<Item = Answer<Value>> + Unpin),
        keepalive: &Value,
    ) -> Option<Answer<Value>> {
        tokio::select! {
            biased;
            () = self.deadline() => Some(Err(Failure::new(StatusCode::GATEWAY_TIMEOUT, "the call's time-out has passed"))),
            message = source.next() => message,
            () = tokio::time::sleep(self.keepalive) => Some(Ok(keepalive.clone())),
        }
    }

    /// Answers with the messages of `source`, up to its end or its first failure.
    pub fn stream(
        self,
        source: impl Stream<Item = Answer<Value>> + Send + 'static,
        keepalive: Value,
    ) -> Response {
        let envelopes = stream::unfold(Some((self, Box::pin(source), keepalive)), async |open| {
            let (timing, mut source, keepalive) = open?;
            Some(match timing.next(&mut source, &keepalive).await {
                Some(Ok(message)) => (envelope(0, &message), Some((timing, source, keepalive))),
                Some(Err(failure)) => (end(Some(&failure)), None),
                None => (end(None), None),
            })
        });
        let body = Body::from_stream(envelopes.map(Ok::<_, Infallible>));
        ([(header::CONTENT_TYPE, STREAM_MEDIA_TYPE)], body).into_response()
    }
}

/// The answer to a call whose request was a stream.
pub fn empty_stream_answer() -> Response {
    ([(header::CONTENT_TYPE, STREAM_MEDIA_TYPE)], [envelope(0, &json!({})), end(None)].concat())
        .into_response()
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;

    fn read(bytes: &[u8], piece: usize) -> Vec<Answer<Value>> {
        let pieces = Vec::from_iter(bytes.chunks(piece).map(|piece| Ok::<_, Infallible>(piece.to_vec())));
        messages(Body::from_stream(stream::iter(pieces))).take(100).collect().now_or_never().unwrap()
    }

    #[test]
    fn a_message_that_claims_to_be_huge_is_refused_unread() {
        assert!(read(&[0, 255, 255, 255, 255], 5)[0].is_err());
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn messages_are_the_same_however_their_bytes_arrive(texts in prop::collection::vec(".{0,20}", 0..5), piece in 1..20usize) {
            let sent = Vec::from_iter(texts.iter().map(|text| json!({ "text": text })));
            let bytes = Vec::from_iter(sent.iter().flat_map(|message| envelope(0, message)));
            prop_assert_eq!(Vec::from_iter(read(&bytes, piece).into_iter().map(Result::unwrap)), sent);
        }

        #[test]
        fn bytes_that_hold_no_json_give_only_failures(bytes in prop::collection::vec(0..4u8, 1..30), piece in 1..8usize) {
            let read = read(&bytes, piece);
            prop_assert!(!read.is_empty() && read.iter().all(Result::is_err));
        }
    }
}
