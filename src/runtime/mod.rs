//! Virtual machine monitors behind one trait: starting them, capturing their guests, finding them again.
//!
//! A VMM runs in its VM's directory and opens everything by the fixed relative names below, so a
//! snapshot holds no path and a fork cannot reach its parent's disk.

pub mod confine;
mod firecracker;
mod process;
mod qemu;

use std::path::{Path, PathBuf};

use async_trait::async_trait;
pub use firecracker::jail::FILES as JAIL_FILES;
pub use process::{Process, strays};
use tokio::net::UnixStream;

use crate::host::sparse::Ranges;
use crate::host::{self, facts, files};
use crate::model::{Accelerator, Backend, Error, Result};

/// The read-only base image.
pub const BASE_FILE: &str = "base";
pub const DISK_FILE: &str = "disk";
/// The guest's memory, which the VMM maps privately and never writes.
pub const MEMORY_FILE: &str = "memory";
pub const STATE_FILE: &str = "state";
/// These two are there only while a guest is being booted.
pub const KERNEL_FILE: &str = "kernel";
pub const INITRAMFS_FILE: &str = "initramfs";
/// Where the pager of a lazily restored guest listens.
pub const PAGER_SOCKET: &str = "pager.sock";
pub const CONSOLE_LOG: &str = "console.log";
/// The VMM's own messages. It exists only while a VMM may be running.
pub const VMM_LOG: &str = "vmm.log";

/// `reboot` and `panic` end the VMM, so a guest that dies is seen to.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet loglevel=3 panic=-1 pci=off";

#[derive(Debug, Clone)]
pub struct Launch {
    pub directory: PathBuf,
    pub memory_bytes: u64,
    pub cpus: u8,
    pub start: Start,
    /// The VMM ends with this process, for a guest that no catalog will ever list.
    pub is_throwaway: bool,
}

impl Launch {
    /// Puts all that a load opens within the VMM's reach. `of_restore` is what only this VMM needs.
    fn furnish(&self, of_restore: &[(&str, u32)]) -> Result<()> {
        use confine::{READ, WRITE};
        confine::furnish(&self.directory, &[(BASE_FILE, READ), (DISK_FILE, WRITE)])?;
        let Start::Boot { kernel, initramfs } = &self.start else {
            return confine::furnish(&self.directory, of_restore);
        };
        files::link(kernel, &self.directory.join(KERNEL_FILE))?;
        files::link(initramfs, &self.directory.join(INITRAMFS_FILE))?;
        confine::furnish(&self.directory, &[(KERNEL_FILE, READ), (INITRAMFS_FILE, READ)])
    }

    /// The VMM has them open, or has read them.
    fn drop_boot_files(&self) -> Result<()> {
        [KERNEL_FILE, INITRAMFS_FILE].iter().try_for_each(|name| files::remove(&self.directory.join(name)))
    }
}

/// Whether a Firecracker that this process starts can have its memory paged in on demand.
pub fn can_page() -> bool {
    // In a jail the system call is for root alone, so the device is the only way.
    host::userfault::is_permitted() && (!confine::is_on() || Path::new("/dev/userfaultfd").exists())
}

#[derive(Debug, Clone)]
pub enum Start {
    /// `kernel` is an uncompressed ELF.
    Boot { kernel: PathBuf, initramfs: PathBuf },
    /// From `MEMORY_FILE` and `STATE_FILE`, which need not exist until `load`.
    Restore,
    /// Firecracker only: from `STATE_FILE`, with each page asked for at `PAGER_SOCKET`.
    Paged,
}

#[derive(Debug, Clone)]
pub struct CaptureFiles {
    pub memory: PathBuf,
    pub state: PathBuf,
}

/// What a capture's memory file holds.
#[derive(Debug, Clone, PartialEq)]
pub enum Captured {
    Whole,
    /// At least every page that changed since this machine's last capture, or since it was restored.
    Changes(Ranges),
}

#[async_trait]
pub trait Vmm: Send + Sync {
    /// Starts the process. It is killed when the machine is dropped, until `Process::keep`.
    async fn spawn(&self, launch: &Launch) -> Result<Box<dyn Machine>>;

