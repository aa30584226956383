//! What bears on one VM's egress beside its rules: grants to gated commands, and a hold on its way.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::pace::Pace;
use crate::model::EgressRule;

const WARNING_STEP: Duration = Duration::from_secs(10);
const WARNING_BURST: u32 = 10;
/// A lookup takes a thread of the pool that snapshots use too.
const MOST_LOOKUPS: usize = 4;

pub struct Egress {
    /// Open connections are judged again whenever this is touched.
    exceptions: watch::Sender<Exceptions>,
    lookups: Arc<Semaphore>,
    warnings: Mutex<Pace>,
    is_announcing: AtomicBool,
}

#[derive(Default)]
pub(super) struct Exceptions {
    grants: BTreeMap<u64, Grant>,
    grants_made: u64,
    /// How many holds have been asked for and are not committed yet.
    pending_holds: u32,
}

struct Grant {
    /// Absent until the command has started.
    command: Option<u64>,
    rules: Vec<EgressRule>,
}

impl Default for Egress {
    fn default() -> Self {
        Self {
            exceptions: watch::Sender::default(),
            lookups: Arc::new(Semaphore::new(MOST_LOOKUPS)),
            warnings: Mutex::new(Pace::new(WARNING_STEP, WARNING_BURST)),
            is_announcing: AtomicBool::new(false),
        }
    }
}

impl Egress {
    /// Cuts the connections that are no longer allowed.
    pub fn rules_changed(&self) {
        self.exceptions.send_modify(|_| {});
    }

    pub(super) fn watch_rules(&self) -> watch::Receiver<Exceptions> {
        self.exceptions.subscribe()
    }

    /// Allows nothing while `work` runs.
    pub async fn shut_during<T>(&self, work: impl Future<Output = T>) -> T {
        self.exceptions.send_modify(|exceptions| exceptions.pending_holds += 1);
        let outcome = work.await;
        self.exceptions.send_modify(|exceptions| exceptions.pending_holds -= 1);
        outcome
    }

    pub(super) fn is_shut(&self) -> bool {
        self.exceptions.borrow().pending_holds > 0
    }

    pub(super) async fn shut(&self) {
        let _ = self.exceptions.subscribe().wait_for(|exceptions| exceptions.pending_holds > 0).await;
    }

    /// Take the grant before its command is spawned, and `bind` it straight after. In between, the
    /// connections of gated commands wait, so that none is refused for coming early.
    pub fn grant(self: Arc<Self>, rules: Vec<EgressRule>) -> EgressGrant {
        let mut number = 0;
        self.exceptions.send_modify(|exceptions| {
            exceptions.grants_made += 1;
            number = exceptions.grants_made;
            exceptions.grants.insert(number, Grant { command: None, rules });
        });
        EgressGrant { egress: self, number }
    }

    /// Waits until it is known whether this command has a grant.
    pub(super) async fn wait_for_grant(&self, command: u64) {
        let is_known = |exceptions: &Exceptions| {
            let commands = || exceptions.grants.values().map(|grant| grant.command);
            commands().any(|bound| bound == Some(command)) || commands().all(|bound| bound.is_some())
        };
        let _ = self.exceptions.subscribe().wait_for(is_known).await;
    }

    pub(super) fn granted_to(&self, command: u64) -> Vec<EgressRule> {
        let exceptions = self.exceptions.borrow();
        let own = exceptions.grants.values().filter(|grant| grant.command == Some(command));
        own.flat_map(|grant| grant.rules.iter().cloned()).collect()
    }

    pub(super) async fn turn_to_look_up(&self) -> Option<OwnedSemaphorePermit> {
        self.lookups.clone().acquire_owned().await.ok()
    }

    /// Whether one more refusal may be logged, so that a guest cannot flood the log.
    pub(super) fn may_warn(&self) -> bool {
        self.warnings.lock().allows(Instant::now())
    }

    /// Returns false if an announcement of refusals is already on its way.
    pub(super) fn begin_announcing(&self) -> bool {
        !self.is_announcing.swap(true, Ordering::SeqCst)
    }

    pub(super) fn end_announcing(&self) {
        self.is_announcing.store(false, Ordering::SeqCst);
    }
}

/// Further rules for one gated command. Dropping it cuts the connections that needed them.
pub struct EgressGrant {
    egress: Arc<Egress>,
    number: u64,
}

impl EgressGrant {
    pub fn bind(&self, command: u64) {
        self.egress.exceptions.send_modify(|exceptions| {
            exceptions.grants.entry(self.number).and_modify(|grant| grant.command = Some(command));
        });
    }
}

impl Drop for EgressGrant {
    fn drop(&mut self) {
        self.egress.exceptions.send_modify(|exceptions| {
            exceptions.grants.remove(&self.number);
        });
    }
}
