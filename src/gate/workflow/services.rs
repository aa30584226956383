//! What every part of the workflow uses.

use std::sync::Arc;

use bytes::Bytes;

use super::active_policy::ActivePolicy;
use super::rate_limit::RateLimit;
use super::transcripts::Transcripts;
use crate::fleet::Fleet;
use crate::gate::evidence::{DryRuns, Rehearsal};
use crate::gate::records::{Job, Ledger, Record};
use crate::gate::secrets::{Redacted, Redactor};
use crate::model::{Caller, Error, Result};

pub struct Services {
    pub fleet: Arc<Fleet>,
    pub ledger: Arc<Ledger>,
    pub policy: Arc<ActivePolicy>,
    pub rate_limit: RateLimit,
    pub transcripts: Transcripts,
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

    pub fn input_of(&self, record: &Record, job: &Job) -> Result<Option<Bytes>> {
        self.ledger.inputs.read(&record.action.id, job.subject.input)
    }

    pub fn rehearsal<'a>(&'a self, record: &'a Record, job: &'a Job) -> Result<Rehearsal<'a>> {
        Ok(Rehearsal {
            fleet: &self.fleet,
            turns: &self.dry_runs,
            record,
            job,
            input: self.input_of(record, job)?,
        })
    }
}
