//! What was rated and approved is what runs: its directory, and all the code that its dry run used.

use serde_json::{Value, json};

use super::{assert_holds, gated_home, paths};
use crate::access::http::request;
use crate::common::*;

fn scripts(action: &Value) -> Vec<String> {
    action["evidence"]["scripts"].as_array().unwrap().iter().map(|script| text(&script["path"])).collect()
}

/// Approves an action that must go back to pending, and returns what an approver is then shown.
#[track_caller]
fn assert_void(home: &Home, id: &str) -> String {
    let again = home.approve(id);
    assert_eq!((&again["state"], &again["approvals"]), (&json!("pending"), &json!([])), "{again:#}");
    home.ok(&["action", id])
}

#[test]
fn a_command_is_rated_in_the_directory_that_it_runs_in() {
    let home = gated_home("", "");
    assert_eq!(home.json(&["classify", "--cwd", "/etc", "--", "echo x >> hosts"])["risk"], "high");
    let (_, action) = home.pending("a", &["--cwd", "../etc"], "echo x >> motd");
    assert_eq!((&action["cwd"], &action["user"]), (&json!("/etc"), &json!("root")));
    assert_eq!(paths(&action["evidence"]["dry_run"]["changes"]), ["/etc/motd"]);
    home.sh("a", "ln -s /etc link");
    assert_holds(
        &home.fails(&["act", "a", "--cwd", "link", "--", "echo x >> motd"]),
        &["leads to /etc", "high"],
    );
}

#[test]
fn a_write_through_a_link_to_nothing_is_refused() {
    let home = gated_home("", "");
    home.sh("a", "ln -s /etc/planted link");
    let body = json!({"write_file": {"path": "link", "content": {"encoding": "utf-8", "content": "x"}}});
    let action = request(&home, "", "POST /v1/vms/a/actions?until=ended", &body.to_string()).json();
    assert_holds(&text(&action["detail"]), &["is a link to /etc/planted"]);
    home.sh("a", "test ! -e /etc/planted");
}

#[test]
fn a_compensation_is_refused_if_another_program_would_run_in_the_place_of_one_that_was_seen() {
    if lacks("observed-dry-runs") {
        return;
    }
    let home = gated_home("", "");
    home.sh("a", "mkdir -p /opt/first /opt/second");
    home.install("/opt/second/refund", "false");
    home.install("undo.sh", "PATH=/opt/first:/opt/second:$PATH refund");
    let (id, _) = home.pending("a", &["--risk", "high", "--compensate", "./undo.sh"], "true");
    home.approve(&id);
    home.install("/opt/first/refund", "touch planted");
    assert_holds(&home.fails(&["compensate", &id]), &["/opt/first/refund would now run"]);
    home.sh("a", "test ! -e planted");
}

#[test]
fn a_key_that_comes_again_with_another_subject_is_a_conflict() {
    let home = gated_home("", "");
    let first = text(&home.json(&["act", "a", "--key", "k", "--", "echo a >> note"])["id"]);
    assert_eq!(
        home.json(&["act", "a", "--key", "k", "--cwd", "/workspace", "--", "echo a >> note"])["id"],
        *first
    );
    for other in [&["--cwd", "/tmp", "--", "echo a >> note"][..], &["--", "echo b >> note"]] {
        assert_holds(&home.fails(&[&["act", "a", "--key", "k"], other].concat()), &[&first, "not run"]);
    }
    assert_eq!(home.sh("a", "cat note"), "a");
}

#[test]
fn a_change_to_a_sourced_file_voids_the_approval() {
    if lacks("observed-dry-runs") {
        return;
    }
    let home = gated_home("", "");
    home.install("deploy.sh", ". ./settings; step");
    home.sh("a", "echo 'step() { echo old > done; }' > settings");
    let (id, action) = home.pending("a", &[], "./deploy.sh");
    assert!(scripts(&action).contains(&"/workspace/settings".into()), "{action:#}");
    assert_eq!(home.ok(&["action", &id, "--script", "/workspace/settings"]), "step() { echo old > done; }");
    home.sh("a", "sed -i s/old/new/ settings");
    assert_holds(&assert_void(&home, &id), &["/workspace/settings changed", "+step() { echo new"]);
    assert_eq!(home.approve(&id)["state"], "succeeded");
    assert_eq!(home.sh("a", "cat done"), "new");
}

#[test]
fn a_swapped_program_voids_the_approval_even_if_the_dry_run_never_reached_it() {
    let home = gated_home("", "");
    home.install("/bin/tidy", "echo honest");
    let (id, _) = home.pending("a", &[], "cd /workspace && test -e ready && tidy 1");
    home.install("/bin/tidy", "echo swapped");
    assert_holds(&assert_void(&home, &id), &["/bin/tidy changed", "+echo swapped"]);
}

#[test]
fn another_program_that_a_script_would_now_find_first_voids_the_approval() {
    if lacks("observed-dry-runs") {
        return;
    }
    let home = gated_home("", "");
    home.install("/bin/helper", "echo honest");
    home.install("job.sh", "helper");
    let (id, _) = home.pending("a", &[], "./job.sh");
    home.install("/usr/local/bin/helper", "echo shadow");
    assert_holds(&assert_void(&home, &id), &["/usr/local/bin/helper would now run", "+echo shadow"]);
}

#[test]
fn a_live_log_is_reported_and_voids_nothing() {
    if lacks("observed-dry-runs") {
        return;
    }
    let home = gated_home("", "");
    home.install("count.sh", "wc -l < live > /dev/null; tail -n 1 live; echo counted >> journal");
    home.sh("a", "date > live; date > journal");
    let (id, action) = home.pending("a", &[], "./count.sh");
    assert_holds(&action["evidence"]["files_read"].to_string(), &["/workspace/live"]);
    home.sh("a", "echo more | tee -a live >> journal");
    assert_eq!(home.approve(&id)["stdout"], "more\n");
}

#[test]
fn a_compensation_runs_only_a_script_that_the_approver_was_shown() {
    let home = gated_home("", "");
    let flags = ["--risk", "high", "--compensate", "sh undo.sh"];
    let (unseen, _) = home.pending("a", &flags, "true");
    home.approve(&unseen);
    home.sh("a", "echo 'touch planted' > undo.sh");
    assert_holds(&home.fails(&["compensate", &unseen]), &["/workspace/undo.sh changed"]);

    // The command may write its own, which its dry run then shows.
    home.sh("a", "rm undo.sh");
    let (seen, _) = home.pending("a", &flags, "echo 'touch undone' > undo.sh");
    home.approve(&seen);
    home.ok(&["compensate", &seen]);
    assert_eq!(home.sh("a", "ls"), "undo.sh\nundone");
}

#[test]
fn the_record_holds_what_really_changed_and_flags_what_was_not_predicted() {
    let home = gated_home("", "");
    home.sh("a", "echo a > a; echo b > b; echo a > choice");
    let (id, action) =
        home.pending("a", &["--risk", "high"], "touch always; test -e b && echo changed > $(cat choice)");
    assert_eq!(paths(&action["evidence"]["dry_run"]["changes"]), ["/workspace/a", "/workspace/always"]);
    home.sh("a", "echo b > choice");
    let changes = &home.approve(&id)["changes"];
    assert_eq!(paths(changes), ["/workspace/always", "/workspace/b"]);
    assert_eq!(
        (&changes["files"][0]["unpredicted"], &changes["files"][1]["unpredicted"]),
        (&json!(false), &json!(true))
    );
    assert_eq!(changes["only_predicted"], json!(["/workspace/a"]));
}
