//! Tests of the gate that need no guest, and the records that they share.

mod layout;
mod secrets;

use std::time::Duration;

use serde_json::json;

use super::policy::{Place, Rules, Verdict};
use super::records::{Now, Prepared, Record, Step};
use super::secrets::Redactor;
use super::subject::Work;
use super::workflow::draft::Draft;
use crate::model::config::Config;
use crate::model::retention::Moment;
use crate::model::*;

pub fn at(elapsed: Duration) -> Now {
    Now { date: Timestamp::default() + elapsed, moment: Moment::default() + elapsed }
}

/// The record of a request by `asker` on the VM `billing`, where a critical action needs two other people.
pub fn drafted(request: ActRequest, redactor: Redactor) -> Result<Record> {
    drafted_as(Work::Command(request.command.clone().into()), None, request, redactor)
}

/// The same for something that the host holds.
pub fn drafted_at_boundary(work: Work) -> Record {
    let verdict = Verdict::given(Risk::High, "a rule".into(), 0);
    drafted_as(work, Some(verdict), ActRequest::default(), Redactor::default()).unwrap()
}

fn drafted_as(
    work: Work,
    verdict: Option<Verdict>,
    request: ActRequest,
    redactor: Redactor,
) -> Result<Record> {
    let rules = Rules::parse("policy.toml".as_ref(), b"approvers = { critical = 2 }\nself_approval = false")?;
    let place = Place::new(Name::default(), ImageConfig::default());
    let draft = Draft {
        subject: place.subject(request.cwd.as_deref(), work)?,
        input: None,
        request,
        verdict,
        by: "asker".into(),
        by_operator: false,
        amends: None,
        vm_id: VmId::from_random([1; 8]),
        vm: "billing".parse()?,
        place,
        lineage: Vec::new(),
    };
    draft.into_record(&rules, &Config::default(), redactor, at(Duration::ZERO))
}

/// A dry run that passed and changed nothing, with the scripts for deciders and those for anyone.
pub fn prepared_with(exact: Vec<Script>, redacted: Vec<Script>) -> Step {
    let evidence = |scripts: Vec<Script>| -> Evidence {
        let dry_run = json!({
            "outcome": "passed", "summary": "passed", "stdout": "", "stderr": "", "dropped_bytes": 0,
            "changes": FileChanges::default(), "connections": [],
        });
        let snapshot = SnapshotId::from_random([2; 8]);
        let evidence = json!({
            "gathered_at": Timestamp::default(), "snapshot": snapshot, "restored_ms": 0, "dry_run": dry_run,
            "scripts": scripts,
        });
        serde_json::from_value(evidence).unwrap()
    };
    Step::Prepared(Box::new(Prepared {
        evidence: evidence(redacted),
        exact_evidence: evidence(exact),
        bindings: Vec::new(),
        observed: None,
        undo_bindings: Vec::new(),
        undo_observed: None,
        earlier: Vec::new(),
    }))
}
