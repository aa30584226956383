//! An action's input and output, and stopping it.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;

use super::{assert_holds, gated_home, stderr};
use crate::common::*;

#[test]
fn output_comes_while_the_command_runs_and_cancel_stops_it_with_all_that_it_started() {
    let home = gated_home("", "");
    let line = "echo up; setsid sleep 7777 & tail -f /dev/null";
    let mut requester = home
        .command(&["act", "a", "--", line])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut first_line = String::new();
    BufReader::new(requester.stdout.as_mut().unwrap()).read_line(&mut first_line).unwrap();
    assert_eq!(first_line, "up\n");
    let id = text(&home.list(&["actions", "--state", "running"])[0]["id"]);
    let bot = home.token("bot", "agent");
    assert_eq!(home.json_as(&bot, &["action", &id])["stdout"], "up\n");
    assert_holds(&stderr(&home.run_as(&bot, &["cancel", &id])), &["only its requester or an approver"]);

    home.ok(&["cancel", &id, "--reason", "enough"]);
    assert_holds(&stderr(&requester.wait_with_output().unwrap()), &["cancelled", "enough"]);
    eventually("nothing of it is left", || home.sh("a", "ps | grep -c 'sleep 777[7]' || true") == "0");
    assert_eq!(home.audit_trail(&id), ["requested", "started", "stop_requested", "ended"]);
}

#[test]
fn a_command_that_ignores_the_request_is_killed_even_in_a_sleeping_vm() {
    let home = gated_home("", "");
    let id = text(&home.json(&["act", "a", "--no-wait", "--", "trap '' TERM; echo up; sleep 7777"])["id"]);
    eventually("it runs", || home.json(&["action", &id])["stdout"] == "up\n");
    home.ok(&["hibernate", "a"]);
    home.ok(&["cancel", &id]);
    let ended = home.json(&["action", &id, "--wait"]);
    assert_eq!(
        (&ended["state"], &ended["exit_code"], &ended["stdout"]),
        (&json!("cancelled"), &json!(137), &json!("up\n"))
    );
}

#[test]
fn any_bytes_go_in_and_come_out_exactly() {
    let home = gated_home("", "");
    let bytes = Vec::from_iter((0..300_000u32).map(|number| (number % 251) as u8));
    assert!(home.run_with_stdin(&["act", "a", "--", "cat"], &bytes).stdout == bytes);
    assert_eq!(home.run_with_stdin(&["act", "a", "--no-stdin", "--", "cat"], &bytes).stdout, b"");
    assert_eq!((home.sh("a", "ls /.torpor/input"), home.files("inputs")), (String::new(), Vec::new()));
}

#[test]
fn a_slow_pipeline_is_waited_for_and_a_loop_keeps_its_list() {
    let home = gated_home("", "");
    let in_shell = |script: &str| {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", script, env!("CARGO_BIN_EXE_torpor")]).envs(home.environment());
        String::from_utf8(shell.output().unwrap().stdout).unwrap()
    };
    assert_eq!(in_shell(r#"{ sleep 3; echo late; } | "$0" act a -- cat"#), "late\n");
    assert_eq!(in_shell(r#"seq 3 | while read item; do "$0" act a -- echo "$item"; done"#), "1\n2\n3\n");
}

#[test]
fn stdin_is_rated_shown_and_bound_and_kept_only_while_it_can_run() {
    let home = gated_home("", "");
    home.sh("a", "mkdir old");
    let asked =
        home.run_with_stdin(&["--json", "act", "a", "--no-wait", "--", "sh"], b"rm -r old # plainwords\n");
    let action: serde_json::Value = serde_json::from_slice(&asked.stdout).unwrap();
    assert_eq!((&action["state"], &action["input_bytes"]), (&json!("pending"), &json!(23)));
    let id = text(&action["id"]);
    assert_holds(&home.ok(&["action", &id]), &["rm -r old # plainwords"]);

    home.kill_orchestrator();
    let stored = home.files("inputs").remove(0);
    std::fs::write(&stored, "rm -r new # plainwords\n").unwrap();
    assert_holds(&text(&home.approve(&id)["detail"]), &["not what was given"]);
    std::fs::write(&stored, "rm -r old # plainwords\n").unwrap();
    assert_eq!(home.approve(&id)["state"], "succeeded");
    assert!(home.sh("a", "ls").is_empty() && !home.all_that_is_kept().contains("plainwords"));
}
