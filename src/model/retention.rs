//! Retention: the clock that it runs on, and what falls due when.

use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::config::RetentionConfig;
use super::units::{DAY, Limit, Span};
use super::{Error, Result, Timestamp, Vm, VmState, word_enum};

/// Milliseconds on a clock that counts elapsed time, whatever is done to the host's date.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(u64);

impl Moment {
    pub fn before(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    /// The same instant on another clock, which showed `there` when this one showed `here`.
    pub fn translated(self, here: Self, there: Self) -> Self {
        Self(self.0.saturating_add(there.0).saturating_sub(here.0))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

/// The host's clocks at one instant.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub boot: String,
    /// Since that boot, suspended time included.
    pub uptime: Duration,
    pub date: Timestamp,
}

/// Ties a `Moment` to the host's clocks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Anchor {
    reading: Reading,
    moment: Moment,
}

impl Anchor {
    pub fn new(reading: Reading) -> Self {
        Self { moment: Moment(reading.date.millis()), reading }
    }

    /// Within one boot only uptime counts. Across boots the date is all there is.
    pub fn moment_at(&self, reading: &Reading) -> Moment {
        let elapsed = if reading.boot == self.reading.boot {
            reading.uptime.saturating_sub(self.reading.uptime)
        } else {
            reading.date.since(self.reading.date).max(reading.uptime)
        };
        self.moment + elapsed
    }

    /// The date on which a moment falls, by the host's date at this anchor.
    pub fn date_of(&self, moment: Moment) -> Timestamp {
        Timestamp::from_millis(
            self.reading.date.millis().saturating_add(moment.0).saturating_sub(self.moment.0),
        )
    }

    /// Returns a new anchor if this one is an hour old. A host that restarts with its date set back goes on
    /// from the last anchor, so this bounds the time that it can lose.
    pub fn refreshed(&self, reading: Reading) -> Option<Self> {
        let moment = self.moment_at(&reading);
        (moment.since(self.moment) > DAY / 24).then_some(Self { reading, moment })
    }

    /// Returns a new anchor if the host has restarted or its date has been moved.
    pub fn renewed(&self, reading: Reading) -> Option<Self> {
        let moment = self.moment_at(&reading);
        let drift = self.date_of(moment).millis().abs_diff(reading.date.millis());
        (reading.boot != self.reading.boot || drift > 1000).then_some(Self { reading, moment })
    }
}

/// What becomes of a VM next, if it is left alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Due {
    Renew,
    WarnOfExpiry,
    Expire,
    WarnOfDeletion,
    Delete,
}

#[derive(Debug, Clone, Copy)]
pub struct Countdown {
    pub state: VmState,
    /// When the state began.
    pub since: Moment,
    pub retain: Limit,
    pub renew: bool,
    /// A pin suspends expiry.
    pub pinned: bool,
    /// A hold suspends expiry and deletion.
    pub held: bool,
    /// The warning or renewal that precedes this deadline has been dealt with.
    pub warned: bool,
}

impl Countdown {
    /// How long the state lasts.
    fn window(&self, config: &RetentionConfig) -> Option<Duration> {
        match self.state {
            _ if self.held => None,
            VmState::Hibernated if !self.pinned => self.retain.duration(),
            VmState::Expired => Some(config.grace.0),
            VmState::Removed => Some(config.removed.0),
            _ => None,
        }
    }

    /// When a hibernated VM expires, or an expired or removed one is deleted.
    pub fn deadline(&self, config: &RetentionConfig) -> Option<Moment> {
        Some(self.since + self.window(config)?)
    }

    pub fn next(&self, config: &RetentionConfig) -> Option<(Moment, Due)> {
        let window = self.window(config)?;
        let shortly_before = self.since + (window - (window / 4).min(3 * DAY));
        Some(match (self.state, self.warned) {
            (VmState::Hibernated, false) if self.renew => (shortly_before, Due::Renew),
            (VmState::Hibernated, false) => (shortly_before, Due::WarnOfExpiry),
            (VmState::Hibernated, true) => (self.since + window, Due::Expire),
            (VmState::Expired, false) => (shortly_before, Due::WarnOfDeletion),
            _ => (self.since + window, Due::Delete),
        })
    }
}

pub fn check(retain: Limit, config: &RetentionConfig) -> Result<Limit> {
    match retain {
        Limit::Never if !config.allow_forever => Err(Error::invalid("this host keeps no VM forever")
            .hint(format!("at most {}, or set retention.allow_forever", config.maximum))),
        Limit::After(duration) if duration > config.maximum.0 => {
            let forever = if config.allow_forever { "forever, " } else { "" };
            Err(Error::invalid(format!("a retention of {retain} is above the maximum of {}", config.maximum))
                .hint(format!("a shorter one, {forever}or a higher retention.maximum")))
        }
        Limit::After(duration) if duration < Duration::from_secs(1) => {
            Err(Error::invalid(format!("a retention of {retain} is below the minimum of 1s")))
        }
        _ => Ok(retain),
    }
}

/// How many of a VM's latest sleeps say how long it usually stays away.
const ABSENCES_KEPT: usize = 15;

/// The lengths of a VM's latest sleeps in seconds, oldest first.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Absences(Box<[u64]>);

impl Absences {
    pub fn add(&mut self, absence: Duration) {
        let kept = &self.0[self.0.len().saturating_sub(ABSENCES_KEPT - 1)..];
        self.0 = [kept, &[absence.as_secs()]].concat().into();
    }

