//! Seeing inside guests and back in time, and choosing VMs by a filter.

use std::io::{BufRead, BufReader};
use std::process::Command;

use serde_json::Value;

use crate::common::*;
use crate::stand_ins::add_hook;

fn messages(home: &Home, arguments: &[&str]) -> Vec<String> {
    home.list(&[&["events"], arguments].concat()).iter().map(|event| text(&event["message"])).collect()
}

fn names(home: &Home, arguments: &[&str]) -> Vec<String> {
    home.list(arguments).iter().map(|vm| text(&vm["name"])).collect()
}

#[test]
fn a_guest_reports_its_troubles_keeps_them_in_its_sleep_and_is_not_kept_up_by_being_watched() {
    let home = Home::new();
    home.ok(&["create", "agent", "--memory", "128MiB", "--disk", "64MiB", "--idle", "never"]);
    let well = home.show("agent")["health"].clone();
    let figure = |health: &Value, name: &str| health[name].as_u64().unwrap();
    assert_eq!((figure(&well, "memory_bytes"), figure(&well, "oom_kills")), (128 * MIB, 0));
    assert!(
        figure(&well, "memory_used_bytes") < 100 * MIB && figure(&well, "disk_used_bytes") < 16 * MIB,
        "{well}"
    );
    assert_eq!(well["pressure"]["cpu"].is_number(), has("own-kernel"), "{well}");
    assert_eq!(names(&home, &["ls", "--filter", "trouble:any"]), [""; 0]);

    home.sh("agent", "tail /dev/zero || dd if=/dev/zero of=/workspace/filler bs=1M || true");
    let sick = home.show("agent")["health"].clone();
    assert_eq!((figure(&sick, "oom_kills"), text(&sick["last_oom_kill"]["program"])), (1, "tail".into()));
    assert_eq!(names(&home, &["ls", "--filter", "disk>90% oom>0"]), ["agent"]);
    assert!(home.ok(&["show", "agent"]).contains("its kernel killed tail"));
    assert_eq!(messages(&home, &["agent", "--type", "health"]).len(), 2);

    home.ok(&["exec", "agent", "--detach", "--", "sh", "-c", "while :; do :; done # hunter2"]);
    let is_hog = |process: &Value| text(&process["command"]).contains("hunter2");
    eventually("the loop leads the list", || is_hog(&home.list(&["top", "agent"])[0]));
    let hog = home.list(&["top", "agent"]).into_iter().find(is_hog).unwrap();
    assert!(hog["user"] == "root" && figure(&hog, "memory_bytes") > 0, "{hog}");
    let token = text(&home.json(&["token", "create", "watcher", "--role", "viewer"])["token"]);
    let viewed = home.command(&["top", "agent"]).env("TORPOR_TOKEN", token).output().unwrap();
    assert!(viewed.status.success() && !String::from_utf8_lossy(&viewed.stdout).contains("hunter2"));
    assert!(home.fails(&["kill", "agent", "1"]).contains("Torpor's agent"));
    assert!(home.fails(&["kill", "agent", "4294967295"]).contains("there is no process"));
    home.ok(&["kill", "agent", &hog["pid"].to_string(), "--signal", "KILL"]);
    eventually("the loop has gone", || !home.list(&["top", "agent"]).iter().any(is_hog));

    home.ok(&["set", "agent", "--idle", "2s"]);
    eventually("it sleeps although it is watched", || {
        home.run(&["top", "agent"]);
        home.state("agent") == "hibernated"
    });
    // The entry is written once the sleep has ended, which is a moment after the state has changed.
    eventually("the sleep is on the timeline", || !messages(&home, &["--type", "sleep"]).is_empty());
    home.kill_orchestrator();
    assert!(home.fails(&["top", "agent"]).contains("it is hibernated"));
    let asleep = home.show("agent");
    assert_eq!((text(&asleep["state"]), figure(&asleep["health"], "oom_kills")), ("hibernated".into(), 1));
    assert!(messages(&home, &["--type", "sleep"])[0].contains("nothing to do"));
    let points = home.json(&["graphs", "agent", "--since", "7d"])["points"].clone();
    assert!(
        points.as_array().unwrap().iter().any(|point| figure(point, "guest_disk_bytes") > 32 * MIB),
        "{points}"
    );

    // The kill is its parent's trouble, and the full disk is its own too.
    home.ok(&["fork", "agent", "--as", "child"]);
    home.ok(&["set", "child", "--idle", "never"]);
    home.ok(&["restore", "child"]);
    assert_eq!(names(&home, &["ls", "--filter", "trouble:oom"]), ["agent"]);
    assert_eq!(names(&home, &["ls", "--filter", "trouble:disk"]), ["agent", "child"]);
}

