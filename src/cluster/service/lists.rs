//! Merges the nodes' lists and figures into the answers that one large host would give.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use axum::Json;
use axum::extract::Query;
use axum::response::Response;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::forward::Head;
use super::gather::{Gathered, add, gather};
use super::peers::Peers;
use crate::model::*;

/// How often a client that waits for the timeline has the nodes asked again.
const TIMELINE_POLL: Duration = Duration::from_secs(1);
/// An entry's id in a cluster is its time in milliseconds, followed by the last three digits of its own id.
const IDS_IN_A_MILLISECOND: u64 = 1000;

/// Answers with `merge`'s result, unless the request is refused.
pub async fn merged<T: Serialize>(
    peers: &Peers,
    head: &Head,
    merge: impl FnOnce(&Gathered) -> Result<T>,
) -> Result<Response> {
    match gather(peers, head).await? {
        Ok(gathered) => Ok(gathered.respond(Json(merge(&gathered)?))),
        Err(refusal) => Ok(*refusal),
    }
}

fn each<T: DeserializeOwned>(gathered: &Gathered) -> Result<Vec<T>> {
    gathered.answers.iter().map(|answer| answer.read()).collect()
}

fn items<T: DeserializeOwned>(gathered: &Gathered) -> Result<Vec<T>> {
    Ok(each::<Vec<T>>(gathered)?.into_iter().flatten().collect())
}

fn sum<T: Serialize + DeserializeOwned>(parts: impl IntoIterator<Item = T>) -> Result<T> {
    let mut total = Value::Null;
    for part in parts {
        add(&mut total, serde_json::to_value(part)?);
    }
    Ok(serde_json::from_value(total)?)
}

/// Sums the parts that have the same key, in the order of the keys.
fn sum_by<T: Serialize + DeserializeOwned, Key: Ord>(
    parts: Vec<T>,
    key: impl Fn(&T) -> Key,
) -> Result<Vec<T>> {
    let mut groups = BTreeMap::<Key, Vec<T>>::new();
    for part in parts {
        groups.entry(key(&part)).or_default().push(part);
    }
    groups.into_values().map(sum).collect()
}

pub fn total(gathered: &Gathered) -> Result<Value> {
    sum(each(gathered)?)
}

pub fn vms(gathered: &Gathered) -> Result<Vec<Vm>> {
    Ok(merge_vms(items(gathered)?))
}

/// During a move two nodes list the VM. The one that it is leaving counts until the other has it whole.
pub fn merge_vms(mut vms: Vec<Vm>) -> Vec<Vm> {
    vms.retain(|vm| vm.adopted_by.is_none());
    vms.sort_by_key(|vm| (vm.state == VmState::Creating, vm.tier == Some(Tier::Archive)));
    let mut seen = HashSet::new();
    vms.retain(|vm| seen.insert(vm.id.clone()));
    vms.sort_by_cached_key(|vm| (vm.state == VmState::Removed, vm.full_name()));
    vms
}

pub fn snapshots(gathered: &Gathered) -> Result<Vec<Snapshot>> {
    Ok(merge_snapshots(items(gathered)?))
}

pub fn merge_snapshots(mut snapshots: Vec<Snapshot>) -> Vec<Snapshot> {
    snapshots
        .sort_by_key(|snapshot| (snapshot.created_at, snapshot.id.clone(), snapshot.tier == Tier::Archive));
    snapshots.dedup_by(|a, b| a.id == b.id);
    snapshots
}

/// Of two records of one action, the one that has ended is the later.
pub fn merge_actions(mut actions: Vec<Action>) -> Vec<Action> {
    actions.sort_by_key(|action| (action.created_at, action.id.clone(), !action.state.has_ended()));
    actions.dedup_by(|a, b| a.id == b.id);
    actions
}

pub fn status(gathered: &Gathered) -> Result<Status> {
    merge_statuses(each(gathered)?, &gathered.silent)
}

/// The first node's stands for what cannot be added up.
pub fn merge_statuses(statuses: Vec<Status>, silent: &[String]) -> Result<Status> {
    let pid = statuses.first().map_or(0, |status| status.pid);
    let needs_repair = statuses.iter().any(|status| status.needs_repair);
    let all = text::count(statuses.len() + silent.len(), "node");
    let host = if silent.is_empty() { all } else { format!("{} of {all}", statuses.len()) };
    let total = sum(statuses.into_iter().map(|status| Status { pid: 0, ..status }))?;
    Ok(Status { pid, needs_repair, host, silent_nodes: silent.to_vec(), ..total })
}

