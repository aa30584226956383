//! `--idle auto`: the orchestrator does what the policy says, and shows why.

use super::*;
use crate::fleet::request::{Request, ScheduleChange};
use crate::model::auto_idle::TIMER_LEAD;
use crate::model::units::Idle;
use crate::runtime::fake::Step;

const SLEEPS_SOON: &str = "idle.auto_sleep_after = \"1s\"\nidle.auto_standby_for = \"1h\"\n";
const HOUR: Duration = Duration::from_secs(3600);

async fn set_idle(fleet: &TestFleet, vm: &VmRef, idle: Idle) {
    fleet.set(vm, SetRequest { idle: Some(idle), ..SetRequest::default() }).await.unwrap();
}

async fn asleep_with_auto(fleet: &TestFleet, name: &str) -> VmRef {
    let vm = fleet.sleeping(name).await;
    set_idle(fleet, &vm, Idle::Auto).await;
    vm
}

fn decision(fleet: &TestFleet, vm: &VmRef) -> String {
    fleet.vm(vm).unwrap().idle_decision.unwrap_or_default()
}

/// An open action pins its VM, and the policy is asked a little later.
fn open_action(fleet: &TestFleet, vm: &VmRef, is_open: bool) {
    let reason = is_open.then(|| "an action is open".to_owned());
    fleet.pin(&fleet.id(vm).unwrap(), ActionId::from_random([1; 8]).as_str(), reason);
    fleet.skip(Duration::from_secs(10));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_vm_stands_by_for_a_while_and_one_with_a_fixed_time_never_does() {
    let fleet = TestFleet::new(SLEEPS_SOON).await;
    let fixed = fleet.running("fixed").await;
    let vm = fleet.running("auto").await;
    set_idle(&fleet, &fixed, Idle::After(Duration::from_secs(1))).await;
    set_idle(&fleet, &vm, Idle::Auto).await;
    eventually("it stands by", || fleet.standby_pid(&vm).is_some()).await;
    assert!(decision(&fleet, &vm).contains("likely to call again"));
    assert_eq!(fleet.wake(&vm).await.temperature, Temperature::Hot);

    eventually("it stands by again", || fleet.standby_pid(&vm).is_some()).await;
    fleet.skip(HOUR);
    eventually("its standby is over", || fleet.standby_pid(&vm).is_none()).await;
    assert!(decision(&fleet, &vm).contains("no call, timer or approval is expected"));
    eventually("the other sleeps", || fleet.state(&fixed) == VmState::Hibernated).await;
    eventually("no actor is left", || fleet.shared.router.open_inboxes() == 0).await;
    assert_eq!((fleet.fake.count(Step::Restore), decision(&fleet, &fixed)), (2, String::new()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_during_an_automatic_sleep_keeps_the_guest_and_its_capture() {
    let fleet = TestFleet::new(SLEEPS_SOON).await;
    let vm = fleet.running("a").await;
    let id = fleet.id(&vm).unwrap();
    let pid = fleet.vm(&vm).unwrap().pid;
    let capture = fleet.fake.block(Step::Capture);
    set_idle(&fleet, &vm, Idle::Auto).await;
    capture.reached().await;

    let send = |request| fleet.shared.router.send(&id, request, fleet.shared.lifetime.begin_work().unwrap());
    let call = send(Request::Wake(crate::fleet::request::Arrival::now(idle::WakeCause::Request)));
    // This is answered beside the sleep, which shows that the actor has seen the call.
    let until = fleet.moment() + HOUR;
    send(Request::SetSchedule(ScheduleChange::StayAwakeUntil(Some(until)))).await.unwrap();
    drop(capture);

    assert!(Restore::try_from(call.await.unwrap()).unwrap().already_running);
    assert_eq!((fleet.vm(&vm).unwrap().pid, fleet.snapshots_of(&vm).unwrap().len()), (pid, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn it_gets_ready_ahead_of_its_timer() {
    let fleet = TestFleet::new("").await;
    let vm = asleep_with_auto(&fleet, "a").await;
    let alarm = Request::SetSchedule(ScheduleChange::WakeAt(fleet.moment() + HOUR));
    fleet.shared.send(&fleet.id(&vm).unwrap(), alarm).await.unwrap();
    assert!(decision(&fleet, &vm).contains("until 2m before its timer"));

    fleet.skip(HOUR - TIMER_LEAD);
    eventually("it stands by", || fleet.standby_pid(&vm).is_some()).await;
    assert!(decision(&fleet, &vm).contains("its timer is near"));
    fleet.skip(TIMER_LEAD);
    eventually("it has woken", || fleet.vm(&vm).unwrap().last_wake.is_some()).await;
    assert_eq!(fleet.vm(&vm).unwrap().last_wake.unwrap().temperature, Temperature::Hot);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_stands_by_while_an_action_is_open() {
    let fleet = TestFleet::new("").await;
    let vm = asleep_with_auto(&fleet, "a").await;
    open_action(&fleet, &vm, true);
    eventually("it stands by", || fleet.standby_pid(&vm).is_some()).await;
    assert!(decision(&fleet, &vm).contains("approved"));
    open_action(&fleet, &vm, false);
    eventually("its standby is over", || fleet.standby_pid(&vm).is_none()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_a_full_budget_it_gives_way_to_a_user_and_says_so() {
    let fleet = TestFleet::new("").await;
    let vm = asleep_with_auto(&fleet, "auto").await;
    open_action(&fleet, &vm, true);
    eventually("it stands by", || fleet.standby_pid(&vm).is_some()).await;
    // There is room for one process, though no two hold quite the same.
    let budget = fleet.vm(&vm).unwrap().memory_bytes * 3 / 2;
    fleet.reconfigure(settings(&fleet.home, &format!("memory.standby_budget = {budget}")));

    let requested = fleet.running("requested").await;
    fleet
        .hibernate(&requested, HibernateRequest { standby: true, ..HibernateRequest::default() })
        .await
        .unwrap();
    assert_eq!((fleet.standby_pid(&requested).is_some(), fleet.standby_pid(&vm)), (true, None));
    assert!(decision(&fleet, &vm).contains("the standby budget"), "{}", decision(&fleet, &vm));
}
