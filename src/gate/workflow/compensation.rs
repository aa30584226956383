//! Runs the command that undoes an action, if it is still what was approved.

use super::driver::conclude;
use super::permit::Permit;
use super::run::Run;
use super::services::{Actor, Services};
use crate::gate::evidence::{changed_files, name_a_few};
use crate::gate::records::{Step, check_compensable};
use crate::model::{ActionId, Cause, Error, Result};

/// Returns when the compensation has ended.
pub async fn compensate(services: &Services, id: &ActionId, actor: &Actor) -> Result<()> {
    let fleet = &services.fleet;
    let record = services.ledger.record(id)?;
    let action = &record.action;
    check_compensable(action)?;
    let undo =
        record.undo.as_ref().ok_or_else(|| Error::conflict("its compensating command is no longer kept"))?;
    let _awake = fleet.keep_awake(&action.vm_id, format!("the action {id}"));
    let epoch = fleet.check_can_act(&action.vm_id)?;
    if undo.needs_full_snapshot && !record.needs_approval() {
        // It was rated medium only because a snapshot can undo it.
        fleet.snapshot(&action.vm_id.clone().into(), Cause::Action).await?;
    }
    let permit = Permit::issue(fleet, &action.namespace, &undo.allowance).await?;
    let guest = fleet.guest_in_epoch(&action.vm_id, epoch).await?;
    let changed = changed_files(&guest, undo, &undo.bindings).await?;
    if !changed.is_empty() {
        let why =
            services.redactor().text(&format!("{} changed after it was approved", name_a_few(&changed)));
        return Err(Error::conflict(why)
            .safe("nothing was run")
            .hint(format!("put it back, or ask afresh with torpor act {}", action.vm_name())));
    }
    let record = services.ledger.apply_from(id, Step::Compensate { by: actor.name(), epoch }, &actor.from)?;
    let recorder = services.transcripts.open(&record.undo_tag());
    conclude(services, id, Run::start(services, &record, guest, permit, None, recorder).await).await;
    Ok(())
}
