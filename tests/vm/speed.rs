//! What makes a wake quick must change nothing else: the pool, templates, lazy paging, cleared memory.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::Signal;

use crate::common::*;

/// The processes that run in the pool's directories.
fn waiting(home: &Home) -> Vec<u64> {
    let pool = home.path.canonicalize().unwrap().join("pool");
    let is_waiting =
        |pid: &u64| std::fs::read_link(format!("/proc/{pid}/fd/1")).is_ok_and(|it| it.starts_with(&pool));
    home.processes().into_iter().filter(is_waiting).collect()
}

fn await_pool(home: &Home, processes: usize) -> Vec<u64> {
    eventually("the pool settles", || {
        home.json(&["status"])["pool"]["processes"] == processes && waiting(home).len() == processes
    });
    waiting(home)
}

#[test]
fn the_pool_is_bounded_counted_used_and_never_left_behind() {
    let home = Home::with_config("pool.vmms = 2");
    home.ok(&["create", "agent"]);
    let keeper = home.start_keeper("agent");
    home.sh("agent", "echo an earlier line > /dev/console");
    home.ok(&["hibernate", "agent"]);
    home.ok(&["fork", "agent", "--count", "3", "--hibernated"]);
    let pool = await_pool(&home, 2);
    assert!(home.json(&["status"])["pool"]["memory_bytes"].as_u64().unwrap() > 0);

    assert_eq!(home.ask_keeper("agent"), keeper);
    let pid = home.show("agent")["pid"].as_u64().unwrap();
    assert!(pool.contains(&pid) && home.vmms() == [pid]);
    home.sh("agent", "echo a later line > /dev/console");
    eventually("its console goes on", || {
        let log = home.ok(&["logs", "agent"]);
        log.contains("an earlier line") && log.contains("a later line")
    });

    await_pool(&home, 2).into_iter().for_each(kill);
    assert_eq!(home.ask_keeper("agent-1"), keeper);

    let former = await_pool(&home, 2);
    home.kill_orchestrator();
    assert_eq!((home.ask_keeper("agent"), home.show("agent")["pid"].as_u64()), (keeper, Some(pid)));
    eventually("the former ones are ended", || !waiting(&home).iter().any(|pid| former.contains(pid)));
    home.ok(&["stop"]);
    eventually("no process is left", || home.processes().is_empty());
    assert!(home.files("pool").is_empty());
}

#[test]
fn the_pool_keeps_within_its_memory() {
    let home = Home::new();
    home.ok(&["create", "agent"]);
    home.ok(&["hibernate", "agent"]);
    await_pool(&home, 1);
    let pool = || home.json(&["status"])["pool"].clone();
    let limit = 4 * pool()["memory_bytes"].as_u64().unwrap();
    home.ok(&["fork", "agent", "--count", "15", "--hibernated"]);
    home.ok(&["stop"]);
    home.configure(&format!("pool.memory = \"{limit}B\""));
    home.ok(&["ls"]);
    eventually("it fills", || {
        let pool = pool();
        let (processes, held) = (pool["processes"].as_u64().unwrap(), pool["memory_bytes"].as_u64().unwrap());
        assert!(held <= limit, "{pool}");
        processes == 16 || (processes > 0 && held + 2 * held / processes > limit)
    });
    assert_eq!(home.sh("agent", "echo awake"), "awake");
    assert!(pool()["memory_bytes"].as_u64().unwrap() <= limit);
}

