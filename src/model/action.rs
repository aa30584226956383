//! Commands that go through the risk gate. Every text here is raw: escape it before showing it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::{Limit, Span};
use super::{
    ActionId, Content, Evidence, FileChanges, FullName, HttpRequest, Name, SnapshotId, Timestamp, VmId,
    WriteRequest, text, word_enum,
};

word_enum! {
    Risk {
        Low = "low",
        Medium = "medium",
        High = "high",
        Critical = "critical",
    }
}

word_enum! {
    ActionState {
        Preparing = "preparing",
        Pending = "pending",
        Delayed = "delayed",
        Running = "running",
        Succeeded = "succeeded",
        Failed = "failed",
        Denied = "denied",
        Cancelled = "cancelled",
        Expired = "expired",
        /// It may have run, and will not be tried again.
        Unknown = "unknown",
        Compensated = "compensated",
    }
}

impl ActionState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Preparing | Self::Pending | Self::Delayed | Self::Running)
    }
}

/// A gated command and its record. A decider sees its commands and scripts exactly while they can still
/// run, and its requester sees its output exactly. Everything else is redacted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Action {
    pub id: ActionId,
    pub vm: Name,
    pub vm_id: VmId,
    pub namespace: Name,
    pub risk: Risk,
    /// Why the action has this risk tier.
    #[serde(default)]
    pub risk_reason: String,
    pub state: ActionState,
    /// The command, as a shell line. For a held request it is `METHOD URL`, and for a connection
    /// `CONNECT HOST:PORT`.
    pub command: String,
    /// Set if this is an HTTP request that the host holds.
    #[serde(default)]
    pub request: Option<HttpRequest>,
    /// The status with which the server answered that request. `stdout` has the answer's body.
    #[serde(default)]
    pub http_status: Option<u16>,
    /// Set if this is a connection that no egress rule allows.
    #[serde(default)]
    pub connection: Option<AskedConnection>,
    /// While it is `running`: until when its approval waits for the guest to try again, or allows its connections.
    #[serde(default)]
    pub valid_until: Option<Timestamp>,
    /// How many bytes of the command, its directory and its compensation were redacted.
    #[serde(default)]
    pub hidden_bytes: u64,
    pub cwd: Option<String>,
    /// The guest's user that it runs as.
    #[serde(default)]
    pub user: Option<String>,
    /// The size of its stdin, or of the content that it writes.
    #[serde(default)]
    pub input_bytes: Option<u64>,
    pub exit_code: Option<i32>,
    /// The caller's reason for the action.
    pub reason: Option<String>,
    /// The prompt that the agent was given. `sources` lists what it read.
    pub prompt: Option<String>,
    #[serde(default)]
    pub sources: Vec<String>,
    pub key: Option<String>,
    pub requested_by: String,
    /// Others whose identical request merged with this one.
    #[serde(default)]
    pub also_requested_by: Vec<String>,
    pub created_at: Timestamp,
    /// When the action expires if nobody answers.
    pub expires_at: Option<Timestamp>,
    /// Rises each time that the action becomes pending. An approval names the revision that was shown.
    #[serde(default)]
    pub revision: u32,
    #[serde(default)]
    pub approvals_needed: u8,
    /// The approvals given for this revision.
    #[serde(default)]
    pub approvals: Vec<Approval>,
    /// Set if a decider made this action by editing another.
    #[serde(default)]
    pub amends: Option<Amendment>,
    /// The action that a decider put in this one's place. This one can then never run.
    #[serde(default)]
    pub amended_to: Option<ActionId>,
    /// Who gave the last approval, or denied or cancelled it.
    pub decided_by: Option<String>,
    /// How long the action can still be cancelled once it is approved.
    #[serde(default)]
    pub delay_seconds: u64,
    /// When the delay ends.
    pub runs_at: Option<Timestamp>,
    /// Set from the moment at which the command may have started.
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// Why it was denied, could not run, or is pending again.
    pub detail: Option<String>,
    /// The VM's state before the action: a workspace snapshot for a medium action that stays there, and
    /// otherwise a full one.
    pub snapshot: Option<SnapshotId>,
    pub evidence: Option<Evidence>,
    /// Runs of the same command on this VM or a relative, oldest first.
    #[serde(default)]
    pub earlier: Vec<EarlierRun>,
    #[serde(default)]
    pub allowance: Allowance,
    pub compensation: Option<Compensation>,
    /// The end of the command's output.
    pub stdout: String,
    pub stderr: String,
    /// How many bytes of earlier output were dropped.
    #[serde(default)]
    pub dropped_bytes: u64,
    /// Whether this is the stored form of the output. Only the requester gets the exact form, and only
    /// from the orchestrator that ran the command.
    #[serde(default)]
    pub output_redacted: bool,
    /// How many bytes of the output, its compensation's included, were redacted.
    #[serde(default)]
    pub output_hidden_bytes: u64,
    /// What changed while the action ran. A low action has none.
    pub changes: Option<FileChanges>,
    /// When the evidence and the output are deleted.
    pub evidence_kept_until: Option<Timestamp>,
    /// When this record is deleted. Its entries in the audit log stay.
    pub kept_until: Option<Timestamp>,
    #[serde(default)]
    pub warnings: Vec<String>,
}

