//! Limits how often each VM is asked about.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

use crate::fleet::Fleet;
use crate::model::retention::Moment;
use crate::model::{Error, Result, VmId};

const MINUTE: Duration = Duration::from_secs(60);

/// For each VM that asked lately: when its allowance for the minute will be whole again.
#[derive(Default)]
pub struct RateLimit(Mutex<HashMap<VmId, Moment>>);

impl RateLimit {
    /// Counts one request.
    pub fn check(&self, fleet: &Fleet, vm: &VmId) -> Result<()> {
        let limit = fleet.settings().config.gate.requests_per_minute;
        if self.admit(vm, limit, fleet.moment()) {
            return Ok(());
        }
        Err(Error::exhausted(format!("it is past its limit of {limit} requests a minute"))
            .hint("the same again later, or a higher gate.requests_per_minute"))
    }

    fn admit(&self, vm: &VmId, per_minute: u32, now: Moment) -> bool {
        let mut allowances = self.0.lock();
        allowances.retain(|_, whole_at| *whole_at > now);
        let whole_at = allowances.get(vm).copied().unwrap_or(now) + MINUTE / per_minute.max(1);
        let is_admitted = whole_at.since(now) <= MINUTE;
        if is_admitted {
            allowances.insert(vm.clone(), whole_at);
        }
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_gets_its_minutes_worth_at_once_and_then_its_rate_and_spends_nobody_elses() {
        let limit = RateLimit::default();
        let [busy, quiet] = [1, 2].map(|byte| VmId::from_random([byte; 8]));
        let admitted = |vm, seconds| {
            (0..100).filter(|_| limit.admit(vm, 30, Moment::default() + Duration::from_secs(seconds))).count()
        };
        assert_eq!(
            [admitted(&busy, 0), admitted(&quiet, 0), admitted(&busy, 10), admitted(&busy, 999)],
            [30, 30, 5, 30]
        );
    }
}
