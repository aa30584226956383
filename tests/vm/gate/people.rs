//! Who may decide, which answers they can give, and how long the gate waits for them.

use std::io::{Read, Write};

use portable_pty::{CommandBuilder, PtySize, native_pty_system};
use serde_json::json;

use super::{assert_holds, gated_home, stderr};
use crate::common::*;

const HIGH: [&str; 2] = ["--risk", "high"];

/// Runs `approve` on a terminal and types `answer` once it asks. Returns all that it showed.
fn approve_by_hand(home: &Home, token: &str, id: &str, answer: &str) -> String {
    let mut command = CommandBuilder::new(TORPOR);
    command.args(["approve", id]);
    home.environment().into_iter().for_each(|(name, value)| command.env(name, value));
    command.env("TORPOR_TOKEN", token);
    let terminal = native_pty_system().openpty(PtySize::default()).unwrap();
    let mut child = terminal.slave.spawn_command(command).unwrap();
    drop(terminal.slave);
    let (mut screen, mut keys) =
        (terminal.master.try_clone_reader().unwrap(), terminal.master.take_writer().unwrap());
    let (mut shown, mut byte) = (Vec::new(), [0]);
    while !shown.ends_with(b", type a: ") && screen.read_exact(&mut byte).is_ok() {
        shown.extend(byte);
    }
    let _ = writeln!(keys, "{answer}").and_then(|()| screen.read_to_end(&mut shown));
    child.wait().unwrap();
    String::from_utf8(shown).unwrap()
}

#[test]
fn a_critical_action_needs_two_other_people_who_type_their_consent() {
    let home = gated_home("", "approvers = { critical = 2 }\nself_approval = false\ndelay = '0s'");
    let (ada, bo) = (home.token("ada", "approver"), home.token("bo", "approver"));
    let line = "echo password=hunter2hunter2 >> sent # \u{1b}[2K\u{202e}";
    let (id, _) = home.pending("a", &["--risk", "critical", "--compensate", "rm sent"], line);
    assert_holds(&home.fails(&["approve", &id, "--yes"]), &["someone else"]);
    let shown = approve_by_hand(&home, &ada, &id, "y");
    assert_holds(
        &shown,
        &["password=hunter2hunter2 >> sent # \\x1b[2K\\u{202e}", "rm sent", "not confirmed"],
    );
    assert!(!shown.contains(['\u{1b}', '\u{202e}']));
    assert_holds(&approve_by_hand(&home, &ada, &id, "a"), &["approval 2 of 2"]);
    assert!(!home.run_as(&ada, &["approve", &id, "--yes"]).status.success());
    assert_eq!(home.action_state(&id), "pending");
    assert_eq!(home.json_as(&bo, &["approve", &id, "--yes"])["approvals"][1]["by"], "bo");
    assert_eq!(home.sh("a", "cat sent"), "password=hunter2hunter2");
}

#[test]
fn the_same_request_joins_the_one_that_waits_and_the_queue_is_bounded() {
    let home = gated_home("open_actions = 1\n", "");
    let (id, _) = home.pending("a", &HIGH, "echo password=hunter2hunter2");
    let again = ["act", "a", "--no-wait", "--risk", "high", "--", "echo password=hunter2hunter2"];
    let merged = home.json_as(&home.token("bot", "agent"), &again);
    assert_eq!((&merged["id"], &merged["also_requested_by"]), (&json!(id), &json!(["bot"])));
    assert!(!merged.to_string().contains("hunter2"));
    assert_holds(&home.fails(&["act", "a", "--risk", "high", "--", "false"]), &["1 open actions"]);
}

#[test]
fn a_vm_sleeps_without_expiring_while_it_waits_and_wakes_when_approved() {
    let home = gated_home("", "");
    home.ok(&["fork", "a", "--hibernated"]);
    home.ok(&["hibernate", "a"]);
    let (id, _) = home.pending("a", &HIGH, "true");
    for vm in ["a", "a-1"] {
        home.ok(&["retain", vm, "1s"]);
    }
    eventually("a VM that waits for nothing expires", || home.state("a-1") == "expired");
    assert_eq!(home.state("a"), "hibernated");
    assert_eq!((text(&home.approve(&id)["state"]), home.state("a")), ("succeeded".into(), "running".into()));
}

