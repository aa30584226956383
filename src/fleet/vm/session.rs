//! Looks after one session with a guest: serves its connections, notices when it is idle or its main
//! command exits, reads its health, and asks for a new session if the channel breaks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::fleet::request::{Connect, Request, SleepReason};
use crate::fleet::services::Services;
use crate::fleet::shared::Shared;
use crate::guest::Guest;
use crate::model::VmId;
use crate::model::idle::{IdleStatus, SHORTEST_INTERVAL, idle_time};

const FIRST_RECONNECT: Duration = Duration::from_millis(250);
/// A session that lasts this long also ends the back-off.
const SLOWEST_RECONNECT: Duration = Duration::from_secs(60);
/// The wait after a sleep that failed, as on a full disk.
const SLEEP_RETRY: Duration = Duration::from_secs(60);

/// The wait before each question about the main command. It keeps the first one out of a wake's way, and
/// bounds how often a guest can have the catalog written.
const MAIN_COMMAND_PACE: Duration = Duration::from_millis(400);

/// The back-off before a broken channel is opened again. It outlasts a short session.
pub type ReconnectDelay = Arc<Mutex<Duration>>;

pub async fn watch(services: Arc<Services>, id: VmId, guest: Guest, delay: ReconnectDelay) {
    let shared = &services.shared;
    let opened = Instant::now();
    tokio::select! {
        () = services.tunnels.serve(&id, &guest) => {}
        () = watch_idleness(shared, &id, &guest) => {}
        () = watch_main_command(shared, &id, &guest) => {}
        () = services.health.watch(&id, &guest) => {}
    }
    if opened.elapsed() >= SLOWEST_RECONNECT {
        *delay.lock() = Duration::ZERO;
    }
    let is_current = || shared.registry.running(&id).is_some_and(|running| running.guest.is_same(&guest));
    while is_current() {
        let wait = FIRST_RECONNECT.max(*delay.lock());
        *delay.lock() = (wait * 2).min(SLOWEST_RECONNECT);
        tokio::time::sleep(wait).await;
        if is_current()
            && let Err(error) = shared.send(&id, Request::Connect(Connect::IF_AWAKE)).await
        {
            tracing::warn!("{error}");
        }
    }
}

/// It never returns while the VM exists.
async fn watch_main_command(shared: &Shared, id: &VmId, guest: &Guest) {
    let Ok(epoch) = shared.registry.record(id).map(|record| record.epoch) else { return };
    if !guest.can_supervise() {
        return std::future::pending().await;
    }
    let mut seen = None;
    loop {
        tokio::time::sleep(MAIN_COMMAND_PACE).await;
        // A failed snapshot can cost the answer, and the question is then asked again.
        let Ok((revision, status)) = guest.next_main_status(seen).await else { continue };
        seen = Some(revision);
        let Ok(record) = shared.registry.record(id) else { return };
        if record.main.as_deref() != status.as_ref()
            && !record.is_sealed()
            && let Err(error) = shared.send(id, Request::NoteMain { epoch, status }).await
        {
            tracing::debug!("cannot record how the main command of {} stands: {error}", record.full_name());
        }
    }
}

async fn watch_idleness(shared: &Shared, id: &VmId, guest: &Guest) {
    let idle = shared.idle_tracker(id);
    shared.lifetime.started().await;
    let first_observation = shared.clock.now() + SHORTEST_INTERVAL;
    let mut announced = IdleStatus::default();
    while let Some((phase, record)) = shared.registry.read(id, |entry| (entry.phase(), entry.record.clone()))
    {
        let config = shared.settings().config.idle.clone();
        let status =
            if phase.is_none() { idle.status(&record.schedule, &config) } else { IdleStatus::default() };
        if status.sleeps_at != announced.sleeps_at || status.kept_awake_by != announced.kept_awake_by {
            announced = status.clone();
            shared.registry.announce(id);
        }
        if status.sleep_now {
            let pause = match shared.send(id, Request::AutoSleep(SleepReason::Idle)).await {
                Ok(_) => SHORTEST_INTERVAL,
                Err(error) => {
                    shared.warn(Some(id), format!("{error}; it is tried again in a minute"));
                    SLEEP_RETRY
                }
            };
            tokio::time::sleep(pause).await;
            continue;
        }
        let due =
            idle.activity().next_observation(idle_time(record.schedule.idle, &config), status.sleeps_at);
        let wait = due.unwrap_or(first_observation).since(shared.clock.now());
        let is_time = tokio::time::timeout(wait, idle.changed()).await.is_err();
        if is_time && idle.observe(guest, &config).await.is_err() {
            tokio::time::sleep(SHORTEST_INTERVAL).await;
        }
    }
}
