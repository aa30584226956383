//! The one state machine of an action. It is pure: the ledger commits what it decides.
//!
//! A command is started only after `Launch` has been committed, and an action accepts one `Launch` in
//! its life. That is all of "at most once".

mod answers;
#[cfg(test)]
mod tests;

use std::time::Duration;

use crate::gate::records::record::{Binding, Launch, Record, redacted};
use crate::host::digest::Digest;
use crate::model::ActionState::*;
use crate::model::retention::Moment;
use crate::model::*;

/// Nobody could cancel while no orchestrator ran, so a delay gets at least this much after a start.
const DELAY_AFTER_RESTART: Duration = Duration::from_secs(60);
const MOST_EARLIER: usize = 10;
const MOST_REQUESTERS: usize = 16;

#[derive(Debug, Clone, Copy)]
pub struct Now {
    /// For people.
    pub date: Timestamp,
    /// For deadlines, which a change of the host's date must not shorten.
    pub moment: Moment,
}

#[derive(Debug, Clone)]
pub enum Input {
    /// An identical request.
    Merge {
        by: String,
        key: Option<(Digest, String)>,
    },
    Prepared(Box<Prepared>),
    /// The same command started or ended on a relative.
    RanElsewhere(EarlierRun),
    Approve {
        by: String,
        request: ApproveRequest,
    },
    Deny {
        by: String,
        reason: Option<String>,
    },
    Cancel {
        by: Option<String>,
        reason: Option<String>,
    },
    /// The deadline may have come.
    Tick,
    /// A new orchestrator has taken it up.
    Restarted,
    /// The catalog has lost changes, so later steps than the recorded ones may have been taken.
    HistoryLost,
    /// Files that the approval depends on differ in this fresh snapshot.
    Drifted {
        snapshot: SnapshotId,
        detail: String,
    },
    /// It was approved but cannot start now, so a person must decide again.
    Postponed(String),
    /// It cannot be prepared or started.
    Abandoned(String),
    Launch {
        epoch: u64,
        snapshot: Option<SnapshotId>,
    },
    /// The command, or its compensation, has ended.
    Finished(Box<Outcome>),
    Compensate {
        by: String,
        epoch: u64,
    },
    Renew {
        by: String,
        keep: Duration,
    },
}

#[derive(Debug, Clone)]
pub struct Prepared {
    pub evidence: Evidence,
    pub bindings: Vec<Binding>,
    pub undo_bindings: Vec<Binding>,
    pub earlier: Vec<EarlierRun>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub enum End {
    Exited(i32),
    /// It is certain that nothing was started.
    NotStarted,
    #[default]
    Unknown,
}

#[derive(Debug, Clone, Default)]
pub struct Outcome {
    pub end: End,
    pub detail: Option<String>,
    pub stdout: String,
    pub stderr: String,
    pub dropped_bytes: u64,
    pub changes: Option<FileChanges>,
    /// The compensation's scripts as the command left them.
    pub undo_bindings: Option<Vec<Binding>>,
}

/// What the audit log is told of a step.
#[derive(Debug, Clone, PartialEq)]
pub struct Note {
    pub event: AuditEvent,
    pub by: Option<String>,
    pub detail: Option<String>,
}

pub fn note(event: AuditEvent, by: Option<String>, detail: Option<String>) -> Option<Note> {
    Some(Note { event, by, detail })
}

impl Record {
    /// An input that is refused changes nothing.
    pub fn step(&mut self, input: Input, now: Now) -> Result<Option<Note>> {
        let is_due = self.deadline.is_some_and(|deadline| deadline <= now.moment);
        let is_about_to_start = match self.action.state {
            Preparing => self.action.approvals_needed == 0,
            Running => self.launches == 0,
            _ => false,
        };
        Ok(match (input, self.action.state) {
            (Input::Merge { by, key }, Preparing | Pending | Delayed) => self.merge(by, key),
            (Input::Prepared(prepared), Preparing) if !is_about_to_start => self.prepared(*prepared, now),
            (Input::RanElsewhere(run), Preparing | Pending | Delayed) => {
                self.add_earlier(run);
                None
            }
            (Input::Approve { by, request }, Pending) if !is_due => self.approve(by, request, now)?,
            (Input::Approve { .. }, Pending) => return Err(refusal("its time for an answer has run out")),
            (Input::Deny { by, reason }, Pending | Delayed) => {
                self.refuse(Denied, AuditEvent::Denied, Some(by), reason, now)
            }
            (Input::Cancel { by, reason }, Preparing | Pending | Delayed) => {
                self.refuse(Cancelled, AuditEvent::Cancelled, by, reason, now)
            }
            (Input::Tick | Input::Restarted, Pending) if is_due => {
                self.expire("nobody answered in time", now)
            }
            (Input::Tick, Delayed) if is_due => {
                self.release(now);
                None
            }
            (Input::Tick, _) if is_due && !self.action.is_open() => {
                self.drop_evidence();
                None
            }
            (Input::Restarted, Preparing | Running) if is_due && self.launches == 0 => self.went_stale(now),
            (Input::Restarted, Delayed) => self.resume_delay(now),
            (Input::Tick | Input::Restarted, _) => None,
            (Input::HistoryLost, _) => self.lose_history(now),
            (Input::Drifted { snapshot, detail }, Running) if is_about_to_start => {
                self.void_approvals(Preparing, &detail);
                self.deadline = Some(now.moment + self.terms.approval_timeout);
                self.keep_as_evidence(snapshot);
                note(AuditEvent::Drifted, None, Some(detail))
            }
            (Input::Postponed(detail), Running) if is_about_to_start => {
                self.void_approvals(Pending, &detail);
                self.ask(now)
            }
            (Input::Abandoned(detail), Preparing | Running) if self.launches == 0 => {
                self.end(Failed, Some(detail.clone()), now);
                note(AuditEvent::Ended, None, Some(detail))
            }
            (Input::Launch { epoch, snapshot }, _) if is_about_to_start => self.launch(epoch, snapshot, now),
            (Input::Finished(outcome), Running) if self.launch.is_some() => self.finish(*outcome, now),
            (Input::Finished(outcome), _) if self.launch.is_some() => self.finish_undo(*outcome, now),
            (Input::Compensate { by, epoch }, _) => self.compensate(by, epoch)?,
            (Input::Renew { by, keep }, _) => self.renew(by, keep, now)?,
            (Input::Approve { .. } | Input::Deny { .. }, Preparing) => {
                return Err(
                    refusal("its evidence is still being gathered").hint("the same again in a moment")
                );
            }
            (_, state) => return Err(refusal(&format!("its state is {state}"))),
        })
    }

