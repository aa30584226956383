//! Keeps this node's placeholder pods: one for each running VM, the sentinel and the guard. From the last two it
//! learns of a drain.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node as KubernetesNode, Pod};
use kube::ResourceExt;
use kube::runtime::watcher;

use super::context::{DrainState, Node};
use crate::cluster::kubernetes::placeholders::{
    LONGEST_PLACEMENT, Placeholder, Placeholders, Role, age_of, has_ended, on_node, role_of, vm_of,
};
use crate::cluster::kubernetes::{Mirror, call, is_ready};
use crate::host::digest::Digest;
use crate::model::{ErrorKind, Result, VmId, VmState};

const STEP: Duration = Duration::from_millis(250);
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// A placeholder that the kubelet had no room for is made again after this time.
const REJECTED_FOR: Duration = Duration::from_secs(60);

struct PodKeeper<'a> {
    node: &'a Node,
    placeholders: &'a Placeholders,
    pods: Mirror<String, Pod>,
    own: Mirror<(), KubernetesNode>,
}

/// Never returns.
pub async fn run(node: &Node) {
    let placeholders = &*node.service.scheduler.placeholders;
    let keeper = PodKeeper { node, placeholders, pods: Mirror::default(), own: Mirror::default() };
    let selecting = |field: &str| watcher::Config::default().fields(&format!("{field}={}", node.name()));
    tokio::join!(
        keeper.pods.follow(placeholders.api.clone(), selecting("spec.nodeName"), Pod::name_any, drop),
        keeper.own.follow(node.nodes.clone(), selecting("metadata.name"), |_| (), drop),
        keeper.keep_forever(),
    );
}

fn is_cordoned(node: &KubernetesNode) -> bool {
    node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
}

/// What the sentinel and the guard say of a drain. Neither is made again during one.
fn drain_state(
    is_cordoned: bool,
    has_sentinel: bool,
    has_guard: bool,
    has_vms: impl Fn() -> bool,
) -> DrainState {
    if !is_cordoned || has_sentinel {
        DrainState::Serving
    } else if !has_vms() {
        DrainState::Drained
    } else if has_guard {
        DrainState::Draining
    } else {
        // Torpor first started on a cordoned node, or a VM came after the drain had ended.
        DrainState::Serving
    }
}

impl PodKeeper<'_> {
    async fn keep_forever(&self) {
        tokio::join!(self.pods.filled(), self.own.filled(), self.node.assigned.filled());
        let mut has_failed = false;
        loop {
            let mut pods = self.pods.all();
            pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
            let kept = self.keep_guard(&pods).await.and(self.keep_memory(&pods).await);
            // A conflict is a pod that the watch has not brought yet.
            let failure = kept.err().filter(|error| error.kind != ErrorKind::Conflict);
            if let (Some(error), false) = (&failure, has_failed) {
                tracing::warn!("cannot keep this node's placeholders, and will try again: {error}");
            }
            has_failed = failure.is_some();
            tokio::time::sleep(if has_failed { RETRY_AFTER } else { STEP }).await;
        }
    }

    async fn create(&self, role: Role, vm: Option<&VmId>, memory_bytes: u64) -> Result<()> {
        let own = &self.node.service.peers.own.member;
        let name =
            format!("{}-{:.12}", vm.map_or(role.as_str(), VmId::as_str), Digest::of(own.name.as_bytes()));
        let (image, placement) = (&own.placeholder_image, on_node(&own.name));
        self.placeholders
            .create(Placeholder { name, role, vm, memory_bytes, image, placement })
            .await
            .map(drop)
    }

    async fn keep_guard(&self, pods: &[Arc<Pod>]) -> Result<()> {
        let Some(own) = self.own.get(&()) else { return Ok(()) };
        self.node.is_ready.send_if_modified(|former| std::mem::replace(former, is_ready(&own)) != *former);
        let find = |role| pods.iter().find(|pod| role_of(pod) == Some(role));
        let (sentinel, guard) = (find(Role::Sentinel), find(Role::Guard));
        let mut is_cordoned = is_cordoned(&own);
        if sentinel.is_none() && !is_cordoned {
            // The watch of pods may have told of an eviction before that of the node has told of the cordon.
            is_cordoned = self::is_cordoned(&call(self.node.nodes.get(self.node.name())).await?);
        }
        let has_vms = || !self.node.handover().residents().is_empty();
        let state = drain_state(is_cordoned, sentinel.is_some(), guard.is_some(), has_vms);
        self.node.drain.send_if_modified(|former| std::mem::replace(former, state) != state);
        match (state, sentinel, guard) {
            (DrainState::Drained, _, Some(guard)) => self.placeholders.delete(guard).await,
            // The sentinel comes first, because a guard without one means a drain.
            (DrainState::Serving, None, _) => self.create(Role::Sentinel, None, 0).await,
            (DrainState::Serving, _, None) => self.create(Role::Guard, None, 0).await,
            (DrainState::Serving, Some(sentinel), Some(guard)) if !is_cordoned => {
                match [sentinel, guard]
                    .into_iter()
                    .find(|pod| has_ended(pod) && age_of(&***pod) > REJECTED_FOR)
                {
                    Some(ended) => self.placeholders.delete(ended).await,
                    None => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    async fn keep_memory(&self, pods: &[Arc<Pod>]) -> Result<()> {
        let mut lacking = HashMap::<VmId, u64>::from_iter(self.node.handover().awake());
        for pod in pods.iter().filter(|pod| role_of(pod) == Some(Role::Memory)) {
            let is_needed = match vm_of(pod) {
                Some(id) if lacking.remove(&id).is_some() => !has_ended(pod) || age_of(&**pod) < REJECTED_FOR,
                Some(id) => age_of(&**pod) < LONGEST_PLACEMENT && self.is_expected(&id),
                // Whoever is creating its VM deletes it.
                None => age_of(&**pod) < LONGEST_PLACEMENT,
            };
            if !is_needed {
                self.placeholders.delete(pod).await?;
            }
        }
        if self.node.drain_state() == DrainState::Serving {
            for (id, memory_bytes) in lacking {
                self.create(Role::Memory, Some(&id), memory_bytes).await?;
            }
        }
        Ok(())
    }

    /// Whether a VM that does not run is about to, or may yet arrive.
    fn is_expected(&self, id: &VmId) -> bool {
        let Ok(vm) = self.node.fleet().vm(&id.clone().into()) else { return true };
        let resource = self.node.assigned.get(&(id.clone(), vm.namespace.to_string()));
        let is_starting = matches!(vm.state, VmState::Creating | VmState::Restoring);
        is_starting
            || vm.adopted_by.is_some()
            || resource.is_some_and(|resource| resource.status.wakes_on_arrival)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cordon_with_an_evicted_sentinel_moves_vms() {
        let truths = [false, true];
        for (is_cordoned, has_sentinel) in truths.into_iter().flat_map(|a| truths.map(|b| (a, b))) {
            let is_draining = drain_state(is_cordoned, has_sentinel, true, || true) == DrainState::Draining;
            assert_eq!(is_draining, is_cordoned && !has_sentinel);
            assert_eq!(drain_state(is_cordoned, has_sentinel, false, || true), DrainState::Serving);
        }
    }
}
