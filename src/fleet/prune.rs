//! `prune`: deletes snapshots, and reclaims their space.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::Fleet;
use super::roster::Entry;
use crate::model::*;
use crate::store::Reclaim;

impl Fleet {
    pub async fn prune(self: &Arc<Self>, request: PruneRequest) -> Result<PruneReport> {
        if self.is_incomplete {
            return Err(Error::conflict("cannot prune: a VM's record is damaged").hint("torpor repair"));
        }
        let doomed = self
            .choose_for_pruning(&request)
            .context("cannot prune")
            .map_err(|it| it.safe("nothing was deleted"))?;
        let mut removed = Vec::new();
        // The background collector is held off, so that what this request frees is counted here.
        let (fleet, (release, released)) = (self.clone(), std::sync::mpsc::channel::<Vec<SnapshotId>>());
        let (held, is_held) = tokio::sync::oneshot::channel();
        let collected = tokio::task::spawn_blocking(move || {
            let _passing = fleet.housekeeping.passing.lock();
            let _ = held.send(());
            let without: HashSet<SnapshotId> = released.recv().unwrap_or_default().into_iter().collect();
            fleet.collect_all(&without, if request.dry_run { Reclaim::DryRun } else { Reclaim::Everything })
        });
        let _ = is_held.await;
        for (vm, ids) in doomed {
            match request.dry_run {
                true => removed.extend(ids),
                false => removed.extend(
                    self.call(&vm.into(), |vm| Box::pin(async move { vm.delete_snapshots(ids) })).await?,
                ),
            }
        }
        let _ = release.send(removed.clone());
        let freed_bytes = collected.await?;
        let freed_bytes =
            freed_bytes.map_err(|error| error.context("cannot reclaim space").hint("torpor verify"))?;
        Ok(PruneReport { removed, freed_bytes, dry_run: request.dry_run })
    }

    fn collect_all(&self, without: &HashSet<SnapshotId>, reclaim: Reclaim) -> Result<u64> {
        let collect = |namespace: Name| {
            let roots = || {
                let roster = self.roster.lock();
                let entries = roster.entries.values().filter(|entry| entry.record.namespace == namespace);
                let snapshots = entries.flat_map(Entry::local_snapshots);
                snapshots.filter(|it| !without.contains(&it.id)).map(|it| it.manifest).collect()
            };
            self.housekeeping.note_change(&namespace, false);
            self.store.chunks(&namespace)?.collect(roots, reclaim)
        };
        self.store.namespaces().into_iter().map(collect).sum()
    }

    fn choose_for_pruning(&self, request: &PruneRequest) -> Result<BTreeMap<VmId, Vec<SnapshotId>>> {
        let roster = self.roster.lock();
        let mut doomed = BTreeMap::<VmId, Vec<SnapshotId>>::new();
        for id in &request.snapshots {
            let entry = roster.entries.values().find(|entry| entry.snapshot(id).is_some());
            let missing = || {
                Error::not_found(format!("there is no snapshot {}", text::quote(id.as_str())))
                    .hint("torpor snapshots")
            };
            let entry = entry.ok_or_else(missing)?;
            if let Some(why) = entry.protects(id) {
                return Err(Error::conflict(format!("{id} {why}")));
            }
            doomed.entry(entry.record.id.clone()).or_default().push(id.clone());
        }
        let entries: Vec<&Entry> = match &request.vm {
            Some(vm) => vec![roster.find(&vm.parse()?)?],
            None => roster.entries.values().collect(),
        };
        for entry in entries {
            let older = entry
                .snapshots
                .iter()
                .rev()
                .skip(request.keep.unwrap_or(usize::MAX))
                .rev()
                .map(|held| &held.record);
            // One with a retention of its own is evidence, which only its name removes.
            for snapshot in older.filter(|it| it.retain.is_none() && entry.protects(&it.id).is_none()) {
                doomed.entry(entry.record.id.clone()).or_default().push(snapshot.id.clone());
            }
        }
        for ids in doomed.values_mut() {
            let mut seen = HashSet::new();
            ids.retain(|id| seen.insert(id.clone()));
        }
        Ok(doomed)
    }
}

impl Entry {
    /// Why a snapshot may not be deleted.
    pub(super) fn protects(&self, id: &SnapshotId) -> Option<String> {
        let vm = self.record.full_name();
        if self.record.head.as_ref() == Some(id) {
            return Some(format!("is the latest snapshot of {vm}, and goes only with that VM"));
        }
        if self.record.schedule.held {
            return Some(format!("belongs to {vm}, which is held"));
        }
        let reason = self
            .pins
            .values()
            .next()
            .filter(|_| self.snapshot(id).is_some_and(|it| it.record.cause == Cause::Action));
        reason.map(|reason| format!("is the state before an action, and {vm} is pinned: {reason}"))
    }
}
