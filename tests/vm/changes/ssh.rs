//! The real `ssh`, `scp` and `rsync` against Debian's `sshd` in a guest.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use serde_json::json;

use super::*;

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// One of OpenSSH's clients, or rsync. It knows the fleet only from `ssh.conf`, as an editor would.
fn client(home: &Home, program: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(if program == "rsync" { ["-e", "ssh -F ssh.conf"] } else { ["-F", "ssh.conf"] });
    command.args(arguments).current_dir(home.scratch("")).env_remove("SSH_AUTH_SOCK").stdin(Stdio::null());
    command
}

/// An open session, which ends with the test even if that fails.
struct Session(Child);

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "slow: make test-debian"]
fn openssh_and_rsync_reach_a_vm_by_name_wake_it_and_keep_it_awake() {
    let (Some(_), Some(_), Some(rootfs)) = (tool("ssh"), tool("rsync"), rootfs("ssh")) else { return };
    let home = Home::new();
    home.ok(&["image", "import", "debian", rootfs.to_str().unwrap()]);
    let awkward = "a \"b\" 'c' \\ #d\n$e";
    home.ok(&["create", "team/Box", "--image", "debian", "--env", &format!("AWKWARD={awkward}")]);
    home.sh("team/Box", "echo served > index.html; busybox httpd -p 127.0.0.1:8000");
    home.ok(&["hibernate", "team/Box"]);

    // `-F` keeps the developer's own configuration out of it.
    let script = r#"id -un; echo "$HOME $http_proxy"; printf %s "$AWKWARD"; exit 7"#;
    let output = home.run(&["ssh", "team/Box", "--user", "app", "--", "-F", "/dev/null", script]);
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(7), ""));
    let expected = format!("app\n/home/app http://127.0.0.1:3128\n{awkward}");
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected);

    std::fs::write(home.scratch("ssh.conf"), home.ok(&["ssh-config", "team/Box"])).unwrap();
    let content = Vec::from_iter((0..700_000u32).map(|number| (number % 251) as u8));
    std::fs::write(home.scratch("sent"), &content).unwrap();
    succeeds(&mut client(&home, "scp", &["sent", "team+Box.torpor:/workspace/copy"]));
    succeeds(&mut client(&home, "rsync", &["-a", "team+Box:/workspace/", "back"]));
    assert!(std::fs::read(home.scratch("back/copy")).unwrap() == content);

    // A socket's path is short, so this one is not in the home.
    let sockets = tempfile::tempdir().unwrap();
    let socket = sockets.path().join("web");
    let forward = format!("{}:127.0.0.1:8000", socket.display());
    let mut ssh = client(&home, "ssh", &["-tt", "-L", &forward, "team+Box.torpor", "tty; read line"]);
    let mut session = Session(ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut printed = BufReader::new(session.0.stdout.take().unwrap());
    let mut terminal = String::new();
    printed.read_line(&mut terminal).unwrap();
    assert_says(&terminal, "/dev/pts/");
    let mut page = String::new();
    let mut web = UnixStream::connect(&socket).unwrap();
    web.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    web.read_to_string(&mut page).unwrap();
    assert_says(&page, "served");
    drop(web);

    // A VM that went idle later has slept by now, and the one with the quiet session has not.
    home.ok(&["set", "team/Box", "--idle", "1s"]);
    home.ok(&["create", "witness", "--idle", "2s"]);
    eventually("the witness sleeps", || home.state("witness") == "hibernated");
    let shown = home.show("team/Box");
    assert_eq!((&shown["state"], &shown["ports"]), (&json!("running"), &json!([])));
    assert_says(&shown["kept_awake_by"].to_string(), "an SSH session");
    writeln!(session.0.stdin.as_mut().unwrap()).unwrap();
    assert!(session.0.wait().unwrap().success());
    eventually("it sleeps after the session", || home.state("team/Box") == "hibernated");
    assert_eq!(audited(&home, "ssh").iter().filter(|entry| entry["vm"] == "Box").count(), 4);

    // The role decides, although this caller has the same key.
    let token = home.ok(&["token", "create", "bot", "--role", "agent"]);
    let refused =
        client(&home, "ssh", &["team+Box.torpor", "true"]).env("TORPOR_TOKEN", token).output().unwrap();
    assert_says(&String::from_utf8_lossy(&refused.stderr), "needs the role operator");
    assert_eq!((refused.status.code(), home.state("team/Box")), (Some(255), "hibernated".into()));
}

#[test]
fn a_vm_without_a_working_sshd_says_so() {
    let Some(_) = tool("ssh") else { return };
    let home = Home::new();
    home.ok(&["create", "bare"]);
    let ssh = |vm: &str| home.fails(&["ssh", vm, "--", "-F", "/dev/null", "true"]);
    assert_says(&ssh("bare"), "cannot reach bare by SSH: it has no sshd");
    assert_says(&ssh("absent"), "there is no VM named absent");
    let install = |name: &str, script: &str| {
        home.sh(
            "bare",
            &format!("cd /usr/local/bin; printf '#!/bin/sh\\n%s\\n' '{script}' > {name}; chmod +x {name}"),
        );
    };
    install("ssh-keygen", "touch $7 $7.pub");
    install("sshd", "echo a library is missing >&2; exit 3");
    assert_says(&ssh("bare"), "its sshd ended with status 3: a library is missing");
}
