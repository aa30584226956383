//! Verbs that decide how long a VM is kept: `rm`, `retain`, `retention` and `recover`.

use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use futures_util::{StreamExt, stream};
use serde::Serialize;

use super::invocation::{VMS_AT_ONCE, a_few_at_once, without_repeats};
use super::output::{self, or_absent};
use super::table::table;
use super::targets::{Bulk, vms_passing};
use super::{Invocation, Verb, inspect};
use crate::model::retention::Prospect;
use crate::model::units::Limit;
use crate::model::vm_filter::VmFilter;
use crate::model::*;

/// Remove VMs; they can be recovered for a while
#[derive(Args)]
#[command(after_help = "Examples:
  torpor rm coder-1 coder-2
  torpor rm scratch --purge --yes")]
pub struct Rm {
    /// The VMs to remove
    #[arg(value_name = "NAME", required_unless_present = "filter", conflicts_with = "filter")]
    vms: Vec<VmRef>,
    #[command(flatten)]
    bulk: Bulk,

    /// Delete their data at once, with no way back
    #[arg(long)]
    purge: bool,
}

impl Verb for Rm {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let consequence = if self.purge {
            "Memory, disk and snapshots will be deleted, with no way back."
        } else {
            "A removed VM can be brought back for a while, with torpor recover."
        };
        if !self.bulk.yes && self.bulk.filter.is_none() {
            let names = self.vms.iter().map(VmRef::to_string).collect::<Vec<_>>().join(", ");
            output::confirm(consequence, &format!("remove {names}"))?;
        }
        let client = call.connect().await?;
        let Some(vms) = self.bulk.targets(call, &client, &self.vms, "remove", consequence).await? else {
            return Ok(ExitCode::SUCCESS);
        };
        let request = RemoveRequest { purge: self.purge };
        let describe = |vm: &Vm| match (vm.full_name(), vm.deletes_at) {
            (name, Some(at)) if !self.purge => {
                format!("removed {name}; torpor recover {name} brings it back for {}", output::time_left(at))
            }
            (name, _) => format!("removed {name}"),
        };
        let remove = async |vm: &VmRef| client.remove(vm, &request).await;
        if !self.purge || vms.len() <= VMS_AT_ONCE {
            return call.for_each("removing", &vms, remove, describe).await;
        }
        let vms = without_repeats(&vms);
        let batches = stream::iter(vms.chunks(MAX_PURGES_AT_ONCE)).then(async |batch| {
            match client.purge(batch).await {
                Ok(outcomes) => outcomes,
                // An operator of only some namespaces may not use that route, and an older orchestrator lacks it.
                Err(error) if matches!(error.kind, ErrorKind::Forbidden | ErrorKind::NotFound) => {
                    a_few_at_once(batch, &remove).collect().await
                }
                Err(error) => {
                    batch.iter().map(|vm| Err(error.clone().context(format!("cannot remove {vm}")))).collect()
                }
            }
        });
        call.report_each("removing", &vms, batches.flat_map(stream::iter), describe).await
    }
}

/// Set or show how long a VM may sleep before it expires
#[derive(Args)]
#[command(after_help = "Examples:
  torpor retain coder 90d
  torpor retain coder forever
  torpor retain coder --renew
  torpor retain --filter 'expires<12h' 30d")]
pub struct Retain {
    /// The VM to keep; leave it out with --filter
    #[arg(value_name = "NAME", required_unless_present = "filter")]
    vm: Option<VmRef>,
    /// Such as 90d, or forever
    duration: Option<Limit>,
    /// Check it and capture it afresh shortly before it would expire
    #[arg(long, conflicts_with = "no_renew")]
    renew: bool,
    /// Let it expire
    #[arg(long)]
    no_renew: bool,
    #[command(flatten)]
    bulk: Bulk,
}

