//! Everyday use: keys, lists, forms, and what the console costs.

use super::fixtures::{asleep, at, fleet, fork_of, log, running, sample, snapshot_id, vm_id};
use super::*;
use crate::model::units::{Limit, Size};
use crate::tui::data::{KEPT_ENDED_ACTIONS, KEPT_LOG_LINES, KEPT_SAMPLES, KEPT_WAKES};
use crate::tui::state::KEPT_NOTES;

fn listed(console: &mut Console) -> Vec<String> {
    console.draw();
    let state = &console.state;
    state
        .vms
        .rows
        .iter()
        .map(|row| format!("{}{}", row.branch, state.data.vms[&row.id].full_name()))
        .collect()
}

fn many(count: u32) -> Console {
    let template = asleep(0, "a", 20 * 86_400 + 1800);
    let vm =
        |number| Vm { id: vm_id(number), name: format!("vm{number}").parse().unwrap(), ..template.clone() };
    Console::over(fleet((0..count).map(vm).collect()))
}

#[test]
fn a_name_and_enter_create_a_vm_with_defaults_and_select_it() {
    let mut console = Console::busy();
    let create = CreateRequest { name: "zed".parse().unwrap(), ..CreateRequest::default() };
    assert_eq!(requests(console.press("n z e d enter")), [Request::Create(create)]);
    console.change_vm(running(9, "zed"));
    assert_eq!(requests(console.press("h")), [hibernate(9)]);
}

#[test]
fn a_form_with_a_fault_keeps_what_was_typed_and_points_at_it() {
    let mut console = Console::busy();
    assert_eq!(console.press("n a tab tab l o t s tab enter"), []);
    console.shows("\"lots\" is not a size");
    console.press("ctrl-u");
    let [Request::Create(request)] = &requests(console.enter("512 MB"))[..] else { panic!() };
    assert_eq!((request.name.as_str(), request.memory), ("a", Some(Size(512_000_000))));
    assert_eq!(console.run("new coder-17"), []);
    console.shows("coder-17 exists already");
}

#[test]
fn a_fork_takes_one_unless_told_and_in_the_snapshots_view_starts_from_that_snapshot() {
    let fork = |count, snapshot| {
        [Request::Vm(
            vm_id(2),
            VmRequest::Fork(ForkRequest { count: Some(count), snapshot, ..Default::default() }),
        )]
    };
    assert_eq!(requests(Console::busy().press("j f enter")), fork(1, None));
    assert_eq!(requests(Console::busy().press("3 j j f 5 enter")), fork(5, Some(snapshot_id(3))));
    assert_eq!(Console::busy().press("j f 0 enter"), []);
}

#[test]
fn forks_sit_under_their_parent_in_counting_order() {
    let parent = running(1, "p");
    let child = fork_of(&parent, running(2, "p-2"));
    let others = [fork_of(&parent, running(3, "p-10")), fork_of(&child, running(4, "a")), running(5, "p-1")];
    let mut console = Console::over(fleet([&[parent, child][..], &others].concat()));
    assert_eq!(listed(&mut console), ["p", "├ p-2", "│ └ a", "└ p-10", "p-1"]);
    console.change(Change::VmDeleted(vm_id(1)));
    assert_eq!(listed(&mut console), ["p-1", "p-2", "└ a", "p-10"]);
}

#[test]
fn a_filter_matches_name_state_label_and_namespace() {
    let mut console = Console::busy();
    console.change_vm(Vm { state: VmState::Removed, ..running(9, "gone") });
    for (filter, names) in [
        ("REPORT", &["report-9"][..]),
        ("state:waiting", &["billing-bot"]),
        ("label:task=refactor", &["coder-17"]),
        ("ns:team", &["team/etl"]),
        ("coder !state:running", &["coder-17-2"]),
        ("gone", &[]),
        ("state:removed", &["gone"]),
    ] {
        console.run(&format!("filter {filter}"));
        assert_eq!(listed(&mut console), names, "{filter}");
    }
}

