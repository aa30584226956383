//! Starts the VM's main command, starts it again when it exits, and replaces it when the host says so.
//!
//! This is the agent's job and not the host's, so that it goes on while no orchestrator runs.

use std::time::{Duration, Instant, SystemTime};

use crate::cgroups::{Cgroups, Origin};
use crate::commands::Commands;
use crate::flow::Io;
use crate::launch::Defaults;
use crate::say;
use crate::wire::{CANNOT_RUN, MainCommand, MainPhase, MainReport, Reply, Spawn};

const FIRST_DELAY: Duration = Duration::from_secs(1);
/// A run that lasts this long also ends the back-off.
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// How long a command that is replaced has between `SIGTERM` and `SIGKILL`.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Supervisor {
    wanted: MainCommand,
    state: State,
    /// The latest command that was started. Its cgroup may still hold daemons after it has ended.
    command: Option<u32>,
    /// The wait that followed the latest exit.
    delay: Duration,
    pub workloads: Workloads,
    report: MainReport,
    /// The host's request that waits for news, and the revision that it has seen.
    watcher: Option<(u32, Option<u64>)>,
}

#[derive(Default, Clone, Copy)]
enum State {
    #[default]
    Idle,
    Due(Instant),
    Running {
        since: Instant,
    },
    /// It is being replaced. `kill_at` is absent once it has been killed.
    Stopping {
        kill_at: Option<Instant>,
    },
}

/// Whether the guest's workloads may run. A new command would run beside frozen ones, so none is started
/// then. The cgroups cannot say, because between two runs there may be no workload to freeze.
#[derive(Default, Clone, Copy, PartialEq)]
pub enum Workloads {
    #[default]
    Thawed,
    /// Frozen by this session, whose `Resume` thaws them.
    Paused,
    /// Frozen by an earlier session. Only a wake or the operator thaws them.
    Held,
}

impl Workloads {
    pub fn change(&mut self, from: Self, to: Self) {
        if *self == from {
            *self = to;
        }
    }
}

/// The parts of the agent that starting and stopping a command need.
pub struct Launcher<'a> {
    pub commands: &'a mut Commands,
    pub cgroups: &'a mut Cgroups,
    pub defaults: &'a Defaults,
    pub io: &'a mut Io,
}

impl Supervisor {
    pub fn supervise(&mut self, wanted: MainCommand, launcher: &mut Launcher) {
        let is_new = wanted.argv != self.wanted.argv;
        self.wanted = wanted;
        if is_new {
            return self.replace(launcher);
        }
        // Only the policy has changed, which also applies to an exit that has already happened.
        if let (State::Idle | State::Due(_), Some((status, _))) = (self.state, self.report.last_exit) {
            self.follow_exit(status, Duration::ZERO);
        }
    }

    fn replace(&mut self, launcher: &mut Launcher) {
        self.report = MainReport { revision: self.report.revision + 1, ..MainReport::default() };
        self.delay = Duration::ZERO;
        self.state = match (self.state, self.command) {
            (State::Running { .. }, Some(id)) => {
                let _ = launcher.commands.signal(id.into(), libc::SIGTERM, launcher.cgroups);
                State::Stopping { kill_at: Some(Instant::now() + GRACE) }
            }
            (State::Stopping { .. }, _) => self.state,
            _ => State::Due(Instant::now()),
        };
    }

    /// Has `advance` answer the request `id` once the report's revision is not `seen`.
    pub fn watch(&mut self, id: u32, seen: Option<u64>) {
        self.watcher = Some((id, seen));
    }

    pub fn end_session(&mut self) {
        self.watcher = None;
    }

