//! Tries a VMM on a throwaway guest.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use super::candidate::Candidate;
use super::start;
use crate::host::settings::Settings;
use crate::host::{self, files};
use crate::image::{self, BootFiles};
use crate::model::units::MIB;
use crate::model::{Context, Name, Result};
use crate::runtime::directory::{BASE_FILE, DISK_FILE};
use crate::runtime::process::Lifetime;
use crate::runtime::vmm::{Launch, Shape};

/// How long a throwaway guest takes until its agent answers.
pub async fn probe(settings: &Settings, candidate: &Candidate, boot: &BootFiles) -> Result<Duration> {
    candidate.check_version().await?;
    let scratch = tempfile::Builder::new()
        .prefix("probe-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(&settings.cache)
        .context("cannot make a scratch directory")?;
    let launch = Launch {
        // It is one level down, since a confined VMM's directory is open to whoever can reach it.
        directory: scratch.path().join("vm"),
        shape: Shape { memory_bytes: 192 * MIB, cpus: 1 },
        start: start::boot_from(boot),
        lifetime: Lifetime::EndsWithParent,
    };
    files::create_private_dir(&launch.directory)?;
    files::link(&image::find(settings, &Name::default())?.path, &launch.directory.join(BASE_FILE))?;
    let disk = launch.directory.join(DISK_FILE);
    host::blocking(move || image::format_disk(&disk, 64 * MIB)).await?;

    let began = Instant::now();
    let booted = start::in_new_vmm(candidate, &launch, &settings.config.timeouts).await?;
    booted.controller.process().kill().await;
    Ok(booted.answered_at - began)
}
