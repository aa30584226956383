//! The change journal, which lists only what changed in a tree since the host last listed it.
//!
//! Each directory has an inotify watch, and events wait in the kernel until the next request. Whenever the
//! journal is in doubt, it lists everything.

mod handles;
mod in_use;
mod state;

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::inotify::{self, WatchFlags};
use rustix::io::Errno;

use self::handles::Handles;
pub use self::handles::create;
use self::in_use::InUse;
use self::state::{Changed, Extent, Linked, State};
use super::entry::{decode, describe, encode, has_gone, walk, walk_without_following};
use super::reply;
use crate::wire::FileReply;

/// A busy writer could refill the queue for ever, so reading it stops here.
const MOST_EVENTS: usize = 100_000;

/// Answers `FileRequest::Changes`, without the final `Done`.
pub fn list_changes(
    root: &Path,
    since: Option<String>,
    next: Option<String>,
    output: &mut impl Write,
) -> io::Result<()> {
    let (Ok(mut handles), Ok(root)) = (Handles::borrow(), root.canonicalize()) else {
        return list_without_journal(root, output);
    };
    let mut state = handles.take_state()?;
    let is_drained = drain(&handles.inotify, &mut state).is_ok();
    // An inode keeps its watch's number, so another number means that the root is another directory.
    let root_watch = add_watch(&handles.inotify, &root).ok();
    let is_same_root = root_watch.and_then(|watch| state.watches.get(&watch)).is_some_and(String::is_empty);
    // Another filesystem may change without events, or show one directory in two places.
    let can_watch = root_watch.is_some() && !has_mounts_under(&root)?;
    if !(is_drained && is_same_root && can_watch) {
        state.cursor = None;
    }
    let in_use = InUse::under(&root)?;
    add_silent_changes(&root, &in_use, &mut state);

    let mut lister = Lister {
        root: &root,
        inotify: &handles.inotify,
        mapped: &in_use.mapped,
        known_inodes: state.linked.values().map(|linked| linked.inode).collect(),
        state: &mut state,
        output,
        is_renewing: next.is_some() && can_watch,
        most_watches: handles::most_watches(),
        found_new_link: false,
    };
    let knows_cursor = since.is_some() && lister.state.cursor == since;
    if knows_cursor {
        lister.list(&lister.state.changed.clone())?;
    }
    if lister.found_new_link {
        lister.state.cursor = None;
    }
    if !knows_cursor || lister.found_new_link {
        lister.list(&Changed::everything())?;
    }
    if lister.is_renewing {
        state.cursor = next;
        state.changed = Changed::default();
        // These may be written and unmapped before the next request.
        for path in in_use.mapped {
            state.changed.add(path, Extent::Entry);
        }
    } else if next.is_some() {
        for watch in std::mem::take(&mut state).watches.into_keys() {
            let _ = inotify::remove_watch(&handles.inotify, watch);
        }
    }
    handles.save(&state);
    Ok(())
}

fn list_without_journal(root: &Path, output: &mut impl Write) -> io::Result<()> {
    reply(output, &FileReply::Replaced(String::new()))?;
    walk(root, &mut |path, metadata| {
        reply(output, &FileReply::Entry(describe(path, path.strip_prefix(root).unwrap_or(path), metadata)))
    })
}

fn drain(inotify: &OwnedFd, state: &mut State) -> io::Result<()> {
    let mut buffer = vec![MaybeUninit::uninit(); 16 << 10];
    let mut events = inotify::Reader::new(inotify, &mut buffer);
    for _ in 0..MOST_EVENTS {
        let event = match events.next() {
            Err(Errno::AGAIN) => return Ok(()),
            event => event?,
        };
        let name = event.file_name().map(|name| encode(Path::new(OsStr::from_bytes(name.to_bytes()))));
        state.record(event.wd(), event.events(), name.as_deref());
    }
    Err(io::Error::other("the events do not end"))
}

fn add_watch(inotify: &OwnedFd, directory: &Path) -> io::Result<i32> {
    let names = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVED_FROM | WatchFlags::MOVED_TO;
    let contents = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::CLOSE_WRITE;
    // Without `MASK_ADD`, renewing a watch clears its mask for a moment.
    let manner = WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW | WatchFlags::MASK_ADD;
    Ok(inotify::add_watch(inotify, directory, names | contents | manner)?)
}

