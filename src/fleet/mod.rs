//! The orchestrator: every VM of one home, each owned by one task.
//!
//! A change becomes true when the catalog commits it. Before that, all that a crash can leave is a
//! stray process or file, which the next orchestrator removes.

mod admission;
mod adoption;
mod alarm;
mod archivist;
mod clock;
mod commands;
mod console;
mod credentials;
mod driver;
mod events;
mod gated;
mod housekeeping;
mod metering;
mod net;
mod outbox;
mod pool;
mod prune;
mod quota;
mod race;
mod roster;
mod sampler;
mod scoped;
mod service;
mod startup;
mod tally;
mod temporary;
mod verbs;
mod verify;
mod views;
mod vigil;
mod workspace;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32};

use clock::Clock;
pub use events::{Bus, Subscription};
use housekeeping::Housekeeping;
pub use net::{EgressGrant, GuestReply, GuestRequest};
pub use outbox::Message;
use parking_lot::Mutex;
use roster::{Changes, Roster};
pub use temporary::Sealed;
use tokio::sync::{Notify, RwLock};
use tokio_util::sync::CancellationToken;
pub use workspace::{WORKSPACE, Workspace, is_untouched, list_workspace};

use crate::host::settings::Reloadable;
use crate::model::{Change, Notice, Result, VmId};
use crate::store::Store;

pub struct Fleet {
    pub settings: Arc<Reloadable>,
    pub store: Arc<Store>,
    pub bus: Arc<Bus>,
    clock: Clock,
    /// Some VMs may be missing from the roster, so nothing that it lacks may be deleted.
    is_incomplete: bool,
    roster: Mutex<Roster>,
    admission: admission::Admission,
    meters_saved: metering::Saved,
    housekeeping: Housekeeping,
    runtimes: crate::runtime::Runtimes,
    /// Tells the pool that the sleeping VMs may have changed.
    sleepers_changed: Notify,
    archivist: archivist::Archivist,
    guest_verbs: net::GuestVerbs,
    /// Tells the sampler that a VM started or stopped.
    running_changed: Notify,
    restores_under_way: AtomicU32,
    /// Tells the senders of webhooks that one was queued.
    queued: tokio::sync::watch::Sender<()>,
    /// Timers wait for this, so that nothing expires before the gate has pinned what it must.
    started: CancellationToken,
    /// No VM may start.
    stopping: AtomicBool,
    /// Each piece of work holds this shared. `drain` takes it for good.
    working: Arc<RwLock<()>>,
}

impl Fleet {
    fn directory(&self, id: &VmId) -> PathBuf {
        self.settings.home.join("vms").join(id.as_str())
    }

    /// Makes changes durable, then visible. Only the task that owns a VM changes it.
    fn commit(&self, changes: Changes) -> Result<()> {
        let news = self.news_of_snapshots(&changes);
        self.store.catalog.commit(|transaction| {
            changes.write(transaction)?;
            news.iter().try_for_each(|message| self.queue(transaction, message))
        })?;
        self.apply(changes);
        Ok(())
    }

    fn warn(&self, vm_id: Option<&VmId>, message: String) {
        log::warn!("{message}");
        self.bus.publish(Change::Warning(Notice { vm_id: vm_id.cloned(), message }));
    }

    fn progress(&self, vm_id: Option<&VmId>, message: &str) {
        log::info!("{message}");
        self.bus.publish(Change::Progress(Notice { vm_id: vm_id.cloned(), message: message.into() }));
    }
}
