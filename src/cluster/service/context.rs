//! What all of the Service's routes share.

use std::sync::Arc;

use super::answerer::Answerer;
use super::locate::Locator;
use super::peers::Peers;
use crate::api::server::Services;
use crate::cluster::kubernetes::members::Member;
use crate::cluster::kubernetes::placeholders::Placeholders;
use crate::cluster::kubernetes::{Resources, Scheduler};
use crate::model::Result;

#[derive(Clone)]
pub struct Service {
    pub services: Services,
    pub peers: Arc<Peers>,
    pub answerer: Arc<Answerer>,
    pub locator: Arc<Locator>,
    pub resources: Resources,
    pub scheduler: Arc<Scheduler>,
}

impl Service {
    /// `peer_key` is the secret by which nodes know each other.
    pub fn new(services: Services, client: kube::Client, own: Member, peer_key: String) -> Result<Self> {
        let resources = Resources::new(client.clone(), &own.name);
        let peers = Arc::new(Peers::new(own, peer_key)?);
        let answerer = Arc::new(Answerer::new(services.clone()));
        Ok(Self {
            locator: Arc::new(Locator::new(peers.clone(), answerer.clone())),
            scheduler: Arc::new(Scheduler { placeholders: Arc::new(Placeholders::new(client)) }),
            services,
            peers,
            answerer,
            resources,
        })
    }
}
