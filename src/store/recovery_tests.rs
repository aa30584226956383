//! Catalogs that are old, lost or damaged, and their repair.

use std::time::Duration;

use serde_json::json;

use super::*;
use crate::host::digest::Digest;
use crate::model::config::RetentionConfig;
use crate::model::retention::Moment;
use crate::model::units::Limit;
use crate::model::{ErrorKind, SnapshotId, VmId};

type Listing = Vec<(VmRow, Vec<SnapshotRecord>)>;

struct Home(tempfile::TempDir);

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn catalog(&self) -> PathBuf {
        schema::catalog_path(self.path())
    }

    /// One orchestrator's life, with a clean end.
    fn run<T>(&self, work: impl FnOnce(&Store) -> T) -> T {
        let store = Store::open(self.path()).unwrap();
        let result = work(&store);
        store.close();
        result
    }

    fn backup(&self) -> Vec<u8> {
        std::fs::read(self.catalog()).unwrap()
    }

    fn put_back(&self, backup: &[u8]) {
        std::fs::write(self.catalog(), backup).unwrap();
    }

    fn edit(&self, sql: &str) {
        rusqlite::Connection::open(self.catalog()).unwrap().execute_batch(sql).unwrap();
    }

    fn repair(&self) -> RepairReport {
        repair(self.path(), &RetentionConfig::default()).unwrap()
    }

    /// The VMs of a catalog that must be sound.
    fn listing(&self) -> Listing {
        examine_catalog(self.path()).unwrap();
        self.run(|store| {
            store.health().unwrap();
            listing(store)
        })
    }

    /// The files as a `kill -9` would leave them now.
    fn as_if_killed(&self) -> Self {
        let copy = Self::new();
        let copied = std::process::Command::new("cp").arg("-aT").args([self.path(), copy.path()]).status();
        assert!(copied.unwrap().success());
        copy
    }
}

fn listing(store: &Store) -> Listing {
    let mut vms = Vec::new();
    assert_eq!(store.catalog.load_vms(|vm, snapshots| vms.push((vm, snapshots))).unwrap(), []);
    vms.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    vms
}

/// A sleeping VM that is kept for ever, with two snapshots.
pub fn records(name: &str, manifest: Digest) -> (VmRow, Vec<SnapshotRecord>) {
    let id = VmId::from_random(crate::host::random());
    let hardware = json!({
        "backend": "qemu", "accelerator": "kvm", "base_image": manifest, "guest_kernel": "6.1",
        "memory_bytes": 1, "cpus": 1, "disk_bytes": 1,
    });
    let snapshot = |_| {
        json!({
            "id": SnapshotId::from_random(crate::host::random()), "vm": id, "manifest": manifest,
            "depth": "full", "cause": "manual", "created_at": crate::host::now(), "kept": true, "since": 0,
            "written_bytes": 0, "paused_ms": 0.0,
            "origin": {
                "hardware": hardware, "vmm_version": "", "cpu_vendor": "", "cpu_model": "",
                "cpu_features": "", "host_kernel": "",
            },
        })
    };
    let snapshots: Vec<SnapshotRecord> = serde_json::from_value((0..2).map(snapshot).collect()).unwrap();
    let vm = json!({
        "id": id, "name": name, "namespace": "default", "state": "hibernated", "since": 0,
        "head": snapshots[1].id, "has_loose_disk": false, "hardware": hardware, "image": "default",
        "epoch": 0, "retain": Limit::Never, "renew": false, "labels": {}, "created_at": crate::host::now(),
        "released_bytes": 0,
    });
    (serde_json::from_value(vm).unwrap(), snapshots)
}

fn create(store: &Store, name: &str) -> VmRow {
    let ingest = store.chunks(&Name::default()).unwrap().ingest().unwrap();
    let (vm, snapshots) = records(name, ingest.finish(&Manifest::new([])).unwrap());
    let created = store.catalog.commit(|transaction| {
        transaction.put_vm(&vm)?;
        snapshots.iter().try_for_each(|snapshot| transaction.put_snapshot(snapshot))
    });
    created.unwrap();
    vm
}

