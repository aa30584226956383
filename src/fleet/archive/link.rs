//! The connection to the archive, which the archivist and the actors of VMs share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::actions::ActionRecords;
use crate::fleet::lease::Period;
use crate::fleet::shared::Shared;
use crate::host::digest::Digest;
use crate::host::{self, facts};
use crate::image;
use crate::model::units::{Size, Span};
use crate::model::{Error, ErrorKind, Problem, Result, VmId};
use crate::store::archive::{Access, Archive, Contents, Entry};
use crate::store::{ArchiveMark, SnapshotRecord, VmRow};

const SHORTEST_LEASE: Duration = Duration::from_secs(4);
const HOME_ID_SETTING: &str = "home_id";
const LAST_URL_SETTING: &str = "archive_url";

pub struct ArchiveLink {
    shared: Arc<Shared>,
    opened: Mutex<Option<Arc<Archive>>>,
    /// Held through an upload, a collection or an adoption's claim. Its holder may wait for the actor of
    /// a listed VM, so such an actor never takes it.
    pub turn: tokio::sync::Mutex<()>,
    is_cut_off: AtomicBool,
    pub actions: OnceLock<Arc<dyn ActionRecords>>,
    /// Set once any VM here has failover.
    pub needs_lease: CancellationToken,
    /// Renewals must reach the archive in the order in which they are noted.
    renewing: tokio::sync::Mutex<()>,
}

/// A VM at one instant, as it is written to the archive.
pub struct Export {
    pub vm: VmRow,
    pub snapshots: Vec<SnapshotRecord>,
    actions: Vec<serde_json::Value>,
    /// The mark that the VM gets once the archive has this, apart from the term and the size.
    pub mark: ArchiveMark,
}

pub fn no_entry() -> Error {
    Error::damaged("the archive has no entry for it").hint("the archive.url that it was moved to")
}

