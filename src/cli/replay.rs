//! The verb `replay`: what an idle time would have cost over a trace, or over this fleet's own history.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use serde::Serialize;

use super::table::table;
use super::{Invocation, Verb, output};
use crate::api::Client;
use crate::host::files;
use crate::model::replay::{Costs, Outcome, replay};
use crate::model::trace::{LARGEST_FILE, Trace};
use crate::model::units::{Idle, Span};
use crate::model::{AuditEntry, Context, Error, ErrorKind, Result, idle};

/// Work out what an idle time would have cost, beside another
///
/// It runs no VM. It takes the times of calls from a CSV file with the columns agent and seconds, or else from
/// this fleet's audit log. The settings of auto are idle.auto_sleep_after and idle.auto_standby_for.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor replay calls.csv --idle auto
  torpor replay --idle 1m --against 10m")]
pub struct Replay {
    /// The trace; without one, the calls in the audit log are replayed
    #[arg(value_name = "FILE.csv")]
    file: Option<PathBuf>,
    /// The idle time to try: auto, or a duration such as 90s
    #[arg(long, value_name = "DURATION", default_value = "auto", allow_hyphen_values = true)]
    idle: Idle,
    /// The idle time to compare it with
    #[arg(long, value_name = "DURATION", default_value = "5m", allow_hyphen_values = true)]
    against: Idle,
    /// Assume that a standby process holds this part of its guest's memory, from 0 to 1
    #[arg(long, value_name = "FRACTION", default_value_t = Costs::REAL_AGENT.standby_memory_fraction)]
    standby_memory_fraction: f64,
    /// Assume that falling asleep takes this long
    #[arg(long, value_name = "DURATION", default_value_t = Span(Costs::REAL_AGENT.sleep_time))]
    sleep_time: Span,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    outcome: Outcome,
    against: Outcome,
    agents: usize,
    standby_memory_fraction: f64,
    sleep_time: Span,
    auto_sleep_after: Span,
    auto_standby_for: Span,
}

impl Verb for Replay {
    const NEEDS_CONFIG: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let fraction = self.standby_memory_fraction;
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::invalid(format!("--standby-memory-fraction cannot be {fraction}"))
                .hint("a number from 0 to 1"));
        }
        idle::check(self.idle)?;
        idle::check(self.against)?;
        let trace = match &self.file {
            // What is wrong inside the file is a failure, and not wrong usage.
            Some(file) => read_file(file).map_err(|error| Error { kind: ErrorKind::Failed, ..error })?,
            None => read_history(&call.connect().await?).await?,
        };
        let config = &call.settings.config.idle;
        let costs = Costs { standby_memory_fraction: fraction, sleep_time: self.sleep_time.0 };
        let report = Report {
            outcome: replay(&trace, self.idle, config, costs),
            against: replay(&trace, self.against, config, costs),
            agents: trace.gaps().len(),
            standby_memory_fraction: fraction,
            sleep_time: self.sleep_time,
            auto_sleep_after: config.auto_sleep_after,
            auto_standby_for: config.auto_standby_for,
        };
        call.report(&report, describe)
    }
}

fn read_file(file: &Path) -> Result<Trace> {
    let bytes = files::read_limited(file, LARGEST_FILE)?;
    Trace::from_csv(&bytes).with_context(|| format!("cannot replay {}", file.display()))
}

async fn read_history(client: &Client) -> Result<Trace> {
    let mut entries = client.audit_entries().await?;
    let mut trace = Trace::default();
    while let Some(entry) = entries.next::<AuditEntry>().await? {
        trace.add_if_call(&entry);
    }
    if trace.is_empty() {
        return Err(Error::not_found("the audit log has no calls to replay").hint("torpor replay FILE.csv"));
    }
    Ok(trace)
}

fn describe(report: &Report) -> String {
    let Report { outcome, against, .. } = report;
    let row = |measure: &str, decimals: usize, figure: fn(&Outcome) -> f64| {
        let ratio = (figure(against) > 0.0).then(|| format!("{:.2}", figure(outcome) / figure(against)));
        let show = |outcome| format!("{:.decimals$}", figure(outcome));
        [measure.into(), show(outcome), show(against), output::or_absent(ratio)]
    };
    let rows = [
        row("memory-hours", 2, |outcome| outcome.memory_hours),
        row("slow calls", 0, |outcome| outcome.slow_calls as f64),
        row("hot calls", 0, |outcome| outcome.hot_calls as f64),
        row("calls during a capture", 0, |outcome| outcome.calls_during_capture as f64),
        row("captures", 0, |outcome| outcome.captures as f64),
        row("captures a call", 2, |outcome| outcome.captures as f64 / outcome.calls as f64),
    ];
    let heading = |outcome: &Outcome| format!("--idle {}", outcome.idle);
    let rows = table(["MEASURE", &heading(outcome), &heading(against), "RATIO"], rows);
    let calls = output::count(outcome.calls as usize, "call");
    let agents = output::count(report.agents, "agent");
    let Report { standby_memory_fraction, sleep_time, auto_sleep_after, auto_standby_for, .. } = report;
    format!(
        "A replay of {calls} by {agents}. No VM was run.\n\n{rows}\n\n\
         A slow call finds its VM asleep and not on standby. An hour is one guest's whole memory for an hour.\n\
         With auto, a VM sleeps after {auto_sleep_after} and stands by for {auto_standby_for}.\n\
         It assumes that standby holds {standby_memory_fraction} of a guest's memory, that a sleep takes \
         {sleep_time}, that calls take\nno time, and that the standby budget is never full."
    )
}
