//! Follows what the event stream does not carry, for as long as it is on screen.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::mpsc::Sender;
use tokio::time::sleep;

use crate::api::Client;
use crate::model::{AuditEntry, Change, Result, ScriptRequest, VmId};
use crate::tui::data::push_bounded;
use crate::tui::message::{Feed, Message, News};

/// Every frame lays a guest's log out afresh.
const LONGEST_GUEST_LOG: usize = 64 << 10;
const KEPT_AUDIT_ENTRIES: usize = 2000;
/// News is sent no more often than this.
const PACE: Duration = Duration::from_millis(200);
const CONNECTIONS_EVERY: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub async fn follow(client: Client, feed: Feed, to: Sender<Message>) {
    let tell = Teller { feed, to };
    loop {
        let ended = match &tell.feed {
            Feed::GuestLog(vm) => guest_log(&client, vm, &tell).await,
            Feed::Connections(vm) => connections(&client, vm, &tell).await,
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

/// No event tells of the bytes on a connection, so this asks again and again.
async fn connections(client: &Client, vm: &VmId, tell: &Teller) -> Result<()> {
    let mut told = Vec::new();
    loop {
        let connections = client.vm(&vm.clone().into()).await?.connections.unwrap_or_default();
        if connections != told {
            told.clone_from(&connections);
            tell.news(Ok(News::Connections(connections))).await;
        }
        sleep(CONNECTIONS_EVERY).await;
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
        client.audit(entries.back().map_or(0, |it| it.seq), take).await?;
        for entry in lines.iter().filter_map(|line| serde_json::from_slice(line).ok()) {
            push_bounded(&mut entries, entry, KEPT_AUDIT_ENTRIES);
        }
        tell.news(Ok(News::Audit(entries.iter().cloned().collect()))).await;
        while matches!(changes.next().await?.change, Change::Sample(_) | Change::Status(_)) {}
        // Events that come meanwhile are covered by the next reading.
        let _ = tokio::time::timeout(PACE, async { while changes.next().await.is_ok() {} }).await;
    }
}
