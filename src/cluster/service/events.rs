//! Merges the nodes' event streams into one. When a node comes or goes, it starts afresh with a new overview.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream, SelectAll};
use tokio::sync::mpsc;

use super::forward::{Head, pass_on};
use super::gather::warning_about;
use super::lists::{merge_actions, merge_snapshots, merge_statuses, merge_vms};
use super::peers::{Peer, Peers};
use crate::api::Events;
use crate::api::server::LINES_MEDIA_TYPE;
use crate::host;
use crate::model::{Change, Error, Event, LogLine, Notice, Overview, Result, Sample, Status, VmId, VmState};

const OPEN_PATIENCE: Duration = Duration::from_secs(30);
const REOPEN_AFTER: Duration = Duration::from_millis(500);
/// A node whose stream could not be opened is tried again after this time, even if it never seemed to be down.
const RETRY_SILENT_AFTER: Duration = Duration::from_secs(15);
/// The nodes' samples become one in each step of this length.
const SAMPLE_STEP: Duration = Duration::from_secs(1);

/// One node's stream, with the overview that opened it.
struct Source {
    name: String,
    overview: Option<Box<Overview>>,
    events: Events,
}

struct Sources {
    opened: Vec<Source>,
    silent: Vec<String>,
    /// One of the silent nodes is not known to be down.
    is_worth_retrying: bool,
}

pub async fn stream(peers: Arc<Peers>, head: Head) -> Result<Response> {
    let with_overviews = !head.parts.uri.query().is_some_and(|query| query.contains("overview=false"));
    let mut changes = peers.changes();
    let mut sources = match open_all(&peers, &head, with_overviews).await? {
        Ok(sources) => sources,
        Err(refusal) => return Ok(*refusal),
    };
    let (lines, mut receiver) = mpsc::channel(64);
    let client_has_gone = lines.clone();
    let pump = async move {
        let mut output = Output { lines, seq: 0 };
        loop {
            tokio::select! {
                passed = pass_on_events(sources, &mut output) => passed?,
                _ = changes.changed() => {}
            }
            tokio::time::sleep(REOPEN_AFTER).await;
            changes.mark_unchanged();
            sources = open_all(&peers, &head, with_overviews)
                .await?
                .map_err(|_| Error::unavailable("it was refused"))?;
            if !with_overviews {
                output
                    .send(Change::Gap(notice(
                        "a node came or went, and events may have been left out".into(),
                    )))
                    .await?;
            }
        }
    };
    tokio::spawn(async move {
        tokio::select! {
            ended = pump => ended,
            () = client_has_gone.closed() => Ok::<(), Error>(()),
        }
    });
    let lines = stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok::<Vec<u8>, Error>);
    Ok(([(header::CONTENT_TYPE, LINES_MEDIA_TYPE)], Body::from_stream(lines)).into_response())
}

fn notice(message: String) -> Notice {
    Notice { vm_id: None, message }
}

struct Output {
    lines: mpsc::Sender<Vec<u8>>,
    seq: u64,
}

impl Output {
    async fn send(&mut self, change: Change) -> Result<()> {
        let mut line = serde_json::to_vec(&Event { seq: self.seq + 1, at: host::now(), change })?;
        line.push(b'\n');
        self.lines.send(line).await.map_err(|_| Error::unavailable("the client has gone"))?;
        self.seq += 1;
        Ok(())
    }
}

/// A request that this node refuses is refused as a whole, with that answer.
async fn open_all(
    peers: &Peers,
    head: &Head,
    with_overviews: bool,
) -> Result<Result<Sources, Box<Response>>> {
    let all = peers.all();
    let outcomes = join_all(all.iter().map(|peer| open(peers, peer, head, with_overviews))).await;
    let mut sources = Sources { opened: Vec::new(), silent: Vec::new(), is_worth_retrying: false };
    for (peer, outcome) in all.iter().zip(outcomes) {
        match outcome {
            Ok(Ok(source)) => sources.opened.push(source),
            Ok(Err(refusal)) if peers.is_own(peer) => return Ok(Err(refusal)),
            Err(error) if peers.is_own(peer) => return Err(error),
            _ if peer.member.is_drained => {}
            _ => {
                sources.is_worth_retrying |= !peer.is_down();
                sources.silent.push(peer.name().into());
            }
        }
    }
    Ok(Ok(sources))
}

async fn open(
    peers: &Peers,
    peer: &Peer,
    head: &Head,
    with_overviews: bool,
) -> Result<Result<Source, Box<Response>>> {
    if peer.is_down() {
        return Err(Error::unavailable("it is down"));
    }
    let opening = async {
        let answer =
            head.request_to(peers, peer)?.send().await.map_err(|error| peers.explain(peer, &error))?;
        if !answer.status().is_success() {
            return Ok(Err(Box::new(pass_on(answer))));
        }
        let mut source = Source { name: peer.name().into(), overview: None, events: Events::new(answer) };
        if with_overviews && let Change::Overview(overview) = source.events.next().await?.change {
            source.overview = Some(overview);
        }
        Ok(Ok(source))
    };
    tokio::time::timeout(OPEN_PATIENCE, opening)
        .await
        .unwrap_or_else(|_| Err(Error::unavailable("it did not answer")))
}

