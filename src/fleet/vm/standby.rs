//! A paused machine that has loaded a sleeping VM's snapshot, with the guest's workloads still frozen.
//!
//! The catalog knows nothing of it, and it runs on a disk that the snapshot does not depend on. So it can be
//! ended at any time, and the next orchestrator ends it like any process that no VM owns.

use std::time::{Duration, Instant};

use crate::guest::{Guest, Wake};
use crate::host::digest::Digest;
use crate::model::Result;
use crate::runtime::{Instance, Process, Stages, guarded};
use crate::store::{Part, Stamp};

pub struct Standby {
    instance: Instance,
    /// The snapshot that it has loaded.
    pub manifest: Digest,
    /// How much of the snapshot's memory file was in the page cache once it was loaded.
    pub cached_fraction: f64,
    /// The memory file that it maps, as that was when it was loaded.
    memory_stamp: Option<Stamp>,
}

impl Standby {
    /// Primes a guest that has just been restored, and pauses it. `wake` is what a wake would tell it now.
    pub async fn prepare(
        mut instance: Instance,
        manifest: Digest,
        wake: &Wake,
        limit: Duration,
    ) -> Result<Self> {
        let memory_stamp = mapped_memory_stamp(&instance);
        let process = instance.machine.process().clone();
        let pause = async {
            instance.guest.prime(wake).await?;
            instance.machine.stand_by().await
        };
        guarded(&process, limit, pause).await?;
        let cached_fraction = instance.machine.mapped().and_then(|files| files.cached_fraction());
        Ok(Self { instance, manifest, cached_fraction: cached_fraction.unwrap_or(0.0), memory_stamp })
    }

    /// Whether the memory file that it maps has been changed or replaced since. A warm wake would notice that
    /// and mend the file, but this process would go on reading the damaged one.
    pub fn has_doubtful_memory(&self) -> bool {
        mapped_memory_stamp(&self.instance) != self.memory_stamp
    }

    pub fn process(&self) -> &Process {
        self.instance.machine.process()
    }

    /// Leaves the guest as a restore does: its agent has answered, and its workloads are frozen. A failure
    /// ends the process.
    pub async fn resume(self, limit: Duration) -> Result<(Instance, Stages)> {
        let Instance { mut machine, mut guest } = self.instance;
        let process = machine.process().clone();
        let begun = Instant::now();
        let answer = async {
            machine.resume().await?;
            let loaded = Instant::now();
            if machine.pause_disconnects() {
                // The session has no streams to carry over, and a new one takes one round trip less.
                guest = Guest::connect(machine.connect().await?, limit).await?;
            } else {
                guest.resume(None).await?;
            }
            Ok(loaded)
        };
        let loaded = guarded(&process, limit, answer).await?;
        let stages = Stages { files_ready: begun, spawned: begun, loaded, answered: Instant::now() };
        Ok((Instance { machine, guest }, stages))
    }
}

fn mapped_memory_stamp(instance: &Instance) -> Option<Stamp> {
    instance.machine.mapped()?.trusted_stamp(Part::Memory)
}
