//! What the journal remembers, and what each event means for it. No I/O.
//!
//! Paths are encoded and relative to the root, which is the empty path.

use std::collections::BTreeMap;

use rustix::fs::inotify::ReadFlags;
use serde::{Deserialize, Serialize};

/// Past this many changed paths, listing everything is no slower.
const MOST_CHANGED: usize = 50_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Extent {
    Entry,
    /// The path may now lead to another file, so everything under it is in doubt too.
    Subtree,
}

/// A file with several names, as it was last listed.
#[derive(Serialize, Deserialize)]
pub struct Linked {
    pub inode: u64,
    pub stamp: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// The host's name for the listing that `changed` is counted from. It is absent if a change was missed.
    pub cursor: Option<String>,
    pub changed: Changed,
    /// Each watched directory, by its watch. After a rename the path is stale, but is inside a changed subtree.
    pub watches: BTreeMap<i32, String>,
    /// A change through one name sends no event for the others, so these are examined every time.
    pub linked: BTreeMap<String, Linked>,
}

#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Changed(BTreeMap<String, Extent>);

impl Changed {
    pub fn everything() -> Self {
        Self([(String::new(), Extent::Subtree)].into())
    }

    pub fn add(&mut self, path: String, extent: Extent) {
        let known = self.0.entry(path).or_insert(extent);
        *known = extent.max(*known);
    }

    /// Whether `path` is a changed subtree, or lies in one.
    pub fn replaces(&self, path: &str) -> bool {
        self.0.get(path) == Some(&Extent::Subtree) || parent(path).is_some_and(|parent| self.replaces(parent))
    }

    /// The changed paths that no changed subtree covers, parents first.
    pub fn outermost(&self) -> impl Iterator<Item = (&str, Extent)> {
        let all = self.0.iter().map(|(path, extent)| (path.as_str(), *extent));
        all.filter(|(path, _)| !parent(path).is_some_and(|parent| self.replaces(parent)))
    }
}

fn parent(path: &str) -> Option<&str> {
    if path.is_empty() {
        return None;
    }
    Some(path.rsplit_once('/').map_or("", |(parent, _)| parent))
}

impl State {
    /// `name` is that of the directory's child, unless the event is about the directory itself.
    pub fn record(&mut self, watch: i32, flags: ReadFlags, name: Option<&str>) {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) || self.changed.0.len() > MOST_CHANGED {
            self.cursor = None;
        }
        if self.cursor.is_none() {
            return;
        }
        let Some(directory) = self.watches.get(&watch) else { return };
        let path = match name {
            Some(name) if directory.is_empty() => name.to_owned(),
            Some(name) => format!("{directory}/{name}"),
            None => directory.clone(),
        };
        if flags.intersects(ReadFlags::MODIFY | ReadFlags::ATTRIB | ReadFlags::CLOSE_WRITE) {
            self.changed.add(path, Extent::Entry);
        } else {
            self.changed.add(path, Extent::Subtree);
            // Gaining or losing a name changes a directory's time.
            self.changed.add(directory.clone(), Extent::Entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn watching() -> State {
        let watches = [(1, String::new()), (2, "a".into())].into();
        State { cursor: Some("cursor".into()), watches, ..State::default() }
    }

    #[test]
    fn a_renamed_directory_covers_the_changes_inside_it() {
        let mut state = watching();
        state.record(1, ReadFlags::MODIFY, Some("a-file"));
        state.record(1, ReadFlags::MOVED_FROM | ReadFlags::ISDIR, Some("a"));
        state.record(1, ReadFlags::MOVED_TO | ReadFlags::ISDIR, Some("b"));
        state.record(2, ReadFlags::CREATE, Some("new"));
        assert_eq!(
            Vec::from_iter(state.changed.outermost()),
            [("", Extent::Entry), ("a", Extent::Subtree), ("a-file", Extent::Entry), ("b", Extent::Subtree)]
        );
    }

    #[test]
    fn an_overflow_loses_the_cursor() {
        let mut state = watching();
        state.record(-1, ReadFlags::QUEUE_OVERFLOW, None);
        assert_eq!(state.cursor, None);
    }
}
