//! Standby and `--idle auto` on real guests.

use serde_json::{Value, json};

use crate::access::http;
use crate::common::*;
use crate::stand_ins::add_hook;

/// Returns the pid of the VM's standby process.
#[track_caller]
fn stand_by(home: &Home, vm: &str) -> u64 {
    let asleep = home.list(&["hibernate", vm, "--standby"]).remove(0);
    assert!(asleep["state"] == "hibernated" && asleep["pid"].is_null(), "{asleep}");
    asleep["standby_pid"].as_u64().unwrap_or_else(|| panic!("{asleep}"))
}

#[track_caller]
fn wake(home: &Home, vm: &str) -> Value {
    home.list(&["restore", vm]).remove(0)
}

/// Adds a line to a file in memory and to one on the disk.
fn write(home: &Home, vm: &str, line: &str) {
    home.sh(vm, &format!("echo {line} | tee -a disk >> /tmp/memory; sync"));
}

#[track_caller]
fn read(home: &Home, vm: &str) -> String {
    home.sh(vm, "dd if=disk iflag=direct bs=64k 2>/dev/null | cmp - /tmp/memory; echo $(cat disk)")
}

#[test]
fn a_hot_wake_resumes_a_process_whose_workloads_never_ran_and_checks_everything() {
    if lacks("own-clock") {
        return;
    }
    let home = Home::new();
    home.ok(&["create", "a"]);
    let keeper = home.start_keeper("a");
    add_hook(&home, "a", "wake.d/note", "echo hook ran >/dev/console");
    // The clock jumps when it is set, so this speaks as soon as it runs in a guest that was put on standby.
    home.sh("a", "date -s 2001-01-01; (while [ $(date +%Y) = 2001 ]; do usleep 20000; done; echo workload ran >/dev/console) &");

    let pid = stand_by(&home, "a");
    assert_eq!(home.vmms(), [pid]);
    assert!(!home.ok(&["logs", "a"]).contains(" ran"));
    let held = home.show("a")["memory_bytes"].as_u64().unwrap();
    assert!(held > 0 && home.json(&["status"])["standby"]["memory_bytes"] == held);
    let metrics = || http::request(&home, "", "GET /v1/metrics", "").body;
    assert!(metrics().contains(&format!("torpor_standby_memory_bytes{{namespace=\"default\"}} {held}\n")));

    let woken = wake(&home, "a");
    assert_eq!((&woken["temperature"], &home.show("a")["pid"]), (&json!("hot"), &json!(pid)));
    let checks = woken["checks"].as_array().unwrap();
    let passed =
        Vec::from_iter(checks.iter().filter(|check| check["ok"] == true).map(|check| text(&check["name"])));
    assert!(
        ["clock", "entropy", "identity"].iter().all(|name| passed.contains(&name.to_string())),
        "{woken}"
    );
    eventually("the hook and the workload have run", || {
        let log = home.ok(&["logs", "a"]);
        log.matches("hook ran").count() == 1 && log.contains("workload ran")
    });
    for (temperature, count) in [("hot", 1), ("warm", 0)] {
        let series =
            format!("torpor_restore_duration_seconds_count{{temperature=\"{temperature}\"}} {count}\n");
        assert!(metrics().contains(&series), "{}", metrics());
    }
    assert!(home.json(&["usage"])["total"]["standby_gib_hours"].as_f64().unwrap() > 0.0);

    // A capture after a hot wake must also hold what the guest changed on its way to standby.
    write(&home, "a", "first");
    stand_by(&home, "a");
    write(&home, "a", "second");
    home.ok(&["hibernate", "a", "--cold"]);
    assert_eq!((home.ask_keeper("a"), read(&home, "a")), (keeper, "first second".into()));
}

