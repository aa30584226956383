//! The verb that measures wakes on this host.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use futures_util::future::try_join_all;
use serde::Serialize;

use super::exec::Signals;
use super::progress::Progress;
use super::{Invocation, Verb, table};
use crate::api::Client;
use crate::daemon::{self, Throwaway};
use crate::model::units::{MIB, Size};
use crate::model::*;

/// Measure how long a sleeping VM takes to answer on this host
///
/// Each time runs from the request to the output of a first command in the guest, wake checks included.
/// It uses a throwaway fleet, and leaves nothing behind.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor bench --standby
  torpor bench --memory 1GiB --fill 700MiB --at-once 1 --json")]
pub struct Bench {
    /// The guest's memory
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    memory: Size,
    /// How much of it to fill with distinct pages
    #[arg(long, value_name = "SIZE", default_value = "0MiB")]
    fill: Size,
    /// How many times to repeat each measurement
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=1000))]
    runs: u32,
    /// Also time the slowest of this many forks that wake together
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=256))]
    at_once: u32,
    /// Also time hot wakes, from standby
    #[arg(long)]
    standby: bool,
}

#[derive(Serialize)]
struct Report {
    backend: Backend,
    accelerator: Accelerator,
    memory_bytes: u64,
    filled_bytes: u64,
    /// What the guest held on the host as it first went to sleep.
    memory_in_use_bytes: u64,
    results: Vec<Series>,
}

/// Wakes are grouped by the temperature that was measured, whatever was intended.
#[derive(Serialize)]
struct Series {
    temperature: Temperature,
    concurrency: usize,
    runs: usize,
    median_ms: f64,
    min_ms: f64,
    max_ms: f64,
    /// The least of any run.
    cached_fraction: f64,
}

struct Run {
    temperature: Temperature,
    concurrency: usize,
    millis: f64,
    cached_fraction: f64,
}

impl Verb for Bench {
    const IS_LOCAL: bool = true;
    const IS_MULTI_THREADED: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        // The rest is for the kernel and the guest's agent.
        if self.fill.0 > 0 && self.fill.0.saturating_add(128 * MIB) > self.memory.0 / 10 * 9 {
            return Err(Error::invalid(format!("{} does not fit in a guest of {}", self.fill, self.memory))
                .hint("a smaller --fill, or more --memory"));
        }
        let mut signals = Signals::catch()?;
        let home = Throwaway::new(call.settings.clone()).await?;
        let (client, embedded) = daemon::connect_or_embed(&home.settings).await?;
        let outcome = tokio::select! {
            report = self.measure(&client) => report,
            _ = signals.next() => Err(Error::failed("interrupted")),
        };
        if let Some(embedded) = embedded {
            embedded.finish().await;
        }
        home.discard().await?;
        call.report(&outcome?, describe)
    }
}

impl Bench {
    async fn measure(&self, client: &Client) -> Result<Report> {
        let warm = HibernateRequest::default();
        let mut sleeps = vec![warm.clone(), HibernateRequest { cold: true, ..warm }];
        if self.standby {
            sleeps.push(HibernateRequest { standby: true, ..warm });
        }
        let steps = self.runs as usize * (sleeps.len() + usize::from(self.at_once > 1));
        let progress = Progress::steps("preparing a guest", steps);
        let request =
            CreateRequest { memory: Some(self.memory), idle: Some(units::Idle::Never), ..Default::default() };
        let created = client.create(&CreateRequest { name: "bench".parse()?, ..request }).await?;
        let vm = [VmRef::from(created.id)];
        let mebibytes = self.fill.0 / MIB;
        let fill = format!(
            "mount -o remount,size=95% /dev/shm; dd if=/dev/urandom of=/dev/shm/fill bs=1M count={mebibytes} iflag=fullblock"
        );
        run(client, &vm[0], &["sh", "-ec", &fill]).await?;
        let memory_in_use_bytes =
            client.hibernate(&vm[0], &HibernateRequest::default()).await?.released_bytes;
        progress.show("waking it");
        let mut runs = Vec::new();
        for sleep in (0..self.runs).flat_map(|_| &sleeps) {
            runs.push(wake(client, &vm, sleep).await?);
            progress.advance();
        }
        if self.at_once > 1 {
            progress.show("waking its forks together");
            client.hibernate(&vm[0], &HibernateRequest::default()).await?;
            let request =
                ForkRequest { count: Some(self.at_once), hibernated: true, ..ForkRequest::default() };
            for _ in 0..self.runs {
                let forks = Vec::from_iter(
                    client.fork(&vm[0], &request).await?.into_iter().map(|fork| fork.id.into()),
                );
                runs.push(wake(client, &forks, &warm).await?);
                try_join_all(forks.iter().map(|fork| client.remove(fork, &RemoveRequest { purge: true })))
                    .await?;
                progress.advance();
            }
        }
        runs.sort_by(|a, b| a.group().cmp(&b.group()).then(a.millis.total_cmp(&b.millis)));
        Ok(Report {
            backend: created.backend,
            accelerator: created.accelerator,
            memory_bytes: created.memory_limit_bytes,
            filled_bytes: mebibytes * MIB,
            memory_in_use_bytes,
            results: runs.chunk_by(|a, b| a.group() == b.group()).map(summarise).collect(),
        })
    }
}

