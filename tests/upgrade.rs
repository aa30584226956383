//! The released Torpor fills a home, and the current one then uses everything in it.
//!
//! `make upgrade-test` builds the release. `TORPOR_TEST_RELEASED` names the directory with its
//! programs, in `bin`, and with a cache that its `setup` filled, in `cache`.

mod common;

use std::path::{Path, PathBuf};
use std::process::Command;

use common::*;
use rustix::process::Signal;
use serde_json::{Value, json};

/// The VMs that hold the keeper and are not removed. Each has its own name in the file `note`.
const KEPT_VMS: [&str; 5] = ["running", "warm", "cold", "archived", "forked"];
/// The fields of a VM that an upgrade must not change.
const LASTING_FIELDS: [&str; 8] =
    ["id", "name", "namespace", "state", "tier", "parent", "labels", "created_at"];

/// A home that the release has filled, and what the release said about it.
struct FilledHome {
    home: Home,
    released_agent: PathBuf,
    /// The pid and secret of the keeper, which every VM inherited from `running`.
    keeper: String,
    running_pid: Value,
    orchestrator_pid: u64,
    vms: Vec<Value>,
    /// A snapshot of `running` from when its note said "first".
    snapshot: String,
    pending_action: String,
    valid_token: String,
    revoked_token: String,
    audit_log: String,
}

fn released_directory() -> PathBuf {
    std::env::var_os("TORPOR_TEST_RELEASED").expect("run this through make upgrade-test").into()
}

fn fill_with_the_release() -> FilledHome {
    let released = released_directory();
    let mut home = Home::new();
    home.program = released.join("bin/torpor");
    // The current code must cope with the release's initramfs and templates, and not use them for new guests.
    home.cache = home.scratch("cache");
    let copied = Command::new("cp").arg("-a").arg(released.join("cache")).arg(&home.cache).status();
    assert!(copied.unwrap().success());
    let archive = home.scratch("archive");
    std::fs::create_dir(&archive).unwrap();
    home.configure(&format!(
        "[defaults]\nidle = \"never\"\n[gate]\ndry_run_timeout = \"10m\"\n[archive]\nurl = {archive:?}\n"
    ));

    let running_pid = home.json(&["create", "running", "--label", "team=search"])["pid"].clone();
    let keeper = home.start_keeper("running");
    home.sh("running", "echo first > note; mkdir doomed; echo data > doomed/file");
    let snapshot = text(&home.json(&["snapshot", "running"])["id"]);
    home.sh("running", "echo running > note");
    for vm in ["warm", "cold", "archived", "removed", "forked"] {
        home.ok(&["fork", "running", "--prefix", vm]);
        home.sh(&full_name(vm), &format!("echo {vm} > note"));
    }
    home.ok(&["hibernate", "warm-1"]);
    home.ok(&["hibernate", "cold-1", "--cold"]);
    home.ok(&["hibernate", "archived-1", "--archive"]);
    home.ok(&["rm", "removed-1", "--yes"]);
    for (vm, tier) in [("warm-1", "warm"), ("cold-1", "cold"), ("archived-1", "archive")] {
        assert_eq!(home.show(vm)["tier"], tier);
    }

    let valid_token = home.ok(&["token", "create", "dana", "--role", "viewer"]);
    let revoked_token = home.ok(&["token", "create", "former", "--role", "operator"]);
    home.ok(&["token", "revoke", "former"]);
    let pending_action = text(&home.json(&["act", "running", "--no-wait", "--", "rm -r doomed"])["id"]);
    eventually("the action is pending", || home.json(&["action", &pending_action])["state"] == "pending");

    FilledHome {
        released_agent: released.join("bin/torpor-guest"),
        keeper,
        running_pid,
        orchestrator_pid: home.json(&["status"])["pid"].as_u64().unwrap(),
        vms: listed_vms(&home),
        snapshot,
        pending_action,
        valid_token,
        revoked_token,
        audit_log: home.ok(&["audit", "--json"]),
        home,
    }
}

/// A fork's name is its prefix and a number.
fn full_name(vm: &str) -> String {
    if vm == "running" { vm.to_owned() } else { format!("{vm}-1") }
}

fn listed_vms(home: &Home) -> Vec<Value> {
    let lasting = |vm: &Value| LASTING_FIELDS.iter().map(|field| (*field, vm[field].clone())).collect();
    home.list(&["ls", "--removed"]).iter().map(lasting).collect()
}

#[track_caller]
fn assert_holds_agent(home: &Home, vm: &str, agent: &Path) {
    let on_host = Command::new("md5sum").arg(agent).output().unwrap().stdout;
    let in_guest = home.sh(vm, "md5sum $(command -v torpor-guest)");
    assert_eq!(in_guest[..32], String::from_utf8(on_host).unwrap()[..32], "{vm} holds another agent");
}

impl FilledHome {
    #[track_caller]
    fn assert_intact(&self, vm: &str, note: &str) {
        assert_eq!(self.home.ask_keeper(vm), self.keeper, "{vm}");
        assert_eq!(self.home.sh(vm, "cat note"), note, "{vm}");
    }

