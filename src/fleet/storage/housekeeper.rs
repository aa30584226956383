//! Work that follows changes, in the background: evicting warm files, collecting chunks, and counting who
//! pays for what.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::fleet::metering::Meters;
use crate::fleet::registry::{Heads, StoreEffect};
use crate::fleet::shared::Shared;
use crate::host::{self, digest::Digest};
use crate::model::{Name, Result};
use crate::store::Reclaim;

/// Changes come in bursts, and one pass serves a whole burst.
const PAUSE: Duration = Duration::from_secs(1);
/// How long a client that lists the fleet waits for exact figures before it takes estimates.
const SETTLE_PATIENCE: Duration = Duration::from_secs(3);

pub struct Housekeeper {
    shared: Arc<Shared>,
    meters: Arc<Meters>,
    /// The namespaces that have changed, and whether each may hold garbage.
    pending: Mutex<BTreeMap<Name, bool>>,
    progress: watch::Sender<Progress>,
    hurry: Notify,
    passed: Notify,
    totals: watch::Sender<Totals>,
    /// Held through a pass, and through a prune.
    pub(super) collecting: tokio::sync::Mutex<()>,
    /// It has a clone for each VM that is getting artifacts which its record does not name yet.
    artifact_users: Arc<()>,
    may_have_unused_artifacts: AtomicBool,
    /// Set when some VM's record could not be read, since nobody knows what that VM needs.
    is_collection_unsafe: AtomicBool,
}

