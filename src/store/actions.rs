//! The catalog's actions and audit log. What their records hold is the gate's business.

use rusqlite::params;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Catalog, Transaction};
use crate::host::digest::Digest;
use crate::model::retention::Moment;
use crate::model::{ActionId, Context, Result, VmId};

/// What an action is looked up by.
pub struct ActionRow<'a> {
    pub id: &'a ActionId,
    pub vm: &'a VmId,
    pub open: bool,
    pub key: Option<Digest>,
    /// Set once it has started.
    pub likeness: Option<Digest>,
    /// When an ended one next needs looking at.
    pub due: Option<Moment>,
}

fn millis(moment: Moment) -> i64 {
    moment.since(Moment::default()).as_millis().try_into().unwrap_or(i64::MAX)
}

impl Catalog {
    pub fn action<T: DeserializeOwned>(&self, id: &ActionId) -> Result<Option<T>> {
        Ok(self.select("SELECT record FROM actions WHERE id = ?", [id.as_str()])?.pop())
    }

    /// Every open action and the latest `recent` of all, oldest first.
    pub fn actions<T: DeserializeOwned>(&self, recent: u32) -> Result<Vec<T>> {
        let sql = "SELECT record FROM actions WHERE rowid IN (
            SELECT rowid FROM actions WHERE open
            UNION SELECT rowid FROM (SELECT rowid FROM actions ORDER BY rowid DESC LIMIT ?)
        ) ORDER BY rowid";
        self.select(sql, [recent])
    }

    /// A VM's latest actions, newest first.
    pub fn actions_of<T: DeserializeOwned>(&self, vm: &VmId, limit: u32) -> Result<Vec<T>> {
        self.select(
            "SELECT record FROM actions WHERE vm = ? ORDER BY rowid DESC LIMIT ?",
            params![vm.as_str(), limit],
        )
    }

    pub fn action_with_key<T: DeserializeOwned>(&self, vm: &VmId, key: Digest) -> Result<Option<T>> {
        let sql = "SELECT record FROM actions WHERE vm = ? AND key = ?";
        Ok(self.select(sql, [vm.as_str(), &key.to_string()])?.pop())
    }

    /// The latest started actions of one likeness, newest first.
    pub fn actions_like<T: DeserializeOwned>(&self, likeness: Digest, limit: u32) -> Result<Vec<T>> {
        let sql = "SELECT record FROM actions WHERE likeness = ? ORDER BY rowid DESC LIMIT ?";
        self.select(sql, params![likeness.to_string(), limit])
    }

    pub fn actions_due<T: DeserializeOwned>(&self, now: Moment, limit: u32) -> Result<Vec<T>> {
        self.select("SELECT record FROM actions WHERE due <= ? LIMIT ?", params![millis(now), limit])
    }

    /// The lines after `seq`, as they are stored.
    pub fn audit_lines(&self, after: u64, limit: u32) -> Result<Vec<(u64, String)>> {
        let sql = "SELECT json_array(seq, CAST(line AS TEXT)) FROM audit WHERE seq > ? ORDER BY seq LIMIT ?";
        self.select(sql, params![i64::try_from(after).unwrap_or(i64::MAX), limit])
    }

    /// Removes overwritten rows from the write-ahead log. `secure_delete` does so for the file itself.
    pub fn forget_history(&self) -> Result<()> {
        let checkpoint = || self.connection.lock().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
        tokio::task::block_in_place(checkpoint).context("cannot empty the catalog's log")
    }
}

impl Transaction<'_> {
    pub fn put_action(&self, row: &ActionRow, record: &impl Serialize) -> Result<()> {
        let sql = "INSERT INTO actions VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
            ON CONFLICT (id) DO UPDATE SET open = ?3, key = ?4, likeness = ?5, due = ?6, record = ?7";
        let (key, likeness) = (row.key.map(String::from), row.likeness.map(String::from));
        let (due, record) = (row.due.map(millis), serde_json::to_string(record)?);
        self.execute(sql, params![row.id.as_str(), row.vm.as_str(), row.open, key, likeness, due, record])
    }

    pub fn delete_action(&self, id: &ActionId) -> Result<()> {
        self.execute("DELETE FROM actions WHERE id = ?", [id.as_str()])
    }

    pub fn add_audit_line(&self, seq: u64, line: &str) -> Result<()> {
        self.execute("INSERT INTO audit VALUES (?, ?)", params![i64::try_from(seq).unwrap_or(i64::MAX), line])
    }
}