pub fn disk(gathered: &Gathered) -> Result<DiskReport> {
    merge_disks(sum(each(gathered)?)?)
}

/// The savings are left out, because each is a command for one node.
fn merge_disks(joined: DiskReport) -> Result<DiskReport> {
    let mut parts = sum_by(joined.parts, |part| part.name.clone())?;
    parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
    Ok(DiskReport { parts, savings: Vec::new(), ..joined })
}

pub fn usage(gathered: &Gathered) -> Result<UsageReport> {
    let joined: UsageReport = sum(each(gathered)?)?;
    Ok(UsageReport {
        vms: sum_by(joined.vms, |vm| (vm.namespace.clone(), vm.name.clone(), vm.id.clone()))?,
        namespaces: sum_by(joined.namespaces, |usage| usage.namespace.clone())?,
        disk: joined.disk.map(merge_disks).transpose()?,
        ..joined
    })
}

pub fn graphs(gathered: &Gathered) -> Result<Graphs> {
    let each: Vec<Graphs> = each(gathered)?;
    let step_seconds = each.first().map_or(0, |graphs| graphs.step_seconds);
    let Graphs { points, mut wakes, .. } = sum(each)?;
    wakes.sort_by_key(|wake| wake.at);
    Ok(Graphs { step_seconds, points: sum_by(points, |point| point.at)?, wakes })
}

fn query_of<T: DeserializeOwned>(head: &Head) -> Option<T> {
    Query::try_from_uri(&head.parts.uri).ok().map(|Query(query)| query)
}

fn set_query(head: &mut Head, query: &impl Serialize) -> Result<()> {
    let fields: BTreeMap<String, Value> = serde_json::from_value(serde_json::to_value(query)?)?;
    let mut target = form_urlencoded::Serializer::new(String::new());
    for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        target.append_pair(&name, &value.as_str().map_or_else(|| value.to_string(), String::from));
    }
    head.target = format!("{}?{}", head.parts.uri.path(), target.finish());
    Ok(())
}

pub async fn actions(peers: &Peers, mut head: Head) -> Result<Response> {
    // The nodes themselves refuse a query that cannot be read.
    let filter: ActionFilter = query_of(&head).unwrap_or_default();
    if filter.before.is_some() {
        // Only one node knows that action, so the list is cut here.
        set_query(&mut head, &ActionFilter { before: None, limit: None, ..filter.clone() })?;
    }
    let merge = |gathered: &Gathered| {
        let mut actions = merge_actions(items(gathered)?);
        if let Some(before) = &filter.before {
            actions.truncate(actions.iter().position(|action| action.id == *before).unwrap_or_default());
        }
        let limit = filter.limit.map_or(usize::MAX, |limit| limit as usize);
        Ok(actions.split_off(actions.len().saturating_sub(limit)))
    };
    merged(peers, &head, merge).await
}

pub async fn timeline(peers: &Peers, mut head: Head) -> Result<Response> {
    let query = query_of::<TimelineQuery>(&head);
    if let Some(query) = &query {
        let since =
            query.after.map(|after| Timestamp::from_millis(after / IDS_IN_A_MILLISECOND)).max(query.since);
        set_query(
            &mut head,
            &TimelineQuery { since, after: query.after.map(|_| 0), wait: false, ..query.clone() },
        )?;
    }
    let query = query.unwrap_or_default();
    loop {
        let gathered = match gather(peers, &head).await? {
            Ok(gathered) => gathered,
            Err(refusal) => return Ok(*refusal),
        };
        let entries = merge_timelines(&gathered, &query)?;
        if !entries.is_empty() || !query.wait {
            return Ok(gathered.respond(Json(entries)));
        }
        tokio::time::sleep(TIMELINE_POLL).await;
    }
}

fn merge_timelines(gathered: &Gathered, query: &TimelineQuery) -> Result<Vec<TimelineEntry>> {
    let mut entries = Vec::new();
    for answer in &gathered.answers {
        for mut entry in answer.read::<Vec<TimelineEntry>>()? {
            entry.id = entry.at.millis() * IDS_IN_A_MILLISECOND + entry.id % IDS_IN_A_MILLISECOND;
            entry.message = format!("{}: {}", answer.peer.name(), entry.message);
            entries.push(entry);
        }
    }
    entries.retain(|entry| Some(entry.id) > query.after);
    entries.sort_by_key(|entry| entry.id);
    let limit = query.limit.unwrap_or(MOST_TIMELINE_ENTRIES) as usize;
    if query.after.is_some() {
        entries.truncate(limit);
    }
    Ok(entries.split_off(entries.len().saturating_sub(limit)))
}
