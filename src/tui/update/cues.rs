//! Follows the demo's cues, without taking the screen from a viewer who is using it.

use std::time::Duration;

use super::Step;
use crate::tui::command::Command;
use crate::tui::keymap::Key;
use crate::tui::message::Cue;
use crate::tui::state::State;

const LEFT_ALONE: Duration = Duration::from_secs(10);

pub fn note_key(state: &mut State, key: Key) {
    let asks_for_more = state.dialog.is_none() && state.keymap.command(key) == Some(Command::Next);
    if let Some(caption) = &mut state.caption {
        caption.last_key = (!asks_for_more).then_some(state.now);
    }
}

pub fn follow(state: &mut State, cue: Cue) -> Step {
    let caption = state.caption.get_or_insert_default();
    let is_in_use = state.dialog.is_some() || caption.last_key.is_some_and(|at| state.now < at + LEFT_ALONE);
    match cue {
        Cue::Step { number, of, title } => {
            caption.number = number;
            caption.of = of;
            caption.title = title;
            caption.text.clear();
        }
        Cue::Say(text) => caption.text = text,
        Cue::Quote(quote) => caption.quote = quote,
        Cue::Waits(waits) => caption.waits = waits,
        Cue::Show(_) | Cue::Select(_) if is_in_use => {}
        Cue::Show(view) => {
            state.show(view);
            state.displaced_at = Some(state.now);
        }
        Cue::Select(vm) => {
            state.vms.reveal(vm);
            state.displaced_at = Some(state.now);
        }
    }
    Ok(Vec::new())
}
