//! Snapshots, rollback, pruning, the warm budget, and what a snapshot depends on.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::Value;

use crate::common::*;
use crate::stand_ins::path_with;

fn pack_bytes(home: &Home) -> u64 {
    home.packs().iter().map(|pack| pack.metadata().unwrap().len()).sum()
}

fn ids(snapshots: &[Value]) -> Vec<String> {
    snapshots.iter().map(|snapshot| text(&snapshot["id"])).collect()
}

#[test]
fn a_rollback_keeps_what_it_replaces_and_prune_frees_what_it_says() {
    let home = Home::new();
    home.ok(&["create", "agent"]);
    let keeper = home.start_keeper("agent");
    let step = |name: &str| {
        home.sh(
            "agent",
            &format!("echo {name} | tee disk > /tmp/memory; head -c 2000000 /dev/urandom > bulk; sync"),
        )
    };
    let read = || home.sh("agent", "echo 3 > /proc/sys/vm/drop_caches; cat disk /tmp/memory");

    step("first");
    let first = home.json(&["snapshot", "agent"]);
    assert_eq!((text(&first["vm"]), text(&first["depth"])), ("agent".into(), "full".into()));
    assert_eq!(first["needs"]["backend"], backend());
    step("second");
    let second = home.json(&["snapshot", "agent"]);
    let written = |snapshot: &Value| snapshot["written_bytes"].as_u64().unwrap();
    assert!(
        written(&second) < written(&first) / 2,
        "a later checkpoint wrote more than what changed: {second}"
    );
    step("third");

    home.ok(&["restore", "agent", "--snapshot", &text(&first["id"])]);
    assert_eq!((read(), home.ask_keeper("agent")), ("first\nfirst".into(), keeper.clone()));
    let all = home.list(&["snapshots", "agent"]);
    assert_eq!(all.iter().map(|it| text(&it["cause"])).collect::<Vec<_>>(), ["manual", "manual", "rollback"]);
    home.ok(&["hibernate", "agent"]);
    home.ok(&["restore", "agent", "--snapshot", &text(&all[2]["id"])]);
    assert_eq!(read(), "third\nthird");

    home.ok(&["hibernate", "agent"]);
    let latest = text(&home.show("agent")["snapshot"]);
    assert!(home.fails(&["prune", &latest]).contains("latest snapshot"));
    let before = pack_bytes(&home);
    let foretold = home.json(&["prune", "--keep", "1", "--dry-run"]);
    assert_eq!((pack_bytes(&home), home.list(&["snapshots"]).len()), (before, 5));
    let pruned = home.json(&["prune", "--keep", "1", "--yes"]);
    assert_eq!(
        (&pruned["removed"], &pruned["freed_bytes"]),
        (&foretold["removed"], &foretold["freed_bytes"])
    );
    assert_eq!(pruned["freed_bytes"], before - pack_bytes(&home));
    assert!(before - pack_bytes(&home) > 4_000_000);
    assert_eq!(ids(&home.list(&["snapshots"])), [latest]);

    home.ok(&["hibernate", "agent", "--cold"]);
    assert_eq!(home.json(&["verify"])["ok"], true);
    assert_eq!((read(), home.ask_keeper("agent")), ("third\nthird".into(), keeper));
    home.ok(&["rm", "agent", "--purge", "--yes"]);
    eventually("nothing is left", || {
        home.packs().is_empty() && ["warm", "vms", "artifacts"].iter().all(|it| home.files(it).is_empty())
    });
}

