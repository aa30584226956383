//! No key does more than the operator meant, or does it to something else.

use super::fixtures::{action_id, asleep, fleet, running, snapshot_id, vm_id};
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
    for opening in ["ctrl-d", "B", "3 b", "3 j j ctrl-d", "2 c", "2 G C", "j j W"] {
        for key in ["enter", "space", "a", "Y", "n", "ctrl-d", "b", "B", "c", "C", "W", "esc"] {
            let mut console = Console::busy();
            assert_eq!(console.press(&format!("{opening} {key} {key}")), [], "{opening} {key}");
        }
        assert_eq!(requests(Console::busy().press(&format!("{opening} y y"))).len(), 1, "{opening}");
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
        [Request::Action(action_id(1), ActionRequest::Deny(DenyRequest { reason }))]
    );
}

#[test]
fn a_read_only_console_asks_for_nothing() {
    for view in ["j", "2", "3"] {
        for spec in command::all() {
            let mut console = scene(view);
            console.size = (30, 24);
            console.state.read_only = true;
            let mut effects = console.run(spec.name);
            effects.extend(console.press("y enter"));
            effects.retain(|effect| {
                !matches!(
                    effect,
                    Effect::Redraw | Effect::Copy(_) | Effect::Mouse(_) | Effect::Exit(Exit::HandOver)
                )
            });
            assert_eq!(effects, [], "{}", spec.name);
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

#[test]
fn a_purge_and_a_resize_wait_for_a_yes_and_a_shell_line_goes_through_the_gate() {
    let at_prompt = |line: &str, keys: &str| {
        let mut console = scene("j :");
        console.send(Message::Paste(line.into()));
        requests(console.press(keys))
    };
    let on_coder = |request| [Request::Vm(vm_id(2), request)];
    assert_eq!(at_prompt("purge", "enter enter"), []);
    assert_eq!(at_prompt("purge", "enter y"), on_coder(VmRequest::Purge));
    let resize = RebootRequest { memory: Some("1GiB".parse().unwrap()), ..RebootRequest::default() };
    assert_eq!(at_prompt("reboot 1GiB", "enter y"), on_coder(VmRequest::Reboot(resize)));
    let act = ActRequest { command: vec!["make test".into()], ..ActRequest::default() };
    assert_eq!(at_prompt("act make test", "enter"), on_coder(VmRequest::Act(Box::new(act))));
}
