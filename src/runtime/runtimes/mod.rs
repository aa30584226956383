//! The list of backends, and the choice among them.

pub mod survey;

use std::sync::Arc;

use tokio::sync::watch;

use super::confine;
use super::gvisor::{self, Gvisor};
use super::interface::{Progress, Runtime};
use super::microvm::{MicroVms, VmmKind};
use crate::host::settings::Reloadable;
use crate::model::{Accelerator, Backend, BackendChoice, PoolStatus, Result};
use crate::store::{MachineSpec, Store};

pub struct Runtimes {
    backends: Backends,
    pool_status: watch::Sender<PoolStatus>,
}

enum Backends {
    Installed {
        microvms: MicroVms,
        gvisor: Arc<Gvisor>,
        settings: Arc<Reloadable>,
    },
    #[cfg(test)]
    Only(Arc<dyn Runtime>),
}

impl Runtimes {
    /// Every backend that this host may have. None is looked for until it is needed.
    pub fn installed(settings: Arc<Reloadable>, store: Arc<Store>) -> Self {
        if let Some(Err(error)) = confine::verdict() {
            tracing::warn!("{error}");
        }
        let pool_status = watch::Sender::default();
        Self {
            backends: Backends::Installed {
                microvms: MicroVms::new(settings.clone(), store.clone(), pool_status.clone()),
                gvisor: Arc::new(Gvisor::new(settings.clone(), store)),
                settings,
            },
            pool_status,
        }
    }

    /// Runs every machine on `runtime`, with no pool.
    #[cfg(test)]
    pub fn only(runtime: Arc<dyn Runtime>) -> Self {
        Self { backends: Backends::Only(runtime), pool_status: watch::Sender::default() }
    }

    /// The runtime that made `spec`.
    pub fn of(&self, spec: &MachineSpec) -> Arc<dyn Runtime> {
        match &self.backends {
            Backends::Installed { microvms, gvisor, .. } => match spec.backend {
                Backend::Firecracker => microvms.runtime(VmmKind::Firecracker, spec.accelerator),
                Backend::Qemu => microvms.runtime(VmmKind::Qemu, spec.accelerator),
                Backend::Gvisor => gvisor.clone(),
            },
            #[cfg(test)]
            Backends::Only(runtime) => runtime.clone(),
        }
    }

    /// The best runtime that works here. The first call on a host may fetch a kernel and try each backend.
    pub async fn for_new_machine(
        &self,
        choice: BackendChoice,
        progress: Progress<'_>,
    ) -> Result<Arc<dyn Runtime>> {
        match &self.backends {
            Backends::Installed { gvisor, .. } if choice == BackendChoice::Gvisor => Ok(gvisor.clone()),
            Backends::Installed { microvms, .. } => microvms.choose(choice, progress).await,
            #[cfg(test)]
            Backends::Only(runtime) => Ok(runtime.clone()),
        }
    }

    /// What `for_new_machine` would try first with the host's own choice. It can change when that has run.
    pub fn preferred(&self) -> Option<(Backend, Accelerator)> {
        match &self.backends {
            Backends::Installed { microvms, settings, .. } => match settings.current().config.backend {
                BackendChoice::Gvisor => gvisor::preferred(),
                choice => microvms.preferred(choice),
            },
            #[cfg(test)]
            Backends::Only(_) => None,
        }
    }

    /// Names the machines that are likeliest to be restored next. The pool's own task starts processes for them.
    pub fn want_pooled(&self, latest_first: Vec<MachineSpec>) {
        if let Some(microvms) = self.microvms() {
            microvms.pool().want(latest_first);
        }
    }

    pub fn pool_status(&self) -> watch::Receiver<PoolStatus> {
        self.pool_status.subscribe()
    }

    /// Starts the pool's task.
    pub fn start(&self) {
        if let Some(microvms) = self.microvms() {
            tokio::spawn(microvms.pool().clone().keep_filled());
        }
    }

    /// Empties the pool for good. Guests run on.
    pub async fn close(&self) {
        if let Some(microvms) = self.microvms() {
            microvms.pool().close().await;
        }
    }

    fn microvms(&self) -> Option<&MicroVms> {
        match &self.backends {
            Backends::Installed { microvms, .. } => Some(microvms),
            #[cfg(test)]
            Backends::Only(_) => None,
        }
    }
}
