//! Makes the flat files that let a snapshot wake warm. They are a cache, so a failure here costs only speed.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::capture::Staged;
use super::guest;
use crate::fleet::services::Services;
use crate::fleet::vm::driver::Driver;
use crate::host::digest::Digest;
use crate::host::{self, files, sparse};
use crate::model::Result;
use crate::store::{Chunks, Lease, Part, SnapshotRecord};

/// Gives a new snapshot flat files, in the cheapest way that leaves every other VM's files alone.
///
/// `seeds` are the files of earlier snapshots, from which the new memory file can be made.
pub fn keep_warm(
    services: &Arc<Services>,
    chunks: Arc<Chunks>,
    manifest: Digest,
    staged: Staged,
    mut seeds: Vec<Lease>,
) -> Result<()> {
    let shared = &services.shared;
    let warm = &shared.store.warm;
    if let Some(disk) = staged.parts.iter().find(|staged| staged.part == Part::Disk) {
        // A wake must make its disk durable, and finds nothing left to write if this has got there first.
        let disk = files::open(&disk.path)?;
        tokio::task::spawn_blocking(move || disk.sync_data());
    }
    if let Some(flat) = &staged.flat {
        warm.offer(flat, manifest, &staged.machine_parts());
        let mut disks = staged.parts.iter().filter(|staged| staged.part == Part::Disk);
        return disks.try_for_each(|disk| flat.put(Part::Disk, &disk.path));
    }

    seeds.dedup_by_key(|seed| seed.path(Part::Memory));
    // The guest of a VM whose record cannot be read may map a seed without anybody knowing.
    let may_patch = services.housekeeper.may_collect();
    let mut is_patched = false;
    for seed in &seeds {
        if may_patch && !is_patched && !has_sleepers(services, seed) {
            is_patched = warm.patch(seed, &chunks, manifest)?;
        }
    }
    let lease = warm.lease(manifest)?;
    for staged in staged.parts.iter().filter(|staged| staged.part != Part::Memory) {
        lease.put(staged.part, &staged.path)?;
    }
    if is_patched {
        return Ok(());
    }
    match seeds.into_iter().find(|seed| seed.is_trusted(Part::Memory)) {
        // Others use the seed, as forks do. A copy takes a while, and the sleep need not wait for it.
        Some(seed) => drop(tokio::spawn(build_later(services.clone(), chunks, lease, seed))),
        None => drop(lease.ensure(&chunks, &[Part::Memory])?),
    }
    Ok(())
}

/// Whether some VM would wake from these files.
fn has_sleepers(services: &Services, lease: &Lease) -> bool {
    lease.is_offered()
        && lease.holds().is_some_and(|manifest| services.shared.registry.heads(&manifest).asleep > 0)
}

async fn build_later(services: Arc<Services>, chunks: Arc<Chunks>, lease: Lease, seed: Lease) {
    static ONE_AT_A_TIME: Semaphore = Semaphore::const_new(1);
    let _turn = ONE_AT_A_TIME.acquire().await;
    let is_wanted = has_sleepers(&services, &lease);
    let built = host::blocking(move || {
        if is_wanted && lease.derive_memory(&chunks, &seed).is_err() {
            lease.ensure(&chunks, &[Part::Memory])?;
        }
        Ok(())
    });
    if let Err(error) = built.await {
        tracing::warn!("cannot build a warm copy: {error}");
    }
    services.housekeeper.trim_warm_now();
}

/// Makes the one set of files that all the new forks of a snapshot map, from the parent's own if that is quicker.
pub async fn share_with_forks(vm: &mut Driver, snapshot: &SnapshotRecord) -> Result<()> {
    let (chunks, manifest) = (vm.chunks()?, snapshot.manifest);
    let lease = vm.shared.store.warm.lease(manifest)?;
    let seed = vm.running.as_ref().and_then(|running| running.machine.mapped());
    let sharing = host::blocking(move || {
        if let Some(seed) = seed {
            // If this fails the file is unpacked from the store, which reports any fault that matters.
            let _ = lease.derive_memory(&chunks, &seed);
        }
        let mut parts = chunks.manifest(&manifest)?.parts();
        parts.retain(|&part| part != Part::Disk);
        for damage in lease.ensure(&chunks, &parts)? {
            tracing::warn!("{damage}");
        }
        Ok(())
    });
    guest::minding_disk(vm, sharing).await
}

/// Unpacks a sleeping VM into the page cache, in the background. Whatever fails here fails again at the
/// wake, and is reported there.
pub fn warm_ahead(vm: &Driver) -> Result<()> {
    let Some(head) = vm.head() else { return Ok(()) };
    if vm.record().is_away() {
        return Ok(());
    }
    // A standby process has the warm files already, and its own disk.
    if vm.standby.is_some() {
        return Ok(());
    }
    let chunks = vm.chunks()?;
    let lease = vm.shared.store.warm.lease(head.manifest)?;
    let (services, id) = (vm.services.clone(), vm.id.clone());
    tokio::task::spawn_blocking(move || -> Result<()> {
        for damage in lease.ensure(&chunks, &chunks.manifest(&head.manifest)?.parts())? {
            services.shared.warn(Some(&id), damage);
        }
        services.housekeeper.ask();
        Ok(sparse::read_ahead(&lease.path(Part::Memory))?)
    });
    Ok(())
}
