//! Finding the sick VM and its cause, and the habits that operators bring from other consoles.

use super::fixtures::{asleep, at, health, restore, running, vm_id};
use super::*;
use crate::model::units::{DAY, GIB};
use crate::tui::state::{Page, View};

fn troubled() -> Console {
    let mut console = Console::over(fixtures::troubled());
    console.feed_all();
    console
}

fn listed(console: &mut Console) -> Vec<String> {
    console.draw();
    let rows = console.state.vms.rows.iter().filter(|row| !row.is_fold);
    rows.map(|row| console.state.data.vms[&row.id].name.to_string()).collect()
}

#[test]
fn troubles_come_first_with_their_reasons_and_the_forks_are_one_row() {
    let mut console = troubled();
    assert_eq!(listed(&mut console), ["victim", "hoarder", "glutton", "hog", "forgotten", "base"]);
    for (name, keys, size) in [
        ("troubled_fleet", "g", (80, 24)),
        ("troubled_fleet_wide", "g", (200, 50)),
        ("troubled_causes", "!", (80, 24)),
        ("troubled_retention", "8", (200, 50)),
        ("troubled_vm_wide", "1 j j j enter", (200, 50)),
    ] {
        console.size = size;
        console.press(keys);
        console.feed_all();
        insta::assert_snapshot!(name, console.screen());
    }
}

#[test]
fn a_vm_moves_up_when_trouble_comes_whether_by_an_event_or_by_the_clock() {
    let vms = vec![running(1, "a"), running(2, "b"), asleep(3, "c", 86_400 + 60)];
    let mut console = Console::over(fixtures::fleet(vms));
    assert_eq!(listed(&mut console), ["a", "b", "c"]);
    console.change_vm(Vm {
        health: Some(Box::new(Health { disk_used_bytes: 4 * GIB, ..health() })),
        ..running(2, "b")
    });
    assert_eq!(listed(&mut console), ["b", "a", "c"]);
    assert!(console.draw().1 <= Some(at(60)));
    console.wait(Duration::from_secs(60));
    assert_eq!(listed(&mut console), ["b", "c", "a"]);
    assert_eq!(requests(console.press("h")), [hibernate(1)]);
}

#[test]
fn a_fold_is_no_target_and_opens_for_a_key_a_filter_or_goto() {
    let mut console = troubled();
    assert_eq!(requests(console.press("G r")), []);
    console.shows("that row stands for several forks");
    console.press("ctrl-a");
    assert_eq!(console.state.vms.marks.len(), 6);
    console.press("esc enter");
    assert_eq!(listed(&mut console).len(), 300);
    console.press("z");
    assert!(console.state.vms.is_on_fold());
    console.run("filter base-29");
    assert_eq!(listed(&mut console).len(), 11);
    console.press("esc");
    console.run("goto base-77");
    assert_eq!(console.state.vms.selected(), Some(&vm_id(77)));
}

#[test]
fn a_marked_fork_does_not_fold_away_when_its_trouble_ends() {
    let mut console = troubled();
    console.press("j j j space k");
    let hog = console.state.data.vms[&vm_id(1)].clone();
    console.change_vm(Vm { health: None, ..hog });
    assert_eq!(requests(console.press("h")), [hibernate(1)]);
}

#[test]
fn filters_compare_and_a_fault_keeps_the_list_as_it_was() {
    let mut console = troubled();
    console.run("filter expires<12h or cpu>50");
    assert_eq!(listed(&mut console), ["hog", "forgotten"]);
    console.press("esc /");
    console.enter("stat:running");
    console.shows("there is no key \"stat\"; try: state");
    assert!(console.state.dialog.is_some());
    assert_eq!(listed(&mut console).len(), 6);
}

#[test]
fn sorting_puts_the_largest_first_and_blank_rows_last_in_either_direction() {
    let mut console = troubled();
    console.run("sort cpu");
    assert_eq!(listed(&mut console)[..2], ["hog", "glutton"]);
    console.shows("CPU↓");
    console.press("O");
    assert_eq!(listed(&mut console)[2..4], ["hog", "base"]);
}

#[test]
fn a_saved_view_sets_the_filter_and_the_order() {
    let mut console = troubled();
    let config: config::Config =
        config::parse_toml(b"[views.full]\nfilter = 'disk>20%'\nsort = 'disk'").unwrap();
    console.state.views = config.views;
    console.run("view full");
    assert_eq!(listed(&mut console), ["hoarder", "glutton", "hog"]);
    console.run("view");
    assert_eq!(listed(&mut console).len(), 6);
    let error = config::parse_toml::<config::Config>(b"\n[views.a]\nfilter = 'stat:x'").unwrap_err();
    assert!(error.message.starts_with("line 3: there is no key"), "{error}");
}

#[test]
fn a_namespace_narrows_every_list_until_it_is_left() {
    let mut console = Console::busy();
    console.run("ns team");
    assert_eq!(listed(&mut console), ["etl"]);
    console.press("3");
    assert!(console.state.snapshots.rows.is_empty());
    console.run("ns");
    assert_eq!(console.state.snapshots.rows.len(), 5);
}

