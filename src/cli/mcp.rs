//! The verb `mcp`.

use std::process::ExitCode;

use clap::Args;

use super::{Invocation, Verb};
use crate::model::Result;
use crate::{api, daemon};

/// Offer VMs to an AI agent as MCP tools, on stdin and stdout
///
/// It has the rights of the token in TORPOR_TOKEN. Without one it has the agent role alone, whoever runs it.
#[derive(Args)]
#[command(after_help = r#"Examples:
  torpor mcp
  TORPOR_TOKEN=$(torpor token create bot --role agent --namespace dev) torpor mcp"#)]
pub struct Mcp {}

impl Verb for Mcp {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let settings = call.settings.clone();
        let connect: api::mcp::Connect = Box::new(move || {
            let settings = settings.clone();
            Box::pin(async move { daemon::connect(&settings).await })
        });
        api::mcp::serve(connect).await.map(|()| ExitCode::SUCCESS)
    }
}
