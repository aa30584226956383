//! Commands that move between views and pages, and within them.

use std::mem::discriminant;

use super::lists::list;
use super::{prompt, refuse};
use crate::model::{LogLevel, Result};
use crate::tui::command::Command;
use crate::tui::dialog::{Dialog, Prompt, Scroll};
use crate::tui::state::{Page, State, View};
use crate::tui::theme::{BUILT_IN, Theme};

pub fn run(state: &mut State, command: Command, argument: Option<&str>) -> Result<()> {
    match command {
        Command::Move(motion) => {
            state.displaced_at = None;
            match (&mut state.page, state.view) {
                (Some((Page::Processes(_), _)), _) => list(state)?.go(motion),
                (Some((_, scroll)), _) => scroll.go(motion),
                (None, View::Logs) if !state.log.is_audit => state.log.scroll.go(motion),
                (None, _) => list(state)?.go(motion),
            }
        }
        Command::ScrollRequest(motion) => match (&mut state.page, state.view) {
            (Some((_, scroll)), _) => scroll.go(motion),
            (None, View::Approvals) => state.evidence.1.go(motion),
            _ => return refuse("that key scrolls a request in Approvals"),
        },
        Command::Audit => {
            state.log.is_audit = !(state.log.is_audit && state.view == View::Logs && state.page.is_none());
            state.show(View::Logs);
        }
        Command::Show(view) => state.show(view),
        Command::NextView => state.show(after(View::ALL.iter().copied(), state.view)),
        Command::PreviousView => state.show(after(View::ALL.iter().rev().copied(), state.view)),
        Command::Help => toggle(state, Page::Help),
        Command::Messages => toggle(state, Page::Messages),
        Command::Troubles => {
            state.view = View::Fleet;
            toggle(state, Page::Troubles);
        }
        Command::Graphs => {
            state.shows_graphs = !state.shows_graphs;
            state.show(View::Fleet);
        }
        Command::Back => back(state)?,
        Command::Level => {
            let next = || Ok(after(LogLevel::ALL.iter().rev().copied(), state.log.level));
            let was_audit = std::mem::take(&mut state.log.is_audit);
            if (state.view == View::Logs && !was_audit) || argument.is_some() {
                state.log.level = argument.map_or_else(next, str::parse)?;
            }
            state.log.scroll = Scroll::following();
            state.show(View::Logs);
        }
        Command::Prompt => {
            let mut typed = Prompt::default();
            prompt::complete(state, &mut typed);
            state.command_history.stop();
            state.dialog = Some(Dialog::Prompt(typed));
        }
        Command::Theme => {
            let next = after(BUILT_IN.iter().map(|(name, _)| *name), state.theme.name.as_str()).to_owned();
            state.theme = Theme::built_in(argument.unwrap_or(&next), state.theme.abilities)?;
            state.say(format!("theme: {}", state.theme.name));
        }
        _ => {}
    }
    Ok(())
}

/// The one that follows `present`, or else the first.
fn after<T: PartialEq + Copy>(mut all: impl Iterator<Item = T> + Clone, present: T) -> T {
    all.clone().skip_while(|other| *other != present).nth(1).or_else(|| all.next()).unwrap_or(present)
}

/// Opens a page, or closes it if it is open.
fn toggle(state: &mut State, page: Page) {
    if state.page.as_ref().is_some_and(|(open, _)| discriminant(open) == discriminant(&page)) {
        state.page = None;
    } else {
        state.open(page);
    }
}

fn back(state: &mut State) -> Result<()> {
    if let Some((Page::Processes(vm), _)) = &state.page {
        if !state.processes.order.filter.is_empty() {
            return state.set_filter("");
        }
        state.open(Page::Vm(vm.clone()));
        return Ok(());
    }
    if state.page.take().is_some() || state.list().is_some_and(|list| list.clear_marks()) {
        return Ok(());
    }
    if !state.filter().is_empty() {
        return state.set_filter("");
    }
    state.show(View::Fleet);
    Ok(())
}
