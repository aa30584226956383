//! `adopt`: takes a VM over from the archive, whether or not its host still exists.

use super::create;
use crate::fleet::archive::import;
use crate::fleet::request::Request;
use crate::fleet::services::Services;
use crate::image;
use crate::model::{
    AdoptRequest, ArchivedVm, Context, Error, FullName, ImageInfo, Name, Result, Vm, VmId, VmRef,
};
use crate::store::archive::{Archive, Entry};
use crate::store::{Artifact, Origin};

/// The VMs in the archive, by namespace and name.
pub async fn list(services: &Services) -> Result<Vec<ArchivedVm>> {
    let archive = services.archive.open().await?;
    let view = |entry: &Entry| ArchivedVm {
        id: entry.vm.id.clone(),
        name: entry.vm.name.clone(),
        namespace: entry.vm.namespace.clone(),
        host: entry.host.clone(),
        is_here: archive.owns(entry) && services.shared.registry.record(&entry.vm.id).is_ok(),
        is_at_rest: entry.is_at_rest,
        captured_at: entry.head().map(|head| head.created_at).unwrap_or_default(),
        snapshots: entry.snapshots.len(),
        stored_bytes: entry.contents.bytes,
    };
    let mut listed: Vec<ArchivedVm> = readable_entries(services, &archive).await?.iter().map(view).collect();
    listed.sort_by_key(|vm| (vm.full_name(), vm.captured_at));
    Ok(listed)
}

async fn readable_entries(services: &Services, archive: &Archive) -> Result<Vec<Entry>> {
    let mut readable = Vec::new();
    for entry in archive.entries().await? {
        match entry {
            Ok(entry) => readable.push(entry),
            Err(error) => services.shared.warn(None, error.message),
        }
    }
    Ok(readable)
}

async fn find_entry(services: &Services, archive: &Archive, vm: &VmRef) -> Result<Entry> {
    let id = match vm {
        VmRef::Id(id) => Some(id.clone()),
        VmRef::Name(FullName { namespace, name }) => {
            let mut found = readable_entries(services, archive).await?;
            found.retain(|entry| entry.vm.namespace == *namespace && entry.vm.name == *name);
            if found.len() > 1 {
                return Err(Error::conflict(format!("{} VMs in the archive have that name", found.len()))
                    .hint("its id, which torpor adopt lists"));
            }
            found.pop().map(|entry| entry.vm.id)
        }
    };
    let missing = || Error::not_found("the archive has no such VM").hint("torpor adopt, to list them");
    archive.entry(&id.ok_or_else(missing)?).await?.ok_or_else(missing)
}

pub async fn adopt(services: &Services, vm: &VmRef, request: AdoptRequest) -> Result<Vm> {
    let entry = find_entry(services, &*services.archive.open().await?, vm).await?;
    adopt_entry(services, entry, request).await
}

/// Fails if any host has begun a term since `entry` was read.
pub(super) async fn adopt_entry(services: &Services, entry: Entry, request: AdoptRequest) -> Result<Vm> {
    let shared = &services.shared;
    let permit = shared.lifetime.begin_work()?;
    let archive = services.archive.open().await?;
    let is_own = archive.owns(&entry);
    let image = entry.image.clone();
    let mut adoption = import(entry, &shared.clock)?;
    if let Some(name) = request.name {
        adoption.record.name = name;
    }
    let id = adoption.record.id.clone();
    if shared.is_unreadable(&id) {
        return Err(
            Error::conflict("this host has it already, in a record that is damaged").hint("torpor repair")
        );
    }
    let entry = &adoption.entry;
    let adopted = {
        // Two adoptions of one VM under different names must not both find it absent.
        static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();
        if let Ok(here) = shared.registry.record(&id).map(|record| record.full_name()) {
            if is_own {
                return Err(Error::conflict(format!("it is this host's already, as {here}")));
            }
            return Err(Error::conflict(format!("this host has an older copy of it, as {here}"))
                .hint(format!("torpor rm {here} --purge, then the same again")));
        }
        if !(entry.is_at_rest || request.force || is_own) {
            let name = adoption.record.full_name();
            return Err(Error::conflict(format!(
                "the archive has only a copy, and {} may still run it",
                entry.host
            ))
            .hint(format!(
                "torpor hibernate {name} --archive there or, if that host is lost, torpor adopt {id} --yes"
            )));
        }
        create::begin(services, adoption.record.clone(), Request::Adopt(Box::new(adoption)), permit)
            .map_err(|error| error.hint(format!("torpor adopt {id} --as NAME")))?
    };
    adopted.await?;

    let obstacles = [list_image(services, &id, image).err(), check_can_wake(services, &id).err()];
    services.housekeeper.settle().await;
    let mut vm = shared.registry.vm(&id.into())?;
    vm.warnings.extend(obstacles.into_iter().flatten().map(|error| error.message));
    Ok(vm)
}

/// Makes the VM's image one that new VMs on this host can use too.
fn list_image(services: &Services, id: &VmId, image: Option<ImageInfo>) -> Result<()> {
    let Some(image) = image else { return Ok(()) };
    let shared = &services.shared;
    let digest = shared.registry.record(id)?.machine.base_image;
    // The VM sleeps in its latest snapshot, which may be from before a reboot to the image that is described.
    if image.digest != Some(digest.to_string()) {
        return Ok(());
    }
    let base = shared.store.artifacts.path(Artifact::BaseImage(digest));
    tokio::task::block_in_place(|| image::take_in(&shared.settings(), image, &base)).map(drop)
}

fn check_can_wake(services: &Services, id: &VmId) -> Result<()> {
    let registry = &services.shared.registry;
    let record = registry.record(id)?;
    let Some(head) = registry.read(id, |entry| entry.head().cloned()).flatten() else { return Ok(()) };
    check_origin(services, &head.origin, &record.full_name(), &record.image).context("it cannot wake here")
}

pub(super) fn check_origin(services: &Services, origin: &Origin, vm: &FullName, image: &Name) -> Result<()> {
    services.shared.settings().config.backends.check_allowed(&vm.namespace, origin.hardware.backend)?;
    services.runtimes.of(&origin.hardware).check_can_restore(origin, vm, image)
}
