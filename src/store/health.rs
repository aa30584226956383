//! Finds out whether a home's catalog can be trusted. It changes nothing, so it may run beside an orchestrator.

use std::path::{Path, PathBuf};

use rusqlite::Connection;

use super::generation::Generation;
use super::schema::REPAIRED_SETTING;
use super::{database, schema, tables};
use crate::host::files;
use crate::model::text::count;
use crate::model::{Context, Error, ErrorKind, Result};

const MOST_NAMED: usize = 5;

#[derive(Debug, Clone, PartialEq)]
pub enum Condition {
    /// There is no catalog, and no sign that there ever was one.
    New,
    /// It has every change that the store knows of. Single rows may still be damaged.
    Current,
    Behind,
    Missing,
    Damaged(Error),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// Reads the generations, and counts rows.
    Quick,
    /// Reads both databases whole.
    Thorough,
}

/// The catalog or the inventory, open for reading.
pub struct Source {
    pub connection: Connection,
    pub generation: Option<Generation>,
}

impl Source {
    /// Returns nothing for a database that does not exist, or whose creation was cut short.
    fn open(path: &Path, schema: &[&str]) -> Result<Option<Self>> {
        if !database::has_content(path)? {
            return Ok(None);
        }
        let connection = database::open_to_read(path, schema)?;
        if database::version(&connection)? == 0 {
            return Ok(None);
        }
        Ok(Some(Self { generation: Generation::read(&connection)?, connection }))
    }

    fn check(&self, tables: &[&str], effort: Effort) -> Result<()> {
        for table in tables {
            if !self
                .connection
                .prepare_cached("SELECT 1 FROM sqlite_schema WHERE name = ?")?
                .exists([table])?
            {
                return Err(Error::damaged(format!("it has no table {table}")));
            }
        }
        if effort == Effort::Thorough {
            database::check_integrity(&self.connection)?;
        }
        Ok(())
    }

    pub fn includes(&self, generation: &Generation) -> bool {
        self.generation.as_ref().is_some_and(|own| own.includes(generation))
    }

    fn row_counts(&self) -> Option<(i64, i64)> {
        let sql = "SELECT (SELECT count(*) FROM vms), (SELECT count(*) FROM snapshots)";
        self.connection.query_row(sql, [], |row| row.try_into()).ok()
    }
}

pub struct Survey {
    path: PathBuf,
    pub condition: Condition,
    /// Also a damaged one, if it opens at all.
    pub catalog: Option<Source>,
    /// Only a sound one.
    pub inventory: Option<Source>,
    /// The latest generation that is known outside the catalog.
    pub latest: Option<Generation>,
}

impl Survey {
    /// Is quick if the last orchestrator ended cleanly and all is well, and otherwise thorough.
    pub fn at_start(home: &Path) -> Result<Self> {
        // A log that is left over would be applied to any file that was put in the catalog's place.
        let [_, log, _] = database::files_of(&schema::catalog_path(home));
        if !database::has_content(&log)? {
            let quick = Self::take(home, Effort::Quick)?;
            if quick.is_in_step() {
                return Ok(quick);
            }
        }
        Self::take(home, Effort::Thorough)
    }

    pub fn take(home: &Path, effort: Effort) -> Result<Self> {
        // An orchestrator writes these in the opposite order, so a commit in between does no harm.
        let in_file = Generation::read_file(home)?;
        let inventory = open_inventory(home, effort)?;
        let in_inventory = inventory.as_ref().and_then(|inventory| inventory.generation.clone());
        let latest = match (in_file, in_inventory) {
            (Some(in_file), Some(in_inventory)) if in_file.includes(&in_inventory) => Some(in_file),
            (in_file, in_inventory) => in_inventory.or(in_file),
        };
        let path = schema::catalog_path(home);
        let mut survey = Self { path, condition: Condition::New, catalog: None, inventory, latest };
        survey.condition = match survey.judge_catalog(home, effort) {
            Err(error) if error.kind == ErrorKind::Damaged => Condition::Damaged(error),
            judged => judged.with_context(|| format!("cannot open {}", survey.path.display()))?,
        };
        Ok(survey)
    }

    fn judge_catalog(&mut self, home: &Path, effort: Effort) -> Result<Condition> {
        self.catalog = Source::open(&self.path, schema::CATALOG)?;
        let Some(catalog) = &self.catalog else {
            let store = schema::store_directory(home);
            let was_used = store.try_exists()? && !files::list(&store)?.is_empty();
            return Ok(if was_used { Condition::Missing } else { Condition::New });
        };
        catalog.check(&[&schema::COPIED_TABLES[..], &schema::HISTORY_TABLES, &["audit"]].concat(), effort)?;
        if self.latest.as_ref().is_some_and(|latest| !catalog.includes(latest)) {
            return Ok(Condition::Behind);
        }
        if effort == Effort::Thorough
            && let Some(inventory) = &self.inventory
        {
            check_differences(catalog, inventory)?;
            check_waiting_actions(catalog)?;
        }
        Ok(Condition::Current)
    }

    /// Whether the catalog is current, and the inventory seems to have all of it.
    pub fn is_in_step(&self) -> bool {
        let (Some(catalog), Some(inventory)) = (&self.catalog, &self.inventory) else { return false };
        self.condition == Condition::Current
            && catalog.generation == inventory.generation
            && catalog.row_counts() == inventory.row_counts()
    }

