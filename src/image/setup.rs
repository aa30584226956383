//! Fills the cache with whatever a guest needs and the cache lacks.

use std::cell::OnceCell;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::boot::apt::{self, Apt};
use super::boot::{initramfs, kernel, modules};
use super::cache::{Blob, Cache, EXPIRING_PREFIX, Writer};
use super::{BootFiles, Progress, builtin};
use crate::host::digest::Digest;
use crate::host::files;
use crate::host::settings::Settings;
use crate::model::{Context, Error, Result};

// These name the cache's records. If how one is made changes, it needs a new name, or caches would keep
// the old one.
const KERNEL: &str = "kernel-3";
const DEFAULT_IMAGE: &str = "default-1";
const LOCAL_FILES: &str = "local-files";

/// Files to use in place of the distribution's packages.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalFiles {
    /// A bzImage or an ELF kernel.
    pub kernel: Option<PathBuf>,
    /// The kernel's directory under `/lib/modules`. A kernel with everything built in needs none.
    pub modules: Option<PathBuf>,
    /// A statically linked BusyBox.
    pub busybox: Option<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Kernel {
    release: String,
    /// The packages that it came from, and their versions.
    packages: Vec<String>,
    elf: Blob,
    bzimage: Blob,
    modules: Blob,
}

/// The record of an initramfs. It names the kernel too, so that a replaced kernel stays while a VMM may
/// be about to read it.
#[derive(Serialize, Deserialize)]
struct Boot {
    kernel: Kernel,
    initramfs: Blob,
}

/// Builds whatever the cache lacks. If it lacks nothing, this reports no progress and costs a few `stat`s.
pub fn setup(settings: &Settings, progress: Progress) -> Result<BootFiles> {
    let cache = Cache::new(settings);
    match cached_boot_files(&cache) {
        Some(files) => Ok(files),
        None => Job::start(&cache, progress)?.finish(),
    }
}

pub fn is_ready(settings: &Settings) -> bool {
    cached_boot_files(&Cache::new(settings)).is_some()
}

/// Like `setup`, but first looks for a newer kernel and BusyBox, or reads the user's own files again.
pub fn refresh(settings: &Settings, progress: Progress) -> Result<BootFiles> {
    let cache = Cache::new(settings);
    let job = Job::start(&cache, progress)?;
    job.make_kernel()?;
    job.make_default_image()?;
    job.finish()
}

/// Like `setup`, but from these files, which the cache remembers. What is not named stays as it was,
/// and naming nothing goes back to the distribution's packages.
pub fn setup_from(settings: &Settings, named: &LocalFiles, progress: Progress) -> Result<BootFiles> {
    if named.modules.is_some() && named.kernel.is_none() {
        return Err(Error::invalid("modules were named without their kernel").hint(apt::WITHOUT_APT));
    }
    let absolute = |path: &Option<PathBuf>| path.as_ref().map(std::path::absolute).transpose();
    let cache = Cache::new(settings);
    let mut job = Job::start(&cache, progress)?;
    let names_nothing = *named == LocalFiles::default();
    if named.kernel.is_some() || names_nothing {
        job.local.kernel = absolute(&named.kernel)?;
        job.local.modules = absolute(&named.modules)?;
        job.make_kernel()?;
        job.writer.record(LOCAL_FILES, &job.local)?;
    }
    if named.busybox.is_some() || names_nothing {
        job.local.busybox = absolute(&named.busybox)?;
        job.make_default_image()?;
        job.writer.record(LOCAL_FILES, &job.local)?;
    }
    job.finish()
}

pub(super) fn default_image(cache: &Cache) -> Option<Blob> {
    cache.record(DEFAULT_IMAGE).filter(|blob| cache.holds(blob))
}

fn cached_kernel(cache: &Cache) -> Option<Kernel> {
    let is_whole =
        |kernel: &Kernel| [kernel.elf, kernel.bzimage, kernel.modules].iter().all(|blob| cache.holds(blob));
    cache.record(KERNEL).filter(is_whole)
}

fn cached_boot_files(cache: &Cache) -> Option<BootFiles> {
    default_image(cache)?;
    let name = boot_record_name(&cached_kernel(cache)?, &initramfs::find_agent().ok()?).ok()?;
    let boot: Boot = cache.record(&name).filter(|boot: &Boot| cache.holds(&boot.initramfs))?;
    cache.note_use(&name);
    Some(boot.files(cache))
}

/// The name of the record for this kernel and agent. The agent is identified by its file's inode and
/// times, because hashing it would slow every `create`.
fn boot_record_name(kernel: &Kernel, agent: &Path) -> Result<String> {
    let file = fs::metadata(agent).with_context(|| format!("cannot examine {}", agent.display()))?;
    let agent = (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    Ok(format!("{EXPIRING_PREFIX}{:.24}", Digest::of(&serde_json::to_vec(&(kernel, agent))?)))
}

impl Boot {
    fn files(self, cache: &Cache) -> BootFiles {
        BootFiles {
            kernel_elf: cache.path(&self.kernel.elf),
            kernel_release: self.kernel.release,
            initramfs: cache.path(&self.initramfs),
        }
    }
}

/// One run of the set-up, which holds the cache's write lock.
struct Job<'a> {
    writer: Writer<'a>,
    local: LocalFiles,
    apt: OnceCell<Result<Apt>>,
    progress: Progress<'a>,
}

