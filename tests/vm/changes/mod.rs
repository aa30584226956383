//! Changing a VM without losing it, sharing data with it, and working in it.

mod settings;
mod ssh;

use serde_json::Value;

use crate::common::*;

/// The audit log's entries for one verb.
fn audited(home: &Home, verb: &str) -> Vec<Value> {
    let log = home.ok(&["audit", "--json"]);
    let entries = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    entries.filter(|entry| entry["event"] == "operation" && entry["verb"] == verb).collect()
}

#[track_caller]
fn assert_says(said: &str, expected: &str) {
    assert!(said.contains(expected), "no {expected:?} in: {said}");
}
