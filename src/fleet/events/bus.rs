//! Numbers events, sends them to every client, and keeps the recent ones that a new client's graphs need.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::broadcast;

use super::tally::Tally;
use crate::host;
use crate::model::{Change, Event, LogLine, Notice, Restore, Sample, VmId};

pub const RESTORES_SHOWN: usize = 1000;
const SAMPLES_SHOWN: usize = 300;
const LOG_LINES_SHOWN: usize = 500;
/// A client that falls further behind than this gets a new overview, or is told of the gap.
const BACKLOG: usize = 4096;

pub struct Bus {
    pub tally: Tally,
    sender: broadcast::Sender<Arc<Event>>,
    recent: Mutex<Recent>,
}

#[derive(Debug, Clone, Default)]
pub struct Recent {
    pub seq: u64,
    pub restores: VecDeque<Restore>,
    pub samples: VecDeque<Sample>,
    pub logs: VecDeque<LogLine>,
}

pub type Subscription = broadcast::Receiver<Arc<Event>>;

impl Default for Bus {
    fn default() -> Self {
        Self { tally: Tally::default(), sender: broadcast::Sender::new(BACKLOG), recent: Mutex::default() }
    }
}

impl Bus {
    pub fn publish(&self, change: Change) {
        let mut recent = self.recent.lock();
        match &change {
            Change::Restored(restore) => {
                self.tally.restored(restore);
                remember(&mut recent.restores, RESTORES_SHOWN, restore);
            }
            Change::Sample(sample) => remember(&mut recent.samples, SAMPLES_SHOWN, sample),
            Change::Log(line) => remember(&mut recent.logs, LOG_LINES_SHOWN, line),
            _ => {}
        }
        recent.seq += 1;
        let _ = self.sender.send(Arc::new(Event { seq: recent.seq, at: host::now(), change }));
    }

    /// Logs something that an operator should know, and tells the clients.
    pub fn warn(&self, vm_id: Option<&VmId>, message: String) {
        tracing::warn!("{message}");
        self.publish(Change::Warning(Notice { vm_id: vm_id.cloned(), message }));
    }

    /// Logs how slow work is getting on, and tells the clients.
    pub fn progress(&self, vm_id: Option<&VmId>, message: &str) {
        tracing::info!("{message}");
        self.publish(Change::Progress(Notice { vm_id: vm_id.cloned(), message: message.into() }));
    }

    pub fn subscribe(&self) -> Subscription {
        self.sender.subscribe()
    }

    /// Returns the recent history, and a subscription to every event after it.
    pub fn subscribe_with_history(&self) -> (Recent, Subscription) {
        let recent = self.recent.lock();
        (recent.clone(), self.sender.subscribe())
    }

    pub fn has_listeners(&self) -> bool {
        self.sender.receiver_count() > 0
    }

    /// Starts the log that clients get with the last lines of earlier orchestrators.
    pub fn recall_log(&self, mut lines: Vec<LogLine>) {
        lines.drain(..lines.len().saturating_sub(LOG_LINES_SHOWN));
        self.recent.lock().logs = lines.into();
    }

    /// Starts the history of wakes with those of earlier orchestrators.
    pub fn recall(&self, restores: Vec<Restore>) {
        self.recent.lock().restores = restores.into();
    }
}

fn remember<T: Clone>(history: &mut VecDeque<T>, limit: usize, item: &T) {
    if history.len() >= limit {
        history.pop_front();
    }
    history.push_back(item.clone());
}
