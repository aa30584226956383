//! Opens SQLite files, the same way for the catalog, the inventory and the chunk indexes.

use std::path::{Path, PathBuf};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};
use rusqlite_migration::{M, Migrations};

use crate::host::files;
use crate::model::{Context, Error, Result};

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::{DatabaseCorrupt, DiskFull, NotADatabase};
        match error.sqlite_error_code() {
            Some(DiskFull) => Self::exhausted(error.to_string()),
            Some(DatabaseCorrupt | NotADatabase) => Self::damaged(error.to_string()),
            _ => Self::failed(error.to_string()),
        }
    }
}

/// Opens or creates a database, and brings its schema up to date.
pub fn open(path: &Path, synchronous: &str, schema: &[&str]) -> Result<Connection> {
    check_room(path)?;
    let connection = Connection::open(path)?;
    check_version(&connection, schema)?;
    connection.execute_batch(&format!(
        "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = {synchronous};
         PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 1048576; PRAGMA foreign_keys = ON;"
    ))?;
    migrate(connection, schema)
}

pub fn open_in_memory(schema: &[&str]) -> Result<Connection> {
    migrate(Connection::open_in_memory()?, schema)
}

/// Opens a database without changing it. All reads see it as it was at the first one.
pub fn open_to_read(path: &Path, schema: &[&str]) -> Result<Connection> {
    let [_, _, log_index] = files_of(path);
    if !log_index.exists() {
        check_room(path)?;
    }
    // SQLite's read-only mode refuses a file whose creation was cut short.
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.execute_batch("PRAGMA query_only = ON; BEGIN")?;
    check_version(&connection, schema)?;
    Ok(connection)
}

/// SQLite maps its log's index, and on a filesystem with small blocks a full disk would then be a SIGBUS.
fn check_room(path: &Path) -> Result<()> {
    if files::free_bytes(path.parent().unwrap_or(path))? < 128 << 10 {
        return Err(Error::exhausted("the disk is full").hint("free a few megabytes of it"));
    }
    Ok(())
}

pub fn version(connection: &Connection) -> Result<usize> {
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    Ok(version as usize)
}

fn check_version(connection: &Connection, schema: &[&str]) -> Result<()> {
    let version = version(connection)?;
    if version > schema.len() {
        let message =
            format!("its format is version {version}, and this Torpor reads up to {}", schema.len());
        return Err(Error::conflict(message).safe("it was not changed").hint("upgrade Torpor"));
    }
    Ok(())
}

fn migrate(mut connection: Connection, schema: &[&str]) -> Result<Connection> {
    connection.set_prepared_statement_cache_capacity(64);
    match Migrations::new(schema.iter().map(|step| M::up(step)).collect()).to_latest(&mut connection) {
        Ok(()) => Ok(connection),
        Err(rusqlite_migration::Error::RusqliteError { err, .. }) => Err(err.into()),
        Err(error) => Err(Error::failed(error.to_string())),
    }
}

/// Moves the write-ahead log into the database's own file, and gives the log's space back.
pub fn checkpoint(connection: &Connection) -> Result<()> {
    Ok(connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
}

/// A database's own file, its write-ahead log, and that log's index.
pub fn files_of(path: &Path) -> [PathBuf; 3] {
    ["", "-wal", "-shm"].map(|suffix| {
        let mut name = path.as_os_str().to_owned();
        name.push(suffix);
        name.into()
    })
}

pub fn remove(path: &Path) -> Result<()> {
    files_of(path).iter().try_for_each(|file| files::remove(file))
}

/// Whether a file exists and is not empty. Not being able to look is an error.
pub fn has_content(path: &Path) -> Result<bool> {
    match path.metadata() {
        Ok(file) => Ok(file.len() > 0),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error).with_context(|| format!("cannot examine {}", path.display())),
    }
}

/// Reads every page, and fails with the kind `Damaged` if the structure is not sound.
pub fn check_integrity(connection: &Connection) -> Result<()> {
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    if verdict != "ok" {
        return Err(Error::damaged(verdict.lines().last().unwrap_or_default()));
    }
    Ok(())
}