impl<'a> Job<'a> {
    fn start(cache: &'a Cache, progress: Progress<'a>) -> Result<Self> {
        let writer = cache.lock(progress)?;
        let local = cache.record(LOCAL_FILES).unwrap_or_default();
        Ok(Self { writer, local, apt: OnceCell::new(), progress })
    }

    fn apt(&self) -> Result<&Apt> {
        let apt = self.apt.get_or_init(|| Apt::update(self.writer.scratch("apt"), self.progress));
        apt.as_ref().map_err(Clone::clone)
    }

    fn finish(self) -> Result<BootFiles> {
        let cache = self.writer.cache;
        let kernel = match cached_kernel(cache) {
            Some(kernel) => kernel,
            None => self.make_kernel()?,
        };
        if default_image(cache).is_none() {
            self.make_default_image()?;
        }
        let files = match cached_boot_files(cache) {
            Some(files) => files,
            None => self.make_initramfs(kernel)?,
        };
        self.writer.sweep();
        Ok(files)
    }

    fn make_kernel(&self) -> Result<Kernel> {
        let kernel = match &self.local.kernel {
            Some(image) => {
                self.store_kernel(image, self.local.modules.as_deref(), Vec::new()).map_err(|error| {
                    error.context(format!("cannot use the kernel {}", image.display())).hint(apt::WITHOUT_APT)
                })
            }
            None => self.download_kernel().context("cannot get a guest kernel"),
        }?;
        self.writer.record(KERNEL, &kernel)?;
        Ok(kernel)
    }

    fn download_kernel(&self) -> Result<Kernel> {
        let packages = self.apt()?.kernel_packages()?;
        let versions: Vec<String> =
            packages.iter().map(|package| format!("{} {}", package.name, package.version)).collect();
        if let Some(kernel) = cached_kernel(self.writer.cache)
            && kernel.packages == versions
        {
            (self.progress)(&format!("kernel {} is the newest", kernel.release));
            return Ok(kernel);
        }
        let root = self.writer.scratch("kernel");
        for package in &packages {
            self.apt()?.unpack(package, &root, self.progress)?;
        }
        let mut releases = ["usr/lib/modules", "lib/modules"]
            .into_iter()
            .flat_map(|directory| files::entries(&root.join(directory)));
        let found = releases.find_map(|(release, modules)| {
            let candidates = [root.join(format!("boot/vmlinuz-{release}")), modules.join("vmlinuz")];
            Some((candidates.into_iter().find(|path| path.is_file())?, modules))
        });
        let (image, modules) = found
            .ok_or_else(|| Error::failed("the distribution's packages hold none").hint(apt::WITHOUT_APT))?;
        self.store_kernel(&image, Some(&modules), versions)
    }

    fn store_kernel(&self, image: &Path, directory: Option<&Path>, packages: Vec<String>) -> Result<Kernel> {
        (self.progress)("unpacking the kernel");
        let image = files::read_limited(image, kernel::MAX_BYTES)?;
        let kernel::Kernel { elf, release } = kernel::unpack(&image)?;
        // The user may name `/lib/modules` or the release's directory in it, and need not name the host's
        // own.
        let release_directory = directory.unwrap_or(Path::new("/lib/modules")).join(&release);
        let modules = modules::pack(
            if release_directory.is_dir() { Some(&release_directory) } else { directory },
            &release,
        )?;
        Ok(Kernel {
            release,
            packages,
            elf: self.writer.add(&elf)?,
            bzimage: self.writer.add(&image)?,
            modules: self.writer.add(&modules)?,
        })
    }

    fn make_default_image(&self) -> Result<()> {
        let busybox = match &self.local.busybox {
            Some(path) => path.clone(),
            None => self.download_busybox().context("cannot get BusyBox")?,
        };
        (self.progress)("building the default image");
        let image = self.writer.scratch("default");
        builtin::build(&busybox, &image).context("cannot build the default image")?;
        self.writer.record(DEFAULT_IMAGE, &self.writer.add_file(&image)?)
    }

    fn download_busybox(&self) -> Result<PathBuf> {
        let root = self.writer.scratch("busybox");
        self.apt()?.unpack(&self.apt()?.package(apt::BUSYBOX)?, &root, self.progress)?;
        let found =
            [root.join("usr/bin/busybox"), root.join("bin/busybox")].into_iter().find(|path| path.is_file());
        found.ok_or_else(|| Error::failed("the distribution's package holds none").hint(apt::WITHOUT_APT))
    }

    fn make_initramfs(&self, kernel: Kernel) -> Result<BootFiles> {
        let agent = initramfs::find_agent()?;
        let name = boot_record_name(&kernel, &agent)?;
        let agent = initramfs::read_agent(&agent)?;
        (self.progress)("building the initramfs");
        let modules = files::read_limited(&self.writer.cache.path(&kernel.modules), kernel.modules.bytes)?;
        let boot = Boot { kernel, initramfs: self.writer.add(&initramfs::build(&agent, modules))? };
        self.writer.record(&name, &boot)?;
        Ok(boot.files(self.writer.cache))
    }
}
