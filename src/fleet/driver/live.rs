//! A VMM together with the session with its guest, and the deadlines that keep either from hanging a VM's task.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::guest::Guest;
use crate::host::digest::Digest;
use crate::host::files;
use crate::model::config::Timeouts;
use crate::model::units::Span;
use crate::model::{Error, Result};
use crate::runtime::{self, Candidate, Launch, Machine, Process};
use crate::store::Lease;

pub struct Live {
    pub machine: Box<dyn Machine>,
    pub guest: Guest,
    /// The warm files that the VMM maps.
    pub mapped: Option<Lease>,
    /// The snapshot that the machine's changes are counted from. Without one, a capture takes everything.
    pub baseline: Option<Digest>,
    /// The disk at the last committed capture, or at the wake.
    pub stored_disk: DiskUse,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct DiskUse {
    pub allocated: u64,
    pub written: u64,
}

impl DiskUse {
    pub fn measure(directory: &Path, vmm: &Process) -> Self {
        Self {
            allocated: files::allocated_bytes(&directory.join(runtime::DISK_FILE)),
            written: vmm.written_bytes(),
        }
    }

    /// The most that can have changed: blocks that are new, and blocks that were written over.
    pub fn since(self, earlier: Self) -> u64 {
        let grown = self.allocated.saturating_sub(earlier.allocated);
        self.written.saturating_sub(earlier.written).clamp(grown, self.allocated)
    }
}

/// When each stage of a start ended.
#[derive(Debug, Clone, Copy)]
pub struct Stages {
    pub spawned: Instant,
    pub loaded: Instant,
    pub answered: Instant,
}

/// Gives `work` until the limit, or until the VMM's end.
pub async fn guarded<T>(
    process: &Process,
    limit: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let ended = |how: String| Error::unavailable(format!("the VMM {how}"));
    let outcome = tokio::select! {
        outcome = work => outcome,
        how = process.exited() => return Err(ended(how)),
        () = tokio::time::sleep(limit) => return Err(Error::unavailable(format!("the guest did not answer within {}", Span(limit)))),
    };
    match outcome {
        // A dying VMM closes its sockets a moment before it is seen to have ended, which is the real cause.
        Err(error) => {
            Err(tokio::time::timeout(Duration::from_millis(200), process.exited()).await.map_or(error, ended))
        }
        done => done,
    }
}

impl Live {
    /// Boots a guest in a new VMM.
    pub async fn boot(candidate: &Candidate, launch: &Launch, timeouts: &Timeouts) -> Result<Self> {
        let machine = Self::spawn(candidate, launch, timeouts.boot.0).await;
        Ok(Self::start(machine, launch, timeouts.boot.0, timeouts.guest.0).await?.0)
    }

    /// Loads a VMM and waits up to `limit` for its guest's agent. A failure leaves no process.
    pub async fn start(
        machine: Result<Box<dyn Machine>>,
        launch: &Launch,
        limit: Duration,
        patience: Duration,
    ) -> Result<(Self, Stages)> {
        let started = async {
            let mut machine = machine?;
            let (process, spawned) = (machine.process().clone(), Instant::now());
            let mut loaded = spawned;
            let answer = guarded(&process, limit, async {
                machine.load(launch).await?;
                machine.resume().await?;
                loaded = Instant::now();
                Guest::connect(machine.connect().await?, patience).await
            });
            let guest = match answer.await {
                Ok(guest) => guest,
                Err(error) => {
                    process.kill().await;
                    return Err(error);
                }
            };
            Ok((Self::new(machine, guest), Stages { spawned, loaded, answered: Instant::now() }))
        };
        started.await.map_err(|mut error| {
            error.message.extend(runtime::last_words(&launch.directory).map(|words| format!(": {words}")));
            files::discard(&launch.directory.join(runtime::VMM_LOG));
            error
        })
    }

    pub async fn spawn(candidate: &Candidate, launch: &Launch, limit: Duration) -> Result<Box<dyn Machine>> {
        let silent = |_| Err(Error::unavailable(format!("the VMM did not answer within {}", Span(limit))));
        tokio::time::timeout(limit, candidate.vmm().spawn(launch)).await.unwrap_or_else(silent)
    }

    pub fn new(machine: Box<dyn Machine>, guest: Guest) -> Self {
        Self { machine, guest, mapped: None, baseline: None, stored_disk: DiskUse::default() }
    }

    /// Lets a captured guest go on, with its streams intact.
    pub async fn resume(&mut self, reconnect: bool, limit: Duration) -> Result<()> {
        let process = self.machine.process().clone();
        let resumed = guarded(&process, limit, async {
            self.machine.resume().await?;
            let socket = if reconnect { Some(self.machine.connect().await?) } else { None };
            self.guest.resume(socket).await
        });
        // A closed session is opened again by the next request.
        resumed.await.inspect_err(|error| self.guest.close(error.clone()))
    }
}
