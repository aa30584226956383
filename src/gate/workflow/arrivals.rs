//! Takes up open actions: those that an earlier orchestrator left, and those that come with a VM from another host.

use std::sync::Arc;

use serde_json::Value;

use super::services::Services;
use super::{boundary, driver};
use crate::fleet::{ActionRecords, ArrivingActions};
use crate::gate::records::{Record, transfer};
use crate::model::{Result, VmId};

pub fn resume(services: &Arc<Services>, record: Record) {
    // Once it has ended, what is still open is its compensation, which is a command like any other.
    if record.action.is_at_boundary() && record.job.is_some() {
        tokio::spawn(boundary::driver::resume(services.clone(), record.action.id));
    } else {
        tokio::spawn(driver::resume(services.clone(), record.action.id));
    }
}

pub struct GateRecords(pub Arc<Services>);

impl ActionRecords for GateRecords {
    fn export(&self, vm: &VmId) -> Result<Vec<Value>> {
        transfer::export(&self.0.ledger, vm)
    }

    fn import(&self, arriving: ArrivingActions) -> Result<()> {
        transfer::import(&self.0.ledger, arriving)
    }

    fn resume(&self, vm: &VmId) {
        for record in self.0.ledger.open_records_of(vm) {
            resume(&self.0, record);
        }
    }
}
