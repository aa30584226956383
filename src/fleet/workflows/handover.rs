//! What a cluster needs in order to pass VMs from host to host. The archive decides who owns each.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::adopt;
use crate::fleet::request::{ArchiveStep, Request};
use crate::fleet::services::Services;
use crate::host;
use crate::model::retention::Moment;
use crate::model::{AdoptRequest, Error, FullName, Name, Result, Timestamp, Vm, VmId, VmRef, VmState};
use crate::store::Origin;
use crate::store::archive::{Archive, Entry, LeaseRenewal};

pub struct Handover {
    services: Arc<Services>,
    /// The lease of each other home that has been looked at, and since when it has been like that.
    leases: Mutex<HashMap<String, (Option<LeaseRenewal>, Moment)>>,
}

/// Whether this host may take a VM from the archive.
pub enum Availability {
    Absent,
    Removed,
    /// This other host owns it, and may be running it.
    Owned(String),
    /// It has failover, and this host's lease has not run out.
    Leased(String),
    Free(Box<Offer>),
}

/// A VM as the archive had it at one time. It can be accepted until any host begins a new term.
pub struct Offer {
    entry: Entry,
    is_failover: bool,
}

/// What a host must have in order to wake a VM.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WakeNeeds {
    namespace: Name,
    name: Name,
    image: Name,
    origin: Arc<Origin>,
}

impl Offer {
    pub fn namespace(&self) -> &Name {
        &self.entry.vm.namespace
    }

    /// For a failover: the host that was lost, and when the copy was taken.
    pub fn failover(&self) -> Option<(&str, Timestamp)> {
        let head = self.entry.head().filter(|_| self.is_failover)?;
        Some((&self.entry.host, head.frozen_at.unwrap_or(head.created_at)))
    }

    pub fn needs(&self) -> Option<WakeNeeds> {
        let vm = &self.entry.vm;
        let origin = self.entry.head()?.origin.clone();
        Some(WakeNeeds {
            namespace: vm.namespace.clone(),
            name: vm.name.clone(),
            image: vm.image.clone(),
            origin,
        })
    }
}

impl Handover {
    pub(in crate::fleet) fn new(services: Arc<Services>) -> Self {
        Self { services, leases: Mutex::default() }
    }

    /// This home's name in the archive.
    pub fn home(&self) -> Result<String> {
        self.services.archive.home_id()
    }

    pub async fn check_archive(&self) -> Result<()> {
        self.services.archive.open().await.map(drop)
    }

    /// Whether it is a fork for a dry run or a race, which never leaves this host.
    pub fn is_temporary(&self, id: &VmId) -> bool {
        self.services.shared.registry.record(id).is_ok_and(|record| record.temporary.is_some())
    }

    /// Whether it has failover and this host's lease has lapsed, so that another may have it by now.
    pub fn is_in_doubt(&self, id: &VmId) -> bool {
        let shared = &self.services.shared;
        shared.registry.record(id).is_ok_and(|record| record.failover)
            && shared.lease.period(shared.clock.now()).is_none()
    }

    /// The VM with this name or id, or else the latest removed one.
    pub fn find(&self, vm: &VmRef) -> Option<Vm> {
        let registry = &self.services.shared.registry;
        registry.vm(&registry.find_or_removed(vm, |_| true).ok()?.into()).ok()
    }

    /// The VMs that this host owns and that have neither expired nor been removed.
    pub fn residents(&self) -> Vec<VmId> {
        self.services.shared.registry.collect(|entry| {
            let record = &entry.record;
            let has_ended = matches!(record.state(), VmState::Expired | VmState::Removed);
            let stays = has_ended || record.temporary.is_some() || record.adopted_by().is_some();
            (!stays).then(|| record.id.clone())
        })
    }

    /// Each running VM, with its memory size.
    pub fn awake(&self) -> Vec<(VmId, u64)> {
        let registry = &self.services.shared.registry;
        registry.collect_running(|entry, _| {
            let record = &entry.record;
            (!record.is_sealed()).then(|| (record.id.clone(), record.machine.memory_bytes))
        })
    }

    /// The highest number among the names of the form `PREFIX-NUMBER`.
    pub fn highest_fork_number(&self, prefix: &FullName) -> Option<u32> {
        let numbers = self.services.shared.registry.collect(|entry| {
            let record = &entry.record;
            if record.namespace != prefix.namespace || record.state() == VmState::Removed {
                return None;
            }
            record.name.as_str().strip_prefix(prefix.name.as_str())?.strip_prefix('-')?.parse().ok()
        });
        numbers.into_iter().max()
    }

