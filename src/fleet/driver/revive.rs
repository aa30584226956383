//! From a snapshot to a guest that answers: what the host must have, the files, and the VMM.

use std::path::Path;
use std::time::Instant;

use super::live::{DiskUse, Stages};
use super::{Driver, Live};
use crate::host::facts::CPU;
use crate::host::failpoint::failpoint;
use crate::host::{self, files};
use crate::image;
use crate::model::{Accelerator, Context, Error, ErrorKind, Result, VmState};
use crate::runtime::{self, Candidate, Launch, Start};
use crate::store::{Artifact, Lease, Origin, Part, SnapshotRecord};

/// A restored guest whose workloads are frozen, and that the catalog knows nothing of.
pub struct Revived {
    pub live: Live,
    pub files_ready: Instant,
    pub stages: Stages,
}

/// After this a guest's own `fsync` is enough to make its writes survive a power cut.
pub fn make_disk_durable(directory: &Path) -> Result<()> {
    files::sync(&directory.join(runtime::DISK_FILE))?;
    directory.ancestors().take(2).try_for_each(files::sync)
}

impl Driver {
    /// Puts a snapshot's files in place, starts a VMM on them, and waits for the guest's agent.
    pub(super) async fn revive(&self, snapshot: &SnapshotRecord) -> Result<Revived> {
        let candidate = self.check_needs(&snapshot.origin)?;
        let lease = self.fleet.store.warm.lease(snapshot.manifest)?;
        let is_own_head =
            self.record.state == VmState::Hibernated && self.record.head.as_ref() == Some(&snapshot.id);
        let heads = self.fleet.roster.lock().heads(&snapshot.manifest);
        let others_sleep = heads.asleep > u32::from(is_own_head);
        // Relatives are better served by one flat file that they all map.
        let is_paged =
            !others_sleep && !lease.is_trusted(Part::Memory) && self.is_worth_paging(snapshot).await;
        let launch =
            self.launch(&snapshot.origin.hardware, if is_paged { Start::Paged } else { Start::Restore });

        let waiting = self.claim_waiting_vmm(&candidate, &launch)?;
        let limit = self.fleet.settings.config.timeouts.guest.0;
        let spawned = async {
            match waiting {
                Some(machine) => Ok(machine),
                None => Live::spawn(&candidate, &launch, limit).await,
            }
        };
        let (machine, placed) =
            tokio::join!(spawned, self.place_files(snapshot, &lease, &launch, others_sleep));
        let files_ready = placed?;
        let pager = is_paged.then(|| self.start_pager(snapshot, &launch)).transpose()?;

        let directory = self.directory();
        let synced = host::blocking(move || make_disk_durable(&directory));
        let (started, synced) = tokio::join!(Live::start(machine, &launch, limit, limit), synced);
        let (live, stages) = match started {
            Ok(started) => started,
            Err(error) => return Err(blame_version(error, &candidate, &snapshot.origin).await),
        };
        synced?;
        let stored_disk = DiskUse::measure(&launch.directory, live.machine.process());
        let mapped = (!is_paged).then_some(lease);
        pager.into_iter().for_each(|pager| self.watch_pager(Some(pager), live.machine.process()));
        let live = Live { mapped, baseline: Some(snapshot.manifest), stored_disk, ..live };
        Ok(Revived { live, files_ready, stages })
    }

    /// Makes the VM's directory, which is that of a waiting VMM if the pool has one to suit.
    pub(super) fn claim_waiting_vmm(
        &self,
        candidate: &Candidate,
        launch: &Launch,
    ) -> Result<Option<Box<dyn runtime::Machine>>> {
        files::create_private_dir(&launch.directory)?;
        // A crash in the middle of the move would cost what the directory holds.
        if self.record.has_loose_disk { Ok(None) } else { self.fleet.pool.claim(candidate, launch) }
    }

    /// Returns when they were ready.
    async fn place_files(
        &self,
        snapshot: &SnapshotRecord,
        lease: &Lease,
        launch: &Launch,
        others_need_disk: bool,
    ) -> Result<Instant> {
        let (chunks, lease, directory) = (self.chunks()?, lease.clone(), self.directory());
        let base = self.fleet.store.artifacts.path(Artifact::BaseImage(snapshot.origin.hardware.base_image));
        let parts = match launch.start {
            Start::Paged => &[Part::State][..],
            _ => &[Part::Memory, Part::State],
        };
        let placed = host::blocking(move || {
            let mut damage = lease.ensure(&chunks, parts)?;
            damage.extend(lease.hand_out_disk(
                &chunks,
                &directory.join(runtime::DISK_FILE),
                others_need_disk,
            )?);
            files::link(&base, &directory.join(runtime::BASE_FILE))?;
            parts
                .iter()
                .try_for_each(|&part| files::link(&lease.path(part), &directory.join(part.as_str())))?;
            failpoint("wake.prepared").map(|()| damage)
        });
        let damage = placed.await.map_err(|error| match error.kind {
            ErrorKind::Damaged => error.hint(
                "put the file back from a backup, or run torpor verify and restore an older --snapshot",
            ),
            _ => error,
        })?;
        damage
            .iter()
            .for_each(|line| self.fleet.warn(Some(&self.record.id), format!("{}: {line}", self.name())));
        Ok(Instant::now())
    }

