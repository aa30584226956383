//! Decides what happens to a request. This is a pure function, so its rules are tested without any VM.

use super::{ArchiveStep, Connect, Request, Sleep, SleepReason, Timer};
use crate::fleet::record::{Lifecycle, VmRecord};
use crate::model::lifecycle::{self, Transition, Verb};
use crate::model::{Capability, Error, VmState};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Disposition {
    /// The request becomes the VM's operation.
    Start,
    /// The request is decided again when the operation under way has ended.
    Enqueue,
    /// The operation under way does just what the request asks, so both get its outcome.
    JoinCurrent,
    /// The request needs nothing that an operation owns, and is answered beside it.
    Inline,
    /// The request goes to the front of the queue, and the operation stops at its next safe point.
    Preempt,
    /// The VM is already as the request asks.
    AlreadyDone,
    Refuse(Refusal),
}

/// The kind of work that a VM's actor is doing.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    Create,
    Wake,
    /// Brings the guest to where it takes work, by a wake or by its checks.
    Check,
    Hibernate(Sleep),
    /// Puts the VM to sleep in a way that no other request can share.
    Sleep,
    /// Takes a snapshot or changes a record. The guest can be used meanwhile.
    Background,
    /// Ends or replaces the guest, or works on a VM that has none.
    Exclusive,
    /// Any operation, once a request waits to overtake it.
    Overtaken,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Refusal {
    State(Verb, lifecycle::Refusal),
    Held(Verb),
    Adopted(Verb),
    /// The guest has failed a wake check.
    Blocked,
    /// The VM was rolled back or rebooted since the caller looked.
    EpochEnded,
}

/// What a decision depends on, beside the operation under way.
#[derive(Debug, Clone, Copy)]
pub struct Situation<'a> {
    pub lifecycle: &'a Lifecycle,
    pub epoch: u64,
    pub is_held: bool,
    pub is_adopted: bool,
    pub is_away: bool,
    pub is_temporary: bool,
    /// The session with the guest is open, its checks have run, and the guest is not paused.
    pub is_reachable: bool,
    pub is_on_standby: bool,
}

impl<'a> Situation<'a> {
    pub fn of(record: &'a VmRecord, is_reachable: bool, is_on_standby: bool) -> Self {
        Self {
            lifecycle: &record.lifecycle,
            epoch: record.epoch,
            is_held: record.schedule.held,
            is_adopted: record.adopted_by().is_some(),
            is_away: record.is_away(),
            is_temporary: record.temporary.is_some(),
            is_reachable,
            is_on_standby,
        }
    }
}

pub fn decide(vm: &Situation, current: Option<Operation>, request: &Request) -> Disposition {
    if *vm.lifecycle == Lifecycle::New {
        let is_first = current.is_none() && matches!(request, Request::Create | Request::Adopt(_));
        return if is_first { Disposition::Start } else { Disposition::Enqueue };
    }
    let when_idle = decide_when_idle(vm, request);
    let Some(current) = current else { return when_idle };
    match (request, current) {
        // The guest may ask this from a hook that the operation is waiting for.
        (Request::SetSchedule(_), _) => when_idle,
        // So may it ask to sleep. The idle watcher comes back to that.
        (Request::AutoSleep(SleepReason::Idle), _) if current != Operation::Background => {
            Disposition::AlreadyDone
        }
        (
            Request::Hold | Request::Purge | Request::PauseForDisk | Request::AutoSleep(SleepReason::Fenced),
            _,
        ) if when_idle == Disposition::Start => Disposition::Preempt,
        (Request::Wake(_), Operation::Wake) => Disposition::JoinCurrent,
        (Request::Hibernate(wanted), Operation::Hibernate(under_way)) if *wanted == under_way => {
            Disposition::JoinCurrent
        }
        (_, Operation::Background) if when_idle == Disposition::Inline => Disposition::Inline,
        _ => Disposition::Enqueue,
    }
}

