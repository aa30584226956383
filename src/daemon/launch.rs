//! Finds the orchestrator, or starts one: in the background or in the foreground.

use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};

use super::orchestrator::{LOCK_PATIENCE, Membership, Options, Orchestrator, lock_home};
use super::system;
use crate::api::{Client, TOKEN_VARIABLE};
use crate::host::files;
use crate::host::settings::Settings;
use crate::model::{Context, Error, ErrorKind, Result};

/// Set for a `serve` that a client started, whose stderr is only for a failure to start.
const DETACHED: &str = "TORPOR_DETACHED";

/// The running orchestrator, if there is one. Starts nothing.
pub async fn connect_existing(settings: &Settings) -> Option<Client> {
    let client = match &settings.context {
        Some(remote) => Client::remote(remote).ok()?,
        None => Client::new(&settings.socket()).ok()?,
    };
    client.is_up().await.then_some(client)
}

/// Starts `torpor serve` in the background if this home's orchestrator is wanted and does not run.
pub async fn connect(settings: &Settings) -> Result<Client> {
    if let Some(remote) = &settings.context {
        let client = Client::remote(remote)?;
        client.allow_start();
        return client.ping().await.map(|()| client);
    }
    if let Some(client) = connect_existing(settings).await {
        return Ok(client);
    }
    refuse_remote(settings)?;
    files::create_private_dir(&settings.home)?;
    let mut complaints =
        std::fs::File::from(rustix::fs::memfd_create("stderr", rustix::fs::MemfdFlags::CLOEXEC)?);
    let mut child = spawn_serve(settings, complaints.try_clone()?.into())?;
    let start = Instant::now();
    loop {
        // One that lost the race to another has exited, and that other one answers.
        let has_exited = child.try_wait()?.is_some();
        if let Some(client) = connect_existing(settings).await {
            return Ok(client);
        }
        if has_exited || start.elapsed() > 2 * LOCK_PATIENCE {
            let mut report = String::new();
            let _ = complaints.rewind().and_then(|()| complaints.read_to_string(&mut report));
            return Err(parse_report(&report)
                .context("cannot start the orchestrator")
                .hint(format!("read {}", settings.log_file().display())));
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Runs the orchestrator until it is stopped or signalled. Needs a multi-threaded runtime.
///
/// SIGTERM and SIGINT leave VMs running. SIGPWR hibernates them until the next start. SIGHUP reloads.
/// A node of a cluster takes SIGTERM as SIGPWR, because its VMMs end with its pod.
pub async fn serve(
    settings: &Settings,
    is_system: bool,
    membership: Option<Arc<dyn Membership>>,
) -> Result<()> {
    // TORPOR_SOCKET says where clients go. A server belongs to its home.
    let settings = &Settings { remote_socket: None, ..settings.clone() };
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (mut hang_up, mut power) =
        (signal(SignalKind::hangup())?, signal(SignalKind::from_raw(libc::SIGPWR))?);
    let lock = lock_home(settings).await?.ok_or_else(|| {
        Error::conflict(format!("an orchestrator already serves {}", settings.home.display()))
            .hint("torpor status, or torpor stop")
    })?;
    // Work that is cut off may write until the process ends, so the lock goes only with the process.
    std::mem::forget(lock);
    let options = Options {
        log_to_stderr: std::env::var_os(DETACHED).is_none(),
        is_system,
        membership: membership.clone(),
    };
    let orchestrator = tokio::select! {
        started = Orchestrator::start(settings, options) => started?,
        // A new node waits for the API server, for however long that takes.
        _ = terminate.recv(), if membership.is_some() => return Ok(()),
    };
    system::notify("READY=1");
    let suspends = loop {
        tokio::select! {
            biased;
            _ = power.recv() => break true,
            () = orchestrator.stopped() => break false,
            _ = terminate.recv() => break membership.is_some(),
            _ = interrupt.recv() => break false,
            _ = hang_up.recv() => orchestrator.reload(),
        }
    };
    system::notify("STOPPING=1");
    let outcome = if suspends { orchestrator.suspend().await } else { Ok(()) };
    if let Some(membership) = membership {
        membership.leave().await;
    }
    orchestrator.end().await;
    outcome
}

pub(super) fn refuse_remote(settings: &Settings) -> Result<()> {
    match &settings.remote_socket {
        Some(socket) if is_closed_to_us(socket) => {
            Err(Error::new(ErrorKind::Forbidden, format!("this user may not open {}", socket.display()))
                .hint(
                    "join the socket's group, and log in again; or set TORPOR_HOME for a fleet of your own",
                ))
        }
        Some(socket) if settings.uses_system_service() => {
            Err(Error::unavailable(format!("the system service does not answer at {}", socket.display()))
                .hint("systemctl start torpor, or set TORPOR_HOME for a fleet of your own"))
        }
        Some(socket) => Err(Error::unavailable(format!("no orchestrator answers at {}", socket.display()))
            .hint("start it there, or unset TORPOR_SOCKET")),
        None => Ok(()),
    }
}

fn is_closed_to_us(socket: &std::path::Path) -> bool {
    rustix::fs::access(socket, rustix::fs::Access::WRITE_OK) == Err(rustix::io::Errno::ACCESS)
}

fn spawn_serve(settings: &Settings, stderr: Stdio) -> Result<Child> {
    let mut command = Command::new(std::env::current_exe().context("cannot find the torpor program")?);
    command
        .arg("serve")
        .args(settings.config_file.iter().flat_map(|file| ["--config".as_ref(), file.as_os_str()]));
    command.env("TORPOR_HOME", &settings.home).env("TORPOR_CACHE", &settings.cache).env(DETACHED, "1");
    command.env_remove(TOKEN_VARIABLE).env_remove("NOTIFY_SOCKET");
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr);
    // SAFETY: both are plain system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            // A pipe that the caller's shell left open would otherwise never reach its end.
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            rustix::process::setsid().map(drop).map_err(Into::into)
        });
    }
    command.spawn().context("cannot start the orchestrator")
}

/// Reads back what `Error::report` wrote.
fn parse_report(report: &str) -> Error {
    let mut lines = report.lines().map(str::trim).filter(|line| !line.is_empty());
    let message = lines.next().unwrap_or("it ended without a word");
    lines.fold(Error::unavailable(message.trim_start_matches("error: ")), |error, line| {
        match line.strip_prefix("try: ") {
            Some(hint) => error.hint(hint),
            None => error.safe(line),
        }
    })
}
