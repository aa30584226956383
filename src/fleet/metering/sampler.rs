//! Measures the memory and CPU of running VMs.
//!
//! A VM's share of memory is found by a walk over all its pages. That is slow, so a walk is repeated only
//! when a quick figure has moved or the last walk has grown old.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::meters::{Meters, cpu_time_of};
use crate::fleet::shared::Shared;
use crate::model::{ProcessIdentity, VmId, VmSample};

/// A share also changes when other VMs map or drop the same pages, which shows in no quick figure.
const LONGEST_BETWEEN_WALKS: Duration = Duration::from_secs(30);

pub struct Sampler {
    shared: Arc<Shared>,
    meters: Arc<Meters>,
    readings: Mutex<HashMap<VmId, Readings>>,
    running_changed: Notify,
}

#[derive(Clone)]
struct Readings {
    process: ProcessIdentity,
    /// When the CPU time was last read, and what it was.
    cpu: Option<(Instant, Duration)>,
    walk: Option<Walk>,
}

#[derive(Clone, Copy)]
struct Walk {
    at: Instant,
    resident_bytes: u64,
    /// How many VMs ran at the time, if that was looked at.
    running_vms: Option<usize>,
}

impl Sampler {
    pub const INTERVAL: Duration = Duration::from_secs(2);

    pub fn new(shared: Arc<Shared>, meters: Arc<Meters>) -> Self {
        Self { shared, meters, readings: Mutex::default(), running_changed: Notify::new() }
    }

    /// Call it when a VM gains or loses its process.
    pub fn note_running_changed(&self) {
        self.running_changed.notify_one();
    }

    pub async fn running_changed(&self) {
        self.running_changed.notified().await;
    }

    /// Measures every running VM. With `is_exact`, all are walked again if VMs have come or gone, for a
    /// client that is about to add their shares up.
    pub fn measure_all(&self, is_exact: bool) -> Vec<VmSample> {
        let ids = self.shared.registry.collect_running(|entry, _| Some(entry.record.id.clone()));
        self.readings.lock().retain(|id, _| ids.binary_search(id).is_ok());
        let running_vms = is_exact.then_some(ids.len());
        ids.iter().filter_map(|id| self.measure_among(id, running_vms)).collect()
    }

    /// Measures one VM, and walks the pages of no other.
    pub fn measure(&self, id: &VmId) {
        let running_vms = self.shared.registry.collect_running(|_, _| Some(())).len();
        self.measure_among(id, Some(running_vms));
    }

    fn measure_among(&self, id: &VmId, running_vms: Option<usize>) -> Option<VmSample> {
        let running = self.shared.registry.running(id)?;
        let process = &running.process;
        let earlier =
            self.readings.lock().get(id).filter(|earlier| earlier.process == *process.identity()).cloned();
        let mut readings = earlier.unwrap_or_else(|| Readings {
            process: process.identity().clone(),
            cpu: None,
            walk: None,
        });
        let mut sample =
            VmSample { id: id.clone(), memory_bytes: running.memory_bytes, cpu_percent: running.cpu_percent };

        let now = Instant::now();
        let cpu_time = cpu_time_of(process)?;
        match readings.cpu {
            // Over so short a time the figure would be mostly noise.
            Some((then, _)) if now - then < Self::INTERVAL / 2 => {}
            Some((then, before)) => {
                sample.cpu_percent = cpu_time.saturating_sub(before).div_duration_f32(now - then) * 100.0;
                readings.cpu = Some((now, cpu_time));
            }
            None => readings.cpu = Some((now, cpu_time)),
        }
        let resident_bytes = process.resident_bytes()?;
        let is_current = |walk: Walk| {
            now - walk.at < LONGEST_BETWEEN_WALKS
                && resident_bytes.abs_diff(walk.resident_bytes) < walk.resident_bytes / 100
                && (running_vms.is_none() || running_vms == walk.running_vms)
        };
        if !readings.walk.is_some_and(is_current) {
            sample.memory_bytes = process.proportional_bytes()?;
            readings.walk = Some(Walk { at: now, resident_bytes, running_vms });
        }

        self.shared.registry.update_quietly(id, |transient| {
            let listed =
                transient.running.as_mut().filter(|listed| *listed.process.identity() == readings.process)?;
            listed.memory_bytes = sample.memory_bytes;
            listed.cpu_percent = sample.cpu_percent;
            Some(())
        })??;
        self.readings.lock().insert(id.clone(), readings);
        self.meters.observe(id, Some(cpu_time));
        Some(sample)
    }
}