    /// What this host lacks to wake the VM.
    pub fn obstacle_to_wake(&self) -> Option<Error> {
        self.check_needs(&self.head()?.origin).context("it cannot wake here").err()
    }

    /// The VMM to restore with, if this host has all that the snapshot needs.
    pub(super) fn check_needs(&self, origin: &Origin) -> Result<Candidate> {
        let reboot = format!("torpor reboot {} to boot its disk here, without its processes", self.name());
        if let Some(mismatch) = cpu_mismatch(origin, &CPU.vendor, &CPU.instruction_sets) {
            return Err(Error::conflict(mismatch)
                .hint(format!("a host with such a processor ({}), or {reboot}", origin.cpu_model)));
        }
        let artifacts = &self.fleet.store.artifacts;
        for artifact in origin.hardware.artifacts().filter(|&artifact| !artifacts.path(artifact).exists()) {
            // The file that it was copied from may still be the same.
            let (source, what) = match artifact {
                Artifact::BaseImage(_) => (
                    image::find(&self.fleet.settings, &self.record.image).ok().map(|it| it.path),
                    "base image".into(),
                ),
                Artifact::Vmm(..) => {
                    (host::find_program("firecracker"), format!("Firecracker {}", origin.vmm_version))
                }
            };
            if !source.is_some_and(|source| {
                tokio::task::block_in_place(|| artifacts.keep(artifact, &source)).is_ok()
            }) {
                let missing = format!(
                    "the {what} that it needs is missing from {}",
                    artifacts.path(artifact).display()
                );
                return Err(Error::damaged(missing).hint("put that file back from a backup"));
            }
        }
        self.candidate(&origin.hardware)
    }
}

/// A guest on KVM has seen the host's processor, and may be in the middle of any instruction that it offered.
fn cpu_mismatch(origin: &Origin, vendor: &str, instruction_sets: &[String]) -> Option<String> {
    if origin.hardware.accelerator == Accelerator::Kvm && origin.cpu_vendor != vendor {
        return Some(format!(
            "its snapshot needs a {} processor and this host's is {vendor}",
            origin.cpu_vendor
        ));
    }
    let lacking: Vec<&str> = origin
        .cpu_features
        .split_whitespace()
        .filter(|set| !instruction_sets.iter().any(|it| it == set))
        .collect();
    (!lacking.is_empty()).then(|| format!("its snapshot needs a processor with {}", lacking.join(", ")))
}

/// Another QEMU is tried, since most load each other's state. If it fails, that is the likely cause.
async fn blame_version(error: Error, candidate: &Candidate, origin: &Origin) -> Error {
    match candidate.version().await.filter(|installed| *installed != origin.vmm_version) {
        Some(installed) => error
            .context(format!(
                "its snapshot was taken with {} {}, and {installed} cannot restore it",
                candidate.backend, origin.vmm_version
            ))
            .hint(format!(
                "install {} {}, or torpor reboot to boot its disk without its processes",
                candidate.backend, origin.vmm_version
            )),
        None => error.hint("the same again, or torpor verify"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::digest::Digest;
    use crate::model::Backend;
    use crate::store::MachineSpec;

    fn origin(accelerator: Accelerator, cpu_features: &str) -> Origin {
        let (base_image, guest_kernel) = (Digest::of(b""), String::new());
        let hardware = MachineSpec {
            version: MachineSpec::VERSION,
            architecture: MachineSpec::ARCHITECTURE.into(),
            backend: Backend::Qemu,
            accelerator,
            vmm: None,
            base_image,
            guest_kernel,
            memory_bytes: 0,
            cpus: 1,
            disk_bytes: 0,
        };
        let [vmm_version, cpu_vendor, cpu_model, cpu_features, host_kernel] =
            ["7.2", "GenuineIntel", "Xeon", cpu_features, "6.1"].map(String::from);
        Origin { hardware, vmm_version, cpu_vendor, cpu_model, cpu_features, host_kernel }
    }

    #[test]
    fn a_kvm_snapshot_needs_its_vendor_and_instruction_sets_and_an_emulated_one_neither() {
        let sets = ["avx".to_owned(), "avx2".to_owned()];
        assert_eq!(cpu_mismatch(&origin(Accelerator::Kvm, "avx"), "GenuineIntel", &sets), None);
        assert!(
            cpu_mismatch(&origin(Accelerator::Kvm, "avx"), "AuthenticAMD", &sets)
                .unwrap()
                .contains("GenuineIntel")
        );
        assert!(
            cpu_mismatch(&origin(Accelerator::Kvm, "avx avx512f"), "GenuineIntel", &sets)
                .unwrap()
                .ends_with("with avx512f")
        );
        assert_eq!(cpu_mismatch(&origin(Accelerator::Tcg, ""), "AuthenticAMD", &[]), None);
    }
}
