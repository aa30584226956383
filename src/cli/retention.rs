//! Verbs that decide how long a VM is kept: `rm`, `retain` and `recover`.

use std::process::ExitCode;

use clap::Args;
use futures_util::{StreamExt, stream};

use super::invocation::{VMS_AT_ONCE, a_few_at_once, without_repeats};
use super::{Invocation, Verb, inspect, output};
use crate::model::units::Limit;
use crate::model::{
    ErrorKind, MAX_PURGES_AT_ONCE, Name, RecoverRequest, RemoveRequest, Result, RetainRequest, Vm, VmRef,
};

/// Remove VMs; they can be recovered for a while
#[derive(Args)]
#[command(after_help = "Examples:
  torpor rm coder-1 coder-2
  torpor rm scratch --purge --yes")]
pub struct Rm {
    /// The VMs to remove
    #[arg(value_name = "NAME", required = true)]
    vms: Vec<VmRef>,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Delete their data at once, with no way back
    #[arg(long)]
    purge: bool,
}

impl Verb for Rm {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        if !self.yes {
            let names = self.vms.iter().map(VmRef::to_string).collect::<Vec<_>>().join(", ");
            let consequence = if self.purge {
                "Memory, disk and snapshots will be deleted, with no way back."
            } else {
                "A removed VM can be brought back for a while, with torpor recover."
            };
            output::confirm(consequence, &format!("remove {names}"))?;
        }
        let client = call.connect().await?;
        let request = RemoveRequest { purge: self.purge };
        let describe = |vm: &Vm| match (vm.full_name(), vm.deletes_at) {
            (name, Some(at)) if !self.purge => {
                format!("removed {name}; torpor recover {name} brings it back for {}", output::time_left(at))
            }
            (name, _) => format!("removed {name}"),
        };
        let remove = async |vm: &VmRef| client.remove(vm, &request).await;
        if !self.purge || self.vms.len() <= VMS_AT_ONCE {
            return call.for_each("removing", &self.vms, remove, describe).await;
        }
        let vms = without_repeats(&self.vms);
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
  torpor retain coder --renew")]
pub struct Retain {
    /// The VM to keep
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// Such as 90d, or forever
    duration: Option<Limit>,
    /// Check it and capture it afresh shortly before it would expire
    #[arg(long, conflicts_with = "no_renew")]
    renew: bool,
    /// Let it expire
    #[arg(long)]
    no_renew: bool,
}

impl Verb for Retain {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let renew = if self.renew || self.no_renew { Some(self.renew) } else { None };
        let client = call.connect().await?;
        let request = RetainRequest { retain: self.duration, renew };
        let vm = if request == RetainRequest::default() {
            client.vm(&self.vm).await?
        } else {
            client.retain(&self.vm, &request).await?
        };
        vm.warnings.iter().for_each(|warning| output::warn(warning));
        call.report(&vm, |vm| {
            format!("{}: retention {}; {}", vm.full_name(), inspect::retention(vm), inspect::expiry(vm))
        })
    }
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