#[test]
fn a_held_vm_runs_no_action_and_a_purged_one_cancels_those_that_wait() {
    let home = gated_home("", "");
    let (id, _) = home.pending("a", &HIGH, "true");
    home.ok(&["hold", "a"]);
    assert_holds(&home.fails(&["act", "a", "--", "ls"]), &["is held"]);
    assert_holds(&home.fails(&["approve", &id, "--yes"]), &["is held"]);
    home.ok(&["release", "a"]);
    home.ok(&["rm", "a", "--purge", "--yes"]);
    assert_eq!(home.json(&["action", &id, "--wait"])["state"], "cancelled");
}

#[test]
fn evidence_outlasts_newer_snapshots_and_a_prune_and_a_renewal_moves_its_end() {
    let home = gated_home("", "");
    let (id, failing) = home.pending("a", &HIGH, "echo no such table >&2; exit 3");
    assert_holds(&home.ok(&["action", &id]), &["failed with status 3", "no such table"]);
    let denied = home.json(&["deny", &id, "--reason", "it fails"]);
    assert_eq!(denied["state"], "denied");
    home.ok(&["hibernate", "a"]);
    home.ok(&["prune", "--keep", "1", "--yes"]);
    let expiry = || {
        let snapshots = home.list(&["snapshots", "a"]);
        text(&snapshots.iter().find(|snapshot| snapshot["id"] == failing["snapshot"]).unwrap()["expires_at"])
    };
    let before = expiry();
    let renewed = home.json(&["renew", &id]);
    assert!(
        text(&renewed["evidence_kept_until"]) > text(&denied["evidence_kept_until"]) && expiry() > before
    );
}

#[test]
fn an_amended_action_never_runs_its_requester_is_told_and_the_new_one_waits_whatever_its_tier() {
    let home = gated_home("", "");
    home.sh("a", "mkdir logs; touch logs/old logs/new");
    let mut requester = home.command(&["act", "a", "--", "rm -r logs"]);
    let requester = requester.stderr(std::process::Stdio::piped()).spawn().unwrap();
    let pending = || home.list(&["actions", "--state", "pending"]);
    eventually("it waits", || pending().len() == 1);
    let original = text(&pending()[0]["id"]);

    let ada = home.token("ada", "approver");
    let new = home.json_as(&ada, &["amend", &original, "--note", "only the old one", "--", "rm logs/old"]);
    let id = text(&new["id"]);
    assert_eq!(
        (&new["state"], &new["risk"], &new["amends"]["by"]),
        (&json!("pending"), &json!("medium"), &json!("ada"))
    );
    assert_eq!(super::paths(&new["evidence"]["dry_run"]["changes"]), ["/workspace/logs/old"]);
    let told = requester.wait_with_output().unwrap();
    assert!(!told.status.success());
    assert_holds(&stderr(&told), &[&id, "only the old one"]);
    assert_holds(&home.fails(&["approve", &original, "--yes"]), &["amended", &id]);
    assert_eq!(home.approve(&id)["state"], "succeeded");
    assert_eq!(home.sh("a", "ls logs"), "new");
}

#[test]
fn several_actions_are_each_shown_and_approved_with_a_note() {
    let home = gated_home("", "");
    let [first, second] = ["touch one", "touch two"].map(|line| home.pending("a", &HIGH, line).0);
    let approved = home.run(&["approve", &first, &second, "--yes", "--note", "seen by both of us"]);
    assert!(approved.status.success());
    assert_holds(&stderr(&approved), &["touch one", "touch two"]);
    assert_eq!(home.sh("a", "ls"), "one\ntwo");
    assert_eq!(home.json(&["action", &second])["approvals"][0]["note"], "seen by both of us");
}
