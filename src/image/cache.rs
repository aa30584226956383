//! The cache directory: immutable blobs named by their content, and small records that point at them.
//!
//! Readers take no lock. A writer holds the lock, and renames each blob into place before the record
//! that names it, so it can be killed at any instant. Whatever is damaged reads as absent.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::Progress;
use crate::host::digest::Digest;
use crate::host::files;
use crate::host::settings::Settings;
use crate::model::units::{DAY, MIB};
use crate::model::{Context, Result};

/// Records with this prefix are removed after `UNUSED_FOR`, with the blobs that only they name.
pub const EXPIRING_PREFIX: &str = "boot-";
const UNUSED_FOR: Duration = Duration::from_secs(7 * 86_400);
const SCRATCH_PREFIX: &str = "scratch-";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub digest: Digest,
    pub bytes: u64,
}

pub struct Cache {
    directory: PathBuf,
}

/// Holds the cache's write lock, and a scratch directory to prepare files in.
pub struct Writer<'a> {
    pub cache: &'a Cache,
    scratch: TempDir,
    _lock: File,
}

/// Every blob has this modification time, so one `stat` shows that nothing has written to it.
fn blob_mtime() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_000_000_000)
}

fn age(path: &Path) -> Duration {
    let modified = fs::metadata(path).and_then(|metadata| metadata.modified());
    modified.ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}

impl Cache {
    pub fn new(settings: &Settings) -> Self {
        Self::at(settings.cache.join("guest-v1"))
    }

    fn at(directory: PathBuf) -> Self {
        Self { directory }
    }

    pub fn path(&self, blob: &Blob) -> PathBuf {
        self.directory.join(format!("{}.blob", blob.digest))
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{name}.json"))
    }

    pub fn record<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&files::read_limited(&self.record_path(name), MIB).ok()?).ok()
    }

    /// Keeps an expiring record alive.
    pub fn note_use(&self, name: &str) {
        let path = self.record_path(name);
        if age(&path) > DAY {
            let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
        }
    }

    /// Whether the blob is in the cache and undamaged.
    pub fn holds(&self, blob: &Blob) -> bool {
        let path = self.path(blob);
        let Ok(metadata) = fs::metadata(&path) else { return false };
        if metadata.len() != blob.bytes {
            return false;
        }
        if metadata.modified().is_ok_and(|time| time == blob_mtime()) {
            return true;
        }
        // A copy of the cache has new times and the same bytes.
        let is_intact = Digest::of_file(&path).is_ok_and(|digest| digest == blob.digest);
        if is_intact {
            let _ = File::open(&path).and_then(|file| file.set_modified(blob_mtime()));
        }
        is_intact
    }

    pub fn lock(&self, progress: Progress) -> Result<Writer<'_>> {
        files::create_private_dir(&self.directory)?;
        let cannot_write = || format!("cannot write to {}", self.directory.display());
        let lock = File::create(self.directory.join("lock")).with_context(cannot_write)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                progress("waiting for another set-up to finish");
                lock.lock().with_context(cannot_write)?;
            }
            Err(TryLockError::Error(error)) => return Err(error).with_context(cannot_write),
        }
        for (name, path) in files::entries(&self.directory) {
            if name.starts_with(SCRATCH_PREFIX) || name.starts_with(".tmp") {
                files::discard(&path);
            }
        }
        // Each writer gets a new directory, because the children of a killed one may still be filling the
        // last.
        let scratch = TempDir::with_prefix_in(SCRATCH_PREFIX, &self.directory).with_context(cannot_write)?;
        Ok(Writer { cache: self, scratch, _lock: lock })
    }
}

impl Writer<'_> {
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn add(&self, bytes: &[u8]) -> Result<Blob> {
        let path = self.scratch("blob");
        fs::write(&path, bytes).with_context(|| format!("cannot write {}", path.display()))?;
        self.add_file(&path)
    }

    /// Moves a finished file from the scratch directory into the cache.
    pub fn add_file(&self, path: &Path) -> Result<Blob> {
        let file = files::open(path)?;
        file.set_permissions(Permissions::from_mode(0o444))?;
        file.set_modified(blob_mtime())?;
        files::sync(path)?;
        let blob = Blob { digest: Digest::of_file(path)?, bytes: file.metadata()?.len() };
        files::rename(path, &self.cache.path(&blob))?;
        Ok(blob)
    }

    pub fn record(&self, name: &str, record: &impl Serialize) -> Result<()> {
        files::write_atomically(&self.cache.record_path(name), &serde_json::to_vec_pretty(record)?)
    }

    /// Removes records that have expired, and blobs that no record names.
    pub fn sweep(&self) {
        let entries = files::entries(&self.cache.directory);
        let mut records = String::new();
        for (name, path) in entries.iter().filter(|(name, _)| name.ends_with(".json")) {
            if name.starts_with(EXPIRING_PREFIX) && age(path) > UNUSED_FOR {
                files::discard(path);
            } else {
                records += &files::tail(path, MIB);
            }
        }
        for (name, path) in &entries {
            if name.strip_suffix(".blob").is_some_and(|digest| !records.contains(digest)) {
                files::discard(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_blob_reads_as_absent_and_a_copied_one_does_not() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache::at(directory.path().join("a cache"));
        let blob = cache.lock(&|_| {}).unwrap().add(b"kernel").unwrap();
        assert!(cache.holds(&blob));
        for (bytes, is_held) in [("kern", false), ("kernal", false), ("kernel", true)] {
            fs::remove_file(cache.path(&blob)).unwrap();
            fs::write(cache.path(&blob), bytes).unwrap();
            assert_eq!(cache.holds(&blob), is_held, "{bytes}");
        }
    }

    #[test]
    fn a_sweep_takes_only_what_has_gone_unused() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache::at(directory.path().into());
        let writer = cache.lock(&|_| {}).unwrap();
        let blobs = ["kernel", "boot-used", "boot-unused"].map(|name| {
            let blob = writer.add(name.as_bytes()).unwrap();
            writer.record(name, &blob).unwrap();
            File::open(cache.record_path(name)).unwrap().set_modified(blob_mtime()).unwrap();
            blob
        });
        cache.note_use("boot-used");
        writer.sweep();
        assert_eq!(blobs.map(|blob| cache.holds(&blob)), [true, true, false]);
    }
}
