//! Restores a snapshot. The guest's workloads stay frozen until the catalog says that the VM runs, so
//! a crash before that leaves it asleep and a crash after that leaves it running.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::live::Stages;
use super::{Driver, Live, link};
use crate::fleet::Fleet;
use crate::fleet::roster::Changes;
use crate::guest::Wake;
use crate::host::facts::CPU;
use crate::host::failpoint::failpoint;
use crate::host::{self, files};
use crate::image;
use crate::model::idle::WakeCause;
use crate::model::lifecycle::Verb;
use crate::model::*;
use crate::store::{Artifact, Origin, Part, SnapshotRecord, VmRecord};
use crate::vmm::{self, Candidate, Start};

/// The least part of a memory file in the page cache that still counts as warm.
const WARM_FRACTION: f64 = 0.99;

/// When a request reached the orchestrator. Its latency counts from here.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    at: Instant,
    /// The VM was still going to sleep, so it had no flat file yet.
    too_early: bool,
    cause: Option<WakeCause>,
}

impl Arrival {
    pub fn now(too_early: bool) -> Self {
        Self { at: Instant::now(), too_early, cause: None }
    }

    /// The first cause that is named stands.
    pub fn by(self, cause: WakeCause) -> Self {
        Self { cause: self.cause.or(Some(cause)), ..self }
    }
}

/// A restored guest whose workloads are frozen, and that the catalog knows nothing of.
pub struct Revived {
    pub live: Live,
    files_ready: Instant,
    stages: Stages,
}

struct Counted(Arc<Fleet>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.restores_under_way.fetch_sub(1, Ordering::Relaxed);
    }
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

/// After this a guest's own `fsync` is enough to make its writes survive a power cut.
pub fn make_disk_durable(directory: &Path) -> Result<()> {
    files::sync(&directory.join(vmm::DISK_FILE))?;
    directory.ancestors().take(2).try_for_each(files::sync)
}

impl Driver {
    pub async fn restore(&mut self, arrival: Arrival) -> Result<Restore> {
        let restored = match (self.admit(Verb::Restore)?, self.head()) {
            (true, Some(head)) => self.wake(head, arrival).await,
            _ => self.reach_guest().await.map(|_| self.nothing_to_restore()),
        };
        self.note_activity();
        restored.map_err(|error| self.explain(Verb::Restore, error))
    }

    fn nothing_to_restore(&self) -> Restore {
        let of_wake = self.record.last_wake.as_ref().map(|wake| &wake.checks);
        let checks =
            self.record.blocked.as_ref().map(|it| &it.checks).or(of_wake).cloned().unwrap_or_default();
        let conditions = self.conditions(&self.record.hardware, Some(1.0), 0);
        Restore { checks, already_running: true, ..self.report(conditions, Temperature::Warm) }
    }

    fn conditions(
        &self,
        hardware: &crate::store::Hardware,
        cached: Option<f64>,
        concurrent_restores: u32,
    ) -> Conditions {
        Conditions {
            tier: if cached.is_some() { Tier::Warm } else { Tier::Cold },
            cached_fraction: cached.unwrap_or(0.0),
            memory_bytes: hardware.memory_bytes,
            backend: hardware.backend,
            accelerator: hardware.accelerator,
            concurrent_restores,
        }
    }

    fn report(&self, conditions: Conditions, temperature: Temperature) -> Restore {
        let VmRecord { id: vm_id, name, namespace, .. } = self.record.clone();
        let (at, phases, checks) = (host::now(), Phases::default(), Vec::new());
        Restore {
            vm_id,
            name,
            namespace,
            at,
            latency_ms: 0.0,
            temperature,
            phases,
            conditions,
            checks,
            blocked: self.blocked_reason(),
            already_running: false,
            warnings: Vec::new(),
        }
    }

    /// Wakes the VM in `snapshot`, which becomes its head.
    pub(super) async fn wake(&mut self, snapshot: SnapshotRecord, arrival: Arrival) -> Result<Restore> {
        let size = snapshot.origin.hardware.memory_bytes;
        let _room = self.fleet.claim_memory(&self.record, size, arrival.at).await?;
        let begun = Instant::now();
        self.begin_starting(VmState::Restoring)?;
        let concurrent = self.fleet.restores_under_way.fetch_add(1, Ordering::Relaxed) + 1;
        let _counted = Counted(self.fleet.clone());
        let warm = self.fleet.store.warm.find(&snapshot.manifest).filter(|_| !arrival.too_early);
        let cached = warm.as_ref().and_then(|warm| warm.cached_fraction());
        let temperature = if cached >= Some(WARM_FRACTION) { Temperature::Warm } else { Temperature::Cold };
        let mut restore =
            self.report(self.conditions(&snapshot.origin.hardware, cached, concurrent), temperature);

        let committed = async {
            let revived = self.revive(&snapshot).await?;
            failpoint("wake.answered")?;
            let mut record = self.entering(VmState::Running);
            record.process = Some(revived.live.machine.process().identity().clone());
            (record.has_loose_disk, record.reason, record.renewal_error) = (true, None, None);
            record.schedule.woken_by = Some(arrival.cause.unwrap_or(WakeCause::Request));
            record.blocked = None;
            let absence = record.slept_at.map(|slept_at| record.since.since(slept_at).as_secs());
            record.longest_absence_seconds = record.longest_absence_seconds.max(absence);
            let mut changes = Changes::default();
            if record.head.as_ref() != Some(&snapshot.id) || self.record.state == VmState::Failed {
                (record.epoch, record.hardware) = (record.epoch + 1, snapshot.origin.hardware.clone());
                let age = host::now().since(snapshot.created_at);
                record.slept_at = Some(record.since.before(age));
                changes = self.replacing_head(&mut record, snapshot);
            }
            self.commit(record, changes).map(|()| revived)
        };
        let Revived { live, files_ready, stages } = match committed.await {
            Ok(revived) => revived,
            Err(error) => {
                self.clear_directory().await;
                self.fleet.housekeeping.ask();
                return Err(error);
            }
        };
        self.install(live);
        failpoint("wake.committed").unwrap_or_default();
        restore.checks = self.run_checks().await?;
        restore.blocked = self.blocked_reason();

        let done = Instant::now();
        restore.latency_ms = millis(done - arrival.at);
        restore.phases = Phases {
            queue: millis(begun - arrival.at),
            memory: millis(files_ready - begun),
            spawn: millis(stages.spawned - files_ready),
            load: millis(stages.loaded - stages.spawned),
            guest: millis(stages.answered - stages.loaded),
            checks: millis(done - stages.answered),
        };
        self.record_wake(&restore);
        Ok(restore)
    }