#[test]
fn vms_from_one_template_are_strangers_and_owe_it_nothing() {
    let mut home = Home::new();
    home.ok(&["setup"]);
    let cache = home.scratch("cache");
    std::fs::create_dir(&cache).unwrap();
    std::os::unix::fs::symlink(home.cache.join("guest-v1"), cache.join("guest-v1")).unwrap();
    home.cache = cache.clone();
    let memory = || files_under(&cache.join("templates")).into_iter().filter(|it| it.ends_with("memory"));

    let vms = ["one", "other/two"];
    for vm in vms {
        let pid = home.json(&["create", vm])["pid"].clone();
        let is_mapped = |file: std::path::PathBuf| file.metadata().unwrap().ino() == mapped_inode(&pid);
        assert!(memory().any(is_mapped), "{vm} was not made from the template");
        home.sh(vm, "ls > found; hostname > own");
    }
    let identity =
        "hostname; cat /etc/machine-id /proc/sys/kernel/random/boot_id; head -c 9 /dev/urandom | md5sum";
    let lines: BTreeSet<String> =
        vms.map(|vm| home.sh(vm, identity)).iter().flat_map(|it| it.lines().map(String::from)).collect();
    assert_eq!((lines.len(), home.sh("other/two", "cat found")), (8, "found".into()));

    // A new file, as a copy that went wrong would leave; the running guests keep the former one.
    let spoilt = memory().next().unwrap();
    std::fs::remove_file(&spoilt).unwrap();
    std::fs::File::create(&spoilt).unwrap().set_len(256 * MIB).unwrap();
    home.ok(&["create", "three"]);
    assert_eq!(home.sh("three", "hostname"), "three");

    let keeper = home.start_keeper("one");
    std::fs::remove_dir_all(cache.join("templates")).unwrap();
    home.ok(&["hibernate", "one", "--cold"]);
    assert_eq!((home.ask_keeper("one"), home.sh("one", "cat own")), (keeper, "one".into()));
}

#[test]
fn memory_that_the_guest_has_freed_is_mostly_not_stored() {
    let home = Home::new();
    home.ok(&["create", "agent", "--memory", "768MiB"]);
    let keeper = home.start_keeper("agent");
    home.sh(
        "agent",
        "dd if=/dev/urandom of=/dev/shm/scratch bs=1M count=240 iflag=fullblock 2>&1; rm /dev/shm/scratch",
    );
    let stored = home.list(&["hibernate", "agent", "--cold"])[0]["stored_bytes"].as_u64().unwrap();
    assert!(stored < 150 * MIB, "{} MiB", stored / MIB);
    assert_eq!(home.ask_keeper("agent"), keeper);
}

#[test]
fn a_lazily_paged_guest_is_whole_and_fails_visibly_without_its_pager() {
    if backend() != "firecracker" {
        return not_for_this_backend("only Firecracker pages a guest lazily");
    }
    let home = Home::new();
    home.ok(&["create", "agent"]);
    let keeper = home.start_keeper("agent");
    let sum = home.sh("agent", "head -c 5000000 /dev/urandom > /tmp/data; md5sum /tmp/data");
    let wake_lazily = || {
        home.ok(&["hibernate", "agent", "--cold"]);
        assert_eq!(home.list(&["restore", "agent"])[0]["temperature"], "cold");
        assert!(!home.files("warm").iter().any(|file| file.ends_with("memory")), "it was unpacked first");
        let vmm = home.show("agent")["pid"].as_u64().unwrap();
        home.vmms().into_iter().find(|pid| *pid != vmm).expect("no pager runs")
    };

    wake_lazily();
    home.kill_orchestrator();
    assert_eq!(
        (home.ask_keeper("agent"), home.sh("agent", "md5sum /tmp/data")),
        (keeper.clone(), sum.clone())
    );
    eventually("the pager finishes", || home.vmms().len() == 1);
    home.sh("agent", "dd if=/dev/zero of=/tmp/untouched bs=1M count=20 2>&1; rm /tmp/untouched");

    let pager = wake_lazily();
    signal(pager, Signal::KILL);
    eventually("the VM fails", || home.state("agent") == "failed");
    let failed = home.show("agent");
    assert!(text(&failed["reason"]).contains("its pager was killed"), "{failed}");
    home.ok(&["restore", "agent", "--snapshot", &text(&failed["snapshot"])]);
    home.ok(&["hibernate", "agent"]);
    assert_eq!(home.list(&["restore", "agent"])[0]["temperature"], "warm");
    assert_eq!((home.ask_keeper("agent"), home.sh("agent", "md5sum /tmp/data")), (keeper, sum));
}

