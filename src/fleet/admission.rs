//! Lets a guest start only when its memory fits, and puts VMs to sleep when the host's runs short.
//!
//! All of it looks at the awake VMs alone. With room and no queue, a start pays for one read of the host's memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::{Mutex, Notify};
use tokio::time::{timeout, timeout_at};

use super::roster::{Entry, Roster};
use super::{Fleet, driver};
use crate::host::facts;
use crate::model::idle::SHORTEST_INTERVAL;
use crate::model::memory::{IdleVm, Room};
use crate::model::retention::Moment;
use crate::model::units::{Limit, Size};
use crate::model::{Error, ErrorKind, Name, Result, VmId, VmState};
use crate::store::VmRow;

/// Nothing announces that a VM has become idle, or that another program has freed memory.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Admission {
    waiting: AtomicUsize,
    /// Held by the head of the queue, and handed on in order of arrival.
    turn: Mutex<()>,
    pub(super) freed: Notify,
    /// Held while VMs are put to sleep for the host's sake.
    relieving: Mutex<()>,
}

/// Counts a VM's memory against the host and its namespace from before its VMM starts.
pub struct MemoryClaim(Arc<Fleet>, VmId);

impl Drop for MemoryClaim {
    fn drop(&mut self) {
        self.0.roster.lock().memory_claims.remove(&self.1);
    }
}

struct PlaceInQueue<'a>(&'a AtomicUsize);

impl Drop for PlaceInQueue<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Fleet {
    /// The host's memory with nothing promised.
    fn empty_room(&self) -> Result<Room> {
        facts::memory().map(|host| Room::new(&self.settings.config.memory, host.total, host.available))
    }

    /// Keep the claim until the VM runs, or has failed to start. One that is held already is not made twice.
    ///
    /// The wait counts from `asked_at`, so requests that pile up behind one VM do not each wait afresh.
    pub(super) async fn claim_memory(
        self: &Arc<Self>,
        vm: &VmRow,
        size: u64,
        asked_at: Instant,
    ) -> Result<Option<MemoryClaim>> {
        self.claim_room(vm, size, asked_at, true).await
    }

    /// A renewal needs the host's memory too, but no quota refuses one.
    pub(super) async fn claim_room(
        self: &Arc<Self>,
        vm: &VmRow,
        size: u64,
        asked_at: Instant,
        under_quota: bool,
    ) -> Result<Option<MemoryClaim>> {
        if self.roster.lock().memory_claims.get(&vm.id).is_some_and(|claim| claim.1 >= size) {
            return Ok(None);
        }
        let (admission, config) = (&self.admission, &self.settings.config.memory);
        let ahead = admission.waiting.load(Ordering::SeqCst);
        let mut room = match self.try_claim(vm, size, under_quota, ahead == 0)? {
            Ok(claim) => return Ok(claim),
            Err(room) if size > room.budget => return Err(room.refusal(size)),
            Err(room) => room,
        };
        let ahead = admission.waiting.fetch_add(1, Ordering::SeqCst);
        let _place = PlaceInQueue(&admission.waiting);
        let explain = |room: Room, what: String| match room.fits(size) {
            true => Error::exhausted(format!("{what}, behind VMs that need more")).hint("the same again"),
            false => room.refusal(size).context(what),
        };
        if ahead >= config.queue.max(1) {
            return Err(explain(room, format!("the queue for memory is full at {ahead}")));
        }
        self.progress(Some(&vm.id), &format!("{} waits for {} of memory", vm.full_name(), Size(size)));
        let deadline = asked_at + config.wait.0;
        let late = |room| explain(room, format!("no memory came free within {}", config.wait));
        let _turn = timeout_at(deadline.into(), admission.turn.lock()).await.map_err(|_| late(room))?;
        let mut is_last_try = false;
        loop {
            room = match self.try_claim(vm, size, under_quota, true)? {
                Ok(claim) => return Ok(claim),
                Err(_) if self.stopping.load(Ordering::SeqCst) => return Err(driver::stopping()),
                Err(room) if is_last_try => return Err(late(room)),
                Err(room) => room,
            };
            is_last_try = Instant::now() >= deadline;
            if !self.put_idle_to_sleep(room, size).await && !is_last_try {
                let _ = timeout(LOOK_AGAIN, admission.freed.notified()).await;
            }
        }
    }

