//! VMM processes that are started ahead of a wake. Each knows a machine's shape and nothing of any guest.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::candidate::Candidate;
use super::candidate::VmmKind;
use super::start;
use crate::host::settings::Reloadable;
use crate::host::{self, files};
use crate::model::{PoolStatus, Result, VmId};
use crate::runtime::directory::CONSOLE_LOG;
use crate::runtime::process::{Lifetime, strays};
use crate::runtime::vmm::{Controller, Launch, Shape, Start};
use crate::store::{MachineSpec, Store};

/// Starting a process right after a wake would compete with the first command in its guest.
const PAUSE: Duration = Duration::from_millis(400);

pub struct Pool {
    settings: Arc<Reloadable>,
    store: Arc<Store>,
    /// The machines to have processes for, the likeliest to wake first.
    wanted: Mutex<Vec<MachineSpec>>,
    waiting: Mutex<Vec<Waiting>>,
    status: watch::Sender<PoolStatus>,
    /// The memory of the process that was started last, which the next is expected to match.
    typical_bytes: AtomicU64,
    restores_under_way: AtomicU32,
    changed: Notify,
    closed: CancellationToken,
    /// Held while a process is being started.
    filling: tokio::sync::Mutex<()>,
}

/// A process can serve any machine of its kind.
#[derive(PartialEq)]
struct Kind {
    vmm: Candidate,
    shape: Shape,
}

struct Waiting {
    kind: Kind,
    directory: PathBuf,
    controller: Box<dyn Controller>,
    memory_bytes: u64,
}

impl Waiting {
    fn can_serve(&self, kind: &Kind) -> bool {
        self.kind == *kind && !self.controller.process().has_exited()
    }

    async fn end(self) {
        self.controller.process().kill().await;
        files::discard(&self.directory);
    }
}

/// The pool starts no process while one of these exists.
pub struct RestoreUnderWay<'a>(&'a Pool);

