//! `verify`: reads every snapshot back.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::Fleet;
use super::roster::Entry;
use crate::host::digest::Digest;
use crate::host::{self, files};
use crate::model::*;
use crate::store::{Chunks, Part, SnapshotRecord, Source};

impl Fleet {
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
