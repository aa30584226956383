//! The archive tier: VMs in an object store, where they outlive their host.
//!
//! `vms/ID/TERM` is a VM's entry. Whoever created its highest term owns the VM, and a term is created
//! by a conditional write. `homes/HOME/NAMESPACE/` is a prefix for data, which only that home writes.
//! `leases/HOME` changes for as long as that home runs VMs with failover.

mod bucket;
mod encryption;
mod prefix;

use std::collections::BTreeMap;

pub use bucket::Access;
use bucket::Bucket;
use futures_util::{StreamExt, stream};
pub use prefix::{Contents, Upload};
use serde::{Deserialize, Serialize};

use super::{ArchiveMark, SnapshotRecord, VmRow};
use crate::model::retention::Moment;
use crate::model::units::Span;
use crate::model::{Context, Error, ErrorKind, ImageInfo, Result, SnapshotId, Timestamp, VmId};

const MARKER: &str = "torpor-archive";
/// How many small requests are under way at a time.
const AT_ONCE: usize = 16;

pub struct Archive {
    bucket: Bucket,
    /// Names this home among all that use the archive.
    pub home: String,
    cache: parking_lot::Mutex<prefix::Cache>,
}

/// All that another host needs to know of a VM.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(skip)]
    pub term: u64,
    pub home: String,
    pub host: String,
    /// The VM is only in the archive, and its owner will start a new term before waking it.
    pub is_at_rest: bool,
    /// One instant, on the clock of the moments below and as a date.
    pub clock: (Moment, Timestamp),
    pub vm: VmRow,
    pub snapshots: Vec<SnapshotRecord>,
    pub image: Option<ImageInfo>,
    pub contents: Contents,
    /// The records of its actions, which only the gate reads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub actions: Vec<serde_json::Value>,
}

/// What a home last wrote to show that it lives.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LeaseRenewal {
    pub duration: Span,
    /// Sets each renewal apart, so that no host has to trust another's clock.
    nonce: u64,
}

impl Entry {
    pub fn head(&self) -> Option<&SnapshotRecord> {
        self.snapshots.iter().find(|snapshot| Some(&snapshot.id) == self.vm.head.as_ref())
    }

    /// Whether this entry is newer than the local VM, as when the home was restored from a backup.
    pub fn is_ahead_of(&self, vm: &VmRow, snapshots: &[SnapshotRecord], mark: Option<&ArchiveMark>) -> bool {
        let latest = snapshots.iter().map(|snapshot| snapshot.since).fold(vm.since, Moment::max);
        // Until an adopted VM is first written, its entry is on another host's clock.
        let has_own_clock = mark.is_none_or(|mark| mark.written.is_some());
        // A VM with failover begins terms while it stays here, and a crash may keep one from its mark.
        let has_later_term = !self.vm.failover && self.term > mark.map_or(1, |mark| mark.term);
        self.is_at_rest
            || has_later_term
            || (has_own_clock && self.head().is_some_and(|head| head.since > latest))
    }

    fn name(&self) -> String {
        entry_name(&self.vm.id, self.term)
    }

    /// An entry's ids become paths and keys, so they are checked like any other input.
    pub(super) fn decode(bytes: &[u8], id: &VmId, term: u64) -> Result<Self> {
        let entry = Self {
            term,
            ..serde_json::from_slice(bytes).map_err(|error| Error::damaged(error.to_string()))?
        };
        let is_own = |snapshot: &SnapshotRecord| {
            snapshot.vm == *id && SnapshotId::parse(snapshot.id.as_str()).is_some()
        };
        if entry.vm.id != *id || entry.head().is_none() || !entry.snapshots.iter().all(is_own) {
            return Err(Error::damaged("it does not describe that VM"));
        }
        Ok(entry)
    }
}

fn entry_name(id: &VmId, term: u64) -> String {
    format!("vms/{id}/{term}")
}

impl Archive {
    /// Fails unless the store honours conditional writes, and all who use it have the same key.
    ///
    /// With `must_exist`, a place that seems empty is an error, and no new archive is created there.
    pub async fn open(access: Access, home: String, must_exist: bool) -> Result<Self> {
        let bucket = Bucket::open(access)?;
        if !must_exist && bucket.find(MARKER).await?.is_none() {
            bucket.create(MARKER, b"").await?;
            if bucket.create(MARKER, b"").await? {
                bucket.delete(MARKER).await?;
                return Err(Error::failed(format!(
                    "the archive {} ignores conditional writes",
                    bucket.url()
                ))
                .hint("a store that honours If-None-Match"));
            }
        }
        let archive = Self { bucket, home, cache: Default::default() };
        archive.check_presence().await.map(|()| archive)
    }

