//! Keeps guests from losing writes to a full disk, and lets them go on when there is room again.
//!
//! Some runtimes stop a guest by themselves when a write finds no room. The others would hand the guest an
//! error. For those, room is reserved ahead and the free space is watched. When it runs low the guests are
//! paused, and the reserve is given up so that the writes under way still land.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::fleet::request::{Connect, Request};
use crate::fleet::shared::Shared;
use crate::host::files;
use crate::model::units::{MIB, Size};
use crate::model::{Error, Result, VmId};
use crate::store::Reserve;

const INTERVAL: Duration = Duration::from_millis(100);
/// A paused guest goes on only with this much more room than it was paused at, so that it does not stop again at once.
const MARGIN: u64 = 8 * MIB;

pub struct DiskWatch {
    shared: Arc<Shared>,
    reserve: Reserve,
    reserve_bytes: u64,
    guests_changed: Notify,
    /// The requests that have no answer yet. Going on can take long, and must not hold back a new pause.
    asked: Mutex<HashSet<(VmId, Order)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Order {
    Pause,
    GoOn,
}

struct WatchedGuest {
    id: VmId,
    stops_by_itself: bool,
    is_paused: bool,
}

impl DiskWatch {
    pub fn new(shared: Arc<Shared>) -> Self {
        let settings = shared.settings();
        let reserve_bytes = settings.config.store.guest_reserve.0;
        let path = settings.home.join("guest.reserve");
        let was_held = files::allocated_bytes(&path) >= reserve_bytes;
        let reserve = Reserve::new(path, reserve_bytes);
        if was_held {
            reserve.fill();
        }
        Self { reserve, reserve_bytes, shared, guests_changed: Notify::new(), asked: Mutex::default() }
    }

    /// Call it when a guest starts or is paused.
    pub fn reconsider(&self) {
        self.guests_changed.notify_one();
    }

    fn free_bytes(&self) -> Result<u64> {
        files::free_bytes(&self.shared.settings().home)
    }

    /// Fails if `bytes` more would leave so little room that guests are paused or snapshots are refused.
    /// Work that fills temporary files asks as it goes.
    pub fn check_room_for_files(&self, bytes: u64) -> Result<()> {
        let spared = self.reserve_bytes.saturating_add(self.shared.settings().config.store.reserve.0);
        let needed = bytes.saturating_add(spared).saturating_add(MARGIN);
        let free = self.free_bytes()?;
        if free >= needed {
            return Ok(());
        }
        let message =
            format!("the host's disk is full: it needs {} of room and {} is free", Size(needed), Size(free));
        Err(Error::exhausted(message).hint("free some space, or torpor prune"))
    }

    /// Fails unless a guest may begin to run, or go on after a pause.
    pub fn check_room(&self, stops_by_itself: bool) -> Result<()> {
        let needed = if stops_by_itself { MARGIN } else { self.reserve_bytes + MARGIN };
        let is_reserved = stops_by_itself || tokio::task::block_in_place(|| self.reserve_if_room());
        let free = self.free_bytes()?;
        if is_reserved && free >= needed {
            return Ok(());
        }
        let needed = if is_reserved { needed } else { needed + self.reserve_bytes };
        Err(Error::exhausted(format!(
            "the host's disk is full: the guest needs {} of room and {} is free",
            Size(needed),
            Size(free)
        ))
        .hint("torpor prune, torpor rm --purge, or free some space on the host"))
    }

    /// The reserve is taken only if that leaves room, or it would be taken and given up again and again.
    fn reserve_if_room(&self) -> bool {
        let has_room = self.free_bytes().is_ok_and(|free| free >= 2 * self.reserve_bytes + MARGIN);
        self.reserve.is_held() || (has_room && self.reserve.fill())
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            let guests = self.shared.registry.collect_running(|entry, running| {
                (running.is_paused_for_disk || !running.pauses_when_disk_is_full).then(|| WatchedGuest {
                    id: entry.record.id.clone(),
                    stops_by_itself: running.pauses_when_disk_is_full,
                    is_paused: running.is_paused_for_disk,
                })
            });
            if guests.is_empty() {
                self.guests_changed.notified().await;
                continue;
            }
            let is_low = self.free_bytes().is_ok_and(|free| free < self.reserve_bytes);
            if is_low {
                self.reserve.release();
            }
            for guest in guests {
                if guest.is_paused && self.check_room(guest.stops_by_itself).is_ok() {
                    self.ask(guest.id, Order::GoOn);
                } else if !guest.is_paused && !self.reserve_if_room() {
                    self.ask(guest.id, Order::Pause);
                }
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    fn ask(self: &Arc<Self>, id: VmId, order: Order) {
        if !self.asked.lock().insert((id.clone(), order)) {
            return;
        }
        let request = match order {
            Order::Pause => Request::PauseForDisk,
            Order::GoOn => Request::Connect(Connect::IF_AWAKE),
        };
        let watch = self.clone();
        tokio::spawn(async move {
            if let Err(error) = watch.shared.send(&id, request).await {
                tracing::debug!("{error}");
            }
            watch.asked.lock().remove(&(id, order));
        });
    }
}
