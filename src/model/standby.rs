//! Which standby processes end when their memory is needed.

use super::VmId;
use super::retention::Moment;

/// Who wanted a VM on standby. The policy's processes give way first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WantedBy {
    Policy,
    User,
}

/// A VM that is on standby.
#[derive(Debug, Clone, PartialEq)]
pub struct StandbyVm {
    pub id: VmId,
    pub wanted_by: WantedBy,
    pub since: Moment,
    pub memory_bytes: u64,
}

pub fn total_bytes(vms: &[StandbyVm]) -> u64 {
    vms.iter().map(|vm| vm.memory_bytes).sum()
}

/// Chooses the processes that end to free `bytes`, or all of them if that is not enough. The longer a VM has
/// slept, the less likely it is to wake next, so the oldest go first.
pub fn choose_to_end(mut vms: Vec<StandbyVm>, bytes: u64) -> Vec<StandbyVm> {
    vms.sort_by_key(|vm| (vm.wanted_by, vm.since));
    let mut chosen = Vec::new();
    let mut freed = 0;
    for vm in vms {
        if freed >= bytes {
            break;
        }
        freed += vm.memory_bytes;
        chosen.push(vm);
    }
    chosen
}

/// Chooses the processes that end so that a new one of `bytes` fits the budget. Only the policy's give way to
/// a new one, so the answer is `None` if they are not enough.
pub fn make_room(mut vms: Vec<StandbyVm>, bytes: u64, budget: u64) -> Option<Vec<StandbyVm>> {
    let excess = (total_bytes(&vms) + bytes).saturating_sub(budget);
    vms.retain(|vm| vm.wanted_by == WantedBy::Policy);
    if total_bytes(&vms) < excess {
        return None;
    }
    Some(choose_to_end(vms, excess))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    fn standby_vms() -> impl Strategy<Value = Vec<StandbyVm>> {
        let describe = |(number, (is_requested, since, memory_bytes))| StandbyVm {
            id: VmId::from_random([number; 8]),
            wanted_by: if is_requested { WantedBy::User } else { WantedBy::Policy },
            since: Moment::default() + Duration::from_secs(since),
            memory_bytes,
        };
        let vms = prop::collection::vec((any::<bool>(), 0..100u64, 1..40u64), 0..10);
        vms.prop_map(move |vms| (0u8..).zip(vms).map(describe).collect())
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn a_new_process_never_exceeds_the_budget_or_ends_one_that_a_user_asked_for(
            vms in standby_vms(),
            bytes in 1..40u64,
            budget in 0..300u64,
        ) {
            let requested = Vec::from_iter(vms.iter().filter(|vm| vm.wanted_by == WantedBy::User).cloned());
            let ended = make_room(vms.clone(), bytes, budget);
            prop_assert_eq!(ended.is_some(), total_bytes(&requested) + bytes <= budget);
            if let Some(ended) = ended {
                prop_assert!(ended.iter().all(|vm| vm.wanted_by == WantedBy::Policy));
                prop_assert!(total_bytes(&vms) - total_bytes(&ended) + bytes <= budget);
            }
        }

        #[test]
        fn no_more_end_than_it_takes_and_the_policys_oldest_go_first(vms in standby_vms(), bytes in 0..200u64) {
            let ended = choose_to_end(vms.clone(), bytes);
            prop_assert!(total_bytes(&ended) >= bytes.min(total_bytes(&vms)));
            if let Some((last, earlier)) = ended.split_last() {
                prop_assert!(total_bytes(earlier) < bytes);
                for spared in vms.iter().filter(|vm| !ended.contains(vm)) {
                    prop_assert!((spared.wanted_by, spared.since) >= (last.wanted_by, last.since));
                }
            }
        }
    }
}