#[test]
fn the_timeline_says_who_did_what_and_outlasts_a_killed_orchestrator_and_a_deleted_vm() {
    let home = Home::new();
    home.ok(&["create", "team/agent", "--memory", "128MiB"]);
    let token = |name, role, namespace| {
        text(&home.json(&["token", "create", name, "--role", role, "--namespace", namespace])["token"])
    };
    let (runner, outsider) = (token("runner", "agent", "team"), token("outsider", "viewer", "other"));
    let run_as = |token: &str, arguments: &[&str]| {
        home.command(arguments).env("TORPOR_TOKEN", token).output().unwrap()
    };
    add_hook(&home, "team/agent", "wake.d/slow", "sleep 0.3");

    let mut follower = home.spawn(&["events", "--type", "wake", "--follow", "--json"]);
    assert!(run_as(&runner, &["hibernate", "team/agent"]).status.success());
    assert!(!run_as(&runner, &["set", "team/agent", "--idle", "1h"]).status.success());
    let wake = home.list(&["restore", "team/agent"]).remove(0);
    let checks = wake["checks"].as_array().unwrap();
    assert!(checks.iter().all(|check| check["duration_ms"].is_number()), "{wake}");
    assert!(checks.last().unwrap()["duration_ms"].as_f64().unwrap() >= 300.0, "{wake}");
    let followed = BufReader::new(follower.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(serde_json::from_str::<Value>(&followed).unwrap()["vm"], "agent");
    follower.kill().unwrap();
    follower.wait().unwrap();

    home.ok(&["set", "team/agent", "--idle", "2h", "--env", "TOKEN=hunter2"]);
    let action = text(&home.json(&["act", "team/agent", "--risk", "high", "--no-wait", "--", "true"])["id"]);
    eventually("it is pending", || home.json(&["action", &action[..9]])["state"] == "pending");
    home.ok(&["deny", &action[4..10]]);
    kill(home.show("team/agent")["pid"].as_u64().unwrap());
    eventually("it has failed", || home.state("team/agent") == "failed");
    home.kill_orchestrator();
    home.ok(&["rm", "team/agent", "--purge", "--yes"]);

    let mut events = home.list(&["events", "team/agent"]);
    // The gate took these for the action.
    events.retain(|event| event["type"] != "snapshot");
    let kinds = Vec::from_iter(events.iter().map(|event| text(&event["type"])));
    assert_eq!(kinds, ["create", "sleep", "wake", "settings", "approval", "refusal", "failure", "retention"]);
    assert_eq!((&events[1]["by"], &events[6]["by"]), (&"runner".into(), &Value::Null));
    assert!(events[2]["by"].is_string() && text(&events[2]["message"]).contains("for a request"));
    assert!(text(&events[3]["message"]).contains("idle=2h") && !home.ok(&["events"]).contains("hunter2"));
    assert!(text(&events[6]["message"]).contains("killed by signal 9"));
    assert_eq!(messages(&home, &["--by", "runner"]).len(), 2);
    assert_eq!(messages(&home, &["--until", "1d"]), [""; 0]);
    assert_eq!(run_as(&outsider, &["events", "--json"]).stdout, b"[]\n");
    assert!(home.fails(&["events", "agnet"]).contains("there is no VM"));
    assert_eq!(home.json(&["graphs", "--since", "1d"])["wakes"][0]["latency_ms"], wake["latency_ms"]);

    home.ok(&["stop"]);
    let lives = messages(&home, &["--type", "orchestrator", "--since", "1h"]);
    let unclean = lives.iter().filter(|message| message.contains("unclean stop")).count();
    assert_eq!(
        (unclean, lives.iter().filter(|message| message.contains("started: ")).count()),
        (1, 3),
        "{lives:?}"
    );
}

#[test]
fn verbs_filter_sort_and_abbreviate_and_usage_agrees_with_du() {
    let home = Home::with_config("[views.tonight]\nfilter = 'expires<12h'\nsort = 'expires'\n");
    home.ok(&["create", "a", "--memory", "128MiB"]);
    home.ok(&["hibernate", "a"]);
    home.ok(&["restore", "a"]);
    let snapshot = text(&home.json(&["snapshot", "a"])["id"]);
    home.ok(&["hibernate", "a"]);
    home.ok(&["fork", "a", "--hibernated", "--count", "11", "--snapshot", &snapshot[..10]]);
    assert_eq!(names(&home, &["ls"])[9..], ["a-9", "a-10", "a-11"]);
    let id = text(&home.show("a-7")["id"]);
    assert_eq!(home.show(&id[..10])["name"], "a-7");
    for too_short in [&id[..8], &id[3..10]] {
        assert!(home.fails(&["rm", too_short, "--yes"]).contains("there is no VM"));
    }

    home.ok(&["retain", "a-2", "5h"]);
    home.ok(&["retain", "a-10", "3h"]);
    assert_eq!(names(&home, &["ls", "--view", "tonight"]), ["a-10", "a-2"]);
    assert_eq!(names(&home, &["ls", "--filter", "name=a or expires<4h"]), ["a", "a-10"]);
    let countdowns = home.list(&["retention"]);
    assert_eq!(countdowns[0]["name"], "a-10");
    assert!(countdowns.iter().any(|vm| vm["name"] == "a" && vm["usual_absence_seconds"].is_u64()));
    assert!(home.fails(&["ls", "--filter", "stat:running"]).contains("there is no key \"stat\""));
    assert!(!home.fails(&["stpo"]).contains("torpor stop"));

    assert!(home.fails(&["rm", "--filter", " ", "--yes"]).contains("the filter is empty"));
    assert!(home.fails(&["rm", "--filter", "expires<12h"]).contains("a-10"));
    assert_eq!(names(&home, &["rm", "--filter", "expires<12h", "--dry-run"]), ["a-2", "a-10"]);
    assert_eq!(names(&home, &["retain", "--filter", "expires<4h", "9d", "--yes"]), ["a-10"]);
    assert_eq!(names(&home, &["rm", "--filter", "expires<12h", "--yes"]), ["a-2"]);
    assert_eq!(names(&home, &["ls"]).len(), 11);

    eventually("the account agrees with du", || {
        let accounted = home.json(&["usage"])["disk"]["home_bytes"].as_u64().unwrap();
        let du = Command::new("du").args(["-s", "-B1"]).arg(&home.path).output().unwrap();
        String::from_utf8_lossy(&du.stdout).split('\t').next() == Some(&accounted.to_string())
    });
    let account = || home.json(&["usage"])["disk"].clone();
    let before = account();
    let savings = before["savings"].as_array().unwrap();
    let saving = savings.iter().find(|saving| saving["command"] == "torpor hibernate --cold a").unwrap();
    home.ok(&["hibernate", "--cold", "a"]);
    eventually("the advice pays", || {
        let freed =
            before["home_bytes"].as_u64().unwrap().saturating_sub(account()["home_bytes"].as_u64().unwrap());
        freed >= saving["bytes"].as_u64().unwrap() * 9 / 10
    });
}
