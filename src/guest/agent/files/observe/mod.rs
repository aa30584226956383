//! Watches which programs run in the guest, and which files they read as code or as data.
//!
//! Every open waits for this process, which has one thread. So while it watches, it must itself open
//! nothing outside `/proc`.

mod code;
mod fanotify;
mod findings;
mod thread;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use self::fanotify::{Access, Event, Fanotify};
use self::findings::{Findings, Role};
use self::thread::Thread;
use super::entry::encode;
use crate::Doing;
use crate::boot::DIRECT_DIRECTORIES;
use crate::user::WORKSPACE;
use crate::wire::{MOST_OBSERVED_CODE, Observed};

const FILESYSTEMS: [&str; 4] = ["/", "/run", "/dev/shm", WORKSPACE];

pub struct Observer {
    fanotify: Fanotify,
    findings: Findings,
    /// Files that a shell has opened and that nobody has read yet. The first read tells a script from a
    /// redirection.
    unread: BTreeSet<String>,
}

impl Observer {
    pub fn start() -> io::Result<Self> {
        // This process may have copies of the mounts by now, and commands use those of the first process.
        let open = |directory: &&str| File::open(format!("/proc/1/root{directory}"));
        let directories = Vec::from_iter(FILESYSTEMS.iter().chain(&DIRECT_DIRECTORIES).flat_map(open));
        let fanotify = Fanotify::new().doing("the guest's kernel has no fanotify permission events")?;
        for directory in &directories {
            fanotify.watch_filesystem(directory).doing("the guest's kernel cannot watch a filesystem")?;
        }
        Ok(Self { fanotify, findings: Findings::default(), unread: BTreeSet::new() })
    }

    /// Answers events until `input` is readable or closed.
    pub fn watch_until(mut self, input: BorrowedFd) -> io::Result<Observed> {
        loop {
            let mut sources =
                [PollFd::new(&input, PollFlags::IN), PollFd::new(&self.fanotify, PollFlags::IN)];
            match rustix::event::poll(&mut sources, None) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            if !sources[0].revents().is_empty() {
                return Ok(self.finish());
            }
            let Ok(events) = self.fanotify.events() else {
                self.findings.is_incomplete = true;
                continue;
            };
            for event in events {
                if self.examine(&event).is_err() {
                    self.findings.is_incomplete = true;
                }
                self.fanotify.allow(event);
            }
        }
    }

    fn finish(mut self) -> Observed {
        if may_miss_reads() {
            for path in self.unread {
                self.findings.note(path, Role::Code);
            }
        }
        self.findings.finish()
    }

    fn examine(&mut self, event: &Event) -> io::Result<()> {
        if event.access == Access::Read {
            self.fanotify.stop_watching_reads(&event.file);
        }
        let metadata = event.file.metadata()?;
        // A file without a name, such as a here-document, was made by the command itself.
        if !metadata.is_file() || metadata.nlink() == 0 {
            return Ok(());
        }
        let path = fs::read_link(format!("/proc/self/fd/{}", event.file.as_raw_fd()))?;
        let name = encode(&path);
        let thread = Thread(event.thread);
        match event.access {
            Access::Execute => self.findings.note(name, Role::Program),
            _ if self.findings.is_code(&name) => {}
            Access::Open if thread.is_agent() || thread.opens_only_to_write() => {}
            Access::Open => self.note_open(&event.file, &path, &thread)?,
            Access::Read => {
                self.unread.remove(&name);
                let reader = thread.command_line();
                let is_code = if thread.is_reading_stdin() { reader.runs_stdin() } else { reader.is_shell() };
                if is_code {
                    self.findings.note(name, Role::Code);
                }
            }
        }
        Ok(())
    }

    fn note_open(&mut self, file: &File, path: &Path, thread: &Thread) -> io::Result<()> {
        let name = encode(path);
        if code::has_code_name(path) || has_shebang(file) {
            self.findings.note(name, Role::Code);
            let source = code::python_source(path).and_then(|source| source.canonicalize().ok());
            if let Some(source) = source.filter(|source| source.is_file()) {
                self.findings.note(encode(&source), Role::Code);
            }
            return Ok(());
        }
        let opener = thread.command_line();
        if opener.scripts().iter().any(|script| thread.resolves_to(script, path)) {
            self.findings.note(name, Role::Code);
            return Ok(());
        }
        self.findings.note(name.clone(), Role::Data);
        if opener.is_shell() && !code::is_library_data(path) {
            if self.unread.len() == MOST_OBSERVED_CODE {
                return Err(io::Error::other("too many files are open and unread"));
            }
            self.unread.insert(name);
            self.fanotify.watch_reads(file)?;
        }
        Ok(())
    }
}

fn has_shebang(file: &File) -> bool {
    let mut start = [0; 2];
    file.read_exact_at(&mut start, 0).is_ok() && start == *b"#!"
}

/// Newer kernels decide when a file is opened whether its reads are reported, which may be before this
/// process asks for them. There, a file that seems unread could have been a script.
fn may_miss_reads() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|number| number.parse().ok()).collect();
    version[..] >= [6, 14][..]
}