fn has_mounts_under(root: &Path) -> io::Result<bool> {
    let mounts = fs::read("/proc/self/mounts")?;
    let prefix = format!(" {}/", root.to_string_lossy().trim_end_matches('/').replace(' ', "\\040"));
    Ok(String::from_utf8_lossy(&mounts).contains(&prefix))
}

/// Adds the files that may have changed without an event.
fn add_silent_changes(root: &Path, in_use: &InUse, state: &mut State) {
    for path in in_use.open.iter().chain(&in_use.mapped) {
        state.changed.add(path.clone(), Extent::Entry);
    }
    for (name, linked) in &state.linked {
        let path = root.join(decode(name));
        let stamp = path.symlink_metadata().ok().and_then(|metadata| describe(&path, &path, &metadata).stamp);
        if stamp.is_none() || stamp != linked.stamp {
            state.changed.add(name.clone(), Extent::Entry);
        }
    }
}

struct Lister<'a, Output> {
    root: &'a Path,
    inotify: &'a OwnedFd,
    mapped: &'a BTreeSet<String>,
    /// The files whose names were all in `State::linked`.
    known_inodes: HashSet<u64>,
    state: &'a mut State,
    output: &'a mut Output,
    /// Whether this listing is to be the next cursor's, so that `state` must follow it. A failure clears it.
    is_renewing: bool,
    most_watches: usize,
    /// Whether a listed file has other names that the journal does not know.
    found_new_link: bool,
}

impl<Output: Write> Lister<'_, Output> {
    fn list(&mut self, changed: &Changed) -> io::Result<()> {
        let mut old_watches = Vec::new();
        if self.is_renewing {
            old_watches.extend(self.state.watches.extract_if(.., |_, path| changed.replaces(path)));
            self.state.linked.retain(|path, _| !changed.replaces(path));
        }
        for (name, extent) in changed.outermost() {
            let path = if name.is_empty() { self.root.to_owned() } else { self.root.join(decode(name)) };
            match path.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() && extent == Extent::Entry => {
                    self.send(&path, &metadata)?
                }
                _ => self.list_subtree(name, &path)?,
            }
        }
        for (watch, _) in old_watches {
            if !self.state.watches.contains_key(&watch) {
                // The kernel has already removed the watch of a deleted directory.
                let _ = inotify::remove_watch(self.inotify, watch);
            }
        }
        Ok(())
    }

    fn list_subtree(&mut self, name: &str, top: &Path) -> io::Result<()> {
        reply(self.output, &FileReply::Replaced(name.into()))?;
        if self.is_renewing {
            self.state.linked.remove(name);
        }
        walk_without_following(top, &mut |path, metadata| {
            if !(metadata.is_dir() && self.is_renewing) {
                return self.send(path, metadata);
            }
            // A directory is described and read after its watch starts, so that no change falls between.
            self.watch(path);
            let watched = path.symlink_metadata();
            self.send(path, watched.as_ref().unwrap_or(metadata))
        })
    }

    fn watch(&mut self, directory: &Path) {
        match add_watch(self.inotify, directory) {
            Ok(watch) => {
                let name = encode(directory.strip_prefix(self.root).unwrap_or(directory));
                self.state.watches.insert(watch, name);
                self.is_renewing = self.state.watches.len() <= self.most_watches;
            }
            // Its parent's watch reports that.
            Err(error) if has_gone(&error) => {}
            Err(_) => self.is_renewing = false,
        }
    }

    fn send(&mut self, path: &Path, metadata: &Metadata) -> io::Result<()> {
        let mut entry = describe(path, path.strip_prefix(self.root).unwrap_or(path), metadata);
        if self.mapped.contains(&entry.path) {
            entry.stamp = None;
        }
        if let Some(inode) = entry.inode {
            self.found_new_link |= !self.known_inodes.contains(&inode);
            if self.is_renewing {
                self.state.linked.insert(entry.path.clone(), Linked { inode, stamp: entry.stamp.clone() });
            }
        }
        reply(self.output, &FileReply::Entry(entry))
    }
}
