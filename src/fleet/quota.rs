//! Holds each namespace to its quota. A check and the claim that it allows share one lock of the roster.
//!
//! A quota refuses only what adds: never a hibernation, a renewal or a removal. It leaves out the sealed
//! forks of dry runs, or a full namespace could get no action approved.

use super::Fleet;
use super::roster::Roster;
use crate::model::units::Size;
use crate::model::{Error, Name, Quota, QuotaKey, Result, VmId};
use crate::store::{Temporary, VmRow};

pub(super) fn is_counted(vm: &VmRow) -> bool {
    vm.temporary != Some(Temporary::Sealed)
}

impl Fleet {
    fn quota(&self, namespace: &Name) -> Quota {
        let quotas = &self.settings.config.quotas;
        let own = quotas.get(&QuotaKey::Namespace(namespace.clone()));
        own.or(quotas.get(&QuotaKey::Others)).copied().unwrap_or_default()
    }

    /// The caller claims their names before it lets go of the roster.
    pub(super) fn check_vm_quota(&self, roster: &Roster, namespace: &Name, more: usize) -> Result<()> {
        let Some(most) = self.quota(namespace).vms else { return Ok(()) };
        let ids = roster.names.iter().filter(|(name, _)| name.namespace == *namespace).map(|it| it.1);
        let held = ids.filter_map(|id| roster.entries.get(id)).filter(|it| is_counted(&it.record)).count();
        match held + more <= most {
            true => Ok(()),
            false => Err(Error::exhausted(format!(
                "the namespace {namespace} has {held} VMs, and {more} more would pass its quota of {most}"
            ))
            .hint("remove a VM there, or raise vms under [quotas]")),
        }
    }

    /// What a snapshot will cost is known only afterwards, so the one that passes the quota is kept.
    pub fn check_storage_quota(&self, namespace: &Name) -> Result<()> {
        let Some(most) = self.quota(namespace).storage else { return Ok(()) };
        let roster = self.roster.lock();
        let entries = roster.entries.values().filter(|entry| entry.record.namespace == *namespace);
        let stored = Size(entries.flat_map(|entry| &entry.snapshots).map(|held| held.stored_bytes).sum());
        match stored < most {
            true => Ok(()),
            false => Err(Error::exhausted(format!(
                "the namespace {namespace} stores {stored}, and its quota is {most}"
            ))
            .hint("torpor prune, torpor rm --purge, or raise storage under [quotas]")),
        }
    }

    /// A guest can fill its disk, and a hibernation then stores it whatever the quota.
    pub(super) fn check_disk_quota(&self, namespace: &Name, disk: Size) -> Result<()> {
        match self.quota(namespace).storage {
            Some(most) if disk > most.max(self.settings.config.defaults.disk) => {
                Err(Error::exhausted(format!(
                    "a disk of {disk} is larger than the namespace {namespace}'s storage quota of {most}"
                ))
                .hint("a smaller --disk"))
            }
            _ => Ok(()),
        }
    }

    /// Whether `more` bytes fit beside the VMs that are awake or starting, apart from `except`.
    pub(super) fn check_memory_quota(
        &self,
        roster: &Roster,
        namespace: &Name,
        except: Option<&VmId>,
        more: u64,
    ) -> Result<()> {
        let Some(most) = self.quota(namespace).memory else { return Ok(()) };
        let others = roster.memory_holders().filter(|it| it.namespace == namespace && Some(it.id) != except);
        let counted = others.filter(|it| roster.entries.get(it.id).is_none_or(|it| is_counted(&it.record)));
        let held: u64 = counted.map(|it| it.size).sum();
        match held.saturating_add(more) <= most.0 {
            true => Ok(()),
            false => Err(Error::exhausted(format!(
                "the namespace {namespace} has {} of memory awake, and {} more would pass its quota of {most}",
                Size(held),
                Size(more)
            ))
            .hint("hibernate a VM there, or raise memory under [quotas]")),
        }
    }
}
