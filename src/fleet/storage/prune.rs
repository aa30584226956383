//! `prune`: deletes snapshots, and reclaims their space.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::Housekeeper;
use crate::fleet::registry::{Entry, Registry, StoreEffect};
use crate::fleet::request::Request;
use crate::fleet::shared::Shared;
use crate::host::{self, digest::Digest};
use crate::model::{Context, Error, Name, PruneReport, PruneRequest, Result, SnapshotId, VmId, text};
use crate::store::Reclaim;

pub async fn prune(
    shared: &Arc<Shared>,
    housekeeper: &Housekeeper,
    request: PruneRequest,
) -> Result<PruneReport> {
    let chosen = if housekeeper.may_collect() {
        choose(&shared.registry, &request)
    } else {
        Err(Error::damaged("the record of a VM cannot be read, so nobody knows which data it needs")
            .hint("torpor repair"))
    };
    let chosen = chosen.context("cannot prune").map_err(|error| error.safe("nothing was deleted"))?;
    // The background collector is held off, so that what this request frees is counted here.
    let _collecting = housekeeper.collecting.lock().await;
    let mut removed = Vec::new();
    for (vm, ids) in chosen {
        let deleted =
            if request.dry_run { ids } else { shared.ask(&vm, Request::DeleteSnapshots(ids)).await? };
        removed.extend(deleted);
    }
    let mut freed_bytes = 0;
    for namespace in shared.store.namespaces() {
        housekeeper.note_effect(&namespace, StoreEffect { shares_changed: true, ..StoreEffect::default() });
        let pretend_deleted = request.dry_run.then(|| removed.iter().cloned().collect());
        let shared = shared.clone();
        let collected = host::blocking(move || collect(&shared, &namespace, pretend_deleted)).await;
        freed_bytes +=
            collected.map_err(|error| error.context("cannot reclaim space").hint("torpor verify"))?;
    }
    Ok(PruneReport { removed, freed_bytes, dry_run: request.dry_run })
}

/// Returns the bytes that were freed or, in a dry run, that would be once `pretend_deleted` have gone.
fn collect(shared: &Shared, namespace: &Name, pretend_deleted: Option<HashSet<SnapshotId>>) -> Result<u64> {
    let chunks = shared.store.chunks(namespace)?;
    let Some(deleted) = pretend_deleted else {
        return chunks
            .collect(|| shared.registry.manifests(namespace).into_keys().collect(), Reclaim::Everything);
    };
    let kept: Vec<Vec<Digest>> = shared.registry.collect(|entry| {
        let kept = entry.local_snapshots().filter(|snapshot| !deleted.contains(&snapshot.id));
        (entry.record.namespace == *namespace).then(|| kept.map(|snapshot| snapshot.manifest).collect())
    });
    chunks.collect(|| kept.concat(), Reclaim::DryRun)
}

fn choose(registry: &Registry, request: &PruneRequest) -> Result<BTreeMap<VmId, Vec<SnapshotId>>> {
    let mut chosen = BTreeMap::<VmId, Vec<SnapshotId>>::new();
    for id in &request.snapshots {
        let mut owners =
            registry.collect(|entry| Some((entry.protection(entry.snapshot(id)?), entry.record.id.clone())));
        let Some((protection, owner)) = owners.pop() else {
            let error = Error::not_found(format!("there is no snapshot {}", text::quote(id.as_str())));
            return Err(error.hint("torpor snapshots"));
        };
        if let Some(protection) = protection {
            return Err(Error::conflict(format!("{id} {protection}")));
        }
        chosen.entry(owner).or_default().push(id.clone());
    }
    let only = request.vm.as_ref().map(|vm| registry.find(&vm.parse()?)).transpose()?;
    if let Some(keep) = request.keep {
        let surplus = registry.collect(|entry| {
            let is_wanted = only.as_ref().is_none_or(|only| only.id == entry.record.id);
            let ids = if is_wanted { all_but_latest(entry, keep) } else { Vec::new() };
            (!ids.is_empty()).then(|| (entry.record.id.clone(), ids))
        });
        for (vm, ids) in surplus {
            chosen.entry(vm).or_default().extend(ids);
        }
    }
    for ids in chosen.values_mut() {
        let mut seen = HashSet::new();
        ids.retain(|id| seen.insert(id.clone()));
    }
    Ok(chosen)
}

/// A snapshot with a retention of its own is evidence, which goes only when it is named.
fn all_but_latest(entry: &Entry, keep: usize) -> Vec<SnapshotId> {
    let older = entry.snapshots().take(entry.snapshots().count().saturating_sub(keep));
    let unprotected = older.filter(|snapshot| snapshot.retain.is_none() && !entry.is_protected(snapshot));
    unprotected.map(|snapshot| snapshot.id.clone()).collect()
}
