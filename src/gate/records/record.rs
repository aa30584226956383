//! What the catalog keeps of an action: the part that clients see, and what running it needs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::gate::policy::classify;
use crate::gate::secrets::patterns::{Redactor, redact};
use crate::guest::Find;
use crate::host::digest::Digest;
use crate::model::retention::Moment;
use crate::model::{Action, Allowance, Error, SnapshotId, VmId, text};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub action: Action,
    /// These two hold the exact commands, so each is dropped once it can no longer run.
    pub job: Option<Job>,
    pub undo: Option<Job>,
    pub terms: Terms,
    /// When its present state runs out: the time to answer, the delay, or its evidence's keep.
    pub deadline: Option<Moment>,
    /// When the record goes, once the action has ended.
    pub forget_at: Option<Moment>,
    /// Set while the command or its compensation may be running.
    pub launch: Option<Launch>,
    pub launches: u32,
    /// The snapshots that are kept as its evidence.
    pub snapshots: Vec<SnapshotId>,
    pub key: Option<Digest>,
    pub likeness: Digest,
    /// Its VM and that VM's ancestors.
    pub lineage: Vec<VmId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub work: Work,
    pub cwd: Option<String>,
    pub timeout: Option<Duration>,
    pub preview: Option<Vec<String>>,
    pub scripts: Vec<(String, Find)>,
    pub allowance: Allowance,
    /// The files that its approval depends on.
    pub bindings: Vec<Binding>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// As the caller gave it.
    Command(Vec<String>),
    RestoreWorkspace(SnapshotId),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub path: String,
    pub find: Find,
    /// Absent if there was no such file.
    pub fingerprint: Option<String>,
    /// A directory that the command removes or replaces, so that what is in it counts too.
    pub with_entries: bool,
}

/// Fixed when the action is requested.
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
}

impl Work {
    /// What the classifier rates.
    pub fn words(&self) -> Vec<String> {
        match self {
            Self::Command(command) => command.clone(),
            Self::RestoreWorkspace(id) => {
                ["torpor-guest", "restore-workspace", id.as_str()].map(String::from).into()
            }
        }
    }

    pub fn line(&self) -> String {
        line(&self.words())
    }

    /// Equal for equal work. It is kept for years, so it holds only one byte that depends on a secret.
    pub fn likeness(&self) -> Digest {
        let line = text::shell_line(&classify::argv(&self.words()));
        Digest::of(&[redact(&line).as_bytes(), &Digest::of(line.as_bytes()).0[..1]].concat())
    }
}

/// A command as the shell line that an approver reads.
pub fn line(command: &[String]) -> String {
    match command {
        [line] => line.clone(),
        words => text::shell_line(words),
    }
}

impl Record {
    pub fn is_related_to(&self, other: &Self) -> bool {
        self.lineage.iter().any(|vm| other.lineage.contains(vm))
    }

    pub fn bindings(&self) -> Vec<Binding> {
        self.job.iter().chain(&self.undo).flat_map(|job| job.bindings.clone()).collect()
    }

    pub fn redactor(&self) -> Redactor {
        Redactor::knowing(self.job.iter().chain(&self.undo).map(|job| job.work.line()))
    }

    /// A failure as an action's `detail`.
    pub fn explain(&self, what: &str, error: Error) -> String {
        let hint = error.hint.as_ref().map(|hint| format!(" (try: {hint})")).unwrap_or_default();
        self.redactor().hide(&format!("{what}: {error}{hint}"))
    }

    /// How many of its exact commands hold something that looks like a secret.
    pub fn secret_commands(&self) -> usize {
        let lines = self.job.iter().chain(&self.undo).map(|job| job.work.line());
        lines.filter(|line| redact(line) != *line).count()
    }
}

/// An action as anyone but an approver may see it.
pub fn redacted(action: &Action) -> Action {
    let mut action = action.clone();
    let undo = action.compensation.as_mut().map(|it| &mut it.command);
    let redactor =
        Redactor::knowing([Some(action.command.clone()), undo.as_deref().cloned()].into_iter().flatten());
    for exact in [Some(&mut action.command), action.cwd.as_mut(), undo].into_iter().flatten() {
        *exact = redactor.hide(exact);
    }
    action
}
