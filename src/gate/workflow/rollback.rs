//! A rollback undoes only what is inside a VM. This says which actions it may have left standing.

use crate::gate::Gate;
use crate::gate::records::audit;
use crate::gate::records::record::{Record, redacted};
use crate::model::*;

const LOOKED_AT: u32 = 1000;
const NAMED: usize = 10;
const COMMAND_SHOWN: usize = 80;

impl Gate {
    /// Wakes a VM, or rolls it back with a warning and an entry in the audit log.
    pub async fn restore(&self, vm: &VmRef, request: RestoreRequest, by: String) -> Result<Restore> {
        let Some(id) = request.snapshot.clone() else { return self.fleet.restore(vm, request).await };
        let taken_at = self.fleet.snapshots_of(vm)?.iter().find(|it| it.id == id).map(|it| it.created_at);
        let mut restore = self.fleet.restore(vm, request).await?;
        let name = FullName { namespace: restore.namespace.clone(), name: restore.name.clone() };
        restore.warnings = vec![format!("{name} was rolled back to {id}, but effects outside the VM remain")];
        match self.fleet.store.catalog.actions_of::<Record>(&restore.vm_id, LOOKED_AT) {
            Ok(records) => restore.warnings.extend(standing(&records, taken_at.unwrap_or_default())),
            Err(error) => tracing::warn!("{error}"),
        }
        let warning = restore.warnings.join("; ");
        self.audit_aside(AuditEntry {
            namespace: Some(name.namespace),
            vm: Some(name.name),
            vm_id: Some(restore.vm_id.clone()),
            ..audit::entry(AuditEvent::RolledBack, Some(by), Some(warning.clone()))
        });
        if restore.warnings.len() > 1 {
            self.warn(Some(restore.vm_id.clone()), warning);
        }
        Ok(restore)
    }
}

/// The riskiest first.
fn standing(records: &[Record], since: Timestamp) -> Vec<String> {
    let ran_since = |it: &&Action| it.started_at.is_some() && it.ended_at.is_none_or(|at| at >= since);
    let actions = records.iter().map(|record| &record.action).filter(ran_since);
    let mut actions = Vec::from_iter(actions.filter(|it| it.risk > Risk::Low));
    actions.sort_by_key(|action| std::cmp::Reverse(action.risk));
    let named = actions.iter().take(NAMED).map(|action| {
        let Action { id, risk, state, command, .. } = redacted(action);
        let undo = if action.can_be_compensated() {
            format!(" (to undo it: torpor compensate {id})")
        } else {
            String::new()
        };
        let command = text::shorten(&command, COMMAND_SHOWN);
        format!(
            "{id} ({risk}, {state}) ran since then, and is not run again: {}{undo}",
            text::escape(&command)
        )
    });
    let more =
        actions.len().checked_sub(NAMED + 1).map(|more| format!("{} more ran: torpor actions", more + 1));
    named.chain(more).collect()
}
