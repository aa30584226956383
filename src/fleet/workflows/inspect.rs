//! Looks into a VM without waking it or keeping it awake.

use crate::fleet::services::Services;
use crate::fleet::shared::Shared;
use crate::guest::Guest;
use crate::image;
use crate::model::{Context, Error, GuestProcess, KillRequest, Name, Result, Vm, VmId, VmRef, VmState};

/// A VM with all that only the description of a single one holds.
pub async fn describe(services: &Services, vm: &VmRef) -> Result<Vm> {
    let shared = &services.shared;
    let id = shared.registry.find(vm)?.id.clone();
    services.health.refresh(&id).await;
    let mut described = shared.registry.vm(&id.clone().into())?;
    described.connections = Some(services.tunnels.connections(&id));
    described.replaced_images = replaced_images(shared, &id);
    Ok(described)
}

/// Those of a VM's images whose names now stand for other contents. It reads the library's files.
fn replaced_images(shared: &Shared, id: &VmId) -> Vec<Name> {
    let Ok(record) = shared.registry.record(id) else { return Vec::new() };
    let settings = shared.settings();
    let is_replaced = |name: &Name, digest| {
        image::find(&settings, &record.namespace, name).is_ok_and(|image| image.digest != digest)
    };
    let images = record.machine.images(&record.image);
    let replaced = images.filter(|(name, digest)| is_replaced(name, *digest));
    tokio::task::block_in_place(|| replaced.map(|(name, _)| name.clone()).collect())
}

pub async fn processes(shared: &Shared, vm: &VmRef) -> Result<Vec<GuestProcess>> {
    let doing = format!("cannot list the processes of {vm}");
    running_guest(shared, vm, &doing)?.processes().await.context(&doing)
}

pub async fn kill(shared: &Shared, vm: &VmRef, request: &KillRequest) -> Result<()> {
    if !(1..=64).contains(&request.signal) {
        return Err(Error::invalid(format!("{} is not a signal from 1 to 64", request.signal)));
    }
    let doing = format!("cannot signal process {} in {vm}", request.pid);
    running_guest(shared, vm, &doing)?.kill(request).await.context(&doing)
}

fn running_guest(shared: &Shared, vm: &VmRef, doing: &str) -> Result<Guest> {
    let record = shared.registry.find(vm)?;
    let name = record.full_name();
    match shared.registry.running(&record.id) {
        Some(running) if running.is_paused_for_disk => {
            Err(Error::exhausted("it is paused, because the host's disk is full").context(doing))
        }
        Some(running) => Ok(running.guest),
        None if record.state() != VmState::Hibernated => {
            Err(Error::conflict(format!("it is {}", record.state()))
                .context(doing)
                .hint(format!("torpor show {name} for its last values")))
        }
        None => Err(Error::conflict(format!("it is {}", record.state()))
            .context(doing)
            .safe("it was not woken")
            .hint(format!("torpor show {name} for its last values, or torpor restore {name}"))),
    }
}
