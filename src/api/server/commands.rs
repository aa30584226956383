//! Routes for commands in a guest. A command's streams run over the upgraded connection that started it.

use axum::Json;
use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{SinkExt, StreamExt};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::Services;
use super::extract::{Body, CommandId, Reply, take_upgrade};
use super::guard::Revoked;
use crate::api::stream;
use crate::guest::SpawnOptions;
use crate::model::{Command, CommandEntry, CommandSpec, Context, Control, Detached, Error, Result, VmRef};

pub struct Upgrade(OnUpgrade, Revoked);

impl<S: Send + Sync> FromRequestParts<S> for Upgrade {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let (upgrade, revoked) = take_upgrade(parts, stream::PROTOCOL)?;
        Ok(Self(upgrade, revoked))
    }
}

impl Upgrade {
    fn carry(self, command: Command) -> Response {
        let id = command.id.to_string();
        let Self(upgrade, Revoked(revoked)) = self;
        tokio::spawn(revoked.run_until_cancelled_owned(relay(upgrade, command)));
        let headers = [
            (header::CONNECTION.as_str(), "upgrade"),
            (header::UPGRADE.as_str(), stream::PROTOCOL),
            (stream::COMMAND_ID_HEADER, &id),
        ];
        (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
    }
}

pub async fn start(
    State(api): State<Services>,
    vm: VmRef,
    upgrade: Upgrade,
    Body(spec): Body<CommandSpec>,
) -> Result<Response> {
    let command = api.fleet.spawn(&vm, spec, SpawnOptions::default()).await?;
    Ok(upgrade.carry(command))
}

pub async fn start_detached(
    State(api): State<Services>,
    vm: VmRef,
    Body(spec): Body<CommandSpec>,
) -> Reply<Detached> {
    let options = SpawnOptions { detached: true, ..SpawnOptions::default() };
    Ok(Json(Detached { id: api.fleet.spawn(&vm, spec, options).await?.id }))
}

pub async fn list(State(api): State<Services>, vm: VmRef) -> Reply<Vec<CommandEntry>> {
    api.fleet.commands(&vm).await.map(Json)
}

pub async fn attach(
    State(api): State<Services>,
    vm: VmRef,
    CommandId(id): CommandId,
    upgrade: Upgrade,
) -> Result<Response> {
    Ok(upgrade.carry(api.fleet.attach(&vm, id).await?))
}

pub async fn control(
    State(api): State<Services>,
    vm: VmRef,
    CommandId(id): CommandId,
    Body(control): Body<Control>,
) -> Reply<()> {
    api.fleet
        .running_guest(&vm)?
        .control(id, control)
        .await
        .map(Json)
        .with_context(|| format!("cannot reach command {id} in {vm}"))
}

async fn relay(upgrade: OnUpgrade, Command { stdin, mut output, control: _control, .. }: Command) {
    let Ok(connection) = upgrade.await else { return };
    let (mut to_client, mut from_client) = stream::framed(TokioIo::new(connection)).split();
    let take_input = async {
        let mut stdin = Some(stdin);
        while let Some(bytes) =
            from_client.next().await.and_then(|frame| stream::decode_stdin(frame.ok()?.freeze()))
        {
            match &stdin {
                Some(open) if !bytes.is_empty() && open.send(bytes).await.is_ok() => {}
                _ => stdin = None,
            }
        }
    };
    let give_output = async {
        while let Some(next) = output.recv().await {
            if to_client.send(stream::encode_output(&next)).await.is_err() {
                return;
            }
        }
    };
    tokio::select! { () = take_input => {}, () = give_output => {} }
}
