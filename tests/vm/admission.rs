//! What happens when memory is short.

use crate::common::*;

fn running(home: &Home) -> Vec<String> {
    home.list(&["ls", "--state", "running"]).iter().map(|vm| text(&vm["name"])).collect()
}

fn restart(home: &Home, memory: &str) {
    home.configure(&format!("[memory]\n{memory}"));
    home.kill_orchestrator();
}

#[test]
fn the_longest_idle_vm_makes_room_and_what_cannot_fit_waits_and_then_fails_with_the_reason() {
    // No guest counts as busy for its CPU use, which is high for a while after an emulated wake.
    let roomy = "budget = '512MiB'\nwait = '4m'\nqueue = 1\n[idle]\ncpu_percent = 250";
    let home = Home::with_config(&format!("[memory]\n{roomy}"));
    assert!(home.fails(&["create", "a", "--memory", "1GiB"]).contains("the whole budget is 512 MiB"));
    home.ok(&["create", "a", "--idle", "1h"]);
    let keeper = home.start_keeper("a");
    assert!(home.fails(&["fork", "a", "--count", "3"]).contains("--hibernated"));
    home.ok(&["fork", "a", "--count", "3", "--hibernated"]);
    eventually("a is idle", || home.show("a")["kept_awake_by"] == serde_json::json!([]));
    home.sh("a-1", "true");
    home.sh("a-2", "true");
    assert_eq!(running(&home), ["a-1", "a-2"]);

    // Neither of these may be put to sleep, so the next wake waits, and the one after finds the queue full.
    ["a-1", "a-2"].iter().for_each(|vm| drop(home.ok(&["set", vm, "--idle", "never"])));
    let mut waiting = home.spawn(&["restore", "a"]);
    eventually("the wake waits", || home.log().contains("a waits for 256 MiB"));
    assert!(home.fails(&["restore", "a-3"]).contains("the queue for memory is full"));
    home.ok(&["rm", "a-2", "--purge", "--yes"]);
    assert!(waiting.wait().unwrap().success());
    assert_eq!(home.ask_keeper("a"), keeper);

    // Attempts that do not fit side by side take turns, however short the wait is.
    home.ok(&["hibernate", "a"]);
    restart(&home, "budget = '512MiB'\nwait = '1s'");
    let race = home.json(&["race", "a", "--count", "2", "--judge", "true", "--", "sleep", "2"]);
    assert!(race["attempts"].as_array().unwrap().iter().all(|it| it["verdict"] == "passed"), "{race}");
    home.ok(&["rm", &text(&race["winner"]["name"]), "--purge", "--yes"]);
    restart(&home, "budget = '256MiB'\nwait = '1s'");
    let refusal = home.fails(&["exec", "a", "--", "true"]);
    assert!(refusal.contains("within 1s") && refusal.contains("256 MiB of the 256 MiB budget"), "{refusal}");
    assert!(refusal.contains("a is still hibernated"), "{refusal}");

    // No host has this much to spare, so to Torpor this one is nearly out of memory.
    restart(&home, "budget = '1GiB'\nreserve = '1PiB'\nwait = '1s'");
    eventually("even a VM that is never idle sleeps", || home.state("a-1") == "hibernated");
    assert!(home.show("a-1")["wakes_at"].is_string());
    assert!(home.fails(&["restore", "a-1"]).contains("in reserve"));
    restart(&home, "");
    assert_eq!(home.ask_keeper("a-1"), keeper);
}
