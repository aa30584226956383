//! Holds a guest to its memory size, under a kernel that has no OOM killer.
//!
//! It looks more often as the memory fills. A workload can still overshoot between two looks.

use std::time::{Duration, Instant};

use crate::process_table;

/// No workload is expected to take fresh memory faster than this.
const BYTES_PER_MILLISECOND: u64 = 2 << 20;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// A victim's memory takes a moment to come back.
const PAUSE_AFTER_KILL: Duration = Duration::from_millis(500);

pub struct MemoryGuard {
    next_look: Instant,
}

impl MemoryGuard {
    pub fn new() -> Self {
        Self { next_look: Instant::now() }
    }

    pub fn deadline(&self) -> Instant {
        self.next_look
    }

    /// Kills the largest process if no memory is free, and returns the name of its program.
    pub fn enforce(&mut self) -> Option<String> {
        let now = Instant::now();
        if now < self.next_look {
            return None;
        }
        let system = rustix::system::sysinfo();
        let free_bytes = system.freeram * u64::from(system.mem_unit);
        if free_bytes > 0 {
            let until_full = Duration::from_millis(free_bytes / BYTES_PER_MILLISECOND);
            self.next_look = now + until_full.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
            return None;
        }
        self.next_look = now + PAUSE_AFTER_KILL;
        process_table::kill_largest()
    }
}
