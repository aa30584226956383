//! Rebuilds the catalog from the inventory, and from whatever the former catalog still holds.
//!
//! The new catalog is built in a file of its own, and takes the former one's place only when it is
//! whole. A repair that is cut short at any point can be run again.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, params_from_iter};
use serde::Serialize;

use super::generation::Generation;
use super::health::{Condition, Effort, Source, Survey};
use super::reserve::Purpose;
use super::schema::REPAIRED_SETTING;
use super::transaction::Transaction;
use super::{Chunks, SnapshotRecord, Store, VmRow, database, schema, tables};
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::{self, files};
use crate::model::config::RetentionConfig;
use crate::model::retention::{Anchor, Moment};
use crate::model::units::DAY;
use crate::model::{Context, Error, ErrorKind, FullName, Name, Result, VmId, VmState};

pub const TOKENS_SETTING: &str = "tokens";
pub const CLOCK_SETTING: &str = "clock";

/// What a repair did, or would do. VMs are given as `NAME` or `NAMESPACE/NAME`.
#[derive(Debug, Default, Serialize)]
pub struct RepairReport {
    /// What was wrong. If nothing was, nothing is changed.
    pub problem: Option<String>,
    pub dry_run: bool,
    /// The VMs that the former catalog lacked, or could not read.
    pub taken_back: Vec<String>,
    /// The VMs whose records were out of date.
    pub updated: Vec<String>,
    /// The VMs that the former catalog listed, and that have been deleted since.
    pub left_deleted: Vec<String>,
    /// The new names of VMs whose former names were taken while they could not be read.
    pub renamed: Vec<String>,
    /// The VMs with a countdown that starts afresh, because it had run out or was about to.
    pub countdowns_restarted: Vec<String>,
    /// What cannot be brought back, in sentences.
    pub lost: Vec<String>,
    /// The directory that the former catalog was moved to.
    pub former_catalog: Option<PathBuf>,
}

/// Says what `repair` would do. It changes nothing, so it may run beside an orchestrator.
pub fn plan_repair(home: &Path, retention: &RetentionConfig) -> Result<RepairReport> {
    let survey = Survey::take(home, Effort::Thorough)?;
    let mut report = RepairReport { problem: find_problem(&survey)?, dry_run: true, ..Default::default() };
    if report.problem.is_some() {
        let mut catalog = database::open_in_memory(schema::CATALOG)?;
        let vms = rebuild(&survey, &mut catalog, retention, &mut report)?;
        let open = |namespace: &Name| {
            Chunks::open_to_read(&schema::store_directory(home).join(namespace.as_str())).map(Into::into)
        };
        report.lost.extend(find_missing_data(&vms, open));
    }
    Ok(report)
}

/// The caller holds the home's lock.
pub fn repair(home: &Path, retention: &RetentionConfig) -> Result<RepairReport> {
    let draft = home.join("catalog.db.new");
    let (mut report, vms) = super::reserve_of(home)?.with_room(Purpose::Cleanup, || {
        let survey = Survey::take(home, Effort::Thorough)?;
        let mut report = RepairReport { problem: find_problem(&survey)?, ..Default::default() };
        if report.problem.is_none() {
            return Ok((report, Vec::new()));
        }
        database::remove(&draft)?;
        let mut catalog = database::open(&draft, "FULL", schema::CATALOG)?;
        let vms = rebuild(&survey, &mut catalog, retention, &mut report)?;
        database::checkpoint(&catalog)?;
        drop(survey);
        report.former_catalog = set_aside(home)?;
        Ok((report, vms))
    })?;
    if report.problem.is_none() {
        return Ok(report);
    }
    failpoint("repair.set-aside")?;
    files::rename(&draft, &schema::catalog_path(home))?;
    files::sync(home)?;
    // Opening the store brings the inventory up to the new generation, so the former catalog is behind it.
    let store = Store::open(home)?;
    report.lost.extend(find_missing_data(&vms, |namespace| store.chunks(namespace)));
    store.close();
    Ok(report)
}

