//! Commands that look more closely: at a row, a guest's processes, a wake, or another stretch of time.

use super::{Step, lists, refuse, targets, verbs};
use crate::model::units::Span;
use crate::model::{Error, KillRequest, Result, VmState, parse_signal, signal_name, text};
use crate::tui::command::{Command, Direction};
use crate::tui::data::Wake;
use crate::tui::dialog::{Confirm, Scroll, Target};
use crate::tui::list::Item;
use crate::tui::message::Effect;
use crate::tui::requests::VmRequest;
use crate::tui::review::Review;
use crate::tui::state::{Page, State, View};
use crate::tui::zoom::{SPANS, Zoom};

/// Runs the command if it is one of this file's.
pub fn run(state: &mut State, command: Command, argument: Option<&str>) -> Option<Step> {
    let outcome = match command {
        Command::Signal => return Some(signal(state, argument)),
        Command::Copy => return Some(copy(state)),
        Command::Details => details(state),
        Command::Processes => processes(state),
        Command::Json => json(state),
        Command::Slowest => slowest(state),
        Command::Zoom(direction) => zoom(state, direction),
        Command::SetZoom => set_zoom(state, argument),
        _ => return None,
    };
    Some(outcome.map(|()| Vec::new()))
}

pub fn details(state: &mut State) -> Result<()> {
    let data = &state.data;
    let page = match (&state.page, state.view) {
        (Some((Page::Wake(wake), _)), _) => Some(Page::Vm(wake.vm_id.clone())),
        (Some((Page::Event(entry), _)), _) if entry.vm_id.is_some() => entry.vm_id.clone().map(Page::Vm),
        (Some(_), _) => return Ok(()),
        (None, View::Fleet) if state.vms.is_on_fold() => return lists::fold(state),
        (None, View::Fleet) => state.vms.selected().cloned().map(Page::Vm),
        (None, View::Retention) => state.expiring.selected().cloned().map(Page::Vm),
        (None, View::Approvals) => {
            state.actions.selected_item(data).map(|action| Page::Review(Box::new(Review::of(action))))
        }
        (None, View::Snapshots) => state.snapshots.selected().cloned().map(Page::Snapshot),
        (None, View::Latency) => {
            state.wakes.selected_item(data).map(|wake| Page::Wake(Box::new(wake.restore.clone())))
        }
        (None, View::Events) => {
            state.events.selected_item(data).map(|entry| Page::Event(Box::new(entry.clone())))
        }
        (None, View::Usage) => {
            if let Some(namespace) = state.namespaces.selected().cloned() {
                state.show(View::Fleet);
                return state.set_filter(&format!("ns:{namespace}"));
            }
            None
        }
        (None, View::Logs) if state.log.is_audit => {
            state.audit.selected_item(data).map(|entry| Page::Audit(Box::new(entry.clone())))
        }
        (None, View::Logs) => None,
    };
    state.open(page.ok_or_else(|| Error::conflict("nothing is selected"))?);
    Ok(())
}

fn processes(state: &mut State) -> Result<()> {
    let vm = targets::one_vm(state)?.id.clone();
    let is_open = matches!(state.page, Some((Page::Processes(_), _)));
    state.open(if is_open { Page::Vm(vm) } else { Page::Processes(vm) });
    Ok(())
}

/// On a VM's page, gives the keys to its processes. Returns whether they did not have them.
pub fn focus_processes(state: &mut State) -> bool {
    let Some((Page::Vm(vm), _)) = &state.page else { return false };
    state.open(Page::Processes(vm.clone()));
    true
}

fn signal(state: &mut State, name: Option<&str>) -> Step {
    let signal = parse_signal(name.unwrap_or("TERM"))?;
    let key = state.keymap.label(Command::Signal);
    if !matches!(state.page, Some((Page::Processes(_), _))) {
        processes(state)?;
        state.say(format!("choose a process, then press {key} again"));
        return Ok(Vec::new());
    }
    let vm = targets::one_vm(state)?;
    let process = state.processes.selected_item(&state.data).filter(|_| vm.state == VmState::Running);
    let Some(process) = process else { return refuse("no process is selected") };
    let request = KillRequest { pid: process.pid, signal, started: Some(process.started) };
    let confirm = Confirm {
        title: format!("Signal a process in {}?", vm.full_name()),
        verb: "send it",
        consequence: format!(
            "This sends {}. For another signal, type one as in :signal KILL.",
            signal_name(signal)
        ),
        targets: vec![format!("{} {}", process.pid, text::shorten(&process.command, 200))],
        warnings: Vec::new(),
        calls: vec![Target::of(vm).call(VmRequest::Kill(request))],
        scroll: Scroll::default(),
    };
    verbs::ask(state, confirm)
}

