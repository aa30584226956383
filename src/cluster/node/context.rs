//! What all of a node's tasks share.

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node as KubernetesNode;
use kube::Api;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::cluster::kubernetes::members::Members;
use crate::cluster::kubernetes::microvm::{MicroVm, Trouble};
use crate::cluster::kubernetes::{Mirror, Resources, WorkQueue};
use crate::cluster::service::Service;
use crate::fleet::{Fleet, Handover};
use crate::gate::Operation;
use crate::model::{FullName, Vm, VmId};

/// A VM's id and its namespace. With the id alone, a MicroVM could lay claim to a VM of another namespace.
pub type Key = (VmId, String);

pub fn key_of_resource(resource: &MicroVm) -> Key {
    (resource.vm_id(), resource.namespace_name().into())
}

pub fn key_of_vm(vm: &Vm) -> Key {
    (vm.id.clone(), vm.namespace.to_string())
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DrainState {
    /// The API server has not been heard from yet.
    Unknown,
    Serving,
    Draining,
    Drained,
}

pub struct Node {
    pub service: Service,
    pub resources: Resources,
    pub members: Members,
    pub nodes: Api<KubernetesNode>,
    /// The MicroVMs that are assigned to this node.
    pub assigned: Mirror<Key, MicroVm>,
    pub queue: WorkQueue<Key>,
    pub drain: watch::Sender<DrainState>,
    /// Whether Kubernetes takes this node to be ready.
    pub is_ready: watch::Sender<bool>,
    /// Why each VM that holds up a drain has not moved.
    pub obstacles: Mutex<HashMap<VmId, Trouble>>,
}

impl Node {
    pub fn new(client: kube::Client, service: Service) -> Self {
        Self {
            resources: service.resources.clone(),
            service,
            members: Members::new(client.clone()),
            nodes: Api::all(client),
            assigned: Mirror::default(),
            queue: WorkQueue::default(),
            drain: watch::Sender::new(DrainState::Unknown),
            is_ready: watch::Sender::new(false),
            obstacles: Mutex::default(),
        }
    }

    pub fn name(&self) -> &str {
        &self.service.peers.own.member.name
    }

    pub fn fleet(&self) -> &Arc<Fleet> {
        &self.service.services.fleet
    }

    pub fn handover(&self) -> &Handover {
        &self.service.answerer.handover
    }

    pub fn drain_state(&self) -> DrainState {
        *self.drain.borrow()
    }

    /// Records a verb that is about to be carried out because of a MicroVM or a drain.
    pub fn audit(&self, verb: &str, id: &VmId, name: Option<FullName>) {
        let operation =
            Operation { verb: verb.into(), vm: name, vm_id: Some(id.clone()), ..Operation::default() };
        self.service.services.gate.audit_operation(&operation, None, "Kubernetes");
    }
}