fn decide_when_idle(vm: &Situation, request: &Request) -> Disposition {
    use Disposition::{AlreadyDone, Inline, Refuse, Start};
    let is_running = vm.lifecycle.state() == VmState::Running;
    match request {
        Request::Create | Request::Adopt(_) => AlreadyDone,
        Request::Wake(_) => match by_table(vm, Verb::Restore) {
            AlreadyDone if vm.is_reachable => Inline,
            AlreadyDone => Start,
            other => other,
        },
        Request::Connect(connect) => decide_connect(vm, connect),
        Request::Recheck(_) | Request::Unblock => match by_table(vm, Verb::Restore) {
            AlreadyDone => Start,
            other => other,
        },
        Request::Hibernate(sleep) => match by_table(vm, Verb::Hibernate) {
            AlreadyDone if sleep.cold || sleep.standby || vm.is_on_standby => Start,
            other => other,
        },
        Request::AutoSleep(_) | Request::PauseForDisk if !is_running => AlreadyDone,
        Request::Snapshot(_) | Request::SnapshotAsEvidence | Request::AddWorkspaceSnapshot(_) => {
            by_table(vm, Verb::Snapshot)
        }
        Request::Fork(..) => by_table(vm, Verb::Fork),
        Request::RollBack(..) => by_table(vm, Verb::Rollback),
        Request::Reboot(_) => by_table(vm, Verb::Reboot),
        Request::Set(_) => by_table(vm, Verb::Set),
        Request::Rename(_) => by_table(vm, Verb::Rename),
        Request::Retain(_) => by_table(vm, Verb::Retain),
        Request::SetSchedule(_) => Inline,
        Request::NoteMain { epoch, .. } if *epoch != vm.epoch => AlreadyDone,
        Request::Hold => by_table(vm, Verb::Hold),
        Request::Release if !vm.is_held => AlreadyDone,
        Request::Remove => by_table(vm, Verb::Remove),
        // A temporary fork goes with the work that it was made for, held or not.
        Request::Purge if vm.is_held && !vm.is_temporary => Refuse(Refusal::Held(Verb::Remove)),
        Request::Recover(_) => by_table(vm, Verb::Recover),
        Request::Archive(ArchiveStep::Fetch | ArchiveStep::RewriteEntry) if !vm.is_away => AlreadyDone,
        Request::AutoSleep(_)
        | Request::PauseForDisk
        | Request::ClearDirectory
        | Request::KeepAsEvidence(_)
        | Request::DeleteSnapshots(_)
        | Request::MakePermanent
        | Request::SetRunnerTerms(_)
        | Request::NoteMain { .. }
        | Request::Release
        | Request::Purge
        | Request::Archive(_)
        | Request::Timer(_) => Start,
    }
}

fn decide_connect(vm: &Situation, connect: &Connect) -> Disposition {
    use Disposition::{AlreadyDone, Inline, Refuse, Start};
    if connect.epoch.is_some_and(|epoch| epoch != vm.epoch) {
        return Refuse(Refusal::EpochEnded);
    }
    let to_wake = match connect.wake {
        Some(_) => by_table(vm, Verb::Restore),
        None => by_state(vm, Verb::Restore),
    };
    match to_wake {
        Start if connect.wake.is_none() => AlreadyDone,
        AlreadyDone if !vm.is_reachable => Start,
        AlreadyDone if vm.lifecycle.blocked().is_some() && !connect.despite_checks => {
            Refuse(Refusal::Blocked)
        }
        AlreadyDone => Inline,
        other => other,
    }
}

/// Looks a verb up in the transition table, unless a hold or an adoption forbids it.
fn by_table(vm: &Situation, verb: Verb) -> Disposition {
    let starts_guest = matches!(verb, Verb::Restore | Verb::Rollback | Verb::Reboot);
    if vm.is_held && (starts_guest || verb == Verb::Fork) {
        return Disposition::Refuse(Refusal::Held(verb));
    }
    // A fork is the way to save what a local copy of an adopted VM holds.
    if vm.is_adopted && (starts_guest || (verb == Verb::Fork && vm.is_away)) {
        return Disposition::Refuse(Refusal::Adopted(verb));
    }
    by_state(vm, verb)
}

