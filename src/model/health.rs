//! What a guest reports of itself: its memory, its disk, its load and its processes.

use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Result, Timestamp, text};

/// The workloads count as busy while they use this much of one CPU.
pub const BUSY_PERCENT: f32 = 85.0;
/// A shorter burst of work is not worth anyone's attention.
const BUSY_FOR_LONG: Duration = Duration::from_secs(10);
/// From this percentage on, a guest's disk or memory counts as nearly full.
pub const NEARLY_FULL_PERCENT: f64 = 90.0;

/// The guest supplies these figures, and the host cannot verify them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Health {
    /// When the guest reported it.
    pub at: Timestamp,
    /// The guest's memory size, less what new work could have without killing anything.
    pub memory_used_bytes: u64,
    pub memory_bytes: u64,
    /// The size of the guest's filesystem, less what can still be written to it.
    pub disk_used_bytes: u64,
    pub disk_bytes: u64,
    /// A disk with no free inode takes no new file, however many bytes are free.
    pub inodes_used: u64,
    pub inodes: u64,
    /// How many processes the guest's kernel has killed for lack of memory since it booted.
    pub oom_kills: u64,
    pub last_oom_kill: Option<OomKill>,
    /// Absent if the guest's kernel does not measure it.
    pub pressure: Option<Pressure>,
    /// The workloads' CPU use as a percentage of one CPU, without the VMM's own.
    pub cpu_percent: f32,
    /// Since when the workloads have kept a CPU busy.
    pub busy_since: Option<Timestamp>,
    /// The program that uses the most CPU while they do.
    pub busiest: Option<String>,
    /// Network traffic in either direction, as the host counts it.
    pub received_bytes_per_second: u64,
    pub sent_bytes_per_second: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OomKill {
    /// When the guest's agent noticed it.
    pub at: Timestamp,
    pub program: Option<String>,
}

/// The percentage of the last ten seconds in which some process waited for each resource.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pressure {
    pub cpu: f32,
    pub memory: f32,
    pub io: f32,
}

impl fmt::Display for Pressure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cpu {:.0}%, memory {:.0}%, io {:.0}%", self.cpu, self.memory, self.io)
    }
}

pub fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 / whole as f64 * 100.0 }
}

impl Health {
    pub fn memory_percent(&self) -> f64 {
        percent(self.memory_used_bytes, self.memory_bytes)
    }

    /// How full the disk is, in bytes or in inodes, whichever is worse.
    pub fn disk_percent(&self) -> f64 {
        percent(self.disk_used_bytes, self.disk_bytes).max(percent(self.inodes_used, self.inodes))
    }

    pub fn is_disk_nearly_full(&self) -> bool {
        self.disk_percent() >= NEARLY_FULL_PERCENT
    }

    pub fn is_memory_nearly_full(&self) -> bool {
        self.memory_percent() >= NEARLY_FULL_PERCENT
    }

    pub fn is_busy_for_long(&self) -> bool {
        self.busy_since.is_some_and(|since| self.at.since(since) >= BUSY_FOR_LONG)
    }

    /// Whether a client that has `earlier` would show something else by now. An idle guest causes no events.
    pub fn differs_visibly(&self, earlier: &Self) -> bool {
        let marks = |health: &Self| {
            [health.is_disk_nearly_full(), health.is_memory_nearly_full(), health.is_busy_for_long()]
        };
        marks(self) != marks(earlier)
            || self.oom_kills != earlier.oom_kills
            || self.busiest != earlier.busiest
            || (self.memory_percent() - earlier.memory_percent()).abs() >= 2.0
            || (self.disk_percent() - earlier.disk_percent()).abs() >= 1.0
    }

    /// What still holds once the guest has stopped running.
    pub fn at_rest(&self) -> Self {
        Self {
            pressure: None,
            cpu_percent: 0.0,
            busy_since: None,
            busiest: None,
            received_bytes_per_second: 0,
            sent_bytes_per_second: 0,
            ..self.clone()
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GuestProcess {
    pub pid: u32,
    pub user: String,
    /// The name of its program.
    pub program: String,
    /// Its command line. That may hold a secret, so a caller who is no operator gets the program's name.
    pub command: String,
    /// As a percentage of one CPU, over the last few seconds at most.
    pub cpu_percent: f32,
    /// Its resident memory.
    pub memory_bytes: u64,
    /// When it started, in clock ticks after the guest's boot. This tells it from a later one with its pid.
    pub started: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KillRequest {
    pub pid: u32,
    /// The signal's number.
    pub signal: i32,
    /// Refuse unless the process has this `started`.
    pub started: Option<u64>,
}

/// The signals that have a name here, with their numbers in a guest.
pub const SIGNALS: [(&str, i32); 8] = [
    ("TERM", 15),
    ("KILL", 9),
    ("INT", 2),
    ("HUP", 1),
    ("STOP", 19),
    ("CONT", 18),
    ("USR1", 10),
    ("USR2", 12),
];

/// Reads `TERM`, `sigterm` or `15`.
pub fn parse_signal(written: &str) -> Result<i32> {
    let upper = written.trim().to_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let named = SIGNALS.iter().find(|(known, _)| *known == name).map(|(_, number)| *number);
    named.or(name.parse().ok().filter(|number| (1..=64).contains(number))).ok_or_else(|| {
        let names = SIGNALS.map(|(name, _)| name).join(", ");
        Error::invalid(format!("{} is not a signal", text::quote(written)))
            .hint(format!("{names}, or a number from 1 to 64"))
    })
}

pub fn signal_name(signal: i32) -> String {
    match SIGNALS.iter().find(|(_, number)| *number == signal) {
        Some((name, _)) => format!("SIG{name}"),
        None => format!("signal {signal}"),
    }
}