impl Action {
    pub fn vm_name(&self) -> FullName {
        FullName { namespace: self.namespace.clone(), name: self.vm.clone() }
    }

    /// What a row of a list needs.
    pub fn in_brief(self) -> Self {
        const LONGEST_COMMAND: usize = 200;
        Self {
            command: text::shorten(&self.command, LONGEST_COMMAND).into_owned(),
            request: self.request.map(|request| HttpRequest { body: String::new(), ..request }),
            prompt: None,
            sources: Vec::new(),
            evidence: None,
            compensation: None,
            stdout: String::new(),
            stderr: String::new(),
            changes: None,
            ..self
        }
    }

    /// Whether the host holds it where it opens a guest's connections. Such an action runs no command.
    pub fn is_at_boundary(&self) -> bool {
        self.request.is_some() || self.connection.is_some()
    }

    /// What must be typed to approve it.
    pub fn confirmation(&self) -> Option<&str> {
        (self.risk == Risk::Critical).then(|| self.vm.as_str())
    }

    /// Whether it waits for its evidence, a person or its delay.
    pub fn is_waiting(&self) -> bool {
        matches!(self.state, ActionState::Preparing | ActionState::Pending | ActionState::Delayed)
    }

    /// Whether it may have had an effect, and its compensation has not run or is known to have failed.
    pub fn can_be_compensated(&self) -> bool {
        let is_ready =
            |compensation: &Compensation| matches!(compensation.state, UndoState::Ready | UndoState::Failed);
        self.state.has_ended()
            && self.started_at.is_some()
            && self.compensation.as_ref().is_some_and(is_ready)
    }

