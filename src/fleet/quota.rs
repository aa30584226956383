//! Holds each namespace to its quota. A check and the claim that it allows share one lock of the roster.
//!
//! A quota refuses only what adds: never a hibernation, a renewal or a removal.

use std::sync::Arc;

use super::Fleet;
use super::roster::Roster;
use crate::model::units::Size;
use crate::model::{Error, Name, Quota, QuotaKey, Result, VmId};
use crate::store::VmRecord;

/// Counts a VM's memory against its namespace from before its VMM starts.
pub struct MemoryClaim(Arc<Fleet>, VmId);

impl Drop for MemoryClaim {
    fn drop(&mut self) {
        self.0.roster.lock().memory_claims.remove(&self.1);
    }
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
        let held = roster.names.keys().filter(|name| name.namespace == *namespace).count();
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
        let claimed = roster.memory_claims.iter().map(|(id, (namespace, bytes))| (id, namespace, *bytes));
        let running = roster.running.keys().filter(|id| !roster.memory_claims.contains_key(id));
        let running = running.filter_map(|id| roster.entries.get(id)).map(|entry| &entry.record);
        let all = claimed.chain(running.map(|it| (&it.id, &it.namespace, it.hardware.memory_bytes)));
        let held: u64 = all.filter(|it| it.1 == namespace && Some(it.0) != except).map(|it| it.2).sum();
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

    /// Keep the claim until the VM runs, or has failed to start. One that is held already is not made twice.
    pub(super) fn claim_memory(self: &Arc<Self>, vm: &VmRecord, bytes: u64) -> Result<Option<MemoryClaim>> {
        if self.quota(&vm.namespace).memory.is_none() {
            return Ok(None);
        }
        let mut roster = self.roster.lock();
        self.check_memory_quota(&roster, &vm.namespace, Some(&vm.id), bytes)?;
        let earlier = roster.memory_claims.get(&vm.id).map(|it| it.1);
        roster.memory_claims.insert(vm.id.clone(), (vm.namespace.clone(), bytes.max(earlier.unwrap_or(0))));
        Ok(earlier.is_none().then(|| MemoryClaim(self.clone(), vm.id.clone())))
    }
}
