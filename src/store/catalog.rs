//! The SQLite catalog. A commit here is the moment at which a change becomes true.
//!
//! Each durable commit is then copied to the inventory. A catalog that is behind the inventory can be
//! read, and refuses every commit until it has been repaired.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::{Connection, Params, params};
use serde::de::DeserializeOwned;
use tokio::task::block_in_place;

use super::generation::Generation;
use super::health::{Condition, Survey};
use super::inventory::Inventory;
use super::records::millis;
use super::reserve::{Purpose, Reserve};
use super::tables::{self, UnreadableVm, VmCursor};
use super::transaction::Transaction;
use super::{ActionSelection, MeterRecord, SnapshotRecord, VmRow, database, schema};
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::model::retention::Moment;
use crate::model::{
    ActionId, Context, Delivery, Error, ErrorKind, Name, Restore, Result, Timestamp, VmId, VmRef,
};

pub struct Catalog {
    databases: Mutex<Databases>,
    reserve: Arc<Reserve>,
    health: Result<()>,
}

struct Databases {
    catalog: Connection,
    /// Absent while the catalog is behind, because it then holds the only true records.
    inventory: Option<Inventory>,
}

#[derive(Clone, Copy, PartialEq)]
enum Durability {
    Synced,
    Lazy,
}

impl Catalog {
    /// A missing or damaged catalog is an error, because an empty one would have every snapshot collected.
    pub(super) fn open(home: &Path, reserve: Arc<Reserve>) -> Result<Self> {
        let mut survey = Survey::at_start(home)?;
        let health = survey.health();
        if survey.condition == Condition::Behind
            && let Some(source) = survey.catalog.take()
        {
            let databases = Mutex::new(Databases { catalog: source.connection, inventory: None });
            return Ok(Self { databases, reserve, health });
        }
        health?;
        let is_in_step = survey.is_in_step();
        let has_inventory = survey.inventory.is_some();
        drop(survey);

        let path = schema::catalog_path(home);
        let catalog = connect(&path).with_context(|| format!("cannot open {}", path.display()))?;
        if !has_inventory {
            database::remove(&schema::inventory_path(home))?;
        }
        let databases = Databases { catalog, inventory: Some(Inventory::open(home, is_in_step)?) };
        let catalog = Self { databases: Mutex::new(databases), reserve, health: Ok(()) };
        catalog.update_inventory()?;
        Ok(catalog)
    }

    pub(super) fn health(&self) -> Result<()> {
        self.health.clone()
    }

    /// The change is durable when this returns.
    pub fn commit<T>(&self, change: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        self.transact(Durability::Synced, change)
    }

    /// For history that a power cut may cost its last lines. It waits for no disk, and reaches the
    /// inventory with the next durable commit.
    pub fn commit_lazily<T>(&self, change: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        self.transact(Durability::Lazy, change)
    }

    fn transact<T>(
        &self,
        durability: Durability,
        change: impl FnOnce(&Transaction) -> Result<T>,
    ) -> Result<T> {
        self.health()?;
        let committed = block_in_place(|| {
            let Databases { catalog, inventory } = &mut *self.databases.lock();
            let transaction = Transaction::default();
            let result = change(&transaction)?;
            let purpose = transaction.purpose();
            self.reserve.with_room(purpose, || write(catalog, &transaction, durability))?;
            let Some(inventory) = inventory else { return Ok(result) };
            inventory.note_changes(transaction.into_changed_rows());
            if durability == Durability::Synced {
                // The change is true by now, so a failure to copy it must not be reported as its own.
                let copied = failpoint("catalog.committed")
                    .and_then(|()| inventory.catch_up(catalog, &self.reserve, purpose));
                copied.unwrap_or_else(|error| tracing::warn!("{error}; the next change tries again"));
            }
            Ok(result)
        });
        committed.map_err(|error| explain(error, "cannot write the catalog"))
    }

    /// An empty commit makes the lazy ones before it durable, and then copies them.
    fn update_inventory(&self) -> Result<()> {
        let has_backlog = self.databases.lock().inventory.as_ref().is_some_and(Inventory::has_backlog);
        if has_backlog { self.commit(|_| Ok(())) } else { Ok(()) }
    }

