//! Restores a snapshot. The guest's workloads stay frozen until the catalog says that the VM runs, so
//! a crash before that leaves it asleep and a crash after that leaves it running.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Driver;
use super::revive::Revived;
use crate::fleet::Fleet;
use crate::fleet::roster::Changes;
use crate::guest::Wake;
use crate::host;
use crate::host::failpoint::failpoint;
use crate::model::idle::WakeCause;
use crate::model::lifecycle::Verb;
use crate::model::*;
use crate::store::{SnapshotRecord, VmRow};

/// The least part of a memory file in the page cache that still counts as warm.
const WARM_FRACTION: f64 = 0.99;

/// When a request reached the orchestrator. Its latency counts from here.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    at: Instant,
    /// The VM was still going to sleep, so it had no flat file yet.
    too_early: bool,
    cause: Option<WakeCause>,
}

impl Arrival {
    pub fn now(too_early: bool) -> Self {
        Self { at: Instant::now(), too_early, cause: None }
    }

    /// The first cause that is named stands.
    pub fn by(self, cause: WakeCause) -> Self {
        Self { cause: self.cause.or(Some(cause)), ..self }
    }
}

struct Counted(Arc<Fleet>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.restores_under_way.fetch_sub(1, Ordering::Relaxed);
    }
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

impl Driver {
    pub async fn restore(&mut self, arrival: Arrival) -> Result<Restore> {
        let restored = match (self.admit(Verb::Restore)?, self.head()) {
            (true, Some(head)) => self.wake(head, arrival).await,
            _ => self.reach_guest().await.map(|_| self.nothing_to_restore(arrival)),
        };
        self.note_activity();
        restored.map_err(|error| self.explain(Verb::Restore, error))
    }

    fn nothing_to_restore(&self, arrival: Arrival) -> Restore {
        let of_wake = self.record.last_wake.as_ref().map(|wake| &wake.checks);
        let checks =
            self.record.blocked.as_ref().map(|it| &it.checks).or(of_wake).cloned().unwrap_or_default();
        let conditions = self.conditions(&self.record.hardware, Some(1.0), 0);
        let latency_ms = millis(arrival.at.elapsed());
        let phases = Phases { queue: latency_ms, ..Phases::default() };
        Restore {
            checks,
            latency_ms,
            phases,
            already_running: true,
            ..self.report(conditions, Temperature::Warm)
        }
    }

    fn conditions(
        &self,
        hardware: &crate::store::MachineSpec,
        cached: Option<f64>,
        concurrent_restores: u32,
    ) -> Conditions {
        Conditions {
            tier: if cached.is_some() { Tier::Warm } else { Tier::Cold },
            cached_fraction: cached.unwrap_or(0.0),
            memory_bytes: hardware.memory_bytes,
            backend: hardware.backend,
            accelerator: hardware.accelerator,
            concurrent_restores,
        }
    }

    fn report(&self, conditions: Conditions, temperature: Temperature) -> Restore {
        let VmRow { id: vm_id, name, namespace, .. } = self.record.clone();
        let (at, phases, checks) = (host::now(), Phases::default(), Vec::new());
        Restore {
            vm_id,
            name,
            namespace,
            at,
            latency_ms: 0.0,
            temperature,
            phases,
            conditions,
            checks,
            blocked: self.blocked_reason(),
            already_running: false,
            warnings: Vec::new(),
        }
    }

