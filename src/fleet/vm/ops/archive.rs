//! A VM's own steps into the archive, and its arrival from another host.

use std::collections::BTreeSet;

use super::{fetch, sleep};
use crate::fleet::archive::ArrivingActions;
use crate::fleet::commit::Changes;
use crate::fleet::request::{Adoption, ArchiveStep};
use crate::fleet::vm::driver::Driver;
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::model::{Error, EventType, Result, VmState};
use crate::store::ArchiveMark;

pub async fn perform(vm: &mut Driver, step: ArchiveStep) -> Result<()> {
    match step {
        ArchiveStep::Mark(mark) => note_copy(vm, mark).await,
        ArchiveStep::SetFailover(has_failover) => set_failover(vm, has_failover).await,
        ArchiveStep::Leave(archived) => leave(vm, &archived).await,
        ArchiveStep::RewriteEntry => rewrite_entry(vm).await,
        ArchiveStep::Fetch => fetch::bring_back(vm).await,
        ArchiveStep::Surrender(host) => {
            fetch::note_adoption(vm, host).await;
            // What the guest did here since its last copy is kept in a snapshot.
            sleep::hibernate_if_running(vm, None).await
        }
    }
}

async fn note_copy(vm: &Driver, mark: ArchiveMark) -> Result<()> {
    if vm.record().failover && mark.term < fetch::mark(vm).term {
        vm.services.archivist.note_changes([vm.id.clone()]);
        return Err(Error::conflict("it began a new term during the upload").hint("the same again"));
    }
    fetch::set_mark(vm, mark).await
}

async fn set_failover(vm: &Driver, has_failover: bool) -> Result<()> {
    if has_failover && vm.state() == VmState::Running {
        fetch::confirm(vm).await?;
    } else if has_failover {
        vm.services.archive.hold_lease().await?;
    } else {
        withdraw_from_failover(vm).await?;
    }
    vm.recorder.update(|record| record.failover = has_failover).await
}

/// A VM that will run without the lease must not leave an entry that says otherwise. The sender has the turn.
async fn withdraw_from_failover(vm: &Driver) -> Result<()> {
    let archive = vm.interruptible(vm.services.archive.open()).await?;
    let entry = vm.interruptible(archive.entry(&vm.id)).await?;
    let Some(mut entry) = entry.filter(|entry| archive.owns(entry)) else { return Ok(()) };
    // No export has this digest, so the entry is written again whenever the VM is next mirrored.
    let written = Some(Digest::of(&[]));
    fetch::set_mark(vm, ArchiveMark { term: entry.term, written, ..fetch::mark(vm) }).await?;
    entry.vm.failover = false;
    archive.write(&entry).await
}

/// Lets go of the local copy, if the archive has all of it.
async fn leave(vm: &Driver, archived: &BTreeSet<Digest>) -> Result<()> {
    let is_all_archived =
        vm.entry(|entry| entry.snapshots().all(|snapshot| archived.contains(&snapshot.manifest)));
    if vm.state() != VmState::Hibernated || is_all_archived != Some(true) {
        return Err(Error::conflict("it was woken during the upload").hint("the same again"));
    }
    fetch::set_mark(vm, ArchiveMark { is_away: true, ..fetch::mark(vm) }).await?;
    failpoint("archive.left").unwrap_or_default();
    vm.note(EventType::Archive, format!("moved {} to the archive", vm.name()));
    vm.services.housekeeper.trim_warm_now();
    // The VM is safe there already, and the archivist tries this again.
    if let Err(error) = rewrite_entry(vm).await {
        tracing::warn!("{}: {error}", vm.name());
    }
    Ok(())
}

/// Tells the archive of a change to a VM that is away. Such a change can only have dropped data, never added any.
async fn rewrite_entry(vm: &Driver) -> Result<()> {
    let link = &vm.services.archive;
    let Some(export) = link.export(&vm.id)? else { return Ok(()) };
    let archive = vm.interruptible(link.open()).await?;
    let entry = fetch::own_entry(vm, &archive).await?;
    let mark = link.write_entry(&archive, export, entry.term, entry.contents).await?;
    fetch::set_mark(vm, mark).await
}

pub async fn adopt(vm: &Driver, adoption: Adoption) -> Result<()> {
    let adopted = try_adopt(vm, adoption).await;
    if adopted.is_ok()
        && let Some(actions) = vm.services.archive.actions.get()
    {
        actions.resume(&vm.id);
    }
    if let Err(error) = adopted {
        vm.services.committer.apply(Changes { deleted_vms: vec![vm.id.clone()], ..Changes::default() });
        return Err(error.safe("the archive has it still, and nothing was changed here"));
    }
    vm.services.ports.publish(&vm.record(), Default::default());
    if vm.record().failover {
        vm.services.archive.needs_lease.cancel();
    }
    vm.note(EventType::Archive, format!("adopted {}", vm.name()));
    Ok(())
}

/// Everything is fetched before the claim, so a failure on the way leaves the VM with its owner.
async fn try_adopt(vm: &Driver, Adoption { entry, record, snapshots }: Adoption) -> Result<()> {
    let _artifacts = vm.services.housekeeper.use_artifacts();
    let link = &vm.services.archive;
    let archive = link.open().await?;
    let progress = link.transfer_progress(&vm.id, format!("fetching {} from the archive", vm.name()));
    let _chunks = archive.fetch(&vm.shared.store, &entry, &vm.shared.settings().home, &progress).await?;
    let _turn = link.turn.lock().await;
    let is_exact = entry.is_at_rest;
    // Its owner may have held it, removed it or denied an action meanwhile, none of which begins a term.
    if is_exact && archive.entry(&vm.id).await?.is_some_and(|now| now.term == entry.term && now != entry) {
        return Err(Error::conflict("it was changed during the fetch").hint("the same again"));
    }
    let latest = archive.claim(entry).await?;
    if !archive.owns(&latest) {
        return Err(Error::conflict(format!("the host {} took it first", latest.host)));
    }
    failpoint("adopt.claimed")?;
    if let Some(actions) = link.actions.get() {
        let (their_moment, date) = latest.clock;
        let clocks = (their_moment, vm.shared.clock.moment_of(date));
        let arriving = ArrivingActions { vm: &vm.id, records: &latest.actions, is_exact, clocks };
        tokio::task::block_in_place(|| actions.import(arriving))?;
    }
    let mut draft = vm.recorder.draft().await;
    draft.record = record;
    let mark = ArchiveMark { term: latest.term, bytes: latest.contents.bytes, ..ArchiveMark::default() };
    draft.record.archive = Some(Box::new(mark));
    draft.changes.snapshots = snapshots;
    draft.changes.archive_debts.push((vm.id.clone(), false));
    draft.commit().await
}