#[test]
fn sleeping_forks_cost_nothing_shares_add_up_and_a_wake_copies_no_disk() {
    let home = Home::new();
    home.ok(&["create", "parent"]);
    home.sh("parent", "head -c 3000000 /dev/urandom > bulk; sync");
    home.ok(&["hibernate", "parent"]);
    let named = |directory: &str, name: &str| {
        home.files(directory).into_iter().filter(|it| it.ends_with(name)).collect::<Vec<_>>()
    };
    let inode = named("warm", "disk")[0].metadata().unwrap().ino();
    home.ok(&["restore", "parent"]);
    assert_eq!(named("vms", "disk")[0].metadata().unwrap().ino(), inode);
    home.ok(&["hibernate", "parent"]);
    home.ok(&["prune"]);

    let usage = || (pack_bytes(&home), home.disk_usage("warm"), home.disk_usage("vms"));
    let before = usage();
    let children = home.list(&["fork", "parent", "--count", "10", "--hibernated"]);
    assert!(children.iter().all(|child| child["state"] == "hibernated"));
    assert_eq!((usage(), home.vmms()), (before, vec![]));

    // However many came before it, a fork maps the one file and has no chain to walk.
    let parent_disk = named("warm", "disk")[0].metadata().unwrap().blocks();
    for child in ["parent-1", "parent-10"] {
        assert_eq!(home.list(&["restore", child])[0]["temperature"], "warm");
    }
    assert_eq!((named("warm", "memory").len(), pack_bytes(&home)), (1, before.0));
    assert!(named("vms", "disk").iter().all(|disk| disk.metadata().unwrap().blocks() <= parent_disk + 1024));

    home.sh("parent-1", "head -c 5000000 /dev/urandom > own");
    home.ok(&["hibernate", "parent-1", "parent-10", "--cold"]);
    let stored =
        |vms: &[Value]| vms.iter().map(|vm| vm["stored_bytes"].as_u64().unwrap()).collect::<Vec<u64>>();
    eventually("the shares add up to the packs", || {
        stored(&home.list(&["ls"])).iter().sum::<u64>().abs_diff(pack_bytes(&home)) < 20
    });
    let shares = stored(&["parent", "parent-2", "parent-1"].map(|vm| home.show(vm)));
    assert!(
        shares[0] == shares[1] && shares[0] < pack_bytes(&home) / 11 && shares[2] > shares[0] + 4_000_000,
        "{shares:?}"
    );
    assert_eq!(home.json(&["status"])["stored_bytes"], pack_bytes(&home));
}

#[test]
fn the_warm_tier_keeps_to_its_budget_but_never_drops_a_mapped_file() {
    let home = Home::with_config("[store]\nwarm_budget = \"1MiB\"");
    home.ok(&["create", "parent"]);
    let keeper = home.start_keeper("parent");
    assert_eq!(home.list(&["hibernate", "parent"])[0]["tier"], "cold");
    assert!(home.files("warm").is_empty());

    home.ok(&["fork", "parent"]);
    home.kill_orchestrator();
    home.ok(&["hibernate", "parent", "--cold"]);
    home.ok(&["prune"]);
    let mapped = mapped_inode(&home.show("parent-1")["pid"]);
    let is_mapped = |file: &std::path::PathBuf| file.metadata().is_ok_and(|it| it.ino() == mapped);
    assert!(home.files("warm").iter().any(is_mapped), "the mapped file was deleted");
    assert_eq!((home.show("parent")["tier"].clone(), home.ask_keeper("parent-1")), ("cold".into(), keeper));
    home.ok(&["hibernate", "parent-1"]);
    eventually("the files go with their last user", || home.files("warm").is_empty());
}

#[test]
fn memory_is_never_paired_with_a_disk_from_another_moment() {
    let home = Home::new();
    home.ok(&["create", "agent"]);
    // The writer holds its count in memory, and checks at every turn that the disk has the same one.
    let writer = r#"n=0; while :; do n=$((n + 1)); echo $n | dd of=count conv=sync,notrunc bs=4096 oflag=direct 2>/dev/null
        [ "$(dd if=count iflag=direct bs=4096 2>/dev/null | head -n 1)" = $n ] || echo $n >> /tmp/torn; echo $n > /tmp/n.new; mv /tmp/n.new /tmp/n; done"#;
    home.sh("agent", &format!("sh -c '{writer}' &"));
    let goes_on_whole = |vm: &str| {
        let turns = "until [ -s /tmp/n ]; do sleep 0.1; done; n=$(cat /tmp/n); until [ $(cat /tmp/n) -gt $((n + 1)) ]; do sleep 0.1; done";
        assert_eq!(
            home.sh(vm, &format!("{turns}; cat /tmp/torn 2>/dev/null || echo whole")),
            "whole",
            "{vm}"
        );
    };
    let mut snapshots = Vec::new();
    for _ in 0..3 {
        goes_on_whole("agent");
        snapshots.push(text(&home.json(&["snapshot", "agent"])["id"]));
    }
    home.ok(&["fork", "agent", "--hibernated"]);
    for snapshot in &snapshots {
        home.ok(&["restore", "agent", "--snapshot", snapshot]);
        goes_on_whole("agent");
    }
    home.ok(&["hibernate", "agent"]);
    goes_on_whole("agent-1");
}

