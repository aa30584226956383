//! Random keys, clicks, events and sizes: nothing panics, and no request is for a VM that was not shown.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::select;

use super::fixtures::{at, fleet, request, restore, running, sample, snapshot, vm_id};
use super::*;
use crate::tui::dialog::Dialog;

const VMS: u32 = 6;
const KEYS: &str = "h h H r r f s l e B ctrl-d t b u P a a x y y y y enter enter enter esc esc space ctrl-a j j j k g G \
    pagedown o O / : tab 1 1 2 2 3 4 5 6 m n v ? backspace 日 p R A w W i F c C J L d E # ] [ 7 8 ! I I X X z z Z + - 0 * { Y S up";

#[derive(Debug, Clone)]
enum Step {
    Key(&'static str),
    Change(Change),
    Mouse(Mouse),
    /// Every feed on screen answers.
    Feed,
    Resize(u16, u16),
    Wait(u64),
}

fn vm(number: u32) -> Vm {
    running(number, &format!("guest{number}"))
}

fn step() -> impl Strategy<Value = Step> {
    let change = prop_oneof![
        (0..VMS, select(VmState::ALL), 0..2 * VMS, any::<u64>()).prop_map(
            |(number, state, parent, memory_bytes)| {
                let parent_id = (parent < number).then(|| vm_id(parent));
                Change::Vm(Box::new(Vm {
                    state,
                    parent_id: parent_id.clone(),
                    memory_bytes,
                    held: memory_bytes % 3 == 0,
                    parent: parent_id.as_ref().map(|_| Name::default()),
                    health: Some(Box::new(Health { disk_used_bytes: memory_bytes, ..fixtures::health() }))
                        .filter(|_| memory_bytes % 2 == 0),
                    refused: vec![fixtures::refusal("a.example")],
                    expires_at: Some(at(9)),
                    ..vm(number)
                }))
            }
        ),
        (0..VMS).prop_map(|number| Change::VmDeleted(vm_id(number))),
        (0..VMS, select(ActionState::ALL), any::<bool>()).prop_map(|(number, state, waits)| {
            let state = if waits { ActionState::Pending } else { state };
            Change::Action(Box::new(Action { state, ..request(number, &vm(number), "high", "x") }))
        }),
        (0..VMS).prop_map(|number| Change::Snapshot(Box::new(snapshot(
            number,
            &vm(number),
            "manual",
            false
        )))),
        (0..VMS, select(&[0.0, 0.4, 80.0, 1000.0, 1e12][..])).prop_map(|(number, millis)| Change::Restored(
            Box::new(restore(&vm(number), 0, millis, "cold", 1))
        )),
        (-99..99i64, any::<u64>(), any::<u64>()).prop_map(|(time, released, used)| Change::Sample(sample(
            at(time),
            released,
            &[(0, used), (1, used)]
        ))),
    ];
    prop_oneof![
        12 => select(Vec::from_iter(KEYS.split_whitespace())).prop_map(Step::Key),
        4 => change.prop_map(Step::Change),
        2 => (0..70u16, 0..22u16).prop_map(|cell| Step::Mouse(Mouse::Click(cell.into()))),
        1 => select(&[Mouse::WheelUp, Mouse::WheelDown][..]).prop_map(Step::Mouse),
        2 => Just(Step::Feed),
        1 => (0..210u16, 0..55u16).prop_map(|(width, height)| Step::Resize(width, height)),
        1 => (0..100_000u64).prop_map(Step::Wait),
    ]
}

/// The VMs that the screen presents as targets: on a selected or marked row, in a title, or as a subject.
fn shown(console: &mut Console) -> BTreeSet<VmId> {
    let size = std::mem::replace(&mut console.size, (50, 44));
    let screen = console.screen();
    console.size = size;
    let names_target = |row: &&str| row.contains(['▶', '■', '╭']) || row.contains("│ VM      ");
    let rows: String = screen.lines().filter(names_target).collect();
    (0..VMS).filter(|number| rows.contains(&format!("guest{number}"))).map(vm_id).collect()
}

proptest! {
    #![proptest_config(crate::model::seeded(96))]

    #[test]
    fn no_request_is_for_a_vm_other_than_the_one_shown(steps in prop::collection::vec(step(), 60)) {
        let actions = vec![request(1, &vm(1), "high", "x")];
        let snapshots = (0..3).map(|number| snapshot(number, &vm(number), "manual", false)).collect();
        let mut console = Console::over(Overview { actions, snapshots, ..fleet((0..VMS).map(vm).collect()) });
        console.size = (60, 20);
        let mut targets = BTreeSet::new();
        for step in steps {
            let key = match step {
                Step::Key(key) => key,
                Step::Change(change) => { console.change(change); continue }
                Step::Feed => { console.feed_all(); continue }
                Step::Mouse(mouse) => {
                    let had_dialog = console.state.dialog.is_some();
                    prop_assert_eq!(console.send(Message::Mouse(mouse)), []);
                    prop_assert_eq!(console.state.dialog.is_some(), had_dialog);
                    console.draw();
                    continue
                }
                Step::Resize(width, height) => { console.size = (width, height); continue }
                Step::Wait(millis) => { console.wait(Duration::from_millis(millis)); continue }
            };
            // A form or a confirmation keeps the targets that were shown as it opened.
            let is_bound = matches!(console.state.dialog, Some(Dialog::Form(_) | Dialog::Confirm(_)));
            let on_screen = shown(&mut console);
            if !is_bound {
                targets = on_screen.clone();
            }
            let effects = console.press(key);
            for effect in &effects {
                if let Effect::Shell { vm, .. } = effect {
                    prop_assert!(targets.contains(vm));
                }
            }
            for request in requests(effects) {
                match request {
                    Request::Vm(vm, _) => prop_assert!(targets.contains(&vm), "{vm} by {key}"),
                    Request::Action(id, _) => {
                        prop_assert!(on_screen.contains(&console.state.data.actions[&id].vm_id), "{id} by {key}");
                    }
                    _ => {}
                }
            }
        }
    }
}
