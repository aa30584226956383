//! Watches the fleet as a whole, and tells clients its samples and its status.

use std::sync::Arc;
use std::time::Duration;

use crate::fleet::metering::Sampler;
use crate::fleet::services::Services;
use crate::fleet::shared::Shared;
use crate::model::{Change, Sample};
use crate::{host, runtime};

/// With nothing running, only the host's date needs watching.
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
/// A wake changes the status by taking a waiting process, and is mostly over after this long.
const STATUS_DELAY: Duration = Duration::from_millis(500);

pub async fn sample_forever(services: Arc<Services>) {
    let shared = &services.shared;
    let mut was_running = false;
    loop {
        let vms = tokio::task::block_in_place(|| {
            follow_date(shared);
            let vms = services.sampler.measure_all(false);
            for vm in &vms {
                runtime::bound_logs(&shared.directory(&vm.id));
            }
            services.meters.save_if_due();
            vms
        });
        let is_running = !vms.is_empty();
        let holds_memory = is_running || !services.standby.vms(None).is_empty();
        if holds_memory {
            tokio::spawn(services.memory.clone().relieve_pressure());
        }
        if is_running || was_running {
            let released_bytes = shared.registry.released_bytes();
            shared.bus.publish(Change::Sample(Sample { at: host::now(), released_bytes, vms }));
        }
        was_running = is_running;
        let interval = if holds_memory { Sampler::INTERVAL } else { IDLE_INTERVAL };
        if tokio::time::timeout(interval, services.sampler.running_changed()).await.is_ok() {
            // Walking a guest's pages would compete with the first command after its wake.
            tokio::time::sleep(Sampler::INTERVAL / 4).await;
        }
    }
}

pub fn follow_date(shared: &Shared) {
    if shared.clock.follow_date(&shared.store.catalog) {
        tracing::info!("the host's date was changed; every countdown keeps the time that it had left");
        shared.registry.announce_dates();
    }
}

pub async fn announce_status_forever(services: Arc<Services>) {
    let mut totals = services.housekeeper.totals();
    let mut pool = services.runtimes.pool_status();
    loop {
        tokio::select! {
            Ok(()) = totals.changed() => services.announce_status(),
            Ok(()) = pool.changed() => announce_after_wake(&services).await,
            () = services.standby.changed() => announce_after_wake(&services).await,
        }
    }
}

/// Gathering the status at once would compete with the wake that changed it.
async fn announce_after_wake(services: &Services) {
    tokio::time::sleep(STATUS_DELAY).await;
    services.announce_status();
}
