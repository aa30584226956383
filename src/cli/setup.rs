//! Verbs that get a host ready: `setup` and `doctor`. Neither needs an orchestrator.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use serde::Serialize;

use super::progress::Progress;
use super::{Invocation, Verb, succeeded_if};
use crate::model::{Capability, Result, text};
use crate::runtime::readiness::{self, Finding, Verdict};

/// Fetch and build what guests need
///
/// The kernel and BusyBox come from the distribution's signed packages. It needs no root, and can be
/// interrupted and run again.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor setup
  torpor setup --kernel vmlinuz --modules /lib/modules/6.1.0 --busybox busybox.static")]
pub struct Setup {
    /// Look for a newer kernel and BusyBox
    #[arg(long)]
    refresh: bool,
    /// Use this kernel, a bzImage or an ELF file
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// That kernel's directory of modules
    #[arg(long, value_name = "DIRECTORY", requires = "kernel")]
    modules: Option<PathBuf>,
    /// Use this statically linked BusyBox
    #[arg(long, value_name = "FILE")]
    busybox: Option<PathBuf>,
}

impl Verb for Setup {
    const IS_LOCAL: bool = true;
    const NEEDS_CONFIG: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let spinner = Progress::spinner("setting up");
        let local =
            crate::image::LocalFiles { kernel: self.kernel, modules: self.modules, busybox: self.busybox };
        let ready =
            readiness::prepare_host(&call.settings, local, self.refresh, &|line| spinner.note(line)).await?;
        drop(spinner);
        call.report(&ready, |ready| {
            let readiness::Ready { backend, accelerator, kernel } = ready;
            let guest = if backend.has(Capability::OwnKernel) {
                format!("Linux {}", text::escape(kernel))
            } else {
                "a guest".into()
            };
            let advice = ready.advice().map(|advice| format!("\n{advice}"));
            format!("ready: {guest} boots on {backend}/{accelerator}{}", advice.unwrap_or_default())
        })
    }
}

/// Say what this host can do, and how to mend what it cannot
#[derive(Args)]
#[command(after_help = "Examples:
  torpor doctor                      Exit 1 if no VM can be created here")]
pub struct Doctor {}

#[derive(Serialize)]
struct Diagnosis {
    ok: bool,
    checks: Vec<Finding>,
}

impl Verb for Doctor {
    const IS_LOCAL: bool = true;
    const NEEDS_CONFIG: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let checks =
            super::progress::during("examining this host", readiness::examine_host(&call.settings)).await;
        let diagnosis =
            Diagnosis { ok: checks.iter().all(|check| check.verdict != Verdict::Problem), checks };
        call.report(&diagnosis, |diagnosis| {
            let lines = diagnosis.checks.iter().map(|check| {
                let line = format!("{:8} {:16} {}", check.verdict, check.name, text::escape(&check.detail));
                check
                    .hint
                    .iter()
                    .fold(line, |line, hint| format!("{line}\n{:25} try: {}", "", text::escape(hint)))
            });
            lines.collect::<Vec<String>>().join("\n")
        })?;
        Ok(succeeded_if(diagnosis.ok))
    }
}
