//! Reads the configuration again while the orchestrator runs. All of a new file takes effect, or none of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::system;
use crate::api::access::Access;
use crate::api::network::Ports;
use crate::api::server::Reload;
use crate::api::webhooks;
use crate::fleet::Fleet;
use crate::host::settings::Settings;
use crate::model::config::Config;
use crate::model::{Context, Reloaded, Result};

pub struct Reloader {
    fleet: Arc<Fleet>,
    access: Arc<Access>,
    ports: Arc<Ports>,
    is_system: bool,
    /// The tasks that send webhooks. Locked through a reload.
    senders: Mutex<JoinSet<()>>,
    has_failed: AtomicBool,
}

impl Reloader {
    pub fn new(
        fleet: Arc<Fleet>,
        access: Arc<Access>,
        ports: Arc<Ports>,
        senders: JoinSet<()>,
        is_system: bool,
    ) -> Self {
        Self {
            fleet,
            access,
            ports,
            is_system,
            senders: Mutex::new(senders),
            has_failed: AtomicBool::new(false),
        }
    }

    fn try_reload(&self) -> Result<Reloaded> {
        let mut senders = self.senders.lock();
        let former = self.fleet.settings();
        let mut settings = Settings { remote_socket: None, ..Settings::load(former.config_file.as_deref())? };
        if self.is_system {
            system::add_defaults(&mut settings)?;
        }
        let needs_restart = keep_fixed_keys(&mut settings.config, &former.config);
        let (receivers, file) = (webhooks::receivers(&settings)?, settings.config_file.clone());
        self.ports.reload(&settings)?;
        self.access.reconfigure(&settings.config.access);
        self.fleet.reconfigure(settings);
        *senders = webhooks::start(&self.fleet, receivers);
        Ok(Reloaded { file, needs_restart })
    }
}

impl Reload for Reloader {
    fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    fn reload(&self) -> Result<Reloaded> {
        let reloaded = tokio::task::block_in_place(|| self.try_reload()).context("cannot reload");
        let reloaded = reloaded.map_err(|error| error.safe("the former configuration stays in force"));
        self.has_failed.store(reloaded.is_err(), Ordering::Relaxed);
        match &reloaded {
            Ok(Reloaded { needs_restart, .. }) if needs_restart.is_empty() => {
                tracing::info!("reloaded the configuration")
            }
            Ok(Reloaded { needs_restart, .. }) => {
                tracing::warn!(
                    "reloaded the configuration, but a restart is needed for {}",
                    needs_restart.join(", ")
                )
            }
            Err(error) => {
                let hint = error.hint.as_ref().map(|hint| format!(" (try {hint})")).unwrap_or_default();
                tracing::error!("{error}{hint}; the former configuration stays in force")
            }
        }
        reloaded
    }
}

/// Puts back the keys that are read only at a start, and names those that had changed.
fn keep_fixed_keys(new: &mut Config, former: &Config) -> Vec<String> {
    let mut changed = Vec::new();
    macro_rules! keep {
        ($($key:ident).+) => {
            if new.$($key).+ != former.$($key).+ {
                new.$($key).+.clone_from(&former.$($key).+);
                changed.push([$(stringify!($key)),+].join("."));
            }
        };
    }
    keep!(access.listen);
    keep!(access.socket);
    keep!(access.socket_group);
    keep!(archive.lease);
    keep!(e2b.listen);
    keep!(gate.policy);
    keep!(metrics.listen);
    keep!(store.guest_reserve);
    changed
}
