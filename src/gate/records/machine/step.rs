//! What can happen to an action, and what the audit log is told of it.

use std::time::Duration;

use crate::gate::records::record::{Binding, ObservedCode};
use crate::gate::secrets::Redacted;
use crate::host::digest::Digest;
use crate::model::retention::Moment;
use crate::model::units::Limit;
use crate::model::{ActionId, AuditEvent, EarlierRun, Evidence, FileChanges, SnapshotId, Timestamp};

#[derive(Debug, Clone, Copy)]
pub struct Now {
    /// The date, which is shown to people.
    pub date: Timestamp,
    /// The time that deadlines use, because a change of the host's date must not shorten them.
    pub moment: Moment,
}

#[derive(Debug, Clone)]
pub enum Step {
    /// An identical request has arrived.
    Merge {
        by: String,
        key: Option<(Digest, Redacted)>,
    },
    Prepared(Box<Prepared>),
    /// An action at the boundary needs no evidence, and is put before the approvers at once.
    Ask {
        earlier: Vec<EarlierRun>,
    },
    /// It was approved after its client had gone, and waits this long for that to try again.
    AwaitRetry(Duration),
    /// An approved connection is let through, and further ones for this long.
    Allow(Option<Duration>),
    /// The same command started or ended on a relative.
    RanElsewhere(EarlierRun),
    Approve {
        by: String,
        revision: u32,
        confirm: Option<String>,
        note: Option<Redacted>,
        scope: Scope,
    },
    Deny {
        by: String,
        reason: Option<Redacted>,
    },
    /// A decider has put another action in its place.
    Amend {
        by: String,
        replacement: ActionId,
        note: Option<Redacted>,
    },
    /// This ends an action that waits, and asks one that runs to stop.
    Cancel {
        by: Option<String>,
        reason: Option<Redacted>,
    },
    /// The deadline may have come.
    Tick,
    /// A new orchestrator has taken it up.
    Restarted,
    /// The catalog has lost changes, so later steps than the recorded ones may have been taken.
    HistoryLost,
    /// Its VM has arrived from another host. Unless the record is exact, later steps may have been taken there.
    Moved {
        is_exact: bool,
    },
    Drifted(Drift),
    /// It was approved but cannot start now, so a person must decide again.
    Postponed(Redacted),
    /// It cannot be prepared or started.
    Abandoned(Redacted),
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

/// How far an approval at the boundary reaches.
#[derive(Debug, Clone, Copy, Default)]
pub struct Scope {
    /// The VM's present epoch.
    pub epoch: u64,
    /// For how long a connection is allowed. Absent means once.
    pub allow_for: Option<Limit>,
}

#[derive(Debug, Clone)]
pub struct Prepared {
    /// The form that is kept, and that anyone may see.
    pub evidence: Evidence,
    /// The form for deciders.
    pub exact_evidence: Evidence,
    pub bindings: Vec<Binding>,
    pub observed: Option<ObservedCode>,
    pub undo_bindings: Vec<Binding>,
    pub undo_observed: Option<ObservedCode>,
    pub earlier: Vec<EarlierRun>,
}

/// What was approved is no longer what would run.
#[derive(Debug, Clone)]
pub struct Drift {
    /// A fresh snapshot, for the new evidence.
    pub snapshot: SnapshotId,
    pub detail: Redacted,
    /// Code that would now run and was not approved. The new evidence shows how it came to be there.
    pub new_code: Vec<Binding>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum End {
    Exited(i32),
    /// A server answered a held request with this status.
    Answered(u16),
    /// It is certain that nothing was started.
    NotStarted,
    #[default]
    Unknown,
}

impl End {
    pub fn exit_code(self) -> Option<i32> {
        match self {
            Self::Exited(status) => Some(status),
            Self::Answered(_) | Self::NotStarted | Self::Unknown => None,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Outcome {
    pub end: End,
    pub detail: Option<Redacted>,
    pub stdout: Redacted,
    pub stderr: Redacted,
    pub dropped_bytes: u64,
    pub changes: Option<FileChanges>,
}

/// What the audit log is told of a step.
#[derive(Debug, Clone, PartialEq)]
pub struct Note {
    pub event: AuditEvent,
    pub by: Option<String>,
    pub detail: Option<Redacted>,
}

impl Note {
    pub fn new(event: AuditEvent) -> Self {
        Self { event, by: None, detail: None }
    }

    pub fn by(self, by: impl Into<Option<String>>) -> Self {
        Self { by: by.into(), ..self }
    }

    pub fn detail(self, detail: impl Into<Option<Redacted>>) -> Self {
        Self { detail: detail.into(), ..self }
    }
}
