//! `kill -9` of the orchestrator in every state of a critical action.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use serde_json::json;

use super::{assert_holds, gated_home};
use crate::common::*;

const PAY: &str = "echo paid >> ledger";
const FLAGS: [&str; 4] = ["--risk", "critical", "--compensate", "echo refunded >> ledger"];

fn ledger(home: &Home) -> String {
    home.sh("a", "touch ledger; cat ledger")
}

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
fn an_action_that_is_cut_off_at_every_step_of_its_life_runs_once() {
    let home = gated_home("", "delay = '1s'");
    assert_eq!(ledger(&home), "");
    home.kill_orchestrator();
    let request = [&["act", "a", "--key", "first"], &FLAGS[..], &["--", PAY]].concat();
    assert_eq!(crash_at(&home, "action.requested", &request), "preparing");
    assert_eq!(crash_at(&home, "action.rehearsed", &[]), "preparing");
    assert_eq!(crash_at(&home, "action.pending", &[]), "pending");
    let (id, _) = home.pending("a", &[&FLAGS[..], &["--key", "first"]].concat(), PAY);
    assert_eq!((ledger(&home).as_str(), home.list(&["actions"]).len()), ("", 1));
    home.kill_orchestrator();
    assert_eq!(crash_at(&home, "action.approved", &["approve", &id, "--yes"]), "delayed");
    for point in ["action.running", "action.checked", "action.spawned", "action.exited"] {
        assert_eq!(crash_at(&home, point, &[]), "running");
    }
    assert_eq!(crash_at(&home, "action.ended", &[]), "succeeded");
    assert_eq!(crash_at(&home, "action.spawned", &["compensate", &id]), "succeeded");
    assert_eq!(crash_at(&home, "action.compensation_ended", &[]), "compensated");
    assert_eq!(ledger(&home), "paid\nrefunded");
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
    assert_eq!((home.list(&["ls"]).len(), home.vmms().len()), (1, 1));
    assert_eq!(home.json(&["verify"])["problems"], json!([]));
}

/// Between the commit of a launch and the launch, nobody can tell afterwards which side a crash fell on.
#[test]
fn a_launch_that_a_crash_hides_is_unknown_and_never_tried_again() {
    let home = gated_home("", "delay = '1s'");
    let (id, _) = home.pending("a", &FLAGS, PAY);
    home.kill_orchestrator();
    assert_eq!(crash_at(&home, "action.started", &["approve", &id, "--yes"]), "running");
    assert_eq!(crash_at(&home, "action.ended", &[]), "unknown");
    assert_eq!(crash_at(&home, "action.compensation_started", &["compensate", &id]), "unknown");
    let lost = home.json(&["action", &id, "--wait"]);
    assert_eq!((&lost["state"], &lost["compensation"]["state"]), (&json!("unknown"), &json!("unknown")));
    assert_holds(&home.fails(&["approve", &id, "--yes"]), &["unknown"]);
    assert_holds(&home.fails(&["compensate", &id]), &["not tried again"]);
    assert_eq!(ledger(&home), "");
}

#[test]
fn a_delay_and_a_refusal_outlive_the_orchestrator() {
    let home = gated_home("", "delay = '1h'");
    for (verb, point, state) in
        [("cancel", "action.cancelled", "cancelled"), ("deny", "action.denied", "denied")]
    {
        let (id, _) = home.pending("a", &FLAGS, "true");
        assert_eq!(home.json(&["approve", &id, "--yes"])["state"], "delayed");
        home.kill_orchestrator();
        assert_eq!(crash_at(&home, point, &[verb, &id]), state);
        assert_holds(&home.fails(&["compensate", &id]), &["never ran"]);
    }
    let states = Vec::from_iter(home.list(&["actions"]).iter().map(|action| text(&action["state"])));
    assert_eq!(states, ["cancelled", "denied"]);
}

#[test]
fn an_expiry_outlives_the_orchestrator() {
    let home = gated_home("", "approval_timeout = '1s'");
    home.kill_orchestrator();
    let request = [&["act", "a"], &FLAGS[..], &["--", PAY]].concat();
    assert_eq!(crash_at(&home, "action.expired", &request), "expired");
    assert_eq!(
        (text(&home.list(&["actions"])[0]["state"]), ledger(&home)),
        ("expired".into(), String::new())
    );
}