#[test]
fn a_prefetch_file_follows_its_snapshot_and_no_damage_reaches_a_lazily_paged_guest() {
    if backend() != "firecracker" {
        return not_for_this_backend("only Firecracker pages a guest lazily");
    }
    let home = Home::new();
    home.ok(&["create", "agent"]);
    let keeper = home.start_keeper("agent");
    let sleep_cold = || {
        home.ok(&["hibernate", "agent", "--cold"]);
        home.ok(&["prune"]);
        eventually("only the head has a prefetch file", || home.files("prefetch").len() <= 1);
        home.files("prefetch").pop()
    };
    let spoil = |file: &Path| {
        let mut bytes = std::fs::read(file).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle..middle + 100_000].iter_mut().for_each(|byte| *byte = !*byte);
        std::fs::write(file, bytes).unwrap();
    };

    assert_eq!(sleep_cold(), None, "it has had no cold wake to learn from");
    assert_eq!(home.ask_keeper("agent"), keeper);
    let first = sleep_cold().unwrap();
    home.ok(&["restore", "agent"]);
    let mappings = std::fs::read_to_string(format!("/proc/{}/maps", home.pagers()[0])).unwrap();
    assert!(mappings.contains(first.file_name().unwrap().to_str().unwrap()), "the pager does without it");
    assert_eq!(home.ask_keeper("agent"), keeper);

    let second = sleep_cold().unwrap();
    assert_ne!(first, second);
    spoil(&second);
    assert_eq!(home.ask_keeper("agent"), keeper);

    sleep_cold();
    let pack = home.packs().into_iter().max_by_key(|pack| pack.metadata().unwrap().len()).unwrap();
    let whole = std::fs::read(&pack).unwrap();
    spoil(&pack);
    // The pager may meet the damage before the wake is over, and the VM then stays asleep.
    let woken = home.run(&["restore", "agent"]);
    eventually("the VM has stopped", || home.state("agent") != "running");
    let stopped = home.show("agent");
    let told = format!("{} {}", stopped["reason"], String::from_utf8_lossy(&woken.stderr));
    assert!(told.contains("its pager") || told.contains("is damaged"), "{told}");
    std::fs::write(&pack, whole).unwrap();
    home.ok(&["restore", "agent", "--snapshot", &text(&stopped["snapshot"])]);
    assert_eq!(home.ask_keeper("agent"), keeper);

    home.ok(&["rm", "agent", "--purge", "--yes"]);
    eventually("no copy of its memory is left", || home.files("prefetch").is_empty());
}

#[test]
fn a_vm_that_was_snapshotted_on_the_way_still_restores_warm() {
    let home = Home::new();
    home.ok(&["create", "agent"]);
    let keeper = home.start_keeper("agent");
    home.ok(&["hibernate", "agent"]);
    home.sh("agent", "head -c 300000 /dev/urandom > /tmp/change");
    home.ok(&["snapshot", "agent"]);
    home.ok(&["prune"]);
    home.ok(&["hibernate", "agent"]);
    assert_eq!(home.list(&["restore", "agent"])[0]["temperature"], "warm");
    assert_eq!(
        (home.ask_keeper("agent"), &home.json(&["verify"])["problems"]),
        (keeper, &serde_json::json!([]))
    );
}

#[test]
fn bench_reports_measured_wakes_with_their_conditions_and_leaves_nothing() {
    let mut home = Home::new();
    let temporary = home.scratch("tmp");
    std::fs::create_dir(&temporary).unwrap();
    home.env.push(("TMPDIR".into(), temporary.to_str().unwrap().into()));
    assert!(home.fails(&["bench", "--fill", "1GiB"]).contains("does not fit"));
    let report = home.json(&["bench", "--runs", "1", "--at-once", "2", "--fill", "8MiB", "--standby"]);
    assert!(
        report["backend"] == *backend() && report["memory_in_use_bytes"].as_u64() > Some(8 * MIB),
        "{report}"
    );
    let series = report["results"].as_array().unwrap();
    let conditions =
        Vec::from_iter(series.iter().map(|it| format!("{} {}", text(&it["temperature"]), it["concurrency"])));
    assert_eq!(conditions, ["hot 1", "warm 1", "cold 1", "warm 2"]);
    assert!(series.iter().all(|it| it["median_ms"].as_f64() > Some(0.0)), "{report}");
    assert_eq!((std::fs::read_dir(temporary).unwrap().count(), home.processes()), (0, vec![]));
}
