//! `image rm`: removes an image that no VM or snapshot needs.

use std::collections::HashSet;

use crate::host::settings::Settings;
use crate::image;
use crate::model::{Error, FullName, Name, RemovedImage, Result, Snapshot, Vm, VmState, text};

pub fn remove(
    settings: &Settings,
    image: &FullName,
    vms: impl Iterator<Item = Vm>,
    snapshots: impl Iterator<Item = Snapshot>,
) -> Result<RemovedImage> {
    let FullName { namespace, name } = image;
    // A plain name may be a shared image's. One with a namespace never is.
    let owner =
        if namespace.is_default() { image::owner(settings, namespace, name) } else { Some(namespace) };
    image::check_removable(settings, owner, name)?;
    let users = users(name, |namespace| image::owner(settings, namespace, name) == owner, vms, snapshots);
    if !users.is_empty() {
        let users = users.join(", ");
        let message =
            format!("cannot remove the image {image}: it is used by {}", text::shorten(&users, 200));
        return Err(Error::conflict(message).safe("nothing was changed").hint("again, once those are gone"));
    }
    image::remove(settings, owner, name)?;
    Ok(RemovedImage { name: name.clone(), namespace: owner.cloned() })
}

/// The VMs that use an image, and then the snapshots that need it although their VMs no longer do.
/// `means_this_image` says whether a namespace has that image under its name, and not another.
fn users(
    name: &Name,
    means_this_image: impl Fn(&Name) -> bool,
    vms: impl Iterator<Item = Vm>,
    snapshots: impl Iterator<Item = Snapshot>,
) -> Vec<String> {
    let mut users = Vec::new();
    let mut named = HashSet::new();
    for vm in vms {
        let uses_name = vm.image == *name || vm.mounts.iter().any(|mount| mount.image == *name);
        if uses_name && means_this_image(&vm.namespace) {
            let note = if vm.state == VmState::Removed { " (removed, but still recoverable)" } else { "" };
            users.push(format!("{}{note}", vm.full_name()));
            named.insert(vm.id);
        }
    }
    for snapshot in snapshots {
        if snapshot.images.contains(name)
            && !named.contains(&snapshot.vm_id)
            && means_this_image(&snapshot.namespace)
        {
            let vm = FullName { namespace: snapshot.namespace, name: snapshot.vm };
            users.push(format!("the snapshot {} of {vm}", snapshot.id));
        }
    }
    users
}
