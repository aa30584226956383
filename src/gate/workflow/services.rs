//! What every part of the workflow uses.

use std::sync::Arc;

use bytes::Bytes;

use super::active_policy::ActivePolicy;
use super::rate_limit::RateLimit;
use super::transcripts::Transcripts;
use super::waiting_rooms::WaitingRooms;
use super::write_turns::WriteTurns;
use crate::fleet::Fleet;
use crate::gate::evidence::{DryRuns, Rehearsal};
use crate::gate::records::{Entry, Job, Ledger, Operation, Record};
use crate::gate::secrets::{Redacted, Redactor};
use crate::model::{AuditEvent, Caller, Error, Result, Vm};

pub struct Services {
    pub fleet: Arc<Fleet>,
    pub ledger: Arc<Ledger>,
    pub policy: Arc<ActivePolicy>,
    pub rate_limit: RateLimit,
    pub transcripts: Transcripts,
    pub waiting_rooms: WaitingRooms,
    pub write_turns: WriteTurns,
    dry_runs: DryRuns,
}

/// Who makes a request, and from where.
#[derive(Debug, Clone)]
pub struct Actor {
    pub caller: Caller,
    /// Where the request came from, for the audit log, such as "uid 1000, pid 4242".
    pub from: String,
}

impl Actor {
    /// Whatever runs in a VM. No person's name has a colon, so a guest cannot pass for one.
    pub fn in_guest(vm: &Vm) -> Self {
        let caller = Caller { name: format!("vm:{}", vm.full_name()), grants: Vec::new() };
        Self { caller, from: format!("inside {}", vm.id) }
    }

    pub fn name(&self) -> String {
        self.caller.name.clone()
    }
}

impl Services {
    pub fn open(fleet: Arc<Fleet>) -> Result<Self> {
        let ledger = Arc::new(Ledger::open(fleet.clone())?);
        let policy = Arc::new(ActivePolicy::open(fleet.clone(), ledger.clone())?);
        Ok(Self {
            fleet,
            ledger,
            policy,
            rate_limit: RateLimit::default(),
            transcripts: Transcripts::default(),
            waiting_rooms: WaitingRooms::default(),
            write_turns: WriteTurns::default(),
            dry_runs: DryRuns::default(),
        })
    }

    /// It knows the credentials that have been handed out so far, so take it just before it is used.
    pub fn redactor(&self) -> Redactor {
        Redactor::new(self.fleet.handed_out())
    }

    /// A failure as this action's `detail`.
    pub fn explain(&self, record: &Record, what: &str, error: &Error) -> Redacted {
        record.redactor(self.redactor()).failure(what, error)
    }

    pub fn audit_operation(&self, operation: &Operation, by: Option<String>, from: &str) {
        let entry = Entry::new(AuditEvent::Operation, by, Some(from));
        self.ledger.audit.append_lazily(entry.about_operation(operation, &self.redactor()));
    }

    pub fn input_of(&self, record: &Record, job: &Job) -> Result<Option<Bytes>> {
        self.ledger.inputs.read(&record.action.id, job.subject.input)
    }

    pub fn rehearsal<'a>(&'a self, record: &'a Record, job: &'a Job) -> Rehearsal<'a> {
        Rehearsal { fleet: &self.fleet, turns: &self.dry_runs, record, job, inputs: &self.ledger.inputs }
    }
}
