//! Picks up after trouble: a restarted orchestrator, a broken channel, a VMM that died.

use super::{Driver, Live, job};
use crate::fleet::roster::Changes;
use crate::guest::Guest;
use crate::host::facts::BOOT_ID;
use crate::model::{Context, Error, Result, VmState};
use crate::runtime::{self, Instance, Process, guarded};
use crate::store::VmRow;

impl Driver {
    /// Takes the VMM of a VM that the catalog has as running. Talking to it is left to the VM's own task.
    pub async fn reclaim(&mut self, process: Option<Process>) -> Result<()> {
        let identity = self.record.process.clone();
        let Some(process) = process else {
            let rebooted = identity.is_some_and(|identity| identity.boot != *BOOT_ID);
            let reason = if rebooted {
                "the host restarted while it ran"
            } else {
                "its VMM ended while no orchestrator ran"
            };
            self.fail(reason.into()).await;
            return Ok(());
        };
        let hardware = &self.record.hardware;
        let machine = self.fleet.runtimes.of(hardware).reattach(hardware, &self.directory(), process)?;
        self.install(Live::new(Instance { machine, guest: Guest::absent() }));
        let adopt = job(|vm| {
            Box::pin(async {
                match vm.reach_guest().await {
                    Ok(_) => log::info!("took over {}", vm.name()),
                    Err(error) => vm.fleet.warn(Some(&vm.record.id), format!("{}: {error}", vm.name())),
                }
            })
        });
        self.entry(|entry| drop(entry.jobs.send(adopt)));
        Ok(())
    }

    /// The session with a running guest. If there is none, this opens one, and on the way resumes and
    /// thaws a guest that a crash left in the middle of a capture or a wake.
    pub(super) async fn reach_guest(&mut self) -> Result<Guest> {
        if let Some(live) = self.live.as_ref().filter(|live| !live.guest.is_closed()) {
            return Ok(live.guest.clone());
        }
        let limit = self.fleet.settings.config.timeouts.guest.0;
        let process = self.process().filter(|_| self.record.state == VmState::Running).cloned();
        let process = process.ok_or_else(|| Error::unavailable("it has no VMM"))?;
        let live = self.running()?;
        let connected = guarded(&process, limit, async {
            live.machine.resume().await?;
            Guest::connect(live.machine.connect().await?, limit).await
        });
        live.guest = connected.await.context("cannot reach its guest")?;
        let guest = live.guest.clone();
        self.publish_process();
        self.run_checks().await?;
        if self.record.slept_at.is_some() {
            self.commit(VmRow { slept_at: None, ..self.record.clone() }, Changes::default())?;
        }
        Ok(guest)
    }

    pub(super) async fn vmm_ended(&mut self, how: String) {
        let words =
            runtime::last_words(&self.directory()).map(|words| format!(": {words}")).unwrap_or_default();
        self.fail(format!("its VMM {how}{words}")).await;
    }

    async fn fail(&mut self, reason: String) {
        let (name, failed) = (self.name(), self.entering(VmState::Failed));
        let record = VmRow { process: None, reason: Some(reason.clone()), ..failed };
        if let Err(error) = self.commit(record.clone(), Changes::default()) {
            // The next orchestrator would find the VMM gone and come to the same state.
            log::warn!("{error}");
            self.fleet.apply(Changes { vms: vec![record.clone()], ..Changes::default() });
            self.record = record;
        }
        self.shut_down(
            Error::unavailable(format!("{name} has failed: {reason}"))
                .safe("its disk and its snapshots are kept"),
        )
        .await;
        self.fleet.warn(Some(&self.record.id), format!("{name} has failed: {reason}"));
        self.clear_directory().await;
    }

    /// Removes the files of Torpor's own that the VM has no use for in its present state.
    pub async fn clear_directory(&mut self) {
        let directory = self.directory();
        tokio::task::block_in_place(|| {
            runtime::clear_directory(&directory, self.process(), self.record.has_loose_disk)
        });
    }
}
