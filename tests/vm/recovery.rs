//! A catalog that is old or damaged, and a disk that is full.

use std::io::Write;

use rustix::process::Signal;
use serde_json::json;

use crate::common::*;
use crate::stand_ins::mount_private_tmpfs;

/// Ends the orchestrator cleanly, and leaves VMs running.
fn end_orchestrator(home: &Home) {
    signal(home.json(&["status"])["pid"].as_u64().unwrap(), Signal::TERM);
    await_end(home);
}

fn await_end(home: &Home) {
    let lock = std::fs::File::open(home.path.join("lock")).unwrap();
    eventually("the orchestrator has ended", || lock.try_lock().is_ok());
}

fn stderr(home: &Home, args: &[&str]) -> String {
    String::from_utf8(home.run(args).stderr).unwrap()
}

#[test]
fn an_old_catalog_costs_nothing_and_revives_nothing() {
    let home = Home::new();
    let catalog = home.path.join("catalog.db");
    home.ok(&["create", "old"]);
    let old_keeper = home.start_keeper("old");
    home.ok(&["fork", "old", "--hibernated", "--prefix", "purged"]);
    let tokens = ["kept", "revoked"]
        .map(|name| text(&home.json(&["token", "create", name, "--role", "viewer"])["token"]));
    let with_token = |token: &str| home.command(&["ls"]).env("TORPOR_TOKEN", token).output().unwrap();
    let action =
        text(&home.json(&["act", "old", "--no-wait", "--risk", "high", "--", "echo paid >> ledger"])["id"]);
    end_orchestrator(&home);
    let backup = std::fs::read(&catalog).unwrap();

    home.ok(&["approve", &action, "--yes"]);
    eventually("it has run", || home.json(&["action", &action])["state"] == "succeeded");
    home.ok(&["token", "revoke", "revoked"]);
    home.ok(&["rm", "purged-1", "--purge", "--yes"]);
    home.ok(&["fork", "old", "--prefix", "newer"]);
    home.ok(&["hibernate", "old", "--cold"]);
    let newer_keeper = home.ask_keeper("newer-1");
    let newer_pid = home.show("newer-1")["pid"].clone();
    end_orchestrator(&home);
    std::fs::write(&catalog, backup).unwrap();

    let data = || (home.packs(), home.files("warm"), home.files("vms"), home.vmms());
    let before = data();
    for verb in ["ls", "status", "actions"] {
        assert!(stderr(&home, &[verb]).contains("torpor repair"), "{verb}");
    }
    for request in [&["restore", "old"][..], &["prune"], &["create", "other"], &["approve", &action, "--yes"]]
    {
        assert!(home.fails(request).contains("is behind the store"), "{request:?}");
    }
    assert!(tokens.iter().all(|token| !with_token(token).status.success()));
    assert_eq!(home.json(&["action", &action])["state"], "unknown");
    assert_eq!(home.json(&["status"])["needs_repair"], true);
    home.ok(&["stop"]);
    assert!(std::fs::File::open(home.path.join("lock")).unwrap().try_lock().is_ok());
    home.ok(&["ls"]);
    assert_eq!(home.json(&["repair", "--dry-run"])["taken_back"], json!(["newer-1"]));
    assert!(home.fails(&["repair"]).contains("--yes"));
    assert_eq!(data(), before);

    let report = home.json(&["repair", "--yes"]);
    assert_eq!([&report["updated"], &report["left_deleted"]], [&json!(["old"]), &json!(["purged-1"])]);
    assert_eq!((home.list(&["ls", "--removed"]).len(), stderr(&home, &["ls"])), (2, String::new()));
    assert_eq!((home.ask_keeper("newer-1"), &home.show("newer-1")["pid"]), (newer_keeper, &newer_pid));
    assert_eq!(tokens.map(|token| with_token(&token).status.success()), [true, false]);
    assert!(home.fails(&["approve", &action, "--yes"]).contains("unknown"));
    assert_eq!((home.ask_keeper("old"), home.sh("old", "cat ledger")), (old_keeper, "paid".into()));
    assert!(home.ok(&["verify"]).contains("were lost with the catalog"));
}

#[test]
fn a_damaged_row_or_catalog_is_named_and_repaired_under_a_running_vm() {
    let home = Home::new();
    let catalog = home.path.join("catalog.db");
    let id = text(&home.json(&["create", "a"])["id"]);
    let keeper = home.start_keeper("a");
    home.ok(&["fork", "a", "--hibernated"]);
    end_orchestrator(&home);
    let cut = "UPDATE vms SET record = substr(record, 1, 100) WHERE id = ?";
    rusqlite::Connection::open(&catalog).unwrap().execute(cut, [&id]).unwrap();

    assert_eq!(home.ask_keeper("a-1"), keeper);
    let packs = home.packs();
    home.ok(&["rm", "a-1", "--purge", "--yes"]);
    home.run(&["prune"]);
    assert_eq!((home.packs(), home.list(&["ls"])), (packs, vec![]));
    let doctor = home.run(&["doctor"]);
    assert!(!doctor.status.success() && String::from_utf8_lossy(&doctor.stdout).contains(&id));
    assert!(home.ok(&["repair", "--yes"]).contains("took back: a"));
    assert_eq!(home.ask_keeper("a"), keeper);

    home.kill_orchestrator();
    std::fs::remove_file(&catalog).unwrap();
    assert!(home.fails(&["ls"]).contains("try: torpor repair"));
    home.arm("repair.set-aside", "crash");
    assert!(!home.run(&["repair", "--yes"]).status.success());
    home.ok(&["repair", "--yes"]);
    assert_eq!(home.ask_keeper("a"), keeper);

    // A crash between the catalog's commit and the inventory's leaves nothing to repair.
    home.arm("catalog.committed", "crash");
    home.fails(&["set", "a", "--label", "late=yes"]);
    assert_eq!(home.show("a")["labels"]["late"], "yes");
    assert!(home.ok(&["repair"]).contains("nothing to repair"));
    home.ok(&["verify"]);
}

