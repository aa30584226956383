use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::fleet::record::{Asleep, Failure, Parked, Readiness};
use crate::fleet::request::{Arrival, ScheduleChange};
use crate::model::idle::WakeCause;
use crate::model::retention::{Due, Moment};
use crate::model::{Cause, ProcessIdentity, SnapshotId};
use crate::store::Blocked;

fn lifecycles() -> Vec<Lifecycle> {
    let head = SnapshotId::from_random([1; 8]);
    let running = |readiness| Lifecycle::Running {
        process: ProcessIdentity { pid: 1, started: 1, boot: String::new(), tag: String::new() },
        head: None,
        readiness,
    };
    let blocked = Blocked { reason: String::new(), checks: Vec::new(), slept_seconds: 0, is_frozen: false };
    let asleep = Asleep { head, captured_at: Moment::default(), released_bytes: 0 };
    let failure = Failure { reason: String::new(), head: None, has_loose_disk: true };
    vec![
        running(Readiness::Ready),
        running(Readiness::Checking { captured_at: Moment::default() }),
        running(Readiness::Blocked(Box::new(blocked))),
        Lifecycle::Hibernated(asleep.clone()),
        Lifecycle::Failed(failure.clone()),
        Lifecycle::Expired(Parked::Asleep(asleep)),
        Lifecycle::Removed(Parked::Failed(failure)),
    ]
}

fn requests() -> Vec<Request> {
    let arrival = Arrival::now(WakeCause::Request);
    let connect = Connect::waking(WakeCause::Command);
    vec![
        Request::Wake(arrival),
        Request::Connect(connect),
        Request::Connect(Connect { despite_checks: true, ..connect }),
        Request::Connect(Connect { epoch: Some(0), ..connect }),
        Request::Connect(Connect::IF_AWAKE),
        Request::Recheck(arrival),
        Request::Unblock,
        Request::Hibernate(Sleep::default()),
        Request::Hibernate(Sleep { cold: true, ..Sleep::default() }),
        Request::Hibernate(Sleep { standby: true, ..Sleep::default() }),
        Request::AutoSleep(SleepReason::Idle),
        Request::AutoSleep(SleepReason::Stop),
        Request::Snapshot(Cause::Manual),
        Request::SnapshotAsEvidence,
        Request::KeepAsEvidence(Vec::new()),
        Request::DeleteSnapshots(Vec::new()),
        Request::Fork(Default::default(), None),
        Request::MakePermanent,
        Request::SetRunnerTerms(Default::default()),
        Request::RollBack(SnapshotId::from_random([1; 8]), arrival),
        Request::Reboot(Default::default()),
        Request::Set(Default::default()),
        Request::Rename(Default::default()),
        Request::Retain(Default::default()),
        Request::SetSchedule(ScheduleChange::StayAwakeUntil(None)),
        Request::NoteMain { epoch: 0, status: None },
        Request::Hold,
        Request::Release,
        Request::Remove,
        Request::Purge,
        Request::Recover(None),
        Request::Archive(ArchiveStep::Fetch),
        Request::Archive(ArchiveStep::Surrender(String::new())),
        Request::Timer(Timer::Retention(Due::Renew)),
        Request::Timer(Timer::Checkpoint),
        Request::Timer(Timer::ReviewStandby),
        Request::PauseForDisk,
    ]
}

#[derive(Debug, Clone)]
struct Case {
    lifecycle: Lifecycle,
    flags: [bool; 7],
    current: Option<Operation>,
}

impl Case {
    fn situation(&self) -> Situation<'_> {
        let [has_new_epoch, is_held, is_adopted, is_away, is_temporary, has_session, has_standby] =
            self.flags;
        Situation {
            lifecycle: &self.lifecycle,
            epoch: has_new_epoch.into(),
            is_held,
            is_adopted,
            is_away,
            is_temporary,
            is_reachable: has_session && self.lifecycle.process().is_some(),
            is_on_standby: has_standby && self.lifecycle.state() == VmState::Hibernated,
        }
    }

    /// Every request, with what is decided for it.
    fn decisions(&self) -> impl Iterator<Item = (Request, Disposition)> {
        requests().into_iter().map(|request| {
            let disposition = decide(&self.situation(), self.current, &request);
            (request, disposition)
        })
    }
}

fn cases() -> impl Strategy<Value = Case> {
    let mut operations: Vec<Operation> = requests().iter().map(Operation::of).collect();
    operations.push(Operation::Overtaken);
    (select(lifecycles()), any::<[bool; 7]>(), prop::option::of(select(operations)))
        .prop_map(|(lifecycle, flags, current)| Case { lifecycle, flags, current })
}

