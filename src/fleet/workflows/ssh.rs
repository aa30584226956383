//! Starts the image's own `sshd` for one session, on the streams of a command. Nothing listens on a port.
//!
//! The orchestrator has already checked who is calling, so the server accepts the key that the caller
//! brought, and no other. It reads none of the image's SSH configuration.

use std::time::Duration;

use bytes::Bytes;

use crate::fleet::idle::KeepAwake;
use crate::fleet::request::{Connect, Connection, Request};
use crate::fleet::shared::Shared;
use crate::guest::Guest;
use crate::host::digest::Digest;
use crate::model::idle::WakeCause;
use crate::model::{Command, Error, FullName, Output, Result, SshRequest, VmRef, text};

/// It is on a tmpfs, so neither the guest's disk nor an image made from it holds a key.
const DIRECTORY: &str = "/run/torpor/ssh";

/// Takes the directory, the name of the key's file and the key. It prints the path of `sshd`, whether to use
/// PAM, and its own variables, each ended by a NUL. Sessions may start side by side, so files are renamed
/// into place.
const PREPARE: &str = r#"
set -e
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH
sshd=$(command -v sshd) || exit 100
umask 022
mkdir -p "$1" /run/sshd
cd "$1"
if [ ! -f host-key ]; then
    ssh-keygen -q -t ed25519 -N '' -f "new-$$" >&2
    mv "new-$$" host-key
    rm "new-$$.pub"
fi
if [ ! -f "$2" ]; then
    echo "$3" >"new-$$"
    mv "new-$$" "$2"
fi
if [ -f /etc/pam.d/sshd ]; then pam=yes; else pam=no; fi
printf '%s\000%s\000' "$sshd" "$pam"
cat /proc/$$/environ
"#;
/// The status with which `PREPARE` says that there is no server.
const NO_SERVER: i32 = 100;

/// `sshd` sets these for the user who logs in.
const PER_LOGIN: [&str; 6] = ["HOME", "USER", "LOGNAME", "SHELL", "TERM", "PWD"];
const LONGEST_COMPLAINT: usize = 500;

/// A server that has begun to speak. The VM stays awake until this is dropped.
pub struct SshSession {
    /// What the server has said so far.
    pub greeting: Bytes,
    pub server: Command,
    pub awake: KeepAwake,
}

pub async fn open(shared: &Shared, vm: &VmRef, request: &SshRequest) -> Result<SshSession> {
    request.check()?;
    let record = shared.registry.find(vm)?;
    let connection: Connection =
        shared.ask(&record.id, Request::Connect(Connect::waking(WakeCause::Command))).await?;
    let awake = shared.idle_tracker(&record.id).keep_awake("an SSH session".into());
    let patience = shared.settings().config.timeouts.guest.0;
    let started = start_server(&connection.guest, &record.full_name(), request, patience).await;
    let (greeting, server) = started.map_err(|error| error.context(format!("cannot reach {vm} by SSH")))?;
    Ok(SshSession { greeting, server, awake })
}

async fn start_server(
    guest: &Guest,
    vm: &FullName,
    request: &SshRequest,
    patience: Duration,
) -> Result<(Bytes, Command)> {
    let key_file = format!("{:.32}.pub", Digest::of(request.public_key.as_bytes()));
    let argv = ["/bin/sh", "-c", PREPARE, "sh", DIRECTORY, &key_file, &request.public_key];
    let prepared = guest.run_tool("ssh", argv.map(String::from).into()).await?;
    match prepared.status {
        0 => {}
        NO_SERVER => {
            return Err(Error::not_found("it has no sshd").hint(format!(
                "install OpenSSH's server in it (openssh-server on Debian), or use torpor shell {vm}"
            )));
        }
        _ => return Err(Error::failed(format!("cannot prepare its sshd: {}", prepared.stderr))),
    }
    let mut server = guest.spawn_tool("ssh", server_command(&prepared.stdout, &key_file)).await?;
    let greeting = tokio::time::timeout(patience, first_words(&mut server)).await;
    let greeting = greeting.map_err(|_| Error::unavailable("its sshd did not answer"))??;
    Ok((greeting, server))
}

/// `prepared` is what `PREPARE` printed.
fn server_command(prepared: &[u8], key_file: &str) -> Vec<String> {
    let mut words = prepared.split(|byte| *byte == 0).filter_map(|word| str::from_utf8(word).ok());
    let program = words.next().unwrap_or_default();
    let pam = words.next().unwrap_or_default();
    let mut options = vec![
        format!("HostKey {DIRECTORY}/host-key"),
        format!("AuthorizedKeysFile {DIRECTORY}/{key_file}"),
        "AuthenticationMethods publickey".into(),
        "PermitRootLogin yes".into(),
        "StrictModes no".into(),
        "Subsystem sftp internal-sftp".into(),
        "AcceptEnv LANG LC_*".into(),
        "LogLevel ERROR".into(),
    ];
    // Without PAM, a user who has no password counts as locked. A build that lacks PAM objects to the option.
    if pam == "yes" {
        options.push("UsePAM yes".into());
    }
    let variables: Vec<String> = words.filter(|pair| is_passed_on(pair)).map(quote).collect();
    if !variables.is_empty() {
        options.push(format!("SetEnv {}", variables.join(" ")));
    }
    let start = [program, "-i", "-e", "-f", "/dev/null"].map(String::from);
    start.into_iter().chain(options.into_iter().flat_map(|option| ["-o".into(), option])).collect()
}

fn is_passed_on(pair: &str) -> bool {
    pair.split_once('=').is_some_and(|(name, _)| !name.is_empty() && !PER_LOGIN.contains(&name))
}

/// Quotes one argument of an option of `sshd`.
fn quote(word: &str) -> String {
    format!("\"{}\"", word.replace('\\', r"\\").replace('"', "\\\""))
}

/// An SSH server speaks first. One that ends instead has said why on stderr.
async fn first_words(server: &mut Command) -> Result<Bytes> {
    let mut complaint = Vec::new();
    loop {
        match server.output.recv().await {
            Some(Output::Stdout(bytes)) => return Ok(bytes),
            Some(Output::Stderr(bytes)) if complaint.len() < LONGEST_COMPLAINT => complaint.extend(bytes),
            Some(Output::Stderr(_)) => {}
            Some(Output::Exit(status)) => {
                let complaint = String::from_utf8_lossy(&complaint);
                let complaint = text::shorten(complaint.trim(), LONGEST_COMPLAINT);
                return Err(Error::failed(format!("its sshd ended with status {status}: {complaint}")));
            }
            Some(Output::Lost(reason)) => return Err(reason),
            None => return Err(Error::unavailable("the connection to its sshd closed")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_gets_the_vms_variables_but_not_roots_home() {
        let command = server_command(b"/usr/sbin/sshd\0no\0HOME=/root\0A=say \"b\\c\"\0\xff=1\0", "key.pub");
        assert_eq!(command[0], "/usr/sbin/sshd");
        assert_eq!(command.last().unwrap(), r#"SetEnv "A=say \"b\\c\"""#);
        assert!(!command.concat().contains("UsePAM"));
    }
}