    /// Wakes the VM in `snapshot`, which becomes its head.
    pub(super) async fn wake(&mut self, snapshot: SnapshotRecord, arrival: Arrival) -> Result<Restore> {
        let (was_away, before_fetch) = (self.record.is_away(), Instant::now());
        self.bring_back().await?;
        let (size, fetch) = (snapshot.origin.hardware.memory_bytes, before_fetch.elapsed());
        let _room = self.fleet.claim_memory(&self.record, size, arrival.at + fetch).await?;
        let begun = Instant::now();
        self.begin_starting(VmState::Restoring)?;
        let concurrent = self.fleet.restores_under_way.fetch_add(1, Ordering::Relaxed) + 1;
        let _counted = Counted(self.fleet.clone());
        let warm = self.fleet.store.warm.find(&snapshot.manifest).filter(|_| !arrival.too_early && !was_away);
        let cached = warm.as_ref().and_then(|warm| warm.cached_fraction());
        let temperature = if cached >= Some(WARM_FRACTION) { Temperature::Warm } else { Temperature::Cold };
        let mut restore =
            self.report(self.conditions(&snapshot.origin.hardware, cached, concurrent), temperature);

        if was_away {
            restore.conditions.tier = Tier::Archive;
        }
        let committed = async {
            let (revived, adopter) = tokio::join!(self.revive(&snapshot), self.adopter());
            if let Some(host) = adopter {
                return Err(self.note_adoption(host));
            }
            let revived = revived?;
            failpoint("wake.answered")?;
            let mut record = self.entering(VmState::Running);
            record.process = Some(revived.live.machine.process().identity().clone());
            (record.has_loose_disk, record.reason, record.renewal_error) = (true, None, None);
            record.schedule.woken_by = Some(arrival.cause.unwrap_or(WakeCause::Request));
            record.blocked = None;
            let absence = record.slept_at.map(|slept_at| record.since.since(slept_at).as_secs());
            record.longest_absence_seconds = record.longest_absence_seconds.max(absence);
            let mut changes = Changes::default();
            if record.head.as_ref() != Some(&snapshot.id) || self.record.state == VmState::Failed {
                (record.epoch, record.hardware) = (record.epoch + 1, snapshot.origin.hardware.clone());
                let age = host::now().since(snapshot.created_at);
                record.slept_at = Some(record.since.before(age));
                changes = self.replacing_head(&mut record, snapshot);
            }
            self.commit(record, changes).map(|()| revived)
        };
        let Revived { live, stages } = match committed.await {
            Ok(revived) => revived,
            Err(error) => {
                self.clear_directory().await;
                self.fleet.housekeeping.ask();
                return Err(error);
            }
        };
        self.install(live);
        failpoint("wake.committed").unwrap_or_default();
        restore.checks = self.run_checks().await?;
        restore.blocked = self.blocked_reason();

        let done = Instant::now();
        restore.latency_ms = millis(done - arrival.at);
        restore.phases = Phases {
            queue: millis(begun - arrival.at - fetch),
            memory: millis(stages.files_ready - begun + fetch),
            spawn: millis(stages.spawned - stages.files_ready),
            load: millis(stages.loaded - stages.spawned),
            guest: millis(stages.answered - stages.loaded),
            checks: millis(done - stages.answered),
        };
        self.record_wake(&restore);
        Ok(restore)
    }

    fn record_wake(&mut self, restore: &Restore) {
        (self.record.last_wake, self.record.slept_at) = (Some(restore.clone()), None);
        let written = self.fleet.store.catalog.commit_lazily(|transaction| {
            transaction.put_vm(&self.record)?;
            if self.is_sealed() {
                return Ok(());
            }
            self.fleet.queue_restore(transaction, &self.record, restore)?;
            transaction.add_restore(restore)
        });
        written.unwrap_or_else(|error| log::warn!("{error}"));
        self.fleet.apply(Changes { vms: vec![self.record.clone()], ..Changes::default() });
        if self.is_sealed() {
            return;
        }
        self.fleet.bus.publish(Change::Restored(Box::new(restore.clone())));
        log::info!("restored {} in {:.0} ms, {}", self.name(), restore.latency_ms, restore.temperature);
        self.warn_of_long_absences();
        self.fleet.housekeeping.ask();
    }

    pub(super) fn wake_message(&self, record: &VmRow, thaw: bool) -> Wake {
        Wake {
            vm_id: record.id.to_string(),
            hostname: record.name.to_string(),
            epoch: record.epoch,
            forwards: record.network.forwards.iter().map(|forward| forward.guest_port).collect(),
            slept: record.slept_at.map(|slept_at| self.fleet.clock.now().since(slept_at)),
            thaw,
            env: record.workload.env.clone(),
            hook_timeout: Some(self.fleet.settings.config.timeouts.hook.0),
            ..Wake::default()
        }
    }
}
