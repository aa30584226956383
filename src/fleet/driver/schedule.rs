//! Sleeps and wakes that nobody asks for at the time, idleness and the timer, and `hold`, which forbids wakes.

use std::sync::Arc;
use std::time::Duration;

use super::{Arrival, Driver, Sleep};
use crate::fleet::roster::Changes;
use crate::fleet::vigil::Vigil;
use crate::host::failpoint::failpoint;
use crate::host::sparse;
use crate::model::idle::{Schedule, WakeCause};
use crate::model::lifecycle::Verb;
use crate::model::retention::Moment;
use crate::model::{Context, Error, Result, Vm, VmState};
use crate::store::{Part, VmRow};

/// Timers stand still while the host is suspended, so a long wait is cut into these.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(60);

impl Driver {
    pub(super) fn vigil(&self) -> Arc<Vigil> {
        self.entry(|entry| entry.vigil.clone()).unwrap_or_default()
    }

    /// Starts the idle time afresh.
    pub(super) fn note_activity(&self) {
        let now = self.fleet.clock.now();
        self.vigil().update(|signs| signs.last_active = now);
    }

    fn reschedule(&mut self, change: impl FnOnce(&mut Schedule)) -> Result<()> {
        let mut record = self.record.clone();
        change(&mut record.schedule);
        self.commit(record, Changes::default())
    }

    /// Decided here, after every earlier request, so that a command that has just arrived wins.
    pub async fn sleep_if_idle(&mut self) -> Result<()> {
        let (held, vigil) = (self.record.schedule.held, self.vigil());
        let Some(guest) = self.live.as_ref().map(|live| live.guest.clone()) else { return Ok(()) };
        let is_known = held || self.fleet.look(&guest, &vigil).await.is_ok();
        if is_known && self.entry(|entry| self.fleet.verdict(entry).sleep_now) == Some(true) {
            self.hibernate(Sleep { force: held, ..Sleep::default() }).await?;
        }
        Ok(())
    }

    /// Sleeps early to free its memory, and says whether it did. A busy VM gets an alarm, to carry on by.
    pub async fn yield_memory(&mut self, even_if_busy: bool) -> Result<bool> {
        let Some(guest) = self.live.as_ref().map(|live| live.guest.clone()) else { return Ok(false) };
        if even_if_busy {
            let (name, soon) = (self.name(), self.fleet.clock.now() + RETRY_AFTER);
            self.reschedule(|schedule| schedule.wakes_at = schedule.wakes_at.or(Some(soon)))?;
            let warning = format!("the host is nearly out of memory, so {name} sleeps until there is room");
            self.fleet.warn(Some(&self.record.id), warning);
        } else if self.fleet.look(&guest, &self.vigil()).await.is_ok()
            && self.entry(|entry| self.fleet.spare_since(entry)).flatten().is_some()
        {
            log::info!("{} is idle and its memory is needed", self.name());
        } else {
            return Ok(false);
        }
        self.hibernate(Sleep { force: even_if_busy, ..Sleep::default() }).await.map(|_| true)
    }

    /// Opens a new session with a running guest whose channel has closed.
    pub async fn reconnect(&mut self) -> Result<()> {
        match self.record.state {
            VmState::Running => self.reach_guest().await.map(drop).with_context(|| self.name().to_string()),
            _ => Ok(()),
        }
    }

    pub fn stay_awake(&mut self, until: Option<Moment>) -> Result<()> {
        self.reschedule(|schedule| schedule.awake_until = until)?;
        self.vigil().update(|signs| signs.asked_to_sleep = false);
        Ok(())
    }

    pub fn set_alarm(&mut self, at: Moment) -> Result<()> {
        self.reschedule(|schedule| (schedule.wakes_at, schedule.awake_until) = (Some(at), None))
    }

    pub(super) async fn alarm_rings(&self) {
        self.fleet.started.cancelled().await;
        let Schedule { wakes_at, held, .. } = self.record.schedule;
        let can_wake = !held && matches!(self.record.state, VmState::Running | VmState::Hibernated);
        let Some(at) = wakes_at.filter(|_| can_wake) else { return std::future::pending().await };
        let mut is_warmed = false;
        while let Some(wait) =
            Some(at.max(self.alarm_retry_at).since(self.fleet.clock.now())).filter(|wait| !wait.is_zero())
        {
            if wait <= 2 * LONGEST_WAIT && !std::mem::replace(&mut is_warmed, true) {
                self.warm_ahead();
            }
            tokio::time::sleep(wait.min(LONGEST_WAIT)).await;
        }
    }

    /// Unpacks a sleeping VM into the page cache. Whatever fails here fails again, and is reported, at the wake.
    fn warm_ahead(&self) {
        let Some(head) = self.head().filter(|_| self.record.state == VmState::Hibernated) else { return };
        let (Ok(chunks), Ok(lease)) = (self.chunks(), self.fleet.store.warm.lease(head.manifest)) else {
            return;
        };
        let (fleet, id) = (self.fleet.clone(), self.record.id.clone());
        tokio::task::spawn_blocking(move || {
            lease
                .ensure(&chunks, Part::ALL)
                .into_iter()
                .flatten()
                .for_each(|damage| fleet.warn(Some(&id), damage));
            let _ = sparse::read_ahead(&lease.path(Part::Memory));
            fleet.housekeeping.ask();
        });
    }

    /// The alarm is cleared after the wake, so a crash in between cannot lose it.
    pub(super) async fn answer_alarm(&mut self) {
        let answered = async {
            let _working = self.fleet.working.clone().try_read_owned().map_err(|_| super::stopping())?;
            self.restore(Arrival::now(false).by(WakeCause::Timer)).await?;
            self.vigil().update(|signs| signs.asked_to_sleep = false);
            self.reschedule(|schedule| schedule.wakes_at = None)
        };
        if let Err(error) = answered.await {
            self.fleet.warn(Some(&self.record.id), format!("a timer is tried again in a minute: {error}"));
            self.alarm_retry_at = self.fleet.clock.now() + RETRY_AFTER;
        }
    }

    pub(super) fn refuse_if_held(&self, verb: Verb) -> Result<()> {
        let name = self.name();
        match verb {
            Verb::Restore | Verb::Rollback | Verb::Fork | Verb::Reboot if self.record.schedule.held => {
                Err(Error::conflict(format!("cannot {verb} {name}: it is held"))
                    .safe("nothing was changed")
                    .hint(format!("torpor release {name}")))
            }
            _ => Ok(()),
        }
    }

    /// The hold is committed first, so it stands even if the sleep fails, and a later orchestrator finishes it.
    pub async fn hold(&mut self) -> Result<Vm> {
        self.admit(Verb::Hold)?;
        self.reschedule(|schedule| schedule.held = true).map_err(|error| self.explain(Verb::Hold, error))?;
        failpoint("hold.committed").unwrap_or_default();
        log::info!("holding {}", self.name());
        self.vigil().update(|_| {});
        self.hibernate_if_running().await.map_err(|error| {
            error.safe(format!("{} is held and cut off from the network, but it has not slept", self.name()))
        })?;
        self.view()
    }

    /// Its retention starts afresh, so that it cannot expire on the spot.
    pub fn release(&mut self) -> Result<Vm> {
        if self.record.schedule.held {
            let schedule = Schedule { held: false, ..self.record.schedule.clone() };
            let record = VmRow { schedule, ..self.entering(self.record.state) };
            let changes = self.restarting_snapshots(&record);
            self.commit(record, changes).with_context(|| format!("cannot release {}", self.name()))?;
            log::info!("released {}", self.name());
        }
        self.view()
    }
}
