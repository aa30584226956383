//! Holds each namespace to its quota.
//!
//! A quota refuses only what adds: never a hibernation, a renewal or a removal. It leaves out the sealed
//! forks of dry runs, because a full namespace could otherwise get no action approved.

use crate::fleet::shared::Shared;
use crate::image;
use crate::model::config::Config;
use crate::model::units::Size;
use crate::model::{Error, Name, Quota, QuotaKey, Result};

fn quota_of(config: &Config, namespace: &Name) -> Quota {
    let own = config.quotas.get(&QuotaKey::Namespace(namespace.clone()));
    own.or(config.quotas.get(&QuotaKey::Others)).copied().unwrap_or_default()
}

/// Checks that a namespace with `present` VMs may have `more`.
pub fn check_vms(config: &Config, namespace: &Name, present: usize, more: usize) -> Result<()> {
    match quota_of(config, namespace).vms {
        Some(most) if present + more > most => Err(Error::exhausted(format!(
            "the namespace {namespace} has {present} VMs, and {more} more would pass its quota of {most}"
        ))
        .hint("remove a VM there, or raise vms under [quotas]")),
        _ => Ok(()),
    }
}

/// Checks that a namespace whose awake VMs have `present` bytes of memory may wake `more`.
pub fn check_memory(config: &Config, namespace: &Name, present: u64, more: u64) -> Result<()> {
    match quota_of(config, namespace).memory {
        Some(most) if present.saturating_add(more) > most.0 => Err(Error::exhausted(format!(
            "the namespace {namespace} has {} of memory awake, and {} more would pass its quota of {most}",
            Size(present),
            Size(more)
        ))
        .hint("hibernate a VM there, or raise memory under [quotas]")),
        _ => Ok(()),
    }
}

/// What a snapshot will cost is known only afterwards, so the one that passes the quota is kept.
pub fn check_storage(shared: &Shared, namespace: &Name) -> Result<()> {
    let Some(most) = quota_of(&shared.settings().config, namespace).storage else { return Ok(()) };
    let stored = Size(shared.registry.namespace_stored_bytes(namespace));
    if stored < most {
        return Ok(());
    }
    Err(Error::exhausted(format!("the namespace {namespace} stores {stored}, and its quota is {most}"))
        .hint("torpor prune, torpor rm --purge, or raise storage under [quotas]"))
}

/// A namespace's own images count together with its snapshots. The image that passes the quota is kept.
pub fn check_room_for_image(shared: &Shared, namespace: &Name) -> Result<()> {
    let settings = shared.settings();
    let Some(most) = quota_of(&settings.config, namespace).storage else { return Ok(()) };
    let images = tokio::task::block_in_place(|| image::bytes_owned_by(&settings, namespace));
    let stored = Size(shared.registry.namespace_stored_bytes(namespace) + images);
    if stored < most {
        return Ok(());
    }
    let message =
        format!("the namespace {namespace} stores {stored} with its images, and its quota is {most}");
    Err(Error::exhausted(message).hint("torpor image rm, torpor prune, or raise storage under [quotas]"))
}

/// A guest can fill its disk, and a hibernation then stores that whatever the quota.
pub fn check_disk(config: &Config, namespace: &Name, disk: Size) -> Result<()> {
    match quota_of(config, namespace).storage {
        Some(most) if disk > most.max(config.defaults.disk) => Err(Error::exhausted(format!(
            "a disk of {disk} is larger than the namespace {namespace}'s storage quota of {most}"
        ))
        .hint("a smaller --disk")),
        _ => Ok(()),
    }
}
