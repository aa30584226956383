//! `prune` and `verify`: the verbs that look after the store as a whole.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::Fleet;
use super::roster::Entry;
use crate::host::digest::Digest;
use crate::host::{self, files};
use crate::model::*;
use crate::store::{Chunks, Part, Reclaim, SnapshotRecord, Source};

impl Fleet {
    pub async fn prune(self: &Arc<Self>, request: PruneRequest) -> Result<PruneReport> {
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
        let freed_bytes = collected.await.map_err(|panic| Error::failed(panic.to_string()))?;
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

    /// Reads every snapshot back, and mends what a second copy allows.
    pub async fn verify(self: &Arc<Self>) -> Result<VerifyReport> {
        let (fleet, problems) = (self.clone(), self.verify_archive().await);
        host::blocking(move || {
            let snapshots: Vec<(FullName, SnapshotRecord)> = {
                let roster = fleet.roster.lock();
                let of = |entry: &Entry| {
                    Vec::from_iter(entry.local_snapshots().map(|it| (entry.record.full_name(), it.clone())))
                };
                roster.entries.values().flat_map(of).collect()
            };
            let mut report = VerifyReport { snapshots: snapshots.len(), problems, ..VerifyReport::default() };
            let (mut sound, mut of_manifest, mut of_artifact) =
                (HashMap::new(), HashMap::new(), HashMap::new());
            for (vm, snapshot) in snapshots {
                let chunks = fleet.store.chunks(&vm.namespace)?;
                let sound: &mut HashSet<Digest> = sound.entry(vm.namespace.clone()).or_default();
                let mut faults: Vec<(String, bool)> =
                    Vec::clone(of_manifest.entry((vm.namespace.clone(), snapshot.manifest)).or_insert_with(
                        || fleet.verify_manifest(&chunks, &snapshot.manifest, sound, &mut report.chunks),
                    ));
                for artifact in snapshot.origin.hardware.artifacts() {
                    let fault = of_artifact
                        .entry(artifact)
                        .or_insert_with(|| fleet.store.artifacts.verify(artifact).err());
                    faults.extend(fault.iter().map(|error| (error.message.clone(), false)));
                }
                // A snapshot that was deleted meanwhile may have been collected under the check.
                if fleet
                    .roster
                    .lock()
                    .entries
                    .get(&snapshot.vm)
                    .is_some_and(|it| it.local_snapshots().any(|it| it.id == snapshot.id))
                {
                    let (snapshot, vm) = (Some(snapshot.id), Some(vm.to_string()));
                    let problem = |(detail, repaired)| Problem {
                        snapshot: snapshot.clone(),
                        vm: vm.clone(),
                        detail,
                        repaired,
                    };
                    report.problems.extend(faults.into_iter().map(problem));
                }
            }
            report.ok = report.problems.iter().all(|problem| problem.repaired);
            Ok(report)
        })
        .await
    }

    /// Each fault, and whether it was mended.
    fn verify_manifest(
        &self,
        chunks: &Arc<Chunks>,
        manifest: &Digest,
        sound: &mut HashSet<Digest>,
        count: &mut u64,
    ) -> Vec<(String, bool)> {
        const MOST_LISTED: usize = 5;
        let (read, faults) = chunks.verify(manifest, sound);
        *count += read;
        let warm = self.store.warm.find(manifest);
        if faults.is_empty() {
            return match warm.map_or(Ok(Vec::new()), |warm| warm.verify(chunks)) {
                Ok(rebuilt) => rebuilt.into_iter().map(|detail| (detail, true)).collect(),
                Err(error) => vec![(error.message, false)],
            };
        }
        // Chunks are named by their content, so storing the warm files again can only put back the right ones.
        let mend = |warm: &crate::store::Lease| -> Result<()> {
            let ingest = chunks.ingest()?;
            let present = Part::ALL.iter().filter(|&&part| files::open(&warm.path(part)).is_ok());
            let trees = present.map(|&part| Ok((part, ingest.put(&warm.path(part), &Source::Whole)?)));
            ingest.finish(&crate::store::Manifest::new(trees.collect::<Result<Vec<_>>>()?)).map(drop)
        };
        let mended =
            warm.is_some_and(|warm| mend(&warm).is_ok()) && chunks.verify(manifest, sound).1.is_empty();
        let more = faults
            .len()
            .checked_sub(MOST_LISTED + 1)
            .map(|more| format!("{} more chunks cannot be read", more + 1));
        let details = faults.into_iter().take(MOST_LISTED).map(|fault| fault.message).chain(more);
        details
            .map(|detail| {
                (if mended { detail + "; it was written again from the warm copy" } else { detail }, mended)
            })
            .collect()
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
