//! Who may decide, what they are shown, how long the gate waits for them, and what it keeps.

use std::io::{Read, Write};
use std::process::Output;

use portable_pty::{CommandBuilder, PtySize, native_pty_system};
use serde_json::{Value, json};

use super::{assert_holds, gated_home};
use crate::common::*;

fn run_as(home: &Home, token: &str, args: &[&str]) -> Output {
    home.command(args).env("TORPOR_TOKEN", token).output().unwrap()
}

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
fn two_other_people_must_type_their_consent_and_a_vm_sleeps_unexpiring_while_it_waits() {
    let home =
        gated_home("open_actions = 2\n", "approvers = { critical = 2 }\nself_approval = false\ndelay = '0s'");
    let token = |name, role| text(&home.json(&["token", "create", name, "--role", role])["token"]);
    let (ada, bo, bot) = (token("ada", "approver"), token("bo", "approver"), token("bot", "agent"));

    // A workload that would leave its mark on any dry run in which it was not frozen.
    home.sh("a", "sh -c 'while sleep 0.05; do echo >> /tmp/busy; done' < /dev/null > /dev/null 2>&1 &");
    let line = "sleep 0.3; echo password=hunter2hunter2 >> sent # \u{1b}[2K\u{202e}";
    let flags = ["--risk", "critical", "--compensate", "rm sent"];
    let (id, action) = home.pending("a", &flags, line);
    let files = action["evidence"]["dry_run"]["changes"]["files"].as_array().unwrap();
    assert_eq!(Vec::from_iter(files.iter().map(|it| text(&it["path"]))), ["/workspace/sent"]);

    let repeated =
        run_as(&home, &bot, &[&["--json", "act", "a", "--no-wait"], &flags[..], &["--", line]].concat());
    let merged: Value = serde_json::from_slice(&repeated.stdout).unwrap();
    assert_eq!((&merged["id"], &merged["also_requested_by"]), (&json!(id), &json!(["bot"])));
    assert!(!merged.to_string().contains("hunter2"));

    // A sleeping VM's evidence is gathered without waking it.
    home.ok(&["fork", "a", "--hibernated"]);
    home.ok(&["hibernate", "a"]);
    let (doomed, failing) = home.pending("a", &["--risk", "high"], "echo no such table >&2; exit 3");
    assert_holds(&home.ok(&["action", &doomed]), &["failed with status 3", "no such table"]);
    assert_holds(&home.fails(&["act", "a", "--risk", "high", "--", "false"]), &["2 open actions"]);
    assert_eq!(home.json(&["deny", &doomed, "--reason", "it fails"])["state"], "denied");
    for vm in ["a", "a-1"] {
        home.ok(&["retain", vm, "1s"]);
    }
    eventually("a VM that waits for nothing expires", || home.state("a-1") == "expired");
    assert_eq!(home.state("a"), "hibernated");
    home.ok(&["retain", "a", "30d"]);

    home.ok(&["hold", "a"]);
    assert_holds(&home.fails(&["act", "a", "--", "ls"]), &["is held"]);
    assert_holds(
        &String::from_utf8_lossy(&run_as(&home, &ada, &["approve", &id, "--yes"]).stderr),
        &["is held"],
    );
    home.ok(&["release", "a"]);

    assert_holds(&home.fails(&["approve", &id, "--yes"]), &["someone else"]);
    let shown = approve_by_hand(&home, &ada, &id, "y");
    assert_holds(
        &shown,
        &["password=hunter2hunter2 >> sent # \\x1b[2K\\u{202e}", "rm sent", "not confirmed"],
    );
    assert!(!shown.contains(['\u{1b}', '\u{202e}']));
    assert_holds(&approve_by_hand(&home, &ada, &id, "a"), &["approval 2 of 2"]);
    assert!(!run_as(&home, &ada, &["approve", &id, "--yes"]).status.success());
    assert_eq!((home.action_state(&id).as_str(), home.state("a").as_str()), ("pending", "hibernated"));
    assert!(run_as(&home, &bo, &["approve", &id, "--yes"]).status.success());
    assert_eq!((home.action_state(&id).as_str(), home.state("a").as_str()), ("succeeded", "running"));
    assert_eq!(home.sh("a", "cat sent"), "password=hunter2hunter2");

    // Evidence outlasts newer snapshots and a prune, and a renewal moves its end.
    home.ok(&["hibernate", "a"]);
    home.ok(&["prune", "--keep", "1", "--yes"]);
    let expiry = || {
        let snapshots = home.list(&["snapshots", "a"]);
        text(&snapshots.iter().find(|it| it["id"] == failing["snapshot"]).unwrap()["expires_at"])
    };
    let (before, denied) = (expiry(), home.json(&["action", &doomed]));
    let renewed = home.json(&["renew", &doomed]);
    assert!(
        text(&renewed["evidence_kept_until"]) > text(&denied["evidence_kept_until"]) && expiry() > before
    );

    let (orphan, _) = home.pending("a", &["--risk", "high"], "true");
    home.ok(&["rm", "a", "--purge", "--yes"]);
    assert_eq!(home.json(&["action", &orphan, "--wait"])["state"], "cancelled");
    assert_eq!(home.json(&["action", &id])["approvals"][1]["by"], "bo");
}

