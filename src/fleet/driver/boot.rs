//! Boots a guest: a new VM, or an old one's disk on the current kernel.

use std::sync::Arc;

use super::{Driver, Live};
use crate::fleet::Fleet;
use crate::fleet::roster::Changes;
use crate::guest::blocking_failure;
use crate::host::failpoint::failpoint;
use crate::host::{self, facts, files};
use crate::model::idle::{self, Schedule};
use crate::model::units::{GIB, MIB, Size};
use crate::model::{
    CreateRequest, Error, Network, Result, SetRequest, VmId, VmState, Workload, retention, text,
};
use crate::runtime::{BaseImage, MachineRequest};
use crate::store::{MachineSpec, VmRow};

/// Below this the stock kernel cannot unpack itself and its initramfs.
const LEAST_MEMORY: u64 = 128 * MIB;
const MOST_CPUS: u8 = 32;
const DISK_SIZES: std::ops::RangeInclusive<u64> = 64 * MIB..=4096 * GIB;
const MOST_LABELS: usize = 64;
const LONGEST_LABEL: usize = 256;

/// Sizes as a VMM takes them: memory in steps of 2 MiB and disks in steps of 1 MiB, rounded up.
pub fn check_sizes(memory: Size, cpus: u8, disk: Size) -> Result<(u64, u64)> {
    let total = facts::memory()?.total;
    if memory.0 > total {
        let error =
            Error::exhausted(format!("it needs {memory} of memory and this host has {}", Size(total)));
        return Err(error.hint("a smaller --memory"));
    }
    if memory.0 < LEAST_MEMORY {
        let error = Error::invalid(format!("{memory} of memory is too little to boot Linux"));
        return Err(error.hint(format!("--memory {}MiB or more", LEAST_MEMORY / MIB)));
    }
    if !(1..=MOST_CPUS).contains(&cpus) {
        return Err(Error::invalid(format!("a VM has from 1 to {MOST_CPUS} CPUs, not {cpus}")));
    }
    if !DISK_SIZES.contains(&disk.0) {
        let (least, most) = (Size(*DISK_SIZES.start()), Size(*DISK_SIZES.end()));
        return Err(Error::invalid(format!("a disk holds from {least} to {most}, not {disk}")));
    }
    Ok((memory.0.next_multiple_of(2 * MIB), disk.0.next_multiple_of(MIB)))
}

pub fn check_labels(labels: &std::collections::BTreeMap<String, String>) -> Result<()> {
    if labels.len() > MOST_LABELS {
        return Err(Error::invalid(format!("a VM has at most {MOST_LABELS} labels")));
    }
    match labels.iter().find(|(key, value)| key.is_empty() || key.len() + value.len() > LONGEST_LABEL) {
        Some((key, _)) => Err(Error::invalid(format!(
            "the label {} has no key or is over {LONGEST_LABEL} bytes",
            text::quote(key)
        ))),
        None => Ok(()),
    }
}

/// Describes a new machine, and fetches or builds what it needs.
pub async fn prepare(fleet: &Fleet, request: &MachineRequest) -> Result<MachineSpec> {
    let progress = |line: &str| fleet.progress(None, line);
    let assumed = fleet.runtimes.preferred();
    let runtime = fleet.runtimes.for_new_machine(&progress).await?;
    if fleet.runtimes.preferred() != assumed {
        fleet.bus.publish(crate::model::Change::Status(fleet.status()));
    }
    runtime.prepare(request, &progress).await
}

