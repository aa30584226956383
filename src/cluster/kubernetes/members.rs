//! What each node tells the others of itself. It is kept in a Lease that has the node's name, and is written only
//! when it changes.

use std::net::SocketAddr;

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::client::{SYSTEM_NAMESPACE, call};
use super::mirror::Mirror;
use crate::model::{Fingerprint, Result};

/// The key of both the label and the annotation.
const MEMBER: &str = "torpor.dev/member";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub api: Endpoint,
    pub e2b: Option<Endpoint>,
    pub placeholder_image: String,
    /// A drain has emptied it, so nothing is missed while it does not answer.
    pub is_drained: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub fingerprint: Fingerprint,
}

pub struct Members {
    pub api: Api<Lease>,
    pub mirror: Mirror<String, Lease>,
}

impl Members {
    pub fn new(client: kube::Client) -> Self {
        Self { api: Api::namespaced(client, SYSTEM_NAMESPACE), mirror: Mirror::default() }
    }

    pub async fn follow(&self) {
        self.mirror
            .follow(self.api.clone(), watcher::Config::default().labels(MEMBER), Lease::name_any, drop)
            .await;
    }

    pub fn all(&self) -> Vec<Member> {
        self.mirror.all().iter().filter_map(|lease| member_of(lease)).collect()
    }

    pub fn get(&self, name: &str) -> Option<Member> {
        member_of(&*self.mirror.get(&name.into())?)
    }

    pub async fn publish(&self, member: &Member) -> Result<()> {
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": { "name": member.name, "labels": { MEMBER: "" }, "annotations": { MEMBER: serde_json::to_string(member)? } },
            "spec": { "holderIdentity": member.name },
        });
        call(self.api.patch(&member.name, &PatchParams::apply("torpor").force(), &Patch::Apply(lease)))
            .await
            .map(drop)
    }
}

fn member_of(lease: &Lease) -> Option<Member> {
    serde_json::from_str(lease.annotations().get(MEMBER)?).ok()
}
