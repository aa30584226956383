//! What an approver is shown of a dry run: the worst first, and nothing left out unsaid.

use serde_json::json;

use super::{assert_holds, gated_home, paths};
use crate::common::*;

#[test]
fn other_workloads_are_frozen_in_a_dry_run() {
    let home = gated_home("", "");
    home.sh("a", "sh -c 'while sleep 0.05; do echo >> /tmp/busy; done' < /dev/null > /dev/null 2>&1 &");
    let (_, action) = home.pending("a", &["--risk", "high"], "sleep 0.3; echo >> sent");
    assert_eq!(paths(&action["evidence"]["dry_run"]["changes"]), ["/workspace/sent"]);
}

#[test]
fn a_deletion_comes_before_any_number_of_edits() {
    let home = gated_home("", "");
    home.sh("a", "mkdir data src; echo x > data/customers.db; for n in $(seq 40); do seq 100 > src/$n; done");
    home.install("tidy.sh", "sed -i s/1/one/ src/*; rm data/customers.db");
    let shown = home.ok(&["action", &home.pending("a", &[], "./tidy.sh").0]);
    assert!(shown.lines().take(20).any(|line| line.contains("data/customers.db")), "{shown:.3000}");
}

#[test]
fn every_changed_path_is_listed_or_summed_by_directory() {
    let home = gated_home("", "");
    home.sh("a", "mkdir logs vault; touch vault/key; cd logs; seq 400 | xargs touch");
    let (id, action) = home.pending("a", &[], "rm -r logs/* vault");
    let changes = &action["evidence"]["dry_run"]["changes"];
    assert_eq!(paths(changes), ["/workspace/vault/", "/workspace/vault/key"]);
    let summed = &changes["directories"][0];
    assert_eq!((&summed["path"], &summed["count"]), (&json!("/workspace/logs/"), &json!(400)));
    assert_holds(&home.ok(&["action", &id]), &["vault/", "logs/"]);
}

#[test]
fn a_script_is_shown_exactly_or_an_alarm_says_what_is_missing() {
    let home = gated_home("", "");
    let padding = "# padding\n".repeat(3000);
    home.install(
        "odd.sh",
        &format!("# -----BEGIN PRIVATE KEY-----\nTOKEN=abc123def\n{padding}# \0\necho last line\n. ./huge"),
    );
    home.sh("a", "yes '# padding' | head -n 30000 > huge; echo 'echo its end' >> huge");
    let (id, _) = home.pending("a", &[], "sh odd.sh");
    let shown = home.ok(&["action", &id]);
    assert_holds(&shown, &["TOKEN=abc123def", "\\x00", "echo last line"]);
    if !has("observed-dry-runs") {
        return assert_holds(&shown, &["could not be observed"]);
    }
    assert_holds(&shown, &["too large to show"]);
    assert!(home.ok(&["action", &id, "--script", "/workspace/huge"]).ends_with("echo its end"));
}

#[test]
fn lists_of_actions_are_filtered_and_paged() {
    let home = gated_home("", "");
    let ids =
        ["true", "false", "pwd"].map(|line| text(&home.json(&["act", "a", "--no-wait", "--", line])["id"]));
    home.json(&["action", &ids[1], "--wait"]);
    let listed = |flags: &[&str]| {
        Vec::from_iter(home.list(&[&["actions"], flags].concat()).iter().map(|action| text(&action["id"])))
    };
    assert_eq!(listed(&["a"]), ids);
    assert_eq!(listed(&["--state", "failed"]), ids[1..2]);
    assert_eq!(listed(&["--limit", "2"]), ids[1..]);
    assert_eq!(listed(&["--limit", "2", "--before", &ids[1]]), ids[..1]);
    assert_eq!(listed(&["other"]), [""; 0]);
}
