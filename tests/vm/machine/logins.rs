//! Login shells, `sudo` and SSH sessions.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use super::debian::{self, IMAGE_PATH, sh_as};
use crate::common::*;
use crate::sockets::{Peer, host_port};

const AWKWARD: &str = r#"it's "a" \ $HOME `id` é"#;
const REPORT: &str = "printenv AWKWARD HASH FROM_IMAGE https_proxy";

/// Starts `sshd` in the VM `a`, and returns a client that logs in to it as `app` through `port`.
fn start_sshd(home: &Home, port: u16) -> impl Fn(&str) -> Command {
    let key = home.scratch("key");
    let made = Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(&key).status();
    assert!(made.unwrap().success());
    home.sh("a", "mkdir ~/.ssh");
    home.ok(&["cp", key.with_extension("pub").to_str().unwrap(), "a:/home/app/.ssh/authorized_keys"]);
    sh_as(home, "root", "mkdir -p /run/sshd; /usr/sbin/sshd");
    move |script| {
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-p", &port.to_string(), "-i"]).arg(&key).stdin(Stdio::null());
        for option in [
            "BatchMode=yes",
            "IdentitiesOnly=yes",
            "IdentityAgent=none",
            "KexAlgorithms=curve25519-sha256",
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
        ] {
            ssh.args(["-o", option]);
        }
        ssh.args(["app@127.0.0.1", script]);
        ssh
    }
}

#[test]
#[ignore = "slow: make test-debian"]
fn login_shells_sudo_and_ssh_get_the_vms_variables_and_the_disk_does_not() {
    if tool("ssh").is_none() {
        return;
    }
    let awkward = format!("AWKWARD={AWKWARD}");
    let variables = [&awkward, "HASH=a#b", "LINES_OF_TEXT=1\n2", "no.shell.name=x", "SECRET=opensesame"];
    let flags =
        [&variables.map(|variable| ["--env", variable]).concat()[..], &["--publish", "0:22"]].concat();
    let Some(home) = debian::home_with_vm(&flags) else { return };
    let expected = format!("{AWKWARD}\na#b\nyes\nhttp://127.0.0.1:3128");

    let login = sh_as(&home, "root", &format!("su - app -c '{REPORT} LINES_OF_TEXT PATH HOME'"));
    assert_eq!(login, format!("{expected}\n1\n2\n{IMAGE_PATH}\n/home/app"));
    assert_eq!(home.ok(&["exec", "a", "--env", "HASH=own", "--", "bash", "-lc", "echo $HASH"]), "own");

    sh_as(&home, "root", "visudo -c; echo 'app ALL=(ALL) NOPASSWD: ALL' >> /etc/sudoers");
    let sudo = home.sh("a", &format!("FROM_IMAGE=forged sudo {REPORT} LINES_OF_TEXT HOME 2>&1"));
    assert_eq!(sudo, format!("{expected}\n1\n2\n/root"));

    let ssh = start_sshd(&home, host_port(&home.show("a"), 0));
    let output = ssh(&format!("{REPORT} PATH")).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert_eq!(printed.trim(), format!("{expected}\n{IMAGE_PATH}"), "{output:?}");

    let search = "mount -o noatime /dev/$(grep -lx 0 /sys/block/vd*/ro | cut -d / -f 4) /mnt; grep -rl opensesame /mnt /run";
    let holders = sh_as(&home, "root", search);
    assert!(holders.lines().all(|path| path.starts_with("/run/torpor/login/")), "{holders}");
}

#[test]
#[ignore = "slow: make test-debian"]
fn a_quiet_ssh_session_keeps_its_vm_up_until_it_ends() {
    if tool("ssh").is_none() {
        return;
    }
    let Some(home) = debian::home_with_vm(&["--publish", "0:22"]) else { return };
    // The session must outlast the patience for a reply, too.
    home.configure("[idle]\nreply_patience = '1s'");
    home.ok(&["reload"]);
    let ssh = start_sshd(&home, host_port(&home.show("a"), 0));
    let mut session = ssh("echo; exec cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    session.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let vm = home.json(&["set", "a", "--idle", "3s"]);
    assert!(vm["kept_awake_by"].to_string().contains("an SSH session"), "{vm}");
    super::stays_up(&home, "a");

    session.stdin.as_mut().unwrap().write_all(b"still here").unwrap();
    let output = session.wait_with_output().unwrap();
    assert!(output.status.success() && output.stdout == b"still here", "{output:?}");
    eventually("it sleeps", || home.state("a") == "hibernated");
}

#[test]
fn a_quiet_websocket_awaits_a_reply() {
    let home = Home::new();
    let server = r"printf 'HTTP/1.1 101 Switching Protocols\r\n\r\n'; cat > /dev/null";
    let vm = home.json(&["create", "a", "--idle", "never", "--publish", "0:80"]);
    let listen = format!(
        "nc -l -p 80 -e sh -c \"read _; {server}\" & until netstat -ltn | grep -q ':80 '; do :; done"
    );
    home.sh("a", &listen);
    let mut client = Peer::connect(host_port(&vm, 0));
    assert!(client.send("GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n").message().contains("101"));
    home.ok(&["set", "a", "--idle", "3s"]);
    super::stays_up(&home, "a");
    drop(client);
    eventually("it sleeps", || home.state("a") == "hibernated");
}
