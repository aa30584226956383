//! The policy behind `--idle auto`. The orchestrator and `torpor replay` both decide with it.
//!
//! Agents mostly call again within seconds, and otherwise within minutes or not for hours. So such a VM
//! sleeps early (see `idle::idle_time`), and stands by for as long as something is expected to wake it.

use std::fmt;
use std::time::Duration;

use super::config::IdleConfig;
use super::idle::idle_time;
use super::retention::Moment;
use super::units::{Idle, Span};

/// How long before its timer a sleeping VM gets ready for it.
pub const TIMER_LEAD: Duration = Duration::from_secs(120);

/// What is known of a sleeping VM's next wake.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Outlook {
    /// When it fell asleep for having nothing to do. It is absent after any other kind of sleep.
    pub fell_idle_at: Option<Moment>,
    /// When its guest asked to be woken.
    pub wakes_at: Option<Moment>,
    pub has_open_action: bool,
}

/// What is expected to wake a VM soon. It reads as the end of a sentence: "because its timer is near".
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Expectation {
    Call,
    Timer,
    Approval,
}

impl fmt::Display for Expectation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Call => "its agent is likely to call again",
            Self::Timer => "its timer is near",
            Self::Approval => "an action of its waits to be approved or run",
        })
    }
}

/// Whether a sleeping VM has a standby process.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Presence<'a> {
    /// A user asked for the process.
    Requested,
    /// The policy chose to start the process.
    Chosen,
    /// There is none, for this reason if one was wanted.
    Absent(Option<&'a str>),
}

impl Outlook {
    /// Why the VM should be on standby now, if it should.
    pub fn expectation(&self, config: &IdleConfig, now: Moment) -> Option<Expectation> {
        if self.has_open_action {
            Some(Expectation::Approval)
        } else if self.timer_is_near_from().is_some_and(|from| from <= now) {
            Some(Expectation::Timer)
        } else if self.call_is_likely_until(config).is_some_and(|until| now < until) {
            Some(Expectation::Call)
        } else {
            None
        }
    }

    /// The next time after `now` at which the passing of time alone can change the expectation.
    pub fn next_change(&self, config: &IdleConfig, now: Moment) -> Option<Moment> {
        let changes = [self.timer_is_near_from(), self.call_is_likely_until(config)];
        changes.into_iter().flatten().filter(|at| *at > now).min()
    }

    /// Whether the VM's warm copy should be among the last to be evicted. A timer counts however far off it is.
    pub fn keeps_warm_copy(&self, config: &IdleConfig, now: Moment) -> bool {
        self.wakes_at.is_some() || self.expectation(config, now).is_some()
    }

    /// Says what has been decided for the sleeping VM, and why.
    pub fn explain(&self, presence: Presence, config: &IdleConfig, now: Moment) -> String {
        match (presence, self.expectation(config, now)) {
            (Presence::Requested, _) => "stands by until it wakes, because a user asked for that".into(),
            (Presence::Chosen, Some(why @ Expectation::Call)) => {
                format!("stands by for the first {} of its sleep, because {why}", config.auto_standby_for)
            }
            (Presence::Chosen, Some(why)) => format!("stands by, because {why}"),
            (Presence::Absent(Some(obstacle)), Some(why)) => {
                format!("sleeps without standby although {why}: {obstacle}")
            }
            (Presence::Absent(None), Some(why)) => format!("sleeps without standby although {why}"),
            (_, None) if self.wakes_at.is_some() => {
                format!("sleeps without standby until {} before its timer", Span(TIMER_LEAD))
            }
            (_, None) => "sleeps without standby, because no call, timer or approval is expected".into(),
        }
    }

    fn timer_is_near_from(&self) -> Option<Moment> {
        self.wakes_at.map(|at| at.before(TIMER_LEAD))
    }

    fn call_is_likely_until(&self, config: &IdleConfig) -> Option<Moment> {
        self.fell_idle_at.map(|at| at + config.auto_standby_for.0)
    }
}

/// Says what has been decided for a VM that is awake, and why.
pub fn explain_awake(config: &IdleConfig) -> String {
    format!(
        "sleeps after {} with nothing to do and then stands by for {}, because most agents call again by then",
        Span(idle_time(Idle::Auto, config).unwrap_or_default()),
        config.auto_standby_for
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment::default() + Duration::from_secs(seconds)
    }

    #[test]
    fn a_vm_stands_by_after_an_idle_sleep_and_again_before_its_timer() {
        let config = IdleConfig { auto_standby_for: Span(Duration::from_secs(600)), ..IdleConfig::default() };
        let outlook = Outlook { fell_idle_at: Some(at(0)), wakes_at: Some(at(3600)), has_open_action: false };
        let expected = [0, 599, 600, 3479, 3480].map(|now| outlook.expectation(&config, at(now)));
        let call = Some(Expectation::Call);
        assert_eq!(expected, [call, call, None, None, Some(Expectation::Timer)]);
        assert!(outlook.keeps_warm_copy(&config, at(600)));
        assert!(!Outlook { wakes_at: None, ..outlook }.keeps_warm_copy(&config, at(600)));
    }

    #[test]
    fn a_missing_standby_process_is_explained() {
        let outlook = Outlook { has_open_action: true, ..Outlook::default() };
        let words =
            outlook.explain(Presence::Absent(Some("the budget is full")), &IdleConfig::default(), at(0));
        assert!(words.contains("approved") && words.ends_with("the budget is full"), "{words}");
    }

    proptest! {
        #![proptest_config(crate::model::seeded(512))]

        #[test]
        fn the_expectation_holds_until_the_next_change(
            fell_idle_at in prop::option::of(0..2000u64),
            wakes_at in prop::option::of(0..4000u64),
            has_open_action in prop::bool::weighted(0.1),
            now in 0..3000u64,
            later in 0..3000u64,
        ) {
            let config = IdleConfig::default();
            let outlook = Outlook { fell_idle_at: fell_idle_at.map(at), wakes_at: wakes_at.map(at), has_open_action };
            let next_change = outlook.next_change(&config, at(now));
            prop_assert!(next_change.is_none_or(|change| change > at(now)));
            if next_change.is_none_or(|change| at(now + later) < change) {
                prop_assert_eq!(outlook.expectation(&config, at(now + later)), outlook.expectation(&config, at(now)));
            }
        }
    }
}
