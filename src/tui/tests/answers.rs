//! Answers other than a plain yes or no: amending, a note, and several requests at once.

use super::approvals::{asked, migration};
use super::fixtures::{action_id, fleet, request, running};
use super::*;

/// A queue of three marked requests.
fn marked() -> Console {
    let vm = running(1, "billing-bot");
    let actions = (1..=3).map(|number| request(number, &vm, "high", &format!("./step {number}"))).collect();
    let mut console = Console::over(Overview { actions, ..fleet(vec![vm]) });
    console.press("2 ctrl-a");
    console
}

fn pause(console: &mut Console) {
    console.wait(Duration::from_secs(2));
}

fn denial(number: u32, reason: Option<&str>) -> Request {
    Request::Action(action_id(number), ActionRequest::Deny(DenyRequest { reason: reason.map(Into::into) }))
}

#[test]
fn amending_starts_from_the_command_and_sends_what_was_typed() {
    for opening in ["2 E", "a a E", "2 enter E"] {
        let mut console = asked(migration());
        console.press(opening);
        let amended = AmendRequest { command: vec!["./migrate up --to 3".into()], ..AmendRequest::default() };
        assert_eq!(
            requests(console.enter(" --to 3")),
            [Request::Action(action_id(1), ActionRequest::Amend(amended))]
        );
    }
}

#[test]
fn an_amendment_that_changes_nothing_is_not_sent() {
    let mut console = asked(migration());
    assert_eq!(console.press("2 E enter"), []);
    console.shows("nothing has been changed");
}

#[test]
fn a_command_that_the_form_would_alter_is_amended_on_the_command_line() {
    let commands = ["a\nb".to_owned(), "a\tb".into(), "a\\ ".into(), "a\u{202e}".into(), "x".repeat(600)];
    let actions = commands.map(|command| Action { command, ..migration() });
    for action in actions.into_iter().chain([Action { hidden_bytes: 8, ..migration() }]) {
        let mut console = asked(action);
        console.press("2 E");
        console.shows("torpor amend act-000000000001");
        assert!(console.state.dialog.is_none());
    }
}

#[test]
fn a_note_goes_with_the_approval_and_approves_nothing_by_itself() {
    let mut console = asked(migration());
    console.press("a a #");
    assert_eq!(console.enter("only this once"), []);
    console.shows("only this once");
    let noted = ApproveRequest {
        revision: Some(1),
        confirm: None,
        note: Some("only this once".into()),
        allow_for: None,
    };
    assert_eq!(requests(console.press("y")), [Request::Action(action_id(1), ActionRequest::Approve(noted))]);
}

#[test]
fn a_note_survives_the_typed_confirmation_of_a_critical_request() {
    let mut console = asked(Action { risk: Risk::Critical, ..migration() });
    console.run("note agreed");
    console.press("y");
    let noted = ApproveRequest {
        allow_for: None,
        revision: Some(1),
        confirm: Some("billing-bot".into()),
        note: Some("agreed".into()),
    };
    assert_eq!(
        requests(console.enter("billing-bot")),
        [Request::Action(action_id(1), ActionRequest::Approve(noted))]
    );
}

#[test]
fn marked_requests_are_shown_in_turn_and_each_needs_its_own_y() {
    let mut console = marked();
    console.press("a");
    for number in 1..=3 {
        console.shows(&format!("Approve this command? {number} of 3"));
        console.shows(&format!("│ │ ./step {number}"));
        pause(&mut console);
        assert_eq!(requests(console.press("y")), [approval(number, None)]);
    }
    console.hides("marked");
}

#[test]
fn a_held_y_approves_only_the_first_of_several() {
    let mut console = marked();
    let mut effects = console.press("a y");
    console.wait(Duration::from_millis(660));
    for _ in 0..100 {
        effects.extend(console.press("y"));
        console.wait(Duration::from_millis(40));
    }
    assert_eq!(requests(effects), [approval(1, None)]);
}

#[test]
fn one_of_several_can_be_skipped_or_denied_without_leaving_the_others() {
    let mut console = marked();
    assert_eq!(requests(console.press("a n x enter")), [denial(2, None)]);
    pause(&mut console);
    assert_eq!(requests(console.press("y")), [approval(3, None)]);
}

#[test]
fn a_marked_request_that_was_answered_elsewhere_is_passed_over() {
    let mut console = marked();
    console.press("a");
    console.change_action(Action {
        state: ActionState::Denied,
        ..request(2, &running(1, "billing-bot"), "high", "x")
    });
    console.press("y");
    console.shows("│ │ ./step 3");
}

#[test]
fn denying_marked_requests_lists_them_all_first() {
    let mut console = marked();
    console.press("x");
    insta::assert_snapshot!("deny_several", console.screen());
    assert_eq!(requests(console.enter("no")), [1, 2, 3].map(|number| denial(number, Some("no"))));
}
