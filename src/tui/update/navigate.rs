//! Commands that change only what the console shows.

use super::{prompt, refuse, targets};
use crate::model::{Error, LogLevel, Result, VmRef, VmState, text};
use crate::tui::command::Command;
use crate::tui::dialog::{Dialog, Field, Prompt, Scroll};
use crate::tui::list::AnyList;
use crate::tui::review::Review;
use crate::tui::state::{Page, State, View};
use crate::tui::theme::{BUILT_IN, Theme};

pub fn run(state: &mut State, command: Command, argument: Option<&str>) -> Result<()> {
    match command {
        Command::Move(motion) => {
            state.displaced_at = None;
            match (&mut state.page, state.view) {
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
        Command::Details => details(state)?,
        Command::Help | Command::Messages => match (command, &state.page) {
            (Command::Help, Some((Page::Help, _))) | (Command::Messages, Some((Page::Messages, _))) => {
                state.page = None;
            }
            (Command::Help, _) => state.open(Page::Help),
            _ => state.open(Page::Messages),
        },
        Command::Back => back(state),
        Command::Mark | Command::MarkAll
            if !matches!(state.view, View::Fleet | View::Approvals | View::Snapshots) =>
        {
            return refuse("only VMs, requests and snapshots can be marked");
        }
        Command::Mark => list(state)?.toggle_mark(),
        Command::MarkAll => list(state)?.mark_all(),
        Command::Filter => {
            state.page = None;
            match argument {
                Some(filter) => state.set_filter(filter),
                None => {
                    let mut field = Field::default();
                    field.set(&state.filter());
                    state.dialog = Some(Dialog::Filter(field));
                }
            }
        }
        Command::Sort => sort(state, argument)?,
        Command::Reverse => list(state)?.order_mut().reversed ^= true,
        Command::Level => {
            let next = || Ok(after(LogLevel::ALL.iter().rev().copied(), state.log.level));
            let was_audit = std::mem::take(&mut state.log.is_audit);
            if (state.view == View::Logs && !was_audit) || argument.is_some() {
                state.log.level = argument.map_or_else(next, str::parse)?;
            }
            state.log.scroll = Scroll::following();
            state.show(View::Logs);
        }
        Command::Goto => goto(state, argument)?,
        Command::Prompt => {
            let mut typed = Prompt::default();
            prompt::complete(state, &mut typed);
            state.dialog = Some(Dialog::Prompt(typed));
        }
        Command::Theme => {
            let next = after(BUILT_IN.iter().map(|it| it.0), state.theme.name.as_str()).to_owned();
            state.theme = Theme::built_in(argument.unwrap_or(&next), state.theme.abilities)?;
            state.say(format!("theme: {}", state.theme.name));
        }
        _ => {}
    }
    Ok(())
}

/// The one that follows `present`, or else the first.
fn after<T: PartialEq + Copy>(mut all: impl Iterator<Item = T> + Clone, present: T) -> T {
    all.clone().skip_while(|it| *it != present).nth(1).or_else(|| all.next()).unwrap_or(present)
}

fn list(state: &mut State) -> Result<&mut dyn AnyList> {
    let is_covered = state.page.is_some();
    state
        .list()
        .filter(|_| !is_covered)
        .ok_or_else(|| Error::conflict("that key is for lists, and this is not one"))
}

fn details(state: &mut State) -> Result<()> {
    let page = match (&state.page, state.view) {
        (Some(_), _) => return Ok(()),
        (None, View::Fleet) => state.vms.selected().cloned().map(Page::Vm),
        (None, View::Approvals) => {
            let action = state.actions.selected_item(&state.data);
            action.map(|action| Page::Review(Box::new(Review::of(action))))
        }
        (None, View::Snapshots) => state.snapshots.selected().cloned().map(Page::Snapshot),
        (None, View::Latency) => Some(Page::Vm(targets::one_vm(state)?.id.clone())),
        (None, View::Usage) => {
            if let Some(namespace) = state.namespaces.selected().cloned() {
                state.show(View::Fleet);
                state.set_filter(&format!("ns:{namespace}"));
                return Ok(());
            }
            None
        }
        (None, View::Logs) => {
            let entry = state.audit.selected_item(&state.data).filter(|_| state.log.is_audit);
            entry.map(|it| Page::Audit(Box::new(it.clone())))
        }
    };
    state.open(page.ok_or_else(|| Error::conflict("nothing is selected"))?);
    Ok(())
}

fn back(state: &mut State) {
    if state.page.take().is_some() || state.list().is_some_and(|list| list.clear_marks()) {
        return;
    }
    match state.filter().is_empty() {
        true => state.show(View::Fleet),
        false => state.set_filter(""),
    }
}

fn sort(state: &mut State, column: Option<&str>) -> Result<()> {
    let names = prompt::arguments(state, Command::Sort);
    let order = list(state)?.order_mut();
    order.column = match column {
        None => Some(order.column.map_or(0, |it| it + 1)).filter(|&it| it < names.len()),
        Some(wanted) => {
            let found = names.iter().position(|name| name.starts_with(&wanted.to_lowercase()));
            let fault = || Error::invalid(format!("there is no column {}", text::quote(wanted)));
            Some(found.ok_or_else(|| fault().hint(names.join(", ")))?)
        }
    };
    order.reversed = false;
    Ok(())
}

fn goto(state: &mut State, name: Option<&str>) -> Result<()> {
    let wanted: VmRef = name.ok_or_else(|| Error::invalid("goto needs a VM's name"))?.parse()?;
    let found = state.data.vms.values().filter(|vm| vm.state != VmState::Removed).find(|vm| match &wanted {
        VmRef::Id(id) => vm.id == *id,
        VmRef::Name(name) => vm.full_name() == *name,
    });
    let id = found.ok_or_else(|| Error::not_found(format!("there is no VM {wanted}")))?.id.clone();
    state.vms.marks.clear();
    state.vms.reveal(id);
    state.show(View::Fleet);
    Ok(())
}
