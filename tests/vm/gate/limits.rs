//! Requests, output and records past their limits.

use super::{assert_holds, gated_home, stderr};
use crate::common::*;

#[test]
fn a_request_past_a_limit_is_refused_with_that_limit() {
    let home = gated_home("", "");
    let long = "x".repeat(70_000);
    for (flags, command, cause) in [
        (["--reason", &long], "ls", "the limit is 4 KiB"),
        (["--key", " "], "ls", "the key is empty"),
        (["--reason", "long"], &long, "64 KiB"),
        (["--reason", "deep"], &format!("{}ls{}", "echo $(".repeat(200), ")".repeat(200)), "nest"),
    ] {
        assert_holds(
            &home.fails(&[&["act", "a"], &flags[..], &["--", command]].concat()),
            &[cause, "nothing was run"],
        );
    }
    let too_much = home.run_with_stdin(&["act", "a", "--", "cat"], &vec![0; (64 << 20) + 1]);
    assert_holds(&stderr(&too_much), &["64 MiB", "nothing was run"]);
}

#[test]
fn a_record_keeps_the_end_of_long_output_and_a_timeout_ends_a_command() {
    let home = gated_home("", "");
    let loud = home.json(&["act", "a", "--", "seq", "20000"]);
    assert!(loud["dropped_bytes"].as_u64() > Some(0) && text(&loud["stdout"]).ends_with("\n20000\n"));
    assert_holds(&home.fails(&["act", "a", "--timeout", "1s", "--", "sleep", "600"]), &["status 124"]);
}

#[test]
fn requests_past_the_rate_are_refused() {
    let home = gated_home("requests_per_minute = 1\n", "");
    eventually("a request is past the rate", || {
        stderr(&home.run(&["act", "a", "--", "ls"])).contains("1 requests a minute")
    });
}

#[test]
fn a_journal_entry_goes_in_time_and_its_audit_entries_stay() {
    let home = gated_home("journal = \"1s\"\n", "");
    let id = text(&home.json(&["act", "a", "--", "ls"])["id"]);
    eventually("its journal entry goes", || {
        home.kill_orchestrator();
        (0..5).any(|_| home.list(&["actions"]).is_empty())
    });
    assert_eq!(home.audit_trail(&id), ["requested", "started", "ended"]);
}