#[test]
fn a_sorted_list_follows_new_measurements() {
    let mut console = Console::over(fleet(vec![running(1, "a"), running(2, "b")]));
    console.run("sort memory");
    console.change(Change::Sample(sample(at(0), 0, &[(1, 100), (2, 900)])));
    assert_eq!(listed(&mut console), ["b", "a"]);
    console.press("O");
    assert_eq!(listed(&mut console), ["a", "b"]);
}

#[test]
fn a_bulk_action_shows_progress_and_a_result_for_each_vm() {
    let mut console = Console::over(fleet(vec![running(1, "a"), running(2, "b"), asleep(3, "c", 60)]));
    assert_eq!(requests(console.press("ctrl-a h")), [hibernate(1), hibernate(2)]);
    console.answer("a", Ok(Answer::Done("hibernated a".into())));
    console.shows("1/2");
    assert_eq!(console.press("q"), []);
    console.answer("b", Err(Error::exhausted("cannot hibernate b: the disk is full")));
    console.shows("1 done, 1 failed");
    console.press("m");
    for result in ["hibernated a", "cannot hibernate b", "c is already hibernated"] {
        console.shows(result);
    }
}

#[test]
fn a_key_that_does_not_apply_says_why() {
    for (keys, why) in [
        ("h", "billing-bot is already hibernated"),
        ("j r", "coder-17 is already running"),
        ("G s", "cannot restore team/etl: it has failed"),
        ("G k k r", "it has expired"),
        ("j u", "cannot recover coder-17: it is running"),
        ("6 h", "no VM is selected"),
        ("3 ctrl-d", "is the latest snapshot of billing-bot"),
        ("ctrl-a s", "that takes one VM"),
        ("j R", "coder-17 is not held"),
        ("A", "billing-bot has been refused nothing"),
        ("j W", "coder-17 is not blocked"),
        ("2 C", "that request has not run"),
        ("2 G c", "it is too late to cancel"),
        ("c", "no request is selected"),
        ("%", "% does nothing"),
    ] {
        let mut console = Console::busy();
        assert_eq!(console.press(keys), [], "{keys}");
        console.shows(why);
    }
}

#[test]
fn the_prompt_completes_commands_and_arguments_and_never_guesses_a_target() {
    let mut console = Console::busy();
    console.press(": g o tab space r e tab enter");
    let retain = RetainRequest { retain: Some(Limit::Never), ..RetainRequest::default() };
    assert_eq!(requests(console.run("retain forever")), [Request::Vm(vm_id(6), VmRequest::Retain(retain))]);
    assert_eq!(console.run("restore coder-17-2"), []);
    console.shows("restore takes no argument");
    console.run("hibernat3");
    console.shows("try: hibernate");
}

#[test]
fn the_countdown_to_sleep_is_marked_as_it_nears_and_says_when_something_keeps_the_vm_up() {
    let vm = Vm { sleeps_at: Some(at(252)), ..running(1, "a") };
    let mut console = Console::over(fleet(vec![vm.clone()]));
    for (seconds, shown) in [(0, " 4m  "), (200, "52s! "), (45, "7s!!")] {
        console.wait(Duration::from_secs(seconds));
        console.shows(shown);
    }
    console.change_vm(Vm { kept_awake_by: vec!["CPU use".into()], ..vm });
    console.shows("busy");
    console.press("enter");
    console.size = (80, 40);
    console.shows("Kept up by CPU use");
}

#[test]
fn one_key_holds_a_vm_and_holding_it_down_never_releases_it() {
    let mut console = Console::over(fleet(vec![running(1, "a")]));
    assert_eq!(requests(console.press("p")), [Request::Vm(vm_id(1), VmRequest::Hold)]);
    console.change_vm(Vm { held: true, ..asleep(1, "a", 60) });
    console.shows("■ held");
    assert_eq!(console.press("p p"), []);
    assert_eq!(requests(console.press("R")), [Request::Vm(vm_id(1), VmRequest::Release)]);
}

