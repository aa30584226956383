//! Verbs that take and look after snapshots: `snapshot`, `snapshots`, `prune` and `verify`.

use std::process::ExitCode;

use clap::Args;

use super::ids::SnapshotArgument;
use super::output::{self, count, or_absent};
use super::table::table;
use super::{Invocation, Verb, progress, succeeded_if};
use crate::api::Client;
use crate::model::units::Size;
use crate::model::{self, FullName, PruneReport, PruneRequest, Result, VerifyReport, VmRef};

/// Take a snapshot to roll back to or fork from later
#[derive(Args)]
#[command(after_help = "Examples:
  id=$(torpor snapshot coder --json | jq -r .id)
  torpor restore coder --snapshot $id")]
pub struct Snapshot {
    /// The VM to capture
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// Capture only the files under /workspace, for restore-workspace
    #[arg(long)]
    workspace: bool,
}

impl Verb for Snapshot {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let doing = format!("capturing {}", self.vm);
        if self.workspace {
            let taken = progress::during(&doing, client.snapshot_workspace(&self.vm)).await?;
            return call.report(&taken, |snapshot| {
                format!(
                    "took {} of the workspace of {}: {} written",
                    snapshot.id,
                    self.vm,
                    Size(snapshot.written_bytes)
                )
            });
        }
        let taken = progress::during(&doing, client.snapshot(&self.vm)).await?;
        call.report(&taken, |snapshot| {
            let written = Size(snapshot.written_bytes);
            format!(
                "took {} of {}: {written} written, paused for {:.0} ms",
                snapshot.id, self.vm, snapshot.paused_ms
            )
        })
    }
}

/// List snapshots, oldest first
#[derive(Args)]
#[command(after_help = "Examples:
  torpor snapshots coder")]
pub struct Snapshots {
    /// Only those of this VM
    #[arg(value_name = "NAME")]
    vm: Option<VmRef>,
}

impl Verb for Snapshots {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let snapshots = call.connect().await?.snapshots(self.vm.as_ref()).await?;
        let name = self.vm.map_or("NAME".into(), |vm| vm.to_string());
        let when_empty = format!("There are no snapshots. Take one with: torpor snapshot {name}");
        call.list(&snapshots, &when_empty, snapshot_table)
    }
}

fn snapshot_table(snapshots: &[model::Snapshot]) -> String {
    let rows = snapshots.iter().map(|snapshot| {
        [
            snapshot.id.to_string(),
            FullName { namespace: snapshot.namespace.clone(), name: snapshot.vm.clone() }.to_string(),
            snapshot.cause.to_string(),
            snapshot.depth.to_string(),
            snapshot.tier.to_string(),
            Size(snapshot.stored_bytes).to_string(),
            output::age(snapshot.created_at),
            or_absent(snapshot.expires_at.map(output::time_left)),
            or_absent(snapshot.latest.then_some("yes")),
        ]
    });
    table(["ID", "VM", "CAUSE", "DEPTH", "TIER", "STORED", "AGE", "EXPIRES IN", "LATEST"], rows)
}

/// Delete snapshots and reclaim their space
///
/// A VM's latest snapshot is never deleted. With no arguments, only dead space is reclaimed.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor prune snap-3f9a1c07b2e4
  torpor prune --keep 3 --vm coder --dry-run")]
pub struct Prune {
    /// The snapshots to delete
    #[arg(value_name = "SNAPSHOT")]
    snapshots: Vec<SnapshotArgument>,
    /// Delete all but the last N snapshots of each VM
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    keep: Option<usize>,
    /// Apply --keep to this VM alone
    #[arg(long, value_name = "NAME", requires = "keep")]
    vm: Option<VmRef>,
    /// Only say what would be deleted
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

impl Verb for Prune {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { snapshots, keep, vm, dry_run, yes } = self;
        let client = call.connect().await?;
        let mut request =
            PruneRequest { snapshots: Vec::new(), keep, vm: vm.map(|vm| vm.to_string()), dry_run };
        for snapshot in snapshots {
            request.snapshots.push(snapshot.id(&client).await?);
        }
        if keep.is_some() && !dry_run && !yes {
            request = confirmed(&client, request).await?;
        }
        call.report(&progress::during("pruning", client.prune(&request)).await?, describe_pruning)
    }
}

/// Names what the user agreed to, so that a snapshot taken meanwhile cannot push out another.
async fn confirmed(client: &Client, request: PruneRequest) -> Result<PruneRequest> {
    let plan = client.prune(&PruneRequest { dry_run: true, ..request.clone() }).await?;
    if plan.removed.iter().any(|id| !request.snapshots.contains(id)) {
        let mut doomed = client.snapshots(None).await?;
        doomed.retain(|snapshot| plan.removed.contains(&snapshot.id));
        output::confirm(
            &snapshot_table(&doomed),
            &format!("delete {}", count(plan.removed.len(), "snapshot")),
        )?;
    }
    Ok(PruneRequest { snapshots: plan.removed, ..PruneRequest::default() })
}

fn describe_pruning(report: &PruneReport) -> String {
    let (delete, free) = if report.dry_run { ("would delete", "free") } else { ("deleted", "freed") };
    let each: String = report.removed.iter().map(|id| format!("{delete} {id}\n")).collect();
    format!(
        "{each}{delete} {} and {free} {}",
        count(report.removed.len(), "snapshot"),
        Size(report.freed_bytes)
    )
}

/// Check every snapshot against its checksums, and the audit log's chain; exit 1 if damage remains
#[derive(Args)]
#[command(after_help = "Examples:
  torpor verify --json | jq .problems")]
pub struct Verify {}

impl Verb for Verify {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let report = progress::during("verifying", client.verify()).await?;
        call.report(&report, describe_verification)?;
        Ok(succeeded_if(report.ok))
    }
}

fn describe_verification(report: &VerifyReport) -> String {
    let chunks = count(report.chunks as usize, "chunk");
    let checked = format!("checked {} and {chunks}", count(report.snapshots, "snapshot"));
    if report.problems.is_empty() {
        return format!("{checked}: no problems");
    }
    let rows = report.problems.iter().map(|problem| {
        let state = if problem.repaired { "repaired" } else { "damaged" };
        [
            or_absent(problem.vm.as_ref()),
            or_absent(problem.snapshot.as_ref()),
            state.into(),
            problem.detail.clone(),
        ]
    });
    let problems = table(["VM", "SNAPSHOT", "STATE", "PROBLEM"], rows);
    let repaired = report.problems.iter().filter(|problem| problem.repaired).count();
    format!("{problems}\n{checked}: {}, {repaired} repaired", count(report.problems.len(), "problem"))
}
