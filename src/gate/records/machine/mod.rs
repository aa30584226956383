//! The one state machine of an action. It is pure: the ledger commits what it decides.
//!
//! A command is started only after `Launch` has been committed, and an action accepts one `Launch` in
//! its life. That is all of "at most once".

mod step;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use step::{Drift, End, Note, Now, Outcome, Prepared, Scope, Step};

use super::record::{Launch, Record, StopRequest};
use crate::gate::secrets::Redacted;
use crate::gate::subject::Work;
use crate::host::digest::Digest;
use crate::model::ActionState::*;
use crate::model::*;

/// Nobody could cancel while no orchestrator ran, so a delay gets at least this much after a start.
const DELAY_AFTER_RESTART: Duration = Duration::from_secs(60);
const FIRST_ERROR_STATUS: u16 = 400;
const MOST_EARLIER: usize = 10;
const MOST_REQUESTERS: usize = 16;

/// One step of one record.
struct Machine<'a> {
    record: &'a mut Record,
    now: Now,
}

/// Returns what the audit log is to be told. A step that is refused changes nothing.
pub fn take_step(record: &mut Record, step: Step, now: Now) -> Result<Option<Note>> {
    Machine { record, now }.take(step)
}

/// Says why an action's compensation cannot start, if it cannot.
pub fn check_compensable(action: &Action) -> Result<()> {
    let why = match action.compensation.as_ref().map(|compensation| compensation.state) {
        _ if action.can_be_compensated() => return Ok(()),
        None => "it was given no compensating command",
        _ if action.is_waiting() => {
            return Err(refusal("it has not run").hint(format!("torpor cancel {}", action.id)));
        }
        _ if !action.state.has_ended() => "it is still running",
        _ if action.started_at.is_none() => "it never ran",
        Some(UndoState::Running) => "its compensation is running",
        Some(UndoState::Succeeded) => "it has been compensated already",
        Some(UndoState::Unknown) => "its compensation may have run, and is not tried again",
        Some(_) => "its compensating command is no longer kept",
    };
    Err(refusal(why))
}

