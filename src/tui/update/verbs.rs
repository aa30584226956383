//! Commands that change the fleet at once, or after a yes.

use super::{Step, jobs, refuse, targets};
use crate::model::lifecycle::Verb;
use crate::model::text::count;
use crate::model::units::Size;
use crate::model::*;
use crate::present;
use crate::tui::command::Command;
use crate::tui::data::full_name;
use crate::tui::dialog::{Confirm, Dialog, Scroll, Target};
use crate::tui::message::{Call, Effect, Exit};
use crate::tui::requests::{Request, VmRequest};
use crate::tui::state::{Page, State, View};

/// Runs the command if it is one of this file's.
pub fn run(state: &mut State, command: Command, argument: Option<&str>) -> Option<Step> {
    Some(match command {
        Command::Hibernate => hibernate(state, HibernateRequest::default()),
        Command::HibernateCold => hibernate(state, HibernateRequest { cold: true, ..Default::default() }),
        Command::Standby => hibernate(state, HibernateRequest { standby: true, ..Default::default() }),
        Command::Archive => hibernate(state, HibernateRequest { archive: true, ..Default::default() }),
        Command::Adopt => adopt(state, argument),
        Command::Restore => restore(state),
        Command::Shell => shell(state),
        Command::GuestLog => guest_log(state),
        Command::Reboot => reboot(state, argument),
        Command::Act => act(state, argument),
        Command::Checkpoint => checkpoint(state),
        Command::Purge => purge(state),
        Command::Reload => reload(state),
        Command::Delete => delete(state),
        Command::Hold => hold(state),
        Command::Release => release(state),
        Command::Recheck => recheck(state),
        Command::Unblock => unblock(state),
        Command::Snapshot => snapshot(state),
        Command::Rollback => rollback(state),
        Command::Verify => verify(state),
        Command::Quit => quit(state),
        _ => return None,
    })
}

/// Each option also does something to a VM that sleeps already.
fn hibernate(state: &mut State, request: HibernateRequest) -> Step {
    let has_option = request != HibernateRequest::default();
    at_once(state, Verb::Hibernate, has_option, VmRequest::Hibernate(request))
}

pub fn adopt(state: &mut State, name: Option<&str>) -> Step {
    let request = name.map_or(Request::ListArchive, |name| Request::Adopt(name.into()));
    jobs::start(state, vec![Call { subject: name.unwrap_or("the archive").into(), request }])
}

pub fn restore(state: &mut State) -> Step {
    at_once(state, Verb::Restore, false, VmRequest::Restore(RestoreRequest::default()))
}

pub fn snapshot(state: &mut State) -> Step {
    at_once(state, Verb::Snapshot, false, VmRequest::Snapshot)
}

fn at_once(state: &mut State, verb: Verb, even_if_done: bool, request: VmRequest) -> Step {
    targets::steady(state)?;
    let targets = targets::changed_by(state, verb, even_if_done)?;
    jobs::start(state, targets.iter().map(|target| target.call(request.clone())).collect())
}

pub fn shell(state: &mut State) -> Step {
    targets::steady(state)?;
    let vm = targets::one_vm(state)?;
    targets::allows(vm, Verb::Restore)?;
    Ok(vec![Effect::Shell { vm: vm.id.clone(), name: vm.full_name().to_string() }])
}

pub fn guest_log(state: &mut State) -> Step {
    let vm = targets::one_vm(state)?.id.clone();
    if !matches!(state.page, Some((Page::GuestLog(..), _))) {
        state.open(Page::GuestLog(vm, None));
    }
    Ok(Vec::new())
}

pub fn hold(state: &mut State) -> Step {
    at_once(state, Verb::Hold, false, VmRequest::Hold)
}

pub fn release(state: &mut State) -> Step {
    targets::steady(state)?;
    let held = targets::those(state, "held", |vm| vm.held)?;
    jobs::start(state, held.iter().map(|target| target.call(VmRequest::Release)).collect())
}

pub fn recheck(state: &mut State) -> Step {
    targets::steady(state)?;
    let running = targets::those(state, "running", |vm| vm.state == VmState::Running)?;
    jobs::start(state, running.iter().map(|target| target.call(VmRequest::Recheck)).collect())
}

pub fn unblock(state: &mut State) -> Step {
    let blocked = targets::those(state, "blocked by a wake check", |vm| vm.blocked.is_some())?;
    let consequence = "It takes work and traffic again, although a required wake check failed.";
    ask_about(state, blocked, ("Unblock", "unblock"), consequence, VmRequest::Unblock)
}

