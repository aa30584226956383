//! Answering requests and taking them back. Each goes through a dialog that shows the request.

use super::{Step, forms, jobs, may_change, refuse, targets, verbs};
use crate::model::{Action, ActionId, ActionState, ApproveRequest, Error, Result, text};
use crate::tui::command::Command;
use crate::tui::dialog::{Confirm, Dialog, Field, Purpose, Scroll};
use crate::tui::message::{ActionRequest, Call, Request};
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
    let (action, revision) = choose(state).map(|it| (it.id.clone(), it.revision))?;
    state.actions.reveal(action.clone());
    state.dialog = Some(Dialog::Approve { action, revision, scroll: Scroll::default() });
    Ok(Vec::new())
}

/// The `y` of the approval dialog.
pub fn confirm(state: &mut State, id: ActionId, revision: u32) -> Step {
    may_change(state)?;
    let action = as_read(state, &id, revision)?;
    if action.confirmation().is_none() {
        return jobs::start(state, vec![approval(state, &id, revision, "")?]);
    }
    let title = format!("Approve the critical request of {}?", action.vm_name());
    let fields = vec![Field::new("VM", "type its name to confirm")];
    forms::open(state, forms::form(title, "approve", fields, Purpose::Approve(id, revision)), None)
}

pub fn approval(state: &State, id: &ActionId, revision: u32, typed: &str) -> Result<Call> {
    let action = as_read(state, id, revision)?;
    let confirm = match action.confirmation() {
        Some(name) if typed != name && typed != action.vm_name().to_string() => {
            return Err(Error::invalid(format!("to approve it, type {name}")));
        }
        needed => needed.map(|_| typed.to_owned()),
    };
    Ok(call(action, ActionRequest::Approve(ApproveRequest { revision: Some(revision), confirm, note: None })))
}

fn as_read<'a>(state: &'a State, id: &ActionId, revision: u32) -> Result<&'a Action> {
    let again = state.keymap.label(Command::Approve);
    match pending(state, id)? {
        action if action.revision == revision => Ok(action),
        _ => refuse(format!("that request changed while it was open; {again} shows it afresh")),
    }
}

pub fn call(action: &Action, request: ActionRequest) -> Call {
    Call { subject: action.vm_name().to_string(), request: Request::Action(action.id.clone(), request) }
}

/// The selected request, or else the one that is about to run.
pub fn cancel(state: &mut State) -> Step {
    let about_to_run = state.data.summary.delayed.as_ref().and_then(|id| state.data.actions.get(id));
    let action = match (targets::action(state), about_to_run.filter(|_| state.page.is_none())) {
        (Some(action), _) if action.is_waiting() => action,
        (Some(action), None) => {
            return refuse(format!("it is too late to cancel: its state is {}", action.state));
        }
        (_, Some(action)) => action,
        (None, None) => about_to_run.map_or_else(|| selected(state), Ok)?,
    };
    let confirm = Confirm {
        title: format!("Cancel the request of {}?", action.vm_name()),
        verb: "cancel it",
        consequence: "It will not run, and its agent is told so.".into(),
        targets: vec![text::shorten(&action.command, 400).into_owned()],
        calls: vec![call(action, ActionRequest::Cancel)],
        scroll: Scroll::default(),
    };
    verbs::ask(state, confirm)
}

pub fn compensate(state: &mut State) -> Step {
    let action = selected(state)?;
    let undo = match &action.compensation {
        Some(undo) if action.can_be_compensated() => undo,
        None => return refuse("that request has no compensating command"),
        Some(_) if action.started_at.is_none() => return refuse("that request has not run"),
        Some(_) if !action.state.has_ended() => return refuse("that request is still running"),
        Some(undo) => return refuse(format!("its compensation cannot run: its state is {}", undo.state)),
    };
    let confirm = Confirm {
        title: format!("Compensate the request of {}?", action.vm_name()),
        verb: "run it",
        consequence: format!("To undo {}, this runs now:", text::shorten(&action.command, 200)),
        targets: vec![undo.command.clone()],
        calls: vec![call(action, ActionRequest::Compensate)],
        scroll: Scroll::default(),
    };
    verbs::ask(state, confirm)
}

pub fn renew(state: &mut State) -> Step {
    targets::steady(state)?;
    let call = call(selected(state)?, ActionRequest::Renew);
    jobs::start(state, vec![call])
}

fn selected(state: &State) -> Result<&Action> {
    let key = state.keymap.label(Command::Show(View::Approvals));
    targets::action(state).ok_or_else(|| Error::conflict(format!("no request is selected; {key} lists them")))
}

pub fn deny(state: &mut State, reason: Option<&str>) -> Step {
    let action = choose(state)?;
    let (action, vm) = (action.id.clone(), action.vm_name());
    let mut field = Field::new("Reason", "optional");
    field.set(reason.unwrap_or_default());
    let title = format!("Deny the request of {vm}?");
    state.actions.reveal(action.clone());
    forms::open(state, forms::form(title, "deny", vec![field], Purpose::Deny(action)), None)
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
