//! `torpor demo`: a story that is acted out through the ordinary client, on real guests.
//!
//! A step goes on when its work is done, however long that takes. Only the time to read is fixed.

mod billing;
mod story;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::sync::mpsc::Sender;

use super::message::{Cue, Message};
use crate::api::Client;
use crate::daemon::Throwaway;
use crate::host::settings::Settings;
use crate::model::Context;
use crate::model::{Change, Result, Vm, VmId};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    ByItself,
    /// Each step waits for a key.
    ByKey,
}

/// How long the outcome of a step stays before the next begins.
const TIME_TO_READ: Duration = Duration::from_millis(2500);

pub async fn home(own: Settings) -> Result<Throwaway> {
    let mut home = Throwaway::new(own).await?;
    // On an emulated guest even counting would pass for work.
    home.settings.config.idle.cpu_percent = 100;
    // The story is of what sleeping VMs cost, which waiting VMMs would blur.
    home.settings.config.pool.vmms = 0;
    home.settings.config.network.hosts.insert(billing::PAYMENTS_HOST.parse()?, Ipv4Addr::LOCALHOST.into());
    let policy = std::fs::write(home.settings.home.join("policy.toml"), billing::POLICY);
    policy.context("cannot write the demo's policy").map(|()| home)
}

pub async fn tell(client: Client, to: Sender<Message>, next: Arc<Notify>, pace: Pace) {
    story::tell(&Stage { client, to, next, pace }).await;
}

struct Stage {
    client: Client,
    to: Sender<Message>,
    next: Arc<Notify>,
    pace: Pace,
}

impl Stage {
    async fn cue(&self, cue: Cue) {
        let _ = self.to.send(Message::Cue(cue)).await;
    }

    async fn say(&self, text: impl Into<String>) {
        self.cue(Cue::Say(text.into())).await;
    }

    async fn pause(&self) {
        let key = self.next.notified();
        match self.pace {
            Pace::ByItself => drop(tokio::time::timeout(TIME_TO_READ, key).await),
            Pace::ByKey => {
                self.cue(Cue::Waits(true)).await;
                key.await;
                self.cue(Cue::Waits(false)).await;
            }
        }
    }

    /// Waits until a VM is as wanted.
    async fn until(&self, id: &VmId, is_so: impl Fn(&Vm) -> bool) -> Result<Vm> {
        let mut changes = self.client.changes().await?;
        loop {
            let vm = self.client.vm(&id.clone().into()).await?;
            if is_so(&vm) {
                return Ok(vm);
            }
            while matches!(changes.next().await?.change, Change::Log(_) | Change::Sample(_)) {}
        }
    }
}
