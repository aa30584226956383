//! One running microVM, as the fleet sees it.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::net::UnixStream;

use super::candidate::Candidate;
use super::{paging, start};
use crate::host::failpoint::failpoint;
use crate::host::files;
use crate::host::settings::Reloadable;
use crate::model::units::MIB;
use crate::model::{Context, Result};
use crate::runtime::directory::{MEMORY_FILE, STATE_FILE};
use crate::runtime::interface::{CapturedPart, Machine};
use crate::runtime::needs;
use crate::runtime::process::{Process, guarded};
use crate::runtime::vmm::{Captured, Controller, Launch, Start};
use crate::store::{Lease, MachineSpec, Origin, Part};

/// A guest that has written less than this has too little to gain from clearing what it freed.
const WORTH_CLEARING: u64 = 192 * MIB;

pub struct MicroVm {
    pub settings: Arc<Reloadable>,
    pub candidate: Candidate,
    pub launch: Launch,
    pub process: Process,
    /// A process that an earlier orchestrator left has none until it is first needed.
    pub controller: Option<Box<dyn Controller>>,
    pub mapped: Option<Lease>,
}

impl MicroVm {
    async fn controller(&mut self) -> Result<&mut Box<dyn Controller>> {
        let controller = match self.controller.take() {
            Some(controller) => controller,
            None => {
                let attached = self.candidate.vmm().attach(&self.launch, self.process.clone()).await;
                attached.context("cannot reach its VMM")?
            }
        };
        Ok(self.controller.insert(controller))
    }

    /// About how much of its memory the guest has ever written, here or before its snapshot.
    fn touched_bytes(&self) -> u64 {
        let mapped = files::allocated_bytes(&self.launch.directory.join(MEMORY_FILE));
        (self.process.private_bytes() + mapped).min(self.launch.shape.memory_bytes)
    }
}

#[async_trait]
impl Machine for MicroVm {
    fn process(&self) -> &Process {
        &self.process
    }

    fn origin(&self, spec: &MachineSpec) -> Origin {
        needs::origin_here(spec, self.controller.as_ref().map_or("", |controller| controller.version()))
    }

    fn mapped(&self) -> Option<Lease> {
        self.mapped.clone()
    }

    async fn pause(&mut self) -> Result<()> {
        self.controller().await?.pause().await
    }

    async fn stand_by(&mut self) -> Result<()> {
        let controller = self.controller().await?;
        controller.pause().await?;
        controller.prepare_resume().await;
        Ok(())
    }

    async fn resume(&mut self) -> Result<()> {
        self.controller().await?.resume().await
    }

    async fn connect(&mut self) -> Result<UnixStream> {
        self.controller().await?.connect().await
    }

    fn pause_disconnects(&self) -> bool {
        self.candidate.kind.features().pause_disconnects
    }

    async fn wait_until_capturable(&mut self) -> Result<()> {
        paging::wait_until_complete(&self.launch.directory).await
    }

    fn capture_bytes(&self, whole: bool) -> u64 {
        match &self.controller {
            Some(controller) => controller.capture_bytes(whole),
            None => self.touched_bytes(),
        }
    }

    fn untouched_bytes_if_worth_clearing(&self) -> Option<u64> {
        if self.process.private_bytes() < WORTH_CLEARING {
            return None;
        }
        Some(self.launch.shape.memory_bytes - self.touched_bytes())
    }

    async fn capture(&mut self, whole: bool) -> Result<Vec<CapturedPart>> {
        let files = self.launch.capture_files();
        let changes = match self.controller().await?.capture(&files, whole).await? {
            Captured::Whole => None,
            Captured::Changes(ranges) => Some(ranges),
        };
        Ok(vec![
            CapturedPart { part: Part::Memory, path: files.memory, changes },
            CapturedPart { part: Part::State, path: files.state, changes: None },
        ])
    }

    fn should_move(&self) -> bool {
        self.controller.as_ref().is_some_and(|controller| controller.should_move())
    }

    async fn successor(&self, capture: Lease) -> Result<Box<dyn Machine>> {
        let limit = self.settings.current().config.timeouts.guest.0;
        let launch = Launch { start: Start::Restore, ..self.launch.clone() };
        files::link(&capture.path(Part::Memory), &launch.directory.join(MEMORY_FILE))?;
        files::link(&capture.path(Part::State), &launch.directory.join(STATE_FILE))?;
        let mut controller = start::spawn(&self.candidate, &launch, limit).await?;
        let process = controller.process().clone();
        guarded(&process, limit, controller.load(&launch)).await?;
        failpoint("remap.loaded")?;
        Ok(Box::new(Self {
            settings: self.settings.clone(),
            candidate: self.candidate.clone(),
            launch,
            process,
            controller: Some(controller),
            mapped: Some(capture),
        }))
    }

    async fn stopped_by_full_disk(&mut self) {
        if self.candidate.kind.features().pauses_when_disk_is_full
            && let Ok(controller) = self.controller().await
            && controller.stopped_by_full_disk().await.is_ok()
        {
            return;
        }
        // A VMM that cannot be reached is reported by its exit, or by the next request to it.
        std::future::pending().await
    }
}