impl Machine<'_> {
    fn take(&mut self, step: Step) -> Result<Option<Note>> {
        let record = &*self.record;
        let state = record.action.state;
        let is_due = record.deadline.is_some_and(|deadline| deadline <= self.now.moment);
        let is_launched = record.launch.is_some();
        let was_never_launched = record.launches == 0;
        let is_at_boundary = record.action.is_at_boundary();
        let has_validity = record.action.valid_until.is_some();
        let is_about_to_start = match state {
            Preparing => !record.needs_approval(),
            Running => was_never_launched,
            _ => false,
        };
        let note = match (step, state) {
            (Step::Merge { by, key }, Preparing | Pending | Delayed) => self.merge(by, key),
            (Step::Merge { .. }, Running) if is_at_boundary => return Ok(None),
            (Step::Ask { earlier }, Preparing) if is_at_boundary => {
                earlier.into_iter().for_each(|run| self.add_earlier(run));
                self.ask()
            }
            (Step::AwaitRetry(window), Running) if is_at_boundary && is_about_to_start && !has_validity => {
                self.stay_valid_for(window);
                return Ok(None);
            }
            (Step::Launch { .. } | Step::Allow(_) | Step::Tick | Step::Restarted, Running)
                if has_validity && is_due =>
            {
                self.end_validity()
            }
            (Step::Allow(duration), Running) if record.action.connection.is_some() && is_about_to_start => {
                self.allow(duration)
            }
            (Step::Prepared(prepared), Preparing) if !is_about_to_start => self.prepared(*prepared),
            (Step::RanElsewhere(run), Preparing | Pending | Delayed) => {
                self.add_earlier(run);
                return Ok(None);
            }
            (Step::Approve { .. }, Pending) if is_due => {
                return Err(refusal("its time for an answer has run out"));
            }
            (Step::Approve { by, revision, confirm, note, scope }, Pending) => {
                self.check_approval(&by, revision, confirm.as_deref())?;
                self.narrow_to(scope)?;
                self.approve(by, note)
            }
            (Step::Deny { by, reason }, Pending | Delayed) => {
                self.refuse(Denied, AuditEvent::Denied, Some(by), reason)
            }
            (Step::Amend { by, replacement, note }, Pending | Delayed) => self.amend(by, replacement, note),
            (Step::Cancel { by, reason }, _) if is_launched => self.ask_to_stop(by, reason)?,
            (Step::Cancel { by, reason }, Preparing | Pending | Delayed | Running) => {
                self.refuse(Cancelled, AuditEvent::Cancelled, by, reason)
            }
            (Step::Tick | Step::Restarted, Pending) if is_due => self.expire("nobody answered in time"),
            (Step::Tick, Delayed) if is_due => {
                self.release();
                return Ok(None);
            }
            (Step::Tick, _) if is_due && !self.record.action.is_open() => {
                self.drop_evidence();
                return Ok(None);
            }
            (Step::Restarted, Preparing | Running) if is_due && was_never_launched => self.go_stale(),
            (Step::Restarted, Delayed) => return Ok(self.resume_delay()),
            (Step::Tick | Step::Restarted, _) => return Ok(None),
            (Step::HistoryLost, _) => {
                return Ok(self.lose_history("the catalog lost its latest changes, so it may have run"));
            }
            (Step::Moved { is_exact: false }, _) => {
                return Ok(
                    self.lose_history("its VM was taken over from an earlier copy, so it may have run")
                );
            }
            (Step::Moved { is_exact: true }, _) => return Ok(self.arrive()),
            (Step::Drifted(drift), Running) if is_about_to_start => self.drift(drift),
            (Step::Postponed(detail), Running) if is_about_to_start => {
                self.void_approvals(Pending, detail);
                self.ask()
            }
            (Step::Abandoned(detail), Preparing | Running) if was_never_launched => {
                self.end(Failed, Some(detail.clone()));
                Note::new(AuditEvent::Ended).detail(detail)
            }
            (Step::Launch { epoch, snapshot }, _) if is_about_to_start => self.launch(epoch, snapshot),
            (Step::Finished(outcome), Running) if is_launched => self.finish(*outcome),
            (Step::Finished(outcome), _) if is_launched => self.finish_compensation(*outcome),
            (Step::Compensate { by, epoch }, _) => self.compensate(by, epoch)?,
            (Step::Renew { by, keep }, _) => self.renew(by, keep)?,
            (Step::Approve { .. } | Step::Deny { .. } | Step::Amend { .. }, Preparing) => {
                return Err(
                    refusal("its evidence is still being gathered").hint("the same again in a moment")
                );
            }
            _ => return Err(self.wrong_state()),
        };
        Ok(Some(note))
    }

    fn wrong_state(&self) -> Error {
        let action = &self.record.action;
        match &action.amended_to {
            Some(new) => refusal(&format!("it was amended, and {new} has taken its place")),
            None => refusal(&format!("its state is {}", action.state)),
        }
    }

    // Before an answer.

    fn merge(&mut self, by: String, key: Option<(Digest, Redacted)>) -> Note {
        if let Some((digest, shown)) = key {
            self.record.key = Some(digest);
            self.record.action.key = Some(shown.into());
        }
        if !self.record.was_requested_by(&by) && self.record.action.also_requested_by.len() < MOST_REQUESTERS
        {
            self.record.action.also_requested_by.push(by.clone());
        }
        Note::new(AuditEvent::Merged).by(by)
    }

    fn prepared(&mut self, prepared: Prepared) -> Note {
        self.keep_snapshot(prepared.evidence.snapshot.clone());
        for run in prepared.earlier {
            self.add_earlier(run);
        }
        let record = &mut *self.record;
        let holds_secret = prepared.exact_evidence != prepared.evidence;
        record.action.evidence = Some(prepared.evidence);
        record.exact_evidence = holds_secret.then_some(prepared.exact_evidence);
        if let Some(job) = &mut record.job {
            job.bindings = prepared.bindings;
            job.observed = prepared.observed;
            job.holds_secret |= holds_secret;
        }
        if let Some(undo) = &mut record.undo {
            undo.bindings = prepared.undo_bindings;
            undo.observed = prepared.undo_observed;
        }
        self.ask()
    }

    fn add_earlier(&mut self, run: EarlierRun) {
        let earlier = &mut self.record.action.earlier;
        // A run's end replaces its start, but a start that arrives late must not replace its end.
        match earlier.iter_mut().find(|known| known.action == run.action) {
            Some(known) if run.state.has_ended() => *known = run,
            Some(_) => {}
            None => earlier.push(run),
        }
        earlier.sort_by_key(|run| run.started_at);
        earlier.drain(..earlier.len().saturating_sub(MOST_EARLIER));
    }

    fn keep_snapshot(&mut self, snapshot: SnapshotId) {
        if self.record.needs_approval() && !self.record.snapshots.contains(&snapshot) {
            self.record.snapshots.push(snapshot.clone());
        }
        self.record.action.snapshot = Some(snapshot);
    }

    fn ask(&mut self) -> Note {
        let timeout = self.record.terms.approval_timeout;
        self.record.deadline = Some(self.now.moment + timeout);
        let action = &mut self.record.action;
        action.state = Pending;
        action.revision += 1;
        action.expires_at = Some(self.now.date + timeout);
        let summary = action.evidence.as_ref().map(|evidence| Redacted::trusted(&evidence.dry_run.summary));
        Note::new(AuditEvent::Pending).detail(summary)
    }

    // Answers.

    fn check_approval(&self, by: &str, revision: u32, confirm: Option<&str>) -> Result<()> {
        let action = &self.record.action;
        if revision != action.revision {
            let why =
                format!("the approval is for revision {revision}, and it is now at {}", action.revision);
            return Err(refusal(&why).hint(format!("torpor action {}, to see what changed", action.id)));
        }
        let has_amended = action.amends.as_ref().is_some_and(|amendment| amendment.by == by);
        if !self.record.terms.self_approval && (self.record.was_requested_by(by) || has_amended) {
            let why = format!("{by} asked for it, and policy wants someone else");
            return Err(Error::new(ErrorKind::Forbidden, why).safe("it is still pending"));
        }
        if action.approvals.iter().any(|approval| approval.by == by) {
            return Err(refusal(&format!("{by} has approved it already, and it needs a second person")));
        }
        let typed = confirm.map(str::trim);
        if let Some(word) = action.confirmation()
            && typed != Some(word)
            && typed != Some(&action.vm_name().to_string())
        {
            let error = Error::invalid("a critical action is confirmed by typing its VM's name");
            return Err(error.safe("it is still pending").hint(word));
        }
        Ok(())
    }

    /// Of several approvals, the narrowest stands.
    fn narrow_to(&mut self, scope: Scope) -> Result<()> {
        let action = &mut self.record.action;
        match (&mut action.connection, scope.allow_for) {
            (None, Some(_)) => {
                let error = Error::invalid("only a connection can be allowed for a time, or always");
                return Err(error.safe("it is still pending"));
            }
            (None, None) => {}
            (Some(asked), allow_for) if action.approvals.is_empty() => asked.allow_for = allow_for,
            (Some(asked), allow_for) => asked.allow_for = asked.allow_for.min(allow_for),
        }
        if action.is_at_boundary() {
            self.record.approved_in_epoch.get_or_insert(scope.epoch);
        }
        Ok(())
    }

    fn approve(&mut self, by: String, note: Option<Redacted>) -> Note {
        let action = &mut self.record.action;
        action.approvals.push(Approval {
            by: by.clone(),
            at: self.now.date,
            note: note.clone().map(String::from),
        });
        let count = format!("{} of {}", action.approvals.len(), action.approvals_needed);
        if action.approvals.len() >= action.approvals_needed.into() {
            action.decided_by = Some(by.clone());
            action.detail = None;
            match self.record.terms.delay {
                Duration::ZERO => self.release(),
                delay => self.delay(delay),
            }
        }
        Note::new(AuditEvent::Approved).by(by).detail(with_remark(count, note))
    }

    fn refuse(
        &mut self,
        state: ActionState,
        event: AuditEvent,
        by: Option<String>,
        reason: Option<Redacted>,
    ) -> Note {
        self.record.action.decided_by = by.clone();
        self.record.action.runs_at = None;
        self.end(state, reason.clone());
        Note::new(event).by(by).detail(reason)
    }

    fn amend(&mut self, by: String, replacement: ActionId, note: Option<Redacted>) -> Note {
        let detail = with_remark(format!("it was amended, and {replacement} takes its place"), note);
        self.record.action.amended_to = Some(replacement);
        self.refuse(Cancelled, AuditEvent::Amended, Some(by), Some(detail))
    }

    fn ask_to_stop(&mut self, by: Option<String>, reason: Option<Redacted>) -> Result<Note> {
        if self.record.job.as_ref().is_some_and(|job| matches!(job.subject.work, Work::RestoreWorkspace(_))) {
            return Err(refusal("a workspace restore that has started runs to its end"));
        }
        if let Some(launch) = &mut self.record.launch {
            launch.stop.get_or_insert(StopRequest { by: by.clone(), reason: reason.clone() });
        }
        Ok(Note::new(AuditEvent::StopRequested).by(by).detail(reason))
    }

    // Between an approval and the run.

    fn void_approvals(&mut self, state: ActionState, why: Redacted) {
        let action = &mut self.record.action;
        action.state = state;
        action.detail = Some(why.into());
        action.approvals.clear();
        action.decided_by = None;
        action.runs_at = None;
    }

    fn drift(&mut self, drift: Drift) -> Note {
        self.void_approvals(Preparing, drift.detail.clone());
        self.record.deadline = Some(self.now.moment + self.record.terms.approval_timeout);
        self.keep_snapshot(drift.snapshot);
        if let Some(job) = &mut self.record.job {
            job.bindings.extend(drift.new_code);
        }
        Note::new(AuditEvent::Drifted).detail(drift.detail)
    }

    fn delay(&mut self, delay: Duration) {
        self.record.action.state = Delayed;
        self.record.action.runs_at = Some(self.now.date + delay);
        self.record.deadline = Some(self.now.moment + delay);
    }

    fn resume_delay(&mut self) -> Option<Note> {
        let due = self.record.deadline.unwrap_or_default();
        if self.now.moment.since(due) >= self.record.terms.approval_timeout {
            return Some(self.go_stale());
        }
        let least = self.record.terms.delay.min(DELAY_AFTER_RESTART);
        if due.since(self.now.moment) < least {
            self.delay(least);
        }
        None
    }

    /// Only its last checks now stand between the action and its run.
    fn release(&mut self) {
        self.record.action.state = Running;
        self.record.deadline = Some(self.now.moment + self.record.terms.approval_timeout);
    }

    fn go_stale(&mut self) -> Note {
        self.expire("no orchestrator ran for so long that it went stale")
    }

    fn expire(&mut self, why: &'static str) -> Note {
        self.end(Expired, Some(Redacted::trusted(why)));
        Note::new(AuditEvent::Expired).detail(Redacted::trusted(why))
    }

    /// Whatever could still run may have run already, so it never runs again.
    fn lose_history(&mut self, why: &'static str) -> Option<Note> {
        let record = &mut *self.record;
        let could_compensate = record.undo.take().is_some();
        if could_compensate && let Some(compensation) = &mut record.action.compensation {
            compensation.state = UndoState::Unknown;
            compensation.detail = Some(why.into());
        }
        record.launch = None;
        if !record.action.state.has_ended() {
            record.action.runs_at = None;
            self.end(Unknown, Some(Redacted::trusted(why)));
            return Some(Note::new(AuditEvent::Ended).detail(Redacted::trusted(why)));
        }
        let detail = Redacted::trusted(format!("unknown: {why}"));
        if could_compensate { Some(Note::new(AuditEvent::CompensationEnded).detail(detail)) } else { None }
    }

    /// A move ends a command that runs. An approval does not travel, because it may have been withdrawn behind it.
    fn arrive(&mut self) -> Option<Note> {
        let state = self.record.action.state;
        if self.record.launch.is_some() {
            let detail = Redacted::trusted("its VM moved to another host while it ran");
            let outcome = Outcome { detail: Some(detail), ..Outcome::default() };
            return Some(if state == Running {
                self.finish(outcome)
            } else {
                self.finish_compensation(outcome)
            });
        }
        let is_approved = match state {
            Pending => !self.record.action.approvals.is_empty(),
            Delayed | Running => self.record.needs_approval() && self.record.launches == 0,
            _ => false,
        };
        if !is_approved {
            return None;
        }
        self.void_approvals(Pending, Redacted::trusted("its VM moved to another host after the approval"));
        self.record.approved_in_epoch = None;
        self.record.action.valid_until = None;
        Some(self.ask())
    }

    // An approval at the boundary.

    fn stay_valid_for(&mut self, duration: Duration) {
        self.record.action.valid_until = Some(self.now.date + duration);
        self.record.deadline = Some(self.now.moment + duration);
    }

    fn allow(&mut self, duration: Option<Duration>) -> Note {
        self.record.launches = 1;
        self.record.action.started_at = Some(self.now.date);
        let scope = Redacted::trusted(
            self.record.action.connection.as_ref().map(AskedConnection::scope).unwrap_or_default(),
        );
        match duration {
            Some(duration) => {
                self.stay_valid_for(duration);
                Note::new(AuditEvent::Started).detail(scope)
            }
            None => {
                self.end(Succeeded, None);
                Note::new(AuditEvent::Ended).detail(scope)
            }
        }
    }

    fn end_validity(&mut self) -> Note {
        if self.record.launches == 0 {
            return self.expire("it was approved, and its guest did not try again in time");
        }
        self.end(Succeeded, None);
        Note::new(AuditEvent::Ended).detail(Redacted::trusted("the time that was allowed is over"))
    }

    // The run.

    fn launch(&mut self, epoch: u64, snapshot: Option<SnapshotId>) -> Note {
        if let Some(snapshot) = snapshot {
            self.keep_snapshot(snapshot);
        }
        let record = &mut *self.record;
        record.action.state = Running;
        record.action.started_at = Some(self.now.date);
        record.action.valid_until = None;
        record.deadline = None;
        record.launch = Some(Launch { tag: record.action.id.to_string(), epoch, stop: None });
        record.launches = 1;
        Note::new(AuditEvent::Started)
    }

    fn finish(&mut self, outcome: Outcome) -> Note {
        let stop = self.record.launch.take().and_then(|launch| launch.stop);
        let action = &mut self.record.action;
        let mut detail = outcome.detail;
        action.exit_code = outcome.end.exit_code();
        let state = match (outcome.end, stop) {
            (End::Exited(0), _) => Succeeded,
            (End::Exited(_), Some(stop)) => {
                action.decided_by = stop.by;
                detail = Some(with_remark("it was stopped while it ran".into(), stop.reason));
                Cancelled
            }
            (End::Exited(_), None) => Failed,
            (End::Answered(status), _) => {
                action.http_status = Some(status);
                detail = Some(Redacted::trusted(format!("the server answered {status}")));
                if status < FIRST_ERROR_STATUS { Succeeded } else { Failed }
            }
            (End::NotStarted, _) => {
                action.started_at = None;
                Failed
            }
            (End::Unknown, _) => Unknown,
        };
        action.output_hidden_bytes = outcome.stdout.hidden_bytes() + outcome.stderr.hidden_bytes();
        action.stdout = outcome.stdout.into();
        action.stderr = outcome.stderr.into();
        action.dropped_bytes = outcome.dropped_bytes;
        action.changes = outcome.changes;
        self.end(state, detail.clone());
        Note::new(AuditEvent::Ended).detail(detail)
    }

    fn end(&mut self, state: ActionState, detail: Option<Redacted>) {
        let record = &mut *self.record;
        record.action.state = state;
        record.action.detail = detail.map(String::from);
        record.action.ended_at = Some(self.now.date);
        record.action.valid_until = None;
        record.job = None;
        record.exact_evidence = None;
        record.launch = None;
        if record.action.started_at.is_none() {
            self.drop_compensation();
        }
        self.start_retention();
    }

    // After the run.

    fn compensate(&mut self, by: String, epoch: u64) -> Result<Note> {
        let record = &mut *self.record;
        check_compensable(&record.action)?;
        record.launches += 1;
        record.launch = Some(Launch { tag: record.undo_tag(), epoch, stop: None });
        if let Some(compensation) = &mut record.action.compensation {
            compensation.state = UndoState::Running;
            compensation.requested_by = Some(by.clone());
            compensation.exit_code = None;
            compensation.ended_at = None;
            compensation.detail = None;
            compensation.stdout.clear();
            compensation.stderr.clear();
        }
        Ok(Note::new(AuditEvent::CompensationStarted).by(by))
    }

    fn finish_compensation(&mut self, outcome: Outcome) -> Note {
        let record = &mut *self.record;
        record.launch = None;
        let state = match outcome.end {
            End::Exited(0) => UndoState::Succeeded,
            End::Exited(_) | End::Answered(_) | End::NotStarted => UndoState::Failed,
            End::Unknown => UndoState::Unknown,
        };
        record.action.output_hidden_bytes += outcome.stdout.hidden_bytes() + outcome.stderr.hidden_bytes();
        if let Some(compensation) = &mut record.action.compensation {
            compensation.state = state;
            compensation.exit_code = outcome.end.exit_code();
            compensation.stdout = outcome.stdout.into();
            compensation.stderr = outcome.stderr.into();
            compensation.detail = outcome.detail.clone().map(String::from);
            compensation.ended_at = Some(self.now.date);
        }
        if state == UndoState::Succeeded {
            record.action.state = Compensated;
        }
        if state != UndoState::Failed {
            record.undo = None;
        }
        Note::new(AuditEvent::CompensationEnded).detail(with_remark(state.to_string(), outcome.detail))
    }

    fn renew(&mut self, by: String, keep: Duration) -> Result<Note> {
        let action = &self.record.action;
        if !self.record.needs_approval() {
            return Err(refusal(&format!("a {} action has no evidence", action.risk)));
        }
        if !action.state.has_ended() {
            return Err(refusal("it has not ended, so its evidence's time has not begun to count"));
        }
        if self.record.deadline.is_none() {
            return Err(refusal("its evidence has gone"));
        }
        self.record.terms.keep_evidence = keep;
        self.start_retention();
        Ok(Note::new(AuditEvent::Renewed).by(by))
    }

    fn start_retention(&mut self) {
        let record = &mut *self.record;
        let keep_evidence = record.terms.keep_evidence;
        let keep_record = record.terms.keep_record.max(keep_evidence);
        record.deadline = Some(self.now.moment + keep_evidence);
        record.forget_at = Some(self.now.moment + keep_record);
        record.action.evidence_kept_until = Some(self.now.date + keep_evidence);
        record.action.kept_until = Some(self.now.date + keep_record);
    }

    fn drop_compensation(&mut self) {
        self.record.undo = None;
        if let Some(compensation) = &mut self.record.action.compensation
            && matches!(compensation.state, UndoState::Ready | UndoState::Failed)
        {
            compensation.state = UndoState::Lapsed;
        }
    }

    /// What stays is who asked for what, who agreed, and how it ended.
    fn drop_evidence(&mut self) {
        self.drop_compensation();
        self.record.deadline = None;
        self.record.snapshots.clear();
        let action = &mut self.record.action;
        action.evidence = None;
        if let Some(request) = &mut action.request {
            request.body.clear();
        }
        action.changes = None;
        action.prompt = None;
        action.sources.clear();
        action.stdout.clear();
        action.stderr.clear();
        action.dropped_bytes = 0;
        action.output_hidden_bytes = 0;
        if let Some(compensation) = &mut action.compensation {
            compensation.stdout.clear();
            compensation.stderr.clear();
        }
    }
}

/// Torpor's own words, and after them what a person or a failure added.
fn with_remark(words: String, remark: Option<Redacted>) -> Redacted {
    match remark {
        Some(remark) => {
            Redacted::trusted(format!("{words}: {remark}")).with_hidden_bytes(remark.hidden_bytes())
        }
        None => Redacted::trusted(words),
    }
}

fn refusal(why: &str) -> Error {
    Error::conflict(why).safe("nothing was run or changed")
}
