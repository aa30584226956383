//! The points at which a test steers the fake runtime.

use std::collections::HashMap;

use tokio::sync::watch;

use crate::model::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Step {
    /// `Runtime::create` and `Runtime::boot`.
    Create,
    Restore,
    Capture,
    Resume,
    /// The agent's answer to each wake request, also to the first one after a boot. A failure is a failed check.
    WakeChecks,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    /// How many times the step has begun.
    pub begun: u32,
    pub most_at_once: u32,
    under_way: u32,
    blockers: u32,
    failures_left: u32,
}

#[derive(Clone, Default)]
pub struct Steps(watch::Sender<HashMap<Step, Tally>>);

/// Holds up everything that reaches its step, until it is dropped.
pub struct Blocker {
    steps: Steps,
    step: Step,
}

/// Counts a step as under way until it ends or is cancelled.
struct UnderWay<'a>(&'a Steps, Step);

impl Steps {
    pub fn block(&self, step: Step) -> Blocker {
        self.change(step, |tally| tally.blockers += 1);
        Blocker { steps: self.clone(), step }
    }

    pub fn fail(&self, step: Step, times: u32) {
        self.change(step, |tally| tally.failures_left = times);
    }

    pub fn tally(&self, step: Step) -> Tally {
        self.0.borrow().get(&step).copied().unwrap_or_default()
    }

    /// Runs `work` as `step`, once nothing blocks it and unless it is to fail.
    pub async fn run<T>(&self, step: Step, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.change(step, |tally| {
            tally.begun += 1;
            tally.under_way += 1;
            tally.most_at_once = tally.most_at_once.max(tally.under_way);
        });
        let _under_way = UnderWay(self, step);
        self.wait_until(step, |tally| tally.blockers == 0).await;
        let mut fails = false;
        self.change(step, |tally| {
            fails = tally.failures_left > 0;
            tally.failures_left = tally.failures_left.saturating_sub(1);
        });
        if fails {
            return Err(Error::failed(format!("the test made {step:?} fail")));
        }
        work.await
    }

    fn change(&self, step: Step, change: impl FnOnce(&mut Tally)) {
        self.0.send_modify(|tallies| change(tallies.entry(step).or_default()));
    }

    async fn wait_until(&self, step: Step, holds: impl Fn(&Tally) -> bool) {
        let mut tallies = self.0.subscribe();
        tallies.wait_for(|tallies| tallies.get(&step).is_some_and(&holds)).await.unwrap();
    }
}

impl Blocker {
    /// Returns once something waits at the step.
    pub async fn reached(&self) {
        self.steps.wait_until(self.step, |tally| tally.under_way > 0).await;
    }
}

impl Drop for Blocker {
    fn drop(&mut self) {
        self.steps.change(self.step, |tally| tally.blockers -= 1);
    }
}

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        self.0.change(self.1, |tally| tally.under_way -= 1);
    }
}
