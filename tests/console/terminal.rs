//! A program on a pseudo-terminal, and the screen that a person would see.

// The tests and the benchmarks each use their own part of this.
#![allow(dead_code)]

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::process::Command;
use std::time::{Duration, Instant};

use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};
use rustix::termios::{LocalModes, tcgetattr};

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(240);

pub struct Terminal {
    child: Box<dyn Child + Send + Sync>,
    /// Absent once the terminal has been closed.
    master: Option<(Box<dyn MasterPty + Send>, File)>,
    parser: vt100::Parser,
    pub bells: usize,
}

fn pty_size((cols, rows): (u16, u16)) -> PtySize {
    PtySize { rows, cols, ..PtySize::default() }
}

impl Terminal {
    /// A terminal that does not control the program sends it no SIGHUP on closing.
    pub fn open(command: &Command, size: (u16, u16), controls: bool) -> Self {
        let mut builder = CommandBuilder::new(command.get_program());
        builder.args(command.get_args());
        builder.set_controlling_tty(controls);
        builder.env_remove("NO_COLOR");
        for (name, value) in [("TERM", "xterm-256color"), ("COLORTERM", "truecolor"), ("LC_ALL", "C.UTF-8")] {
            builder.env(name, value);
        }
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => builder.env(name, value),
                None => builder.env_remove(name),
            }
        }
        let pair = native_pty_system().openpty(pty_size(size)).unwrap();
        let child = pair.slave.spawn_command(builder).unwrap();
        // SAFETY: `pair.master` keeps the descriptor open while it is copied.
        let file = unsafe { BorrowedFd::borrow_raw(pair.master.as_raw_fd().unwrap()) }.try_clone_to_owned();
        let parser = vt100::Parser::new(size.1.try_into().unwrap(), size.0.try_into().unwrap(), 0);
        Self { child, master: Some((pair.master, file.unwrap().into())), parser, bells: 0 }
    }

    pub fn pid(&self) -> u32 {
        self.child.process_id().unwrap()
    }

    pub fn screen(&self) -> &vt100::Screen {
        self.parser.screen()
    }

    pub fn press(&mut self, keys: &str) {
        self.master.as_mut().unwrap().1.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&mut self, size: (u16, u16)) {
        self.parser.screen_mut().set_size(size.1.try_into().unwrap(), size.0.try_into().unwrap());
        self.master.as_ref().unwrap().0.resize(pty_size(size)).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    pub fn close(&mut self) {
        self.master = None;
    }

    /// Takes in what the program has written, and returns whether there was any.
    pub fn read(&mut self) -> bool {
        let (mut bytes, pause) = ([0; 1 << 16], Duration::from_millis(20));
        let timeout = Timespec::try_from(pause).unwrap();
        let length = self.master.as_mut().and_then(|(_, file)| {
            match poll(&mut [PollFd::new(file, PollFlags::IN)], Some(&timeout)) {
                Ok(0) => Some(0),
                _ => file.read(&mut bytes).ok(),
            }
        });
        let Some(length) = length else {
            std::thread::sleep(pause);
            return false;
        };
        self.bells += bytes[..length].iter().filter(|&&byte| byte == 7).count();
        self.parser.process(&bytes[..length]);
        length > 0
    }

    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !holds(self) {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let gives_up = (!self.read() && has_ended) || start.elapsed() > PATIENCE;
            assert!(!gives_up || holds(self), "never saw {what} in\n{}", self.screen().contents());
        }
    }

    /// Waits for one row that holds all of these.
    #[track_caller]
    pub fn wait_for(&mut self, parts: &[&str]) {
        self.wait_until(&format!("{parts:?}"), |it| {
            it.screen().rows(0, u16::MAX).any(|row| parts.iter().all(|part| row.contains(part)))
        });
    }

    /// Waits for a clean exit that leaves the terminal, if it is still there, as it was found.
    #[track_caller]
    pub fn wait_for_exit(&mut self) {
        self.wait_until("the exit", |it| it.child.try_wait().unwrap().is_some());
        while self.read() {}
        assert!(self.child.wait().unwrap().success(), "{}", self.screen().contents());
        if let Some((_, file)) = &self.master {
            let screen = self.screen();
            assert!(!screen.alternate_screen() && !screen.hide_cursor() && !screen.bracketed_paste());
            assert_eq!(screen.mouse_protocol_mode(), vt100::MouseProtocolMode::None);
            assert!(tcgetattr(file).unwrap().local_modes.contains(LocalModes::ECHO | LocalModes::ICANON));
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            self.signal(Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
