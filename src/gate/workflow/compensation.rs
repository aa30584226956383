//! Runs the command that undoes an action, if it is still what was approved.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;

use super::driver::conclude;
use super::permit::Permit;
use super::run::Run;
use super::services::{Actor, Services};
use crate::gate::evidence::{changed_files, is_library, name_a_few};
use crate::gate::records::{Job, Record, Step, check_compensable};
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
    let refusal = |why: String| {
        Error::conflict(services.redactor().text(&why))
            .safe("nothing was run")
            .hint(format!("put it back, or ask afresh with torpor act {}", action.vm_name()))
    };
    let other_code = find_other_code(services, &record, undo, epoch).await?;
    let mut permit = Permit::issue(fleet, &action.namespace, &undo.allowance).await?;
    if let Some(request) = &action.request {
        // One line of policy undoes every request of its rule, and so must be told which this was.
        let facts = [
            ("TORPOR_REQUEST_URL", &request.url),
            ("TORPOR_REQUEST_BODY", &request.body),
            ("TORPOR_REPLY", &action.stdout),
        ];
        permit.variables.extend(facts.map(|(name, value)| (name.into(), value.replace('\0', ""))));
    }
    let guest = fleet.guest_in_epoch(&action.vm_id, epoch).await?;
    let changed = changed_files(&guest, undo, &undo.bindings).await?;
    if !changed.is_empty() {
        return Err(refusal(format!("{} changed after it was approved", name_a_few(&changed))));
    }
    if !other_code.is_empty() {
        return Err(refusal(format!("{} would now run, and was not approved", name_a_few(&other_code))));
    }
    let record = services.ledger.apply_from(id, Step::Compensate { by: actor.name(), epoch }, &actor.from)?;
    let recorder = services.transcripts.open(&record.undo_tag());
    conclude(services, id, Run::start(services, &record, guest, permit, None, recorder).await).await;
    Ok(())
}

/// Repeats the compensation's dry run, and returns the code that it would run though nobody has seen it.
///
/// The first dry run may have stopped early, for want of something that only the real command makes. The
/// approver was told so. Only code that takes the place of approved code, by its name, counts then.
async fn find_other_code(
    services: &Services,
    record: &Record,
    undo: &Job,
    epoch: u64,
) -> Result<Vec<String>> {
    let Some(approved) = &undo.observed else { return Ok(Vec::new()) };
    let vm = &record.action.vm_id;
    let snapshot = services.fleet.snapshot(&vm.clone().into(), Cause::Action).await?.id;
    let guest = services.fleet.guest_in_epoch(vm, epoch).await?;
    let mut other = services.rehearsal(record, undo).find_other_code(&snapshot, &guest).await?.now_run;
    if !approved.has_succeeded {
        let name = |path: &String| Path::new(path).file_name().map(OsString::from);
        let approved_names: HashSet<_> = approved.all.iter().map(name).collect();
        other.retain(|path| !is_library(path) && approved_names.contains(&name(path)));
    }
    Ok(other)
}
