//! Starts a sandbox's process. It is handed all that it needs as open files, and can reach no path of the host.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::MemfdFlags;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::control::{CONTAINER, CONTROL_SOCKET};
use super::meter::SandboxMeter;
use super::{channel, namespaces};
use crate::guest::wire;
use crate::host::files;
use crate::host::socket::ShortPath;
use crate::model::{Context, Result};
use crate::runtime::confine;
use crate::runtime::directory::CONSOLE_LOG;
use crate::runtime::process::{Lifetime, MARK, Process};

/// Holds the contents of the files that the guest has written. Their names are in the sandbox's memory.
pub const CONTENTS_FILE: &str = "contents";
const RUNSC_FILE: &str = "runsc";
/// What a sandbox has in its VM's directory for as long as it runs.
pub const FILES: [&str; 5] =
    [CONTENTS_FILE, RUNSC_FILE, CONTROL_SOCKET, channel::TO_GUEST, channel::FROM_GUEST];

const OPTIONS: [&str; 5] = [
    "--platform=systrap",
    // The guest's network stack has no link to the host, and its kernel opens no file there.
    "--network=none",
    "--directfs=false",
    // The agent reads and writes the packets of an interface inside that stack.
    "--net-raw",
    "--TESTONLY-allow-packet-endpoint-write",
];

/// Root's powers in the guest. None of them reaches beyond the guest's own kernel.
const GUEST_CAPABILITIES: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL MKNOD \
    NET_ADMIN NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_ADMIN SYS_CHROOT SYS_NICE SYS_PTRACE SYS_RESOURCE";

pub struct Launch {
    pub directory: PathBuf,
    pub runsc: PathBuf,
    pub root_filesystem: PathBuf,
    pub memory_bytes: u64,
    pub cpus: u8,
    pub disk_bytes: u64,
    pub lifetime: Lifetime,
}

/// Resolves when a new sandbox takes calls.
pub struct Readiness(pipe::Receiver);

impl Readiness {
    pub async fn wait(mut self) -> Result<()> {
        self.0.read_u8().await.map(drop).context("the sandbox did not start")
    }
}

impl Launch {
    /// The sandbox has no guest until it is told to start or to restore one.
    pub fn spawn(&self) -> Result<(Process, Readiness)> {
        let directory = &self.directory;
        let (ready, announce) = std::io::pipe()?;
        let (stdin, stdout) = channel::create(directory)?;
        let console = File::options().create(true).append(true).open(directory.join(CONSOLE_LOG))?;
        let handed: [(&str, OwnedFd); 8] = [
            ("io-fds", files::open(&self.root_filesystem)?.into()),
            ("gofer-filestore-fds", files::create(&directory.join(CONTENTS_FILE))?.into()),
            ("start-sync-fd", announce.into()),
            ("controller-fd", bind(&directory.join(CONTROL_SOCKET))?),
            ("spec-fd", self.container_spec()?.into()),
            ("stdio-fds", stdin),
            ("stdio-fds", stdout),
            ("stdio-fds", console.into()),
        ];
        files::link(&self.runsc, &directory.join(RUNSC_FILE))?;
        confine::expose(directory, &[(RUNSC_FILE, confine::RUN)])?;

        let mut command = Command::new(Path::new(".").join(RUNSC_FILE));
        command.arg0(MARK).env_clear().args(OPTIONS).args(["boot", "--bundle=/", "--pidns", "--setup-root"]);
        command.args(handed.iter().map(|(option, file)| format!("--{option}={}", file.as_raw_fd())));
        // The root is EROFS. The one mount has no lower layer, and keeps its contents in a file.
        command.arg("--gofer-mount-confs=erofs:none,none:anon");
        // Half of this is the default size of a tmpfs.
        command.arg(format!("--total-host-memory={}", self.memory_bytes));
        command.arg(format!("--total-memory={}", self.memory_bytes));
        command.arg(format!("--cpu-num={}", self.cpus)).arg(CONTAINER);
        if confine::is_on() {
            confine::drop_root(&mut command, false)?;
        }
        let real_child = namespaces::isolate(&mut command)?;
        let inherited = handed.each_ref().map(|(_, file)| file.as_fd());
        let started = Process::start(command, directory, self.lifetime, &inherited)
            .and_then(|mut first| Ok(first.wait()?));
        // Watching a child that failed is what reaps it.
        let process = real_child.pid().map(|pid| Process::watch(pid, CONTAINER.into()));
        let process = match (started, process) {
            (Ok(_), Some(process)) => process?,
            (started, _) => {
                let error =
                    started.err().unwrap_or_else(|| crate::model::Error::failed("runsc did not start"));
                return Err(error.hint(
                    "a host that lets this user make user namespaces, and run programs from the home",
                ));
            }
        };
        process.measure_with(&SandboxMeter);
        Ok((process, Readiness(pipe::Receiver::from_owned_fd(ready.into())?)))
    }

    /// The guest as an OCI container, in a file that has no name.
    fn container_spec(&self) -> Result<File> {
        let capabilities = Vec::from_iter(GUEST_CAPABILITIES.split(' ').map(|name| format!("CAP_{name}")));
        let spec = json!({
            "ociVersion": "1.0.0",
            "process": {
                "user": { "uid": 0, "gid": 0 },
                "args": ["/init", wire::IN_SANDBOX],
                "cwd": "/",
                "capabilities": { "bounding": capabilities, "effective": capabilities, "permitted": capabilities },
                "rlimits": [{ "type": "RLIMIT_NOFILE", "soft": 1 << 16, "hard": 1 << 20 }],
            },
            "root": { "path": "/", "readonly": true },
            "mounts": [{
                "destination": "/disk",
                "type": "bind",
                "source": "/disk",
                "options": [format!("size={}", self.disk_bytes), "mode=755"],
            }],
            "linux": {},
        });
        let mut file = File::from(rustix::fs::memfd_create("spec", MemfdFlags::CLOEXEC)?);
        file.write_all(spec.to_string().as_bytes())?;
        file.rewind()?;
        Ok(file)
    }
}

/// The sandbox itself starts to listen.
fn bind(path: &Path) -> Result<OwnedFd> {
    files::remove(path)?;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddrUnix::new(ShortPath::new(path)?.path())?)
        .with_context(|| format!("cannot create {}", path.display()))?;
    Ok(socket)
}
