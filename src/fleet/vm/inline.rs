//! Answers the requests that need no operation, so that they wait for none.

use std::sync::Arc;

use tokio::sync::RwLock;
use tokio::task::JoinSet;

use super::recorder::Recorder;
use crate::fleet::record::VmRecord;
use crate::fleet::request::{Arrival, Connection, Envelope, Outcome, Request, ScheduleChange};
use crate::guest::Guest;
use crate::host;
use crate::model::{Conditions, Error, Phases, Restore, Result, Temperature, Tier};

/// It returns at once. A request that has to commit does so on a task in `commits`.
pub fn answer(
    recorder: &Arc<Recorder>,
    connections: &Arc<RwLock<()>>,
    commits: &mut JoinSet<()>,
    envelope: Envelope,
) {
    let record = recorder.record();
    let shared = &recorder.services.shared;
    let idle = shared.idle_tracker(&record.id);
    let outcome = match envelope.request {
        Request::SetSchedule(change) => {
            let recorder = recorder.clone();
            while commits.try_join_next().is_some() {}
            commits.spawn(async move { envelope.reply.send(set_schedule(&recorder, change).await) });
            return;
        }
        Request::Wake(arrival) => {
            idle.note_activity();
            Ok(Outcome::Restore(Box::new(already_running(&record, arrival))))
        }
        Request::Connect(connect) => {
            if connect.wake.is_some() {
                idle.note_activity();
            }
            connection(shared.registry.running(&record.id).map(|running| running.guest), connections)
        }
        _ => Err(Error::failed("that request needs an operation")),
    };
    envelope.reply.send(outcome);
}

/// Hands a session out. Only an operation that ends the session ever waits for `connections`.
pub fn connection(guest: Option<Guest>, connections: &Arc<RwLock<()>>) -> Result<Outcome> {
    match (guest, connections.clone().try_read_owned()) {
        (Some(guest), Ok(in_use)) => Ok(Outcome::Connection(Connection::new(guest, in_use))),
        _ => Err(Error::unavailable("its guest has just gone").hint("the same again")),
    }
}

async fn set_schedule(recorder: &Recorder, change: ScheduleChange) -> Result<Outcome> {
    let mut draft = recorder.draft().await;
    let idle = recorder.services.shared.idle_tracker(&draft.record.id);
    match change {
        ScheduleChange::StayAwakeUntil(until) => {
            draft.record.schedule.awake_until = until;
            draft.commit().await?;
            idle.set_asked_to_sleep(false);
        }
        ScheduleChange::WakeAt(at) => {
            draft.record.schedule.wakes_at = Some(at);
            draft.record.schedule.awake_until = None;
            draft.commit().await?;
        }
    }
    Ok(Outcome::Done)
}

/// The report of a wake that had nothing to restore. Its latency is the time that the request waited.
pub fn already_running(record: &VmRecord, arrival: Arrival) -> Restore {
    let blocked = record.lifecycle.blocked();
    let of_last_wake = record.last_wake.as_ref().map(|wake| &wake.checks);
    let latency_ms = millis(arrival.at.elapsed());
    Restore {
        vm_id: record.id.clone(),
        name: record.name.clone(),
        namespace: record.namespace.clone(),
        at: host::now(),
        latency_ms,
        temperature: Temperature::Warm,
        phases: Phases { queue: latency_ms, ..Phases::default() },
        commit_ms: 0.0,
        conditions: Conditions {
            tier: Tier::Warm,
            cached_fraction: 1.0,
            memory_bytes: record.machine.memory_bytes,
            backend: record.machine.backend,
            accelerator: record.machine.accelerator,
            concurrent_restores: 0,
        },
        checks: blocked.map(|blocked| &blocked.checks).or(of_last_wake).cloned().unwrap_or_default(),
        blocked: blocked.map(|blocked| blocked.reason.clone()),
        already_running: true,
        warnings: Vec::new(),
    }
}

pub fn millis(duration: std::time::Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
