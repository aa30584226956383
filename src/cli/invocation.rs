//! What every verb is given: the settings, a way to the fleet, and the ways to report a result.

use std::collections::HashSet;
use std::process::ExitCode;

use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;

use super::progress::Progress;
use super::{output, succeeded_if};
use crate::api::Client;
use crate::daemon;
use crate::gate::{self, Operation};
use crate::host::settings::Settings;
use crate::model::{Result, VmRef};

pub const VMS_AT_ONCE: usize = 8;

pub struct Invocation {
    pub settings: Settings,
    pub json: bool,
}

pub fn pass_on_warning(client: &Client) {
    client.on_warning(output::warn);
}

impl Invocation {
    /// Starts an orchestrator if none runs.
    pub async fn connect(&self) -> Result<Client> {
        daemon::connect(&self.settings).await.inspect(pass_on_warning)
    }

    /// Has the audit log record a verb that has changed the home's files without an orchestrator.
    pub fn audit(&self, verb: &str, arguments: Vec<String>) {
        let operation = Operation { verb: verb.into(), arguments, ..Operation::default() };
        if let Err(error) = gate::leave_for_audit(&self.settings.home, &operation) {
            output::warn(&format!("the audit log will not show this: {error}"));
        }
    }

    /// Prints `value` as JSON, or as `describe` words it for a terminal.
    pub fn report<T: Serialize>(&self, value: &T, describe: impl FnOnce(&T) -> String) -> Result<ExitCode> {
        if self.json {
            output::print_json(value)?;
        } else {
            output::print(describe(value))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Like `report`, but tells a person on stderr why a list is empty.
    pub fn list<T: Serialize>(
        &self,
        items: &[T],
        when_empty: &str,
        describe: impl FnOnce(&[T]) -> String,
    ) -> Result<ExitCode> {
        if items.is_empty() && !self.json {
            output::note(when_empty);
            return Ok(ExitCode::SUCCESS);
        }
        self.report(&items, |items| describe(items))
    }

    /// Does `work` for every VM, whichever fail, and reports the results in the order given.
    pub async fn for_each<T: Serialize>(
        &self,
        doing: &str,
        vms: &[VmRef],
        work: impl AsyncFn(&VmRef) -> Result<T>,
        describe: impl Fn(&T) -> String,
    ) -> Result<ExitCode> {
        let vms = without_repeats(vms);
        self.report_each(doing, &vms, a_few_at_once(&vms, &work), describe).await
    }

    /// Shows the progress of work that has one outcome for each VM, and then reports the results.
    pub async fn report_each<T: Serialize>(
        &self,
        doing: &str,
        vms: &[VmRef],
        outcomes: impl Stream<Item = Result<T>>,
        describe: impl Fn(&T) -> String,
    ) -> Result<ExitCode> {
        let progress = match vms {
            [vm] => Progress::spinner(&format!("{doing} {vm}")),
            _ => Progress::steps(doing, vms.len()),
        };
        let successes = outcomes.filter_map(async |outcome| {
            progress.advance();
            outcome.inspect_err(|error| progress.note(&error.report())).ok()
        });
        let done: Vec<T> = progress.following(self, vms, successes.collect()).await;
        drop(progress);
        self.report(&done, |done| done.iter().map(describe).collect::<Vec<_>>().join("\n"))?;
        Ok(succeeded_if(done.len() == vms.len()))
    }
}

pub fn without_repeats(vms: &[VmRef]) -> Vec<VmRef> {
    let mut seen = HashSet::new();
    vms.iter().filter(|vm| seen.insert(vm.to_string())).cloned().collect()
}

pub fn a_few_at_once<T>(
    vms: &[VmRef],
    work: &impl AsyncFn(&VmRef) -> Result<T>,
) -> impl Stream<Item = Result<T>> {
    stream::iter(vms).map(move |vm| work(vm)).buffered(VMS_AT_ONCE)
}
