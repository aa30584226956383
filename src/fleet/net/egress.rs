//! What bears on one VM's egress beside its rules: grants to gated commands, and a hold on its way.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::upstream::Resolver;
use crate::host::pace::Pace;
use crate::model::{EgressRule, Error, Name, Result};

const WARNING_STEP: Duration = Duration::from_secs(10);
const WARNING_BURST: u32 = 10;
/// One HTTP/2 connection of a guest can take several sockets, so the limit on its streams is not enough.
const MOST_SOCKETS: usize = 256;

pub struct Egress {
    /// Open connections are judged again whenever this is touched.
    exceptions: watch::Sender<Exceptions>,
    pub(super) resolver: Resolver,
    sockets: Arc<Semaphore>,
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
    granted: Granted,
}

/// What a gated command has beyond its VM.
#[derive(Clone, Default)]
pub struct Granted {
    pub rules: Vec<EgressRule>,
    /// The host injects those of them that are configured for that.
    pub credentials: Vec<Name>,
}

impl Default for Egress {
    fn default() -> Self {
        Self {
            exceptions: watch::Sender::default(),
            resolver: Resolver::default(),
            sockets: Arc::new(Semaphore::new(MOST_SOCKETS)),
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
    pub fn grant(self: Arc<Self>, granted: Granted) -> EgressGrant {
        let mut number = 0;
        self.exceptions.send_modify(|exceptions| {
            exceptions.grants_made += 1;
            number = exceptions.grants_made;
            exceptions.grants.insert(number, Grant { command: None, granted });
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

    pub(super) fn granted_to(&self, command: u64) -> Granted {
        let exceptions = self.exceptions.borrow();
        let own = exceptions.grants.values().find(|grant| grant.command == Some(command));
        own.map(|grant| grant.granted.clone()).unwrap_or_default()
    }

    pub(super) fn place_for_socket(&self) -> Result<OwnedSemaphorePermit> {
        let is_full =
            |_| Error::exhausted(format!("the VM has {MOST_SOCKETS} connections open, which is the limit"));
        self.sockets.clone().try_acquire_owned().map_err(is_full)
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
