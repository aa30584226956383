//! The two verbs that replace a VM's present state: rollback and reboot. Both first keep a snapshot of it.

use std::sync::Arc;
use std::time::Instant;

use super::capture::{self, Staged};
use super::load::{self, Paging};
use super::{boot, checks, fetch, guest, reimage, sleep, snapshots, wake};
use crate::fleet::capacity::Quota;
use crate::fleet::record::{Lifecycle, VmRecord};
use crate::fleet::request::{Arrival, Refusal, Sleep};
use crate::fleet::vm::driver::{Driver, Running};
use crate::guest::{Guest, blocking_failure};
use crate::host::{self, failpoint::failpoint, files};
use crate::model::idle::WakeCause;
use crate::model::lifecycle::Verb;
use crate::model::units::Size;
use crate::model::{
    Capability, Cause, Error, EventType, Mount, Name, RebootRequest, Restore, Result, SnapshotId, VmState,
    check_mounts, text,
};
use crate::runtime::{self, BaseImage, MachineRequest};
use crate::store::{MachineSpec, Part, SnapshotRecord, Tree};

pub async fn roll_back(vm: &mut Driver, id: SnapshotId, arrival: Arrival) -> Result<Restore> {
    let before = vm.record();
    let error = match try_roll_back(vm, &id, arrival).await {
        Ok(restore) => {
            vm.note(EventType::Rollback, format!("rolled {} back to {id}", vm.name()));
            return Ok(restore);
        }
        Err(error) => error,
    };
    if vm.record().epoch != before.epoch {
        let context = format!("{} was rolled back to {id}, but is not ready", vm.name());
        return Err(error.context(context).safe("a snapshot of what it replaced is kept"));
    }
    wake_again_if_it_ran(vm, &before).await;
    Err(vm.explain(Verb::Rollback, error))
}

async fn try_roll_back(vm: &mut Driver, id: &SnapshotId, arrival: Arrival) -> Result<Restore> {
    let target = snapshots::with_memory(vm, id)?;
    fetch::bring_back(vm).await?;
    load::check_can_restore(vm, &target)?;
    if load::sleeps_in(vm, &target) {
        return wake::restore(vm, target, arrival).await;
    }
    let target = snapshots::keep(vm, target).await?;
    vm.check_not_overtaken()?;
    set_aside(vm, Cause::Rollback).await?;
    failpoint("rollback.set-aside")?;
    wake::restore(vm, target, arrival).await
}

/// Leaves all of the VM's present state in its head, so that nothing is lost when the VM is replaced or removed.
pub async fn set_aside(vm: &mut Driver, cause: Cause) -> Result<()> {
    if vm.state() == VmState::Running {
        return sleep::sleep(vm, Sleep { cause, cold: true, force: true, ..Sleep::default() }).await;
    }
    if let Some(head) = vm.head() {
        snapshots::keep(vm, head).await?;
    }
    if vm.record().lifecycle.has_loose_disk() {
        store_loose_disk(vm, cause).await?;
    }
    Ok(())
}

/// Makes the disk that a failed VM left in its directory its head.
async fn store_loose_disk(vm: &Driver, cause: Cause) -> Result<()> {
    let disk = capture::whole_disk(vm);
    let mut stored = None;
    if disk.path.try_exists()? {
        stored = Some(capture::store(vm, &Staged { parts: vec![disk], ..Staged::default() }, cause).await?);
    } else {
        vm.warn(format!("the disk that {} failed with is gone", vm.name()));
    }
    let mut draft = vm.recorder.draft().await;
    if let Lifecycle::Failed(failure) = &mut draft.record.lifecycle {
        failure.has_loose_disk = false;
    }
    if let Some(stored) = &stored {
        draft.replace_head(&stored.record.id);
        draft.add_snapshot(SnapshotRecord { kept: true, ..stored.record.clone() });
    }
    draft.commit().await?;
    failpoint("disk.stored").unwrap_or_default();
    vm.clear_directory();
    Ok(())
}

