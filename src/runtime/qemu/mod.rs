//! QEMU's `microvm`, with KVM or with emulation.

mod arguments;
mod memory;
mod qmp;

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use memory::GuestMemory;
use qmp::Qmp;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::confine;
use super::directory::{MEMORY_FILE, STATE_FILE};
use super::process::Process;
use super::version::Version;
use super::vmm::{CaptureFiles, Captured, Controller, Features, Launch, Start, Vmm};
use crate::host::failpoint::failpoint;
use crate::host::socket::{self, ShortPath};
use crate::host::sparse::{self, Ranges};
use crate::host::{self, files};
use crate::model::units::MIB;
use crate::model::{Accelerator, Context, Error, Result};

/// Every capture copies all that the guest wrote since its process started. Past this much private
/// memory, a move to a new process costs less than one more such copy.
const MOVE_BYTES: u64 = 384 * MIB;
const LARGEST_STATE: u64 = 64 * MIB;

pub const FEATURES: Features = Features {
    can_page: false,
    pause_disconnects: false,
    pauses_when_disk_is_full: true,
    needs_same_binary: false,
};

/// Refuses a QEMU that is too old. Before 7.1 it cannot be given its disks after it has started.
pub fn check_version(version: &str) -> Result<()> {
    if Version::parse(version).is_some_and(|version| version < Version(7, 1, 0)) {
        let message = format!("QEMU {version} is too old: Torpor needs 7.1 or later");
        return Err(Error::unavailable(message).hint("put a newer qemu-system-x86_64 on PATH"));
    }
    Ok(())
}

pub struct Qemu {
    pub binary: PathBuf,
    pub accelerator: Accelerator,
}

struct QemuController {
    launch: Launch,
    process: Process,
    qmp: Qmp,
    /// Made before the state is loaded: connecting later wedges a port that was saved backed up.
    first_connection: Option<UnixStream>,
    /// Until the load: the way by which QEMU takes the machine state.
    state_channel: Option<StateChannel>,
}

/// A socket pair, because QEMU 11 no longer reads a migration from a file's descriptor.
struct StateChannel {
    writer: UnixStream,
    /// The number under which QEMU has the other end open.
    their_fd: RawFd,
}

fn socket_path(launch: &Launch, tag: &str, role: &str) -> PathBuf {
    launch.directory.join(format!("{role}-{tag}.sock"))
}

impl Qemu {
    async fn start(&self, launch: &Launch, overrides_queue_size: bool) -> Result<QemuController> {
        // QEMU inherits sockets that already listen, so nothing has to poll for them.
        let tag = format!("{:08x}", u32::from_le_bytes(host::random()));
        let listen = |role: &str| -> Result<UnixListener> {
            UnixListener::bind(ShortPath::new(&socket_path(launch, &tag, role))?.path())
                .context("cannot make QEMU's sockets")
        };
        let control = listen("control")?;
        let agent = listen("agent")?;
        let first_connection = socket::connect(&socket_path(launch, &tag, "agent")).await?;
        let (stream, theirs) = UnixStream::pair().context("cannot make QEMU's sockets")?;
        let (writer, state) = UnixStream::pair().context("cannot make QEMU's sockets")?;
        let state_channel = StateChannel { writer, their_fd: state.as_raw_fd() };

        let mut command = arguments::command(
            &self.binary,
            self.accelerator,
            launch,
            [theirs.as_raw_fd(), control.as_raw_fd(), agent.as_raw_fd()],
        );
        if overrides_queue_size {
            command.args(arguments::QUEUE_OVERRIDE);
        }
        if confine::is_on() {
            confine::drop_root(&mut command, self.accelerator == Accelerator::Kvm)?;
        }
        let process = Process::spawn(
            command,
            &launch.directory,
            launch.lifetime,
            tag,
            &[theirs.as_fd(), control.as_fd(), agent.as_fd(), state.as_fd()],
        )?;
        drop((theirs, control, agent, state));
        let qmp = Qmp::new(stream).await?;
        check_version(&qmp.version)?;
        Ok(QemuController {
            qmp,
            launch: launch.clone(),
            process,
            first_connection: Some(first_connection),
            state_channel: Some(state_channel),
        })
    }
}

#[async_trait]
impl Vmm for Qemu {
    async fn spawn(&self, launch: &Launch) -> Result<Box<dyn Controller>> {
        // The command line depends on the version, which only a running QEMU gives cheaply. So the last
        // answer is assumed, and a wrong guess costs one more start.
        static NEEDED_LAST_TIME: AtomicBool = AtomicBool::new(false);
        let guess = NEEDED_LAST_TIME.load(Ordering::Relaxed);
        let controller = self.start(launch, guess).await?;
        let needed = arguments::needs_queue_override(&controller.qmp.version);
        if needed == guess {
            return Ok(Box::new(controller));
        }
        NEEDED_LAST_TIME.store(needed, Ordering::Relaxed);
        controller.process.kill().await;
        for role in ["control", "agent"] {
            files::remove(&socket_path(launch, &controller.process.identity().tag, role))?;
        }
        Ok(Box::new(self.start(launch, needed).await?))
    }

    async fn attach(&self, launch: &Launch, process: Process) -> Result<Box<dyn Controller>> {
        let qmp = Qmp::new(
            socket::connect_when_accepted(&socket_path(launch, &process.identity().tag, "control")).await?,
        )
        .await?;
        Ok(Box::new(QemuController {
            launch: launch.clone(),
            process,
            qmp,
            first_connection: None,
            state_channel: None,
        }))
    }
}

#[async_trait]
impl Controller for QemuController {
    fn process(&self) -> &Process {
        &self.process
    }

