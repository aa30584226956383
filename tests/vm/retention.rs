//! Expiry, grace, removal and renewal, on real guests with short windows.

use crate::common::*;
use crate::orchestrator::events;

fn warning_about(events: &mut impl Iterator<Item = serde_json::Value>, words: &str) {
    events
        .find(|event| event["type"] == "warning" && text(&event["data"]["message"]).contains(words))
        .unwrap();
}

#[test]
fn an_expired_or_removed_vm_comes_back_whole_until_its_time_is_up() {
    let home = Home::new();
    assert!(home.json(&["create", "agent"])["expires_at"].is_null());
    let keeper = home.start_keeper("agent");
    let snapshot = text(&home.json(&["snapshot", "agent"])["id"]);
    let asleep = home.list(&["hibernate", "agent"]).remove(0);
    let date = |value: &serde_json::Value| humantime::parse_rfc3339(&text(value)).unwrap();
    assert_eq!(
        date(&asleep["expires_at"]).duration_since(date(&asleep["slept_at"])).unwrap().as_secs(),
        30 * 86_400
    );
    home.kill_orchestrator();
    assert_eq!(home.show("agent")["expires_at"], asleep["expires_at"]);
    home.ok(&["restore", "agent"]);
    assert!(date(&home.list(&["hibernate", "agent"])[0]["expires_at"]) > date(&asleep["expires_at"]));
    assert!(home.json(&["retain", "agent", "forever"])["expires_at"].is_null());

    let mut events = events(&home);
    home.ok(&["retain", "agent", "2s"]);
    warning_about(&mut events, "agent expires in");
    warning_about(&mut events, "agent has expired");
    assert_eq!(home.state("agent"), "expired");
    assert!(home.fails(&["exec", "agent", "--", "true"]).contains("torpor recover agent"));
    home.ok(&["prune"]);
    // It may expire again before the next command gets to it.
    eventually("it is recovered", || {
        home.run(&["recover", "agent"]);
        home.run(&["restore", "agent"]).status.success()
    });
    assert_eq!(home.ask_keeper("agent"), keeper);
    warning_about(&mut events, "its retention is only 2s");
    assert!(home.json(&["retain", "agent", "30d"])["warnings"].as_array().unwrap().is_empty());
    assert!(home.list(&["snapshots"]).iter().any(|it| it["id"] == snapshot));

    home.ok(&["fork", "agent", "--prefix", "spare", "--hibernated"]);
    home.sh("agent", "echo last words > /tmp/note");
    home.ok(&["rm", "agent", "--yes"]);
    assert_eq!((home.list(&["ls"]).len(), home.vmms()), (1, vec![]));
    home.ok(&["rm", "spare-1", "--yes"]);
    home.ok(&["recover", "spare-1", "--as", "agent"]);
    assert!(home.fails(&["recover", "agent"]).contains("--as"));
    home.ok(&["recover", "agent", "--as", "original"]);
    assert_eq!(
        (home.sh("original", "cat /tmp/note"), home.ask_keeper("original")),
        ("last words".into(), keeper)
    );

    home.ok(&["rm", "original", "--yes"]);
    home.ok(&["stop"]);
    home.configure("[retention]\ngrace = \"1s\"\nremoved = \"1s\"");
    home.ok(&["retain", "agent", "1s"]);
    eventually("both are deleted", || home.list(&["ls", "--removed"]).is_empty() && home.packs().is_empty());
    assert!(home.fails(&["recover", "original"]).contains("no VM named"));
}

#[test]
fn renewal_captures_a_sleeping_vm_afresh_without_running_its_workloads() {
    if lacks("own-clock") {
        return;
    }
    let home = Home::new();
    home.ok(&["create", "agent"]);
    // It leaves a mark as soon as it runs under a date later than the one that it is given here.
    home.sh("agent", "date -s @1000000000; sh -c 'until [ $(date +%s) -gt 1500000000 ]; do :; done; date +%s > /tmp/ran' &");
    let first = home.list(&["hibernate", "agent"]).remove(0);

    home.arm("visit.checked", "crash");
    home.ok(&["retain", "agent", "1s", "--renew"]);
    eventually("a renewal crashes", || {
        !home.is_armed("visit.checked") && !home.run(&["status"]).status.success()
    });
    eventually("it is renewed", || home.show("agent")["snapshot"] != first["snapshot"]);
    let renewed = home.json(&["retain", "agent", "30d"]);
    assert_eq!(
        (text(&renewed["state"]), &renewed["slept_at"], home.vmms()),
        ("hibernated".into(), &first["slept_at"], vec![])
    );
    assert!(renewed["last_wake"].is_null());

    // A second passes, so that a mark made during a renewal would be older than the wake.
    std::thread::sleep(std::time::Duration::from_secs(2));
    let woken = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let ran: u64 =
        home.sh("agent", "until [ -s /tmp/ran ]; do sleep 0.1; done; cat /tmp/ran").parse().unwrap();
    assert!(ran + 1 >= woken, "a workload ran during a renewal");
}
