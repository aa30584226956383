//! The bottom row: the keys that apply to what is selected, and that the caller's role allows.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::Span;

use super::dialog::trimmed;
use super::put;
use crate::model::lifecycle::{Transition, Verb, transition};
use crate::model::trouble::{self, TroubleKind};
use crate::model::{Action, ActionState, Capability, Error, Permission, Vm, VmState};
use crate::tui::command::{self, Command, Direction, Motion, Spec};
use crate::tui::dialog::{Dialog, Prompt};
use crate::tui::paint::{Paint, fit, fit_parts};
use crate::tui::review::Review;
use crate::tui::state::{Page, View};

/// A hint, with its priority for when not all fit.
type Hint = (u8, Vec<Span<'static>>);

fn hint(paint: &Paint, priority: u8, command: Command, label: &str) -> Hint {
    (priority, paint.hint(&paint.key(command), label).to_vec())
}

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let state = paint.state;
    let width = usize::from(area.width).saturating_sub(1);
    let area = Rect { x: area.x + area.width.min(1), width: width as u16, ..area };
    let fixed = |key: &str, label: &str| (2, paint.hint(key, label).to_vec());
    let mut hints = match (&state.dialog, &state.page) {
        (Some(Dialog::Prompt(prompt)), _) => completions(paint, prompt),
        (Some(Dialog::Filter(_, Some(fault))), _) => {
            return put(fit(explain(paint, fault).into(), width), area, 0, buffer);
        }
        (Some(Dialog::Filter(..)), _) => {
            let examples = Span::styled(filter_examples(paint), paint.theme.dim);
            vec![fixed("Enter", "keep"), fixed("Esc", "clear"), (1, vec![examples])]
        }
        (Some(Dialog::Search(_)), _) => vec![fixed("Enter", "search"), fixed("Esc", "cancel")],
        (Some(_), _) => return,
        (None, None) => offered(paint, state.view),
        (None, Some((page, _))) => {
            [vec![hint(paint, 4, Command::Back, "back")], of_page(paint, page)].concat()
        }
    };
    if state.dialog.is_none() {
        if state.stale_since.is_some() && !state.read_only && state.context.is_none() {
            hints.insert(0, hint(paint, 4, Command::Start, "start"));
        }
        hints.extend([hint(paint, 4, Command::Help, "help"), hint(paint, 4, Command::Quit, "quit")]);
    }
    put(trimmed(fit_parts(hints, width + 2)), area, 0, buffer);
}

fn explain(paint: &Paint, fault: &Error) -> Span<'static> {
    let hint = fault.hint.as_ref().map(|hint| format!("; try: {hint}")).unwrap_or_default();
    Span::styled(paint.glimpse(&format!("{fault}{hint}")), paint.theme.warning)
}

fn filter_examples(paint: &Paint) -> &'static str {
    match paint.state.view {
        _ if paint.state.inspected().is_some() => "text  user:root  cpu>50  memory>100MiB",
        View::Fleet | View::Retention => "text  state:running  cpu>50 or disk>90%  expires<12h  !not",
        View::Events => "text  vm:coder  type:failure|health  by:root  age<1h",
        View::Latency => "text  latency>1s  temperature:cold  age<1h",
        View::Logs if !paint.state.log.is_audit => "",
        _ => "text  ns:team  age<1h  !not",
    }
}