    /// Leaves each database whole in its own file, so that a copy of that file alone lacks nothing.
    pub(super) fn close(&self) -> Result<()> {
        self.update_inventory()?;
        block_in_place(|| {
            let Databases { catalog, inventory: Some(inventory) } = &*self.databases.lock() else {
                return Ok(());
            };
            let checkpoint = || database::checkpoint(catalog).and_then(|()| inventory.checkpoint());
            self.reserve.with_room(Purpose::Routine, checkpoint).context("cannot empty the catalog's log")
        })
    }

    /// Removes overwritten rows from the write-ahead log. `secure_delete` does so for the file itself.
    pub fn forget_history(&self) -> Result<()> {
        self.health()?;
        block_in_place(|| database::checkpoint(&self.databases.lock().catalog))
            .context("cannot empty the catalog's log")
    }

    /// Gives `visit` each VM with its snapshots, oldest first, and returns the VMs that cannot be read.
    ///
    /// No lock is held while `visit` runs, so it may use the catalog.
    pub fn load_vms(&self, mut visit: impl FnMut(VmRow, Vec<SnapshotRecord>)) -> Result<Vec<UnreadableVm>> {
        let mut cursor = VmCursor::default();
        let mut unreadable = Vec::new();
        loop {
            let page = self.read(|catalog| cursor.next_page(catalog))?;
            if page.is_empty() {
                return Ok(unreadable);
            }
            for loaded in page {
                match loaded {
                    Ok((vm, snapshots)) => visit(vm, snapshots),
                    Err(vm) => unreadable.push(vm),
                }
            }
        }
    }

