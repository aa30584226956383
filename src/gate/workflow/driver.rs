//! The task that takes one action from its request to its end. All that it knows is in the record, so
//! a new orchestrator starts it again from any step.

use std::sync::Arc;
use std::time::Duration;

use super::last_checks::{self, Clearance};
use super::permit::Permit;
use super::run::{RETRY_AFTER, Run, next_change};
use super::services::Services;
use crate::fleet::Subscription;
use crate::gate::evidence::remove_input;
use crate::gate::records::{Job, Outcome, Prepared, Record, Step};
use crate::host::failpoint::failpoint;
use crate::model::*;

/// Timers stand still while the host is suspended, and deadlines do not.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);

/// Takes up an action that an earlier orchestrator left open.
pub async fn resume(services: Arc<Services>, id: ActionId) {
    match apply_with_retry(&services, &id, Step::Restarted).await {
        Some(record) if record.launch.is_some() => {
            let outcome = Run::rejoin(&services, &record).await;
            conclude(&services, &id, outcome).await;
        }
        _ => drive(services, id).await,
    }
}

pub async fn drive(services: Arc<Services>, id: ActionId) {
    loop {
        let mut events = services.fleet.bus.subscribe();
        let Ok(record) = services.ledger.record(&id) else { return };
        let Some(job) = &record.job else { return };
        let step = match record.action.state {
            ActionState::Pending | ActionState::Delayed => {
                wait_for_decision(&services, &record, &mut events).await
            }
            ActionState::Preparing if record.needs_approval() => tokio::select! {
                step = prepare(&services, &record, job) => step,
                _ = services.ledger.wait_for(&id, |record| record.action.state.has_ended()) => return,
            },
            _ => match start(&services, &record, job).await {
                Some(obstacle) => obstacle,
                None => return,
            },
        };
        if services.fleet.is_stopping() {
            // What failed because the orchestrator is ending is left for the next one.
            tokio::time::sleep(RETRY_AFTER).await;
        } else {
            apply_with_retry(&services, &id, step).await;
        }
    }
}

/// Waits out a catalog that cannot be written. Returns nothing if the action has moved on meanwhile.
pub async fn apply_with_retry(services: &Services, id: &ActionId, step: Step) -> Option<Record> {
    let mut pause = RETRY_AFTER;
    loop {
        match services.ledger.apply(id, step.clone()) {
            Ok(record) => return Some(record),
            Err(error) if matches!(error.kind, ErrorKind::Conflict | ErrorKind::NotFound) => return None,
            Err(error) => tracing::warn!("cannot record a step of {id}, and will try again: {error}"),
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(SLOWEST_RETRY);
    }
}

/// Records how a command or its compensation ended.
pub async fn conclude(services: &Services, id: &ActionId, outcome: Outcome) {
    failpoint("action.exited").unwrap_or_default();
    let Some(ended) = apply_with_retry(services, id, Step::Finished(Box::new(outcome))).await else { return };
    if !ended.snapshots.is_empty() {
        // They are kept for as long as the evidence, which counts from the end. Their VM may have gone.
        let _ = services.fleet.keep_as_evidence(&ended.action.vm_id, ended.snapshots).await;
    }
}

/// Waits for an answer, a deadline, or the end of the VM. An approval at the boundary also ends with the VM's epoch.
pub async fn wait_for_decision(services: &Services, record: &Record, events: &mut Subscription) -> Step {
    let action = &record.action;
    if !services.fleet.vm(&action.vm_id.clone().into()).is_ok_and(|vm| vm.state != VmState::Removed) {
        return Step::Cancel { by: None, reason: Some(services.redactor().text("its VM was removed")) };
    }
    let left = record.deadline.map_or(LONGEST_WAIT, |deadline| deadline.since(services.fleet.moment()));
    let change = next_change(events, |change| match change {
        Change::Action(changed) => changed.id == action.id,
        Change::Vm(vm) => {
            vm.id == action.vm_id && (vm.state == VmState::Removed || record.approved_in_epoch.is_some())
        }
        Change::VmDeleted(id) => *id == action.vm_id,
        _ => false,
    });
    let _ = tokio::time::timeout(left.min(LONGEST_WAIT), change).await;
    Step::Tick
}

async fn prepare(services: &Services, record: &Record, job: &Job) -> Step {
    let gathered = gather_evidence(services, record, job).await;
    failpoint("action.rehearsed").unwrap_or_default();
    match gathered {
        Ok(prepared) => Step::Prepared(Box::new(prepared)),
        Err(error) => Step::Abandoned(services.explain(record, "its evidence could not be gathered", &error)),
    }
}

async fn gather_evidence(services: &Services, record: &Record, job: &Job) -> Result<Prepared> {
    services.fleet.check_can_act(&record.action.vm_id)?;
    // An allowance that cannot be given is better found now than after a person has been woken for it.
    for job in record.jobs() {
        Permit::egress_only(&services.fleet, &record.action.namespace, &job.allowance)?;
    }
    let mut prepared = services.rehearsal(record, job).gather(|| services.redactor()).await?;
    prepared.earlier = services.ledger.earlier_runs(record)?;
    Ok(prepared)
}

/// Runs the action to its end, or else returns what stopped it from starting.
async fn start(services: &Services, record: &Record, job: &Job) -> Option<Step> {
    let action = &record.action;
    let _awake = services.fleet.keep_awake(&action.vm_id, format!("the action {}", action.id));
    let obstacle = try_start(services, record, job).await?;
    if job.subject.input.is_some()
        && let Ok(guest) = services.fleet.running_guest(&action.vm_id.clone().into())
    {
        remove_input(&guest, &action.id).await;
    }
    Some(obstacle)
}

async fn try_start(services: &Services, record: &Record, job: &Job) -> Option<Step> {
    let id = &record.action.id;
    let cleared = async {
        if record.needs_approval() {
            services.fleet.mirror_actions(&record.action.vm_id).await?;
        }
        last_checks::clear(services, record, job).await
    };
    let ready = match cleared.await {
        Ok(Clearance::Ready(ready)) => *ready,
        Ok(Clearance::Drifted(drift)) => return Some(Step::Drifted(drift)),
        Ok(Clearance::Outdated) => {
            let error = Error::conflict("the file has changed since it was read").hint("reading it again");
            return Some(Step::Abandoned(services.explain(record, "it could not start", &error)));
        }
        Err(error) if record.needs_approval() => {
            return Some(Step::Postponed(services.explain(
                record,
                "it was approved, but could not start",
                &error,
            )));
        }
        Err(error) => return Some(Step::Abandoned(services.explain(record, "it could not start", &error))),
    };
    failpoint("action.checked").unwrap_or_default();
    // Whoever waits for the output must find it as soon as the launch is committed.
    let transcript = services.transcripts.open(id.as_str());
    // This is not tried again: by the time that it worked, the checks would be old.
    let record = match services
        .ledger
        .apply(id, Step::Launch { epoch: ready.epoch, snapshot: ready.snapshot })
    {
        Ok(record) => record,
        Err(error) => return Some(Step::Abandoned(services.explain(record, "it could not start", &error))),
    };
    let outcome = Run::start(services, &record, ready.guest, ready.permit, ready.survey, transcript).await;
    drop(ready.write_turn);
    conclude(services, id, outcome).await;
    None
}