    /// Fails unless an orchestrator may act on the catalog.
    pub fn health(&self) -> Result<()> {
        let path = self.path.display();
        let error = match &self.condition {
            Condition::New | Condition::Current => return Ok(()),
            Condition::Behind => Error::conflict(format!(
                "the catalog {path} is behind the store, as when it was put back from a backup"
            )),
            Condition::Missing => Error::damaged(format!("the catalog {path} is missing or empty")),
            Condition::Damaged(cause) => Error::damaged(format!("the catalog {path} is damaged: {cause}")),
        };
        Err(error
            .safe("nothing expires or is deleted until it is repaired, and VMs that are running are left running")
            .hint("torpor repair"))
    }

    /// As `health`, and also fails if any row cannot be read. Returns the number of VMs.
    pub fn check_rows(&self) -> Result<usize> {
        self.health()?;
        let Some(Source { connection, .. }) = &self.catalog else { return Ok(0) };
        let mut vms = 0;
        let mut damaged = Vec::new();
        tables::for_each_vm(connection, |vm| match vm {
            Ok(_) => vms += 1,
            Err(unreadable) => damaged.push(unreadable.id.to_string()),
        })?;
        damaged
            .extend(tables::unreadable_settings(connection)?.iter().map(|key| format!("the setting {key}")));
        for table in schema::HISTORY_TABLES {
            if connection
                .prepare(&format!("SELECT 1 FROM {table} WHERE NOT json_valid(record)"))?
                .exists([])?
            {
                damaged.push(format!("some {table}"));
            }
        }
        if damaged.is_empty() {
            return Ok(vms);
        }
        if damaged.len() > MOST_NAMED {
            let others = damaged.split_off(MOST_NAMED).len();
            damaged.push(format!("and {others} more"));
        }
        let message =
            format!("the catalog {} has damaged records: {}", self.path.display(), damaged.join(", "));
        Err(Error::damaged(message).safe("no data of theirs is deleted").hint("torpor repair"))
    }
}

/// An inventory that is damaged counts as none. One that cannot be looked at is an error.
fn open_inventory(home: &Path, effort: Effort) -> Result<Option<Source>> {
    let path = schema::inventory_path(home);
    let opened = Source::open(&path, schema::INVENTORY).and_then(|inventory| {
        let Some(inventory) = inventory else { return Ok(None) };
        inventory.check(&schema::COPIED_TABLES, effort)?;
        Ok(inventory.generation.is_some().then_some(inventory))
    });
    match opened {
        Err(error) if error.kind == ErrorKind::Damaged => {
            tracing::warn!("{} is damaged: {error}", path.display());
            Ok(None)
        }
        opened => opened.with_context(|| format!("cannot open {}", path.display())),
    }
}

/// Each changed row raises the generation. If more rows differ than the generations do, the catalog is a
/// mixture, such as an old file under a newer log.
fn check_differences(catalog: &Source, inventory: &Source) -> Result<()> {
    let number = |source: &Source| source.generation.as_ref().map_or(0, |generation| generation.number);
    let differences = tables::differences(&catalog.connection, &inventory.connection)?;
    let changed = differences.iter().filter(|difference| !difference.is_damage).count();
    if changed as i64 > number(catalog).saturating_sub(number(inventory)) {
        return Err(Error::damaged(format!("it differs from the store in {}", count(changed, "record"))));
    }
    // Every release deletes a VM together with its snapshots, so a VM that went alone was not purged.
    let orphaned = "SELECT DISTINCT vm FROM snapshots WHERE vm NOT IN (SELECT id FROM vms)";
    for id in
        catalog.connection.prepare(orphaned)?.query_map([], |row| Ok(tables::text(row, 0).to_owned()))?
    {
        let id = id?;
        if inventory.connection.prepare_cached("SELECT 1 FROM vms WHERE id = ?")?.exists([&id])? {
            return Err(Error::damaged(format!("it has lost the record of {id}")));
        }
    }
    Ok(())
}

/// The inventory has no actions, so an old page of them under a newer log shows only against the audit log.
/// Such a page could offer an action for approval again after it has run.
fn check_waiting_actions(catalog: &Source) -> Result<()> {
    const WAITING: &str = "SELECT id FROM actions WHERE open AND json_valid(record)
        AND record ->> '$.action.state' IN ('preparing', 'pending', 'delayed')";
    let finds = |sql: &str| catalog.connection.prepare(sql)?.exists([]);
    // After a repair, the gate makes every waiting action `unknown` before it does anything else.
    let is_repaired = finds(&format!("SELECT 1 FROM settings WHERE key = '{REPAIRED_SETTING}'"))?;
    if is_repaired || !finds(WAITING)? {
        return Ok(());
    }
    let has_run = finds(&format!(
        "SELECT 1 FROM (SELECT max(seq), line ->> '$.event' AS event FROM audit
            WHERE json_valid(line) AND line ->> '$.action' IN ({WAITING}) GROUP BY line ->> '$.action')
        WHERE event IN ('started', 'ended', 'denied', 'cancelled', 'amended')"
    ))?;
    let lacks_entries = finds(
        "SELECT 1 FROM settings WHERE key = 'audit' AND json_valid(value)
            AND value ->> '$.seq' > (SELECT coalesce(max(seq), 0) FROM audit)",
    )?;
    if has_run || lacks_entries {
        return Err(Error::damaged("its waiting actions are older than its audit log"));
    }
    Ok(())
}

/// Describes a sound catalog in a line, or says what is wrong with it.
pub fn examine_catalog(home: &Path) -> Result<String> {
    let survey = Survey::take(home, Effort::Thorough)?;
    let vms = count(survey.check_rows()?, "VM");
    Ok(match (&survey.condition, &survey.inventory) {
        (Condition::New, _) => "none yet; the first orchestrator creates it".into(),
        (_, Some(_)) => format!("lists {vms}, and can be rebuilt from the store"),
        (_, None) => format!("lists {vms}; the next orchestrator copies its records into the store"),
    })
}
