//! A VMM's process: one that outlives the orchestrator, and is never mistaken for another.

use std::fs::{File, OpenOptions};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::io::FdFlags;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::unix::AsyncFd;

use super::{CONSOLE_LOG, Launch, VMM_LOG, confine};
use crate::host::facts::BOOT_ID;
use crate::host::files;
use crate::model::{Context, Error, ProcessIdentity, Result, VmId};

/// One of every VMM's arguments starts with this.
pub(super) const MARK: &str = "torpor-vmm";

#[derive(Debug, Clone)]
pub struct Process(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    identity: ProcessIdentity,
    pidfd: AsyncFd<OwnedFd>,
    kept: AtomicBool,
}

impl Process {
    /// Starts `command` in the VM's directory and in a session of its own, passing on `inherited`.
    pub fn spawn(
        mut command: Command,
        launch: &Launch,
        tag: String,
        inherited: &[BorrowedFd],
    ) -> Result<Self> {
        let log = |name: &str| -> Result<File> {
            let path = launch.directory.join(name);
            OpenOptions::new()
                .create(true)
                .append(true)
                .open(&path)
                .with_context(|| format!("cannot open {}", path.display()))
        };
        let (console, own_log) = (log(CONSOLE_LOG)?, log(VMM_LOG)?);
        confine::furnish(
            &launch.directory,
            &[(".", 0o011), (CONSOLE_LOG, confine::WRITE), (VMM_LOG, confine::WRITE)],
        )?;
        command.current_dir(&launch.directory).stdin(Stdio::null()).stdout(console).stderr(own_log);
        let inherited: Vec<RawFd> = inherited.iter().map(AsRawFd::as_raw_fd).collect();
        let death_signal = launch.is_throwaway.then_some(Signal::KILL);
        // SAFETY: between fork and exec this makes only async-signal-safe system calls, on
        // descriptors that the caller keeps open until `spawn` returns.
        unsafe {
            command.pre_exec(move || {
                rustix::process::setsid()?;
                rustix::process::set_parent_process_death_signal(death_signal)?;
                for &fd in &inherited {
                    rustix::io::fcntl_setfd(BorrowedFd::borrow_raw(fd), FdFlags::empty())?;
                }
                Ok(())
            });
        }
        let program = Path::new(command.get_program()).display().to_string();
        let mut child = command.spawn().map_err(|error| {
            let is_out_of_reach = error.kind() == std::io::ErrorKind::PermissionDenied && confine::is_on();
            let error = Error::from(error).context(format!("cannot start {program}"));
            if is_out_of_reach { error.hint("install it where every user can run it") } else { error }
        })?;
        Self::open(child.id(), tag).ok_or_else(|| {
            let _ = child.kill().and_then(|()| child.wait());
            Error::failed(format!("cannot watch the process of {program}"))
        })
    }

    fn open(pid: u32, tag: String) -> Option<Self> {
        // The descriptor comes first, so that the start time read next is that of the process it holds.
        let pidfd =
            rustix::process::pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        let identity = ProcessIdentity { pid, started: stat_field(pid, 22)?, boot: BOOT_ID.clone(), tag };
        // SAFETY: the descriptor is owned by the value that is registered, and is never replaced.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, tokio::io::Interest::READABLE) }.ok()?;
        Some(Self(Arc::new(Inner { identity, pidfd, kept: AtomicBool::new(false) })))
    }

    /// The very process that `identity` names, if it still runs.
    pub fn find(identity: &ProcessIdentity) -> Option<Self> {
        let process = Self::open(identity.pid, identity.tag.clone())?;
        process.keep();
        (process.identity() == identity && !process.has_exited()).then_some(process)
    }

    pub fn identity(&self) -> &ProcessIdentity {
        &self.0.identity
    }

    pub fn pid(&self) -> u32 {
        self.0.identity.pid
    }

    /// From now on it lives on when its handles are dropped.
    pub fn keep(&self) {
        self.0.kept.store(true, Ordering::Relaxed);
    }

    pub fn has_exited(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        poll(&mut [PollFd::new(self.0.pidfd.get_ref(), PollFlags::IN)], Some(&Timespec::default()))
            .is_ok_and(|ready| ready > 0)
    }

    /// Waits for its end, and says how that came about as far as is known.
    pub async fn exited(&self) -> String {
        let _ = self.0.pidfd.readable().await;
        // Only a child has a status to look at; it is reaped with its last handle.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = rustix::process::waitid(WaitId::PidFd(self.0.pidfd.as_fd()), options).ok().flatten();
        match status.map(|status| (status.terminating_signal(), status.exit_status())) {
            Some((Some(signal), _)) => format!("was killed by signal {signal}"),
            Some((_, Some(0))) => "ended because the guest shut down or crashed".into(),
            Some((_, Some(code))) => format!("exited with status {code}"),
            _ => "exited".into(),
        }
    }