    pub fn setting<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.select("SELECT value FROM settings WHERE key = ?", [key])?.pop())
    }

    /// The values of the settings whose keys start with `prefix`.
    pub fn settings_under<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<T>> {
        self.select_readable("SELECT value FROM settings WHERE substr(key, 1, length(?1)) = ?1", [prefix])
    }

    /// The VMs that were deleted here, and may still be in the archive.
    pub fn archive_debts(&self) -> Result<Vec<VmId>> {
        self.select("SELECT json_quote(vm) FROM archive_debts", [])
    }

    pub fn meters(&self) -> Result<Vec<MeterRecord>> {
        self.select_readable("SELECT record FROM meters", [])
    }

    /// The latest wakes, oldest first.
    pub fn restores(&self, limit: u32) -> Result<Vec<Restore>> {
        let sql = "SELECT record FROM restores WHERE rowid > (SELECT max(rowid) FROM restores) - ?";
        self.select_readable(sql, [limit])
    }

    pub fn action<T: DeserializeOwned>(&self, id: &ActionId) -> Result<Option<T>> {
        Ok(self.select("SELECT record FROM actions WHERE id = ?", [id.as_str()])?.pop())
    }

    /// Every open action and the latest `recent` of all, oldest first.
    pub fn actions<T: DeserializeOwned>(&self, recent: u32) -> Result<Vec<T>> {
        let sql = "SELECT record FROM actions WHERE rowid IN (
            SELECT rowid FROM actions WHERE open
            UNION SELECT rowid FROM (SELECT rowid FROM actions ORDER BY rowid DESC LIMIT ?)
        ) ORDER BY rowid";
        self.select_readable(sql, [recent])
    }

    /// The row numbers of the selected actions, oldest first, for `actions_in_rows`.
    pub fn select_actions(&self, selection: &ActionSelection) -> Result<Vec<i64>> {
        let ActionSelection { state, vm, namespaces, before, limit } = selection;
        // The columns narrow the search before any record is parsed.
        let only_open = if state.is_some_and(|state| !state.has_ended()) { "open AND" } else { "" };
        let sql = format!(
            "SELECT CAST(rowid AS TEXT) FROM actions WHERE {only_open} (?1 IS NULL OR vm = ?1)
            AND (?2 IS NULL OR rowid < (SELECT rowid FROM actions WHERE id = ?2))
            AND CASE WHEN coalesce(?3, ?4, ?6) IS NULL THEN 1 WHEN NOT json_valid(record) THEN 0 ELSE
                (?3 IS NULL OR record ->> '$.action.state' = ?3)
                AND (?4 IS NULL OR (record ->> '$.action.namespace' = ?4 AND record ->> '$.action.vm' = ?5))
                AND (?6 IS NULL OR record ->> '$.action.namespace' IN (SELECT value FROM json_each(?6)))
            END ORDER BY rowid DESC LIMIT ?7"
        );
        let (id, name) = match vm {
            Some(VmRef::Id(id)) => (Some(id.as_str()), None),
            Some(VmRef::Name(name)) => (None, Some(name)),
            None => (None, None),
        };
        let parameters = params![
            id,
            before.as_ref().map(ActionId::as_str),
            state.map(|state| state.as_str()),
            name.map(|name| name.namespace.as_str()),
            name.map(|name| name.name.as_str()),
            namespaces.as_ref().map(serde_json::to_string).transpose()?,
            limit.map_or(-1, i64::from),
        ];
        let mut rows: Vec<i64> = self.select(&sql, parameters)?;
        rows.reverse();
        Ok(rows)
    }

    pub fn actions_in_rows<T: DeserializeOwned>(&self, rows: &[i64]) -> Result<Vec<T>> {
        let sql = "SELECT record FROM actions WHERE rowid IN (SELECT value FROM json_each(?)) ORDER BY rowid";
        self.select_readable(sql, [serde_json::to_string(rows)?])
    }

    /// A VM's latest actions, newest first.
    pub fn actions_of<T: DeserializeOwned>(&self, vm: &VmId, limit: u32) -> Result<Vec<T>> {
        self.select_readable(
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
        self.select_readable("SELECT record FROM actions WHERE due <= ? LIMIT ?", params![millis(now), limit])
    }

    /// The lines after `seq`, as they are stored.
    pub fn audit_lines(&self, after: u64, limit: u32) -> Result<Vec<(u64, String)>> {
        let sql = "SELECT json_array(seq, CAST(line AS TEXT)) FROM audit WHERE seq > ? ORDER BY seq LIMIT ?";
        self.select(sql, params![i64::try_from(after).unwrap_or(i64::MAX), limit])
    }

    /// The audit log's latest entry of one kind.
    pub fn last_audit_entry<T: DeserializeOwned>(&self, event: &str) -> Result<Option<T>> {
        let sql =
            "SELECT CAST(line AS TEXT) FROM audit WHERE iif(json_valid(line), line ->> '$.event', NULL) = ?
            ORDER BY seq DESC LIMIT 1";
        Ok(self.select_readable(sql, [event])?.pop())
    }

    /// The number of the last line that the audit log holds, or zero.
    pub fn last_audit_seq(&self) -> Result<u64> {
        Ok(self.select("SELECT CAST(coalesce(max(seq), 0) AS TEXT) FROM audit", [])?.pop().unwrap_or(0))
    }

    /// The actions whose records have a value at a JSON path, such as `$.undo`.
    pub fn actions_with(&self, path: &str) -> Result<Vec<ActionId>> {
        let sql = "SELECT json_quote(id) FROM actions WHERE json_valid(record) AND record ->> ? IS NOT NULL";
        self.select(sql, [path])
    }

    /// New messages in their order, and then retries by when they are due.
    pub fn next_delivery(&self, receiver: &Name) -> Result<Option<Delivery>> {
        let sql = "SELECT record FROM deliveries WHERE receiver = ? ORDER BY due, seq LIMIT 1";
        Ok(self.select(sql, [receiver.as_str()])?.pop())
    }

    /// For each receiver that has a queue, when its oldest message was made.
    pub fn oldest_deliveries(&self) -> Result<Vec<(Name, Timestamp)>> {
        let sql = "SELECT json_array(receiver, min(created)) FROM deliveries GROUP BY receiver";
        let oldest = self.select::<(Name, u64)>(sql, [])?.into_iter();
        Ok(oldest.map(|(receiver, millis)| (receiver, Timestamp::from_millis(millis))).collect())
    }

    fn read<T>(&self, read: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        block_in_place(|| read(&self.databases.lock().catalog))
            .map_err(|error| explain(error, "cannot read the catalog"))
    }

    fn select<T: DeserializeOwned>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        self.read(|catalog| decode_rows(catalog, sql, params)?.into_iter().collect())
    }

    /// For lists in which a damaged row should cost only itself.
    fn select_readable<T: DeserializeOwned>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        let mut readable = Vec::new();
        for record in self.read(|catalog| decode_rows(catalog, sql, params))? {
            match record {
                Ok(record) => readable.push(record),
                Err(error) => tracing::warn!("a damaged record of the catalog is left out: {error}"),
            }
        }
        Ok(readable)
    }
}

