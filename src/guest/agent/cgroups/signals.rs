//! Freezes processes with `SIGSTOP`, where the kernel has no freezer.
//!
//! A shell that saw its job stop would put it in the background. So a parent is stopped before its children,
//! and resumed after them, by when there is no stop left to see.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::process::{Pid, Signal, kill_process};

use super::restart::restart_interrupted_call;

const POLL_INTERVAL: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct SignalFreezer {
    /// For each generation, the processes that were stopped from here, in that order. One that a workload
    /// had stopped is not among them, and so stays stopped.
    stopped: BTreeMap<u32, Vec<Pid>>,
}

impl SignalFreezer {
    /// Returns once none of `members` runs. `resume` undoes it, also after a failure.
    pub fn stop(
        &mut self,
        generation: u32,
        members: impl Fn() -> HashSet<Pid>,
        deadline: Instant,
    ) -> io::Result<()> {
        let stopped = self.stopped.entry(generation).or_default();
        let mut signalled = HashSet::new();
        let mut listed = members();
        loop {
            let running: HashSet<Pid> =
                listed.iter().copied().filter(|process| is_running(*process)).collect();
            for &process in &running {
                let may_stop = parent_of(process).is_none_or(|parent| !running.contains(&parent));
                if may_stop && kill_process(process, Signal::STOP).is_ok() && signalled.insert(process) {
                    stopped.push(process);
                }
            }
            if !running.is_empty() {
                std::thread::sleep(POLL_INTERVAL);
            }
            // A process may have forked before it stopped or ended.
            let listed_again = members();
            if running.is_empty() && listed_again.is_subset(&listed) {
                return Ok(());
            }
            if Instant::now() > deadline {
                return Err(io::Error::other("a process does not stop"));
            }
            listed = listed_again;
        }
    }

    pub fn resume(&mut self, generation: u32) {
        for process in self.stopped.remove(&generation).into_iter().flatten().rev() {
            for thread in threads_of(process).filter(|thread| state_of(process, *thread) == Some('T')) {
                let _ = restart_interrupted_call(thread);
            }
            // It may have been killed meanwhile.
            let _ = kill_process(process, Signal::CONT);
        }
    }
}

/// The fields of a `stat` file that follow the program's name: the state, the parent, and more.
fn stat_fields(path: impl AsRef<std::path::Path>) -> Option<String> {
    let stat = fs::read(path).ok()?;
    Some(String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.into())
}

/// Whether any of its threads has neither stopped nor ended.
fn is_running(process: Pid) -> bool {
    threads_of(process)
        .filter_map(|thread| state_of(process, thread))
        .any(|state| !matches!(state, 'T' | 't' | 'Z' | 'X'))
}

fn threads_of(process: Pid) -> impl Iterator<Item = Pid> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| Pid::from_raw(thread.file_name().to_str()?.parse().ok()?))
}

fn state_of(process: Pid, thread: Pid) -> Option<char> {
    stat_fields(format!("/proc/{process}/task/{thread}/stat"))?.chars().next()
}

fn parent_of(process: Pid) -> Option<Pid> {
    Pid::from_raw(stat_fields(format!("/proc/{process}/stat"))?.split(' ').nth(1)?.parse().ok()?)
}