    /// Returns once it has gone, and its memory with it.
    pub async fn kill(&self) {
        let _ = rustix::process::pidfd_send_signal(self.0.pidfd.get_ref(), Signal::KILL);
        self.exited().await;
        self.0.reap(WaitIdOptions::NOHANG);
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        let ticks = stat_field(self.pid(), 14)? + stat_field(self.pid(), 15)?;
        Some(Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()))
    }

    /// Quick to read, but counts shared pages in full.
    pub fn resident_bytes(&self) -> Option<u64> {
        Some(stat_field(self.pid(), 24)? * crate::host::sparse::PAGE)
    }

    /// With shared pages divided among their users. The kernel walks every page for it.
    pub fn proportional_bytes(&self) -> Option<u64> {
        Some(self.figure("smaps_rollup", "Pss:")? << 10)
    }

    /// The inode of the file that backs the guest's memory, which may have another name too.
    pub fn memory_inode(&self) -> Option<u64> {
        let maps = std::fs::read(format!("/proc/{}/maps", self.pid())).ok()?;
        let maps = String::from_utf8_lossy(&maps);
        let is_memory =
            |line: &&str| Path::new(line.trim_end_matches(" (deleted)")).ends_with(super::MEMORY_FILE);
        maps.lines().find(is_memory)?.split_whitespace().nth(4)?.parse().ok()
    }

    /// The memory that only this process has, which bounds what its guest has changed.
    pub fn private_bytes(&self) -> u64 {
        ["RssAnon:", "VmSwap:"].iter().filter_map(|key| self.figure("status", key)).sum::<u64>() << 10
    }

    /// All that it has written to files, in place or not.
    pub fn written_bytes(&self) -> u64 {
        self.figure("io", "write_bytes:").unwrap_or(0)
    }

    fn figure(&self, file: &str, key: &str) -> Option<u64> {
        let text = std::fs::read_to_string(format!("/proc/{}/{file}", self.pid())).ok()?;
        text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
    }
}

impl Inner {
    fn reap(&self, options: WaitIdOptions) {
        let _ = rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED | options);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if *self.kept.get_mut() {
            self.reap(WaitIdOptions::NOHANG);
        } else if rustix::process::pidfd_send_signal(self.pidfd.get_ref(), Signal::KILL).is_ok() {
            self.reap(WaitIdOptions::empty());
        }
    }
}

/// A numbered field of `/proc/PID/stat`, counted as its manual page does.
fn stat_field(pid: u32, field: usize) -> Option<u64> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The second field is the program's name, which may hold spaces and brackets.
    String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(field - 3)?.parse().ok()
}

/// Every process that bears the mark and writes to a directory under `vms` that is named as a VM's is.
pub fn strays(vms: &Path) -> Vec<Process> {
    let Ok(vms) = vms.canonicalize() else { return Vec::new() };
    let is_vmm = |proc: &Path| -> Option<bool> {
        // A jailed one's working directory reads as the root.
        let console = std::fs::read_link(proc.join("fd/1")).ok()?;
        VmId::parse(console.parent()?.strip_prefix(&vms).ok()?.to_str()?)?;
        let arguments = std::fs::read(proc.join("cmdline")).ok()?;
        Some(arguments.split(|&byte| byte == 0).any(|it| it.starts_with(MARK.as_bytes())))
    };
    let found = files::entries(Path::new("/proc")).into_iter().filter_map(|(name, proc)| {
        let pid: u32 = name.parse().ok()?;
        is_vmm(&proc)?.then_some(())?;
        let process = Process::open(pid, String::new())?;
        process.keep();
        // Again, in case the pid changed hands before it was opened.
        is_vmm(&proc)?.then_some(process)
    });
    found.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::Start;

    fn sleeper(vms: &Path, marked: bool) -> Process {
        let id = VmId::from_random(crate::host::random());
        let directory = vms.join(id.as_str());
        files::create_private_dir(&directory).unwrap();
        let mut command = Command::new("sleep");
        command.arg0(if marked { MARK } else { "sleep" }).arg("600");
        let launch =
            Launch { directory, memory_bytes: 0, cpus: 1, start: Start::Restore, is_throwaway: true };
        let process = Process::spawn(command, &launch, "tag".into(), &[]).unwrap();
        while std::fs::read(format!("/proc/{}/cmdline", process.pid())).unwrap().is_empty() {
            std::thread::yield_now();
        }
        process
    }

    #[tokio::test]
    async fn a_reused_pid_is_not_taken_for_a_vmm() {
        let vms = tempfile::tempdir().unwrap();
        let process = sleeper(vms.path(), true);
        let identity = process.identity().clone();
        assert!(
            Process::find(&ProcessIdentity { started: identity.started - 1, ..identity.clone() }).is_none()
        );
        assert!(
            Process::find(&ProcessIdentity { boot: "an earlier boot".into(), ..identity.clone() }).is_none()
        );
        assert!(Process::find(&identity).is_some());
        assert!(!process.has_exited());
        drop(process);
        assert!(Process::find(&identity).is_none());
    }

    #[tokio::test]
    async fn only_this_homes_own_vmms_count_as_strays() {
        let (ours, theirs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let vmm = sleeper(ours.path(), true);
        let _bystanders = [sleeper(ours.path(), false), sleeper(theirs.path(), true)];
        assert_eq!(strays(ours.path()).iter().map(Process::pid).collect::<Vec<_>>(), [vmm.pid()]);
    }
}
