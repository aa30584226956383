//! The table of commands. They belong to the agent, and outlive the session that started them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant, SystemTime};

use rustix::io::Errno;
use rustix::process::WaitOptions;

use crate::cgroups::{Cgroups, Origin};
use crate::console::Console;
use crate::flow::{Io, READS_PER_TURN};
use crate::launch::{self, ChildSetup, Defaults};
use crate::poller::Token;
use crate::process::{Process, Reader};
use crate::spare::Spare;
use crate::wire::{CommandInfo, Frame, Spawn};
use crate::{AGENT_PATH, Doing, checked, exec_plan};

/// How many ended commands are remembered, besides the main one.
const MAX_ENDED: usize = 64;
/// These two limits make the list of commands fit one frame, even if every character needs an escape.
const MAX_LISTED: usize = 256;
const MAX_LISTED_CHARACTERS: usize = 500;

#[derive(Default)]
pub struct Commands {
    table: BTreeMap<u32, Process>,
    /// From the id of each attached stream to the id of its command.
    by_stream: BTreeMap<u32, u32>,
    /// The output pipes of ended commands, read and discarded so that their daemons can write.
    drains: BTreeMap<u32, Vec<OwnedFd>>,
    last_id: u32,
    spare: Option<Spare>,
}

impl Commands {
    /// `stream` is attached to the command from its start.
    pub fn spawn(
        &mut self,
        stream: Option<u32>,
        spawn: &Spawn,
        defaults: &Defaults,
        origin: &Origin,
        cgroups: &mut Cgroups,
        io: &mut Io,
    ) -> io::Result<u64> {
        let approved_for = spawn.gated.then(|| origin.clone());
        let plan = exec_plan::encode(spawn, &defaults.env);
        let from_spare = self.spare.take().and_then(|spare| {
            cgroups.set_leader(spare.id, None);
            Some((spare.id, spare.run(&plan, spawn.pty.is_some())?))
        });
        let (id, launched) = match from_spare {
            Some((id, launched)) => {
                cgroups.activate_spare(id, approved_for);
                (id, launched)
            }
            None => {
                let id = self.next_id();
                let watch = |pipe: &OwnedFd| io.poller.watch(pipe, Token::Command(id));
                let cgroup_procs = &cgroups.create(id, approved_for)?;
                let setup =
                    ChildSetup { pty_size: spawn.pty, image: &defaults.image, cgroup_procs, inherited: None };
                let launched = launch::fork(&setup, watch, || Ok(plan));
                (id, launched.doing("the guest cannot start a process")?)
            }
        };
        cgroups.set_leader(id, Some(launched.pid));
        let takes_input = spawn.pty.is_some() || spawn.takes_input || !(spawn.detached || spawn.internal);
        let process = Process {
            info: CommandInfo {
                id: id.into(),
                argv: shorten_argv(spawn.listed.as_ref().unwrap_or(&spawn.argv)),
                started_unix_ms: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
                status: None,
                attached: true,
                main: spawn.main,
                gated: spawn.gated,
                pty: spawn.pty.is_some(),
            },
            pid: launched.pid,
            stdin: takes_input.then_some(launched.stdin),
            outputs: launched.outputs,
            log: Default::default(),
            readers: Vec::from_iter(stream.map(Reader::new)),
            console: if spawn.main { open_console() } else { None },
            detached: spawn.detached,
            internal: spawn.internal,
            collected: false,
            deadline: spawn.timeout_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms))),
            frozen_at: None,
            timed_out: false,
            job: crate::jobs::describe(spawn, launched.pid),
            sent_until: 0,
            awaits_reader: false,
        };
        if spawn.main {
            self.table.retain(|_, former| !is_finished_main(former));
        }
        self.table.insert(id, process);
        self.by_stream.extend(stream.map(|stream| (stream, id)));
        Ok(id.into())
    }

    fn next_id(&mut self) -> u32 {
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }

    /// Starts a spare process unless there is one. A failure is ignored, because the next command then
    /// only starts more slowly.
    pub fn ensure_spare(&mut self, defaults: &Defaults, cgroups: &mut Cgroups, io: &Io) {
        if self.spare.is_some() {
            return;
        }
        let id = self.next_id();
        let watch = |pipe: &OwnedFd| io.poller.watch(pipe, Token::Command(id));
        let Ok(cgroup_procs) = cgroups.create_spare(id) else { return };
        self.spare = Spare::start(id, &defaults.image, &cgroup_procs, watch).ok();
        cgroups.set_leader(id, self.spare.as_ref().map(Spare::pid));
    }

    pub fn all(&self) -> impl Iterator<Item = &Process> {
        self.table.values()
    }

    pub fn find(&mut self, id: u64) -> io::Result<&mut Process> {
        let found = u32::try_from(id).ok().and_then(|id| self.table.get_mut(&id));
        found.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, format!("the guest has no command {id}")))
    }

    pub fn attach(&mut self, stream: u32, id: u64, io: &mut Io) -> io::Result<u64> {
        self.open(stream, id, io, |process| {
            process.readers.push(Reader::new(stream));
            Ok(id)
        })
    }

    /// Routes a new stream to a command, once `add_reader` has given the command a reader for it.
    pub fn open<T>(
        &mut self,
        stream: u32,
        id: u64,
        io: &mut Io,
        add_reader: impl FnOnce(&mut Process) -> io::Result<T>,
    ) -> io::Result<T> {
        let process = self.find(id)?;
        let answer = add_reader(process)?;
        io.poller.again(process.token());
        self.by_stream.insert(stream, id as u32);
        Ok(answer)
    }

    pub fn signal(&mut self, id: u64, signal: i32, cgroups: &Cgroups) -> io::Result<()> {
        // Stopping an action also stops what has left its process group, or has outlived its first process.
        if signal == libc::SIGKILL
            && let Ok(id) = u32::try_from(id)
            && cgroups.is_gated(id)
        {
            return cgroups.kill(id).doing(format_args!("cannot kill command {id}"));
        }
        let process = self.find(id)?;
        if process.info.status.is_some() {
            return Ok(());
        }
        // SAFETY: it takes only numbers, and the pid is that of a child that is not yet reaped.
        let send = |target| checked(unsafe { libc::kill(target, signal) }).map(drop);
        let pid = process.pid.as_raw_nonzero().get();
        // A process that has only just started has no group of its own yet.
        send(-pid).or_else(|_| send(pid)).doing(format_args!("cannot send signal {signal}"))
    }

    /// The exit status of a command that has ended.
    pub fn status(&self, id: u32) -> Option<i32> {
        self.table.get(&id)?.info.status
    }

    /// Adds a line of the agent's own to a command's output.
    pub fn add_notice(&mut self, id: u32, notice: &str, io: &mut Io) {
        let Some(process) = self.table.get_mut(&id) else { return };
        let last = process.log.read(&mut process.log.end().saturating_sub(1));
        let line_break = if last.is_some_and(|(_, bytes)| bytes != b"\n") { "\n" } else { "" };
        process.log.push(crate::wire::kind::STDERR, format!("{line_break}[{notice}]\n").as_bytes());
        io.poller.again(process.token());
    }

    pub fn resize(&mut self, id: u64, rows: u16, columns: u16) -> io::Result<()> {
        let process = self.find(id)?;
        match &process.outputs[0] {
            Some(master) if process.info.pty => launch::resize(master, rows, columns),
            _ => Ok(()),
        }
    }

    pub fn list(&self) -> Vec<CommandInfo> {
        self.table
            .values()
            .filter(|process| !process.internal && !process.can_be_forgotten())
            .take(MAX_LISTED)
            .map(|process| CommandInfo { attached: process.is_attached(), ..process.info.clone() })
            .collect()
    }

    pub fn attached_count(&self) -> usize {
        self.table.values().filter(|process| process.is_attached() && !process.info.main).count()
    }

    /// Passes a frame to its command. Returns false if the frame's stream belongs to no command.
    pub fn receive(&mut self, frame: &Frame, io: &mut Io) -> bool {
        let Some(id) = self.by_stream.get(&frame.id) else { return false };
        if let Some(process) = self.table.get_mut(id) {
            process.receive(frame, io);
        }
        if frame.kind == crate::wire::kind::CLOSE {
            self.by_stream.remove(&frame.id);
        }
        true
    }

    pub fn detach_all(&mut self, io: &mut Io) {
        self.by_stream.clear();
        for process in self.table.values_mut().filter(|process| !process.readers.is_empty()) {
            process.detach();
            // Nobody attaches again to the agent's own tools, and closing their stdin makes them clean up.
            if process.info.argv.first().is_some_and(|program| program == AGENT_PATH) {
                process.stdin = None;
            }
            io.poller.again(process.token());
        }
    }

    pub fn pump(&mut self, id: u32, io: &mut Io) {
        if let Some(process) = self.table.get_mut(&id) {
            process.pump(io);
            if process.can_be_forgotten() && process.readers.is_empty() {
                self.table.remove(&id);
            }
        }
        if let Some(pipes) = self.drains.get_mut(&id) {
            pipes.retain(|pipe| discard(pipe, Token::Command(id), io));
            if pipes.is_empty() {
                self.drains.remove(&id);
            }
        }
    }

    /// Collects every child that has ended, orphans included.
    pub fn reap(&mut self, cgroups: &mut Cgroups, io: &mut Io) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if let Some(spare) = self.spare.take_if(|spare| spare.pid() == pid) {
                cgroups.set_leader(spare.id, None);
            }
            let found = self
                .table
                .iter_mut()
                .find(|(_, process)| process.pid == pid && process.info.status.is_none());
            let Some((id, process)) = found else { continue };
            let status = status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0));
            self.drains.insert(*id, process.finish(status, io));
            cgroups.set_leader(*id, None);
            io.poller.again(process.token());
        }
        cgroups.sweep();
        self.forget_oldest_ended();
    }

    fn forget_oldest_ended(&mut self) {
        let has_ended = |process: &Process| {
            process.info.status.is_some() && process.readers.is_empty() && !process.info.main
        };
        let mut excess =
            self.table.values().filter(|process| has_ended(process)).count().saturating_sub(MAX_ENDED);
        self.table.retain(|_, process| {
            if excess > 0 && has_ended(process) {
                excess -= 1;
                return false;
            }
            true
        });
    }

    /// Copies waiting output to the console, and says when more of it may be copied.
    pub fn feed_console(&mut self) -> Option<Instant> {
        let mut next = None;
        for Process { console, log, .. } in self.table.values_mut() {
            let Some(console) = console else { continue };
            if console.deadline(log).is_some() {
                console.copy_from(log, Instant::now());
            }
            next = next.into_iter().chain(console.deadline(log)).min();
        }
        next
    }

    /// Kills commands whose time is up, and returns the next deadline. Time spent frozen does not count.
    pub fn enforce_timeouts(&mut self, cgroups: &Cgroups) -> Option<Instant> {
        let mut next: Option<Instant> = None;
        for (id, process) in &mut self.table {
            let Some(deadline) = &mut process.deadline else { continue };
            let now = Instant::now();
            if cgroups.is_frozen(*id) {
                process.frozen_at.get_or_insert(now);
                continue;
            }
            if let Some(frozen_at) = process.frozen_at.take() {
                *deadline = deadline.checked_add(now - frozen_at).unwrap_or(*deadline);
            }
            if *deadline <= now {
                let _ = cgroups.kill(*id);
                process.deadline = None;
                process.timed_out = true;
            } else {
                next = Some(next.map_or(*deadline, |next| next.min(*deadline)));
            }
        }
        next
    }
}