impl Drop for RestoreUnderWay<'_> {
    fn drop(&mut self) {
        self.0.restores_under_way.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Pool {
    pub fn new(settings: Arc<Reloadable>, store: Arc<Store>, status: watch::Sender<PoolStatus>) -> Self {
        Self {
            settings,
            store,
            wanted: Mutex::default(),
            waiting: Mutex::default(),
            status,
            typical_bytes: AtomicU64::default(),
            restores_under_way: AtomicU32::default(),
            changed: Notify::new(),
            closed: CancellationToken::new(),
            filling: tokio::sync::Mutex::default(),
        }
    }

    pub fn want(&self, likeliest_first: Vec<MachineSpec>) {
        *self.wanted.lock() = likeliest_first;
        self.changed.notify_one();
    }

    pub fn begin_restore(&self) -> RestoreUnderWay<'_> {
        self.restores_under_way.fetch_add(1, Ordering::Relaxed);
        RestoreUnderWay(self)
    }

    /// A process for this launch, if one waits. Its directory takes the place and the files of the VM's.
    pub fn claim(&self, vmm: &Candidate, launch: &Launch) -> Result<Option<Box<dyn Controller>>> {
        let kind = Kind { vmm: vmm.clone(), shape: launch.shape };
        let claimed =
            self.change_waiting(|all| all.extract_if(.., |waiting| waiting.can_serve(&kind)).next());
        let Some(claimed) = claimed else { return Ok(None) };
        self.changed.notify_one();
        take_over(&launch.directory, &claimed.directory)
            .inspect_err(|_| files::discard(&claimed.directory))?;
        Ok(Some(claimed.controller))
    }

    /// The pool's task. It runs until `close`.
    pub async fn keep_filled(self: Arc<Self>) {
        self.clear_directory().await;
        let work = async {
            loop {
                tokio::time::sleep(PAUSE).await;
                if self.has_restores_under_way() {
                    continue;
                }
                // A wake that finds no process starts its own, and reports what is wrong.
                if let Err(error) = self.fill().await {
                    tracing::debug!("cannot fill the pool: {error}");
                }
                self.changed.notified().await;
            }
        };
        self.closed.run_until_cancelled(work).await;
    }

    pub async fn close(&self) {
        self.closed.cancel();
        let _filling = self.filling.lock().await;
        self.change_waiting(Vec::clear);
        self.clear_directory().await;
    }

    fn directory(&self) -> PathBuf {
        self.settings.current().home.join("pool")
    }

    fn has_restores_under_way(&self) -> bool {
        self.restores_under_way.load(Ordering::Relaxed) > 0
    }

    /// Every change to the waiting processes goes through here, so that the status is always theirs.
    fn change_waiting<T>(&self, change: impl FnOnce(&mut Vec<Waiting>) -> T) -> T {
        let mut all = self.waiting.lock();
        let outcome = change(&mut all);
        let memory_bytes = all.iter().map(|waiting| waiting.memory_bytes).sum();
        let status = PoolStatus { processes: all.len() as u32, memory_bytes };
        self.status.send_if_modified(|published| std::mem::replace(published, status) != status);
        outcome
    }

    /// The likeliest of the wanted machines, as many as the pool's limits allow.
    fn affordable_kinds(&self) -> Vec<Kind> {
        let settings = self.settings.current();
        let limits = &settings.config.pool;
        let wanted: Vec<MachineSpec> = self.wanted.lock().iter().take(limits.vmms.into()).cloned().collect();
        let kind_of = |spec: &MachineSpec| {
            let vmm = Candidate::of(VmmKind::of(spec.backend)?, spec, &self.store.artifacts).ok()?;
            Some(Kind { vmm, shape: Shape::of(spec) })
        };
        let affordable = limits.memory.0.checked_div(self.typical_bytes.load(Ordering::Relaxed));
        wanted
            .iter()
            .filter_map(kind_of)
            .take(affordable.map_or(usize::MAX, |count| count as usize))
            .collect()
    }

    fn has_room_for(&self, bytes: u64) -> bool {
        self.status.borrow().memory_bytes + bytes <= self.settings.current().config.pool.memory.0
    }

    /// Ends the processes that are no longer wanted, and starts those that are lacking.
    async fn fill(&self) -> Result<()> {
        let _filling = self.filling.lock().await;
        let mut lacking = self.affordable_kinds();
        let is_surplus = |waiting: &mut Waiting| {
            let Some(position) = lacking.iter().position(|kind| waiting.can_serve(kind)) else { return true };
            lacking.remove(position);
            false
        };
        let surplus: Vec<Waiting> = self.change_waiting(|all| all.extract_if(.., is_surplus).collect());
        for waiting in surplus {
            waiting.end().await;
        }
        for kind in lacking {
            if !self.has_room_for(self.typical_bytes.load(Ordering::Relaxed)) {
                break;
            }
            if self.has_restores_under_way() {
                self.changed.notify_one();
                break;
            }
            let waiting = self.spawn(kind).await?;
            self.typical_bytes.store(waiting.memory_bytes, Ordering::Relaxed);
            if !self.has_room_for(waiting.memory_bytes) {
                waiting.end().await;
                break;
            }
            self.change_waiting(|all| all.push(waiting));
        }
        Ok(())
    }

    async fn spawn(&self, kind: Kind) -> Result<Waiting> {
        let directory = self.directory().join(VmId::from_random(host::random()).as_str());
        files::create_private_dir(&directory)?;
        let launch =
            Launch { directory, shape: kind.shape, start: Start::Restore, lifetime: Lifetime::Independent };
        let limit = self.settings.current().config.timeouts.guest.0;
        let spawned = start::spawn(&kind.vmm, &launch, limit).await;
        let controller = spawned.inspect_err(|_| files::discard(&launch.directory))?;
        let memory_bytes = controller.process().proportional_bytes().unwrap_or(0);
        Ok(Waiting { kind, directory: launch.directory, controller, memory_bytes })
    }

    /// Also ends the processes that a killed orchestrator left waiting.
    async fn clear_directory(&self) {
        let directories = files::entries(&self.directory());
        if directories.is_empty() {
            return;
        }
        // A process is recognised by its directory, so those stay until the processes have been found.
        let processes = match strays(&self.directory()) {
            Ok(processes) => processes,
            Err(error) => return tracing::warn!("cannot clear the pool: {error}"),
        };
        for process in processes {
            process.kill().await;
        }
        for (name, path) in directories {
            if VmId::parse(&name).is_some() {
                files::discard(&path);
            }
        }
    }
}

/// A process keeps its working directory through a rename, and its open logs with it.
fn take_over(vm: &Path, waiting: &Path) -> Result<()> {
    for (name, path) in files::entries(vm) {
        let destination = waiting.join(&name);
        if name == CONSOLE_LOG {
            let _ = std::fs::copy(path, destination);
        } else if name.ends_with(".sock") {
            // An ended VMM left it, and Firecracker cannot load a guest while its socket's name is taken.
            continue;
        } else if !destination.exists() {
            files::rename(&path, &destination)?;
        }
    }
    files::remove(vm)?;
    files::rename(waiting, vm)
}
