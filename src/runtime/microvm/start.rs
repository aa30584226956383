//! Takes a VMM from no process to a guest that answers, with a deadline on each step.

use std::time::{Duration, Instant};

use super::candidate::Candidate;
use crate::guest::Guest;

use crate::image::BootFiles;
use crate::model::config::Timeouts;
use crate::model::units::Span;
use crate::model::{Error, Result};
use crate::runtime::directory::with_last_words;

use crate::runtime::process::guarded;
use crate::runtime::vmm::{CaptureFiles, Controller, Launch, Start};

/// A VMM whose guest's agent has answered.
pub struct Started {
    pub controller: Box<dyn Controller>,
    pub guest: Guest,
    pub spawned_at: Instant,
    pub loaded_at: Instant,
    pub answered_at: Instant,
}

impl Started {
    /// Freezes and pauses the guest, and writes all of it.
    pub async fn capture_whole(&mut self, files: &CaptureFiles, limit: Duration) -> Result<()> {
        let process = self.controller.process().clone();
        guarded(&process, limit, async {
            self.guest.freeze().await?;
            self.controller.pause().await?;
            self.controller.capture(files, true).await.map(drop)
        })
        .await
    }
}

pub fn boot_from(files: &BootFiles) -> Start {
    Start::Boot { kernel: files.kernel_elf.clone(), initramfs: files.initramfs.clone() }
}

pub async fn spawn(candidate: &Candidate, launch: &Launch, limit: Duration) -> Result<Box<dyn Controller>> {
    match tokio::time::timeout(limit, candidate.vmm().spawn(launch)).await {
        Ok(spawned) => spawned,
        Err(_) => Err(Error::unavailable(format!("the VMM did not answer within {}", Span(limit)))),
    }
}

/// Starts a guest in a new VMM, and gives it as long as a boot may take.
pub async fn in_new_vmm(candidate: &Candidate, launch: &Launch, timeouts: &Timeouts) -> Result<Started> {
    let spawned = spawn(candidate, launch, timeouts.boot.0).await;
    load(spawned, launch, timeouts.boot.0, timeouts.guest.0).await
}

/// Loads a VMM and waits up to `limit` for its guest's agent. `patience` bounds later requests to the agent.
///
/// A failure, of the spawn too, leaves no process and is explained with the VMM's last words.
pub async fn load(
    spawned: Result<Box<dyn Controller>>,
    launch: &Launch,
    limit: Duration,
    patience: Duration,
) -> Result<Started> {
    let started = match spawned {
        Ok(controller) => try_load(controller, launch, limit, patience).await,
        Err(error) => Err(error),
    };
    started.map_err(|error| with_last_words(error, &launch.directory))
}

async fn try_load(
    mut controller: Box<dyn Controller>,
    launch: &Launch,
    limit: Duration,
    patience: Duration,
) -> Result<Started> {
    let process = controller.process().clone();
    let spawned_at = Instant::now();
    let answer = guarded(&process, limit, async {
        controller.load_and_run(launch).await?;
        let loaded_at = Instant::now();
        let guest = Guest::connect(controller.connect().await?, patience).await?;
        Ok((guest, loaded_at))
    });
    match answer.await {
        Ok((guest, loaded_at)) => {
            Ok(Started { controller, guest, spawned_at, loaded_at, answered_at: Instant::now() })
        }
        Err(error) => {
            process.kill().await;
            Err(error)
        }
    }
}