fn find_problem(survey: &Survey) -> Result<Option<String>> {
    match survey.check_rows() {
        Ok(_) => Ok(None),
        Err(error) if error.kind == ErrorKind::Damaged || survey.health().is_err() => Ok(Some(error.message)),
        Err(error) => Err(error),
    }
}

/// Moves the former catalog's files into a new directory, and returns that. There may be none.
fn set_aside(home: &Path) -> Result<Option<PathBuf>> {
    let catalog = schema::catalog_path(home);
    let mut present = database::files_of(&catalog).to_vec();
    present.retain(|file| file.exists());
    if present.is_empty() {
        return Ok(None);
    }
    let directory = home.join(format!("catalog-before-repair-{}", host::now().millis()));
    files::create_private_dir(&directory)?;
    for file in present {
        let aside = directory.join(file.file_name().unwrap_or_default());
        // The database also stays in place until it is replaced, so that a second try still has its history.
        if file != catalog || std::fs::hard_link(&file, &aside).is_err() {
            files::rename(&file, &aside)?;
        }
    }
    files::sync(&directory)?;
    files::sync(home)?;
    Ok(Some(directory))
}

struct ListedVm {
    record: VmRow,
    snapshots: Vec<SnapshotRecord>,
}

impl ListedVm {
    fn name(&self) -> FullName {
        FullName { namespace: self.record.namespace.clone(), name: self.record.name.clone() }
    }
}

/// Fills an empty catalog, and returns its VMs.
fn rebuild(
    survey: &Survey,
    catalog: &mut Connection,
    retention: &RetentionConfig,
    report: &mut RepairReport,
) -> Result<Vec<ListedVm>> {
    catalog.execute_batch("PRAGMA foreign_keys = OFF; PRAGMA secure_delete = ON")?;
    let catalog = catalog.transaction()?;
    let changes = Transaction::default();
    next_generation(survey).install(&catalog)?;
    copy_records(survey, &catalog, &changes, report)?;
    copy_history(survey, &catalog, &changes, report)?;

    let mut vms = Vec::new();
    tables::for_each_vm(&catalog, |loaded| match loaded {
        Ok((record, snapshots)) => vms.push(ListedVm { record, snapshots }),
        Err(vm) => report.lost.push(format!("{}; there is no other copy, and its data is kept", vm.error)),
    })?;
    compare_with_former(survey, &vms, report);
    // Of two VMs with one name, the newer is the one that has been in use.
    vms.sort_by_key(|vm| Reverse(vm.record.created_at));
    let now = read_clock(&catalog)?;
    let mut names = HashSet::new();
    for vm in &mut vms {
        if vm.record.state != VmState::Removed && !names.insert(vm.name()) {
            let digits = vm.record.id.as_str().trim_start_matches("vm-");
            vm.record.name = format!("{:.50}-{digits}", vm.record.name).parse()?;
            changes.put_vm(&vm.record)?;
            report.renamed.push(vm.name().to_string());
        }
        if restart_countdowns(vm, now, retention, &changes)? {
            report.countdowns_restarted.push(vm.name().to_string());
        }
    }
    changes.write(&catalog)?;
    catalog.commit()?;
    Ok(vms)
}

/// Above every generation that this store has had.
fn next_generation(survey: &Survey) -> Generation {
    let former = survey.catalog.as_ref().and_then(|catalog| catalog.generation.clone());
    let highest = match (former, survey.latest.clone()) {
        (Some(former), Some(latest)) if former.includes(&latest) => Some(former),
        (former, latest) => latest.or(former),
    };
    let highest = highest.unwrap_or_else(Generation::first);
    Generation { number: highest.number.saturating_add(1), ..highest }
}

