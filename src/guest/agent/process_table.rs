//! Lists the guest's processes with their CPU use, and signals them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;

use crate::wake::uptime_ms;
use crate::wire::{MAX_PROCESSES, Process, Processes};
use crate::{Doing, checked, user};

/// Even if JSON escapes every byte, a whole answer then fits in one frame.
const LONGEST_COMMAND: u64 = 500;
const KERNEL_THREAD_FLAG: u64 = 0x20_0000;
const MILLISECONDS_PER_TICK: u64 = 10;
/// The baseline is kept for this long, so that callers who ask together do not shorten each other's window.
const SHORTEST_WINDOW_MS: u64 = 1000;

#[derive(Default)]
pub struct ProcessTable {
    baseline: Option<Baseline>,
}

/// What CPU use is counted from.
struct Baseline {
    taken_at_ms: u64,
    /// Each process's CPU ticks, by its pid and its start.
    ticks: HashMap<(u32, u64), u64>,
}

/// What `/proc/PID/stat` says.
#[derive(Debug, PartialEq)]
struct Stat {
    pid: u32,
    program: String,
    is_kernel_thread: bool,
    cpu_ticks: u64,
    started: u64,
    resident_pages: u64,
}

impl ProcessTable {
    pub fn list(&mut self) -> io::Result<Processes> {
        let now = uptime_ms();
        let mut stats = Stat::read_all()?;
        let ticks = stats.iter().map(|stat| ((stat.pid, stat.started), stat.cpu_ticks)).collect();

        let window_ms = self.baseline.as_ref().map_or(0, |baseline| now - baseline.taken_at_ms);
        if let Some(baseline) = &self.baseline {
            for stat in &mut stats {
                let before = baseline.ticks.get(&(stat.pid, stat.started)).copied().unwrap_or(0);
                stat.cpu_ticks = stat.cpu_ticks.saturating_sub(before);
            }
        }
        if self.baseline.is_none() || window_ms >= SHORTEST_WINDOW_MS {
            self.baseline = Some(Baseline { taken_at_ms: now, ticks });
        }
        stats.sort_by_key(|stat| Reverse((stat.cpu_ticks, stat.resident_pages)));
        stats.truncate(MAX_PROCESSES);
        let users = user::names_by_id("/etc/passwd");
        Ok(Processes { window_ms, processes: stats.into_iter().map(|stat| stat.describe(&users)).collect() })
    }
}

pub fn kill(pid: u32, signal: i32, started: Option<u64>) -> io::Result<()> {
    if pid == 1 {
        return Err(io::Error::other("process 1 is Torpor's agent, and takes no signal"));
    }
    // Only a process that exists gets this far, so the pid cannot stand for a group or for all.
    let stat = Stat::read(pid).filter(|stat| started.is_none_or(|started| started == stat.started));
    if stat.is_none() {
        return Err(io::Error::new(io::ErrorKind::NotFound, format!("there is no process {pid} any more")));
    }
    // SAFETY: the call takes no pointers.
    checked(unsafe { libc::kill(pid as libc::pid_t, signal) }).doing("cannot send the signal").map(drop)
}

/// Kills the workload's process that has the most memory, and returns the name of its program.
pub fn kill_largest() -> Option<String> {
    let workloads = Stat::read_all().ok()?.into_iter().filter(|stat| stat.pid != 1);
    let largest = workloads.max_by_key(|stat| stat.resident_pages)?;
    kill(largest.pid, libc::SIGKILL, Some(largest.started)).ok()?;
    Some(largest.program)
}

impl Stat {
    fn read_all() -> io::Result<Vec<Self>> {
        let entries = fs::read_dir("/proc").doing("cannot list /proc")?.flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Ok(pids.filter_map(Self::read).filter(|stat| !stat.is_kernel_thread).collect())
    }

    fn read(pid: u32) -> Option<Self> {
        Self::parse(pid, &String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?))
    }

    fn parse(pid: u32, line: &str) -> Option<Self> {
        let (before, after) = line.rsplit_once(") ")?;
        let fields: Vec<&str> = after.split(' ').collect();
        // proc(5) numbers the fields from 1, and the first after the name is the third.
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid,
            program: before.split_once(" (")?.1.into(),
            is_kernel_thread: field(9)? & KERNEL_THREAD_FLAG != 0,
            cpu_ticks: field(14)? + field(15)?,
            started: field(22)?,
            resident_pages: field(24)?,
        })
    }

    fn describe(self, users: &HashMap<u32, String>) -> Process {
        let mut arguments = Vec::new();
        // A process that has just ended is listed by its name alone.
        let _ = File::open(format!("/proc/{}/cmdline", self.pid))
            .and_then(|file| file.take(LONGEST_COMMAND).read_to_end(&mut arguments));
        let command = String::from_utf8_lossy(&arguments).trim_end_matches('\0').replace('\0', " ");
        let uid = fs::metadata(format!("/proc/{}", self.pid)).map_or(0, |directory| directory.uid());
        Process {
            pid: self.pid,
            user: users.get(&uid).cloned().unwrap_or_else(|| uid.to_string()),
            command: if command.is_empty() { format!("[{}]", self.program) } else { command },
            program: self.program,
            cpu_ms: self.cpu_ticks * MILLISECONDS_PER_TICK,
            memory_bytes: self.resident_pages * rustix::param::page_size() as u64,
            started: self.started,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_brackets_and_spaces_does_not_shift_the_fields() {
        let line = "7 (a) R 1 (b) S 1 7 7 0 -1 4194304 90 0 0 0 30 12 0 0 20 0 1 0 555 1000 64 0";
        let expected = Stat {
            pid: 7,
            program: "a) R 1 (b".into(),
            is_kernel_thread: false,
            cpu_ticks: 42,
            started: 555,
            resident_pages: 64,
        };
        assert_eq!(Stat::parse(7, line), Some(expected));
    }
}
