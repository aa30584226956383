//! The one place where a request is checked against its route's rule, before any handler runs.
//!
//! A VM never changes namespace and an id is never reused, so whichever VM a checked reference leads
//! the handler to is in the namespace that was checked.

use axum::body::{Body, HttpBody};
use axum::extract::{ConnectInfo, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::StreamExt;
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tokio_util::sync::CancellationToken;

use super::Services;
use super::route::{Audit, BeforeRepair, Rule, Target};
use super::{audit, extract};
use crate::api::WARNING_HEADER;
use crate::api::access::{Identity, Peer};
use crate::api::network::NetworkPeer;
use crate::gate::Actor;
use crate::host::requester::on_behalf_of;
use crate::model::{
    Caller, Error, ErrorKind, EventType, Intent, Name, Permission, RemoveRequest, Result, Role, Vm, VmRef,
    text,
};

const BEHIND_WARNING: &str = "the catalog is behind the store, so what it lists may be out of date; nothing \
                              is changed, hibernated or deleted until it is repaired; try: torpor repair";

/// Comes before all else for a request from the network, also one for which there is no route.
pub async fn require_token(
    State(api): State<Services>,
    Extension(peer): Extension<NetworkPeer>,
    request: Request,
    next: Next,
) -> Result<Response> {
    api.access
        .bearer(request.headers())
        .map_err(|error| api.access.failures.record(&api.gate, &peer, error))?;
    peer.admit();
    Ok(next.run(request).await)
}

pub async fn guard(
    State((api, rule)): State<(Services, Rule)>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let Err(reason) = api.fleet.store.health() else { return admit(api, rule, request, next).await };
    // The old catalog may list a token that has been revoked since.
    if rule.permission != Permission::Connect && request.headers().contains_key(header::AUTHORIZATION) {
        return Err(Error { kind: ErrorKind::Unauthenticated, ..reason.context("no token is accepted") });
    }
    if rule.before_repair == BeforeRepair::Refused {
        return Err(reason);
    }
    let mut response = admit(api, rule, request, next).await?;
    response.headers_mut().insert(WARNING_HEADER, HeaderValue::from_static(BEHIND_WARNING));
    Ok(response)
}

async fn admit(api: Services, rule: Rule, request: Request, next: Next) -> Result<Response> {
    if rule.permission == Permission::Connect {
        return Ok(next.run(request).await);
    }
    let (mut parts, mut body) = request.into_parts();
    let peer = parts.extensions.get().map(|ConnectInfo::<Peer>(peer)| peer);
    let Identity { caller, revoked } = api.access.identify(peer, &parts.headers)?;
    let address = parts.extensions.get::<NetworkPeer>().map(|peer| peer.address.to_string());
    let from =
        peer.map(Peer::describe).or(address).ok_or_else(|| Error::failed("the caller is not known"))?;
    let with_token = if parts.headers.contains_key(header::AUTHORIZATION) { ", with a token" } else { "" };
    let actor = Actor { caller: caller.clone(), from: format!("{from}{with_token}") };
    parts.extensions.insert(actor.clone());
    parts.extensions.insert(Revoked(revoked.clone().unwrap_or_default()));
    let answer = async {
        if rule.target == Target::Vm {
            expand_id(&api, rule, &caller, &mut parts).await?;
        }
        if !caller.may_everywhere(Permission::Operate) {
            let checked = check(&api, rule, &caller, &mut parts, body).await;
            body = checked.inspect_err(|error| note_refusal(&api, rule, &parts, error))?;
        }
        if rule.before_repair == BeforeRepair::EndsOrchestrator && api.fleet.store.health().is_err() {
            api.stopped.cancel();
            return Ok(Json(Vec::<Vm>::new()).into_response());
        }
        let response = match rule.audit {
            Audit::Verb(verb) => audit::run_audited(&api, verb, &actor, parts, body, next).await?,
            Audit::Upload(verb) => audit::run_upload(&api, verb, &actor, parts, body, next).await,
            Audit::Never | Audit::ByGate => next.run(Request::from_parts(parts, body)).await,
        };
        // What a verb has done is in the timeline before its caller hears of it. A command does not wait for that.
        if !matches!(rule.audit, Audit::Never | Audit::Verb("exec")) {
            api.fleet.history.flush_unless_busy();
        }
        let is_unfiltered_list =
            rule.target == Target::List && !rule.filters_itself && response.status().is_success();
        if is_unfiltered_list && !caller.may_everywhere(rule.permission) {
            return cut_down(response, &caller, rule.permission).await;
        }
        Ok(response)
    };
    let answer = on_behalf_of(Some(caller.name.as_str().into()), answer);
    let Some(revoked) = revoked else { return answer.await };
    let response = revoked.run_until_cancelled(answer).await;
    let response = response.ok_or_else(|| {
        Error::new(
            ErrorKind::Unauthenticated,
            "the token was revoked or has expired, or the caller's roles were changed",
        )
    })??;
    Ok(response.map(|body| match body.size_hint().exact() {
        Some(_) => body,
        None => Body::from_stream(body.into_data_stream().take_until(revoked.cancelled_owned())),
    }))
}

/// Set when the request's token is revoked or its user's roles change, for what outlives the response.
#[derive(Clone, Default)]
pub struct Revoked(pub CancellationToken);

/// Settles once which VM an abbreviated id stands for, so that the check and the handler cannot differ.
async fn expand_id(api: &Services, rule: Rule, caller: &Caller, parts: &mut Parts) -> Result<()> {
    let intent = if rule.permission == Permission::View { Intent::Look } else { Intent::Change };
    if let Ok(VmRef::Name(name)) = extract::vm(parts).await
        && let Some(id) = api.fleet.expand_id(&name, intent, |namespace| caller.sees(namespace))?
    {
        parts.extensions.insert(VmRef::Id(id));
    }
    Ok(())
}

/// A refused attempt to change something goes in the timeline. One that would only have read does not.
fn note_refusal(api: &Services, rule: Rule, parts: &Parts, error: &Error) {
    if error.kind == ErrorKind::Forbidden && rule.audit != Audit::Never {
        let message = format!("{} {}: {error}", parts.method, parts.uri.path());
        api.fleet.history.note(None, EventType::Refusal, message);
    }
}

/// Gives back the body as it was checked, so that the handler cannot read it another way.
async fn check(api: &Services, rule: Rule, caller: &Caller, parts: &mut Parts, body: Body) -> Result<Body> {
    let Rule { permission, target, open_fields, .. } = rule;
    let (namespace, mut fields, mut body) = match target {
        Target::Vm => (namespace_of_vm(api, caller, &extract::vm(parts).await?)?, None, Some(body)),
        Target::Action => {
            let id = extract::action(parts).await?;
            match api.gate.namespace_of(&id) {
                Err(error) if error.kind != ErrorKind::NotFound => return Err(error),
                Ok(namespace) if caller.sees(&namespace) => (namespace, None, Some(body)),
                _ => return Err(Error::not_found(format!("there is no action {id}")).hint("torpor actions")),
            }
        }
        Target::NamespaceInBody => {
            let fields: Map<String, Value> = extract::json(body).await?;
            let namespace = fields.get("namespace").cloned().map(serde_json::from_value).transpose();
            (namespace.map_err(extract::malformed)?.unwrap_or_default(), Some(fields), None)
        }
        Target::List | Target::Scoped if caller.may_somewhere(permission) => return Ok(body),
        Target::List | Target::Scoped => return Err(refusal(caller, permission, "this", "any namespace")),
        Target::Host if caller.may_everywhere(permission) => return Ok(body),
        Target::Host => return Err(refusal(caller, permission, "this", "every namespace")),
    };
    let place = format!("the namespace {namespace}");
    let as_runner = rule.is_open_to_runners && is_runners_own(api, caller, target, &namespace, parts).await;
    if !as_runner && !caller.may(permission, &namespace) {
        let refusal = refusal(caller, permission, "this", &place);
        if rule.is_open_to_runners && caller.is_runner_in(&namespace) {
            return Err(refusal.hint("a VM that a runner made"));
        }
        return Err(refusal);
    }
    let is_operator = caller.may(Permission::Operate, &namespace);
    if rule.own_forks_only && !is_operator {
        check_removal(api, caller, as_runner, parts, &place).await?;
    }
    if !is_operator && let Some(open) = open_fields {
        if let Some(body) = body.take() {
            fields = Some(extract::json(body).await?);
        }
        let mut set = fields.iter().flatten().filter(|(_, value)| is_set(value));
        if let Some((field, _)) = set.find(|(field, _)| !open.contains(&field.as_str())) {
            return Err(refusal(
                caller,
                Permission::Operate,
                &format!("setting {}", text::quote(field)),
                &place,
            ));
        }
    }
    body.map_or_else(|| Ok(serde_json::to_vec(&fields)?.into()), Ok)
}

/// Whether the caller is a runner here, and the request is for a new VM or one that runners made.
async fn is_runners_own(
    api: &Services,
    caller: &Caller,
    target: Target,
    namespace: &Name,
    parts: &mut Parts,
) -> bool {
    if !caller.is_runner_in(namespace) {
        return false;
    } else if target == Target::NamespaceInBody {
        return true;
    }
    let Ok(vm) = extract::vm(parts).await.and_then(|vm| api.fleet.vm(&vm)) else { return false };
    // The name could pass to someone else's VM before the handler reads it.
    parts.extensions.insert(VmRef::Id(vm.id.clone()));
    caller.may_run_in(&vm)
}

/// Removing a fork can be taken back for a day. A purge cannot, and would take evidence with it.
async fn check_removal(
    api: &Services,
    caller: &Caller,
    as_runner: bool,
    parts: &mut Parts,
    place: &str,
) -> Result<()> {
    let vm = api.fleet.vm(&extract::vm(parts).await?)?;
    let is_own = as_runner || vm.forked_by.as_ref() == Some(&caller.name);
    if !is_own || vm.held {
        return Err(refusal(
            caller,
            Permission::Operate,
            "removing a VM that is held, or is not its own fork,",
            place,
        ));
    }
    let extract::Query(RemoveRequest { purge }) = extract::Query::from_request_parts(parts, &()).await?;
    if purge { Err(refusal(caller, Permission::Operate, "a purge", place)) } else { Ok(()) }
}

/// A VM that the caller cannot see gets the same words whether or not it exists.
fn namespace_of_vm(api: &Services, caller: &Caller, vm: &VmRef) -> Result<Name> {
    let namespace = match vm {
        VmRef::Name(name) => Some(name.namespace.clone()),
        VmRef::Id(_) => api.fleet.vm(vm).ok().map(|vm| vm.namespace),
    };
    let visible = namespace.filter(|namespace| caller.sees(namespace));
    visible.ok_or_else(|| Error::not_found(format!("there is no VM named {vm}")).hint("torpor ls"))
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

pub fn refusal(caller: &Caller, permission: Permission, what: &str, place: &str) -> Error {
    let roles = Vec::from_iter(permission.roles().map(Role::as_str)).join(" or ");
    let message = format!("{what} needs the role {roles} in {place}, which {} does not have", caller.name);
    Error::new(ErrorKind::Forbidden, message).safe("nothing was changed")
}

/// An item that names no namespace is left out.
async fn cut_down(response: Response, caller: &Caller, permission: Permission) -> Result<Response> {
    #[derive(serde::Deserialize)]
    struct Placed {
        namespace: Name,
    }
    let body = axum::body::to_bytes(response.into_body(), usize::MAX).await;
    let body = body.map_err(|error| Error::failed(error.to_string()))?;
    // As trees of values, ten thousand VMs would take several times the memory of their text.
    let mut items: Vec<&RawValue> = serde_json::from_slice(&body)?;
    items.retain(|item| {
        serde_json::from_str(item.get()).is_ok_and(|Placed { namespace }| caller.may(permission, &namespace))
    });
    Ok(Json(items).into_response())
}
