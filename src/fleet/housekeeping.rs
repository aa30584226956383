//! Work that follows changes, in the background: evicting, collecting, and counting who pays for what.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::Fleet;
use super::roster::Entry;
use crate::host::digest::Digest;
use crate::model::{Change, Name, Result, VmId, VmState};
use crate::store::Reclaim;

/// Changes come in bursts, and one pass serves a whole burst.
const PAUSE: Duration = Duration::from_secs(1);
/// How long a client that lists the fleet waits for exact figures before it takes estimates.
const SETTLE_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Housekeeping {
    /// Namespaces that changed, and whether snapshots were deleted there.
    pending: Mutex<BTreeMap<Name, bool>>,
    progress: watch::Sender<Progress>,
    hurry: Notify,
    totals: Mutex<Totals>,
    /// Held through a pass.
    pub(super) passing: Mutex<()>,
}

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

impl Housekeeping {
    pub fn note_change(&self, namespace: &Name, made_garbage: bool) {
        *self.pending.lock().entry(namespace.clone()).or_default() |= made_garbage;
        self.ask();
    }

    pub fn ask(&self) {
        self.progress.send_modify(|progress| progress.asked += 1);
    }

    pub fn totals(&self) -> Totals {
        self.totals.lock().clone()
    }

    /// As `settle`, and also a large store begins its pass now: someone wants the space back.
    pub async fn reclaim(&self) {
        self.hurry.notify_one();
        self.settle().await;
    }

    /// Waits for the figures to take in all changes so far, unless the store is too large for that to be quick.
    pub async fn settle(&self) {
        let Progress { asked, done, last_pass } = *self.progress.borrow();
        if done < asked && last_pass < SETTLE_PATIENCE {
            self.hurry.notify_one();
            let mut progress = self.progress.subscribe();
            let _ = tokio::time::timeout(SETTLE_PATIENCE, progress.wait_for(|it| it.done >= asked)).await;
        }
    }
}

impl Fleet {
    pub(super) async fn keep_house_forever(self: Arc<Self>) {
        let mut progress = self.housekeeping.progress.subscribe();
        loop {
            let Ok(last_pass) = progress.wait_for(|it| it.done < it.asked).await.map(|it| it.last_pass)
            else {
                return;
            };
            // A large store is given a tenth of one core at most.
            let _ = tokio::time::timeout(PAUSE.max(last_pass * 10), self.housekeeping.hurry.notified()).await;
            let (asked, start, fleet) = (progress.borrow().asked, Instant::now(), self.clone());
            let _ = tokio::task::spawn_blocking(move || fleet.keep_house()).await;
            self.housekeeping.progress.send_modify(|it| (it.done, it.last_pass) = (asked, start.elapsed()));
        }
    }

    pub(super) fn keep_house(&self) {
        let _passing = self.housekeeping.passing.lock();
        let before = self.housekeeping.totals();
        self.trim_warm(self.settings.config.store.warm_budget.0);
        let pending = std::mem::take(&mut *self.housekeeping.pending.lock());
        let stored = if pending.is_empty() { Vec::new() } else { self.store.namespaces() };
        for (namespace, made_garbage) in pending.iter().filter(|(namespace, _)| stored.contains(namespace)) {
            let collected = match *made_garbage && !self.is_incomplete {
                true => self
                    .store
                    .chunks(namespace)
                    .and_then(|it| it.collect(|| self.roots(namespace), Reclaim::Worthwhile)),
                false => Ok(0),
            };
            if let Err(error) = collected.and(self.take_census(namespace)) {
                log::warn!("cannot reclaim space in the namespace {namespace}: {error}");
            }
        }
        if !self.is_incomplete && pending.values().any(|&made_garbage| made_garbage) {
            self.store.artifacts.retain(|| {
                let roster = self.roster.lock();
                // A VM that is booting has artifacts that its record does not name yet.
                let is_settled = roster.entries.values().all(|entry| entry.state() != VmState::Creating);
                let here = || roster.entries.values().filter(|it| !it.record.is_away() || it.phase.is_some());
                let of_snapshots = here().flat_map(|it| &it.snapshots).map(|it| &it.record.origin.hardware);
                let hardware = here().map(|entry| &entry.record.hardware).chain(of_snapshots);
                is_settled.then(|| hardware.flat_map(|hardware| hardware.artifacts()).collect())
            });
        }
        self.announce_figures();
        crate::host::heap::trim();
        if self.housekeeping.totals() != before {
            self.bus.publish(Change::Status(self.status()));
        }
    }

    pub(super) fn trim_warm(&self, budget: u64) {
        if self.is_incomplete {
            return;
        }
        // The roster is not asked while the cache is locked, because views lock them the other way round.
        let wanted: HashMap<Digest, bool> = {
            let offered = self.store.warm.offered();
            let roster = self.roster.lock();
            offered
                .into_iter()
                .map(|manifest| (manifest, roster.heads(&manifest) != Default::default()))
                .collect()
        };
        let warm_bytes = self.store.warm.trim(budget, |manifest| wanted.get(manifest) != Some(&false));
        self.housekeeping.totals.lock().warm_bytes = warm_bytes;
    }

    /// The manifest of each snapshot in a namespace.
    pub(super) fn roots(&self, namespace: &Name) -> Vec<Digest> {
        let roster = self.roster.lock();
        let entries = roster.entries.values().filter(|entry| entry.record.namespace == *namespace);
        entries.flat_map(Entry::local_snapshots).map(|snapshot| snapshot.manifest).collect()
    }

    fn take_census(&self, namespace: &Name) -> Result<()> {
        let mut counts = HashMap::<Digest, u32>::new();
        self.roots(namespace).into_iter().for_each(|manifest| *counts.entry(manifest).or_default() += 1);
        let chunks = self.store.chunks(namespace)?;
        let shares = chunks.census(&counts)?;
        let logical_bytes =
            shares.iter().map(|(manifest, share)| share.logical_bytes * u64::from(counts[manifest])).sum();
        let totals = NamespaceTotals { stored_bytes: chunks.stored_bytes()?, logical_bytes };
        self.housekeeping.totals.lock().namespaces.insert(namespace.clone(), totals);

        let mut roster = self.roster.lock();
        let entries = roster.entries.values_mut().filter(|entry| entry.record.namespace == *namespace);
        for held in entries.filter(|entry| !entry.record.is_away()).flat_map(|entry| &mut entry.snapshots) {
            if let Some(share) = shares.get(&held.record.manifest) {
                held.stored_bytes = share.stored_bytes.round() as u64;
            }
        }
        Ok(())
    }

    /// Shares shift a little with every fork, so only a visible change is sent.
    fn announce_figures(&self) {
        let mut roster = self.roster.lock();
        let changed = roster.entries.iter().filter(|(_, entry)| {
            let ((tier, bytes), (told_tier, told_bytes)) = (self.tier_and_size(entry), entry.announced);
            tier != told_tier || bytes.abs_diff(told_bytes) > told_bytes / 100
        });
        let changed: Vec<VmId> = changed.map(|(id, _)| id.clone()).collect();
        changed.iter().for_each(|id| self.announce(&mut roster, id));
    }
}