    fn use_everything(&self) {
        assert_eq!(listed_vms(&self.home), self.vms);
        assert_eq!(self.home.json(&["verify"])["problems"], json!([]));
        self.use_the_tokens();
        self.approve_the_action();
        self.wake_every_vm();
        self.use_guests_with_the_older_agent();
        self.act_in_a_guest_with_the_older_agent();
        self.boot_guests_with_the_current_agent();

        // What the current code has written beside the release's data opens again too.
        self.home.ok(&["prune"]);
        self.home.ok(&["stop"]);
        self.assert_intact("forked-1", "forked");
        assert_eq!(self.home.json(&["verify"])["problems"], json!([]));
    }

    fn use_the_tokens(&self) {
        let is_allowed = |token: &str, args: &[&str]| {
            self.home.command(args).env("TORPOR_TOKEN", token).output().unwrap().status.success()
        };
        assert!(is_allowed(&self.valid_token, &["ls"]));
        assert!(!is_allowed(&self.valid_token, &["hibernate", "running"]));
        assert!(!is_allowed(&self.revoked_token, &["ls"]));
    }

    fn approve_the_action(&self) {
        let home = &self.home;
        let state = || home.json(&["action", &self.pending_action])["state"].clone();
        assert_eq!(state(), "pending");
        home.sh("running", "test -e doomed/file");
        home.ok(&["approve", &self.pending_action, "--yes"]);
        eventually("the action has succeeded", || state() == "succeeded");
        home.sh("running", "test ! -e doomed");
        assert!(home.ok(&["audit", "--json"]).starts_with(&self.audit_log));
    }

    fn act_in_a_guest_with_the_older_agent(&self) {
        let home = &self.home;
        home.ok(&["act", "running", "--risk", "medium", "--", "sh", "-c", "echo 'touch /srv-made' > job.sh"]);
        let asked = home.json(&["act", "running", "--risk", "high", "--no-wait", "--", "sh", "job.sh"]);
        let action = || home.json(&["action", asked["id"].as_str().unwrap()]);
        eventually("the action is pending", || action()["state"] == "pending");
        let evidence = &action()["evidence"];
        assert!(evidence["unobserved"].to_string().contains("the older agent"), "{evidence}");
        assert_eq!(evidence["scripts"][0]["path"], "/workspace/job.sh");
        home.ok(&["approve", asked["id"].as_str().unwrap(), "--yes"]);
        eventually("the action has succeeded", || action()["state"] == "succeeded");
        home.sh("running", "test -e /srv-made");
    }

    fn wake_every_vm(&self) {
        for vm in KEPT_VMS {
            self.assert_intact(&full_name(vm), vm);
        }
        self.home.ok(&["recover", "removed-1"]);
        self.assert_intact("removed-1", "removed");
        self.home.ok(&["rm", "removed-1", "--purge", "--yes"]);
    }

    fn use_guests_with_the_older_agent(&self) {
        let home = &self.home;
        assert_holds_agent(home, "running", &self.released_agent);
        for flags in [&[][..], &["--standby"], &["--cold"], &["--archive"]] {
            home.ok(&[&["hibernate", "running"], flags].concat());
            self.assert_intact("running", "running");
        }
        home.ok(&["fork", "archived-1", "--prefix", "child"]);
        self.assert_intact("child-1", "archived");
        assert_eq!(home.sh("child-1", "hostname"), "child-1");

        let file = home.scratch("copied");
        std::fs::write(&file, "from the host").unwrap();
        home.ok(&["cp", file.to_str().unwrap(), "child-1:/workspace/copied"]);
        assert_eq!(home.sh("child-1", "cat copied"), "from the host");

        home.ok(&["restore", "running", "--snapshot", &self.snapshot]);
        self.assert_intact("running", "first");
    }

    fn boot_guests_with_the_current_agent(&self) {
        let home = &self.home;
        home.ok(&["reboot", "cold-1"]);
        assert_eq!(home.sh("cold-1", "cat note"), "cold");
        home.ok(&["create", "new"]);
        for vm in ["cold-1", "new"] {
            assert_holds_agent(home, vm, Path::new(env!("CARGO_BIN_EXE_torpor-guest")));
        }
    }
}

#[test]
#[ignore = "needs the released programs; make upgrade-test runs it"]
fn an_upgrade_takes_over_the_running_vms_and_all_else_of_a_killed_release() {
    let mut filled = fill_with_the_release();
    filled.home.program = TORPOR.into();
    // Between installing and restarting, the current command talks to the released orchestrator.
    assert_eq!(listed_vms(&filled.home), filled.vms);
    kill(filled.orchestrator_pid);

    assert_eq!(filled.home.show("running")["pid"], filled.running_pid);
    filled.use_everything();
}

#[test]
#[ignore = "needs the released programs; make upgrade-test runs it"]
fn an_upgrade_wakes_the_vms_that_the_release_hibernated_for_a_shutdown() {
    let mut filled = fill_with_the_release();
    signal(filled.orchestrator_pid, Signal::POWER);
    eventually("the release has ended with its VMMs", || filled.home.processes().is_empty());

    filled.home.program = TORPOR.into();
    for vm in ["running", "forked-1"] {
        eventually("what was running is woken", || filled.home.state(vm) == "running");
    }
    filled.use_everything();
}