/// Returns when the streams must be opened afresh.
async fn pass_on_events(sources: Sources, output: &mut Output) -> Result<()> {
    let mut merger = Merger {
        names: sources.opened.iter().map(|source| source.name.clone()).collect(),
        silent: sources.silent.clone(),
        ..Merger::default()
    };
    let mut overviews = Vec::new();
    let mut events = SelectAll::<BoxStream<(usize, Result<Event>)>>::new();
    for (index, source) in sources.opened.into_iter().enumerate() {
        overviews.extend(source.overview.map(|overview| (index, *overview)));
        let next = move |mut events: Events| async move { Some(((index, events.next().await), events)) };
        events.push(stream::unfold(source.events, next).boxed());
    }
    if !overviews.is_empty() {
        output.send(Change::Overview(Box::new(merger.overview(overviews)?))).await?;
    }
    if let Some(warning) = warning_about(&sources.silent) {
        output.send(Change::Warning(notice(warning))).await?;
    }
    let mut sample_step = tokio::time::interval(SAMPLE_STEP);
    let mut retry = std::pin::pin!(tokio::time::sleep(RETRY_SILENT_AFTER));
    loop {
        let change = tokio::select! {
            event = events.next() => match event {
                Some((node, Ok(event))) if !matches!(event.change, Change::Overview(_)) => merger.merge(node, event.change)?,
                _ => return Ok(()),
            },
            _ = sample_step.tick() => merger.take_sample().map(Change::Sample),
            () = &mut retry, if sources.is_worth_retrying => return Ok(()),
        };
        if let Some(change) = change {
            output.send(change).await?;
        }
    }
}

/// Turns the nodes' changes into those of one host. Nodes are known by their index in `names`.
#[derive(Default)]
struct Merger {
    names: Vec<String>,
    silent: Vec<String>,
    /// The node whose word counts for each VM. It is absent while a VM passes from one to another.
    holders: HashMap<VmId, Option<usize>>,
    statuses: BTreeMap<usize, Status>,
    samples: BTreeMap<usize, Sample>,
    has_new_sample: bool,
}

impl Merger {
    fn overview(&mut self, overviews: Vec<(usize, Overview)>) -> Result<Overview> {
        let (mut vms, mut snapshots, mut actions, mut restores) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut samples, mut logs) = (Vec::new(), Vec::new());
        for (node, overview) in overviews {
            self.statuses.insert(node, overview.status);
            vms.extend(overview.vms);
            snapshots.extend(overview.snapshots);
            actions.extend(overview.actions);
            restores.extend(overview.restores);
            samples.extend(overview.samples.into_iter().map(|sample| (node, sample)));
            logs.extend(overview.logs.into_iter().map(|line| self.with_node(node, line)));
        }
        let vms = merge_vms(vms);
        let index_of =
            |name: &Option<String>| self.names.iter().position(|known| Some(known) == name.as_ref());
        self.holders = vms.iter().map(|vm| (vm.id.clone(), index_of(&vm.node))).collect();
        restores.sort_by_key(|restore| restore.at);
        logs.sort_by_key(|line| line.at);
        samples.sort_by_key(|(_, sample)| sample.at);
        let step_of = |sample: &Sample| u128::from(sample.at.millis()) / SAMPLE_STEP.as_millis();
        let mut merged_samples = Vec::new();
        for step in samples.chunk_by(|(_, a), (_, b)| step_of(a) == step_of(b)) {
            self.samples.extend(step.iter().cloned());
            self.has_new_sample = true;
            merged_samples.extend(self.take_sample());
        }
        Ok(Overview {
            status: merge_statuses(self.statuses.values().cloned().collect(), &self.silent)?,
            vms,
            snapshots: merge_snapshots(snapshots),
            actions: merge_actions(actions),
            restores,
            samples: merged_samples,
            logs,
        })
    }

    fn with_node(&self, node: usize, line: LogLine) -> LogLine {
        LogLine { message: format!("{}: {}", self.names[node], line.message), ..line }
    }

    fn is_held_elsewhere(&self, id: &VmId, node: usize) -> bool {
        self.holders.get(id).is_some_and(|holder| *holder != Some(node))
    }

    fn merge(&mut self, node: usize, change: Change) -> Result<Option<Change>> {
        Ok(match change {
            Change::Vm(vm) if vm.adopted_by.is_some() => {
                if !self.is_held_elsewhere(&vm.id, node) {
                    self.holders.insert(vm.id, None);
                }
                None
            }
            // An adoption lists the VM before it is sure to succeed.
            Change::Vm(vm) if vm.state == VmState::Creating && self.is_held_elsewhere(&vm.id, node) => None,
            Change::Vm(vm) => {
                self.holders.insert(vm.id.clone(), Some(node));
                Some(Change::Vm(vm))
            }
            Change::VmDeleted(id) if self.is_held_elsewhere(&id, node) => None,
            Change::VmDeleted(id) => {
                self.holders.remove(&id);
                Some(Change::VmDeleted(id))
            }
            Change::Status(status) => {
                self.statuses.insert(node, status);
                if self.statuses.len() < self.names.len() {
                    return Ok(None);
                }
                Some(Change::Status(merge_statuses(self.statuses.values().cloned().collect(), &self.silent)?))
            }
            Change::Sample(sample) => {
                self.samples.insert(node, sample);
                self.has_new_sample = true;
                None
            }
            Change::Log(line) => Some(Change::Log(self.with_node(node, line))),
            other => Some(other),
        })
    }

    /// The latest sample of each node, as one.
    fn take_sample(&mut self) -> Option<Sample> {
        if !std::mem::take(&mut self.has_new_sample) {
            return None;
        }
        Some(Sample {
            at: self.samples.values().map(|sample| sample.at).max()?,
            released_bytes: self.samples.values().map(|sample| sample.released_bytes).sum(),
            vms: self.samples.values().flat_map(|sample| sample.vms.clone()).collect(),
        })
    }
}
