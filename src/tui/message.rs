//! What goes into the update step, and what comes out of it.

use super::keymap::Key;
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
    Redraw,
    Exit(Exit),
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
    Approve(ActionId),
    Deny(ActionId, DenyRequest),
    Stop,
}

#[derive(Debug, Clone, PartialEq)]
pub enum VmRequest {
    Hibernate(HibernateRequest),
    Restore(RestoreRequest),
    Fork(ForkRequest),
    Retain(RetainRequest),
    Recover(RecoverRequest),
    Reboot,
    Remove,
    Snapshot,
    Log,
}

#[derive(Debug, Clone)]
pub enum Answer {
    /// What was done, as a sentence.
    Done(String),
    GuestLog(VmId, String),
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
            Self::Vm(_, VmRequest::Hibernate(_)) | Self::Stop => "hibernating",
            Self::Vm(_, VmRequest::Restore(RestoreRequest { snapshot: None })) => "restoring",
            Self::Vm(_, VmRequest::Restore(_)) => "rolling back",
            Self::Vm(_, VmRequest::Fork(_)) => "forking",
            Self::Vm(_, VmRequest::Retain(_)) => "setting the retention of",
            Self::Vm(_, VmRequest::Recover(_)) => "recovering",
            Self::Vm(_, VmRequest::Reboot) => "rebooting",
            Self::Vm(_, VmRequest::Remove) => "removing",
            Self::Vm(_, VmRequest::Snapshot) => "taking a snapshot of",
            Self::Vm(_, VmRequest::Log) => "reading the log of",
            Self::Prune(PruneRequest { dry_run: true, .. }) => "measuring",
            Self::Prune(_) => "pruning",
            Self::Verify => "verifying",
            Self::Approve(_) => "approving the request of",
            Self::Deny(..) => "denying the request of",
        }
    }
}
