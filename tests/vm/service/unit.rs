//! `assets/torpor.service`. These tests play systemd's part, with the commands and signals that the unit names.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use super::{Daemon, project_file, said};
use crate::common::*;
use crate::stand_ins::mount_private_tmpfs;

const UNIT: &str = include_str!("../../../assets/torpor.service");
const INSTALLED: &str = "/usr/local/bin/torpor";

fn setting(key: &str) -> &'static str {
    UNIT.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap()
}

fn arguments(key: &str) -> Vec<&'static str> {
    setting(key).strip_prefix(INSTALLED).unwrap().split_whitespace().collect()
}

/// Returns once it has reported that it is ready.
fn start(command: &mut Command) -> Daemon {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    for reachable in [directory.path(), &path] {
        std::fs::set_permissions(reachable, PermissionsExt::from_mode(0o777)).unwrap();
    }
    manager.set_read_timeout(Some(patience())).unwrap();
    let service = Daemon(command.env("NOTIFY_SOCKET", path).stderr(Stdio::null()).spawn().unwrap());
    let mut message = [0; 64];
    let length = manager.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1");
    service
}

fn end(mut service: Daemon, signal_key: &str) {
    let named = match setting(signal_key) {
        "SIGTERM" => Signal::TERM,
        "SIGPWR" => Signal::POWER,
        other => panic!("{other}"),
    };
    signal(service.0.id().into(), named);
    assert!(service.0.wait().unwrap().success());
}

#[test]
fn systemd_finds_no_fault_in_the_unit() {
    let Some(mut analyze) = tool("systemd-analyze") else { return };
    let directory = tempfile::tempdir().unwrap();
    let (unit, program) = (directory.path().join("torpor.service"), directory.path().join("torpor"));
    std::os::unix::fs::symlink(TORPOR, &program).unwrap();
    std::fs::write(&unit, UNIT.replace(INSTALLED, program.to_str().unwrap())).unwrap();
    // It only warns of a key that it does not know, and it also reports on the host's own units.
    let report = said(analyze.args(["verify", "--man=no"]).arg(&unit));
    assert!(!report.contains("torpor"), "{report}");
    assert_eq!([setting("Type"), setting("KillMode")], ["notify", "process"]);
    let account = std::fs::read_to_string(project_file("assets/torpor.sysusers")).unwrap();
    assert!(account.contains(&format!("\nu {} ", setting("User"))));
}

#[test]
fn a_restart_leaves_vms_running_and_a_shutdown_hibernates_them_until_the_next_start() {
    let home = Home::new();
    let serve = || start(&mut home.command(&["serve"]));
    let service = serve();
    assert_eq!(home.json(&["status"])["pid"], service.0.id());
    let pid = home.json(&["create", "awake", "--memory", "128MiB"])["pid"].clone();
    let keeper = home.start_keeper("awake");
    home.ok(&["fork", "awake", "--hibernated", "--prefix", "asleep"]);

    end(service, "RestartKillSignal");
    let service = serve();
    assert_eq!((&home.show("awake")["pid"], home.ask_keeper("awake")), (&pid, keeper.clone()));

    // Its retention runs out while the host goes down.
    home.ok(&["retain", "awake", "1s"]);
    home.arm("suspend.hibernated", "stall");
    end(service, "KillSignal");
    assert_eq!(home.processes(), [0; 0]);
    // The host goes down again before the wake has begun, and that takes a while too.
    ["resume.begun", "suspend.hibernated"].iter().for_each(|point| home.arm(point, "stall"));
    end(serve(), "KillSignal");
    let service = serve();
    eventually("it wakes by itself", || home.state("awake") == "running");
    assert_eq!((text(&home.show("awake")["woken_by"]), home.ask_keeper("awake")), ("startup".into(), keeper));
    assert_eq!(home.state("asleep-1"), "hibernated");

    home.ok(&["retain", "awake", "1d"]);
    home.ok(&["hibernate", "awake"]);
    end(service, "KillSignal");
    let _service = serve();
    let vm = home.show("awake");
    assert!(vm["state"] == "hibernated" && vm["pinned"].is_null(), "a wake is owed only once: {vm}");
}

