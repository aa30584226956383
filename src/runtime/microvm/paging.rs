//! When a restore pages its memory in lazily, and what becomes of the VM if its pager ends too soon.

use std::io::{ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use super::pager;
use super::working_set::WorkingSet;
use crate::host::digest::Digest;
use crate::host::settings::Settings;
use crate::host::socket::{self, ShortPath};
use crate::host::sparse::PAGE;
use crate::host::{self, files};
use crate::model::{Context, Error, Name, Result};
use crate::runtime::confine;
use crate::runtime::directory::{PAGER_FILE, PAGER_SOCKET, VMM_LOG, WORKING_SET_FILE};
use crate::runtime::interface::RestoreSource;
use crate::runtime::process::{Lifetime, Process};
use crate::store::{BLOCK_BYTES, Part, Store};

/// Fails unless a VMM that this process starts may catch its guest's page faults.
pub fn check_permitted() -> Result<()> {
    let has_device = Path::new("/dev/userfaultfd").exists();
    // In a jail the system call is for root alone, so the device is the only way.
    if host::userfault::is_permitted() && (has_device || !confine::is_on()) {
        return Ok(());
    }
    if has_device {
        return Err(Error::unavailable("/dev/userfaultfd is closed to this user")
            .hint("give the kvm group read and write access to it, as /dev/kvm has"));
    }
    Err(Error::unavailable("this host has no /dev/userfaultfd").hint("Linux 6.1 or later"))
}

/// Whether a snapshot has so much memory to unpack that its guest should run first.
pub async fn is_worthwhile(settings: &Settings, store: &Arc<Store>, source: &RestoreSource<'_>) -> bool {
    let spec = &source.origin.hardware;
    let least = settings.config.store.page_lazily_above.0;
    if !source.may_page_lazily {
        return false;
    }
    // Relatives are better served by one flat file that they all map.
    if source.is_shared || source.lease.is_trusted(Part::Memory) {
        return false;
    }
    if spec.memory_bytes <= least || check_permitted().is_err() {
        return false;
    }
    let chunks = store.chunks(source.namespace);
    let digest = source.manifest;
    // A snapshot with known damage is unpacked whole, which names the damage before the guest runs.
    let Ok(Some(manifest)) = host::blocking(move || chunks?.sound_manifest(&digest)).await else {
        return false;
    };
    manifest.part(Part::Memory).is_ok_and(|tree| tree.blocks.len() as u64 * BLOCK_BYTES > least)
}

/// Copies the VM's working set out of a new snapshot. A VM that was never paged lazily has none.
pub async fn write_prefetch_file(
    settings: &Settings,
    store: &Arc<Store>,
    namespace: &Name,
    manifest: Digest,
    directory: &Path,
) -> Result<()> {
    let pages = WorkingSet::read(&directory.join(WORKING_SET_FILE)).pages();
    if pages.is_empty() || pages.len() as u64 * PAGE > settings.config.store.prefetch_budget.0 {
        return Ok(());
    }
    let chunks = store.chunks(namespace)?;
    let store = store.clone();
    host::blocking(move || store.prefetch.write(&chunks, &manifest, &pages)).await
}

pub fn start_pager(store: &Store, source: &RestoreSource<'_>, directory: &Path) -> Result<Process> {
    let socket = directory.join(PAGER_SOCKET);
    files::remove(&socket)?;
    let listener =
        UnixListener::bind(ShortPath::new(&socket)?.path()).context("cannot make the pager's socket")?;
    let chunks = store.chunks_directory(source.namespace);
    let command =
        pager::command(&chunks, &source.manifest, &store.prefetch.path(&source.manifest), &listener);
    let process =
        Process::spawn(command, directory, Lifetime::Independent, String::new(), &[listener.as_fd()])?;
    std::fs::write(directory.join(PAGER_FILE), serde_json::to_vec(process.identity())?)?;
    Ok(process)
}

/// The pager that serves the guest in `directory`, if one still runs.
pub fn find_pager(directory: &Path) -> Result<Option<Process>> {
    match std::fs::read(directory.join(PAGER_FILE)) {
        Ok(identity) => {
            Process::find(&serde_json::from_slice(&identity).context("cannot identify its pager")?)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).context("cannot look for its pager"),
    }
}

/// A guest whose pager has gone would hang at its next missing page, so its VMM is ended too.
pub fn watch_pager(directory: &Path, pager: Option<Process>, vmm: &Process) -> Result<()> {
    // The watcher has a handle of its own, so that a failed restore still ends the VMM by dropping it.
    let Some(vmm) = Process::find(vmm.identity())? else { return Ok(()) };
    if let Some(pager) = &pager {
        pager.keep();
    }
    let directory = directory.to_owned();
    tokio::spawn(async move {
        let how = match pager {
            Some(pager) => pager.exited().await,
            None => "ended".into(),
        };
        if directory.join(PAGER_FILE).exists() && !vmm.has_exited() {
            if let Ok(mut log) = std::fs::File::options().append(true).open(directory.join(VMM_LOG)) {
                let _ = writeln!(log, "its pager {how} before its memory was complete");
            }
            vmm.kill().await;
        }
    });
    Ok(())
}

/// Waits until the pager, if there is one, has filled in all of the guest's memory.
pub async fn wait_until_complete(directory: &Path) -> Result<()> {
    if let Some(pager) = find_pager(directory)? {
        // This asks it to begin at once. If it cannot be asked, it begins within seconds anyway.
        let _ = socket::connect(&directory.join(PAGER_SOCKET)).await;
        pager.exited().await;
    }
    if directory.join(PAGER_FILE).exists() {
        return Err(Error::unavailable("its pager ended before its memory was complete"));
    }
    Ok(())
}
