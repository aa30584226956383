//! What a key acts on: the open page's subject, or else the marked rows, or else the selected one.

use std::collections::HashSet;
use std::time::Duration;

use super::refuse;
use crate::model::lifecycle::{Transition, Verb, transition};
use crate::model::{Action, Error, Result, Snapshot, Vm, VmId};
use crate::tui::command::Command;
use crate::tui::dialog::Target;
use crate::tui::message::Call;
use crate::tui::requests::{Request, VmRequest};
use crate::tui::state::{Page, State, Tone, View, advice};

/// A key that comes this soon after the selection jumped was meant for the row that went away.
const REACTION_TIME: Duration = Duration::from_millis(400);

impl Target {
    pub fn of(vm: &Vm) -> Self {
        Self { id: vm.id.clone(), name: vm.full_name().to_string() }
    }

    pub fn call(&self, request: VmRequest) -> Call {
        Call { subject: self.name.clone(), request: Request::Vm(self.id.clone(), request) }
    }
}

pub fn action(state: &State) -> Option<&Action> {
    match (&state.page, state.view) {
        (Some((Page::Review(review), _)), _) => state.data.actions.get(&review.action),
        (None, View::Approvals) => state.actions.selected_item(&state.data),
        _ => None,
    }
}

pub fn snapshots(state: &State) -> Vec<&Snapshot> {
    let ids = match (&state.page, state.view) {
        (Some((Page::Snapshot(id), _)), _) => vec![id.clone()],
        (None, View::Snapshots) => state.snapshots.targets(),
        _ => Vec::new(),
    };
    ids.iter().filter_map(|id| state.data.snapshots.get(id)).collect()
}

/// Never empty.
pub fn vms(state: &State) -> Result<Vec<&Vm>> {
    let ids: Vec<VmId> = match (&state.page, state.view) {
        (Some((Page::Vm(id) | Page::Processes(id) | Page::GuestLog(id, _), _)), _) => vec![id.clone()],
        (Some((Page::Wake(wake), _)), _) => vec![wake.vm_id.clone()],
        (None, View::Fleet) if state.vms.is_on_fold() && state.vms.marks.is_empty() => {
            return refuse(format!(
                "that row stands for several forks; {} unfolds them",
                state.keymap.label(Command::Fold)
            ));
        }
        (None, View::Fleet) => state.vms.targets(),
        (None, View::Retention) => state.expiring.targets(),
        (None, View::Latency) => state
            .wakes
            .selected_item(&state.data)
            .map(|wake| wake.restore.vm_id.clone())
            .into_iter()
            .collect(),
        _ => {
            let of_snapshots = snapshots(state).into_iter().map(|snapshot| snapshot.vm_id.clone());
            of_snapshots.chain(action(state).map(|action| action.vm_id.clone())).collect()
        }
    };
    let mut seen = HashSet::new();
    let vms: Vec<&Vm> =
        ids.iter().filter(|id| seen.insert(*id)).filter_map(|id| state.data.vms.get(id)).collect();
    match (vms.is_empty(), ids.is_empty()) {
        (false, _) => Ok(vms),
        (true, false) => refuse("that VM no longer exists"),
        (true, true) if state.data.vms.is_empty() => {
            refuse(format!("there is no VM yet; {} creates one", state.keymap.label(Command::New)))
        }
        (true, true) => refuse(format!(
            "no VM is selected; {} lists them",
            state.keymap.label(Command::Show(View::Fleet))
        )),
    }
}

pub fn one_vm(state: &State) -> Result<&Vm> {
    match vms(state)?[..] {
        [vm] => Ok(vm),
        _ => refuse(format!("that takes one VM; {} clears the marks", state.keymap.label(Command::Back))),
    }
}

/// For keys that act without a dialog.
pub fn steady(state: &State) -> Result<()> {
    match state.displaced_at {
        Some(at) if state.page.is_none() && at <= state.now && state.now.since(at) < REACTION_TIME => {
            refuse("the selected row has just gone, so nothing was done")
        }
        _ => Ok(()),
    }
}

pub fn allows(vm: &Vm, verb: Verb) -> Result<Transition> {
    match transition(vm.state, verb) {
        Transition::Refused(refusal) => Err(refusal.explain(verb, &vm.full_name())),
        decision => Ok(decision),
    }
}

/// The targets that the verb would change. Why each other one is left out goes to the messages page.
pub fn changed_by(state: &mut State, verb: Verb, even_if_done: bool) -> Result<Vec<Target>> {
    let (mut targets, mut skipped) = (Vec::new(), Vec::new());
    for vm in vms(state)? {
        match allows(vm, verb) {
            Ok(Transition::AlreadyThere) if !even_if_done => {
                skipped.push(Error::conflict(format!("{} is already {}", vm.full_name(), vm.state)));
            }
            Ok(_) => targets.push(Target::of(vm)),
            Err(error) => skipped.push(error),
        }
    }
    if targets.is_empty() && skipped.len() == 1 {
        return Err(skipped.remove(0));
    }
    for error in &skipped {
        state.record(Tone::Plain, &format!("skipped: {error}"), advice(error));
    }
    if targets.is_empty() {
        let key = state.keymap.label(Command::Messages);
        return refuse(format!("that applies to no marked VM; {key} says why"));
    }
    Ok(targets)
}

/// The targets that are as `word` says. Never empty.
pub fn those(state: &State, word: &str, is_so: impl Fn(&Vm) -> bool) -> Result<Vec<Target>> {
    let all = vms(state)?;
    let those = Vec::from_iter(all.iter().filter(|vm| is_so(vm)).map(|vm| Target::of(vm)));
    match (&those[..], &all[..]) {
        ([], [vm]) => refuse(format!("{} is not {word}", vm.full_name())),
        ([], _) => refuse(format!("no marked VM is {word}")),
        _ => Ok(those),
    }
}

/// The one name, or how many there are.
pub fn describe(targets: &[Target]) -> String {
    match targets {
        [target] => target.name.clone(),
        _ => format!("{} VMs", targets.len()),
    }
}
