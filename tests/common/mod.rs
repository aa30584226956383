//! A throwaway home with real guests, driven through the real `torpor` command.
//!
//! `TORPOR_BACKEND` chooses the VMM, and is `qemu` unless set.

// Each test program uses its own part of this.
#![allow(dead_code)]

mod environment;
mod rootfs;
mod seaweed;
mod skip;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

#[allow(unused_imports)]
pub use rootfs::{kept, rootfs};
use rustix::process::{Pid, Signal, kill_process};
#[allow(unused_imports)]
pub use seaweed::Seaweed;
use serde_json::Value;
#[allow(unused_imports)]
pub use skip::{has, lacks, not_for_this_backend, skip_loudly};

pub const TORPOR: &str = env!("CARGO_BIN_EXE_torpor");
pub const MIB: u64 = 1 << 20;
pub const PATIENT_TIMEOUTS: &str = "\n[timeouts]\nboot = \"5m\"\nguest = \"2m\"\n";

pub fn backend() -> String {
    std::env::var("TORPOR_BACKEND").unwrap_or("qemu".into())
}

/// Shared by all tests, so that the kernel is fetched once.
pub fn cache() -> PathBuf {
    std::env::var_os("TORPOR_CACHE")
        .map_or(Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"), PathBuf::from)
}

/// Where the Makefile puts the tools that it fetches, with or without `CARGO_TARGET_DIR`.
pub fn target_directory() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap()
}

/// A program on `PATH`, or where the Makefile unpacks it.
pub fn tool(name: &str) -> Option<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let unpacked = ["prometheus/usr/bin", "registry/usr/bin", "seaweedfs/bin", "kubernetes/bin"]
        .map(|it| target_directory().join(it));
    let found = std::env::split_paths(&path).chain(unpacked).map(|it| it.join(name)).find(|it| it.is_file());
    if found.is_none() {
        skip_loudly(&format!("{name} is not installed"));
    }
    found.map(Command::new)
}

/// Ports for a server that cannot choose its own. They lie below those that the kernel hands out, so no
/// connection can take one before the server has started.
pub fn free_ports<const N: usize>() -> [u16; N] {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || {
        (20_000 + (std::process::id() % 100 * 100 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 10_000) as u16
    };
    let is_free = |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok();
    [(); N].map(|()| std::iter::repeat_with(next).find(is_free).unwrap())
}

/// Runs a shell script in the emulated host, whose writable files are kept on `disk`.
pub fn emulated_host(disk: &Path, script: &str) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulated-host/run"));
    command.arg(disk).args(["sh", "-ec", script]).env("TORPOR_CACHE", cache());
    command
}

/// How many times slower than usual this host is. `tests/emulated-host/run` sets it.
pub fn slowness() -> u32 {
    std::env::var("TORPOR_TEST_SLOWNESS").map_or(1, |factor| factor.parse().unwrap())
}

/// How long to wait for something that must come. The limit is only there to end a test that has failed.
pub fn patience() -> Duration {
    Duration::from_secs(240) * slowness()
}

/// Ends its orchestrator and its VMMs when it is dropped, also after a failure.
pub struct Home {
    pub path: PathBuf,
    /// The `torpor` command that is run, which is the one under test unless a test replaces it.
    pub program: PathBuf,
    pub cache: PathBuf,
    pub env: Vec<(String, String)>,
    scratch: tempfile::TempDir,
}

impl Home {
    pub fn new() -> Self {
        Self::with_config("")
    }

    pub fn with_config(config: &str) -> Self {
        // SAFETY: it installs no handler. A suite that runs in the background would otherwise pass
        // on to every command that Ctrl-C is to be ignored.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        std::fs::create_dir_all(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        // Longer than a socket address, and with what a command line could trip over.
        let path = scratch.path().join(format!("a home, {}", "long ".repeat(20).trim()));
        std::fs::create_dir(scratch.path().join("failpoints")).unwrap();
        std::fs::create_dir(&path).unwrap();
        let home = Self { path, program: TORPOR.into(), cache: cache(), env: Vec::new(), scratch };
        home.configure(config);
        home
    }

