//! Makes a host ready for guests, and says how ready it is.

use std::path::Path;

use serde::Serialize;

use super::confine;
use super::microvm::{self, Candidate, Surveyed};
use crate::host::settings::Settings;
use crate::host::{facts, files, sparse};
use crate::image::{self, BootFiles, LocalFiles, Progress};
use crate::model::units::{GIB, Size};
use crate::model::{Context, Error, Result, word_enum};

/// Builds what guests need, and proves that one boots and restores.
pub async fn prepare_host(
    settings: &Settings,
    local: LocalFiles,
    refresh: bool,
    progress: Progress<'_>,
) -> Result<(Candidate, BootFiles)> {
    let boot = if local != LocalFiles::default() {
        image::setup_from(settings, &local, progress)?
    } else if refresh {
        image::refresh(settings, progress)?
    } else {
        image::setup(settings, progress)?
    };
    let proven = microvm::prove(settings, &boot, progress).await;
    Ok((proven.map_err(|error| error.safe("the kernel and the default image are ready"))?, boot))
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

    let mut chosen = Err(Error::unavailable("none of the above can run a guest"));
    let mut can_page = false;
    for Surveyed { backend, accelerator, found } in microvm::survey(settings) {
        let name = format!("{backend}/{accelerator}");
        can_page |= found.is_ok() && microvm::features(backend).can_page;
        let outcome = examine_vmm(settings, found, boot.as_ref().ok()).await;
        if outcome.is_ok() && chosen.is_err() {
            let caveat = if boot.is_ok() { "" } else { " if it works; no guest has been tried yet" };
            chosen = Ok(format!("new VMs run on {name}{caveat}"));
        }
        findings.push(finding(&name, outcome, Verdict::Note));
    }
    findings.push(finding("backend", chosen, Verdict::Problem));
    if can_page {
        findings.push(finding("paging", examine_paging(), Verdict::Note));
    }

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