pub fn verify(state: &mut State) -> Step {
    jobs::start(state, vec![Call { subject: "the store".into(), request: Request::Verify }])
}

pub fn reload(state: &mut State) -> Step {
    jobs::start(state, vec![Call { subject: "the configuration".into(), request: Request::Reload }])
}

pub fn checkpoint(state: &mut State) -> Step {
    at_once(state, Verb::Snapshot, false, VmRequest::Checkpoint)
}

pub fn act(state: &mut State, line: Option<&str>) -> Step {
    let Some(line) = line.filter(|line| !line.is_empty()) else {
        return refuse("give a shell line, as in :act make test");
    };
    let request = ActRequest { command: vec![line.into()], ..ActRequest::default() };
    at_once(state, Verb::Restore, true, VmRequest::Act(Box::new(request)))
}

/// `sizes` is its new memory, and perhaps its new disk.
pub fn reboot(state: &mut State, sizes: Option<&str>) -> Step {
    let sizes =
        sizes.unwrap_or_default().split_whitespace().map(str::parse).collect::<Result<Vec<Size>>>()?;
    if sizes.len() > 2 {
        return refuse("give its memory and perhaps its disk, as in :reboot 1GiB 8GiB");
    }
    let request =
        RebootRequest { memory: sizes.first().copied(), disk: sizes.get(1).copied(), ..Default::default() };
    let with: String = sizes
        .iter()
        .zip([", with", " and"])
        .zip(["memory", "disk"])
        .map(|((size, and), of)| format!("{and} {size} of {of}"))
        .collect();
    let consequence =
        format!("Its processes end and its disk boots afresh{with}. A snapshot keeps what this replaces.");
    let vms = targets::changed_by(state, Verb::Reboot, false)?;
    ask_about(state, vms, ("Reboot", "reboot"), &consequence, VmRequest::Reboot(request))
}

pub fn purge(state: &mut State) -> Step {
    let vms = targets::changed_by(state, Verb::Remove, true)?;
    let consequence = "Its memory, disk and snapshots are deleted. This cannot be undone.";
    ask_about(state, vms, ("Delete for good", "delete"), consequence, VmRequest::Purge)
}

pub fn delete(state: &mut State) -> Step {
    let snapshots = targets::snapshots(state);
    if snapshots.is_empty() {
        if !matches!(
            (&state.page, state.view),
            (None, View::Fleet | View::Retention) | (Some((Page::Vm(_), _)), _)
        ) {
            return refuse("only VMs and snapshots can be deleted, each from its own view");
        }
        let consequence = format!(
            "A removed VM can be recovered for a while: filter by state:removed and press {}.",
            state.keymap.label(Command::Recover)
        );
        let vms = targets::changed_by(state, Verb::Remove, false)?;
        return ask_about(state, vms, ("Remove", "remove"), &consequence, VmRequest::Remove);
    }
    if let Some(latest) = snapshots.iter().find(|snapshot| snapshot.latest) {
        return refuse(format!(
            "{} is the latest snapshot of {}, which is never pruned",
            latest.id, latest.vm
        ));
    }
    let snapshots = snapshots.iter().map(|snapshot| snapshot.id.clone()).collect();
    ask_to_prune(state, snapshots, "This cannot be undone.".into())
}

pub fn confirm_prune(state: &mut State, plan: PruneReport) -> Step {
    if plan.removed.is_empty() {
        let call = Call { subject: "the store".into(), request: Request::Prune(PruneRequest::default()) };
        return jobs::start(state, vec![call]);
    }
    if state.dialog.is_some() {
        return refuse("nothing was pruned: another dialog was open when the plan was ready");
    }
    ask_to_prune(state, plan.removed, format!("It frees {} and cannot be undone.", Size(plan.freed_bytes)))
}

/// The request names the snapshots that were shown, so that none taken since goes with them.
fn ask_to_prune(state: &mut State, snapshots: Vec<SnapshotId>, consequence: String) -> Step {
    let subject = count(snapshots.len(), "snapshot");
    let targets = snapshots.iter().map(|id| describe_snapshot(state, id)).collect();
    let title = format!("Delete {subject}?");
    let calls =
        vec![Call { subject, request: Request::Prune(PruneRequest { snapshots, ..Default::default() }) }];
    ask(
        state,
        Confirm {
            title,
            verb: "delete",
            consequence,
            targets,
            warnings: Vec::new(),
            calls,
            scroll: Scroll::default(),
        },
    )
}

