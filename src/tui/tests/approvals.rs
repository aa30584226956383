//! Requests: nothing is approved that was not read, and what was approved can be taken back.

use super::fixtures::{action_id, at, evidence, fleet, request, running};
use super::*;

fn migration() -> Action {
    request(1, &running(1, "billing-bot"), "high", "./migrate up")
}

fn asked(action: Action) -> Console {
    Console::over(Overview { actions: vec![action], ..fleet(vec![running(1, "billing-bot")]) })
}

#[test]
fn holding_a_approves_nothing() {
    let mut console = asked(migration());
    assert_eq!(console.press(&["a"; 30].join(" ")), []);
    console.shows("./migrate up");
    assert_eq!(requests(console.press("y")), [approval(1, None)]);
}

#[test]
fn a_long_command_must_be_read_to_its_end() {
    let vm = running(1, "a");
    let command = format!("echo fine{}; rm -r /data", " ".repeat(3000));
    let actions = vec![request(1, &vm, "high", &command)];
    let mut console = Console::over(Overview { actions, ..fleet(vec![vm]) });
    assert_eq!(console.press("a a y"), []);
    console.shows("more lines");
    console.shows("read the request to its end");
    console.press("space space space");
    console.shows("rm -r /data");
    assert_eq!(requests(console.press("y")), [approval(1, None)]);
}

#[test]
fn a_screen_too_small_to_show_a_request_cannot_approve_it() {
    for size in [(80, 6), (10, 200)] {
        let mut console = Console { size, ..asked(migration()) };
        assert_eq!(console.press("a a G y"), []);
    }
}

#[test]
fn a_new_request_rings_and_shows_but_takes_no_dialog_or_key() {
    let mut console = asked(migration());
    console.press("a a");
    let urgent = Action {
        expires_at: Some(fixtures::at(5)),
        ..request(9, &running(2, "coder-17"), "critical", "wipe")
    };
    assert_eq!(console.change(Change::Action(Box::new(urgent.clone()))), [Effect::Bell]);
    assert_eq!(console.change(Change::Action(Box::new(urgent))), []);
    assert_eq!(requests(console.press("y")), [approval(1, None)]);
    for view in ["1", "2", "3", "4", "5", "6"] {
        console.press(view);
        console.shows("coder-17 wants to run: wipe");
    }
}

#[test]
fn a_request_answered_elsewhere_is_not_answered_again() {
    for (opening, confirm) in [("a a", "y"), ("x", "enter"), ("a a", "x enter")] {
        let mut console = asked(migration());
        console.press(opening);
        let vm = running(1, "billing-bot");
        console.change(Change::Action(Box::new(Action {
            state: ActionState::Denied,
            ..request(1, &vm, "high", "x")
        })));
        console.change(Change::Action(Box::new(request(9, &vm, "high", "another"))));
        assert_eq!(console.press(confirm), []);
    }
}

#[test]
fn only_y_approves() {
    for key in ["enter", "space", "a", "Y", "n", "esc"] {
        assert_eq!(asked(migration()).press(&format!("a a {key} {key}")), [], "{key}");
    }
}

#[test]
fn a_critical_request_also_needs_its_vms_name_typed() {
    let mut console = Console::busy();
    assert_eq!(console.press("a a G y y y enter enter"), []);
    console.shows("to approve it, type billing-bot");
    console.press("ctrl-u");
    assert_eq!(requests(console.enter("billing-bot")), [approval(1, Some("billing-bot"))]);
}

#[test]
fn a_request_that_changes_while_it_is_open_must_be_read_again() {
    for (risk, opening, confirm) in [(Risk::High, "a a", "y"), (Risk::Critical, "a a y", "enter")] {
        let mut console = asked(Action { risk, ..migration() });
        console.press(opening);
        console.send(Message::Paste("billing-bot".into()));
        console.change_action(Action { risk, revision: 2, ..migration() });
        assert_eq!(console.press(confirm), []);
        console.shows("changed while it was open");
    }
}

#[test]
fn the_dialog_warns_of_drift_and_of_earlier_runs() {
    let earlier = EarlierRun {
        action: action_id(7),
        vm: "billing-bot-2".parse().unwrap(),
        state: ActionState::Succeeded,
        started_at: at(-7200),
    };
    let evidence = Evidence { drift: Some(evidence().dry_run.changes), ..evidence() };
    let mut console = asked(Action { evidence: Some(evidence), earlier: vec![earlier], ..migration() });
    console.press("a a");
    console.shows("1 time, last on billing-bot-2 2h ago (succeeded)");
    console.shows("since it was last approved: 1 file: /workspace/orders.csv");
}

#[test]
fn the_diff_scrolls_beside_the_queue_and_another_request_starts_at_its_top() {
    let mut console = scene("2");
    console.hides("+1182,refunding");
    console.press("J");
    console.shows("+1182,refunding");
    console.press("j k");
    console.hides("+1182,refunding");
}

#[test]
fn a_delayed_request_counts_down_in_every_view_and_is_cancelled_from_there() {
    let mut console = asked(Action { state: ActionState::Delayed, runs_at: Some(at(42)), ..migration() });
    console.press("4");
    console.shows("billing-bot runs in 0m 42s: ./migrate up");
    assert_eq!(requests(console.press("c y")), [Request::Action(action_id(1), ActionRequest::Cancel)]);
}

#[test]
fn a_request_that_ran_is_compensated_or_rolled_back() {
    let mut console = scene("2 G C");
    console.shows("./migrate down");
    assert_eq!(requests(console.press("y")), [Request::Action(action_id(2), ActionRequest::Compensate)]);
    let rollback = VmRequest::Restore(RestoreRequest { snapshot: Some(fixtures::snapshot_id(1)) });
    assert_eq!(requests(console.press("b y")), [Request::Vm(fixtures::vm_id(2), rollback)]);
}
