//! When a running VM goes to sleep by itself, and what keeps it up until then.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::config::IdleConfig;
use super::retention::Moment;
use super::units::{Idle, Span};
use super::{Error, Result, word_enum};

/// CPU use is judged over at least this long, and over no more than this just before a sleep.
pub const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);
/// A busy guest is observed this often, so that what `show` says of it stays fresh.
const BUSY_INTERVAL: Duration = Duration::from_secs(5);

word_enum! {
    WakeCause {
        /// `restore`, a rollback or a fork.
        Request = "request",
        Command = "command",
        Connection = "connection",
        Timer = "timer",
        /// It was awake when the service last stopped.
        Startup = "startup",
    }
}

/// What the catalog keeps of when a VM sleeps and wakes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Schedule {
    pub idle: Idle,
    pub held: bool,
    /// Its guest asked to be kept awake until then.
    pub awake_until: Option<Moment>,
    /// Its guest asked to be woken then.
    pub wakes_at: Option<Moment>,
    pub woken_by: Option<WakeCause>,
}

impl Default for Schedule {
    fn default() -> Self {
        Self::new(Idle::Never)
    }
}

impl Schedule {
    pub fn new(idle: Idle) -> Self {
        Self { idle, held: false, awake_until: None, wakes_at: None, woken_by: None }
    }
}

/// How long a VM may have nothing to do before it sleeps, if it ever sleeps by itself.
pub fn idle_time(idle: Idle, config: &IdleConfig) -> Option<Duration> {
    match idle {
        Idle::After(duration) => Some(duration),
        Idle::Auto => Some(config.auto_sleep_after.0.max(SHORTEST_INTERVAL)),
        Idle::Never => None,
    }
}

pub fn check(idle: Idle) -> Result<Idle> {
    match idle {
        Idle::After(short) if short < SHORTEST_INTERVAL => {
            Err(Error::invalid(format!("an idle time is at least {}, not {idle}", Span(SHORTEST_INTERVAL)))
                .hint("--idle 5m, or --idle never"))
        }
        _ => Ok(idle),
    }
}

/// The guest's last answer about its workloads.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Observation {
    pub at: Moment,
    pub cpu: Duration,
    pub has_attached: bool,
    /// Whether it used CPU since the observation before. The first observation has nothing to compare with.
    pub was_busy: Option<bool>,
}

/// What has lately needed one running VM.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Activity {
    pub last_active: Moment,
    pub observation: Option<Observation>,
    /// The reasons for which the host's own work needs the VM awake.
    pub claims: Vec<String>,
    /// The time of the latest byte on any connection that still awaits a reply.
    pub awaiting_since: Option<Moment>,
    /// Its guest asked to sleep, so until its alarm its own CPU use and traffic do not count.
    pub asked_to_sleep: bool,
}

/// Whether a running VM should sleep, and why not.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct IdleStatus {
    pub sleep_now: bool,
    /// When it will sleep if nothing more happens. It is absent while something keeps it up for an unknown time.
    pub sleeps_at: Option<Moment>,
    pub kept_awake_by: Vec<String>,
    /// When it was last needed. It is absent while something needs it.
    pub idle_since: Option<Moment>,
}

pub const ATTACHED_COMMAND: &str = "an attached command";

impl Activity {
    pub fn observe(&mut self, at: Moment, cpu: Duration, has_attached: bool, config: &IdleConfig) {
        let was_busy = self.observation.map(|before| {
            let allowance = at.since(before.at).max(SHORTEST_INTERVAL) * u32::from(config.cpu_percent) / 100;
            cpu.saturating_sub(before.cpu) > allowance
        });
        // A command that was attached at the last observation may have ended only a moment ago.
        if was_busy == Some(true)
            || has_attached
            || self.observation.is_some_and(|before| before.has_attached)
        {
            self.last_active = self.last_active.max(at);
        }
        self.observation = Some(Observation { at, cpu, has_attached, was_busy });
    }

    pub fn status(&self, schedule: &Schedule, config: &IdleConfig, now: Moment) -> IdleStatus {
        let mut kept_awake_by = self.claims.clone();
        if self.observation.is_some_and(|last| last.has_attached) && kept_awake_by.is_empty() {
            kept_awake_by.push(ATTACHED_COMMAND.into());
        }
        let is_claimed = !kept_awake_by.is_empty();
        if schedule.held || (self.asked_to_sleep && schedule.wakes_at > Some(now) && !is_claimed) {
            return IdleStatus {
                sleep_now: true,
                sleeps_at: Some(now),
                idle_since: Some(now),
                ..IdleStatus::default()
            };
        }
        let reply_due = self.awaiting_since.map(|since| since + config.reply_patience.0);
        let reasons = [
            (self.observation.is_some_and(|last| last.was_busy == Some(true)), "CPU use"),
            (reply_due > Some(now), "a connection that awaits a reply"),
            (schedule.awake_until > Some(now), "its own request to stay awake"),
        ];
        kept_awake_by.extend(reasons.iter().filter(|(holds, _)| *holds).map(|(_, why)| why.to_string()));
        let sleeps_at = match idle_time(schedule.idle, config) {
            Some(idle) if !is_claimed => {
                Some(self.last_active + idle).max(reply_due).max(schedule.awake_until)
            }
            _ => None,
        };
        // Only an observation made after the deadline shows that the guest was quiet right up to it.
        let is_due =
            |at: Moment| self.observation.is_some_and(|last| last.at >= at && last.was_busy == Some(false));
        let idle_since = kept_awake_by.is_empty().then_some(self.last_active);
        IdleStatus { sleep_now: sleeps_at.is_some_and(is_due), sleeps_at, kept_awake_by, idle_since }
    }

