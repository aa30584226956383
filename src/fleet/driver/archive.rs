//! A VM's own steps into the archive and out of it.
//!
//! An entry says "at rest" only while the catalog has the VM away, and such a VM comes back only by
//! beginning a new term. So of a wake here and an adoption elsewhere, exactly one succeeds.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Driver;
use crate::fleet::archivist::no_entry;
use crate::fleet::roster::Changes;
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::model::{Context, Error, Result, VmState};
use crate::store::archive::{Archive, Entry};
use crate::store::{ArchiveMark, VmRow};

/// How long the wake of a local VM waits to hear whether another host has adopted it.
const ADOPTION_PATIENCE: Duration = Duration::from_secs(1);

impl Driver {
    fn mark(&self) -> ArchiveMark {
        self.record.archive.clone().unwrap_or_default()
    }

    pub fn set_mark(&mut self, mark: ArchiveMark) -> Result<()> {
        let adopted_by = mark.adopted_by.clone().or(self.record.adopted_by().cloned());
        let archive = Some(ArchiveMark { adopted_by, ..mark });
        self.commit(VmRow { archive, ..self.record.clone() }, Changes::default())
    }

    /// Lets go of the local copy, if the archive has all of it.
    pub async fn leave_for_archive(&mut self, archived: BTreeSet<Digest>) -> Result<()> {
        let is_whole =
            self.entry(|it| it.snapshots.iter().all(|held| archived.contains(&held.record.manifest)));
        if self.record.state != VmState::Hibernated || is_whole != Some(true) {
            return Err(Error::conflict("it was woken during the upload").hint("the same again"));
        }
        self.set_mark(ArchiveMark { is_away: true, ..self.mark() })?;
        failpoint("archive.left").unwrap_or_default();
        log::info!("moved {} to the archive", self.name());
        self.fleet.housekeeping.note_change(&self.record.namespace, true);
        self.trim().await;
        // It is safe there already, and the archivist tries this again.
        self.rewrite_entry().await.unwrap_or_else(|error| log::warn!("{}: {error}", self.name()));
        Ok(())
    }

    /// Tells the archive of a change to a VM that is away. That can only have dropped data, never added any.
    pub async fn rewrite_entry(&mut self) -> Result<()> {
        let Some(portrait) = self.fleet.portrait(&self.record.id).filter(|it| it.mark.is_away) else {
            return Ok(());
        };
        let archive = self.fleet.archive().await?;
        let entry = self.own_entry(&archive).await?;
        let mark = self.fleet.write_entry(&archive, portrait, entry.term, entry.contents).await?;
        self.set_mark(mark)
    }

    async fn own_entry(&mut self, archive: &Archive) -> Result<Entry> {
        let entry = archive.entry(&self.record.id).await?.ok_or_else(no_entry)?;
        if archive.owns(&entry) { Ok(entry) } else { Err(self.note_adoption(entry.host)) }
    }

    /// Makes a VM that is away a cold one again. Call it before anything reads its snapshots.
    pub async fn bring_back(&mut self) -> Result<()> {
        if !self.record.is_away() {
            return Ok(());
        }
        let fetched = self.fetch().await.context("cannot fetch it");
        self.set_phase(None);
        self.fleet.housekeeping.note_change(&self.record.namespace, fetched.is_err());
        fetched
    }

    async fn fetch(&mut self) -> Result<()> {
        // The phase also keeps its artifacts from being cleared as they arrive.
        self.begin_starting(VmState::Restoring)?;
        let (fleet, id) = (self.fleet.clone(), self.record.id.clone());
        let archive = fleet.archive().await?;
        let mut entry = self.own_entry(&archive).await?;
        entry.snapshots = self
            .entry(|it| it.snapshots.iter().map(|held| held.record.clone()).collect())
            .unwrap_or_default();
        entry.vm.head.clone_from(&self.record.head);
        let progress = fleet.transfer_progress(&id, format!("fetching {} from the archive", self.name()));
        let _pinned = archive.fetch(&fleet.store, &entry, &fleet.settings.home, &progress).await?;
        let counts = archive.claim(entry).await?;
        if !archive.owns(&counts) {
            return Err(self.note_adoption(counts.host));
        }
        failpoint("archive.claimed")?;
        self.set_mark(ArchiveMark { term: counts.term, is_away: false, ..self.mark() })
    }

    /// The host that has adopted a local VM, as far as the archive says so quickly.
    pub(super) async fn adopter(&self) -> Option<String> {
        self.record.archive.as_ref().filter(|_| !self.fleet.archivist.is_cut_off())?;
        let asked = async {
            let archive = self.fleet.archive().await.ok()?;
            archive.entry(&self.record.id).await.ok()?.filter(|it| !archive.owns(it)).map(|it| it.host)
        };
        tokio::time::timeout(ADOPTION_PATIENCE, asked).await.ok()?
    }

    /// Returns the refusal that requests get from now on.
    pub(super) fn note_adoption(&mut self, host: String) -> Error {
        if self.record.adopted_by().is_none() {
            let mut record = VmRow { renew: false, ..self.record.clone() };
            record.archive = Some(ArchiveMark { adopted_by: Some(host.clone()), ..self.mark() });
            record.schedule.wakes_at = None;
            // After a failure here the next poll finds the same.
            self.commit(record, Changes::default()).unwrap_or_else(|error| log::warn!("{error}"));
            self.fleet.warn(Some(&self.record.id), format!("the host {host} has adopted {}", self.name()));
        }
        self.adopted(&host)
    }

    pub(super) fn adopted(&self, host: &str) -> Error {
        let name = self.name();
        Error::conflict(format!("the host {host} has adopted it")).hint(match self.record.is_away() {
            true => format!("torpor rm {name} --purge, which leaves that host's VM alone"),
            false => format!("torpor fork {name} to go on from this host's copy, or torpor rm {name}"),
        })
    }

    /// Gives the VM up to the host that adopted it. What it did here since is kept in a snapshot.
    pub async fn surrender(&mut self, host: String) -> Result<Error> {
        let refusal = self.note_adoption(host);
        self.hibernate_if_running().await.map(|_| refusal)
    }
}
