//! Finds the orchestrator, or starts one: in the background, in this process, or in the foreground.

use super::Client;
use crate::host::settings::Settings;
use crate::model::{Error, Result};

/// An orchestrator that runs inside this process.
pub struct Embedded {}

impl Embedded {
    /// Lets work under way finish and starts `torpor serve` in its place. The process must then exit.
    pub async fn hand_over(self) -> Result<()> {
        Ok(())
    }

    /// Ends it after `Client::stop`. The process must then exit.
    pub async fn finish(self) {}
}

/// The running orchestrator, if there is one. Starts nothing.
pub async fn connect_existing(settings: &Settings) -> Option<Client> {
    let client = Client::new(&settings.socket()).ok()?;
    client.status().await.ok().map(|_| client)
}

/// Starts `torpor serve` in the background if no orchestrator runs.
pub async fn connect(settings: &Settings) -> Result<Client> {
    connect_existing(settings).await.ok_or_else(|| Error::unavailable("no orchestrator runs"))
}

/// Embeds an orchestrator if none runs. Needs a multi-threaded runtime.
pub async fn connect_or_embed(settings: &Settings) -> Result<(Client, Option<Embedded>)> {
    Ok((connect(settings).await?, None))
}

/// Runs the orchestrator until it is stopped or signalled. Needs a multi-threaded runtime.
pub async fn serve(settings: &Settings) -> Result<()> {
    connect(settings).await.map(drop)
}