fn put(store: &Store, vm: &VmRow) {
    store.catalog.commit(|transaction| transaction.put_vm(vm)).unwrap();
}

fn set_tokens(store: &Store, tokens: &[&str]) {
    store.catalog.commit(|transaction| transaction.put_setting(TOKENS_SETTING, &tokens)).unwrap();
}

fn tokens(store: &Store) -> Option<Vec<String>> {
    store.catalog.setting(TOKENS_SETTING).unwrap()
}

#[test]
fn an_old_catalog_stays_behind_until_a_repair_that_revives_nothing() {
    let home = Home::new();
    let [changed, purged] = home.run(|store| {
        set_tokens(store, &["kept", "revoked"]);
        ["changed", "purged"].map(|name| create(store, name))
    });
    let backup = home.backup();
    let truth = home.run(|store| {
        create(store, "newer");
        put(store, &VmRow { renew: true, ..changed.clone() });
        store.catalog.commit(|transaction| transaction.delete_vm(&purged.id)).unwrap();
        set_tokens(store, &["kept"]);
        listing(store)
    });
    home.put_back(&backup);
    for _ in 0..2 {
        home.run(|store| {
            assert_eq!(store.health().unwrap_err().hint.as_deref(), Some("torpor repair"));
            assert_eq!(store.catalog.commit(|transaction| transaction.put_vm(&changed)), store.health());
            assert_eq!(listing(store).len(), 2);
        });
    }
    let plan = plan_repair(home.path(), &RetentionConfig::default()).unwrap();
    assert!(home.backup() == backup && examine_catalog(home.path()).unwrap_err().message.contains("behind"));

    let report = home.repair();
    for report in [&plan, &report] {
        let names = [&report.taken_back, &report.updated, &report.left_deleted];
        assert_eq!(names, [&["newer"], &["changed"], &["purged"]]);
    }
    assert_eq!(home.listing(), truth);
    assert_eq!(home.run(tokens).unwrap(), ["kept"]);
    assert!(std::fs::read(report.former_catalog.unwrap().join("catalog.db")).unwrap() == backup);
    assert_eq!(home.repair().problem, None);
}

#[test]
fn a_lost_or_damaged_catalog_is_named_and_rebuilt() {
    let harms: [fn(&Home); 7] = [
        |home| std::fs::remove_file(home.catalog()).unwrap(),
        |home| home.put_back(&[]),
        |home| home.put_back(&home.backup()[..home.backup().len() / 2]),
        |home| home.put_back(&[7; 9000]),
        |home| home.edit("DROP TABLE snapshots"),
        |home| home.edit("PRAGMA foreign_keys = OFF; DELETE FROM vms"),
        |home| {
            let mut bytes = home.backup();
            bytes[8192..].fill(0);
            home.put_back(&bytes);
        },
    ];
    for (number, harm) in harms.iter().enumerate() {
        let home = Home::new();
        home.run(|store| ["a", "b"].map(|name| create(store, name)));
        let truth = home.listing();
        harm(&home);
        for error in [examine_catalog(home.path()).err(), Store::open(home.path()).err()] {
            let error = error.unwrap_or_else(|| panic!("harm {number} went unnoticed"));
            assert_eq!((error.kind, error.hint.as_deref()), (ErrorKind::Damaged, Some("torpor repair")));
        }
        assert_eq!(home.repair().taken_back, ["a", "b"], "harm {number}");
        assert_eq!(home.listing(), truth);
    }
}