    /// For the next orchestrator. Unless it sets time-outs, they allow for a guest that is emulated twice over.
    pub fn configure(&self, config: &str) {
        let patient = if config.contains("[timeouts]") { "" } else { PATIENT_TIMEOUTS };
        std::fs::write(self.path.join("config.toml"), format!("{config}{patient}")).unwrap();
    }

    /// A place for a test's own files.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// What the `torpor` command needs in order to use this home.
    pub fn environment(&self) -> Vec<(String, String)> {
        let paths = [
            ("TORPOR_HOME", &self.path),
            ("TORPOR_CACHE", &self.cache),
            ("TORPOR_FAILPOINTS", &self.scratch("failpoints")),
        ];
        let paths =
            paths.into_iter().map(|(name, path)| (name.to_owned(), path.to_str().unwrap().to_owned()));
        paths.chain([("TORPOR_BACKEND".into(), backend())]).chain(self.env.clone()).collect()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(args).envs(self.environment()).stdin(Stdio::null());
        command
    }

    /// Starts a command with all three streams piped.
    pub fn spawn(&self, args: &[&str]) -> Child {
        self.command(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    pub fn run(&self, args: &[&str]) -> Output {
        self.command(args).output().unwrap()
    }

    /// The stdout of a command that must succeed, trimmed.
    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> String {
        let output = self.run(args);
        assert!(
            output.status.success(),
            "torpor {args:?}: {}\n{}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    /// The stderr of a command that must fail with one error in the usual form.
    #[track_caller]
    pub fn fails(&self, args: &[&str]) -> String {
        let output = self.run(args);
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(!output.status.success(), "torpor {args:?} succeeded");
        assert_eq!(
            stderr.lines().filter(|line| line.starts_with("error: ")).count(),
            1,
            "torpor {args:?}: {stderr}"
        );
        stderr
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[&["--json"], args].concat())).unwrap()
    }

    #[track_caller]
    pub fn list(&self, args: &[&str]) -> Vec<Value> {
        self.json(args).as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn show(&self, vm: &str) -> Value {
        self.json(&["show", vm])
    }

    #[track_caller]
    pub fn state(&self, vm: &str) -> String {
        text(&self.show(vm)["state"])
    }

    /// Runs a script in a guest.
    #[track_caller]
    pub fn sh(&self, vm: &str, script: &str) -> String {
        self.ok(&["exec", vm, "--", "sh", "-ec", script])
    }

    /// Starts a process that holds a random secret in its memory alone, and returns what `ask_keeper` will.
    #[track_caller]
    pub fn start_keeper(&self, vm: &str) -> String {
        let keeper = "secret=$(head -c 16 /dev/urandom | md5sum); while read _ < /tmp/ask; do echo $$ $secret > /tmp/answer; done";
        self.sh(vm, &format!("mkfifo /tmp/ask /tmp/answer; sh -c '{keeper}' &"));
        self.ask_keeper(vm)
    }

    /// The keeper's pid and secret.
    #[track_caller]
    pub fn ask_keeper(&self, vm: &str) -> String {
        self.ok(&["exec", vm, "--timeout", "2m", "--", "sh", "-ec", "echo > /tmp/ask; cat /tmp/answer"])
    }

    /// Makes the orchestrator `crash` or `fail` the next time that it reaches a failure point.
    pub fn arm(&self, failpoint: &str, what: &str) {
        std::fs::write(self.scratch("failpoints").join(failpoint), what).unwrap();
    }

    pub fn is_armed(&self, failpoint: &str) -> bool {
        self.scratch("failpoints").join(failpoint).exists()
    }

    pub fn kill_orchestrator(&self) {
        kill(self.json(&["status"])["pid"].as_u64().unwrap());
    }

    /// Every process that belongs to a VM, but for those in which a sandbox runs its guest's code. They have no
    /// command line, and end with the sandbox.
    pub fn vmms(&self) -> Vec<u64> {
        let has_command_line =
            |pid: &u64| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
        self.all_processes_of_vms().into_iter().filter(has_command_line).collect()
    }

    pub fn all_processes_of_vms(&self) -> Vec<u64> {
        let vms = self.path.canonicalize().unwrap().join("vms");
        processes(|proc| writes_under(proc, &vms))
    }

    /// Those of `vmms` that fill in a lazily paged guest's memory. Each ends by itself.
    pub fn pagers(&self) -> Vec<u64> {
        let is_pager = |pid: &u64| {
            let arguments = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            arguments.split(|&byte| byte == 0).any(|argument| argument == b"--serve-pages")
        };
        self.vmms().into_iter().filter(is_pager).collect()
    }

    /// Every process that was started with this home. The jailer clears a VMM's environment.
    pub fn processes(&self) -> Vec<u64> {
        let mark = format!("TORPOR_HOME={}", self.path.display());
        let home = self.path.canonicalize().unwrap_or(self.path.clone());
        processes(|proc| {
            let environment = std::fs::read(proc.join("environ")).unwrap_or_default();
            writes_under(proc, &home) || environment.split(|&b| b == 0).any(|it| it == mark.as_bytes())
        })
    }

    /// The files under a directory of the home.
    pub fn files(&self, directory: &str) -> Vec<PathBuf> {
        files_under(&self.path.join(directory))
    }

    pub fn packs(&self) -> Vec<PathBuf> {
        self.files("store").into_iter().filter(|file| file.parent().unwrap().ends_with("packs")).collect()
    }

    /// The space that a directory of the home takes on disk.
    pub fn disk_usage(&self, directory: &str) -> u64 {
        use std::os::unix::fs::MetadataExt;
        self.files(directory)
            .iter()
            .filter_map(|file| file.symlink_metadata().ok())
            .map(|it| it.blocks() * 512)
            .sum()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path.join("torpor.log")).unwrap_or_default()
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "--- the end of torpor.log ---\n{}",
                &log[log.floor_char_boundary(log.len().saturating_sub(4000))..]
            );
        }
        while let Some(&pid) = self.processes().first() {
            kill(pid);
        }
    }
}

