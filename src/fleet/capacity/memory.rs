//! Lets a guest start only when its memory fits, and puts VMs to sleep when the host's memory runs short.
//! Standby processes give their memory up before any VM is made to sleep.
//!
//! It looks at the awake VMs alone. With room and no queue, a start pays for one reading of the host's memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{timeout, timeout_at};

use super::quota;
use super::standby::StandbyBudget;
use crate::fleet::record::VmRecord;
use crate::fleet::registry::Entry;
use crate::fleet::request::{Request, SleepReason};
use crate::fleet::shared::Shared;
use crate::host::facts;
use crate::model::config::IdleConfig;
use crate::model::idle::SHORTEST_INTERVAL;
use crate::model::memory::{IdleVm, Room};
use crate::model::retention::Moment;
use crate::model::standby;
use crate::model::units::{Idle, Size};
use crate::model::{Error, ErrorKind, Name, Result, Vm, VmId, VmState};

/// Nothing announces that a VM has become idle, or that another program has freed memory.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct MemoryAdmission {
    shared: Arc<Shared>,
    standby: Arc<StandbyBudget>,
    claims: Mutex<Claims>,
    /// The first in the queue holds this, and it is handed on in the order of arrival.
    turn: tokio::sync::Mutex<()>,
    freed: Notify,
    /// Held while VMs are put to sleep for the host's sake.
    relieving: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Claims {
    /// A VM that is being rebooted has two claims for a while, and only the later one counts.
    by_vm: HashMap<VmId, Vec<Holder>>,
    made: u64,
    waiting: usize,
}

struct Holder {
    number: u64,
    /// The namespace whose quota the memory counts against, if it counts against any.
    namespace: Option<Name>,
    size: u64,
    is_starting: bool,
}

/// Whether a namespace's quota may refuse a claim.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Quota {
    Applies,
    Waived,
}

/// Counts a guest's memory against the host and its namespace, until this is dropped.
pub struct MemoryClaim {
    admission: Arc<MemoryAdmission>,
    id: VmId,
    number: u64,
}

impl MemoryClaim {
    /// From now on the host's own figures show what the guest uses.
    pub fn mark_started(&self) {
        let mut claims = self.admission.claims.lock();
        for holder in claims.by_vm.get_mut(&self.id).into_iter().flatten() {
            holder.is_starting &= holder.number != self.number;
        }
        self.admission.freed.notify_waiters();
    }
}

impl Drop for MemoryClaim {
    fn drop(&mut self) {
        let mut claims = self.admission.claims.lock();
        let mut holders = claims.by_vm.remove(&self.id).unwrap_or_default();
        holders.retain(|holder| holder.number != self.number);
        if !holders.is_empty() {
            claims.by_vm.insert(self.id.clone(), holders);
        }
        self.admission.freed.notify_waiters();
    }
}

struct PlaceInQueue<'a>(&'a Mutex<Claims>);

impl Drop for PlaceInQueue<'_> {
    fn drop(&mut self) {
        self.0.lock().waiting -= 1;
    }
}

enum Attempt {
    Granted(MemoryClaim),
    DoesNotFit(Room),
}

impl Claims {
    fn of_others<'a>(&'a self, id: Option<&'a VmId>) -> impl Iterator<Item = &'a Holder> {
        let others = self.by_vm.iter().filter(move |(other, _)| Some(*other) != id);
        others.filter_map(|(_, holders)| holders.last())
    }

    /// What is left of `room` beside the guests of all VMs but `except`.
    fn deduct_from(&self, room: Room, except: &VmId) -> Room {
        self.of_others(Some(except)).fold(room, |room, holder| {
            if holder.is_starting { room.with_starting(holder.size) } else { room.with_awake(holder.size) }
        })
    }

    fn held_in(&self, namespace: &Name, except: Option<&VmId>) -> u64 {
        let holders = self.of_others(except).filter(|holder| holder.namespace.as_ref() == Some(namespace));
        holders.map(|holder| holder.size).sum()
    }

    fn is_starting(&self, id: &VmId, least_size: u64) -> bool {
        self.by_vm.get(id).into_iter().flatten().any(|holder| holder.is_starting && holder.size >= least_size)
    }
}

impl MemoryAdmission {
    pub fn new(shared: Arc<Shared>, standby: Arc<StandbyBudget>) -> Self {
        Self {
            shared,
            standby,
            claims: Mutex::default(),
            turn: Default::default(),
            freed: Notify::new(),
            relieving: Default::default(),
        }
    }

