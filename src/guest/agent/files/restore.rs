//! Changes one tree as the host says. Each file is made beside its place and renamed into it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self as at, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::entry::{decode, has_gone};
use crate::wire::{FileEntry, FileKind};

#[derive(Default)]
pub struct Tree {
    root: PathBuf,
}

impl Tree {
    pub fn at(root: PathBuf) -> Self {
        Self { root }
    }

    /// Opens a directory of the tree without following links. This process runs as root beside the
    /// workloads, so a link that one of them makes must not lead it out of the tree.
    fn open(&self, directory: &Path) -> io::Result<OwnedFd> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut opened = at::open(&self.root, flags, Mode::empty())?;
        // One call to `openat2` would do the same, but gVisor lacks it.
        for component in directory.components() {
            match component {
                Component::CurDir => {}
                Component::Normal(name) => {
                    opened = at::openat(opened, name, flags | OFlags::NOFOLLOW, Mode::empty())?
                }
                _ => return Err(io::Error::other("it is outside the tree")),
            }
        }
        Ok(opened)
    }

    fn open_parent(&self, path: &str) -> io::Result<(OwnedFd, OsString)> {
        let path = decode(path);
        let name = path.file_name().ok_or_else(|| io::Error::other("it has no name"))?;
        Ok((self.open(path.parent().unwrap_or(Path::new("")))?, name.into()))
    }

    /// Creates or replaces one file. A directory that exists keeps what is in it.
    pub fn put(&self, entry: &FileEntry, input: &mut impl Read) -> io::Result<()> {
        if entry.kind == FileKind::Directory {
            match entry.path.as_str() {
                "" => fs::create_dir_all(&self.root)?,
                path => match self
                    .open_parent(path)
                    .map(|(parent, name)| at::mkdirat(parent, name, Mode::RWXU))?
                {
                    Ok(()) | Err(Errno::EXIST) => {}
                    Err(error) => return Err(error.into()),
                },
            }
            return set_metadata(self.open(&decode(&entry.path))?, entry);
        }
        self.replace(&entry.path, |parent, staged| match entry.kind {
            FileKind::Symlink => {
                at::symlinkat(decode(entry.target.as_deref().unwrap_or_default()), parent, staged)?;
                let (user, group) = owner(entry);
                at::chownat(parent, staged, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
                Ok(at::utimensat(parent, staged, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?)
            }
            FileKind::Fifo => {
                at::mknodat(parent, staged, FileType::Fifo, Mode::RUSR, 0)?;
                set_metadata(
                    at::openat(parent, staged, OFlags::NONBLOCK | OFlags::NOFOLLOW, Mode::empty())?,
                    entry,
                )
            }
            _ => write_file(parent, staged, entry, std::slice::from_ref(&(0..entry.size)), input),
        })
    }

    /// Creates or replaces a regular file, of which `input` has only the ranges in `data`.
    pub fn put_file(&self, entry: &FileEntry, data: &[Range<u64>], input: &mut impl Read) -> io::Result<()> {
        self.replace(&entry.path, |parent, staged| write_file(parent, staged, entry, data, input))
    }

    pub fn link(&self, path: &str, original: &str) -> io::Result<()> {
        let (directory, name) = self.open_parent(original)?;
        self.replace(path, |parent, staged| {
            Ok(at::linkat(directory, name, parent, staged, AtFlags::empty())?)
        })
    }

    fn replace(&self, path: &str, make: impl FnOnce(&OwnedFd, &OsStr) -> io::Result<()>) -> io::Result<()> {
        let (parent, name) = self.open_parent(path)?;
        let staged = OsString::from(format!(".torpor-restore-{}", std::process::id()));
        let _ = at::unlinkat(&parent, &staged, AtFlags::empty());
        let made = make(&parent, &staged).and_then(|()| Ok(at::renameat(&parent, &staged, &parent, &name)?));
        if made.is_err() {
            let _ = at::unlinkat(&parent, &staged, AtFlags::empty());
        }
        made
    }

    /// Removes a file, or a directory with everything in it.
    pub fn remove(&self, path: &str) -> io::Result<()> {
        let removed = self.open_parent(path).and_then(|(parent, name)| {
            match at::unlinkat(&parent, &name, AtFlags::empty()) {
                Err(Errno::ISDIR) => fs::remove_dir_all(
                    Path::new("/proc/self/fd").join(rustix::path::DecInt::from_fd(&parent)).join(name),
                ),
                outcome => Ok(outcome?),
            }
        });
        removed.or_else(|error| if has_gone(&error) { Ok(()) } else { Err(error) })
    }
}

fn write_file(
    parent: &OwnedFd,
    name: &OsStr,
    entry: &FileEntry,
    data: &[Range<u64>],
    input: &mut impl Read,
) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
    let mut file = File::from(at::openat(parent, name, flags, Mode::RUSR)?);
    for range in data {
        let length = range.end.saturating_sub(range.start);
        file.seek(SeekFrom::Start(range.start))?;
        if io::copy(&mut input.take(length), &mut file)? < length {
            return Err(io::Error::other("the restore was cut off"));
        }
    }
    if data.last().map_or(0, |last| last.end) < entry.size {
        file.set_len(entry.size)?;
    }
    set_metadata(file.into(), entry)
}

fn owner(entry: &FileEntry) -> (Option<Uid>, Option<Gid>) {
    (Some(Uid::from_raw_unchecked(entry.owner.0)), Some(Gid::from_raw_unchecked(entry.owner.1)))
}

fn times(entry: &FileEntry) -> Timestamps {
    let time = Timespec { tv_sec: entry.modified.0, tv_nsec: entry.modified.1 };
    Timestamps { last_access: time, last_modification: time }
}

/// Sets the owner, mode and times. The owner comes first, because changing it clears the set-user-id bit.
fn set_metadata(file: OwnedFd, entry: &FileEntry) -> io::Result<()> {
    let (user, group) = owner(entry);
    at::fchown(&file, user, group)?;
    at::fchmod(&file, Mode::from_raw_mode(entry.mode))?;
    Ok(at::futimens(&file, &times(entry))?)
}

#[cfg(test)]
mod tests {
    use super::super::entry::describe;
    use super::*;

    #[test]
    fn a_restore_that_is_cut_off_or_led_out_of_its_tree_changes_nothing() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().join("tree");
        let file = root.join("file");
        fs::create_dir(&root).unwrap();
        fs::write(&file, "precious").unwrap();
        std::os::unix::fs::symlink("..", root.join("out")).unwrap();
        let tree = Tree::at(root.clone());
        let entry = describe(&file, Path::new("file"), &file.metadata().unwrap());

        assert!(tree.put(&entry, &mut &b"short"[..]).is_err());
        for path in ["out/escaped", "../escaped"] {
            assert!(
                tree.put(&FileEntry { path: path.into(), ..entry.clone() }, &mut &b"12345678"[..]).is_err()
            );
        }
        assert_eq!(fs::read(&file).unwrap(), b"precious");
        assert_eq!([&root, scratch.path()].map(|directory| fs::read_dir(directory).unwrap().count()), [2, 1]);
        tree.put(&entry, &mut &b"12345678 and the next request"[..]).unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"12345678");
    }
}
