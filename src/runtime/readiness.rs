//! Makes a host ready for guests, and says how ready it is.

use std::path::Path;

use super::confine;
use super::finding::finding;
pub use super::finding::{Finding, Verdict};
use super::runtimes::survey;
pub use super::runtimes::survey::Ready;
use crate::host::settings::Settings;
use crate::host::{facts, files, sparse};
use crate::image::{self, BootFiles, LocalFiles, Progress};
use crate::model::units::{GIB, Size};
use crate::model::{Error, Result};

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
    survey::prove(settings, boot, progress)
        .await
        .map_err(|error| error.safe("the kernel and the default image are ready"))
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

    findings.extend(survey::examine(settings, boot.as_ref().ok()).await);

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
