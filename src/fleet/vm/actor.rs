//! The task behind a VM: it takes requests, runs operations, and watches the guest's machine in between.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;

use super::driver::{Driver, Running};
use super::ops;
use super::queue::Queue;
use crate::fleet::record::VmRecord;
use crate::fleet::request::{Connect, Envelope, Inbox, NewInboxes, Operation, Request};
use crate::fleet::services::Services;
use crate::guest::Guest;
use crate::host::facts::BOOT_ID;
use crate::host::requester::on_behalf_of;
use crate::model::{Error, Result, VmId};
use crate::runtime::{Instance, Process};

struct Actor {
    driver: Driver,
    queue: Queue,
}

/// Starts an actor for each VM that gets a request while it has none.
pub async fn start_actors(services: Arc<Services>, mut new_inboxes: NewInboxes) {
    while let Some((id, inbox)) = new_inboxes.recv().await {
        match services.shared.registry.record(&id) {
            Ok(record) => Actor::spawn(Driver::new(services.clone(), record), inbox),
            Err(deleted) => refuse_all(&services, &id, inbox, &deleted),
        }
    }
}

fn refuse_all(services: &Services, id: &VmId, mut inbox: Inbox, error: &Error) {
    while !services.shared.router.close_if_empty(id, &inbox) {
        if let Ok(envelope) = inbox.try_recv() {
            envelope.reply.send(Err(error.clone()));
        }
    }
}

/// Takes over a VM that the catalog has as running, given its process if that still lives.
/// Talking to the guest is left to the VM's actor, so that a guest which hangs delays no start-up.
pub async fn take_over(
    services: &Arc<Services>,
    record: Arc<VmRecord>,
    process: Option<Process>,
) -> Result<()> {
    let mut driver = Driver::new(services.clone(), record.clone());
    let Some(process) = process else {
        let has_host_restarted = record.lifecycle.process().is_some_and(|process| process.boot != *BOOT_ID);
        let reason = if has_host_restarted {
            "the host restarted while it ran"
        } else {
            "its VMM ended while no orchestrator ran"
        };
        ops::fail(&mut driver, reason.into()).await;
        return Ok(());
    };
    let runtime = services.runtimes.of(&record.machine);
    let machine = runtime.reattach(&record.machine, &driver.directory(), process)?;
    let memory = services.memory.count_running(&record);
    let shared = services.shared.clone();
    let inbox = shared.router.open(&record.id);
    driver.install(Running::new(Instance { machine, guest: Guest::absent() }, &*runtime, memory));
    Actor::spawn(driver, inbox);

    let connected =
        shared.router.send(&record.id, Request::Connect(Connect::IF_AWAKE), shared.lifetime.begin_work()?);
    tokio::spawn(async move {
        match connected.await {
            Ok(_) => tracing::info!("took over {}", record.full_name()),
            Err(error) => shared.warn(Some(&record.id), error.message),
        }
    });
    Ok(())
}

impl Actor {
    fn spawn(driver: Driver, inbox: Inbox) {
        let queue = Queue::new(driver.recorder.clone(), driver.connections.clone(), inbox);
        tokio::spawn(Self { driver, queue }.run());
    }

    async fn run(mut self) {
        while let Some(envelope) = self.next_request().await {
            if let Some(envelope) = self.queue.admit(envelope) {
                // Operations are large, and a running VM's actor mostly has none.
                Box::pin(self.perform(envelope)).await;
            }
        }
    }

    /// Nothing once the VM has neither a machine nor a request, which ends the actor.
    async fn next_request(&mut self) -> Option<Envelope> {
        while let Some(running) = &mut self.driver.running {
            let process = running.process();
            tokio::select! {
                biased;
                how = process.exited() => Box::pin(ops::machine_ended(&mut self.driver, how)).await,
                () = running.machine.stopped_by_full_disk(), if !running.is_paused_for_disk => {
                    self.driver.note_paused_for_disk();
                }
                envelope = self.queue.next() => return envelope,
            }
        }
        if let Some(process) = self.driver.standby.as_ref().map(|standby| standby.process().clone()) {
            tokio::select! {
                biased;
                how = process.exited() => Box::pin(ops::standby_ended(&mut self.driver, how)).await,
                envelope = self.queue.next() => return envelope,
            }
        }
        if self.queue.close_if_empty().await { None } else { self.queue.next().await }
    }

    /// Runs one operation to its end, and decides on the requests that arrive meanwhile.
    async fn perform(&mut self, Envelope { request, reply }: Envelope) {
        let requester = reply.requester.clone();
        let signals = self.queue.begin(Operation::of(&request), reply);
        self.driver.overtaken = signals.overtaken;
        self.driver.called = signals.called;
        let outcome = {
            let operation = on_behalf_of(requester, ops::perform(&mut self.driver, request));
            let mut operation = std::pin::pin!(AssertUnwindSafe(operation).catch_unwind());
            loop {
                tokio::select! {
                    biased;
                    outcome = &mut operation => break outcome,
                    Some(envelope) = self.queue.next() => drop(self.queue.admit(envelope)),
                }
            }
        };
        let outcome = outcome.unwrap_or_else(|_| {
            let message = format!("a request for {} failed unexpectedly", self.driver.name());
            tracing::error!("{message}");
            Err(Error::failed(message).hint("the same again"))
        });
        self.driver.set_phase(None);
        self.queue.finish(outcome);
    }
}
