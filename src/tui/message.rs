//! What goes into the update step, and what comes out of it.

use super::keymap::Key;
use super::state::View;
use crate::model::*;

#[derive(Debug, Clone)]
pub enum Message {
    Key(Key),
    Paste(String),
    Change(Change),
    /// The event stream broke. The next overview means that it is back.
    Disconnected,
    Answered {
        job: JobId,
        subject: String,
        result: Result<Answer>,
    },
    /// News from the feed that the screen asked for.
    Fed(Feed, Result<News>),
    Cue(Cue),
    /// Something went wrong outside any job.
    Failed(Error),
    /// Time has passed.
    Tick,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Effect {
    /// Make the calls, and send `Message::Answered` for each.
    Start {
        job: JobId,
        calls: Vec<Call>,
    },
    Shell {
        vm: VmId,
        name: String,
    },
    Bell,
    /// Let the demo go on.
    Next,
    Redraw,
    Exit(Exit),
}

/// What the event stream does not carry. It is followed only while it is on screen.
#[derive(Debug, Clone, PartialEq)]
pub enum Feed {
    GuestLog(VmId),
    Connections(VmId),
    Audit,
    /// The text of a library that a request's evidence only names. It is fetched once.
    Script {
        action: ActionId,
        revision: u32,
        path: String,
    },
}

#[derive(Debug, Clone)]
pub enum News {
    /// The end of the log, in place of what was shown.
    GuestLog(String),
    /// A VM's whole log of connections.
    Connections(Vec<LoggedConnection>),
    /// The latest entries, in place of those shown.
    Audit(Vec<AuditEntry>),
    Script(Script),
}

/// What the demo tells the console.
#[derive(Debug, Clone)]
pub enum Cue {
    Step {
        number: usize,
        of: usize,
        title: &'static str,
    },
    Say(String),
    /// What a guest printed last.
    Quote(String),
    Show(View),
    Select(VmId),
    /// Whether it waits for a key.
    Waits(bool),
}

/// What becomes of an embedded orchestrator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    HandOver,
    Stop,
    /// It has been stopped already.
    Finish,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId(pub u64);

#[derive(Debug, Clone, PartialEq)]
pub struct Call {
    /// What it is about, as the operator knows it.
    pub subject: String,
    pub request: Request,
}

/// Targets are ids, so that a request cannot reach whatever has taken a name since it was shown.
#[derive(Debug, Clone, PartialEq)]
pub enum Request {
    Create(CreateRequest),
    Vm(VmId, VmRequest),
    Prune(PruneRequest),
    Verify,
    Reload,
    ListArchive,
    Adopt(String),
    Action(ActionId, ActionRequest),
    Stop,
}

#[derive(Debug, Clone, PartialEq)]
pub enum VmRequest {
    Hibernate(HibernateRequest),
    Restore(RestoreRequest),
    Fork(ForkRequest),
    Retain(RetainRequest),
    Recover(RecoverRequest),
    Reboot(RebootRequest),
    Act(Box<ActRequest>),
    Checkpoint,
    Purge,
    Remove,
    Snapshot,
    Set(Box<SetRequest>),
    Race(RaceRequest),
    Hold,
    Release,
    Recheck,
    Unblock,
}

#[derive(Debug, Clone, PartialEq)]
pub enum ActionRequest {
    Approve(ApproveRequest),
    Deny(DenyRequest),
    Amend(AmendRequest),
    Cancel,
    Compensate,
    Renew,
}

#[derive(Debug, Clone)]
pub enum Answer {
    /// What was done, as a sentence.
    Done(String),
    /// It was done, but the operator should know this.
    Warning(String),
    /// What a prune would do.
    PrunePlan(PruneReport),
    Verified(VerifyReport),
    Stopped,
}

impl Request {
    /// As in "hibernating coder-17".
    pub fn doing(&self) -> &'static str {
        match self {
            Self::Create(_) => "creating",
            Self::Vm(_, VmRequest::Hibernate(HibernateRequest { archive: true, .. })) => "archiving",
            Self::Vm(_, VmRequest::Hibernate(_)) | Self::Stop => "hibernating",
            Self::Vm(_, VmRequest::Restore(RestoreRequest { snapshot: None })) => "restoring",
            Self::Vm(_, VmRequest::Restore(_)) => "rolling back",
            Self::Vm(_, VmRequest::Fork(_)) => "forking",
            Self::Vm(_, VmRequest::Retain(_)) => "setting the retention of",
            Self::Vm(_, VmRequest::Recover(_)) => "recovering",
            Self::Vm(_, VmRequest::Reboot(_)) => "rebooting",
            Self::Vm(_, VmRequest::Act(_)) => "asking the gate for",
            Self::Reload => "reloading",
            Self::Vm(_, VmRequest::Remove | VmRequest::Purge) => "removing",
            Self::Vm(_, VmRequest::Snapshot | VmRequest::Checkpoint) => "taking a snapshot of",
            Self::Vm(_, VmRequest::Set(_)) => "changing",
            Self::Vm(_, VmRequest::Race(_)) => "racing",
            Self::Vm(_, VmRequest::Hold) => "holding",
            Self::Vm(_, VmRequest::Release) => "releasing",
            Self::Vm(_, VmRequest::Recheck) => "checking",
            Self::Vm(_, VmRequest::Unblock) => "unblocking",
            Self::Prune(PruneRequest { dry_run: true, .. }) => "measuring",
            Self::Prune(_) => "pruning",
            Self::ListArchive => "reading",
            Self::Adopt(_) => "adopting",
            Self::Verify => "verifying",
            Self::Action(_, ActionRequest::Approve(_)) => "approving the request of",
            Self::Action(_, ActionRequest::Deny(_)) => "denying the request of",
            Self::Action(_, ActionRequest::Amend(_)) => "amending the request of",
            Self::Action(_, ActionRequest::Cancel) => "cancelling the request of",
            Self::Action(_, ActionRequest::Compensate) => "compensating the request of",
            Self::Action(_, ActionRequest::Renew) => "renewing the evidence of",
        }
    }
}
