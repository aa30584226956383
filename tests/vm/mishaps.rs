//! Ordinary mishaps of a real host, none of which may cost a VM.

use crate::common::*;
use crate::stand_ins::add_hook;

#[test]
fn a_fork_may_have_the_longest_name_and_is_told_the_age_of_its_memory() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    add_hook(&home, "a", "wake.d/note", "echo $TORPOR_SLEPT_SECONDS > /tmp/slept");
    home.ok(&["hibernate", "a"]);
    std::thread::sleep(std::time::Duration::from_secs(3));

    let prefix = "p".repeat(61);
    assert_eq!(home.list(&["fork", "a", "--count", "9", "--prefix", &prefix, "--hibernated"]).len(), 9);
    assert!(home.fails(&["fork", "a", "--prefix", &prefix]).contains("a shorter --prefix"));
    let slept: u64 = home.sh(&format!("{prefix}-9"), "cat /tmp/slept").parse().unwrap();
    assert!(slept >= 3, "the fork was told that it slept for {slept} s");
}

#[test]
fn a_hold_stops_deletion_until_it_is_released() {
    let home = Home::with_config("[retention]\nremoved = \"1s\"");
    home.ok(&["create", "a"]);
    home.ok(&["fork", "a", "--hibernated"]);
    home.ok(&["hold", "a"]);
    assert!(home.fails(&["rm", "a", "--purge", "--yes"]).contains("torpor release a"));
    assert!(home.list(&["rm", "a", "--yes"])[0]["deletes_at"].is_null());

    home.ok(&["rm", "a-1", "--yes"]);
    eventually("the VM that was removed later is deleted", || home.list(&["ls", "--removed"]).len() == 1);
    assert_eq!(home.list(&["ls", "--removed"])[0]["name"], "a");
    home.ok(&["release", "a"]);
    eventually("the released VM is deleted", || home.list(&["ls", "--removed"]).is_empty());
}

#[test]
fn a_renewal_that_fails_is_tried_again() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    let keeper = home.start_keeper("a");
    let first = home.list(&["hibernate", "a"]).remove(0);
    // The first try fails a quarter of the retention before the deadline, and it fails at once.
    home.arm("renew.begun", "fail");
    home.ok(&["retain", "a", "12s", "--renew"]);
    eventually("it is renewed or expires", || {
        let vm = home.show("a");
        vm["snapshot"] != first["snapshot"] || vm["state"] == "expired"
    });
    assert!(!home.is_armed("renew.begun"));
    assert_eq!(home.ask_keeper("a"), keeper);
}

#[test]
fn a_wake_hook_may_ask_to_stay_awake() {
    let home = Home::new();
    home.ok(&["create", "a", "--idle", "1h"]);
    add_hook(&home, "a", "wake.d/stay", "torpor-guest keep-awake 2h");
    assert!(home.json(&["recheck", "a"])["blocked"].is_null());
    home.ok(&["hibernate", "a"]);
    assert!(home.json(&["restore", "a"])["blocked"].is_null());
    assert!(home.show("a")["kept_awake_by"].to_string().contains("its own request"));
}

#[test]
fn a_hold_does_not_wait_for_wake_hooks_and_the_next_wake_runs_them_again() {
    let home = Home::with_config("[timeouts]\nhook = \"1h\"");
    home.ok(&["create", "a"]);
    let keeper = home.start_keeper("a");
    let hook = "echo ran >> /tmp/runs; [ -e /tmp/began ] && exit; touch /tmp/began; echo hanging > /dev/console; sleep 3000";
    add_hook(&home, "a", "wake.d/slow", hook);
    home.ok(&["hibernate", "a"]);
    let mut wake = home.spawn(&["restore", "a"]);
    eventually("the hook hangs", || home.ok(&["logs", "a"]).contains("hanging"));

    home.ok(&["hold", "a"]);
    assert_eq!(home.state("a"), "hibernated");
    assert!(!wake.wait().unwrap().success());
    home.ok(&["release", "a"]);
    assert_eq!(home.sh("a", "cat /tmp/runs"), "ran\nran");
    assert_eq!(home.ask_keeper("a"), keeper);
}

#[test]
fn a_purge_of_many_vms_names_those_that_it_cannot_delete_and_deletes_the_rest() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    home.ok(&["fork", "a", "--hibernated", "--count", "24"]);
    home.ok(&["hold", "a-3"]);
    home.ok(&["hold", "a-15"]);
    let token = home.json(&["token", "create", "own", "--role", "operator", "--namespace", "default"]);
    // The second caller is an operator of one namespace, who may not send the VMs in one request.
    for (numbers, token) in [(1..=12, None), (13..=24, Some(text(&token["token"])))] {
        let mut purge = home.command(&["rm", "--purge", "--yes", "nobody"]);
        purge.args(numbers.map(|number| format!("a-{number}")));
        purge.envs(token.map(|token| ("TORPOR_TOKEN", token)));
        let output = purge.output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && errors.contains("nobody") && errors.contains("held"), "{errors}");
        assert_eq!(String::from_utf8(output.stdout).unwrap().lines().count(), 11);
    }
    let left: Vec<_> = home.list(&["ls", "--removed"]).iter().map(|vm| text(&vm["name"])).collect();
    assert_eq!(left, ["a", "a-3", "a-15"]);
}

#[test]
fn a_reader_that_falls_behind_is_told_of_the_gap() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    home.ok(&["hibernate", "a"]);
    let mut events = crate::access::http::request(&home, "", "GET /v1/events?overview=false", "");
    // Each fork is two events, and nothing reads them yet.
    home.ok(&["fork", "a", "--hibernated", "--count", "3000"]);

    // One gap may follow another, and only a gap may skip numbers.
    let mut last = None;
    let mut has_seen_gap = false;
    loop {
        let event = events.next_event().unwrap();
        let seq = event["seq"].as_u64().unwrap();
        let previous = last.replace(seq);
        if event["type"] == "gap" {
            has_seen_gap = true;
            continue;
        }
        assert!(previous.is_none_or(|previous| previous + 1 == seq), "events vanished before {seq}");
        if has_seen_gap {
            break;
        }
    }
}
