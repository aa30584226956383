//! A VMM's process: one that outlives the orchestrator, and is never mistaken for another.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use procfs::process::{Io, MMapPath, MemoryMap, MemoryMaps, SmapsRollup, Stat, Status};
use rustix::io::{Errno, FdFlags};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::directory::{CONSOLE_LOG, MEMORY_FILE, VMM_LOG};
use super::{confine, procfile};
use crate::host::facts::BOOT_ID;
use crate::host::sparse::PAGE;
use crate::model::units::Span;
use crate::model::{Context, Error, ProcessIdentity, Result, VmId};

/// One of every VMM's arguments starts with this.
pub(super) const MARK: &str = "torpor-vmm";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// It can outlive the orchestrator.
    Independent,
    /// The kernel ends it with this process, for a guest that no catalog will ever list.
    EndsWithParent,
}

#[derive(Debug, Clone)]
pub struct Process(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    identity: ProcessIdentity,
    pidfd: AsyncFd<OwnedFd>,
    kept: AtomicBool,
    meter: OnceLock<&'static dyn Meter>,
}

/// Measures a guest that is more than one process, or whose memory is not all in that process.
pub(super) trait Meter: std::fmt::Debug + Sync {
    /// What the guest has used beyond the process's own time.
    fn other_cpu_time(&self, pid: u32) -> Duration;

    /// The guest's memory, of which the process's own figures count some part as shared.
    fn shared_memory_bytes(&self, pid: u32) -> u64;
}

impl Process {
    /// Starts `command` in the VM's directory and in a session of its own, passing on `inherited`.
    pub(super) fn spawn(
        command: Command,
        directory: &Path,
        lifetime: Lifetime,
        tag: String,
        inherited: &[BorrowedFd],
    ) -> Result<Self> {
        let mut child = Self::start(command, directory, lifetime, inherited)?;
        Self::watch(child.id(), tag).inspect_err(|_| drop(child.kill().and_then(|()| child.wait())))
    }

    /// The first half of `spawn`, for a command that leaves another child of this process in its place.
    pub(super) fn start(
        mut command: Command,
        directory: &Path,
        lifetime: Lifetime,
        inherited: &[BorrowedFd],
    ) -> Result<Child> {
        let log = |name: &str| -> Result<File> {
            let path = directory.join(name);
            OpenOptions::new()
                .create(true)
                .append(true)
                .open(&path)
                .with_context(|| format!("cannot open {}", path.display()))
        };
        let console = log(CONSOLE_LOG)?;
        let own_log = log(VMM_LOG)?;
        confine::expose(
            directory,
            &[(".", 0o011), (CONSOLE_LOG, confine::WRITE), (VMM_LOG, confine::WRITE)],
        )?;
        command.current_dir(directory).stdin(Stdio::null()).stdout(console).stderr(own_log);
        let inherited: Vec<RawFd> = inherited.iter().map(AsRawFd::as_raw_fd).collect();
        let death_signal = (lifetime == Lifetime::EndsWithParent).then_some(Signal::KILL);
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
        command.spawn().map_err(|error| {
            let is_out_of_reach = error.kind() == std::io::ErrorKind::PermissionDenied && confine::is_on();
            let error = Error::from(error).context(format!("cannot start {program}"));
            if is_out_of_reach { error.hint("install it where every user can run it") } else { error }
        })
    }

    /// The second half of `spawn`.
    pub(super) fn watch(pid: u32, tag: String) -> Result<Self> {
        let opened = Self::open(pid, tag, false)
            .and_then(|process| process.ok_or_else(|| Error::failed("it is not in /proc")));
        opened.context("cannot watch the process of its VMM")
    }

    pub(super) fn measure_with(&self, meter: &'static dyn Meter) {
        self.0.meter.get_or_init(|| meter);
    }