fn by_state(vm: &Situation, verb: Verb) -> Disposition {
    match lifecycle::transition(vm.lifecycle.state(), verb) {
        Transition::To(_) => Disposition::Start,
        Transition::AlreadyThere => Disposition::AlreadyDone,
        Transition::Unsettled => Disposition::Enqueue,
        Transition::Refused(refusal) => Disposition::Refuse(Refusal::State(verb, refusal)),
    }
}

impl Operation {
    pub fn of(request: &Request) -> Self {
        match request {
            Request::Create | Request::Adopt(_) => Self::Create,
            Request::Wake(_) => Self::Wake,
            Request::Connect(_) | Request::Recheck(_) | Request::Unblock | Request::Timer(Timer::Alarm) => {
                Self::Check
            }
            Request::Hibernate(sleep) => Self::Hibernate(*sleep),
            Request::AutoSleep(_) | Request::Hold | Request::Archive(ArchiveStep::Surrender(_)) => {
                Self::Sleep
            }
            Request::Snapshot(_)
            | Request::SnapshotAsEvidence
            | Request::KeepAsEvidence(_)
            | Request::AddWorkspaceSnapshot(_)
            | Request::DeleteSnapshots(_)
            | Request::Fork(..)
            | Request::MakePermanent
            | Request::SetRunnerTerms(_)
            | Request::NoteMain { .. }
            | Request::Retain(_)
            | Request::ClearDirectory
            | Request::SetSchedule(_)
            | Request::Archive(ArchiveStep::Mark(_) | ArchiveStep::SetFailover(_))
            | Request::Timer(Timer::Checkpoint | Timer::ExpireSnapshot(_)) => Self::Background,
            Request::RollBack(..)
            | Request::Reboot(_)
            | Request::Set(_)
            | Request::Rename(_)
            | Request::Release
            | Request::Remove
            | Request::Purge
            | Request::Recover(_)
            | Request::Archive(_)
            | Request::Timer(Timer::Retention(_) | Timer::WarmAhead | Timer::ReviewStandby)
            | Request::PauseForDisk => Self::Exclusive,
        }
    }
}

impl Refusal {
    /// What is left to do with a VM that has no disk to boot.
    pub fn way_back(vm: &VmRecord) -> String {
        let name = vm.full_name();
        match (vm.state(), vm.lifecycle.head()) {
            (VmState::Failed, Some(head)) => format!("torpor restore {name} --snapshot {head}"),
            (VmState::Failed, None) => format!("torpor rm {name}, and then torpor create"),
            _ => format!("torpor image commit IMAGE {name}, and a new VM from that image"),
        }
    }

    pub fn explain(self, vm: &VmRecord) -> Error {
        let name = vm.full_name();
        match self {
            Self::State(verb, refusal) => {
                let mut error = refusal.explain(verb, &name);
                if let Lifecycle::Failed(failure) = &vm.lifecycle
                    && refusal == lifecycle::Refusal::Failed
                {
                    error.message += &format!(" ({})", failure.reason);
                    if !vm.machine.backend.has(Capability::Reboot) {
                        error = Error { hint: None, ..error }.hint(Self::way_back(vm));
                    }
                }
                error
            }
            Self::Held(verb) => Error::conflict(format!("cannot {verb} {name}: it is held"))
                .safe("nothing was changed")
                .hint(format!("torpor release {name}")),
            Self::Adopted(verb) => Self::adopted(vm).context(format!("cannot {verb} {name}")),
            Self::Blocked => {
                Error::blocked(&name, vm.lifecycle.blocked().map_or("", |blocked| &blocked.reason))
            }
            Self::EpochEnded => Error::conflict(format!("{name} was rolled back or rebooted meanwhile")),
        }
    }

    /// Says that another host has adopted the VM, and what can still be done with it here.
    pub fn adopted(vm: &VmRecord) -> Error {
        let name = vm.full_name();
        let host = vm.adopted_by().map_or("", String::as_str);
        let hint = if vm.is_away() {
            format!("torpor rm {name} --purge, which leaves that host's VM alone")
        } else {
            format!("torpor fork {name} to go on from this host's copy, or torpor rm {name}")
        };
        Error::conflict(format!("the host {host} has adopted it")).hint(hint)
    }
}

#[cfg(test)]
mod tests;