/// The start of a script whose reads must come from the guest's disk, and not from its kernel's cache.
pub fn dropping_caches() -> &'static str {
    if has("own-kernel") { "sync; echo 3 > /proc/sys/vm/drop_caches; " } else { "" }
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text")).to_owned()
}

pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .flat_map(|it| {
            if it.file_type().is_ok_and(|it| it.is_dir()) { files_under(&it.path()) } else { vec![it.path()] }
        })
        .collect()
}

/// Of the file that a VMM maps privately as its guest's memory. A confined one has its own name for it.
pub fn mapped_inode(pid: &Value) -> u64 {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let line = maps.lines().find(|line| line.ends_with("/memory")).unwrap();
    assert!(line.contains(" rw-p "), "guest memory is not a private mapping: {line}");
    line.split_whitespace().nth(4).unwrap().parse().unwrap()
}

fn writes_under(proc: &Path, directory: &Path) -> bool {
    std::fs::read_link(proc.join("fd/1")).is_ok_and(|console| console.starts_with(directory))
}

fn processes(matches: impl Fn(&Path) -> bool) -> Vec<u64> {
    let entries = std::fs::read_dir("/proc").unwrap().flatten().filter(|entry| matches(&entry.path()));
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn signal(pid: u64, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

/// `kill -9`, and waits for the process to have let go of everything.
pub fn kill(pid: u64) {
    use rustix::event::{PollFd, PollFlags, poll};
    let Ok(pidfd) =
        rustix::process::pidfd_open(Pid::from_raw(pid as i32).unwrap(), rustix::process::PidfdFlags::empty())
    else {
        return;
    };
    let _ = rustix::process::pidfd_send_signal(&pidfd, Signal::KILL);
    while poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], None).is_err() {}
}

/// Waits for something that must come.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < patience(), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(50).max(start.elapsed() / 20));
    }
}
