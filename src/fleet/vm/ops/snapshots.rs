//! Takes, keeps and deletes a VM's snapshots.

use super::capture;
use crate::fleet::capacity::quota;
use crate::fleet::request::WorkspaceSnapshot;
use crate::fleet::vm::driver::Driver;
use crate::host::failpoint::failpoint;
use crate::model::lifecycle::Verb;
use crate::model::units::Limit;
use crate::model::{Cause, Depth, Error, EventType, Result, Snapshot, SnapshotId, VmState};
use crate::store::SnapshotRecord;

pub async fn take(vm: &mut Driver, cause: Cause) -> Result<Snapshot> {
    let id = try_take(vm, cause).await.map_err(|error| vm.explain(Verb::Snapshot, error))?;
    vm.note(EventType::Snapshot, format!("took the snapshot {id} of {}", vm.name()));
    vm.shared.registry.snapshot(&vm.id, &id)
}

async fn try_take(vm: &mut Driver, cause: Cause) -> Result<SnapshotId> {
    quota::check_storage(&vm.shared, &vm.record().namespace)?;
    let (VmState::Hibernated, Some(head)) = (vm.state(), vm.head()) else {
        return Ok(capture::checkpoint(vm, cause).await?.id);
    };
    // A sleeping VM is its head, so a snapshot of it is a second record of the same manifest.
    let mut snapshot = capture::new_snapshot(vm, head.manifest, head.depth, cause);
    snapshot.kept = true;
    snapshot.since = head.since;
    snapshot.origin = head.origin;
    let id = snapshot.id.clone();
    let mut draft = vm.recorder.draft().await;
    draft.replace_head(&id);
    draft.add_snapshot(snapshot);
    draft.commit().await?;
    Ok(id)
}

pub async fn take_as_evidence(vm: &mut Driver) -> Result<Snapshot> {
    let id = take(vm, Cause::Action).await?.id;
    keep_as_evidence(vm, std::slice::from_ref(&id)).await?;
    vm.shared.registry.snapshot(&vm.id, &id)
}

/// Gives those of the snapshots that still exist the longest retention, counted from now.
pub async fn keep_as_evidence(vm: &Driver, ids: &[SnapshotId]) -> Result<()> {
    let retain = Some(Limit::After(vm.shared.settings().config.retention.maximum.0));
    let mut draft = vm.recorder.draft().await;
    for snapshot in ids.iter().filter_map(|id| vm.snapshot(id).ok()) {
        draft.changes.snapshots.push(SnapshotRecord { retain, since: draft.now, ..snapshot });
    }
    draft.commit().await
}

/// Makes a snapshot outlast its time as the head.
pub async fn keep(vm: &Driver, mut snapshot: SnapshotRecord) -> Result<SnapshotRecord> {
    if !snapshot.kept {
        snapshot.kept = true;
        let mut draft = vm.recorder.draft().await;
        draft.changes.snapshots.push(snapshot.clone());
        draft.commit().await?;
    }
    Ok(snapshot)
}

pub async fn add_workspace(vm: &Driver, stored: WorkspaceSnapshot) -> Result<Snapshot> {
    let WorkspaceSnapshot { manifest, ingest, base, cause, spare } = stored;
    if base.is_some_and(|base| vm.snapshot(&base).is_err()) {
        return Err(Error::damaged("the snapshot that it builds on was pruned meanwhile"));
    }
    let mut snapshot = capture::new_snapshot(vm, manifest, Depth::Workspace, cause);
    snapshot.kept = true;
    snapshot.written_bytes = ingest.written_bytes();
    let id = snapshot.id.clone();
    let mut draft = vm.recorder.draft().await;
    draft.add_snapshot(snapshot);
    // An agent makes these without end, so its oldest make room.
    if cause != Cause::Manual {
        let others_kept = vm.shared.settings().config.gate.checkpoints.saturating_sub(1);
        let oldest = vm.entry(|entry| {
            let alike = entry
                .snapshots()
                .rev()
                .filter(|other| other.depth == Depth::Workspace && other.cause == cause);
            Vec::from_iter(alike.skip(others_kept).map(|other| other.id.clone()))
        });
        for old in oldest.into_iter().flatten().filter(|old| Some(old) != spare.as_ref()) {
            draft.delete_snapshot(old);
        }
    }
    draft.commit().await?;
    failpoint("workspace.committed").unwrap_or_default();
    vm.shared.registry.snapshot(&vm.id, &id)
}

/// Returns those that were deleted. A snapshot may have become the head since it was chosen.
pub async fn delete(vm: &Driver, mut ids: Vec<SnapshotId>) -> Result<Vec<SnapshotId>> {
    vm.entry(|entry| {
        ids.retain(|id| entry.snapshot(id).is_some_and(|snapshot| !entry.is_protected(snapshot)))
    });
    let mut draft = vm.recorder.draft().await;
    for id in &ids {
        draft.delete_snapshot(id.clone());
    }
    draft.commit().await?;
    failpoint("prune.committed").unwrap_or_default();
    Ok(ids)
}

/// One of the VM's snapshots that can be booted.
pub fn with_disk(vm: &Driver, id: &SnapshotId) -> Result<SnapshotRecord> {
    let snapshot = vm.snapshot(id)?;
    if snapshot.depth == Depth::Workspace {
        return Err(Error::conflict(format!("{id} holds only the workspace"))
            .hint(format!("torpor restore-workspace {} {id}", vm.name())));
    }
    Ok(snapshot)
}

/// One of the VM's snapshots that can be woken.
pub fn with_memory(vm: &Driver, id: &SnapshotId) -> Result<SnapshotRecord> {
    let snapshot = with_disk(vm, id)?;
    if snapshot.depth != Depth::Full {
        return Err(Error::conflict(format!("{id} holds a disk and no memory"))
            .hint(format!("torpor reboot {} --snapshot {id}", vm.name())));
    }
    Ok(snapshot)
}