    /// A quota's refusal is final. The host's is the room that was too small.
    fn try_claim(
        self: &Arc<Self>,
        vm: &VmRow,
        size: u64,
        under_quota: bool,
        is_next: bool,
    ) -> Result<Result<Option<MemoryClaim>, Room>> {
        let room = self.empty_room()?;
        let mut roster = self.roster.lock();
        if under_quota && super::quota::is_counted(vm) {
            self.check_memory_quota(&roster, &vm.namespace, Some(&vm.id), size)?;
        }
        let others = roster.memory_holders().filter(|holder| *holder.id != vm.id);
        let room = others.fold(room, |room, it| match it.is_starting {
            true => room.with_starting(it.size),
            false => room.with_awake(it.size),
        });
        if !is_next || !room.fits(size) {
            return Ok(Err(room));
        }
        let earlier = roster.memory_claims.insert(vm.id.clone(), (vm.namespace.clone(), size));
        Ok(Ok(earlier.is_none().then(|| MemoryClaim(self.clone(), vm.id.clone()))))
    }

    /// Refuses forks that could never all be awake, before any is made.
    pub(super) fn check_room_for_forks(&self, count: u32, size: u64) -> Result<()> {
        let (room, all) = (self.empty_room()?, size.saturating_mul(count.into()));
        match all <= room.budget {
            true => Ok(()),
            false => Err(Error { hint: None, ..room.refusal(all) }
                .safe("no fork was made")
                .hint("--hibernated, a smaller --count, or raise budget under [memory]")),
        }
    }

    /// Since when a VM has been idle, if it may sleep before its time. `--idle never` forbids that.
    pub(super) fn spare_since(&self, entry: &Entry) -> Option<Moment> {
        let signs = entry.vigil.signs();
        if entry.record.temporary.is_some() {
            // The work that it was forked for is done, and only its state is still wanted.
            return (signs.claims.is_empty() && entry.phase.is_none()).then_some(signs.last_active);
        }
        // Work that has just been let in shows no sign of life yet.
        let is_known = signs.observation.is_some_and(|look| look.was_busy.is_some())
            && self.clock.now().since(signs.last_active) >= SHORTEST_INTERVAL;
        self.verdict(entry).idle_since.filter(|_| is_known && entry.record.schedule.idle != Limit::Never)
    }

    /// Says whether any slept. A VM whose task is taken up is waited for only so long.
    async fn put_idle_to_sleep(&self, room: Room, size: u64) -> bool {
        let idle = {
            let roster = self.roster.lock();
            let running = roster.running.iter().filter(|(id, _)| !roster.memory_claims.contains_key(id));
            Vec::from_iter(running.filter_map(|(id, usage)| {
                let entry = roster.entries.get(id)?;
                let (size, in_use) = (entry.record.hardware.memory_bytes, usage.memory_bytes);
                Some(IdleVm { id: id.clone(), idle_since: self.spare_since(entry)?, size, in_use })
            }))
        };
        let sleeps = room.sleepers_for(size, idle).into_iter().map(|id| self.yield_memory(id, false));
        let slept = timeout(self.settings.config.timeouts.guest.0, join_all(sleeps)).await;
        slept.is_ok_and(|slept| slept.contains(&true))
    }

    async fn yield_memory(&self, id: VmId, even_if_busy: bool) -> bool {
        let slept = self.call(&id.into(), move |vm| Box::pin(vm.yield_memory(even_if_busy))).await;
        slept.unwrap_or_else(|error| {
            if error.kind != ErrorKind::NotFound {
                log::warn!("{error}");
            }
            false
        })
    }

    /// Once the reserve is touched, idle VMs sleep. Once half of it is gone, so does the largest busy one.
    pub(super) async fn relieve_pressure(self: Arc<Self>) {
        let (Ok(_alone), Ok(room)) = (self.admission.relieving.try_lock(), self.empty_room()) else { return };
        if room.fits(0) || self.put_idle_to_sleep(room, 0).await || room.available >= room.reserve / 2 {
            return;
        }
        let largest = {
            let roster = self.roster.lock();
            let is_settled =
                |id: &VmId| roster.entries.get(id).is_some_and(|it| it.state() == VmState::Running);
            let running = roster.running.iter().filter(|(id, _)| is_settled(id));
            running.max_by_key(|(_, usage)| usage.memory_bytes).map(|(id, _)| id.clone())
        };
        if let Some(id) = largest {
            let _ = timeout(self.settings.config.timeouts.guest.0, self.yield_memory(id, true)).await;
        }
    }
}

/// A VM that is awake or starting.
pub struct Holder<'a> {
    pub id: &'a VmId,
    pub namespace: &'a Name,
    pub size: u64,
    is_starting: bool,
}

impl Roster {
    pub fn memory_holders(&self) -> impl Iterator<Item = Holder<'_>> {
        let starting = self.memory_claims.iter();
        let starting =
            starting.map(|(id, (namespace, size))| Holder { id, namespace, size: *size, is_starting: true });
        let awake = self.running.keys().filter(|id| !self.memory_claims.contains_key(id));
        starting.chain(awake.filter_map(|id| {
            let VmRow { namespace, hardware, .. } = &self.entries.get(id)?.record;
            Some(Holder { id, namespace, size: hardware.memory_bytes, is_starting: false })
        }))
    }
}
