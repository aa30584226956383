//! The update step: state, a message and the time in; effects out. It does no I/O.

mod actions;
mod approvals;
mod cues;
mod dialogs;
mod events;
mod feeds;
mod forms;
mod inspect;
mod jobs;
mod lists;
mod mouse;
mod navigate;
mod prompt;
mod review;
mod settings;
mod targets;
mod verbs;

use super::command::Command;
use super::keymap::Key;
use super::message::{Effect, Message};
use super::state::{Note, State, Tone, advice};
use crate::model::{Error, ErrorKind, LOCAL_CONTEXT, Result, Timestamp};

/// A step either has effects or says why it does not apply.
type Step = Result<Vec<Effect>>;

pub fn update(state: &mut State, message: Message, now: Timestamp) -> Vec<Effect> {
    state.now = now;
    state.data.now = now;
    state.needs_frame |= !matches!(message, Message::Change(_));
    let step = match message {
        Message::Key(key) => press(state, key),
        Message::Mouse(mouse) => mouse::handle(state, mouse),
        Message::Paste(text) => dialogs::paste(state, &text),
        // A flood of changes is sorted once, by the frame or the key that follows it.
        Message::Change(change) => return events::apply(state, change),
        Message::Disconnected => {
            state.stale_since.get_or_insert(now);
            Ok(Vec::new())
        }
        Message::Unreachable(error) => {
            // Reconnecting will not mend these, so the operator needs to know what will.
            if matches!(error.kind, ErrorKind::Unauthenticated | ErrorKind::Forbidden) {
                state.announce(Tone::Error, &error.message, advice(&error));
            }
            state.link_fault = Some(error);
            Ok(Vec::new())
        }
        Message::Answered { job, subject, result } => jobs::answered(state, job, &subject, result),
        Message::Fed(feed, news) => feeds::take(state, feed, news),
        Message::Cue(cue) => cues::follow(state, cue),
        Message::Failed(error) => {
            state.announce(Tone::Error, &error.message, advice(&error));
            Ok(Vec::new())
        }
        Message::Tick => Ok(Vec::new()),
    };
    settle(state);
    step.unwrap_or_else(|refusal| {
        state.note =
            Some(Note { at: now, tone: Tone::Warning, advice: advice(&refusal), message: refusal.message });
        Vec::new()
    })
}

/// Takes in the changes that have arrived since the last frame.
fn settle(state: &mut State) {
    if state.refresh() {
        state.displaced_at = Some(state.now);
    }
}

fn press(state: &mut State, key: Key) -> Step {
    settle(state);
    state.awaited = None;
    cues::note_key(state, key);
    let dismissed =
        state.note.take().is_some_and(|note| note.tone == Tone::Error && note.until() > state.now);
    let is_searching = state.review().is_some_and(|review| review.search.is_some());
    let command = if is_searching { state.keymap.command_in_search(key) } else { state.keymap.command(key) };
    let step = match (state.dialog.take(), command) {
        (Some(dialog), _) => dialogs::press(state, dialog, key),
        (None, Some(Command::Back)) if dismissed => Ok(Vec::new()),
        (None, Some(command)) => run(state, command, None),
        (None, None) => {
            state.say(format!("{key} does nothing; {} lists the keys", state.keymap.label(Command::Help)));
            Ok(Vec::new())
        }
    };
    // What the operator did to the list is no surprise to them.
    state.refresh();
    step
}

fn run(state: &mut State, command: Command, argument: Option<&str>) -> Step {
    if command.changes_fleet() {
        may_change(state)?;
    }
    if state.review().is_some() && review::handles(command) {
        return review::run(state, command, argument);
    }
    for group in [verbs::run, forms::run, settings::run, lists::run, inspect::run] {
        if let Some(step) = group(state, command, argument) {
            return step;
        }
    }
    match command {
        Command::Approve => approvals::approve(state),
        Command::Note => approvals::note(state, argument),
        Command::Deny => approvals::deny(state, argument),
        Command::Amend => approvals::amend(state),
        Command::Review => review::open_selected(state),
        Command::File(_) | Command::Match(_) => refuse(format!(
            "that is for the review page, which {} opens",
            state.keymap.label(Command::Review)
        )),
        Command::Cancel => actions::cancel(state),
        Command::Compensate => actions::compensate(state),
        Command::Renew => actions::renew(state),
        Command::Next if state.caption.is_none() => refuse("only torpor demo has a next step"),
        Command::Next => Ok(vec![Effect::Next]),
        Command::Start => start_orchestrator(state),
        Command::Context => switch_context(state, argument),
        Command::Mouse => {
            state.takes_mouse = !state.takes_mouse;
            state.say(if state.takes_mouse {
                "the mouse is on"
            } else {
                "the mouse is off, and selects text as usual"
            });
            Ok(vec![Effect::Mouse(state.takes_mouse)])
        }
        Command::Redraw => Ok(vec![Effect::Redraw]),
        _ => navigate::run(state, command, argument).map(|()| Vec::new()),
    }
}

fn may_change(state: &State) -> Result<()> {
    if state.read_only {
        return refuse("this console is read-only");
    }
    if let (Some(_), Some(context)) = (state.stale_since, &state.context) {
        return Err(Error::unavailable(format!("the link to {context} is down, so nothing was sent")));
    }
    if state.stale_since.is_some() {
        let hint = format!("{}, which starts one", state.keymap.label(Command::Start));
        return Err(Error::unavailable("the orchestrator is away, so nothing was asked of it").hint(hint));
    }
    Ok(())
}

fn start_orchestrator(state: &mut State) -> Step {
    if state.read_only {
        return refuse("this console is read-only");
    }
    if state.stale_since.is_none() {
        return refuse("the orchestrator is running");
    }
    if state.context.is_some() {
        return refuse("an orchestrator on another machine cannot be started from here");
    }
    state.say("starting an orchestrator");
    Ok(vec![Effect::StartOrchestrator])
}

fn switch_context(state: &mut State, name: Option<&str>) -> Step {
    if state.caption.is_some() {
        return refuse("the demo has only its own fleet");
    }
    let Some(name) = name else {
        let current = state.context.as_deref().unwrap_or(LOCAL_CONTEXT);
        state.say(format!("this is {current}; the contexts are {}", state.contexts.join(", ")));
        return Ok(Vec::new());
    };
    // While the link is up, their answers are about to come, and would be lost.
    if !state.jobs.is_empty() && state.stale_since.is_none() {
        return refuse("calls to this host are still under way");
    }
    Ok(vec![Effect::SwitchContext(name.into())])
}

fn refuse<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::conflict(why))
}
