//! Which requests wait for an operation, which join it, and which overtake it.

use super::*;
use crate::fleet::request::{Request, ScheduleChange};
use crate::guest::SpawnOptions;
use crate::runtime::fake::Step;

#[tokio::test(flavor = "multi_thread")]
async fn a_hold_overtakes_wake_checks_that_hang() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.sleeping("a").await;
    let checks = fleet.fake.block(Step::WakeChecks);
    let wake = fleet.begin_wake(&vm);
    checks.reached().await;

    let held = in_time("the hold", fleet.hold(&vm)).await.unwrap();
    assert_eq!((held.state, held.held), (VmState::Hibernated, true));
    assert!(wake.await.unwrap().is_err());

    drop(checks);
    fleet.release(&vm).await.unwrap();
    assert_eq!(fleet.begin_wake(&vm).await.unwrap().unwrap().blocked, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_purge_overtakes_wake_checks_that_hang() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.sleeping("a").await;
    let checks = fleet.fake.block(Step::WakeChecks);
    let wake = fleet.begin_wake(&vm);
    checks.reached().await;

    in_time("the purge", fleet.remove(&vm, RemoveRequest { purge: true })).await.unwrap();
    assert!(wake.await.unwrap().is_err());
    assert_eq!(fleet.vms(true).count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn wakes_that_arrive_together_share_one_restore() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.sleeping("a").await;
    let restore = fleet.fake.block(Step::Restore);
    let wakes: Vec<_> = (0..8).map(|_| fleet.begin_wake(&vm)).collect();
    restore.reached().await;
    drop(restore);

    let mut reported_as_new = 0;
    for wake in wakes {
        reported_as_new += u32::from(!wake.await.unwrap().unwrap().already_running);
    }
    assert_eq!((reported_as_new, fleet.fake.count(Step::Restore)), (1, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wake_that_arrives_during_a_hibernation_follows_it() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.running("a").await;
    let capture = fleet.fake.block(Step::Capture);
    let (asleep, woken) = tokio::join!(fleet.hibernate(&vm, HibernateRequest::default()), async {
        capture.reached().await;
        let (woken, ()) =
            tokio::join!(fleet.restore(&vm, RestoreRequest::default()), async { drop(capture) });
        woken
    });
    assert_eq!(asleep.unwrap().state, VmState::Hibernated);
    assert!(!woken.unwrap().already_running);
    assert_eq!(fleet.state(&vm), VmState::Running);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_runs_while_a_snapshot_waits_for_the_catalog() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.running("a").await;
    let capture = fleet.fake.block(Step::Capture);
    let snapshot = tokio::spawn({
        let (fleet, vm) = (fleet.fleet.clone(), vm.clone());
        async move { fleet.snapshot(&vm, Cause::Manual).await }
    });
    capture.reached().await;

    // A transaction that stays open keeps the snapshot from ending, long after the guest's pause.
    let (entered, has_entered) = tokio::sync::oneshot::channel();
    let (finish, may_finish) = std::sync::mpsc::channel::<()>();
    let store = fleet.store.clone();
    let transaction = std::thread::spawn(move || {
        let mut entered = Some(entered);
        store.catalog.commit(|_| {
            entered.take().map(|entered| entered.send(()));
            let _ = may_finish.recv();
            Ok(())
        })
    });
    has_entered.await.unwrap();
    drop(capture);

    let spec = CommandSpec { argv: vec!["true".into()], ..CommandSpec::default() };
    in_time("the command", fleet.spawn(&vm, spec, SpawnOptions::default())).await.unwrap();
    assert!(!snapshot.is_finished());
    drop(finish);
    transaction.join().unwrap().unwrap();
    snapshot.await.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_vm_that_hangs_delays_no_other() {
    let fleet = TestFleet::new("").await;
    let stuck = fleet.sleeping("stuck").await;
    let restore = fleet.fake.block(Step::Restore);
    let wake = fleet.begin_wake(&stuck);
    restore.reached().await;

    in_time("the other VM's life", fleet.sleeping("other")).await;
    assert_eq!(fleet.state(&stuck), VmState::Restoring);
    drop(restore);
    wake.await.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_capture_leaves_the_vm_running_and_a_failed_restore_leaves_it_asleep() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.running("a").await;
    fleet.fake.fail(Step::Capture, 1);
    fleet.hibernate(&vm, HibernateRequest::default()).await.unwrap_err();
    assert_eq!(fleet.state(&vm), VmState::Running);

    fleet.hibernate(&vm, HibernateRequest::default()).await.unwrap();
    fleet.fake.fail(Step::Restore, u32::MAX);
    fleet.begin_wake(&vm).await.unwrap().unwrap_err();
    assert_eq!(fleet.state(&vm), VmState::Hibernated);

    fleet.fake.fail(Step::Restore, 0);
    fleet.begin_wake(&vm).await.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_running_vm_keeps_an_actor() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.sleeping("a").await;
    let forks = fleet.sleeping_forks(&vm, 20).await;
    fleet.begin_wake(&forks[0]).await.unwrap().unwrap();
    eventually("one actor is left", || fleet.shared.router.open_inboxes() == 1).await;

    fleet.hibernate(&forks[0], HibernateRequest::default()).await.unwrap();
    eventually("no actor is left", || fleet.shared.router.open_inboxes() == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hold_is_not_undone_by_a_release_that_it_overtook() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.running("a").await;
    let id = fleet.id(&vm).unwrap();
    let capture = fleet.fake.block(Step::Capture);
    let send = |request| fleet.shared.router.send(&id, request, fleet.shared.lifetime.begin_work().unwrap());
    let snapshot = send(Request::Snapshot(Cause::Manual));
    capture.reached().await;
    let (release, hold) = (send(Request::Release), send(Request::Hold));
    // This is answered beside the snapshot, which shows that the actor has decided on the other two.
    send(Request::SetSchedule(ScheduleChange::StayAwakeUntil(None))).await.unwrap();
    drop(capture);

    let (_, release, hold) = tokio::join!(snapshot, release, hold);
    assert!(release.is_ok() && hold.is_ok());
    assert!(fleet.vm(&vm).unwrap().held);
}
