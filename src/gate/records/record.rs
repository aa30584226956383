//! What the catalog keeps of an action: the part that anyone may see, and what running it needs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::gate::secrets::{Redacted, Redactor};
use crate::gate::subject::{CommandLine, Subject, Work};
use crate::guest::Find;
use crate::host::digest::Digest;
use crate::model::retention::Moment;
use crate::model::{
    Action, Allowance, Caller, EarlierRun, Evidence, Name, Permission, Risk, SnapshotId, VmId,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Every text in it is redacted. Callers get it through `view`.
    pub action: Action,
    /// This and the next two hold exact text, so each is dropped once it can no longer run.
    pub job: Option<Job>,
    pub undo: Option<Job>,
    /// The evidence as a decider sees it.
    #[serde(default)]
    pub exact_evidence: Option<Evidence>,
    pub terms: Terms,
    /// The tier that the caller asked for.
    #[serde(default)]
    pub raised_to: Option<Risk>,
    /// Whether an operator asked for it. An agent may work under the same name, as `torpor mcp` does.
    #[serde(default)]
    pub asked_by_operator: bool,
    /// When its present state runs out: the time to answer, the delay, or how long its evidence is kept.
    pub deadline: Option<Moment>,
    /// When the record is deleted, once the action has ended.
    pub forget_at: Option<Moment>,
    /// Set while the command or its compensation may be running.
    pub launch: Option<Launch>,
    pub launches: u32,
    /// For an action at the boundary: its VM's epoch at the first approval, which holds in no other.
    #[serde(default)]
    pub approved_in_epoch: Option<u64>,
    /// The snapshots that are kept as its evidence.
    pub snapshots: Vec<SnapshotId>,
    /// A digest of the caller's idempotency key.
    pub key: Option<Digest>,
    #[serde(rename = "likeness")]
    pub command_digest: Digest,
    /// The records of the first release have none.
    #[serde(default)]
    pub subject_digest: Option<Digest>,
    /// Its VM and that VM's ancestors.
    pub lineage: Vec<VmId>,
}

/// A subject, with all that its run depends on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    #[serde(flatten)]
    pub subject: Subject,
    pub timeout: Option<Duration>,
    /// What the dry run runs in its place.
    pub preview: Option<CommandLine>,
    /// The scripts and programs that the command names.
    pub scripts: Vec<(String, Find)>,
    pub allowance: Allowance,
    /// The files that its approval depends on.
    pub bindings: Vec<Binding>,
    /// This is `None` if the guest's agent could not observe the dry run.
    #[serde(default)]
    pub observed: Option<ObservedCode>,
    /// Whether it may change what a workspace snapshot does not hold.
    #[serde(default)]
    pub needs_full_snapshot: bool,
    /// Whether its exact text holds something that is redacted elsewhere.
    #[serde(default)]
    pub holds_secret: bool,
}

/// What the dry run that was shown to the approver ran.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ObservedCode {
    /// Every file that it executed or loaded.
    pub all: Vec<String>,
    /// The programs that a repeat must run again. There are none if the dry run was cut off.
    pub programs: Vec<String>,
    /// Whether it succeeded. If it did not, a later run may get further and so run more code.
    pub has_succeeded: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub path: String,
    pub find: Find,
    /// This is `None` if there was no such file.
    pub fingerprint: Option<String>,
    /// For a compensation's script: the file as the action's dry run left it, which is just as good.
    #[serde(default)]
    pub after_action: Option<String>,
    /// Set for a directory that the command removes or replaces, so that what is in it counts too.
    pub with_entries: bool,
}

/// These are fixed when the action is requested.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub self_approval: bool,
    pub delay: Duration,
    pub approval_timeout: Duration,
    pub keep_evidence: Duration,
    pub keep_record: Duration,
}

/// How to find a started command again.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// The first word that the guest lists for it.
    pub tag: String,
    /// In another epoch the guest has at most a killed copy of it.
    pub epoch: u64,
    #[serde(default)]
    pub stop: Option<StopRequest>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StopRequest {
    pub by: Option<String>,
    pub reason: Option<Redacted>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Anyone,
    /// Someone who may approve the action, and so must see exactly what would run.
    Decider,
}

impl Audience {
    pub fn of(caller: &Caller, namespace: &Name) -> Self {
        if caller.may(Permission::Decide, namespace) { Self::Decider } else { Self::Anyone }
    }
}

impl Record {
    /// The only way in which exact text leaves a record.
    pub fn view(&self, audience: Audience) -> Action {
        let mut action = self.action.clone();
        action.output_redacted = action.started_at.is_some();
        if audience == Audience::Decider {
            self.reveal(&mut action);
        }
        action
    }

