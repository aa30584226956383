//! Small file operations with the durability and the error messages that the rest relies on.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::model::units::Size;
use crate::model::{Context, Error, Result};

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Creates a directory and its parents, for their owner alone.
pub fn create_private_dir(path: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.with_context(|| format!("cannot create {}", path.display()))
}

pub fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot open {}", path.display()))
}

/// Creates an empty file for reading and writing, in place of any that is there.
pub fn create(path: &Path) -> Result<File> {
    remove(path)?;
    File::create_new(path).with_context(|| format!("cannot create {}", path.display()))
}

/// Points `link` at `target`, in place of whatever was there.
pub fn link(target: &Path, link: &Path) -> Result<()> {
    remove(link)?;
    std::os::unix::fs::symlink(target, link).with_context(|| format!("cannot create {}", link.display()))
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).with_context(|| format!("cannot move {} to {}", from.display(), to.display()))
}

/// Makes a file's contents, or a directory's entries, durable.
pub fn sync(path: &Path) -> Result<()> {
    open(path)?.sync_all().with_context(|| format!("cannot sync {}", path.display()))
}

/// Replaces a file, so that after any crash it holds the old bytes or the new ones.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let directory = path.parent().unwrap_or(Path::new("."));
    let write = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    sync(directory)
}

/// Removes a file or a whole directory. It is no error if there is none.
pub fn remove(path: &Path) -> Result<()> {
    let removed = fs::symlink_metadata(path).and_then(|metadata| {
        if metadata.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    });
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Removes something that is no longer needed. A failure costs only space, so it is only logged.
pub fn discard(path: &Path) {
    if let Err(error) = remove(path) {
        tracing::warn!("{error}");
    }
}

/// The names and paths in a directory. Use it wherever an absent file leads to deleting or flagging something.
pub fn list(directory: &Path) -> Result<Vec<(String, PathBuf)>> {
    let describe = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    let listed: io::Result<Vec<_>> =
        fs::read_dir(directory).and_then(|entries| entries.map(|entry| entry.map(describe)).collect());
    listed.with_context(|| format!("cannot list {}", directory.display()))
}

/// The names and paths in a directory; none if it cannot be read.
pub fn entries(directory: &Path) -> Vec<(String, PathBuf)> {
    let listed = fs::read_dir(directory).into_iter().flatten().flatten();
    listed.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect()
}

/// Reads a file that a person wrote, refusing one past `limit` without reading it all.
pub fn read_limited(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", path.display()))?;
    if bytes.len() as u64 > limit {
        return Err(Error::invalid(format!("{} is larger than {}", path.display(), Size(limit))));
    }
    Ok(bytes)
}

/// The last `limit` bytes of a log, as text; empty if there is none.
pub fn tail(path: &Path, limit: u64) -> String {
    let mut bytes = Vec::new();
    if let Ok(mut file) = File::open(path) {
        let start = file.metadata().map_or(0, |metadata| metadata.len().saturating_sub(limit));
        let _ = file.seek(SeekFrom::Start(start)).and_then(|_| file.take(limit).read_to_end(&mut bytes));
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The space that a file takes on disk; zero if there is none.
pub fn allocated_bytes(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.blocks() * 512)
}

pub fn free_bytes(path: &Path) -> Result<u64> {
    let stats = rustix::fs::statvfs(path).with_context(|| format!("cannot examine {}", path.display()))?;
    Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
}