#[test]
fn a_broken_policy_leaves_the_last_good_one_and_verify_finds_any_change_to_the_audit_log() {
    let home = Home::new();
    let classify = || {
        let output = home.run(&["classify", "--json", "--", "deploy"]);
        let rating: Value = serde_json::from_slice(&output.stdout).unwrap();
        (text(&rating["risk"]), String::from_utf8(output.stderr).unwrap())
    };
    home.ok(&["ls"]);
    for risk in ["low", "medium", "high", "critical"] {
        home.set_policy(&format!("\u{feff}[[rule]]\r\ncommand = 'deploy'\r\nrisk = '{risk}'\r\n"));
        assert_eq!(classify(), (risk.into(), String::new()));
    }
    home.set_policy("[[rule]]\ncommand = 'deploy'\nrisk = 'lwo'\n");
    // With an orchestrator, with none, and with a new one.
    for verb in ["status", "stop", "ls"] {
        home.ok(&[verb]);
        let (risk, warning) = classify();
        assert_eq!(risk, "critical");
        assert_holds(&warning, &["policy.toml", "line 3", "last good"]);
    }
    let broken = home.path.join("policy.toml");
    assert_holds(&home.fails(&["classify", "--policy", broken.to_str().unwrap(), "--", "ls"]), &["line 3"]);

    // The chain can be checked from the export alone.
    let (log, mut previous) = (home.ok(&["audit"]), json!(""));
    for line in log.lines() {
        let (entry, body) =
            (serde_json::from_str::<Value>(line).unwrap(), line.rsplit_once(",\"hash\"").unwrap().0);
        let digest = ring::digest::digest(&ring::digest::SHA256, format!("{body}}}").as_bytes());
        let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!((&entry["previous"], &entry["hash"]), (&previous, &json!(hex)));
        previous = json!(hex);
    }
    assert_eq!((log.lines().count(), home.ok(&["audit", "--after", "3"]).lines().count()), (4, 1));
    home.ok(&["verify"]);
    for (tampering, problem) in [
        ("DELETE FROM audit WHERE seq = 4; DELETE FROM settings WHERE key = 'audit'", "entry 4 is missing"),
        ("UPDATE audit SET line = replace(line, 'BLAKE3', 'BLAKE2') WHERE seq = 1", "entry 1 was edited"),
        ("DELETE FROM audit WHERE seq = 2", "entry 2 is missing"),
    ] {
        home.kill_orchestrator();
        home.open_catalog().execute_batch(tampering).unwrap();
        let verified = home.run(&["verify"]);
        assert_eq!(verified.status.code(), Some(1));
        assert_holds(&String::from_utf8_lossy(&verified.stdout), &[problem]);
    }
}
