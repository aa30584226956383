//! `cluster`: the two programs that the Kubernetes manifests run.

use std::net::IpAddr;
use std::process::ExitCode;

use clap::{Args, Subcommand};

use super::{Invocation, Verb};
use crate::cluster;
use crate::model::Result;

/// Run a part of a Kubernetes cluster
///
/// Both parts reach the API server as their pod's service account, or else through KUBECONFIG.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor cluster node --name node-1 --address 10.0.0.7 --placeholder-image torpor:0.1.0
  torpor cluster controller")]
pub struct Cluster {
    #[command(subcommand)]
    part: Part,
}

#[derive(Subcommand)]
enum Part {
    /// Run a node's orchestrator; SIGTERM hibernates its VMs until the next start
    Node {
        /// The node's name in Kubernetes
        #[arg(long)]
        name: String,
        /// The address at which other nodes reach this one's ports
        #[arg(long)]
        address: IpAddr,
        /// The image of the pods that stand for VMs, which must be able to run sleep
        #[arg(long, value_name = "IMAGE")]
        placeholder_image: String,
    },
    /// Find a node for each VM that has none
    Controller,
}

impl Verb for Cluster {
    const IS_LOCAL: bool = true;
    const IS_MULTI_THREADED: bool = true;
    const NEEDS_CONFIG: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        match self.part {
            Part::Node { name, address, placeholder_image } => {
                cluster::run_node(&call.settings, cluster::NodeOptions { name, address, placeholder_image })
                    .await?;
            }
            Part::Controller => cluster::run_controller().await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
