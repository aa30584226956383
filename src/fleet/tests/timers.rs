//! Expiry, renewal and deletion, on a clock that the test moves.

use super::*;
use crate::fleet::timers::RENEWALS_AT_ONCE;
use crate::model::units::{DAY, Limit};
use crate::runtime::fake::Step;

const RETAIN: Duration = Duration::from_secs(4 * DAY.as_secs());
/// A renewal falls due when a quarter of the retention is left.
const UNTIL_RENEWAL: Duration = Duration::from_secs(3 * DAY.as_secs() + 60);
/// Longer than the slowest back-off.
const UNTIL_RETRY: Duration = Duration::from_secs(120);

async fn retained(fleet: &TestFleet, renew: bool) -> VmRef {
    let vm = fleet.sleeping("a").await;
    let request = RetainRequest { retain: Some(Limit::After(RETAIN)), renew: Some(renew) };
    fleet.retain(&vm, request).await.unwrap();
    vm
}

#[tokio::test(flavor = "multi_thread")]
async fn a_vm_expires_and_is_deleted_after_the_grace_period() {
    let fleet = TestFleet::new("").await;
    let vm = retained(&fleet, false).await;
    fleet.skip(RETAIN);
    eventually("it has expired", || fleet.state(&vm) == VmState::Expired).await;
    fleet.skip(fleet.settings().config.retention.grace.0);
    eventually("it is deleted", || fleet.vm(&vm).is_err()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_held_vm_outlasts_its_retention() {
    let fleet = TestFleet::new("").await;
    let vm = retained(&fleet, false).await;
    let fork = fleet.sleeping_forks(&vm, 1).await.remove(0);
    fleet.hold(&vm).await.unwrap();
    fleet.skip(RETAIN * 2);
    eventually("the fork, which was due later, has expired", || fleet.state(&fork) == VmState::Expired).await;
    assert_eq!(fleet.state(&vm), VmState::Hibernated);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_renewal_is_tried_until_it_works() {
    let fleet = TestFleet::new("").await;
    let vm = retained(&fleet, true).await;
    let first = fleet.vm(&vm).unwrap().snapshot;
    fleet.fake.fail(Step::Restore, u32::MAX);
    fleet.skip(UNTIL_RENEWAL);
    eventually("it was tried several times", || {
        fleet.skip(UNTIL_RETRY / 10);
        fleet.fake.count(Step::Restore) >= 4
    })
    .await;
    assert_eq!(fleet.vm(&vm).unwrap().snapshot, first);

    fleet.fake.fail(Step::Restore, 0);
    eventually("it is renewed", || {
        fleet.skip(UNTIL_RETRY / 10);
        fleet.vm(&vm).unwrap().snapshot != first
    })
    .await;
    eventually("it sleeps again", || fleet.state(&vm) == VmState::Hibernated).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_renewal_that_never_works_ends_in_expiry() {
    let fleet = TestFleet::new("").await;
    let vm = retained(&fleet, true).await;
    fleet.fake.fail(Step::Restore, u32::MAX);
    fleet.skip(RETAIN);
    eventually("it has expired", || fleet.state(&vm) == VmState::Expired).await;
    assert!(fleet.fake.count(Step::Restore) > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_renewal_that_finds_memory_full_works_once_there_is_room() {
    let fleet = TestFleet::new("memory.budget = \"128MiB\"\nmemory.wait = \"1ms\"").await;
    let vm = retained(&fleet, true).await;
    let first = fleet.vm(&vm).unwrap().snapshot;
    let busy = fleet.running("busy").await;
    let _in_use = fleet.keep_awake(&fleet.id(&busy).unwrap(), "the test");
    fleet.skip(UNTIL_RENEWAL);
    let id = fleet.id(&vm).unwrap();
    eventually("the renewal has failed", || {
        fleet.shared.registry.record(&id).unwrap().renewal_error.is_some()
    })
    .await;

    fleet.remove(&busy, RemoveRequest { purge: true }).await.unwrap();
    eventually("it is renewed", || {
        fleet.skip(UNTIL_RETRY / 10);
        fleet.vm(&vm).unwrap().snapshot != first
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn three_hundred_forks_that_fall_due_together_renew_a_few_at_a_time_and_none_expires() {
    let fleet = TestFleet::new("").await;
    let vm = retained(&fleet, true).await;
    fleet.sleeping_forks(&vm, 300).await;
    let before: Vec<_> = fleet.vms(false).map(|vm| vm.snapshot).collect();
    // They are all past their deadline while they wait for a turn.
    fleet.skip(RETAIN);
    eventually("each is renewed or has expired", || {
        let is_settled = |(vm, before): (Vm, &Option<SnapshotId>)| match vm.state {
            VmState::Hibernated => vm.snapshot != *before,
            state => state == VmState::Expired,
        };
        std::thread::sleep(Duration::from_millis(100));
        fleet.vms(false).zip(&before).all(is_settled)
    })
    .await;
    assert_eq!(fleet.vms(false).filter(|vm| vm.state == VmState::Hibernated).count(), 301);
    assert!(fleet.fake.most_at_once(Step::Restore) as usize <= RENEWALS_AT_ONCE);
}
