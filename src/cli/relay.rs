//! The verb `relay`, which is the far end of an `ssh://` context.

use std::process::ExitCode;

use clap::Args;
use tokio::io::AsyncWriteExt;

use super::{Invocation, Verb};
use crate::daemon;
use crate::host::socket;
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
        let (mut from_socket, mut to_socket) = socket::connect(&call.settings.socket()).await?.into_split();
        tokio::spawn(async move {
            let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut to_socket).await;
            to_socket.shutdown().await
        });
        // Either side may hang up at any time, and the client reports that.
        let _ = tokio::io::copy(&mut from_socket, &mut tokio::io::stdout()).await;
        Ok(ExitCode::SUCCESS)
    }
}
