//! Routes that make sandboxes: from an image, from a snapshot, or as forks of another.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::lifecycle::retention_of;
use super::network::{self, NetworkRules};
use super::{Call, Id, describe, snapshots};
use crate::api::access::Holder;
use crate::api::e2b::auth;
use crate::api::e2b::failure::{Answer, Failure, read_json};
use crate::api::e2b::sandboxes::{self, Sandbox, USUAL_TIMEOUT_SECONDS};
use crate::gate::Operation;
use crate::host::{self, digest::Digest};
use crate::image;
use crate::model::units::{Idle, MIB, Size};
use crate::model::*;

const MOST_METADATA_BYTES: usize = 16 << 10;
const MOST_FORKS: u32 = 100;
const FORKS_WOKEN_AT_ONCE: usize = 4;
const REMEMBERED_KEYS: usize = 1024;
/// A new sandbox's time-out starts once it runs. If the orchestrator dies before that, it starts from here.
const TIME_TO_START: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<NetworkRules>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(default)]
    iam: Value,
    #[serde(default)]
    volume_mounts: Value,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

/// The latest idempotency keys, so that a request which an SDK sends again makes no second sandbox.
#[derive(Default)]
pub struct Repeats(Mutex<VecDeque<(blake3::Hash, Arc<OnceCell<VmId>>)>>);

impl Repeats {
    fn hash(holder: &Holder, key: &str) -> blake3::Hash {
        holder.derive(&format!("repeat {key}"))
    }

    pub fn has_seen(&self, holder: &Holder, key: &str) -> bool {
        let key = Self::hash(holder, key);
        self.0.lock().iter().any(|(known, _)| *known == key)
    }

    fn outcome_of(&self, holder: &Holder, key: &str) -> Arc<OnceCell<VmId>> {
        let key = Self::hash(holder, key);
        let mut latest = self.0.lock();
        if let Some((_, outcome)) = latest.iter().find(|(known, _)| *known == key) {
            return outcome.clone();
        }
        let outcome = Arc::<OnceCell<VmId>>::default();
        latest.push_front((key, outcome.clone()));
        latest.truncate(REMEMBERED_KEYS);
        outcome
    }
}

pub async fn create(call: Call, headers: HeaderMap, body: Body) -> Answer<(StatusCode, Json<Value>)> {
    let request: NewSandbox = read_json(body).await?;
    let key = auth::header(&headers, auth::IDEMPOTENCY_HEADER);
    let outcome = key.map(|key| call.server.repeats.outcome_of(&call.client.holder, key)).unwrap_or_default();
    let id = outcome.get_or_try_init(|| make(&call, request)).await?;
    Ok((StatusCode::CREATED, Json(describe::details(&call, &call.find(id.as_str())?))))
}

pub fn fresh_name(prefix: &str) -> Answer<Name> {
    Ok(format!("{prefix}-{:.8}", Digest(host::random())).parse()?)
}

enum Template {
    Image(Name),
    Snapshot(Box<Sandbox>),
}

/// An image comes first, so that no runner can put a snapshot in the place of an operator's image.
fn template_named(call: &Call, name: &str) -> Answer<Template> {
    if let Ok(image) = name.parse::<Name>() {
        match image::find(
            &call.server.fleet.settings(),
            &auth::namespace_of(&call.client.holder.caller),
            &image,
        ) {
            Err(error) if error.kind == ErrorKind::NotFound && !image.is_default() => {}
            _ => return Ok(Template::Image(image)),
        }
    }
    let snapshot = snapshots::find(call, name).ok_or_else(|| {
        Error::not_found(format!(
            "the template {} was not found: no image or snapshot has that name",
            text::quote(name)
        ))
        .hint("torpor image import NAME SOURCE; examples/e2b/make-base.sh builds one for base")
    })?;
    Ok(Template::Snapshot(Box::new(snapshot)))
}

pub async fn find_template(call: Call, Id(name): Id) -> Answer<Json<Value>> {
    template_named(&call, &name).map(|_| Json(json!({ "templateID": name, "public": false })))
}

/// The terms of a VM that is about to be made.
fn first_terms(call: &Call, namespace: &Name, seconds: u32, terms: RunnerTerms) -> RunnerTerms {
    RunnerTerms {
        is_open_to_runners: call.client.holder.caller.is_runner_in(namespace),
        holders: vec![call.client.holder.name.clone()],
        started_at: host::now(),
        ends_at: Some(host::now() + TIME_TO_START + Duration::from_secs(seconds.into())),
        timeout_seconds: seconds,
        is_paused: false,
        boots_afresh: false,
        snapshot: None,
        ..terms
    }
}

fn terms_of(call: &Call, request: &mut NewSandbox) -> Answer<RunnerTerms> {
    if network::is_set(&request.volume_mounts) {
        return Err(super::no_volumes());
    } else if network::is_set(&request.iam) {
        return Err(super::no_secrets());
    }
    let metadata = request.metadata.take().unwrap_or_default();
    if metadata.iter().map(|(key, value)| key.len() + value.len() + 1).sum::<usize>() > MOST_METADATA_BYTES {
        return Err(Failure::invalid(format!(
            "a sandbox has at most {} of metadata",
            Size(MOST_METADATA_BYTES as u64)
        )));
    }
    let mut network = request.network.take().unwrap_or_default();
    network.allow_internet_access = request.allow_internet_access;
    Ok(RunnerTerms {
        template: request.template.clone(),
        metadata,
        on_timeout: match (request.auto_pause, request.auto_pause_memory) {
            (Some(true), Some(false)) => OnTimeout::PauseFiles,
            (Some(true), _) => OnTimeout::Pause,
            _ => OnTimeout::Kill,
        },
        resumes_on_use: request.auto_resume.as_ref().is_some_and(|resume| resume.enabled),
        has_private_ports: network.allow_public_traffic == Some(false),
        egress: network.filter()?,
        paused_retention: retention_of(call, request.paused_retention_seconds)?,
        ..RunnerTerms::default()
    })
}

