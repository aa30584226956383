//! Sleeping when idle, and what a guest can ask for itself.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::common::*;
use crate::sockets::*;
use crate::stand_ins::add_hook;

/// With one second of idle time, `reason` alone must keep the VM up. Once `end` has run, it must sleep.
#[track_caller]
fn stays_up(home: &Home, reason: &str, end: impl FnOnce()) {
    let pid = home.json(&["set", "a", "--idle", "1s"])["pid"].clone();
    eventually(reason, || {
        let vm = home.show("a");
        assert_eq!(vm["pid"], pid, "it slept despite {reason}");
        vm["kept_awake_by"].as_array().unwrap().iter().any(|it| text(it).contains(reason))
    });
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(3) {
        assert_eq!(home.state("a"), "running", "it slept despite {reason}");
        std::thread::sleep(Duration::from_millis(500));
    }
    end();
    falls_asleep(home);
}

#[track_caller]
fn falls_asleep(home: &Home) {
    eventually("it sleeps by itself", || home.state("a") == "hibernated");
    home.ok(&["set", "a", "--idle", "never"]);
}

#[test]
fn a_vm_sleeps_by_itself_only_when_idle_and_keeps_what_a_manual_sleep_keeps() {
    let (home, server) = (Home::new(), Server::start());
    assert!(home.fails(&["create", "a", "--idle", "0s"]).contains("at least 1s"));
    let vm = home.json(&["create", "a", "--allow", &server.address]);
    assert!(vm["idle"] == "5m" && vm["sleeps_at"].is_string(), "{vm}");
    home.ok(&["set", "a", "--idle", "never"]);

    let keeper = home.start_keeper("a");
    home.sh("a", "head -c 1m /dev/urandom | tee unflushed > /tmp/in-memory");
    let contents = || (home.sh("a", "md5sum unflushed /tmp/in-memory"), home.ask_keeper("a"));
    let what_is_kept = || {
        let (vm, snapshots) = (home.show("a"), home.list(&["snapshots", "a"]));
        let snapshots: Vec<_> =
            snapshots.iter().map(|it| [&it["depth"], &it["tier"], &it["cause"]]).collect();
        (json!([vm["tier"], vm["pid"], vm["expires_at"].is_string(), snapshots]), contents())
    };
    let before = contents();
    home.ok(&["hibernate", "a"]);
    let manual = what_is_kept();
    home.ok(&["set", "a", "--idle", "1s"]);
    falls_asleep(&home);
    assert_eq!(what_is_kept(), manual);
    assert_eq!((manual.1, text(&home.show("a")["woken_by"])), (before, "command".into()));

    home.sh("a", "sh -c 'while [ ! -e /tmp/stop ]; do :; done' &");
    stays_up(&home, "CPU use", || drop(home.sh("a", "touch /tmp/stop")));

    let mut attached = home.spawn(&["exec", "a", "--", "sh", "-c", "echo; exec cat"]);
    std::io::Read::read_exact(attached.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    stays_up(&home, "command", || assert!(attached.wait().unwrap().success()));

    home.sh("a", &format!("wget -qO /tmp/reply http://{}/ &", server.address));
    let mut outside = server.accept();
    outside.message();
    stays_up(&home, "awaits a reply", || {
        outside.send("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nlate");
    });
    assert_eq!(home.sh("a", "cat /tmp/reply"), "late");

    // Asked from a wake hook, which the wake itself waits for.
    add_hook(&home, "a", "wake.d/stay", "rm $0; torpor-guest keep-awake 1h");
    home.ok(&["hibernate", "a"]);
    home.sh("a", "true");
    stays_up(&home, "its own request", || drop(home.sh("a", "torpor-guest keep-awake off")));
    assert_eq!(home.ask_keeper("a"), keeper);
}

#[test]
fn a_guest_sleeps_until_the_time_it_asks_for_and_finds_its_connections_reset() {
    let (home, server) = (Home::new(), Server::start());
    home.ok(&["create", "a", "--idle", "never", "--forward", &format!("7:{}", server.address)]);
    let refusal = |verb: &str| home.sh("a", &format!("torpor-guest {verb} 2>&1 || echo status $?"));
    let unknown = refusal("nap");
    assert!(unknown.contains("torpor-guest sleep-until") && unknown.ends_with("status 2"), "{unknown}");
    assert!(refusal("sleep-until 1y").contains("would expire first"));
    assert!(refusal("keep-awake 1y").contains("for 1d at a time"));

    home.sh("a", "(wget -Y off -qO- http://127.0.0.1:7/ || touch /tmp/was-reset) &");
    let mut outside = server.accept();
    outside.message();
    // A call from an attached command returns, and the sleep follows when that has ended.
    assert!(home.sh("a", "torpor-guest sleep-until 1h").starts_with("sleeping until"));
    eventually("it sleeps", || home.state("a") == "hibernated");
    outside.expect_end();
    home.kill_orchestrator();
    assert!(home.show("a")["wakes_at"].is_string());
    home.sh("a", "until [ -e /tmp/was-reset ]; do sleep 0.1; done");

    // Unattached, the call returns only at the wake. It starts when the server closes its connection.
    let nap = "wget -Y off -qO- http://127.0.0.1:7/; torpor-guest sleep-until 4s && wget -Y off -qO- http://127.0.0.1:7/";
    home.ok(&["exec", "a", "--", "sh", "-c", &format!("({nap}) &")]);
    let start_signal = server.accept();
    drop(start_signal);
    let _after_the_nap = server.accept();
    eventually("the alarm is spent", || home.show("a")["wakes_at"].is_null());
    assert_eq!(home.show("a")["woken_by"], "timer");
}
