//! How the records of a VM's actions travel with it. The gate implements this, and the fleet never reads them.

use serde_json::Value;

use crate::model::retention::Moment;
use crate::model::{Result, VmId};

pub trait ActionRecords: Send + Sync {
    /// This call blocks.
    fn export(&self, vm: &VmId) -> Result<Vec<Value>>;

    /// Commits the records before their VM is committed. This call blocks.
    fn import(&self, arriving: ArrivingActions) -> Result<()>;

    /// Takes up the open actions of a VM that has arrived.
    fn resume(&self, vm: &VmId);
}

pub struct ArrivingActions<'a> {
    pub vm: &'a VmId,
    pub records: &'a [Value],
    /// The VM was at rest, so none of these can have started since it was written.
    pub is_exact: bool,
    /// One instant, on the clock of the records and on this host's.
    pub clocks: (Moment, Moment),
}
