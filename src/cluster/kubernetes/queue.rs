//! Runs a piece of work for each key that has changed: never twice at once for one key, and again after a failure.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt::Debug;
use std::hash::Hash;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::model::{ErrorKind, Result};

const AT_ONCE: usize = 16;
const FIRST_RETRY: Duration = Duration::from_millis(200);
const SLOWEST_RETRY: Duration = Duration::from_secs(15);
/// A conflict usually means that a copy was stale, and is not worth a warning until it has come this often.
const QUIET_CONFLICTS: u32 = 4;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Next {
    Done,
    /// Run it again after this time, or sooner if it changes.
    Recheck(Duration),
    /// Run it again after this time, and no sooner.
    Pause(Duration),
}

pub struct WorkQueue<Key> {
    schedule: Mutex<Schedule<Key>>,
    added: Notify,
}

struct Schedule<Key> {
    by_time: BTreeSet<(Instant, Key)>,
    waiting: HashMap<Key, Waiting>,
    running: HashSet<Key>,
    /// The running keys that have changed since they began.
    changed: HashSet<Key>,
}

#[derive(Clone, Copy)]
struct Waiting {
    until: Instant,
    is_paused: bool,
}

impl<Key> Default for WorkQueue<Key> {
    fn default() -> Self {
        let schedule = Schedule {
            by_time: BTreeSet::new(),
            waiting: HashMap::new(),
            running: HashSet::new(),
            changed: HashSet::new(),
        };
        Self { schedule: Mutex::new(schedule), added: Notify::new() }
    }
}

impl<Key: Clone + Ord + Hash> Schedule<Key> {
    fn wait(&mut self, key: Key, waiting: Waiting) {
        if let Some(former) = self.waiting.insert(key.clone(), waiting) {
            self.by_time.remove(&(former.until, key.clone()));
        }
        self.by_time.insert((waiting.until, key));
    }

    fn add(&mut self, key: Key, now: Instant) {
        if self.running.contains(&key) {
            self.changed.insert(key);
        } else if self.waiting.get(&key).is_none_or(|waiting| !waiting.is_paused && waiting.until > now) {
            self.wait(key, Waiting { until: now, is_paused: false });
        }
    }

    fn start_next(&mut self, now: Instant) -> Option<Key> {
        if self.running.len() >= AT_ONCE || self.by_time.first()?.0 > now {
            return None;
        }
        let (_, key) = self.by_time.pop_first()?;
        self.waiting.remove(&key);
        self.running.insert(key.clone());
        Some(key)
    }

    fn finish(&mut self, key: Key, next: Next, now: Instant) {
        self.running.remove(&key);
        match next {
            Next::Done => {}
            Next::Recheck(delay) => self.wait(key.clone(), Waiting { until: now + delay, is_paused: false }),
            Next::Pause(delay) => self.wait(key.clone(), Waiting { until: now + delay, is_paused: true }),
        }
        if self.changed.remove(&key) {
            self.add(key, now);
        }
    }

    fn next_start(&self) -> Option<Instant> {
        if self.running.len() >= AT_ONCE { None } else { self.by_time.first().map(|(at, _)| *at) }
    }
}

impl<Key: Clone + Ord + Hash + Debug> WorkQueue<Key> {
    pub fn add(&self, key: Key) {
        self.schedule.lock().add(key, Instant::now());
        self.added.notify_one();
    }

    /// Never returns.
    pub async fn run<Work>(&self, work: impl Fn(Key) -> Work)
    where
        Work: Future<Output = Result<Next>> + Send + 'static,
    {
        let mut running = FuturesUnordered::new();
        let mut failures = HashMap::<Key, u32>::new();
        loop {
            while let Some(key) = self.start_next() {
                let outcome = crate::host::finish(work(key.clone()));
                running.push(async move { (key, outcome.await) });
            }
            let next_start = self.schedule.lock().next_start();
            let (key, outcome) = tokio::select! {
                Some(finished) = running.next() => finished,
                () = self.added.notified() => continue,
                () = tokio::time::sleep_until(next_start.unwrap_or_else(Instant::now)), if next_start.is_some() => continue,
            };
            let next = match outcome {
                Ok(next) => {
                    failures.remove(&key);
                    next
                }
                Err(error) => {
                    let count = failures.entry(key.clone()).or_default();
                    if *count == if error.kind == ErrorKind::Conflict { QUIET_CONFLICTS } else { 0 } {
                        tracing::warn!("{error}; it is tried again");
                    }
                    *count = count.saturating_add(1);
                    Next::Pause(
                        FIRST_RETRY.saturating_mul(2u32.saturating_pow(*count - 1)).min(SLOWEST_RETRY),
                    )
                }
            };
            self.schedule.lock().finish(key, next, Instant::now());
        }
    }

    fn start_next(&self) -> Option<Key> {
        self.schedule.lock().start_next(Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn every_change_is_followed_by_a_run_and_no_key_runs_twice_at_once_or_during_its_pause(
            steps in prop::collection::vec((0..6u8, 0..20u8), 0..200)
        ) {
            let mut schedule = WorkQueue::<u8>::default().schedule.into_inner();
            let mut now = Instant::now();
            let (mut owed, mut running, mut paused) = (HashSet::new(), Vec::new(), HashMap::new());
            let delay = Duration::from_secs(5);
            // The last steps only start and finish work.
            for (step, key) in steps.into_iter().chain([(1, 0), (2, 0)].repeat(60)) {
                now += Duration::from_secs(1);
                if step == 0 || step == 5 {
                    schedule.add(key, now);
                    owed.insert(key);
                } else if step == 1 {
                    while let Some(key) = schedule.start_next(now) {
                        prop_assert!(!running.contains(&key) && running.len() < AT_ONCE);
                        prop_assert!(paused.remove(&key).is_none_or(|until| until <= now));
                        owed.remove(&key);
                        running.push(key);
                    }
                } else if let Some(key) = running.pop() {
                    let next = [Next::Done, Next::Recheck(delay), Next::Pause(delay)][usize::from(step) - 2];
                    if next != Next::Done {
                        owed.insert(key);
                    }
                    if next == Next::Pause(delay) {
                        paused.insert(key, now + delay);
                    }
                    schedule.finish(key, next, now);
                }
            }
            prop_assert!(owed.is_empty(), "{:?}", owed);
        }
    }
}
