//! Every node has its own library of images, so a change to one is sent to all.

use std::io::Write;
use std::pin::pin;

use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tempfile::NamedTempFile;
use tokio_util::io::ReaderStream;

use super::context::Service;
use super::forward::Head;
use super::peers::Peer;
use crate::api::server::{read_json, upload_pieces};
use crate::image::DEFAULT_MAX_BYTES;
use crate::model::units::Size;
use crate::model::{Context, Error, Result};

const NODES_AT_ONCE: usize = 4;

/// It succeeds if some node has changed, and every other was as wanted already. So it can be repeated for a new node.
pub async fn change_everywhere(service: &Service, head: Head, body: Body) -> Result<Response> {
    let upload = spool(service, body).await?;
    let as_wanted =
        if head.parts.method == Method::DELETE { StatusCode::NOT_FOUND } else { StatusCode::CONFLICT };
    let peers = service.peers.all();
    let sends = Vec::from_iter(peers.iter().map(|peer| send(service, &head, peer, &upload)));
    let outcomes: Vec<Result<Response>> = stream::iter(sends).buffered(NODES_AT_ONCE).collect().await;
    let (mut changed, mut unchanged, mut failure) = (None, None, None);
    for (peer, outcome) in peers.iter().zip(outcomes) {
        match outcome {
            Ok(answer) if answer.status().is_success() => changed = changed.or(Some(answer)),
            Ok(answer) if answer.status() == as_wanted => unchanged = unchanged.or(Some(answer)),
            Ok(answer) if failure.is_none() => {
                failure = Some(error_of(answer).await.context(format!("on {}", peer.name())))
            }
            Ok(_) => {}
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    match failure {
        Some(error) if changed.is_some() => {
            Err(error.safe("it was done on other nodes").hint("the same again"))
        }
        Some(error) => Err(error),
        None => changed.or(unchanged).ok_or_else(|| Error::failed("there is no node")),
    }
}

async fn spool(service: &Service, body: Body) -> Result<NamedTempFile> {
    let failure = "cannot keep the upload";
    let mut file = NamedTempFile::with_prefix_in("upload-", &service.services.fleet.settings().cache)
        .context(failure)?;
    let (mut pieces, mut bytes) = (pin!(upload_pieces(body)), 0);
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(|_| Error::invalid("the upload was cut off"))?;
        bytes += piece.len() as u64;
        if bytes > DEFAULT_MAX_BYTES {
            return Err(Error::invalid(format!(
                "an upload to a cluster holds at most {}",
                Size(DEFAULT_MAX_BYTES)
            )));
        }
        tokio::task::block_in_place(|| file.write_all(&piece)).context(failure)?;
    }
    Ok(file)
}

async fn send(service: &Service, head: &Head, peer: &Peer, upload: &NamedTempFile) -> Result<Response> {
    let file = tokio::fs::File::open(upload).await?;
    let is_empty = file.metadata().await?.len() == 0;
    let body = if is_empty {
        Body::empty()
    } else {
        Body::from_stream(ReaderStream::with_capacity(file, 256 << 10))
    };
    head.send(&service.peers, peer, body).await
}

/// The error in a node's answer.
pub async fn error_of(answer: Response) -> Error {
    #[derive(Deserialize)]
    struct Failure {
        error: Error,
    }
    read_json(answer.into_body()).await.map_or_else(|error| error, |Failure { error }| error)
}
