//! Starts a machine from one of a VM's snapshots. Its workloads are frozen, and the catalog knows nothing of it.

use std::sync::Arc;

use crate::fleet::capacity::MemoryClaim;
use crate::fleet::record::Lifecycle;
use crate::fleet::vm::driver::{DiskUse, Driver, Running};
use crate::host;
use crate::model::{Capability, Result};
use crate::runtime::{Instance, RestoreSource, Runtime, Stages};
use crate::store::{Part, SnapshotRecord};

/// Whether the guest may run before its memory is unpacked, which pays only if somebody waits for it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Paging {
    Allowed,
    Forbidden,
}

/// Whether the VM is hibernated in this very snapshot.
pub fn sleeps_in(vm: &Driver, snapshot: &SnapshotRecord) -> bool {
    matches!(&vm.record().lifecycle, Lifecycle::Hibernated(asleep) if asleep.head == snapshot.id)
}

pub fn check_backend_is_allowed(vm: &Driver, snapshot: &SnapshotRecord) -> Result<()> {
    vm.shared
        .settings()
        .config
        .backends
        .check_allowed(&vm.record().namespace, snapshot.origin.hardware.backend)
}

/// Fails if this host lacks something that the snapshot needs.
pub fn check_can_restore(vm: &Driver, snapshot: &SnapshotRecord) -> Result<()> {
    let record = vm.record();
    check_backend_is_allowed(vm, snapshot)?;
    let runtime = vm.services.runtimes.of(&snapshot.origin.hardware);
    runtime.check_can_restore(&snapshot.origin, &record.full_name(), &record.image)
}

/// How much a load copies, which is nothing for a backend that maps a snapshot's memory.
pub async fn copied_bytes(vm: &Driver, snapshot: &SnapshotRecord) -> Result<u64> {
    if snapshot.origin.hardware.backend.has(Capability::SharedMemory) {
        return Ok(0);
    }
    let (chunks, manifest) = (vm.chunks()?, snapshot.manifest);
    host::blocking(move || Ok(chunks.manifest(&manifest)?.part(Part::Memory)?.length)).await
}

pub async fn load(vm: &Driver, snapshot: &SnapshotRecord, paging: Paging) -> Result<(Instance, Stages)> {
    let runtime = runtime_for(vm, snapshot)?;
    let copied_bytes = copied_bytes(vm, snapshot).await?;
    restore(vm, &*runtime, snapshot, paging, copied_bytes).await
}

/// A standby has asked for `copied_bytes` already, to see whether it fits in memory.
pub async fn load_for_standby(vm: &Driver, snapshot: &SnapshotRecord, copied_bytes: u64) -> Result<Instance> {
    let runtime = runtime_for(vm, snapshot)?;
    let (instance, _) = restore(vm, &*runtime, snapshot, Paging::Forbidden, copied_bytes).await?;
    Ok(instance)
}

fn runtime_for(vm: &Driver, snapshot: &SnapshotRecord) -> Result<Arc<dyn Runtime>> {
    check_can_restore(vm, snapshot)?;
    vm.runtime_with_room(&snapshot.origin.hardware)
}

async fn restore(
    vm: &Driver,
    runtime: &dyn Runtime,
    snapshot: &SnapshotRecord,
    paging: Paging,
    copied_bytes: u64,
) -> Result<(Instance, Stages)> {
    if copied_bytes > 0 {
        // One copy is read from and then deleted. The other becomes the guest's files.
        vm.services.disk.check_room_for_files(2 * copied_bytes)?;
    }
    let record = vm.record();
    let source = RestoreSource {
        origin: &snapshot.origin,
        manifest: snapshot.manifest,
        namespace: &record.namespace,
        lease: vm.shared.store.warm.lease(snapshot.manifest)?,
        is_shared: vm.shared.registry.heads(&snapshot.manifest).asleep > u32::from(sleeps_in(vm, snapshot)),
        directory_has_disk: record.lifecycle.has_loose_disk(),
        may_page_lazily: paging == Paging::Allowed,
    };
    let restored = runtime.restore(source, &vm.directory()).await?;
    for warning in restored.warnings {
        vm.warn(format!("{}: {warning}", vm.name()));
    }
    Ok((restored.instance, restored.stages))
}

/// Makes a loaded machine one whose later captures build on `snapshot`.
pub fn into_running(
    vm: &Driver,
    snapshot: &SnapshotRecord,
    instance: Instance,
    memory: MemoryClaim,
) -> Box<Running> {
    let runtime = vm.services.runtimes.of(&snapshot.origin.hardware);
    let mut running = Running::new(instance, &*runtime, memory);
    running.baseline = Some(snapshot.manifest);
    running.stored_disk = DiskUse::measure(&vm.directory(), running.machine.process());
    running
}
