//! Answering requests. Both answers go through a dialog that shows the request.

use super::{Step, forms, may_change, refuse, targets};
use crate::model::{Action, ActionId, ActionState, Result};
use crate::tui::data::full_name;
use crate::tui::dialog::{Dialog, Field, Purpose, Scroll};
use crate::tui::state::{Page, State, View};

pub fn review(state: &mut State) -> Step {
    let is_in_queue =
        matches!((&state.page, state.view), (None, View::Approvals) | (Some((Page::Action(_), _)), _));
    if !is_in_queue {
        if let Ok(action) = choose(state) {
            state.actions.reveal(action.id.clone());
        }
        state.show(View::Approvals);
        return Ok(Vec::new());
    }
    may_change(state)?;
    let action = choose(state)?.id.clone();
    state.actions.reveal(action.clone());
    state.dialog = Some(Dialog::Approve { action, scroll: Scroll::default() });
    Ok(Vec::new())
}

pub fn deny(state: &mut State, reason: Option<&str>) -> Step {
    let action = choose(state)?;
    let (action, vm) = (action.id.clone(), full_name(&action.namespace, &action.vm));
    let mut field = Field::new("Reason", "optional");
    field.set(reason.unwrap_or_default());
    let title = format!("Deny the request of {vm}?");
    state.actions.reveal(action.clone());
    forms::open(state, forms::form(title, "deny", vec![field], Purpose::Deny { action, vm }), None)
}

/// The selected request if it waits, or else the selected VM's, or else the most urgent.
fn choose(state: &State) -> Result<&Action> {
    let summary = &state.data.summary;
    if let Some(action) = targets::action(state)
        && (action.state == ActionState::Pending || state.page.is_some())
    {
        return pending(state, &action.id);
    }
    let of_vm = targets::one_vm(state).ok().and_then(|vm| summary.waiting.get(&vm.id));
    match of_vm.filter(|_| state.view != View::Approvals).or(summary.pending.first()) {
        Some(id) => pending(state, id),
        None => refuse("no request is waiting for an answer"),
    }
}

pub fn pending<'a>(state: &'a State, id: &ActionId) -> Result<&'a Action> {
    match state.data.actions.get(id) {
        Some(action) if action.state == ActionState::Pending => Ok(action),
        Some(action) => refuse(format!("that request takes no answer now: its state is {}", action.state)),
        None => refuse("that request is no longer known"),
    }
}
