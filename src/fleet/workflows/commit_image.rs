//! `image commit`: makes an image from the files of a VM.
//!
//! The files are read in a fork whose workloads stay frozen. They are therefore all from one instant, and
//! the VM itself is neither woken nor changed.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::forks::fork_sealed;
use crate::fleet::capacity::quota;
use crate::fleet::record::VmRecord;
use crate::fleet::services::Services;
use crate::guest::{Guest, wire};
use crate::host;
use crate::image::{self, Commit, DEFAULT_MAX_BYTES};
use crate::model::units::MIB;
use crate::model::{AGENT_PATH, Command, CommitRequest, Error, ImageInfo, Output, Result, VmRef, text};

/// The host's free space is looked at again after this much.
const ROOM_STEP: u64 = 16 * MIB;
const REPORT_EVERY: Duration = Duration::from_secs(3);
/// The guest's time-out is multiplied by this, because listing a huge directory gives no output for a while.
const PATIENCE_FACTOR: u32 = 10;
const LONGEST_COMPLAINT: usize = 500;

pub async fn commit(services: &Arc<Services>, vm: &VmRef, request: CommitRequest) -> Result<ImageInfo> {
    let record = services.shared.registry.find(vm)?;
    let context = format!("cannot make the image {} from {vm}", request.name);
    let safe = format!("{vm} is as it was, and no image was changed");
    let image =
        try_commit(services, &record, request).await.map_err(|error| error.context(context).safe(safe))?;
    tracing::info!("made the image {} from {}", image.name, record.full_name());
    Ok(image)
}

async fn try_commit(
    services: &Arc<Services>,
    record: &VmRecord,
    request: CommitRequest,
) -> Result<ImageInfo> {
    let shared = &services.shared;
    let commit = Commit {
        name: request.name,
        owner: if request.share { None } else { Some(record.namespace.clone()) },
        replace: request.replace,
        max_bytes: request.max_size.map_or(DEFAULT_MAX_BYTES, |size| size.0),
        source: format!("the VM {}", record.full_name()),
        env: record.workload.env.clone(),
        authority: services.tunnels.authority_certificate(),
    };
    image::check_name(&shared.settings(), commit.owner.as_ref(), &commit.name, commit.replace)?;
    if let Some(namespace) = &commit.owner {
        quota::check_room_for_image(shared, namespace)?;
    }
    services.disk.check_room_for_files(ROOM_STEP)?;
    let sealed = fork_sealed(shared, &record.id.clone().into(), None).await?;
    let image = read_into_image(services, record, &sealed.guest, commit).await;
    sealed.fork.purge().await;
    image
}

async fn read_into_image(
    services: &Arc<Services>,
    record: &VmRecord,
    guest: &Guest,
    commit: Commit,
) -> Result<ImageInfo> {
    if !guest.has_capability(wire::EXPORTS) {
        return Err(Error::conflict("its agent is too old for that").hint(format!(
            "torpor reboot {}, which starts its files under the current agent",
            record.full_name()
        )));
    }
    let settings = services.shared.settings();
    let mut archive = Export {
        command: guest.spawn_tool("export", vec![AGENT_PATH.into(), "export".into()]).await?,
        services: services.clone(),
        runtime: Handle::current(),
        patience: settings.config.timeouts.guest.0.saturating_mul(PATIENCE_FACTOR),
        unread: Bytes::new(),
        total_bytes: 0,
        complaint: Vec::new(),
        outcome: None,
    };
    let bus = services.shared.bus.clone();
    let id = record.id.clone();
    host::blocking(move || {
        let reported = Mutex::new(Instant::now());
        let progress = |line: &str| {
            let mut reported = reported.lock();
            if reported.elapsed() > REPORT_EVERY {
                *reported = Instant::now();
                bus.progress(Some(&id), line);
            }
        };
        let image = image::commit(&settings, commit, &mut archive, &progress);
        // The archive's reader would report the guest's failure as damage.
        archive.outcome.unwrap_or(Ok(())).and(image)
    })
    .await
}

/// The output of `torpor-guest export`, for a thread that may block. It ends only if that command succeeds.
struct Export {
    command: Command,
    services: Arc<Services>,
    runtime: Handle,
    patience: Duration,
    unread: Bytes,
    total_bytes: u64,
    complaint: Vec<u8>,
    /// Set once there is no more to read.
    outcome: Option<Result<()>>,
}

impl Export {
    /// Takes the command's next output, and returns whether that was its end.
    fn receive(&mut self) -> Result<bool> {
        let next = self
            .runtime
            .block_on(async { tokio::time::timeout(self.patience, self.command.output.recv()).await });
        match next.map_err(|_| Error::unavailable("its guest stopped sending its files"))? {
            Some(Output::Stdout(bytes)) => {
                let total = self.total_bytes + bytes.len() as u64;
                if total / ROOM_STEP > self.total_bytes / ROOM_STEP {
                    self.services.disk.check_room_for_files(ROOM_STEP)?;
                }
                self.total_bytes = total;
                self.unread = bytes;
                Ok(false)
            }
            Some(Output::Stderr(bytes)) if self.complaint.len() < LONGEST_COMPLAINT => {
                self.complaint.extend(bytes);
                Ok(false)
            }
            // The image is written next, and is at most about as large as the archive.
            Some(Output::Exit(0)) => self.services.disk.check_room_for_files(self.total_bytes).map(|()| true),
            Some(Output::Stderr(_) | Output::Exit(_)) => {
                let complaint = String::from_utf8_lossy(&self.complaint);
                let complaint = text::shorten(complaint.trim(), LONGEST_COMPLAINT);
                Err(Error::failed(format!("its guest could not send its files: {complaint}")))
            }
            Some(Output::Lost(reason)) => Err(reason),
            None => Err(Error::unavailable("the connection to its guest closed")),
        }
    }
}

impl Read for Export {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() && self.outcome.is_none() {
            self.outcome = match self.receive() {
                Ok(false) => None,
                Ok(true) => Some(Ok(())),
                Err(error) => Some(Err(error)),
            };
        }
        if let Some(Err(error)) = &self.outcome {
            return Err(io::Error::other(error.clone()));
        }
        let count = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}
