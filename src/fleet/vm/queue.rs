//! The requests that wait for one VM, and what becomes of each as it arrives.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::RwLock;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::inline;
use super::recorder::Recorder;
use crate::fleet::record::Lifecycle;
use crate::fleet::request::{
    Disposition, Envelope, Inbox, Operation, Outcome, Reply, Request, Situation, decide,
};
use crate::model::{Restore, Result};

pub struct Queue {
    recorder: Arc<Recorder>,
    connections: Arc<RwLock<()>>,
    inbox: Inbox,
    /// The requests that have overtaken an operation. They go before all that are `waiting`.
    urgent: VecDeque<Envelope>,
    waiting: VecDeque<Envelope>,
    current: Option<Current>,
    /// The commits of requests that are answered beside the operations.
    inline_commits: JoinSet<()>,
}

struct Current {
    operation: Operation,
    reply: Reply,
    joined: Vec<Reply>,
    signals: Signals,
}

/// Tells an operation of the requests that arrive while it runs.
#[derive(Clone, Default)]
pub struct Signals {
    pub overtaken: CancellationToken,
    pub called: CancellationToken,
}

impl Queue {
    pub fn new(recorder: Arc<Recorder>, connections: Arc<RwLock<()>>, inbox: Inbox) -> Self {
        Self {
            recorder,
            connections,
            inbox,
            urgent: VecDeque::new(),
            waiting: VecDeque::new(),
            current: None,
            inline_commits: JoinSet::new(),
        }
    }

    /// The next request to decide on. It is safe to drop the future.
    pub async fn next(&mut self) -> Option<Envelope> {
        if self.is_ready_for_waiting_requests()
            && let Some(envelope) = self.urgent.pop_front().or_else(|| self.waiting.pop_front())
        {
            return Some(envelope);
        }
        self.inbox.recv().await
    }

    fn is_ready_for_waiting_requests(&self) -> bool {
        let record = self.recorder.record();
        let is_being_created = record.lifecycle == Lifecycle::New
            && self.recorder.services.shared.registry.record(&record.id).is_ok();
        self.current.is_none() && !is_being_created
    }

    /// Gives the inbox up if no request is left anywhere, and says whether it did.
    pub async fn close_if_empty(&mut self) -> bool {
        // The VM's next actor must begin from a record that has these changes.
        while self.inline_commits.join_next().await.is_some() {}
        let router = &self.recorder.services.shared.router;
        self.urgent.is_empty()
            && self.waiting.is_empty()
            && router.close_if_empty(&self.recorder.record().id, &self.inbox)
    }

    /// Does what `decide` says. The request is given back if it is to start.
    pub fn admit(&mut self, mut envelope: Envelope) -> Option<Envelope> {
        let registry = &self.recorder.services.shared.registry;
        let id = self.recorder.record().id.clone();
        let record = match registry.record(&id) {
            Ok(record) => record,
            Err(deleted) => {
                envelope.reply.send(Err(deleted));
                return None;
            }
        };
        let is_reachable = registry.running(&id).is_some_and(|running| running.is_reachable());
        let is_on_standby = registry.read(&id, |entry| entry.standby().is_some()) == Some(true);
        let situation = Situation::of(&record, is_reachable, is_on_standby);
        let operation = self.current.as_ref().map(|current| current.operation);
        match (decide(&situation, operation, &envelope.request), &mut self.current) {
            (Disposition::Start, _) => return Some(envelope),
            (Disposition::Inline, _) => {
                inline::answer(&self.recorder, &self.connections, &mut self.inline_commits, envelope)
            }
            (Disposition::AlreadyDone, _) => envelope.reply.send(self.with_vm(Ok(Outcome::Done))),
            (Disposition::Refuse(refusal), _) => envelope.reply.send(Err(refusal.explain(&record))),
            (Disposition::JoinCurrent, Some(current)) => current.joined.push(envelope.reply),
            (Disposition::Preempt, Some(current)) => {
                current.operation = Operation::Overtaken;
                current.signals.overtaken.cancel();
                if matches!(envelope.request, Request::Hold) {
                    // A release that was asked for earlier must not undo this hold.
                    let is_release = |earlier: &Envelope| matches!(earlier.request, Request::Release);
                    let (releases, others): (VecDeque<_>, _) = self.waiting.drain(..).partition(is_release);
                    self.urgent.extend(releases);
                    self.waiting = others;
                }
                self.urgent.push_back(envelope);
            }
            (Disposition::Enqueue | Disposition::JoinCurrent | Disposition::Preempt, _) => {
                if let Some(arrival) = envelope.request.arrival_mut() {
                    arrival.was_during_sleep |=
                        matches!(operation, Some(Operation::Hibernate(_) | Operation::Sleep));
                    if let Some(current) = &self.current {
                        current.signals.called.cancel();
                    }
                }
                self.waiting.push_back(envelope);
            }
        }
        None
    }

    /// Notes that an operation has started.
    pub fn begin(&mut self, operation: Operation, reply: Reply) -> Signals {
        let signals = Signals::default();
        self.current = Some(Current { operation, reply, joined: Vec::new(), signals: signals.clone() });
        if operation == Operation::Background {
            // Commands that waited for an earlier operation need not wait for this one.
            for envelope in std::mem::take(&mut self.waiting) {
                self.admit(envelope);
            }
        }
        signals
    }

    /// Answers the request that started the operation, and all that joined it.
    pub fn finish(&mut self, outcome: Result<Outcome>) {
        let Some(current) = self.current.take() else { return };
        let outcome = self.with_vm(outcome);
        for reply in current.joined {
            reply.send(match outcome.clone() {
                // The wake is reported as new to one caller only.
                Ok(Outcome::Restore(restore)) => {
                    Ok(Outcome::Restore(Box::new(Restore { already_running: true, ..*restore })))
                }
                other => other,
            });
        }
        current.reply.send(outcome);
    }

    /// The VM is read here, before any later request can change it.
    fn with_vm(&self, outcome: Result<Outcome>) -> Result<Outcome> {
        let Outcome::Done = outcome.as_ref().map_err(Clone::clone)? else { return outcome };
        let vm = self.recorder.services.shared.registry.vm(&self.recorder.record().id.clone().into())?;
        Ok(Outcome::Vm(Box::new(vm)))
    }
}
