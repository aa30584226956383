//! Stopping, undoing and keeping requests that need no answer from this operator.

use super::approvals::call;
use super::{Step, jobs, refuse, targets, verbs};
use crate::model::{Action, ActionState, Error, Result, text};
use crate::tui::command::Command;
use crate::tui::dialog::{Confirm, Scroll};
use crate::tui::requests::ActionRequest;
use crate::tui::state::{State, View};

pub fn cancel(state: &mut State) -> Step {
    let action = state.request_to_cancel().map_or_else(|| selected(state), Ok)?;
    if action.state.has_ended() {
        return refuse(format!("it is too late to cancel: its state is {}", action.state));
    }
    let mut confirm = Confirm {
        title: format!("Cancel the request of {}?", action.vm_name()),
        verb: "cancel it",
        consequence: "It will not run, and its agent is told so. If it starts first, it is stopped.".into(),
        targets: vec![text::shorten(&action.command, 400).into_owned()],
        warnings: Vec::new(),
        calls: vec![call(action, ActionRequest::Cancel)],
        scroll: Scroll::default(),
    };
    if action.state == ActionState::Running {
        confirm.title = format!("Stop the running command of {}?", action.vm_name());
        confirm.verb = "stop it";
        confirm.consequence = "It is stopped where it is. What it has already done is not undone.".into();
    }
    state.actions.reveal(action.id.clone());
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
        warnings: Vec::new(),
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
