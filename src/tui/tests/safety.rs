//! No key does more than the operator meant, or does it to something else.

use super::fixtures::{action_id, asleep, fleet, request, running, snapshot_id, vm_id};
use super::*;
use crate::tui::command;
use crate::tui::message::Exit;

#[test]
fn selection_marks_and_dialogs_keep_their_targets_as_rows_move() {
    let mut console = Console::over(fleet(vec![running(1, "m"), running(2, "n")]));
    console.press("j");
    console.change_vm(running(3, "a"));
    assert_eq!(requests(console.press("h")), [hibernate(2)]);

    console.press("g space");
    console.change_vm(running(4, "0"));
    assert_eq!(requests(console.press("h")), [hibernate(3)]);

    console.press("esc G ctrl-d");
    console.change(Change::VmDeleted(vm_id(2)));
    console.change_vm(running(5, "n"));
    assert_eq!(requests(console.press("y")), [Request::Vm(vm_id(2), VmRequest::Remove)]);
}

#[test]
fn a_key_meant_for_a_row_that_just_went_does_not_hit_its_neighbour() {
    let mut console = Console::over(fleet(vec![running(1, "a"), running(2, "b")]));
    console.draw();
    console.change(Change::VmDeleted(vm_id(1)));
    assert_eq!(console.press("h"), []);
    console.shows("nothing was done");
    console.wait(Duration::from_secs(1));
    assert_eq!(requests(console.press("h")), [hibernate(2)]);
}

#[test]
fn a_mark_that_a_filter_hides_is_not_acted_on() {
    let mut console = Console::over(fleet(vec![running(1, "x1"), running(2, "x2")]));
    console.press("ctrl-a / x 2 enter");
    assert_eq!(requests(console.press("h")), [hibernate(2)]);
}

#[test]
fn no_editing_or_movement_key_changes_the_fleet() {
    let keys = "up down left right home end pageup pagedown tab backtab backspace delete insert j k g G space \
        ctrl-a ctrl-b ctrl-d ctrl-e ctrl-f ctrl-h ctrl-k ctrl-u ctrl-w ctrl-y alt-b alt-d alt-f alt-h alt-y";
    for (name, opening) in SCENES {
        for key in keys.split_whitespace() {
            let mut console = scene(opening);
            console.size = (0, 0);
            assert_eq!(requests(console.press(&format!("{key} {key}"))), [], "{key} in {name}");
        }
    }
}

#[test]
fn only_y_confirms() {
    for opening in ["a a", "ctrl-d", "B", "3 b", "3 j j ctrl-d"] {
        for key in ["enter", "space", "a", "Y", "n", "ctrl-d", "b", "B", "esc"] {
            let mut console = Console::busy();
            assert_eq!(console.press(&format!("{opening} {key} {key}")), [], "{opening} {key}");
        }
        assert_eq!(requests(Console::busy().press(&format!("{opening} y y"))).len(), 1, "{opening}");
    }
}

#[test]
fn holding_a_approves_nothing() {
    let mut console = Console::busy();
    assert_eq!(console.press(&["a"; 30].join(" ")), []);
    console.shows("refund --order 1182 --amount 40.00");
    assert_eq!(requests(console.press("y")), [Request::Approve(action_id(1))]);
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
    assert_eq!(requests(console.press("y")), [Request::Approve(action_id(1))]);
}

#[test]
fn a_screen_too_small_to_show_a_request_cannot_approve_it() {
    for size in [(80, 6), (10, 200)] {
        let mut console = Console { size, ..Console::busy() };
        assert_eq!(console.press("a a G y"), []);
    }
}

#[test]
fn a_new_request_rings_and_shows_but_takes_no_dialog_or_key() {
    let mut console = Console::busy();
    console.press("a a");
    let urgent = Action {
        expires_at: Some(fixtures::at(5)),
        ..request(9, &running(2, "coder-17"), "critical", "wipe")
    };
    assert_eq!(console.change(Change::Action(Box::new(urgent.clone()))), [Effect::Bell]);
    assert_eq!(console.change(Change::Action(Box::new(urgent))), []);
    assert_eq!(requests(console.press("y")), [Request::Approve(action_id(1))]);
    for view in ["1", "2", "3", "4", "5", "6"] {
        console.press(view);
        console.shows("coder-17 wants to run: wipe");
    }
}

#[test]
fn a_request_answered_elsewhere_is_not_answered_again() {
    for (opening, confirm) in [("a a", "y"), ("x", "enter"), ("a a", "x enter")] {
        let mut console = Console::busy();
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
fn pasted_text_never_triggers_keys() {
    for (name, opening) in SCENES {
        assert_eq!(scene(opening).send(Message::Paste("hr\ry\nq".into())), [], "{name}");
    }
    let mut console = Console::busy();
    console.press("x");
    let reason = Some("two lines".into());
    assert_eq!(
        requests(console.enter("two\nlines\x1b\n")),
        [Request::Deny(action_id(1), DenyRequest { reason })]
    );
}

#[test]
fn a_read_only_console_asks_for_nothing_but_logs() {
    for view in ["j", "2", "3"] {
        for spec in command::all() {
            let mut console = scene(view);
            console.size = (30, 24);
            console.state.read_only = true;
            let mut effects = console.run(spec.name);
            effects.extend(console.press("y enter"));
            effects.retain(|effect| !matches!(effect, Effect::Redraw | Effect::Exit(Exit::HandOver)));
            let reads = requests(effects.clone())
                .iter()
                .filter(|it| matches!(it, Request::Vm(_, VmRequest::Log)))
                .count();
            assert_eq!(effects.len(), reads, "{}", spec.name);
        }
    }
}

#[test]
fn a_prune_deletes_only_what_it_listed() {
    let mut console = Console::busy();
    let plan = PruneRequest { keep: Some(1), dry_run: true, ..PruneRequest::default() };
    assert_eq!(requests(console.press("P 1 enter")), [Request::Prune(plan)]);
    let report = PruneReport { removed: vec![snapshot_id(3)], freed_bytes: 1024, dry_run: true };
    console.answer("the store", Ok(Answer::PrunePlan(report)));
    console.shows("snap-000000000003 of coder-17");
    let prune = PruneRequest { snapshots: vec![snapshot_id(3)], ..PruneRequest::default() };
    assert_eq!(requests(console.press("y")), [Request::Prune(prune)]);
}

#[test]
fn quitting_asks_only_when_vms_run_and_never_stops_a_timer() {
    let quit = |vms, embedded, keys| {
        let mut console = Console::over(fleet(vms));
        console.state.embedded = embedded;
        (console.press(keys), console)
    };
    let hand_over = [Effect::Exit(Exit::HandOver)];
    assert_eq!(quit(vec![], true, "q").0, [Effect::Exit(Exit::Stop)]);
    assert_eq!(quit(vec![asleep(1, "a", 60)], true, "q").0, hand_over);
    assert_eq!(quit(vec![running(1, "a")], false, "q").0, hand_over);
    assert_eq!(quit(vec![running(1, "a")], true, "q q esc").0, []);
    assert_eq!(quit(vec![running(1, "a")], true, "q k").0, hand_over);

    let (effects, mut console) = quit(vec![running(1, "a")], true, "q h");
    assert_eq!(requests(effects), [Request::Stop]);
    assert_eq!(console.answer("every VM", Err(Error::exhausted("the disk is full"))), []);
    console.press("q h");
    assert_eq!(console.answer("every VM", Ok(Answer::Stopped)), [Effect::Exit(Exit::Finish)]);
}
