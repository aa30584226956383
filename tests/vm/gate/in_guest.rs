//! What an agent can ask from inside its guest.

use super::{assert_holds, gated_home};
use crate::common::*;

/// Has the guest ask for a risky action, whose outcome it writes to `/tmp/answer`. Returns its id.
fn ask_from_inside(home: &Home) -> String {
    home.sh("a", "mkdir sub; (torpor-guest act -- 'rm -r sub && echo removed' || echo refused) < /dev/null > /tmp/answer 2> /tmp/note &");
    let pending = || home.list(&["actions", "--state", "pending"]);
    eventually("it waits", || {
        pending().len() == 1 && home.sh("a", "cat /tmp/note").contains("waits for approval")
    });
    text(&pending()[0]["id"])
}

#[test]
fn an_agent_in_a_guest_acts_and_undoes_as_its_vm() {
    let home = gated_home("", "");
    let undone = home.sh(
        "a",
        "mkdir sub; cd sub; echo one > draft; id=$(torpor-guest checkpoint)
         torpor-guest act -- 'echo two > draft; cat draft'; torpor-guest restore-workspace $id; cat draft
         torpor-guest act -- grep -q absent draft || echo status $?",
    );
    assert_eq!(undone, "two\none\nstatus 1");
    assert!(home.list(&["actions"]).iter().all(|action| action["requested_by"] == "vm:a"));
}

#[test]
fn a_guest_cannot_approve_and_its_fork_is_somebody_else() {
    let home = gated_home("", "");
    let checkpoint = home.sh("a", "torpor-guest checkpoint");
    let id = ask_from_inside(&home);
    assert_holds(&home.fails(&["exec", "a", "--", "torpor-guest", "approve", &id]), &["there is no verb"]);
    home.ok(&["fork", "a"]);
    eventually("the fork is refused", || home.sh("a-1", "cat /tmp/answer") == "refused");
    assert_holds(&home.fails(&["exec", "a-1", "--", "torpor-guest", "cancel", &id]), &["there is no action"]);
    assert_holds(
        &home.fails(&["exec", "a-1", "--", "torpor-guest", "restore-workspace", &checkpoint]),
        &["no snapshot"],
    );
}

#[test]
fn an_agent_in_a_guest_gets_its_answer_after_a_sleep() {
    let home = gated_home("", "");
    let id = ask_from_inside(&home);
    home.ok(&["stop"]);
    home.approve(&id);
    eventually("it hears the outcome", || home.sh("a", "cat /tmp/answer") == "removed");
    assert_eq!(home.sh("a", "ls"), "");
}