/// Passes are counted, so that a client can wait for one that began after its change.
#[derive(Debug, Clone, Copy, Default)]
struct Progress {
    asked: u64,
    done: u64,
    last_pass: Duration,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Totals {
    pub warm_bytes: u64,
    pub namespaces: BTreeMap<Name, NamespaceTotals>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct NamespaceTotals {
    pub stored_bytes: u64,
    pub logical_bytes: u64,
}

/// No base image or program is deleted from the home while this is held.
pub struct ArtifactsInUse {
    _user: Arc<()>,
}

impl Housekeeper {
    pub fn new(shared: Arc<Shared>, meters: Arc<Meters>) -> Self {
        Self {
            shared,
            meters,
            pending: Mutex::default(),
            progress: watch::Sender::default(),
            hurry: Notify::new(),
            passed: Notify::new(),
            totals: watch::Sender::default(),
            collecting: Default::default(),
            artifact_users: Arc::default(),
            may_have_unused_artifacts: AtomicBool::new(true),
            is_collection_unsafe: AtomicBool::new(false),
        }
    }

    pub fn forbid_collection(&self) {
        self.is_collection_unsafe.store(true, Ordering::Relaxed);
    }

    pub fn may_collect(&self) -> bool {
        !self.is_collection_unsafe.load(Ordering::Relaxed)
    }

    pub fn use_artifacts(&self) -> ArtifactsInUse {
        ArtifactsInUse { _user: self.artifact_users.clone() }
    }

    /// Asks for a pass if a commit calls for one.
    pub fn note_effect(&self, namespace: &Name, effect: StoreEffect) {
        if effect.shares_changed || effect.made_garbage {
            *self.pending.lock().entry(namespace.clone()).or_default() |= effect.made_garbage;
        }
        self.may_have_unused_artifacts.fetch_or(effect.made_garbage, Ordering::Relaxed);
        if effect.shares_changed || effect.made_garbage || effect.freed_head {
            self.ask();
        }
    }

    /// For chunks that were written and that no snapshot came to use.
    pub fn note_garbage(&self, namespace: &Name) {
        self.note_effect(namespace, StoreEffect { made_garbage: true, ..StoreEffect::default() });
    }

    /// Asks for a pass, as after a change to the warm files.
    pub fn ask(&self) {
        self.progress.send_modify(|progress| progress.asked += 1);
    }

    pub fn totals(&self) -> watch::Receiver<Totals> {
        self.totals.subscribe()
    }

    /// Waits until the space of what was deleted has been given back. Deleting a fork often frees none.
    pub async fn reclaim(&self) {
        let has_garbage = self.pending.lock().values().any(|&has_garbage| has_garbage);
        if has_garbage {
            self.hurry.notify_one();
            self.settle().await;
        }
    }

    /// Waits for the figures to take in all changes so far, unless the store is too large for that to be quick.
    pub async fn settle(&self) {
        let Progress { asked, done, last_pass } = *self.progress.borrow();
        if done < asked && last_pass < SETTLE_PATIENCE && self.shared.lifetime.has_started() {
            self.hurry.notify_one();
            let mut progress = self.progress.subscribe();
            let caught_up = progress.wait_for(|progress| progress.done >= asked);
            let _ = tokio::time::timeout(SETTLE_PATIENCE, caught_up).await;
        }
    }

    pub async fn run(self: Arc<Self>) {
        tokio::spawn(self.clone().publish_figures_forever());
        let mut progress = self.progress.subscribe();
        loop {
            let wanted = progress.wait_for(|progress| progress.done < progress.asked).await;
            let Ok(last_pass) = wanted.map(|progress| progress.last_pass) else { return };
            // A large store is given a tenth of one core at most.
            let _ = tokio::time::timeout(PAUSE.max(last_pass * 10), self.hurry.notified()).await;
            let collecting = self.collecting.lock().await;
            let asked = progress.borrow().asked;
            let start = Instant::now();
            let housekeeper = self.clone();
            let _ = tokio::task::spawn_blocking(move || housekeeper.pass()).await;
            drop(collecting);
            self.progress.send_modify(|progress| {
                progress.done = asked;
                progress.last_pass = start.elapsed();
            });
            self.passed.notify_one();
        }
    }

    /// This looks at every VM, so it has a task of its own that no client waits for.
    async fn publish_figures_forever(self: Arc<Self>) {
        loop {
            self.passed.notified().await;
            let start = Instant::now();
            let housekeeper = self.clone();
            let _ = tokio::task::spawn_blocking(move || housekeeper.publish_figures()).await;
            tokio::time::sleep(start.elapsed() * 4).await;
        }
    }

    fn pass(&self) {
        let budgets = &self.shared.settings().config.store;
        self.trim_warm(budgets.warm_budget.0);
        self.shared.store.prefetch.trim(budgets.prefetch_budget.0, |manifest| self.is_wanted(manifest));
        let pending = std::mem::take(&mut *self.pending.lock());
        for (namespace, has_garbage) in pending {
            if !self.shared.store.chunks_directory(&namespace).exists() {
                continue;
            }
            let collected = if has_garbage && self.may_collect() { self.collect(&namespace) } else { Ok(()) };
            if let Err(error) = collected.and(self.take_census(&namespace)) {
                tracing::warn!("cannot reclaim space in the namespace {namespace}: {error}");
            }
        }
        if self.may_collect() && self.may_have_unused_artifacts.swap(false, Ordering::Relaxed) {
            self.shared.store.artifacts.retain(|| {
                let is_safe = Arc::strong_count(&self.artifact_users) == 1;
                self.may_have_unused_artifacts.fetch_or(!is_safe, Ordering::Relaxed);
                is_safe.then(|| self.shared.registry.needed_artifacts())
            });
        }
    }

    fn publish_figures(&self) {
        for id in self.shared.registry.announce_figures() {
            self.meters.observe(&id, None);
        }
        host::heap::trim();
    }

    fn collect(&self, namespace: &Name) -> Result<()> {
        let roots = || self.shared.registry.manifests(namespace).into_keys().collect();
        self.shared.store.chunks(namespace)?.collect(roots, Reclaim::Worthwhile).map(drop)
    }

    pub(super) fn take_census(&self, namespace: &Name) -> Result<()> {
        let counts = self.shared.registry.manifests(namespace);
        let chunks = self.shared.store.chunks(namespace)?;
        let mut totals = NamespaceTotals { stored_bytes: chunks.stored_bytes()?, logical_bytes: 0 };
        let mut costs = Vec::new();
        for (manifest, share) in chunks.census(&counts)? {
            let snapshots = counts[&manifest];
            totals.logical_bytes += share.logical_bytes * u64::from(snapshots);
            costs.push((manifest, (share.stored_bytes * f64::from(snapshots)).round() as u64));
        }
        self.shared.registry.set_stored_bytes(namespace, costs);
        self.totals.send_if_modified(|all| all.namespaces.insert(namespace.clone(), totals) != Some(totals));
        Ok(())
    }

    /// Holds the warm tier to its budget now, for a caller who is about to see the result.
    pub fn trim_warm_now(&self) {
        tokio::task::block_in_place(|| self.trim_warm(self.shared.settings().config.store.warm_budget.0));
        self.ask();
    }

    /// Evicts warm files until `needed` bytes of the disk are free, if that can be enough. Returns what is free.
    pub fn make_room(&self, needed: u64) -> Result<u64> {
        let free_bytes = || host::files::free_bytes(&self.shared.settings().home);
        let lacking = needed.saturating_sub(free_bytes()?);
        let warm_bytes = self.totals.borrow().warm_bytes;
        if lacking > 0 && lacking <= warm_bytes {
            self.trim_warm(warm_bytes - lacking);
            self.ask();
        }
        free_bytes()
    }

    /// Whether some VM may wake from this snapshot, or runs from it.
    fn is_wanted(&self, manifest: &Digest) -> bool {
        !self.may_collect() || self.shared.registry.heads(manifest) != Heads::default()
    }

    fn trim_warm(&self, budget: u64) {
        let warm = &self.shared.store.warm;
        // The registry is not asked while the warm cache is locked, because views lock them the other way round.
        let is_unwanted = |manifest: &Digest| !self.is_wanted(manifest);
        let unwanted: HashSet<Digest> = warm.offered().into_iter().filter(is_unwanted).collect();
        let warm_bytes = warm.trim(budget, |manifest| !unwanted.contains(manifest));
        self.totals
            .send_if_modified(|totals| std::mem::replace(&mut totals.warm_bytes, warm_bytes) != warm_bytes);
    }
}
