//! Chooses the VMM for new VMs. `/dev/kvm` can open and still run nothing, so a choice is proven by a probe.

use std::path::PathBuf;
use std::sync::Arc;

use super::candidate::{Candidate, VmmKind};
use super::probe::{self, probe};
use crate::host::digest::Digest;
use crate::host::facts::BOOT_ID;
use crate::host::files;
use crate::host::settings::Settings;
use crate::image::BootFiles;
use crate::model::{Accelerator, BackendChoice, Error, Result, text};
use crate::runtime::interface::Progress;
use crate::runtime::prepare::boot_files;

/// A way to run guests that the configuration allows.
pub struct Surveyed {
    pub kind: VmmKind,
    pub accelerator: Accelerator,
    /// Its VMM, or the reason why this host cannot use it.
    pub found: Result<Candidate>,
}

/// The microVMs that `choice` allows, the best first. If it names none of them, that is all.
pub fn survey(choice: BackendChoice) -> Vec<Surveyed> {
    const FIRECRACKER: (VmmKind, Accelerator) = (VmmKind::Firecracker, Accelerator::Kvm);
    const QEMU_KVM: (VmmKind, Accelerator) = (VmmKind::Qemu, Accelerator::Kvm);
    const QEMU_EMULATED: (VmmKind, Accelerator) = (VmmKind::Qemu, Accelerator::Tcg);
    let allowed: &[_] = match choice.named().and_then(VmmKind::of) {
        None => &[FIRECRACKER, QEMU_KVM, QEMU_EMULATED],
        Some(VmmKind::Firecracker) => &[FIRECRACKER],
        Some(VmmKind::Qemu) => &[QEMU_KVM, QEMU_EMULATED],
    };
    let look =
        |&(kind, accelerator)| Surveyed { kind, accelerator, found: Candidate::find(kind, accelerator) };
    allowed.iter().map(look).collect()
}

/// The VMMs that are installed, the best first. It is never empty.
fn installed(choice: BackendChoice) -> Result<Vec<Candidate>> {
    let mut found = Vec::new();
    let mut last_obstacle = Error::unavailable("no VMM is installed");
    for surveyed in survey(choice) {
        match surveyed.found {
            Ok(candidate) => found.push(candidate),
            Err(obstacle) => last_obstacle = obstacle,
        }
    }
    if found.is_empty() { Err(last_obstacle) } else { Ok(found) }
}

/// The VMM that has been proven on this host, or else all that are installed, the best first.
pub fn candidates(settings: &Settings, choice: BackendChoice) -> Result<Vec<Candidate>> {
    let installed = installed(choice)?;
    Ok(match proven(settings, &installed) {
        Some(candidate) => vec![candidate],
        None => installed,
    })
}

/// The VMM for a new VM. Where there is no alternative, the VM's own start is the proof.
pub async fn choose(
    settings: &Arc<Settings>,
    choice: BackendChoice,
    progress: Progress<'_>,
) -> Result<Candidate> {
    // A missing VMM is reported before anything is downloaded.
    if let [only] = candidates(settings, choice)?.as_slice() {
        return Ok(only.clone());
    }
    let boot = boot_files(settings.clone(), progress).await?;
    prove(settings, choice, &boot, progress).await
}

/// Probes each installed VMM until one works, unless this host's answer is known.
pub async fn prove(
    settings: &Settings,
    choice: BackendChoice,
    boot: &BootFiles,
    progress: Progress<'_>,
) -> Result<Candidate> {
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    let installed = installed(choice)?;
    if let Some(candidate) = proven(settings, &installed) {
        return Ok(candidate);
    }
    let mut failure = Error::unavailable("no VMM is installed");
    for candidate in &installed {
        progress(&format!("checking that {candidate} boots and restores a guest"));
        match probe(settings, candidate, boot).await {
            Ok(_) => {
                files::create_private_dir(&settings.cache.join("backends"))?;
                files::write_atomically(
                    &verdict_file(settings, &installed),
                    candidate.to_string().as_bytes(),
                )?;
                return Ok(candidate.clone());
            }
            Err(error) => failure = error.context(format!("cannot use {candidate}")),
        }
        progress(&text::escape(&failure.message));
    }
    Err(failure.hint("torpor doctor"))
}

fn proven(settings: &Settings, installed: &[Candidate]) -> Option<Candidate> {
    let verdict = std::fs::read_to_string(verdict_file(settings, installed)).ok()?;
    installed.iter().find(|candidate| candidate.to_string() == verdict).cloned()
}

/// Its name covers all that a verdict depends on, so that a change of any of it asks again.
fn verdict_file(settings: &Settings, installed: &[Candidate]) -> PathBuf {
    let binaries: Vec<_> =
        installed.iter().map(|candidate| (candidate.to_string(), candidate.stamp())).collect();
    let facts = format!("{} {} {binaries:?}", probe::REVISION, *BOOT_ID);
    settings.cache.join("backends").join(format!("{:.16}", Digest::of(facts.as_bytes())))
}
