//! A sandbox and its measurements, in the form that E2B's clients read.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::Uri;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, Id, network};
use crate::api::e2b::auth::{Purpose, sandbox_token};
use crate::api::e2b::failure::{Answer, read_query};
use crate::api::e2b::ports;
use crate::api::e2b::sandboxes::Sandbox;
use crate::host;
use crate::model::units::MIB;
use crate::model::{GraphPoint, OnTimeout, RESOLUTIONS, Timestamp, Vm, VmState};

/// The SDKs decide by this which features a sandbox has. Torpor's agent has those of this version.
const ENVD_VERSION: &str = "0.6.4";
/// Given as the end of a sandbox that has no time-out, because the SDKs need a date.
const NEVER: u64 = 32_503_680_000_000;
const MOST_AT_ONCE: usize = 100;

/// What a list says of a sandbox.
pub fn summary(Sandbox { vm, terms }: &Sandbox) -> Value {
    let never = Timestamp::from_millis(NEVER);
    let ends_at = if terms.is_paused { vm.slept_at } else { terms.ends_at };
    json!({
        "sandboxID": vm.id,
        "templateID": terms.template,
        "alias": terms.template,
        "clientID": "torpor",
        "envdVersion": ENVD_VERSION,
        "state": if terms.is_paused { "paused" } else { "running" },
        "startedAt": terms.started_at,
        "endAt": ends_at.unwrap_or(never),
        "expiresAt": if terms.is_paused { vm.expires_at } else { None },
        "pausedRetentionSeconds": terms.paused_retention.unwrap_or(vm.retain).duration().map(|retain| retain.as_secs()),
        "cpuCount": vm.cpus,
        "memoryMB": vm.memory_limit_bytes / MIB,
        "diskSizeMB": vm.disk_bytes / MIB,
        "metadata": terms.metadata,
    })
}

/// All about a sandbox, with what the client needs to reach into it.
pub fn details(Call { server, client }: &Call, sandbox: &Sandbox) -> Value {
    let Sandbox { vm, terms } = sandbox;
    let mut details = summary(sandbox);
    let domain = server.fleet.settings().config.e2b.domain.clone();
    details["domain"] = domain.unwrap_or_else(|| format!("localhost:{}", server.address.port())).into();
    details["envdAccessToken"] = sandbox_token(&client.holder, Purpose::Access, &vm.id).into();
    let is_public = ports::is_public(server, terms);
    if !is_public {
        details["trafficAccessToken"] = sandbox_token(&client.holder, Purpose::Traffic, &vm.id).into();
    }
    details["allowInternetAccess"] = (!terms.egress.denies_all).into();
    details["network"] = network::describe(&terms.egress, is_public);
    let on_timeout = if terms.on_timeout == OnTimeout::Kill { "kill" } else { "pause" };
    details["lifecycle"] = json!({ "onTimeout": on_timeout, "autoResume": terms.resumes_on_use });
    details
}

pub async fn info(call: Call, Id(id): Id) -> Answer<Json<Value>> {
    Ok(Json(details(&call, &call.find(&id)?)))
}

/// In seconds since 1970.
#[derive(Deserialize)]
struct Period {
    start: Option<u64>,
    end: Option<u64>,
}

pub async fn metrics(call: Call, Id(id): Id, uri: Uri) -> Answer<Json<Vec<Value>>> {
    let Period { start, end } = read_query(&uri)?;
    let sandbox = call.find(&id)?;
    let vm = call.server.fleet.describe(&sandbox.target()).await?;
    let start = start.map_or(vm.created_at, |start| Timestamp::from_millis(start.saturating_mul(1000)));
    // The history is coarser the further back it is read from.
    let span = host::now().since(start.max(vm.created_at)) + RESOLUTIONS[0].step;
    let span = span.min(RESOLUTIONS[RESOLUTIONS.len() - 1].reach);
    let mut points = call.server.fleet.history.graphs(Some(&vm.id), span)?.points;
    // A point from before the guest's first report has no figures from inside it.
    points.retain(|point| point.guest_memory_bytes > 0);
    points.extend(latest(&vm).filter(|latest| points.last().is_none_or(|last| last.at < latest.at)));
    let seconds = start.millis() / 1000..=end.unwrap_or(u64::MAX);
    points.retain(|point| seconds.contains(&(point.at.millis() / 1000)));
    Ok(Json(points.iter().map(|point| measurement(&vm, point)).collect()))
}

#[derive(Deserialize)]
struct Several {
    sandbox_ids: String,
}

pub async fn latest_metrics(call: Call, uri: Uri) -> Answer<Json<Value>> {
    let Several { sandbox_ids } = read_query(&uri)?;
    let mut measured = BTreeMap::new();
    for sandbox in sandbox_ids.split(',').take(MOST_AT_ONCE).filter_map(|id| call.find(id).ok()) {
        let vm = call.server.fleet.describe(&sandbox.target()).await?;
        measured.extend(latest(&vm).map(|point| (vm.id.to_string(), measurement(&vm, &point))));
    }
    Ok(Json(json!({ "sandboxes": measured })))
}

fn latest(vm: &Vm) -> Option<GraphPoint> {
    let health = vm.health.as_ref()?;
    Some(GraphPoint {
        at: health.at,
        cpu_percent: if vm.state == VmState::Running { health.cpu_percent } else { 0.0 },
        guest_memory_bytes: health.memory_used_bytes,
        guest_disk_bytes: health.disk_used_bytes,
        ..GraphPoint::default()
    })
}

fn measurement(vm: &Vm, point: &GraphPoint) -> Value {
    json!({
        "timestamp": point.at,
        "timestampUnix": point.at.millis() / 1000,
        "cpuCount": vm.cpus,
        "cpuUsedPct": (point.cpu_percent / f32::from(vm.cpus.max(1))).min(100.0),
        "memUsed": point.guest_memory_bytes,
        "memTotal": vm.memory_limit_bytes,
        // The SDKs insist on this field. Torpor does not measure the guest's page cache.
        "memCache": null,
        "diskUsed": point.guest_disk_bytes,
        "diskTotal": vm.health.as_ref().map_or(vm.disk_bytes, |health| health.disk_bytes),
    })
}
