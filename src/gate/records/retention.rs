//! Looks after what the gate has stored: lets it go in time, renews it, exports it and checks it.

use std::sync::Arc;
use std::time::Duration;

use crate::gate::Gate;
use crate::gate::records::audit;
use crate::gate::records::machine::Input;
use crate::gate::records::record::Record;
use crate::host;
use crate::model::*;

const BETWEEN_SWEEPS: Duration = Duration::from_secs(3600);
const SWEPT_AT_ONCE: u32 = 100;

impl Gate {
    pub(in crate::gate) async fn sweep_forever(self: Arc<Self>) {
        loop {
            let gate = self.clone();
            match host::blocking(move || gate.sweep()).await {
                Ok(SWEPT_AT_ONCE) => continue,
                Ok(_) => {}
                Err(error) => tracing::warn!("cannot clear old actions: {error}"),
            }
            tokio::time::sleep(BETWEEN_SWEEPS).await;
        }
    }

    /// Returns how many it dealt with.
    fn sweep(&self) -> Result<u32> {
        let (ledger, catalog, now) =
            (&mut *self.ledger.lock(), &self.fleet.store.catalog, self.fleet.moment());
        let due = catalog.actions_due::<Record>(now, SWEPT_AT_ONCE)?;
        let (gone, kept): (Vec<_>, Vec<_>) =
            due.iter().partition(|it| it.forget_at.is_some_and(|at| at <= now));
        kept.iter().try_for_each(|it| self.apply_in(ledger, &it.action.id, Input::Tick).map(drop))?;
        if !gone.is_empty() {
            catalog.commit(|transaction| {
                gone.iter().try_for_each(|it| transaction.delete_action(&it.action.id))
            })?;
            catalog.forget_history()?;
        }
        Ok(due.len() as u32)
    }

    /// Keeps an ended action's evidence, with its snapshots, for the retention maximum from now.
    pub async fn renew(&self, id: &ActionId, by: String) -> Result<Action> {
        let keep = self.fleet.settings().config.retention.maximum.0;
        let renewed = self.apply(id, Input::Renew { by, keep });
        let record = renewed.with_context(|| format!("cannot renew the evidence of {id}"))?;
        match self.fleet.keep_as_evidence(&record.action.vm_id, record.snapshots).await {
            // Its snapshots went with its VM.
            Err(error) if error.kind == ErrorKind::NotFound => {}
            outcome => outcome.with_context(|| format!("cannot renew the snapshots of {id}"))?,
        }
        Ok(record.action)
    }

    /// Some of the audit log's lines after `after`, each with its number. None at the end.
    pub fn audit_lines(&self, after: u64) -> Result<Vec<(u64, String)>> {
        self.fleet.store.catalog.audit_lines(after, audit::PAGE)
    }

    /// Checks the fleet's store, and then the audit log.
    pub async fn verify(self: &Arc<Self>) -> Result<VerifyReport> {
        let (mut report, gate) = (self.fleet.verify().await?, self.clone());
        let findings = host::blocking(move || {
            let head = gate.ledger.lock().audit.head();
            audit::verify(&gate.fleet.store.catalog, &head)
        });
        let findings = findings.await.unwrap_or_else(|error| audit::Findings {
            problems: vec![format!("the audit log is unreadable: {error}")],
            declared_losses: Vec::new(),
        });
        report.ok &= findings.problems.is_empty();
        for (details, repaired) in [(findings.problems, false), (findings.declared_losses, true)] {
            let problem = |detail| Problem { snapshot: None, vm: None, detail, repaired };
            report.problems.extend(details.into_iter().map(problem));
        }
        Ok(report)
    }
}
