//! Adds the VMs up one at a time, so that a scrape never has a large fleet in memory whole.

use std::collections::BTreeMap;

use crate::model::{Health, Name, Timestamp, Vm, VmState};

pub struct VmTotals {
    /// The default namespace is listed even when it is empty.
    pub namespaces: BTreeMap<Name, NamespaceTotals>,
    /// The VMs with work that no safe copy holds.
    pub at_risk: Vec<Vm>,
    /// The VMs that run, and those whose disk was nearly full when they fell asleep.
    pub watched: Vec<Vm>,
}

#[derive(Default)]
pub struct NamespaceTotals {
    pub by_state: BTreeMap<VmState, u64>,
    pub blocked: u64,
    pub memory_bytes: u64,
    pub on_standby: u64,
    pub standby_bytes: u64,
    pub released_bytes: u64,
    pub stored_bytes: u64,
    pub next_expiry: Option<Timestamp>,
    pub next_deletion: Option<Timestamp>,
}

impl VmTotals {
    pub fn of(vms: impl Iterator<Item = Vm>) -> Self {
        let mut namespaces = BTreeMap::from([(Name::default(), NamespaceTotals::default())]);
        let mut at_risk = Vec::new();
        let mut watched = Vec::new();
        for vm in vms {
            namespaces.entry(vm.namespace.clone()).or_default().add(&vm);
            let fell_asleep_full = vm.state == VmState::Hibernated
                && vm.health.as_deref().is_some_and(Health::is_disk_nearly_full);
            if vm.pid.is_some() || fell_asleep_full {
                watched.push(vm.clone());
            }
            if !vm.is_safe {
                at_risk.push(vm);
            }
        }
        Self { namespaces, at_risk, watched }
    }
}

impl NamespaceTotals {
    fn add(&mut self, vm: &Vm) {
        *self.by_state.entry(vm.state).or_default() += 1;
        self.blocked += u64::from(vm.blocked.is_some());
        if vm.standby_pid.is_some() {
            self.on_standby += 1;
            self.standby_bytes += vm.memory_bytes;
        } else {
            self.memory_bytes += vm.memory_bytes;
        }
        self.released_bytes += vm.released_bytes;
        self.stored_bytes += vm.stored_bytes;
        // A VM that renews itself has a warning once that has failed.
        let will_renew = vm.renew && vm.warnings.is_empty();
        if vm.state == VmState::Hibernated && !will_renew {
            self.next_expiry = self.next_expiry.into_iter().chain(vm.expires_at).min();
        }
        self.next_deletion = self.next_deletion.into_iter().chain(vm.deletes_at).min();
    }
}