    /// Takes over a process that an earlier orchestrator left, in whatever state that was.
    async fn adopt(&self, launch: &Launch, process: Process) -> Result<Box<dyn Machine>>;
}

#[async_trait]
pub trait Machine: Send + Sync {
    fn process(&self) -> &Process;

    fn version(&self) -> &str;

    /// Loads the kernel or the snapshot. The guest does not run until `resume`.
    ///
    /// Its directory may have been renamed since it was spawned; `launch` has the present name.
    async fn load(&mut self, launch: &Launch) -> Result<()>;

    async fn pause(&mut self) -> Result<()>;

    /// Lets the guest run. It is safe in any state, also after a failed capture.
    async fn resume(&mut self) -> Result<()>;

    /// A new connection to the guest's agent. It waits for as long as the guest takes to listen.
    async fn connect(&mut self) -> Result<UnixStream>;

    /// Whether a capture cuts the connection to the agent.
    fn capture_disconnects(&self) -> bool;

    /// Whether later captures would be much quicker if the guest moved to a new process that maps this one.
    fn should_remap(&self) -> bool {
        false
    }

    /// About how many bytes `capture` would write.
    fn capture_bytes(&self, whole: bool) -> u64;

    /// Writes a paused guest's machine state and memory. It stays paused.
    async fn capture(&mut self, files: &CaptureFiles, whole: bool) -> Result<Captured>;
}

/// A VMM and a way for it to run guests.
#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    pub backend: Backend,
    pub accelerator: Accelerator,
    pub binary: PathBuf,
}

impl Candidate {
    /// The installed VMM, if nothing short of a boot speaks against it.
    pub fn find(backend: Backend, accelerator: Accelerator) -> Result<Self> {
        let (program, install) = match backend {
            Backend::Firecracker => {
                ("firecracker", "put Firecracker 1.16 on PATH, or set TORPOR_BACKEND=qemu")
            }
            Backend::Qemu => {
                ("qemu-system-x86_64", "sudo apt-get install --no-install-recommends qemu-system-x86")
            }
        };
        let binary = host::find_program(program)
            .ok_or_else(|| Error::unavailable(format!("{program} is not installed")).hint(install))?;
        Self { backend, accelerator, binary }.checked()
    }

    pub fn checked(self) -> Result<Self> {
        if self.backend == Backend::Firecracker && confine::is_on() && facts::kvm_obstacle().is_none() {
            firecracker::jail::jailer()?;
        }
        match (self.accelerator == Accelerator::Kvm).then(facts::kvm_obstacle).flatten() {
            Some(obstacle) => Err(obstacle.context(format!("{} needs KVM", self.backend))),
            None => Ok(self),
        }
    }

    /// As `--version` gives it: three numbers.
    pub async fn version(&self) -> Option<String> {
        let asked = tokio::process::Command::new(&self.binary).arg("--version").kill_on_drop(true).output();
        let output = tokio::time::timeout(std::time::Duration::from_secs(10), asked).await.ok()?.ok()?;
        let text = String::from_utf8_lossy(&output.stdout);
        let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
        words.find(|word| word.starts_with(|c: char| c.is_ascii_digit())).map(String::from)
    }

    pub fn vmm(&self) -> Box<dyn Vmm> {
        match self.backend {
            Backend::Firecracker => Box::new(firecracker::Firecracker { binary: self.binary.clone() }),
            Backend::Qemu => {
                Box::new(qemu::Qemu { binary: self.binary.clone(), accelerator: self.accelerator })
            }
        }
    }
}

impl std::fmt::Display for Candidate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.backend, self.accelerator)
    }
}

/// The last thing that the VMM or its guest said, to explain an exit.
pub fn last_words(directory: &Path) -> Option<String> {
    let console = files::tail(&directory.join(CONSOLE_LOG), 8192);
    let this_run = console.lines().rev().take(40);
    let fatal =
        this_run.filter(|line| line.starts_with("torpor-guest: ") || line.contains("Kernel panic")).last();
    let log = files::tail(&directory.join(VMM_LOG), 4096);
    let line = fatal.or_else(|| log.lines().rfind(|line| !line.trim().is_empty()))?;
    Some(crate::model::text::shorten(line.trim(), 300).into_owned())
}
