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
use crate::store::{Artifacts, MachineSpec, Origin};

const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    pub kind: VmmKind,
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

/// The backends that run a guest with a kernel of its own.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum VmmKind {
    Firecracker,
    Qemu,
}

impl VmmKind {
    pub fn of(backend: Backend) -> Option<Self> {
        [Self::Firecracker, Self::Qemu].into_iter().find(|kind| kind.backend() == backend)
    }

    pub fn backend(self) -> Backend {
        match self {
            Self::Firecracker => Backend::Firecracker,
            Self::Qemu => Backend::Qemu,
        }
    }

    pub fn features(self) -> Features {
        match self {
            Self::Firecracker => firecracker::FEATURES,
            Self::Qemu => qemu::FEATURES,
        }
    }

    /// The binary on `PATH`.
    pub fn installed_binary(self) -> Result<PathBuf> {
        let program = match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu-system-x86_64",
        };
        host::find_program(program).ok_or_else(|| {
            Error::unavailable(format!("{program} is not installed")).hint(match self {
                Self::Firecracker => firecracker::versions::INSTALL_HINT.into(),
                Self::Qemu => install_hint(Package::Qemu),
            })
        })
    }
}

impl Candidate {
    /// The installed VMM, if nothing short of a boot speaks against it.
    pub fn find(kind: VmmKind, accelerator: Accelerator) -> Result<Self> {
        Self { kind, accelerator, binary: kind.installed_binary()? }.checked()
    }

    /// The VMM that a guest was booted on: the home's own copy if it keeps one, or else the installed one.
    pub fn of(kind: VmmKind, spec: &MachineSpec, artifacts: &Artifacts) -> Result<Self> {
        spec.check_supported()?;
        let accelerator = spec.accelerator;
        match spec.vmm_artifact() {
            Some(kept) => Self { kind, accelerator, binary: artifacts.path(kept) }.checked(),
            None => Self::find(kind, accelerator),
        }
    }

    /// For a process that already runs. Nothing is checked, so that its guest stays within reach even
    /// if its binary has been uninstalled.
    pub fn of_running(kind: VmmKind, spec: &MachineSpec, artifacts: &Artifacts) -> Self {
        let accelerator = spec.accelerator;
        let kept = spec.vmm_artifact().map(|kept| artifacts.path(kept));
        let binary = kept.or_else(|| kind.installed_binary().ok()).unwrap_or_default();
        Self { kind, accelerator, binary }
    }

    fn checked(self) -> Result<Self> {
        if self.accelerator == Accelerator::Kvm
            && let Some(obstacle) = facts::kvm_obstacle()
        {
            return Err(obstacle.context(format!("{} needs KVM", self.kind.backend())));
        }
        if self.kind == VmmKind::Firecracker && confine::is_on() {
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
        match self.kind {
            VmmKind::Firecracker => firecracker::versions::check_for_new_machine(&version)?,
            VmmKind::Qemu => qemu::check_version(&version)?,
        }
        PASSED.lock().push(binary);
        Ok(())
    }

    pub fn vmm(&self) -> Box<dyn Vmm> {
        let binary = self.binary.clone();
        match self.kind {
            VmmKind::Firecracker => Box::new(firecracker::Firecracker { binary }),
            VmmKind::Qemu => Box::new(qemu::Qemu { binary, accelerator: self.accelerator }),
        }
    }
}

impl std::fmt::Display for Candidate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.kind.backend(), self.accelerator)
    }
}

/// Explains a failed restore. Another version of a VMM is tried, since most load each other's state,
/// but if it fails then the difference is the likely cause.
pub async fn blame_version(error: Error, candidate: &Candidate, origin: &Origin) -> Error {
    let taken_with = format!("{} {}", candidate.kind.backend(), origin.vmm_version);
    match candidate.version().await {
        Some(installed) if installed != origin.vmm_version => error
            .context(format!("its snapshot was taken with {taken_with}, and {installed} cannot restore it"))
            .hint(format!("install {taken_with}, or torpor reboot to boot its disk without its processes")),
        _ => error.hint("the same again, or torpor verify"),
    }
}