    /// Returns `None` only if no process has that pid.
    fn open(pid: u32, tag: String, kept: bool) -> Result<Option<Self>> {
        if BOOT_ID.is_empty() {
            return Err(Error::failed("cannot read the host's boot id"));
        }
        let Some(raw_pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) else { return Ok(None) };
        // The descriptor comes first, so that the start time read next is that of the process it holds.
        let pidfd = match rustix::process::pidfd_open(raw_pid, PidfdFlags::empty()) {
            Ok(pidfd) => pidfd,
            // Kernels give one of the last two when the number has passed to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            Err(errno) => return Err(errno.into()),
        };
        let Some(stat) = procfile::read::<Stat>(pid, "stat")? else { return Ok(None) };
        let identity = ProcessIdentity { pid, started: stat.starttime, boot: BOOT_ID.clone(), tag };
        // SAFETY: the descriptor is owned by the value that is registered, and is never replaced.
        let pidfd =
            unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }.map_err(io::Error::from)?;
        Ok(Some(Self(Arc::new(Inner {
            identity,
            pidfd,
            kept: AtomicBool::new(kept),
            meter: OnceLock::new(),
        }))))
    }

    /// The very process that `identity` names, or `None` if it is known to have ended. An error means
    /// that the process could not be examined, and it may well be running.
    pub fn find(identity: &ProcessIdentity) -> Result<Option<Self>> {
        let opened = Self::open(identity.pid, identity.tag.clone(), true)
            .with_context(|| format!("cannot tell whether process {} still runs", identity.pid))?;
        Ok(opened.filter(|process| process.identity() == identity && !process.has_exited()))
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

    pub(super) fn signal(&self, signal: Signal) -> Result<()> {
        rustix::process::pidfd_send_signal(self.0.pidfd.get_ref(), signal).context("cannot signal its VMM")
    }

    /// Returns once it has gone, and its memory with it.
    pub async fn kill(&self) {
        let _ = rustix::process::pidfd_send_signal(self.0.pidfd.get_ref(), Signal::KILL);
        self.exited().await;
        self.0.reap(WaitIdOptions::NOHANG);
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        let stat: Stat = self.measure("stat")?;
        let other = self.0.meter.get().map(|meter| meter.other_cpu_time(self.pid()));
        Some(ticks(stat.utime + stat.stime) + other.unwrap_or_default())
    }

    /// Quick to read, but counts shared pages in full.
    pub fn resident_bytes(&self) -> Option<u64> {
        Some(self.measure::<Stat>("stat")?.rss * PAGE + self.metered_bytes().unwrap_or(0))
    }

    /// With shared pages divided among their users. The kernel walks every page for it.
    pub fn proportional_bytes(&self) -> Option<u64> {
        let rollup: SmapsRollup = self.measure("smaps_rollup")?;
        let figures = &rollup.memory_map_rollup.iter().next()?.extension.map;
        let Some(metered_bytes) = self.metered_bytes() else { return figures.get("Pss").copied() };
        Some(figures.get("Pss")?.saturating_sub(*figures.get("Pss_Shmem")?) + metered_bytes)
    }

    fn metered_bytes(&self) -> Option<u64> {
        Some(self.0.meter.get()?.shared_memory_bytes(self.pid()))
    }

    /// The inode of the file that backs the guest's memory, which may have another name too.
    pub(super) fn memory_inode(&self) -> Result<Option<u64>> {
        let is_memory = |mapping: &MemoryMap| match &mapping.pathname {
            MMapPath::Path(path) => {
                path.ends_with(MEMORY_FILE) || path.ends_with(format!("{MEMORY_FILE} (deleted)"))
            }
            _ => false,
        };
        let maps = procfile::read::<MemoryMaps>(self.pid(), "maps")?;
        Ok(maps.into_iter().flatten().find(is_memory).map(|mapping| mapping.inode))
    }

    /// The memory that only this process has, which bounds what its guest has changed.
    pub fn private_bytes(&self) -> u64 {
        let Some(status) = self.measure::<Status>("status") else { return 0 };
        ((status.rssanon.unwrap_or(0) + status.vmswap.unwrap_or(0)) << 10) + self.metered_bytes().unwrap_or(0)
    }

    /// All that it has written to files, in place or not.
    pub fn written_bytes(&self) -> u64 {
        self.measure::<Io>("io").map_or(0, |io| io.write_bytes)
    }

    /// For figures that are only shown or used as estimates, where a missed reading does no harm.
    fn measure<T: procfs::FromRead>(&self, name: &str) -> Option<T> {
        procfile::read(self.pid(), name).ok().flatten()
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

pub(super) fn ticks(count: u64) -> Duration {
    Duration::from_millis(count * 1000 / procfs::ticks_per_second())
}

/// Gives `work` until the limit, or until the VMM's end.
pub async fn guarded<T>(
    process: &Process,
    limit: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let ended = |how: String| Error::unavailable(format!("the VMM {how}"));
    let outcome = tokio::select! {
        outcome = work => outcome,
        how = process.exited() => return Err(ended(how)),
        () = tokio::time::sleep(limit) => {
            return Err(Error::unavailable(format!("the guest did not answer within {}", Span(limit))));
        }
    };
    // A dying VMM closes its sockets a moment before it is seen to have ended, which is the real cause.
    if outcome.is_err()
        && let Ok(how) = tokio::time::timeout(Duration::from_millis(200), process.exited()).await
    {
        return Err(ended(how));
    }
    outcome
}

/// Every process that bears the mark and writes to a VM's directory under `directory`.
pub fn strays(directory: &Path) -> Result<Vec<Process>> {
    let search = || -> Result<Vec<Process>> {
        let directory = match directory.canonicalize() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            resolved => resolved?,
        };
        let mut found = Vec::new();
        for entry in std::fs::read_dir("/proc")? {
            let Ok(pid) = entry?.file_name().to_string_lossy().parse::<u32>() else { continue };
            // The second look is in case the pid changed hands before it was opened.
            if is_vmm_under(pid, &directory)?
                && let Some(process) = Process::open(pid, String::new(), true)?
                && is_vmm_under(pid, &directory)?
            {
                found.push(process);
            }
        }
        Ok(found)
    };
    search().context("cannot look for VMMs that were left running")
}

fn is_vmm_under(pid: u32, directory: &Path) -> io::Result<bool> {
    let examine = || -> io::Result<bool> {
        // Its console says where it is, because a jailed VMM's working directory reads as the root.
        let console = std::fs::read_link(format!("/proc/{pid}/fd/1"))?;
        let vm = console.parent().and_then(|parent| parent.strip_prefix(directory).ok());
        if vm.and_then(Path::to_str).and_then(VmId::parse).is_none() {
            return Ok(false);
        }
        let arguments = std::fs::read(format!("/proc/{pid}/cmdline"))?;
        Ok(arguments.split(|&byte| byte == 0).any(|argument| argument.starts_with(MARK.as_bytes())))
    };
    match examine() {
        // A process that this user may not examine is not one that it started.
        Err(error) if procfile::means_gone(&error) || error.kind() == io::ErrorKind::PermissionDenied => {
            Ok(false)
        }
        verdict => verdict,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::files;

    fn sleeper(vms: &Path, marked: bool) -> Process {
        let id = VmId::from_random(crate::host::random());
        let directory = vms.join(id.as_str());
        files::create_private_dir(&directory).unwrap();
        let mut command = Command::new("sleep");
        command.arg0(if marked { MARK } else { "sleep" }).arg("600");
        let process =
            Process::spawn(command, &directory, Lifetime::EndsWithParent, "tag".into(), &[]).unwrap();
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
        let is_found = |identity: &ProcessIdentity| Process::find(identity).unwrap().is_some();
        assert!(!is_found(&ProcessIdentity { started: identity.started - 1, ..identity.clone() }));
        assert!(!is_found(&ProcessIdentity { boot: "an earlier boot".into(), ..identity.clone() }));
        assert!(is_found(&identity));
        assert!(!process.has_exited());
        drop(process);
        assert!(!is_found(&identity));
    }

    #[tokio::test]
    async fn only_this_homes_own_vmms_count_as_strays() {
        let (ours, theirs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let vmm = sleeper(ours.path(), true);
        let _bystanders = [sleeper(ours.path(), false), sleeper(theirs.path(), true)];
        assert_eq!(strays(ours.path()).unwrap().iter().map(Process::pid).collect::<Vec<_>>(), [vmm.pid()]);
    }
}
