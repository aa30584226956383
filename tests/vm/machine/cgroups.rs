//! Workloads that leave the agent's cgroups, as containers do.

use crate::common::*;

/// Starts a busy loop in a new cgroup. It also freezes another, and moves the agent as some engines do.
const WORKLOAD: &str = "
cd /sys/fs/cgroup; mkdir -p engine/one paused evacuated; echo 1 > paused/cgroup.freeze
echo 1 > evacuated/cgroup.procs
sh -c 'echo 0 > engine/one/cgroup.procs; while [ ! -e /tmp/stop ]; do :; done' > /dev/null 2>&1 &";

pub const CONFIG_WITH_KEY: &str =
    "[credentials.key]\ncommand = 'test ! -e \"$TORPOR_FAILPOINTS/no-key\" && echo key'";

/// Sleeps the VM `a`, and wakes it without its credential. Its workloads stay as the sleep left them.
pub fn wake_blocked(home: &Home) {
    home.ok(&["hibernate", "a"]);
    home.arm("no-key", "");
    home.run(&["restore", "a"]);
    std::fs::remove_file(home.scratch("failpoints").join("no-key")).unwrap();
}

#[test]
fn a_workload_in_a_cgroup_of_its_own_is_frozen_and_keeps_its_vm_awake_like_any_other() {
    let home = Home::with_config(CONFIG_WITH_KEY);
    home.ok(&["create", "a", "--idle", "never", "--credential", "key"]);
    home.sh("a", WORKLOAD);
    let frozen = || {
        let script = "cd /sys/fs/cgroup; cat engine/cgroup.freeze paused/cgroup.freeze";
        home.ok(&["exec", "a", "--force", "--", "sh", "-ec", script])
    };

    wake_blocked(&home);
    assert_eq!(frozen(), "1\n1");
    home.ok(&["unblock", "a"]);
    assert_eq!(frozen(), "0\n1");
    home.ok(&["snapshot", "a"]);
    assert_eq!(frozen(), "0\n1");

    let pid = home.json(&["set", "a", "--idle", "3s"])["pid"].clone();
    eventually("it is seen to be busy", || {
        let vm = home.show("a");
        assert_eq!(vm["pid"], pid, "it slept");
        vm["kept_awake_by"] == serde_json::json!(["CPU use"])
    });
    super::stays_up(&home, "a");
    home.sh("a", "touch /tmp/stop");
    eventually("it sleeps", || home.state("a") == "hibernated");
}