/// Until its guest has answered, a new VM is only in the roster, so a crash leaves no trace of it.
pub async fn create(fleet: &Arc<Fleet>, request: CreateRequest) -> Result<VmId> {
    let config = &fleet.settings.config;
    let cpus = request.cpus.unwrap_or(config.defaults.cpus);
    let (memory, disk) =
        (request.memory.unwrap_or(config.defaults.memory), request.disk.unwrap_or(config.defaults.disk));
    let (memory_bytes, disk_bytes) = check_sizes(memory, cpus, disk)?;
    let retain = retention::check(request.retain.unwrap_or(config.defaults.retain), &config.retention)?;
    check_labels(&request.labels)?;
    fleet.check_storage_quota(&request.namespace)?;
    fleet.check_disk_quota(&request.namespace, disk)?;
    let schedule = Schedule::new(idle::check(request.idle.unwrap_or(config.defaults.idle))?);
    let checkpoint_every = request.checkpoint_every.unwrap_or(config.defaults.checkpoint_every);
    crate::model::check_checkpoint_interval(checkpoint_every)?;
    let (publish, allow, forward) = (request.publish, request.allow, request.forward);
    let network = SetRequest { publish, allow, forward, egress: request.egress, ..SetRequest::default() };
    let network = Network::default().changed(&network)?;
    let workload = Workload { run: request.run, env: request.env, credentials: request.credentials };
    fleet.check_workload(&request.namespace, &workload)?;

    let image = request.image.unwrap_or_default();
    let machine = MachineRequest { image: BaseImage::Named(image.clone()), memory_bytes, cpus, disk_bytes };
    let hardware = prepare(fleet, &machine).await?;
    let mut record = VmRow {
        id: VmId::from_random(host::random()),
        name: request.name,
        namespace: request.namespace,
        state: VmState::Creating,
        since: fleet.clock.now(),
        process: None,
        head: None,
        has_loose_disk: false,
        hardware: hardware.clone(),
        image,
        parent: None,
        epoch: 0,
        retain,
        renew: request.renew,
        schedule,
        checkpoint_every,
        network,
        labels: request.labels,
        created_at: host::now(),
        slept_at: None,
        longest_absence_seconds: None,
        released_bytes: 0,
        last_wake: None,
        workload,
        owes_start: false,
        blocked: None,
        temporary: None,
        archive: None,
        reason: None,
        renewal_error: None,
    };
    let added = {
        let mut roster = fleet.roster.lock();
        fleet.check_vm_quota(&roster, &record.namespace, 1)?;
        roster.add(record.clone(), Vec::new(), None)
    };
    let inbox = added.map_err(|taken| taken.hint("another name, or torpor ls"))?;
    let (id, directory) = (record.id.clone(), fleet.directory(&record.id));
    let mut driver = Driver::new(fleet.clone(), record.clone());
    let booted = async {
        driver.begin_starting(VmState::Creating)?;
        fleet.bind_ports(&id, &mut record.network.ports)?;
        let _room = fleet.claim_memory(&record, memory_bytes, std::time::Instant::now()).await?;
        let live = Live::new(fleet.runtimes.of(&hardware).create(&hardware, &directory).await?);
        driver.commission(live, record, Changes::default()).await
    };
    if let Err(error) = booted.await {
        tokio::task::block_in_place(|| files::discard(&directory));
        fleet.forget(&mut fleet.roster.lock(), id);
        return Err(error.safe("nothing was created, and no process is left").hint("torpor doctor"));
    }
    log::info!("created {} on {}/{}", driver.name(), hardware.backend, hardware.accelerator);
    driver.set_phase(None);
    driver.spawn(inbox);
    Ok(id)
}

impl Driver {
    /// Gives a guest that has just started its identity, and commits `record` as running once it is fit to work.
    pub(super) async fn commission(&mut self, live: Live, mut record: VmRow, changes: Changes) -> Result<()> {
        failpoint("boot.answered")?;

        (record.state, record.since) = (VmState::Running, self.fleet.clock.now());
        (record.slept_at, record.reason, record.last_wake) = (None, None, None);
        record.schedule = Schedule::new(record.schedule.idle);
        (record.process, record.has_loose_disk) = (Some(live.machine.process().identity().clone()), true);
        let mut message = self.wake_message(&record, true);
        let failed_fetches = self.add_credentials(&mut message).await;
        let mut checks = live.guest.wake(&message).await?;
        // A reboot is the way out for a guest that cannot run, so there a missing credential only blocks.
        if self.record.state == VmState::Creating {
            checks.extend_from_slice(&failed_fetches);
        }
        record.blocked = super::checks::blocked_by(&failed_fetches, None);
        record.owes_start = record.workload.run.is_some();
        if let Some(check) = blocking_failure(&checks) {
            return Err(Error::failed(format!(
                "the guest failed its {} check: {}",
                check.name, check.detail
            )));
        }
        self.commit(record, changes)?;
        self.install(live);
        failpoint("boot.committed").unwrap_or_default();
        self.warn_if_blocked();
        if let Err(error) = self.start_main().await {
            self.fleet.warn(Some(&self.record.id), format!("{}: {error}", self.name()));
            // The next request opens a new session, and so tries again.
            self.running()?.guest.close(error);
        }
        Ok(())
    }

    /// Takes on a VMM that the catalog names.
    pub(super) fn install(&mut self, live: Live) {
        live.machine.process().keep();
        self.live = Some(Box::new(live));
        self.publish_process();
    }
}
