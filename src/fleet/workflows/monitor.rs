//! Watches the fleet as a whole, and tells clients its samples and its status.

use std::sync::Arc;
use std::time::Duration;

use crate::fleet::metering::Sampler;
use crate::fleet::services::Services;
use crate::fleet::shared::Shared;
use crate::model::{Change, GraphPoint, Sample};
use crate::store::history::Measurement;
use crate::{host, runtime};

/// With nothing running, only the host's date needs watching.
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
/// While every guest stays below this much of a CPU, their figures hardly change and are measured less often.
const QUIET_PERCENT: f32 = 10.0;
const QUIET_INTERVAL: Duration = Duration::from_secs(4);
/// A wake changes the status by taking a waiting process, and is mostly over after this long.
const STATUS_DELAY: Duration = Duration::from_millis(500);

pub async fn sample_forever(services: Arc<Services>) {
    let shared = &services.shared;
    let mut was_running = false;
    let mut was_quiet = false;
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
        let is_quiet = is_running && vms.iter().all(|vm| vm.cpu_percent < QUIET_PERCENT);
        let holds_memory = is_running || !services.standby.vms(None).is_empty();
        if holds_memory {
            tokio::spawn(services.memory.clone().relieve_pressure());
        }
        if is_running || was_running {
            let released_bytes = shared.registry.released_bytes();
            let sample = Sample { at: host::now(), released_bytes, vms };
            shared.history.add_measurements(measurements(shared, &sample), !is_running);
            shared.bus.publish(Change::Sample(sample));
        }
        was_running = is_running;
        let interval = if !holds_memory {
            IDLE_INTERVAL
        } else if is_quiet && was_quiet {
            QUIET_INTERVAL
        } else {
            Sampler::INTERVAL
        };
        was_quiet = is_quiet;
        if tokio::time::timeout(interval, services.sampler.running_changed()).await.is_ok() {
            // Walking a guest's pages would compete with the first command after its wake.
            tokio::time::sleep(Sampler::INTERVAL / 4).await;
        }
    }
}

/// A sample as the history keeps it: a point for each running VM, and their sum for the host.
fn measurements(shared: &Shared, sample: &Sample) -> Vec<Measurement> {
    let mut host =
        GraphPoint { at: sample.at, released_bytes: sample.released_bytes, ..GraphPoint::default() };
    let mut measurements = Vec::new();
    for vm in &sample.vms {
        let found = shared.registry.read(&vm.id, |entry| (entry.record.is_sealed(), entry.health().cloned()));
        let Some((is_sealed, health)) = found else { continue };
        let health = health.unwrap_or_default();
        host.cpu_percent += vm.cpu_percent;
        host.memory_bytes += vm.memory_bytes;
        host.received_bytes_per_second += health.received_bytes_per_second;
        host.sent_bytes_per_second += health.sent_bytes_per_second;
        let point = GraphPoint {
            at: sample.at,
            cpu_percent: vm.cpu_percent,
            memory_bytes: vm.memory_bytes,
            released_bytes: 0,
            guest_memory_bytes: health.memory_used_bytes,
            guest_disk_bytes: health.disk_used_bytes,
            received_bytes_per_second: health.received_bytes_per_second,
            sent_bytes_per_second: health.sent_bytes_per_second,
        };
        if !is_sealed {
            measurements.push(Measurement { vm: Some(vm.id.clone()), point });
        }
    }
    measurements.push(Measurement { vm: None, point: host });
    measurements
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
