//! Decides where a client's request to Torpor's API goes.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::Method;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use percent_encoding::percent_decode_str;

use super::context::Service;
use super::creation::{self, NewVm};
use super::forward::Head;
use super::locate::Location;
use super::peers::Port;
use super::questions::{Question, Subject};
use super::{actions, events, images, lists};
use crate::api::LARGEST_BODY;
use crate::api::network::NetworkPeer;
use crate::api::server::{parse_json, read_body};
use crate::model::*;

const LOCATED_AT_ONCE: usize = 16;

#[derive(Debug, PartialEq)]
enum Route {
    /// Every node gives the same answer.
    Anywhere,
    /// It is about one node, and a client of the Service cannot choose which.
    OneNode,
    Vm(String),
    /// It may give a VM a name, which must be free on every node.
    Naming(String),
    Fork(String),
    Action(ActionId),
    Create,
    Purge,
    Classify,
    Images,
    Merged(List),
}

#[derive(Debug, PartialEq)]
enum List {
    Events,
    Vms,
    Snapshots,
    Actions,
    Timeline,
    Status,
    Usage,
    Graphs,
    Disk,
}

fn route_of(method: &Method, path: &str) -> Route {
    let decode = |segment: &str| percent_decode_str(segment).decode_utf8_lossy().into_owned();
    let Some(path) = path.strip_prefix("/v1/") else { return Route::Anywhere };
    match (method.as_str(), Vec::from_iter(path.split('/')).as_slice()) {
        ("POST", ["vms", vm, "fork"]) => Route::Fork(decode(vm)),
        ("POST", ["vms", vm, "rename" | "recover"]) => Route::Naming(decode(vm)),
        (_, ["vms", vm, ..]) => Route::Vm(decode(vm)),
        (_, ["actions", id, ..]) => ActionId::parse(&decode(id)).map_or(Route::Anywhere, Route::Action),
        ("POST", ["vms"]) => Route::Create,
        ("POST", ["purge"]) => Route::Purge,
        ("POST", ["classify"]) => Route::Classify,
        ("POST" | "DELETE", ["images", ..]) => Route::Images,
        ("GET", ["events"]) => Route::Merged(List::Events),
        ("GET", ["vms"]) => Route::Merged(List::Vms),
        ("GET", ["snapshots"]) => Route::Merged(List::Snapshots),
        ("GET", ["actions"]) => Route::Merged(List::Actions),
        ("GET", ["timeline"]) => Route::Merged(List::Timeline),
        ("GET", ["status"]) => Route::Merged(List::Status),
        ("GET", ["usage"]) => Route::Merged(List::Usage),
        ("GET", ["graphs"]) => Route::Merged(List::Graphs),
        ("GET", ["disk"]) => Route::Merged(List::Disk),
        (_, ["stop" | "reload" | "adopt" | "prune" | "verify" | "metrics" | "audit", ..]) => Route::OneNode,
        _ => Route::Anywhere,
    }
}