#[test]
fn a_large_guest_stays_whole_when_its_capture_moves_it_to_a_new_process() {
    if backend() != "qemu" {
        return not_for_this_backend("only QEMU moves a guest: Firecracker tracks dirty pages");
    }
    let home = Home::new();
    let pid = home.json(&["create", "agent", "--memory", "4GiB"])["pid"].clone();
    let keeper = home.start_keeper("agent");
    // The kernel fills high memory first, so this lies on the far side of the gap for devices.
    home.sh(
        "agent",
        "head -c 1000000 /dev/urandom > /tmp/seed; for i in $(seq 350); do cat /tmp/seed; done > /dev/shm/bulk",
    );
    for point in ["remap.loaded", "remap.committed"] {
        home.arm(point, "crash");
        assert!(!home.run(&["snapshot", "agent"]).status.success() && !home.is_armed(point));
        assert_eq!((home.ask_keeper("agent"), home.vmms().len()), (keeper.clone(), 1));
        assert_eq!(home.show("agent")["pid"] == pid, point == "remap.loaded");
    }
    home.ok(&["snapshot", "agent"]);
    let sum = home.sh(
        "agent",
        "head -c 3000000 /dev/urandom > /tmp/more; tail -c 5000000 /dev/shm/bulk | cat - /tmp/more | md5sum",
    );
    home.arm("qemu.read-memory", "fail");
    home.ok(&["hibernate", "agent", "--cold"]);
    assert_eq!(home.sh("agent", "tail -c 5000000 /dev/shm/bulk | cat - /tmp/more | md5sum"), sum);
    assert_eq!(home.ask_keeper("agent"), keeper);
}

#[test]
fn neither_a_deleted_cache_nor_another_vmm_strands_a_sleeping_vm() {
    let mut home = Home::new();
    home.ok(&["setup"]);
    let (own_cache, bin) = (home.scratch("cache"), home.scratch("bin"));
    assert!(
        std::process::Command::new("cp")
            .arg("-a")
            .args([&home.cache, &own_cache])
            .status()
            .unwrap()
            .success()
    );
    home.cache = own_cache;
    home.ok(&["create", "agent"]);
    let keeper = home.start_keeper("agent");
    home.ok(&["stop"]);
    let version = text(&home.list(&["snapshots"])[0]["needs"]["vmm_version"]);
    home.ok(&["stop"]);

    std::fs::remove_dir_all(&home.cache).unwrap();
    std::fs::create_dir(&bin).unwrap();
    for program in ["firecracker", "qemu-system-x86_64"] {
        let upgraded = "#!/bin/sh\n[ \"$1\" = --version ] && echo 'version 99.0.0' && exit\necho 'unknown snapshot format' >&2; exit 1";
        std::fs::write(bin.join(program), upgraded).unwrap();
        std::fs::set_permissions(bin.join(program), std::fs::Permissions::from_mode(0o755)).unwrap();
    }
    home.env.push(("PATH".into(), path_with(&bin)));
    if backend() == "qemu" {
        let error = home.fails(&["restore", "agent"]);
        assert!(
            error.contains(&format!("install qemu {version}")) && error.contains("still hibernated"),
            "{error}"
        );
        std::fs::remove_dir_all(&bin).unwrap();
    }
    assert_eq!(home.ask_keeper("agent"), keeper);
    assert!(!home.cache.exists());
}
