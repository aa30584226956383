//! One queue for the deadlines of every VM, so that a sleeping VM needs no task of its own.
//!
//! A timer that falls due becomes a request to its VM. One that fails is tried again, more and more slowly.

mod rules;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rules::{Attempt, Kind, Progress};
use tokio::sync::{Notify, Semaphore};

use super::request::{Request, Timer};
use super::shared::Shared;
use crate::host;
use crate::model::VmId;
use crate::model::retention::{Due, Moment};

/// Tokio's timers stand still while the host is suspended and deadlines do not, so a long wait is cut into these.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// Each renewal runs a guest, and forks that fall due together would otherwise take each other's memory.
pub const RENEWALS_AT_ONCE: usize = 2;
/// Enough expiries to share a commit, and few enough that clients are still answered between them.
const RECORD_CHANGES_AT_ONCE: usize = 32;

pub struct Timers {
    shared: Arc<Shared>,
    /// Lock it before the registry.
    queue: Mutex<Queue>,
    changed: Notify,
    renewals: Semaphore,
    record_changes: Arc<Semaphore>,
}

#[derive(Default)]
struct Queue {
    by_time: BTreeSet<(Moment, VmId)>,
    by_vm: HashMap<VmId, Moment>,
    progress: HashMap<VmId, Progress>,
}

impl Timers {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            queue: Mutex::default(),
            changed: Notify::new(),
            renewals: Semaphore::new(RENEWALS_AT_ONCE),
            record_changes: Arc::new(Semaphore::new(RECORD_CHANGES_AT_ONCE)),
        }
    }

    /// Call it whenever something that a VM's timers depend on has changed, its deletion included.
    pub fn reschedule(&self, id: &VmId) {
        self.reschedule_locked(&mut self.queue.lock(), id);
    }

    pub fn reschedule_all(&self) {
        for id in self.shared.registry.ids(true) {
            self.reschedule(&id);
        }
        self.changed.notify_one();
    }

    fn reschedule_locked(&self, queue: &mut Queue, id: &VmId) {
        if let Some(former) = queue.by_vm.remove(id) {
            queue.by_time.remove(&(former, id.clone()));
        }
        match self.next(queue, id) {
            None => drop(queue.progress.remove(id)),
            Some(None) => {}
            Some(Some((at, _))) => {
                if queue.by_time.first().is_none_or(|(first, _)| at < *first) {
                    self.changed.notify_one();
                }
                queue.by_time.insert((at, id.clone()));
                queue.by_vm.insert(id.clone(), at);
            }
        }
    }

    /// A VM's next timer, if it has one. The outer option is empty when the VM has been deleted.
    fn next(&self, queue: &Queue, id: &VmId) -> Option<Option<(Moment, Timer)>> {
        let settings = self.shared.settings();
        let progress = queue.progress.get(id).cloned().unwrap_or_default();
        self.shared.registry.read(id, |entry| rules::next(entry, &progress, &settings.config.retention))
    }

    /// Whether a timer is still due. Its VM may have changed while the request waited for its turn.
    pub fn is_due(&self, id: &VmId, timer: &Timer) -> bool {
        let settings = self.shared.settings();
        let progress = self.queue.lock().progress.get(id).cloned().unwrap_or_default();
        let pending = self
            .shared
            .registry
            .read(id, |entry| rules::pending(entry, &progress, &settings.config.retention));
        let now = self.shared.clock.now();
        pending.into_iter().flatten().any(|(at, pending)| pending == *timer && at <= now)
    }

    /// Names the countdown whose warning has been given. With `None`, the warning is given again.
    pub fn set_warned_for(&self, id: &VmId, since: Option<Moment>) {
        self.update_progress(id, |progress| progress.warned_for = since);
    }

    pub fn set_warmed_for(&self, id: &VmId, alarm: Moment) {
        self.update_progress(id, |progress| progress.warmed_for = Some(alarm));
    }

    fn update_progress(&self, id: &VmId, change: impl FnOnce(&mut Progress)) {
        let mut queue = self.queue.lock();
        let mut progress = queue.progress.remove(id).unwrap_or_default();
        change(&mut progress);
        if progress != Progress::default() {
            progress.attempts.shrink_to_fit();
            queue.progress.insert(id.clone(), progress);
        }
        self.reschedule_locked(&mut queue, id);
    }

    pub async fn run(self: Arc<Self>) {
        tokio::task::block_in_place(|| self.reschedule_all());
        loop {
            let first = self.queue.lock().by_time.first().cloned();
            let now = self.shared.clock.now();
            match first {
                Some((at, id)) if at <= now => self.clone().fire_next(id).await,
                _ => {
                    let wait = first.map_or(LONGEST_WAIT, |(at, _)| at.since(now).min(LONGEST_WAIT));
                    let _ = tokio::time::timeout(wait, self.changed.notified()).await;
                }
            }
        }
    }

    async fn fire_next(self: Arc<Self>, id: VmId) {
        let next = self.next(&self.queue.lock(), &id).flatten();
        let (Some((at, timer)), Ok(record)) = (next, self.shared.registry.record(&id)) else {
            return self.reschedule(&id);
        };
        if at > self.shared.clock.now() {
            return self.reschedule(&id);
        }
        let mut attempt =
            Attempt { kind: Kind::of(&timer), since: record.since, failures: 0, retry_at: None };
        self.update_progress(&id, |progress| {
            let earlier = progress.attempts.extract_if(.., |earlier| earlier.kind == attempt.kind).last();
            if let Some(earlier) = earlier.filter(|earlier| earlier.since == attempt.since) {
                attempt.failures = earlier.failures;
            }
            progress.attempts.push(attempt);
        });
        let is_renewal = timer == Timer::Retention(Due::Renew);
        // Waiting here, and not in a task, keeps a hundred thousand expiries from being as many tasks.
        let place = match attempt.kind {
            Kind::Retention | Kind::Snapshot if !is_renewal => {
                self.record_changes.clone().acquire_owned().await.ok()
            }
            _ => None,
        };
        tokio::spawn(async move {
            // A VM does not expire while its renewal waits for a turn.
            let _turn = if is_renewal { self.renewals.acquire().await.ok() } else { None };
            self.fire(&id, timer, attempt).await;
            drop(place);
        });
    }

    async fn fire(&self, id: &VmId, timer: Timer, attempt: Attempt) {
        let shared = &self.shared;
        let error = shared.send(id, Request::Timer(timer.clone())).await.err();
        let failures = attempt.failures + 1;
        let retry_at = error.as_ref().and_then(|_| {
            let jitter = f64::from(host::random::<1>()[0]) / 255.0;
            let config = &shared.settings().config.retention;
            let now = shared.clock.now();
            shared.registry.read(id, |entry| rules::retry_at(entry, &timer, failures, jitter, now, config))
        });
        if let (Some(error), Some(_)) = (error, retry_at) {
            if failures == 1 && !shared.lifetime.is_stopping() {
                shared.warn(Some(id), format!("{error}; it is tried again"));
            } else {
                tracing::debug!("{error}");
            }
        }
        self.update_progress(id, |progress| {
            progress.attempts.retain(|other| other.kind != attempt.kind);
            if retry_at.is_some() {
                progress.attempts.push(Attempt { failures, retry_at, ..attempt });
            }
        });
    }
}
