//! The VMMs of one home, and the state that they share.

use std::sync::Arc;

use tokio::sync::watch;

use super::candidate::VmmKind;
use super::pool::Pool;
use super::runtime::{MicroVmRuntime, Shared};
use super::selection;
use crate::host::settings::Reloadable;
use crate::model::{Accelerator, Backend, BackendChoice, PoolStatus, Result};
use crate::runtime::interface::{Progress, Runtime};
use crate::store::Store;

pub struct MicroVms(Arc<Shared>);

impl MicroVms {
    pub fn new(settings: Arc<Reloadable>, store: Arc<Store>, pool_status: watch::Sender<PoolStatus>) -> Self {
        let pool = Arc::new(Pool::new(settings.clone(), store.clone(), pool_status));
        Self(Arc::new(Shared { settings, store, pool, artifact_sources: Default::default() }))
    }

    pub fn runtime(&self, kind: VmmKind, accelerator: Accelerator) -> Arc<dyn Runtime> {
        Arc::new(MicroVmRuntime::new(kind, accelerator, self.0.clone()))
    }

    pub async fn choose(&self, choice: BackendChoice, progress: Progress<'_>) -> Result<Arc<dyn Runtime>> {
        let chosen = selection::choose(&self.0.settings.current(), choice, progress).await?;
        Ok(self.runtime(chosen.kind, chosen.accelerator))
    }

    pub fn preferred(&self, choice: BackendChoice) -> Option<(Backend, Accelerator)> {
        let candidates = selection::candidates(&self.0.settings.current(), choice).ok()?;
        candidates.first().map(|best| (best.kind.backend(), best.accelerator))
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.0.pool
    }
}