impl Verb for Retain {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let renew = if self.renew || self.no_renew { Some(self.renew) } else { None };
        let describe = |vm: &Vm| {
            vm.warnings.iter().for_each(|warning| output::warn(warning));
            format!("{}: retention {}; {}", vm.full_name(), inspect::retention(vm), inspect::expiry(vm))
        };
        let mut request = RetainRequest { retain: self.duration, renew };
        if let (Some(vm), None) = (&self.vm, &self.bulk.filter) {
            let client = call.connect().await?;
            let vm = if request == RetainRequest::default() {
                client.vm(vm).await?
            } else {
                client.retain(vm, &request).await?
            };
            if call.json {
                vm.warnings.iter().for_each(|warning| output::warn(warning));
            }
            return call.report(&vm, describe);
        }
        // With a filter, the first word is the duration.
        if let Some(word) = &self.vm {
            if request.retain.is_some() {
                return Err(Error::invalid("a VM is named beside --filter").hint("one or the other"));
            }
            request.retain = Some(word.to_string().parse()?);
        }
        if request == RetainRequest::default() {
            return Err(Error::invalid("no retention is given")
                .hint("torpor retention --filter TERMS, which only shows it"));
        }
        let client = call.connect().await?;
        let Some(vms) = self.bulk.targets(call, &client, &[], "change the retention of", "").await? else {
            return Ok(ExitCode::SUCCESS);
        };
        call.for_each("changing", &vms, async |vm| client.retain(vm, &request).await, describe).await
    }
}

/// Show what expires when, against how long each VM usually stays away
#[derive(Args)]
#[command(after_help = "Examples:
  torpor retention --filter 'expires<7d'")]
pub struct Retention {
    /// Only the VMs that pass this filter
    #[arg(long, value_name = "TERMS", allow_hyphen_values = true)]
    filter: Option<VmFilter>,
}

/// A VM whose time runs out, as `retention` lists it.
#[derive(Serialize)]
struct Countdown {
    id: VmId,
    name: Name,
    namespace: Name,
    state: VmState,
    retain: Limit,
    slept_at: Option<Timestamp>,
    expires_at: Option<Timestamp>,
    deletes_at: Option<Timestamp>,
    usual_absence_seconds: Option<u64>,
    longest_absence_seconds: Option<u64>,
    prospect: Option<Prospect>,
}

impl Verb for Retention {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let mut vms = vms_passing(&client, &self.filter.unwrap_or_default()).await?;
        vms.retain(|vm| vm.runs_out_at().is_some());
        let now = crate::host::now();
        vms.sort_by(|a, b| a.runs_out_at().cmp(&b.runs_out_at()).then_with(|| vm_filter::by_name(a, b)));
        let countdowns = vms.into_iter().map(|vm| Countdown {
            prospect: Prospect::of(&vm, now),
            id: vm.id,
            name: vm.name,
            namespace: vm.namespace,
            state: vm.state,
            retain: vm.retain,
            slept_at: vm.slept_at,
            expires_at: vm.expires_at,
            deletes_at: vm.deletes_at,
            usual_absence_seconds: vm.usual_absence_seconds,
            longest_absence_seconds: vm.longest_absence_seconds,
        });
        call.list(&Vec::from_iter(countdowns), "No such VM is counting down.", |countdowns| {
            let header = ["NAME", "EXPIRES IN", "RETENTION", "ASLEEP", "USUALLY AWAY", "LONGEST", "PROSPECT"];
            table(header, countdowns.iter().map(countdown_row))
        })
    }
}

fn countdown_row(vm: &Countdown) -> [String; 7] {
    let length = |seconds: Option<u64>| or_absent(seconds.map(Duration::from_secs).map(units::countdown));
    let deletion = vm.deletes_at.map(|at| format!("deleted in {}", output::time_left(at)));
    [
        FullName { namespace: vm.namespace.clone(), name: vm.name.clone() }.to_string(),
        or_absent(deletion.or(vm.expires_at.map(output::time_left))),
        vm.retain.to_string(),
        or_absent(vm.slept_at.map(output::age)),
        length(vm.usual_absence_seconds),
        length(vm.longest_absence_seconds),
        vm.prospect.map_or(vm.state.as_str(), Prospect::as_str).into(),
    ]
}

/// Bring back an expired or removed VM, hibernated
#[derive(Args)]
#[command(after_help = "Examples:
  torpor ls --removed
  torpor recover coder --as coder-old")]
pub struct Recover {
    /// The VM to recover; its id, if several had the name
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// A new name, for when the old one has been taken
    #[arg(long = "as", value_name = "NEW")]
    name: Option<Name>,
}

impl Verb for Recover {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let vm = call.connect().await?.recover(&self.vm, &RecoverRequest { name: self.name }).await?;
        call.report(&vm, |vm| format!("recovered {}: {}", vm.full_name(), vm.state))
    }
}
