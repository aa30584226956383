//! Brings a VM back from the archive, and finds out whether another host has adopted it.

use std::time::Duration;

use crate::fleet::archive::no_entry;
use crate::fleet::request::Refusal;
use crate::fleet::vm::driver::Driver;
use crate::host::{facts, failpoint::failpoint};
use crate::model::{Context, Error, EventType, Result, VmState};
use crate::store::ArchiveMark;
use crate::store::archive::{Archive, Entry};

/// How long the wake of a local VM waits to hear whether another host has adopted it.
const ADOPTION_PATIENCE: Duration = Duration::from_secs(1);

pub fn mark(vm: &Driver) -> ArchiveMark {
    vm.record().archive.as_deref().cloned().unwrap_or_default()
}

/// An adoption that the record knows of is never forgotten.
pub async fn set_mark(vm: &Driver, mut mark: ArchiveMark) -> Result<()> {
    mark.adopted_by = mark.adopted_by.or(vm.record().adopted_by().cloned());
    vm.recorder.update(|record| record.archive = Some(Box::new(mark))).await
}

/// The VM's entry in the archive, unless another host owns it.
pub async fn own_entry(vm: &Driver, archive: &Archive) -> Result<Entry> {
    let entry = vm.interruptible(archive.entry(&vm.id)).await?.ok_or_else(no_entry)?;
    if archive.owns(&entry) { Ok(entry) } else { Err(note_adoption(vm, entry.host).await) }
}

/// Makes a VM that is away a cold one again. Call it before anything reads the VM's snapshots.
pub async fn bring_back(vm: &Driver) -> Result<()> {
    if !vm.record().is_away() {
        return Ok(());
    }
    let fetched = fetch(vm).await.context("cannot fetch it");
    vm.set_phase(None);
    fetched.inspect_err(|_| vm.services.housekeeper.note_garbage(&vm.record().namespace))
}

async fn fetch(vm: &Driver) -> Result<()> {
    vm.begin_starting(VmState::Restoring)?;
    let _artifacts = vm.services.housekeeper.use_artifacts();
    let link = &vm.services.archive;
    let archive = vm.interruptible(link.open()).await?;
    let mut entry = own_entry(vm, &archive).await?;
    entry.snapshots = vm.entry(|entry| entry.snapshots().cloned().collect()).unwrap_or_default();
    entry.vm.head = vm.record().lifecycle.head().cloned();
    let progress = link.transfer_progress(&vm.id, format!("fetching {} from the archive", vm.name()));
    let home = vm.shared.settings().home.clone();
    let _chunks = vm.interruptible(archive.fetch(&vm.shared.store, &entry, &home, &progress)).await?;
    let latest = archive.claim(entry).await?;
    if !archive.owns(&latest) {
        return Err(note_adoption(vm, latest.host).await);
    }
    failpoint("archive.claimed")?;
    set_mark(vm, ArchiveMark { term: latest.term, is_away: false, ..mark(vm) }).await
}

/// Call it before a guest starts. A VM with failover may run only once it is confirmed.
pub async fn lift_fence(vm: &Driver) -> Result<()> {
    if !vm.shared.is_fenced(&vm.record()) {
        return Ok(());
    }
    confirm(vm).await.context("it has failover, and so needs the lease in the archive")
}

/// Begins a new term under a valid lease, so that no adoption which is under way can succeed.
pub async fn confirm(vm: &Driver) -> Result<()> {
    let link = &vm.services.archive;
    let period = vm.interruptible(link.hold_lease()).await?;
    let archive = vm.interruptible(link.open()).await?;
    // Nobody can adopt a VM that has no entry yet.
    if let Some(mut entry) = vm.interruptible(archive.entry(&vm.id)).await? {
        if archive.owns(&entry) {
            entry = vm.interruptible(archive.claim(entry)).await?;
        }
        if !archive.owns(&entry) {
            return Err(note_adoption(vm, entry.host).await);
        }
        set_mark(vm, ArchiveMark { term: entry.term, ..mark(vm) }).await?;
    }
    vm.shared.lease.confirm(&vm.id, period);
    if !vm.shared.lease.allows(&vm.id, vm.shared.clock.now()) {
        return Err(Error::unavailable("the lease lapsed meanwhile").hint("the same again"));
    }
    Ok(())
}

/// The host that has adopted a local VM, as far as the archive says so quickly.
pub async fn find_adopter(vm: &Driver) -> Option<String> {
    let link = &vm.services.archive;
    if vm.record().archive.is_none() || link.is_cut_off() {
        return None;
    }
    let asked = async {
        let archive = link.open().await.ok()?;
        // An entry can be large, and no other host writes in this one's term.
        if archive.highest_term(&vm.id).await.ok()?? == mark(vm).term {
            return None;
        }
        let entry = archive.entry(&vm.id).await.ok()??;
        (!archive.owns(&entry)).then_some(entry.host)
    };
    tokio::time::timeout(ADOPTION_PATIENCE, asked).await.ok()?
}

/// Records that another host owns the VM, and returns the refusal that requests get from now on.
pub async fn note_adoption(vm: &Driver, host: String) -> Error {
    if vm.record().adopted_by().is_none() {
        let mut draft = vm.recorder.draft().await;
        draft.record.archive = Some(Box::new(ArchiveMark { adopted_by: Some(host.clone()), ..mark(vm) }));
        draft.record.renew = false;
        draft.record.schedule.wakes_at = None;
        draft.commit_or_remember().await;
        let message = format!("the host {host} has adopted {}", vm.name());
        // That is how every move in a cluster ends.
        if vm.record().is_away() && facts::node_name().is_some() {
            vm.note(EventType::Archive, message);
        } else {
            vm.warn(message);
        }
    }
    Refusal::adopted(&vm.record())
}
