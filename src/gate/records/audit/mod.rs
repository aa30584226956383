//! The audit log: who did what, and from where.
//!
//! A chain cannot show that its own end is missing. So its head is also kept in the catalog's settings
//! and in a file beside the catalog.

mod chain;
mod entry;
mod inbox;
mod timeline;

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use chain::{Check, Findings, Link};
pub use entry::{Entry, Operation};
pub use inbox::leave_for_audit;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::block_in_place;

use crate::fleet::History;
use crate::gate::secrets::Redacted;
use crate::host::digest::Digest;
use crate::host::files;
use crate::model::{AuditEntry, AuditEvent, AuditPosition, Error, Result};
use crate::store::{Store, Transaction};

const HEAD_SETTING: &str = "audit";
const POLICY_SETTING: &str = "policy";
const HEAD_FILE: &str = "audit.head";
const PAGE: u32 = 1000;
/// How long an operation's entry may wait for the disk.
const SYNC_AFTER: Duration = Duration::from_secs(1);

pub struct AuditLog {
    store: Arc<Store>,
    history: Arc<History>,
    home: PathBuf,
    head: Mutex<Head>,
    needs_sync: Notify,
}

struct Head {
    position: AuditPosition,
    /// Whether the latest entry would outlast a power cut.
    is_synced: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Durability {
    Synced,
    Lazy,
}

impl AuditLog {
    /// It goes on from the furthest head that is known, so that lost entries leave a gap for good.
    pub fn open(store: Arc<Store>, history: Arc<History>, home: &Path) -> Result<Self> {
        let in_file = files::read_limited(&home.join(HEAD_FILE), 1 << 10).ok();
        let in_file = in_file.and_then(|bytes| serde_json::from_slice::<AuditPosition>(&bytes).ok());
        let in_catalog = store.catalog.setting::<AuditPosition>(HEAD_SETTING).ok().flatten();
        let mut position =
            in_catalog.into_iter().chain(in_file).max_by_key(|head| head.seq).unwrap_or_default();
        // Lines past the head would keep any new one from being written.
        while let Some((seq, line)) = store.catalog.audit_lines(position.seq, PAGE)?.pop() {
            let hash = serde_json::from_str::<Link>(&line).map(|link| link.hash).unwrap_or_default();
            position = AuditPosition { seq, hash };
        }
        let head = Mutex::new(Head { position, is_synced: true });
        Ok(Self { store, history, home: home.into(), head, needs_sync: Notify::new() })
    }

    /// Commits entries together with the change that they describe.
    pub(super) fn append_with(
        &self,
        entries: Vec<Entry>,
        change: impl FnOnce(&Transaction) -> Result<()>,
    ) -> Result<()> {
        self.commit(&mut self.head.lock(), entries, Durability::Synced, change)
    }

    /// Writes an entry without waiting for the disk, so that a wake does not. It outlasts a crash of the
    /// orchestrator at once, and a power cut within a second. A failure is only logged, because a full disk
    /// must not stop the verbs that make room.
    pub fn append_lazily(&self, entry: Entry) {
        let appended =
            block_in_place(|| self.commit(&mut self.head.lock(), vec![entry], Durability::Lazy, |_| Ok(())));
        appended.unwrap_or_else(|error| tracing::error!("cannot write the audit log: {error}"));
        self.needs_sync.notify_one();
    }

    fn commit(
        &self,
        head: &mut Head,
        entries: Vec<Entry>,
        durability: Durability,
        change: impl FnOnce(&Transaction) -> Result<()>,
    ) -> Result<()> {
        let mut position = head.position.clone();
        let mut for_timeline = Vec::new();
        let write = |transaction: &Transaction| {
            change(transaction)?;
            for mut entry in entries.into_iter().map(Entry::into_bounded) {
                let line = chain::link(&position, &mut entry)?;
                transaction.add_audit_line(entry.seq, &line)?;
                for_timeline.extend(timeline::entry_for(&entry));
                position = AuditPosition { seq: entry.seq, hash: entry.hash };
                transaction.put_setting(HEAD_SETTING, &position)?;
            }
            Ok(())
        };
        match durability {
            Durability::Synced => self.store.catalog.commit(write)?,
            Durability::Lazy => self.store.catalog.commit_lazily(write)?,
        }
        for_timeline.into_iter().for_each(|entry| self.history.add(entry));
        *head = Head { position, is_synced: durability == Durability::Synced };
        // After a power cut, a file that was ahead of the catalog would read as entries that were deleted.
        if head.is_synced
            && let Err(error) = self.write_head_file(&head.position)
        {
            tracing::warn!("cannot write {HEAD_FILE}: {error}");
        }
        Ok(())
    }