/// After a failure, wakes a VM that was put to sleep only to be replaced.
async fn wake_again_if_it_ran(vm: &mut Driver, before: &VmRecord) {
    if before.state() == VmState::Running
        && vm.state() == VmState::Hibernated
        && let Some(head) = vm.head()
        && let Err(error) = wake::restore(vm, head, Arrival::now(WakeCause::Request)).await
    {
        tracing::warn!("cannot wake {} again: {error}", vm.name());
    }
}

pub async fn reboot(vm: &mut Driver, request: RebootRequest) -> Result<()> {
    let before = vm.record();
    if let Err(error) = try_reboot(vm, request).await {
        vm.clear_directory();
        wake_again_if_it_ran(vm, &before).await;
        return Err(vm.explain(Verb::Reboot, error));
    }
    vm.note(EventType::Reboot, format!("rebooted {}", vm.name()));
    Ok(())
}

async fn try_reboot(vm: &mut Driver, request: RebootRequest) -> Result<()> {
    let refusal = vm.record().machine.backend.require(Capability::Reboot);
    refusal.map_err(|error| error.hint(Refusal::way_back(&vm.record())))?;
    let config = &vm.shared.settings().config;
    let backend = config
        .backends
        .choose(&vm.record().namespace, None, config.backend)
        .unwrap_or_default()
        .or_one_with(Capability::Reboot);
    let chosen = match &request.snapshot {
        Some(id) => Some(snapshots::keep(vm, snapshots::with_disk(vm, id)?).await?),
        None => None,
    };
    let before = vm.record();
    let old = chosen.as_ref().map_or(&*before.machine, |snapshot| &snapshot.origin.hardware);
    let mut wanted = boot::check_sizes(
        BaseImage::Kept(old.base_image),
        request.memory.unwrap_or(Size(old.memory_bytes)),
        request.cpus.unwrap_or(old.cpus),
        request.disk.unwrap_or(Size(old.disk_bytes)),
    )?;
    if wanted.disk_bytes < old.disk_bytes {
        return Err(Error::invalid(format!("its disk holds {} and cannot shrink", Size(old.disk_bytes))));
    }
    wanted.mounts = mounts_after(&request, old, &before.namespace)?;
    fetch::bring_back(vm).await?;
    fetch::lift_fence(vm).await?;
    let claim = vm.services.memory.claim(&before, wanted.memory_bytes, Instant::now(), Quota::Applies);
    let memory = vm.interruptible(claim).await?;
    let _artifacts = vm.services.housekeeper.use_artifacts();
    let services = vm.services.clone();
    let mut machine = guest::minding_disk(vm, services.prepare_machine(backend, &wanted)).await?;
    let mut on_new_image = None;
    if let Some(name) = &request.image {
        let image = BaseImage::Named { namespace: before.namespace.clone(), name: name.clone() };
        let wanted = MachineRequest { image, ..wanted };
        on_new_image = Some(guest::minding_disk(vm, services.prepare_machine(backend, &wanted)).await?);
    }
    let image_name = request.image.or(old.image.clone());
    let runtime = vm.runtime_with_room(&machine)?;
    // A reboot is also the way out for a guest that cannot run, so a failure to flush is only reported.
    let flushed = if chosen.is_none() { flush_guest(vm).await } else { Ok(()) };
    vm.check_not_overtaken()?;
    if let Err(error) = flushed {
        vm.warn(format!("{} boots without the writes that its guest had not flushed: {error}", vm.name()));
    }
    set_aside(vm, Cause::Reboot).await?;
    failpoint("reboot.set-aside")?;

    vm.begin_starting(VmState::Creating)?;
    let source = chosen.or_else(|| vm.head()).ok_or_else(|| Error::damaged("it has no disk"))?;
    let (chunks, directory) = (vm.chunks()?, vm.directory());
    host::blocking(move || {
        files::create_private_dir(&directory)?;
        let disk = files::create(&directory.join(runtime::DISK_FILE))?;
        chunks.write_file(&disk, &Tree::default(), chunks.manifest(&source.manifest)?.part(Part::Disk)?)
    })
    .await?;
    let mut instance = runtime.boot(&machine, &vm.directory()).await?;
    if let Some(new) = on_new_image {
        instance = reimage::carry_workspace(vm, instance, &*runtime, &new).await?;
        machine = new;
    }
    machine.image = image_name;
    let mut record = VmRecord::clone(&vm.record());
    record.machine = Arc::new(machine);
    record.epoch += 1;
    boot::put_into_service(vm, Running::new(instance, &*runtime, memory), record, Some(source.id)).await
}

