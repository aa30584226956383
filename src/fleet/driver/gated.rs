//! What the gate needs done on a VM's own task, where no hibernation or rollback can slip in between.

use super::{Arrival, Driver};
use crate::fleet::roster::Changes;
use crate::guest::Guest;
use crate::host::digest::Digest;
use crate::host::{self, failpoint::failpoint};
use crate::model::lifecycle::Verb;
use crate::model::units::Limit;
use crate::model::*;
use crate::store::{Ingest, Origin, SnapshotRecord};

impl Driver {
    /// `base` is the snapshot whose chunks the new one uses without having stored them.
    pub fn add_workspace(
        &mut self,
        manifest: Digest,
        ingest: &Ingest,
        base: Option<SnapshotId>,
        cause: Cause,
        spare: Option<SnapshotId>,
    ) -> Result<Snapshot> {
        self.admit(Verb::Snapshot)?;
        if base.is_some_and(|base| self.own_snapshot(&base).is_err()) {
            return Err(Error::damaged("the snapshot that it builds on was pruned meanwhile"));
        }
        let (id, vm) = (SnapshotId::from_random(host::random()), self.record.id.clone());
        let hardware = self.record.hardware.clone();
        let record = SnapshotRecord {
            id: id.clone(),
            vm: vm.clone(),
            manifest,
            depth: Depth::Workspace,
            cause,
            created_at: host::now(),
            kept: true,
            since: self.fleet.clock.now(),
            retain: None,
            written_bytes: ingest.written_bytes(),
            paused_ms: 0.0,
            origin: Origin::without_host(hardware),
        };
        // An agent makes these without end, so its oldest make room.
        let is_alike = |it: &&SnapshotRecord| {
            (it.depth, it.cause) == (Depth::Workspace, cause) && cause != Cause::Manual
        };
        let others = self.fleet.settings.config.gate.checkpoints.saturating_sub(1);
        let oldest = self.entry(|entry| {
            let alike = entry.snapshots.iter().rev().map(|held| &held.record).filter(is_alike);
            alike
                .skip(others)
                .filter(|it| Some(&it.id) != spare.as_ref())
                .map(|it| (vm.clone(), it.id.clone()))
                .collect()
        });
        let deleted_snapshots = oldest.unwrap_or_default();
        self.fleet.commit(Changes { snapshots: vec![record], deleted_snapshots, ..Changes::default() })?;
        failpoint("workspace.committed").unwrap_or_default();
        let view = self.entry(|entry| Some(self.fleet.snapshot_view(entry, entry.snapshot(&id)?)));
        view.flatten().ok_or_else(|| Error::not_found(format!("there is no snapshot {id}")))
    }

    /// Gives those of the snapshots that still exist the retention maximum, from now.
    pub fn keep_as_evidence(&mut self, ids: &[SnapshotId]) -> Result<()> {
        let retain = Some(Limit::After(self.fleet.settings.config.retention.maximum.0));
        let (since, found) = (self.fleet.clock.now(), ids.iter().filter_map(|id| self.own_snapshot(id).ok()));
        let snapshots = found.map(|it| SnapshotRecord { retain, since, ..it }).collect();
        self.fleet.commit(Changes { snapshots, ..Changes::default() })
    }

    pub async fn guest_in_epoch(&mut self, epoch: u64, arrival: Arrival) -> Result<Guest> {
        self.check_epoch(epoch)?;
        self.wake_for_work(arrival).await
    }

    /// Nothing while it sleeps.
    pub async fn guest_if_awake(&mut self, epoch: u64) -> Result<Option<Guest>> {
        self.check_epoch(epoch)?;
        match self.record.state {
            VmState::Running => self.reach_guest().await.map(Some),
            VmState::Hibernated => Ok(None),
            state => Err(Error::conflict(format!("{} is {state}", self.name()))),
        }
    }

    fn check_epoch(&self, epoch: u64) -> Result<()> {
        match self.record.epoch == epoch {
            true => Ok(()),
            false => Err(Error::conflict(format!("{} was rolled back or rebooted meanwhile", self.name()))),
        }
    }
}