#[test]
fn losing_the_process_or_the_orchestrator_loses_nothing_and_no_stale_process_is_resumed() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    let keeper = home.start_keeper("a");
    write(&home, "a", "first");
    let earlier = text(&home.json(&["snapshot", "a"])["id"]);
    write(&home, "a", "second");
    let wakes_afresh = |vm: &str| {
        assert_ne!(wake(&home, vm)["temperature"], "hot");
        assert_eq!(read(&home, vm), "first second");
    };

    kill(stand_by(&home, "a"));
    eventually("the process is missed", || home.show("a")["standby_pid"].is_null());
    wakes_afresh("a");

    // An upgrade replaces the orchestrator in the same way.
    stand_by(&home, "a");
    home.kill_orchestrator();
    assert_eq!((&home.show("a")["standby_pid"], home.vmms()), (&Value::Null, vec![]));
    wakes_afresh("a");

    let pid = stand_by(&home, "a");
    home.ok(&["fork", "a", "--hibernated"]);
    wakes_afresh("a-1");
    write(&home, "a-1", "forked");
    home.ok(&["rm", "a-1", "--purge", "--yes"]);
    assert_eq!((read(&home, "a"), &home.show("a")["pid"]), ("first second".into(), &json!(pid)));

    stand_by(&home, "a");
    home.ok(&["hold", "a"]);
    assert!(home.vmms().is_empty());
    home.ok(&["release", "a"]);

    let pid = stand_by(&home, "a");
    assert_ne!(home.list(&["restore", "a", "--snapshot", &earlier])[0]["temperature"], "hot");
    assert!(!home.vmms().contains(&pid));
    assert_eq!((home.ask_keeper("a"), read(&home, "a")), (keeper, "first".into()));

    stand_by(&home, "a");
    home.ok(&["retain", "a", "1s"]);
    eventually("it expires", || home.state("a") == "expired");
    assert!(home.vmms().is_empty());
}

#[test]
fn with_auto_a_vm_stands_by_says_why_and_its_calls_can_be_replayed() {
    let home = Home::with_config("idle.auto_sleep_after = \"1s\"\nidle.auto_standby_for = \"1h\"");
    assert!(home.fails(&["replay"]).contains("no calls"));
    home.ok(&["create", "a", "--idle", "never"]);
    let keeper = home.start_keeper("a");
    home.ok(&["set", "a", "--idle", "auto"]);
    eventually("it stands by", || home.show("a")["standby_pid"].is_u64());
    let shown = home.ok(&["show", "a"]);
    assert!(
        shown.contains("stands by for the first 1h of its sleep, because its agent is likely"),
        "{shown}"
    );
    assert_eq!((home.ask_keeper("a"), &home.show("a")["last_wake"]["temperature"]), (keeper, &json!("hot")));

    let replay = home.json(&["replay", "--sleep-time", "0s"]);
    assert_eq!([&replay["agents"], &replay["calls"], &replay["slow_calls"]], [1, 3, 0]);
    assert!(replay["hot_calls"].as_u64() >= Some(1), "{replay}");
    home.ok(&["stop"]);
    eventually("no process is left", || home.processes().is_empty());
}

#[test]
fn a_guest_that_is_called_as_it_falls_asleep_stays_whole() {
    let home = Home::with_config("idle.auto_sleep_after = \"1s\"");
    home.ok(&["create", "a", "--idle", "never"]);
    let keeper = home.start_keeper("a");
    write(&home, "a", "before");
    // A call that misses the stall finds the VM asleep, and the next sleep is stalled in its turn.
    eventually("a call cuts a capture short", || {
        home.arm("capture.staged", "stall");
        home.ok(&["set", "a", "--idle", "auto"]);
        eventually("its capture has stalled", || !home.is_armed("capture.staged"));
        assert_eq!(read(&home, "a"), "before");
        home.log().contains("a stays awake")
    });
    home.ok(&["set", "a", "--idle", "never"]);

    write(&home, "a", "after");
    home.ok(&["hibernate", "a", "--cold"]);
    assert_eq!((home.ask_keeper("a"), read(&home, "a")), (keeper, "before after".into()));
}

#[test]
fn a_standby_process_whose_memory_file_was_damaged_is_not_resumed() {
    if lacks("shared-memory") {
        return;
    }
    let home = Home::new();
    home.ok(&["create", "a"]);
    write(&home, "a", "kept");
    let pid = stand_by(&home, "a");
    let copies = std::fs::read_dir(home.path.join("warm")).unwrap();
    for memory in copies.map(|copy| copy.unwrap().path().join("memory")).filter(|path| path.exists()) {
        let file = std::fs::File::options().write(true).open(memory).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, &vec![0xcc; 4 << 20], 16 << 20).unwrap();
    }

    assert_ne!(wake(&home, "a")["temperature"], "hot");
    assert_ne!(home.show("a")["pid"], pid);
    assert_eq!(read(&home, "a").trim(), "kept");
}
