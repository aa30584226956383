//! From a snapshot to a guest that answers.

use super::live::DiskUse;
use super::{Driver, Live};
use crate::model::{Context, Error, Result, VmState};
use crate::runtime::{RestoreSource, Stages};
use crate::store::{Origin, SnapshotRecord};

/// A restored guest whose workloads are frozen, and that the catalog knows nothing of.
pub struct Revived {
    pub live: Live,
    pub stages: Stages,
}

impl Driver {
    pub(super) async fn revive(&self, snapshot: &SnapshotRecord) -> Result<Revived> {
        self.check_needs(&snapshot.origin)?;
        let is_own_head =
            self.record.state == VmState::Hibernated && self.record.head.as_ref() == Some(&snapshot.id);
        let heads = self.fleet.roster.lock().heads(&snapshot.manifest);
        let source = RestoreSource {
            origin: &snapshot.origin,
            manifest: snapshot.manifest,
            namespace: &self.record.namespace,
            lease: self.fleet.store.warm.lease(snapshot.manifest)?,
            is_shared: heads.asleep > u32::from(is_own_head),
            directory_has_disk: self.record.has_loose_disk,
        };
        let directory = self.directory();
        let restored = self.fleet.runtimes.of(&snapshot.origin.hardware).restore(source, &directory).await?;
        for line in restored.warnings {
            self.fleet.warn(Some(&self.record.id), format!("{}: {line}", self.name()));
        }
        let stored_disk = DiskUse::measure(&directory, restored.instance.machine.process());
        let live = Live { baseline: Some(snapshot.manifest), stored_disk, ..Live::new(restored.instance) };
        Ok(Revived { live, stages: restored.stages })
    }

    /// What this host lacks to wake the VM.
    pub fn obstacle_to_wake(&self) -> Option<Error> {
        self.check_needs(&self.head()?.origin).context("it cannot wake here").err()
    }

    pub(super) fn check_needs(&self, origin: &Origin) -> Result<()> {
        self.fleet.runtimes.of(&origin.hardware).check_can_restore(origin, &self.name(), &self.record.image)
    }
}
