//! Has kube-scheduler choose a VM's node, by giving it a placeholder to place.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{Affinity, NodeSelectorRequirement, Pod, PodSpec};
use kube::ResourceExt;
use kube::runtime::watcher::watch_object;
use serde_json::json;

use super::client::SYSTEM_NAMESPACE;
use super::microvm::Constraints;
use super::placeholders::{Placeholder, Placeholders, Role};
use crate::host::{self, digest::Digest};
use crate::model::{Context, Error, FullName, Result, VmId};

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Scheduler {
    pub placeholders: Arc<Placeholders>,
}

pub struct Wish<'a> {
    /// With an id, the chosen node keeps the placeholder for as long as that VM runs.
    pub vm: Option<&'a VmId>,
    /// Of two wishes for one name at a time, the second fails with a conflict.
    pub new_name: Option<&'a FullName>,
    pub memory_bytes: u64,
    pub constraints: Constraints,
    pub excluded: Vec<String>,
    pub image: &'a str,
}

/// A node, and the placeholder that holds the memory there.
pub struct Placement {
    pub node: String,
    pub pod: Pod,
}

impl Scheduler {
    /// Fails with `Exhausted`, and the scheduler's own words, if no node fits.
    pub async fn place(&self, wish: Wish<'_>) -> Result<Placement> {
        let unique =
            wish.new_name.map_or(Digest(host::random()), |name| Digest::of(name.to_string().as_bytes()));
        let placeholder = Placeholder {
            name: format!("{}-{unique:.12}", wish.vm.map_or("new", VmId::as_str)),
            role: Role::Memory,
            vm: wish.vm,
            memory_bytes: wish.memory_bytes,
            image: wish.image,
            placement: placement_of(wish.constraints, wish.excluded)?,
        };
        let pod = self.placeholders.create(placeholder).await?;
        let verdict = tokio::time::timeout(PATIENCE, self.verdict(&pod)).await;
        match verdict.unwrap_or_else(|_| Err(Error::unavailable("kube-scheduler did not answer in time"))) {
            Ok(node) => Ok(Placement { node, pod }),
            Err(error) => {
                self.give_back(&pod).await;
                Err(error)
            }
        }
    }

    /// One that cannot be deleted now is deleted later, for its age.
    pub async fn give_back(&self, pod: &Pod) {
        if let Err(error) = self.placeholders.delete(pod).await {
            tracing::debug!("cannot delete {}: {error}", pod.name_any());
        }
    }

    async fn verdict(&self, pod: &Pod) -> Result<String> {
        let mut versions = watch_object(self.placeholders.api.clone(), &pod.name_any()).boxed();
        let failure = |error| Error::unavailable(format!("cannot watch its placeholder: {error}"));
        while let Some(Some(pod)) = versions.try_next().await.map_err(failure)? {
            if let Some(node) = pod.spec.and_then(|spec| spec.node_name) {
                return Ok(node);
            }
            let mut conditions = pod.status.into_iter().flat_map(|status| status.conditions).flatten();
            let refusal = conditions.find(|condition| condition.reason.as_deref() == Some("Unschedulable"));
            if let Some(message) = refusal.and_then(|condition| condition.message) {
                // Its later sentences tell what else the scheduler tried.
                let (why, _) = message.split_once(". ").unwrap_or((&message, ""));
                return Err(Error::exhausted(format!("no node can take it: {why}")));
            }
        }
        Err(Error::unavailable("its placeholder was deleted"))
    }
}

/// The user's constraints, narrowed to the nodes that run Torpor and are not excluded.
fn placement_of(constraints: Constraints, excluded: Vec<String>) -> Result<PodSpec> {
    let affinity = constraints.affinity.map(serde_json::from_value::<Affinity>).transpose();
    let affinity = affinity.map_err(|error| Error::invalid(error.to_string())).context("its affinity")?;
    let mut affinity = affinity.unwrap_or_default();
    let beside_orchestrator = json!({
        "requiredDuringSchedulingIgnoredDuringExecution": [{
            "labelSelector": { "matchLabels": { "app.kubernetes.io/name": "torpor-node" } },
            "namespaces": [SYSTEM_NAMESPACE],
            "topologyKey": "kubernetes.io/hostname",
        }],
    });
    affinity.pod_affinity = Some(serde_json::from_value(beside_orchestrator)?);
    if !excluded.is_empty() {
        let required = &mut affinity
            .node_affinity
            .get_or_insert_default()
            .required_during_scheduling_ignored_during_execution;
        let terms = &mut required.get_or_insert_default().node_selector_terms;
        if terms.is_empty() {
            terms.push(Default::default());
        }
        // A node passes if it meets any one term, so each term gets every exclusion.
        let exclude = |node: &String| NodeSelectorRequirement {
            key: "metadata.name".into(),
            operator: "NotIn".into(),
            values: Some(vec![node.clone()]),
        };
        for term in terms {
            term.match_fields.get_or_insert_default().extend(excluded.iter().map(exclude));
        }
    }
    Ok(PodSpec {
        affinity: Some(affinity),
        node_selector: constraints.node_selector,
        tolerations: constraints.tolerations,
        ..PodSpec::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_term_of_a_users_affinity_lets_an_excluded_node_in() {
        let term =
            |zone| json!({ "matchExpressions": [{ "key": "zone", "operator": "In", "values": [zone] }] });
        let required = json!({ "nodeSelectorTerms": [term("a"), term("b")] });
        let affinity =
            json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": required } });
        let constraints = Constraints { affinity: Some(affinity), ..Constraints::default() };
        let placement = json!(placement_of(constraints, vec!["one".into(), "two".into()]).unwrap());
        let required =
            &placement["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        for index in 0..2 {
            let term = &required["nodeSelectorTerms"][index];
            assert_eq!(term["matchExpressions"][0]["key"], "zone");
            assert_eq!(term["matchFields"][1]["values"], json!(["two"]));
        }
    }
}
