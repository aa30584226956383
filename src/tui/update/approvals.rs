//! Answering requests: approving, denying and amending. Each goes through a dialog that shows the request.

use std::time::Duration;

use super::{Step, forms, jobs, may_change, refuse, review, targets};
use crate::model::units::Limit;
use crate::model::{Action, ActionId, ActionState, AmendRequest, ApproveRequest, DenyRequest, Error, Result};
use crate::tui::command::Command;
use crate::tui::dialog::{Approving, Dialog, Field, Form, Purpose, Scroll};
use crate::tui::message::Call;
use crate::tui::requests::{ActionRequest, Request};
use crate::tui::state::{State, View};

/// A key that is held down repeats within this time, so only a longer pause shows that it was let go.
const KEY_RELEASED_AFTER: Duration = Duration::from_secs(1);

/// Goes to the queue or, from there, opens the approval dialog.
pub fn approve(state: &mut State) -> Step {
    let is_in_queue = state.review().is_some() || (state.page.is_none() && state.view == View::Approvals);
    if !is_in_queue {
        if let Ok(action) = choose(state) {
            state.actions.reveal(action.id.clone());
        }
        state.show(View::Approvals);
        return Ok(Vec::new());
    }
    may_change(state)?;
    let approving = begin(state)?;
    state.dialog = Some(Dialog::Approve(approving));
    Ok(Vec::new())
}

/// The dialog that waits behind the review page, or else a new one for the chosen requests.
fn begin(state: &mut State) -> Result<Approving> {
    let mut ids = choose_all(state)?;
    let total = ids.len();
    let fresh = Approving::of(pending(state, &ids.remove(0))?);
    state.actions.reveal(fresh.action.clone());
    Ok(match review::take_approving(state) {
        Some(earlier) if earlier.revision == fresh.revision => earlier,
        Some(earlier) => Approving { revision: fresh.revision, scroll: Scroll::default(), ..earlier },
        None => Approving { rest: ids, total, ..fresh },
    })
}

/// Shows the next marked request that still waits, if there is one.
pub fn show_next(state: &mut State, done: Approving) {
    let mut rest = done.rest.into_iter();
    let Some(next) = rest.find_map(|id| pending(state, &id).ok().map(Approving::of)) else { return };
    state.page = None;
    state.actions.reveal(next.action.clone());
    let next = Approving { rest: rest.collect(), total: done.total, key_seen_at: Some(state.now), ..next };
    state.dialog = Some(Dialog::Approve(next));
}

/// The `y` of the approval dialog.
pub fn confirm(state: &mut State, mut approving: Approving) -> Step {
    let may_be_held = approving.key_seen_at.is_some_and(|at| state.now.since(at) < KEY_RELEASED_AFTER);
    if may_be_held || !approving.scroll.end_was_shown() {
        if approving.key_seen_at.is_some() {
            approving.key_seen_at = Some(state.now);
        }
        state.dialog = Some(Dialog::Approve(approving));
        return refuse(if may_be_held {
            "this is another request: read it, then press y again"
        } else {
            "read the request to its end before approving it"
        });
    }
    may_change(state)?;
    let action = as_read(state, &approving.action, approving.revision)?;
    if action.confirmation().is_none() {
        let call = approval(state, &approving.action, approving.revision, "", approving.note.clone(), None)?;
        state.actions.marks.remove(&approving.action);
        show_next(state, approving);
        return jobs::start(state, vec![call]);
    }
    let title = format!("Approve the critical request of {}?", action.vm_name());
    let fields = vec![Field::new("VM", "type its name to confirm")];
    let form = forms::form(title, "approve", fields, Purpose::Approve(action.id.clone(), approving.revision));
    forms::open(state, Form { approving: Some(approving), ..form }, None)
}

/// Asks for how long a connection is to be allowed. The dialog's `y` allows it once.
pub fn ask_how_long(state: &mut State, approving: Approving) -> Step {
    may_change(state)?;
    let action = as_read(state, &approving.action, approving.revision)?;
    let title = format!("Allow this connection of {}?", action.vm_name());
    let fields = vec![Field::new("For", "a time such as 1h, or always")];
    let form = forms::form(title, "allow", fields, Purpose::Approve(action.id.clone(), approving.revision));
    forms::open(state, Form { approving: Some(approving), ..form }, None)
}

/// The approval that a form's answers give.
pub fn approval_from(state: &State, id: &ActionId, revision: u32, form: &mut Form) -> Result<Call> {
    let note = form.approving.as_ref().and_then(|approving| approving.note.clone());
    let how_long =
        |typed: &str| if typed.eq_ignore_ascii_case("always") { Ok(Limit::Never) } else { typed.parse() };
    let allow_for = form.read("For", how_long)?;
    approval(state, id, revision, &form.text("VM").unwrap_or_default(), note, allow_for)
}

