//! Records what a guest asks for at the boundary, and waits with its client for the decision.

use std::sync::Arc;

use bytes::Bytes;
use tokio::task::block_in_place;

use super::driver;
use crate::gate::policy::Verdict;
use crate::gate::records::Record;
use crate::gate::subject::{Input, Subject, Work};
use crate::gate::workflow::draft::Draft;
use crate::gate::workflow::services::{Actor, Services};
use crate::gate::workflow::waiting_rooms::Seat;
use crate::gate::workflow::{intake, places};
use crate::model::*;

pub struct Asked {
    pub work: Work,
    pub body: Option<Bytes>,
    pub verdict: Verdict,
    pub compensate: Option<String>,
}

/// Returns the new action, or the open one that this repeats.
pub fn admit(services: &Arc<Services>, vm: &VmId, asked: Asked) -> Result<ActionId> {
    let fleet = &services.fleet;
    fleet.store.health()?;
    fleet.check_can_act(vm)?;
    let vm = fleet.vm(&vm.clone().into())?;
    let actor = Actor::in_guest(&vm);
    let draft = Draft {
        subject: Subject {
            cwd: None,
            user: None,
            work: asked.work,
            input: asked.body.as_deref().map(Input::of),
        },
        input: None,
        request: ActRequest { compensate: asked.compensate, ..ActRequest::default() },
        verdict: Some(asked.verdict),
        by: actor.name(),
        by_operator: false,
        amends: None,
        vm_id: vm.id.clone(),
        vm: vm.name.clone(),
        place: places::likely_place_of(fleet, &vm),
        lineage: fleet.lineage(&vm.id),
    };
    block_in_place(|| {
        // Otherwise a retry could join an approval that is void and that its driver has not yet ended.
        for record in services.ledger.open_records_of(&vm.id) {
            if let Some(step) = driver::voiding(services, &record) {
                let _ended_meanwhile = services.ledger.apply(&record.action.id, step);
            }
        }
        let record = intake::make_record(services, draft)?;
        let admit = |record| services.ledger.admit(record, &actor.from);
        intake::start(services, record, asked.body, admit, driver::drive)
    })
}

/// Returns the record once the action is approved and its delay is over, or once it has ended.
pub async fn wait_for_decision(services: &Services, id: &ActionId, seat: &Seat) -> Result<Record> {
    let decided = services.ledger.wait_for(id, |record| !record.action.is_waiting());
    let displaced =
        || Err(Error::conflict(format!("later retries have taken its place in the wait for {id}")));
    seat.displaced.run_until_cancelled(decided).await.unwrap_or_else(displaced)
}

/// What the client is told of an action that ended without being carried out.
pub fn refusal(action: &Action) -> Error {
    let id = &action.id;
    let by = action.decided_by.as_ref().map(|by| format!(" by {by}")).unwrap_or_default();
    let why = action.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    match action.state {
        ActionState::Denied | ActionState::Cancelled => {
            Error::new(ErrorKind::Forbidden, format!("{id} was {}{by}{why}", action.state))
        }
        ActionState::Expired => Error::new(ErrorKind::Forbidden, format!("{id} has expired{why}")),
        ActionState::Unknown => Error::unavailable(format!("{id} has an unknown outcome{why}")),
        _ => Error::unavailable(format!("{id} has failed{why}")),
    }
}
