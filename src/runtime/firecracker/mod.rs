//! Firecracker, the production VMM.

mod api;
pub mod jail;
pub mod versions;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use api::{Api, Drive, MemoryBackend, SnapshotLoad};
use async_trait::async_trait;
use firecracker_rs_sdk::models::instance_info::State;
use firecracker_rs_sdk::models::{
    ActionType, BootSource, InstanceActionInfo, InstanceInfo, MachineConfiguration, SnapshotCreateParams,
    SnapshotType, VM_STATE_PAUSED, VM_STATE_RESUMED, Vsock,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use self::jail::Jail;
use super::confine;
use super::directory::{
    BASE_FILE, DISK_FILE, INITRAMFS_FILE, KERNEL_FILE, MEMORY_FILE, PAGER_SOCKET, STATE_FILE, VMM_LOG,
    mount_files,
};
use super::process::{self, Process};
use super::vmm::{CaptureFiles, Captured, Controller, Features, KERNEL_ARGUMENTS, Launch, Start, Vmm};
use crate::guest::VSOCK_PORT;
use crate::host::{self, files, socket, sparse};
use crate::model::units::MIB;
use crate::model::{Context, Error, Result};

const API_SOCKET: &str = "api.sock";
const VSOCK_SOCKET: &str = "vsock.sock";

pub const FEATURES: Features = Features {
    can_page: true,
    pause_disconnects: true,
    pauses_when_disk_is_full: false,
    needs_same_binary: true,
};

pub struct Firecracker {
    pub binary: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    NotStarted,
    Running,
    /// Resuming now would break vsock: the device waits for the guest to acknowledge a reset, which
    /// only the saving of a snapshot sends.
    PausedUnsaved,
    PausedSaved,
}

struct FirecrackerController {
    launch: Launch,
    process: Process,
    api: Api,
    version: String,
    phase: Phase,
    /// Until the first capture: what the dirty pages are changes to.
    beginning: Option<Beginning>,
    /// Dropped after the process, whose control group it removes.
    jail: Option<Jail>,
}

enum Beginning {
    Zeros,
    Mapped(File),
}

#[async_trait]
impl Vmm for Firecracker {
    async fn spawn(&self, launch: &Launch) -> Result<Box<dyn Controller>> {
        for stale in [API_SOCKET, VSOCK_SOCKET] {
            files::remove(&launch.directory.join(stale))?;
        }
        let (jail, mut command) = if confine::is_on() {
            let binary = self.binary.clone();
            let launch = launch.clone();
            let (jail, command) = host::blocking(move || Jail::prepare(&binary, &launch)).await?;
            (Some(jail), command)
        } else {
            let mut command = Command::new(&self.binary);
            command.args(["--id", process::MARK]);
            (None, command)
        };
        command.args(["--api-sock", API_SOCKET, "--log-path", VMM_LOG, "--level", "Error"]);
        let process = Process::spawn(command, &launch.directory, launch.lifetime, String::new(), &[])?;
        // It cannot be handed a socket, and does not say when it has made its own.
        while socket::connect(&launch.directory.join(API_SOCKET)).await.is_err() {
            if process.has_exited() {
                return Err(Error::failed(format!("Firecracker {}", process.exited().await)));
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        if let Some(jail) = &jail {
            jail.lock(&launch.directory)?;
        }
        FirecrackerController::attach(launch, process, jail).await
    }

    async fn attach(&self, launch: &Launch, process: Process) -> Result<Box<dyn Controller>> {
        FirecrackerController::attach(launch, process, None).await
    }
}

#[async_trait]
impl Controller for FirecrackerController {
    fn process(&self) -> &Process {
        &self.process
    }

    fn version(&self) -> &str {
        &self.version
    }

    async fn load(&mut self, launch: &Launch) -> Result<()> {
        if !matches!(launch.start, Start::Boot { .. }) {
            return self.load_snapshot(launch, Phase::PausedSaved).await;
        }
        self.launch = launch.clone();
        launch.expose_files(&[])?;
        let boot = BootSource {
            kernel_image_path: KERNEL_FILE.into(),
            initrd_path: Some(INITRAMFS_FILE.into()),
            boot_args: Some(format!(
                "{KERNEL_ARGUMENTS} reboot=k i8042.noaux i8042.nomux i8042.dumbkbd torpor.channel=vsock"
            )),
        };
        self.api.put("/boot-source", &boot).await?;
        launch.drop_boot_files()?;
        let machine = MachineConfiguration {
            mem_size_mib: (self.launch.shape.memory_bytes / MIB) as isize,
            vcpu_count: self.launch.shape.cpus.into(),
            track_dirty_pages: Some(true),
            cpu_template: None,
            smt: None,
            huge_pages: None,
        };
        self.api.put("/machine-config", &machine).await?;
        let mounts = mount_files(launch.shape.mounts);
        for name in [BASE_FILE, DISK_FILE].into_iter().chain(mounts.iter().map(String::as_str)) {
            let drive = Drive {
                drive_id: name,
                path_on_host: name,
                is_root_device: false,
                is_read_only: name != DISK_FILE,
                cache_type: "Writeback",
            };
            self.api.put(&format!("/drives/{name}"), &drive).await?;
        }
        self.beginning = Some(Beginning::Zeros);
        self.api
            .put("/vsock", &Vsock { guest_cid: 3, uds_path: VSOCK_SOCKET.into(), vsock_id: None })
            .await?;
        self.close_jail()
    }

    async fn load_and_run(&mut self, launch: &Launch) -> Result<()> {
        // A jail is closed between the load and the guest's first instruction.
        if self.jail.is_none() && !matches!(launch.start, Start::Boot { .. }) {
            return self.load_snapshot(launch, Phase::Running).await;
        }
        self.load(launch).await?;
        self.resume().await
    }

    async fn pause(&mut self) -> Result<()> {
        self.phase = Phase::PausedUnsaved;
        self.api.patch("/vm", &VM_STATE_PAUSED).await
    }

    async fn prepare_resume(&mut self) {
        if self.phase == Phase::PausedUnsaved {
            // A snapshot to a path that cannot exist sends the reset, and fails before it writes anything.
            let nowhere = CaptureFiles { memory: "/dev/null/memory".into(), state: "/dev/null/state".into() };
            let _ = self.save(&nowhere, SnapshotType::Diff).await;
            self.phase = Phase::PausedSaved;
        }
    }

    async fn resume(&mut self) -> Result<()> {
        self.prepare_resume().await;
        match self.phase {
            Phase::Running => return Ok(()),
            Phase::NotStarted => {
                self.api
                    .put("/actions", &InstanceActionInfo { action_type: ActionType::InstanceStart })
                    .await?
            }
            Phase::PausedSaved | Phase::PausedUnsaved => self.api.patch("/vm", &VM_STATE_RESUMED).await?,
        }
        self.phase = Phase::Running;
        Ok(())
    }

    async fn connect(&mut self) -> Result<UnixStream> {
        // Firecracker hangs up until the agent listens, and there is no event to wait for.
        let mut pause = Duration::from_millis(1);
        loop {
            let mut stream = socket::connect_when_accepted(&self.launch.directory.join(VSOCK_SOCKET)).await?;
            if let Ok(Ok(true)) =
                tokio::time::timeout(Duration::from_secs(3), request_port(&mut stream)).await
            {
                return Ok(stream);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(20));
        }
    }

    fn capture_bytes(&self, whole: bool) -> u64 {
        let unchanged = match &self.beginning {
            None if whole => self.launch.shape.memory_bytes,
            Some(Beginning::Mapped(file)) if whole => file.metadata().map_or(0, |file| file.blocks() * 512),
            _ => 0,
        };
        (unchanged + self.process.private_bytes()).min(self.launch.shape.memory_bytes)
    }

    async fn capture(&mut self, to: &CaptureFiles, whole: bool) -> Result<Captured> {
        // In a diff a hole means unchanged and written zeros mean zero, so the filesystem must keep them apart.
        static HOLES_ARE_EXACT: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        let holes_are_exact =
            || *HOLES_ARE_EXACT.get_or_init(|| sparse::has_exact_holes(&self.launch.directory));
        let beginning = self.beginning.take();
        // A full snapshot writes every page, touched or not, so a diff is completed wherever it can be.
        let is_diff = match beginning {
            _ if versions::corrupts_diffs(&self.version, self.launch.shape.memory_bytes) => false,
            Some(Beginning::Zeros) => true,
            None if whole => false,
            _ => holes_are_exact(),
        };
        // Firecracker would merge into a file that holds anything.
        [&to.memory, &to.state].into_iter().try_for_each(|file| confine::create_output(file))?;
        self.save(to, if is_diff { SnapshotType::Diff } else { SnapshotType::Full }).await?;
        self.phase = Phase::PausedSaved;
        [&to.memory, &to.state].into_iter().try_for_each(|file| confine::take_output(file))?;
        if !is_diff || matches!(beginning, Some(Beginning::Zeros)) {
            return Ok(Captured::Whole);
        }
        let memory = File::options().read(true).write(true).open(&to.memory)?;
        host::blocking(move || {
            let changed = sparse::data_ranges(&memory)?;
            let mapped = match beginning {
                Some(Beginning::Mapped(mapped)) if whole => mapped,
                _ => return Ok(Captured::Changes(changed)),
            };
            let unchanged = sparse::without(&sparse::data_ranges(&mapped)?, &changed);
            sparse::copy_into_holes(&mapped, 0, &memory, &unchanged)
                .context("cannot copy the guest's memory")?;
            Ok(Captured::Whole)
        })
        .await
    }
}

impl FirecrackerController {
    async fn attach(launch: &Launch, process: Process, jail: Option<Jail>) -> Result<Box<dyn Controller>> {
        let api = Api::new(&launch.directory.join(API_SOCKET))?;
        let info: InstanceInfo = api.get("/").await?;
        let phase = match info.state {
            State::NotStarted => Phase::NotStarted,
            State::Running => Phase::Running,
            State::Paused => Phase::PausedUnsaved,
        };
        Ok(Box::new(Self {
            launch: launch.clone(),
            process,
            api,
            version: info.vmm_version,
            phase,
            beginning: None,
            jail,
        }))
    }

    /// Leaves the guest running or paused, as `phase` says.
    async fn load_snapshot(&mut self, launch: &Launch, phase: Phase) -> Result<()> {
        self.launch = launch.clone();
        let is_paged = matches!(launch.start, Start::Paged);
        let memory = if is_paged { (PAGER_SOCKET, confine::WRITE) } else { (MEMORY_FILE, confine::READ) };
        launch.expose_files(&[memory, (STATE_FILE, confine::READ)])?;
        versions::check_can_restore(&self.version).map_err(|error| {
            error.hint("install a later one, then torpor reboot to boot the VM's disk on it")
        })?;
        let mem_backend = if is_paged {
            MemoryBackend { backend_type: "Uffd", backend_path: PAGER_SOCKET }
        } else {
            self.beginning = Some(Beginning::Mapped(files::open(&launch.directory.join(MEMORY_FILE))?));
            MemoryBackend { backend_type: "File", backend_path: MEMORY_FILE }
        };
        let load = SnapshotLoad {
            snapshot_path: STATE_FILE,
            mem_backend,
            track_dirty_pages: true,
            resume_vm: phase == Phase::Running,
        };
        self.api.put("/snapshot/load", &load).await?;
        self.phase = phase;
        self.close_jail()
    }

    fn close_jail(&self) -> Result<()> {
        if self.jail.is_some() {
            jail::close_directory(&self.launch.directory)?;
        }
        Ok(())
    }

    async fn save(&self, to: &CaptureFiles, kind: SnapshotType) -> Result<()> {
        // Relative where possible: JSON cannot carry every path that a home may have.
        let relative = |path: &PathBuf| path.strip_prefix(&self.launch.directory).unwrap_or(path).to_owned();
        let request = SnapshotCreateParams {
            mem_file_path: relative(&to.memory),
            snapshot_path: relative(&to.state),
            snapshot_type: Some(kind),
            version: None,
        };
        self.api.put("/snapshot/create", &request).await
    }
}

/// Reads the reply a byte at a time, so that none of what follows it is eaten.
async fn request_port(stream: &mut UnixStream) -> std::io::Result<bool> {
    stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
    let mut reply = Vec::new();
    while reply.len() < 32 && !reply.ends_with(b"\n") {
        reply.push(stream.read_u8().await?);
    }
    Ok(reply.starts_with(b"OK "))
}
