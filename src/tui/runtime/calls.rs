//! Talks to the orchestrator off the console's thread, and reports back as messages.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::mpsc::Sender;

use crate::api::Client;
use crate::daemon;
use crate::host::settings::Settings;
use crate::tui::message::{Call, JobId, Message};
use crate::tui::requests;

/// How many calls of one bulk action are under way at a time.
const AT_ONCE: usize = 4;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);

/// Never starts an orchestrator: whoever stopped it may have meant to.
pub async fn follow_events(client: Client, to: Sender<Message>) {
    let mut pause = FIRST_RETRY;
    let mut said_so = false;
    loop {
        if let Ok(mut events) = client.events().await {
            while let Ok(event) = events.next().await {
                pause = FIRST_RETRY;
                said_so = false;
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
