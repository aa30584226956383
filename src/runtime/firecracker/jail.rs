//! Starts Firecracker through its jailer: rooted in its VM's directory, under an id of its own, and in
//! a control group that bounds it.

use std::collections::HashMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;

use crate::host::{self, files};
use crate::model::units::MIB;
use crate::model::{Context, Error, Result, Timestamp};
use crate::runtime::vmm::Launch;
use crate::runtime::{confine, process};

/// What a start leaves in the VM's directory. Only the first is needed once Firecracker runs.
pub const FILES: [&str; 9] =
    ["dev", "jail", "old_root", "run", "lib", "lib64", "usr", "firecracker", "firecracker.pid"];
const GROUPS: &str = "/sys/fs/cgroup";
const PARENT_GROUP: &str = "torpor";

/// Says what this host lacks to start Firecracker in a jail.
pub fn check_host() -> Result<()> {
    jailer()?;
    // If the mounts cannot be read, the jailer is left to speak for itself.
    if procfs::mounts().is_ok_and(|mounts| !mounts.iter().any(|mount| mount.fs_vfstype == "cgroup2")) {
        return Err(Error::unavailable("the jailer needs cgroup v2, and this host has not mounted it")
            .hint(format!("mount -t cgroup2 none {GROUPS}, or run Torpor as an ordinary user")));
    }
    Ok(())
}

fn jailer() -> Result<PathBuf> {
    host::find_program("jailer").ok_or_else(|| {
        Error::unavailable("jailer is not installed, and root starts Firecracker only through it")
            .hint("put the jailer that comes with Firecracker on PATH, or run Torpor as an ordinary user")
    })
}

pub struct Jail {
    id: String,
    /// The directories that its libraries are in.
    copies: Vec<PathBuf>,
}

impl Jail {
    /// Firecracker's own arguments go after those of the command.
    pub fn prepare(binary: &Path, launch: &Launch) -> Result<(Self, Command)> {
        sweep_groups();
        let user = confine::fresh_id().to_string();
        let id = format!("{}-{}-{user}", process::MARK, host::now().millis());
        let directory = launch.directory.canonicalize()?;
        let binary = binary.canonicalize()?;
        FILES.iter().try_for_each(|name| files::remove(&directory.join(name)))?;
        // The jailer chooses where the root is, so a link there leads it back to the VM's directory.
        let place = directory.join("jail").join(binary.file_name().unwrap_or_default()).join(&id);
        files::create_private_dir(&place)?;
        std::os::unix::fs::symlink(&directory, place.join("root"))?;
        let mut copies = Vec::new();
        for library in libraries(&binary) {
            let inside = directory.join(library.strip_prefix("/").unwrap_or(&library));
            std::fs::create_dir_all(inside.parent().unwrap_or(&directory))?;
            inside
                .ancestors()
                .skip(1)
                .take_while(|parent| *parent != directory)
                .try_for_each(|parent| confine::permit(parent, 0o055))?;
            // A copy over an earlier link would write to the host's own library.
            files::remove(&inside)?;
            copies.extend(
                inside.ancestors().take_while(|parent| *parent != directory).last().map(Path::to_owned),
            );
            let source = library.canonicalize()?;
            std::fs::hard_link(&source, &inside)
                .or_else(|_| std::fs::copy(&source, &inside).map(drop))
                .with_context(|| format!("cannot put {} in the jail", library.display()))?;
        }
        let mut command = Command::new(jailer()?);
        command.args(["--id", &id, "--uid", &user, "--gid", &user]);
        command.arg("--exec-file").arg(binary).arg("--chroot-base-dir").arg(directory.join("jail"));
        command.args(["--cgroup-version", "2", "--parent-cgroup", PARENT_GROUP]);
        command.args(limits(launch).iter().flat_map(|limit| ["--cgroup", limit])).arg("--");
        Ok((Self { id, copies }, command))
    }

    /// The jailer gives the directory to Firecracker's user. Root takes it back, and until `close_directory`
    /// Firecracker may only add to it.
    pub fn lock(&self, directory: &Path) -> Result<()> {
        std::os::unix::fs::chown(directory, Some(0), Some(0))?;
        std::fs::set_permissions(directory, Permissions::from_mode(0o1733))?;
        self.copies.iter().try_for_each(|copy| files::remove(copy))?;
        FILES[1..].iter().try_for_each(|name| files::remove(&directory.join(name)))
    }
}

/// Once Firecracker has made its last socket, and before any guest runs: it can no longer add or replace a name.
pub fn close_directory(directory: &Path) -> Result<()> {
    Ok(std::fs::set_permissions(directory, Permissions::from_mode(0o711))?)
}

impl Drop for Jail {
    /// It fails while the process runs, and then a later sweep does it.
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(Path::new(GROUPS).join(PARENT_GROUP).join(&self.id));
    }
}

/// Those whose controller this host's cgroup v2 offers.
fn limits(launch: &Launch) -> Vec<String> {
    let cpus = u64::from(launch.shape.cpus);
    let limits = [
        // The page cache of a capture counts too.
        ("memory", (2 * launch.shape.memory_bytes + 128 * MIB).to_string()),
        // One more for its devices.
        ("cpu", format!("{} 100000", (cpus + 1) * 100_000)),
        ("pids", (cpus + 32).to_string()),
    ];
    let offered = std::fs::read_to_string(Path::new(GROUPS).join("cgroup.controllers")).unwrap_or_default();
    let limits = limits
        .into_iter()
        .filter(|(controller, _)| offered.split_whitespace().any(|name| name == *controller));
    limits.map(|(controller, most)| format!("{controller}.max={most}")).collect()
}

/// Removes the groups whose processes have ended. A new one may be waiting for its process.
fn sweep_groups() {
    for (name, group) in files::entries(&Path::new(GROUPS).join(PARENT_GROUP)) {
        let made = name.strip_prefix(process::MARK).and_then(|rest| rest.split('-').nth(1)?.parse().ok());
        if made
            .is_some_and(|millis| host::now().since(Timestamp::from_millis(millis)) > Duration::from_secs(60))
        {
            let _ = std::fs::remove_dir(group);
        }
    }
}

/// The shared libraries that a binary loads. The released Firecracker has none.
fn libraries(binary: &Path) -> Vec<PathBuf> {
    static KNOWN: LazyLock<Mutex<HashMap<PathBuf, Vec<PathBuf>>>> = LazyLock::new(Default::default);
    let ask = || {
        let listing =
            Command::new("ldd").arg(binary).output().map(|output| output.stdout).unwrap_or_default();
        String::from_utf8_lossy(&listing)
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
            .map(PathBuf::from)
            .collect()
    };
    KNOWN.lock().entry(binary.into()).or_insert_with(ask).clone()
}