    /// Counts a guest that already runs, whether or not it fits.
    pub fn count_running(self: &Arc<Self>, vm: &VmRecord) -> MemoryClaim {
        let claim = self.grant(&mut self.claims.lock(), vm, vm.machine.memory_bytes);
        claim.mark_started();
        claim
    }

    /// Waits until `size` bytes fit. It is safe to drop the future.
    ///
    /// The wait counts from `asked_at`, so requests that pile up behind one VM do not each wait afresh.
    pub async fn claim(
        self: &Arc<Self>,
        vm: &VmRecord,
        size: u64,
        asked_at: Instant,
        quota: Quota,
    ) -> Result<MemoryClaim> {
        let config = self.shared.settings().config.memory.clone();
        let is_queue_empty = self.claims.lock().waiting == 0;
        let room = match self.try_claim(vm, size, quota, is_queue_empty)? {
            Attempt::Granted(claim) => return Ok(claim),
            Attempt::DoesNotFit(room) if size > room.budget => return Err(room.refusal(size)),
            Attempt::DoesNotFit(room) => room,
        };
        let ahead = {
            let mut claims = self.claims.lock();
            claims.waiting += 1;
            claims.waiting - 1
        };
        let _place = PlaceInQueue(&self.claims);
        if ahead >= config.queue.max(1) {
            return Err(refusal(room, size, format!("the queue for memory is full at {ahead}")));
        }
        self.shared
            .bus
            .progress(Some(&vm.id), &format!("{} waits for {} of memory", vm.full_name(), Size(size)));
        let deadline = asked_at + config.wait.0;
        let too_late = |room| refusal(room, size, format!("no memory came free within {}", config.wait));
        let _turn = timeout_at(deadline.into(), self.turn.lock()).await.map_err(|_| too_late(room))?;
        let mut is_last_try = false;
        loop {
            let room = match self.try_claim(vm, size, quota, true)? {
                Attempt::Granted(claim) => return Ok(claim),
                Attempt::DoesNotFit(room) => room,
            };
            self.shared.lifetime.check_guests_may_start()?;
            if self.standby.free_memory(room.shortfall(size), Some(&vm.id)).await {
                continue;
            }
            if is_last_try {
                return Err(too_late(room));
            }
            is_last_try = Instant::now() >= deadline;
            if !self.put_idle_to_sleep(room, size).await && !is_last_try {
                let _ = timeout(POLL_INTERVAL, self.freed.notified()).await;
            }
        }
    }

    /// A quota's refusal is an error, because waiting would not help.
    fn try_claim(self: &Arc<Self>, vm: &VmRecord, size: u64, quota: Quota, is_next: bool) -> Result<Attempt> {
        let room = self.room_beside_standby(&vm.id)?;
        let mut claims = self.claims.lock();
        if claims.is_starting(&vm.id, size) {
            return Ok(Attempt::Granted(self.grant(&mut claims, vm, size)));
        }
        if quota == Quota::Applies && !vm.is_sealed() {
            let present = claims.held_in(&vm.namespace, Some(&vm.id));
            quota::check_memory(&self.shared.settings().config, &vm.namespace, present, size)?;
        }
        let room = claims.deduct_from(room, &vm.id);
        if is_next && room.fits(size) {
            return Ok(Attempt::Granted(self.grant(&mut claims, vm, size)));
        }
        Ok(Attempt::DoesNotFit(room))
    }

    fn grant(self: &Arc<Self>, claims: &mut Claims, vm: &VmRecord, size: u64) -> MemoryClaim {
        claims.made += 1;
        let namespace = if vm.is_sealed() { None } else { Some(vm.namespace.clone()) };
        let holder = Holder { number: claims.made, namespace, size, is_starting: true };
        claims.by_vm.entry(vm.id.clone()).or_default().push(holder);
        MemoryClaim { admission: self.clone(), id: vm.id.clone(), number: claims.made }
    }

    /// The host's memory, with nothing promised of it yet.
    fn host_room(&self) -> Result<Room> {
        let host = facts::memory()?;
        Ok(Room::new(&self.shared.settings().config.memory, host.total, host.available))
    }

    /// The host's memory, less what the standby processes of all VMs but `except` hold.
    fn room_beside_standby(&self, except: &VmId) -> Result<Room> {
        Ok(self.host_room()?.with_awake(standby::total_bytes(&self.standby.vms(Some(except)))))
    }

