//! Unpacks a guest's tar stream, which is untrusted.
//!
//! It goes into a private directory first, and moves into place only once it is whole. Neither step
//! follows a link below the destination, so nothing outside it can be reached.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tar::{Archive, Entry, EntryType};
use tempfile::TempDir;

use crate::host::{files, sparse};
use crate::model::{Context, Error, Result, text};

/// The most that may describe one entry. The tar reader holds all of it in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The mode bits that are kept, which leave out setuid, setgid and sticky.
const PERMISSIONS: u32 = 0o777;

/// A whole copy that is not yet in place. Dropping it leaves nothing behind.
pub struct Staged {
    _directory: TempDir,
    root: PathBuf,
    target: PathBuf,
    /// The name of the archive's one top-level entry.
    top: Option<Vec<u8>>,
    skipped: Vec<PathBuf>,
}

impl Staged {
    /// Reads the archive of the guest's path `source`, for `cp -r source destination`.
    pub fn receive(tar: impl Read, source: &str, destination: &Path) -> Result<Self> {
        let mut staged = Self::prepare(super::last_component(source.as_ref()), destination)?;
        let allowance = Cell::new(MAX_HEADER_BYTES);
        let mut archive = Archive::new(Guarded { tar, allowance: &allowance });
        for entry in archive.entries()? {
            let mut entry = entry.map_err(malformed)?;
            allowance.set(u64::MAX);
            let name = entry.path_bytes().into_owned();
            let added =
                staged.add(&name, &mut entry).and_then(|()| Ok(io::copy(&mut entry, &mut io::sink())?));
            added.with_context(|| text::quote(&String::from_utf8_lossy(&name)))?;
            allowance.set(MAX_HEADER_BYTES);
        }
        let root = staged.root.symlink_metadata();
        if !root.as_ref().is_ok_and(|metadata| metadata.is_file() || metadata.is_dir()) {
            // A link here would redirect the next copy to the same destination.
            return Err(Error::failed("the guest sent neither a file nor a directory"));
        }
        if root?.is_file() && !destination.is_dir() && destination.as_os_str().as_bytes().ends_with(b"/") {
            return Err(Error::failed(format!("{} is not a directory", destination.display())));
        }
        Ok(staged)
    }

    fn prepare(name: Option<&OsStr>, destination: &Path) -> Result<Self> {
        let target = match (name, destination.is_dir()) {
            (Some(name), true) => destination.join(name),
            // The user named it, so a link here is theirs to follow.
            _ => destination.canonicalize().or_else(|_| std::path::absolute(destination))?,
        };
        // Renames need one filesystem.
        let parent = match target.symlink_metadata() {
            Ok(metadata) if metadata.is_dir() => target.clone(),
            _ if is_special(&target) => std::env::temp_dir(),
            _ => target.parent().unwrap_or(&target).to_owned(),
        };
        let mut builder = tempfile::Builder::new();
        let directory = builder.prefix(".torpor-cp-").permissions(Permissions::from_mode(0o700));
        let directory = directory.tempdir_in(&parent).map_err(|error| {
            Error::failed(format!("cannot write in {}: {}", parent.display(), error.kind()))
        })?;
        let root = directory.path().join("copy");
        let top = name.map(|name| name.as_bytes().to_vec());
        Ok(Self { _directory: directory, root, target, top, skipped: Vec::new() })
    }

