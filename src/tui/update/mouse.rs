//! The mouse selects, scrolls, opens and changes the view. It never answers a dialog or changes the fleet.

use ratatui::layout::Position;

use super::{Step, inspect, navigate};
use crate::tui::command::{Command, Motion};
use crate::tui::data::Wake;
use crate::tui::dialog::Dialog;
use crate::tui::list::{AnyList, Item};
use crate::tui::message::Mouse;
use crate::tui::state::{Hit, Page, State};

const ROWS_PER_NOTCH: usize = 3;

pub fn handle(state: &mut State, mouse: Mouse) -> Step {
    if !state.takes_mouse {
        return Ok(Vec::new());
    }
    match mouse {
        Mouse::Click(position) if state.dialog.is_none() => click(state, position),
        Mouse::Click(_) => Ok(Vec::new()),
        Mouse::WheelUp => scroll(state, Motion::Up),
        Mouse::WheelDown => scroll(state, Motion::Down),
    }
}

fn click(state: &mut State, position: Position) -> Step {
    let hit = state.hits.borrow().iter().rev().find(|(area, _)| area.contains(position)).map(|(_, hit)| *hit);
    match hit {
        Some(Hit::Tab(view)) => state.show(view),
        Some(Hit::Row(row)) => {
            state.displaced_at = None;
            if state.list().is_some_and(|list| list.select(row)) {
                inspect::details(state)?;
            }
        }
        Some(Hit::Process(row)) => {
            if let Some(vm) = state.inspected().cloned() {
                state.open(Page::Processes(vm));
                state.processes.select(row);
            }
        }
        Some(Hit::Wake(number)) => {
            if let Some(wake) = Wake::find(&state.data, &number) {
                state.open(Page::Wake(Box::new(wake.restore.clone())));
                state.wakes.reveal(number);
            }
        }
        None => {}
    }
    Ok(Vec::new())
}

fn scroll(state: &mut State, motion: Motion) -> Step {
    for _ in 0..ROWS_PER_NOTCH {
        match &mut state.dialog {
            Some(Dialog::Confirm(confirm)) => confirm.scroll.go(motion),
            Some(Dialog::Approve(approving)) => approving.scroll.go(motion),
            Some(Dialog::Form(form)) => form.scroll.go(motion),
            Some(_) => {}
            None => navigate::run(state, Command::Move(motion), None)?,
        }
    }
    Ok(Vec::new())
}
