//! Snapshots that sandboxes can be made from.
//!
//! Such a snapshot outlives its sandbox, so it is a sleeping fork that is never woken. That costs no more storage
//! than a snapshot does, and has retention like any VM.

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, DONE, Id, create, listing};
use crate::api::e2b::failure::{Answer, Failure, read_json, read_query};
use crate::api::e2b::sandboxes::Sandbox;
use crate::api::e2b::{Server, auth};
use crate::host;
use crate::model::{Caller, Error, RunnerTerms, TemplateSnapshot, VmId, text};

const LONGEST_NAME: usize = 128;

fn name_of(snapshot: &Sandbox) -> Option<&str> {
    snapshot.terms.snapshot.as_ref()?.name.as_deref()
}

fn is_called(snapshot: &Sandbox, name: &str) -> bool {
    snapshot.vm.id.as_str() == name || name_of(snapshot) == Some(name)
}

fn all(call: &Call) -> impl Iterator<Item = Sandbox> {
    call.visible().filter(|sandbox| sandbox.terms.snapshot.is_some())
}

pub fn find(call: &Call, name: &str) -> Option<Sandbox> {
    find_for(&call.server, &call.client.holder.caller, name)
}

/// By its id, or else the latest with this name. A name counts only in the client's own namespace, and a runner's
/// never counts for an operator, whose variables would go to a guest of that runner's making.
pub fn find_for(server: &Server, caller: &Caller, name: &str) -> Option<Sandbox> {
    let namespace = auth::namespace_of(caller);
    let is_runner = caller.is_runner_in(&namespace);
    let is_meant = |snapshot: &Sandbox| {
        let is_own = snapshot.vm.namespace == namespace && snapshot.terms.is_open_to_runners == is_runner;
        snapshot.vm.id.as_str() == name || (is_own && name_of(snapshot) == Some(name))
    };
    let is_usable = |sandbox: &Sandbox| sandbox.terms.snapshot.is_some() && caller.may_run_in(&sandbox.vm);
    server.sandboxes.all().filter(is_usable).filter(is_meant).max_by_key(|snapshot| snapshot.terms.started_at)
}

fn describe(snapshot: &Sandbox) -> Value {
    json!({ "snapshotID": snapshot.vm.id, "names": Vec::from_iter(name_of(snapshot)) })
}

#[derive(Deserialize)]
struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

pub async fn take(call: Call, Id(id): Id, body: Body) -> Answer<(StatusCode, Json<Value>)> {
    let sandbox = call.find(&id)?;
    let NewSnapshot { name, memory } = read_json(body).await?;
    if memory == Some(false) {
        return Err(Failure::not_served(
            "snapshots without memory",
            "take a whole one, or run torpor image commit",
        ));
    } else if name
        .as_ref()
        .is_some_and(|name| name.is_empty() || name.len() > LONGEST_NAME || VmId::parse(name).is_some())
    {
        return Err(Failure::invalid(format!(
            "a snapshot's name has from 1 to {LONGEST_NAME} bytes, and is not an id"
        )));
    }
    call.client.audit(
        &call.server,
        &sandbox.vm,
        auth::operation("snapshot", name.iter().map(|name| format!("name={name}"))),
    );
    let terms = RunnerTerms {
        is_open_to_runners: call.client.holder.caller.is_runner_in(&sandbox.vm.namespace),
        template: sandbox.terms.template.clone(),
        started_at: host::now(),
        is_paused: true,
        egress: sandbox.terms.egress.clone(),
        snapshot: Some(TemplateSnapshot { of: sandbox.vm.id.clone(), name }),
        ..RunnerTerms::default()
    };
    let vm = create::fork_asleep(&call, &sandbox, create::fresh_name("snapshot")?, terms.clone()).await?;
    let snapshot = Sandbox { vm, terms };
    if sandbox.terms.paused_retention.is_some() {
        call.server.sandboxes.retain(&snapshot, None).await?;
    }
    Ok((StatusCode::CREATED, Json(describe(&snapshot))))
}

#[derive(Deserialize)]
struct Filters {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

pub async fn list(call: Call, uri: Uri) -> Answer<Response> {
    let Filters { sandbox, name } = read_query(&uri)?;
    let matches = |snapshot: &Sandbox| {
        let source = snapshot.terms.snapshot.as_ref().map(|snapshot| snapshot.of.as_str());
        sandbox.as_deref().is_none_or(|sandbox| source == Some(sandbox))
            && name.as_deref().is_none_or(|name| is_called(snapshot, name))
    };
    listing::page(&uri, all(&call).filter(matches).collect(), describe)
}

pub async fn remove(call: Call, Id(name): Id) -> Answer<StatusCode> {
    let snapshot = find(&call, &name).ok_or_else(|| {
        Error::not_found(format!("the snapshot {} was not found", text::quote(&name)))
            .hint("torpor image rm, for an image")
    })?;
    call.client.audit(&call.server, &snapshot.vm, auth::operation("rm", []));
    let locked = call.server.sandboxes.lock(&snapshot.vm.id).await?;
    call.server.sandboxes.kill(&locked).await.map(|()| DONE)
}
