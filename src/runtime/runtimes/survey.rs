//! Tries the backends on this host, for `setup` and `doctor`.

use serde::Serialize;

use crate::host::settings::Settings;
use crate::image::{BootFiles, Progress};
use crate::model::{Accelerator, Backend, BackendChoice, Context, EMULATION_ADVICE, Error, Result};
use crate::runtime::finding::{Finding, Verdict, finding};
use crate::runtime::gvisor;
use crate::runtime::microvm::{self, Candidate, Surveyed};

/// What new VMs will run on.
#[derive(Serialize)]
pub struct Ready {
    pub backend: Backend,
    pub accelerator: Accelerator,
    /// The release of the microVMs' Linux.
    pub kernel: String,
}

impl Ready {
    /// How to run guests faster, where they would be emulated.
    pub fn advice(&self) -> Option<String> {
        if self.accelerator != Accelerator::Tcg {
            return None;
        }
        Some(format!("{EMULATION_ADVICE}\n  try: {}", how_to_use_gvisor()))
    }
}

fn how_to_use_gvisor() -> String {
    let command = "torpor create NAME --backend gvisor";
    match gvisor::installed_binary() {
        Ok(_) => command.into(),
        Err(_) => format!("{}. Then: {command}", gvisor::INSTALL_HINT),
    }
}

/// Boots and restores a guest on the host's own choice of backend.
pub async fn prove(settings: &Settings, boot: BootFiles, progress: Progress<'_>) -> Result<Ready> {
    let proven = match settings.config.backend {
        BackendChoice::Gvisor => {
            progress("checking that gVisor boots and restores a guest");
            gvisor::probe(settings).await.map(|_| (Backend::Gvisor, Accelerator::Systrap))
        }
        choice => microvm::prove(settings, choice, &boot, progress)
            .await
            .map(|vmm| (vmm.kind.backend(), vmm.accelerator)),
    };
    let (backend, accelerator) = proven?;
    Ok(Ready { backend, accelerator, kernel: boot.kernel_release })
}

pub async fn examine(settings: &Settings, boot: Option<&BootFiles>) -> Vec<Finding> {
    let choice = settings.config.backend;
    let mut findings = Vec::new();
    let mut chosen = None;
    let mut can_page = false;
    let microvms = if choice == BackendChoice::Gvisor { Vec::new() } else { microvm::survey(choice) };
    for Surveyed { kind, accelerator, found } in microvms {
        can_page |= found.is_ok() && kind.features().can_page;
        let outcome = examine_vmm(settings, found, boot).await;
        if outcome.is_ok() {
            chosen.get_or_insert((kind.backend(), accelerator));
        }
        findings.push(finding(&format!("{}/{accelerator}", kind.backend()), outcome, Verdict::Note));
    }

    let mut choices = settings.config.backends.default.values().chain([&choice]);
    if choices.any(|choice| *choice == BackendChoice::Gvisor) || gvisor::installed_binary().is_ok() {
        let outcome = match boot {
            Some(_) => gvisor::probe(settings).await,
            None => gvisor::installed_binary().map(|_| "runsc is installed".into()),
        };
        let works = outcome.is_ok();
        findings.push(finding("gvisor/systrap", outcome, Verdict::Note));
        if works {
            findings.push(finding("gvisor limits", Err(gvisor::soft_limits()), Verdict::Note));
        }
        if works && choice == BackendChoice::Gvisor {
            chosen = Some((Backend::Gvisor, Accelerator::Systrap));
        }
    }

    let caveat = if boot.is_some() { "" } else { " if it works; no guest has been tried yet" };
    let outcome =
        chosen.map(|(backend, accelerator)| format!("new VMs run on {backend}/{accelerator}{caveat}"));
    findings.push(finding(
        "backend",
        outcome.ok_or_else(|| Error::unavailable("none of the above can run a guest")),
        Verdict::Problem,
    ));
    if chosen.is_some_and(|(_, accelerator)| accelerator == Accelerator::Tcg) {
        findings.push(finding(
            "speed",
            Err(Error::unavailable(EMULATION_ADVICE).hint(how_to_use_gvisor())),
            Verdict::Note,
        ));
    }
    if can_page {
        findings.push(finding("paging", examine_paging(), Verdict::Note));
    }
    findings
}

async fn examine_vmm(
    settings: &Settings,
    found: Result<Candidate>,
    boot: Option<&BootFiles>,
) -> Result<String> {
    let candidate = found?;
    candidate.check_version().await?;
    let version = candidate.version().await.unwrap_or_else(|| "unknown".into());
    let Some(boot) = boot else { return Ok(format!("version {version} is installed")) };
    let timings = microvm::probe(settings, &candidate, boot).await?;
    Ok(format!(
        "version {version} boots a guest in {:.1} s, and restores it in {:.1} s",
        timings.boot.as_secs_f32(),
        timings.restore.as_secs_f32()
    ))
}

fn examine_paging() -> Result<String> {
    microvm::check_paging_permitted().context("off, so a cold guest is unpacked whole before it runs")?;
    Ok("a large cold guest runs while its memory is unpacked".into())
}
