//! What is particular to gVisor. `make test` and `make test-gvisor` run these, with `runsc` on `PATH`.

use serde_json::{Value, json};

use crate::common::*;
use crate::gate::assert_holds;
use crate::stand_ins::shadow;

/// A home whose own choice is a microVM.
fn mixed_home(config: &str) -> Home {
    let mut home = Home::with_config(config);
    home.env.push(("TORPOR_BACKEND".into(), "qemu".into()));
    home
}

fn home_with_sandbox(flags: &[&str]) -> Home {
    let home = mixed_home("");
    assert_eq!(home.json(&[&["create", "a", "--backend", "gvisor"], flags].concat())["backend"], "gvisor");
    home
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a number"))
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn one_fleet_mixes_backends_and_a_namespace_can_choose_or_forbid_gvisor() {
    let mut home = mixed_home("[backends]\ndefault.ci = 'gvisor'\nrequire_microvm = ['prod']");
    home.env.push(("TORPOR_BACKEND".into(), "auto".into()));
    assert_ne!(home.json(&["create", "plain"])["backend"], "gvisor");
    assert_eq!(home.json(&["create", "ci/job"])["backend"], "gvisor");
    assert_eq!(home.json(&["fork", "ci/job"])[0]["backend"], "gvisor");
    assert_eq!(home.list(&["ls", "--filter", "backend:gvisor"]).len(), 2);
    assert_holds(&home.fails(&["create", "prod/a", "--backend", "gvisor"]), &["prod requires a microVM"]);

    home.ok(&["hibernate", "ci/job", "--standby"]);
    home.configure("[backends]\nrequire_microvm = ['ci']");
    home.ok(&["reload"]);
    assert_holds(&home.fails(&["restore", "ci/job"]), &["ci requires a microVM", "still hibernated"]);
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn another_release_is_refused_and_a_guest_wakes_with_the_runsc_that_the_home_keeps() {
    let mut home = home_with_sandbox(&[]);
    let keeper = home.start_keeper("a");
    home.ok(&["stop"]);
    shadow(&mut home, "runsc", "echo runsc version release-20250106.0");
    assert_holds(
        &home.fails(&["create", "b", "--backend", "gvisor"]),
        &["20250106", "needs 20240729", "Debian 13"],
    );
    assert_eq!(home.ask_keeper("a"), keeper);
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn doctor_tries_gvisor_and_says_which_limits_are_soft() {
    let diagnosis = Home::new().json(&["doctor"]);
    let check = |name: &str| {
        diagnosis["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
    };
    assert_eq!(check("gvisor/systrap")["verdict"], "ok", "{diagnosis:#}");
    assert_holds(&text(&check("gvisor limits")["detail"]), &["disk size is enforced", "cgroup"]);
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn a_sandbox_is_taken_over_and_one_that_dies_is_failed_and_can_be_rolled_back() {
    let home = home_with_sandbox(&[]);
    let keeper = home.start_keeper("a");
    let pid = number(&home.show("a")["pid"]);
    home.kill_orchestrator();
    assert_eq!((home.ask_keeper("a"), number(&home.show("a")["pid"])), (keeper.clone(), pid));
    home.sh("a", "kill -TERM 1; echo before > file");
    let snapshot = text(&home.json(&["snapshot", "a"])["id"]);
    home.sh("a", "echo after > file");

    kill(pid);
    eventually("it has failed", || home.state("a") == "failed");
    let way_back = format!("torpor restore a --snapshot {snapshot}");
    assert_holds(&home.fails(&["restore", "a"]), &["after its last snapshot is lost", &way_back]);
    assert_holds(&home.fails(&["reboot", "a"]), &["gvisor backend lacks reboot", &way_back]);
    home.ok(&["restore", "a", "--snapshot", &snapshot]);
    assert_eq!((home.ask_keeper("a"), home.sh("a", "cat file")), (keeper, "before".into()));
    assert!(home.list(&["snapshots", "a"]).iter().all(|snapshot| snapshot["depth"] == "full"));
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn a_sandbox_has_namespaces_of_its_own_no_privileges_and_no_path_of_the_host() {
    let home = home_with_sandbox(&[]);
    let pid = number(&home.show("a")["pid"]);
    for kind in ["user", "pid", "mnt", "net", "ipc", "uts"] {
        let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/{kind}")).unwrap();
        assert_ne!(namespace(&pid.to_string()), namespace("self"), "{kind}");
    }
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    assert_holds(&status, &["Seccomp:\t2", "NoNewPrivs:\t1"]);
    assert!(!status.contains("Uid:\t0\t"), "{status}");
    let reachable = files_under(format!("/proc/{pid}/root/").as_ref());
    assert!(reachable.iter().all(|file| file.ends_with("etc/localtime")), "{reachable:?}");
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn files_are_on_the_hosts_disk_and_both_sizes_are_held_to() {
    let home = home_with_sandbox(&["--memory", "128MiB", "--disk", "256MiB", "--idle", "never"]);
    home.sh("a", "yes | head -c 200000000 > big");
    assert!(home.disk_usage("vms") > 190 * MIB && number(&home.show("a")["memory_bytes"]) < 128 * MIB);
    let full = home.run(&["exec", "a", "--", "cp", "big", "second"]);
    assert_holds(&String::from_utf8_lossy(&full.stderr), &["No space left"]);
    assert_holds(&home.ok(&["show", "a"]), &["disk is 100% full", "hard-limits"]);

    assert_eq!(home.run(&["exec", "a", "--", "tail", "/dev/zero"]).status.code(), Some(137));
    let health = home.show("a")["health"].clone();
    assert_eq!((&health["oom_kills"], &health["last_oom_kill"]["program"]), (&json!(1), &json!("tail")));
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn a_guests_memory_and_cpu_time_are_metered_awake_and_on_standby() {
    let home = home_with_sandbox(&["--idle", "never"]);
    let idle = number(&home.show("a")["memory_bytes"]);
    home.sh("a", "head -c 100000000 /dev/urandom > /dev/shm/fill; while :; do :; done &");
    eventually("the loop and the file are seen", || {
        let vm = home.show("a");
        vm["cpu_percent"].as_f64() > Some(10.0) && number(&vm["memory_bytes"]) > idle + 80 * MIB
    });
    let asleep = home.list(&["hibernate", "a", "--standby"]).remove(0);
    assert!(number(&asleep["memory_bytes"]) > 90 * MIB, "{asleep}");
    assert_eq!(home.list(&["restore", "a"])[0]["temperature"], "hot");
    assert_eq!(home.show("a")["pid"], asleep["standby_pid"]);
    assert_eq!(home.sh("a", "wc -c < /dev/shm/fill"), "100000000");
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn a_second_checkpoint_stores_little_more_than_what_changed() {
    let home = home_with_sandbox(&[]);
    // Removing the first file of each pair shifts all the pages that follow it.
    let random = |bytes: u32, file: &str| format!("head -c {bytes} /dev/urandom > {file}; ");
    home.sh(
        "a",
        &["/dev/shm", "/workspace"]
            .map(|at| random(4096, &format!("{at}/first")) + &random(40_000_000, &format!("{at}/big")))
            .concat(),
    );
    assert!(number(&home.json(&["snapshot", "a"])["written_bytes"]) > 70 * MIB);
    home.sh("a", &format!("rm first /dev/shm/first; {}", random(2_000_000, "new")));
    let second = home.json(&["snapshot", "a"]);
    assert!(number(&second["written_bytes"]) < 4 * MIB, "{second}");
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn a_shell_never_sees_its_job_frozen_and_a_process_that_a_workload_stopped_stays_so() {
    let home = home_with_sandbox(&[]);
    let shell = "set -m; sh -c 'touch ready; until [ -e go ]; do sleep 0.05; done'; echo status $?";
    let job = home.spawn(&["exec", "a", "--tty", "--", "sh", "-c", shell]);
    let stopped =
        home.sh("a", "until [ -e ready ]; do sleep 0.05; done; sleep 1000 > /dev/null 2>&1 & echo $!");
    home.sh("a", &format!("kill -STOP {stopped}"));
    for _ in 0..5 {
        home.ok(&["snapshot", "a"]);
    }
    assert_holds(&home.sh("a", &format!("touch go; cat /proc/{stopped}/status")), &["(stopped)"]);
    assert_holds(&String::from_utf8_lossy(&job.wait_with_output().unwrap().stdout), &["status 0"]);
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn an_approval_says_that_its_dry_run_was_not_observed_and_is_bound_to_what_it_names() {
    let home = home_with_sandbox(&[]);
    home.sh("a", "echo 'echo old > done' > job.sh");
    let (id, action) = home.pending("a", &["--risk", "high"], "sh job.sh");
    assert_holds(&action.to_string(), &["unobserved", "backend cannot watch", "/workspace/done"]);
    home.sh("a", "sed -i s/old/new/ job.sh");
    assert_eq!(home.approve(&id)["state"], "pending");
    assert_eq!(home.approve(&id)["state"], "succeeded");
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn an_image_keeps_its_owners_links_and_large_directories_on_its_way_in_and_out() {
    let home = home_with_sandbox(&[]);
    home.sh("a", "mkdir /data; cd /data; for n in $(seq 700); do echo $n > file-with-a-long-name-$n; done
        head -c 300000 /dev/urandom > one; ln one two; ln -s one link; mkfifo pipe; touch empty '+sorts before the dots'
        chown 1234:70000 one; chmod 2750 one");
    let describe =
        |root: &str| format!("cd {root}/data; stat -c '%N %A %u:%g %h %s %Y' *; cat file* one two | md5sum");
    home.ok(&["image", "commit", "made", "a"]);
    home.ok(&["create", "b", "--backend", "gvisor", "--image", "made", "--mount", "made:/mnt/made"]);
    home.ok(&["hibernate", "b", "--cold"]);
    assert_eq!(home.sh("b", &describe("")), home.sh("a", &describe("")));
    assert_eq!(home.sh("b", &describe("/mnt/made")), home.sh("a", &describe("")));
    home.sh("b", "! touch /mnt/made/new; test ! -e /mnt/made/.torpor");
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn a_server_that_waits_for_a_connection_never_sees_its_sleep() {
    let home = home_with_sandbox(&[]);
    home.sh("a", "setsid nc -ll -p 8000 -e echo served > /dev/null 2>&1 &");
    let is_served = || home.run(&["exec", "a", "--", "nc", "127.0.0.1", "8000"]).stdout == b"served\n";
    eventually("it listens", is_served);
    for _ in 0..2 {
        home.ok(&["hibernate", "a"]);
        assert!(is_served());
    }
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn code_that_makes_system_calls_is_not_mapped_from_the_read_only_image() {
    let home = home_with_sandbox(&[]);
    home.sh(
        "a",
        "cd /proc/1/fd/62; cmp disk/upper/bin/busybox base/bin/busybox; test /proc/1/exe -ef disk/init",
    );
}

#[test]
#[ignore = "needs runsc; make test runs it"]
fn a_guest_that_sleeps_while_connections_are_being_opened_wakes_and_completes_them() {
    let home = home_with_sandbox(&[]);
    // A stopped server accepts nothing, so most of its clients stay in their handshakes.
    home.sh("a", "echo hello > index.html; httpd -p 8000 -h /workspace; killall -STOP httpd");
    home.sh("a", "for n in $(seq 14); do setsid wget -Y off -q -O got-$n 127.0.0.1:8000 > /dev/null 2>&1 & done; sleep 1");
    let sockets_in =
        |state: &str| home.sh("a", &format!("awk '$4 == \"{state}\"' /proc/net/tcp /proc/net/tcp6"));
    eventually("a client has sent its SYN", || !sockets_in("02").is_empty());
    home.sh("a", "setsid nc -ll -p 8001 -e echo served > /dev/null 2>&1 &");
    eventually("a later socket listens", || sockets_in("0A").contains(":1F41"));

    home.ok(&["hibernate", "a"]);
    home.sh("a", "killall -CONT httpd");
    eventually("more clients are served than a backlog holds", || {
        home.sh("a", "cat got-*").matches("hello").count() > 10
    });
    home.sh("a", "killall httpd");
    home.ok(&["hibernate", "a"]);
    assert_eq!(home.sh("a", "nc 127.0.0.1 8001").trim(), "served");
}
