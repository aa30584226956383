//! What the gate does about a catalog that has lost changes.
//!
//! An action that such a catalog lists as open may have been approved and run since, and a compensation
//! that it lists as ready may have been used. Neither may run again, so both become `unknown`.

use crate::gate::Gate;
use crate::gate::records::audit;
use crate::gate::records::machine::Input;
use crate::gate::records::record::Record;
use crate::model::{AuditEvent, ErrorKind, Result};
use crate::store::REPAIRED_SETTING;

/// A record as it is to be shown. While the catalog is behind nothing can be committed, so this shows
/// what a repair will make of it.
pub(in crate::gate) fn as_known(gate: &Gate, mut record: Record) -> Result<Record> {
    if gate.fleet.store.health().is_err() {
        record.step(Input::HistoryLost, gate.now())?;
    }
    Ok(record)
}

/// Runs before any action is resumed. If it is cut short, the next start runs it again.
pub(in crate::gate) fn close_actions_in_doubt(gate: &Gate) -> Result<()> {
    let catalog = &gate.fleet.store.catalog;
    if catalog.setting::<bool>(REPAIRED_SETTING)?.is_none() {
        return Ok(());
    }
    let ledger = &mut *gate.ledger.lock();
    let detail = audit::describe_loss(catalog.last_audit_seq()?, ledger.audit.head().seq());
    let mut entry = audit::entry(AuditEvent::CatalogRepaired, None, detail);
    catalog.commit(|transaction| ledger.audit.append(transaction, &mut entry))?;
    ledger.audit.committed(&entry);

    let mut in_doubt = Vec::from_iter(ledger.open.keys().cloned());
    in_doubt.extend(catalog.actions_with("$.undo")?);
    for id in in_doubt {
        match gate.apply_in(ledger, &id, Input::HistoryLost) {
            // A record that cannot be read cannot run either.
            Err(error) if error.kind == ErrorKind::Damaged => tracing::warn!("{id}: {error}"),
            applied => drop(applied?),
        }
    }
    catalog.commit(|transaction| transaction.delete_setting(REPAIRED_SETTING))
}