pub fn rollback(state: &mut State) -> Step {
    let snapshot = match (&targets::snapshots(state)[..], targets::action(state)) {
        ([snapshot], _) => snapshot.id.clone(),
        ([], Some(Action { snapshot: Some(id), .. })) => id.clone(),
        ([], Some(_)) => return refuse("no snapshot was taken for that request"),
        ([], None) => {
            let vm = targets::one_vm(state)?;
            let Some(latest) = vm.snapshot.clone() else {
                return refuse(format!("{} has no snapshot yet", vm.full_name()));
            };
            state.show(View::Snapshots);
            state.snapshots.marks.clear();
            state.snapshots.reveal(latest);
            state.say(format!(
                "choose a snapshot, then press {} again",
                state.keymap.label(Command::Rollback)
            ));
            return Ok(Vec::new());
        }
        _ => return refuse("a VM rolls back to one snapshot, and several are marked"),
    };
    let vm = targets::one_vm(state)?;
    targets::allows(vm, Verb::Rollback)?;
    let target = Target::of(vm);
    let targets = vec![describe_snapshot(state, &snapshot)];
    let taken_at = state.data.snapshots.get(&snapshot).map(|snapshot| snapshot.created_at);
    let since = taken_at.or(targets::action(state).map(|action| action.created_at)).unwrap_or_default();
    let of_vm = state.data.actions.values().filter(|action| action.vm_id == vm.id);
    let warnings = present::not_undone(of_vm, since);
    let (consequence, request) = match state.data.snapshots.get(&snapshot).map(|snapshot| snapshot.depth) {
        Some(Depth::Workspace) => (
            "Its /workspace goes back to this snapshot, through the gate. Its processes run on.",
            VmRequest::Act(Box::new(ActRequest { restore_workspace: Some(snapshot), ..Default::default() })),
        ),
        _ => (
            "It goes back to this snapshot, and a new one keeps what that replaces. Effects outside the VM remain.",
            VmRequest::Restore(RestoreRequest { snapshot: Some(snapshot) }),
        ),
    };
    let confirm = Confirm {
        title: format!("Roll back {}?", target.name),
        verb: "roll back",
        consequence: consequence.into(),
        targets,
        warnings,
        calls: vec![target.call(request)],
        scroll: Scroll::default(),
    };
    ask(state, confirm)
}

fn describe_snapshot(state: &State, id: &SnapshotId) -> String {
    match state.data.snapshots.get(id) {
        Some(snapshot) => format!(
            "{id} of {} ({}, {})",
            full_name(&snapshot.namespace, &snapshot.vm),
            snapshot.cause,
            snapshot.created_at
        ),
        None => id.to_string(),
    }
}

fn ask_about(
    state: &mut State,
    targets: Vec<Target>,
    (title, word): (&str, &'static str),
    consequence: &str,
    request: VmRequest,
) -> Step {
    let confirm = Confirm {
        title: format!("{title} {}?", targets::describe(&targets)),
        verb: word,
        consequence: consequence.into(),
        calls: targets.iter().map(|target| target.call(request.clone())).collect(),
        targets: targets.into_iter().map(|target| target.name).collect(),
        warnings: Vec::new(),
        scroll: Scroll::default(),
    };
    ask(state, confirm)
}

pub fn ask(state: &mut State, confirm: Confirm) -> Step {
    state.dialog = Some(Dialog::Confirm(confirm));
    Ok(Vec::new())
}

pub fn quit(state: &mut State) -> Step {
    if state.caption.is_some() {
        return Ok(vec![Effect::Exit(Exit::Finish)]);
    }
    let unanswered: usize =
        state.jobs.values().filter(|job| job.total > 1).map(|job| job.total - job.answered).sum();
    if unanswered > 0 && !std::mem::replace(&mut state.quit_was_questioned, true) {
        let key = state.keymap.label(Command::Quit);
        return refuse(format!(
            "{} of a bulk action to go; {key} again quits anyway",
            count(unanswered, "VM")
        ));
    }
    let data = &state.data;
    // Expiries and approvals lapse on timers, which need an orchestrator.
    let has_work = data.status.is_none()
        || !data.vms.is_empty()
        || !state.jobs.is_empty()
        || data.actions.values().any(|action| !action.state.has_ended());
    let exit = if state.stale_since.is_some() {
        Exit::HandOver
    } else if state.embedded && !state.read_only && data.summary.fleet.awake() > 0 {
        state.dialog = Some(Dialog::Quit);
        return Ok(Vec::new());
    } else if state.embedded && !has_work {
        Exit::Stop
    } else {
        Exit::HandOver
    };
    Ok(vec![Effect::Exit(exit)])
}
