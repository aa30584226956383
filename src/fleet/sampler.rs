//! Measures the memory and CPU of running VMs, and keeps their logs bounded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Fleet;
use crate::host;
use crate::model::{Change, Sample, VmId, VmSample};
use crate::runtime::{self, Process};

const INTERVAL: Duration = Duration::from_secs(2);
/// With nothing running, only the host's date is watched.
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
/// A share also changes when other VMs map or drop the same pages, which shows in no quick figure.
const LONGEST_BETWEEN_WALKS: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub struct Usage {
    pub process: Process,
    pub memory_bytes: u64,
    pub cpu_percent: f32,
    cpu_reading: Option<(Instant, Duration)>,
    /// When the pages were last walked, what was resident then, and how many VMs ran.
    walk: Option<(Instant, u64, usize)>,
}

impl Usage {
    pub fn new(process: Process) -> Self {
        Self { process, memory_bytes: 0, cpu_percent: 0.0, cpu_reading: None, walk: None }
    }

    /// `None` once the process has ended, since its pid may be another's by then.
    pub fn cpu_time(&self) -> Option<Duration> {
        self.process.cpu_time().filter(|_| !self.process.has_exited())
    }

    /// Returns the CPU time that it read.
    fn measure(&mut self, running: usize) -> Option<Duration> {
        let (now, cpu_time, resident) = (Instant::now(), self.cpu_time()?, self.process.resident_bytes()?);
        match self.cpu_reading {
            Some((then, _)) if now - then < INTERVAL / 2 => {}
            earlier => {
                let busy = earlier
                    .map(|(then, before)| cpu_time.saturating_sub(before).div_duration_f32(now - then));
                (self.cpu_percent, self.cpu_reading) = (busy.unwrap_or(0.0) * 100.0, Some((now, cpu_time)));
            }
        }
        let is_current = |(then, before, ran): (Instant, u64, usize)| {
            now - then < LONGEST_BETWEEN_WALKS && resident.abs_diff(before) < before / 100 && ran == running
        };
        if !self.walk.is_some_and(is_current) {
            (self.memory_bytes, self.walk) =
                (self.process.proportional_bytes()?, Some((now, resident, running)));
        }
        Some(cpu_time)
    }
}

impl Fleet {
    pub(super) fn measure(&self) -> Vec<VmSample> {
        let running: Vec<(VmId, Usage)> = self.roster.lock().running.clone().into_iter().collect();
        let count = running.len();
        let measured = running.into_iter().filter_map(|(id, mut usage)| {
            let cpu_time = usage.measure(count)?;
            let mut roster = self.roster.lock();
            let slot =
                roster.running.get_mut(&id).filter(|it| it.process.identity() == usage.process.identity())?;
            *slot = usage;
            let sample = VmSample { id, memory_bytes: slot.memory_bytes, cpu_percent: slot.cpu_percent };
            self.meter(&mut roster, &sample.id, Some(cpu_time));
            Some(sample)
        });
        measured.collect()
    }

    pub(super) async fn sample_forever(self: Arc<Self>) {
        let mut was_running = false;
        loop {
            let vms = tokio::task::block_in_place(|| {
                self.follow_date();
                let vms = self.measure();
                for vm in &vms {
                    runtime::bound_logs(&self.directory(&vm.id));
                }
                self.save_meters_if_due();
                vms
            });
            let is_running = !vms.is_empty();
            if is_running {
                tokio::spawn(self.clone().relieve_pressure());
            }
            if is_running || was_running {
                let released_bytes = self.roster.lock().released_bytes;
                self.bus.publish(Change::Sample(Sample { at: host::now(), released_bytes, vms }));
            }
            was_running = is_running;
            let interval = if is_running { INTERVAL } else { IDLE_INTERVAL };
            if tokio::time::timeout(interval, self.running_changed.notified()).await.is_ok() {
                // Walking a guest's pages would compete with the first command after its wake.
                tokio::time::sleep(INTERVAL / 4).await;
            }
        }
    }
}
