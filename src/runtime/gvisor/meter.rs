//! Measures a sandbox. Its guest's code runs in processes below it, and its guest's memory is a file without a name.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use procfs::process::Stat;

use crate::host::files;
use crate::runtime::process::{Meter, ticks};
use crate::runtime::procfile;

#[derive(Debug)]
pub struct SandboxMeter;

impl Meter for SandboxMeter {
    fn other_cpu_time(&self, pid: u32) -> Duration {
        let mut total = 0;
        let mut pending = vec![pid];
        while let Some(process) = pending.pop() {
            let Ok(Some(stat)) = procfile::read::<Stat>(process, "stat") else { continue };
            // The time of a child that has ended passes to its parent.
            total += (stat.cutime + stat.cstime).unsigned_abs();
            if process != pid {
                total += stat.utime + stat.stime;
            }
            pending.extend(children(process));
        }
        ticks(total)
    }

    fn shared_memory_bytes(&self, pid: u32) -> u64 {
        let is_guest_memory = |descriptor: &Path| {
            descriptor
                .read_link()
                .is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:runsc-memory"))
        };
        let descriptors = files::entries(Path::new(&format!("/proc/{pid}/fd")));
        let memory = descriptors.iter().filter(|(_, descriptor)| is_guest_memory(descriptor));
        memory.filter_map(|(_, descriptor)| descriptor.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }
}

fn children(pid: u32) -> Vec<u32> {
    let mut children = Vec::new();
    for (_, thread) in files::entries(Path::new(&format!("/proc/{pid}/task"))) {
        let listed = std::fs::read_to_string(thread.join("children")).unwrap_or_default();
        children.extend(listed.split_whitespace().filter_map(|child| child.parse::<u32>().ok()));
    }
    children
}
