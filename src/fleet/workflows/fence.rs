//! Renews this host's lease in the archive, and stops the VMs that have failover when it lapses.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::fleet::request::{Arrival, Request, SleepReason};
use crate::fleet::services::Services;
use crate::model::idle::WakeCause;
use crate::model::{ErrorKind, VmId, VmState};
use crate::runtime::Process;

const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// It does nothing until a VM here has failover.
pub async fn run(services: Arc<Services>) {
    if !has_failover(&services) {
        services.archive.needs_lease.cancelled().await;
    }
    tokio::join!(renew_forever(&services), watch_forever(&services));
}

fn has_failover(services: &Services) -> bool {
    !services.shared.registry.collect(|entry| entry.record.failover.then_some(())).is_empty()
}

async fn renew_forever(services: &Services) {
    let mut has_failed = false;
    loop {
        if has_failover(services) {
            let renewed = services.archive.renew_lease().await;
            if let (Err(error), false) = (&renewed, has_failed) {
                services.shared.warn(None, format!("cannot renew the lease in the archive: {error}"));
            }
            has_failed = renewed.is_err();
        }
        tokio::time::sleep(services.archive.lease_duration() / 12).await;
    }
}

async fn watch_forever(services: &Arc<Services>) {
    let shared = &services.shared;
    let stopping = Arc::new(Mutex::new(HashSet::<VmId>::new()));
    loop {
        let running = shared.registry.collect_running(|entry, running| {
            entry.record.failover.then(|| (entry.record.clone(), running.process.clone()))
        });
        for (record, process) in running {
            if shared.is_fenced(&record) && stopping.lock().insert(record.id.clone()) {
                let (services, stopping) = (services.clone(), stopping.clone());
                tokio::spawn(async move {
                    stop(&services, &record.id, &process).await;
                    stopping.lock().remove(&record.id);
                    wake_with_lease(&services, &record.id).await;
                });
            }
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
}

/// Half of the lease has passed. The guest has until nine tenths to hibernate.
async fn stop(services: &Services, id: &VmId, process: &Process) {
    let shared = &services.shared;
    services.tunnels.egress(id).rules_changed();
    let patience = services.archive.lease_duration() * 2 / 5;
    let sleep = shared.send(id, Request::AutoSleep(SleepReason::Fenced));
    if !matches!(tokio::time::timeout(patience, sleep).await, Ok(Ok(_))) && !process.has_exited() {
        process.kill().await;
        shared.warn(Some(id), format!("killed {id}, which did not hibernate when the lease lapsed"));
    }
}

/// It gives up when the VM has been adopted, or anything else has been done with it.
async fn wake_with_lease(services: &Services, id: &VmId) {
    let shared = &services.shared;
    let Ok(stopped) = shared.registry.record(id) else { return };
    let is_untouched = || {
        let record = shared.registry.record(id);
        record.is_ok_and(|record| record.state() == VmState::Hibernated && record.since == stopped.since)
    };
    while is_untouched() {
        if shared.lease.period(shared.clock.now()).is_some() {
            let woken = shared.send(id, Request::Wake(Arrival::now(WakeCause::Startup))).await;
            if !woken.is_err_and(|error| error.kind == ErrorKind::Unavailable) {
                return;
            }
        }
        tokio::time::sleep(WATCH_INTERVAL * 10).await;
    }
}
