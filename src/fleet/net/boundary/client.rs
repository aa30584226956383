//! The guest's end of an HTTP connection, and whether its program is still there.
//!
//! Some clients shut their side down once they have asked, and still wait for the reply. That looks the same as a
//! client that has gone, until something is written to it. Every reply starts with `HTTP/1.`, so those bytes are
//! written ahead, one at a time, and left out when the reply comes.

use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufReader, ReadBuf};

use crate::guest::Guest;
use crate::model::{Error, ErrorKind, Result};

/// The longest head of a request.
pub const LONGEST_HEAD: usize = 128 << 10;
const MOST_HTTP_2_STREAMS: u32 = 32;
const HTTP_2_STREAM_WINDOW: u32 = 64 << 10;
const REPLY_START: &[u8] = b"HTTP/1.";
/// A connection whose client may have gone is taken for dead once nothing has been written to it for this long.
const SILENCE_PATIENCE: Duration = Duration::from_secs(900);
/// How long the guest's kernel is given to refuse a byte.
const PROBE_PAUSE: Duration = Duration::from_millis(50);

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<Io: AsyncRead + AsyncWrite + Send + Unpin + 'static> Duplex for Io {}

/// An HTTP/1 client. Its clones share one connection, and belong to one task.
#[derive(Clone)]
pub struct Client {
    connection: Arc<Mutex<Connection>>,
    /// Set if the client may shut its side down and still wait, which TLS clients do not.
    guest: Option<Guest>,
}

struct Connection {
    io: BufReader<Box<dyn Duplex>>,
    /// How much of the next reply has been written ahead, and how much of that the reply has caught up with.
    written_ahead: usize,
    left_out: usize,
    writes: u64,
}

impl Client {
    pub fn plain(io: impl Duplex, guest: &Guest) -> Self {
        Self { guest: Some(guest.clone()), ..Self::under_tls(io) }
    }

    pub fn under_tls(io: impl Duplex) -> Self {
        let connection =
            Connection { io: BufReader::new(Box::new(io)), written_ahead: 0, left_out: 0, writes: 0 };
        Self { connection: Arc::new(Mutex::new(connection)), guest: None }
    }

    /// Answers requests until the connection ends or changes its protocol.
    pub async fn serve<Answer>(&self, answer: impl Fn(Request<Incoming>) -> Answer)
    where
        Answer: Future<Output = Result<Response<Body>>>,
    {
        let service = service_fn(|request| or_failure(answer(request)));
        let served = hyper::server::conn::http1::Builder::new()
            .half_close(self.guest.is_some())
            .preserve_header_case(true)
            .title_case_headers(true)
            .auto_date_header(false)
            .max_buf_size(LONGEST_HEAD)
            .serve_connection(TokioIo::new(self.clone()), service)
            .with_upgrades();
        tokio::select! {
            biased;
            _ = served => {}
            () = self.until_abandoned() => {}
        }
    }

    async fn until_abandoned(&self) {
        loop {
            let writes_before = self.connection.lock().writes;
            tokio::time::sleep(SILENCE_PATIENCE).await;
            if self.connection.lock().writes == writes_before && self.has_shut_down().await {
                return;
            }
        }
    }

    fn poll_shut_down(&self, context: &mut Context) -> Poll<()> {
        match ready!(Pin::new(&mut self.connection.lock().io).poll_fill_buf(context)) {
            Ok([]) | Err(_) => Poll::Ready(()),
            // A further request waits behind this one, and hides the end.
            Ok(_) => Poll::Pending,
        }
    }

    async fn has_shut_down(&self) -> bool {
        poll_fn(|context| Poll::Ready(self.poll_shut_down(context).is_ready())).await
    }

    /// Call this, and `is_present`, only between the end of a request and the start of its reply.
    pub async fn until_gone(&self) {
        poll_fn(|context| self.poll_shut_down(context)).await;
        if self.is_present().await {
            pending::<()>().await;
        }
    }

    pub async fn is_present(&self) -> bool {
        if !self.has_shut_down().await {
            return true;
        }
        let Some(guest) = &self.guest else { return false };
        // A closed socket answers the first byte with a reset, and the agent learns of that at the second.
        for _ in 0..2 {
            if self.write_ahead(1).await.is_err() {
                return false;
            }
            // The agent has dealt with the byte by the time that it answers a later request.
            let _ = guest.activity().await;
            tokio::time::sleep(PROBE_PAUSE).await;
            let _ = guest.activity().await;
        }
        self.write_ahead(0).await.is_ok()
    }

    async fn write_ahead(&self, count: usize) -> io::Result<()> {
        poll_fn(|context| {
            let connection = &mut *self.connection.lock();
            let unwritten = &REPLY_START[connection.written_ahead..];
            let bytes = &unwritten[..count.min(unwritten.len())];
            connection.written_ahead += ready!(Pin::new(&mut connection.io).poll_write(context, bytes))?;
            Poll::Ready(Ok(()))
        })
        .await
    }
}

impl AsyncRead for Client {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection.lock().io).poll_read(context, buffer)
    }
}

impl AsyncWrite for Client {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let connection = &mut *self.connection.lock();
        connection.writes += 1;
        if connection.left_out < connection.written_ahead {
            let count = bytes.len().min(connection.written_ahead - connection.left_out);
            connection.left_out += count;
            return Poll::Ready(Ok(count));
        }
        connection.written_ahead = 0;
        connection.left_out = 0;
        Pin::new(&mut connection.io).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection.lock().io).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection.lock().io).poll_shutdown(context)
    }
}

/// Answers an HTTP/2 client's requests. An answer is dropped when its client has gone.
pub async fn serve_http_2<Answer>(io: impl Duplex, answer: impl Fn(Request<Incoming>) -> Answer)
where
    Answer: Future<Output = Result<Response<Body>>> + Send + 'static,
{
    let _ = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .max_concurrent_streams(MOST_HTTP_2_STREAMS)
        .initial_stream_window_size(HTTP_2_STREAM_WINDOW)
        // Bodies that wait to be read must leave room for the ones that are being read.
        .initial_connection_window_size(HTTP_2_STREAM_WINDOW * MOST_HTTP_2_STREAMS * 2)
        .max_header_list_size(LONGEST_HEAD as u32)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(io), service_fn(|request| or_failure(answer(request))))
        .await;
}

async fn or_failure(
    answer: impl Future<Output = Result<Response<Body>>>,
) -> Result<Response<Body>, Infallible> {
    Ok(answer.await.unwrap_or_else(|error| {
        let status = match error.kind {
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Exhausted => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::BAD_GATEWAY,
        };
        own_reply(status, &error)
    }))
}

/// A reply that the host gives in the server's place.
pub fn own_reply(status: StatusCode, error: &Error) -> Response<Body> {
    let mut response = Response::new(Body::from(error.report() + "\n"));
    *response.status_mut() = status;
    // Most clients show the status line and hide the body.
    if let Ok(reason) = hyper::ext::ReasonPhrase::try_from(format!("Torpor: {}", error.message)) {
        response.extensions_mut().insert(reason);
    }
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}