#[test]
fn members_of_the_group_reach_the_service_from_their_own_accounts_with_no_set_up() {
    let in_private_run = std::thread::spawn(|| {
        let program = std::fs::read(TORPOR).unwrap();
        mount_private_tmpfs("/run".as_ref(), None).then(|| share_with_group(&program))
    });
    if in_private_run.join().unwrap().is_none() {
        skip_loudly("only root can make a private /run and act as other users");
    }
}

fn share_with_group(program: &[u8]) {
    const SERVICE: u32 = 61000;
    let [dana, erik, outsider] = [(61100, "61000"), (61101, "61000,61001"), (61102, "61001")];
    std::fs::write("/run/program", program).unwrap();
    said(Command::new("install").args(["/run/program", "/run/bin"]));
    for (name, owner) in [("torpor", SERVICE), ("state", SERVICE), ("61100", dana.0), ("etc/torpor", 0)] {
        said(Command::new("install").args(["-d", "-o", &owner.to_string(), &format!("/run/{name}")]));
    }
    let command = |(uid, groups): (u32, &str), args: &[&str]| {
        let mut command = Command::new("setpriv");
        command.args([format!("--reuid={uid}"), format!("--regid={uid}"), format!("--groups={groups}")]);
        command.arg("/run/bin").args(args).current_dir("/").env_clear().env("PATH", "/usr/bin:/bin");
        command.env("HOME", format!("/run/{uid}")).stdin(Stdio::null());
        command
    };
    let as_service = |key: &str| {
        let mut command = command((SERVICE, "61000"), &arguments(key));
        let variables = setting("Environment").replace("/var", "/run/state").replace("/etc", "/run/etc");
        command.envs(variables.split(' ').filter_map(|it| it.split_once('=')));
        command
    };
    let refusal = |user, args: &[&str]| {
        let output = command(user, args).output().unwrap();
        assert!(!output.status.success(), "{args:?}");
        String::from_utf8(output.stderr).unwrap()
    };

    let service = start(&mut as_service("ExecStart"));
    said(&mut command(dana, &["token", "create", "bot", "--role", "agent"]));
    assert!(said(&mut command(erik, &["token", "ls"])).contains("uid 61100"));
    for verb in ["ls", "status", "stop"] {
        assert!(refusal(outsider, &[verb]).contains("may not open /run/torpor/torpor.sock"));
    }
    std::fs::create_dir("/run/data").unwrap();
    std::fs::write("/run/data/note", "").unwrap();
    said(&mut command(dana, &["image", "import", "data", "/run/data"]));
    assert!(said(&mut command(erik, &["image", "ls"])).contains("an upload"));
    said(&mut command(erik, &["image", "rm", "data"]));
    assert!(refusal(dana, &["serve", "--system"]).contains("another program listens there"));

    let grant = "[[access.grant]]\ngroups = [\"61001\"]\nrole = \"viewer\"\n";
    std::fs::write("/run/etc/torpor/config.toml", grant).unwrap();
    std::fs::set_permissions("/run/etc/torpor/config.toml", PermissionsExt::from_mode(0o644)).unwrap();
    assert_eq!(said(&mut as_service("ExecReload")), "reloaded /run/etc/torpor/config.toml\n");
    assert!(refusal(dana, &["ls"]).contains("has no role"));
    assert_eq!(said(&mut command(erik, &["ls", "--json"])), "[]\n");
    assert!(refusal(erik, &["reload"]).contains("needs the role operator"));

    // Deleting the last grant makes nobody an operator, at a reload or at the next start.
    std::fs::write("/run/etc/torpor/config.toml", "").unwrap();
    said(&mut as_service("ExecReload"));
    assert!(refusal(erik, &["ls"]).contains("has no role"));
    end(service, "RestartKillSignal");
    let service = start(&mut as_service("ExecStart"));
    assert!(refusal(dana, &["ls"]).contains("has no role"));

    end(service, "RestartKillSignal");
    assert!(refusal(dana, &["ls"]).contains("systemctl start torpor"));
}
