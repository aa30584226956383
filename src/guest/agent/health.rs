//! Reads how the guest's memory and disk stand, and notices when the kernel kills for lack of memory.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::time::SystemTime;

use crate::Doing;
use crate::wire::{Health, OomKill};

#[derive(Default)]
pub struct HealthReader {
    oom_kills: u64,
    last_oom_kill: Option<OomKill>,
    has_unreported_kill: bool,
}

impl HealthReader {
    pub fn note_oom_kills(&mut self, count: u64, program: Option<String>) {
        let noticed_unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        self.oom_kills += count;
        self.last_oom_kill = Some(OomKill { noticed_unix_ms, program });
        self.has_unreported_kill = true;
    }

    pub fn read(&mut self, cpu_micros: u64) -> io::Result<Health> {
        let memory = fs::read_to_string("/proc/meminfo").doing("cannot read /proc/meminfo")?;
        // A kernel without an OOM killer lacks this file.
        let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
        let disk = rustix::fs::statvfs("/").doing("cannot examine the disk")?;

        let oom_kills = figure(&counters, "oom_kill ").unwrap_or(0);
        if oom_kills > self.oom_kills {
            self.note_oom_kills(oom_kills - self.oom_kills, last_victim());
        }
        Ok(Health {
            memory_available_bytes: figure(&memory, "MemAvailable:").unwrap_or(0) << 10,
            // As in `df`, the blocks that the filesystem keeps for itself count as neither used nor free.
            disk_bytes: (disk.f_blocks - disk.f_bfree + disk.f_bavail) * disk.f_frsize,
            disk_available_bytes: disk.f_bavail * disk.f_frsize,
            inodes: disk.f_files,
            inodes_available: disk.f_ffree,
            cpu_micros,
            oom_kills: self.oom_kills,
            last_oom_kill: self.last_oom_kill.clone(),
            oom_kill_is_new: std::mem::take(&mut self.has_unreported_kill),
            pressure: pressure(),
        })
    }
}

/// The number on the line that begins with `label`.
fn figure(table: &str, label: &str) -> Option<u64> {
    table.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

fn pressure() -> Option<[f32; 3]> {
    let read = |resource: &str| {
        let text = fs::read_to_string(format!("/proc/pressure/{resource}")).ok()?;
        text.strip_prefix("some avg10=")?.split(' ').next()?.parse().ok()
    };
    Some([read("cpu")?, read("memory")?, read("io")?])
}

/// The program that the kernel's log last names as killed. Each read of the log gives one record.
fn last_victim() -> Option<String> {
    let mut log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").ok()?;
    let mut record = vec![0; 8192];
    let mut victim = None;
    // The count is bounded, because a workload can write to the log as fast as it is read.
    for _ in 0..20_000 {
        match log.read(&mut record) {
            Ok(length @ 1..) => victim = victim_in(&String::from_utf8_lossy(&record[..length])).or(victim),
            // The oldest records were overwritten meanwhile.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            _ => break,
        }
    }
    victim
}

fn victim_in(record: &str) -> Option<String> {
    let (_, rest) = record.split_once("Killed process ")?;
    Some(rest.split_once(" (")?.1.split_once(") total-vm")?.0.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_victim_is_read_from_the_kernels_record() {
        let record =
            "3,412,9120,-;Out of memory: Killed process 87 (my (big) job) total-vm:97204kB, anon-rss:1kB\n";
        assert_eq!(victim_in(record).as_deref(), Some("my (big) job"));
        assert_eq!(victim_in("6,1,0,-;Linux version 6.1\n"), None);
    }
}
