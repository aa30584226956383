//! What hibernation and forking promise, whatever the VMM.

use std::collections::BTreeSet;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::common::*;

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// Every process that maps or has open a file of guest memory in this home.
fn holders_of_guest_memory(home: &Home) -> Vec<String> {
    let is_memory = |path: &str| path.contains(home.path.to_str().unwrap()) && path.contains("memory");
    let processes = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let holders = processes.filter(|proc| {
        let open = std::fs::read_dir(proc.join("fd")).into_iter().flatten().flatten();
        let mut open = open.filter_map(|fd| std::fs::read_link(fd.path()).ok());
        std::fs::read_to_string(proc.join("maps")).unwrap_or_default().lines().any(is_memory)
            || open.any(|path| is_memory(&path.to_string_lossy()))
    });
    holders.map(|proc| proc.display().to_string()).collect()
}

/// Creates a VM, and checks that it runs on what this run of the suite is meant to test.
#[track_caller]
fn create(home: &Home, args: &[&str]) {
    let vm = home.json(&[&["create"], args].concat());
    assert_eq!((text(&vm["state"]), text(&vm["backend"])), ("running".into(), backend()));
    if let Ok(accelerator) = std::env::var("TORPOR_TEST_ACCELERATOR") {
        assert_eq!(vm["accelerator"], accelerator);
    }
}

#[test]
fn a_process_its_secret_and_its_files_survive_twenty_warm_and_cold_cycles() {
    // This guest is booted; those of most other tests start from a template.
    let home = Home::with_config("pool.templates = 0");
    create(&home, &["agent"]);
    let keeper = home.start_keeper("agent");
    let mut written = Vec::new();

    for cycle in 1..=20 {
        let cold = cycle % 2 == 0;
        // One file is on the disk, one only in the guest's page cache, and one in a tmpfs.
        let script = format!(
            "for at in synced /dev/shm/ram cached; do head -c 70000 /dev/urandom > $at-{cycle}; [ $at = synced ] && sync; md5sum $at-{cycle}; done"
        );
        written.extend(home.sh("agent", &script).lines().map(String::from));

        let asleep = home
            .list(if cold { &["hibernate", "agent", "--cold"] } else { &["hibernate", "agent"] })
            .remove(0);
        assert_eq!(
            (text(&asleep["state"]), text(&asleep["tier"])),
            ("hibernated".into(), if cold { "cold" } else { "warm" }.into())
        );
        assert!(asleep["pid"].is_null() && asleep["memory_bytes"] == 0 && asleep["expires_at"].is_string());
        assert_eq!((home.vmms(), holders_of_guest_memory(&home)), (vec![], vec![]));
        assert_eq!(home.files("warm").is_empty(), cold);

        let restore = home.list(&["restore", "agent"]).remove(0);
        assert_eq!(restore["temperature"], if cold { "cold" } else { "warm" }, "{restore}");
        let phases: f64 =
            restore["phases"].as_object().unwrap().values().map(|it| it.as_f64().unwrap()).sum();
        assert!((phases - restore["latency_ms"].as_f64().unwrap()).abs() < 0.1, "{restore}");
        assert!(restore["checks"].as_array().unwrap().iter().all(|check| check["ok"] == true), "{restore}");
        assert_eq!(home.ask_keeper("agent"), keeper, "cycle {cycle}");
        // A guest that is paged lazily has no memory file.
        let is_paged = cold && backend() == "firecracker";
        assert!(is_paged || !has("shared-memory") || !holders_of_guest_memory(&home).is_empty());
    }
    let names: Vec<&str> = written.iter().map(|line| &line[34..]).collect();
    let read = home.sh("agent", &format!("{}md5sum {}", dropping_caches(), names.join(" ")));
    assert_eq!(read, written.join("\n"));

    home.ok(&["hibernate", "agent"]);
    let snapshots = home.list(&["snapshots"]);
    assert_eq!(snapshots.len(), 1, "hibernations pile up");
    if let Ok(expected) = std::env::var("TORPOR_TEST_VMM_VERSION") {
        let version = text(&snapshots[0]["needs"]["vmm_version"]);
        assert!(version.starts_with(&format!("{expected}.")), "this ran on {version}");
    }
    let mut left: Vec<_> =
        home.files("vms").iter().map(|file| file.file_name().unwrap().to_owned()).collect();
    if backend() == "firecracker" {
        left.retain(|name| name != "working-set");
    }
    assert_eq!(left, ["console.log"]);
}