/// What is checked here only spares the other nodes. The one that answers checks the request in full.
pub async fn route(
    service: &Service,
    client: &NetworkPeer,
    request: Request,
    next: Next,
) -> Result<Response> {
    let Ok(holder) = service.services.access.bearer(request.headers()) else {
        return Ok(next.run(request).await);
    };
    client.admit();
    let (caller, peers) = (&holder.caller, &service.peers);
    let route = route_of(request.method(), request.uri().path());
    let (head, body) = Head::of(request, Port::Api, client);
    let is_operator = caller.may_everywhere(Permission::Operate);
    match route {
        Route::Vm(vm) => {
            deliver(service, service.locator.locate(&Subject::Vm(vm)).await?, head, body, next).await
        }
        Route::Naming(vm) => name(service, caller, vm, head, body, next).await,
        Route::Fork(vm) => fork(service, caller, vm, head, body, next).await,
        Route::Action(id) if head.parts.method == Method::GET => {
            actions::follow(service, id, head, next).await
        }
        Route::Action(id) => {
            deliver(service, service.locator.locate(&Subject::Action(id)).await?, head, body, next).await
        }
        Route::Create => create(service, caller, head, body, next).await,
        Route::Classify => classify(service, head, body, next).await,
        Route::Purge if is_operator => purge(service, head, body, next).await,
        Route::Images if is_operator => images::change_everywhere(service, head, body).await,
        Route::Merged(List::Events) => events::stream(peers.clone(), head).await,
        Route::Merged(List::Vms) => lists::merged(peers, &head, lists::vms).await,
        Route::Merged(List::Snapshots) => lists::merged(peers, &head, lists::snapshots).await,
        Route::Merged(List::Actions) => lists::actions(peers, head).await,
        Route::Merged(List::Timeline) => lists::timeline(peers, head).await,
        Route::Merged(List::Status) => lists::merged(peers, &head, lists::status).await,
        Route::Merged(List::Usage) => lists::merged(peers, &head, lists::usage).await,
        Route::Merged(List::Graphs) => lists::merged(peers, &head, lists::graphs).await,
        Route::Merged(List::Disk) => lists::merged(peers, &head, lists::disk).await,
        Route::OneNode => {
            Err(Error::conflict("each node of a cluster has its own, and the Service chooses none")
                .safe("nothing was changed")
                .hint("kubectl -n torpor-system exec POD -- torpor ..., in that node's pod"))
        }
        Route::Anywhere | Route::Purge | Route::Images => Ok(head.answer_here(body, next).await),
    }
}

async fn deliver(
    service: &Service,
    to: Option<Location>,
    head: Head,
    body: Body,
    next: Next,
) -> Result<Response> {
    head.deliver(&service.peers, to.as_ref().map(|to| &*to.peer), body, next).await
}

async fn create(service: &Service, caller: &Caller, head: Head, body: Body, next: Next) -> Result<Response> {
    let body = read_body(body, LARGEST_BODY).await?;
    let is_allowed = |request: &CreateRequest| {
        caller.may(Permission::Work, &request.namespace) || caller.is_runner_in(&request.namespace)
    };
    let Some(request) = parse_json(&body).ok().filter(is_allowed) else {
        return Ok(head.answer_here(body.into(), next).await);
    };
    service.services.access.count_request(caller)?;
    let memory = request.memory.unwrap_or(service.services.fleet.settings().config.defaults.memory);
    let name = FullName { namespace: request.namespace.clone(), name: request.name.clone() };
    let new = NewVm { namespace: request.namespace, name: Some(request.name), memory_bytes: memory.0 };
    creation::create(service, head, body, new).await.with_context(|| format!("cannot create {name}"))
}

async fn name(
    service: &Service,
    caller: &Caller,
    vm: String,
    head: Head,
    body: Body,
    next: Next,
) -> Result<Response> {
    let location = service.locator.locate(&Subject::Vm(vm)).await?;
    let body = read_body(body, LARGEST_BODY).await?;
    if let Some(Location { peer, found }) = &location
        && caller.may(Permission::Operate, &found.namespace)
        && let Ok(RecoverRequest { name }) = parse_json(&body)
    {
        let name = FullName { namespace: found.namespace.clone(), name: name.unwrap_or(found.name.clone()) };
        // Without the API server it cannot be told, and that is no reason to refuse.
        if let Err(error) = creation::check_namespace(service, &name.namespace).await
            && error.kind == ErrorKind::Conflict
        {
            return Err(error);
        }
        let survey = service.locator.survey(&Subject::Vm(name.to_string())).await;
        // The node that has the VM knows best of its own names.
        if survey.best.is_some_and(|best| best.peer.name() != peer.name()) {
            creation::check_name_is_free(service, &name).await?;
        }
    }
    deliver(service, location, head, body.into(), next).await
}

