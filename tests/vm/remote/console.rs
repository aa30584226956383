//! An approver's console in another network namespace, whose link is cut and restored.

use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command};

use crate::access::token;
use crate::common::*;
use crate::gate::assert_holds;
use crate::network::servers::Servers;
use crate::stand_ins::path_with;
use crate::terminal::Terminal;

/// These addresses exist only in the test's two namespaces.
const HOST: &str = "10.77.0.1";
const LAPTOP: &str = "10.77.0.2";

/// Two new network namespaces with a cable between them. The calling thread, and all that it starts, is in the
/// host's.
struct Cable {
    /// It holds the laptop's namespace open.
    laptop: Child,
}

fn shell(script: &str) {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}

impl Cable {
    fn lay() -> Option<Self> {
        tool("ip")?;
        // SAFETY: it unshares the network alone, which no Rust value depends on.
        if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
            skip_loudly("making network namespaces needs root");
            return None;
        }
        let cable =
            Self { laptop: Command::new("unshare").args(["--net", "sleep", "infinity"]).spawn().unwrap() };
        let pid = cable.laptop.id();
        let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        eventually("the laptop has a namespace", || namespace(&pid.to_string()) != namespace("thread-self"));
        shell(&format!(
            "ip link set lo up; ip link add near type veth peer name far netns {pid}
             ip address add {HOST}/24 dev near; ip link set near up
             nsenter -t {pid} -n sh -ec 'ip address add {LAPTOP}/24 dev far; ip link set far up'"
        ));
        Some(cable)
    }

    fn set(&self, state: &str) {
        shell(&format!("ip link set near {state}"));
    }

    /// A home whose `torpor` runs in the laptop's namespace.
    fn laptop(&self) -> Home {
        let mut laptop = Home::new();
        laptop.program = script(&laptop, "torpor", &format!("nsenter -t {} -n '{TORPOR}'", self.laptop.id()));
        laptop
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        let _ = self.laptop.kill();
        let _ = self.laptop.wait();
    }
}

/// A program that runs `command` with its own arguments. Another process writes it, so that no fork of this one
/// can have it open for writing when it is run.
fn script(home: &Home, name: &str, command: &str) -> std::path::PathBuf {
    let (draft, path) = (home.scratch("draft"), home.scratch(name));
    std::fs::write(&draft, format!("#!/bin/sh\nexec {command} \"$@\"\n")).unwrap();
    assert!(Command::new("install").args([&draft, &path]).status().unwrap().success());
    path
}

fn wait_until_fresh(terminal: &mut Terminal) {
    terminal.wait_until("fresh data", |terminal| !terminal.screen().contents().contains("STALE"));
}

/// The laptop has the context `far`, in which it is the approver `name`.
fn approve_across_a_cut(home: &Home, laptop: &Home, cable: &Cable, name: &str) {
    home.ok(&["create", "coder", "--memory", "128MiB"]);
    let mut terminal = Terminal::open(&laptop.command(&["--context", "far"]), (100, 30), true);
    terminal.wait_for(&["torpor", "far", &format!("{:.20}", text(&home.json(&["status"])["host"]))]);
    terminal.wait_for(&[name, "approver"]);

    // A request that comes while the link is down shows once it is back, and nothing is sent meanwhile.
    cable.set("down");
    let (first, _) = home.pending("coder", &["--risk", "high"], "echo first >> /tmp/ran");
    terminal.wait_for(&["Lost far", "stale"]);
    terminal.press("h");
    terminal.wait_for(&["the link to far is down"]);
    cable.set("up");
    terminal.wait_for(&["coder wants to run", "echo first"]);
    terminal.press("aa");
    terminal.wait_for(&["Approve this command?"]);
    approve_open_dialog(&mut terminal);
    eventually("it has run", || home.action_state(&first) == "succeeded");
    assert_eq!(home.json(&["action", &first])["decided_by"], name);

    // An approval that is given just as the link goes arrives once or never.
    let (second, _) = home.pending("coder", &["--risk", "high"], "echo second >> /tmp/ran");
    terminal.wait_for(&["coder wants to run", "echo second"]);
    terminal.press("aa");
    terminal.wait_for(&["Approve this command?"]);
    cable.set("down");
    approve_open_dialog(&mut terminal);
    terminal.wait_for(&["STALE"]);
    cable.set("up");
    wait_until_fresh(&mut terminal);
    home.run(&["approve", &second, "--yes"]);
    eventually("it has run", || home.action_state(&second) == "succeeded");
    assert_eq!(home.sh("coder", "cat /tmp/ran"), "first\nsecond");
    assert_eq!(home.audit_trail(&second).iter().filter(|event| *event == "approved").count(), 1);

    // Nothing of one host is left to act on in another.
    let (third, _) = home.pending("coder", &["--risk", "high"], "echo third >> /tmp/ran");
    terminal.wait_for(&["coder wants to run", "echo third"]);
    laptop.ok(&["ls"]);
    terminal.wait_until("the local fleet", |terminal| {
        let has_switched = terminal.screen().contents().contains("Press n to create one");
        if !has_switched && terminal.screen().contents().contains("wants to run") {
            terminal.press(":ctx local\r");
            std::thread::sleep(std::time::Duration::from_secs(1));
            while terminal.read() {}
        }
        has_switched
    });
    terminal.press("a");
    terminal.press(":ctx far\r");
    terminal.wait_for(&["coder wants to run", "echo third"]);
    assert_eq!(home.action_state(&third), "pending");
    terminal.press("q");
    terminal.wait_for_exit();
}