    /// The text only ever grows, and may lag after a power cut, so one write in place is enough.
    fn write_head_file(&self, position: &AuditPosition) -> Result<()> {
        let path = self.home.join(HEAD_FILE);
        let file = std::fs::File::options().write(true).create(true).truncate(false).open(path)?;
        Ok(file.write_all_at(&serde_json::to_vec(position)?, 0)?)
    }

    /// Makes every entry durable.
    pub fn sync(&self) {
        let synced = block_in_place(|| {
            let head = &mut *self.head.lock();
            if head.is_synced {
                Ok(())
            } else {
                self.commit(head, Vec::new(), Durability::Synced, |_| Ok(()))
            }
        });
        synced.unwrap_or_else(|error| tracing::warn!("cannot sync the audit log: {error}"));
    }

    pub async fn sync_forever(&self) {
        loop {
            self.needs_sync.notified().await;
            tokio::time::sleep(SYNC_AFTER).await;
            self.sync();
        }
    }

    /// Adds the entries that verbs left while working on the home's files.
    pub fn collect_inbox(&self) {
        if self.store.health().is_err() {
            return;
        }
        block_in_place(|| {
            let head = &mut *self.head.lock();
            for (file, entry) in inbox::waiting(&self.home) {
                match self.commit(head, vec![entry], Durability::Synced, |_| Ok(())) {
                    Ok(()) => files::discard(&file),
                    Err(error) => return tracing::error!("cannot write the audit log: {error}"),
                }
            }
        });
    }

    /// Declares the entries that were lost with a former catalog.
    pub(super) fn declare_repair(&self) -> Result<()> {
        let head = &mut *self.head.lock();
        let mut entry = Entry::new(AuditEvent::CatalogRepaired, None, None);
        let loss = chain::describe_loss(self.store.catalog.last_audit_seq()?, head.position.seq);
        entry.detail = loss.map(Redacted::trusted);
        self.commit(head, vec![entry], Durability::Synced, |_| Ok(()))
    }

    /// The digest of the policy file that the log last recorded.
    pub fn last_policy(&self) -> Result<Option<Digest>> {
        self.store.catalog.setting(POLICY_SETTING)
    }

    pub fn record_policy(&self, digest: Digest) -> Result<()> {
        let detail = Redacted::trusted(format!("its file's BLAKE3 digest is {digest}"));
        let entry = Entry::new(AuditEvent::PolicyChanged, None, None).with_detail(detail);
        self.append_with(vec![entry], |transaction| transaction.put_setting(POLICY_SETTING, &digest))
    }

    /// Some of the lines after `after`, each with its number. There are none at the end.
    pub fn lines(&self, after: u64) -> Result<Vec<(u64, String)>> {
        self.store.catalog.audit_lines(after, PAGE)
    }

    /// Deletes the entries up to `last`, whose hash shows that the caller has a copy of them. It blocks.
    pub fn drop_through(&self, last: AuditPosition, by: String, from: &str) -> Result<()> {
        let seq = last.seq;
        let line = self.store.catalog.audit_lines(seq.saturating_sub(1), 1)?.pop();
        let Some((_, line)) = line.filter(|(number, _)| *number == seq) else {
            return Err(Error::not_found(format!("the audit log has no entry {seq}")));
        };
        if !serde_json::from_str::<Link>(&line).is_ok_and(|link| link.hash == last.hash) {
            return Err(Error::conflict(format!("entry {seq} has another hash than the one given")));
        }
        // Dropping entries must not be a way to remove the traces of a forgery.
        if let Some(problem) = self.check_through(&last)?.problems.into_iter().next() {
            return Err(Error::damaged(problem).hint("torpor verify"));
        }
        let detail = Redacted::trusted(format!("the entries up to {seq} were exported and deleted"));
        let mut entry = Entry::new(AuditEvent::EntriesDropped, Some(by), Some(from)).with_detail(detail);
        entry.facts.dropped = Some(last);
        self.append_with(vec![entry], |transaction| transaction.delete_audit_lines_through(seq))
    }

    /// Checks the log's chain. This call blocks.
    pub fn verify(&self) -> Result<Findings> {
        let head = self.head.lock().position.clone();
        self.check_through(&head)
    }

    fn check_through(&self, last: &AuditPosition) -> Result<Findings> {
        let declaration =
            self.store.catalog.last_audit_entry::<AuditEntry>(AuditEvent::EntriesDropped.as_str())?;
        let mut check = Check::after(declaration.and_then(|entry| entry.dropped).unwrap_or_default());
        loop {
            let mut lines = self.lines(check.seq())?;
            lines.retain(|(seq, _)| *seq <= last.seq);
            if lines.is_empty() {
                return Ok(check.end(last));
            }
            for (seq, line) in &lines {
                check.line(*seq, line);
            }
        }
    }
}