    pub fn median_seconds(&self) -> Option<u64> {
        let mut sorted = self.0.to_vec();
        sorted.sort_unstable();
        sorted.get(sorted.len() / 2).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

word_enum! {
    /// Whether a sleeping VM is likely to wake before it expires, judged by its earlier sleeps.
    Prospect {
        /// It usually stays away for longer than it is kept.
        Lost = "usually away longer",
        /// It has stayed away for longer than it is kept.
        AtRisk = "has been away longer",
        /// It has now slept for longer than ever before.
        Overdue = "away longer than ever",
        Unknown = "has never woken",
        Safe = "back in time so far",
        Renews = "renews itself",
    }
}

impl Prospect {
    /// Absent unless the VM is hibernated and counting down.
    pub fn of(vm: &Vm, now: Timestamp) -> Option<Self> {
        if vm.state != VmState::Hibernated {
            return None;
        }
        let slept_at = vm.slept_at?;
        let kept = vm.expires_at?.since(slept_at).as_secs();
        if vm.renew {
            return Some(Self::Renews);
        }
        let Some(longest) = vm.longest_absence_seconds else { return Some(Self::Unknown) };
        Some(if vm.usual_absence_seconds.is_some_and(|usual| usual >= kept) {
            Self::Lost
        } else if longest >= kept {
            Self::AtRisk
        } else if now.since(slept_at).as_secs() > longest {
            Self::Overdue
        } else {
            Self::Safe
        })
    }
}

/// Says so if a VM has been seen to stay away for longer than it is kept.
pub fn absence_warning(longest: Option<Duration>, retain: Limit, renew: bool) -> Option<String> {
    let longest = longest.filter(|longest| !renew && Limit::After(*longest) >= retain)?;
    Some(format!("it has stayed away for {}, and its retention is only {retain}", Span(longest)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn reading(boot: &str, uptime: Duration, date: Duration) -> Reading {
        Reading { boot: boot.into(), uptime, date: Timestamp::default() + date }
    }

    fn asleep(retain: Limit) -> Countdown {
        Countdown {
            state: VmState::Hibernated,
            since: Moment(0),
            retain,
            renew: false,
            pinned: false,
            held: false,
            warned: false,
        }
    }

    #[test]
    fn a_vm_is_warned_of_then_expires_then_is_deleted_after_the_grace_period() {
        let (config, mut countdown) = (RetentionConfig::default(), asleep(Limit::After(30 * DAY)));
        let mut story = Vec::new();
        for _ in 0..4 {
            let (at, due) = countdown.next(&config).unwrap();
            story.push((at.since(Moment(0)).as_secs() / 3600, due));
            countdown.warned = due != Due::Expire;
            if due == Due::Expire {
                countdown.state = VmState::Expired;
                countdown.since = at;
            }
        }
        let expected = [
            (27 * 24, Due::WarnOfExpiry),
            (30 * 24, Due::Expire),
            (846, Due::WarnOfDeletion),
            (37 * 24, Due::Delete),
        ];
        assert_eq!(story, expected);
    }

    #[test]
    fn nothing_falls_due_for_a_running_pinned_or_forever_vm() {
        let month = asleep(Limit::After(30 * DAY));
        let running = Countdown { state: VmState::Running, ..month };
        for countdown in [running, Countdown { pinned: true, ..month }, asleep(Limit::Never)] {
            assert_eq!(countdown.next(&RetentionConfig::default()), None);
        }
    }

    #[test]
    fn a_held_vm_is_never_deleted() {
        for state in [VmState::Hibernated, VmState::Expired, VmState::Removed] {
            let countdown = Countdown { state, held: true, ..asleep(Limit::After(DAY)) };
            assert_eq!(countdown.next(&RetentionConfig::default()), None);
        }
    }

    #[test]
    fn time_with_the_host_off_counts_and_a_date_set_back_at_boot_does_not_rewind() {
        let anchor = Anchor::new(reading("a", DAY, 100 * DAY));
        let elapsed =
            |date| anchor.moment_at(&reading("b", Duration::from_secs(60), date)).since(anchor.moment);
        assert_eq!((elapsed(103 * DAY), elapsed(DAY)), (3 * DAY, Duration::from_secs(60)));
    }

    #[test]
    fn a_warning_comes_when_absences_outrun_retention() {
        assert!(absence_warning(Some(9 * DAY), Limit::After(7 * DAY), false).unwrap().contains("9d"));
        assert_eq!(absence_warning(Some(9 * DAY), Limit::After(30 * DAY), false), None);
        assert_eq!(absence_warning(Some(9 * DAY), Limit::Never, false), None);
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn jumps_of_the_date_change_no_countdown(
            steps in prop::collection::vec((0..1_000_000u64, 0..4_000_000_000u64), 1..20),
        ) {
            let mut anchor = Anchor::new(reading("a", Duration::ZERO, 20_000 * DAY));
            let (start, mut uptime) = (anchor.moment, Duration::ZERO);
            let deadline = start + 365 * DAY;
            for (passed, date) in steps {
                uptime += Duration::from_secs(passed);
                let now = reading("a", uptime, Duration::from_secs(date));
                anchor = anchor.renewed(now.clone()).unwrap_or(anchor);
                prop_assert_eq!(anchor.moment_at(&now).since(start), uptime);
                prop_assert!(anchor.date_of(deadline).since(now.date).abs_diff(365 * DAY - uptime).as_millis() <= 1000);
            }
        }
    }
}
