//! Standby: what keeps a process, what ends it, and that no wake ever resumes a stale one.

use super::*;
use crate::model::units::{DAY, Limit};
use crate::runtime::fake::Step;

const STANDBY: HibernateRequest = HibernateRequest { cold: false, archive: false, standby: true };

/// Returns the pid of its standby process.
async fn stand_by(fleet: &TestFleet, vm: &VmRef) -> u32 {
    let asleep = fleet.hibernate(vm, STANDBY).await.unwrap();
    assert_eq!((asleep.state, asleep.pid), (VmState::Hibernated, None));
    asleep.standby_pid.unwrap_or_else(|| panic!("{:?}", asleep.no_standby_reason))
}

fn has_ended(pid: u32) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wake_resumes_the_standby_process_and_runs_its_checks() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.running("a").await;
    let pid = stand_by(&fleet, &vm).await;
    assert_eq!(stand_by(&fleet, &vm).await, pid);

    fleet.fake.fail(Step::WakeChecks, 1);
    let wake = fleet.wake(&vm).await;
    assert_eq!((wake.temperature, wake.blocked.is_some()), (Temperature::Hot, true));
    let awake = fleet.vm(&vm).unwrap();
    assert_eq!((awake.pid, awake.standby_pid, fleet.fake.count(Step::Restore)), (Some(pid), None, 1));
    assert_eq!(fleet.status().standby.processes, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plain_hibernation_leaves_no_process() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.sleeping("a").await;
    assert_eq!(fleet.standby_pid(&vm), None);
    let pid = stand_by(&fleet, &vm).await;
    let asleep = fleet.hibernate(&vm, HibernateRequest::default()).await.unwrap();
    assert_eq!((asleep.standby_pid, asleep.memory_bytes, has_ended(pid)), (None, 0, true));
    eventually("no actor is left", || fleet.shared.router.open_inboxes() == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_process_that_fails_to_load_dies_or_fails_to_resume_costs_only_speed() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.running("a").await;
    fleet.fake.fail(Step::Restore, 1);
    let asleep = fleet.hibernate(&vm, STANDBY).await.unwrap();
    assert!(asleep.state == VmState::Hibernated && asleep.no_standby_reason.unwrap().contains("Restore"));

    let pid = stand_by(&fleet, &vm).await;
    let pid = rustix::process::Pid::from_raw(pid as i32).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
    eventually("it is missed", || fleet.standby_pid(&vm).is_none()).await;
    assert!(fleet.vm(&vm).unwrap().no_standby_reason.unwrap().starts_with("its standby process"));
    assert_ne!(fleet.wake(&vm).await.temperature, Temperature::Hot);

    let pid = stand_by(&fleet, &vm).await;
    fleet.fake.fail(Step::Resume, 1);
    assert_ne!(fleet.wake(&vm).await.temperature, Temperature::Hot);
    assert!(has_ended(pid) && fleet.state(&vm) == VmState::Running);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hold_a_rollback_a_reboot_a_removal_and_a_stop_end_the_process() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.running("a").await;
    let earlier = fleet.snapshot(&vm, Cause::Manual).await.unwrap().id;

    let pid = stand_by(&fleet, &vm).await;
    fleet.hold(&vm).await.unwrap();
    assert!(has_ended(pid));
    assert_eq!(fleet.hibernate(&vm, STANDBY).await.unwrap().no_standby_reason.unwrap(), "it is held");
    fleet.release(&vm).await.unwrap();

    let pid = stand_by(&fleet, &vm).await;
    let rollback = fleet.restore(&vm, RestoreRequest { snapshot: Some(earlier) }).await.unwrap();
    assert!(has_ended(pid) && rollback.temperature != Temperature::Hot);

    let pid = stand_by(&fleet, &vm).await;
    fleet.reboot(&vm, RebootRequest::default()).await.unwrap();
    assert!(has_ended(pid));

    for purge in [false, true] {
        let doomed = fleet.running("doomed").await;
        let pid = stand_by(&fleet, &doomed).await;
        fleet.remove(&doomed, RemoveRequest { purge }).await.unwrap();
        assert!(has_ended(pid));
    }

    let pid = stand_by(&fleet, &vm).await;
    fleet.stop().await.unwrap();
    assert!(has_ended(pid));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hold_overtakes_a_guest_that_hangs_on_its_way_to_standby() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.sleeping("a").await;
    let priming = fleet.fake.block(Step::WakeChecks);
    let (asleep, held) = tokio::join!(fleet.hibernate(&vm, STANDBY), async {
        priming.reached().await;
        in_time("the hold", fleet.hold(&vm)).await
    });
    assert_eq!((asleep.unwrap().standby_pid, held.unwrap().held), (None, true));
    assert!(crate::runtime::strays(&fleet.shared.vms_directory()).unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expiry_and_a_renewal_end_the_process() {
    let fleet = TestFleet::new("").await;
    let mut all = Vec::new();
    for (name, renew) in [("expires", false), ("renews", true)] {
        let vm = fleet.running(name).await;
        let request = RetainRequest { retain: Some(Limit::After(4 * DAY)), renew: Some(renew) };
        fleet.retain(&vm, request).await.unwrap();
        all.push((stand_by(&fleet, &vm).await, vm));
    }
    let [(_, expires), (_, renews)] = &all[..] else { unreachable!() };
    let first = fleet.vm(renews).unwrap().snapshot;
    fleet.skip(4 * DAY);
    eventually("one has expired", || fleet.state(expires) == VmState::Expired).await;
    eventually("one is renewed", || fleet.vm(renews).unwrap().snapshot != first).await;
    fleet.recover(expires, RecoverRequest::default()).await.unwrap();
    for (pid, vm) in &all {
        assert!(has_ended(*pid));
        assert_ne!(fleet.wake(vm).await.temperature, Temperature::Hot);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fork_gets_its_own_process_and_leaves_its_parent_on_standby() {
    let fleet = TestFleet::new("").await;
    let vm = fleet.running("a").await;
    let pid = stand_by(&fleet, &vm).await;
    let fork = fleet.sleeping_forks(&vm, 1).await.remove(0);
    assert_eq!(fleet.standby_pid(&fork), None);
    assert_ne!(fleet.wake(&fork).await.temperature, Temperature::Hot);
    assert_eq!(fleet.wake(&vm).await.temperature, Temperature::Hot);
    assert_eq!(fleet.vm(&vm).unwrap().pid, Some(pid));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lowered_budget_ends_the_oldest_process_and_a_full_one_takes_no_more() {
    let fleet = TestFleet::new("").await;
    let older = fleet.running("older").await;
    let newer = fleet.running("newer").await;
    let older_pid = stand_by(&fleet, &older).await;
    fleet.skip(Duration::from_secs(1));
    let newer_pid = stand_by(&fleet, &newer).await;
    let budget = fleet.vm(&newer).unwrap().memory_bytes;
    fleet.reconfigure(settings(&fleet.home, &format!("memory.standby_budget = {budget}")));
    eventually("the older one has ended", || has_ended(older_pid)).await;

    let refused = fleet.hibernate(&older, STANDBY).await.unwrap();
    assert!(refused.standby_pid.is_none() && refused.no_standby_reason.unwrap().contains("standby budget"));
    assert_eq!(fleet.standby_pid(&newer), Some(newer_pid));
    let status = StandbyStatus { processes: 1, memory_bytes: budget, budget_bytes: budget };
    assert_eq!(fleet.status().standby, status);
}

#[tokio::test(flavor = "multi_thread")]
async fn standby_gives_its_memory_up_before_any_vm_sleeps_or_waits() {
    let fleet = TestFleet::new("memory.budget = \"256MiB\"").await;
    let busy = fleet.running("busy").await;
    let vm = fleet.running("a").await;
    let pid = stand_by(&fleet, &vm).await;
    let newcomer = fleet.running("newcomer").await;
    assert!(has_ended(pid) && fleet.state(&busy) == VmState::Running);
    assert_eq!(fleet.hibernate(&vm, STANDBY).await.unwrap().standby_pid, None);

    // With nothing running, the host's memory is still watched.
    for awake in [&busy, &newcomer] {
        fleet.hibernate(awake, HibernateRequest::default()).await.unwrap();
    }
    let pid = stand_by(&fleet, &vm).await;
    let mut short_of_memory = settings(&fleet.home, "");
    short_of_memory.config.memory.reserve = Some(units::Size(1 << 50));
    fleet.reconfigure(short_of_memory);
    eventually("the process has ended", || has_ended(pid)).await;
    assert_eq!(fleet.vm(&vm).unwrap().no_standby_reason.unwrap(), "the host needed the memory");
}

#[tokio::test(flavor = "multi_thread")]
async fn standby_is_metered_as_memory_for_as_long_as_it_lasts() {
    const HOUR: Duration = Duration::from_secs(3600);
    let fleet = TestFleet::new("").await;
    let vm = fleet.running("a").await;
    stand_by(&fleet, &vm).await;
    let gibibytes = fleet.vm(&vm).unwrap().memory_bytes as f64 / units::GIB as f64;
    fleet.skip(10 * HOUR);
    fleet.hibernate(&vm, HibernateRequest::default()).await.unwrap();
    fleet.skip(10 * HOUR);

    let amounts = fleet.usage(|_| true).total.amounts;
    assert_eq!((amounts.standby_gib_hours / gibibytes).floor(), 10.0);
    assert!(amounts.memory_gib_hours >= amounts.standby_gib_hours && amounts.awake_hours < 1.0);
}
