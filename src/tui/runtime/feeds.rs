//! Follows what the event stream does not carry, for as long as it is on screen.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::mpsc::Sender;
use tokio::time::sleep;

use crate::api::Client;
use crate::host;
use crate::model::filter::Filter;
use crate::model::units::Span;
use crate::model::{
    AuditEntry, Change, MOST_TIMELINE_ENTRIES, Result, ScriptRequest, TimelineQuery, VmId, VmRef,
};
use crate::tui::data::push_bounded;
use crate::tui::message::{Feed, Message, News};
use crate::tui::tables::events;

/// Every frame lays a guest's log out afresh.
const LONGEST_GUEST_LOG: usize = 64 << 10;
const KEPT_AUDIT_ENTRIES: usize = 2000;
/// News is sent no more often than this.
const PACE: Duration = Duration::from_millis(200);
/// How often what no event tells of is read again: for a VM's page, for the home's disk, and for the rest.
const PAGE_INTERVAL: Duration = Duration::from_secs(2);
const DISK_INTERVAL: Duration = Duration::from_secs(30);
const HOST_INTERVAL: Duration = Duration::from_secs(120);
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub async fn follow(client: Client, feed: Feed, to: Sender<Message>) {
    let tell = Teller { feed, to };
    loop {
        let ended = match &tell.feed {
            Feed::GuestLog(vm) => guest_log(&client, vm, &tell).await,
            Feed::Vm(vm) => {
                let vm = vm.clone().into();
                let describe = || async {
                    let vm = client.vm(&vm).await?;
                    Ok(News::Vm { connections: vm.connections.unwrap_or_default(), health: vm.health })
                };
                tell.every(PAGE_INTERVAL, describe).await
            }
            Feed::Processes(vm) => {
                let vm = vm.clone().into();
                tell.every(PAGE_INTERVAL, || async { client.processes(&vm).await.map(News::Processes) }).await
            }
            Feed::Graphs(vm, span) => {
                let interval = if vm.is_some() { PAGE_INTERVAL } else { HOST_INTERVAL };
                let (vm, span) = (vm.clone().map(VmRef::Id), Span(*span));
                tell.every(interval, || async { client.graphs(vm.as_ref(), span).await.map(News::Graphs) })
                    .await
            }
            Feed::Disk { .. } => {
                // The size changes several times in one operation.
                sleep(PACE).await;
                tell.every(DISK_INTERVAL, || async { client.disk().await.map(News::Disk) }).await
            }
            Feed::Caller => {
                tell.every(HOST_INTERVAL, || async { client.caller().await.map(News::Caller) }).await
            }
            Feed::Timeline(filter, namespace) => {
                // The pause spares the orchestrator a search for each letter that is typed.
                if !filter.is_empty() {
                    sleep(PACE).await;
                }
                let query = TimelineQuery { namespace: namespace.clone(), ..TimelineQuery::default() };
                timeline(&client, query, filter, &tell).await
            }
            Feed::History(query) => timeline(&client, (**query).clone(), &Filter::default(), &tell).await,
            Feed::Audit => audit(&client, &tell).await,
            Feed::Script { action, path, .. } => {
                // The pause spares the orchestrator the files that the reader only passes over.
                sleep(PACE).await;
                let script = client.script(action, &ScriptRequest { path: path.clone() }).await;
                return tell.news(script.map(News::Script)).await;
            }
        };
        if let Err(error) = ended {
            tell.news(Err(error)).await;
        }
        sleep(RETRY_AFTER).await;
    }
}

struct Teller {
    feed: Feed,
    to: Sender<Message>,
}

impl Teller {
    /// Returns only when a reading fails.
    async fn every<Reading: Future<Output = Result<News>>>(
        &self,
        interval: Duration,
        read: impl Fn() -> Reading,
    ) -> Result<()> {
        loop {
            self.news(Ok(read().await?)).await;
            sleep(interval).await;
        }
    }

    async fn news(&self, news: Result<News>) {
        let _ = self.to.send(Message::Fed(self.feed.clone(), news)).await;
    }
}

async fn guest_log(client: &Client, vm: &VmId, tell: &Teller) -> Result<()> {
    let (mut log, mut tail) = (client.follow_logs(&vm.clone().into()).await?, Vec::new());
    loop {
        let gather = async {
            while let Some(piece) = log.next().await? {
                keep_end(&mut tail, &piece);
            }
            Ok(())
        };
        let ended = tokio::time::timeout(PACE, gather).await;
        tell.news(Ok(News::GuestLog(String::from_utf8_lossy(&tail).into_owned()))).await;
        if let Ok(ended) = ended {
            return ended;
        }
        let Some(piece) = log.next().await? else { return Ok(()) };
        keep_end(&mut tail, &piece);
    }
}

/// Follows the latest entries that pass both the query and the filter. A filter is applied to the whole timeline.
async fn timeline(client: &Client, mut query: TimelineQuery, filter: &Filter, tell: &Teller) -> Result<()> {
    let kept = query.limit.unwrap_or(MOST_TIMELINE_ENTRIES) as usize;
    let mut entries = VecDeque::new();
    query.after = (!filter.is_empty()).then_some(0);
    loop {
        let page = client.timeline(&query).await?;
        let has_more = query.after.is_some() && page.len() == kept;
        query.after = page.last().map(|entry| entry.id).or(query.after).or(Some(0));
        let now = host::now();
        for entry in page.into_iter().filter(|entry| filter.matches(|key| events::value(entry, key, now))) {
            push_bounded(&mut entries, entry, kept);
        }
        query.wait = !has_more;
        if !has_more {
            tell.news(Ok(News::Timeline(entries.iter().cloned().collect()))).await;
            sleep(PACE).await;
        }
    }
}

fn keep_end(tail: &mut Vec<u8>, piece: &[u8]) {
    tail.extend_from_slice(piece);
    tail.drain(..tail.len().saturating_sub(LONGEST_GUEST_LOG));
}

async fn audit(client: &Client, tell: &Teller) -> Result<()> {
    let (mut changes, mut entries) = (client.changes().await?, VecDeque::<AuditEntry>::new());
    loop {
        // Only the lines that will be kept are parsed.
        let (mut lines, mut line) = (VecDeque::new(), Vec::new());
        let take = |piece: &[u8]| {
            for part in piece.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(part);
                if line.ends_with(b"\n") {
                    push_bounded(&mut lines, std::mem::take(&mut line), KEPT_AUDIT_ENTRIES);
                }
            }
            Ok(())
        };
        client.audit(entries.back().map_or(0, |entry| entry.seq), take).await?;
        for entry in lines.iter().filter_map(|line| serde_json::from_slice(line).ok()) {
            push_bounded(&mut entries, entry, KEPT_AUDIT_ENTRIES);
        }
        tell.news(Ok(News::Audit(entries.iter().cloned().collect()))).await;
        while matches!(changes.next().await?.change, Change::Sample(_) | Change::Status(_)) {}
        // Events that come meanwhile are covered by the next reading.
        let _ = tokio::time::timeout(PACE, async { while changes.next().await.is_ok() {} }).await;
    }
}
