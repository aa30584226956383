//! The orchestrator's own life: starting on demand, restarting, stopping, and telling clients what happens.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;

use crate::common::*;

#[test]
fn a_restarted_orchestrator_lists_every_vm_and_takes_over_the_running_ones() {
    let home = Home::new();
    assert!(home.fails(&["status"]).contains("no orchestrator"));
    let racers: Vec<_> = (0..4).map(|_| home.spawn(&["ls"])).collect();
    assert!(racers.into_iter().all(|mut racer| racer.wait().unwrap().success()));
    eventually("the losers of the race end", || home.processes().len() == 1);
    assert_eq!(home.path.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert!(home.fails(&["serve"]).contains("already serves"));

    let pid = home.json(&["create", "team/agent", "--label", "role=coder"])["pid"].clone();
    let keeper = home.start_keeper("team/agent");
    home.ok(&["fork", "team/agent", "--hibernated"]);
    home.kill_orchestrator();

    let listed: Vec<_> = home
        .list(&["ls"])
        .iter()
        .map(|vm| (text(&vm["name"]), text(&vm["state"]), vm["pid"].clone()))
        .collect();
    assert_eq!(
        listed,
        [
            ("agent".into(), "running".into(), pid),
            ("agent-1".into(), "hibernated".into(), serde_json::Value::Null)
        ]
    );
    assert_eq!(home.ask_keeper("team/agent"), keeper);

    // As under Yama, which keeps an orchestrator out of the memory of a VMM that is not its child.
    home.arm("qemu.read-memory", "fail");
    assert_eq!(home.list(&["stop"]).len(), 1);
    assert_eq!(home.is_armed("qemu.read-memory"), backend() != "qemu");
    eventually("nothing is left running", || home.processes().is_empty());
    assert_eq!(home.ask_keeper("team/agent"), keeper);
    assert_eq!(home.show("team/agent")["labels"]["role"], "coder");
}

/// The API as a script uses it: plain HTTP on the socket.
pub fn events(home: &Home) -> impl Iterator<Item = serde_json::Value> + use<> {
    let short = home.scratch("short");
    let _ = std::os::unix::fs::symlink(&home.path, &short);
    let directory = std::fs::File::open(short).unwrap();
    let path = format!("/proc/self/fd/{}/torpor.sock", std::os::fd::AsRawFd::as_raw_fd(&directory));
    let mut socket = std::os::unix::net::UnixStream::connect(path).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    socket.write_all(b"GET /v1/events HTTP/1.0\r\n\r\n").unwrap();
    let mut events = BufReader::new(socket)
        .lines()
        .map(Result::unwrap)
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(&line).ok());
    assert_eq!(events.next().unwrap()["type"], "overview");
    events
}

#[test]
fn changes_go_out_as_numbered_events_and_twenty_wakes_at_once_are_one() {
    let home = Home::new();
    home.ok(&["ls"]);
    let events = events(&home);
    home.ok(&["create", "agent"]);
    home.ok(&["hibernate", "agent"]);
    let wakers: Vec<_> = (0..20).map(|_| home.spawn(&["exec", "agent", "--", "true"])).collect();
    assert!(wakers.into_iter().all(|mut waker| waker.wait().unwrap().success()));
    home.ok(&["rm", "agent", "--purge", "--yes"]);

    let events: Vec<_> = events.take_while(|event| event["type"] != "vm_deleted").collect();
    assert!(events.windows(2).all(|pair| pair[0]["seq"].as_u64().unwrap() + 1 == pair[1]["seq"]));
    let mut states: Vec<String> =
        events.iter().filter(|it| it["type"] == "vm").map(|it| text(&it["data"]["state"])).collect();
    states.dedup();
    assert_eq!(states, ["creating", "running", "hibernating", "hibernated", "restoring", "running"]);
    assert_eq!(events.iter().filter(|it| it["type"] == "restored").count(), 1);
}
