//! Verbs that look back: `events` and `graphs`.

use std::io::stdout;
use std::process::ExitCode;

use clap::Args;

use super::output::{self, or_absent};
use super::table::table;
use super::{Invocation, Verb};
use crate::api::Client;
use crate::host::{self, terminal};
use crate::model::units::{Size, Span};
use crate::model::{self, *};

/// Show what has happened, to which VM, and who did it, oldest first
///
/// The timeline outlasts restarts and deleted VMs. It wakes nothing.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor events coder --since 10m
  torpor events --type failure,health --follow
  torpor events --by root --since 2026-03-01T22:00:00Z --until 2h")]
pub struct Events {
    /// Only what happened to this VM
    #[arg(value_name = "NAME")]
    vm: Option<VmRef>,
    /// Only what happened in this namespace
    #[arg(long)]
    namespace: Option<Name>,
    /// Only this type, such as wake, sleep, failure, health, settings, approval or refusal; may be repeated
    #[arg(long = "type", visible_alias = "kind", value_name = "TYPE", value_delimiter = ',')]
    kinds: Vec<EventType>,
    /// Only what this user or token asked for
    #[arg(long, value_name = "WHO")]
    by: Option<String>,
    /// Only from this long ago, such as 10m, or from this time in UTC
    #[arg(long, value_name = "WHEN", value_parser = past_time, allow_hyphen_values = true)]
    since: Option<Timestamp>,
    /// Only up to this long ago, or up to this time in UTC
    #[arg(long, value_name = "WHEN", value_parser = past_time, allow_hyphen_values = true, conflicts_with = "follow")]
    until: Option<Timestamp>,
    /// Start with only the latest so many
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
    /// Go on printing what happens; with --json, one object a line
    #[arg(long, short)]
    follow: bool,
}

fn past_time(written: &str) -> Result<Timestamp> {
    if let Ok(time) = humantime::parse_rfc3339_weak(written.trim()) {
        return Ok(time.into());
    }
    let Span(ago) = written.parse().map_err(|error| {
        Error { hint: None, ..error }.hint("a duration such as 10m, or a time such as 2026-03-01T22:00:00Z")
    })?;
    Ok(host::now().before(ago))
}

impl Verb for Events {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let kinds = Vec::from_iter(self.kinds.iter().map(|kind| kind.as_str())).join(",");
        let query = TimelineQuery {
            vm: self.vm.as_ref().map(VmRef::to_string),
            namespace: self.namespace,
            kinds: Some(kinds).filter(|kinds| !kinds.is_empty()),
            by: self.by,
            since: self.since,
            until: self.until,
            ..TimelineQuery::default()
        };
        let entries = match self.limit {
            Some(limit) => client.timeline(&TimelineQuery { limit: Some(limit), ..query.clone() }).await?,
            None => all_entries(&client, &query).await?,
        };
        if let Some(vm) = &self.vm
            && entries.is_empty()
        {
            check_is_known(&client, vm).await?;
        }
        if self.follow {
            return follow(call, &client, query, entries).await;
        }
        call.list(&entries, "Nothing like that has happened.", |entries| {
            table(["AT", "VM", "TYPE", "BY", "MESSAGE"], entries.iter().map(row))
        })
    }
}

async fn all_entries(client: &Client, query: &TimelineQuery) -> Result<Vec<TimelineEntry>> {
    let mut entries: Vec<TimelineEntry> = Vec::new();
    loop {
        let after = Some(entries.last().map_or(0, |entry| entry.id));
        let page = client.timeline(&TimelineQuery { after, ..query.clone() }).await?;
        let is_last = page.len() < MOST_TIMELINE_ENTRIES as usize;
        entries.extend(page);
        if is_last {
            return Ok(entries);
        }
    }
}

/// A mistyped name must not read as a VM to which nothing has happened.
async fn check_is_known(client: &Client, vm: &VmRef) -> Result<()> {
    let any_entry = TimelineQuery { vm: Some(vm.to_string()), limit: Some(1), ..TimelineQuery::default() };
    if client.timeline(&any_entry).await?.is_empty() {
        client.vm(vm).await?;
    }
    Ok(())
}

