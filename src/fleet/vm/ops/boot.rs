//! Boots a guest: a new VM's first, or an old VM's disk on the current kernel.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Instant;

use super::{checks, main_command};
use crate::fleet::capacity::Quota;
use crate::fleet::commit::Changes;
use crate::fleet::record::{Lifecycle, VmRecord};
use crate::fleet::vm::driver::{Driver, Running};
use crate::guest::{Guest, Wake, blocking_failure};
use crate::host::failpoint::failpoint;
use crate::host::{facts, files};
use crate::model::idle::Schedule;
use crate::model::units::{GIB, MIB, Size};
use crate::model::{AGENT_PATH, Error, EventType, Result, SnapshotId, VmState, text};
use crate::runtime::{BaseImage, MachineRequest};
use crate::store::MachineSpec;

/// With less memory than this, the stock kernel cannot unpack itself and its initramfs.
const LEAST_MEMORY: u64 = 128 * MIB;
const MOST_CPUS: u8 = 32;
const DISK_SIZES: RangeInclusive<u64> = 64 * MIB..=4096 * GIB;
const MOST_LABELS: usize = 64;
const LONGEST_LABEL: usize = 256;

/// Rounds the sizes up as a machine takes them: memory in steps of 2 MiB, and disks in steps of 1 MiB.
pub fn check_sizes(image: BaseImage, memory: Size, cpus: u8, disk: Size) -> Result<MachineRequest> {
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
    Ok(MachineRequest {
        image,
        mounts: Vec::new(),
        memory_bytes: memory.0.next_multiple_of(2 * MIB),
        cpus,
        disk_bytes: disk.0.next_multiple_of(MIB),
    })
}

pub fn check_labels(labels: &BTreeMap<String, String>) -> Result<()> {
    if labels.len() > MOST_LABELS {
        return Err(Error::invalid(format!("a VM has at most {MOST_LABELS} labels")));
    }
    for (key, value) in labels {
        if key.is_empty() || key.len() + value.len() > LONGEST_LABEL {
            let key = text::quote(key);
            return Err(Error::invalid(format!(
                "the label {key} has no key or is over {LONGEST_LABEL} bytes"
            )));
        }
    }
    Ok(())
}

/// Until its guest has answered, a new VM is only in the registry, so a crash leaves no trace of it.
pub async fn create(vm: &mut Driver) -> Result<()> {
    if let Err(error) = try_create(vm).await {
        tokio::task::block_in_place(|| files::discard(&vm.directory()));
        vm.services.committer.apply(Changes { deleted_vms: vec![vm.id.clone()], ..Changes::default() });
        return Err(error.safe("nothing was created, and no process is left").hint("torpor doctor"));
    }
    let machine = vm.record().machine.clone();
    vm.note(
        EventType::Create,
        format!("created {} on {}/{}", vm.name(), machine.backend, machine.accelerator),
    );
    Ok(())
}

async fn try_create(vm: &mut Driver) -> Result<()> {
    vm.begin_starting(VmState::Creating)?;
    let mut record = VmRecord::clone(&vm.record());
    let ports = vm.services.ports.bind(&vm.id, &mut record.network.ports)?;
    let memory = vm
        .services
        .memory
        .claim(&record, record.machine.memory_bytes, Instant::now(), Quota::Applies)
        .await?;
    let runtime = vm.runtime_with_room(&record.machine)?;
    let instance = runtime.create(&record.machine, &vm.directory()).await?;
    put_into_service(vm, Running::new(instance, &*runtime, memory), record, None).await?;
    vm.services.ports.publish(&vm.record(), ports);
    Ok(())
}

/// Gives a guest that has just booted its identity, and commits `record` as running once the guest is fit
/// to work. `head` is the snapshot whose disk was booted.
pub async fn put_into_service(
    vm: &mut Driver,
    running: Box<Running>,
    mut record: VmRecord,
    head: Option<SnapshotId>,
) -> Result<()> {
    failpoint("boot.answered")?;
    mount_images(&running.guest, &record.machine).await?;
    let mut message = Wake { thaw: true, ..checks::wake_message(vm, &record) };
    let failed_fetches = checks::add_credentials(vm, &record, &mut message).await;
    let mut results = running.guest.wake(&message).await?;
    // A reboot is the way out for a guest that cannot run, so there a missing credential only blocks it.
    if record.lifecycle == Lifecycle::New {
        results.extend_from_slice(&failed_fetches);
    }
    if let Some(failure) = blocking_failure(&results) {
        return Err(Error::failed(format!(
            "the guest failed its {} check: {}",
            failure.name, failure.outcome
        )));
    }

    let readiness = checks::readiness_of(checks::blocked_by(&record, &failed_fetches, None));
    record.schedule = Schedule::new(record.schedule.idle);
    record.last_wake = None;
    record.main = None;
    record.owes_start = record.workload.run.is_some();
    let mut draft = vm.recorder.draft().await;
    draft.record = record;
    if let Some(head) = &head {
        draft.replace_head(head);
    }
    draft.enter(Lifecycle::Running {
        process: running.machine.process().identity().clone(),
        head,
        readiness,
    });
    draft.commit().await?;
    vm.install(running);
    failpoint("boot.committed").unwrap_or_default();
    checks::warn_if_blocked(vm);
    main_command::clear_warning(vm);
    match main_command::start_if_owed(vm).await {
        Ok(()) => vm.set_checked(true),
        Err(error) => {
            vm.warn(format!("{}: {error}", vm.name()));
            // The next request opens a new session, and so tries again.
            vm.running()?.guest.close(error);
        }
    }
    Ok(())
}

/// The guest knows its read-only disks only by their order, so it is told where each belongs.
async fn mount_images(guest: &Guest, machine: &MachineSpec) -> Result<()> {
    if machine.mounts.is_empty() {
        return Ok(());
    }
    let mut argv = vec![AGENT_PATH.into(), "mount-images".into()];
    argv.extend(machine.mounts.iter().map(|mounted| mounted.mount.path.clone()));
    let mounted = guest.run_tool("mount", argv).await?;
    if mounted.status != 0 {
        return Err(Error::failed(mounted.stderr).hint("another path for that mount"));
    }
    Ok(())
}
