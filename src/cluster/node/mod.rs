//! One node: an orchestrator, and the tasks that keep it and the API server in step.
//!
//! None of them stands between a request and its VM, so VMs sleep and wake while the API server is down.

mod arrival;
mod context;
mod drain;
mod identity;
mod pods;
mod reconcile;
mod registration;
mod spec;

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use self::context::Node;
use self::identity::Identity;
use super::kubernetes;
use super::kubernetes::members::{Endpoint, Member};
use super::service::Service;
use crate::api::Front;
use crate::api::server::Services;
use crate::daemon::{self, Membership};
use crate::host::settings::Settings;
use crate::host::{facts, files};
use crate::model::units::MIB;
use crate::model::{Error, Listening, Result};

/// In the home. It lets a node that starts while the API server is down find the others.
const MEMBERS_FILE: &str = "cluster-members.json";
const PUBLISH_EVERY: Duration = Duration::from_secs(2);
const LAST_MIRROR_PATIENCE: Duration = Duration::from_secs(120);

pub struct NodeOptions {
    pub name: String,
    pub address: IpAddr,
    pub placeholder_image: String,
}

struct NodeMembership {
    options: NodeOptions,
    client: kube::Client,
    identity: Arc<Identity>,
    node: OnceLock<Arc<Node>>,
}

/// Runs until it is stopped or signalled.
pub async fn run(settings: &Settings, options: NodeOptions) -> Result<()> {
    facts::set_node_name(&options.name);
    let client = kubernetes::connect().await?;
    let identity = Arc::new(Identity::new(client.clone()));
    let membership = NodeMembership { options, client, identity, node: OnceLock::new() };
    daemon::serve(settings, false, Some(Arc::new(membership))).await
}

impl NodeMembership {
    fn describe(&self, services: &Services) -> Result<Member> {
        let addresses = services.ports.describe(&services.fleet.settings());
        let endpoint = |port: Listening| Endpoint {
            address: SocketAddr::new(self.options.address, port.address.port()),
            fingerprint: port.fingerprint,
        };
        Ok(Member {
            name: self.options.name.clone(),
            api: endpoint(addresses.api.ok_or_else(no_port)?),
            e2b: addresses.e2b.map(endpoint),
            placeholder_image: self.options.placeholder_image.clone(),
            is_drained: false,
        })
    }
}

fn no_port() -> Error {
    Error::failed("a node needs a port for the others to reach it").hint("set access.listen")
}

#[async_trait::async_trait]
impl Membership for NodeMembership {
    async fn prepare(&self, settings: &Settings) -> Result<()> {
        settings.config.access.listen.ok_or_else(no_port)?;
        self.identity.install(settings).await
    }

    fn join(&self, services: &Services) -> Result<Arc<dyn Front>> {
        let settings = services.fleet.settings();
        let own = self.describe(services)?;
        let service =
            Service::new(services.clone(), self.client.clone(), own.clone(), identity::peer_key(&settings)?)?;
        let saved = files::read_limited(&settings.home.join(MEMBERS_FILE), 16 * MIB).ok();
        service.peers.replace(saved.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default());
        services.access.tokens.share_through(self.identity.clone());
        let node = Arc::new(Node::new(self.client.clone(), service.clone()));
        self.node.get_or_init(|| node.clone());

        let identity = self.identity.clone();
        tokio::spawn(services.closing.clone().run_until_cancelled_owned(async move {
            // While the catalog is behind the store, a VM that it lacks must not be taken for gone.
            let keep_in_step = async {
                if node.fleet().store.health().is_ok() {
                    tokio::join!(reconcile::run(&node), pods::run(&node), drain::run(&node));
                }
            };
            tokio::join!(
                keep_in_step,
                identity.follow_tokens(&node.service.services.access),
                node.members.follow(),
                follow_members(&node),
                publish_forever(&node, own),
                node.service.peers.probe_forever(),
            );
        }));
        Ok(Arc::new(service))
    }

    /// The node may be about to be switched off, and a failover then loses nothing.
    async fn leave(&self) {
        let Some(node) = self.node.get() else { return };
        match tokio::time::timeout(LAST_MIRROR_PATIENCE, node.handover().mirror_all()).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!("the archive lacks the latest snapshots: {error}"),
            Err(_) => tracing::warn!("the archive lacks the latest snapshots: it took too long"),
        }
    }
}

async fn follow_members(node: &Node) {
    let mut changes = node.members.mirror.changes();
    while changes.changed().await.is_ok() {
        let members = node.members.all();
        let file = node.fleet().settings().home.join(MEMBERS_FILE);
        let saved = serde_json::to_vec(&members).map_err(Error::from);
        if let Err(error) =
            saved.and_then(|json| tokio::task::block_in_place(|| files::write_atomically(&file, &json)))
        {
            tracing::warn!("{error}");
        }
        node.service.peers.replace(members);
    }
}

async fn publish_forever(node: &Node, mut own: Member) {
    node.members.mirror.filled().await;
    let mut has_failed = false;
    loop {
        own.is_drained = node.drain_state() == context::DrainState::Drained;
        if node.members.get(&own.name).as_ref() != Some(&own) {
            let published = node.members.publish(&own).await;
            if let (Err(error), false) = (&published, has_failed) {
                tracing::warn!("cannot tell the other nodes of this one, and will try again: {error}");
            }
            has_failed = published.is_err();
        }
        tokio::time::sleep(PUBLISH_EVERY).await;
    }
}