    /// Whether it or its compensation has yet to end.
    pub fn is_open(&self) -> bool {
        !self.state.has_ended()
            || self.compensation.as_ref().is_some_and(|compensation| compensation.state == UndoState::Running)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AskedConnection {
    /// `HOST:PORT`.
    pub to: String,
    /// For how long its approvers allow it. Absent means once.
    pub allow_for: Option<Limit>,
}

impl AskedConnection {
    /// Such as "allowed for 1h".
    pub fn scope(&self) -> String {
        match self.allow_for {
            None => "allowed once".into(),
            Some(Limit::Never) => "allowed always".into(),
            Some(limit) => format!("allowed for {limit}"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Approval {
    pub by: String,
    pub at: Timestamp,
    #[serde(default)]
    pub note: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Amendment {
    /// The action that was edited.
    pub action: ActionId,
    pub by: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EarlierRun {
    pub action: ActionId,
    pub vm: Name,
    pub state: ActionState,
    pub started_at: Timestamp,
}

/// What policy gives to one command alone, once it is approved.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Allowance {
    /// The destinations that it may reach, as `host:port`.
    pub egress: Vec<String>,
    /// The names of the credentials that it is given.
    pub credentials: Vec<String>,
}

word_enum! {
    UndoState {
        Ready = "ready",
        Running = "running",
        Succeeded = "succeeded",
        /// It can be tried again.
        Failed = "failed",
        /// It may have run, and will not be tried again.
        Unknown = "unknown",
        /// The action never ran, or its evidence has gone.
        Lapsed = "lapsed",
    }
}

/// The command that undoes an action. Approving the action approves this too.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Compensation {
    /// The command, as a shell line.
    pub command: String,
    pub state: UndoState,
    pub allowance: Allowance,
    pub requested_by: Option<String>,
    pub exit_code: Option<i32>,
    pub ended_at: Option<Timestamp>,
    pub detail: Option<String>,
    pub stdout: String,
    pub stderr: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ActRequest {
    /// One element is a shell line; several are an exact argument list.
    pub command: Vec<String>,
    /// Instead of running a command, restore `/workspace` from this workspace snapshot.
    pub restore_workspace: Option<SnapshotId>,
    /// Instead of running a command, write a file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_file: Option<WriteRequest>,
    /// What the command reads as its stdin.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<Content>,
    /// The directory to start in. A relative one starts at the image's.
    pub cwd: Option<String>,
    /// The caller's own rating, which can raise the tier and never lower it.
    pub risk: Option<Risk>,
    /// A shell line that undoes the action. A critical action needs one.
    pub compensate: Option<String>,
    pub reason: Option<String>,
    pub prompt: Option<String>,
    pub sources: Vec<String>,
    /// A repeated key returns the VM's first action with that key. With another command, directory or input
    /// it is a conflict.
    pub key: Option<String>,
    /// Kill the command after this long; it then exits with 124.
    pub timeout: Option<Span>,
}

word_enum! {
    /// How long a call waits for an action.
    Until {
        /// Not at all, so a new action is still `preparing`.
        Recorded = "recorded",
        /// Until it is no longer `preparing`.
        Prepared = "prepared",
        /// Until it has ended, or waits for a person, for its delay or for its guest to try again.
        Settled = "settled",
        /// Until it has ended, or waits for a person or for its guest to try again.
        Stopped = "stopped",
        /// Until it has ended, and its compensation does not run.
        Ended = "ended",
    }
}

impl Until {
    pub fn is_met_by(self, action: &Action) -> bool {
        match (self, action.state) {
            (Self::Recorded, _) | (Self::Settled, ActionState::Delayed) => true,
            (Self::Settled | Self::Stopped, ActionState::Pending) => true,
            (Self::Settled | Self::Stopped, _) if action.valid_until.is_some() => true,
            (Self::Prepared, state) => state != ActionState::Preparing,
            _ => !action.is_open(),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApproveRequest {
    /// The revision that the approver was shown. It defaults to the first.
    pub revision: Option<u32>,
    /// The VM's name, typed out. A critical action needs it.
    pub confirm: Option<String>,
    /// A remark for the requester and the record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// For a connection: allow it for this long, or `forever`. Absent means once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_for: Option<Limit>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AmendRequest {
    /// What is to run instead. One element is a shell line; several are an exact argument list.
    pub command: Vec<String>,
    /// A shell line that undoes it. By default the original's.
    pub compensate: Option<String>,
    /// A remark for the requester and the record.
    pub note: Option<String>,
}

/// One of the files that an action's evidence lists as code, as the dry run's snapshot has it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScriptRequest {
    pub path: String,
}

/// The body of a denial or a cancellation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DenyRequest {
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClassifyRequest {
    pub command: Vec<String>,
    pub namespace: Name,
    /// The directory that it would start in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// Rate it for this VM of the namespace, with its image's directory, its forwards and its egress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vm: Option<Name>,
}

/// Which actions to list.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ActionFilter {
    pub state: Option<ActionState>,
    /// A VM's id or name. The VM need not exist any more.
    pub vm: Option<String>,
    /// Only the latest so many.
    pub limit: Option<u32>,
    /// Only those that are older than this action. With `limit`, this pages backwards.
    pub before: Option<ActionId>,
    /// Leave out evidence, output and changes, and shorten the commands.
    pub brief: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rating {
    pub risk: Risk,
    pub reason: String,
    pub approvals_needed: u8,
    /// Whether a full snapshot is taken before it runs.
    #[serde(default)]
    pub full_snapshot: bool,
    /// What a dry run would run in the command's place.
    pub preview: Option<String>,
    pub allowance: Allowance,
    /// Says so if the policy file was refused, and why.
    pub warnings: Vec<String>,
}