/// Copies VMs, snapshots, settings and archive debts from the inventory, and from the catalog if that is newer.
fn copy_records(
    survey: &Survey,
    to: &Connection,
    changes: &Transaction,
    report: &mut RepairReport,
) -> Result<()> {
    let mut sources: Vec<&Source> = survey.inventory.iter().collect();
    if let Some(former) = &survey.catalog
        && matches!(survey.condition, Condition::Current | Condition::Behind)
        && sources.iter().flat_map(|inventory| &inventory.generation).all(|copied| former.includes(copied))
    {
        sources.push(former);
    }
    let Some(newest) = sources.last() else {
        let problem = report.problem.as_deref().unwrap_or_default();
        return Err(Error::damaged(format!("{problem}, and the store has no inventory to rebuild it from"))
            .safe("nothing was changed")
            .hint("put catalog.db back from a backup, then torpor repair"));
    };
    for source in &sources {
        tables::copy_all(&source.connection, to).context("cannot copy the records")?;
    }
    // An earlier release changes the catalog alone, so even a damaged one may show that changes are missing.
    let of_catalog = survey.catalog.as_ref().and_then(|former| former.generation.as_ref());
    let is_catalog_ahead = of_catalog
        .zip(newest.generation.as_ref())
        .is_some_and(|(former, copied)| former.store == copied.store && former.number > copied.number);
    if is_catalog_ahead || survey.latest.as_ref().is_some_and(|latest| !newest.includes(latest)) {
        changes.delete_setting(TOKENS_SETTING)?;
        report.lost.push(
            "the latest changes, which the store's inventory lacks too: VMs and snapshots that they made will \
             be deleted, and a VM that they purged may be listed again without its data"
                .into(),
        );
        report.lost.push("all tokens, because some may have been revoked; create them again".into());
    }
    for key in tables::unreadable_settings(to)? {
        to.execute("DELETE FROM settings WHERE key = ?", [&key])?;
        report.lost.push(format!("the setting {key}, which is damaged and has no other copy"));
    }
    Ok(())
}

/// Copies what only the former catalog holds, as far as it can be read.
fn copy_history(
    survey: &Survey,
    to: &Connection,
    changes: &Transaction,
    report: &mut RepairReport,
) -> Result<()> {
    let is_current = survey.condition == Condition::Current;
    let is_foreign = |former: &Source| match (&former.generation, &survey.latest) {
        (Some(own), Some(latest)) => own.store != latest.store,
        _ => false,
    };
    let former = survey.catalog.as_ref().filter(|former| !is_foreign(former));
    if let Some(former) = former {
        let mut selections = vec![("audit", "1")];
        selections.extend(schema::HISTORY_TABLES.map(|table| (table, "json_valid(record)")));
        for (table, condition) in selections {
            if !copy_table(&former.connection, to, table, condition)? {
                report.lost.push(format!("the damaged rows of the table {table}"));
            }
        }
    }
    if is_current {
        return Ok(());
    }
    // Old messages may have been sent since, and the usage of a deleted VM is in its namespace's sum.
    to.execute_batch("DELETE FROM deliveries; DELETE FROM meters WHERE vm NOT IN (SELECT id FROM vms)")?;
    changes.put_setting(REPAIRED_SETTING, &true)?;
    let history = "actions, audit entries, wake history and usage figures";
    if former.is_some() {
        report.lost.push(format!("the {history} that the former catalog lacks"));
        report.lost.push("the outcome of its open actions, which become unknown and will not run".into());
    } else {
        report.lost.push(format!("all {history}"));
    }
    report.lost.push("webhooks that were not yet sent".into());
    Ok(())
}

/// Returns whether every row was copied. Only a failure to write is an error.
fn copy_table(from: &Connection, to: &Connection, table: &str, is_sound: &str) -> Result<bool> {
    let Ok(mut select) = from.prepare(&format!("SELECT *, {is_sound} FROM {table} ORDER BY rowid")) else {
        return Ok(false);
    };
    let columns = select.column_count() - 1;
    let mut insert =
        to.prepare(&format!("INSERT OR IGNORE INTO {table} VALUES ({})", vec!["?"; columns].join(", ")))?;
    let mut rows = select.query([])?;
    let mut is_whole = true;
    loop {
        let row = match rows.next() {
            Ok(Some(row)) => row,
            Ok(None) => return Ok(is_whole),
            Err(_) => return Ok(false),
        };
        let values: rusqlite::Result<Vec<Value>> = (0..columns).map(|column| row.get(column)).collect();
        match (values, row.get(columns)) {
            (Ok(values), Ok(true)) => drop(insert.execute(params_from_iter(values))?),
            _ => is_whole = false,
        }
    }
}