#[test]
fn the_host_that_is_allowed_is_the_one_shown_whatever_the_guest_tries_next() {
    let refused = |host| Vm { refused: vec![fixtures::refusal(host)], ..running(1, "a") };
    let mut console = Console::over(fleet(vec![refused("good.example")]));
    console.press("A");
    console.change_vm(refused("other.example"));
    console.shows("good.example:443");
    let allow = SetRequest { allow: vec!["good.example:443".parse().unwrap()], ..SetRequest::default() };
    assert_eq!(requests(console.press("enter")), [Request::Vm(vm_id(1), VmRequest::Set(Box::new(allow)))]);
}

#[test]
fn the_audit_trail_is_read_only_while_it_is_shown_and_says_when_it_cannot_be() {
    let mut console = scene("L / a p p r enter");
    console.shows("approved");
    console.hides("requested");
    console.press("L");
    assert_eq!(console.state.feed(), None);

    let mut console = Console::busy();
    console.press("L");
    console.send(Message::Fed(Feed::Audit, Err(Error::new(ErrorKind::Forbidden, "this token may not"))));
    console.shows("this token may not");
}

#[test]
fn the_log_has_levels_and_search_and_holds_still_once_scrolled() {
    let mut console = scene("6");
    console.hides("patched");
    console.run("level debug");
    console.shows("patched");
    console.run("filter VMM");
    console.hides("patched");
    console.shows("its VMM exited");
    console.press("esc");
    let flood = |console: &mut Console, numbers: std::ops::Range<usize>| {
        numbers.for_each(|number| {
            drop(console.change(Change::Log(log(0, LogLevel::Info, &format!("line {number}.")))))
        });
    };
    flood(&mut console, 0..KEPT_LOG_LINES);
    console.shows("line 1999.");
    console.press("pageup");
    let held = console.screen();
    flood(&mut console, KEPT_LOG_LINES..2100);
    assert_eq!(console.screen(), held);
    console.press("g");
    console.shows("line 100.");
    console.press("G");
    console.shows("line 2099.");
}

#[test]
fn progress_and_warnings_are_shown() {
    let mut console = Console::busy();
    console.change(Change::Progress(Notice { vm_id: None, message: "fetching the kernel".into() }));
    console.change(Change::Warning(Notice { vm_id: None, message: "report-9 expires in 3h".into() }));
    console.shows("fetching the kernel");
    console.shows("report-9 expires in 3h");
    console.wait(Duration::from_secs(60));
    console.hides("fetching the kernel");
}

#[test]
fn with_the_orchestrator_gone_keys_work_and_the_data_is_marked_stale() {
    let mut console = Console::busy();
    console.send(Message::Disconnected);
    console.press("j");
    console.shows("▶ coder-17");
    console.shows("STALE");
    assert_eq!(console.press("h"), []);
    console.shows("the orchestrator is away");
    console.change(Change::Overview(Box::new(fixtures::busy())));
    console.hides("STALE");
    assert_eq!(requests(console.press("h")), [hibernate(2)]);
}

#[test]
fn an_idle_console_draws_only_when_something_on_screen_changes() {
    assert_eq!(Console::over(fleet(Vec::new())).draw().1, None);
    let mut console = many(50);
    assert_eq!(console.draw().1, Some(at(1801)));
    console.change(Change::Log(log(0, LogLevel::Info, "not on this view")));
    assert!(!console.state.needs_frame);

    for keys in ["1", "2", "3", "4", "j enter"] {
        let mut console = scene(keys);
        for _ in 0..4 {
            let (before, due) = (console.screen(), console.draw().1.unwrap());
            console.wait(due.since(console.state.now).saturating_sub(Duration::from_secs(1)));
            assert_eq!(console.screen(), before, "it changed before the frame that was due");
            console.state.now = due;
        }
    }
}

