//! Pods that only sleep. They stand for VMs before kube-scheduler and `kubectl drain`.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Namespace, Pod, PodSpec, Toleration};
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Resource, ResourceExt};
use serde_json::json;
use tokio::sync::OnceCell;

use super::client::{call, unless_gone};
use super::microvm::ID_LABEL;
use crate::host;
use crate::model::{Result, Timestamp, VmId, word_enum};

const NAMESPACE: &str = "torpor-placeholders";
const ROLE_LABEL: &str = "torpor.dev/role";
/// A placeholder that nobody has used for this long was left by a crash.
pub const LONGEST_PLACEMENT: Duration = Duration::from_secs(180);

word_enum! {
    Role {
        /// It requests the memory of a VM that runs, or is about to.
        Memory = "memory",
        /// Its eviction tells a node that it is being drained.
        Sentinel = "sentinel",
        /// It cannot be evicted, and so holds a drain.
        Guard = "guard",
    }
}

pub struct Placeholder<'a> {
    pub name: String,
    pub role: Role,
    pub vm: Option<&'a VmId>,
    pub memory_bytes: u64,
    pub image: &'a str,
    /// Only what decides its node.
    pub placement: PodSpec,
}

pub struct Placeholders {
    pub api: Api<Pod>,
    namespaces: Api<Namespace>,
    namespace: OnceCell<Namespace>,
}

/// The placement of a pod that must be on this node, whatever its taints.
pub fn on_node(node: &str) -> PodSpec {
    let everything = Toleration { operator: Some("Exists".into()), ..Toleration::default() };
    PodSpec { node_name: Some(node.into()), tolerations: Some(vec![everything]), ..PodSpec::default() }
}

pub fn role_of(pod: &Pod) -> Option<Role> {
    pod.labels().get(ROLE_LABEL)?.parse().ok()
}

pub fn vm_of(pod: &Pod) -> Option<VmId> {
    VmId::parse(pod.labels().get(ID_LABEL)?)
}

/// Such a pod requests nothing any more, as when a kubelet had no room for it.
pub fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Failed" | "Succeeded"))
}

pub fn age_of(object: &impl Resource) -> Duration {
    let created = object.meta().creation_timestamp.as_ref().map_or(0, |at| at.0.as_millisecond());
    host::now().since(Timestamp::from_millis(created.try_into().unwrap_or_default()))
}

impl Placeholders {
    pub fn new(client: kube::Client) -> Self {
        Self {
            api: Api::namespaced(client.clone(), NAMESPACE),
            namespaces: Api::all(client),
            namespace: OnceCell::new(),
        }
    }

    pub async fn create(&self, placeholder: Placeholder<'_>) -> Result<Pod> {
        let Placeholder { name, role, vm, memory_bytes, image, placement } = placeholder;
        let container = json!({
            "name": "sleep",
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "args": ["sleep", "infinity"],
            "resources": { "requests": { "memory": memory_bytes.to_string() } },
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": 65534,
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": { "drop": ["ALL"] },
                "seccompProfile": { "type": "RuntimeDefault" },
            },
        });
        let spec = PodSpec {
            containers: vec![serde_json::from_value(container)?],
            automount_service_account_token: Some(false),
            enable_service_links: Some(false),
            termination_grace_period_seconds: Some(0),
            ..placement
        };
        let mut pod = Pod { spec: Some(spec), ..Pod::default() };
        pod.metadata.name = Some(name);
        pod.labels_mut().insert(ROLE_LABEL.into(), role.to_string());
        pod.labels_mut().extend(vm.map(|id| (ID_LABEL.into(), id.to_string())));
        // Without an owner that controls it, kubectl drain would ask for --force.
        let namespace = self.namespace.get_or_try_init(|| call(self.namespaces.get(NAMESPACE))).await?;
        pod.owner_references_mut().extend(namespace.controller_owner_ref(&()));
        pod.owner_references_mut().iter_mut().for_each(|owner| owner.block_owner_deletion = None);
        call(self.api.create(&PostParams::default(), &pod)).await
    }

    /// Gives back the memory that was set aside on a node for a VM that does not come.
    pub async fn delete_those_of(&self, vm: &VmId, node: &str) -> Result<()> {
        let params = ListParams::default()
            .labels(&format!("{ID_LABEL}={vm}"))
            .fields(&format!("spec.nodeName={node}"));
        for pod in call(self.api.list(&params)).await? {
            self.delete(&pod).await?;
        }
        Ok(())
    }

    /// It leaves a later pod of the same name alone.
    pub async fn delete(&self, pod: &Pod) -> Result<()> {
        let params =
            DeleteParams::default().preconditions(Preconditions { uid: pod.uid(), resource_version: None });
        unless_gone(call(self.api.delete(&pod.name_any(), &params)).await).map(drop)
    }
}
