//! Quotas hold under concurrent requests, and never cost a VM its state.

use crate::common::Home;

/// Runs the commands at once, and counts those that succeed. The others must fail on a quota.
fn successes(home: &Home, commands: &[&[&str]]) -> usize {
    let children = Vec::from_iter(commands.iter().map(|args| home.spawn(args)));
    let outputs = children.into_iter().map(|child| child.wait_with_output().unwrap());
    let failures = outputs.filter(|it| !it.status.success()).map(|it| String::from_utf8(it.stderr).unwrap());
    commands.len() - failures.inspect(|error| assert!(error.contains("quota"), "{error}")).count()
}

#[test]
fn quotas_bound_vms_memory_and_storage_and_never_stop_a_hibernation() {
    let home = Home::with_config(
        "[defaults]\nmemory = \"128MiB\"\n[quotas.\"*\"]\nvms = 0\n[quotas.default]\nvms = 4\nmemory = \"200MiB\"\n",
    );
    assert!(home.fails(&["create", "a", "--namespace", "other"]).contains("quota of 0"));
    assert_eq!(successes(&home, &[&["create", "a"], &["create", "b"], &["create", "c"]]), 1);
    let vm = &crate::common::text(&home.list(&["ls"])[0]["name"]);
    assert!(home.fails(&["fork", vm]).contains("of memory awake"));
    assert!(home.fails(&["reboot", vm, "--memory", "256MiB"]).contains("of memory awake"));
    assert_eq!((home.list(&["ls"]).len(), home.state(vm)), (1, "running".into()));

    home.ok(&["hibernate", vm]);
    home.ok(&["fork", vm, "--hibernated", "--prefix", "x"]);
    let forks = [vm, "x-1"].map(|parent| ["fork", parent, "--hibernated", "--prefix", "x", "--count", "2"]);
    assert_eq!(successes(&home, &[&forks[0], &forks[1], &forks[0], &forks[1]]), 1);
    assert_eq!(home.list(&["ls"]).len(), 4);
    home.ok(&["rm", "x-3", "--yes"]);
    home.ok(&["fork", vm, "--hibernated", "--prefix", "y"]);
    assert!(home.fails(&["recover", "x-3"]).contains("quota of 4"));
    assert_eq!(successes(&home, &[&["restore", "x-1"], &["restore", "x-2"], &["restore", "y-1"]]), 1);

    home.ok(&["stop"]);
    home.configure("[quotas.default]\nstorage = \"1MiB\"\n");
    home.ok(&["ls"]);
    home.sh(vm, "head -c 2000000 /dev/urandom > /workspace/kept");
    assert_eq!(successes(&home, &[&["snapshot", vm], &["fork", vm], &["create", "d"]]), 0);
    home.ok(&["hibernate", vm]);
    assert_eq!(home.sh(vm, "wc -c < /workspace/kept"), "2000000");
}
