//! Verbs for a VM that failed a wake check: `recheck` and `unblock`.

use std::process::ExitCode;

use clap::Args;

use super::{Invocation, Verb, inspect};
use crate::model::{Error, Restore, Result, VmRef, text};

/// Run a VM's wake checks again
///
/// It fetches the credentials afresh and runs the wake hooks. If all pass, a blocked VM takes work again.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor recheck coder")]
pub struct Recheck {
    /// The VM to check; it is woken if it sleeps
    #[arg(value_name = "NAME")]
    vm: VmRef,
}

impl Verb for Recheck {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let wake = call.connect().await?.recheck(&self.vm).await?;
        let line = |check| text::escape(&inspect::check(check)).into_owned();
        call.report(&wake, |_| wake.checks.iter().map(line).collect::<Vec<_>>().join("\n"))?;
        refusal(&wake).map_or(Ok(ExitCode::SUCCESS), Err)
    }
}

/// Why a VM that woke takes no work, if so.
pub fn refusal(wake: &Restore) -> Option<Error> {
    Some(Error::blocked(&wake.full_name(), wake.blocked.as_ref()?))
}

/// Let a VM take work although it failed a wake check
///
/// This holds until its next wake.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor unblock coder")]
pub struct Unblock {
    /// The blocked VM
    #[arg(value_name = "NAME")]
    vm: VmRef,
}

impl Verb for Unblock {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let vm = call.connect().await?.unblock(&self.vm).await?;
        call.report(&vm, |vm| format!("{} takes work", vm.full_name()))
    }
}