/// Forks stay beside their parent, and their numbers must not be those of earlier forks that have moved away.
async fn fork(
    service: &Service,
    caller: &Caller,
    vm: String,
    mut head: Head,
    body: Body,
    next: Next,
) -> Result<Response> {
    let location = service.locator.locate(&Subject::Vm(vm)).await?;
    let mut body = read_body(body, LARGEST_BODY).await?;
    if let Some(Location { found, .. }) = &location
        && caller.sees(&found.namespace)
        && let Ok(mut request) = parse_json::<ForkRequest>(&body)
    {
        let namespace = found.namespace.clone();
        if let Some(name) = request.name {
            creation::check_name_is_free(service, &FullName { namespace, name }).await?;
        } else {
            let prefix = request.prefix.clone().unwrap_or(found.name.clone());
            let highest =
                service.peers.highest::<u32>(&Question::HighestForkNumber { namespace, prefix }).await;
            request.first_number =
                request.first_number.max(highest.and_then(|(_, number)| number.checked_add(1)));
            body = serde_json::to_vec(&request)?.into();
            head.forget_length();
        }
    }
    deliver(service, location, head, body.into(), next).await
}

async fn classify(service: &Service, head: Head, body: Body, next: Next) -> Result<Response> {
    let body = read_body(body, LARGEST_BODY).await?;
    let mut location = None;
    if let Ok(ClassifyRequest { namespace, vm: Some(name), .. }) = parse_json(&body) {
        location = service.locator.locate(&Subject::Vm(FullName { namespace, name }.to_string())).await?;
    }
    deliver(service, location, head, body.into(), next).await
}

/// Each node purges its own VMs, and the outcomes are put back in the order given.
async fn purge(service: &Service, mut head: Head, body: Body, next: Next) -> Result<Response> {
    let body = read_body(body, LARGEST_BODY).await?;
    let request =
        parse_json::<PurgeRequest>(&body).ok().filter(|request| request.vms.len() <= MAX_PURGES_AT_ONCE);
    let Some(PurgeRequest { vms }) = request else { return Ok(head.answer_here(body.into(), next).await) };
    head.forget_length();
    let locate = |vm: String| async move { service.locator.locate(&Subject::Vm(vm)).await };
    let locations: Vec<_> = stream::iter(vms.clone()).map(locate).buffered(LOCATED_AT_ONCE).collect().await;
    let mut outcomes = BTreeMap::new();
    let mut by_node = BTreeMap::<String, Vec<usize>>::new();
    for (index, location) in locations.into_iter().enumerate() {
        match location {
            Ok(location) => {
                let peer = location.map_or(service.peers.own.clone(), |location| location.peer);
                by_node.entry(peer.name().into()).or_default().push(index);
            }
            Err(error) => drop(outcomes.insert(index, PurgeOutcome::Error(error.context(&vms[index])))),
        }
    }
    for (node, indices) in by_node {
        let part = PurgeRequest { vms: indices.iter().map(|&index| vms[index].clone()).collect() };
        let purged = purge_on(service, &head, &node, &part).await;
        let purged = purged.unwrap_or_else(|error| vec![PurgeOutcome::Error(error); indices.len()]);
        outcomes.extend(indices.into_iter().zip(purged));
    }
    Ok(Json(Vec::from_iter(outcomes.into_values())).into_response())
}

async fn purge_on(
    service: &Service,
    head: &Head,
    node: &str,
    request: &PurgeRequest,
) -> Result<Vec<PurgeOutcome>> {
    let answer =
        head.send(&service.peers, &*service.peers.named(node)?, serde_json::to_vec(request)?.into()).await?;
    if !answer.status().is_success() {
        return Err(images::error_of(answer).await);
    }
    parse_json(&read_body(answer.into_body(), usize::MAX).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_route_that_depends_on_the_node_is_sent_somewhere() {
        let mut anywhere = Vec::new();
        for (method, path) in crate::api::server::methods_and_paths() {
            let example = path.replace("{vm}", "team%2Fa").replace("{action}", "act-0123456789ab");
            match route_of(&method, &example) {
                Route::Anywhere => anywhere.push(path.trim_start_matches("/v1/")),
                Route::Vm(vm) | Route::Naming(vm) | Route::Fork(vm) => assert_eq!(vm, "team/a"),
                _ => {}
            }
        }
        let same_on_every_node = [
            "health",
            "openapi.json",
            "addresses",
            "caller",
            "tokens",
            "tokens",
            "tokens/{token}",
            "images",
            "archive",
        ];
        assert_eq!(anywhere, same_on_every_node);
    }
}
