//! The risk gate: what a command may do, and who must agree before it runs.
//!
//! `machine` decides each step of an action, `ledger` commits it, and `drive` does the work in between.

mod evidence;
mod policy;
mod records;
mod secrets;
mod workflow;

use std::sync::Arc;

use parking_lot::Mutex;
pub use policy::file::{InForce, PolicyFile};
use records::ledger::Ledger;
use records::machine::Input;
use records::record::Record;
use records::record::redacted;
use records::{audit, repair};
use tokio::sync::{Semaphore, watch};
use workflow::intake;

use crate::fleet::Fleet;
use crate::host::{self, digest::Digest};
use crate::model::*;

/// Each takes a VM's worth of memory.
const DRY_RUNS_AT_ONCE: usize = 4;
const POLICY_SETTING: &str = "policy";

pub struct Gate {
    fleet: Arc<Fleet>,
    ledger: Mutex<Ledger>,
    /// With the digest that was last audited and the fault that was last reported. Lock it before `ledger`.
    policy: Mutex<(PolicyFile, Digest, Option<String>)>,
    rates: Mutex<intake::Rates>,
    dry_runs: Semaphore,
    changed: watch::Sender<()>,
}

fn no_such_action(id: &ActionId) -> Error {
    Error::not_found(format!("there is no action {id}")).hint("torpor actions")
}

/// The exact commands are for those who decide on them.
pub fn shown_to(caller: &Caller, action: Action) -> Action {
    if caller.may(Permission::Decide, &action.namespace) { action } else { redacted(&action) }
}

impl Gate {
    /// Takes up the actions that an earlier orchestrator left open. While the catalog is behind it only reads.
    pub fn open(fleet: Arc<Fleet>) -> Result<Arc<Self>> {
        let catalog = &fleet.store.catalog;
        let is_behind = fleet.store.health().is_err();
        let open = if is_behind { Vec::new() } else { catalog.actions::<Record>(0)? };
        let ledger = Ledger {
            audit: audit::Audit::open(catalog, &fleet.settings().home)?,
            open: open.into_iter().map(|record| (record.action.id.clone(), record)).collect(),
        };
        let audited = catalog.setting(POLICY_SETTING)?.unwrap_or(Digest::of(b""));
        let gate = Arc::new(Self {
            ledger: Mutex::new(ledger),
            policy: Mutex::new((PolicyFile::new(&fleet.settings()), audited, None)),
            rates: Mutex::default(),
            dry_runs: Semaphore::new(DRY_RUNS_AT_ONCE),
            changed: watch::Sender::default(),
            fleet,
        });
        if is_behind {
            return Ok(gate);
        }
        repair::close_actions_in_doubt(&gate)?;
        // A crash may have come between an action's end and this.
        gate.fleet.store.catalog.forget_history().unwrap_or_else(|error| tracing::warn!("{error}"));
        let open = Vec::from_iter(gate.ledger.lock().open.values().map(|record| record.action.clone()));
        for action in open {
            gate.publish(&action);
            if !gate.fleet.is_unreadable(&action.vm_id) {
                tokio::spawn(gate.clone().resume(action.id));
            }
        }
        gate.offer_guest_verbs();
        gate.watch_policy();
        tokio::spawn(gate.clone().sweep_forever());
        Ok(gate)
    }

    fn watch_policy(self: &Arc<Self>) {
        let gate = self.clone();
        let look = move || {
            let gate = gate.clone();
            tokio::task::spawn_blocking(move || gate.rules());
        };
        look();
        // Without a watch, a change is still noticed at the next request.
        self.policy
            .lock()
            .0
            .watch(look)
            .unwrap_or_else(|error| tracing::debug!("cannot watch the policy: {error}"));
    }

    /// The policy as its file has it now. It blocks.
    fn rules(&self) -> InForce {
        let (file, audited, reported) = &mut *self.policy.lock();
        let rules = file.in_force();
        if std::mem::replace(reported, rules.fault.clone()) != rules.fault {
            rules.fault.iter().for_each(|fault| self.warn(None, fault.clone()));
        }
        if std::mem::replace(audited, rules.digest) != rules.digest {
            tracing::info!("the policy has changed");
            let detail = format!("its file's BLAKE3 digest is {}", rules.digest);
            self.audit_aside(audit::entry(AuditEvent::PolicyChanged, None, Some(detail)));
            let noted =
                self.fleet.store.catalog.commit_lazily(|it| it.put_setting(POLICY_SETTING, &rules.digest));
            noted.unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        rules
    }

    fn warn(&self, vm_id: Option<VmId>, message: String) {
        tracing::warn!("{message}");
        self.fleet.bus.publish(Change::Warning(Notice { vm_id, message }));
    }

    pub async fn classify(self: &Arc<Self>, request: ClassifyRequest) -> Result<Rating> {
        let gate = self.clone();
        host::blocking(move || gate.rules().rate(&request)).await
    }

    /// Every open action and the latest `recent` of all, oldest first.
    pub fn actions(&self, recent: u32) -> Result<Vec<Action>> {
        let records = self.fleet.store.catalog.actions::<Record>(recent)?;
        records.into_iter().map(|record| Ok(repair::as_known(self, record)?.action)).collect()
    }

    pub fn action(&self, id: &ActionId) -> Result<Action> {
        Ok(self.record(id)?.action)
    }

    pub async fn wait(&self, id: &ActionId, until: Until) -> Result<Action> {
        let mut changed = self.changed.subscribe();
        loop {
            let action = self.action(id)?;
            if until.is_met_by(&action) || changed.changed().await.is_err() {
                return Ok(action);
            }
        }
    }

    /// With the last approval that it needs, the action goes on by itself.
    pub fn approve(&self, id: &ActionId, request: ApproveRequest, by: String) -> Result<Action> {
        let action = self.action(id)?;
        let approved = || {
            if action.state == ActionState::Pending {
                self.fleet.check_can_act(&action.vm_id).map_err(|it| it.safe("it is still pending"))?;
            }
            self.apply(id, Input::Approve { by, request })
        };
        Ok(approved().with_context(|| format!("cannot approve {id}"))?.action)
    }

    pub fn deny(&self, id: &ActionId, request: DenyRequest, by: String) -> Result<Action> {
        let denied = intake::checked_reason(request.reason)
            .and_then(|reason| self.apply(id, Input::Deny { by, reason }));
        Ok(denied.with_context(|| format!("cannot deny {id}"))?.action)
    }

    pub fn cancel(&self, id: &ActionId, request: DenyRequest, by: String) -> Result<Action> {
        let cancel = |reason| self.apply(id, Input::Cancel { by: Some(by), reason });
        Ok(intake::checked_reason(request.reason)
            .and_then(cancel)
            .with_context(|| format!("cannot cancel {id}"))?
            .action)
    }
}
