//! Keeps each running guest's health up to date. Asking a guest is no activity, and a sleeping one is not asked.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::fleet::per_vm::PerVm;
use crate::fleet::shared::Shared;
use crate::guest::{Guest, Traffic, wire};
use crate::host;
use crate::model::units::Size;
use crate::model::{BUSY_PERCENT, EventType, Health, OomKill, Pressure, Timestamp, VmId, trouble};

const INTERVAL: Duration = Duration::from_secs(5);
/// The first question keeps out of the way of the work that the VM woke for.
const FIRST_AFTER: Duration = Duration::from_secs(2);
/// How long a client or a sleep waits for a fresh report before it makes do with the last.
const PATIENCE: Duration = Duration::from_secs(1);
/// Rates over a shorter time would be mostly noise.
const SHORTEST_WINDOW: Duration = Duration::from_secs(1);
/// Listing processes costs a guest more than a report does.
const BUSIEST_EVERY: Duration = Duration::from_secs(30);

pub struct HealthWatch {
    shared: Arc<Shared>,
    probes: PerVm<Probe>,
}

/// Lets others have a VM's one watching task ask at once, so a guest never has two questions open.
#[derive(Default)]
struct Probe {
    wanted: Notify,
    answered: Notify,
    asked_at: Mutex<Option<Instant>>,
}

/// The counters that rates are measured from.
struct Baseline {
    at: Instant,
    cpu_micros: u64,
    traffic: Traffic,
}

impl HealthWatch {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, probes: PerVm::default() }
    }

    /// Does nothing unless the VM runs and its guest answers in good time.
    pub async fn refresh(&self, id: &VmId) {
        let running = self.shared.registry.running(id);
        if !running.is_some_and(|running| running.is_reachable() && running.guest.reports_health()) {
            return;
        }
        let probe = self.probes.get_or_insert(id, Probe::default);
        if probe.asked_at.lock().is_some_and(|asked_at| asked_at.elapsed() > PATIENCE) {
            return;
        }
        let answered = probe.answered.notified();
        probe.wanted.notify_one();
        let _ = tokio::time::timeout(PATIENCE, answered).await;
    }

    pub async fn refresh_all(&self) {
        let ids = self.shared.registry.collect_running(|entry, _| Some(entry.record.id.clone()));
        futures_util::future::join_all(ids.iter().map(|id| self.refresh(id))).await;
    }

    /// Runs for as long as the session, and never returns.
    pub async fn watch(&self, id: &VmId, guest: &Guest) {
        if !guest.reports_health() {
            return std::future::pending().await;
        }
        let probe = self.probes.get_or_insert(id, Probe::default);
        probe.asked_at.lock().take();
        let mut reader = Reader { guest, baseline: None, latest: Health::default(), announced: None };
        let mut busiest_due = Instant::now();
        let mut wait = FIRST_AFTER;
        loop {
            let _ = tokio::time::timeout(wait, probe.wanted.notified()).await;
            wait = INTERVAL;
            *probe.asked_at.lock() = Some(Instant::now());
            if let Ok(report) = guest.health().await {
                reader.take(&self.shared, id, &report);
            }
            probe.asked_at.lock().take();
            probe.answered.notify_waiters();

            let is_due = reader.latest.busiest.is_none() || Instant::now() >= busiest_due;
            if reader.latest.busy_since.is_some() && is_due {
                busiest_due = Instant::now() + BUSIEST_EVERY;
                let processes = guest.processes().await.unwrap_or_default();
                reader.latest.busiest = processes.into_iter().next().map(|process| process.program);
            }
        }
    }
}

/// Turns one session's reports into its VM's health.
struct Reader<'a> {
    guest: &'a Guest,
    baseline: Option<Baseline>,
    latest: Health,
    /// What clients were last told.
    announced: Option<Health>,
}

impl Reader<'_> {
    fn take(&mut self, shared: &Shared, id: &VmId, report: &wire::Health) {
        let found = shared.registry.read(id, |entry| {
            (entry.record.clone(), entry.health().is_some_and(Health::is_disk_nearly_full))
        });
        let Some((record, disk_was_full)) = found else { return };
        // The report that first counted a kill may have been lost to a time-out.
        let has_new_kill =
            report.oom_kill_is_new || (self.announced.is_some() && report.oom_kills > self.latest.oom_kills);
        self.read_levels(report, record.machine.memory_bytes);
        self.read_rates(report);

        let health = &self.latest;
        let is_current = shared.registry.update_quietly(id, |transient| {
            let running = transient.running.as_mut().filter(|running| running.guest.is_same(self.guest))?;
            running.health = Some(Arc::new(health.clone()));
            Some(())
        });
        if is_current.flatten().is_none() {
            return;
        }
        let name = record.full_name();
        if has_new_kill {
            let program = health.last_oom_kill.as_ref().and_then(|kill| kill.program.as_deref());
            let message = format!(
                "{name} ran out of its {} of memory, and the OOM killer ended {}",
                Size(health.memory_bytes),
                program.unwrap_or("a process")
            );
            shared.warn_of(Some(id), EventType::Health, message);
        }
        if health.is_disk_nearly_full() && !disk_was_full {
            shared.warn_of(
                Some(id),
                EventType::Health,
                format!("{name}: its {}", trouble::disk_fullness(health)),
            );
        }
        if self.announced.as_ref().is_none_or(|announced| health.differs_visibly(announced)) {
            self.announced = Some(health.clone());
            shared.registry.announce(id);
        }
    }

    fn read_levels(&mut self, report: &wire::Health, memory_bytes: u64) {
        let now = host::now();
        let health = &mut self.latest;
        health.at = now;
        health.memory_bytes = memory_bytes;
        health.memory_used_bytes = memory_bytes.saturating_sub(report.memory_available_bytes);
        health.disk_bytes = report.disk_bytes;
        health.disk_used_bytes = report.disk_bytes.saturating_sub(report.disk_available_bytes);
        health.inodes = report.inodes;
        health.inodes_used = report.inodes.saturating_sub(report.inodes_available);
        health.oom_kills = report.oom_kills;
        health.last_oom_kill = report.last_oom_kill.as_ref().map(|kill| OomKill {
            // A workload can set the guest's clock to any time.
            at: Timestamp::from_millis(kill.noticed_unix_ms).min(now),
            program: kill.program.clone(),
        });
        let percentages = report.pressure.map(|figures| figures.map(|figure| figure.clamp(0.0, 100.0)));
        health.pressure = percentages.map(|[cpu, memory, io]| Pressure { cpu, memory, io });
    }

    fn read_rates(&mut self, report: &wire::Health) {
        let present =
            Baseline { at: Instant::now(), cpu_micros: report.cpu_micros, traffic: self.guest.traffic() };
        let Some(earlier) = &self.baseline else {
            self.baseline = Some(present);
            return;
        };
        let window = present.at - earlier.at;
        if window < SHORTEST_WINDOW {
            return;
        }
        let rate = |now: u64, before: u64| now.saturating_sub(before) as f64 / window.as_secs_f64();
        let health = &mut self.latest;
        health.cpu_percent = (rate(present.cpu_micros, earlier.cpu_micros) / 10_000.0).round() as f32;
        health.received_bytes_per_second = rate(present.traffic.received, earlier.traffic.received) as u64;
        health.sent_bytes_per_second = rate(present.traffic.sent, earlier.traffic.sent) as u64;
        if health.cpu_percent >= BUSY_PERCENT {
            health.busy_since.get_or_insert(health.at.before(window));
        } else {
            health.busy_since = None;
            health.busiest = None;
        }
        self.baseline = Some(present);
    }
}