#[test]
fn forks_share_a_past_diverge_and_outlive_their_parent() {
    let home = Home::new();
    create(&home, &["parent"]);
    let keeper = home.start_keeper("parent");
    home.sh("parent", "echo shared | tee disk > /tmp/memory");

    let from_running = home.list(&["fork", "parent", "--count", "2"]);
    assert_eq!(home.state("parent"), "running");
    home.ok(&["hibernate", "parent"]);
    let from_asleep = home.list(&["fork", "parent"]);
    assert_eq!(home.state("parent"), "hibernated");
    let children: Vec<String> =
        from_running.iter().chain(&from_asleep).map(|child| text(&child["name"])).collect();
    assert_eq!(children, ["parent-1", "parent-2", "parent-3"]);
    assert!(
        from_running
            .iter()
            .chain(&from_asleep)
            .all(|it| it["state"] == "running" && it["parent"] == "parent")
    );

    let mapped = |child: &serde_json::Value| mapped_inode(&child["pid"]);
    if has("shared-memory") {
        assert_eq!(mapped(&from_running[0]), mapped(&from_running[1]), "siblings map different files");
    }

    let family = [&children[..], &["parent".to_owned()]].concat();
    let random: BTreeSet<String> =
        family.iter().map(|vm| home.sh(vm, "head -c 32 /dev/urandom | md5sum")).collect();
    assert_eq!(random.len(), family.len(), "forks share a random stream");
    for vm in &family {
        home.sh(vm, "hostname | tee -a disk >> /tmp/memory; sync");
    }
    let read = &format!("{}cat disk /tmp/memory", dropping_caches());
    assert_eq!(home.sh("parent", read), "shared\nparent\nshared\nparent");

    home.ok(&["rm", "parent", "--purge", "--yes"]);
    home.ok(&["hibernate", "parent-1"]);
    home.ok(&["hibernate", "parent-2", "--cold"]);
    home.ok(&["prune"]);
    for child in &children {
        assert_eq!(home.sh(child, read), format!("shared\n{child}\nshared\n{child}"));
        assert_eq!(home.ask_keeper(child), keeper);
    }
}

#[test]
fn the_clock_is_right_before_any_workload_runs() {
    let home = Home::new();
    create(&home, &["agent", "--cpus", "2"]);
    // The watcher counts without pause until it sees a fork's name, and then notes the count and the date.
    // If it ran for an instant before the checks were done, forks would differ in the count or see the old date.
    let watcher = r#"n=0; while read name < /proc/sys/kernel/hostname; [ $name = agent ]; do n=$((n + 1)); done; echo $n $(date +%s) > /tmp/seen"#;
    if has("own-clock") {
        home.sh("agent", "date -s @1000000000");
    }
    home.sh("agent", &format!("sh -c '{watcher}' &"));
    home.ok(&["hibernate", "agent"]);
    let before = now();
    home.ok(&["fork", "agent", "--count", "2"]);
    let [first, second] = ["agent-1", "agent-2"].map(|fork| {
        let seen = home.sh(fork, "until [ -s /tmp/seen ]; do sleep 0.1; done; cat /tmp/seen");
        let (count, date) = seen.split_once(' ').unwrap();
        assert!((before - 1..=now() + 1).contains(&date.parse().unwrap()), "{fork} saw {date} at {before}");
        count.to_owned()
    });
    assert_eq!(first, second, "a workload ran before the wake checks");

    let before = now();
    let woken: u64 = home.sh("agent", "date +%s").parse().unwrap();
    assert!((before - 1..=now() + 1).contains(&woken), "the guest has {woken} at {before}");
}

#[test]
fn a_flat_file_that_left_the_page_cache_restores_cold() {
    let home = Home::new();
    create(&home, &["agent"]);
    home.ok(&["hibernate", "agent"]);
    let memory = home.files("warm").into_iter().find(|file| file.ends_with("memory")).unwrap();
    let file = std::fs::File::open(memory).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();

    let restore = home.list(&["restore", "agent"]).remove(0);
    assert_eq!(
        (text(&restore["temperature"]), text(&restore["conditions"]["tier"])),
        ("cold".into(), "warm".into())
    );
    assert!(restore["conditions"]["cached_fraction"].as_f64().unwrap() < 0.5, "{restore}");

    home.ok(&["hibernate", "agent"]);
    assert_eq!(home.list(&["hibernate", "agent", "--cold"])[0]["tier"], "cold");
    assert!(home.files("warm").is_empty());
}
