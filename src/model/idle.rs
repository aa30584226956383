//! When a running VM goes to sleep by itself, and what keeps it up until then.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::config::IdleConfig;
use super::retention::Moment;
use super::units::{Limit, Span};
use super::{Error, Result, word_enum};

/// CPU use is judged over at least this long, and over no more than this just before a sleep.
pub const SHORTEST_LOOK: Duration = Duration::from_secs(1);
const LONGEST_LOOK: Duration = Duration::from_secs(30);
/// Keeps what `show` says of a busy guest fresh.
const BUSY_LOOK: Duration = Duration::from_secs(5);

word_enum! {
    WakeCause {
        /// `restore`, a rollback or a fork.
        Request = "request",
        Command = "command",
        Connection = "connection",
        Timer = "timer",
    }
}

/// What the catalog keeps of when a VM sleeps and wakes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Schedule {
    pub idle: Limit,
    pub held: bool,
    /// Its guest asked to be kept awake until then.
    pub awake_until: Option<Moment>,
    /// Its guest asked to be woken then.
    pub wakes_at: Option<Moment>,
    pub woken_by: Option<WakeCause>,
}

impl Default for Schedule {
    fn default() -> Self {
        Self::new(Limit::Never)
    }
}

impl Schedule {
    pub fn new(idle: Limit) -> Self {
        Self { idle, held: false, awake_until: None, wakes_at: None, woken_by: None }
    }
}

pub fn check(idle: Limit) -> Result<Limit> {
    match idle.duration() {
        Some(short) if short < SHORTEST_LOOK => {
            Err(Error::invalid(format!("an idle time is at least {}, not {idle}", Span(SHORTEST_LOOK)))
                .hint("--idle 5m, or --idle never"))
        }
        _ => Ok(idle),
    }
}

/// The guest's last answer about its workloads.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Look {
    pub at: Moment,
    pub cpu: Duration,
    pub has_attached: bool,
    /// Since the look before. The first look has nothing to compare with.
    pub was_busy: Option<bool>,
}

/// The signs of life of one running VM.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Signs {
    pub last_active: Moment,
    pub look: Option<Look>,
    /// Work of the host's that needs the VM awake.
    pub claims: Vec<String>,
    /// The latest byte on any connection that still awaits a reply.
    pub awaiting_since: Option<Moment>,
    /// Its guest asked to sleep, so its own CPU use and traffic do not count.
    pub asked_to_sleep: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Verdict {
    pub sleep_now: bool,
    /// If nothing more happens. Absent while something keeps it up for an unknown time.
    pub sleeps_at: Option<Moment>,
    pub kept_awake_by: Vec<String>,
    /// Since when nothing has needed it.
    pub idle_since: Option<Moment>,
}

pub const ATTACHED_COMMAND: &str = "an attached command";

impl Signs {
    pub fn observe(&mut self, at: Moment, cpu: Duration, has_attached: bool, config: &IdleConfig) {
        let was_busy = self.look.map(|before| {
            let allowance = at.since(before.at).max(SHORTEST_LOOK) * u32::from(config.cpu_percent) / 100;
            cpu.saturating_sub(before.cpu) > allowance
        });
        // A command that was attached at the last look may have ended only a moment ago.
        if was_busy == Some(true) || has_attached || self.look.is_some_and(|before| before.has_attached) {
            self.last_active = self.last_active.max(at);
        }
        self.look = Some(Look { at, cpu, has_attached, was_busy });
    }

    pub fn judge(&self, schedule: &Schedule, config: &IdleConfig, now: Moment) -> Verdict {
        let mut kept_awake_by = self.claims.clone();
        if self.look.is_some_and(|look| look.has_attached) && kept_awake_by.is_empty() {
            kept_awake_by.push(ATTACHED_COMMAND.into());
        }
        let is_claimed = !kept_awake_by.is_empty();
        if schedule.held || (self.asked_to_sleep && !is_claimed) {
            return Verdict {
                sleep_now: true,
                sleeps_at: Some(now),
                idle_since: Some(now),
                ..Verdict::default()
            };
        }
        let reply_due = self.awaiting_since.map(|since| since + config.reply_patience.0);
        let reasons = [
            (self.look.is_some_and(|look| look.was_busy == Some(true)), "CPU use"),
            (reply_due > Some(now), "a connection that awaits a reply"),
            (schedule.awake_until > Some(now), "its own request to stay awake"),
        ];
        kept_awake_by.extend(reasons.iter().filter(|(holds, _)| *holds).map(|(_, why)| why.to_string()));
        let quiet_until =
            schedule.idle.duration().filter(|_| !is_claimed).map(|idle| self.last_active + idle);
        let sleeps_at = quiet_until.and(quiet_until.max(reply_due).max(schedule.awake_until));
        // Only a look taken after the deadline shows that the guest was quiet right up to it.
        let is_due = |at: Moment| self.look.is_some_and(|look| look.at >= at && look.was_busy == Some(false));
        let idle_since = kept_awake_by.is_empty().then_some(self.last_active);
        Verdict { sleep_now: sleeps_at.is_some_and(is_due), sleeps_at, kept_awake_by, idle_since }
    }

    /// When to ask the guest again.
    pub fn next_look(&self, idle: Limit, sleeps_at: Option<Moment>) -> Option<Moment> {
        let look = self.look?;
        let longest =
            if look.was_busy == Some(false) && !look.has_attached { LONGEST_LOOK } else { BUSY_LOOK };
        let usual =
            look.at + idle.duration().map_or(longest, |idle| (idle / 10).clamp(SHORTEST_LOOK, longest));
        // Work that began just now would vanish in the average of a long look, so the last one is short.
        let last_two = sleeps_at.into_iter().flat_map(|at| [at.before(SHORTEST_LOOK), at]);
        Some(last_two.filter(|at| *at > look.at).fold(usual, Moment::min))
    }
}
