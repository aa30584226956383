//! What Firecracker and QEMU each provide, so that `microvm` can treat them alike.

use std::path::PathBuf;

use async_trait::async_trait;
use tokio::net::UnixStream;

use super::confine::{self, READ, WRITE};
use super::directory::{BASE_FILE, DISK_FILE, INITRAMFS_FILE, KERNEL_FILE, mount_files};
use super::process::{Lifetime, Process};
use crate::host::files;
use crate::host::sparse::Ranges;
use crate::model::Result;
use crate::store::MachineSpec;

/// `reboot` and `panic` end the VMM, so a guest that dies is seen to.
pub const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet loglevel=3 panic=-1 pci=off";

/// All that a VMM must know of a machine when its process starts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Shape {
    pub memory_bytes: u64,
    pub cpus: u8,
    /// How many images it mounts.
    pub mounts: usize,
    /// The version of its `MachineSpec`.
    pub version: u32,
}

impl Shape {
    pub fn of(spec: &MachineSpec) -> Self {
        Self {
            memory_bytes: spec.memory_bytes,
            cpus: spec.cpus,
            mounts: spec.mounts.len(),
            version: spec.version,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Launch {
    pub directory: PathBuf,
    pub shape: Shape,
    pub start: Start,
    pub lifetime: Lifetime,
}

impl Launch {
    /// Puts all that a load opens within the VMM's reach. `for_restore` is what only this VMM needs.
    pub fn expose_files(&self, for_restore: &[(&str, u32)]) -> Result<()> {
        confine::expose(&self.directory, &[(BASE_FILE, READ), (DISK_FILE, WRITE)])?;
        for name in mount_files(self.shape.mounts) {
            confine::expose(&self.directory, &[(&name, READ)])?;
        }
        let Start::Boot { kernel, initramfs } = &self.start else {
            return confine::expose(&self.directory, for_restore);
        };
        files::link(kernel, &self.directory.join(KERNEL_FILE))?;
        files::link(initramfs, &self.directory.join(INITRAMFS_FILE))?;
        confine::expose(&self.directory, &[(KERNEL_FILE, READ), (INITRAMFS_FILE, READ)])
    }

    /// Call it once the VMM has opened or read the kernel and the initramfs.
    pub fn drop_boot_files(&self) -> Result<()> {
        [KERNEL_FILE, INITRAMFS_FILE].iter().try_for_each(|name| files::remove(&self.directory.join(name)))
    }

    pub fn capture_files(&self) -> CaptureFiles {
        CaptureFiles {
            memory: self.directory.join("captured.memory"),
            state: self.directory.join("captured.state"),
        }
    }
}

#[derive(Debug, Clone)]
pub enum Start {
    /// `kernel` is an uncompressed ELF.
    Boot { kernel: PathBuf, initramfs: PathBuf },
    /// From `MEMORY_FILE` and `STATE_FILE`, which need not exist until `load`.
    Restore,
    /// From `STATE_FILE`, with each page asked for at `PAGER_SOCKET`. It needs `Features::can_page`.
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

/// The ways in which one VMM differs from another.
#[derive(Debug, Clone, Copy)]
pub struct Features {
    /// It can run a guest whose memory a pager fills in on demand.
    pub can_page: bool,
    /// A pause or a capture cuts the connection to the agent.
    pub pause_disconnects: bool,
    pub pauses_when_disk_is_full: bool,
    /// Its snapshot format changes with most releases, so the home keeps the binary that a guest booted on.
    pub needs_same_binary: bool,
}

#[async_trait]
pub trait Vmm: Send + Sync {
    /// Starts the process. It is killed when the controller is dropped, until `Process::keep`.
    async fn spawn(&self, launch: &Launch) -> Result<Box<dyn Controller>>;

    /// Connects to a process that an earlier orchestrator left, in whatever state that was.
    async fn attach(&self, launch: &Launch, process: Process) -> Result<Box<dyn Controller>>;
}

/// The control connection to one VMM process.
#[async_trait]
pub trait Controller: Send + Sync {
    fn process(&self) -> &Process;

    fn version(&self) -> &str;

    /// Loads the kernel or the snapshot. The guest does not run until `resume`.
    ///
    /// Its directory may have been renamed since it was spawned; `launch` has the present name.
    async fn load(&mut self, launch: &Launch) -> Result<()>;

    /// Does what `load` and `resume` do, in fewer requests where the VMM can.
    async fn load_and_run(&mut self, launch: &Launch) -> Result<()> {
        self.load(launch).await?;
        self.resume().await
    }

    async fn pause(&mut self) -> Result<()>;

    /// Does ahead of time what `resume` must do for a guest that was paused and not captured.
    async fn prepare_resume(&mut self) {}

    /// Lets the guest run. It is safe in any state, also after a failed capture.
    async fn resume(&mut self) -> Result<()>;

    /// A new connection to the guest's agent. It waits for as long as the guest takes to listen.
    async fn connect(&mut self) -> Result<UnixStream>;

    /// Whether later captures would be much quicker if the guest moved to a new process that maps this one.
    fn should_move(&self) -> bool {
        false
    }

    /// About how many bytes `capture` would write.
    fn capture_bytes(&self, whole: bool) -> u64;

    /// Writes a paused guest's machine state and memory. It stays paused.
    async fn capture(&mut self, files: &CaptureFiles, whole: bool) -> Result<Captured>;

    /// Returns once the guest has stopped because the host's disk is full. It is safe to cancel.
    async fn stopped_by_full_disk(&mut self) -> Result<()> {
        std::future::pending().await
    }
}
