//! `repair`: rebuilds the catalog. It works on a home's files, without an orchestrator.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Args;
use rustix::process::{Pid, Signal, geteuid, kill_process};

use super::orchestrator::listener;
use super::{Invocation, Verb, output};
use crate::daemon;
use crate::host::settings::Settings;
use crate::model::{Context, Error, Result, text};
use crate::store::{self, RepairReport};

/// An orchestrator that is told to end first finishes the work under way.
const LOCK_TIMEOUT: Duration = Duration::from_secs(120);
const LOCK_POLL: Duration = Duration::from_millis(20);
const MOST_NAMED: usize = 20;
const AS_THE_SERVICE: &str = "sudo systemctl stop torpor, then as the service's user and with its TORPOR_HOME: \
                              torpor repair, then sudo systemctl start torpor";

/// Rebuild the catalog from the store, or take back VMs that it lacks
///
/// Use it when the catalog is lost or damaged, or was put back from a backup. It ends a running orchestrator
/// first, and leaves VMs running. The former catalog is kept in a directory of the home.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor repair --dry-run
  torpor repair --yes")]
pub struct Repair {
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

impl Verb for Repair {
    const IS_LOCAL: bool = true;
    const IS_MULTI_THREADED: bool = true;
    const NEEDS_CONFIG: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let settings = &call.settings;
        let retention = &settings.config.retention;
        check_ownership(settings)?;
        let plan = store::plan_repair(&settings.home, retention).context("cannot repair")?;
        if self.dry_run || plan.problem.is_none() {
            return call.report(&RepairReport { dry_run: self.dry_run, ..plan }, describe);
        }
        if !self.yes {
            output::confirm(&describe(&plan), "repair the catalog")?;
        }
        let _lock = take_home(settings).await?;
        let report = store::repair(&settings.home, retention).context("cannot repair")?;
        call.audit("repair", Vec::new());
        call.report(&report, describe)
    }
}

/// A catalog that another user wrote would be closed to the orchestrator.
fn check_ownership(settings: &Settings) -> Result<()> {
    let home = &settings.home;
    if let Some(socket) = &settings.remote_socket
        && socket.parent() != Some(home)
    {
        let message = format!("cannot repair through {}: it takes the home's own files", socket.display());
        return Err(Error::conflict(message).hint(if settings.uses_system_service() {
            AS_THE_SERVICE
        } else {
            "unset TORPOR_SOCKET, and set TORPOR_HOME to that orchestrator's home"
        }));
    }
    if home.metadata().is_ok_and(|directory| directory.uid() != geteuid().as_raw()) {
        return Err(Error::conflict(format!("cannot repair {}: it belongs to another user", home.display()))
            .hint("the same as that user"));
    }
    Ok(())
}

/// Takes the home's lock, and ends any orchestrator that holds it. No VM is hibernated.
async fn take_home(settings: &Settings) -> Result<File> {
    let path = settings.lock_file();
    let lock = File::options().create(true).append(true).open(&path);
    let lock = lock.with_context(|| format!("cannot open {}", path.display()))?;
    let start = Instant::now();
    let mut told_to_end = None;
    while start.elapsed() < LOCK_TIMEOUT {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the home"),
        }
        let holder = listener(settings).await;
        if let Some(pid) = holder
            && holder != told_to_end
        {
            end_orchestrator(settings, pid).await;
            told_to_end = holder;
        }
        tokio::time::sleep(LOCK_POLL).await;
    }
    Err(Error::unavailable(format!("an orchestrator holds {} and does not end", path.display()))
        .safe("nothing was changed")
        .hint("end it with SIGTERM, which leaves VMs running"))
}

/// A failure shows as a lock that stays taken.
async fn end_orchestrator(settings: &Settings, pid: i32) {
    // One that awaits repair hibernates nothing when it is stopped, and may live inside a console.
    if let Some(client) = daemon::connect_existing(settings).await
        && client.warning().is_some()
        && client.stop().await.is_ok()
    {
        return;
    }
    if let Some(pid) = Pid::from_raw(pid) {
        let _ = kill_process(pid, Signal::TERM);
    }
}

fn describe(report: &RepairReport) -> String {
    let Some(problem) = &report.problem else { return "the catalog is sound: nothing to repair".into() };
    let mut lines = vec![problem.clone()];
    for (done, planned, names) in [
        ("took back", "would take back", &report.taken_back),
        ("brought up to date", "would bring up to date", &report.updated),
        ("left deleted", "would leave deleted", &report.left_deleted),
        ("renamed, because the name was taken", "would rename, because the name is taken", &report.renamed),
        ("restarted the countdown of", "would restart the countdown of", &report.countdowns_restarted),
    ] {
        if !names.is_empty() {
            lines.push(format!(
                "{}: {}",
                if report.dry_run { planned } else { done },
                some_of(names).join(", ")
            ));
        }
    }
    if !report.lost.is_empty() {
        lines.push("cannot bring back:".into());
        lines.extend(some_of(&report.lost).iter().map(|lost| format!("  {lost}")));
    }
    if let Some(directory) = &report.former_catalog {
        lines.push(format!("the former catalog is kept in {}", directory.display()));
    }
    if !report.dry_run {
        lines.push("repaired; start the orchestrator again, as torpor ls does".into());
    }
    lines.iter().map(|line| text::escape(line)).collect::<Vec<_>>().join("\n")
}

fn some_of(items: &[String]) -> Vec<String> {
    let mut shown: Vec<String> = items.iter().take(MOST_NAMED).cloned().collect();
    if items.len() > MOST_NAMED {
        shown.push(format!("and {} more, which --json lists", items.len() - MOST_NAMED));
    }
    shown
}