    /// Absent for a VM that has never been captured.
    pub fn needs(&self, id: &VmId) -> Option<WakeNeeds> {
        self.services.shared.registry.read(id, |entry| {
            let record = &entry.record;
            let origin = entry.head()?.origin.clone();
            let (namespace, name) = (record.namespace.clone(), record.name.clone());
            Some(WakeNeeds { namespace, name, image: record.image.clone(), origin })
        })?
    }

    pub fn check_can_wake(&self, WakeNeeds { namespace, name, image, origin }: WakeNeeds) -> Result<()> {
        self.services.shared.store.health()?;
        tokio::task::block_in_place(|| {
            adopt::check_origin(&self.services, &origin, &FullName { namespace, name }, &image)
        })
    }

    pub async fn set_failover(&self, id: &VmId, has_failover: bool) -> Result<()> {
        // No upload may put an older setting back in the entry.
        let _turn = self.services.archive.turn.lock().await;
        self.services
            .shared
            .send(id, Request::Archive(ArchiveStep::SetFailover(has_failover)))
            .await
            .map(drop)
    }

    /// Asks the archive whether this host still owns a VM, and gives the VM up if it does not.
    pub async fn still_owns(&self, id: &VmId) -> Result<bool> {
        let archive = self.services.archive.open().await?;
        let Some(entry) = archive.entry(id).await?.filter(|entry| !archive.owns(entry)) else {
            return Ok(true);
        };
        self.services.shared.send(id, Request::Archive(ArchiveStep::Surrender(entry.host))).await?;
        Ok(false)
    }

    /// With `may_fail_over`, call it again and again: a lease runs out only while it is watched.
    pub async fn availability(&self, id: &VmId, may_fail_over: bool) -> Result<Availability> {
        let archive = self.services.archive.open().await?;
        // The entry is read before the lease. An owner that has begun a term by then has also renewed.
        let Some(entry) = archive.entry(id).await? else { return Ok(Availability::Absent) };
        if entry.vm.state == VmState::Removed {
            return Ok(Availability::Removed);
        }
        let is_failover = !entry.is_at_rest && !archive.owns(&entry);
        if is_failover && !(may_fail_over && entry.vm.failover) {
            return Ok(Availability::Owned(entry.host));
        }
        if is_failover && !self.has_lease_run_out(&archive, &entry.home).await? {
            return Ok(Availability::Leased(entry.host));
        }
        Ok(Availability::Free(Box::new(Offer { entry, is_failover })))
    }

    async fn has_lease_run_out(&self, archive: &Archive, home: &str) -> Result<bool> {
        let clock = &self.services.shared.clock;
        let asked_at = clock.now();
        let lease = archive.lease_of(home).await?;
        let duration =
            lease.as_ref().map_or(self.services.archive.lease_duration(), |lease| lease.duration.0);
        let mut leases = self.leases.lock();
        if let Some((seen, since)) = leases.get(home)
            && *seen == lease
        {
            return Ok(asked_at.since(*since) >= duration);
        }
        leases.insert(home.into(), (lease, clock.now()));
        Ok(false)
    }

    /// An older copy here makes way for it. If another VM here has its name, it gets part of its id added.
    pub async fn accept(&self, Offer { entry, .. }: Offer) -> Result<Vm> {
        let shared = &self.services.shared;
        let id = entry.vm.id.clone();
        if shared.registry.record(&id).is_ok() {
            self.discard_copy(&id).await?;
        }
        let wanted = FullName { namespace: entry.vm.namespace.clone(), name: entry.vm.name.clone() };
        let name = match shared.registry.find(&VmRef::Name(wanted.clone())) {
            Ok(_) => Some(format!("{:.47}-{id}", wanted.name).parse()?),
            Err(_) => None,
        };
        let request = AdoptRequest { vm: id.to_string(), name, force: true };
        let services = self.services.clone();
        host::finish(async move { adopt::adopt_entry(&services, entry, request).await }).await
    }

    /// Deletes what is left here of a VM that another host has adopted.
    pub async fn discard_copy(&self, id: &VmId) -> Result<()> {
        let shared = &self.services.shared;
        if shared.registry.record(id)?.adopted_by().is_none() {
            return Err(Error::conflict("this host has it already"));
        }
        shared.send(id, Request::Release).await?;
        shared.send(id, Request::Purge).await.map(drop)
    }

    /// Copies the latest snapshot of every VM with failover to the archive, as before a node is switched off.
    pub async fn mirror_all(&self) -> Result<()> {
        let registry = &self.services.shared.registry;
        for id in registry.collect(|entry| entry.record.failover.then(|| entry.record.id.clone())) {
            self.services.archivist.mirror_now(&id).await?;
        }
        Ok(())
    }
}
