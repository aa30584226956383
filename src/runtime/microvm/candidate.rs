//! A VMM's binary, together with a way for it to run guests.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;

use crate::host::packages::{Package, install_hint};
use crate::host::{self, facts};
use crate::model::{Accelerator, Backend, Error, Result};
use crate::runtime::vmm::{Features, Vmm};
use crate::runtime::{confine, firecracker, qemu};
use crate::store::{Artifacts, MachineSpec};

const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    pub backend: Backend,
    pub accelerator: Accelerator,
    pub binary: PathBuf,
}

/// Tells a binary from the one that replaces it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize)]
pub struct BinaryStamp {
    inode: u64,
    length: u64,
    modified: i64,
}

pub fn features(backend: Backend) -> Features {
    match backend {
        Backend::Firecracker => firecracker::FEATURES,
        Backend::Qemu => qemu::FEATURES,
    }
}

/// The binary on `PATH`.
pub fn installed_binary(backend: Backend) -> Result<PathBuf> {
    let program = match backend {
        Backend::Firecracker => "firecracker",
        Backend::Qemu => "qemu-system-x86_64",
    };
    host::find_program(program).ok_or_else(|| {
        Error::unavailable(format!("{program} is not installed")).hint(match backend {
            Backend::Firecracker => firecracker::versions::INSTALL_HINT.into(),
            Backend::Qemu => install_hint(Package::Qemu),
        })
    })
}

impl Candidate {
    /// The installed VMM, if nothing short of a boot speaks against it.
    pub fn find(backend: Backend, accelerator: Accelerator) -> Result<Self> {
        Self { backend, accelerator, binary: installed_binary(backend)? }.checked()
    }

    /// The VMM that a guest was booted on: the home's own copy if it keeps one, or else the installed one.
    pub fn of(spec: &MachineSpec, artifacts: &Artifacts) -> Result<Self> {
        spec.check_supported()?;
        let MachineSpec { backend, accelerator, .. } = *spec;
        match spec.vmm_artifact() {
            Some(kept) => Self { backend, accelerator, binary: artifacts.path(kept) }.checked(),
            None => Self::find(backend, accelerator),
        }
    }

    /// For a process that already runs. Nothing is checked, so that its guest stays within reach even
    /// if its binary has been uninstalled.
    pub fn of_running(spec: &MachineSpec, artifacts: &Artifacts) -> Self {
        let MachineSpec { backend, accelerator, .. } = *spec;
        let kept = spec.vmm_artifact().map(|kept| artifacts.path(kept));
        let binary = kept.or_else(|| installed_binary(backend).ok()).unwrap_or_default();
        Self { backend, accelerator, binary }
    }

    fn checked(self) -> Result<Self> {
        if self.accelerator == Accelerator::Kvm
            && let Some(obstacle) = facts::kvm_obstacle()
        {
            return Err(obstacle.context(format!("{} needs KVM", self.backend)));
        }
        if self.backend == Backend::Firecracker && confine::is_on() {
            firecracker::jail::check_host()?;
        }
        Ok(self)
    }

    pub fn stamp(&self) -> Option<BinaryStamp> {
        let file = self.binary.metadata().ok()?;
        Some(BinaryStamp { inode: file.ino(), length: file.len(), modified: file.mtime() })
    }

    /// As `--version` gives it: three numbers.
    pub async fn version(&self) -> Option<String> {
        let asked = tokio::process::Command::new(&self.binary).arg("--version").kill_on_drop(true).output();
        let output = tokio::time::timeout(VERSION_TIMEOUT, asked).await.ok()?.ok()?;
        let text = String::from_utf8_lossy(&output.stdout);
        let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
        words.find(|word| word.starts_with(|first: char| first.is_ascii_digit())).map(String::from)
    }

    /// Refuses a version that no new VM should be booted on. A binary that passes is not asked again.
    pub async fn check_version(&self) -> Result<()> {
        static PASSED: Mutex<Vec<(PathBuf, Option<BinaryStamp>)>> = Mutex::new(Vec::new());
        let binary = (self.binary.clone(), self.stamp());
        if PASSED.lock().contains(&binary) {
            return Ok(());
        }
        // One that does not say is left to the boot, which explains a failure better.
        let Some(version) = self.version().await else { return Ok(()) };
        match self.backend {
            Backend::Firecracker => firecracker::versions::check_for_new_machine(&version)?,
            Backend::Qemu => qemu::check_version(&version)?,
        }
        PASSED.lock().push(binary);
        Ok(())
    }

    pub fn vmm(&self) -> Box<dyn Vmm> {
        let binary = self.binary.clone();
        match self.backend {
            Backend::Firecracker => Box::new(firecracker::Firecracker { binary }),
            Backend::Qemu => Box::new(qemu::Qemu { binary, accelerator: self.accelerator }),
        }
    }
}

impl std::fmt::Display for Candidate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.backend, self.accelerator)
    }
}
