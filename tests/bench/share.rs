//! The part of a warm wake that is the orchestrator's own. With hardware virtualisation it is what remains.

use serde_json::json;

use crate::api::Connection;
use crate::bare::Bare;
use crate::common::*;
use crate::contest::{runs, runs_to_make, timed};
use crate::sleeper::{Sleep, create, unconfined, wake_by};
use crate::{Target, median, report};

const PARTS: [&str; 4] = [
    "admission, until the restore begins",
    "the files, and taking a VMM from the pool",
    "the durable commit",
    "the API, the audit entry and the wake's record",
];

/// The milliseconds of each of `PARTS`: all of a `restore` in which it waits for neither VMM nor guest.
fn own_parts(home: &Home) -> [f64; 4] {
    let mut connection = Connection::open(home);
    let mut wake = json!(null);
    let waited = timed(|| wake = connection.post("/v1/vms/agent/restore", json!({})));
    let millis = |pointer: &str| wake.pointer(pointer).unwrap().as_f64().unwrap();
    [
        millis("/phases/queue"),
        millis("/phases/memory") + millis("/phases/spawn"),
        millis("/commit_ms"),
        waited - millis("/latency_ms"),
    ]
}

#[test]
#[ignore = "a benchmark"]
fn the_orchestrators_share_of_a_warm_wake() {
    let home = unconfined("");
    create(&home, "agent", "256MiB", "");
    let bare = Bare::new(&home, "agent", 256, "");
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for _ in 0..runs_to_make(runs(11, 5)) {
        ours.push(wake_by(&home, "agent", Sleep::Warm, || own_parts(&home)));
        theirs.push(bare.cached("memory").time(Bare::restore));
    }
    for (index, part) in PARTS.iter().enumerate() {
        report(part, median(ours.iter().map(|parts| parts[index]).collect()), "ms", Target::None);
    }
    let own = median(ours.iter().map(|parts| parts.iter().sum()).collect());
    let baseline = median(theirs);
    report("the orchestrator's own part of a warm wake", own, "ms", Target::None);
    report("the bare VMM", baseline, "ms", Target::None);
    report("the orchestrator's own part / the bare VMM", 100.0 * own / baseline, "%", Target::AtMost(5.0));
}
