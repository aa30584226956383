//! Keys and pasted text while a dialog is open. No key reaches the view behind it.

use crossterm::event::KeyCode;

use super::{Step, approvals, forms, jobs, may_change, prompt, refuse};
use crate::tui::command::{Command, Motion};
use crate::tui::dialog::{Dialog, Scroll};
use crate::tui::keymap::Key;
use crate::tui::message::{Call, Effect, Exit, Request};
use crate::tui::state::State;

/// The dialog has been taken out of the state, so it closes unless it is put back.
pub fn press(state: &mut State, mut dialog: Dialog, key: Key) -> Step {
    let is_enter = key.code == KeyCode::Enter;
    let declines = is_enter || key.is('n') || key.is('N') || key.is('q');
    let mut step = Ok(Vec::new());
    match dialog {
        Dialog::Filter(_) if key.cancels() => {
            state.set_filter("");
            return step;
        }
        _ if key.cancels() => return step,

        Dialog::Filter(_) if is_enter => return step,
        Dialog::Filter(ref mut field) => match (key.code, state.list()) {
            (KeyCode::Up, Some(list)) => list.go(Motion::Up),
            (KeyCode::Down, Some(list)) => list.go(Motion::Down),
            _ => {
                field.edit(key);
                state.set_filter(field.value());
            }
        },

        Dialog::Prompt(typed) if is_enter => return prompt::submit(state, typed.field.value()),
        Dialog::Prompt(ref mut typed) => prompt::edit(state, typed, key),

        Dialog::Form(form) if is_enter => return forms::submit(state, form),
        Dialog::Form(ref mut form) => match key.code {
            KeyCode::Tab | KeyCode::Down => form.focus = (form.focus + 1) % form.fields.len(),
            KeyCode::BackTab | KeyCode::Up => {
                form.focus = (form.focus + form.fields.len() - 1) % form.fields.len()
            }
            _ => {
                form.fields[form.focus].edit(key);
                form.error = None;
            }
        },

        Dialog::Confirm(_) | Dialog::Approve { .. } if declines => return step,
        Dialog::Confirm(confirm) if key.is('y') => {
            may_change(state)?;
            return jobs::start(state, confirm.calls);
        }
        Dialog::Confirm(ref mut confirm) => scroll_by(state, &mut confirm.scroll, key),

        Dialog::Approve { action, revision, scroll } if key.is('y') && scroll.end_was_shown() => {
            return approvals::confirm(state, action, revision);
        }
        Dialog::Approve { .. } if key.is('y') => {
            step = refuse("read the request to its end before approving it")
        }
        Dialog::Approve { action, .. } if state.keymap.command(key) == Some(Command::Deny) => {
            approvals::pending(state, &action)?;
            state.actions.reveal(action);
            state.refresh();
            return super::run(state, Command::Deny, None);
        }
        Dialog::Approve { ref mut scroll, .. } => scroll_by(state, scroll, key),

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

fn scroll_by(state: &State, scroll: &mut Scroll, key: Key) {
    match state.keymap.command(key) {
        Some(Command::Move(motion)) => scroll.go(motion),
        _ if key.is(' ') => scroll.go(Motion::PageDown),
        _ => {}
    }
}

pub fn paste(state: &mut State, text: &str) -> Step {
    let mut dialog = state.dialog.take();
    match &mut dialog {
        Some(Dialog::Filter(field)) => {
            field.paste(text);
            state.set_filter(field.value());
            state.refresh();
        }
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
