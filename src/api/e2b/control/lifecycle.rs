//! Routes that connect to a sandbox, pause it, change its time-out or kill it.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::Value;

use super::{Call, DONE, Id, describe};
use crate::api::e2b::failure::{Answer, Failure, read_json};
use crate::api::e2b::sandboxes::{Sandbox, USUAL_TIMEOUT_SECONDS};
use crate::host;
use crate::model::units::{Limit, MIB, Size};
use crate::model::{RebootRequest, retention};

/// What the older route `refreshes` gives without a duration.
const USUAL_REFRESH_SECONDS: u32 = 15;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Connect {
    timeout: Option<u32>,
    /// With `false`, a paused sandbox boots afresh, and may be given other sizes.
    memory: Option<bool>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    cpu_count: Option<u8>,
}

/// Resumes a paused sandbox, and gives a running one at least this much more time.
pub async fn connect(call: Call, Id(id): Id, body: Body) -> Answer<(StatusCode, Json<Value>)> {
    call.find(&id)?;
    let request: Connect = read_json(body).await?;
    let mut locked = call.lock(&id, "connect", []).await?;
    let seconds = request.timeout.unwrap_or(USUAL_TIMEOUT_SECONDS);
    let memory = request.memory_mb.map(|mebibytes| Size(u64::from(mebibytes) * MIB));
    let reboot = RebootRequest { memory, cpus: request.cpu_count, ..RebootRequest::default() };
    let reboots = request.memory == Some(false) && locked.sandbox.terms.is_paused;
    if !reboots && reboot != RebootRequest::default() {
        return Err(Failure::invalid(
            "a sandbox changes its size only when it is paused, and resumed with a reboot",
        ));
    }
    locked.sandbox.terms.add_holder(&call.client.holder.name);
    let status = if locked.sandbox.terms.is_paused {
        call.server.sandboxes.resume(&mut locked, seconds, reboots.then_some(reboot)).await?;
        StatusCode::CREATED
    } else {
        extend(&mut locked.sandbox, seconds);
        call.server.sandboxes.save(&locked.sandbox).await?;
        StatusCode::OK
    };
    Ok((status, Json(describe::details(&call, &locked.sandbox))))
}

/// It never shortens a time-out, and gives none to a VM that has none.
fn extend(sandbox: &mut Sandbox, seconds: u32) {
    let wanted = host::now() + Duration::from_secs(seconds.into());
    if sandbox.terms.ends_at.is_some_and(|ends_at| ends_at < wanted) {
        sandbox.run_for(seconds);
    }
}

/// The older form of `connect`, for a paused sandbox alone.
pub async fn resume(call: Call, Id(id): Id, body: Body) -> Answer<(StatusCode, Json<Value>)> {
    if !call.find(&id)?.terms.is_paused {
        return Err(Failure::new(StatusCode::CONFLICT, "the sandbox is already running"));
    }
    connect(call, Id(id), body).await
}

#[derive(Deserialize)]
struct Pause {
    memory: Option<bool>,
}

pub async fn pause(call: Call, Id(id): Id, body: Body) -> Answer<StatusCode> {
    call.find(&id)?;
    let request: Pause = read_json(body).await?;
    let locked = call.lock(&id, "hibernate", []).await?;
    if locked.sandbox.terms.is_paused {
        return Err(Failure::new(StatusCode::CONFLICT, "the sandbox is already paused"));
    }
    call.server.sandboxes.pause(&locked, request.memory != Some(false)).await.map(|()| DONE)
}

pub async fn kill(call: Call, Id(id): Id) -> Answer<StatusCode> {
    let locked = call.lock(&id, "rm", []).await?;
    call.server.sandboxes.kill(&locked).await.map(|()| DONE)
}

#[derive(Deserialize)]
struct Timeout {
    timeout: u32,
}

pub async fn set_timeout(call: Call, Id(id): Id, body: Body) -> Answer<StatusCode> {
    call.find(&id)?;
    let Timeout { timeout } = read_json(body).await?;
    change_timeout(&call, &id, timeout, Sandbox::run_for).await
}

#[derive(Deserialize)]
struct Refresh {
    duration: Option<u32>,
}

pub async fn refresh(call: Call, Id(id): Id, body: Body) -> Answer<StatusCode> {
    call.find(&id)?;
    let Refresh { duration } = read_json(body).await?;
    change_timeout(&call, &id, duration.unwrap_or(USUAL_REFRESH_SECONDS), extend).await
}

async fn change_timeout(
    call: &Call,
    id: &str,
    seconds: u32,
    change: fn(&mut Sandbox, u32),
) -> Answer<StatusCode> {
    let mut locked = call.lock(id, "set", [format!("timeout={seconds}")]).await?;
    if locked.sandbox.terms.is_paused {
        return Err(Failure::new(StatusCode::NOT_FOUND, "a running sandbox was not found: it is paused"));
    }
    change(&mut locked.sandbox, seconds);
    call.server.sandboxes.save(&locked.sandbox).await.map(|()| DONE)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Retention {
    paused_retention_seconds: Option<u32>,
}

pub fn retention_of(call: &Call, seconds: Option<u32>) -> Answer<Option<Limit>> {
    let limits = &call.server.fleet.settings().config.retention;
    let asked = seconds.map(|seconds| Limit::After(Duration::from_secs(seconds.into())));
    Ok(asked.map(|asked| retention::check(asked, limits)).transpose()?)
}

pub async fn set_retention(call: Call, Id(id): Id, body: Body) -> Answer<StatusCode> {
    call.find(&id)?;
    let retention = retention_of(&call, read_json::<Retention>(body).await?.paused_retention_seconds)?;
    let mut locked =
        call.lock(&id, "retain", retention.map(|retention| format!("retain={retention}"))).await?;
    locked.sandbox.terms.paused_retention = retention;
    call.server.sandboxes.save(&locked.sandbox).await?;
    if locked.sandbox.terms.is_paused {
        call.server.sandboxes.retain(&locked.sandbox, retention).await?;
    }
    Ok(DONE)
}
