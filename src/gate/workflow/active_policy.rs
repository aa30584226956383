//! The policy as its file has it now. Each change is audited, and each fault is reported once.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::fleet::Fleet;
use crate::gate::policy::{PolicyFile, Rules};
use crate::gate::records::Ledger;
use crate::host::digest::Digest;
use crate::model::Result;

pub struct ActivePolicy {
    fleet: Arc<Fleet>,
    ledger: Arc<Ledger>,
    state: Mutex<State>,
}

struct State {
    file: PolicyFile,
    audited: Digest,
    reported_fault: Option<String>,
}

impl ActivePolicy {
    pub fn open(fleet: Arc<Fleet>, ledger: Arc<Ledger>) -> Result<Self> {
        let audited = ledger.audit.last_policy()?.unwrap_or(Digest::of(b""));
        let state = State { file: PolicyFile::new(&fleet.settings()), audited, reported_fault: None };
        Ok(Self { fleet, ledger, state: Mutex::new(state) })
    }

    /// Without a watch, a change is still noticed at the next request.
    pub fn watch(self: &Arc<Self>) {
        let policy = self.clone();
        let look = move || {
            let policy = policy.clone();
            tokio::task::spawn_blocking(move || policy.rules());
        };
        look();
        if let Err(error) = self.state.lock().file.watch(look) {
            tracing::debug!("cannot watch the policy: {error}");
        }
    }

    /// Returns the rules in force. This call blocks.
    pub fn rules(&self) -> Rules {
        let state = &mut *self.state.lock();
        let rules = state.file.rules();
        if state.reported_fault != rules.fault {
            state.reported_fault.clone_from(&rules.fault);
            if let Some(fault) = &rules.fault {
                self.fleet.warn(None, fault.clone());
            }
        }
        if state.audited != rules.digest {
            state.audited = rules.digest;
            tracing::info!("the policy has changed");
            self.fleet.tunnels().rules_changed();
            if let Err(error) = self.ledger.audit.record_policy(rules.digest) {
                tracing::error!("cannot write the audit log: {error}");
            }
        }
        rules
    }
}