#[test]
fn neither_a_movement_nor_a_change_of_state_sorts_the_fleet_again() {
    let mut console = many(1000);
    console.draw();
    let rows = console.state.vms.rows.as_ptr();
    for key in ["j", "G", "pageup", "space"] {
        console.change_vm(running(999, "vm999"));
        console.press(key);
        assert_eq!(console.state.vms.rows.as_ptr(), rows);
    }
    console.shows("1 running");
}

#[test]
fn histories_are_bounded_under_a_flood() {
    let (mut console, vm) = (Console::busy(), running(2, "coder-17"));
    let restore = Box::new(fixtures::restore(&vm, 0, 80.0, "warm", 1));
    let ended = Action { state: ActionState::Denied, ..fixtures::request(0, &vm, "high", "x") };
    for number in 10..2500 {
        console.change(Change::Restored(restore.clone()));
        console.change(Change::Sample(sample(at(number.into()), 0, &[(2, 1), (number, 1)])));
        console.change(Change::Log(log(0, LogLevel::Info, "x")));
        console.change(Change::Warning(Notice { vm_id: None, message: "x".into() }));
        console.change(Change::Action(Box::new(Action { id: fixtures::action_id(number), ..ended.clone() })));
    }
    let data = &console.state.data;
    assert_eq!(
        [
            data.wakes.len(),
            data.readings.len(),
            data.memory_of[&vm.id].len(),
            data.logs.len(),
            data.actions.len()
        ],
        [KEPT_WAKES, KEPT_SAMPLES, KEPT_SAMPLES, KEPT_LOG_LINES, KEPT_ENDED_ACTIONS + 1]
    );
    assert_eq!((data.memory_of.len(), console.state.notes.len()), (2, KEPT_NOTES));
}

#[test]
fn the_manual_lists_every_command_with_its_key() {
    let (manual, keymap) = (include_str!("../../../docs/console.md"), Console::busy().state.keymap);
    for spec in crate::tui::command::all() {
        let row = manual
            .lines()
            .find(|row| ["`", " "].iter().any(|end| row.contains(&format!("`:{}{end}", spec.name))));
        let row = row.unwrap_or_else(|| panic!("{} is missing", spec.name));
        assert!(keymap.keys(spec.command).all(|key| row.contains(&format!("`{key}`"))), "{row}");
    }
}

#[test]
fn a_vm_whose_main_command_crashed_is_marked_and_its_page_says_how() {
    let last_exit = Some(MainExit { status: 137, at: fixtures::at(-5) });
    let main = Some(MainStatus { state: MainState::Restarting, restarts: 2, last_exit });
    let mut console = Console::over(fixtures::fleet(vec![Vm { main, ..fixtures::running(1, "a") }]));
    console.shows("running!");
    console.press("enter");
    console.shows("restarting, after 2 restarts; last exit with status 137");
}

#[test]
fn a_console_on_another_host_names_it_and_sends_nothing_while_its_link_is_down() {
    let mut console = Console::busy();
    console.state.context = Some("prod".into());
    console.state.contexts = vec!["local".into(), "prod".into()];
    console.shows("torpor  prod");
    assert_eq!(console.run("ctx"), []);
    console.shows("this is prod; the contexts are local, prod");

    assert_eq!(requests(console.press("V")).len(), 1);
    assert_eq!(console.run("ctx local"), []);
    console.send(Message::Disconnected);
    console.send(Message::Unreachable(Error::unavailable("no route\u{1b}[2J")));
    console.shows("Lost prod");
    console.shows("no route");
    console.send(Message::Unreachable(
        Error::new(ErrorKind::Unauthenticated, "the token expired").hint("a new one"),
    ));
    console.shows("try: a new one");
    assert_eq!(console.press("r S"), []);
    assert_eq!(console.run("ctx local"), [Effect::SwitchContext("local".into())]);
}
