//! The tables that the catalog and the inventory have in common: reading them, comparing them, and
//! copying rows from one database to the other.

use rusqlite::{Connection, OptionalExtension, params_from_iter};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{SnapshotRecord, VmRow};
use crate::model::{Error, Result, VmId, VmState};

const VMS_PER_PAGE: u32 = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Table {
    Settings,
    Vms,
    Snapshots,
    ArchiveDebts,
}

/// Names one row.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct RowKey {
    pub table: Table,
    pub key: String,
}

/// A column that a table lacks is empty, and so is one that does not hold text.
#[derive(PartialEq)]
struct Row {
    key: String,
    json: String,
    vm: String,
}

struct Statements {
    select_all: &'static str,
    select_one: &'static str,
    /// Its parameters are the fields of `Row`, as many as it needs.
    put: &'static str,
    delete: &'static [&'static str],
}

impl Table {
    const ALL: [Self; 4] = [Self::Settings, Self::Vms, Self::Snapshots, Self::ArchiveDebts];

    fn statements(self) -> Statements {
        match self {
            Self::Settings => Statements {
                select_all: "SELECT key, value, '' FROM settings",
                select_one: "SELECT key, value, '' FROM settings WHERE key = ?",
                put: "INSERT OR REPLACE INTO settings VALUES (?1, ?2)",
                delete: &["DELETE FROM settings WHERE key = ?"],
            },
            Self::Vms => Statements {
                select_all: "SELECT id, record, '' FROM vms ORDER BY rowid",
                select_one: "SELECT id, record, '' FROM vms WHERE id = ?",
                put: "INSERT INTO vms VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2",
                delete: &["DELETE FROM vms WHERE id = ?", "DELETE FROM snapshots WHERE vm = ?"],
            },
            Self::Snapshots => Statements {
                select_all: "SELECT id, record, vm FROM snapshots ORDER BY rowid",
                select_one: "SELECT id, record, vm FROM snapshots WHERE id = ?",
                put: "INSERT INTO snapshots VALUES (?1, ?3, ?2) ON CONFLICT DO UPDATE SET record = ?2, vm = ?3",
                delete: &["DELETE FROM snapshots WHERE id = ?"],
            },
            Self::ArchiveDebts => Statements {
                select_all: "SELECT vm, '', '' FROM archive_debts",
                select_one: "SELECT vm, '', '' FROM archive_debts WHERE vm = ?",
                put: "INSERT OR IGNORE INTO archive_debts VALUES (?1)",
                delete: &["DELETE FROM archive_debts WHERE vm = ?"],
            },
        }
    }

    fn is_readable(self, row: &Row) -> bool {
        match self {
            Self::Settings => decode::<IgnoredAny>(&row.json).is_ok(),
            Self::Vms => decode_vm(&row.key, &row.json).is_ok(),
            Self::Snapshots => decode_snapshot(&row.key, &row.vm, &row.json).is_ok(),
            Self::ArchiveDebts => true,
        }
    }

    fn find(self, database: &Connection, key: &str) -> Result<Option<Row>> {
        Ok(database.prepare_cached(self.statements().select_one)?.query_row([key], read_row).optional()?)
    }

    fn for_each(self, database: &Connection, mut visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        let mut select = database.prepare(self.statements().select_all)?;
        select.query_map([], read_row)?.try_for_each(|row| visit(row?))
    }
}

/// A column's text. Anything else reads as empty, which no record is.
pub fn text<'a>(row: &'a rusqlite::Row, column: usize) -> &'a str {
    let bytes = row.get_ref(column).ok().and_then(|value| value.as_bytes().ok());
    str::from_utf8(bytes.unwrap_or_default()).unwrap_or_default()
}

fn read_row(row: &rusqlite::Row) -> rusqlite::Result<Row> {
    Ok(Row { key: text(row, 0).into(), json: text(row, 1).into(), vm: text(row, 2).into() })
}

pub fn decode<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| Error::damaged(error.to_string()))
}

fn decode_vm(id: &str, json: &str) -> Result<VmRow> {
    let vm: VmRow = decode(json)?;
    if vm.id.as_str() != id {
        return Err(Error::damaged("it describes another VM"));
    }
    let is_consistent = match vm.state {
        VmState::Running => vm.process.is_some(),
        VmState::Hibernated => vm.head.is_some(),
        VmState::Expired | VmState::Removed => vm.head.is_some() || vm.reason.is_some(),
        VmState::Failed => true,
        VmState::Creating | VmState::Hibernating | VmState::Restoring => false,
    };
    if !is_consistent {
        return Err(Error::damaged(format!("it lacks what a VM that is {} has", vm.state)));
    }
    Ok(vm)
}

fn decode_snapshot(id: &str, vm: &str, json: &str) -> Result<SnapshotRecord> {
    let snapshot: SnapshotRecord = decode(json)?;
    if snapshot.id.as_str() != id || snapshot.vm.as_str() != vm {
        return Err(Error::damaged("it describes another snapshot"));
    }
    Ok(snapshot)
}

