//! Gathers each running VM's signs of life, and puts it to sleep when `model::idle` says so.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Fleet;
use super::roster::Entry;
use crate::guest::Guest;
use crate::model::idle::{Activity, SHORTEST_INTERVAL, Verdict};
use crate::model::retention::Moment;
use crate::model::{Result, VmId, VmState};

/// After a sleep that failed, as on a full disk.
const RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Vigil {
    state: Mutex<State>,
    /// The verdict may have come nearer.
    changed: Notify,
}

#[derive(Default)]
struct State {
    signs: Activity,
    /// Open connections, with the latest byte of each that awaits a reply.
    flows: BTreeMap<u64, Option<Moment>>,
    flows_opened: u64,
    retry_delay: Duration,
}

/// Keeps a running VM from falling asleep by itself. It wakes none, and `hibernate` and `hold` overrule it.
pub struct KeepAwake {
    fleet: Arc<Fleet>,
    id: VmId,
    vigil: Arc<Vigil>,
    reason: String,
}

impl Drop for KeepAwake {
    fn drop(&mut self) {
        let now = self.fleet.clock.now();
        self.vigil.update(|signs| {
            signs.claims.iter().position(|it| *it == self.reason).map(|at| signs.claims.remove(at));
            signs.last_active = now;
            // The next look says whether another command is attached, and no sleep comes before it.
            signs.observation.iter_mut().for_each(|look| look.has_attached = false);
        });
        self.fleet.announce(&mut self.fleet.roster.lock(), &self.id);
    }
}

/// One connection that counts as traffic.
pub struct Flow {
    fleet: Arc<Fleet>,
    vigil: Arc<Vigil>,
    number: u64,
}

impl Flow {
    pub fn note(&self, awaits_reply: bool) {
        let (now, mut state) = (self.fleet.clock.now(), self.vigil.state.lock());
        state.signs.last_active = now;
        state.flows.insert(self.number, awaits_reply.then_some(now));
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        let (now, mut state) = (self.fleet.clock.now(), self.vigil.state.lock());
        if state.flows.remove(&self.number).flatten().is_some() {
            state.signs.last_active = now;
        }
    }
}

impl Vigil {
    /// It awaits a reply from the start.
    pub fn open_flow(self: &Arc<Self>, fleet: &Arc<Fleet>) -> Flow {
        let mut state = self.state.lock();
        state.flows_opened += 1;
        let flow = Flow { fleet: fleet.clone(), vigil: self.clone(), number: state.flows_opened };
        drop(state);
        flow.note(true);
        flow
    }

    pub fn update(&self, change: impl FnOnce(&mut Activity)) {
        change(&mut self.state.lock().signs);
        self.changed.notify_one();
    }

    /// What an earlier session's guest said no longer holds.
    pub fn begin_session(&self, now: Moment) {
        let signs = &mut self.state.lock().signs;
        (signs.last_active, signs.observation, signs.asked_to_sleep) = (now, None, false);
    }

    pub fn signs(&self) -> Activity {
        let state = self.state.lock();
        let mut signs =
            Activity { awaiting_since: state.flows.values().flatten().max().copied(), ..state.signs.clone() };
        signs.claims.sort();
        signs.claims.dedup();
        signs
    }

    /// The back-off before a broken channel is opened again, which outlasts a short session.
    pub fn retry_delay(&self, afresh: bool) -> Duration {
        if afresh { Duration::ZERO } else { self.state.lock().retry_delay }
    }

    pub fn set_retry_delay(&self, delay: Duration) {
        self.state.lock().retry_delay = delay;
    }
}

impl Fleet {
    /// `reason` completes "kept awake by ...". Do not drop the guard with the roster locked.
    pub fn keep_awake(self: &Arc<Self>, id: &VmId, reason: impl Into<String>) -> KeepAwake {
        let (mut roster, reason) = (self.roster.lock(), reason.into());
        let vigil = roster.entries.get(id).map(|entry| entry.vigil.clone()).unwrap_or_default();
        vigil.state.lock().signs.claims.push(reason.clone());
        self.announce(&mut roster, id);
        KeepAwake { fleet: self.clone(), id: id.clone(), vigil, reason }
    }

    pub(super) fn verdict(&self, entry: &Entry) -> Verdict {
        match entry.state() {
            VmState::Running => entry.vigil.signs().judge(
                &entry.record.schedule,
                &self.settings.config.idle,
                self.clock.now(),
            ),
            _ => Verdict::default(),
        }
    }

    /// Asks the guest what its workloads are doing. A guest that does not say is not taken for idle.
    pub(super) async fn look(&self, guest: &Guest, vigil: &Vigil) -> Result<()> {
        let activity = guest.activity().await;
        let (now, signs) = (self.clock.now(), &mut vigil.state.lock().signs);
        let activity = activity.inspect_err(|_| (signs.observation, signs.last_active) = (None, now))?;
        let cpu = Duration::from_micros(activity.cpu_micros);
        signs.observe(now, cpu, activity.attached_commands > 0, &self.settings.config.idle);
        Ok(())
    }

    /// Runs for as long as the session does.
    pub(super) async fn watch_idleness(&self, id: &VmId, guest: &Guest, vigil: &Vigil) {
        self.started.cancelled().await;
        let (mut told, first_look) = (Verdict::default(), self.clock.now() + SHORTEST_INTERVAL);
        loop {
            let judged = {
                let mut roster = self.roster.lock();
                let judged = roster.entries.get(id).map(|it| (self.verdict(it), it.record.schedule.idle));
                let differs =
                    |it: &Verdict| (it.sleeps_at, &it.kept_awake_by) != (told.sleeps_at, &told.kept_awake_by);
                if let Some((verdict, _)) = judged.as_ref().filter(|(verdict, _)| differs(verdict)) {
                    told = verdict.clone();
                    self.announce(&mut roster, id);
                }
                judged
            };
            let Some((verdict, idle)) = judged else { return };
            if verdict.sleep_now {
                let pause = match self.call(&id.clone().into(), |vm| Box::pin(vm.sleep_if_idle())).await {
                    Ok(()) => SHORTEST_INTERVAL,
                    Err(error) => {
                        self.warn(Some(id), format!("{error}; it is tried again in a minute"));
                        RETRY_AFTER
                    }
                };
                tokio::time::sleep(pause).await;
                continue;
            }
            let due = vigil.signs().next_observation(idle, verdict.sleeps_at).unwrap_or(first_look);
            let wait = due.since(self.clock.now());
            if tokio::time::timeout(wait, vigil.changed.notified()).await.is_err()
                && self.look(guest, vigil).await.is_err()
            {
                tokio::time::sleep(SHORTEST_INTERVAL).await;
            }
        }
    }
}
