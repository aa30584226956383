//! `kill -9` of the orchestrator in every state of a critical action.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use serde_json::json;

use super::{assert_holds, gated_home};
use crate::common::*;

/// Starts an orchestrator, makes `request` of it if there is one, and sees it killed at `point`.
/// Returns the state in which that leaves the latest action.
#[track_caller]
fn crash_at(home: &Home, point: &str, request: &[&str]) -> String {
    home.arm(point, "crash");
    let mut orchestrator = home.command(&["serve"]).stderr(Stdio::null()).spawn().unwrap();
    if !request.is_empty() {
        eventually("it serves", || home.run(&["status"]).status.success());
        // With the socket named, a client that outlives the orchestrator starts no other.
        home.command(request).env("TORPOR_SOCKET", home.path.join("torpor.sock")).output().unwrap();
    }
    eventually(point, || orchestrator.try_wait().unwrap().is_some());
    assert!(orchestrator.wait().unwrap().signal() == Some(9) && !home.is_armed(point), "{point}");
    let latest = "SELECT record ->> '$.action.state' FROM actions ORDER BY rowid DESC LIMIT 1";
    home.open_catalog().query_row(latest, [], |row| row.get(0)).unwrap()
}

#[test]
fn a_crash_in_any_state_of_a_critical_action_never_runs_it_twice() {
    let home = gated_home("", "delay = '1s'");
    let (pay, flags) =
        ("echo paid >> ledger", ["--risk", "critical", "--compensate", "echo refunded >> ledger"]);
    let ledger = || home.sh("a", "touch ledger; cat ledger");
    assert_eq!(ledger(), "");

    // One action is cut off at every step of its life.
    home.kill_orchestrator();
    let request = [&["act", "a", "--key", "first"], &flags[..], &["--", pay]].concat();
    assert_eq!(crash_at(&home, "action.requested", &request), "preparing");
    assert_eq!(crash_at(&home, "action.rehearsed", &[]), "preparing");
    assert_eq!(crash_at(&home, "action.pending", &[]), "pending");
    let (id, _) = home.pending("a", &[&flags[..], &["--key", "first"]].concat(), pay);
    assert_eq!((ledger().as_str(), home.list(&["actions"]).len()), ("", 1));
    home.kill_orchestrator();
    assert_eq!(crash_at(&home, "action.approved", &["approve", &id, "--yes"]), "delayed");
    for point in ["action.running", "action.checked", "action.spawned", "action.exited"] {
        assert_eq!(crash_at(&home, point, &[]), "running");
    }
    assert_eq!(crash_at(&home, "action.ended", &[]), "succeeded");
    assert_eq!(crash_at(&home, "action.spawned", &["compensate", &id]), "succeeded");
    assert_eq!(crash_at(&home, "action.compensation_ended", &[]), "compensated");
    assert_eq!(ledger(), "paid\nrefunded");
    let trail = [
        "requested",
        "pending",
        "approved",
        "started",
        "ended",
        "compensation_started",
        "compensation_ended",
    ];
    assert_eq!(home.audit_trail(&id), trail);

    // Between the commit of a launch and the launch, nobody can tell afterwards which side it fell on.
    let (id, _) = home.pending("a", &flags, pay);
    home.kill_orchestrator();
    assert_eq!(crash_at(&home, "action.started", &["approve", &id, "--yes"]), "running");
    assert_eq!(crash_at(&home, "action.ended", &[]), "unknown");
    assert_eq!(crash_at(&home, "action.compensation_started", &["compensate", &id]), "unknown");
    let lost = home.json(&["action", &id, "--wait"]);
    assert_eq!((&lost["state"], &lost["compensation"]["state"]), (&json!("unknown"), &json!("unknown")));
    assert_holds(&home.fails(&["approve", &id, "--yes"]), &["unknown"]);
    assert_holds(&home.fails(&["compensate", &id]), &["not tried again"]);

    // A delay outlives the orchestrator, and so does a refusal.
    home.set_policy("delay = '1h'");
    for (verb, point, state) in
        [("cancel", "action.cancelled", "cancelled"), ("deny", "action.denied", "denied")]
    {
        let (id, _) = home.pending("a", &flags, "true");
        assert_eq!(home.json(&["approve", &id, "--yes"])["state"], "delayed");
        home.kill_orchestrator();
        assert_eq!(crash_at(&home, point, &[verb, &id]), state);
        assert_holds(&home.fails(&["compensate", &id]), &["never ran"]);
    }
    home.set_policy("approval_timeout = '1s'");
    home.kill_orchestrator();
    let request = [&["act", "a"], &flags[..], &["--", pay]].concat();
    assert_eq!(crash_at(&home, "action.expired", &request), "expired");

    let states = Vec::from_iter(home.list(&["actions"]).iter().map(|it| text(&it["state"])));
    assert_eq!(states, ["compensated", "unknown", "cancelled", "denied", "expired"]);
    assert_eq!(ledger(), "paid\nrefunded");
    assert_eq!((home.list(&["ls"]).len(), home.vmms().len()), (1, 1));
    assert_eq!(home.json(&["verify"])["problems"], json!([]));
}
