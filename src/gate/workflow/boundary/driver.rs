//! The task that keeps the time of one action at the boundary. All that it knows is in the record, so a new
//! orchestrator starts it again from any step.

use std::future::pending;
use std::sync::Arc;

use crate::fleet::Subscription;
use crate::gate::records::{Outcome, Record, Step};
use crate::gate::secrets::Redacted;
use crate::gate::subject::Work;
use crate::gate::workflow::driver::{apply_with_retry, conclude, wait_for_decision};
use crate::gate::workflow::run::RETRY_AFTER;
use crate::gate::workflow::services::Services;
use crate::gate::workflow::waiting_rooms::Room;
use crate::model::units::Limit;
use crate::model::*;

/// Takes up an action that an earlier orchestrator left open.
pub async fn resume(services: Arc<Services>, id: ActionId) {
    match apply_with_retry(&services, &id, Step::Restarted).await {
        Some(record) if record.launch.is_some() => {
            let detail =
                Redacted::trusted("the orchestrator ended while it was being sent, and it is not sent again");
            conclude(&services, &id, Outcome { detail: Some(detail), ..Outcome::default() }).await;
        }
        _ => drive(services, id).await,
    }
}

pub async fn drive(services: Arc<Services>, id: ActionId) {
    let room = services.waiting_rooms.room(&id);
    loop {
        let mut events = services.fleet.bus.subscribe();
        let Some(record) = services.ledger.record(&id).ok().filter(|record| record.job.is_some()) else {
            break;
        };
        if record.launch.is_some() {
            // The client that is sending it records its end.
            break;
        }
        let step = next_step(&services, &record, &room, &mut events).await;
        if services.fleet.is_stopping() {
            tokio::time::sleep(RETRY_AFTER).await;
        } else {
            apply_with_retry(&services, &id, step).await;
        }
    }
    room.ended.cancel();
    if let Ok(Record { action, .. }) = services.ledger.record(&id)
        && action.connection.is_some()
    {
        services.fleet.tunnels().egress(&action.vm_id).rules_changed();
    }
}

async fn next_step(services: &Services, record: &Record, room: &Room, events: &mut Subscription) -> Step {
    let action = &record.action;
    if let Some(step) = voiding(services, record) {
        return step;
    }
    if action.state == ActionState::Preparing {
        return Step::Ask { earlier: services.ledger.earlier_runs(record).unwrap_or_default() };
    }
    let is_just_approved = action.state == ActionState::Running && action.valid_until.is_none();
    if is_just_approved && let Some(limit) = action.connection.as_ref().and_then(|asked| asked.allow_for) {
        return match limit {
            Limit::After(duration) => Step::Allow(Some(duration)),
            Limit::Never => allow_for_good(services, record).await,
        };
    }
    let deserted = async { if is_just_approved { room.until_empty().await } else { pending().await } };
    tokio::select! {
        biased;
        () = deserted => Step::AwaitRetry(services.fleet.settings().config.gate.retry_window.0),
        step = wait_for_decision(services, record, events) => step,
    }
}

/// The step that ends an unused approval, if the memory that asked for it has since been replaced.
pub fn voiding(services: &Services, record: &Record) -> Option<Step> {
    let approved_in = record.approved_in_epoch?;
    if record.action.started_at.is_some() || services.fleet.epoch(&record.action.vm_id).ok()? == approved_in {
        return None;
    }
    let reason = Redacted::trusted("its VM was rolled back or rebooted after the approval");
    Some(Step::Cancel { by: None, reason: Some(reason) })
}

/// Gives the VM an egress rule for the connection. After a crash this is repeated, which does no harm.
async fn allow_for_good(services: &Services, record: &Record) -> Step {
    let set = async {
        let Some(Work::Connect(to)) = record.job.as_ref().map(|job| &job.subject.work) else { return Ok(()) };
        let request = SetRequest { allow: vec![to.parse()?], ..SetRequest::default() };
        services.fleet.set(&record.action.vm_id.clone().into(), request).await.map(drop)
    };
    match set.await {
        Ok(()) => Step::Allow(None),
        Err(error) => Step::Abandoned(services.explain(record, "its rule could not be added", &error)),
    }
}
