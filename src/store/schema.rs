//! The formats of the catalog and the inventory, and where their files are in a home.

use std::path::{Path, PathBuf};

/// One step for each version of the format. Released steps never change.
pub const CATALOG: &[&str] = &["
    CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE vms (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE snapshots (
        id TEXT PRIMARY KEY,
        vm TEXT NOT NULL REFERENCES vms ON DELETE CASCADE,
        record TEXT NOT NULL
    );
    CREATE INDEX snapshots_by_vm ON snapshots (vm);
    CREATE TABLE deliveries (
        receiver TEXT NOT NULL,
        seq INTEGER NOT NULL,
        id TEXT NOT NULL,
        created INTEGER NOT NULL,
        due INTEGER NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (receiver, seq),
        UNIQUE (receiver, id)
    );
    CREATE INDEX deliveries_in_order ON deliveries (receiver, due, seq);
    CREATE TABLE archive_debts (vm TEXT PRIMARY KEY);
    CREATE TABLE meters (vm TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE restores (record TEXT NOT NULL);
    CREATE TABLE actions (
        id TEXT PRIMARY KEY,
        vm TEXT NOT NULL,
        open INTEGER NOT NULL,
        key TEXT,
        likeness TEXT,
        due INTEGER,
        record TEXT NOT NULL
    );
    CREATE INDEX open_actions ON actions (open) WHERE open;
    CREATE INDEX actions_by_vm ON actions (vm);
    CREATE UNIQUE INDEX actions_by_key ON actions (vm, key) WHERE key IS NOT NULL;
    CREATE INDEX actions_by_likeness ON actions (likeness);
    CREATE INDEX actions_by_due ON actions (due);
    CREATE TABLE audit (seq INTEGER PRIMARY KEY, line TEXT NOT NULL);
"];

pub const INVENTORY: &[&str] = &["
    CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE vms (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE snapshots (id TEXT PRIMARY KEY, vm TEXT NOT NULL, record TEXT NOT NULL);
    CREATE INDEX snapshots_by_vm ON snapshots (vm);
    CREATE TABLE archive_debts (vm TEXT PRIMARY KEY);
    CREATE TABLE generation (store TEXT NOT NULL, number INTEGER NOT NULL);
"];

/// The catalog's tables that the inventory has too.
pub const COPIED_TABLES: [&str; 4] = ["settings", "vms", "snapshots", "archive_debts"];

/// The catalog's other tables that have a `record` column. Only the catalog holds them and `audit`.
pub const HISTORY_TABLES: [&str; 4] = ["actions", "deliveries", "meters", "restores"];

/// A repair sets this if changes were lost with the former catalog. An action that looks open may then
/// have run, so the gate closes them all before it deletes the setting.
pub const REPAIRED_SETTING: &str = "repaired";

pub fn catalog_path(home: &Path) -> PathBuf {
    home.join("catalog.db")
}

/// Holds a directory for each namespace, and the inventory's.
pub fn store_directory(home: &Path) -> PathBuf {
    home.join("store")
}

/// No namespace's name begins with an underscore, so no release takes this for one.
pub fn inventory_directory(home: &Path) -> PathBuf {
    store_directory(home).join("_inventory")
}

pub fn inventory_path(home: &Path) -> PathBuf {
    inventory_directory(home).join("inventory.db")
}

pub fn generation_path(home: &Path) -> PathBuf {
    inventory_directory(home).join("generation")
}
