//! Follows the changes in a directory, or in a whole tree, with inotify.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::entries::Entries;
use crate::Doing;
use crate::wire::{PathChange, PathEvent, Watch};

/// How many events one call takes, so that a busy tree cannot keep its caller here.
const EVENTS_PER_TAKE: usize = 16_384;
const CHANGES: [(ReadFlags, PathChange); 6] = [
    (ReadFlags::CREATE, PathChange::Created),
    (ReadFlags::MOVED_TO, PathChange::Created),
    (ReadFlags::MODIFY, PathChange::Written),
    (ReadFlags::DELETE, PathChange::Removed),
    (ReadFlags::MOVED_FROM, PathChange::RenamedAway),
    (ReadFlags::ATTRIB, PathChange::AttributesChanged),
];

pub struct Changes {
    inotify: OwnedFd,
    root: PathBuf,
    is_recursive: bool,
    /// Absent unless events come with entries.
    entries: Option<Entries>,
    /// Each watched directory below the root, by its watch descriptor.
    directories: HashMap<i32, PathBuf>,
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

impl Changes {
    pub fn watch(root: PathBuf, watch: &Watch) -> io::Result<Self> {
        let doing = format!("cannot watch {}", root.display());
        let mut changes = Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).doing(&doing)?,
            root,
            is_recursive: watch.is_recursive,
            entries: watch.with_entries.then(Entries::new),
            directories: HashMap::new(),
        };
        changes.add(Path::new(""), |_| {}).doing(&doing)?;
        Ok(changes)
    }

    /// Watches a directory, and those in it if the watch is recursive. `found` is told of each file in those.
    fn add(&mut self, top: &Path, mut found: impl FnMut(PathBuf)) -> io::Result<()> {
        let wanted = CHANGES.iter().fold(0, |wanted, (flag, _)| wanted | flag.bits());
        let mut waiting = vec![top.to_owned()];
        while let Some(directory) = waiting.pop() {
            let path = self.root.join(&directory);
            match inotify::add_watch(&self.inotify, &path, WatchFlags::from_bits_retain(wanted)) {
                Ok(descriptor) => self.directories.insert(descriptor, directory.clone()),
                Err(Errno::NOENT) => continue,
                Err(errno) => return Err(errno.into()),
            };
            if !self.is_recursive {
                break;
            }
            for child in fs::read_dir(&path).into_iter().flatten().flatten() {
                let name = directory.join(child.file_name());
                if child.file_type().is_ok_and(|kind| kind.is_dir()) {
                    waiting.push(name.clone());
                }
                found(name);
            }
        }
        Ok(())
    }

    /// The changes since the last call. It fails if the kernel has dropped any.
    pub fn take(&mut self) -> io::Result<Vec<PathEvent>> {
        let mut changes = Vec::new();
        for (descriptor, flags, name) in self.read()? {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(io::Error::other("files changed faster than the watch could follow"));
            } else if flags.contains(ReadFlags::IGNORED) {
                self.directories.remove(&descriptor);
            }
            // What happens to a watched directory itself is also reported by the one above it.
            let (Some(directory), Some(name)) = (self.directories.get(&descriptor), name) else { continue };
            let Some(&(_, change)) = CHANGES.iter().find(|(flag, _)| flags.contains(*flag)) else { continue };
            let name = directory.join(name);
            changes.push((name.clone(), change));
            if self.is_recursive && flags.contains(ReadFlags::ISDIR) {
                match change {
                    // Files may have been made in it before it was watched.
                    PathChange::Created => {
                        self.add(&name, |file| changes.push((file, PathChange::Created)))?
                    }
                    PathChange::RenamedAway => self.directories.retain(|_, path| !path.starts_with(&name)),
                    _ => {}
                }
            }
        }
        Ok(changes.into_iter().map(|(name, change)| self.event(&name, change)).collect())
    }

    fn read(&self) -> io::Result<Vec<(i32, ReadFlags, Option<PathBuf>)>> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut events = Vec::new();
        while events.len() < EVENTS_PER_TAKE || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Ok(event) => event,
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR) => continue,
                Err(errno) => return Err(errno.into()),
            };
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).into());
            events.push((event.wd(), event.events(), name));
        }
        Ok(events)
    }

    fn event(&self, name: &Path, change: PathChange) -> PathEvent {
        let entry = match (change, &self.entries) {
            (PathChange::Removed | PathChange::RenamedAway, _) | (_, None) => None,
            (_, Some(entries)) => entries.describe(&self.root.join(name)).ok(),
        };
        PathEvent { name: name.to_string_lossy().into_owned(), change, entry }
    }
}
