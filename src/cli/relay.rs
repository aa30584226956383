//! The verb `relay`, which is the far end of an `ssh://` context.

use std::process::ExitCode;

use clap::Args;

use super::{Invocation, Verb};
use crate::daemon;
use crate::host::{socket, terminal};
use crate::model::Result;

/// Join stdin and stdout to the orchestrator's socket; an ssh:// context runs this
#[derive(Args)]
#[command(after_help = "Examples:
  command=\"torpor relay\",restrict ssh-ed25519 ...    In authorized_keys, for a key that can do nothing else")]
pub struct Relay {
    /// Start an orchestrator if none runs
    #[arg(long)]
    start: bool,
}

impl Verb for Relay {
    const IS_LOCAL: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        if self.start {
            daemon::connect(&call.settings).await?;
        } else {
            super::orchestrator::running(&call.settings).await?;
        }
        terminal::join_to(socket::connect(&call.settings.socket()).await?).await;
        Ok(ExitCode::SUCCESS)
    }
}
