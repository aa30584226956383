//! What a guest is told and asked before it works again: clock, randomness, credentials and hooks.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::common::*;
use crate::sockets::*;
use crate::stand_ins::add_hook;

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

#[test]
fn a_running_workload_never_sees_its_old_time_or_its_siblings_random_bytes() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    // Its first act under a new name is to read the time and the generator. The sleep hook sets the
    // clock far back, as a long sleep would, so that a stale reading cannot pass for a fresh one.
    let watcher =
        "echo $$ > /tmp/watcher; while read name < /proc/sys/kernel/hostname; test $name = a; do :; done
        read random < /proc/sys/kernel/random/uuid; : > /tmp/stamp; echo $random > /tmp/first";
    let ticker = "until test -e /run/torpor/stop; do date +%s; done > /tmp/ticks";
    add_hook(&home, "a", "sleep.d/rewind", "date -s @1000000000");
    home.ok(&["exec", "a", "--detach", "--", "sh", "-c", watcher]);
    home.ok(&["hibernate", "a"]);
    let forked_at = now();
    let mut machine_ids = HashSet::new();
    home.ok(&["fork", "a", "--count", "3"]);
    let firsts = ["a-1", "a-2", "a-3"].map(|fork| {
        let first = home
            .sh(fork, "until test -s /tmp/first; do sleep 0.1; done; stat -c %Y /tmp/stamp; cat /tmp/first");
        machine_ids.insert(home.sh(fork, "cat /etc/machine-id"));
        home.ok(&["rm", fork, "--purge", "--yes"]);
        let (stamp, random) = first.split_once('\n').unwrap();
        assert!(stamp.parse::<u64>().unwrap() + 60 > forked_at, "{fork} read the time {stamp}");
        random.to_owned()
    });
    machine_ids.insert(home.sh("a", "cat /etc/machine-id"));
    assert_eq!((HashSet::from(firsts).len(), machine_ids.len()), (3, 4));

    // Through a plain sleep, the readings leap over the whole of it: none falls inside.
    home.sh("a", "rm /etc/torpor/hooks/sleep.d/rewind; kill $(cat /tmp/watcher)");
    add_hook(&home, "a", "wake.d/note", "echo $TORPOR_SLEPT_SECONDS > /tmp/slept");
    home.ok(&["exec", "a", "--detach", "--", "sh", "-c", ticker]);
    home.sh("a", "until test -s /tmp/ticks; do sleep 0.1; done");
    home.ok(&["hibernate", "a"]);
    let slept_at = now();
    std::thread::sleep(Duration::from_secs(4));
    let woken_at = now();
    let script = format!(
        "until test $(tail -n 1 /tmp/ticks) -gt {woken_at}; do sleep 0.1; done; touch /run/torpor/stop; uniq /tmp/ticks"
    );
    let ticks: Vec<u64> = home.sh("a", &script).lines().map(|it| it.parse().unwrap()).collect();
    assert!(
        ticks[0] <= slept_at + 1 && ticks.iter().all(|&it| it <= slept_at + 1 || it + 1 >= woken_at),
        "{slept_at} {woken_at} {ticks:?}"
    );
    assert!(home.sh("a", "cat /tmp/slept").parse::<u64>().unwrap() >= 4);

    add_hook(&home, "a", "wake.d/hang", "sleep 9999");
    home.configure("[timeouts]\nguest = '2m'\nhook = '1s'");
    home.ok(&["stop"]);
    assert!(home.fails(&["restore", "a"]).contains("hook:hang failed: timed out after 1s"));
}