    /// Returns when to ask the guest about its workloads again.
    pub fn next_observation(&self, idle_time: Option<Duration>, sleeps_at: Option<Moment>) -> Option<Moment> {
        let last = self.observation?;
        let longest =
            if last.was_busy == Some(false) && !last.has_attached { LONGEST_INTERVAL } else { BUSY_INTERVAL };
        let usual = last.at + idle_time.map_or(longest, |idle| (idle / 10).clamp(SHORTEST_INTERVAL, longest));
        // Work that began just now would vanish in the average of a long interval, so the last one is short.
        let last_two = sleeps_at.into_iter().flat_map(|at| [at.before(SHORTEST_INTERVAL), at]);
        Some(last_two.filter(|at| *at > last.at).fold(usual, Moment::min))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(millis: u64) -> Moment {
        Moment::default() + Duration::from_millis(millis)
    }

    /// Watches a guest that works flat out during `work`. Returns when it sleeps, and how often it was asked.
    fn watch(
        mut activity: Activity,
        schedule: &Schedule,
        work: std::ops::Range<u64>,
    ) -> Option<(Moment, u32)> {
        let (config, mut now) = (IdleConfig::default(), at(1000));
        for observations in 1..5000 {
            activity.observe(now, now.min(at(work.end)).since(at(work.start)), false, &config);
            let status = activity.status(schedule, &config, now);
            if status.sleep_now {
                return Some((now, observations));
            }
            let next =
                activity.next_observation(idle_time(schedule.idle, &config), status.sleeps_at).unwrap();
            assert!(next > now);
            now = next;
        }
        None
    }

    #[test]
    fn an_idle_guest_sleeps_on_time_and_is_asked_a_dozen_times() {
        let schedule = Schedule::new(Idle::After(Duration::from_secs(300)));
        assert_eq!(watch(Activity::default(), &schedule, 0..0), Some((at(300_000), 13)));
        assert_eq!(watch(Activity::default(), &Schedule::new(Idle::Never), 0..0), None);
    }

    #[test]
    fn a_guest_that_asks_to_sleep_waits_only_for_the_hosts_work_and_a_held_one_for_nothing() {
        let sleeps = |activity: &Activity, held| {
            activity
                .status(
                    &Schedule { held, wakes_at: Some(at(1)), ..Schedule::default() },
                    &IdleConfig::default(),
                    at(0),
                )
                .sleep_now
        };
        let asking = Activity { asked_to_sleep: true, awaiting_since: Some(at(0)), ..Activity::default() };
        let claimed = Activity { claims: vec!["a race".into()], ..asking.clone() };
        assert!(sleeps(&asking, false) && !sleeps(&claimed, false) && sleeps(&claimed, true));
        let rung = Schedule { wakes_at: Some(at(0)), ..Schedule::default() };
        assert!(!asking.status(&rung, &IdleConfig::default(), at(0)).sleep_now);
    }

    proptest! {
        #![proptest_config(crate::model::seeded(512))]

        #[test]
        fn a_guest_never_sleeps_while_it_works_or_is_wanted_and_always_sleeps_afterwards(
            idle_ms in 1000..600_000u64,
            lead_ms in 100..60_000u64,
            length_ms in 2000..900_000u64,
            awaiting_ms in prop::option::of(0..1000u64),
            awake_until_ms in prop::option::of(0..900_000u64),
            is_claimed in prop::bool::weighted(0.05),
        ) {
            // The work begins shortly before the VM would otherwise sleep.
            let start = idle_ms.saturating_sub(lead_ms);
            let (idle, work) = (Duration::from_millis(idle_ms), start..start + length_ms);
            let schedule = Schedule { awake_until: awake_until_ms.map(at), ..Schedule::new(Idle::After(idle)) };
            let claims = Vec::from_iter(is_claimed.then(|| "a race".to_owned()));
            let activity = Activity { claims, awaiting_since: awaiting_ms.map(at), ..Activity::default() };
            let reply_due = activity.awaiting_since.map(|since| since + IdleConfig::default().reply_patience.0);

            let slept = watch(activity, &schedule, work.clone()).map(|(when, _)| when);
            prop_assert_eq!(slept.is_none(), is_claimed);
            if !is_claimed {
                let wanted_until = reply_due.max(schedule.awake_until);
                prop_assert!(slept >= wanted_until.max(Some(at(work.end))));
                prop_assert!(slept <= wanted_until.max(Some(at(work.end) + idle + LONGEST_INTERVAL)));
            }
        }
    }
}
