//! The cgroups that workloads make beside the agent's own, as container engines do for their containers.
//!
//! Whatever runs in them is a workload too, so they are frozen and metered with the commands.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::{ROOT, State, cpu_micros, set_frozen};

const HIERARCHY: &str = "/sys/fs/cgroup";

#[derive(Default)]
pub struct ForeignCgroups {
    /// Those that the agent has frozen, each of which is `Paused` or `Held`.
    frozen: BTreeMap<PathBuf, State>,
    /// The CPU time of each when it was last read.
    last_cpu_micros: BTreeMap<PathBuf, u64>,
    total_cpu_micros: u64,
}

fn list() -> Vec<PathBuf> {
    let entries = fs::read_dir(HIERARCHY).into_iter().flatten().flatten();
    let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    directories.map(|entry| entry.path()).filter(|path| path != Path::new(ROOT)).collect()
}

impl ForeignCgroups {
    /// Starts to freeze those that are not frozen yet, and says whether there were any. One that its owner
    /// has frozen is left to that owner to thaw.
    pub fn freeze_more(&mut self) -> io::Result<bool> {
        let mut running = list();
        running.retain(|cgroup| fs::read(cgroup.join("cgroup.freeze")).is_ok_and(|value| value == b"0\n"));
        if running.is_empty() {
            return Ok(false);
        }
        // Some engines begin by moving every process out of the top cgroup, and the agent must never freeze.
        fs::write(Path::new(HIERARCHY).join("cgroup.procs"), "0")?;
        for cgroup in running {
            set_frozen(&cgroup, "1")?;
            self.frozen.insert(cgroup, State::Paused);
        }
        Ok(true)
    }

    pub fn frozen(&self) -> impl Iterator<Item = PathBuf> {
        self.frozen.keys().cloned()
    }

    pub fn hold_paused(&mut self) {
        for state in self.frozen.values_mut() {
            *state = State::Held;
        }
    }

    pub fn thaw(&mut self, states: &[State]) -> io::Result<()> {
        for (cgroup, state) in &self.frozen {
            if states.contains(state) {
                set_frozen(cgroup, "0")?;
            }
        }
        self.frozen.retain(|_, state| !states.contains(state));
        Ok(())
    }

    /// The CPU time that they have used. It does not fall when one of them is removed.
    pub fn cpu_micros(&mut self) -> u64 {
        let before = std::mem::take(&mut self.last_cpu_micros);
        for cgroup in list() {
            let used = cpu_micros(&cgroup);
            // A smaller figure means that the cgroup was made anew.
            self.total_cpu_micros +=
                before.get(&cgroup).and_then(|old| used.checked_sub(*old)).unwrap_or(used);
            self.last_cpu_micros.insert(cgroup, used);
        }
        self.total_cpu_micros
    }
}
