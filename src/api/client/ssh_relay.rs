//! Reaches another machine's socket through OpenSSH. Each connection runs `torpor relay` there, on its stdio.
//!
//! The HTTP client needs something to connect to, so this listens on an abstract socket, for this process alone.

use std::io;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::Command;
use tokio_util::task::AbortOnDropHandle;

use crate::host::{self, digest::Digest};
use crate::model::{Context, Error, Host, Result, text};

/// There is no terminal to ask for a password on, and a link that goes silent is given up in ten seconds.
const OPTIONS: [&str; 7] = [
    "BatchMode=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=3",
    "ServerAliveCountMax=3",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "RemoteCommand=none",
];
const MOST_COMPLAINT_BYTES: u64 = 16 << 10;

#[derive(Debug)]
pub struct SshRelay {
    name: String,
    launcher: Arc<Launcher>,
    _accepting: AbortOnDropHandle<()>,
}

#[derive(Debug)]
struct Launcher {
    program: PathBuf,
    arguments: Vec<String>,
    may_start: AtomicBool,
    last_complaint: Mutex<Option<String>>,
}

impl SshRelay {
    pub fn start(user: Option<&str>, host: &Host, port: Option<u16>) -> Result<Self> {
        let program = host::find_program("ssh");
        let program = program.ok_or_else(|| Error::not_found("an ssh:// context needs OpenSSH's ssh"))?;
        let mut arguments = vec!["-T".to_owned()];
        arguments.extend(OPTIONS.map(|option| format!("-o{option}")));
        arguments.extend(user.map(|user| format!("-oUser={user}")));
        arguments.extend(port.map(|port| format!("-p{port}")));
        arguments.extend(["--", &host.bare(), "torpor", "relay"].map(String::from));

        let name = format!("torpor-ssh-{:.32}", Digest(host::random()));
        let listener = listen(&name).context("cannot prepare for ssh")?;
        let launcher = Arc::new(Launcher {
            program,
            arguments,
            may_start: false.into(),
            last_complaint: Mutex::default(),
        });
        let accepting = tokio::spawn(accept(listener, launcher.clone()));
        Ok(Self { name, launcher, _accepting: AbortOnDropHandle::new(accepting) })
    }

    /// It holds for the next connection alone, so that a console which reconnects undoes nobody's `torpor stop`.
    pub fn allow_start(&self) {
        self.launcher.may_start.store(true, Ordering::Relaxed);
    }

    pub fn socket(&self) -> PathBuf {
        format!("\0{}", self.name).into()
    }

    /// Why the latest `ssh` failed, in its own words or those of the other machine.
    pub fn last_complaint(&self) -> Option<String> {
        self.launcher.last_complaint.lock().clone()
    }
}

fn listen(name: &str) -> io::Result<tokio::net::UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    tokio::net::UnixListener::from_std(listener)
}

async fn accept(mut listener: tokio::net::UnixListener, launcher: Arc<Launcher>) {
    loop {
        let (connection, _) = axum::serve::Listener::accept(&mut listener).await;
        // Any user can connect to an abstract socket.
        if !connection.peer_cred().is_ok_and(|peer| peer.pid() == Some(std::process::id() as i32)) {
            continue;
        }
        let mut ssh = Command::new(&launcher.program);
        ssh.args(&launcher.arguments);
        if launcher.may_start.swap(false, Ordering::Relaxed) {
            ssh.arg("--start");
        }
        let launcher = launcher.clone();
        tokio::spawn(async move { carry(connection, ssh, &launcher.last_complaint).await });
    }
}

/// The connection closes only after the complaint is stored, so that whoever notices the failure finds it.
async fn carry(mut connection: UnixStream, mut ssh: Command, last_complaint: &Mutex<Option<String>>) {
    let outcome = async {
        let (mut ours, theirs) = UnixStream::pair()?;
        let theirs = OwnedFd::from(theirs.into_std()?);
        rustix::io::ioctl_fionbio(&theirs, false)?;
        ssh.stdin(theirs.try_clone()?).stdout(theirs).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = ssh.spawn()?;
        drop(ssh);
        let stderr = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let (mut from_ssh, mut to_ssh) = ours.split();
        let (mut from_client, mut to_client) = connection.split();
        let send = async {
            if tokio::io::copy(&mut from_client, &mut to_ssh).await.is_err() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            () = send => return Ok(None),
            _ = tokio::io::copy(&mut from_ssh, &mut to_client) => {}
        }
        drop(ours);
        let has_failed = !child.wait().await?.success();
        let complaint = last_words(stderr).await;
        Ok::<_, io::Error>(complaint.filter(|_| has_failed))
    };
    *last_complaint.lock() = outcome.await.unwrap_or_else(|error| Some(format!("cannot run ssh: {error}")));
}

/// Torpor's own error on the other machine, or else the last line.
async fn last_words(stderr: tokio::process::ChildStderr) -> Option<String> {
    let mut lines = BufReader::new(stderr.take(MOST_COMPLAINT_BYTES)).lines();
    let mut last = None;
    // A shared connection's master may keep the pipe open after this `ssh` has ended.
    while let Ok(Ok(Some(line))) =
        tokio::time::timeout(std::time::Duration::from_millis(200), lines.next_line()).await
    {
        last = Some(text::shorten(line.trim().trim_start_matches("error: "), 300).into_owned());
        if line.starts_with("error: ") {
            break;
        }
    }
    last
}