/// A mount that the request does not name keeps the contents that it has, even if its image was replaced.
fn mounts_after(
    request: &RebootRequest,
    old: &MachineSpec,
    namespace: &Name,
) -> Result<Vec<(Mount, BaseImage)>> {
    let mut kept = old.mounts.clone();
    for path in &request.unmount {
        if !old.mounts.iter().any(|mounted| mounted.mount.path == *path) {
            return Err(Error::not_found(format!("it has no mount on {}", text::quote(path))));
        }
        kept.retain(|mounted| mounted.mount.path != *path);
    }
    kept.retain(|mounted| request.mounts.iter().all(|new| new.path != mounted.mount.path));
    let mut mounts =
        Vec::from_iter(kept.into_iter().map(|mounted| (mounted.mount, BaseImage::Kept(mounted.digest))));
    for mount in &request.mounts {
        mounts.push((
            mount.clone(),
            BaseImage::Named { namespace: namespace.clone(), name: mount.image.clone() },
        ));
    }
    check_mounts(&Vec::from_iter(mounts.iter().map(|(mount, _)| mount.clone())))?;
    Ok(mounts)
}

/// Has the guest write out what only its memory holds, because only the disk is booted.
async fn flush_guest(vm: &mut Driver) -> Result<()> {
    match (vm.state(), vm.head()) {
        (VmState::Running, _) => guest::reach(vm).await?.sync().await,
        (VmState::Hibernated, Some(head)) => {
            recapture(vm, head, Cause::Reboot, async |guest| guest.sync().await).await
        }
        _ => Ok(()),
    }
}

/// Restores a sleeping VM with its workloads frozen, checks it, does `work`, and captures it afresh.
///
/// The catalog has the VM asleep throughout, so a failure or a crash leaves it in its former snapshot.
pub async fn recapture<Work: Future<Output = Result<()>>>(
    vm: &mut Driver,
    head: SnapshotRecord,
    cause: Cause,
    work: impl FnOnce(Guest) -> Work,
) -> Result<()> {
    let record = vm.record();
    let claim =
        vm.services.memory.claim(&record, head.origin.hardware.memory_bytes, Instant::now(), Quota::Waived);
    let memory = vm.interruptible(claim).await?;
    vm.begin_starting(VmState::Restoring)?;
    let cold = cause != Cause::Hibernate || !vm.shared.store.warm.has(&head.manifest);
    let recaptured = async {
        let (instance, _) = load::load(vm, &head, Paging::Forbidden).await?;
        let running = load::into_running(vm, &head, instance, memory);
        let guest = running.guest.clone();
        vm.running = Some(running);
        if let Some(failure) = blocking_failure(&guest.wake(&checks::wake_message(vm, &record)).await?) {
            return Err(Error::failed(format!("it failed its {} check: {}", failure.name, failure.outcome)));
        }
        work(guest).await?;
        failpoint("visit.checked")?;
        sleep::sleep(vm, Sleep { cause, cold, ..Sleep::default() }).await
    };
    let recaptured = recaptured.await;
    vm.shut_down(Error::unavailable("the VM is asleep")).await;
    vm.clear_directory();
    recaptured
}
