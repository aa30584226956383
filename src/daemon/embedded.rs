//! An orchestrator inside the console's process.
//!
//! It has a runtime of its own. Once that has ended nothing of it can run, so the home's lock is
//! given up while the console lives on.

use tokio::sync::oneshot;

use super::launch::{connect, connect_existing, refuse_remote};
use super::orchestrator::{LOCK_PATIENCE, Options, Orchestrator, lock_home};
use crate::api::Client;
use crate::host::settings::Settings;
use crate::model::{Context, Error, Result};

pub struct Embedded {
    settings: Settings,
    /// Ends the orchestrator when it is dropped.
    end: oneshot::Sender<()>,
    /// Says, once the lock is free, whether a client had stopped it.
    ended: oneshot::Receiver<bool>,
}

impl Embedded {
    /// Lets work under way finish, and returns when `torpor serve` has taken its place.
    pub async fn hand_over(self) -> Result<()> {
        let settings = self.settings.clone();
        if self.end().await { Ok(()) } else { connect(&settings).await.map(drop) }
    }

    /// Ends it after `Client::stop`.
    pub async fn finish(self) {
        self.end().await;
    }

    async fn end(self) -> bool {
        drop(self.end);
        matches!(tokio::time::timeout(LOCK_PATIENCE, self.ended).await, Ok(Ok(true)))
    }
}

/// Embeds an orchestrator if none runs.
pub async fn connect_or_embed(settings: &Settings) -> Result<(Client, Option<Embedded>)> {
    if settings.context.is_some() {
        return Ok((connect(settings).await?, None));
    }
    if let Some(client) = connect_existing(settings).await {
        return Ok((client, None));
    }
    refuse_remote(settings)?;
    let Some(lock) = lock_home(settings).await? else { return Ok((Client::new(&settings.socket())?, None)) };
    let (end, told_to_end) = oneshot::channel();
    let (say_started, started) = oneshot::channel();
    let (say_ended, ended) = oneshot::channel();
    let own_settings = settings.clone();
    let run = move || {
        let was_stopped = match tokio::runtime::Builder::new_multi_thread().enable_all().build() {
            Ok(runtime) => runtime.block_on(run(&own_settings, say_started, told_to_end)),
            Err(error) => say_started.send(Err(error.into())).is_err(),
        };
        drop(lock);
        let _ = say_ended.send(was_stopped);
    };
    std::thread::Builder::new()
        .name("orchestrator".into())
        .spawn(run)
        .context("cannot start the orchestrator")?;
    started.await.unwrap_or_else(|_| Err(Error::failed("the orchestrator failed as it started")))?;
    Ok((Client::new(&settings.socket())?, Some(Embedded { settings: settings.clone(), end, ended })))
}

/// Whether it ended because a client stopped it.
async fn run(
    settings: &Settings,
    say_started: oneshot::Sender<Result<()>>,
    told_to_end: oneshot::Receiver<()>,
) -> bool {
    let started = Orchestrator::start(settings, Options::default()).await;
    let _ = say_started.send(started.as_ref().map(drop).map_err(Error::clone));
    let Ok(orchestrator) = started else { return false };
    let was_stopped =
        tokio::select! { biased; () = orchestrator.stopped() => true, _ = told_to_end => false };
    orchestrator.end().await;
    was_stopped
}
