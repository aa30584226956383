//! Chooses the VMM for new VMs. `/dev/kvm` can open and still run nothing, so a choice is proven by a boot.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::Fleet;
use super::driver::Live;
use crate::host::digest::Digest;
use crate::host::facts::BOOT_ID;
use crate::host::settings::Settings;
use crate::host::{self, files};
use crate::image::{self, BootFiles, Progress};
use crate::model::config::BackendChoice;
use crate::model::units::MIB;
use crate::model::{Accelerator, Backend, Context, Error, Name, Result};
use crate::runtime::{self, Candidate, Launch, Start};
use crate::store::{Artifact, MachineSpec};

/// What the configuration allows, the best first, each found or with the reason why not.
pub fn survey(settings: &Settings) -> Vec<((Backend, Accelerator), Result<Candidate>)> {
    let all = [
        (Backend::Firecracker, Accelerator::Kvm),
        (Backend::Qemu, Accelerator::Kvm),
        (Backend::Qemu, Accelerator::Tcg),
    ];
    let allowed = match settings.config.backend {
        BackendChoice::Auto => &all[..],
        BackendChoice::Firecracker => &all[..1],
        BackendChoice::Qemu => &all[1..],
    };
    allowed
        .iter()
        .map(|&(backend, accelerator)| ((backend, accelerator), Candidate::find(backend, accelerator)))
        .collect()
}

/// The installed VMMs, the best first, without those that failed where a later one booted. Never empty.
pub fn candidates(settings: &Settings) -> Result<Vec<Candidate>> {
    let (found, missing): (Vec<_>, Vec<_>) =
        survey(settings).into_iter().map(|it| it.1).partition(Result::is_ok);
    let mut found: Vec<Candidate> = found.into_iter().flatten().collect();
    if found.is_empty() {
        let error = missing.into_iter().filter_map(Result::err).next_back();
        return Err(error.unwrap_or_else(|| Error::unavailable("no VMM is installed")));
    }
    let proven = std::fs::read_to_string(verdict_file(settings, &found)).unwrap_or_default();
    if let Some(position) = found.iter().position(|candidate| candidate.to_string() == proven) {
        found = vec![found.swap_remove(position)];
    }
    Ok(found)
}

/// The VMM for a new VM. Where there is no alternative, the VM's own boot is the proof.
pub async fn choose(settings: &Settings, boot: &BootFiles, progress: Progress<'_>) -> Result<Candidate> {
    match candidates(settings)?.as_slice() {
        [only] => Ok(only.clone()),
        _ => prove(settings, boot, progress).await,
    }
}

/// Boots a throwaway guest on each candidate until one works, unless this host's answer is known.
pub async fn prove(settings: &Settings, boot: &BootFiles, progress: Progress<'_>) -> Result<Candidate> {
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    let installed: Vec<Candidate> = survey(settings).into_iter().filter_map(|it| it.1.ok()).collect();
    let verdict_file = verdict_file(settings, &installed);
    let mut failure = Error::unavailable("no VMM is installed");
    for candidate in candidates(settings)? {
        if verdict_file.exists() {
            return Ok(candidate);
        }
        progress(&format!("checking that {candidate} boots a guest"));
        match probe(settings, &candidate, boot).await {
            Ok(_) => {
                files::create_private_dir(&settings.cache.join("backends"))?;
                files::write_atomically(&verdict_file, candidate.to_string().as_bytes())?;
                return Ok(candidate);
            }
            Err(error) => failure = error.context(format!("{candidate} cannot boot a guest")),
        }
        progress(&crate::model::text::escape(&failure.message));
    }
    Err(failure.hint("torpor doctor"))
}

/// Its name covers all that a verdict depends on, so that a change of any of it asks again.
fn verdict_file(settings: &Settings, installed: &[Candidate]) -> PathBuf {
    let stamp =
        |it: &Candidate| (it.to_string(), it.binary.metadata().map(|file| (file.ino(), file.mtime())).ok());
    let facts = format!("{} {:?}", *BOOT_ID, installed.iter().map(stamp).collect::<Vec<_>>());
    settings.cache.join("backends").join(format!("{:.16}", Digest::of(facts.as_bytes())))
}

/// How long a throwaway guest takes until its agent answers.
pub async fn probe(settings: &Settings, candidate: &Candidate, boot: &BootFiles) -> Result<Duration> {
    let scratch = tempfile::Builder::new()
        .prefix("probe-")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir_in(&settings.cache)
        .context("cannot make a scratch directory")?;
    // One level down, since a confined VMM's directory is open to whoever can reach it.
    let own = scratch.path().join("vm");
    files::create_private_dir(&own)?;
    let (directory, for_image) = (own.clone(), settings.clone());
    host::blocking(move || {
        files::link(&image::find(&for_image, &Name::default())?.path, &directory.join(runtime::BASE_FILE))?;
        image::format_disk(&directory.join(runtime::DISK_FILE), 64 * MIB)
    })
    .await?;
    let launch = Launch {
        directory: own,
        memory_bytes: 192 * MIB,
        cpus: 1,
        start: Start::Boot { kernel: boot.kernel_elf.clone(), initramfs: boot.initramfs.clone() },
        is_throwaway: true,
    };
    let start = Instant::now();
    let live = Live::boot(candidate, &launch, &settings.config.timeouts).await?;
    let took = start.elapsed();
    live.machine.process().kill().await;
    Ok(took)
}

impl Fleet {
    /// The VMM that a guest was booted on: the home's own copy of Firecracker, or the installed QEMU.
    pub(super) fn vmm_of(&self, hardware: &MachineSpec) -> Result<Candidate> {
        hardware.check_supported()?;
        let MachineSpec { backend, accelerator, .. } = *hardware;
        match hardware.vmm.map(|digest| self.store.artifacts.path(Artifact::Vmm(backend, digest))) {
            Some(binary) => Candidate { backend, accelerator, binary }.checked(),
            None => Candidate::find(backend, accelerator),
        }
    }
}
