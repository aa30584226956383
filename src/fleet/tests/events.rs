//! The number of events follows what has changed, and not the size of the fleet.

use super::*;
use crate::fleet::Subscription;

/// The events so far that are about VMs and snapshots, or that announce a gap.
fn drain(events: &mut Subscription) -> Vec<Change> {
    let received = std::iter::from_fn(|| events.try_recv().ok()).map(|event| event.change.clone());
    received.filter(|change| matches!(change, Change::Vm(_) | Change::Snapshot(_) | Change::Gap(_))).collect()
}

/// Has the sizes announced that the last census changed, which otherwise happens in the background.
async fn settle(fleet: &Fleet) {
    fleet.refresh(None).await;
    fleet.shared.registry.announce_figures();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wake_sends_a_handful_of_events_however_many_snapshots_the_vm_has() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.running("a").await;
    for _ in 0..300 {
        fleet.snapshot(&vm, Cause::Manual).await.unwrap();
    }
    fleet.hibernate(&vm, HibernateRequest::default()).await.unwrap();
    settle(&fleet).await;
    assert_eq!(fleet.snapshots_of(&vm).unwrap().len(), 301);

    let mut events = fleet.bus.subscribe();
    fleet.begin_wake(&vm).await.unwrap().unwrap();
    let count = drain(&mut events).len();
    assert!((1..=10).contains(&count), "the wake sent {count} events");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_announces_only_the_vms_that_it_changes_and_a_gap_when_those_are_many() {
    let fleet = TestFleet::without_background_work("").await;
    let vm = fleet.sleeping("a").await;
    let forks = fleet.sleeping_forks(&vm, 600).await;
    fleet.remove(&vm, RemoveRequest::default()).await.unwrap();
    settle(&fleet).await;

    let mut events = fleet.bus.subscribe();
    fleet.reconfigure(settings(&fleet.home, "retention.removed = \"2d\""));
    let changes = drain(&mut events);
    assert!(
        matches!(&changes[..], [Change::Vm(vm), Change::Snapshot(_)] if vm.name.as_str() == "a"),
        "{changes:?}"
    );

    let removals = forks.iter().map(|fork| fleet.remove(fork, RemoveRequest::default()));
    futures_util::future::try_join_all(removals).await.unwrap();
    settle(&fleet).await;
    let mut events = fleet.bus.subscribe();
    fleet.reconfigure(settings(&fleet.home, "retention.removed = \"3d\""));
    let changes = drain(&mut events);
    assert!(matches!(changes[..], [Change::Gap(_)]), "{} events", changes.len());
}