    /// A standby process takes only memory that no guest has or waits for.
    pub fn check_room_for_standby(&self, id: &VmId, bytes: u64) -> Result<()> {
        let room = self.room_beside_standby(id)?;
        let claims = self.claims.lock();
        if claims.waiting > 0 || !claims.deduct_from(room, id).fits(bytes) {
            return Err(Error::exhausted("the host has no memory to spare"));
        }
        Ok(())
    }

    /// Refuses forks that could never all be awake on this host, before any is made.
    pub fn check_budget_for_forks(&self, size: u64) -> Result<()> {
        let room = self.host_room()?;
        if size <= room.budget {
            return Ok(());
        }
        Err(Error { hint: None, ..room.refusal(size) }
            .safe("no fork was made")
            .hint("--hibernated, a smaller --count, or raise budget under [memory]"))
    }

    /// Checks that a namespace's quota has room for `more` bytes beside its VMs that are awake or starting.
    pub fn check_quota(&self, namespace: &Name, more: u64) -> Result<()> {
        let present = self.claims.lock().held_in(namespace, None);
        quota::check_memory(&self.shared.settings().config, namespace, present, more)
    }

    /// Says whether any VM slept. One whose actor is busy is waited for only so long.
    async fn put_idle_to_sleep(&self, room: Room, size: u64) -> bool {
        let settings = self.shared.settings();
        let now = self.shared.clock.now();
        let mut idle = self.shared.registry.collect_running(|entry, running| {
            Some(IdleVm {
                id: entry.record.id.clone(),
                idle_since: spare_since(entry, &settings.config.idle, now)?,
                size: entry.record.machine.memory_bytes,
                in_use: running.memory_bytes,
            })
        });
        idle.retain(|vm| !self.claims.lock().is_starting(&vm.id, 0));
        let chosen = room.choose_to_sleep(size, idle);
        let sleeps = chosen.iter().map(|id| self.put_to_sleep(id, SleepReason::MemoryWanted));
        let slept = timeout(settings.config.timeouts.guest.0, join_all(sleeps)).await;
        slept.is_ok_and(|slept| slept.contains(&true))
    }

    async fn put_to_sleep(&self, id: &VmId, reason: SleepReason) -> bool {
        match self.shared.ask::<Vm>(id, Request::AutoSleep(reason)).await {
            Ok(vm) => vm.state == VmState::Hibernated,
            Err(error) => {
                if error.kind != ErrorKind::NotFound {
                    tracing::warn!("{error}");
                }
                false
            }
        }
    }

    /// Once the host's reserve is touched, standby processes end, and then idle VMs sleep. Once half of it is
    /// gone, so does the largest busy one.
    pub async fn relieve_pressure(self: Arc<Self>) {
        let (Ok(_alone), Ok(room)) = (self.relieving.try_lock(), self.host_room()) else { return };
        if room.fits(0) || self.standby.free_memory(room.shortfall(0), None).await {
            return;
        }
        if self.put_idle_to_sleep(room, 0).await || room.available >= room.reserve / 2 {
            return;
        }
        let settled = self.shared.registry.collect_running(|entry, running| {
            (entry.state() == VmState::Running).then(|| (running.memory_bytes, entry.record.id.clone()))
        });
        if let Some((_, largest)) = settled.into_iter().max() {
            let patience = self.shared.settings().config.timeouts.guest.0;
            let _ = timeout(patience, self.put_to_sleep(&largest, SleepReason::MemoryExhausted)).await;
        }
    }
}

fn refusal(room: Room, size: u64, what_happened: String) -> Error {
    if room.fits(size) {
        return Error::exhausted(format!("{what_happened}, behind VMs that need more"))
            .hint("the same again");
    }
    room.refusal(size).context(what_happened)
}

/// Since when a running VM has been idle, if it may be put to sleep before its time. `--idle never` forbids that.
pub fn spare_since(entry: &Entry, config: &IdleConfig, now: Moment) -> Option<Moment> {
    if entry.phase().is_some() {
        return None;
    }
    let activity = entry.running()?.idle.activity();
    if entry.record.temporary.is_some() {
        // Once the work that it was forked for is done, only its state is still wanted.
        return activity.claims.is_empty().then_some(activity.last_active);
    }
    // Work that has just been let in shows no activity yet.
    let is_known = activity.observation.is_some_and(|observation| observation.was_busy.is_some())
        && now.since(activity.last_active) >= SHORTEST_INTERVAL;
    if !is_known || entry.record.schedule.idle == Idle::Never {
        return None;
    }
    activity.status(&entry.record.schedule, config, now).idle_since
}