/// Whether a main command has ended, and both its readers and the console have had all of its output.
fn is_finished_main(process: &Process) -> bool {
    let has_backlog =
        process.console.as_ref().is_some_and(|console| console.deadline(&process.log).is_some());
    process.info.main && process.info.status.is_some() && process.readers.is_empty() && !has_backlog
}

fn open_console() -> Option<Console<File>> {
    let flags = libc::O_NOCTTY | libc::O_NONBLOCK;
    let device = File::options().write(true).custom_flags(flags).open("/dev/console").ok()?;
    Some(Console::new(device, Instant::now()))
}

/// Reads and drops what is in the pipe. Returns whether any process can still write to it.
fn discard(pipe: &OwnedFd, token: Token, io: &mut Io) -> bool {
    for _ in 0..READS_PER_TURN {
        match rustix::io::read(pipe, &mut io.scratch[..]) {
            Ok(1..) => {}
            outcome => return outcome == Err(Errno::AGAIN),
        }
    }
    io.poller.again(token);
    true
}

/// Cuts a command line to `MAX_LISTED_CHARACTERS`, ending it with an ellipsis if anything is dropped.
fn shorten_argv(argv: &[String]) -> Vec<String> {
    let mut room = MAX_LISTED_CHARACTERS;
    let mut kept = Vec::new();
    for word in argv {
        let length = word.chars().count();
        if room == 0 || length > room {
            kept.push(word.chars().take(room).chain(['…']).collect());
            break;
        }
        room = room.saturating_sub(length + 1);
        kept.push(word.clone());
    }
    kept
}
