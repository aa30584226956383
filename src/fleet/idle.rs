//! Gathers a running VM's signs of activity. `model::idle` decides from them when it sleeps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::clock::Clock;
use crate::guest::Guest;
use crate::model::Result;
use crate::model::config::IdleConfig;
use crate::model::idle::{Activity, IdleStatus, Schedule};
use crate::model::retention::Moment;

pub struct IdleTracker {
    clock: Arc<Clock>,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    activity: Activity,
    /// Each open connection, with the time of its latest byte if that awaits a reply.
    flows: BTreeMap<u64, Option<Moment>>,
    flows_opened: u64,
}

impl IdleTracker {
    pub fn new(clock: Arc<Clock>) -> Self {
        Self { clock, state: Mutex::default(), changed: Notify::new() }
    }

    pub fn activity(&self) -> Activity {
        let state = self.state.lock();
        let mut activity = state.activity.clone();
        activity.awaiting_since = state.flows.values().flatten().max().copied();
        activity.claims.sort();
        activity.claims.dedup();
        activity
    }

    pub fn status(&self, schedule: &Schedule, config: &IdleConfig) -> IdleStatus {
        self.activity().status(schedule, config, self.clock.now())
    }

    /// Resolves when the status may have changed for a reason other than the passing of time.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Has the VM's watcher judge it again, after a change of its settings.
    pub fn reconsider(&self) {
        self.changed.notify_one();
    }

    fn update(&self, change: impl FnOnce(&mut Activity)) {
        change(&mut self.state.lock().activity);
        self.reconsider();
    }

    /// Starts the idle time afresh.
    pub fn note_activity(&self) {
        self.update(|activity| activity.last_active = self.clock.now());
    }

    pub fn set_asked_to_sleep(&self, has_asked: bool) {
        self.update(|activity| activity.asked_to_sleep = has_asked);
    }

    /// Forgets what the guest said in an earlier session.
    pub fn begin_session(&self) {
        let activity = &mut self.state.lock().activity;
        activity.last_active = self.clock.now();
        activity.observation = None;
        activity.asked_to_sleep = false;
    }

    /// Asks the guest what its workloads are doing. A guest that does not say is not taken for idle.
    pub async fn observe(&self, guest: &Guest, config: &IdleConfig) -> Result<()> {
        let answer = guest.activity().await;
        let now = self.clock.now();
        let activity = &mut self.state.lock().activity;
        match answer {
            Ok(answer) => {
                let cpu = Duration::from_micros(answer.cpu_micros);
                activity.observe(now, cpu, answer.attached_commands > 0, config);
                Ok(())
            }
            Err(error) => {
                activity.observation = None;
                activity.last_active = now;
                Err(error)
            }
        }
    }

    /// `reason` completes the sentence "kept awake by ...".
    pub fn keep_awake(self: &Arc<Self>, reason: String) -> KeepAwake {
        self.update(|activity| activity.claims.push(reason.clone()));
        KeepAwake { tracker: self.clone(), reason }
    }

    /// Counts a new connection, which awaits a reply from the start.
    pub fn open_flow(self: &Arc<Self>) -> Flow {
        let number = {
            let mut state = self.state.lock();
            state.flows_opened += 1;
            state.flows_opened
        };
        let flow = Flow { tracker: self.clone(), number };
        flow.note(true);
        flow
    }
}

/// Keeps a running VM from falling asleep by itself. It wakes no VM, and `hibernate` and `hold` overrule it.
pub struct KeepAwake {
    tracker: Arc<IdleTracker>,
    reason: String,
}

impl Drop for KeepAwake {
    fn drop(&mut self) {
        self.tracker.update(|activity| {
            if let Some(position) = activity.claims.iter().position(|claim| *claim == self.reason) {
                activity.claims.remove(position);
            }
            activity.last_active = self.tracker.clock.now();
            // The next observation says whether another command is attached, and no sleep comes before it.
            if let Some(observation) = &mut activity.observation {
                observation.has_attached = false;
            }
        });
    }
}

/// One connection whose traffic counts as activity.
pub struct Flow {
    tracker: Arc<IdleTracker>,
    number: u64,
}

impl Flow {
    pub fn note(&self, awaits_reply: bool) {
        let now = self.tracker.clock.now();
        let mut state = self.tracker.state.lock();
        state.activity.last_active = now;
        state.flows.insert(self.number, awaits_reply.then_some(now));
    }

    /// Keeps the connection's VM awake, however long the connection is silent.
    pub fn keep_awake(&self, reason: String) -> KeepAwake {
        self.tracker.keep_awake(reason)
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        let now = self.tracker.clock.now();
        let mut state = self.tracker.state.lock();
        if state.flows.remove(&self.number).flatten().is_some() {
            state.activity.last_active = now;
        }
    }
}
