//! Talks to the orchestrator off the console's thread, and reports back as messages.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::mpsc::Sender;

use crate::api::Client;
use crate::model::units::Size;
use crate::model::*;
use crate::tui::message::{Answer, Call, JobId, Message, Request, VmRequest};
use crate::tui::stats::{count, latency};

/// How many calls of one bulk action are under way at a time.
const AT_ONCE: usize = 4;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);

/// Never starts an orchestrator: whoever stopped it may have meant to.
pub async fn follow_events(client: Client, to: Sender<Message>) {
    let (mut pause, mut said_so) = (FIRST_RETRY, false);
    loop {
        if let Ok(mut events) = client.events().await {
            while let Ok(event) = events.next().await {
                (pause, said_so) = (FIRST_RETRY, false);
                if to.send(Message::Change(event.change)).await.is_err() {
                    return;
                }
            }
        }
        if !std::mem::replace(&mut said_so, true) && to.send(Message::Disconnected).await.is_err() {
            return;
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(SLOWEST_RETRY);
    }
}

pub async fn run_job(client: Client, job: JobId, calls: Vec<Call>, to: Sender<Message>) {
    let (client, to) = (&client, &to);
    let answer = |Call { subject, request }| async move {
        let result = make(client, &subject, request).await;
        let _ = to.send(Message::Answered { job, subject, result }).await;
    };
    futures_util::stream::iter(calls).for_each_concurrent(AT_ONCE, answer).await;
}

async fn make(client: &Client, subject: &str, request: Request) -> Result<Answer> {
    Ok(Answer::Done(match request {
        Request::Vm(vm, request) => return ask_of_vm(client, subject, vm, request).await,
        Request::Create(request) => format!("created {}", client.create(&request).await?.full_name()),
        Request::Prune(request) if request.dry_run => {
            return client.prune(&request).await.map(Answer::PrunePlan);
        }
        Request::Prune(request) => {
            let report = client.prune(&request).await?;
            format!(
                "pruned {} and freed {}",
                count(report.removed.len(), "snapshot"),
                Size(report.freed_bytes)
            )
        }
        Request::Verify => return client.verify().await.map(Answer::Verified),
        Request::Approve(id) => {
            format!("approved {} of {subject}", client.approve(&id, &Default::default()).await?.id)
        }
        Request::Deny(id, request) => format!("denied {} of {subject}", client.deny(&id, &request).await?.id),
        Request::Stop => return client.stop().await.map(|_| Answer::Stopped),
    }))
}

async fn ask_of_vm(client: &Client, name: &str, id: VmId, request: VmRequest) -> Result<Answer> {
    let vm = &VmRef::Id(id.clone());
    Ok(Answer::Done(match request {
        VmRequest::Hibernate(request) => {
            let vm = client.hibernate(vm, &request).await?;
            format!(
                "hibernated {name}: {} released, {} stored",
                Size(vm.released_bytes),
                Size(vm.stored_bytes)
            )
        }
        VmRequest::Restore(request) => match client.restore(vm, &request).await? {
            Restore { already_running: true, .. } => format!("{name} was awake already"),
            it => {
                let verb = if request.snapshot.is_some() { "rolled back" } else { "restored" };
                let failed = it.checks.iter().filter(|check| !check.ok);
                let failed: String =
                    failed.map(|it| format!("; check {} failed: {}", it.name, it.detail)).collect();
                format!("{verb} {name} in {} ({}){failed}", latency(it.latency_ms), it.temperature)
            }
        },
        VmRequest::Fork(request) => match &client.fork(vm, &request).await?[..] {
            [child] => format!("forked {name} into {}", child.full_name()),
            children => format!("forked {name} into {}", count(children.len(), "VM")),
        },
        VmRequest::Retain(request) => {
            format!("the retention of {name} is {}", client.retain(vm, &request).await?.retain)
        }
        VmRequest::Recover(request) => {
            format!("recovered {}", client.recover(vm, &request).await?.full_name())
        }
        VmRequest::Reboot => {
            format!("rebooted {}", client.reboot(vm, &RebootRequest::default()).await?.full_name())
        }
        VmRequest::Remove => {
            client.remove(vm, &RemoveRequest::default()).await.map(|_| format!("removed {name}"))?
        }
        VmRequest::Snapshot => format!("took {} of {name}", client.snapshot(vm).await?.id),
        VmRequest::Log => return Ok(Answer::GuestLog(id, client.logs(vm).await?)),
    }))
}
