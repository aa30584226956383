//! What every service of the fleet is built on.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use super::clock::Clock;
use super::credentials::HandedOut;
use super::events::{Bus, History};
use super::idle::IdleTracker;
use super::lease::Lease;
use super::lifetime::Lifetime;
use super::per_vm::PerVm;
use super::record::VmRecord;
use super::registry::Registry;
use super::request::{NewInboxes, Outcome, Request, Router};
use crate::host::settings::{Reloadable, Settings};
use crate::model::{Error, EventType, Result, VmId};
use crate::store::Store;

pub struct Shared {
    pub reloadable: Arc<Reloadable>,
    pub store: Arc<Store>,
    pub clock: Arc<Clock>,
    pub bus: Arc<Bus>,
    pub history: Arc<History>,
    pub registry: Registry,
    pub router: Router,
    pub lifetime: Lifetime,
    pub lease: Lease,
    pub handed_out: HandedOut,
    /// The VMs whose records could not be read at start-up. They are not listed, but they still exist.
    pub unreadable: OnceLock<HashSet<VmId>>,
    idle_trackers: PerVm<IdleTracker>,
}

impl Shared {
    pub fn open(reloadable: Arc<Reloadable>, store: Arc<Store>, bus: Arc<Bus>) -> Result<(Self, NewInboxes)> {
        let clock = Arc::new(Clock::open(&store.catalog)?);
        let (router, new_inboxes) = Router::new();
        let settings = reloadable.current();
        // While the catalog is behind the store, nothing in the home is changed.
        let writable_home = store.health().is_ok().then_some(settings.home.as_path());
        let history = Arc::new(History::open(writable_home)?);
        history.note_start();
        let shared = Self {
            registry: Registry::new(reloadable.clone(), store.clone(), clock.clone(), bus.clone()),
            handed_out: HandedOut::open(store.clone())?,
            reloadable,
            store,
            clock,
            bus,
            history,
            router,
            lifetime: Lifetime::default(),
            lease: Lease::default(),
            unreadable: OnceLock::new(),
            idle_trackers: PerVm::default(),
        };
        Ok((shared, new_inboxes))
    }

    /// The settings as they are now. A reload does not change the copy that is returned.
    pub fn settings(&self) -> Arc<Settings> {
        self.reloadable.current()
    }

    pub fn vms_directory(&self) -> PathBuf {
        self.settings().home.join("vms")
    }

    /// Where a VM has its console log, and its disk while it runs.
    pub fn directory(&self, id: &VmId) -> PathBuf {
        self.vms_directory().join(id.as_str())
    }

    pub fn is_unreadable(&self, id: &VmId) -> bool {
        self.unreadable.get().is_some_and(|unreadable| unreadable.contains(id))
    }

    /// Whether the VM must stand still, because another host may be taking it over.
    pub fn is_fenced(&self, record: &VmRecord) -> bool {
        record.failover && !self.lease.allows(&record.id, self.clock.now())
    }

    pub fn idle_tracker(&self, id: &VmId) -> Arc<IdleTracker> {
        self.idle_trackers.get_or_insert(id, || IdleTracker::new(self.clock.clone()))
    }

    /// Puts what has happened to a VM, or to the host, in the timeline. A dry run's fork has no history.
    pub fn note(&self, id: Option<&VmId>, kind: EventType, message: String) {
        let record = id.and_then(|id| self.registry.record(id).ok());
        if !record.as_ref().is_some_and(|record| record.is_sealed()) {
            self.history.note(record.map(|record| (record.full_name(), record.id.clone())), kind, message);
        }
    }

    /// Tells the log, the clients and the timeline of something that an operator should know.
    pub fn warn(&self, id: Option<&VmId>, message: String) {
        self.warn_of(id, EventType::Warning, message);
    }

    pub fn warn_of(&self, id: Option<&VmId>, kind: EventType, message: String) {
        self.note(id, kind, message.clone());
        self.bus.warn(id, message);
    }

    /// Sends a request to a VM's actor, and waits for the outcome.
    pub async fn send(&self, id: &VmId, request: Request) -> Result<Outcome> {
        self.store.health()?;
        self.router.send(id, request, self.lifetime.begin_work()?).await
    }

    /// As `send`, for a caller that uses the answer.
    pub async fn ask<T: TryFrom<Outcome, Error = Error>>(&self, id: &VmId, request: Request) -> Result<T> {
        self.send(id, request).await?.try_into()
    }
}

/// How many VMs are woken or hibernated side by side for one request.
pub fn vms_at_once() -> usize {
    std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 8) * 2
}