async fn follow(
    call: &Invocation,
    client: &Client,
    mut query: TimelineQuery,
    mut entries: Vec<TimelineEntry>,
) -> Result<ExitCode> {
    query.wait = true;
    query.after = Some(0);
    loop {
        let mut lines = String::new();
        for entry in &entries {
            let [at, vm, kind, by, message] = row(entry);
            if call.json {
                lines += &output::escape_json(&serde_json::to_string(entry)?);
            } else {
                lines += &text::escape(&format!("{at}  {vm:16}  {kind:12}  {by:8}  {message}"));
            }
            lines.push('\n');
            query.after = Some(entry.id);
        }
        // A reader that has gone, as `head` does, has all that it wanted.
        if terminal::write_all(std::os::fd::AsFd::as_fd(&stdout()), lines.as_bytes()).is_err() {
            return Ok(ExitCode::SUCCESS);
        }
        entries = client.timeline(&query).await?;
    }
}

fn row(entry: &TimelineEntry) -> [String; 5] {
    [
        entry.at.to_string(),
        or_absent(entry.vm_name()),
        entry.kind.to_string(),
        or_absent(entry.by.as_ref()),
        entry.message.clone(),
    ]
}

/// Print the measurements behind the console's graphs, for the host or for one VM
///
/// A step is 5 seconds for up to an hour, 2 minutes for up to a day, and 30 minutes for up to a week. CPU and
/// traffic are means over the step, and sizes are its peaks.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor graphs coder --since 10m
  torpor graphs --since 7d --json | jq '.wakes | max_by(.latency_ms)'")]
pub struct Graphs {
    /// The VM [default: the host, with its slowest wakes]
    #[arg(value_name = "NAME")]
    vm: Option<VmRef>,
    /// How far to go back
    #[arg(long, value_name = "DURATION", default_value = "1h", allow_hyphen_values = true)]
    since: Span,
}

impl Verb for Graphs {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let graphs = call.connect().await?.graphs(self.vm.as_ref(), self.since).await?;
        if graphs.points.is_empty() && graphs.wakes.is_empty() && !call.json {
            output::note(format!("Nothing ran in the last {}.", self.since));
            return Ok(ExitCode::SUCCESS);
        }
        call.report(&graphs, if self.vm.is_some() { vm_table } else { host_table })
    }
}

fn vm_table(graphs: &model::Graphs) -> String {
    let rows = graphs.points.iter().map(|point| {
        [
            point.at.to_string(),
            format!("{:.0}%", point.cpu_percent),
            Size(point.memory_bytes).to_string(),
            Size(point.guest_memory_bytes).to_string(),
            Size(point.guest_disk_bytes).to_string(),
            format!("{}/s", Size(point.received_bytes_per_second)),
            format!("{}/s", Size(point.sent_bytes_per_second)),
        ]
    });
    table(["AT", "CPU", "ON THE HOST", "GUEST MEMORY", "GUEST DISK", "RECEIVED", "SENT"], rows)
}

fn host_table(graphs: &model::Graphs) -> String {
    let points = graphs.points.iter().map(|point| {
        let [in_use, released] =
            [point.memory_bytes, point.released_bytes].map(|bytes| Size(bytes).to_string());
        [point.at.to_string(), format!("{:.0}%", point.cpu_percent), in_use, released]
    });
    let wakes = graphs.wakes.iter().map(|wake| {
        [
            wake.at.to_string(),
            wake.full_name().to_string(),
            super::inspect::latency(wake),
            wake.conditions.concurrent_restores.to_string(),
        ]
    });
    let points = table(["AT", "CPU", "MEMORY", "RELEASED"], points);
    if graphs.wakes.is_empty() {
        return points;
    }
    format!("{points}\n\n{}", table(["AT", "VM", "SLOWEST WAKE", "AT ONCE"], wakes))
}
