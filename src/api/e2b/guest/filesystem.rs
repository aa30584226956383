//! Calls that look at, move, remove and watch a sandbox's files.

use axum::Json;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::stream;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Visit;
use super::connect::{self, Timing};
use crate::api::e2b::auth;
use crate::api::e2b::failure::{Answer, Failure, read_json};
use crate::guest::wire::{PathChange, PathEntry, PathEvent, PathOperation, PathReply, Watch};
use crate::host;
use crate::model::units::{MIB, Size};
use crate::model::{Error, Timestamp};

/// An answer is one JSON message, which is in memory whole.
const LARGEST_ANSWER: u64 = 32 * MIB;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PathCall {
    path: String,
    depth: u32,
    recursive: bool,
    include_entry: bool,
}

impl From<PathCall> for Watch {
    fn from(call: PathCall) -> Self {
        Self { path: call.path, is_recursive: call.recursive, with_entries: call.include_entry }
    }
}

pub fn name_of(entry: &PathEntry) -> &str {
    entry.path.rsplit('/').next().unwrap_or_default()
}

fn describe(entry: &PathEntry) -> Value {
    let kind = match (&entry.target, entry.is_directory) {
        (Some(_), _) => 'L',
        (None, true) => 'd',
        (None, false) => '-',
    };
    let bits = "rwxrwxrwx".chars().zip((0..9).rev());
    let bits = bits.map(|(letter, bit)| if entry.mode >> bit & 1 == 1 { letter } else { '-' });
    json!({
        "name": name_of(entry),
        "path": entry.path,
        "type": if entry.is_directory { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
        "size": entry.size.min(i64::MAX as u64).to_string(),
        "mode": entry.mode,
        "permissions": String::from_iter([kind].into_iter().chain(bits)),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": Timestamp::from_millis(entry.modified_unix_ms),
        "symlinkTarget": entry.target,
        "metadata": entry.metadata,
    })
}

fn describe_event(event: &PathEvent) -> Value {
    let kind = match event.change {
        PathChange::Created => "EVENT_TYPE_CREATE",
        PathChange::Written => "EVENT_TYPE_WRITE",
        PathChange::Removed => "EVENT_TYPE_REMOVE",
        PathChange::RenamedAway => "EVENT_TYPE_RENAME",
        PathChange::AttributesChanged => "EVENT_TYPE_CHMOD",
    };
    json!({ "name": event.name, "type": kind, "entry": event.entry.as_ref().map(describe) })
}

/// Runs an operation to its end, and answers with its entries or its events as the array `field`.
async fn collect(visit: &Visit, operation: PathOperation, field: &str) -> Answer<Response> {
    let mut tool = visit.path_tool(operation).await?;
    // As trees of values, the items would take several times the memory of their text.
    let mut items = String::new();
    while let Some(reply) = tool.reply().await? {
        let item = match reply {
            PathReply::Entry(entry) => describe(&entry),
            PathReply::Event(event) => describe_event(&event),
            _ => return Err(Error::failed("the guest's file tool gave a reply of the wrong kind").into()),
        };
        items += if items.is_empty() { "" } else { "," };
        items += &item.to_string();
        if items.len() as u64 > LARGEST_ANSWER {
            return Err(Failure::invalid(format!(
                "the list is larger than {}; ask for less depth",
                Size(LARGEST_ANSWER)
            )));
        }
    }
    let json = format!(r#"{{"{field}":[{items}]}}"#);
    Ok(axum::response::IntoResponse::into_response(([("content-type", "application/json")], json)))
}

async fn one_entry(visit: &Visit, operation: PathOperation) -> Answer<Json<Value>> {
    Ok(Json(json!({ "entry": describe(&visit.path_tool(operation).await?.entry().await?) })))
}

async fn finish(visit: &Visit, operation: PathOperation) -> Answer<()> {
    visit.path_tool(operation).await?.reply().await?;
    Ok(())
}

pub async fn stat(visit: Visit, body: Body) -> Answer<Json<Value>> {
    one_entry(&visit, PathOperation::Stat(read_json::<PathCall>(body).await?.path)).await
}

pub async fn make_directory(visit: Visit, body: Body) -> Answer<Json<Value>> {
    let PathCall { path, .. } = read_json(body).await?;
    visit.audit(auth::operation("make directory", [format!("path={path}")]));
    one_entry(&visit, PathOperation::MakeDirectory(path)).await
}

#[derive(Deserialize)]
struct Move {
    source: String,
    destination: String,
}

pub async fn rename(visit: Visit, body: Body) -> Answer<Json<Value>> {
    let Move { source: from, destination: to } = read_json(body).await?;
    visit.audit(auth::operation("move file", [format!("from={from}"), format!("to={to}")]));
    one_entry(&visit, PathOperation::Move { from, to }).await
}

pub async fn list(visit: Visit, body: Body) -> Answer<Response> {
    let PathCall { path, depth, .. } = read_json(body).await?;
    collect(&visit, PathOperation::List { path, depth }, "entries").await
}

pub async fn remove(visit: Visit, body: Body) -> Answer<Json<Value>> {
    let PathCall { path, .. } = read_json(body).await?;
    // An empty path stands for the user's home, which nobody means to remove by leaving a field out.
    if path.is_empty() {
        return Err(Failure::invalid("the request names no path to remove"));
    }
    visit.audit(auth::operation("remove file", [format!("path={path}")]));
    finish(&visit, PathOperation::Remove(path)).await.map(|()| Json(json!({})))
}

pub async fn watch(visit: Visit, headers: HeaderMap, body: Body) -> Answer<Response> {
    let timing = Timing::of(&headers);
    let call: PathCall = connect::only_message(body).await?;
    let tool = visit.path_tool(PathOperation::Watch(call.into())).await?;
    let events = stream::try_unfold((visit, tool), async |(visit, mut tool)| {
        let message = match tool.reply().await {
            Ok(Some(PathReply::Ready)) => json!({ "start": {} }),
            Ok(Some(PathReply::Event(event))) => json!({ "filesystem": describe_event(&event) }),
            Ok(_) => return Ok(None),
            Err(error) => {
                return Err(visit.server.sandboxes.running(&visit.vm.id).err().unwrap_or(error.into()));
            }
        };
        Ok(Some((message, (visit, tool))))
    });
    Ok(timing.stream(events, json!({ "keepalive": {} })))
}

pub async fn start_watcher(visit: Visit, body: Body) -> Answer<Json<Value>> {
    let call: PathCall = read_json(body).await?;
    let id = u64::from_le_bytes(host::random());
    finish(&visit, PathOperation::StartWatcher { id, watch: call.into() }).await?;
    Ok(Json(json!({ "watcherId": id.to_string() })))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Watcher {
    watcher_id: String,
}

async fn watcher_of(body: Body) -> Answer<u64> {
    let Watcher { watcher_id } = read_json(body).await?;
    Ok(watcher_id.parse().map_err(|_| Error::not_found("the sandbox has no such watcher"))?)
}

pub async fn watcher_events(visit: Visit, body: Body) -> Answer<Response> {
    collect(&visit, PathOperation::WatcherEvents(watcher_of(body).await?), "events").await
}

pub async fn stop_watcher(visit: Visit, body: Body) -> Answer<Json<Value>> {
    finish(&visit, PathOperation::StopWatcher(watcher_of(body).await?)).await.map(|()| Json(json!({})))
}
