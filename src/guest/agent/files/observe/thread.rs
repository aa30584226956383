//! Looks at a thread through `/proc`, while an event holds it in a system call.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::code::CommandLine;

/// An event can arrive just before its thread has gone to sleep, and until then its call cannot be read.
const ATTEMPTS: u32 = 200;
const PAUSE: Duration = Duration::from_micros(50);

pub struct Thread(pub i32);

struct SystemCall {
    number: libc::c_long,
    arguments: Vec<u64>,
}

impl Thread {
    /// Whether it runs the agent's binary, as process 1 does, and a command does until it is executed.
    pub fn is_agent(&self) -> bool {
        is_same_file(Path::new(&format!("/proc/{}/exe", self.0)), Path::new("/proc/self/exe"))
    }

    pub fn command_line(&self) -> CommandLine {
        let read = |name: &str| {
            let bytes = fs::read(format!("/proc/{}/{name}", self.0)).unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        CommandLine {
            name: read("comm").trim_end_matches('\n').into(),
            argv: read("cmdline").split_terminator('\0').map(String::from).collect(),
        }
    }

    /// Whether `argument`, taken as a path from the thread's directory, leads to `file`.
    pub fn resolves_to(&self, argument: &str, file: &Path) -> bool {
        is_same_file(&Path::new(&format!("/proc/{}/cwd", self.0)).join(argument), file)
    }

    /// Whether the file that it is opening cannot give it anything that was there before.
    pub fn opens_only_to_write(&self) -> bool {
        let Some(call) = self.system_call() else { return false };
        let flags = match call.number {
            libc::SYS_openat => call.arguments.get(2),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_open => call.arguments.get(1),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_creat => return true,
            _ => None,
        };
        let Some(&flags) = flags else { return false };
        let has = |wanted: libc::c_int| flags as libc::c_int & wanted == wanted;
        has(libc::O_WRONLY) || has(libc::O_TRUNC) || has(libc::O_CREAT | libc::O_EXCL)
    }

    pub fn is_reading_stdin(&self) -> bool {
        self.system_call().is_some_and(|call| call.arguments.first() == Some(&0))
    }

    fn system_call(&self) -> Option<SystemCall> {
        for _ in 0..ATTEMPTS {
            let line = fs::read_to_string(format!("/proc/{}/syscall", self.0)).ok()?;
            let mut words = line.split_whitespace();
            if let Ok(number) = words.next()?.parse() {
                let parse = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok();
                return Some(SystemCall { number, arguments: words.map_while(parse).collect() });
            }
            std::thread::sleep(PAUSE);
        }
        None
    }
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    match (one.metadata(), other.metadata()) {
        (Ok(one), Ok(other)) => (one.dev(), one.ino()) == (other.dev(), other.ino()),
        _ => false,
    }
}