#[test]
fn hints_follow_the_state_and_the_role_and_the_header_names_the_caller() {
    let mut console = troubled();
    console.shows("root (operator)");
    console.shows("B reboot");
    console.hides("h hibernate");
    console.press("j");
    console.shows("h hibernate");
    console.feed(News::Caller(Caller::everywhere("pager".into(), Role::Approver)));
    console.size = (160, 40);
    console.shows("pager (approver)");
    console.shows("p hold");
    for hint in ["h hibernate", "n new", "s shell", "f fork"] {
        console.hides(hint);
    }
}

#[test]
fn a_signal_goes_to_the_process_that_was_shown_and_only_after_a_y() {
    let mut console = scene("j I j");
    assert_eq!(requests(console.run("signal kill")), []);
    console.feed(News::Processes(Vec::new()));
    let request = KillRequest { pid: 88, signal: 9, started: Some(616) };
    assert_eq!(requests(console.press("y")), [Request::Vm(vm_id(2), VmRequest::Kill(request))]);
}

#[test]
fn the_mouse_selects_opens_and_scrolls_and_confirms_nothing() {
    let mut console = Console::busy();
    console.click("report-9");
    assert_eq!(console.state.vms.selected(), Some(&vm_id(6)));
    console.send(Message::Mouse(Mouse::WheelUp));
    assert_eq!(console.state.vms.selected(), Some(&vm_id(3)));
    console.click("coder-17-1");
    assert!(matches!(console.state.page, Some((Page::Vm(_), _))));
    console.click("Latency");
    console.size = (140, 36);
    console.click("△");
    console.shows("Wake of report-9");

    console.press("1 ctrl-d");
    assert_eq!(console.click("y remove"), []);
    assert!(console.state.dialog.is_some());
    console.press("esc");
    assert_eq!(console.run("mouse"), [Effect::Mouse(false)]);
    console.click("Latency");
    assert_eq!(console.state.view, View::Fleet);
}

#[test]
fn a_row_or_its_json_is_copied() {
    let mut console = Console::busy();
    assert_eq!(console.press("G Y"), [Effect::Copy("team/etl".into())]);
    let [Effect::Copy(json)] = &console.press("{ Y")[..] else { panic!("nothing was copied") };
    assert_eq!(serde_json::from_str::<Vm>(json).unwrap(), console.state.data.vms[&vm_id(7)]);
}

#[test]
fn up_recalls_what_was_entered_and_a_slip_is_never_corrected_to_a_change() {
    let mut console = Console::busy();
    console.press(": up");
    console.hides(":quit");
    console.enter("goto report-9");
    console.run("purgee");
    console.hides("try:");
    console.press("g : up up enter");
    assert_eq!(console.state.vms.selected(), Some(&vm_id(6)));
    console.press("/");
    console.enter("billing");
    console.press("esc / up enter");
    assert_eq!(listed(&mut console), ["billing-bot"]);
}

#[test]
fn a_key_starts_an_orchestrator_only_once_it_has_gone() {
    let mut console = Console::busy();
    assert_eq!(console.press("S"), []);
    console.send(Message::Disconnected);
    console.shows("S starts one");
    assert_eq!(console.press("S"), [Effect::StartOrchestrator]);
    console.state.read_only = true;
    assert_eq!(console.press("S"), []);
}

#[test]
fn zooming_out_fetches_a_week_whose_slowest_wake_opens_with_what_else_happened() {
    let mut console = Console::busy();
    console.press("4 - - - -");
    assert!(console.state.feeds().contains(&Feed::Graphs(None, 7 * DAY)));
    let slow = restore(&running(9, "archivist"), 3 * 86_400, 9000.0, "cold", 6);
    console.feed(News::Graphs(Graphs { wakes: vec![slow.clone()], ..Graphs::default() }));
    console.press("* enter");
    console.shows("Wake of archivist");
    console.shows("6 at once");
    let Some(Feed::History(query)) = console.state.feed() else { panic!("the timeline is not read") };
    assert!(query.since < Some(slow.at) && query.until > Some(slow.at + Duration::from_secs(9)));
}

#[test]
fn standby_shows_with_its_reason_and_a_hot_wake_is_never_counted_as_warm() {
    let vm = Vm {
        standby_pid: Some(77),
        idle: units::Idle::Auto,
        idle_decision: Some("stands by, because its timer is near".into()),
        ..asleep(1, "a", 900_000)
    };
    let warm = restore(&vm, 9, 240.0, "warm", 1);
    let restores = vec![warm.clone(), Restore { temperature: Temperature::Hot, latency_ms: 30.0, ..warm }];
    let mut console = Console::over(Overview { restores, ..fixtures::fleet(vec![vm]) });
    console.size = (160, 40);
    for text in ["standby", "◆ hot p50 30 ms", "● warm p50 240 ms"] {
        console.shows(text);
    }
    console.press("enter");
    console.shows("stands by, because its timer is near");
    let request = HibernateRequest { standby: true, ..HibernateRequest::default() };
    assert_eq!(requests(console.run("standby")), [Request::Vm(vm_id(1), VmRequest::Hibernate(request))]);
}

#[test]
fn the_figures_of_a_temperature_leave_out_crowded_wakes() {
    let vm = running(1, "a");
    let crowd = (0..5).map(|_| restore(&vm, 9, 500.0, "warm", 5));
    let restores = crowd.chain([restore(&vm, 5, 90.0, "warm", 1)]).collect();
    let mut console = Console::over(Overview { restores, ..fixtures::fleet(vec![vm]) });
    console.size = (160, 40);
    console.shows("warm p50 90 ms");
}
