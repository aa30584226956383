//! One running sandbox, as the fleet sees it.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Instant;

use async_trait::async_trait;
use rustix::process::Signal;
use tokio::net::UnixStream;

use super::channel::Relay;
use super::control::{CheckpointFiles, Control};
use super::launch::{CONTENTS_FILE, Launch};
use super::meter::SandboxMeter;
use super::{checkpoint, handshakes, versions};
use crate::guest::Guest;
use crate::host::{self, files};
use crate::model::config::Timeouts;
use crate::model::{Context, Result};
use crate::runtime::directory::{CAPTURED_PREFIX, with_last_words};
use crate::runtime::interface::{CapturedPart, Instance, Machine, Stages};
use crate::runtime::needs;
use crate::runtime::process::{Process, guarded};
use crate::store::{Lease, MachineSpec, Origin, Part};

pub struct Sandbox {
    directory: PathBuf,
    process: Process,
    relay: Option<Relay>,
}

/// A snapshot's parts, open as gVisor reads them.
pub struct OpenCheckpoint {
    kernel: File,
    page_index: File,
    pages: File,
    ready_at: Instant,
}

impl OpenCheckpoint {
    /// Copies the pages into a file without a name in `directory`. It blocks.
    pub fn open(memory: &Path, state: &Path, directory: &Path) -> Result<Self> {
        let kernel = files::open(state)?;
        let (index_at, runs) = checkpoint::read_state(&kernel)?;
        let mut page_index = files::open(state)?;
        page_index.seek(SeekFrom::Start(index_at))?;
        let pages = tempfile::tempfile_in(directory)?;
        checkpoint::gather(&files::open(memory)?, &runs, &pages).context("cannot copy its memory")?;
        Ok(Self { kernel, page_index, pages, ready_at: Instant::now() })
    }
}

impl Sandbox {
    pub async fn boot(launch: &Launch, timeouts: &Timeouts) -> Result<Instance> {
        let started = Self::start(launch, timeouts, async { Ok(None) }).await;
        started.map(|(instance, _)| instance).context("the guest did not boot")
    }

    /// Restores the checkpoint that `opening` gives while the process starts, or boots if it gives none.
    pub async fn start(
        launch: &Launch,
        timeouts: &Timeouts,
        opening: impl Future<Output = Result<Option<OpenCheckpoint>>>,
    ) -> Result<(Instance, Stages)> {
        let (process, readiness) = launch.spawn()?;
        let control = Control::of(&launch.directory);
        let preparing = guarded(&process, timeouts.boot.0, async {
            readiness.wait().await?;
            control.create_interfaces().await
        });
        let (prepared, checkpoint) = tokio::join!(preparing, opening);
        let checkpoint = checkpoint?;
        let spawned = Instant::now();
        let files_ready = checkpoint.as_ref().map_or(spawned, |checkpoint| checkpoint.ready_at);

        let mut sandbox = Self::of(&launch.directory, process.clone());
        let answering = async {
            prepared?;
            // The agent would take a pipe that nobody has open for a host that has gone.
            let socket = sandbox.connect().await?;
            match checkpoint {
                Some(OpenCheckpoint { kernel, page_index, pages, .. }) => {
                    let files = CheckpointFiles {
                        kernel: kernel.as_fd(),
                        page_index: page_index.as_fd(),
                        pages: pages.as_fd(),
                    };
                    guarded(&process, LONGEST_RESTORE, control.restore(files)).await?;
                    // Freeing a large file takes a while.
                    tokio::task::spawn_blocking(move || drop(pages));
                }
                None => guarded(&process, timeouts.boot.0, control.start()).await?,
            }
            let loaded = Instant::now();
            let guest = guarded(&process, timeouts.boot.0, Guest::connect(socket, timeouts.guest.0)).await?;
            Ok((guest, Stages { files_ready, spawned, loaded, answered: Instant::now() }))
        };
        match answering.await {
            Ok((guest, stages)) => Ok((Instance { machine: Box::new(sandbox), guest }, stages)),
            Err(error) => {
                process.kill().await;
                Err(with_last_words(error, &launch.directory))
            }
        }
    }

    pub fn of(directory: &Path, process: Process) -> Self {
        process.measure_with(&SandboxMeter);
        Self { directory: directory.to_owned(), process, relay: None }
    }
}

/// A restore copies all of a guest's memory and files, so a long one is no sign of a hang.
const LONGEST_RESTORE: std::time::Duration = std::time::Duration::from_secs(1800);

#[async_trait]
impl Machine for Sandbox {
    fn process(&self) -> &Process {
        &self.process
    }

    fn origin(&self, spec: &MachineSpec) -> Origin {
        needs::origin_here(spec, versions::RELEASE)
    }

    fn mapped(&self) -> Option<Lease> {
        None
    }

    /// This stops the guest's kernel, and so each of its processes at its next system call. gVisor's own pause
    /// crashes a sandbox that is resumed once too often, and a new orchestrator cannot tell whether one is paused.
    async fn pause(&mut self) -> Result<()> {
        self.process.signal(Signal::STOP)
    }

    async fn resume(&mut self) -> Result<()> {
        self.process.signal(Signal::CONT)
    }

    async fn connect(&mut self) -> Result<UnixStream> {
        if let Some(relay) = self.relay.take() {
            relay.stop().await;
        }
        let (relay, socket) = Relay::start(&self.directory)?;
        self.relay = Some(relay);
        Ok(socket)
    }

    fn pause_disconnects(&self) -> bool {
        false
    }

    async fn wait_until_capturable(&mut self) -> Result<()> {
        Ok(())
    }

    fn capture_bytes(&self, _whole: bool) -> u64 {
        self.process.private_bytes() + files::allocated_bytes(&self.directory.join(CONTENTS_FILE))
    }

    fn untouched_bytes_if_worth_clearing(&self) -> Option<u64> {
        None
    }

    async fn capture(&mut self, _whole: bool) -> Result<Vec<CapturedPart>> {
        let path_of = |part: Part| self.directory.join(format!("{CAPTURED_PREFIX}.{part}"));
        let memory = files::create(&path_of(Part::Memory))?;
        let state = files::create(&path_of(Part::State))?;
        let page_index = tempfile::tempfile_in(&self.directory)?;
        let (reader, pages) = std::io::pipe()?;
        // A larger pipe only saves time, and a user may not be allowed one.
        let _ = rustix::pipe::fcntl_setpipe_size(&pages, 1 << 20);

        let saving = async {
            let pages = pages;
            let files = CheckpointFiles {
                kernel: state.as_fd(),
                page_index: page_index.as_fd(),
                pages: pages.as_fd(),
            };
            Control::of(&self.directory).checkpoint(files).await
        };
        // The kernel itself writes the checkpoint, and holds the guest still meanwhile.
        self.process.signal(Signal::CONT)?;
        let (saved, runs) =
            tokio::join!(saving, host::blocking(move || Ok(checkpoint::spread(reader, memory)?)));
        self.process.signal(Signal::STOP)?;
        // A failure to write breaks the pipe, and is the cause of what gVisor then reports.
        let runs = runs.context("cannot write its memory")?;
        saved?;
        let state_path = path_of(Part::State);
        host::blocking(move || {
            handshakes::remove(&state_path).context("cannot check its saved sockets")?;
            Ok(checkpoint::finish_state(&state, &page_index, &runs)?)
        })
        .await?;
        Ok([Part::Memory, Part::State]
            .map(|part| CapturedPart { part, path: path_of(part), changes: None })
            .into())
    }
}