/// It first scrolls to the end, without which the dialog takes no approval.
fn approve_open_dialog(terminal: &mut Terminal) {
    terminal.press("Gy");
    terminal.wait_until("the dialog's end", |terminal| {
        !terminal.screen().contents().contains("Approve this command?")
    });
}

/// The thread's namespace ends with it.
fn with_a_cable(test: fn(Cable)) {
    std::thread::spawn(move || Cable::lay().map(test)).join().unwrap();
}

#[test]
#[ignore = "waits for a silent link to be noticed; make test-debian runs it"]
fn an_approver_works_over_tls_through_a_cut_link() {
    with_a_cable(|cable| {
        let home = Home::with_config("[access]\nlisten = '0.0.0.0:7420'\n");
        let mut laptop = cable.laptop();
        let secret = token(&home, "dana", "approver", &[]);
        laptop.env.push(("TORPOR_TOKEN".into(), secret.clone()));
        laptop.ok(&["context", "add", "far", &format!("https://{HOST}")]);
        laptop.env.clear();

        let mut curl = Command::new("nsenter");
        curl.args([
            "-t",
            &cable.laptop.id().to_string(),
            "-n",
            "curl",
            "-qs",
            "--noproxy",
            "*",
            "--oauth2-bearer",
            &secret,
        ]);
        let plain = curl.arg(format!("http://{HOST}:7420/v1/vms")).output().unwrap();
        assert_holds(&String::from_utf8_lossy(&plain.stdout), &["loopback only"]);
        approve_across_a_cut(&home, &laptop, &cable, "dana");
    });
}

#[test]
#[ignore = "needs Debian's sshd; make test-debian runs it"]
fn an_approver_works_over_ssh_through_a_cut_link() {
    with_a_cable(|cable| {
        let mut servers = Servers::new();
        let shared = tempfile::tempdir().unwrap();
        std::fs::set_permissions(shared.path(), PermissionsExt::from_mode(0o755)).unwrap();
        let socket = shared.path().join("torpor.sock");
        shell(&format!("install '{TORPOR}' '{}'", shared.path().display()));
        let home = Home::with_config(&format!(
            "[access]\nsocket = {socket:?}\nsocket_group = '65534'\n[[access.grant]]\nusers = ['nobody']\nrole = 'approver'\n"
        ));
        home.ok(&["ls"]);
        let variables =
            format!("PATH={}:/usr/bin:/bin TORPOR_SOCKET={}", shared.path().display(), socket.display());
        let (port, key) = servers.start_sshd(HOST, &variables);

        let mut laptop = cable.laptop();
        let own_key = laptop.scratch("key");
        shell(&format!("install -m 600 '{}' '{}'", key.display(), own_key.display()));
        let known_hosts = laptop.scratch("known_hosts");
        let options =
            format!("-F /dev/null -oStrictHostKeyChecking=accept-new -oUserKnownHostsFile={known_hosts:?}");
        script(
            &laptop,
            "ssh",
            &format!("/usr/bin/ssh {options} -oIdentityAgent=none -oIdentitiesOnly=yes -i {own_key:?}"),
        );
        let path = path_with(&laptop.scratch(""));
        laptop.env.push(("PATH".into(), path));

        assert_holds(
            &laptop.fails(&["context", "add", "far", &format!("ssh://stranger@{HOST}:{port}")]),
            &["Permission denied"],
        );
        laptop.ok(&["context", "add", "far", &format!("ssh://agent@{HOST}:{port}")]);
        approve_across_a_cut(&home, &laptop, &cable, "nobody");
        home.ok(&["stop"]);
        assert_holds(&laptop.fails(&["--context", "far", "status"]), &["no orchestrator runs"]);
    });
}
