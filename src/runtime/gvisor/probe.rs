//! Proves that gVisor works on this host, by booting, capturing and restoring a guest.

use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use super::launch::Launch;
use super::sandbox::{OpenCheckpoint, Sandbox};
use super::versions;
use crate::host::settings::Settings;
use crate::host::{files, sparse};
use crate::image::{self, SandboxRoot};
use crate::model::units::MIB;
use crate::model::{Context, Error, Name, Result};
use crate::runtime::directory::scratch_for_probe;
use crate::runtime::process::{Lifetime, guarded};

/// Says in words what worked. The default image must have been built.
pub async fn probe(settings: &Settings) -> Result<String> {
    let installed = versions::installed_binary()?;
    versions::check(&installed).await?;
    let scratch = scratch_for_probe(&settings.cache)?;
    let launch = Launch {
        directory: scratch.path().join("vm"),
        runsc: scratch.path().join("runsc"),
        root_filesystem: scratch.path().join("root"),
        memory_bytes: 128 * MIB,
        cpus: 1,
        disk_bytes: 64 * MIB,
        lifetime: Lifetime::EndsWithParent,
    };
    files::create_private_dir(&launch.directory)?;
    // A confined sandbox's file has its mode changed, which must not happen to the installed one.
    sparse::copy(&installed, &launch.runsc)?;
    std::fs::set_permissions(&launch.runsc, PermissionsExt::from_mode(0o500))?;
    let image = image::find(settings, &Name::default(), &Name::default())?;
    SandboxRoot::with_current_agent()?.write(&image.path, &[], &files::create(&launch.root_filesystem)?)?;

    let timeouts = &settings.config.timeouts;
    let boot_began = Instant::now();
    let mut booted = Sandbox::boot(&launch, timeouts).await?;
    let boot_time = boot_began.elapsed();
    let process = booted.machine.process().clone();
    let captured = guarded(&process, timeouts.boot.0, async {
        booted.guest.freeze().await?;
        booted.machine.capture(true).await
    });
    let captured = captured.await;
    process.kill().await;
    let [memory, state] = &captured.context("it boots a guest, but cannot capture it")?[..] else {
        return Err(Error::failed("a checkpoint has two parts"));
    };

    let restore_began = Instant::now();
    let opening = async { OpenCheckpoint::open(&memory.path, &state.path, &launch.directory).map(Some) };
    let restored = Sandbox::start(&launch, timeouts, opening).await;
    let restore_time = restore_began.elapsed();
    restored.context("it boots a guest, but cannot restore it")?.0.machine.process().kill().await;
    Ok(format!(
        "version {} boots a guest in {:.1} s, and restores it in {:.1} s",
        versions::RELEASE,
        boot_time.as_secs_f32(),
        restore_time.as_secs_f32()
    ))
}
