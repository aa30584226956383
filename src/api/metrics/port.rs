//! Serves `/metrics` on a TCP port. It asks for no token, so it offers nothing else, and bounds its clients.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::api::server::Services;
use crate::model::{Context, MetricsConfig, Result};

const MOST_CONNECTIONS: usize = 8;
/// How long a connection may last in all.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn listen(config: &MetricsConfig) -> Result<Option<TcpListener>> {
    let Some(address) = config.listen.map(|listen| listen.0) else { return Ok(None) };
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot use metrics.listen {address}"))?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    Ok(Some(listener))
}

pub async fn serve(mut listener: TcpListener, services: Services) {
    let permits = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
        let services = services.clone();
        let service =
            service_fn(move |request| std::future::ready(Ok::<_, Infallible>(answer(&services, &request))));
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        tokio::spawn(
            async move { drop((tokio::time::timeout(CONNECTION_TIMEOUT, connection).await, permit)) },
        );
    }
}

fn answer<Body>(services: &Services, request: &Request<Body>) -> Response {
    match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => super::render(services).into_response(),
        _ => (StatusCode::NOT_FOUND, "only GET /metrics is served here\n").into_response(),
    }
}
