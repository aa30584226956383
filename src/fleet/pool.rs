//! VMM processes that are started ahead of a wake. Each knows a machine's shape and nothing of any guest.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::Fleet;
use super::driver::Live;
use crate::host::{self, files};
use crate::model::{Change, PoolStatus, Result, VmId, VmState};
use crate::runtime::{self, Candidate, Launch, Machine, Start};
use crate::store::{MachineSpec, VmRecord};

/// Starting a process right after a wake would compete with the first command in its guest.
const PAUSE: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Pool {
    waiting: Mutex<Vec<Waiting>>,
    /// The memory of the process that was started last, which the next is expected to match.
    typical_bytes: AtomicU64,
    changed: Notify,
    closed: CancellationToken,
    /// Held while a process is being started.
    filling: tokio::sync::Mutex<()>,
}

#[derive(Clone, PartialEq)]
struct Shape {
    vmm: Candidate,
    memory_bytes: u64,
    cpus: u8,
}

struct Waiting {
    shape: Shape,
    directory: PathBuf,
    machine: Box<dyn Machine>,
    memory_bytes: u64,
}

impl Pool {
    pub fn reconsider(&self) {
        self.changed.notify_one();
    }

    pub fn status(&self) -> PoolStatus {
        let waiting = self.waiting.lock();
        PoolStatus {
            processes: waiting.len() as u32,
            memory_bytes: waiting.iter().map(|it| it.memory_bytes).sum(),
        }
    }

    /// A process for this launch, if one waits. Its directory takes the place and the files of the VM's.
    pub fn claim(&self, vmm: &Candidate, launch: &Launch) -> Result<Option<Box<dyn Machine>>> {
        let shape = Shape { vmm: vmm.clone(), memory_bytes: launch.memory_bytes, cpus: launch.cpus };
        let suits = |it: &mut Waiting| it.shape == shape && !it.machine.process().has_exited();
        let Some(claimed) = self.waiting.lock().extract_if(.., suits).next() else { return Ok(None) };
        self.reconsider();
        let moved = take_over(&launch.directory, &claimed.directory);
        moved.inspect_err(|_| files::discard(&claimed.directory)).map(|()| Some(claimed.machine))
    }
}

/// A process keeps its working directory through a rename, and its open logs with it.
fn take_over(vm: &Path, waiting: &Path) -> Result<()> {
    for (name, path) in files::entries(vm) {
        match name.as_str() {
            runtime::CONSOLE_LOG => drop(std::fs::copy(path, waiting.join(name))),
            _ if waiting.join(&name).exists() => {}
            _ => files::rename(&path, &waiting.join(name))?,
        }
    }
    files::remove(vm)?;
    files::rename(waiting, vm)
}

impl Fleet {
    fn pool_directory(&self) -> PathBuf {
        self.settings.home.join("pool")
    }

    pub(super) async fn tend_pool_forever(self: Arc<Self>) {
        self.clear_pool_directory().await;
        let mut announced = PoolStatus::default();
        while self.pool.closed.run_until_cancelled(tokio::time::sleep(PAUSE)).await.is_some() {
            if self.restores_under_way.load(Ordering::Relaxed) > 0 {
                continue;
            }
            let filling = self.pool.filling.lock().await;
            // A wake that finds no process starts its own, and reports what is wrong.
            if let Some(Err(error)) = self.pool.closed.run_until_cancelled(self.fill_pool()).await {
                log::debug!("cannot fill the pool: {error}");
            }
            drop(filling);
            if std::mem::replace(&mut announced, self.pool.status()) != announced {
                self.bus.publish(Change::Status(self.status()));
            }
            self.pool.changed.notified().await;
        }
    }

    /// The machines of the VMs that went to sleep last, which are the likeliest to wake next.
    fn wanted_shapes(&self) -> Vec<Shape> {
        let latest: Vec<MachineSpec> = {
            let roster = self.roster.lock();
            let records = roster.entries.values().map(|entry| &entry.record);
            let mut asleep: Vec<_> = records
                .filter(|it| it.state == VmState::Hibernated && !it.schedule.held && !it.is_away())
                .collect();
            let count = usize::from(self.settings.config.pool.vmms);
            let latest_first = |a: &&VmRecord, b: &&VmRecord| (b.since, &b.id).cmp(&(a.since, &a.id));
            if count < asleep.len() {
                asleep.select_nth_unstable_by(count, latest_first);
                asleep.truncate(count);
            }
            asleep.sort_unstable_by(latest_first);
            asleep.iter().map(|record| record.hardware.clone()).collect()
        };
        let shape = |it: &MachineSpec| {
            Some(Shape { vmm: self.vmm_of(it).ok()?, memory_bytes: it.memory_bytes, cpus: it.cpus })
        };
        latest.iter().filter_map(shape).collect()
    }

    async fn fill_pool(&self) -> Result<()> {
        let mut lacking = self.wanted_shapes();
        // Older shapes must not hold the memory that the latest need.
        let affordable =
            self.settings.config.pool.memory.0.checked_div(self.pool.typical_bytes.load(Ordering::Relaxed));
        lacking.truncate(affordable.map_or(usize::MAX, |count| count as usize));
        let is_surplus = |waiting: &mut Waiting| {
            let is_alive = !waiting.machine.process().has_exited();
            let need = lacking.iter().position(|shape| is_alive && *shape == waiting.shape);
            need.map(|position| lacking.remove(position)).is_none()
        };
        let surplus: Vec<Waiting> = self.pool.waiting.lock().extract_if(.., is_surplus).collect();
        for waiting in surplus {
            waiting.machine.process().kill().await;
            files::discard(&waiting.directory);
        }
        let has_room =
            |bytes: u64| self.pool.status().memory_bytes + bytes <= self.settings.config.pool.memory.0;
        for shape in lacking {
            if !has_room(self.pool.typical_bytes.load(Ordering::Relaxed)) {
                break;
            }
            if self.restores_under_way.load(Ordering::Relaxed) > 0 {
                self.pool.reconsider();
                break;
            }
            let directory = self.pool_directory().join(VmId::from_random(host::random()).as_str());
            files::create_private_dir(&directory)?;
            let Shape { memory_bytes, cpus, .. } = shape;
            let launch = Launch { directory, memory_bytes, cpus, start: Start::Restore, is_throwaway: false };
            let spawned = Live::spawn(&shape.vmm, &launch, self.settings.config.timeouts.guest.0).await;
            let machine = spawned.inspect_err(|_| files::discard(&launch.directory))?;
            let memory_bytes = machine.process().proportional_bytes().unwrap_or(0);
            self.pool.typical_bytes.store(memory_bytes, Ordering::Relaxed);
            if !has_room(memory_bytes) {
                machine.process().kill().await;
                files::discard(&launch.directory);
                break;
            }
            self.pool.waiting.lock().push(Waiting {
                shape,
                directory: launch.directory,
                machine,
                memory_bytes,
            });
        }
        Ok(())
    }

    pub(super) async fn empty_pool(&self) {
        self.pool.closed.cancel();
        let _filling = self.pool.filling.lock().await;
        self.pool.waiting.lock().clear();
        self.clear_pool_directory().await;
    }

    /// Also ends the processes that a killed orchestrator left waiting.
    async fn clear_pool_directory(&self) {
        let directories = files::entries(&self.pool_directory());
        if !directories.is_empty() {
            for stray in runtime::strays(&self.pool_directory()) {
                stray.kill().await;
            }
        }
        directories
            .iter()
            .filter(|(name, _)| VmId::parse(name).is_some())
            .for_each(|it| files::discard(&it.1));
    }
}
