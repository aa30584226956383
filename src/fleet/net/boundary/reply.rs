//! A server's reply on its way to the guest: it keeps the VM awake, and loses any key that it echoes.

use std::io::Write;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::BoxError;
use axum::body::Body;
use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use hyper::Response;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use hyper::header::{self, HeaderMap, HeaderValue};
use tokio::time::Sleep;

use super::scrub::Scrubber;
use crate::fleet::idle::Flow;
use crate::model::{Error, Result};

/// Compressed bytes are unpacked this many at a time, since each can become a thousand.
const UNPACKED_AT_ONCE: usize = 1 << 10;
/// How long the last word of a piece waits for the next piece.
const WORD_PATIENCE: Duration = Duration::from_secs(1);
/// The same where the pieces are messages, each of which the guest may have to answer before the next comes.
pub const WORD_PATIENCE_IN_MESSAGES: Duration = Duration::from_millis(25);

pub fn for_guest(response: Response<Incoming>, scrubber: Scrubber, flow: Flow) -> Result<Response<Body>> {
    let (mut head, inner) = response.into_parts();
    let mut decoder = None;
    if !scrubber.is_empty() {
        // The extensions hold the reason phrase and the spelling of headers' names.
        head.extensions.clear();
        scrub_headers(&mut head.headers, &scrubber);
        if !inner.is_end_stream() && is_gzip(&head.headers)? {
            head.headers.remove(header::CONTENT_ENCODING);
            head.headers.remove(header::CONTENT_LENGTH);
            decoder = Some(MultiGzDecoder::new(Vec::new()));
        }
    }
    let is_grpc = head
        .headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
    let patience = if is_grpc { WORD_PATIENCE_IN_MESSAGES } else { WORD_PATIENCE };
    let body =
        ReplyBody { inner, scrubber, decoder, packed: Bytes::new(), patience, pause: None, end: None, flow };
    Ok(Response::from_parts(head, Body::new(body)))
}

/// The server was asked not to compress. Fails if it did so in a way that hides a key from the scrubber.
fn is_gzip(headers: &HeaderMap) -> Result<bool> {
    let values = [header::CONTENT_ENCODING, header::TRANSFER_ENCODING].map(|name| headers.get_all(name));
    let mut codings =
        Vec::from_iter(values.iter().flatten().map(|value| value.as_bytes().to_ascii_lowercase()));
    codings.retain(|coding| coding != b"identity" && coding != b"chunked");
    match codings.as_slice() {
        [] => Ok(false),
        [coding] if coding == b"gzip" => Ok(true),
        _ => Err(Error::unavailable(
            "the reply is compressed, so it cannot be searched for the key that was sent",
        )),
    }
}

fn scrub_headers(headers: &mut HeaderMap, scrubber: &Scrubber) {
    for value in headers.values_mut() {
        let mut bytes = value.as_bytes().to_vec();
        if scrubber.scrub_whole(&mut bytes) {
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
        }
    }
}

struct ReplyBody {
    inner: Incoming,
    scrubber: Scrubber,
    decoder: Option<MultiGzDecoder<Vec<u8>>>,
    /// What the decoder has not been given yet.
    packed: Bytes,
    patience: Duration,
    /// Runs while the scrubber holds something back and the server is silent.
    pause: Option<Pin<Box<Sleep>>>,
    /// Set once the data has ended. It holds the trailers until they are passed on.
    end: Option<Option<HeaderMap>>,
    flow: Flow,
}

impl ReplyBody {
    /// Returns the data that is ready to be passed on, which may be none.
    fn poll_data(&mut self, context: &mut Context) -> Poll<Result<Bytes, BoxError>> {
        if let Some(decoder) = &mut self.decoder
            && !self.packed.is_empty()
        {
            decoder.write_all(&self.packed.split_to(self.packed.len().min(UNPACKED_AT_ONCE)))?;
            decoder.flush()?;
            return Poll::Ready(Ok(self.scrubber.push(&std::mem::take(decoder.get_mut())).into()));
        }
        let Poll::Ready(frame) = Pin::new(&mut self.inner).poll_frame(context) else {
            return self.poll_pause(context).map(Ok);
        };
        let frame = frame.transpose()?;
        self.pause = None;
        self.flow.note(true);
        let trailers = match frame.map(Frame::into_data) {
            Some(Ok(data)) if self.scrubber.is_empty() => return Poll::Ready(Ok(data)),
            Some(Ok(data)) if self.decoder.is_none() => {
                return Poll::Ready(Ok(self.scrubber.push(&data).into()));
            }
            Some(Ok(data)) => {
                self.packed = data;
                return Poll::Ready(Ok(Bytes::new()));
            }
            Some(Err(frame)) => frame.into_trailers().ok(),
            None => None,
        };
        if let Some(decoder) = &mut self.decoder {
            decoder.try_finish()?;
        }
        self.end = Some(trailers);
        Poll::Ready(Ok(self.scrubber.flush().into()))
    }

    fn poll_pause(&mut self, context: &mut Context) -> Poll<Bytes> {
        if self.scrubber.is_drained() {
            return Poll::Pending;
        }
        let pause = self.pause.get_or_insert_with(|| Box::pin(tokio::time::sleep(self.patience)));
        ready!(pause.as_mut().poll(context));
        Poll::Ready(self.scrubber.flush().into())
    }
}

impl hyper::body::Body for ReplyBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let body = self.get_mut();
        while body.end.is_none() {
            let data = ready!(body.poll_data(context))?;
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        let Some(mut trailers) = body.end.replace(None).flatten() else { return Poll::Ready(None) };
        scrub_headers(&mut trailers, &body.scrubber);
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
            && self.scrubber.is_drained()
            && self.packed.is_empty()
            && self.end.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        if self.scrubber.is_empty() { self.inner.size_hint() } else { SizeHint::default() }
    }
}
