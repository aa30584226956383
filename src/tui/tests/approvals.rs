//! Requests: nothing is approved that was not read, and what was approved can be taken back.

use super::fixtures::{action_id, at, evidence, fleet, request, running};
use super::*;
use crate::present::fixtures::{alarming, tidy};

pub fn migration() -> Action {
    request(1, &running(1, "billing-bot"), "high", "./migrate up")
}

pub fn asked(action: Action) -> Console {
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
    console.press("space space");
    console.shows("rm -r /data");
    console.press("space");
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
    console.shows("1 time, last on billing-bot-2 (succeeded), 2h ago");
    console.shows("since it was last approved: 1 file: orders.csv");
}

#[test]
fn the_diff_scrolls_beside_the_queue_and_another_request_starts_at_its_top() {
    let mut console = scene("2");
    console.hides("+1182,refunding");
    console.press("J J J");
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

fn delayed() -> Action {
    let action = request(5, &running(1, "billing-bot"), "critical", "refund --all");
    Action { state: ActionState::Delayed, runs_at: Some(at(42)), ..action }
}

#[test]
fn a_deletion_among_forty_edits_is_on_the_first_screen() {
    let mut console = asked(tidy());
    console.press("a a");
    console.shows("Deleted     1 file: data/customers.db");
    insta::assert_snapshot!("first_screen", console.screen());
}

#[test]
fn every_alarm_and_the_summary_fit_the_first_screen_whatever_the_command() {
    let mut console = asked(alarming());
    console.change_action(delayed());
    console.press("a a");
    for text in ["./tidy.sh", "Asked again", "Warning", "data/customers.db", "Data lost", "Outside", "Edits"]
    {
        console.shows(text);
    }
    let first = console.screen();
    console.press("space");
    insta::assert_snapshot!("alarms", format!("{first}\n\n{}", console.screen()));
}

#[test]
fn what_is_about_to_run_stays_in_the_banner_beside_pending_requests_a_tall_note_and_a_dialog() {
    for keys in ["1", "2 j", "?", "a a"] {
        let mut console = asked(migration());
        console.change_action(delayed());
        console.press(keys);
        console.send(Message::Failed(Error::failed("it broke ".repeat(100))));
        console.shows("billing-bot runs in 0m 42s: refund --all");
    }
}

#[test]
fn a_catalog_that_is_behind_takes_the_banner() {
    let mut console = asked(migration());
    console.state.data.status.as_mut().unwrap().needs_repair = true;
    console.shows("The catalog is behind the store");
}

#[test]
fn what_is_about_to_run_comes_first_in_the_queue() {
    let mut console = asked(Action { risk: Risk::Critical, ..migration() });
    console.change_action(delayed());
    console.press("2 g");
    assert_eq!(console.state.actions.selected(), Some(&action_id(5)));
}

#[test]
fn c_goes_to_what_is_about_to_run_whatever_is_selected() {
    for keys in ["1", "2 G", "2 G enter", "a a", "?"] {
        let mut console = asked(migration());
        console.change_action(delayed());
        let effects = console.press(&format!("{keys} c y"));
        assert_eq!(requests(effects), [Request::Action(action_id(5), ActionRequest::Cancel)], "{keys}");
    }
}

#[test]
fn a_running_command_can_be_stopped() {
    let mut console = asked(Action { state: ActionState::Running, started_at: Some(at(-5)), ..migration() });
    console.press("2 c");
    console.shows("Stop the running command of billing-bot?");
    assert_eq!(requests(console.press("y")), [Request::Action(action_id(1), ActionRequest::Cancel)]);
}

#[test]
fn the_queue_shows_how_many_approvals_a_request_has() {
    let approvals = vec![Approval { by: "ada".into(), at: at(-60), note: None }];
    let mut console = asked(Action { approvals_needed: 2, approvals, ..migration() });
    console.press("2");
    console.shows("◆ pending 1/2");
}

#[test]
fn a_rollback_lists_the_later_actions_of_its_vm_before_the_yes() {
    for keys in ["2 G b", "3 j b"] {
        scene(keys).shows("act-000000000002 (high, succeeded) ran since then");
    }
    scene("3 b").hides("ran since then");
}
