//! What snapshots cost: space, pause, and the orchestrator's memory.

use serde_json::Value;

use crate::common::*;
use crate::{Target, figure, filling, mebibytes, proc_file, report};

#[test]
#[ignore = "a benchmark"]
fn idle_guest_and_its_forks() {
    // A booted guest, whose touched memory is all its own.
    let home = Home::with_config("pool.templates = 0");
    let pid = home.json(&["create", "parent", "--memory", "256MiB"])["pid"].clone();
    let mappings = proc_file(&pid, "smaps");
    let guest_memory =
        mappings.split("\nSize:").skip(1).find(|mapping| figure(mapping, "") >= 256 << 10).unwrap();
    let touched = figure(guest_memory, "Anonymous:") << 10;
    home.ok(&["hibernate", "parent", "--cold"]);
    let cold = home.show("parent")["stored_bytes"].as_u64().unwrap();
    report("an idle guest's touched memory", mebibytes(touched), "MiB", Target::None);
    report("its cold size, disk included", mebibytes(cold), "MiB", Target::None);
    report("touched memory / cold size", touched as f64 / cold as f64, "", Target::AtLeast(4.5));

    let before = home.disk_usage("");
    for child in home.list(&["fork", "parent", "--count", "25", "--hibernated"]) {
        home.sh(&text(&child["name"]), "hostname > note; sync");
        home.ok(&["hibernate", &text(&child["name"]), "--cold"]);
    }
    home.ok(&["hibernate", "parent", "--cold"]);
    home.ok(&["ls"]);
    let added = mebibytes(home.disk_usage("") - before) / 25.0;
    report(
        "what a fork that woke, wrote a file and went cold adds, over 25",
        added,
        "MiB",
        Target::AtMost(3.0),
    );
}

#[test]
#[ignore = "a benchmark"]
fn second_checkpoint() {
    let home = Home::new();
    home.ok(&["create", "agent", "--memory", "1GiB"]);
    home.sh("agent", &filling("bulk", 700));
    let first = home.json(&["snapshot", "agent"]);
    home.sh("agent", &filling("change", 10));
    let writers = [home.json(&["status"])["pid"].clone(), home.show("agent")["pid"].clone()];
    let written = || writers.iter().map(|pid| figure(&proc_file(pid, "io"), "wchar:")).sum::<u64>();
    let before = written();
    let second = home.json(&["snapshot", "agent"]);
    let staged_and_stored = written() - before;

    let paused = |snapshot: &Value| snapshot["paused_ms"].as_f64().unwrap();
    report(
        "first checkpoint of a 1 GiB guest with 700 MiB in use: pause",
        paused(&first),
        "ms",
        Target::None,
    );
    report("second checkpoint, after 10 MiB changed: pause", paused(&second), "ms", Target::None);
    report("second pause / first pause", paused(&second) / paused(&first), "", Target::AtMost(0.25));
    report(
        "what the second adds to the store",
        mebibytes(second["written_bytes"].as_u64().unwrap()),
        "MiB",
        Target::None,
    );
    report(
        "all that the orchestrator and the VMM write for it",
        mebibytes(staged_and_stored),
        "MiB",
        Target::AtMost(30.0),
    );
}

#[test]
#[ignore = "a benchmark"]
fn orchestrator_memory_with_a_large_guest() {
    let home = Home::new();
    home.ok(&["create", "agent", "--memory", "4GiB"]);
    home.sh("agent", &filling("bulk", 3500));
    let tail = home.sh("agent", "tail -c 1000000 /dev/shm/bulk | md5sum");
    home.ok(&["hibernate", "agent", "--cold"]);
    assert_eq!(home.sh("agent", "tail -c 1000000 /dev/shm/bulk | md5sum"), tail);
    home.ok(&["prune"]);
    let peak = figure(&proc_file(&home.json(&["status"])["pid"], "status"), "VmHWM:") << 10;
    report(
        "orchestrator's peak memory over a 4 GiB guest with 3.4 GiB in use",
        mebibytes(peak),
        "MiB",
        Target::AtMost(150.0),
    );
}