fn of_page(paint: &Paint, page: &Page) -> Vec<Hint> {
    let zoom = hint(paint, 1, Command::Zoom(Direction::Next), "zoom-out");
    match page {
        Page::Vm(_) => {
            [vec![hint(paint, 3, Command::Processes, "processes"), zoom], offered(paint, View::Fleet)]
                .concat()
        }
        Page::Processes(_) => {
            let mut hints =
                vec![hint(paint, 2, Command::Sort, "sort"), hint(paint, 2, Command::Filter, "filter"), zoom];
            if command::all().any(|spec| spec.command == Command::Signal && is_allowed(paint, spec)) {
                hints.insert(0, hint(paint, 3, Command::Signal, "signal"));
            }
            hints
        }
        Page::Review(review) => [review_hints(paint, review), offered(paint, View::Approvals)].concat(),
        Page::Snapshot(_) => offered(paint, View::Snapshots),
        Page::GuestLog(..) => vec![hint(paint, 2, Command::Move(Motion::Bottom), "follow")],
        Page::Wake(_) => vec![hint(paint, 2, Command::Details, "its VM")],
        Page::Event(entry) if entry.vm_id.is_some() => vec![hint(paint, 2, Command::Details, "its VM")],
        Page::Json { .. } => vec![hint(paint, 2, Command::Copy, "copy")],
        Page::Help | Page::Messages | Page::Troubles | Page::Audit(_) | Page::Event(_) => Vec::new(),
    }
}

/// The hints of a view. A page keeps only those that act on its subject.
fn offered(paint: &Paint, view: View) -> Vec<Hint> {
    let state = paint.state;
    let suits_page = |spec: &Spec| {
        (spec.changes_fleet && spec.command != Command::New) || spec.command == Command::Approve
    };
    let specs = command::all()
        .filter(|spec| spec.hinted_in.contains(&view) && (state.page.is_none() || suits_page(spec)));
    let usable = specs.filter(|spec| is_allowed(paint, spec) && applies(paint, view, spec.command));
    let word = |spec: &Spec| {
        let (priority, label) = match (spec.command, view) {
            (Command::Approve, View::Fleet) => (2, "approvals"),
            (Command::Details, View::Approvals) => (2, "review"),
            (Command::Amend | Command::Rollback, View::Approvals) => (1, spec.name),
            (Command::Approve | Command::Deny | Command::Cancel, _) => (3, spec.name),
            (Command::Filter, View::Logs) => (2, "search"),
            (Command::Audit, _) if state.log.is_audit => (2, "log"),
            (
                Command::Release | Command::Allow | Command::Recheck | Command::Unblock | Command::Reboot,
                _,
            ) => (3, spec.name),
            (Command::Retain | Command::Recover, View::Fleet) => (3, spec.name),
            (Command::Fold, _) => (3, "unfold"),
            (Command::Move(Motion::Bottom), _) => (2, "follow"),
            (
                Command::Shell
                | Command::Hold
                | Command::Details
                | Command::Mark
                | Command::Sort
                | Command::Troubles,
                _,
            ) => (1, spec.name),
            _ => (2, spec.name),
        };
        hint(paint, priority, spec.command, label)
    };
    usable.map(word).collect()
}

fn subject_vm<'a>(paint: &Paint<'a>) -> Option<&'a Vm> {
    let (state, data) = (paint.state, paint.data);
    match (state.inspected(), state.view) {
        (Some(id), _) => data.vms.get(id),
        (None, View::Fleet) => state.vms.selected_item(data),
        (None, View::Retention) => state.expiring.selected_item(data),
        (None, _) => None,
    }
}

fn subject_action<'a>(paint: &Paint<'a>) -> Option<&'a Action> {
    match paint.state.review() {
        Some(review) => paint.data.actions.get(&review.action),
        None if paint.state.view == View::Approvals => paint.state.actions.selected_item(paint.data),
        None => None,
    }
}

fn is_allowed(paint: &Paint, spec: &Spec) -> bool {
    let state = paint.state;
    let namespace =
        subject_vm(paint).map(|vm| &vm.namespace).or(subject_action(paint).map(|action| &action.namespace));
    match spec.command {
        Command::Approve if subject_action(paint).is_some() => state.may(Permission::Decide, namespace),
        _ if spec.changes_fleet && (state.read_only || state.stale_since.is_some()) => false,
        Command::New => state.may(spec.permission, None),
        _ => state.may(spec.permission, namespace),
    }
}

