//! A VMM together with the session with its guest, and the deadlines that keep either from hanging a VM's task.

use std::path::Path;
use std::time::Duration;

use crate::guest::Guest;
use crate::host::digest::Digest;
use crate::host::files;
use crate::model::Result;
use crate::runtime::{self, Instance, Machine, Process, guarded};

pub struct Live {
    pub machine: Box<dyn Machine>,
    pub guest: Guest,
    /// The snapshot that the machine's changes are counted from. Without one, a capture takes everything.
    pub baseline: Option<Digest>,
    /// The disk at the last committed capture, or at the wake.
    pub stored_disk: DiskUse,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct DiskUse {
    pub allocated: u64,
    pub written: u64,
}

impl DiskUse {
    pub fn measure(directory: &Path, vmm: &Process) -> Self {
        Self {
            allocated: files::allocated_bytes(&directory.join(runtime::DISK_FILE)),
            written: vmm.written_bytes(),
        }
    }

    /// The most that can have changed: blocks that are new, and blocks that were written over.
    pub fn since(self, earlier: Self) -> u64 {
        let grown = self.allocated.saturating_sub(earlier.allocated);
        self.written.saturating_sub(earlier.written).clamp(grown, self.allocated)
    }
}

impl Live {
    pub fn new(Instance { machine, guest }: Instance) -> Self {
        Self { machine, guest, baseline: None, stored_disk: DiskUse::default() }
    }

    /// Lets a captured guest go on, with its streams intact.
    pub async fn resume(&mut self, reconnect: bool, limit: Duration) -> Result<()> {
        let process = self.machine.process().clone();
        let resumed = guarded(&process, limit, async {
            self.machine.resume().await?;
            let socket = if reconnect { Some(self.machine.connect().await?) } else { None };
            self.guest.resume(socket).await
        });
        // A closed session is opened again by the next request.
        resumed.await.inspect_err(|error| self.guest.close(error.clone()))
    }
}