async fn make(call: &Call, mut request: NewSandbox) -> Answer<VmId> {
    let terms = terms_of(call, &mut request)?;
    let template = template_named(call, &request.template)?;
    let namespace = match &template {
        Template::Image(_) => auth::namespace_of(&call.client.holder.caller),
        Template::Snapshot(snapshot) => snapshot.vm.namespace.clone(),
    };
    let terms = first_terms(call, &namespace, request.timeout.unwrap_or(USUAL_TIMEOUT_SECONDS), terms);
    let name = FullName { namespace, name: fresh_name("sandbox")? };
    let env = request.env_vars.take().unwrap_or_default();
    let arguments = [format!("template={}", request.template)]
        .into_iter()
        .chain(env.keys().map(|name| format!("env={name}")));
    call.client.audit_operation(
        &call.server,
        &Operation { vm: Some(name.clone()), ..auth::operation("create", arguments) },
    );

    let memory = request.memory_mb.map(|mebibytes| Size(u64::from(mebibytes) * MIB));
    let fleet = &call.server.fleet;
    let (vm, settings) = match template {
        Template::Image(image) => {
            let config = &fleet.settings().config;
            let is_open = |credential: &Name| {
                config.credentials.get(credential).is_none_or(|found| found.is_open_to(&name.namespace))
            };
            let create = CreateRequest {
                credentials: config
                    .e2b
                    .credentials
                    .iter()
                    .filter(|credential| is_open(credential))
                    .cloned()
                    .collect(),
                name: name.name,
                namespace: name.namespace,
                image: Some(image),
                idle: Some(Idle::Auto),
                memory: memory.or(Some(config.e2b.memory)),
                cpus: request.cpu_count,
                env,
                runner: Some(Box::new(terms)),
                ..CreateRequest::default()
            };
            (fleet.create(create).await?, SetRequest::default())
        }
        Template::Snapshot(_) if memory.is_some() || request.cpu_count.is_some() => {
            return Err(Failure::invalid("a sandbox that is made from a snapshot has that snapshot's size"));
        }
        Template::Snapshot(snapshot) => (
            fork_asleep(call, &snapshot, name.name, terms).await?,
            SetRequest { env, ..SetRequest::default() },
        ),
    };
    start(call, vm, settings).await.map(|sandbox| sandbox.vm.id)
}

pub async fn fork_asleep(call: &Call, parent: &Sandbox, name: Name, terms: RunnerTerms) -> Answer<Vm> {
    let fork = ForkRequest {
        name: Some(name),
        hibernated: true,
        runner: Some(Box::new(terms)),
        ..ForkRequest::default()
    };
    let child = call.server.fleet.fork(&parent.target(), fork).await?.next();
    Ok(child.ok_or_else(|| Error::failed("no fork was made"))?)
}

/// Wakes a new VM and starts its time-out. One that cannot start is deleted, since its client never learns its id.
async fn start(call: &Call, vm: Vm, settings: SetRequest) -> Answer<Sandbox> {
    let (fleet, sandboxes) = (&call.server.fleet, &call.server.sandboxes);
    let target = VmRef::Id(vm.id.clone());
    let started = async {
        let mut locked = sandboxes.lock(&vm.id).await?;
        if locked.sandbox.terms.on_timeout == OnTimeout::PauseFiles {
            vm.backend.require(Capability::Reboot)?;
        }
        if settings != SetRequest::default() {
            fleet.set(&target, settings).await?;
        }
        let seconds = locked.sandbox.terms.timeout_seconds;
        sandboxes.resume(&mut locked, seconds, None).await?;
        sandboxes.get(&vm.id).ok_or_else(|| sandboxes::not_found(vm.id.as_str()))
    };
    let started = started.await;
    if started.is_err() {
        let _ = fleet.remove(&target, RemoveRequest { purge: true }).await;
    }
    started
}

#[derive(Deserialize)]
struct Fork {
    timeout: Option<u32>,
    count: Option<u32>,
}

/// Answers with a sandbox or an error for each fork.
pub async fn fork(call: Call, Id(id): Id, body: Body) -> Answer<(StatusCode, Json<Vec<Value>>)> {
    let parent = call.find(&id)?;
    let request: Fork = read_json(body).await?;
    let count = request.count.unwrap_or(1);
    if !(1..=MOST_FORKS).contains(&count) {
        return Err(Failure::invalid(format!("a fork makes from 1 to {MOST_FORKS} sandboxes, not {count}")));
    }
    call.client.audit(&call.server, &parent.vm, auth::operation("fork", [format!("count={count}")]));
    let seconds = request.timeout.unwrap_or(USUAL_TIMEOUT_SECONDS);
    let terms = first_terms(&call, &parent.vm.namespace, seconds, parent.terms.clone());
    let fork = ForkRequest {
        count: Some(count),
        prefix: Some(fresh_name("sandbox")?),
        hibernated: true,
        runner: Some(Box::new(terms)),
        ..ForkRequest::default()
    };
    let children = Vec::from_iter(call.server.fleet.fork(&parent.target(), fork).await?);
    let started = stream::iter(children).map(|child| start(&call, child, SetRequest::default()));
    let outcomes = started.buffered(FORKS_WOKEN_AT_ONCE).map(|outcome| match outcome {
        Ok(sandbox) => json!({ "sandbox": describe::details(&call, &sandbox) }),
        Err(failure) => json!({ "error": failure.to_json() }),
    });
    Ok((StatusCode::CREATED, Json(outcomes.collect().await)))
}