fn connect(path: &Path) -> Result<Connection> {
    let mut catalog = database::open(path, "FULL", schema::CATALOG)?;
    // An action's exact command must leave the file when it leaves its row.
    catalog.execute_batch("PRAGMA secure_delete = ON")?;
    // Ids are random, so a large fleet's indexes are read all over. 8 MiB holds those of 100,000 VMs.
    catalog.execute_batch("PRAGMA cache_size = -8192")?;
    if Generation::read(&catalog)?.is_none() {
        let transaction = catalog.transaction()?;
        Generation::first().install(&transaction)?;
        transaction.commit()?;
    }
    Ok(catalog)
}

fn write(catalog: &mut Connection, changes: &Transaction, durability: Durability) -> Result<()> {
    let is_synced = durability == Durability::Synced;
    catalog.pragma_update(None, "synchronous", if is_synced { "FULL" } else { "NORMAL" })?;
    let transaction = catalog.transaction()?;
    changes.write(&transaction)?;
    if is_synced {
        // An old catalog must also show as behind if all that it lacks is a step of an action.
        Generation::advance(&transaction)?;
    }
    Ok(transaction.commit()?)
}

fn decode_rows<T: DeserializeOwned>(
    catalog: &Connection,
    sql: &str,
    params: impl Params,
) -> Result<Vec<Result<T>>> {
    let mut statement = catalog.prepare_cached(sql)?;
    let rows = statement.query_map(params, |row| Ok(tables::decode(tables::text(row, 0))))?;
    Ok(rows.collect::<rusqlite::Result<_>>()?)
}

fn explain(error: Error, doing: &str) -> Error {
    let error = error.context(doing);
    if error.kind == ErrorKind::Damaged { error.hint("torpor repair") } else { error }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Store;
    use crate::store::transaction::DELIVERIES_KEPT;

    fn delivery(id: impl ToString) -> Delivery {
        let (created_at, due) = Default::default();
        Delivery { id: id.to_string(), body: "{}".into(), created_at, attempts: 0, due }
    }

    #[test]
    fn a_queue_is_bounded_puts_retries_last_and_leaves_other_queues_alone() {
        let directory = tempfile::tempdir().unwrap();
        let catalog = Store::open(directory.path()).unwrap().catalog;
        let full = "full".parse().unwrap();
        let other = "other".parse().unwrap();
        let next = |receiver| catalog.next_delivery(receiver).unwrap().map(|next| next.id);
        let filled = catalog.commit(|transaction| {
            (0..2).try_for_each(|_| transaction.add_delivery(&other, &delivery("only")))?;
            (0..DELIVERIES_KEPT + 5).try_for_each(|id| transaction.add_delivery(&full, &delivery(id)))
        });
        filled.unwrap();
        assert_eq!(next(&full).unwrap(), "5");
        let retry = Delivery { due: Timestamp::from_millis(1), ..delivery(5) };
        catalog.commit(|transaction| transaction.postpone_delivery(&full, &retry)).unwrap();
        assert_eq!(next(&full).unwrap(), "6");

        assert_eq!(next(&other).unwrap(), "only");
        catalog.commit(|transaction| transaction.delete_delivery(&other, "only")).unwrap();
        assert_eq!(next(&other), None);
    }
}