    fn merge(&mut self, by: String, key: Option<(Digest, String)>) -> Option<Note> {
        if let Some((digest, shown)) = key {
            (self.key, self.action.key) = (Some(digest), Some(shown));
        }
        let others = &mut self.action.also_requested_by;
        if by != self.action.requested_by && !others.contains(&by) && others.len() < MOST_REQUESTERS {
            others.push(by.clone());
        }
        note(AuditEvent::Merged, Some(by), None)
    }

    fn prepared(&mut self, prepared: Prepared, now: Now) -> Option<Note> {
        self.keep_as_evidence(prepared.evidence.snapshot.clone());
        self.action.evidence = Some(prepared.evidence);
        prepared.earlier.into_iter().for_each(|run| self.add_earlier(run));
        for (job, bindings) in [(&mut self.job, prepared.bindings), (&mut self.undo, prepared.undo_bindings)]
        {
            if let Some(job) = job {
                job.bindings = bindings;
            }
        }
        self.ask(now)
    }

    fn add_earlier(&mut self, run: EarlierRun) {
        let earlier = &mut self.action.earlier;
        // A run's end is news, and its start arriving late is not.
        match earlier.iter_mut().find(|it| it.action == run.action) {
            Some(known) if run.state.has_ended() => *known = run,
            Some(_) => {}
            None => earlier.push(run),
        }
        earlier.sort_by_key(|it| it.started_at);
        earlier.drain(..earlier.len().saturating_sub(MOST_EARLIER));
    }

    fn keep_as_evidence(&mut self, snapshot: SnapshotId) {
        if self.action.risk >= Risk::High && !self.snapshots.contains(&snapshot) {
            self.snapshots.push(snapshot.clone());
        }
        self.action.snapshot = Some(snapshot);
    }

    fn ask(&mut self, now: Now) -> Option<Note> {
        let (action, timeout) = (&mut self.action, self.terms.approval_timeout);
        (action.state, action.revision) = (Pending, action.revision + 1);
        (action.expires_at, self.deadline) = (Some(now.date + timeout), Some(now.moment + timeout));
        note(AuditEvent::Pending, None, action.evidence.as_ref().map(|it| it.dry_run.summary.clone()))
    }

    fn void_approvals(&mut self, state: ActionState, why: &str) {
        let action = &mut self.action;
        (action.state, action.detail) = (state, Some(why.into()));
        (action.approvals, action.decided_by, action.runs_at) = (Vec::new(), None, None);
    }

    fn delay(&mut self, delay: Duration, now: Now) {
        (self.action.state, self.action.runs_at) = (Delayed, Some(now.date + delay));
        self.deadline = Some(now.moment + delay);
    }

