//! Takes a workspace snapshot, and compares a workspace with one.
//!
//! Only files that changed since the VM's last snapshot cross the channel. For an action's checkpoint, only
//! those are listed, too.

use std::sync::Arc;

use super::changes::WorkspaceChanges;
use super::contents::{Workspace, find_manifest, report_changes, report_everything};
use super::index::Index;
use super::recent::{Base, Cursor, Recent};
use super::staging::Staging;
use crate::fleet::capacity::quota;
use crate::fleet::per_vm::PerVm;
use crate::fleet::request::{Connect, Connection, Request, WorkspaceSnapshot};
use crate::fleet::services::Services;
use crate::guest::Files;
use crate::host;
use crate::host::failpoint::failpoint;
use crate::model::idle::WakeCause;
use crate::model::*;
use crate::store::{Chunks, Manifest, Part};

pub struct WorkspaceCapturer {
    services: Arc<Services>,
    /// Each snapshot builds on the one before, so a VM takes or compares one at a time.
    turns: PerVm<tokio::sync::Mutex<()>>,
    recent: Recent,
}

impl WorkspaceCapturer {
    pub fn new(services: Arc<Services>) -> Self {
        Self { services, turns: PerVm::default(), recent: Recent::default() }
    }

    pub async fn changes(
        &self,
        vm: &VmId,
        snapshot: &SnapshotId,
        files: &mut Files,
    ) -> Result<WorkspaceChanges> {
        let shared = &self.services.shared;
        let turn = self.turns.get_or_insert(vm, Default::default);
        let _turn = turn.lock().await;
        find_manifest(shared, vm, snapshot)?;
        let record = shared.registry.record(vm)?;
        let chunks = shared.store.chunks(&record.namespace)?;
        let Some(base) = self.recent.take(vm, |base| base.snapshot == *snapshot) else {
            let base = self.load(vm, snapshot).await?;
            let report = report_everything(files).await?;
            return Ok(tokio::task::block_in_place(|| WorkspaceChanges::new(chunks, &base, report)));
        };
        let report = report_changes(files, base.token(record.epoch), None).await;
        let changes =
            report.map(|report| tokio::task::block_in_place(|| WorkspaceChanges::new(chunks, &base, report)));
        self.recent.put(vm, base);
        changes
    }

    /// Wakes the VM if it sleeps. The guest is never paused, so this is not one instant's state.
    ///
    /// Older snapshots of the same cause may go to make room, but never `spare`.
    pub async fn capture(&self, vm: &VmId, cause: Cause, spare: Option<SnapshotId>) -> Result<Snapshot> {
        let shared = &self.services.shared;
        let name = shared.registry.record(vm)?.full_name();
        let turn = self.turns.get_or_insert(vm, Default::default);
        let _turn = turn.lock().await;
        let _awake = shared.idle_tracker(vm).keep_awake("a workspace snapshot".into());
        let mut taken = self.try_capture(vm, &name.namespace, cause, spare.clone()).await;
        // The VM was put to sleep meanwhile, or the snapshot that this one builds on is pruned or damaged.
        if taken
            .as_ref()
            .is_err_and(|error| matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Damaged))
        {
            taken = self.try_capture(vm, &name.namespace, cause, spare).await;
        }
        taken.map_err(|error| {
            self.services.housekeeper.note_garbage(&name.namespace);
            error
                .context(format!("cannot capture the workspace of {name}"))
                .safe("its files were not changed")
        })
    }

    async fn try_capture(
        &self,
        vm: &VmId,
        namespace: &Name,
        cause: Cause,
        spare: Option<SnapshotId>,
    ) -> Result<Snapshot> {
        let shared = &self.services.shared;
        quota::check_storage(shared, namespace)?;
        let connect = Request::Connect(Connect::waking(WakeCause::Command));
        let guest = shared.ask::<Connection>(vm, connect).await?.guest;
        let mut guest_files = guest.files(Some("/".into())).await?;
        let epoch = shared.registry.record(vm)?.epoch;
        let chunks = shared.store.chunks(namespace)?;
        let base = self.find_base(vm, &chunks, cause).await;
        let token = format!("{:032x}", u128::from_le_bytes(host::random()));
        let report = if cause == Cause::Action {
            let since = base.as_ref().and_then(|base| base.token(epoch));
            report_changes(&mut guest_files, since, Some(token.clone())).await?
        } else {
            report_everything(&mut guest_files).await?
        };
        let base_id = base.as_ref().map(|base| base.snapshot.clone());
        let (mut index, files) = base.map(|base| (base.index, base.files)).unwrap_or_default();
        let differences = tokio::task::block_in_place(|| index.differences(report));
        let staging = Staging::gather(&shared.settings(), &mut guest_files, &mut index, differences).await?;
        drop(guest_files);

        let ingest = tokio::task::block_in_place(|| chunks.ingest())?;
        let (manifest, files) = tokio::task::block_in_place(|| {
            let files = staging.store(&chunks, &ingest, files, index.room.end)?;
            let listing = ingest.assemble(&index.store(|segment| ingest.put_chunks(segment))?)?;
            let manifest = Manifest::new([(Part::Files, files.clone()), (Part::Listing, listing)]);
            Ok::<_, Error>((ingest.finish(&manifest)?, files))
        })?;
        failpoint("workspace.stored")?;
        let stored = WorkspaceSnapshot { manifest, ingest, base: base_id, cause, spare };
        let snapshot: Snapshot = shared.ask(vm, Request::AddWorkspaceSnapshot(Box::new(stored))).await?;
        if cause == Cause::Action {
            let cursor = Some(Cursor { token, epoch });
            self.recent.put(vm, Base { snapshot: snapshot.id.clone(), index, files, cursor });
        }
        Ok(snapshot)
    }

    /// A snapshot that cannot be read is not built on, so every file crosses the channel again.
    async fn find_base(&self, vm: &VmId, chunks: &Chunks, cause: Cause) -> Option<Base> {
        let shared = &self.services.shared;
        let is_sound = |snapshot: &SnapshotId| {
            let Ok(manifest) = find_manifest(shared, vm, snapshot) else { return false };
            matches!(tokio::task::block_in_place(|| chunks.sound_manifest(&manifest)), Ok(Some(_)))
        };
        if cause == Cause::Action
            && let Some(base) = self.recent.take(vm, |_| true)
            && is_sound(&base.snapshot)
        {
            return Some(base);
        }
        let latest = shared.registry.read(vm, |entry| {
            entry.snapshots().rfind(|snapshot| snapshot.depth == Depth::Workspace).cloned()
        })??;
        let base = self.load(vm, &latest.id).await.ok()?;
        is_sound(&base.snapshot).then_some(base)
    }

    async fn load(&self, vm: &VmId, snapshot: &SnapshotId) -> Result<Base> {
        let Workspace { listing, files, .. } = Workspace::open(&self.services.shared, vm, snapshot).await?;
        let index = tokio::task::block_in_place(|| Index::new(listing));
        Ok(Base { snapshot: snapshot.clone(), index, files, cursor: None })
    }
}