impl Run {
    fn group(&self) -> (usize, Temperature) {
        (self.concurrency, self.temperature)
    }
}

/// Puts the VMs to sleep, and times the slowest to answer.
async fn wake(client: &Client, vms: &[VmRef], sleep: &HibernateRequest) -> Result<Run> {
    try_join_all(vms.iter().map(|vm| client.hibernate(vm, sleep))).await?;
    // A real wake does not meet the work that follows its own hibernation.
    tokio::time::sleep(Duration::from_secs(1)).await;
    client.status().await?;
    let start = Instant::now();
    let answered = try_join_all(vms.iter().map(|vm| run(client, vm, &["/bin/echo", "awake"]))).await?;
    let slowest = answered.into_iter().max().unwrap_or(start) - start;
    let woken = try_join_all(vms.iter().map(|vm| client.vm(vm))).await?;
    let wakes = || woken.iter().filter_map(|vm| vm.last_wake.as_ref());
    Ok(Run {
        temperature: wakes().map(|wake| wake.temperature).max().unwrap_or(Temperature::Cold),
        concurrency: vms.len(),
        millis: slowest.as_micros() as f64 / 1000.0,
        cached_fraction: wakes().map(|wake| wake.conditions.cached_fraction).fold(1.0, f64::min),
    })
}

/// Runs a command, and returns the time at which its first output came.
async fn run(client: &Client, vm: &VmRef, argv: &[&str]) -> Result<Instant> {
    let spec = CommandSpec { argv: argv.iter().map(ToString::to_string).collect(), ..CommandSpec::default() };
    let mut command = client.exec(vm, &spec).await?;
    let mut first = None;
    loop {
        let output = command.output.recv().await;
        let first = *first.get_or_insert_with(Instant::now);
        match output {
            Some(Output::Stdout(_) | Output::Stderr(_)) => {}
            Some(Output::Exit(0)) => return Ok(first),
            Some(Output::Lost(error)) => return Err(error),
            _ => return Err(Error::failed(format!("{} failed in the guest", text::shell_line(&spec.argv)))),
        }
    }
}

/// The runs are of one group, the quickest first.
fn summarise(runs: &[Run]) -> Series {
    let last = runs.len() - 1;
    Series {
        temperature: runs[0].temperature,
        concurrency: runs[0].concurrency,
        runs: runs.len(),
        median_ms: f64::midpoint(runs[last / 2].millis, runs[last.div_ceil(2)].millis),
        min_ms: runs[0].millis,
        max_ms: runs[last].millis,
        cached_fraction: runs.iter().map(|run| run.cached_fraction).fold(1.0, f64::min),
    }
}

fn describe(report: &Report) -> String {
    let row = |series: &Series| {
        let [median, min, max] =
            [series.median_ms, series.min_ms, series.max_ms].map(|millis| format!("{millis:.0} ms"));
        let cached = format!("{:.0}%", series.cached_fraction * 100.0);
        [
            series.temperature.to_string(),
            cached,
            series.concurrency.to_string(),
            series.runs.to_string(),
            median,
            min,
            max,
        ]
    };
    let rows = table::table(
        ["WAKE", "CACHED", "AT ONCE", "RUNS", "MEDIAN", "MIN", "MAX"],
        report.results.iter().map(row),
    );
    let emulated = if report.accelerator == Accelerator::Tcg { " (emulated)" } else { "" };
    let size = Size(report.memory_bytes);
    let in_use = Size(report.memory_in_use_bytes);
    format!(
        "{}/{}{emulated}, a guest of {size} with {in_use} in use\n\n{rows}",
        report.backend, report.accelerator
    )
}
