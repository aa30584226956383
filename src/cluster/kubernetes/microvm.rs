//! The custom resource `MicroVM`. Its schema is `assets/kubernetes/microvm.yaml`.
//!
//! One object that cannot be read would stop a whole watch, so these types take all that the schema does.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::host;
use crate::model::units::{GIB, MIB, Size};
use crate::model::{FullName, Result, Timestamp, Vm, VmId, text};

/// Holds a MicroVM's deletion until its VM has been removed.
pub const FINALIZER: &str = "torpor.dev/vm";
/// The id of the VM, on MicroVMs and on placeholder pods.
pub const ID_LABEL: &str = "torpor.dev/id";
/// Marks a MicroVM that was made for a VM which existed already. Its value is the MicroVM's own name, so that a
/// copy under another name describes a new VM.
const REGISTERED_ANNOTATION: &str = "torpor.dev/registered-as";
const LONGEST_MESSAGE: usize = 900;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MicroVm {
    api_version: String,
    kind: String,
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

impl k8s_openapi::Resource for MicroVm {
    const API_VERSION: &str = "torpor.dev/v1alpha1";
    const GROUP: &str = "torpor.dev";
    const KIND: &str = "MicroVM";
    const VERSION: &str = "v1alpha1";
    const URL_PATH_SEGMENT: &str = "microvms";
    type Scope = k8s_openapi::NamespaceResourceScope;
}

impl k8s_openapi::Metadata for MicroVm {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// The API server drops the fields that are null, and fills in their defaults.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub image: Option<String>,
    pub memory: Option<String>,
    pub cpus: Option<u8>,
    pub disk: Option<String>,
    pub run: Option<String>,
    pub idle: Option<String>,
    pub retain: Option<String>,
    pub checkpoint_every: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub egress: Vec<String>,
    pub operating_mode: OperatingMode,
    pub failover: bool,
    pub pod_template: Option<PodTemplate>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum OperatingMode {
    #[default]
    Running,
    Suspended,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodTemplate {
    pub spec: Constraints,
}

/// Where a VM may run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Constraints {
    pub node_selector: Option<BTreeMap<String, String>>,
    /// The schema lets anything into this, so it is read only when a pod is made from it.
    pub affinity: Option<serde_json::Value>,
    pub tolerations: Option<Vec<Toleration>>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub id: Option<String>,
    /// The VM's name, which a rename sets apart from the resource's.
    pub name: Option<String>,
    pub state: Option<String>,
    /// That of a condition which is false.
    pub message: Option<String>,
    /// The node that had the VM last.
    pub node: Option<String>,
    /// That node's name in the archive. It is cleared when the VM is sent elsewhere.
    pub home: Option<String>,
    /// The one node that watches this resource. Without it, the controller does.
    pub assigned_node: Option<String>,
    pub tier: Option<String>,
    pub expires_at: Option<Timestamp>,
    pub last_safe_at: Option<Timestamp>,
    pub memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub wakes_on_arrival: bool,
    /// The VM is held because of its `operatingMode`, and not by an approver.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub suspended: bool,
    /// The rules that the VM has because of its spec, and loses with it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub egress: Vec<String>,
    /// The nodes that could not take it, and why.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub refusals: BTreeMap<String, String>,
    pub last_failover: Option<Failover>,
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Failover {
    pub from: String,
    pub at: Timestamp,
    pub copy_taken_at: Timestamp,
    pub copy_age_seconds: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub observed_generation: Option<i64>,
    pub last_transition_time: Timestamp,
}

/// The states that a MicroVM has beside those of a VM.
pub const PENDING: &str = "pending";
pub const MOVING: &str = "moving";
pub const LOST: &str = "lost";

pub const READY: &str = "Ready";
pub const SYNCED: &str = "Synced";
pub const MOVABLE: &str = "Movable";

/// Why a condition is false.
#[derive(Debug, Clone, PartialEq)]
pub struct Trouble {
    pub reason: &'static str,
    pub message: String,
}

impl Trouble {
    pub fn new(reason: &'static str, message: impl ToString) -> Self {
        Self {
            reason,
            message: text::shorten(&text::escape(&message.to_string()), LONGEST_MESSAGE).into_owned(),
        }
    }
}

impl Status {
    pub fn has_state(&self, state: &str) -> bool {
        self.state.as_deref() == Some(state)
    }

    /// The condition is true unless there is `trouble`.
    pub fn set_condition(&mut self, kind: &str, trouble: Option<Trouble>) {
        let (status, reason, message) = match trouble {
            Some(Trouble { reason, message }) => ("False", reason, message),
            None => ("True", kind, String::new()),
        };
        let index =
            self.conditions.iter().position(|condition| condition.kind == kind).unwrap_or_else(|| {
                self.conditions.push(Condition { kind: kind.into(), ..Condition::default() });
                self.conditions.len() - 1
            });
        let condition = &mut self.conditions[index];
        if condition.status != status {
            condition.last_transition_time = host::now();
        }
        condition.status = status.into();
        condition.reason = reason.into();
        condition.message = message;
    }

    pub fn set_unready(&mut self, state: &str, trouble: Trouble) {
        self.state = Some(state.into());
        self.set_condition(READY, Some(trouble));
    }

    pub fn remove_condition(&mut self, kind: &str) {
        self.conditions.retain(|condition| condition.kind != kind);
    }

    /// Has another node take the VM or, without one, has the controller find one.
    pub fn assign_to(&mut self, node: Option<&str>) {
        self.assigned_node = node.map(String::from);
        self.home = None;
    }
}

fn quantity(bytes: u64) -> String {
    if bytes.is_multiple_of(GIB) { format!("{}Gi", bytes / GIB) } else { format!("{}Mi", bytes / MIB) }
}

impl MicroVm {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            api_version: <Self as k8s_openapi::Resource>::API_VERSION.into(),
            kind: <Self as k8s_openapi::Resource>::KIND.into(),
            metadata: ObjectMeta {
                namespace: Some(namespace.into()),
                name: Some(name.into()),
                ..ObjectMeta::default()
            },
            spec: Spec::default(),
            status: Status::default(),
        }
    }

    /// Describes a VM that exists already. What its spec leaves out stays with Torpor's own verbs.
    pub fn registering(vm: &Vm, name: &str) -> Self {
        let mut resource = Self::new(vm.namespace.as_str(), name);
        resource.labels_mut().insert(ID_LABEL.into(), vm.id.to_string());
        resource.annotations_mut().insert(REGISTERED_ANNOTATION.into(), name.into());
        resource.finalizers_mut().push(FINALIZER.into());
        resource.spec = Spec {
            image: Some(vm.image.to_string()),
            memory: Some(quantity(vm.memory_limit_bytes)),
            cpus: Some(vm.cpus),
            disk: Some(quantity(vm.disk_bytes)),
            failover: vm.failover,
            ..Spec::default()
        };
        resource
    }

    /// The id of the VM that this was made for. Absent if the VM is made from this.
    pub fn registered_id(&self) -> Option<VmId> {
        if self.annotations().get(REGISTERED_ANNOTATION) != self.metadata.name.as_ref() {
            return None;
        }
        VmId::parse(self.labels().get(ID_LABEL)?)
    }

    /// The id of a VM that is made from this. It comes from the uid, so no crash makes two and no user chooses it.
    pub fn own_id(&self) -> VmId {
        let mut bytes = [0; 8];
        bytes.copy_from_slice(&blake3::hash(self.uid().unwrap_or_default().as_bytes()).as_bytes()[..8]);
        VmId::from_random(bytes)
    }

    pub fn vm_id(&self) -> VmId {
        let known = self.status.id.as_deref().and_then(VmId::parse).or_else(|| self.registered_id());
        known.unwrap_or_else(|| self.own_id())
    }

    pub fn namespace_name(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    /// The name that a VM made from it gets.
    pub fn full_name(&self) -> Result<FullName> {
        Ok(FullName { namespace: self.namespace_name().parse()?, name: self.name_any().parse()? })
    }

    pub fn is_being_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// A reboot may have changed the VM's size since its spec was written.
    pub fn memory_bytes(&self) -> Result<u64> {
        match self.status.memory_bytes {
            Some(bytes) => Ok(bytes),
            None => Ok(self.spec.memory.as_deref().unwrap_or_default().parse::<Size>()?.0),
        }
    }

    pub fn constraints(&self) -> Constraints {
        self.spec.pod_template.clone().unwrap_or_default().spec
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_a_registered_resource_describes_a_new_vm() {
        let id = VmId::from_random([7; 8]);
        let mut resource = MicroVm::new("default", "a");
        resource.metadata.uid = Some("first".into());
        resource.labels_mut().insert(ID_LABEL.into(), id.to_string());
        assert_ne!(resource.vm_id(), id);
        resource.annotations_mut().insert(REGISTERED_ANNOTATION.into(), "a".into());
        assert_eq!(resource.vm_id(), id);
        resource.metadata.name = Some("b".into());
        assert_ne!(resource.vm_id(), id);
    }

    #[test]
    fn a_condition_that_is_set_again_changes_nothing() {
        let mut status = Status::default();
        status.set_condition(READY, Some(Trouble::new("Failed", "its VMM \x1b[31m died")));
        status.conditions[0].last_transition_time = Timestamp::from_millis(1000);
        let before = status.clone();
        status.set_condition(READY, Some(Trouble::new("Failed", "its VMM \x1b[31m died")));
        assert_eq!(status, before);
        assert!(!status.conditions[0].message.contains('\x1b'));
        status.set_condition(READY, None);
        assert_ne!(status.conditions[0].last_transition_time, before.conditions[0].last_transition_time);
    }
}
