//! The tiers that ask nobody, and the workspace snapshots that undo them.

use serde_json::{Value, json};

use super::{assert_holds, gated_home, paths};
use crate::common::*;

/// All that a restore must bring back.
const SURVEY: &str =
    "find . -exec stat -c '%N %F %a %u:%g %h %Y' {} + | sort; find . -type f -exec md5sum {} + | sort";

#[test]
fn a_workspace_comes_back_exactly_with_memory_left_alone_and_what_it_replaces_saved() {
    let home = gated_home("", "");
    let keeper = home.start_keeper("a");
    home.sh(
        "a",
        r#"mkdir -p src/deep empty; seq 20000 > src/deep/long; printf 'a\nb\n' > notes; ln notes twin; ln -s nowhere link
           echo > "$(printf 'odd \n\377')"; mkfifo pipe; : > run; chown 7:8 run; chmod 4751 run; touch -t 200101010000 run src"#,
    );
    let first = home.sh("a", SURVEY);
    let id = text(&home.json(&["snapshot", "a", "--workspace"])["id"]);
    home.sh("a", "echo c >> notes; rm -r link src pipe twin; echo > src; rmdir empty; mkdir -p pipe/in new; chmod 600 run; echo out > /outside");
    let second = home.sh("a", SURVEY);
    home.ok(&["hibernate", "a", "--cold"]);
    let restored = home.json(&["restore-workspace", "a", &id]);
    assert_eq!((&restored["risk"], home.sh("a", SURVEY)), (&json!("medium"), first));
    home.ok(&["restore-workspace", "a", &text(&restored["snapshot"])]);
    assert_eq!(home.sh("a", SURVEY), second);
    assert_eq!((home.ask_keeper("a"), home.sh("a", "cat /outside")), (keeper, "out".into()));
}

#[test]
fn a_crash_leaves_a_workspace_snapshot_whole_or_absent() {
    let home = gated_home("", "");
    home.sh("a", "seq 20000 > long");
    for (point, snapshots) in [("workspace.stored", 0), ("workspace.committed", 1)] {
        home.arm(point, "crash");
        assert!(!home.run(&["snapshot", "a", "--workspace"]).status.success() && !home.is_armed(point));
        assert_eq!(home.list(&["snapshots"]).len(), snapshots);
    }
    let taken = home.json(&["snapshot", "a", "--workspace"]);
    assert_eq!(taken["depth"], "workspace");
    assert_holds(&home.fails(&["restore", "a", "--snapshot", &text(&taken["id"])]), &["restore-workspace"]);
    assert_eq!(home.json(&["verify"])["problems"], json!([]));
}

#[test]
fn a_low_action_keeps_its_reasons_and_output_and_takes_no_snapshot() {
    let home = gated_home("", "");
    home.sh("a", "seq 2 > notes");
    let record = ["--reason", "why", "--prompt", "count them", "--source", "ticket 7"];
    let low = home.json(&[&["act", "a"], &record[..], &["--", "wc", "-l", "notes"]].concat());
    assert_eq!(
        (&low["risk"], &low["stdout"], &low["snapshot"]),
        (&json!("low"), &json!("2 notes\n"), &Value::Null)
    );
    assert_holds(&home.ok(&["action", &text(&low["id"])]), &["why", "count them", "ticket 7", "2 notes"]);
}

#[test]
fn a_medium_action_cannot_be_rated_lower_and_keeps_its_diff() {
    let home = gated_home("", "");
    home.sh("a", "seq 2 > notes; ln -s nowhere link");
    let medium = home.json(&["act", "a", "--risk", "low", "--", "echo c >> notes; rm link"]);
    assert_eq!(medium["risk"], "medium");
    assert_holds(
        &home.ok(&["action", &text(&medium["id"])]),
        &["modified /workspace/notes", "+c", "deleted /workspace/link"],
    );
}

#[test]
fn checkpoints_make_room_for_newer_ones_and_those_that_a_person_took_stay() {
    let home = gated_home("checkpoints = 2\n", "");
    home.ok(&["snapshot", "a", "--workspace"]);
    for name in ["one", "two", "three"] {
        home.ok(&["act", "a", "--", "touch", name]);
    }
    let causes = Vec::from_iter(home.list(&["snapshots"]).iter().map(|snapshot| text(&snapshot["cause"])));
    assert_eq!(causes, ["manual", "action", "action"]);
    assert_eq!(home.json(&["verify"])["problems"], json!([]));
}

#[test]
fn a_workspace_past_its_limit_is_kept_in_a_full_snapshot_and_a_huge_file_is_not_read() {
    let home = gated_home("", "");
    let made = home.json(&["act", "a", "--", "truncate -s 3G large"]);
    assert_holds(&text(&made["changes"]["files"][0]["missing"]), &["too large"]);
    assert_holds(&home.fails(&["snapshot", "a", "--workspace"]), &["store.workspace_limit"]);
    let next = home.json(&["act", "a", "--", "touch", "more"]);
    let checkpoint =
        home.list(&["snapshots"]).into_iter().find(|snapshot| snapshot["id"] == next["snapshot"]);
    assert_eq!(checkpoint.unwrap()["depth"], "full");
    assert_eq!(paths(&next["changes"]), ["/workspace/more"]);
}
