//! A guest that misbehaves, beside one that does not.

use crate::common::*;
use crate::sockets::*;

/// No name here is ever looked up, since the guest has no egress rule.
const FLOODS: [&str; 4] = [
    "yes > /dev/console",
    "n=0; while :; do n=$((n + 1)); wget -q http://host-$n.invalid/; done",
    "while :; do torpor-guest keep-awake 1m; torpor-guest $(head -c 9000 /dev/urandom | base64); done",
    "while :; do head -c 200000 /dev/urandom | nc 127.0.0.1 3128; done",
];

#[test]
fn a_guest_that_floods_or_falls_silent_harms_no_other_vm() {
    let home = Home::new();
    let port = host_port(&home.json(&["create", "quiet", "--publish", "0:80"]), 0);
    home.sh("quiet", "echo hello > index.html; httpd -p 80 -h /workspace");
    let (keeper, orchestrator) = (home.start_keeper("quiet"), home.json(&["status"])["pid"].clone());
    let quiet_is_unharmed = || {
        home.ok(&["hibernate", "quiet"]);
        assert_eq!((get(port).as_deref(), home.ask_keeper("quiet")), (Some("hello"), keeper.clone()));
        assert_eq!(home.json(&["status"])["pid"], orchestrator);
    };

    // A fork maps the same memory file as its parent, which is as close as two guests come.
    home.ok(&["fork", "quiet", "--prefix", "loud"]);
    home.sh("loud-1", "echo overwritten > index.html");
    let mut unread = home.spawn(&["exec", "loud-1", "--", "yes"]);
    let floods = FLOODS.map(|flood| format!("(set +e; {flood}) > /dev/null 2>&1 &")).join("\n");
    home.sh("loud-1", &floods);
    let refused = || home.show("loud-1")["refused"].as_array().unwrap().len();
    eventually("the floods reach the host", || refused() >= 3);
    quiet_is_unharmed();

    // Its agent stops answering, with a request of the host's waiting on it.
    let freeze = "cd /sys/fs/cgroup; mkdir stuck; echo 1 > stuck/cgroup.procs; echo 1 > stuck/cgroup.freeze; \
                  echo '<0>the agent is frozen' > /dev/kmsg";
    let mut frozen = home.spawn(&["exec", "loud-1", "--", "sh", "-c", &format!("killall yes; {freeze}")]);
    let is_frozen = || home.ok(&["logs", "loud-1"]).contains("the agent is frozen");
    eventually("the agent is frozen", is_frozen);
    quiet_is_unharmed();
    kill(home.show("loud-1")["pid"].as_u64().unwrap());
    drop(unread.stdout.take());
    assert!(!frozen.wait().unwrap().success() && !unread.wait().unwrap().success());
    quiet_is_unharmed();
}
