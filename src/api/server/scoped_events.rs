//! The event stream of a caller who sees only some namespaces: as it would be if no others existed.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::fleet::Fleet;
use crate::model::{Caller, Change, Event, Notice, Overview, Sample, SnapshotId, Status, VmId};

pub struct ScopedEvents {
    fleet: Arc<Fleet>,
    caller: Caller,
    /// This stream numbers its own events, because a gap would reveal an event in another namespace.
    seq: u64,
    /// The VMs that the caller may see, with the memory that each has released.
    vms: HashMap<VmId, u64>,
    snapshots: HashSet<SnapshotId>,
    status: Status,
    any_was_running: bool,
}

impl ScopedEvents {
    /// Open it after subscribing, so that it misses no VM.
    pub fn open(fleet: Arc<Fleet>, caller: Caller) -> Self {
        let status = fleet.status_within(|namespace| caller.sees(namespace));
        let mut scope = Self {
            fleet,
            caller,
            seq: 0,
            vms: HashMap::new(),
            snapshots: Default::default(),
            status,
            any_was_running: false,
        };
        scope.refresh_vms();
        scope
    }

    fn refresh_vms(&mut self) {
        for vm in self.fleet.vms(true).filter(|vm| self.caller.sees(&vm.namespace)) {
            let snapshots = self.fleet.snapshots_of(&vm.id.clone().into()).unwrap_or_default();
            self.snapshots.extend(snapshots.into_iter().map(|snapshot| snapshot.id));
            self.vms.insert(vm.id, vm.released_bytes);
        }
    }

    pub fn pass(&mut self, event: &Event) -> Option<Event> {
        let change = self.visible_change(&event.change)?;
        self.seq += 1;
        Some(Event { seq: self.seq, at: event.at, change })
    }

    /// Returns the change as this caller may see it. The match has no catch-all arm, so that a new kind of event
    /// cannot pass unnoticed.
    fn visible_change(&mut self, change: &Change) -> Option<Change> {
        let is_seen = match change {
            Change::Overview(overview) => return Some(Change::Overview(Box::new(self.overview(overview)))),
            Change::Status(_) => {
                let has_changed = self.refresh_status();
                return if has_changed { Some(Change::Status(self.status.clone())) } else { None };
            }
            Change::Sample(sample) => return self.sample(sample).map(Change::Sample),
            Change::Vm(vm) if self.caller.sees(&vm.namespace) => {
                self.vms.insert(vm.id.clone(), vm.released_bytes);
                true
            }
            Change::Snapshot(snapshot) if self.caller.sees(&snapshot.namespace) => {
                self.snapshots.insert(snapshot.id.clone());
                true
            }
            Change::Vm(_) | Change::Snapshot(_) => false,
            Change::VmDeleted(id) => self.vms.remove(id).is_some(),
            Change::SnapshotDeleted(id) => self.snapshots.remove(id),
            Change::Restored(restore) => self.caller.sees(&restore.namespace),
            Change::Action(action) => self.caller.sees(&action.namespace),
            Change::Progress(Notice { vm_id, .. }) | Change::Warning(Notice { vm_id, .. }) => {
                vm_id.as_ref().is_some_and(|id| self.vms.contains_key(id))
            }
            // The counts in a gap's message are the whole host's.
            Change::Gap(_) => {
                return Some(Change::Gap(Notice { vm_id: None, message: "events were left out".into() }));
            }
            // The orchestrator's log is the host's.
            Change::Log(_) => false,
        };
        if is_seen { Some(change.clone()) } else { None }
    }

    fn refresh_status(&mut self) -> bool {
        let status = self.fleet.status_within(|namespace| self.caller.sees(namespace));
        std::mem::replace(&mut self.status, status) != self.status
    }

    fn sample(&mut self, sample: &Sample) -> Option<Sample> {
        let vms = Vec::from_iter(sample.vms.iter().filter(|vm| self.vms.contains_key(&vm.id)).cloned());
        let is_due = std::mem::replace(&mut self.any_was_running, !vms.is_empty()) || !vms.is_empty();
        if !is_due {
            return None;
        }
        Some(Sample { at: sample.at, released_bytes: self.vms.values().sum(), vms })
    }

    fn overview(&mut self, all: &Overview) -> Overview {
        self.refresh_vms();
        self.refresh_status();
        let caller = &self.caller;
        Overview {
            status: self.status.clone(),
            vms: all.vms.iter().filter(|vm| caller.sees(&vm.namespace)).cloned().collect(),
            snapshots: all
                .snapshots
                .iter()
                .filter(|snapshot| caller.sees(&snapshot.namespace))
                .cloned()
                .collect(),
            actions: all.actions.iter().filter(|action| caller.sees(&action.namespace)).cloned().collect(),
            restores: all
                .restores
                .iter()
                .filter(|restore| caller.sees(&restore.namespace))
                .cloned()
                .collect(),
            // Past samples hold what the whole host had released, which cannot be split afterwards.
            samples: Vec::new(),
            logs: Vec::new(),
        }
    }
}