    fn resume_delay(&mut self, now: Now) -> Option<Note> {
        let due = self.deadline.unwrap_or_default();
        if now.moment.since(due) >= self.terms.approval_timeout {
            return self.went_stale(now);
        }
        let least = self.terms.delay.min(DELAY_AFTER_RESTART);
        if due.since(now.moment) < least {
            self.delay(least, now);
        }
        None
    }

    /// Nothing stands between it and its last checks any more.
    fn release(&mut self, now: Now) {
        (self.action.state, self.deadline) = (Running, Some(now.moment + self.terms.approval_timeout));
    }

    fn went_stale(&mut self, now: Now) -> Option<Note> {
        self.expire("no orchestrator ran for so long that it went stale", now)
    }

    /// Whatever could still run may have run already, so it never runs again.
    fn lose_history(&mut self, now: Now) -> Option<Note> {
        let why = "the catalog lost its latest changes, so it may have run".to_owned();
        let was_open = !self.action.state.has_ended();
        let could_compensate = self.undo.take().is_some();
        if could_compensate && let Some(compensation) = &mut self.action.compensation {
            compensation.state = UndoState::Unknown;
            compensation.detail = Some(why.clone());
        }
        self.launch = None;
        if was_open {
            self.action.runs_at = None;
            self.end(Unknown, Some(why.clone()), now);
            note(AuditEvent::Ended, None, Some(why))
        } else if could_compensate {
            note(AuditEvent::CompensationEnded, None, Some(format!("unknown: {why}")))
        } else {
            None
        }
    }

    fn expire(&mut self, why: &str, now: Now) -> Option<Note> {
        self.end(Expired, Some(why.into()), now);
        note(AuditEvent::Expired, None, Some(why.into()))
    }

    fn launch(&mut self, epoch: u64, snapshot: Option<SnapshotId>, now: Now) -> Option<Note> {
        snapshot.into_iter().for_each(|snapshot| self.keep_as_evidence(snapshot));
        (self.action.state, self.action.started_at, self.deadline) = (Running, Some(now.date), None);
        (self.launch, self.launches) = (Some(Launch { tag: self.action.id.to_string(), epoch }), 1);
        note(AuditEvent::Started, None, None)
    }

    fn finish(&mut self, outcome: Outcome, now: Now) -> Option<Note> {
        let action = &mut self.action;
        let state = match outcome.end {
            End::Exited(status) => {
                action.exit_code = Some(status);
                if status == 0 { Succeeded } else { Failed }
            }
            End::NotStarted => {
                action.started_at = None;
                Failed
            }
            End::Unknown => Unknown,
        };
        (action.stdout, action.stderr) = (outcome.stdout, outcome.stderr);
        (action.dropped_bytes, action.changes) = (outcome.dropped_bytes, outcome.changes);
        if let (Some(undo), Some(bindings)) = (&mut self.undo, outcome.undo_bindings) {
            undo.bindings = bindings;
        }
        self.end(state, outcome.detail.clone(), now);
        note(AuditEvent::Ended, None, outcome.detail)
    }

    fn end(&mut self, state: ActionState, detail: Option<String>, now: Now) {
        self.action = Action { state, detail, ended_at: Some(now.date), ..redacted(&self.action) };
        (self.job, self.launch) = (None, None);
        if self.action.started_at.is_none() {
            self.drop_undo();
        }
        self.keep_from(now);
    }

    fn keep_from(&mut self, now: Now) {
        let (evidence, record) =
            (self.terms.keep_evidence, self.terms.keep_record.max(self.terms.keep_evidence));
        (self.deadline, self.forget_at) = (Some(now.moment + evidence), Some(now.moment + record));
        self.action.evidence_kept_until = Some(now.date + evidence);
        self.action.kept_until = Some(now.date + record);
    }

    fn drop_undo(&mut self) {
        self.undo = None;
        let unused = |it: &&mut Compensation| matches!(it.state, UndoState::Ready | UndoState::Failed);
        if let Some(compensation) = self.action.compensation.as_mut().filter(unused) {
            compensation.state = UndoState::Lapsed;
        }
    }

    /// What stays is who asked for what, who agreed, and how it ended.
    fn drop_evidence(&mut self) {
        self.drop_undo();
        let action = &mut self.action;
        (action.evidence, action.changes, action.prompt, action.sources) = Default::default();
        (action.stdout, action.stderr, action.dropped_bytes) = Default::default();
        if let Some(compensation) = &mut action.compensation {
            (compensation.stdout, compensation.stderr) = Default::default();
        }
        (self.deadline, self.snapshots) = Default::default();
    }
}

fn refusal(why: &str) -> Error {
    Error::conflict(why).safe("nothing was run or changed")
}