    /// A share that is no longer mounted looks like an empty archive, and takes writes on this host's own disk.
    pub async fn check_presence(&self) -> Result<()> {
        self.bucket.find(MARKER).await?.map(drop).ok_or_else(|| {
            Error::unavailable(format!("the archive {} is gone: it has no {MARKER}", self.bucket.url()))
                .hint("mount it again, or set an archive.url that is new")
        })
    }

    pub fn is_opened_with(&self, access: &Access) -> bool {
        self.bucket.access == *access
    }

    pub fn owns(&self, entry: &Entry) -> bool {
        entry.home == self.home
    }

    /// The highest term of every VM.
    pub async fn terms(&self) -> Result<BTreeMap<VmId, u64>> {
        let mut terms = BTreeMap::<VmId, u64>::new();
        for name in self.bucket.list("vms").await?.keys() {
            let parsed =
                name.split_once('/').and_then(|(id, term)| Some((VmId::parse(id)?, parse_term(term)?)));
            if let Some((id, term)) = parsed {
                terms.entry(id).and_modify(|highest| *highest = term.max(*highest)).or_insert(term);
            }
        }
        Ok(terms)
    }

    /// A VM's terms, in rising order.
    async fn terms_of(&self, id: &VmId) -> Result<Vec<u64>> {
        let mut terms = Vec::from_iter(
            self.bucket.list(&format!("vms/{id}")).await?.keys().filter_map(|name| parse_term(name)),
        );
        terms.sort_unstable();
        Ok(terms)
    }

    async fn read(&self, id: VmId, term: u64) -> Result<Entry> {
        let name = entry_name(&id, term);
        Entry::decode(&self.bucket.get(&name).await?, &id, term)
            .with_context(|| format!("{name} in the archive"))
    }

    pub async fn highest_term(&self, id: &VmId) -> Result<Option<u64>> {
        Ok(self.terms_of(id).await?.last().copied())
    }

    /// A VM's current entry, which is that of its highest term.
    pub async fn entry(&self, id: &VmId) -> Result<Option<Entry>> {
        let Some(term) = self.highest_term(id).await? else { return Ok(None) };
        self.read(id.clone(), term).await.map(Some)
    }

    /// Every VM's current entry, without its actions. One that is damaged is an error in its place.
    pub async fn entries(&self) -> Result<Vec<Result<Entry>>> {
        let mut read =
            stream::iter(self.terms().await?).map(|(id, term)| self.read(id, term)).buffered(AT_ONCE);
        let mut entries = Vec::new();
        while let Some(entry) = read.next().await {
            match entry {
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                entry => entries.push(entry.map(|entry| Entry { actions: Vec::new(), ..entry })),
            }
        }
        Ok(entries)
    }

    /// Rewrites an entry in a term that this home holds. If another has begun since, nobody reads it.
    pub async fn write(&self, entry: &Entry) -> Result<()> {
        let name = entry.name();
        let bytes = serde_json::to_vec(entry)?;
        self.bucket.put(&name, &bytes).await?;
        self.bucket.get(&name).await?;
        self.check_presence().await
    }

    /// Tries to begin the term after `entry`'s for this home. Returns the current entry, whoever won.
    pub async fn claim(&self, entry: Entry) -> Result<Entry> {
        let home = self.home.clone();
        let host = crate::host::facts::host_name();
        let next = Entry { term: entry.term + 1, home, host, is_at_rest: false, ..entry };
        if self.bucket.create(&next.name(), &serde_json::to_vec(&next)?).await? {
            return Ok(next);
        }
        // The winner may be this very request, if it was sent twice.
        self.entry(&next.vm.id)
            .await?
            .ok_or_else(|| Error::not_found("it was deleted from the archive meanwhile"))
    }

    pub async fn renew_lease(&self, duration: Span) -> Result<()> {
        let renewal = LeaseRenewal { duration, nonce: u64::from_le_bytes(crate::host::random()) };
        self.bucket.put(&format!("leases/{}", self.home), &serde_json::to_vec(&renewal)?).await?;
        self.check_presence().await
    }

    pub async fn lease_of(&self, home: &str) -> Result<Option<LeaseRenewal>> {
        let Some(bytes) = self.bucket.find(&format!("leases/{home}")).await? else { return Ok(None) };
        serde_json::from_slice(&bytes).map(Some).map_err(|error| Error::damaged(format!("a lease: {error}")))
    }

    /// Deletes a VM's entry, unless another home owns it. Its data goes at the next `collect`.
    pub async fn discard(&self, id: &VmId) -> Result<()> {
        let Some(entry) = self.entry(id).await?.filter(|entry| self.owns(entry)) else { return Ok(()) };
        if self.owns(&self.claim(entry).await?) {
            for term in self.terms_of(id).await? {
                self.bucket.delete(&entry_name(id, term)).await?;
            }
        }
        Ok(())
    }
}

fn parse_term(name: &str) -> Option<u64> {
    name.parse::<u32>().ok().map(u64::from)
}
