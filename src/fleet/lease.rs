//! This host's lease in the archive, without which a VM that has failover may not run.
//!
//! Another host takes such a VM once it has seen the lease unchanged for its whole duration. This host stops
//! trusting a renewal after half of that. It cannot then know whether an adoption is under way, so each VM must
//! be *confirmed* again: it begins a new term in the archive, which only one of the two hosts can do.

use std::collections::HashSet;
use std::time::Duration;

use parking_lot::Mutex;

use crate::model::VmId;
use crate::model::retention::Moment;

#[derive(Default)]
pub struct Lease(Mutex<State>);

#[derive(Default)]
struct State {
    valid_until: Moment,
    period: Period,
    /// The VMs that have been confirmed in this period.
    confirmed: HashSet<VmId>,
}

/// Names a stretch of time in which the lease has never lapsed.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Period(u64);

impl Lease {
    /// Absent while the lease has lapsed.
    pub fn period(&self, now: Moment) -> Option<Period> {
        let state = self.0.lock();
        (now < state.valid_until).then_some(state.period)
    }

    /// Notes a write to the archive that was sent at `begun` and acknowledged at `now`.
    pub fn note_renewal(&self, begun: Moment, now: Moment, duration: Duration) {
        let mut state = self.0.lock();
        if now >= state.valid_until {
            state.period.0 += 1;
            state.confirmed.clear();
        }
        state.valid_until = begun + duration / 2;
    }

    /// Notes that the VM has begun a term since `period` was read. After a lapse in between, that proves nothing.
    pub fn confirm(&self, id: &VmId, period: Period) {
        let mut state = self.0.lock();
        if state.period == period {
            state.confirmed.insert(id.clone());
        }
    }

    pub fn forget(&self, id: &VmId) {
        self.0.lock().confirmed.remove(id);
    }

    pub fn allows(&self, id: &VmId, now: Moment) -> bool {
        let state = self.0.lock();
        now < state.valid_until && state.confirmed.contains(id)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const DURATION: Duration = Duration::from_secs(60);

    proptest! {
        #![proptest_config(crate::model::seeded(512))]

        /// Each step is a pause, a write that takes some time, and perhaps a confirmation that takes some more.
        #[test]
        fn a_vm_runs_only_if_no_other_host_can_have_seen_the_lease_stand_still_since_its_term_began(
            steps in prop::collection::vec((0..70u64, 0..40u64, prop::option::of(0..40u64)), 1..12)
        ) {
            let (lease, id) = (Lease::default(), VmId::from_random([1; 8]));
            let mut now = Moment::default();
            let mut last_write_begun = None::<Moment>;
            let mut is_contested = true;
            for (pause, latency, confirming) in steps {
                now = now + Duration::from_secs(pause);
                let begun = now;
                now = now + Duration::from_secs(latency);
                // At worst, the last write landed as it began and this one lands as it ends.
                is_contested |= last_write_begun.is_none_or(|last| now.since(last) >= DURATION);
                prop_assert!(!(is_contested && lease.allows(&id, now)));
                lease.note_renewal(begun, now, DURATION);
                last_write_begun = Some(begun);
                if let (Some(period), Some(seconds)) = (lease.period(now), confirming) {
                    now = now + Duration::from_secs(seconds);
                    lease.confirm(&id, period);
                    is_contested = now.since(begun) >= DURATION;
                    prop_assert_eq!(lease.allows(&id, now), now.since(begun) < DURATION / 2);
                }
                prop_assert!(!(is_contested && lease.allows(&id, now)));
            }
        }
    }
}
