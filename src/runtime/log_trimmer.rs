//! Keeps the logs of running VMs bounded while no orchestrator runs.
//!
//! A VMM appends to its logs for as long as its guest writes, and the orchestrator cuts them down. So
//! each orchestrator starts one small process that sleeps until the orchestrator ends, however that
//! happens. It then does the cutting until the last VMM has ended or another orchestrator serves the home.
//! Nothing stands between a VMM and its log, so this adds nothing to a wake.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::process::{Child, Command};

use super::directory::bound_logs;
use super::process::{Process, strays};
use crate::host::socket::ShortPath;
use crate::model::{Context, Result};

const ARGUMENT: &str = "--trim-logs";
const INTERVAL: Duration = Duration::from_secs(1);

/// The orchestrator's handle on the trimmer. Dropping it closes the trimmer's stdin, which sets it to work.
pub struct LogTrimmer {
    _process: Child,
}

impl LogTrimmer {
    /// `vms` holds the VMs' directories. Call this before listening on `socket`, because an earlier
    /// trimmer ends as soon as that socket answers.
    pub fn start(vms: &Path, socket: &Path) -> Result<Self> {
        // This runs the same program, also if an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("torpor").arg(ARGUMENT).arg(vms).arg(socket);
        // In a process group of its own, it survives the Ctrl-C that ends an orchestrator in a terminal.
        command.process_group(0).env_clear().current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { _process: command.spawn().context("cannot start the process that trims logs")? })
    }
}

/// If this process was started as a log trimmer, does that job and says whether it succeeded.
pub fn run_if_asked() -> Option<bool> {
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next()? != ARGUMENT {
        return None;
    }
    let vms = PathBuf::from(arguments.next()?);
    let socket = PathBuf::from(arguments.next()?);
    Some(run(&vms, &socket).is_ok())
}

fn run(vms: &Path, socket: &Path) -> Result<()> {
    // The orchestrator writes nothing, so this returns when it has ended.
    io::copy(&mut io::stdin(), &mut io::sink())?;
    // A `Process` registers itself with an async runtime, although nothing here awaits one.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _entered = runtime.enter();
    // One search is enough, because only an orchestrator starts VMMs.
    let mut vmms: Vec<(Process, PathBuf)> = strays(vms)?
        .into_iter()
        .filter_map(|vmm| directory_of(&vmm).map(|directory| (vmm, directory)))
        .collect();
    while !vmms.is_empty() {
        std::thread::sleep(INTERVAL);
        if is_served(socket) {
            break;
        }
        for (_, directory) in &vmms {
            bound_logs(directory);
        }
        vmms.retain(|(vmm, _)| !vmm.has_exited());
    }
    Ok(())
}

fn is_served(socket: &Path) -> bool {
    ShortPath::new(socket).is_ok_and(|socket| UnixStream::connect(socket.path()).is_ok())
}

/// A VMM's stdout is the console log in its VM's directory.
fn directory_of(vmm: &Process) -> Option<PathBuf> {
    let console = std::fs::read_link(format!("/proc/{}/fd/1", vmm.pid())).ok()?;
    Some(console.parent()?.to_owned())
}
