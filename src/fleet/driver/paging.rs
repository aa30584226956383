//! When a wake pages its memory in lazily, and what becomes of the VM if its pager ends too soon.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;

use super::Driver;
use crate::fleet::pager::{self, PAGER_FILE};
use crate::host::socket::ShortPath;
use crate::host::{self, files};
use crate::model::{Backend, Context, Error, Result};
use crate::runtime::{self, Launch, Process};
use crate::store::{BLOCK_BYTES, Part, SnapshotRecord};

impl Driver {
    /// A snapshot with known damage is unpacked whole, which names the damage before the guest runs.
    pub(super) async fn is_worth_paging(&self, snapshot: &SnapshotRecord) -> bool {
        let (hardware, least) =
            (&snapshot.origin.hardware, self.fleet.settings.config.store.page_lazily_above.0);
        if hardware.backend != Backend::Firecracker || hardware.memory_bytes <= least || !runtime::can_page()
        {
            return false;
        }
        let (chunks, manifest) = (self.chunks(), snapshot.manifest);
        let sound = host::blocking(move || Ok(chunks?.sound_manifest(&manifest))).await.ok().flatten();
        sound.is_some_and(|it| {
            it.part(Part::Memory).is_ok_and(|tree| tree.blocks.len() as u64 * BLOCK_BYTES > least)
        })
    }

    pub(super) fn start_pager(&self, snapshot: &SnapshotRecord, launch: &Launch) -> Result<Process> {
        let socket = launch.directory.join(runtime::PAGER_SOCKET);
        files::remove(&socket)?;
        let listener =
            UnixListener::bind(ShortPath::new(&socket)?.path()).context("cannot make the pager's socket")?;
        let store = self.fleet.store.chunks_directory(&self.record.namespace);
        let command = pager::command(&store, &snapshot.manifest, &listener);
        let process = Process::spawn(command, launch, String::new(), &[listener.as_fd()])?;
        std::fs::write(launch.directory.join(PAGER_FILE), serde_json::to_vec(process.identity())?)?;
        Ok(process)
    }

    pub(super) fn pager(&self) -> Option<Process> {
        Process::find(&serde_json::from_slice(&std::fs::read(self.directory().join(PAGER_FILE)).ok()?).ok()?)
    }

    /// A guest whose pager has gone would hang at its next missing page, so its VMM is ended too.
    pub(super) fn watch_pager(&self, pager: Option<Process>, vmm: &Process) {
        let directory = self.directory();
        // A handle of its own, so that a wake which fails can still end the VMM by dropping its one.
        let Some(vmm) = Process::find(vmm.identity()) else { return };
        pager.iter().for_each(Process::keep);
        tokio::spawn(async move {
            let how = match pager {
                Some(pager) => pager.exited().await,
                None => "ended".into(),
            };
            if directory.join(PAGER_FILE).exists() && !vmm.has_exited() {
                let log = std::fs::File::options().append(true).open(directory.join(runtime::VMM_LOG));
                let _ =
                    log.and_then(|mut log| writeln!(log, "its pager {how} before its memory was complete"));
                vmm.kill().await;
            }
        });
    }

    /// A capture makes the snapshot that the pager reads from garbage, so it waits until that is all read.
    pub(super) async fn finish_paging(&self) -> Result<()> {
        if let Some(pager) = self.pager() {
            pager.exited().await;
        }
        match self.directory().join(PAGER_FILE).exists() {
            true => Err(Error::unavailable("its pager ended before its memory was complete")),
            false => Ok(()),
        }
    }
}