    fn add(&mut self, name: &[u8], entry: &mut Entry<impl Read>) -> Result<()> {
        let path = self.place(name)?;
        let mode = entry.header().mode()? & PERMISSIONS;
        let link = entry.link_name_bytes().unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Directory => DirBuilder::new().mode(mode | 0o700).create(path)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                write_sparsely(entry, File::options().write(true).create_new(true).mode(mode).open(path)?)?;
            }
            EntryType::Symlink => symlink(OsStr::from_bytes(&link), path)?,
            // This links to a link itself, never to what that points at.
            EntryType::Link => fs::hard_link(self.place(&link)?, path)?,
            _ => self.skipped.push(OsStr::from_bytes(name).into()),
        }
        Ok(())
    }

    /// Where a name in the archive is staged. Only real directories lead there.
    fn place(&mut self, name: &[u8]) -> Result<PathBuf> {
        let outside = || Error::failed("the guest sent a path outside what was asked for");
        let mut parts = name.strip_suffix(b"/").unwrap_or(name).split(|&byte| byte == b'/');
        let first = parts.next().filter(|part| !matches!(*part, b"" | b"..")).ok_or_else(outside)?;
        let top = self.top.get_or_insert_with(|| first.to_vec());
        // Writers drop the `./` in front of a name.
        let unprefixed = if first == top {
            None
        } else if top == b"." {
            Some(first)
        } else {
            return Err(outside());
        };
        let mut path = self.root.clone();
        for part in unprefixed.into_iter().chain(parts) {
            if matches!(part, b"" | b"." | b"..")
                || !path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
            {
                return Err(outside());
            }
            path.push(OsStr::from_bytes(part));
        }
        Ok(path)
    }

    /// Moves the copy into place, unless any of it clashes. Returns the special files that were skipped.
    pub fn commit(self) -> Result<Vec<PathBuf>> {
        if self.root.is_file() && is_special(&self.target) {
            io::copy(&mut files::open(&self.root)?, &mut File::options().write(true).open(&self.target)?)?;
            return Ok(self.skipped);
        }
        let moves = self.plan().map_err(|error| error.safe("no local file was changed"))?;
        moves.iter().try_for_each(|(from, to)| files::rename(from, to))?;
        Ok(self.skipped)
    }

    fn plan(&self) -> Result<Vec<(PathBuf, PathBuf)>> {
        let mut waiting = vec![(self.root.clone(), self.target.clone())];
        let mut moves = Vec::new();
        while let Some((from, to)) = waiting.pop() {
            let new = from.symlink_metadata()?;
            match to.symlink_metadata() {
                Ok(old) if old.is_dir() && new.is_dir() => {
                    for child in fs::read_dir(&from)? {
                        let name = child?.file_name();
                        waiting.push((from.join(&name), to.join(&name)));
                    }
                    continue;
                }
                Ok(old) if old.is_dir() || new.is_dir() || is_special(&to) => {
                    return Err(Error::conflict(format!("{} exists as another kind of file", to.display())));
                }
                // The old file keeps its permissions, and goes only once the new one is durable.
                Ok(old) if old.is_file() && new.is_file() => {
                    files::sync(&from)?;
                    fs::set_permissions(
                        &from,
                        Permissions::from_mode(old.permissions().mode() & PERMISSIONS),
                    )?;
                }
                _ => {}
            }
            moves.push((from, to));
        }
        Ok(moves)
    }
}

/// A device, a pipe or a socket, which must be written to and never replaced.
fn is_special(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir() && !metadata.is_symlink())
}

fn malformed(error: io::Error) -> Error {
    Error::failed(format!("cannot read the guest's archive: {}", text::shorten(&error.to_string(), 200)))
}

fn write_sparsely(from: &mut impl Read, mut to: File) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    let mut size = 0;
    loop {
        let length = from.read(&mut buffer)?;
        match &buffer[..length] {
            [] => return to.set_len(size),
            bytes if sparse::is_zero(bytes) => to.seek_relative(length as i64)?,
            bytes => to.write_all(bytes)?,
        }
        size += length as u64;
    }
}

/// Bounds what is read between entries, and fails where the stream ends: a whole archive marks its own end.
struct Guarded<'a, R> {
    tar: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Guarded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.tar.read(buffer)?;
        if length == 0 && !buffer.is_empty() {
            return Err(io::Error::other("the copy was cut off"));
        }
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("an entry's name is too long"))?);
        Ok(length)
    }
}
