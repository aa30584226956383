//! Carries requests to the actors of VMs. A VM has an inbox and an actor only while it runs or has work.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::{Outcome, Request};
use crate::fleet::lifetime::WorkPermit;
use crate::host::requester::{self, Requester};
use crate::model::{Error, Result, VmId};

pub struct Envelope {
    pub request: Request,
    pub reply: Reply,
}

/// The way back to a caller. The request is finished even if that caller has gone.
pub struct Reply {
    sender: oneshot::Sender<Result<Outcome>>,
    pub requester: Requester,
    _permit: WorkPermit,
}

impl Reply {
    pub fn send(self, outcome: Result<Outcome>) {
        let _ = self.sender.send(outcome);
    }
}

pub type Inbox = mpsc::UnboundedReceiver<Envelope>;
/// The inboxes that have a request and no actor yet.
pub type NewInboxes = mpsc::UnboundedReceiver<(VmId, Inbox)>;

pub struct Router {
    inboxes: Mutex<HashMap<VmId, mpsc::UnboundedSender<Envelope>>>,
    new_inboxes: mpsc::UnboundedSender<(VmId, Inbox)>,
}

impl Router {
    pub fn new() -> (Self, NewInboxes) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self { inboxes: Mutex::default(), new_inboxes: sender }, receiver)
    }

    /// Queues the request at once. The future only waits for its outcome.
    pub fn send(
        &self,
        id: &VmId,
        request: Request,
        permit: WorkPermit,
    ) -> impl Future<Output = Result<Outcome>> + use<> {
        let (sender, outcome) = oneshot::channel();
        let mut inboxes = self.inboxes.lock();
        let inbox = inboxes.entry(id.clone()).or_insert_with(|| {
            let (sender, inbox) = mpsc::unbounded_channel();
            let _ = self.new_inboxes.send((id.clone(), inbox));
            sender
        });
        let reply = Reply { sender, requester: requester::current(), _permit: permit };
        let _ = inbox.send(Envelope { request, reply });
        async {
            let cut_short = |_| Err(Error::failed("the request was cut short").hint("the same again"));
            outcome.await.unwrap_or_else(cut_short)
        }
    }

    /// Opens the inbox of a VM whose actor the caller starts itself.
    pub fn open(&self, id: &VmId) -> Inbox {
        let (sender, inbox) = mpsc::unbounded_channel();
        self.inboxes.lock().insert(id.clone(), sender);
        inbox
    }

    /// Closes an inbox if it is empty, and says whether it did. The next request then gets a new actor.
    pub fn close_if_empty(&self, id: &VmId, inbox: &Inbox) -> bool {
        let mut inboxes = self.inboxes.lock();
        inbox.is_empty() && inboxes.remove(id).is_some()
    }

    #[cfg(test)]
    pub fn open_inboxes(&self) -> usize {
        self.inboxes.lock().len()
    }
}