fn approval(
    state: &State,
    id: &ActionId,
    revision: u32,
    typed: &str,
    note: Option<String>,
    allow_for: Option<Limit>,
) -> Result<Call> {
    let action = as_read(state, id, revision)?;
    let confirm = match action.confirmation() {
        Some(name) if typed != name && typed != action.vm_name().to_string() => {
            return Err(Error::invalid(format!("to approve it, type {name}")));
        }
        needed => needed.map(|_| typed.to_owned()),
    };
    Ok(call(
        action,
        ActionRequest::Approve(ApproveRequest { revision: Some(revision), confirm, note, allow_for }),
    ))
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

/// Goes on from a form that was accepted: back to the approval dialog with a note, or to the next request.
pub fn after_form(state: &mut State, form: Form) {
    let note = form.text("Note");
    let answered = match &form.purpose {
        Purpose::Deny(ids) => &ids[..],
        Purpose::Amend(id) | Purpose::Approve(id, _) => std::slice::from_ref(id),
        _ => &[],
    };
    state.actions.marks.retain(|id| !answered.contains(id));
    match (form.approving, form.purpose) {
        (Some(approving), Purpose::Note(_)) => {
            state.dialog = Some(Dialog::Approve(Approving { note, ..approving }))
        }
        (Some(approving), _) => show_next(state, approving),
        (None, _) => {}
    }
}

pub fn note(state: &mut State, text: Option<&str>) -> Step {
    let approving = begin(state)?;
    ask_for_note(state, approving, text)
}

/// The note does not approve anything: the form returns to the dialog, where `y` is still needed.
pub fn ask_for_note(state: &mut State, approving: Approving, text: Option<&str>) -> Step {
    let action = pending(state, &approving.action)?;
    let mut field = Field::new("Note", "for the requester and the record");
    field.set(approving.note.as_deref().unwrap_or_default());
    let title = format!("A note for the request of {}", action.vm_name());
    let form = forms::form(title, "add it", vec![field], Purpose::Note(action.id.clone()));
    forms::open(state, Form { approving: Some(approving), ..form }, text)
}

pub fn deny(state: &mut State, reason: Option<&str>) -> Step {
    let ids = choose_all(state)?;
    let approving = review::take_approving(state);
    ask_to_deny(state, ids, reason, approving)
}

pub fn ask_to_deny(
    state: &mut State,
    ids: Vec<ActionId>,
    reason: Option<&str>,
    approving: Option<Approving>,
) -> Step {
    let title = match &ids[..] {
        [id] => {
            state.actions.reveal(id.clone());
            format!("Deny the request of {}?", pending(state, id)?.vm_name())
        }
        several => format!("Deny {} requests?", several.len()),
    };
    let mut field = Field::new("Reason", "optional");
    field.set(reason.unwrap_or_default());
    forms::open(
        state,
        Form { approving, ..forms::form(title, "deny", vec![field], Purpose::Deny(ids)) },
        None,
    )
}

/// Leaves out those that were answered while the form was open, unless that is all of them.
pub fn denials(state: &State, ids: &[ActionId], reason: Option<String>) -> Result<Vec<Call>> {
    let request = ActionRequest::Deny(DenyRequest { reason });
    let waiting = ids.iter().filter_map(|id| pending(state, id).ok());
    let calls = Vec::from_iter(waiting.map(|action| call(action, request.clone())));
    if let (Some(id), []) = (ids.first(), &calls[..]) {
        pending(state, id)?;
    }
    Ok(calls)
}

pub fn amend(state: &mut State) -> Step {
    let form = amend_form(choose(state)?)?;
    let approving = review::take_approving(state);
    forms::open(state, Form { approving, ..form }, None)
}

/// Refuses a command that the form would change by merely holding it.
pub fn amend_form(action: &Action) -> Result<Form> {
    if action.is_at_boundary() {
        return refuse("only a command can be amended; deny this, and say in the reason what to change");
    }
    let mut command = Field::new("Command", "a shell line");
    command.set(&action.command);
    let fault = if action.hidden_bytes > 0 {
        Some("a part of its command is redacted")
    } else if command.value() != action.command {
        Some("this form cannot hold its command exactly")
    } else {
        None
    };
    if let Some(fault) = fault {
        return Err(Error::conflict(fault).hint(format!("torpor amend {} -- COMMAND", action.id)));
    }
    let undo = if action.compensation.is_some() { "unchanged" } else { "none, or a shell line" };
    let fields = vec![command, Field::new("Undo", undo), Field::new("Note", "optional")];
    let title = format!("Amend the request of {}", action.vm_name());
    let about = "The new command is rated and dry-run afresh, and then waits for approval. The original can \
                 never run.";
    Ok(Form { about: about.into(), ..forms::form(title, "amend", fields, Purpose::Amend(action.id.clone())) })
}

pub fn amendment(state: &State, id: &ActionId, form: &Form) -> Result<Call> {
    let action = pending(state, id)?;
    let command = form.text("Command").ok_or_else(|| Error::invalid("give the command that is to run"))?;
    let compensate = form.text("Undo");
    if command == action.command && compensate.is_none() {
        return Err(Error::invalid("nothing has been changed"));
    }
    let request = AmendRequest { command: vec![command], compensate, note: form.text("Note") };
    Ok(call(action, ActionRequest::Amend(request)))
}

/// In the queue, the marked requests that wait. Otherwise the one that `choose` gives. Never empty.
fn choose_all(state: &State) -> Result<Vec<ActionId>> {
    if state.page.is_some() || state.view != View::Approvals || state.actions.marks.is_empty() {
        return Ok(vec![choose(state)?.id.clone()]);
    }
    let mut marked = state.actions.targets();
    marked.retain(|id| pending(state, id).is_ok());
    if marked.is_empty() {
        let back = state.keymap.label(Command::Back);
        return refuse(format!("no marked request is waiting for an answer; {back} clears the marks"));
    }
    Ok(marked)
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
