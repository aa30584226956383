//! What the console can ask of the orchestrator: each request, how it is sent, and what is said of its answer.

use super::stats::latency;
use crate::api::Client;
use crate::model::text::count;
use crate::model::units::Size;
use crate::model::*;

/// Targets are ids, so that a request cannot reach whatever has taken a name since it was shown.
#[derive(Debug, Clone, PartialEq)]
pub enum Request {
    Create(CreateRequest),
    Vm(VmId, VmRequest),
    Prune(PruneRequest),
    Verify,
    Reload,
    ListArchive,
    Adopt(String),
    Action(ActionId, ActionRequest),
    Stop,
}

#[derive(Debug, Clone, PartialEq)]
pub enum VmRequest {
    Hibernate(HibernateRequest),
    Restore(RestoreRequest),
    Fork(ForkRequest),
    Retain(RetainRequest),
    Recover(RecoverRequest),
    Reboot(RebootRequest),
    Act(Box<ActRequest>),
    Checkpoint,
    Purge,
    Remove,
    Snapshot,
    Set(Box<SetRequest>),
    Race(RaceRequest),
    Hold,
    Release,
    Recheck,
    Unblock,
    Kill(KillRequest),
}

#[derive(Debug, Clone, PartialEq)]
pub enum ActionRequest {
    Approve(ApproveRequest),
    Deny(DenyRequest),
    Amend(AmendRequest),
    Cancel,
    Compensate,
    Renew,
}

#[derive(Debug, Clone)]
pub enum Answer {
    /// What was done, as a sentence.
    Done(String),
    /// It was done, but the operator should know this.
    Warning(String),
    /// What a prune would do.
    PrunePlan(PruneReport),
    Verified(VerifyReport),
    Stopped,
}

impl Request {
    /// As in "hibernating coder-17".
    pub fn doing(&self) -> &'static str {
        match self {
            Self::Create(_) => "creating",
            Self::Vm(_, VmRequest::Hibernate(HibernateRequest { archive: true, .. })) => "archiving",
            Self::Vm(_, VmRequest::Hibernate(_)) | Self::Stop => "hibernating",
            Self::Vm(_, VmRequest::Restore(RestoreRequest { snapshot: None })) => "restoring",
            Self::Vm(_, VmRequest::Restore(_)) => "rolling back",
            Self::Vm(_, VmRequest::Fork(_)) => "forking",
            Self::Vm(_, VmRequest::Retain(_)) => "setting the retention of",
            Self::Vm(_, VmRequest::Recover(_)) => "recovering",
            Self::Vm(_, VmRequest::Reboot(_)) => "rebooting",
            Self::Vm(_, VmRequest::Act(_)) => "asking the gate for",
            Self::Reload => "reloading",
            Self::Vm(_, VmRequest::Remove | VmRequest::Purge) => "removing",
            Self::Vm(_, VmRequest::Snapshot | VmRequest::Checkpoint) => "taking a snapshot of",
            Self::Vm(_, VmRequest::Set(_)) => "changing",
            Self::Vm(_, VmRequest::Race(_)) => "racing",
            Self::Vm(_, VmRequest::Hold) => "holding",
            Self::Vm(_, VmRequest::Release) => "releasing",
            Self::Vm(_, VmRequest::Recheck) => "checking",
            Self::Vm(_, VmRequest::Unblock) => "unblocking",
            Self::Vm(_, VmRequest::Kill(_)) => "signalling a process in",
            Self::Prune(PruneRequest { dry_run: true, .. }) => "measuring",
            Self::Prune(_) => "pruning",
            Self::ListArchive => "reading",
            Self::Adopt(_) => "adopting",
            Self::Verify => "verifying",
            Self::Action(_, ActionRequest::Approve(_)) => "approving the request of",
            Self::Action(_, ActionRequest::Deny(_)) => "denying the request of",
            Self::Action(_, ActionRequest::Amend(_)) => "amending the request of",
            Self::Action(_, ActionRequest::Cancel) => "cancelling the request of",
            Self::Action(_, ActionRequest::Compensate) => "compensating the request of",
            Self::Action(_, ActionRequest::Renew) => "renewing the evidence of",
        }
    }
}

pub async fn send(client: &Client, subject: &str, request: Request) -> Result<Answer> {
    Ok(Answer::Done(match request {
        Request::Vm(vm, request) => return ask_of_vm(client, subject, vm, request).await,
        Request::Create(request) => format!("created {}", client.create(&request).await?.full_name()),
        Request::Prune(request) if request.dry_run => {
            return client.prune(&request).await.map(Answer::PrunePlan);
        }
        Request::Prune(request) => {
            let report = client.prune(&request).await?;
            format!(
                "pruned {} and freed {}",
                count(report.removed.len(), "snapshot"),
                Size(report.freed_bytes)
            )
        }
        Request::Reload => match client.reload().await?.needs_restart {
            keys if keys.is_empty() => "reloaded the configuration".into(),
            keys => {
                return Ok(Answer::Warning(format!(
                    "reloaded, but {} must wait for a restart",
                    keys.join(", ")
                )));
            }
        },
        Request::ListArchive => {
            let foreign = client.archived().await?.into_iter().filter(|vm| !vm.is_here);
            match Vec::from_iter(foreign.map(|vm| format!("{} of {}", vm.full_name(), vm.host))) {
                names if names.is_empty() => "the archive holds no VM of another host".into(),
                names => format!(":adopt NAME takes one of {}", names.join(", ")),
            }
        }
        Request::Adopt(vm) => {
            format!(
                "adopted {}",
                client.adopt(&AdoptRequest { vm, name: None, force: false }).await?.full_name()
            )
        }
        Request::Verify => return client.verify().await.map(Answer::Verified),
        Request::Action(id, request) => return ask_of_action(client, subject, &id, request).await,
        Request::Stop => return client.stop().await.map(|_| Answer::Stopped),
    }))
}

