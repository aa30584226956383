//! Commands that choose what a list shows, and in which order.

use super::{Step, prompt, refuse};
use crate::model::{Error, Name, Result, VmId, VmRef, VmState, only_match, text, vm_filter};
use crate::tui::command::{Command, Motion};
use crate::tui::dialog::{Dialog, Field};
use crate::tui::list::AnyList;
use crate::tui::state::{State, View};

/// Runs the command if it is one of this file's.
pub fn run(state: &mut State, command: Command, argument: Option<&str>) -> Option<Step> {
    let outcome = match command {
        Command::Mark => markable(state).map(AnyList::toggle_mark),
        Command::MarkAll => markable(state).map(AnyList::mark_all),
        Command::Filter => filter(state, argument),
        Command::Sort => sort(state, argument),
        Command::Reverse => list(state).map(|list| list.order_mut().reversed ^= true),
        Command::Fold => fold(state),
        Command::Tree => tree(state),
        Command::Namespace => namespace(state, argument),
        Command::SavedView => saved_view(state, argument),
        Command::Goto => goto(state, argument),
        _ => return None,
    };
    Some(outcome.map(|()| Vec::new()))
}

pub fn list(state: &mut State) -> Result<&mut dyn AnyList> {
    let is_covered = state.is_list_covered();
    state
        .list()
        .filter(|_| !is_covered)
        .ok_or_else(|| Error::conflict("that key is for lists, and this is not one"))
}

fn markable(state: &mut State) -> Result<&mut dyn AnyList> {
    let has_targets = matches!(state.view, View::Fleet | View::Approvals | View::Snapshots | View::Retention);
    if !has_targets || state.inspected().is_some() {
        return refuse("only VMs, requests and snapshots can be marked");
    }
    list(state)
}

fn filter(state: &mut State, terms: Option<&str>) -> Result<()> {
    if state.is_list_covered() {
        state.page = None;
    }
    if let Some(terms) = terms {
        return state.set_filter(terms);
    }
    let mut field = Field::default();
    field.set(&state.filter());
    state.filter_history.stop();
    state.dialog = Some(Dialog::Filter(field, None));
    Ok(())
}

fn sort(state: &mut State, column: Option<&str>) -> Result<()> {
    super::inspect::focus_processes(state);
    let names = prompt::arguments(state, Command::Sort);
    let list = list(state)?;
    let order = list.order_mut();
    order.column = match column {
        None => Some(order.column.map_or(0, |index| index + 1)).filter(|&index| index < names.len()),
        Some(wanted) => {
            let found = names.iter().position(|name| name.starts_with(&wanted.to_lowercase()));
            let fault = || Error::invalid(format!("there is no column {}", text::quote(wanted)));
            Some(found.ok_or_else(|| fault().hint(names.join(", ")))?)
        }
    };
    order.saved = None;
    order.reversed = false;
    // Whoever names a column wants to see what leads it.
    if column.is_some() {
        go_to_top(state);
    }
    Ok(())
}

fn go_to_top(state: &mut State) {
    state.refresh();
    if let Some(list) = state.list() {
        list.go(Motion::Top);
    }
}

pub fn fold(state: &mut State) -> Result<()> {
    if state.view != View::Fleet || state.page.is_some() || state.vms.is_customised() {
        return refuse("forks fold in Fleet, while it is neither filtered nor sorted");
    }
    if !state.vms.toggle_fold(&state.data, |id| state.data.summary.forks.contains_key(id)) {
        return refuse("that VM is no fork, and has none");
    }
    Ok(())
}

fn tree(state: &mut State) -> Result<()> {
    state.show(View::Fleet);
    let order = state.vms.order_mut();
    order.is_plain_tree = !order.is_plain_tree;
    order.column = None;
    order.saved = None;
    let remark = if order.is_plain_tree {
        "every VM is listed in its place"
    } else {
        "what needs attention comes first"
    };
    state.say(remark);
    Ok(())
}

fn namespace(state: &mut State, name: Option<&str>) -> Result<()> {
    let known = &state.data.summary.namespaces;
    let is_known = |name: &str| known.keys().any(|namespace| namespace.as_str() == name);
    state.data.namespace = match name {
        Some(name) if is_known(name) => Some(name.parse()?),
        None | Some("all") => None,
        Some(name) => {
            let names = Vec::from_iter(known.keys().map(Name::as_str).chain(["all"])).join(", ");
            return Err(
                Error::not_found(format!("no VM is in the namespace {}", text::quote(name))).hint(names)
            );
        }
    };
    state.invalidate_lists();
    Ok(())
}

/// Without a name, this returns to the whole fleet in its usual order.
fn saved_view(state: &mut State, name: Option<&str>) -> Result<()> {
    let view =
        name.map(|name| vm_filter::find_view(&state.views, name)).transpose()?.cloned().unwrap_or_default();
    state.show(View::Fleet);
    state.set_filter(&view.filter.written)?;
    let order = state.vms.order_mut();
    order.column = None;
    order.saved = view.sort;
    order.reversed = false;
    go_to_top(state);
    Ok(())
}

fn goto(state: &mut State, name: Option<&str>) -> Result<()> {
    let name = name.ok_or_else(|| Error::invalid("goto needs a VM's name"))?;
    let wanted: VmRef = name.parse()?;
    let listed = || state.data.vms.values().filter(|vm| vm.state != VmState::Removed);
    let mut found = listed().find(|vm| wanted == VmRef::Name(vm.full_name()));
    if let (None, Some(beginning)) = (found, VmId::beginning(name)) {
        let ids = listed().map(|vm| &vm.id).filter(|id| id.as_str().starts_with(&beginning));
        found = only_match(name, "VM", ids.collect())?.and_then(|id| state.data.vms.get(id));
    }
    let vm = found.ok_or_else(|| Error::not_found(format!("there is no VM {wanted}")))?;
    let id = vm.id.clone();
    if state.data.namespace.take_if(|namespace| *namespace != vm.namespace).is_some() {
        state.invalidate_lists();
    }
    state.vms.marks.clear();
    state.vms.reveal(id);
    state.show(View::Fleet);
    Ok(())
}
