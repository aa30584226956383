//! Works out what an idle time would have cost over a trace, by asking the policy that the orchestrator asks.
//!
//! Each agent has a VM of its own, which is awake at its first call. Calls take no time, and the standby
//! budget is never full.

use std::time::Duration;

use serde::Serialize;

use super::auto_idle::Outlook;
use super::config::IdleConfig;
use super::idle::idle_time;
use super::retention::Moment;
use super::trace::Trace;
use super::units::Idle;

/// What a replay assumes of a VM.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Costs {
    /// What a standby process holds, as a part of its guest's whole memory.
    pub standby_memory_fraction: f64,
    /// How long falling asleep takes. The guest keeps its whole memory meanwhile.
    pub sleep_time: Duration,
}

impl Costs {
    /// From the benchmark `a_real_agent` on QEMU, rounded up. That benchmark prints them beside its own figures.
    pub const REAL_AGENT: Self =
        Self { standby_memory_fraction: 0.15, sleep_time: Duration::from_millis(250) };
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Outcome {
    pub idle: Idle,
    pub calls: u64,
    /// The calls that find their VM asleep and not on standby.
    pub slow_calls: u64,
    /// The calls that find their VM on standby.
    pub hot_calls: u64,
    /// The calls that cut a sleep short, and so wait for the rest of its capture.
    pub calls_during_capture: u64,
    pub captures: u64,
    /// An hour is one guest's whole memory for an hour.
    pub memory_hours: f64,
}

pub fn replay(trace: &Trace, idle: Idle, config: &IdleConfig, costs: Costs) -> Outcome {
    let mut outcome = Outcome {
        idle,
        calls: 0,
        slow_calls: 0,
        hot_calls: 0,
        calls_during_capture: 0,
        captures: 0,
        memory_hours: 0.0,
    };
    let timeline = Timeline::after_a_call(idle, config, costs);
    for gaps in trace.gaps() {
        outcome.calls += gaps.len() as u64 + 1;
        // After an agent's last call its VM goes on until it holds nothing, if that time ever comes.
        let last_wait = timeline.map(|timeline| timeline.standby_ends);
        for &wait in gaps.iter().chain(&last_wait) {
            let held = timeline.map_or(wait.as_secs_f64(), |timeline| timeline.memory_seconds(wait, costs));
            outcome.memory_hours += held / 3600.0;
        }
        let Some(timeline) = timeline else { continue };
        outcome.captures += 1;
        for gap in gaps.into_iter().filter(|gap| *gap > timeline.capture_begins) {
            outcome.captures += 1;
            if idle == Idle::Auto && gap < timeline.sleep_begins {
                outcome.calls_during_capture += 1;
            } else if idle == Idle::Auto && gap < timeline.standby_ends {
                outcome.hot_calls += 1;
            } else {
                outcome.slow_calls += 1;
            }
        }
    }
    outcome
}

/// What becomes of a VM that is left alone, counted from its last call.
#[derive(Clone, Copy)]
struct Timeline {
    capture_begins: Duration,
    sleep_begins: Duration,
    /// A VM that does not stand by has this at the beginning of its sleep.
    standby_ends: Duration,
}

impl Timeline {
    /// Returns nothing for a VM that never sleeps.
    fn after_a_call(idle: Idle, config: &IdleConfig, costs: Costs) -> Option<Self> {
        let capture_begins = idle_time(idle, config)?;
        let sleep_begins = capture_begins + costs.sleep_time;
        let standby_time = if idle == Idle::Auto { standby_time(config) } else { Duration::ZERO };
        Some(Self { capture_begins, sleep_begins, standby_ends: sleep_begins + standby_time })
    }

    /// For how many seconds' worth of its whole memory the VM is charged while it waits this long.
    fn memory_seconds(&self, wait: Duration, costs: Costs) -> f64 {
        let awake = wait.min(self.sleep_begins);
        let on_standby = wait.min(self.standby_ends) - awake;
        awake.as_secs_f64() + on_standby.as_secs_f64() * costs.standby_memory_fraction
    }
}

/// Asks the policy about a VM that fell idle, at each time that the orchestrator would, until it expects nothing.
fn standby_time(config: &IdleConfig) -> Duration {
    let start = Moment::default();
    let outlook = Outlook { fell_idle_at: Some(start), ..Outlook::default() };
    let mut now = start;
    while outlook.expectation(config, now).is_some()
        && let Some(next) = outlook.next_change(config, now)
    {
        now = next;
    }
    now.since(start)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::units::Span;

    const COSTS: Costs = Costs { standby_memory_fraction: 0.25, sleep_time: Duration::from_secs(2) };

    fn config() -> IdleConfig {
        IdleConfig {
            auto_sleep_after: Span(Duration::from_secs(20)),
            auto_standby_for: Span(Duration::from_secs(400)),
            ..IdleConfig::default()
        }
    }

    fn trace_with_gaps(gaps: &[u64]) -> Trace {
        let mut trace = Trace::default();
        let mut at = Duration::ZERO;
        trace.add("agent", at);
        for gap in gaps {
            at += Duration::from_secs(*gap);
            trace.add("agent", at);
        }
        trace
    }

    #[test]
    fn each_call_finds_its_vm_awake_in_a_capture_on_standby_or_asleep() {
        let trace = trace_with_gaps(&[10, 21, 122, 1000]);
        let figures = |idle| {
            let outcome = replay(&trace, idle, &config(), COSTS);
            let Outcome { calls, calls_during_capture, hot_calls, slow_calls, captures, .. } = outcome;
            [
                calls,
                calls_during_capture,
                hot_calls,
                slow_calls,
                captures,
                (outcome.memory_hours * 3600.0).round() as u64,
            ]
        };
        assert_eq!(figures(Idle::Auto), [5, 1, 1, 1, 4, 10 + 21 + (22 + 25) + 2 * (22 + 100)]);
        assert_eq!(figures(Idle::After(Duration::from_secs(300))), [5, 0, 0, 1, 2, 10 + 21 + 122 + 2 * 302]);
        assert_eq!(figures(Idle::Never), [5, 0, 0, 0, 0, 1153]);
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn auto_lies_between_sleeping_as_early_and_staying_awake_as_long(gaps in prop::collection::vec(0..600u64, 0..30)) {
            let run = |idle| replay(&trace_with_gaps(&gaps), idle, &config(), COSTS);
            let auto = run(Idle::Auto);
            let early = run(Idle::After(Duration::from_secs(20)));
            let late = run(Idle::After(Duration::from_secs(421)));
            prop_assert!(early.memory_hours < auto.memory_hours && auto.memory_hours < late.memory_hours);
            prop_assert_eq!(auto.captures, early.captures);
            prop_assert_eq!(auto.slow_calls, late.slow_calls);
            prop_assert_eq!(auto.slow_calls + auto.hot_calls + auto.calls_during_capture, early.slow_calls);
        }
    }
}
