//! Templates: guests captured straight after their boot, before they have a name, a secret or a workload.
//!
//! A new VM is a fork of one. They live in the cache, and no snapshot depends on them: a VM's first
//! capture is whole.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::candidate::Candidate;
use super::start::Started;
use crate::host::digest::Digest;
use crate::host::facts::{self, CPU};
use crate::host::settings::Settings;
use crate::host::{self, files, sparse};
use crate::image::BootFiles;
use crate::model::units::DAY;
use crate::model::{Context, Error, Result};
use crate::runtime::directory::{DISK_FILE, MEMORY_FILE, STATE_FILE};
use crate::runtime::vmm::{CaptureFiles, Launch};
use crate::store::MachineSpec;

/// Lists the files as they were written. Its own time is that of the template's last use.
const LISTING_FILE: &str = "seal";
const PARTIAL_PREFIX: &str = "partial-";

/// The place in the cache of one machine's template, which may not have been made yet.
#[derive(Clone)]
pub struct Template {
    /// The directory of all templates.
    root: PathBuf,
    path: PathBuf,
    /// How many templates the cache may hold.
    capacity: usize,
}

impl Template {
    /// `None` if templates are turned off.
    pub fn locate(
        settings: &Settings,
        spec: &MachineSpec,
        candidate: &Candidate,
        boot: &BootFiles,
    ) -> Result<Option<Self>> {
        let capacity = usize::from(settings.config.pool.templates);
        if capacity == 0 {
            return Ok(None);
        }
        // The name covers all that went into the guest, and all that a restore of it needs. The spec
        // already names a binary that the home keeps, and does so alike for every home.
        let installed_vmm = if spec.vmm.is_none() { candidate.stamp() } else { None };
        let boot = [&boot.kernel_elf, &boot.initramfs].map(|blob| blob.file_name());
        let host = (&CPU.model, &CPU.instruction_sets, facts::kernel_release());
        let inputs = serde_json::to_vec(&(env!("CARGO_PKG_VERSION"), spec, installed_vmm, boot, host))?;
        let root = settings.cache.join("templates");
        let path = root.join(format!("{:.24}", Digest::of(&inputs)));
        Ok(Some(Self { root, path, capacity }))
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    pub fn discard(&self) {
        files::discard(&self.path);
    }

    /// Gives a VM's directory a copy of the disk, and links to the memory and the state.
    pub async fn place_in(&self, directory: &Path) -> Result<()> {
        let template = self.path.clone();
        let directory = directory.to_owned();
        host::blocking(move || {
            let recorded = files::open(&template.join(LISTING_FILE))?;
            if std::io::read_to_string(&recorded)? != listing(&template)? {
                return Err(Error::damaged("its files were changed"));
            }
            let _ = recorded.set_modified(SystemTime::now());
            sparse::copy(&template.join(DISK_FILE), &directory.join(DISK_FILE))?;
            files::link(&template.join(MEMORY_FILE), &directory.join(MEMORY_FILE))?;
            files::link(&template.join(STATE_FILE), &directory.join(STATE_FILE))
        })
        .await
    }

    /// Makes the template from a guest that has just booted, and leaves that guest paused.
    pub async fn save(&self, booted: &mut Started, launch: &Launch, limit: Duration) -> Result<()> {
        let staged = launch.capture_files();
        let captured = booted.capture_whole(&staged, limit).await;
        let template = self.clone();
        let disk = launch.directory.join(DISK_FILE);
        host::blocking(move || {
            let saved = captured.and_then(|()| template.publish(&staged, &disk));
            files::discard(&staged.memory);
            files::discard(&staged.state);
            saved
        })
        .await
    }

    /// Copies the files in durably.
    fn publish(&self, staged: &CaptureFiles, disk: &Path) -> Result<()> {
        files::create_private_dir(&self.root)?;
        let partial = tempfile::TempDir::with_prefix_in(PARTIAL_PREFIX, &self.root)
            .context("cannot write to the cache")?;
        for (source, name) in [(&*staged.memory, MEMORY_FILE), (&staged.state, STATE_FILE), (disk, DISK_FILE)]
        {
            sparse::copy(source, &partial.path().join(name))?;
            files::sync(&partial.path().join(name))?;
        }
        std::fs::write(partial.path().join(LISTING_FILE), listing(partial.path())?)?;
        // The rename fails if another VM has just made the same template, which serves as well.
        let _ = std::fs::rename(partial.path(), &self.path);
        self.evict();
        Ok(())
    }

    /// Drops the templates that were used least recently, and those that a crash left unfinished.
    fn evict(&self) {
        let age = |path: &Path| path.metadata().and_then(|file| file.modified()).ok()?.elapsed().ok();
        let (unfinished, mut finished): (Vec<_>, Vec<_>) =
            files::entries(&self.root).into_iter().partition(|(name, _)| name.starts_with(PARTIAL_PREFIX));
        finished.sort_by_cached_key(|(_, path)| age(&path.join(LISTING_FILE)).unwrap_or(DAY));
        let abandoned = unfinished.iter().filter(|(_, path)| age(path) > Some(DAY));
        for (_, path) in finished.iter().skip(self.capacity).chain(abandoned) {
            files::discard(path);
        }
    }
}

fn listing(template: &Path) -> Result<String> {
    let mut listing = String::new();
    for name in [MEMORY_FILE, STATE_FILE, DISK_FILE] {
        let file = template.join(name).metadata()?;
        listing += &format!("{name} {} {}.{}\n", file.len(), file.mtime(), file.mtime_nsec());
    }
    Ok(listing)
}