#[test]
fn one_bad_row_costs_one_vm_until_it_is_repaired() {
    for table in ["vms", "snapshots"] {
        let home = Home::new();
        let [bad, good] = home.run(|store| ["bad", "good"].map(|name| create(store, name)));
        let truth = home.listing();
        home.edit(&format!("UPDATE {table} SET record = substr(record, 1, 40) WHERE rowid = 1"));
        home.run(|store| {
            let mut loaded = Vec::new();
            let unreadable = store.catalog.load_vms(|vm, _| loaded.push(vm)).unwrap();
            assert_eq!((loaded, unreadable.len(), &unreadable[0].id), (vec![good], 1, &bad.id));
            store.health().unwrap();
        });
        assert!(examine_catalog(home.path()).unwrap_err().message.contains(bad.id.as_str()));
        let report = home.repair();
        assert_eq!((report.taken_back, report.lost), (vec!["bad".into()], vec![]));
        assert_eq!(home.listing(), truth);
    }
}

#[test]
fn a_vm_whose_name_was_taken_while_it_was_unreadable_comes_back_under_another() {
    let home = Home::new();
    let first = home.run(|store| create(store, "a"));
    home.edit("UPDATE vms SET record = ''");
    std::thread::sleep(Duration::from_millis(2));
    let second = home.run(|store| create(store, "a"));
    let renamed = home.repair().renamed;
    let listed = home.listing();
    assert_eq!((&listed[0].0, &listed[1].0.id), (&second, &first.id));
    assert_eq!(renamed, [listed[1].0.name.as_str()]);
}

#[test]
fn no_crash_makes_a_catalog_look_behind() {
    let home = Home::new();
    let store = Store::open(home.path()).unwrap();
    create(&store, "a");
    let before = home.as_if_killed();
    create(&store, "b");
    let truth = listing(&store);
    let synced = home.as_if_killed();
    store.catalog.commit_lazily(|transaction| transaction.put_setting("lazy", &1)).unwrap();

    // Each pairs a catalog with a store: before the inventory's write, after a lazy commit, and with that lost.
    for (catalog_of, store_of) in [(&synced, &before), (&home, &home), (&synced, &home)] {
        let crashed = catalog_of.as_if_killed();
        let donor = store_of.as_if_killed();
        let inventory = schema::inventory_directory(crashed.path());
        files::remove(&inventory).unwrap();
        files::rename(&schema::inventory_directory(donor.path()), &inventory).unwrap();
        assert_eq!(crashed.listing(), truth);
        // The inventory has caught up.
        std::fs::remove_file(crashed.catalog()).unwrap();
        crashed.repair();
        assert_eq!(crashed.listing(), truth);
    }
}

#[test]
fn an_old_catalog_under_a_newer_log_is_not_trusted() {
    let home = Home::new();
    let vm = home.run(|store| create(store, "a"));
    let backup = home.backup();
    home.run(|store| put(store, &VmRow { renew: true, ..vm }));
    let store = Store::open(home.path()).unwrap();
    set_tokens(&store, &[]);
    let killed = home.as_if_killed();
    killed.put_back(&backup);
    assert_eq!(Store::open(killed.path()).err().unwrap().kind, ErrorKind::Damaged);
    killed.repair();
    assert_eq!(killed.listing(), listing(&store));
}

#[test]
fn a_catalog_is_whole_without_its_log_after_a_clean_end_and_behind_after_a_kill() {
    let home = Home::new();
    home.run(|_| ());
    let store = Store::open(home.path()).unwrap();
    create(&store, "a");
    let killed = home.as_if_killed();
    store.close();
    let ended = home.as_if_killed();
    for copy in [&killed, &ended] {
        std::fs::remove_file(copy.path().join("catalog.db-wal")).unwrap();
    }
    assert_eq!(ended.listing(), listing(&store));
    assert!(killed.run(Store::health).is_err());
}

#[test]
fn a_catalog_of_another_home_is_not_taken_for_this_ones() {
    let home = Home::new();
    let other = Home::new();
    home.run(|store| create(store, "own"));
    other.run(|store| ["x", "y", "z"].map(|name| create(store, name)));
    home.put_back(&other.backup());
    assert!(home.run(Store::health).is_err());
    assert_eq!(home.repair().taken_back, ["own"]);
}