/// A key is offered only if it would do something to the selected row.
fn applies(paint: &Paint, view: View, command: Command) -> bool {
    let state = paint.state;
    let (vm, action) = (subject_vm(paint), subject_action(paint));
    let list = if view == View::Retention { &state.expiring } else { &state.vms };
    let has_marks = state.page.is_none() && !list.marks.is_empty();
    let would_change =
        |verb| has_marks || vm.is_some_and(|vm| matches!(transition(vm.state, verb), Transition::To(_)));
    let is_pending = action.is_some_and(|action| action.state == ActionState::Pending);
    match command {
        Command::Fork | Command::Retain | Command::Recover if view == View::Snapshots => true,
        Command::Hibernate => would_change(Verb::Hibernate),
        Command::Restore => would_change(Verb::Restore) && !vm.is_some_and(|vm| vm.held),
        Command::Fork => would_change(Verb::Fork),
        Command::Recover => vm.is_some_and(|vm| vm.deletes_at.is_some()),
        Command::Retain if view == View::Retention => would_change(Verb::Retain),
        Command::Retain => vm.is_some_and(|vm| {
            vm.state == VmState::Hibernated
                && trouble::kinds(vm, state.now).any(|kind| kind == TroubleKind::Expiring)
        }),
        Command::Reboot => {
            vm.is_some_and(|vm| vm.state == VmState::Failed && vm.backend.has(Capability::Reboot))
        }
        Command::Shell | Command::Hold => {
            vm.is_some_and(|vm| !vm.held && matches!(vm.state, VmState::Running | VmState::Hibernated))
        }
        Command::Release => vm.is_some_and(|vm| vm.held),
        Command::Allow => vm.is_some_and(|vm| !vm.refused.is_empty()),
        Command::Recheck | Command::Unblock => vm.is_some_and(|vm| vm.blocked.is_some()),
        Command::Troubles => state.vms.troubled > 0,
        Command::Fold => state.vms.is_on_fold(),
        Command::Approve | Command::Deny if view == View::Approvals => {
            is_pending || !state.actions.marks.is_empty()
        }
        Command::Cancel => action.is_some_and(|action| !action.state.has_ended()) && !is_pending,
        Command::Amend => is_pending && !action.is_some_and(Action::is_at_boundary),
        Command::Compensate => action.is_some_and(Action::can_be_compensated),
        Command::Level | Command::Move(_) => !state.log.is_audit,
        _ => true,
    }
}

fn review_hints(paint: &Paint, review: &Review) -> Vec<Hint> {
    let hint = |priority: u8, commands: &[Command], label: &str| {
        let keys = Vec::from_iter(commands.iter().map(|command| paint.key(*command)));
        (priority, paint.hint(&keys.join(" "), label).to_vec())
    };
    let both = [Direction::Next, Direction::Previous];
    vec![
        hint(3, &both.map(Command::File), "file"),
        match review.search {
            Some(_) => hint(3, &both.map(Command::Match), "match"),
            None => hint(3, &[Command::Filter], "search"),
        },
        hint(2, &[Command::Details], "fold"),
    ]
}

fn completions(paint: &Paint, prompt: &Prompt) -> Vec<Hint> {
    let first = prompt.chosen.unwrap_or(0).saturating_sub(2);
    let mut parts = vec![(2, paint.hint("Tab", "completes").to_vec())];
    for (index, line) in prompt.completions.iter().enumerate().skip(first) {
        let style =
            if prompt.chosen == Some(index) { paint.theme.accent.reversed() } else { paint.theme.text };
        let word = line.rsplit(' ').next().unwrap_or_default();
        parts.push((1, vec![Span::styled(word.to_owned(), style), "  ".into()]));
    }
    let name = prompt.field.value().split(' ').next().unwrap_or_default();
    if let Some(spec) = command::named(name).filter(|_| prompt.completions.len() <= 1) {
        let argument = spec.argument.map(|argument| format!("[{argument}]  ")).unwrap_or_default();
        parts.push((1, vec![Span::styled(format!("{argument}{}", spec.about), paint.theme.dim)]));
    }
    parts
}