    /// When `advance` next has something to do, unless a process ends before that.
    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            _ if self.workloads != Workloads::Thawed => None,
            State::Due(at) => Some(at),
            State::Stopping { kill_at } => kill_at,
            State::Idle | State::Running { .. } => None,
        }
    }

    /// Acts on an exit or a deadline, and tells the host of any change.
    pub fn advance(&mut self, launcher: &mut Launcher) {
        if let Some(id) = self.command
            && let Some(status) = launcher.commands.status(id)
            // A shell dies of the signal at once, and the program that it started still has its grace.
            && (!self.is_in_grace() || launcher.cgroups.processes(id).is_empty())
            && let Some(notice) = self.note_exit(status)
        {
            launcher.commands.add_notice(id, &notice, launcher.io);
        }
        if self.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            // What is left of the last run could hold a port or a lock that the next one needs.
            if let Some(id) = self.command {
                let _ = launcher.cgroups.kill(id);
            }
            match self.state {
                State::Stopping { .. } => self.state = State::Stopping { kill_at: None },
                _ => self.start(launcher),
            }
        }
        if let Some((id, _)) = self.watcher.take_if(|(_, seen)| *seen != Some(self.report.revision)) {
            launcher.io.reply(id, &Reply::Main(self.report));
        }
    }

    fn is_in_grace(&self) -> bool {
        matches!(self.state, State::Stopping { kill_at: Some(_) })
    }

    /// Returns the line for the log, unless this exit has been noted before.
    fn note_exit(&mut self, status: i32) -> Option<String> {
        match self.state {
            State::Running { since } => {
                self.record_exit(status, since.elapsed());
                let sequel = match self.state {
                    State::Due(_) => format!(", and starts again in {}s", self.delay.as_secs()),
                    _ => String::new(),
                };
                Some(format!("the main command exited with status {status}{sequel}"))
            }
            State::Stopping { .. } => {
                self.state = State::Due(Instant::now());
                Some("the main command was stopped, because it was changed or removed".into())
            }
            State::Idle | State::Due(_) => None,
        }
    }

    fn record_exit(&mut self, status: i32, ran_for: Duration) {
        let unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        self.report.last_exit = Some((status, unix_ms));
        self.delay = next_delay(self.delay, ran_for);
        self.follow_exit(status, self.delay);
    }

    fn follow_exit(&mut self, status: i32, delay: Duration) {
        let restarts =
            if status == 0 { self.wanted.restarts_after_success } else { self.wanted.restarts_after_failure };
        self.state = if restarts { State::Due(Instant::now() + delay) } else { State::Idle };
        self.set_phase(if restarts { MainPhase::Restarting } else { MainPhase::Exited });
    }

    fn start(&mut self, launcher: &mut Launcher) {
        self.command = None;
        self.state = State::Idle;
        let Some(argv) = self.wanted.argv.clone() else { return };
        let spawn = Spawn { argv, main: true, detached: true, ..Spawn::default() };
        let Launcher { commands, cgroups, defaults, io } = launcher;
        self.report.restarts = self.report.restarts.saturating_add(self.report.last_exit.is_some().into());
        match commands.spawn(None, &spawn, defaults, &Origin::default(), cgroups, io) {
            Ok(id) => {
                self.command = Some(id as u32);
                self.state = State::Running { since: Instant::now() };
                self.set_phase(MainPhase::Running);
            }
            Err(error) => {
                say(format_args!("cannot start the main command: {error}"));
                self.record_exit(CANNOT_RUN, Duration::ZERO);
            }
        }
    }

    fn set_phase(&mut self, phase: MainPhase) {
        self.report.phase = Some(phase);
        self.report.revision += 1;
    }
}

fn next_delay(last: Duration, ran_for: Duration) -> Duration {
    if ran_for >= LONGEST_DELAY { FIRST_DELAY } else { (last * 2).clamp(FIRST_DELAY, LONGEST_DELAY) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_minute_and_a_long_run_resets_it() {
        let mut delay = Duration::ZERO;
        let delays = [0, 0, 0, 0, 0, 0, 0, 59, 60, 0].map(|ran_for| {
            delay = next_delay(delay, Duration::from_secs(ran_for));
            delay.as_secs()
        });
        assert_eq!(delays, [1, 2, 4, 8, 16, 32, 60, 60, 1, 2]);
    }
}