#[test]
fn a_missing_or_damaged_inventory_is_rebuilt_at_the_next_start() {
    let harms: [fn(&Path); 2] = [
        |home| files::remove(&schema::inventory_directory(home)).unwrap(),
        |home| std::fs::write(schema::inventory_path(home), [7; 9000]).unwrap(),
    ];
    for harm in harms {
        let home = Home::new();
        home.run(|store| create(store, "a"));
        harm(home.path());
        let truth = home.listing();
        std::fs::remove_file(home.catalog()).unwrap();
        home.repair();
        assert_eq!(home.listing(), truth);
    }
}

#[test]
fn changes_by_a_release_that_knows_no_inventory_reach_it() {
    let home = Home::new();
    home.run(|store| ["purged", "kept"].map(|name| create(store, name)));
    assert_eq!(home.run(Store::namespaces), [Name::default()]);
    home.edit("PRAGMA foreign_keys = ON; DELETE FROM vms WHERE rowid = 1");
    home.listing();
    std::fs::remove_file(home.catalog()).unwrap();
    assert_eq!(home.repair().taken_back, ["kept"]);
}

#[test]
fn an_old_catalog_shows_without_the_inventory_and_then_keeps_no_token() {
    let home = Home::new();
    home.run(|store| set_tokens(store, &["revoked"]));
    let backup = home.backup();
    home.run(|store| set_tokens(store, &[]));
    home.put_back(&backup);
    database::remove(&schema::inventory_path(home.path())).unwrap();
    assert!(home.run(Store::health).is_err());
    assert!(home.repair().lost.iter().any(|lost| lost.contains("all tokens")));
    assert_eq!(home.run(tokens), None);
}

#[test]
fn a_repair_restarts_countdowns_that_ran_out_and_names_missing_data() {
    let home = Home::new();
    let day = Limit::After(crate::model::units::DAY);
    let now = Moment::default() + Duration::from_millis(crate::host::now().millis());
    home.run(|store| {
        put(store, &VmRow { retain: day, ..create(store, "overdue") });
        let (vm, snapshots) = records("unhurried", Digest::of(b"no such manifest"));
        put(store, &VmRow { retain: day, since: now, ..vm });
        store.catalog.commit(|transaction| transaction.put_snapshot(&snapshots[1])).unwrap();
    });
    std::fs::remove_file(home.catalog()).unwrap();
    let report = home.repair();
    assert_eq!(report.countdowns_restarted, ["overdue"]);
    assert_eq!(report.lost.iter().filter(|lost| lost.starts_with("the data of")).count(), 1);
    let listed = home.listing();
    assert!(listed[0].0.since >= now && listed[0].1[0].since >= now);
    assert_eq!(listed[1].0.since, now);
}

#[test]
fn the_inventory_does_not_grow_with_churn() {
    let home = Home::new();
    let size_after_churn = || {
        home.run(|store| {
            let forks =
                Vec::from_iter((0..1100).map(|number| records(&format!("f{number}"), Digest::of(b""))));
            let forked = store.catalog.commit(|transaction| {
                forks.iter().try_for_each(|(vm, snapshots)| {
                    transaction.put_vm(vm).and_then(|()| transaction.put_snapshot(&snapshots[1]))
                })
            });
            forked.unwrap();
            assert_eq!(listing(store).len(), forks.len());
            let purged = store
                .catalog
                .commit(|transaction| forks.iter().try_for_each(|(vm, _)| transaction.delete_vm(&vm.id)));
            purged.unwrap();
        });
        schema::inventory_path(home.path()).metadata().unwrap().len()
    };
    home.run(|_| ());
    let empty = schema::inventory_path(home.path()).metadata().unwrap().len();
    assert_eq!([size_after_churn(), size_after_churn()], [empty; 2]);
}
