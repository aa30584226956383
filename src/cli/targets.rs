//! The VMs that a bulk verb acts on: those that are named, or those that pass `--filter`.

use std::collections::HashSet;

use clap::Args;

use super::{Invocation, inspect, output};
use crate::api::Client;
use crate::host;
use crate::model::vm_filter::{self, Subject, VmFilter};
use crate::model::{ActionFilter, ActionState, Error, Result, Vm, VmId, VmRef};

#[derive(Args)]
pub struct Bulk {
    /// Act on every VM that passes this filter, such as 'expires<12h label:team=search'; they are listed first
    #[arg(long, value_name = "TERMS", allow_hyphen_values = true)]
    pub filter: Option<VmFilter>,
    /// Only list the VMs that pass the filter
    #[arg(long, requires = "filter")]
    dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
}

impl Bulk {
    /// The VMs to `verb`. With a filter they are the ids of those that were listed, so none joins unseen.
    /// `consequence` is said before the question.
    /// After a dry run there are none, and the verb has nothing more to report.
    pub async fn targets(
        &self,
        call: &Invocation,
        client: &Client,
        named: &[VmRef],
        verb: &str,
        consequence: &str,
    ) -> Result<Option<Vec<VmRef>>> {
        let Some(filter) = &self.filter else { return Ok(Some(named.to_vec())) };
        // An unset shell variable must not stand for every VM.
        if filter.parsed.is_empty() {
            return Err(Error::invalid("the filter is empty")
                .safe("nothing was changed")
                .hint("'age>0s' for every VM"));
        }
        let mut vms = vms_passing(client, filter).await?;
        vms.sort_by(vm_filter::by_name);
        if self.dry_run {
            call.list(&vms, "No VM matches.", inspect::vm_table)?;
            return Ok(None);
        }
        if vms.is_empty() {
            output::note("No VM matches, so nothing was changed.");
            return Ok(Some(Vec::new()));
        }
        output::note(inspect::vm_table(&vms));
        let what = format!("{verb} {}", output::count(vms.len(), "VM"));
        if !self.yes {
            output::confirm(consequence, &what)?;
        }
        Ok(Some(vms.into_iter().map(|vm| vm.id.into()).collect()))
    }
}

pub async fn vms_passing(client: &Client, filter: &VmFilter) -> Result<Vec<Vm>> {
    let mut vms = client.vms(vm_filter::asks_for_removed(&filter.parsed)).await?;
    let waiting = waiting_vms(client).await?;
    let now = host::now();
    vms.retain(|vm| Subject { vm, is_waiting: waiting.contains(&vm.id), now }.passes(&filter.parsed));
    Ok(vms)
}

/// The VMs with an action that waits for approval.
pub async fn waiting_vms(client: &Client) -> Result<HashSet<VmId>> {
    let pending = ActionFilter { state: Some(ActionState::Pending), brief: true, ..ActionFilter::default() };
    Ok(client.actions(&pending).await?.into_iter().map(|action| action.vm_id).collect())
}