    /// Puts the exact form of whatever can still run into `action`.
    pub fn reveal(&self, action: &mut Action) {
        if let (Some(undo), Some(compensation)) = (&self.undo, &mut action.compensation) {
            compensation.command = undo.subject.work.line().expose().into();
        }
        let Some(job) = &self.job else { return };
        action.command = job.subject.work.line().expose().into();
        if action.cwd.is_some() {
            action.cwd = job.subject.cwd();
        }
        action.hidden_bytes = 0;
        if let Work::Request(request) = &job.subject.work {
            action.request = Some(request.expose().clone());
        }
        if self.exact_evidence.is_some() && action.revision == self.action.revision {
            action.evidence.clone_from(&self.exact_evidence);
        }
    }

    /// The action's job and its compensation's, for as long as each can still run.
    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.job.iter().chain(&self.undo)
    }

    pub fn bindings(&self) -> Vec<Binding> {
        self.jobs().flat_map(|job| job.bindings.clone()).collect()
    }

    pub fn needs_approval(&self) -> bool {
        self.action.approvals_needed > 0
    }

    pub fn was_requested_by(&self, name: &str) -> bool {
        self.action.requested_by == name || self.action.also_requested_by.iter().any(|other| other == name)
    }

    /// Whether this is the caller whose output it is. One who only joined the request is not.
    pub fn belongs_to(&self, caller: &Caller) -> bool {
        let is_operator = caller.may(Permission::Operate, &self.action.namespace);
        self.action.requested_by == caller.name && (is_operator || !self.asked_by_operator)
    }

    pub fn is_related_to(&self, other: &Self) -> bool {
        self.lineage.iter().any(|vm| other.lineage.contains(vm))
    }

    pub fn has_subject(&self, subject: &Subject) -> bool {
        match self.subject_digest {
            Some(digest) => digest == subject.digest(),
            None => self.command_digest == subject.work.command_digest(),
        }
    }

    /// Whether `new` repeats this waiting action and should join it. Two requests with different
    /// idempotency keys are never merged, because each asks for its own run. At the boundary, a retry also
    /// joins an action that is approved and has not ended.
    pub fn is_duplicate(&self, new: &Self) -> bool {
        let has_same_jobs = self
            .jobs()
            .map(|job| (&job.subject, job.timeout))
            .eq(new.jobs().map(|job| (&job.subject, job.timeout)));
        new.needs_approval()
            && (self.action.is_waiting() || self.action.is_at_boundary())
            && self.action.vm_id == new.action.vm_id
            && self.action.risk == new.action.risk
            && self.action.approvals_needed == new.action.approvals_needed
            && (self.key.is_none() || new.key.is_none())
            && has_same_jobs
    }

    /// How this action is listed for a later one with the same command, once it has started.
    pub fn as_earlier_run(&self) -> Option<EarlierRun> {
        let action = &self.action;
        let started_at = action.started_at?;
        Some(EarlierRun { action: action.id.clone(), vm: action.vm.clone(), state: action.state, started_at })
    }

    /// The tag of the compensation's latest launch.
    pub fn undo_tag(&self) -> String {
        format!("{}-undo-{}", self.action.id, self.launches.saturating_sub(1))
    }

    /// A redactor for what is kept of this action, which also knows the secrets in its commands.
    pub fn redactor(&self, mut redactor: Redactor) -> Redactor {
        for job in self.jobs() {
            redactor.learn_from(&job.subject.work.as_command().words());
        }
        redactor
    }

    /// Fills in the forms of the commands and the directory that anyone may see.
    pub fn redact_commands(&mut self, redactor: Redactor) {
        let redactor = self.redactor(redactor);
        let action = &mut self.action;
        action.hidden_bytes = 0;
        let mut redact = |job: &mut Job| {
            let command = job.subject.work.as_command().redacted(&redactor);
            action.hidden_bytes += command.hidden_bytes();
            job.holds_secret |= command.hidden_bytes() > 0;
            String::from(command)
        };
        let command = self.job.as_mut().map(&mut redact);
        let undo = self.undo.as_mut().map(&mut redact);
        if let (Some(undo), Some(compensation)) = (undo, &mut action.compensation) {
            compensation.command = undo;
        }
        if let Some(command) = command {
            action.command = command;
        }
        if let Some(job) = &mut self.job
            && let Work::Request(exact) = &job.subject.work
        {
            let request = exact.redacted(&redactor);
            job.holds_secret |= request.hidden_bytes > 0;
            action.request = Some(request);
        }
        if let Some(cwd) = &mut action.cwd {
            let redacted = redactor.text(cwd);
            action.hidden_bytes += redacted.hidden_bytes();
            *cwd = redacted.into();
        }
    }
}
