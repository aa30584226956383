//! The client's calls to the risk gate.

use super::{Client, Lines, unreachable, vm_path};
use crate::model::*;

impl Client {
    pub async fn classify(&self, request: &ClassifyRequest) -> Result<Rating> {
        self.post("classify", request).await
    }

    /// Returns once the action waits for approval, or runs.
    pub async fn act(&self, vm: &VmRef, request: &ActRequest) -> Result<Action> {
        self.post(&vm_path(vm, "/actions"), request).await
    }

    pub async fn act_until(&self, vm: &VmRef, request: &ActRequest, until: Until) -> Result<Action> {
        self.post(&vm_path(vm, &format!("/actions?until={until}")), request).await
    }

    /// Lists actions, including those that have ended, oldest first.
    pub async fn actions(&self, filter: &ActionFilter) -> Result<Vec<Action>> {
        self.json(self.http.get(self.url("actions")).query(filter)).await
    }

    /// The `OutputPiece`s of an action, from its start to its end. It returns once the action has started.
    pub async fn output(&self, id: &ActionId) -> Result<Lines> {
        self.send(self.http.get(self.url(&format!("actions/{id}/output")))).await.map(Lines::new)
    }

    /// Deletes the audit log's entries up to `last`.
    pub async fn drop_audit_entries(&self, last: &AuditPosition) -> Result<()> {
        self.post("audit/drop", last).await
    }

    pub async fn action(&self, id: &ActionId) -> Result<Action> {
        self.get(&format!("actions/{id}")).await
    }

    pub async fn action_until(&self, id: &ActionId, until: Until) -> Result<Action> {
        self.get(&format!("actions/{id}?until={until}")).await
    }

    /// Returns once the action has ended.
    pub async fn await_action(&self, id: &ActionId) -> Result<Action> {
        self.get(&format!("actions/{id}?wait=true")).await
    }

    /// Returns once the approval is recorded. With the last one that it needs, the action goes on by itself.
    pub async fn approve(&self, id: &ActionId, request: &ApproveRequest) -> Result<Action> {
        self.post(&format!("actions/{id}/approve"), request).await
    }

    pub async fn deny(&self, id: &ActionId, request: &DenyRequest) -> Result<Action> {
        self.post(&format!("actions/{id}/deny"), request).await
    }

    /// Returns the action that takes its place, once that waits for approval.
    pub async fn amend(&self, id: &ActionId, request: &AmendRequest) -> Result<Action> {
        self.post(&format!("actions/{id}/amend"), request).await
    }

    /// The exact text of a file that the evidence of a waiting action lists as code.
    pub async fn script(&self, id: &ActionId, request: &ScriptRequest) -> Result<Script> {
        self.json(self.http.get(self.url(&format!("actions/{id}/script"))).query(request)).await
    }

    /// Also stops an action that runs, and then returns once it has ended.
    pub async fn cancel(&self, id: &ActionId, request: &DenyRequest) -> Result<Action> {
        self.post(&format!("actions/{id}/cancel"), request).await
    }

    /// Returns once the compensation has ended, whether or not it succeeded.
    pub async fn compensate(&self, id: &ActionId) -> Result<Action> {
        self.post(&format!("actions/{id}/compensate"), &()).await
    }

    /// Keeps its evidence for the retention maximum, from now.
    pub async fn renew_evidence(&self, id: &ActionId) -> Result<Action> {
        self.post(&format!("actions/{id}/renew"), &()).await
    }

    /// Captures `/workspace`, waking the VM if it sleeps. `ActRequest::restore_workspace` puts it back.
    pub async fn snapshot_workspace(&self, vm: &VmRef) -> Result<Snapshot> {
        self.post(&vm_path(vm, "/workspace/snapshots"), &()).await
    }

    /// Reads part of a guest's file, unredacted, if the policy rates the read as low risk.
    pub async fn read_file(&self, vm: &VmRef, request: &ReadRequest) -> Result<FilePart> {
        self.json(self.http.get(self.url(&vm_path(vm, "/file"))).query(request)).await
    }

    /// The `AuditEntry`s of the whole audit log, oldest first.
    pub async fn audit_entries(&self) -> Result<Lines> {
        self.send(self.http.get(self.url("audit"))).await.map(Lines::new)
    }

    /// Hands over the audit log's JSON lines after the entry `after`, in pieces of any length.
    pub async fn audit(&self, after: u64, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut response = self.send(self.http.get(self.url(&format!("audit?after={after}")))).await?;
        while let Some(piece) = response.chunk().await.map_err(unreachable)? {
            take(&piece)?;
        }
        Ok(())
    }
}
