//! The verb that takes VMs over from the archive.

use std::process::ExitCode;

use clap::Args;

use super::progress::{self, Progress};
use super::{Invocation, Verb, inspect, output, table};
use crate::model::units::Size;
use crate::model::{AdoptRequest, ArchivedVm, Name, Result, VmRef, text};

/// List the archive, or take a VM over from it
///
/// The VM arrives hibernated, with its snapshots, image, settings and time to expiry. Its former host
/// can no longer wake it.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor adopt                 List what the archive holds
  torpor adopt coder           Take over a VM that was moved there
  torpor adopt coder --yes     Take over the copy of a VM whose host is lost")]
pub struct Adopt {
    /// The VM to take over; its id, if several have the name
    #[arg(value_name = "NAME")]
    vm: Option<VmRef>,
    /// A new name, for when its own is taken here
    #[arg(long = "as", value_name = "NEW", requires = "vm")]
    name: Option<Name>,
    /// Do not ask, even if its host may still be running it
    #[arg(long, short, requires = "vm")]
    yes: bool,
}

impl Verb for Adopt {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let listed = progress::during("reading the archive", client.archived()).await?;
        let Some(vm) = self.vm else { return call.list(&listed, "the archive holds no VM", describe) };
        let is_meant = |archived: &&ArchivedVm| {
            vm == VmRef::Id(archived.id.clone()) || vm == VmRef::Name(archived.full_name())
        };
        let meant: Vec<&ArchivedVm> = listed.iter().filter(is_meant).collect();
        let mut request = AdoptRequest { vm: vm.to_string(), name: self.name, force: self.yes };
        if let [only] = meant[..] {
            request.vm = only.id.to_string();
            if !(only.is_at_rest || only.is_here || self.yes) {
                let host = text::escape(&only.host);
                let age = output::age(only.captured_at);
                let details = format!(
                    "This copy is {age} old. If {host} still runs {vm}, its work since then stays there."
                );
                output::confirm(&details, &format!("adopt {vm}, which {host} may still be running"))?;
                request.force = true;
            }
        }
        let spinner = Progress::spinner(&format!("adopting {vm}"));
        let id = request.vm.parse()?;
        let adopted = spinner.following(call, &[id], client.adopt(&request)).await?;
        drop(spinner);
        adopted.warnings.iter().for_each(|warning| output::warn(warning));
        call.report(&adopted, |vm| {
            format!("adopted {}: {}, {}", vm.full_name(), vm.state, inspect::expiry(vm))
        })
    }
}

fn describe(vms: &[ArchivedVm]) -> String {
    let row = |vm: &ArchivedVm| {
        [
            vm.full_name().to_string(),
            vm.id.to_string(),
            if vm.is_here { "this one".into() } else { vm.host.clone() },
            if vm.is_at_rest { "at rest" } else { "a copy" }.into(),
            output::age(vm.captured_at),
            vm.snapshots.to_string(),
            Size(vm.stored_bytes).to_string(),
        ]
    };
    table::table(["NAME", "ID", "HOST", "THERE AS", "AGE", "SNAPSHOTS", "SIZE"], vms.iter().map(row))
}
