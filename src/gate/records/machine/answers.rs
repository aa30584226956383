//! The steps that a person asks for: approving, refusing, compensating and renewing.

use std::time::Duration;

use super::{End, Note, Now, Outcome, note, refusal};
use crate::gate::records::record::{Launch, Record};
use crate::model::*;

impl Record {
    pub(super) fn approve(&mut self, by: String, request: ApproveRequest, now: Now) -> Result<Option<Note>> {
        let action = &mut self.action;
        let shown = request.revision.unwrap_or(1);
        if shown != action.revision {
            let why = format!("the approval is for revision {shown}, and it is now at {}", action.revision);
            return Err(refusal(&why).hint(format!("torpor action {}, to see what changed", action.id)));
        }
        if !self.terms.self_approval && (by == action.requested_by || action.also_requested_by.contains(&by))
        {
            let error =
                Error::new(ErrorKind::Forbidden, format!("{by} asked for it, and policy wants someone else"));
            return Err(error.safe("it is still pending"));
        }
        if action.approvals.iter().any(|it| it.by == by) {
            return Err(refusal(&format!("{by} has approved it already, and it needs a second person")));
        }
        if let Some(word) = action.confirmation() {
            let typed = request.confirm.as_deref().map(str::trim);
            if typed != Some(word) && typed != Some(&action.vm_name().to_string()) {
                let error = Error::invalid("a critical action is confirmed by typing its VM's name");
                return Err(error.safe("it is still pending").hint(word));
            }
        }
        action.approvals.push(Approval { by: by.clone(), at: now.date, note: None });
        let count = format!("{} of {}", action.approvals.len(), action.approvals_needed);
        if action.approvals.len() >= action.approvals_needed.into() {
            (action.decided_by, action.detail) = (Some(by.clone()), None);
            match self.terms.delay {
                Duration::ZERO => self.release(now),
                delay => self.delay(delay, now),
            }
        }
        Ok(note(AuditEvent::Approved, Some(by), Some(count)))
    }

    pub(super) fn refuse(
        &mut self,
        state: ActionState,
        event: AuditEvent,
        by: Option<String>,
        reason: Option<String>,
        now: Now,
    ) -> Option<Note> {
        (self.action.decided_by, self.action.runs_at) = (by.clone(), None);
        self.end(state, reason.clone(), now);
        note(event, by, reason)
    }

    /// Why its compensation cannot start, if it cannot.
    pub fn check_compensable(&self) -> Result<()> {
        let action = &self.action;
        Err(refusal(match action.compensation.as_ref().map(|it| it.state) {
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
        }))
    }

    pub(super) fn compensate(&mut self, by: String, epoch: u64) -> Result<Option<Note>> {
        self.check_compensable()?;
        self.launch = Some(Launch { tag: format!("{}-undo-{}", self.action.id, self.launches), epoch });
        self.launches += 1;
        if let Some(it) = &mut self.action.compensation {
            (it.state, it.requested_by) = (UndoState::Running, Some(by.clone()));
            (it.exit_code, it.ended_at, it.detail, it.stdout, it.stderr) = Default::default();
        }
        Ok(note(AuditEvent::CompensationStarted, Some(by), None))
    }

    pub(super) fn finish_undo(&mut self, outcome: Outcome, now: Now) -> Option<Note> {
        self.launch = None;
        let it = self.action.compensation.as_mut()?;
        (it.state, it.exit_code) = match outcome.end {
            End::Exited(0) => (UndoState::Succeeded, Some(0)),
            End::Exited(status) => (UndoState::Failed, Some(status)),
            End::NotStarted => (UndoState::Failed, None),
            End::Unknown => (UndoState::Unknown, None),
        };
        (it.stdout, it.stderr, it.detail) = (outcome.stdout, outcome.stderr, outcome.detail);
        it.ended_at = Some(now.date);
        if it.state == UndoState::Succeeded {
            self.action.state = ActionState::Compensated;
        }
        if it.state != UndoState::Failed {
            self.undo = None;
        }
        let why = it.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
        note(AuditEvent::CompensationEnded, None, Some(format!("{}{why}", it.state)))
    }

    pub(super) fn renew(&mut self, by: String, keep: Duration, now: Now) -> Result<Option<Note>> {
        if self.action.risk < Risk::High {
            return Err(refusal(&format!("a {} action has no evidence", self.action.risk)));
        } else if !self.action.state.has_ended() {
            return Err(refusal("it has not ended, so its evidence's time has not begun to count"));
        } else if self.deadline.is_none() {
            return Err(refusal("its evidence has gone"));
        }
        self.terms.keep_evidence = keep;
        self.keep_from(now);
        Ok(note(AuditEvent::Renewed, Some(by), None))
    }
}
