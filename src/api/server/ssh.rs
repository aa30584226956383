//! The route that carries an SSH session. After the upgrade, the connection holds SSH's own bytes.

use std::time::Duration;

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::Services;
use super::extract::{Body, take_upgrade};
use super::guard::Revoked;
use crate::api::SSH_PROTOCOL;
use crate::fleet::SshSession;
use crate::model::{Command, Error, Output, Result, SshRequest, VmRef};

const READ_BYTES: usize = 64 << 10;
/// How long the server may take to end once the client has gone.
const GRACE: Duration = Duration::from_secs(5);

pub struct SshUpgrade {
    upgrade: OnUpgrade,
    revoked: Revoked,
}

impl<S: Send + Sync> FromRequestParts<S> for SshUpgrade {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let (upgrade, revoked) = take_upgrade(parts, SSH_PROTOCOL)?;
        Ok(Self { upgrade, revoked })
    }
}

pub async fn open(
    State(api): State<Services>,
    vm: VmRef,
    SshUpgrade { upgrade, revoked }: SshUpgrade,
    Body(request): Body<SshRequest>,
) -> Result<Response> {
    let session = api.fleet.open_ssh(&vm, &request).await?;
    tokio::spawn(revoked.0.run_until_cancelled_owned(relay(upgrade, session)));
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, SSH_PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

async fn relay(upgrade: OnUpgrade, session: SshSession) {
    let SshSession { greeting, server, awake: _awake } = session;
    let Command { stdin, mut output, control: _control, .. } = server;
    let Ok(connection) = upgrade.await else { return };
    let (from_client, mut to_client) = tokio::io::split(TokioIo::new(connection));
    let take_input = async {
        let mut pieces = ReaderStream::with_capacity(from_client, READ_BYTES);
        while let Some(Ok(bytes)) = pieces.next().await {
            if stdin.send(bytes).await.is_err() {
                break;
            }
        }
        drop(stdin);
        tokio::time::sleep(GRACE).await;
    };
    let give_output = async {
        to_client.write_all(&greeting).await?;
        loop {
            match output.recv().await {
                Some(Output::Stdout(bytes)) => to_client.write_all(&bytes).await?,
                Some(Output::Stderr(_)) => {}
                Some(Output::Exit(_) | Output::Lost(_)) | None => return to_client.shutdown().await,
            }
        }
    };
    tokio::select! { () = take_input => {}, _ = give_output => {} }
}
