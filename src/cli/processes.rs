//! Verbs for the processes in a running guest: `top` and `kill`.

use std::process::ExitCode;

use clap::{Args, ValueEnum};

use super::table::table;
use super::{Invocation, Verb};
use crate::model::units::Size;
use crate::model::{GuestProcess, KillRequest, Result, VmRef, parse_signal, signal_name, text};

#[derive(Clone, Copy, ValueEnum)]
enum Column {
    Cpu,
    Memory,
    Pid,
}

/// List the processes in a running VM, the busiest first
///
/// It never wakes a VM or keeps one awake. Only operators see the processes' arguments.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor top coder
  torpor top coder --sort memory --json")]
pub struct Top {
    /// The VM to look in
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// The column to sort by
    #[arg(long, value_name = "COLUMN", default_value = "cpu")]
    sort: Column,
}

impl Verb for Top {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let mut processes = call.connect().await?.processes(&self.vm).await?;
        match self.sort {
            Column::Cpu => {}
            Column::Memory => processes.sort_by_key(|process| std::cmp::Reverse(process.memory_bytes)),
            Column::Pid => processes.sort_by_key(|process| process.pid),
        }
        call.report(&processes, |processes| {
            table(["PID", "USER", "CPU", "MEMORY", "COMMAND"], processes.iter().map(row))
        })
    }
}

fn row(process: &GuestProcess) -> [String; 5] {
    [
        process.pid.to_string(),
        process.user.clone(),
        format!("{:.0}%", process.cpu_percent),
        Size(process.memory_bytes).to_string(),
        text::shorten(&process.command, 200).into_owned(),
    ]
}

/// Send a signal to a process in a running VM
#[derive(Args)]
#[command(after_help = "Examples:
  torpor kill coder 412
  torpor kill coder 412 --signal KILL")]
pub struct Kill {
    /// The VM that it runs in
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// Its pid, from torpor top
    pid: u32,
    /// A name such as KILL, or a number
    #[arg(long, short, default_value = "TERM", value_parser = parse_signal)]
    signal: i32,
}

impl Verb for Kill {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let request = KillRequest { pid: self.pid, signal: self.signal, started: None };
        call.connect().await?.kill(&self.vm, &request).await?;
        call.report(&request, |_| {
            format!("sent {} to process {} in {}", signal_name(self.signal), self.pid, self.vm)
        })
    }
}
