//! The answers that people give to an action: approving, denying, cancelling and renewing.

use std::time::Duration;

use super::intake::checked_remark;
use super::services::{Actor, Services};
use crate::gate::records::{Record, Scope, Step};
use crate::model::*;

/// How long `cancel` waits for a running command to end.
const STOP_PATIENCE: Duration = Duration::from_secs(45);

/// With the last approval that it needs, the action goes on by itself.
pub fn approve(services: &Services, id: &ActionId, request: ApproveRequest, actor: &Actor) -> Result<Record> {
    let record = services.ledger.record(id)?;
    let mut scope = Scope { epoch: 0, allow_for: request.allow_for };
    if record.action.state == ActionState::Pending {
        let epoch = services.fleet.check_can_act(&record.action.vm_id);
        scope.epoch = epoch.map_err(|error| error.safe("it is still pending"))?;
    }
    if scope.allow_for.is_some_and(|limit| limit.duration() == Some(Duration::ZERO)) {
        return Err(Error::invalid("the time to allow it for is zero").safe("it is still pending"));
    }
    let step = Step::Approve {
        by: actor.name(),
        revision: request.revision.unwrap_or(1),
        confirm: request.confirm,
        note: checked_remark(services, &record, request.note)?,
        scope,
    };
    services.ledger.apply_from(id, step, &actor.from)
}

pub fn deny(services: &Services, id: &ActionId, request: DenyRequest, actor: &Actor) -> Result<Record> {
    let reason = checked_remark(services, &services.ledger.record(id)?, request.reason)?;
    services.ledger.apply_from(id, Step::Deny { by: actor.name(), reason }, &actor.from)
}

/// Ends an action that waits, or stops one that runs.
pub async fn cancel(
    services: &Services,
    id: &ActionId,
    request: DenyRequest,
    actor: &Actor,
) -> Result<Record> {
    let record = services.ledger.record(id)?;
    // Stopping half-way may do harm, so an agent may do that only to its own command.
    let is_own = record.belongs_to(&actor.caller) && record.job.is_some();
    if record.launch.is_some() && !is_own && !actor.caller.may(Permission::Decide, &record.action.namespace) {
        return Err(Error::new(
            ErrorKind::Forbidden,
            "it is running, and only its requester or an approver may stop it",
        ));
    }
    let reason = checked_remark(services, &record, request.reason)?;
    services.ledger.apply_from(id, Step::Cancel { by: Some(actor.name()), reason }, &actor.from)?;
    let ended = services.ledger.wait_for(id, |record| !record.action.is_open());
    tokio::time::timeout(STOP_PATIENCE, ended).await.unwrap_or_else(|_| services.ledger.record(id))
}

/// Keeps an ended action's evidence, with its snapshots, for the retention maximum from now.
pub async fn renew(services: &Services, id: &ActionId, actor: &Actor) -> Result<Record> {
    let keep = services.fleet.settings().config.retention.maximum.0;
    let record = services.ledger.apply_from(id, Step::Renew { by: actor.name(), keep }, &actor.from)?;
    match services.fleet.keep_as_evidence(&record.action.vm_id, record.snapshots.clone()).await {
        // Its snapshots went with its VM.
        Err(error) if error.kind == ErrorKind::NotFound => Ok(record),
        kept => kept.context("its snapshots cannot be kept").map(|()| record),
    }
}
