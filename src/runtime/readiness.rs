//! Makes a host ready for guests, and says how ready it is.

use std::path::Path;

use serde::Serialize;

use super::microvm::{self, Candidate, Surveyed};
use super::{confine, gvisor};
use crate::host::settings::Settings;
use crate::host::{facts, files, sparse};
use crate::image::{self, BootFiles, LocalFiles, Progress};
use crate::model::units::{GIB, Size};
use crate::model::{
    Accelerator, Backend, BackendChoice, Context, EMULATION_ADVICE, Error, Result, word_enum,
};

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

/// Builds what guests need, and proves that one boots and restores.
pub async fn prepare_host(
    settings: &Settings,
    local: LocalFiles,
    refresh: bool,
    progress: Progress<'_>,
) -> Result<Ready> {
    let boot = if local != LocalFiles::default() {
        image::setup_from(settings, &local, progress)?
    } else if refresh {
        image::refresh(settings, progress)?
    } else {
        image::setup(settings, progress)?
    };
    let proven = match settings.config.backend {
        BackendChoice::Gvisor => {
            progress("checking that gVisor boots and restores a guest");
            gvisor::probe(settings).await.map(|_| (Backend::Gvisor, Accelerator::Systrap))
        }
        choice => microvm::prove(settings, choice, &boot, progress)
            .await
            .map(|vmm| (vmm.kind.backend(), vmm.accelerator)),
    };
    let (backend, accelerator) =
        proven.map_err(|error| error.safe("the kernel and the default image are ready"))?;
    Ok(Ready { backend, accelerator, kernel: boot.kernel_release })
}

word_enum! {
    Verdict {
        Ok = "ok",
        /// Torpor works without it.
        Note = "note",
        /// No VM can be created until it is mended.
        Problem = "problem",
    }
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub name: String,
    pub verdict: Verdict,
    pub detail: String,
    pub hint: Option<String>,
}

fn finding(name: &str, outcome: Result<String>, if_failed: Verdict) -> Finding {
    match outcome {
        Ok(detail) => Finding { name: name.into(), verdict: Verdict::Ok, detail, hint: None },
        Err(error) => {
            Finding { name: name.into(), verdict: if_failed, detail: error.message, hint: error.hint }
        }
    }
}

/// Downloads nothing. Once `setup` has run, it boots and restores a guest on each installed VMM.
pub async fn examine_host(settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    let boot = existing_boot_files(settings);
    let kernel = boot.clone().map(|boot| format!("Linux {}, and the default image", boot.kernel_release));
    findings.push(finding(
        "guest kernel",
        kernel,
        if image::can_download() { Verdict::Note } else { Verdict::Problem },
    ));

    findings.extend(examine_backends(settings, boot.as_ref().ok()).await);

    if let Some(verdict) = confine::verdict() {
        let outcome = verdict.map(|()| "each VMM runs as a user of its own".into());
        findings.push(finding("confinement", outcome, Verdict::Note));
    }
    for tool in image::missing_tools() {
        let missing = Error::not_found(format!("not installed; it {}", tool.purpose))
            .hint(crate::host::packages::install_hint(tool.package));
        findings.push(finding(tool.program, Err(missing), Verdict::Problem));
    }
    let memory = facts::memory()
        .map(|memory| format!("{} available of {}", Size(memory.available), Size(memory.total)));
    findings.push(finding("memory", memory, Verdict::Problem));
    findings.push(finding("catalog", crate::store::examine_catalog(&settings.home), Verdict::Problem));
    findings.push(finding("home", examine_home(&settings.home), Verdict::Problem));
    findings
}

async fn examine_backends(settings: &Settings, boot: Option<&BootFiles>) -> Vec<Finding> {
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

fn existing_boot_files(settings: &Settings) -> Result<BootFiles> {
    if image::is_ready(settings) {
        return image::setup(settings, &|_| {});
    }
    if image::can_download() {
        return Err(Error::not_found("not built yet").hint("torpor setup"));
    }
    Err(Error::not_found("not built yet, and this host has no apt to fetch it with").hint(
        "install a kernel with virtio and a static BusyBox, then: \
         torpor setup --kernel FILE --modules DIRECTORY --busybox FILE",
    ))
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

fn examine_home(home: &Path) -> Result<String> {
    let existing = home.ancestors().find(|directory| directory.exists()).unwrap_or(home);
    let unwritable = |error| {
        Error::failed(format!("cannot write to {}: {error}", existing.display())).hint("another TORPOR_HOME")
    };
    let scratch = || tempfile::tempfile_in(existing).map_err(unwritable);
    let disks = if sparse::reflink(&scratch()?, &scratch()?) {
        "forks share their disks' blocks"
    } else {
        "no reflinks, so forks copy their disks' data"
    };
    match files::free_bytes(existing)? {
        free if free < GIB / 2 => {
            Err(Error::exhausted(format!("{} has only {} free", home.display(), Size(free)))
                .hint("free some space"))
        }
        free => Ok(format!("{}: {} free; {disks}", home.display(), Size(free))),
    }
}
