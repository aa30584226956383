//! Tries a VMM on a throwaway guest: boots it, captures it, and restores it in a new process.
//!
//! A VMM can boot guests and still be unable to wake them, so a boot alone proves too little.

use std::time::{Duration, Instant};

use super::candidate::Candidate;
use super::start;
use crate::host::settings::Settings;
use crate::host::{self, files};
use crate::image::{self, BootFiles};
use crate::model::units::MIB;
use crate::model::{Context, Name, Result};
use crate::runtime::directory::{BASE_FILE, DISK_FILE, MEMORY_FILE, STATE_FILE, scratch_for_probe};
use crate::runtime::process::Lifetime;
use crate::runtime::vmm::{Launch, Shape, Start};
use crate::store::MachineSpec;

/// Rises when the probe comes to try more, so that the verdict of an earlier one does not count.
pub const REVISION: u32 = 2;

/// How long the guest took until its agent answered.
pub struct Timings {
    pub boot: Duration,
    pub restore: Duration,
}

pub async fn probe(settings: &Settings, candidate: &Candidate, boot: &BootFiles) -> Result<Timings> {
    candidate.check_version().await?;
    let scratch = scratch_for_probe(&settings.cache)?;
    let launch = Launch {
        directory: scratch.path().join("vm"),
        shape: Shape { memory_bytes: 192 * MIB, cpus: 1, mounts: 0, version: MachineSpec::VERSION },
        start: start::boot_from(boot),
        lifetime: Lifetime::EndsWithParent,
    };
    files::create_private_dir(&launch.directory)?;
    let image = image::find(settings, &Name::default(), &Name::default())?;
    files::link(&image.path, &launch.directory.join(BASE_FILE))?;
    let disk = launch.directory.join(DISK_FILE);
    host::blocking(move || image::format_disk(&disk, 64 * MIB)).await?;

    let timeouts = &settings.config.timeouts;
    let boot_began = Instant::now();
    let mut booted =
        start::in_new_vmm(candidate, &launch, timeouts).await.context("it cannot boot a guest")?;
    let staged = launch.capture_files();
    let captured = booted.capture_whole(&staged, timeouts.boot.0).await;
    booted.controller.process().kill().await;
    captured.context("it boots a guest, but cannot capture it")?;

    files::rename(&staged.memory, &launch.directory.join(MEMORY_FILE))?;
    files::rename(&staged.state, &launch.directory.join(STATE_FILE))?;
    let launch = Launch { start: Start::Restore, ..launch };
    let restore_began = Instant::now();
    let restored = start::in_new_vmm(candidate, &launch, timeouts)
        .await
        .context("it boots a guest, but cannot restore it")?;
    restored.controller.process().kill().await;
    Ok(Timings { boot: booted.answered_at - boot_began, restore: restored.answered_at - restore_began })
}
