//! Whether the orchestrator has started, is stopping, or takes no more work.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{OwnedRwLockReadGuard, RwLock};
use tokio_util::sync::CancellationToken;

use crate::model::{Error, Result};

/// How long the end of an orchestrator waits for work under way. What is cut off, the next one undoes.
const DRAIN_PATIENCE: Duration = Duration::from_secs(60);

/// Keeps the orchestrator from ending while a piece of work is under way.
pub type WorkPermit = OwnedRwLockReadGuard<()>;

#[derive(Default)]
pub struct Lifetime {
    started: CancellationToken,
    forbids_starts: AtomicBool,
    stops_begun: AtomicU64,
    work: Arc<RwLock<()>>,
}

pub fn stopping_error() -> Error {
    Error::unavailable("the orchestrator is stopping")
        .safe("nothing was changed")
        .hint("the same again in a moment")
}

impl Lifetime {
    pub fn start(&self) {
        self.started.cancel();
    }

    pub fn has_started(&self) -> bool {
        self.started.is_cancelled()
    }

    /// Work that nobody asked for waits for this, so that the gate can first pin the VMs that it needs.
    pub async fn started(&self) {
        self.started.cancelled().await;
    }

    /// While starts are forbidden, no guest boots or wakes. A stop that fails allows them again.
    pub fn forbid_starts(&self, is_forbidden: bool) {
        self.stops_begun.fetch_add(is_forbidden.into(), Ordering::SeqCst);
        self.forbids_starts.store(is_forbidden, Ordering::SeqCst);
    }

    /// Runs `work`, and says whether a stop was under way at any time meanwhile.
    pub async fn overlaps_stop<T>(&self, work: impl Future<Output = T>) -> (T, bool) {
        let stops_before = self.stops_begun.load(Ordering::SeqCst);
        let was_stopping = self.is_stopping();
        let outcome = work.await;
        let has_stop_begun = self.stops_begun.load(Ordering::SeqCst) != stops_before;
        (outcome, was_stopping || has_stop_begun || self.is_stopping())
    }

    pub fn check_guests_may_start(&self) -> Result<()> {
        if self.forbids_starts.load(Ordering::SeqCst) { Err(stopping_error()) } else { Ok(()) }
    }

    /// While this is true, a refusal says nothing about the VM that was asked for.
    pub fn is_stopping(&self) -> bool {
        self.check_guests_may_start().is_err() || self.work.try_read().is_err()
    }

    pub fn begin_work(&self) -> Result<WorkPermit> {
        self.work.clone().try_read_owned().map_err(|_| stopping_error())
    }

    /// Waits for the work under way, and refuses all later work.
    pub async fn drain(&self) {
        // The lock is never given back, because the process is about to end.
        std::mem::forget(tokio::time::timeout(DRAIN_PATIENCE, self.work.clone().write_owned()).await);
    }
}
