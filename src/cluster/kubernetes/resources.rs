//! Reads and writes MicroVMs. Every write fails with a conflict if the resource has changed since it was read.

use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

use super::client::{call, unless_gone};
use super::microvm::{FINALIZER, ID_LABEL, MicroVm, Status};
use crate::model::{Context, FullName, Result, VmId};

/// The conditions that are false for these reasons are no cause for alarm.
const ORDINARY_REASONS: [&str; 3] = ["Creating", "Moving", "Suspended"];

#[derive(Clone)]
pub struct Resources {
    client: kube::Client,
    reporter: Reporter,
}

impl Resources {
    /// `instance` is shown as the source of Events.
    pub fn new(client: kube::Client, instance: &str) -> Self {
        let reporter = Reporter { controller: "torpor".into(), instance: Some(instance.into()) };
        Self { client, reporter }
    }

    pub fn everywhere(&self) -> Api<MicroVm> {
        Api::all(self.client.clone())
    }

    fn within(&self, namespace: &str) -> Api<MicroVm> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// The field selector for the resources of one node or, with an empty name, of none.
    pub fn assigned_to(node: &str) -> String {
        format!("status.assignedNode={node}")
    }

    pub async fn get(&self, namespace: &str, name: &str) -> Result<Option<MicroVm>> {
        unless_gone(call(self.within(namespace).get(name)).await)
    }

    /// This has the API server look through the whole namespace.
    pub async fn search(&self, namespace: &str, id: &VmId) -> Result<Option<MicroVm>> {
        let labelled =
            call(self.within(namespace).list(&ListParams::default().labels(&format!("{ID_LABEL}={id}"))))
                .await?;
        Ok(labelled.into_iter().find(|resource| resource.vm_id() == *id))
    }

    pub async fn create(&self, resource: &MicroVm) -> Result<MicroVm> {
        call(self.within(resource.namespace_name()).create(&PostParams::default(), resource)).await
    }

    /// Fails with `NotFound` if Kubernetes lacks the namespace, and with `Conflict` if a MicroVM has the name.
    pub async fn check_could_create(&self, vm: &FullName) -> Result<()> {
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let resource = MicroVm::new(vm.namespace.as_str(), vm.name.as_str());
        call(self.within(vm.namespace.as_str()).create(&dry_run, &resource)).await.map(drop)
    }

    /// Writes nothing if `change` changes nothing. Each condition that turns false is also told in an Event.
    pub async fn change_status(
        &self,
        resource: &MicroVm,
        change: impl FnOnce(&mut Status),
    ) -> Result<MicroVm> {
        let mut changed = resource.clone();
        change(&mut changed.status);
        changed.status.id = Some(resource.vm_id().to_string());
        let troubled = changed.status.conditions.iter().rfind(|condition| condition.status == "False");
        changed.status.message = troubled.map(|condition| condition.message.clone());
        for condition in &mut changed.status.conditions {
            condition.observed_generation = resource.metadata.generation;
        }
        if changed == *resource {
            return Ok(changed);
        }
        let (api, name) = (self.within(resource.namespace_name()), resource.name_any());
        let written = call(api.replace_status(&name, &PostParams::default(), &changed)).await;
        let written = written.with_context(|| format!("cannot update the MicroVM {name}"))?;
        for condition in changed.status.conditions.iter().filter(|condition| condition.status == "False") {
            let mut former = resource.status.conditions.iter();
            if !former.any(|former| former.reason == condition.reason && former.message == condition.message)
            {
                let is_ordinary = ORDINARY_REASONS.contains(&condition.reason.as_str());
                let kind = if is_ordinary { EventType::Normal } else { EventType::Warning };
                self.tell(resource, kind, &condition.reason, &condition.message).await;
            }
        }
        Ok(written)
    }

    /// An Event is only a notice, so one that cannot be written is dropped.
    pub async fn tell(&self, resource: &MicroVm, kind: EventType, reason: &str, message: &str) {
        // The API server allows a note of a thousand bytes.
        let note = Some(message[..message.floor_char_boundary(1000)].into());
        let event =
            Event { type_: kind, reason: reason.into(), note, action: reason.into(), secondary: None };
        // A recorder that is kept would count this as a repeat of any earlier Event with the same reason.
        let recorder = Recorder::new(self.client.clone(), self.reporter.clone());
        if let Err(error) = call(recorder.publish(&event, &resource.object_ref(&()))).await {
            tracing::debug!("cannot write an Event: {error}");
        }
    }

    /// Gives it the finalizer and its VM's id as a label, unless it has both.
    pub async fn bind(&self, resource: &MicroVm) -> Result<MicroVm> {
        let id = resource.vm_id().to_string();
        let mut finalizers = other_finalizers(resource);
        if finalizers.len() < resource.finalizers().len() && resource.labels().get(ID_LABEL) == Some(&id) {
            return Ok(resource.clone());
        }
        finalizers.push(FINALIZER);
        self.patch_metadata(resource, json!({ "finalizers": finalizers, "labels": { ID_LABEL: id } })).await
    }

    /// Lets it go, without any node having to remove a VM.
    pub async fn delete(&self, resource: &MicroVm) -> Result<()> {
        let released =
            self.patch_metadata(resource, json!({ "finalizers": other_finalizers(resource) })).await;
        let Some(released) = unless_gone(released)?.filter(|released| !released.is_being_deleted()) else {
            return Ok(());
        };
        let preconditions =
            Preconditions { uid: released.uid(), resource_version: released.resource_version() };
        let params = DeleteParams::default().preconditions(preconditions);
        unless_gone(call(self.within(resource.namespace_name()).delete(&resource.name_any(), &params)).await)
            .map(drop)
    }

    async fn patch_metadata(&self, resource: &MicroVm, mut metadata: serde_json::Value) -> Result<MicroVm> {
        metadata["resourceVersion"] = json!(resource.resource_version());
        let patch = Patch::Merge(json!({ "metadata": metadata }));
        call(self.within(resource.namespace_name()).patch(
            &resource.name_any(),
            &PatchParams::default(),
            &patch,
        ))
        .await
    }
}

fn other_finalizers(resource: &MicroVm) -> Vec<&str> {
    resource.finalizers().iter().map(String::as_str).filter(|finalizer| *finalizer != FINALIZER).collect()
}
