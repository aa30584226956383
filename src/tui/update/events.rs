//! What an event from the orchestrator does, beyond changing the data.

use crate::model::{Action, ActionState, Change, Vm, VmState};
use crate::tui::data::KEPT_LOG_LINES;
use crate::tui::list::Item;
use crate::tui::message::Effect;
use crate::tui::state::{State, Tone, View};
use crate::tui::tables::retention;

pub fn apply(state: &mut State, change: Change) -> Vec<Effect> {
    let is_new_request = |action: &Action| {
        let known = state.data.actions.get(&action.id).map(|action| action.state);
        action.state == ActionState::Pending && known != Some(ActionState::Pending)
    };
    let rings = match &change {
        Change::Action(action) => is_new_request(action),
        Change::Overview(overview) => {
            state.data.status.is_some() && overview.actions.iter().any(is_new_request)
        }
        _ => false,
    };
    match change {
        Change::Sample(_) => state.has_new_figures = true,
        Change::Log(_) if state.view != View::Logs => {}
        _ => state.needs_frame = true,
    }
    match &change {
        Change::Overview(_) => {
            state.link_fault = None;
            if state.stale_since.take().is_some() {
                state.announce(Tone::Done, "the orchestrator is back", Vec::new());
            }
            state.invalidate_lists();
        }
        Change::Vm(vm) => vm_changed(state, vm),
        Change::VmDeleted(_) => {
            state.expiring.invalidate();
            state.vms.invalidate();
            state.snapshots.invalidate();
            state.namespaces.invalidate();
        }
        Change::Snapshot(_) | Change::SnapshotDeleted(_) => state.snapshots.invalidate(),
        Change::Restored(_) => state.wakes.invalidate(),
        Change::Action(_) => {
            state.actions.invalidate();
            figures_changed(state);
        }
        Change::Sample(_) => figures_changed(state),
        Change::Progress(notice) => state.progress = Some((state.now, notice.message.clone())),
        Change::Warning(notice) => state.announce(Tone::Warning, &notice.message, Vec::new()),
        Change::Log(_) => {
            let logs = &state.data.logs;
            if logs.len() == KEPT_LOG_LINES && logs.front().is_some_and(|line| state.log.shows(line)) {
                state.log.scroll.drop_line();
            }
        }
        Change::Status(_) | Change::Gap(_) => {}
    }
    state.data.apply(change);
    if rings { vec![Effect::Bell] } else { Vec::new() }
}

fn vm_changed(state: &mut State, vm: &Vm) {
    let data = &state.data;
    let place = |vm: &Vm| {
        let urgency = (
            vm.urgency(data),
            vm.urgency_changes_at(data).filter(|at| state.vms.stale_at.is_none_or(|known| *at < known)),
        );
        (vm.full_name(), vm.parent_id.clone(), vm.state == VmState::Removed, urgency)
    };
    if data.vms.get(&vm.id).map(place) != Some(place(vm)) {
        state.vms.invalidate();
    }
    let countdown = |vm: &Vm| (vm.full_name(), vm.runs_out_at());
    let is_in_usual_order =
        state.expiring.order.filter.is_empty() && state.expiring.order.column == Some(retention::USUAL_ORDER);
    if !is_in_usual_order || data.vms.get(&vm.id).map(countdown) != Some(countdown(vm)) {
        state.expiring.invalidate();
    }
    if vm.state != VmState::Removed && state.awaited.take_if(|name| *name == vm.full_name()).is_some() {
        state.vms.reveal(vm.id.clone());
    }
    if state.snapshots.is_customised() {
        state.snapshots.invalidate();
    }
    figures_changed(state);
}

fn figures_changed(state: &mut State) {
    state.namespaces.invalidate();
    if state.vms.is_customised() {
        state.vms.invalidate();
    }
}
