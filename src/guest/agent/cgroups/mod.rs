//! Holds each command and all its descendants in a cgroup, to freeze, kill and meter them.
//!
//! Commands are grouped in generations, and a freeze applies to whole generations. A command that
//! starts while every generation is frozen begins a new one. Where cgroups have no freezer,
//! signals stand in for it.

mod foreign;
mod restart;
mod signals;

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal};

use self::foreign::ForeignCgroups;
use self::signals::SignalFreezer;
use crate::Doing;

const ROOT: &str = "/sys/fs/cgroup/torpor";

/// The VM and the epoch under which a gated command was approved.
#[derive(Clone, Default, PartialEq)]
pub struct Origin {
    pub vm_id: String,
    pub epoch: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    /// Frozen by this session, whose `Resume` thaws it.
    Paused,
    /// Frozen by an earlier session. Only a wake or the operator thaws it.
    Held,
    /// The generation holds only the spare process, and is never frozen.
    Spare,
}

struct Group {
    generation: u32,
    /// Set for a gated command.
    approved_for: Option<Origin>,
    /// The command's first process, until it is reaped. It joins the cgroup by itself.
    leader: Option<Pid>,
}

pub struct Cgroups {
    generations: BTreeMap<u32, State>,
    groups: BTreeMap<u32, Group>,
    foreign: ForeignCgroups,
    /// Present where the kernel has only the first version of cgroups, with no freezer.
    signals: Option<SignalFreezer>,
    /// There, a cgroup's CPU time is forgotten when it is removed, and is therefore kept here.
    removed_cpu_micros: u64,
}

fn path(generation: u32, command: u32) -> String {
    format!("{ROOT}/{generation}/{command}")
}

fn generation_path(generation: u32) -> PathBuf {
    format!("{ROOT}/{generation}").into()
}

fn cpu_micros(cgroup: &Path) -> u64 {
    let statistics = fs::read_to_string(cgroup.join("cpu.stat")).unwrap_or_default();
    statistics.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok()).unwrap_or(0)
}

/// What the first version of cgroups has counted for the workloads.
fn accounted_cpu_micros() -> u64 {
    let nanoseconds = fs::read_to_string(format!("{ROOT}/cpuacct.usage")).unwrap_or_default();
    nanoseconds.trim().parse().unwrap_or(0) / 1000
}

