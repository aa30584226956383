//! Keys and pasted text while a dialog is open. No key reaches the view behind it.

use crossterm::event::KeyCode;

use super::{Step, actions, approvals, forms, jobs, may_change, prompt, review};
use crate::tui::command::{Command, Direction, Motion};
use crate::tui::dialog::{Approving, Dialog, Field, Form, Scroll};
use crate::tui::keymap::Key;
use crate::tui::message::{Call, Effect, Exit};
use crate::tui::requests::Request;
use crate::tui::state::State;

/// The dialog has been taken out of the state, so it closes unless it is put back.
pub fn press(state: &mut State, mut dialog: Dialog, key: Key) -> Step {
    let is_enter = key.code == KeyCode::Enter;
    let declines = is_enter || key.is('n') || key.is('N') || key.is('q');
    let step = Ok(Vec::new());
    match dialog {
        Dialog::Filter(..) if key.cancels() => return state.set_filter("").and(step),
        Dialog::Form(form) if key.cancels() => {
            state.dialog = form.approving.map(Dialog::Approve);
            return step;
        }
        _ if key.cancels() => return step,

        Dialog::Search(field) if is_enter => return review::search(state, field.value()),
        Dialog::Search(ref mut field) => field.edit(key),

        Dialog::Filter(field, None) if is_enter => {
            state.filter_history.remember(field.value());
            return step;
        }
        Dialog::Filter(ref mut field, ref mut fault) => {
            edit_filter(state, field, key);
            *fault = state.set_filter(field.value()).err();
        }
        Dialog::Prompt(typed) if is_enter => {
            state.command_history.remember(typed.field.value());
            return prompt::submit(state, typed.field.value());
        }
        Dialog::Prompt(ref mut typed) => prompt::edit(state, typed, key),

        Dialog::Form(form) if is_enter => return forms::submit(state, *form),
        Dialog::Form(ref mut form) => match key.code {
            KeyCode::Tab | KeyCode::Down => form.focus = (form.focus + 1) % form.fields.len(),
            KeyCode::PageDown => form.scroll.go(Motion::PageDown),
            KeyCode::PageUp => form.scroll.go(Motion::PageUp),
            KeyCode::BackTab | KeyCode::Up => {
                form.focus = (form.focus + form.fields.len() - 1) % form.fields.len()
            }
            _ => {
                form.fields[form.focus].edit(key);
                form.error = None;
            }
        },

        Dialog::Approve(approving) if key.is('n') => {
            approvals::show_next(state, approving);
            return step;
        }
        Dialog::Confirm(_) | Dialog::Approve(_) if declines => return step,
        Dialog::Confirm(confirm) if key.is('y') => {
            may_change(state)?;
            return jobs::start(state, confirm.calls);
        }
        Dialog::Confirm(ref mut confirm) => scroll_by(state, &mut confirm.scroll, key),

        Dialog::Approve(approving) if key.is('y') => return approvals::confirm(state, approving),
        Dialog::Approve(approving) => return press_in_approval(state, approving, key),

        Dialog::Quit if key.is('h') => {
            may_change(state)?;
            return jobs::start(state, vec![Call { subject: "every VM".into(), request: Request::Stop }]);
        }
        Dialog::Quit if key.is('k') || is_enter => return Ok(vec![Effect::Exit(Exit::HandOver)]),
        Dialog::Quit => {}
    }
    state.dialog = Some(dialog);
    step
}

/// Up recalls an earlier filter while the field is empty or holds a recalled one. Otherwise it moves in the list.
fn edit_filter(state: &mut State, field: &mut Field, key: Key) {
    let (direction, motion) = match key.code {
        KeyCode::Up => (Direction::Previous, Motion::Up),
        KeyCode::Down => (Direction::Next, Motion::Down),
        _ => {
            state.filter_history.stop();
            return field.edit(key);
        }
    };
    if field.value().is_empty() || state.filter_history.is_recalling() {
        if let Some(line) = state.filter_history.step(direction) {
            field.set(line);
        }
    } else if let Some(list) = state.list() {
        list.go(motion);
    }
}

/// The keys that neither approve nor decline.
fn press_in_approval(state: &mut State, mut approving: Approving, key: Key) -> Step {
    let id = approving.action.clone();
    let mut step = Ok(Vec::new());
    if key.is('t') && state.data.actions.get(&id).is_some_and(|action| action.connection.is_some()) {
        return approvals::ask_how_long(state, approving);
    }
    match state.keymap.command(key) {
        Some(Command::Review) => return review::open(state, &id, Some(approving)),
        Some(Command::Note) => return approvals::ask_for_note(state, approving, None),
        Some(Command::Deny) => return approvals::ask_to_deny(state, vec![id], None, Some(approving)),
        Some(Command::Amend) => match approvals::amend_form(approvals::pending(state, &id)?) {
            Ok(form) => return forms::open(state, Form { approving: Some(approving), ..form }, None),
            Err(error) => step = Err(error),
        },
        // The banner offers this key for what is about to run, also while a dialog is open.
        Some(Command::Cancel) if state.data.about_to_run().is_some() => {
            may_change(state)?;
            return actions::cancel(state);
        }
        _ => scroll_by(state, &mut approving.scroll, key),
    }
    state.dialog = Some(Dialog::Approve(approving));
    step
}

fn scroll_by(state: &State, scroll: &mut Scroll, key: Key) {
    match state.keymap.command(key) {
        Some(Command::Move(motion) | Command::ScrollRequest(motion)) => scroll.go(motion),
        _ if key.is(' ') => scroll.go(Motion::PageDown),
        _ => {}
    }
}

pub fn paste(state: &mut State, text: &str) -> Step {
    let mut dialog = state.dialog.take();
    match &mut dialog {
        Some(Dialog::Filter(field, fault)) => {
            field.paste(text);
            *fault = state.set_filter(field.value()).err();
            state.refresh();
        }
        Some(Dialog::Search(field)) => field.paste(text),
        Some(Dialog::Prompt(typed)) => {
            typed.field.paste(text);
            prompt::complete(state, typed);
        }
        Some(Dialog::Form(form)) => form.fields[form.focus].paste(text),
        _ => state.say("pasted text is ignored here"),
    }
    state.dialog = dialog;
    Ok(Vec::new())
}