fn compare_with_former(survey: &Survey, vms: &[ListedVm], report: &mut RepairReport) {
    let mut former = HashMap::<VmId, ListedVm>::new();
    if let Some(catalog) = &survey.catalog {
        // The VMs behind a damaged page count as taken back, which is all that a failure here means.
        let _ = tables::for_each_vm(&catalog.connection, |loaded| {
            if let Ok((record, snapshots)) = loaded {
                former.insert(record.id.clone(), ListedVm { record, snapshots });
            }
        });
    }
    for vm in vms {
        match former.remove(&vm.record.id) {
            None => report.taken_back.push(vm.name().to_string()),
            Some(old) if old.record != vm.record || old.snapshots != vm.snapshots => {
                report.updated.push(vm.name().to_string());
            }
            Some(_) => {}
        }
    }
    report.left_deleted = former.values().map(|vm| vm.name().to_string()).collect();
    for names in [&mut report.taken_back, &mut report.updated, &mut report.left_deleted] {
        names.sort();
    }
}

/// The moment that the fleet's clock will show when an orchestrator opens this catalog.
fn read_clock(catalog: &Connection) -> Result<Moment> {
    let reading = host::read_clocks();
    let sql = "SELECT value FROM settings WHERE key = ?";
    let stored: Option<String> = catalog.query_row(sql, [CLOCK_SETTING], |row| row.get(0)).optional()?;
    let anchor = match stored {
        Some(json) => tables::decode(&json)?,
        None => Anchor::new(reading.clone()),
    };
    Ok(anchor.moment_at(&reading))
}

/// Nobody could wake or renew a VM while the catalog awaited repair. So each countdown that has run
/// out, or is about to, starts afresh. Returns whether any did.
fn restart_countdowns(
    vm: &mut ListedVm,
    now: Moment,
    config: &RetentionConfig,
    changes: &Transaction,
) -> Result<bool> {
    let is_running_out = |since: Moment, length: Option<Duration>| {
        length.is_some_and(|length| since + length <= now + (length / 4).min(DAY))
    };
    let length = match vm.record.state {
        VmState::Hibernated => vm.record.retain.duration(),
        VmState::Expired => Some(config.grace.0),
        VmState::Removed => Some(config.removed.0),
        _ => None,
    };
    let mut is_restarted = is_running_out(vm.record.since, length);
    if is_restarted {
        vm.record.since = now;
        changes.put_vm(&vm.record)?;
    }
    for snapshot in &mut vm.snapshots {
        let is_head = vm.record.head.as_ref() == Some(&snapshot.id);
        if !is_head && is_running_out(snapshot.since, snapshot.retain.unwrap_or(vm.record.retain).duration())
        {
            snapshot.since = now;
            changes.put_snapshot(snapshot)?;
            is_restarted = true;
        }
    }
    Ok(is_restarted)
}

/// Names each snapshot that lacks chunks. Its record is kept, because its packs may yet be put back.
fn find_missing_data(
    vms: &[ListedVm],
    open: impl Fn(&Name) -> Result<std::sync::Arc<Chunks>>,
) -> Vec<String> {
    let mut namespaces = HashMap::new();
    let mut faults = HashMap::<(&Name, Digest), Option<Error>>::new();
    let mut missing = Vec::new();
    for vm in vms.iter().filter(|vm| !vm.record.is_away()) {
        let namespace = &vm.record.namespace;
        for snapshot in &vm.snapshots {
            let fault = faults.entry((namespace, snapshot.manifest)).or_insert_with(|| {
                let chunks = namespaces.entry(namespace).or_insert_with(|| open(namespace)).clone();
                chunks.and_then(|chunks| chunks.closure([&snapshot.manifest])).err()
            });
            if let Some(fault) = fault {
                missing.push(format!("the data of {}, a snapshot of {}: {fault}", snapshot.id, vm.name()));
            }
        }
    }
    missing
}