impl ArchiveLink {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            opened: Mutex::default(),
            turn: Default::default(),
            is_cut_off: AtomicBool::new(false),
            actions: OnceLock::new(),
            needs_lease: CancellationToken::new(),
            renewing: Default::default(),
        }
    }

    /// Whether the archivist's last pass could not reach the archive.
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off.load(Ordering::Relaxed)
    }

    /// Returns whether it was cut off before.
    pub(super) fn set_cut_off(&self, is_cut_off: bool) -> bool {
        self.is_cut_off.swap(is_cut_off, Ordering::Relaxed)
    }

    /// Secrets are read again each time, so that a rotated one needs no reload.
    pub async fn open(&self) -> Result<Arc<Archive>> {
        let settings = self.shared.settings();
        let access = Access::read(&settings)?;
        let opened = self.opened.lock().clone();
        if let Some(archive) = opened.filter(|archive| archive.is_opened_with(&access)) {
            archive.check_presence().await?;
            return Ok(archive);
        }
        let catalog = &self.shared.store.catalog;
        let url = &settings.config.archive.url;
        let was_used = catalog.setting(LAST_URL_SETTING)? == *url;
        let holds_vms = was_used
            && !self.shared.registry.collect(|entry| entry.record.archive.as_ref().map(drop)).is_empty();
        let archive = Arc::new(Archive::open(access, self.home_id()?, holds_vms).await?);
        if !was_used {
            catalog.commit(|transaction| transaction.put_setting(LAST_URL_SETTING, url))?;
        }
        Ok(self.opened.lock().insert(archive).clone())
    }

    pub fn lease_duration(&self) -> Duration {
        self.shared.settings().config.archive.lease.0.max(SHORTEST_LEASE)
    }

    pub async fn renew_lease(&self) -> Result<()> {
        let duration = self.lease_duration();
        let renew = async {
            let _turn = self.renewing.lock().await;
            let archive = self.open().await?;
            let begun = self.shared.clock.now();
            archive.renew_lease(Span(duration)).await?;
            self.shared.lease.note_renewal(begun, self.shared.clock.now(), duration);
            Ok(())
        };
        // One request that hangs must leave time for another.
        let renewed = tokio::time::timeout(duration / 4, renew).await;
        renewed.unwrap_or_else(|_| Err(Error::unavailable("the archive did not answer in time")))
    }

    /// Renews the lease if it has lapsed, and has it kept from now on.
    pub async fn hold_lease(&self) -> Result<Period> {
        let period = || self.shared.lease.period(self.shared.clock.now());
        if period().is_none() {
            self.renew_lease().await?;
        }
        self.needs_lease.cancel();
        period().ok_or_else(|| Error::unavailable("the lease lapsed as it was renewed"))
    }

    pub fn home_id(&self) -> Result<String> {
        let _one_at_a_time = self.opened.lock();
        let catalog = &self.shared.store.catalog;
        if let Some(id) = catalog.setting(HOME_ID_SETTING)? {
            return Ok(id);
        }
        let id = format!("{:016x}", u64::from_le_bytes(host::random()));
        catalog.commit(|transaction| transaction.put_setting(HOME_ID_SETTING, &id))?;
        Ok(id)
    }

    /// Nothing for a VM that has no place in the archive: a temporary fork, an adopted VM, or one with no snapshot.
    pub fn export(&self, id: &VmId) -> Result<Option<Export>> {
        let found = self.shared.registry.read(id, |entry| {
            let safe = (entry.head()?.manifest, entry.captured_until()?);
            Some((entry.record.clone(), Vec::from_iter(entry.snapshots().cloned()), safe))
        });
        let Some((record, snapshots, safe)) = found.flatten() else { return Ok(None) };
        if record.temporary.is_some() || record.adopted_by().is_some() {
            return Ok(None);
        }
        let vm = VmRow { process: None, last_wake: None, main: None, archive: None, ..record.to_row() };
        let is_away = record.is_away();
        let url = &self.shared.settings().config.archive.url;
        let actions = match self.actions.get() {
            Some(actions) => tokio::task::block_in_place(|| actions.export(id))?,
            None => Vec::new(),
        };
        let mut described = serde_json::to_vec(&(url, &vm, &snapshots, is_away))?;
        for action in &actions {
            serde_json::to_writer(&mut described, action)?;
        }
        let written = Some(Digest::of(&described));
        let mark = ArchiveMark { is_away, written, safe: Some(safe), ..ArchiveMark::default() };
        Ok(Some(Export { vm, snapshots, actions, mark }))
    }

    /// Writes a VM's entry in a term that this home holds, and returns the mark for the VM's record.
    pub async fn write_entry(
        &self,
        archive: &Archive,
        export: Export,
        term: u64,
        contents: Contents,
    ) -> Result<ArchiveMark> {
        let Export { vm, snapshots, actions, mark } = export;
        let bytes = contents.bytes;
        let entry = Entry {
            term,
            home: archive.home.clone(),
            host: facts::host_name(),
            is_at_rest: mark.is_away,
            clock: (self.shared.clock.now(), host::now()),
            image: image::describe(
                &self.shared.settings(),
                &vm.namespace,
                vm.hardware.image_name(&vm.image),
                vm.hardware.base_image,
            ),
            vm,
            snapshots,
            contents,
            actions,
        };
        archive.write(&entry).await?;
        Ok(ArchiveMark { term, bytes, ..mark })
    }

    /// Returns a function that tells clients how a transfer is getting on, once a second at most.
    pub fn transfer_progress(&self, id: &VmId, doing: String) -> impl Fn(u64, u64) + Sync {
        let told_at = Mutex::new(None::<Instant>);
        move |done, total| {
            let mut told_at = told_at.lock();
            if told_at.is_none_or(|told_at| told_at.elapsed() >= Duration::from_secs(1)) {
                *told_at = Some(Instant::now());
                self.shared.bus.progress(Some(id), &format!("{doing}: {} of {}", Size(done), Size(total)));
            }
        }
    }

    /// Checks that the archive has every object of the VMs that are only there.
    pub async fn verify(&self) -> Vec<Problem> {
        let away = self.shared.registry.collect(|entry| {
            (entry.record.is_away() && entry.record.adopted_by().is_none()).then(|| entry.record.clone())
        });
        let mut problems = Vec::new();
        for record in away {
            let problem = |detail| Problem {
                snapshot: record.lifecycle.head().cloned(),
                vm: Some(record.full_name().to_string()),
                detail,
                repaired: false,
            };
            match self.missing_objects(&record.id).await {
                Ok(names) => {
                    problems.extend(
                        names.iter().map(|name| problem(format!("{name} is missing from the archive"))),
                    );
                }
                Err(error) => {
                    problems.push(problem(error.message));
                    if error.kind == ErrorKind::Unavailable {
                        break;
                    }
                }
            }
        }
        problems
    }

    async fn missing_objects(&self, id: &VmId) -> Result<Vec<String>> {
        let archive = self.open().await?;
        let entry = archive.entry(id).await?.ok_or_else(no_entry)?;
        archive.missing(&entry.contents).await
    }
}