/// Mounts a small filesystem on the home, for this thread and what it starts.
fn shrink(home: &Home) -> bool {
    mount_private_tmpfs(&home.path, Some(c"size=900m"))
}

fn fill(home: &Home) {
    let mut filler =
        std::fs::File::options().create(true).append(true).open(home.path.join("filler")).unwrap();
    while filler.write_all(&[1; 1 << 16]).is_ok() {}
    assert_eq!(rustix::fs::statvfs(&home.path).unwrap().f_bavail, 0);
}

#[test]
fn a_restart_a_prune_and_a_purge_each_work_on_a_full_disk() {
    let test = || {
        let home = Home::new();
        if !shrink(&home) {
            return skip_loudly("mounting a small filesystem needs root");
        }
        home.configure("[store]\nreserve = \"1MiB\"");
        home.ok(&["create", "a"]);
        let keeper = home.start_keeper("a");
        home.sh("a", "head -c 4000000 /dev/urandom > /dev/shm/garbage");
        let snapshot = text(&home.json(&["snapshot", "a"])["id"]);
        home.sh("a", "dd if=/dev/zero of=/dev/shm/garbage bs=1000000 count=4 conv=notrunc");
        home.ok(&["hibernate", "a", "--cold"]);
        home.ok(&["fork", "a", "--hibernated", "--count", "50"]);
        home.ok(&["stop"]);
        await_end(&home);

        fill(&home);
        assert_eq!(home.list(&["ls"]).len(), 51);
        fill(&home);
        assert!(home.json(&["prune", &snapshot])["freed_bytes"].as_u64().unwrap() > 3 * MIB);
        fill(&home);
        home.ok(&["rm", "a", "--purge", "--yes"]);
        home.kill_orchestrator();
        fill(&home);
        assert_eq!(home.list(&["ls"]).len(), 50);

        std::fs::remove_file(home.path.join("filler")).unwrap();
        assert_eq!(home.ask_keeper("a-1"), keeper);
        home.ok(&["rm", "a-1", "--purge", "--yes"]);
        home.ok(&["verify"]);
        assert!(home.ok(&["repair"]).contains("nothing to repair"));
        end_orchestrator(&home);
        rustix::mount::unmount(&home.path, rustix::mount::UnmountFlags::DETACH).unwrap();
    };
    std::thread::spawn(test).join().unwrap();
}

#[test]
fn a_full_disk_pauses_a_guest_and_costs_it_no_write() {
    let test = || {
        let home = Home::new();
        if !shrink(&home) {
            return skip_loudly("mounting a small filesystem needs root");
        }
        home.ok(&["create", "a"]);
        let writer = "head -c 1000000 /dev/urandom > /tmp/data; count=0; \
                      until [ -e /tmp/stop ]; do count=$((count + 1)); cp /tmp/data copy-$count; sync; sleep 1; done; \
                      touch /tmp/stopped";
        home.sh("a", &format!("setsid sh -c '{writer}' > /dev/null 2>&1 &"));

        // The guest's own writes take the last few megabytes.
        let free = || rustix::fs::statvfs(&home.path).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
        let mut filler = std::fs::File::create(home.path.join("filler")).unwrap();
        // The guest writes meanwhile, so the free space is taken a little at a time.
        while free() > 4 * MIB && filler.write_all(&[1; 1 << 16]).is_ok() {}
        let is_paused = || home.show("a")["warnings"].to_string().contains("paused");
        eventually("the guest is paused", is_paused);
        assert!(home.fails(&["exec", "a", "--", "true"]).contains("disk is full"));

        filler.set_len(0).unwrap();
        eventually("the guest goes on", || !is_paused());
        let check = "touch /tmp/stop; until [ -e /tmp/stopped ]; do sleep 0.1; done; \
                     echo 3 > /proc/sys/vm/drop_caches; touch still-writable; \
                     for copy in copy-*; do cmp /tmp/data $copy || exit; done; echo whole";
        assert_eq!(home.sh("a", check), "whole");
        home.ok(&["rm", "a", "--purge", "--yes"]);
        end_orchestrator(&home);
        rustix::mount::unmount(&home.path, rustix::mount::UnmountFlags::DETACH).unwrap();
    };
    std::thread::spawn(test).join().unwrap();
}

#[test]
fn an_old_page_of_actions_does_not_offer_a_spent_approval_again() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    let action = text(&home.json(&["act", "a", "--no-wait", "--risk", "high", "--", "true"])["id"]);
    eventually("it is pending", || home.json(&["action", &action])["state"] == "pending");
    let sql = |sql: &str| {
        let catalog = rusqlite::Connection::open(home.path.join("catalog.db")).unwrap();
        catalog.execute("ATTACH ? AS old", [home.scratch("old.db").to_str()]).unwrap();
        catalog.execute_batch(sql).unwrap();
    };
    end_orchestrator(&home);
    sql("CREATE TABLE old.actions AS SELECT * FROM actions");
    home.ok(&["deny", &action]);
    end_orchestrator(&home);
    sql("DELETE FROM main.actions; INSERT INTO main.actions SELECT * FROM old.actions");

    assert!(home.json(&["repair", "--yes"])["problem"].to_string().contains("older than its audit log"));
    assert_eq!(home.json(&["action", &action])["state"], "unknown");
}
