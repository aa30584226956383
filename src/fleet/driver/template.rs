//! Templates: guests captured straight after their boot, before they have a name, a secret or a workload.
//!
//! A new VM is a fork of one. They live in the cache, and no snapshot depends on them: a VM's first
//! capture is whole.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::boot::Bootstrap;
use super::live::guarded;
use super::{Driver, Live};
use crate::host::digest::Digest;
use crate::host::facts::{self, CPU};
use crate::host::{self, files, sparse};
use crate::image;
use crate::model::units::DAY;
use crate::model::{Context, Result};
use crate::runtime::{self, CaptureFiles, Start};

const FILES: [&str; 3] = [runtime::MEMORY_FILE, runtime::STATE_FILE, runtime::DISK_FILE];
/// Lists the files as they were written. Its own time is that of the template's last use.
const SEAL_FILE: &str = "seal";
const PARTIAL: &str = "partial-";

impl Driver {
    /// A guest with an empty disk, from a template where there is one and otherwise by a boot.
    pub(super) async fn start_new_guest(&self, bootstrap: &Bootstrap) -> Result<Live> {
        let (most, hardware) = (self.fleet.settings.config.pool.templates.into(), &self.record.hardware);
        self.furnish(bootstrap, hardware).await?;
        let template = self.template_path(bootstrap)?;
        if most > 0 && template.exists() {
            match self.start_from(&template).await {
                Ok(live) => return Ok(live),
                Err(error) => {
                    log::warn!("booting {} in place of a template that failed: {error}", self.name())
                }
            }
            files::discard(&template);
        }
        let (disk, disk_bytes) = (self.directory().join(runtime::DISK_FILE), hardware.disk_bytes);
        host::blocking(move || files::remove(&disk).and_then(|()| image::format_disk(&disk, disk_bytes)))
            .await?;
        let mut live = self.boot(bootstrap, hardware).await?;
        if most == 0 {
            return Ok(live);
        }
        match self.save_template(&mut live, &template, most).await {
            // It starts again as its siblings will, so that it shares their memory.
            Ok(()) => {
                live.machine.process().kill().await;
                self.start_from(&template).await
            }
            Err(error) => {
                log::warn!("cannot keep a template: {error}");
                let limit = self.fleet.settings.config.timeouts.guest.0;
                live.resume(live.machine.capture_disconnects(), limit).await.map(|()| live)
            }
        }
    }

    /// Its name covers all that went into the guest, and all that a restore of it needs.
    fn template_path(&self, bootstrap: &Bootstrap) -> Result<PathBuf> {
        let vmm = bootstrap.candidate.binary.metadata().map(|file| (file.len(), file.mtime())).ok();
        let boot = [&bootstrap.files.kernel_elf, &bootstrap.files.initramfs].map(|blob| blob.file_name());
        let host = (&CPU.model, &CPU.instruction_sets, facts::kernel_release());
        let makings =
            serde_json::to_vec(&(env!("CARGO_PKG_VERSION"), &self.record.hardware, vmm, boot, host))?;
        Ok(self.fleet.settings.cache.join("templates").join(format!("{:.24}", Digest::of(&makings))))
    }

    async fn start_from(&self, template: &Path) -> Result<Live> {
        let (hardware, timeouts) = (&self.record.hardware, &self.fleet.settings.config.timeouts);
        let (candidate, launch) = (self.candidate(hardware)?, self.launch(hardware, Start::Restore));
        let waiting = self.claim_waiting_vmm(&candidate, &launch)?;
        let (template, directory) = (template.to_owned(), self.directory());
        host::blocking(move || {
            let sealed = files::open(&template.join(SEAL_FILE))?;
            if std::io::read_to_string(&sealed)? != seal(&template)? {
                return Err(crate::model::Error::damaged("its files were changed"));
            }
            let _ = sealed.set_modified(SystemTime::now());
            sparse::copy(&template.join(runtime::DISK_FILE), &directory.join(runtime::DISK_FILE))?;
            FILES[..2].iter().try_for_each(|name| files::link(&template.join(name), &directory.join(name)))
        })
        .await?;
        let machine = match waiting {
            Some(machine) => Ok(machine),
            None => Live::spawn(&candidate, &launch, timeouts.boot.0).await,
        };
        Ok(Live::start(machine, &launch, timeouts.boot.0, timeouts.guest.0).await?.0)
    }

    /// Leaves the guest paused.
    async fn save_template(&self, live: &mut Live, template: &Path, most: usize) -> Result<()> {
        let (directory, template) = (self.directory(), template.to_owned());
        let staged = CaptureFiles {
            memory: directory.join("captured.memory"),
            state: directory.join("captured.state"),
        };
        let process = live.machine.process().clone();
        let captured = guarded(&process, self.fleet.settings.config.timeouts.boot.0, async {
            live.guest.freeze().await?;
            live.machine.pause().await?;
            live.machine.capture(&staged, true).await
        });
        let captured = captured.await;
        host::blocking(move || {
            let sources = [staged.memory, staged.state, directory.join(runtime::DISK_FILE)];
            let saved = captured.and_then(|_| publish(&sources, &template, most));
            sources[..2].iter().for_each(|staged| files::discard(staged));
            saved
        })
        .await
    }
}

fn seal(template: &Path) -> Result<String> {
    let line = |name: &&str| {
        let file = template.join(name).metadata()?;
        Ok(format!("{name} {} {}.{}\n", file.len(), file.mtime(), file.mtime_nsec()))
    };
    FILES.iter().map(line).collect()
}

/// Copies the files in durably, and drops the templates that were used least recently.
fn publish(sources: &[PathBuf; 3], template: &Path, most: usize) -> Result<()> {
    let root = template.parent().unwrap_or(template);
    files::create_private_dir(root)?;
    let partial = tempfile::TempDir::with_prefix_in(PARTIAL, root).context("cannot write to the cache")?;
    for (source, name) in sources.iter().zip(FILES) {
        sparse::copy(source, &partial.path().join(name))?;
        files::sync(&partial.path().join(name))?;
    }
    std::fs::write(partial.path().join(SEAL_FILE), seal(partial.path())?)?;
    // It fails if another VM has just made the same one, which serves as well.
    let _ = std::fs::rename(partial.path(), template);

    let age = |path: &Path| path.metadata().and_then(|it| it.modified()).ok()?.elapsed().ok();
    let (unfinished, mut kept): (Vec<_>, Vec<_>) =
        files::entries(root).into_iter().partition(|(name, _)| name.starts_with(PARTIAL));
    kept.sort_by_cached_key(|(_, path)| age(&path.join(SEAL_FILE)).unwrap_or(DAY));
    let abandoned = unfinished.iter().filter(|(_, path)| age(path) > Some(DAY));
    kept.iter().skip(most).chain(abandoned).for_each(|(_, path)| files::discard(path));
    Ok(())
}
