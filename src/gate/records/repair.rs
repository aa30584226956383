//! What the gate does about a catalog that has lost changes.
//!
//! An action that such a catalog lists as open may have been approved and run since, and a compensation
//! that it lists as ready may have been used. Neither may run again, so both become `unknown`.

use super::ledger::Ledger;
use super::machine::Step;
use crate::model::{ActionId, ErrorKind, Result};
use crate::store::{REPAIRED_SETTING, Store};

/// Runs before any action is resumed. If it is cut short, the next start runs it again.
pub fn close_actions_in_doubt(ledger: &Ledger, store: &Store) -> Result<()> {
    let catalog = &store.catalog;
    if catalog.setting::<bool>(REPAIRED_SETTING)?.is_none() {
        return Ok(());
    }
    ledger.audit.declare_repair()?;
    let mut in_doubt: Vec<ActionId> =
        ledger.open_records().into_iter().map(|record| record.action.id).collect();
    in_doubt.extend(catalog.actions_with("$.undo")?);
    for id in in_doubt {
        match ledger.apply(&id, Step::HistoryLost) {
            Ok(_) => {}
            // A record that cannot be read cannot run either.
            Err(error) if error.kind == ErrorKind::Damaged => tracing::warn!("{id}: {error}"),
            Err(error) => return Err(error),
        }
    }
    catalog.commit(|transaction| transaction.delete_setting(REPAIRED_SETTING))
}
