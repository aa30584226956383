//! Finds out where and as whom a VM's commands run, and what they can reach from there.

use crate::fleet::Fleet;
use crate::gate::policy::Place;
use crate::guest::{Find, Want};
use crate::model::{Context, IMAGE_CONFIG_FILE, ImageConfig, Result, Vm};

const LARGEST_IMAGE_FILE: u64 = 1 << 20;

/// If the home no longer lists the VM's image, this asks the guest, and so wakes it.
pub async fn place_of(fleet: &Fleet, vm: &Vm) -> Result<Place> {
    let image = match fleet.image_config(&vm.id) {
        Some(image) => image,
        None => read_from_guest(fleet, vm).await.context("cannot tell where its commands start")?,
    };
    Ok(place(vm, image))
}

/// Guesses the place without waking the VM, for a rating that runs nothing.
pub fn likely_place_of(fleet: &Fleet, vm: &Vm) -> Place {
    place(vm, fleet.image_config(&vm.id).unwrap_or_default())
}

fn place(vm: &Vm, image: ImageConfig) -> Place {
    Place {
        forwarded_ports: vm.forwards.iter().map(|forward| forward.guest_port).collect(),
        has_egress: !(vm.egress.is_empty() && vm.namespace_egress.is_empty() && vm.forwards.is_empty()),
        ..Place::new(vm.namespace.clone(), image)
    }
}

async fn read_from_guest(fleet: &Fleet, vm: &Vm) -> Result<ImageConfig> {
    let guest = fleet.guest_in_epoch(&vm.id, fleet.check_can_act(&vm.id)?).await?;
    let want = Want { content: LARGEST_IMAGE_FILE, total: LARGEST_IMAGE_FILE, ..Want::default() };
    let mut files = guest.files(Some("/".into())).await?;
    let found = files.read(&[(IMAGE_CONFIG_FILE.into(), Find::Exact)], want).await?.pop().flatten();
    match found.and_then(|found| found.content) {
        Some(content) => Ok(serde_json::from_slice(&content)?),
        None => Ok(ImageConfig::default()),
    }
}
