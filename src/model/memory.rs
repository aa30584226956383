//! Whether one more guest fits in the host's memory, and which VMs sleep to make room.

use std::time::Duration;

use serde::Deserialize;

use super::retention::Moment;
use super::units::{GIB, MIB, Size, Span};
use super::{Error, VmId};

/// What a guest and its VMM are taken to need at once. They take the rest of the guest's size as they touch it.
const FIRST_NEED: u64 = 256 * MIB;

/// `[memory]` in the configuration.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemoryConfig {
    /// The most that the memory sizes of awake VMs add up to. By default, the host's memory less the reserve.
    pub budget: Option<Size>,
    /// What stays available to the rest of the host. By default a tenth of its memory.
    pub reserve: Option<Size>,
    /// The most that standby processes hold together. By default a tenth of the host's memory.
    pub standby_budget: Option<Size>,
    /// How many VMs may wait for memory, and for how long.
    pub queue: usize,
    pub wait: Span,
}

impl Default for MemoryConfig {
    fn default() -> Self {
        Self {
            budget: None,
            reserve: None,
            standby_budget: None,
            queue: 256,
            wait: Span(Duration::from_secs(30)),
        }
    }
}

impl MemoryConfig {
    pub fn standby_budget_bytes(&self, host_bytes: u64) -> u64 {
        self.standby_budget.map_or(host_bytes / 10, |size| size.0)
    }
}

/// The host's memory, and what is promised of it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Room {
    pub budget: u64,
    pub reserve: u64,
    pub available: u64,
    /// The sizes of the VMs that are awake or starting, and what standby processes hold.
    promised: u64,
}

/// A running VM that could sleep.
#[derive(Debug, Clone, PartialEq)]
pub struct IdleVm {
    pub id: VmId,
    pub idle_since: Moment,
    pub size: u64,
    pub in_use: u64,
}

impl Room {
    pub fn new(config: &MemoryConfig, total: u64, available: u64) -> Self {
        let reserve = config.reserve.map_or((total / 10).clamp(128 * MIB, 4 * GIB), |size| size.0);
        let budget = config.budget.map_or(total.saturating_sub(reserve), |size| size.0);
        Self { budget, reserve, available, promised: 0 }
    }

    pub fn with_awake(self, size: u64) -> Self {
        Self { promised: self.promised.saturating_add(size), ..self }
    }

    /// Counts a guest that is starting, whose memory does not show in the host's figure yet.
    pub fn with_starting(self, size: u64) -> Self {
        Self { available: self.available.saturating_sub(size.min(FIRST_NEED)), ..self.with_awake(size) }
    }

    fn without(self, vm: &IdleVm) -> Self {
        Self {
            promised: self.promised.saturating_sub(vm.size),
            available: self.available + vm.in_use,
            ..self
        }
    }

    /// A size of zero asks only whether the reserve is whole.
    pub fn fits(&self, size: u64) -> bool {
        self.shortfall(size) == 0
    }

    /// How much memory must come free for a guest of this size to fit.
    pub fn shortfall(&self, size: u64) -> u64 {
        let in_reserve = (self.reserve + size.min(FIRST_NEED)).saturating_sub(self.available);
        if size == 0 {
            return in_reserve;
        }
        let over_budget = self.promised.saturating_add(size).saturating_sub(self.budget);
        in_reserve.max(over_budget)
    }

    /// Chooses the VMs that must sleep for a guest of `size` to fit: the longest idle first, and no more than
    /// it takes. It chooses none if all of them together would not be enough.
    pub fn choose_to_sleep(mut self, size: u64, mut idle: Vec<IdleVm>) -> Vec<VmId> {
        idle.sort_by_key(|vm| vm.idle_since);
        let mut chosen = Vec::new();
        for vm in idle {
            if !self.fits(size) {
                self = self.without(&vm);
                chosen.push(vm.id);
            }
        }
        if self.fits(size) || size == 0 { chosen } else { Vec::new() }
    }

    /// Explains why a guest of this size does not fit.
    pub fn refusal(&self, size: u64) -> Error {
        let (needed, budget) = (Size(size), Size(self.budget));
        if size > self.budget {
            return Error::exhausted(format!("it needs {needed} of memory and the whole budget is {budget}"))
                .hint("less memory, or raise budget under [memory]");
        }
        if self.promised.saturating_add(size) > self.budget {
            let promised = Size(self.promised);
            let message =
                format!("it needs {needed} of memory and awake VMs have {promised} of the {budget} budget");
            return Error::exhausted(message).hint("hibernate a VM, or raise budget under [memory]");
        }
        let (available, reserve) = (Size(self.available), Size(self.reserve));
        Error::exhausted(format!(
            "the host has {available} of memory available and keeps {reserve} in reserve"
        ))
        .hint("free some memory on the host, or lower reserve under [memory]")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn by_default_guests_that_touch_all_their_memory_leave_the_reserve() {
        let room = Room::new(&MemoryConfig::default(), 10 * GIB, 9 * GIB).with_awake(8 * GIB);
        assert!(room.fits(GIB) && !room.fits(GIB + 1));
        assert!(room.refusal(2 * GIB).message.contains("8 GiB of the 9 GiB budget"));
    }

    #[test]
    fn guests_that_start_together_do_not_count_on_the_same_free_memory() {
        let room = Room::new(&MemoryConfig::default(), 10 * GIB, GIB + 300 * MIB);
        assert!(room.fits(GIB) && !room.with_starting(GIB).fits(GIB));
        assert!(room.with_starting(GIB).refusal(GIB).message.contains("keeps 1 GiB in reserve"));
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn the_longest_idle_sleep_first_and_only_if_that_makes_room(
            vms in prop::collection::vec((0..1000u64, 1..8u64), 0..12),
            (busy, available, size) in (0..40u64, 0..30u64, 1..16u64),
        ) {
            let step = 128 * MIB;
            let mut idle = Vec::from_iter((0u8..).zip(vms).map(|(number, (since, size))| IdleVm {
                id: VmId::from_random([number; 8]),
                idle_since: Moment::default() + Duration::from_secs(since),
                size: size * step,
                in_use: size * step / 2,
            }));
            let room = Room::new(&MemoryConfig::default(), 8 * GIB, available * step).with_awake(busy * step);
            let room = idle.iter().fold(room, |room, vm| room.with_awake(vm.size));
            let chosen = room.choose_to_sleep(size * step, idle.clone());
            idle.sort_by_key(|vm| vm.idle_since);
            let is_enough = |count: &usize| idle[..*count].iter().fold(room, Room::without).fits(size * step);
            let fewest = (0..=idle.len()).find(is_enough).unwrap_or(0);
            prop_assert_eq!(chosen, Vec::from_iter(idle[..fewest].iter().map(|vm| vm.id.clone())));
        }
    }
}
