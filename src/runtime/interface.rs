//! What the fleet needs from a way of running guests.
//!
//! Nothing here assumes a guest kernel or a flat memory file. A capture is a set of named parts, and
//! a runtime chooses which parts it has. Only the writable disk is common to all: it is `DISK_FILE`,
//! which is empty where the other parts hold the guest's files.

use std::path::{Path, PathBuf};
use std::time::Instant;

use async_trait::async_trait;
use tokio::net::UnixStream;

use super::process::Process;
use crate::guest::Guest;
use crate::host::digest::Digest;
use crate::host::sparse::Ranges;
use crate::model::{Error, FullName, Mount, Name, Result};
use crate::store::{Lease, MachineSpec, Origin, Part};

/// Is told, in a short line, what is being done now.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// What a user asks of a new machine. The runtime chooses the rest.
#[derive(Debug, Clone)]
pub struct MachineRequest {
    pub image: BaseImage,
    /// Each mount, with where its contents come from.
    pub mounts: Vec<(Mount, BaseImage)>,
    pub memory_bytes: u64,
    pub cpus: u8,
    pub disk_bytes: u64,
}

#[derive(Debug, Clone)]
pub enum BaseImage {
    /// An image of the library, by the name that it has in a namespace.
    Named { namespace: Name, name: Name },
    /// An image that the home already keeps as an artifact.
    Kept(Digest),
}

#[derive(Debug, Clone, Copy)]
pub struct Capabilities {
    /// A guest stops when the host's disk is full, and so does not see a failed write.
    pub pauses_when_disk_is_full: bool,
}

/// The snapshot that a guest is restored from.
pub struct RestoreSource<'a> {
    pub origin: &'a Origin,
    pub manifest: Digest,
    pub namespace: &'a Name,
    /// The snapshot's warm files, which may not have been unpacked yet.
    pub lease: Lease,
    /// Other sleeping VMs need these files, so the guest gets a copy of the disk.
    pub is_shared: bool,
    /// The directory holds a disk that no snapshot has, so it is not exchanged for a pooled process's.
    pub directory_has_disk: bool,
    /// Somebody waits for the guest, so it may run before its memory is unpacked.
    pub may_page_lazily: bool,
}

/// A machine and the session with its guest. Dropping it ends the process, until `Process::keep`.
pub struct Instance {
    pub machine: Box<dyn Machine>,
    pub guest: Guest,
}

pub struct Restored {
    pub instance: Instance,
    pub stages: Stages,
    /// A line for each warm file that was damaged and has been rebuilt.
    pub warnings: Vec<String>,
}

/// When each stage of a restore ended.
#[derive(Debug, Clone, Copy)]
pub struct Stages {
    pub files_ready: Instant,
    pub spawned: Instant,
    pub loaded: Instant,
    pub answered: Instant,
}

/// One file of a capture, in the machine's directory.
#[derive(Debug, Clone)]
pub struct CapturedPart {
    pub part: Part,
    pub path: PathBuf,
    /// `None` if the file holds the whole part. Otherwise it holds these ranges, which cover all that
    /// has changed since the machine's last capture, or since it was restored.
    pub changes: Option<Ranges>,
}

/// One backend. Every guest that it returns has an agent that answers, and a disk that is durable.
#[async_trait]
pub trait Runtime: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Fetches or builds what a guest needs, keeps the artifacts in the home, and describes the machine.
    async fn prepare(&self, request: &MachineRequest, progress: Progress<'_>) -> Result<MachineSpec>;

    /// Makes `directory` and starts a guest with an empty disk in it.
    async fn create(&self, spec: &MachineSpec, directory: &Path) -> Result<Instance>;

    /// Boots the `DISK_FILE` in `directory`, after growing it if it is smaller than the machine's disk.
    async fn boot(&self, spec: &MachineSpec, directory: &Path) -> Result<Instance>;

    /// Says what this host lacks to restore a snapshot. `image` is the one that the VM was created from,
    /// where a lost base image may be found again.
    fn check_can_restore(&self, origin: &Origin, vm: &FullName, image: &Name) -> Result<()>;

    /// Restores a guest, whose workloads stay frozen. Dropping the future ends its process.
    async fn restore(&self, source: RestoreSource<'_>, directory: &Path) -> Result<Restored>;

    /// Stores whatever would speed up a restore of this new snapshot once it has no warm copy.
    async fn prepare_cold_restore(
        &self,
        _namespace: &Name,
        _manifest: Digest,
        _directory: &Path,
    ) -> Result<()> {
        Ok(())
    }

    /// Takes over a process that an earlier orchestrator left. It is not spoken to until it is needed,
    /// so one that hangs cannot delay a start.
    fn reattach(&self, spec: &MachineSpec, directory: &Path, process: Process) -> Result<Box<dyn Machine>>;
}

/// The process that runs one guest.
#[async_trait]
pub trait Machine: Send + Sync {
    fn process(&self) -> &Process;

    /// What a snapshot of this machine needs from a host.
    fn origin(&self, spec: &MachineSpec) -> Origin;

    /// The warm files that it maps, if any. It holds a lease on them until it is dropped.
    fn mapped(&self) -> Option<Lease>;

    async fn pause(&mut self) -> Result<()>;

    /// Pauses a guest that will be resumed without a capture, and does now whatever `resume` would do first.
    async fn stand_by(&mut self) -> Result<()> {
        self.pause().await
    }

    /// Lets the guest run. It is safe in any state, also after a failed capture.
    async fn resume(&mut self) -> Result<()>;

    /// A new connection to the guest's agent. It waits for as long as the guest takes to listen.
    async fn connect(&mut self) -> Result<UnixStream>;

    /// Whether the channel to the agent must be connected again after a pause or a capture.
    fn pause_disconnects(&self) -> bool;

    /// Waits until the guest no longer reads from the snapshot that it was restored from, because a
    /// capture makes that snapshot garbage.
    async fn wait_until_capturable(&mut self) -> Result<()>;

    /// About how many bytes `capture` would write.
    fn capture_bytes(&self, whole: bool) -> u64;

    /// How much memory the guest has never touched, if it has written enough to gain from zeroing
    /// what it has freed before a capture.
    fn untouched_bytes_if_worth_clearing(&self) -> Option<u64>;

    /// Writes a paused guest into parts, all but its disk. It stays paused. Unless `whole` is set, a
    /// part may hold only changes.
    async fn capture(&mut self, whole: bool) -> Result<Vec<CapturedPart>>;

    /// Whether later captures would be much quicker if the guest moved to a `successor`.
    fn should_move(&self) -> bool {
        false
    }

    /// A new, paused process that has loaded a whole capture of this one.
    async fn successor(&self, _capture: Lease) -> Result<Box<dyn Machine>> {
        Err(Error::failed("this runtime cannot move a guest to a new process"))
    }

    /// Resolves once the guest has stopped because the host's disk is full, and at once for as long as
    /// it stays stopped. `resume` tries the write again. It is safe to cancel.
    async fn stopped_by_full_disk(&mut self) {
        std::future::pending().await
    }
}