/// A VM whose own record, or that of one of its snapshots, cannot be read.
#[derive(Debug, Clone, PartialEq)]
pub struct UnreadableVm {
    pub id: VmId,
    pub error: Error,
}

/// A VM with its snapshots, oldest first.
pub type LoadedVm = Result<(VmRow, Vec<SnapshotRecord>), UnreadableVm>;

/// Reads all VMs a page at a time, so that neither memory nor a lock is held for the whole fleet.
#[derive(Default)]
pub struct VmCursor {
    last_rowid: i64,
}

impl VmCursor {
    /// The page is empty once every VM has been read.
    pub fn next_page(&mut self, database: &Connection) -> Result<Vec<LoadedVm>> {
        let mut select = database
            .prepare_cached("SELECT id, record, rowid FROM vms WHERE rowid > ? ORDER BY rowid LIMIT ?")?;
        let mut select_snapshots =
            database.prepare_cached("SELECT id, record FROM snapshots WHERE vm = ? ORDER BY rowid")?;
        let mut rows = select.query((self.last_rowid, VMS_PER_PAGE))?;
        let mut page = Vec::new();
        while let Some(row) = rows.next()? {
            self.last_rowid = row.get(2)?;
            let id = text(row, 0);
            let snapshots = select_snapshots.query_map([id], |snapshot| {
                let snapshot_id = text(snapshot, 0);
                Ok(decode_snapshot(snapshot_id, id, text(snapshot, 1)).map_err(|error| {
                    error.context(format!("the record of {snapshot_id}, a snapshot of {id}, is damaged"))
                }))
            })?;
            let snapshots = snapshots.collect::<rusqlite::Result<Result<Vec<SnapshotRecord>>>>()?;
            let vm = decode_vm(id, text(row, 1))
                .map_err(|error| error.context(format!("the record of {id} is damaged")));
            page.push(match (vm, snapshots) {
                (Ok(vm), Ok(mut snapshots)) => {
                    snapshots.shrink_to_fit();
                    Ok((vm, snapshots))
                }
                (Err(error), _) | (_, Err(error)) => Err(UnreadableVm {
                    id: serde_json::from_value(id.into())?,
                    error: error
                        .safe("its data is kept, and other VMs are not affected")
                        .hint("torpor repair"),
                }),
            });
        }
        Ok(page)
    }
}

pub fn for_each_vm(database: &Connection, mut visit: impl FnMut(LoadedVm)) -> Result<()> {
    let mut cursor = VmCursor::default();
    loop {
        let page = cursor.next_page(database)?;
        if page.is_empty() {
            return Ok(());
        }
        page.into_iter().for_each(&mut visit);
    }
}

/// The keys of the settings that cannot be read.
pub fn unreadable_settings(database: &Connection) -> Result<Vec<String>> {
    let mut keys = Vec::new();
    Table::Settings.for_each(database, |row| {
        if !Table::Settings.is_readable(&row) {
            keys.push(row.key);
        }
        Ok(())
    })?;
    Ok(keys)
}

/// A row that must be copied or deleted for one database to match another.
pub struct Difference {
    pub row: RowKey,
    /// One of the two rows cannot be read, so damage explains the difference.
    pub is_damage: bool,
}

/// What `to` must take over from `from`, in the order to copy it. A damaged row never replaces another.
pub fn differences(from: &Connection, to: &Connection) -> Result<Vec<Difference>> {
    let mut found = Vec::new();
    for table in Table::ALL {
        table.for_each(from, |row| {
            let is_damage = match table.find(to, &row.key)? {
                None => false,
                Some(other) if other == row || !table.is_readable(&row) => return Ok(()),
                Some(other) => !table.is_readable(&other),
            };
            found.push(Difference { row: RowKey { table, key: row.key }, is_damage });
            Ok(())
        })?;
        table.for_each(to, |row| {
            if table.find(from, &row.key)?.is_none() {
                found.push(Difference { row: RowKey { table, key: row.key }, is_damage: false });
            }
            Ok(())
        })?;
    }
    Ok(found)
}

/// Copies a row, or deletes it from `to` if `from` has none.
pub fn copy_row(from: &Connection, to: &Connection, RowKey { table, key }: &RowKey) -> Result<()> {
    let statements = table.statements();
    if let Some(row) = table.find(from, key)? {
        let mut put = to.prepare_cached(statements.put)?;
        let count = put.parameter_count();
        put.execute(params_from_iter(&[row.key, row.json, row.vm][..count]))?;
    } else {
        for delete in statements.delete {
            to.prepare_cached(delete)?.execute([key])?;
        }
    }
    Ok(())
}

/// Makes `to` match `from`, except that a damaged row never replaces another.
pub fn copy_all(from: &Connection, to: &Connection) -> Result<()> {
    differences(from, to)?.iter().try_for_each(|difference| copy_row(from, to, &difference.row))
}
