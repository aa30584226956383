//! Figures derived from the fleet and from its restores.

use crate::model::{Name, Restore, Temperature, Vm, VmState};

/// A restore should take less than this.
pub const TARGET_MS: f64 = 1000.0;

/// The VMs of one namespace, or of all, added up.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize)]
pub struct Tally {
    pub namespace: Name,
    /// The VMs that are booting, and have not been measured yet.
    pub starting: u64,
    pub running: u64,
    pub hibernated: u64,
    pub expired: u64,
    pub failed: u64,
    pub memory_bytes: u64,
    pub released_bytes: u64,
    pub stored_bytes: u64,
}

impl Tally {
    pub fn awake(&self) -> u64 {
        self.starting + self.running
    }

    /// A VM on its way to or from sleep has a process, so it counts as running.
    pub fn add(&mut self, vm: &Vm) {
        match vm.state {
            // Its memory counts, but it is listed nowhere.
            _ if vm.is_dry_run => {}
            VmState::Creating => self.starting += 1,
            VmState::Running | VmState::Hibernating | VmState::Restoring => {
                self.running += 1;
            }
            VmState::Hibernated => {
                self.hibernated += 1;
                self.released_bytes = self.released_bytes.saturating_add(vm.released_bytes);
            }
            VmState::Expired => self.expired += 1,
            VmState::Failed => self.failed += 1,
            VmState::Removed => {}
        }
        self.memory_bytes = self.memory_bytes.saturating_add(vm.memory_bytes);
        self.stored_bytes = self.stored_bytes.saturating_add(vm.stored_bytes);
    }
}

/// Latencies in milliseconds, in rising order.
#[derive(Debug, Clone, Default)]
pub struct Series(Vec<f64>);

impl Series {
    pub const EMPTY: &Self = &Self(Vec::new());

    pub fn of<'a>(restores: impl Iterator<Item = &'a Restore>, temperature: Temperature) -> Self {
        let mut latencies: Vec<f64> = restores
            .filter(|restore| restore.temperature == temperature)
            .map(|restore| restore.latency_ms)
            .collect();
        latencies.sort_by(f64::total_cmp);
        Self(latencies)
    }

    pub fn values(&self) -> &[f64] {
        &self.0
    }

    /// By nearest rank, so that it is always a latency that was measured.
    pub fn percentile(&self, percent: usize) -> Option<f64> {
        self.0.get((self.0.len() * percent).div_ceil(100).saturating_sub(1)).copied()
    }
}

/// Whether other wakes competed with this one for the host.
pub fn is_crowded(restore: &Restore) -> bool {
    restore.conditions.concurrent_restores > 1
}

/// `84 ms`, `1.25 s`.
pub fn latency(millis: f64) -> String {
    match millis {
        ..999.5 => format!("{millis:.0} ms"),
        ..9995.0 => format!("{:.2} s", millis / 1000.0),
        _ => format!("{:.0} s", millis / 1000.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_a_measured_value() {
        let series = Series((1..=200).map(f64::from).collect());
        assert_eq!(
            [50, 95, 99].map(|percent| series.percentile(percent)),
            [Some(100.0), Some(190.0), Some(198.0)]
        );
        assert_eq!(Series(vec![7.0]).percentile(99), Some(7.0));
        assert_eq!(Series::default().percentile(50), None);
    }
}
