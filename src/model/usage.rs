//! What VMs have used, what that costs, and the meter that adds it up.

use std::ops::AddAssign;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::retention::Moment;
use super::units::GIB;
use super::{Error, Name, Result, Timestamp, VmId, VmState};

const HOURS_IN_A_MONTH: f64 = 730.0;

/// Each line counts from the creation of its VMs until `at`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsageReport {
    pub at: Timestamp,
    /// Absent unless prices are configured.
    pub currency: Option<String>,
    /// The VMs, in order of namespace and name.
    pub vms: Vec<VmUsage>,
    /// These also count the VMs that were deleted for good.
    pub namespaces: Vec<NamespaceUsage>,
    pub total: Metered,
    /// The whole home. Absent if the report is of only some namespaces.
    #[serde(default)]
    pub disk: Option<super::DiskReport>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VmUsage {
    pub id: VmId,
    pub name: Name,
    pub namespace: Name,
    pub state: VmState,
    #[serde(flatten)]
    pub metered: Metered,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NamespaceUsage {
    pub namespace: Name,
    #[serde(flatten)]
    pub metered: Metered,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Metered {
    #[serde(flatten)]
    pub amounts: Amounts,
    pub cost: Option<f64>,
    /// The cost if the VM had never slept: the same CPU time, the always-on memory, and no snapshots.
    pub always_on_cost: Option<f64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Amounts {
    /// The CPU time of the whole VMM.
    pub cpu_seconds: f64,
    /// Host memory in use, with shared pages divided among their users.
    pub memory_gib_hours: f64,
    /// The part of `memory_gib_hours` that standby processes held.
    pub standby_gib_hours: f64,
    /// The fair share of the chunk store.
    pub storage_gib_hours: f64,
    /// The memory use if the VM had kept, through each sleep, the memory that it held when the sleep began.
    pub always_on_memory_gib_hours: f64,
    pub awake_hours: f64,
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, more: Self) {
        self.cpu_seconds += more.cpu_seconds;
        self.memory_gib_hours += more.memory_gib_hours;
        self.standby_gib_hours += more.standby_gib_hours;
        self.storage_gib_hours += more.storage_gib_hours;
        self.always_on_memory_gib_hours += more.always_on_memory_gib_hours;
        self.awake_hours += more.awake_hours;
    }
}

impl Amounts {
    pub fn priced(self, prices: Option<&Prices>) -> Metered {
        let cost = |memory: f64, storage: f64| {
            prices.map(|prices| {
                self.cpu_seconds / 3600.0 * prices.cpu_hour.0
                    + memory * prices.memory_gib_hour.0
                    + storage / HOURS_IN_A_MONTH * prices.storage_gib_month.0
            })
        };
        Metered {
            amounts: self,
            cost: cost(self.memory_gib_hours, self.storage_gib_hours),
            always_on_cost: cost(self.always_on_memory_gib_hours, 0.0),
        }
    }
}

/// `[prices]` in the configuration.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prices {
    pub currency: String,
    cpu_hour: Price,
    memory_gib_hour: Price,
    storage_gib_month: Price,
}

impl Default for Prices {
    fn default() -> Self {
        Self {
            currency: "USD".into(),
            cpu_hour: Price(0.0),
            memory_gib_hour: Price(0.0),
            storage_gib_month: Price(0.0),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
struct Price(f64);

impl TryFrom<f64> for Price {
    type Error = Error;

    fn try_from(price: f64) -> Result<Self> {
        if !(0.0..=1e12).contains(&price) {
            return Err(Error::invalid("a price is a number from 0 to 1e12"));
        }
        Ok(Self(price))
    }
}

/// What a VM holds at one time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub is_awake: bool,
    /// While the VM is awake, the memory in use, where zero means that it is not measured yet. While it
    /// sleeps, the memory that it released.
    pub memory_bytes: u64,
    /// The memory of a sleeping VM's standby process.
    #[serde(default)]
    pub standby_bytes: u64,
    pub stored_bytes: u64,
}

/// A VM's totals up to a moment, and what it has held since. Later totals follow from these, so a
/// meter is updated only when the holding changes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Meter {
    amounts: Amounts,
    as_of: Moment,
    pub holding: Holding,
    /// The tag of the VMM that was last read, and how much of its CPU time is counted.
    cpu: Option<(String, Duration)>,
}

impl Meter {
    pub fn read(&self, now: Moment) -> Amounts {
        let hours = now.since(self.as_of).as_secs_f64() / 3600.0;
        let gib_hours = |bytes: u64| bytes as f64 / GIB as f64 * hours;
        let Holding { is_awake, memory_bytes, standby_bytes, stored_bytes } = self.holding;
        let mut amounts = self.amounts;
        amounts += Amounts {
            cpu_seconds: 0.0,
            memory_gib_hours: if is_awake { gib_hours(memory_bytes) } else { gib_hours(standby_bytes) },
            standby_gib_hours: if is_awake { 0.0 } else { gib_hours(standby_bytes) },
            storage_gib_hours: gib_hours(stored_bytes),
            always_on_memory_gib_hours: gib_hours(memory_bytes.max(standby_bytes)),
            awake_hours: if is_awake { hours } else { 0.0 },
        };
        amounts
    }

    /// Records what the VM holds from `now` on. The first measure of a woken VM's memory also stands for
    /// the time before it.
    pub fn hold(&mut self, holding: Holding, now: Moment) {
        if self.holding.is_awake && self.holding.memory_bytes == 0 {
            self.holding.memory_bytes = holding.memory_bytes;
        }
        self.amounts = self.read(now);
        self.as_of = self.as_of.max(now);
        self.holding = holding;
    }

    /// Adds the VMM's new CPU time. `total` counts from the VMM's start, so time between readings is
    /// never lost.
    pub fn count_cpu(&mut self, tag: &str, total: Duration) {
        let counted = match self.cpu.take() {
            Some((last_tag, counted)) if last_tag == tag => counted,
            _ => Duration::ZERO,
        };
        self.amounts.cpu_seconds += total.saturating_sub(counted).as_secs_f64();
        self.cpu = Some((tag.into(), total.max(counted)));
    }

    /// Stops counting a VMM that ended unobserved, because nothing shows that it ran past its last reading.
    pub fn lose_vmm(&mut self) {
        if self.holding.is_awake {
            self.holding.is_awake = false;
            self.holding.memory_bytes = 0;
        }
    }

    /// The totals as they stood at the last change.
    pub fn last_reading(&self) -> Amounts {
        self.amounts
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::config::{Config, parse_toml};

    fn hour(hours: u64) -> Moment {
        Moment::default() + Duration::from_secs(hours * 3600)
    }

    fn holding(is_awake: bool, memory_gib: u64, stored_gib: u64) -> Holding {
        Holding { is_awake, memory_bytes: memory_gib * GIB, standby_bytes: 0, stored_bytes: stored_gib * GIB }
    }

    #[test]
    fn a_sleeping_vm_accrues_storage_only_and_is_priced_beside_always_on() {
        let mut meter = Meter::default();
        meter.hold(holding(true, 0, 0), hour(10));
        meter.count_cpu("first", Duration::from_secs(1800));
        meter.hold(holding(false, 2, 1), hour(11));
        let amounts = meter.read(hour(11 + 730));
        let expected = Amounts {
            cpu_seconds: 1800.0,
            memory_gib_hours: 2.0,
            standby_gib_hours: 0.0,
            storage_gib_hours: 730.0,
            always_on_memory_gib_hours: 1462.0,
            awake_hours: 1.0,
        };
        assert_eq!(amounts, expected);

        let prices = b"[prices]\ncpu_hour = 8\nmemory_gib_hour = 0.5\nstorage_gib_month = 0.25";
        let priced = amounts.priced(parse_toml::<Config>(prices).unwrap().prices.as_ref());
        assert_eq!((priced.cost, priced.always_on_cost), (Some(5.25), Some(735.0)));
        assert_eq!(amounts.priced(None).cost, None);
    }

    #[test]
    fn standby_is_metered_as_memory_and_not_as_time_awake() {
        let mut meter = Meter::default();
        meter.hold(Holding { standby_bytes: GIB, ..holding(false, 4, 0) }, hour(0));
        meter.hold(holding(false, 4, 0), hour(2));
        let expected = Amounts {
            memory_gib_hours: 2.0,
            standby_gib_hours: 2.0,
            always_on_memory_gib_hours: 20.0,
            ..Amounts::default()
        };
        assert_eq!(meter.read(hour(5)), expected);
    }

    #[test]
    fn cpu_time_counts_once_and_a_lost_vmm_holds_no_memory() {
        let mut meter = Meter::default();
        meter.hold(holding(true, 1, 1), hour(0));
        for (tag, seconds) in [("a", 5), ("a", 5), ("a", 4), ("a", 9), ("b", 2)] {
            meter.count_cpu(tag, Duration::from_secs(seconds));
        }
        meter.lose_vmm();
        assert_eq!(
            meter.read(hour(3)),
            Amounts { cpu_seconds: 11.0, storage_gib_hours: 3.0, ..Amounts::default() }
        );
    }

    #[test]
    fn a_price_that_is_no_amount_of_money_is_refused() {
        for bad in ["-1", "nan", "inf", "'free'"] {
            assert!(parse_toml::<Config>(format!("[prices]\ncpu_hour = {bad}").as_bytes()).is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded(128))]

        #[test]
        fn totals_never_fall_and_always_on_is_never_less(
            steps in prop::collection::vec((0..50u64, any::<bool>(), 0..4u64, 0..4u64), 1..20),
        ) {
            let mut meter = Meter::default();
            let mut now = 0;
            for (hours, is_awake, memory, stored) in steps {
                now += hours;
                let before = meter.read(hour(now));
                meter.hold(holding(is_awake, memory, stored), hour(now));
                let after = meter.read(hour(now));
                prop_assert!(after.memory_gib_hours >= before.memory_gib_hours);
                prop_assert_eq!(after.storage_gib_hours, before.storage_gib_hours);
                prop_assert!(after.always_on_memory_gib_hours >= after.memory_gib_hours);
            }
        }
    }
}