/// Whether the request would run a guest's workloads, in this VM or in a fork.
fn runs_workloads(request: &Request) -> bool {
    match request {
        Request::Connect(connect) => connect.wake.is_some(),
        Request::Wake(_) | Request::Recheck(_) | Request::Unblock => true,
        Request::RollBack(..) | Request::Reboot(_) => true,
        _ => false,
    }
}

proptest! {
    #![proptest_config(crate::model::seeded(2000))]

    #[test]
    fn one_operation_runs_at_a_time_and_an_idle_vm_keeps_nobody_waiting(case in cases()) {
        for (_, disposition) in case.decisions() {
            let needs_operation =
                matches!(disposition, Disposition::Enqueue | Disposition::JoinCurrent | Disposition::Preempt);
            match case.current {
                Some(_) => prop_assert_ne!(disposition, Disposition::Start),
                None => prop_assert!(!needs_operation),
            }
        }
    }

    #[test]
    fn a_held_adopted_expired_or_removed_vm_is_given_no_work(case in cases()) {
        let vm = case.situation();
        let is_parked = matches!(vm.lifecycle, Lifecycle::Expired(_) | Lifecycle::Removed(_));
        for (request, disposition) in case.decisions() {
            if (vm.is_held || vm.is_adopted || is_parked) && runs_workloads(&request) {
                prop_assert!(!matches!(disposition, Disposition::Start | Disposition::Inline));
            }
        }
    }

    #[test]
    fn a_held_vm_is_neither_forked_nor_purged(case in cases()) {
        let vm = Situation { is_held: true, is_temporary: false, ..case.situation() };
        for request in [Request::Purge, Request::Fork(Default::default(), None)] {
            let disposition = decide(&vm, case.current, &request);
            prop_assert!(matches!(disposition, Disposition::Refuse(_) | Disposition::Enqueue));
        }
    }

    #[test]
    fn a_hold_or_a_purge_that_can_be_done_never_waits_in_line(case in cases()) {
        for request in [Request::Hold, Request::Purge] {
            if case.current.is_some() && decide(&case.situation(), None, &request) == Disposition::Start {
                prop_assert_eq!(decide(&case.situation(), case.current, &request), Disposition::Preempt);
            }
        }
    }

    #[test]
    fn what_a_hook_can_ask_for_never_waits_for_the_operation_that_runs_the_hook(case in cases()) {
        for (request, disposition) in case.decisions() {
            let can_run_hooks = case.current != Some(Operation::Background);
            if matches!(request, Request::SetSchedule(_))
                || (can_run_hooks && matches!(request, Request::AutoSleep(SleepReason::Idle)))
            {
                prop_assert_ne!(disposition, Disposition::Enqueue);
            }
        }
    }

    #[test]
    fn a_guest_is_handed_out_only_while_it_is_reachable_and_staying(case in cases()) {
        let vm = case.situation();
        for (request, disposition) in case.decisions() {
            if let (Request::Connect(connect), Disposition::Inline) = (request, disposition) {
                prop_assert!(vm.is_reachable && matches!(case.current, None | Some(Operation::Background)));
                prop_assert!(connect.despite_checks || vm.lifecycle.blocked().is_none());
                prop_assert!(connect.epoch.is_none_or(|epoch| epoch == vm.epoch));
            }
        }
    }

    #[test]
    fn a_request_joins_only_an_operation_that_does_the_same(case in cases()) {
        for (request, disposition) in case.decisions() {
            if disposition == Disposition::JoinCurrent {
                prop_assert_eq!(case.current, Some(Operation::of(&request)));
            }
        }
    }
}

#[test]
fn a_command_does_not_wait_for_a_snapshot() {
    let case = Case { lifecycle: lifecycles().remove(0), flags: [false; 7], current: None };
    let vm = Situation { is_reachable: true, ..case.situation() };
    let snapshot = Operation::of(&Request::Snapshot(Cause::Manual));
    let command = Request::Connect(Connect::waking(WakeCause::Command));
    assert_eq!(decide(&vm, Some(snapshot), &command), Disposition::Inline);
}

#[test]
fn everything_waits_for_a_new_vm_to_be_created() {
    let case = Case { lifecycle: Lifecycle::New, flags: [false; 7], current: None };
    assert!(case.decisions().all(|(_, disposition)| disposition == Disposition::Enqueue));
    assert_eq!(decide(&case.situation(), None, &Request::Create), Disposition::Start);
}