async fn ask_of_action(client: &Client, vm: &str, id: &ActionId, request: ActionRequest) -> Result<Answer> {
    let done = match request {
        ActionRequest::Approve(request) => match client.approve(id, &request).await?.state {
            ActionState::Pending => {
                return Ok(Answer::Warning(format!("{id} of {vm} needs a second approver")));
            }
            _ => "approved",
        },
        ActionRequest::Deny(request) => client.deny(id, &request).await.map(|_| "denied")?,
        ActionRequest::Amend(request) => {
            let new = client.amend(id, &request).await?.id;
            return Ok(Answer::Done(format!(
                "amended {id} of {vm}: {new} takes its place, and needs approval"
            )));
        }
        ActionRequest::Cancel => client.cancel(id, &DenyRequest::default()).await.map(|_| "cancelled")?,
        ActionRequest::Renew => client.renew_evidence(id).await.map(|_| "renewed the evidence for")?,
        ActionRequest::Compensate => match client.compensate(id).await?.state {
            ActionState::Compensated => "compensated",
            _ => {
                let error = Error::failed(format!("the compensation of {id} of {vm} did not succeed"));
                return Err(error.hint(format!("torpor action {id}")));
            }
        },
    };
    Ok(Answer::Done(format!("{done} {id} of {vm}")))
}

/// Says what was done, and warns of failed checks and of what a rollback left standing.
fn woke(done: String, restore: Restore) -> Answer {
    let failed = restore.checks.iter().filter(|check| !check.ok);
    let failed = failed.map(|check| format!("check {} failed: {}", check.name, check.detail));
    match Vec::from_iter(failed.chain(restore.warnings)) {
        warnings if warnings.is_empty() => Answer::Done(done),
        warnings => Answer::Warning(format!("{done}; {}", warnings.join("; "))),
    }
}

async fn ask_of_vm(client: &Client, name: &str, id: VmId, request: VmRequest) -> Result<Answer> {
    let vm = &VmRef::Id(id);
    Ok(Answer::Done(match request {
        VmRequest::Hibernate(request) if request.archive => {
            format!("archived {name}: {} there", Size(client.hibernate(vm, &request).await?.archived_bytes))
        }
        VmRequest::Hibernate(request) => {
            let vm = client.hibernate(vm, &request).await?;
            if let Some(reason) = vm.no_standby_reason.as_ref().filter(|_| request.standby) {
                return Ok(Answer::Warning(format!("{name} sleeps without standby: {reason}")));
            }
            format!(
                "hibernated {name}: {} released, {} stored",
                Size(vm.released_bytes),
                Size(vm.stored_bytes)
            )
        }
        VmRequest::Restore(request) => match client.restore(vm, &request).await? {
            Restore { already_running: true, .. } => format!("{name} was awake already"),
            restore => {
                let verb = if request.snapshot.is_some() { "rolled back" } else { "restored" };
                return Ok(woke(
                    format!("{verb} {name} in {} ({})", latency(restore.latency_ms), restore.temperature),
                    restore,
                ));
            }
        },
        VmRequest::Fork(request) => match &client.fork(vm, &request).await?[..] {
            [child] => format!("forked {name} into {}", child.full_name()),
            children => format!("forked {name} into {}", count(children.len(), "VM")),
        },
        VmRequest::Retain(request) => {
            format!("the retention of {name} is {}", client.retain(vm, &request).await?.retain)
        }
        VmRequest::Recover(request) => {
            format!("recovered {}", client.recover(vm, &request).await?.full_name())
        }
        VmRequest::Reboot(request) => {
            format!("rebooted {}", client.reboot(vm, &request).await?.full_name())
        }
        VmRequest::Remove => {
            client.remove(vm, &RemoveRequest::default()).await.map(|_| format!("removed {name}"))?
        }
        VmRequest::Purge => {
            client.remove(vm, &RemoveRequest { purge: true }).await.map(|_| format!("deleted {name}"))?
        }
        VmRequest::Act(request) => {
            let action = client.act(vm, &request).await?;
            format!("{} of {name} is rated {}; Approvals follows it", action.id, action.risk)
        }
        VmRequest::Checkpoint => format!("took {} of {name}", client.snapshot_workspace(vm).await?.id),
        VmRequest::Snapshot => format!("took {} of {name}", client.snapshot(vm).await?.id),
        VmRequest::Set(request) => match (client.set(vm, &request).await?, &request.allow[..]) {
            (_, [rule]) => format!("{name} may now reach {rule}"),
            _ => format!("changed {name}"),
        },
        VmRequest::Race(request) => match client.race(vm, &request).await?.winner {
            Some(winner) => format!("{} won the race of {name}", winner.full_name()),
            None => return Ok(Answer::Warning(format!("no attempt of {name} passed, so no fork was kept"))),
        },
        VmRequest::Hold => client.hold(vm).await.map(|_| format!("held {name}: nothing wakes it"))?,
        VmRequest::Release => client.release(vm).await.map(|_| format!("released {name}"))?,
        VmRequest::Recheck => return Ok(woke(format!("checked {name}"), client.recheck(vm).await?)),
        VmRequest::Kill(request) => {
            client.kill(vm, &request).await?;
            format!("sent {} to process {} in {name}", signal_name(request.signal), request.pid)
        }
        VmRequest::Unblock => client.unblock(vm).await.map(|_| format!("unblocked {name}"))?,
    }))
}