fn set_frozen(cgroup: &Path, value: &str) -> io::Result<()> {
    match fs::write(cgroup.join("cgroup.freeze"), value) {
        // A workload removed it, so it was empty.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// `events` is a cgroup's `cgroup.events` file.
fn reports_frozen(events: &File) -> io::Result<bool> {
    let mut text = [0; 128];
    let length = events.read_at(&mut text, 0)?;
    Ok(text[..length].windows(8).any(|window| window == b"frozen 1"))
}

fn wait_until_frozen(cgroup: &Path, start: Instant, timeout: Duration) -> io::Result<()> {
    let Ok(events) = File::open(cgroup.join("cgroup.events")) else { return Ok(()) };
    while !reports_frozen(&events)? {
        if start.elapsed() > timeout {
            return Err(io::Error::other("a process is stuck in the kernel"));
        }
        let pause = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
        let _ = rustix::event::poll(&mut [PollFd::new(&events, PollFlags::PRI)], Some(&pause));
    }
    Ok(())
}

impl Cgroups {
    pub fn with_freezer() -> io::Result<Self> {
        fs::create_dir(ROOT).doing("cannot create the workloads' cgroup")?;
        Ok(Self {
            generations: BTreeMap::new(),
            groups: BTreeMap::new(),
            foreign: ForeignCgroups::default(),
            signals: None,
            removed_cpu_micros: 0,
        })
    }

    pub fn without_freezer() -> io::Result<Self> {
        Ok(Self { signals: Some(SignalFreezer::default()), ..Self::with_freezer()? })
    }

    /// Makes a command's cgroup, and returns the file through which a process joins it.
    pub fn create(&mut self, command: u32, approved_for: Option<Origin>) -> io::Result<String> {
        let running = self.generations.iter().find(|(_, state)| **state == State::Running);
        self.add(
            running.map_or(command, |(generation, _)| *generation),
            State::Running,
            command,
            approved_for,
        )
    }

    /// Like `create`, but in a generation of its own, which no freeze touches until `activate_spare`.
    pub fn create_spare(&mut self, command: u32) -> io::Result<String> {
        self.add(command, State::Spare, command, None)
    }

    pub fn activate_spare(&mut self, command: u32, approved_for: Option<Origin>) {
        self.generations.insert(command, State::Running);
        if let Some(group) = self.groups.get_mut(&command) {
            group.approved_for = approved_for;
        }
    }

    fn add(
        &mut self,
        generation: u32,
        state: State,
        command: u32,
        approved_for: Option<Origin>,
    ) -> io::Result<String> {
        fs::create_dir_all(path(generation, command)).doing("cannot create a cgroup")?;
        self.generations.insert(generation, state);
        self.groups.insert(command, Group { generation, approved_for, leader: None });
        Ok(path(generation, command) + "/cgroup.procs")
    }

    pub fn set_leader(&mut self, command: u32, leader: Option<Pid>) {
        if let Some(group) = self.groups.get_mut(&command) {
            group.leader = leader;
        }
    }

    /// Removes the cgroups of ended commands that left no daemon behind.
    pub fn sweep(&mut self) {
        if self.signals.is_none() {
            return self.remove_unused();
        }
        let before = accounted_cpu_micros();
        self.remove_unused();
        self.removed_cpu_micros += before.saturating_sub(accounted_cpu_micros());
    }

    fn remove_unused(&mut self) {
        let is_in_use =
            |path: String| fs::remove_dir(path).is_err_and(|error| error.kind() != io::ErrorKind::NotFound);
        self.groups
            .retain(|command, group| group.leader.is_some() || is_in_use(path(group.generation, *command)));
        self.generations.retain(|generation, _| {
            self.groups.values().any(|group| group.generation == *generation)
                || is_in_use(format!("{ROOT}/{generation}"))
        });
    }

    /// Whether any workload may be running now.
    pub fn has_running(&self) -> bool {
        self.generations.values().any(|state| *state == State::Running)
    }

    pub fn is_frozen(&self, command: u32) -> bool {
        let state = self.groups.get(&command).and_then(|group| self.generations.get(&group.generation));
        state.is_some_and(|state| *state != State::Running)
    }

    /// Freezes every workload and waits until all have stopped. `thaw_paused` undoes it, also after a
    /// failure.
    pub fn freeze(&mut self, timeout: Duration) -> io::Result<()> {
        let start = Instant::now();
        if let Some(signals) = &mut self.signals {
            for (generation, state) in
                self.generations.iter_mut().filter(|(_, state)| **state == State::Running)
            {
                *state = State::Paused;
                let members = || {
                    let groups = self.groups.iter().filter(|(_, group)| group.generation == *generation);
                    groups
                        .flat_map(|(command, group)| members(*command, group).into_iter().chain(group.leader))
                        .collect()
                };
                signals.stop(*generation, members, start + timeout)?;
            }
            return Ok(());
        }
        for (generation, state) in &mut self.generations {
            if *state == State::Running {
                set_frozen(&generation_path(*generation), "1")?;
                *state = State::Paused;
            }
        }
        self.foreign.freeze_more()?;
        loop {
            let generations = self.generations.iter().filter(|(_, state)| **state != State::Spare);
            let generations = generations.map(|(generation, _)| generation_path(*generation));
            for cgroup in generations.chain(self.foreign.frozen()) {
                wait_until_frozen(&cgroup, start, timeout)?;
            }
            // A process may have made another cgroup, and moved into it, before it stopped.
            if !self.foreign.freeze_more()? {
                return Ok(());
            }
            if start.elapsed() > timeout {
                return Err(io::Error::other("a process keeps making or thawing cgroups"));
            }
        }
    }

    /// Keeps paused generations frozen, because the session that would have resumed them is over.
    pub fn hold_paused(&mut self) {
        for state in self.generations.values_mut() {
            if *state == State::Paused {
                *state = State::Held;
            }
        }
        self.foreign.hold_paused();
    }

    pub fn thaw_paused(&mut self) -> io::Result<()> {
        self.thaw(&[State::Paused])
    }

    pub fn thaw_all(&mut self) -> io::Result<()> {
        self.thaw(&[State::Paused, State::Held])
    }

    fn thaw(&mut self, states: &[State]) -> io::Result<()> {
        for (generation, state) in &mut self.generations {
            if states.contains(state) {
                match &mut self.signals {
                    Some(signals) => signals.resume(*generation),
                    None => {
                        set_frozen(&generation_path(*generation), "0").doing("cannot thaw the workloads")?
                    }
                }
                *state = State::Running;
            }
        }
        self.foreign.thaw(states).doing("cannot thaw the workloads")
    }

    /// Kills a command and its descendants. A frozen process dies without running another instruction.
    pub fn kill(&self, command: u32) -> io::Result<()> {
        let Some(group) = self.groups.get(&command) else { return Ok(()) };
        if let Some(leader) = group.leader {
            let _ = rustix::process::kill_process(leader, Signal::KILL);
        }
        if fs::write(path(group.generation, command) + "/cgroup.kill", "1").is_err() {
            // That file came with Linux 5.14. Without it, a process may fork between the listing and the signal.
            let mut killed = HashSet::new();
            while let fresh @ [_, ..] =
                &Vec::from_iter(self.processes(command).into_iter().filter(|process| killed.insert(*process)))
                    [..]
            {
                for process in fresh {
                    match rustix::process::kill_process(*process, Signal::KILL) {
                        Ok(()) | Err(rustix::io::Errno::SRCH) => {}
                        Err(error) => return Err(error.into()),
                    }
                }
            }
        }
        Ok(())
    }

    /// Kills what is left of commands that were approved for another VM, or before a rollback.
    pub fn kill_gated_except(&self, origin: &Origin) -> io::Result<()> {
        for (command, group) in &self.groups {
            if group.approved_for.as_ref().is_some_and(|approved_for| approved_for != origin) {
                self.kill(*command).doing(format_args!("cannot kill command {command}"))?;
            }
        }
        Ok(())
    }

    pub fn is_gated(&self, command: u32) -> bool {
        self.groups.get(&command).is_some_and(|group| group.approved_for.is_some())
    }

    pub fn running_gated(&self) -> Vec<u32> {
        let groups =
            self.groups.iter().filter(|(_, group)| group.approved_for.is_some() && group.leader.is_some());
        groups.map(|(command, _)| *command).collect()
    }

    pub fn processes(&self, command: u32) -> Vec<Pid> {
        self.groups.get(&command).map(|group| members(command, group)).unwrap_or_default()
    }

    pub fn cpu_micros(&mut self) -> u64 {
        if self.signals.is_some() {
            return self.removed_cpu_micros + accounted_cpu_micros();
        }
        cpu_micros(Path::new(ROOT)) + self.foreign.cpu_micros()
    }
}

fn members(command: u32, group: &Group) -> Vec<Pid> {
    let list = fs::read_to_string(path(group.generation, command) + "/cgroup.procs").unwrap_or_default();
    list.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect()
}
