//! `verify`: reads every snapshot back, and mends what a second copy allows.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::fleet::shared::Shared;
use crate::host::digest::Digest;
use crate::host::files;
use crate::model::{Name, Problem, Result, VerifyReport};
use crate::store::{Artifact, Chunks, Lease, Manifest, Part, SnapshotRecord, Source, Store};

/// How many of one manifest's damaged chunks are named.
const MOST_LISTED: usize = 5;

#[derive(Clone)]
struct Fault {
    detail: String,
    is_repaired: bool,
}

/// Remembers what it has read, because many snapshots share a manifest, an index block or a base image.
struct Verifier<'a> {
    store: &'a Store,
    sound_blocks: HashMap<Name, HashSet<Digest>>,
    manifests: HashMap<(Name, Digest), Vec<Fault>>,
    artifacts: HashMap<Artifact, Option<Fault>>,
    chunks_read: u64,
}

/// Checks what is on this host. It blocks for as long as that takes.
pub fn verify(shared: &Shared) -> Result<VerifyReport> {
    let mut verifier = Verifier {
        store: &shared.store,
        sound_blocks: HashMap::new(),
        manifests: HashMap::new(),
        artifacts: HashMap::new(),
        chunks_read: 0,
    };
    let mut report = VerifyReport::default();
    for id in shared.registry.ids(true) {
        let listed = shared
            .registry
            .read(&id, |entry| (entry.record.full_name(), Vec::from_iter(entry.local_snapshots().cloned())));
        let Some((vm, snapshots)) = listed else { continue };
        for snapshot in snapshots {
            report.snapshots += 1;
            let faults = verifier.check_snapshot(&vm.namespace, &snapshot)?;
            // A snapshot that was deleted meanwhile may have been collected under the check.
            let is_still_listed = shared
                .registry
                .read(&id, |entry| entry.local_snapshots().any(|listed| listed.id == snapshot.id));
            if is_still_listed == Some(true) {
                report.problems.extend(faults.into_iter().map(|fault| Problem {
                    snapshot: Some(snapshot.id.clone()),
                    vm: Some(vm.to_string()),
                    detail: fault.detail,
                    repaired: fault.is_repaired,
                }));
            }
        }
    }
    report.chunks = verifier.chunks_read;
    Ok(report)
}

impl Verifier<'_> {
    fn check_snapshot(&mut self, namespace: &Name, snapshot: &SnapshotRecord) -> Result<Vec<Fault>> {
        let key = (namespace.clone(), snapshot.manifest);
        if !self.manifests.contains_key(&key) {
            let faults = self.check_manifest(namespace, &snapshot.manifest)?;
            self.manifests.insert(key.clone(), faults);
        }
        let mut faults = self.manifests[&key].clone();
        for artifact in snapshot.origin.hardware.artifacts() {
            let check = || {
                let error = self.store.artifacts.verify(artifact).err()?;
                Some(Fault { detail: error.message, is_repaired: false })
            };
            faults.extend(self.artifacts.entry(artifact).or_insert_with(check).clone());
        }
        Ok(faults)
    }

    fn check_manifest(&mut self, namespace: &Name, manifest: &Digest) -> Result<Vec<Fault>> {
        let chunks = self.store.chunks(namespace)?;
        let sound_blocks = self.sound_blocks.entry(namespace.clone()).or_default();
        let (read, errors) = chunks.verify(manifest, sound_blocks);
        self.chunks_read += read;
        let warm = self.store.warm.find(manifest);
        if errors.is_empty() {
            return Ok(match warm.map_or(Ok(Vec::new()), |warm| warm.verify(&chunks)) {
                Ok(rebuilt) => {
                    rebuilt.into_iter().map(|detail| Fault { detail, is_repaired: true }).collect()
                }
                Err(error) => vec![Fault { detail: error.message, is_repaired: false }],
            });
        }
        let is_repaired = warm.is_some_and(|warm| store_again(&chunks, &warm).is_ok())
            && chunks.verify(manifest, sound_blocks).1.is_empty();
        let unlisted = errors.len().saturating_sub(MOST_LISTED);
        let mut details: Vec<String> =
            errors.into_iter().take(MOST_LISTED).map(|error| error.message).collect();
        if unlisted > 0 {
            details.push(format!("{unlisted} more chunks cannot be read"));
        }
        let remedy = if is_repaired { "; it was written again from the warm copy" } else { "" };
        Ok(details.into_iter().map(|detail| Fault { detail: detail + remedy, is_repaired }).collect())
    }
}

/// Chunks are named by their content, so storing the warm files again can only put back the right ones.
fn store_again(chunks: &Arc<Chunks>, warm: &Lease) -> Result<()> {
    let ingest = chunks.ingest()?;
    let mut trees = Vec::new();
    for &part in Part::ALL {
        if files::open(&warm.path(part)).is_ok() {
            trees.push((part, ingest.put(&warm.path(part), &Source::Whole)?));
        }
    }
    ingest.finish(&Manifest::new(trees)).map(drop)
}
