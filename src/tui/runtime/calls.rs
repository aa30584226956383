//! Talks to the orchestrator off the console's thread, and reports back as messages.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::mpsc::Sender;

use crate::api::Client;
use crate::daemon;
use crate::host::settings::Settings;
use crate::model::ErrorKind;
use crate::tui::message::{Call, JobId, Message};
use crate::tui::requests;

/// How many calls of one bulk action are under way at a time.
const AT_ONCE: usize = 4;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(10);

/// Never starts an orchestrator: whoever stopped it may have meant to.
pub async fn follow_events(client: Client, to: Sender<Message>) {
    let mut pause = FIRST_RETRY;
    // The fault that the console was last told of.
    let mut told = None;
    loop {
        let fault = match client.events().await {
            Err(fault) => fault,
            Ok(mut events) => loop {
                let event = match events.next().await {
                    Ok(event) => event,
                    Err(fault) => break fault,
                };
                pause = FIRST_RETRY;
                told = None;
                if to.send(Message::Change(event.change)).await.is_err() {
                    return;
                }
            },
        };
        if told.replace(fault.clone()).as_ref() != Some(&fault) {
            for message in [Message::Disconnected, Message::Unreachable(fault.clone())] {
                if to.send(message).await.is_err() {
                    return;
                }
            }
        }
        // Each refused token is a line in the host's audit log.
        if matches!(fault.kind, ErrorKind::Unauthenticated | ErrorKind::Throttled) {
            tokio::time::sleep(RETRY_AFTER_REFUSAL).await;
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(SLOWEST_RETRY);
    }
}

/// `follow_events` finds the new orchestrator by itself.
pub async fn start_orchestrator(settings: Settings, to: Sender<Message>) {
    if let Err(error) = daemon::connect(&settings).await {
        let _ = to.send(Message::Failed(error)).await;
    }
}

pub async fn run_job(client: Client, job: JobId, calls: Vec<Call>, to: Sender<Message>) {
    let (client, to) = (&client, &to);
    let answer = |Call { subject, request }| async move {
        let result = requests::send(client, &subject, request).await;
        let _ = to.send(Message::Answered { job, subject, result }).await;
    };
    futures_util::stream::iter(calls).for_each_concurrent(AT_ONCE, answer).await;
}
