//! A connection that no egress rule allows, and that waits for a person to allow it once, for a time or always.

use std::sync::Arc;

use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use super::admission::{self, Asked};
use super::driver::voiding;
use crate::gate::policy::Verdict;
use crate::gate::records::{Record, Step};
use crate::gate::subject::Work;
use crate::gate::workflow::services::Services;
use crate::model::units::Limit;
use crate::model::*;

/// How many of a VM's latest actions are searched for a denial.
const LOOKED_AT: u32 = 32;

/// The token is cancelled when a permission for a time ends.
pub async fn ask(services: &Arc<Services>, vm: &VmId, to: &Destination) -> Result<CancellationToken> {
    let id = find_or_admit(services, vm, to)?;
    let seat = services.waiting_rooms.take_seat(&id);
    let mut record = admission::wait_for_decision(services, &id, &seat).await?;
    if record.action.state == ActionState::Running && allow_for(&record).is_none() {
        // Every connection that waits now passes, since a client may have opened one for each kind of address.
        let step = voiding(services, &record).unwrap_or(Step::Allow(None));
        if let Err(error) = services.ledger.apply(&id, step)
            && error.kind != ErrorKind::Conflict
        {
            return Err(error);
        }
    }
    record = services.ledger.wait_for(&id, |record| record.action.started_at.is_some()).await?;
    match (record.action.state, allow_for(&record)) {
        (ActionState::Running, _) => Ok(seat.room.ended.clone()),
        (ActionState::Succeeded, None) => Ok(CancellationToken::new()),
        // The VM has a rule of its own now, and taking that away must cut the connection.
        (ActionState::Succeeded, Some(Limit::Never)) => {
            let ended = CancellationToken::new();
            ended.cancel();
            Ok(ended)
        }
        _ => Err(admission::refusal(&record.action)),
    }
}

fn allow_for(record: &Record) -> Option<Limit> {
    record.action.connection.as_ref()?.allow_for
}

fn find_or_admit(services: &Arc<Services>, vm: &VmId, to: &Destination) -> Result<ActionId> {
    let work = Work::Connect(to.to_string());
    let digest = work.command_digest();
    let is_same = |record: &Record| record.action.connection.is_some() && record.command_digest == digest;
    let is_in_force = |record: &Record| is_same(record) && voiding(services, record).is_none();
    if let Some(open) = services.ledger.open_records_of(vm).into_iter().find(is_in_force) {
        return Ok(open.action.id);
    }
    services.rate_limit.check(&services.fleet, vm)?;
    // A program that tries again and again must not call a person each time.
    let window = services.fleet.settings().config.gate.retry_window.0;
    let latest = block_in_place(|| services.ledger.of_vm(vm, LOOKED_AT))?.into_iter().find(is_same);
    if let Some(Record { action, .. }) = latest
        && action.state == ActionState::Denied
        && action.ended_at.is_some_and(|at| services.ledger.now().date.since(at) < window)
    {
        return Err(admission::refusal(&action));
    }
    let verdict = Verdict::given(Risk::High, "no egress rule allows this connection".into(), 0);
    admission::admit(services, vm, Asked { work, body: None, verdict, compensate: None })
}