/// What the open page is about, or else the selected row: as it is copied, and as JSON.
fn subject(state: &mut State) -> Result<(String, String)> {
    fn describe(item: Option<&impl Item>) -> Option<(String, String)> {
        Some((item?.copied(), serde_json::to_string_pretty(item?).ok()?))
    }
    let data = &state.data;
    let described = match &state.page {
        Some((Page::Vm(id) | Page::GuestLog(id, _), _)) => describe(data.vms.get(id)),
        Some((Page::Review(review), _)) => describe(data.actions.get(&review.action)),
        Some((Page::Snapshot(id), _)) => describe(data.snapshots.get(id)),
        Some((Page::Audit(entry), _)) => describe(Some(&**entry)),
        Some((Page::Event(entry), _)) => describe(Some(&**entry)),
        Some((Page::Wake(restore), _)) => describe(Some(&Wake::earlier((**restore).clone()))),
        Some((Page::Json { text, .. }, _)) => Some((text.clone(), text.clone())),
        Some((Page::Help | Page::Messages | Page::Troubles, _)) => None,
        Some((Page::Processes(_), _)) | None => {
            state.list_and_data().and_then(|(list, data)| list.describe_selected(data))
        }
    };
    described.ok_or_else(|| Error::conflict("nothing is selected"))
}

fn json(state: &mut State) -> Result<()> {
    if matches!(state.page, Some((Page::Json { .. }, _))) {
        state.page = None;
        return Ok(());
    }
    let (title, text) = subject(state)?;
    state.open(Page::Json { title, text });
    Ok(())
}

fn copy(state: &mut State) -> Step {
    let (copied, _) = subject(state)?;
    let is_json = matches!(state.page, Some((Page::Json { .. }, _)));
    // What is pasted into a shell must not hold a guest's line ends or escapes.
    let copied = if is_json { text::escape_json(&copied) } else { text::escape(&copied).into_owned() };
    let what = if is_json { "the JSON".into() } else { text::shorten(&copied, 60) };
    state.say(format!("copied {what}"));
    Ok(vec![Effect::Copy(copied)])
}

/// Selects the slowest wake on the graph or, from the wake that this selected last, the next slower.
fn slowest(state: &mut State) -> Result<()> {
    let from = state.now.before(state.zoom.of_wakes(&state.data).span);
    let mut wakes = Vec::from_iter(state.data.all_wakes().filter(|wake| wake.restore.at >= from));
    wakes.sort_by(|a, b| b.restore.latency_ms.total_cmp(&a.restore.latency_ms));
    let last = wakes.iter().position(|wake| {
        Some(wake.number) == state.last_slowest && state.wakes.selected() == Some(&wake.number)
    });
    let next = last.and_then(|position| wakes.get(position + 1)).or(wakes.first());
    let number = next.ok_or_else(|| Error::conflict("the graph shows no wake"))?.number;
    state.last_slowest = Some(number);
    state.wakes.reveal(number);
    state.show(View::Latency);
    Ok(())
}

fn zoom(state: &mut State, direction: Direction) -> Result<()> {
    let data = &state.data;
    let shown = match state.view {
        _ if state.inspected().is_some() => state.zoom.of_vm(data),
        View::Latency => state.zoom.of_wakes(data),
        _ => state.zoom.of_host(data),
    };
    use_zoom(state, Zoom::step(shown.span, direction));
    Ok(())
}

fn set_zoom(state: &mut State, span: Option<&str>) -> Result<()> {
    let span = span.map(str::parse::<Span>).transpose()?;
    let [shortest, .., longest] = SPANS.map(Span);
    if span.is_some_and(|span| span < shortest || span > longest) {
        return Err(Error::invalid(format!("graphs show from {shortest} to {longest}")));
    }
    use_zoom(state, Zoom(span.map(|span| span.0)));
    Ok(())
}

fn use_zoom(state: &mut State, zoom: Zoom) {
    state.zoom = zoom;
    match zoom.0 {
        Some(span) => state.say(format!(
            "graphs show the last {}; {} fits them again",
            Span(span),
            state.keymap.label(Command::SetZoom)
        )),
        None => state.say("graphs show as long a time as their data fills"),
    }
}