    fn version(&self) -> &str {
        &self.qmp.version
    }

    async fn load(&mut self, launch: &Launch) -> Result<()> {
        self.launch = launch.clone();
        let is_boot = matches!(launch.start, Start::Boot { .. });
        if is_boot {
            files::create(&launch.directory.join(MEMORY_FILE))?.set_len(launch.shape.memory_bytes)?;
        } else if files::open(&launch.directory.join(MEMORY_FILE))?.metadata()?.len()
            != launch.shape.memory_bytes
        {
            // QEMU would make up a missing file from zeros.
            return Err(Error::damaged("the guest's memory file has the wrong length"));
        }
        launch.expose_files(&[])?;
        // It opens the file for writing, although it maps it privately.
        confine::expose(&launch.directory, &[(MEMORY_FILE, confine::WRITE)])?;
        for (command, arguments) in arguments::completion(launch) {
            self.qmp.execute(command, arguments).await?;
        }
        let channel =
            self.state_channel.take().ok_or_else(|| Error::failed("this QEMU has already been loaded"))?;
        if is_boot {
            return launch.drop_boot_files();
        }
        let state = files::read_limited(&launch.directory.join(STATE_FILE), LARGEST_STATE)?;
        self.load_state(channel, &state).await
    }

    async fn pause(&mut self) -> Result<()> {
        self.qmp.execute("stop", json!({})).await.map(drop)
    }

    async fn resume(&mut self) -> Result<()> {
        self.qmp.execute("cont", json!({})).await.map(drop)
    }

    async fn connect(&mut self) -> Result<UnixStream> {
        match self.first_connection.take() {
            Some(stream) => Ok(stream),
            None => {
                socket::connect_when_accepted(&socket_path(
                    &self.launch,
                    &self.process.identity().tag,
                    "agent",
                ))
                .await
            }
        }
    }

    fn should_move(&self) -> bool {
        let private = self.process.private_bytes();
        private >= MOVE_BYTES && private >= self.backing_bytes() / 2
    }

    fn capture_bytes(&self, whole: bool) -> u64 {
        (self.process.private_bytes() + if whole { self.backing_bytes() } else { 0 })
            .min(self.launch.shape.memory_bytes)
    }

    async fn capture(&mut self, to: &CaptureFiles, whole: bool) -> Result<Captured> {
        // Despite its name this needs no Xen: it is the one command that saves the devices without the memory.
        let state = self.launch.directory.join("captured-state");
        confine::create_output(&state)?;
        self.qmp
            .execute("xen-save-devices-state", json!({ "filename": "captured-state", "live": false }))
            .await?;
        confine::take_output(&state)?;
        files::rename(&state, &to.state)?;

        let pid = self.process.pid();
        let length = self.launch.shape.memory_bytes;
        let target = Arc::new(files::create(&to.memory)?);
        let file = target.clone();
        let (changed, copied, whole) = host::blocking(move || {
            file.set_len(length)?;
            let memory = GuestMemory::find(pid, length)?;
            let changed = memory.changed()?;
            // After a boot the mapped file is all holes, so the changes are everything.
            let whole = whole || memory.backing.metadata().is_ok_and(|backing| backing.blocks() == 0);
            if whole {
                let unchanged = sparse::without(&sparse::data_ranges(&memory.backing)?, &changed);
                sparse::copy_into_holes(&memory.backing, 0, &file, &unchanged)
                    .context("cannot copy the guest's memory")?;
            }
            let copied = failpoint("qemu.read-memory").is_ok() && memory.copy_directly(&changed, &file)?;
            Ok((changed, copied, whole))
        })
        .await?;
        if !copied {
            self.copy_through_qemu(&changed, target).await?;
        }
        Ok(if whole { Captured::Whole } else { Captured::Changes(changed) })
    }

    async fn stopped_by_full_disk(&mut self) -> Result<()> {
        // A full disk is the only I/O error that this machine stops for.
        self.qmp.stopped_by_io_error().await
    }
}

impl QemuController {
    async fn load_state(&mut self, channel: StateChannel, state: &[u8]) -> Result<()> {
        let StateChannel { mut writer, their_fd } = channel;
        // The state can be larger than the socket's buffer, so it is written while QEMU reads.
        let write = async move {
            // If QEMU hangs up early, its own account of the load says why.
            let _ = writer.write_all(state).await;
            Ok(())
        };
        let load = async {
            self.qmp.execute("migrate-incoming", json!({ "uri": format!("fd:{their_fd}") })).await?;
            self.qmp.migration_finished().await
        };
        tokio::try_join!(write, load).map(drop)
    }

    fn backing_bytes(&self) -> u64 {
        files::allocated_bytes(&self.launch.directory.join(MEMORY_FILE))
    }

    /// The slower way, for when Yama keeps a restarted orchestrator out of a process that is not its child.
    async fn copy_through_qemu(&mut self, changed: &Ranges, target: Arc<File>) -> Result<()> {
        let path = self.launch.directory.join("captured-pages");
        for (stretch, address) in memory::stretches(changed) {
            confine::create_output(&path)?;
            let request =
                json!({ "val": address, "size": stretch.end - stretch.start, "filename": "captured-pages" });
            self.qmp.execute("pmemsave", request).await?;
            let pages = files::open(&path)?;
            let target = target.clone();
            let ranges: Ranges = sparse::clip(changed, stretch.clone()).collect();
            host::blocking(move || {
                Ok(sparse::copy_into_holes(&pages, -(stretch.start as i64), &target, &ranges)?)
            })
            .await?;
        }
        files::remove(&path)
    }
}