#[test]
fn credentials_are_fresh_at_each_wake_and_a_failed_check_holds_work_until_it_is_put_right() {
    let home = Home::with_config(
        "[credentials.token]\ncommand = 'cat token; cat token >&2; test ! -e broken'\ntimeout = '2m'
         [credentials.theirs]\nfile = 'token'\nnamespaces = ['team']
         [credentials.payments]\nfile = 'token'\nactions_only = true",
    );
    let rotate = |to: &str| std::fs::write(home.path.join("token"), format!("hush-hush-{to}\n")).unwrap();
    let broken = home.path.join("broken");
    let token = || home.sh("a", "cat /run/torpor/credentials/token");
    let journal = || home.sh("a", "cat /tmp/journal; : > /tmp/journal");
    let is_held = |why: &str| {
        assert!(home.fails(&["exec", "a", "--", "true"]).contains(why));
        assert!(text(&home.show("a")["blocked"]).contains(why));
    };
    assert!(
        home.fails(&["create", "a", "--credential", "theirs"])
            .contains("no credential theirs for the namespace")
    );
    assert!(home.fails(&["create", "a", "--credential", "payments"]).contains("only to approved actions"));
    rotate("1");
    let port = host_port(&home.json(&["create", "a", "--credential", "token", "--publish", "0:80"]), 0);
    home.sh("a", "echo hello > index.html; httpd -p 80 -h /workspace");
    assert_eq!(token(), "hush-hush-1");
    add_hook(&home, "a", "sleep.d/note", "echo sleep >> /tmp/journal");
    add_hook(
        &home,
        "a",
        "wake.d/1-note",
        "echo wake $TORPOR_VM $TORPOR_FORKED $(cat /run/torpor/credentials/*) >> /tmp/journal",
    );
    add_hook(&home, "a", "wake.d/2-database", "cat /run/torpor/credentials/*; test ! -e /tmp/down");
    add_hook(&home, "a", "wake.d/3-cache.optional", "exit 1");
    home.ok(&["hibernate", "a"]);
    rotate("2");
    home.ok(&["fork", "a"]);
    assert_eq!(home.sh("a-1", "cat /tmp/journal"), "sleep\nwake a-1 1 hush-hush-2");
    home.ok(&["rm", "a-1", "--purge", "--yes"]);
    assert_eq!(journal(), "sleep\nwake a 0 hush-hush-2");
    home.arm("capture.staged", "fail");
    home.fails(&["hibernate", "a"]);
    assert_eq!(journal(), "sleep\nwake a 0 hush-hush-2");

    home.sh("a", "touch /tmp/down");
    home.ok(&["hibernate", "a"]);
    let restored = home.run(&["--json", "restore", "a"]);
    let wakes: Value = serde_json::from_slice(&restored.stdout).unwrap();
    let failed = wakes[0]["checks"].as_array().unwrap().iter().filter(|it| it["ok"] == false);
    assert_eq!(
        failed.map(|it| &it["name"]).collect::<Vec<_>>(),
        ["hook:2-database", "hook:3-cache.optional"]
    );
    assert_eq!(restored.status.code(), Some(1));
    is_held("hook:2-database");
    assert_eq!(get(port), None);
    home.kill_orchestrator();
    is_held("hook:2-database");
    home.fails(&["recheck", "a"]);
    let mut shell = home.spawn(&["shell", "a"]);
    std::io::Write::write_all(shell.stdin.as_mut().unwrap(), b"rm /tmp/down; exit\n").unwrap();
    assert!(shell.wait_with_output().unwrap().status.success());
    rotate("3");
    home.ok(&["recheck", "a"]);
    assert_eq!((token().as_str(), &home.show("a")["blocked"]), ("hush-hush-3", &Value::Null));
    assert_eq!(get(port).as_deref(), Some("hello"));

    let worker = home.ok(&["exec", "a", "--detach", "--", "sleep", "9999"]);
    let events = format!("cat /sys/fs/cgroup/torpor/*/{worker}/cgroup.events; ls /run/torpor/credentials");
    let worker_and_credentials = || home.ok(&["exec", "a", "--force", "--", "sh", "-c", &events]);
    journal();
    home.ok(&["hibernate", "a"]);
    std::fs::write(&broken, "").unwrap();
    is_held("credential:token");
    assert!(worker_and_credentials().ends_with("frozen 1"));
    home.ok(&["unblock", "a"]);
    assert!(worker_and_credentials().ends_with("frozen 0"));
    home.kill_orchestrator();
    assert_eq!(journal(), "sleep\nwake a 0");

    let mut told =
        vec![home.log().into_bytes(), restored.stdout, restored.stderr, home.run(&["--json", "ls"]).stdout];
    let is_catalog =
        |file: &&std::path::PathBuf| file.file_name().unwrap().to_string_lossy().starts_with("catalog");
    told.extend(home.files("").iter().filter(is_catalog).map(|file| std::fs::read(file).unwrap()));
    assert!(told.len() > 4 && !told.iter().any(|bytes| String::from_utf8_lossy(bytes).contains("hush-hush")));
}