    fn record_wake(&mut self, restore: &Restore) {
        (self.record.last_wake, self.record.slept_at) = (Some(restore.clone()), None);
        let written = self.fleet.store.catalog.commit_lazily(|transaction| {
            transaction.put_vm(&self.record)?;
            if self.is_sealed() {
                return Ok(());
            }
            self.fleet.queue_restore(transaction, &self.record, restore)?;
            transaction.add_restore(restore)
        });
        written.unwrap_or_else(|error| log::warn!("{error}"));
        self.fleet.apply(Changes { vms: vec![self.record.clone()], ..Changes::default() });
        if self.is_sealed() {
            return;
        }
        self.fleet.bus.publish(Change::Restored(Box::new(restore.clone())));
        log::info!("restored {} in {:.0} ms, {}", self.name(), restore.latency_ms, restore.temperature);
        self.warn_of_long_absences();

        let directory = self.directory();
        // A VM that has gone to sleep again has no disk to sync, and needs none.
        tokio::task::spawn_blocking(move || make_disk_durable(&directory));
        self.fleet.housekeeping.ask();
    }

    /// Puts a snapshot's files in place, starts a VMM on them, and waits for the guest's agent.
    pub(super) async fn revive(&self, snapshot: &SnapshotRecord) -> Result<Revived> {
        let candidate = self.check_needs(&snapshot.origin)?;
        let (fleet, chunks, directory) = (self.fleet.clone(), self.chunks()?, self.directory());
        let base = fleet.store.artifacts.path(Artifact::BaseImage(snapshot.origin.hardware.base_image));
        let lease = fleet.store.warm.lease(snapshot.manifest)?;
        let is_own_head =
            self.record.state == VmState::Hibernated && self.record.head.as_ref() == Some(&snapshot.id);
        let others_need_disk = fleet.roster.lock().heads(&snapshot.manifest).asleep > u32::from(is_own_head);
        let mapped = lease.clone();
        let (damage, stored_disk_bytes) = host::blocking(move || {
            files::create_private_dir(&directory)?;
            let mut damage = lease.ensure(&chunks, &[Part::Memory, Part::State])?;
            damage.extend(lease.hand_out_disk(&chunks, &directory.join(vmm::DISK_FILE), others_need_disk)?);
            link(&base, &directory.join(vmm::BASE_FILE))?;
            link(&lease.path(Part::Memory), &directory.join(vmm::MEMORY_FILE))?;
            link(&lease.path(Part::State), &directory.join(vmm::STATE_FILE))?;
            failpoint("wake.prepared")?;
            Ok((damage, files::allocated_bytes(&directory.join(vmm::DISK_FILE))))
        })
        .await
        .map_err(|error| match error.kind {
            ErrorKind::Damaged => error.hint(
                "put the file back from a backup, or run torpor verify and restore an older --snapshot",
            ),
            _ => error,
        })?;
        damage
            .into_iter()
            .for_each(|line| fleet.warn(Some(&self.record.id), format!("{}: {line}", self.name())));

        let (files_ready, launch) = (Instant::now(), self.launch(&snapshot.origin.hardware, Start::Restore));
        let (live, stages) = match Live::start(&candidate, &launch, &fleet.settings.config.timeouts).await {
            Ok(started) => started,
            Err(error) => return Err(blame_version(error, &candidate, &snapshot.origin).await),
        };
        let live =
            Live { mapped: Some(mapped), baseline: Some(snapshot.manifest), stored_disk_bytes, ..live };
        Ok(Revived { live, files_ready, stages })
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
                Artifact::Firecracker(_) => {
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

    pub(super) fn wake_message(&self, record: &VmRecord, thaw: bool) -> Wake {
        Wake {
            vm_id: record.id.to_string(),
            hostname: record.name.to_string(),
            epoch: record.epoch,
            forwards: record.network.forwards.iter().map(|forward| forward.guest_port).collect(),
            slept: record.slept_at.map(|slept_at| self.fleet.clock.now().since(slept_at)),
            thaw,
            env: record.workload.env.clone(),
            hook_timeout: Some(self.fleet.settings.config.timeouts.hook.0),
            ..Wake::default()
        }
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
    use crate::store::Hardware;

    fn origin(accelerator: Accelerator, cpu_features: &str) -> Origin {
        let (base_image, guest_kernel) = (Digest::of(b""), String::new());
        let hardware = Hardware {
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
