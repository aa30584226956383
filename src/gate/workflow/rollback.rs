//! A rollback undoes only what is inside a VM. This says which actions it may have left standing.

use super::services::{Actor, Services};
use crate::gate::records::Entry;
use crate::model::{AuditEvent, Restore, RestoreRequest, Result, VmRef};
use crate::present;

const LOOKED_AT: u32 = 1000;

/// Wakes a VM, or rolls it back with a warning and an entry in the audit log.
pub async fn restore(
    services: &Services,
    vm: &VmRef,
    request: RestoreRequest,
    actor: &Actor,
) -> Result<Restore> {
    let fleet = &services.fleet;
    let Some(id) = request.snapshot.clone() else { return fleet.restore(vm, request).await };
    let taken_at =
        fleet.snapshots_of(vm)?.iter().find(|snapshot| snapshot.id == id).map(|snapshot| snapshot.created_at);
    let mut restore = fleet.restore(vm, request).await?;
    let name = restore.full_name();
    restore.warnings = vec![format!("{name} was rolled back to {id}, but effects outside the VM remain")];
    match services.ledger.of_vm(&restore.vm_id, LOOKED_AT) {
        Ok(records) => {
            let actions = records.iter().map(|record| &record.action);
            restore.warnings.extend(present::not_undone(actions, taken_at.unwrap_or_default()));
        }
        Err(error) => tracing::warn!("{error}"),
    }
    let warning = restore.warnings.join("; ");
    let entry = Entry::new(AuditEvent::RolledBack, Some(actor.name()), Some(&actor.from));
    let entry =
        entry.about_vm(name, Some(restore.vm_id.clone())).with_detail(services.redactor().text(&warning));
    services.ledger.audit.append_lazily(entry);
    if restore.warnings.len() > 1 {
        fleet.warn(Some(&restore.vm_id), warning);
    }
    Ok(restore)
}
