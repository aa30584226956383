//! Routes that look inside guests and back in time. None of them wakes a VM.

use std::time::Duration;

use axum::Json;
use axum::extract::State;

use super::Services;
use super::extract::{Body, Query, Reply};
use crate::model::units::Span;
use crate::model::*;
use crate::store::history::Selection;

type Api = State<Services>;

const USUAL_SPAN: Duration = Duration::from_secs(3600);

pub async fn processes(State(api): Api, caller: Caller, vm: VmRef) -> Reply<Vec<GuestProcess>> {
    let is_operator = caller.may(Permission::Operate, &api.fleet.vm(&vm)?.namespace);
    let mut processes = api.fleet.processes(&vm).await?;
    if !is_operator {
        for process in &mut processes {
            process.command.clone_from(&process.program);
        }
    }
    Ok(Json(processes))
}

pub async fn kill(State(api): Api, vm: VmRef, Body(request): Body<KillRequest>) -> Reply<()> {
    api.fleet.kill(&vm, &request).await.map(Json)
}

pub async fn timeline(
    State(api): Api,
    caller: Caller,
    Query(query): Query<TimelineQuery>,
) -> Reply<Vec<TimelineEntry>> {
    let waits = query.wait;
    let selection = select(&api, &caller, query)?;
    if !waits {
        return api.fleet.history.entries(&selection).map(Json);
    }
    let entries = api.closing.run_until_cancelled(api.fleet.history.next_entries(selection)).await;
    entries.unwrap_or_else(|| Err(Error::unavailable("the orchestrator has stopped"))).map(Json)
}

fn select(api: &Services, caller: &Caller, query: TimelineQuery) -> Result<Selection> {
    let limit = query.limit.unwrap_or(MOST_TIMELINE_ENTRIES);
    if !(1..=MOST_TIMELINE_ENTRIES).contains(&limit) {
        return Err(Error::invalid(format!(
            "one request gives from 1 to {MOST_TIMELINE_ENTRIES} entries, not {limit}"
        )));
    }
    let mut namespaces = caller.visible_namespaces();
    if let Some(only) = query.namespace {
        namespaces = Some(Vec::from_iter(caller.sees(&only).then_some(only)));
    }
    let (vm_id, vm_name) = match query.vm.as_deref().map(str::parse).transpose()? {
        None => (None, None),
        Some(VmRef::Id(id)) => (Some(id), None),
        Some(VmRef::Name(name)) => {
            match api.fleet.expand_id(&name, Intent::Look, |namespace| caller.sees(namespace))? {
                Some(id) => (Some(id), None),
                // The id finds what happened under a former name, and the name what happened to a deleted VM.
                None => (api.fleet.vm(&VmRef::Name(name.clone())).ok().map(|vm| vm.id), Some(name)),
            }
        }
    };
    let kinds =
        query.kinds.iter().flat_map(|kinds| kinds.split(',')).map(str::parse).collect::<Result<_>>()?;
    let TimelineQuery { by, since, until, after, .. } = query;
    Ok(Selection { vm_id, vm_name, namespaces, kinds, by, since, until, after, limit })
}

/// The host's points add up all namespaces, so a caller who sees only some gets the wakes alone.
pub async fn host_graphs(State(api): Api, caller: Caller, Query(query): Query<GraphQuery>) -> Reply<Graphs> {
    let mut graphs = api.fleet.history.graphs(None, span_of(&query)?)?;
    if !caller.sees_everything() {
        graphs.points.clear();
        graphs.wakes.retain(|wake| caller.sees(&wake.namespace));
    }
    Ok(Json(graphs))
}

pub async fn vm_graphs(State(api): Api, vm: VmRef, Query(query): Query<GraphQuery>) -> Reply<Graphs> {
    api.fleet.history.graphs(Some(&api.fleet.vm(&vm)?.id), span_of(&query)?).map(Json)
}

fn span_of(query: &GraphQuery) -> Result<Duration> {
    let longest = Span(RESOLUTIONS[RESOLUTIONS.len() - 1].reach);
    match query.span {
        Some(span) if span > longest => {
            Err(Error::invalid(format!("graphs go back for {longest}, not {span}")))
        }
        span => Ok(span.map_or(USUAL_SPAN, |span| span.0)),
    }
}

pub async fn disk(State(api): Api) -> Reply<DiskReport> {
    api.fleet.disk().await.map(Json)
}
