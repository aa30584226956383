//! The tiers that ask nobody, workspace snapshots, and what an agent can ask from inside its guest.

use serde_json::{Value, json};

use super::{assert_holds, gated_home};
use crate::common::*;

/// All that a restore must bring back.
const SURVEY: &str =
    "find . -exec stat -c '%N %F %a %u:%g %h %Y' {} + | sort; find . -type f -exec md5sum {} + | sort";

#[test]
fn a_workspace_comes_back_exactly_with_memory_left_alone_and_what_it_replaces_saved() {
    let home = gated_home("checkpoints = 3\n", "");
    let keeper = home.start_keeper("a");
    home.sh(
        "a",
        r#"mkdir -p src/deep empty; seq 20000 > src/deep/long; printf 'a\nb\n' > notes; ln notes twin; ln -s nowhere link
           echo > "$(printf 'odd \n\377')"; mkfifo pipe; : > run; chown 7:8 run; chmod 4751 run; touch -t 200101010000 run src"#,
    );
    let first = home.sh("a", SURVEY);
    for (point, snapshots) in [("workspace.stored", 0), ("workspace.committed", 1)] {
        home.arm(point, "crash");
        assert!(!home.run(&["snapshot", "a", "--workspace"]).status.success() && !home.is_armed(point));
        assert_eq!(home.list(&["snapshots"]).len(), snapshots);
    }
    let taken = home.json(&["snapshot", "a", "--workspace"]);
    let id = text(&taken["id"]);
    assert_eq!(taken["depth"], "workspace");
    assert_holds(&home.fails(&["restore", "a", "--snapshot", &id]), &["restore-workspace"]);

    let record = ["--reason", "why", "--prompt", "count them", "--source", "ticket 7"];
    let low = home.json(&[&["act", "a"], &record[..], &["--", "wc", "-l", "notes"]].concat());
    assert_eq!(
        (&low["risk"], &low["stdout"], &low["snapshot"]),
        (&json!("low"), &json!("2 notes\n"), &Value::Null)
    );
    assert_holds(&home.ok(&["action", &text(&low["id"])]), &["why", "count them", "ticket 7", "2 notes"]);
    let medium = home.json(&["act", "a", "--risk", "low", "--key", "edit", "--", "echo c >> notes; rm link"]);
    assert_eq!(medium["risk"], "medium");
    assert_holds(
        &home.ok(&["action", &text(&medium["id"])]),
        &["modified /workspace/notes", "+c", "deleted /workspace/link"],
    );
    let reused = home.run(&["act", "a", "--key", "edit", "--", "echo d >> notes"]);
    assert_holds(&String::from_utf8_lossy(&reused.stderr), &[&text(&medium["id"]), "not run"]);
    assert_eq!(home.sh("a", "cat notes"), "a\nb\nc");

    home.sh("a", "rm -r src pipe twin; echo > src; rmdir empty; mkdir -p pipe/in new; chmod 600 run; echo out > /outside");
    let second = home.sh("a", SURVEY);
    home.ok(&["hibernate", "a", "--cold"]);
    let restored = home.json(&["restore-workspace", "a", &id]);
    assert_eq!((&restored["risk"], home.sh("a", SURVEY)), (&json!("medium"), first));
    home.ok(&["restore-workspace", "a", &text(&restored["snapshot"])]);
    assert_eq!(home.sh("a", SURVEY), second);
    assert_eq!((home.ask_keeper("a"), home.sh("a", "cat /outside")), (keeper, "out".into()));

    // Checkpoints make room for newer ones, and those that a person took stay.
    home.ok(&["act", "a", "--", "touch", "more"]);
    let causes = Vec::from_iter(home.list(&["snapshots"]).iter().map(|it| text(&it["cause"])));
    assert_eq!(causes.iter().filter(|it| *it == "action").count(), 3);
    assert_eq!(causes[..2], ["manual", "manual"]);
    assert_eq!(home.json(&["verify"])["problems"], json!([]));

    // Requests and outputs past the limits.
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
    let loud = home.json(&["act", "a", "--", "seq", "20000"]);
    assert!(loud["dropped_bytes"].as_u64() > Some(0) && text(&loud["stdout"]).ends_with("\n20000\n"));
    assert_holds(&home.fails(&["act", "a", "--timeout", "1s", "--", "sleep", "600"]), &["status 124"]);

    home.configure("[gate]\njournal = \"1s\"\nrequests_per_minute = 1\n[store]\nworkspace_limit = \"1KiB\"");
    home.kill_orchestrator();
    home.sh("a", "seq 1000 > large");
    assert_holds(&home.fails(&["snapshot", "a", "--workspace"]), &["store.workspace_limit"]);
    let brief = home.json(&["act", "a", "--", "touch", "more"]);
    let checkpoint = home.list(&["snapshots"]).into_iter().find(|it| it["id"] == brief["snapshot"]);
    assert_eq!(checkpoint.unwrap()["depth"], "full");
    eventually("a request is past the rate", || {
        String::from_utf8_lossy(&home.run(&["act", "a", "--", "ls"]).stderr).contains("1 requests a minute")
    });
    eventually("its journal entry goes", || {
        home.kill_orchestrator();
        (0..5).any(|_| home.list(&["actions"]).iter().all(|it| it["id"] != brief["id"]))
    });
    assert_eq!(home.audit_trail(&text(&brief["id"])), ["requested", "started", "ended"]);
}

#[test]
fn an_agent_in_a_guest_asks_as_itself_alone_and_gets_its_answer_after_a_sleep() {
    let home = gated_home("", "");
    let undone = home.sh(
        "a",
        "mkdir sub; cd sub; echo one > draft; id=$(torpor-guest checkpoint)
         torpor-guest act -- 'echo two > draft; cat draft'; torpor-guest restore-workspace $id; cat draft
         torpor-guest act -- grep -q absent draft || echo status $?",
    );
    assert_eq!(undone, "two\none\nstatus 1");
    assert!(home.list(&["actions"]).iter().all(|it| it["requested_by"] == "vm:a"));

    home.sh("a", "(torpor-guest act -- 'rm -r sub && echo removed' || echo refused) < /dev/null > /tmp/answer 2> /tmp/note &");
    let pending = || home.list(&["actions", "--state", "pending"]);
    eventually("it waits", || {
        pending().len() == 1 && home.sh("a", "cat /tmp/note").contains("waits for approval")
    });
    let id = text(&pending()[0]["id"]);
    assert_holds(&home.fails(&["exec", "a", "--", "torpor-guest", "approve", &id]), &["there is no verb"]);

    // Its fork remembers asking, and is somebody else.
    home.ok(&["fork", "a"]);
    eventually("the fork is refused", || home.sh("a-1", "cat /tmp/answer") == "refused");
    assert_holds(&home.fails(&["exec", "a-1", "--", "torpor-guest", "cancel", &id]), &["there is no action"]);
    let checkpoint =
        home.list(&["snapshots", "a"]).into_iter().find(|it| it["cause"] == "checkpoint").unwrap();
    let foreign = ["exec", "a-1", "--", "torpor-guest", "restore-workspace", &text(&checkpoint["id"])];
    assert_holds(&home.fails(&foreign), &["no snapshot"]);

    home.ok(&["stop"]);
    home.ok(&["approve", &id, "--yes"]);
    eventually("it hears the outcome", || home.sh("a", "cat /tmp/answer") == "removed");
    assert_eq!(["a", "a-1"].map(|vm| home.sh(vm, "ls")), ["", "sub"]);
}
