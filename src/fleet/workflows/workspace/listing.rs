//! A workspace snapshot's stored form, and the pure decisions about it.
//!
//! It has two parts. `files` holds each file's content at the start of a chunk, and a file that has not
//! changed keeps its place. `listing` is JSON lines, cut into segments at lines that their own path
//! picks, and each segment is padded with spaces to whole chunks. So a small change writes a few chunks,
//! however large the workspace.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::guest::{FileEntry, FileKind};
use crate::host::digest::Digest;
use crate::model::{Error, Result};
use crate::store::CHUNK_BYTES;

/// One line in so many ends a segment.
const LINES_IN_SEGMENT: u8 = 48;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    pub entry: FileEntry,
    /// Of a regular file's content.
    pub digest: Option<Digest>,
    pub offset: u64,
}

impl Listed {
    pub fn place(&self) -> Range<u64> {
        self.offset..self.offset + self.entry.size.next_multiple_of(CHUNK_BYTES)
    }
}

/// Whether a file is certainly as it was.
pub fn is_untouched(was: &FileEntry, is: &FileEntry) -> bool {
    was.stamp.is_some() && was == is
}

pub fn ends_segment(path: &str) -> bool {
    Digest::of(path.as_bytes()).0[0].is_multiple_of(LINES_IN_SEGMENT)
}

pub fn encode_segment<'a>(lines: impl Iterator<Item = &'a Listed>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for listed in lines {
        serde_json::to_writer(&mut bytes, listed)?;
        bytes.push(b'\n');
    }
    bytes.resize(bytes.len().next_multiple_of(CHUNK_BYTES as usize), b' ');
    Ok(bytes)
}

pub fn decode(bytes: &[u8]) -> Result<Vec<Listed>> {
    let listing = serde_json::Deserializer::from_slice(bytes).into_iter().collect::<Result<_, _>>();
    listing.map_err(|error| Error::damaged(format!("a workspace's listing is malformed: {error}")))
}

/// The room in `files` that kept content leaves.
#[derive(Default)]
pub struct Room {
    /// The length of each gap, by its offset. No two gaps touch.
    gaps: BTreeMap<u64, u64>,
    /// The same gaps, as lengths and offsets.
    by_length: BTreeSet<(u64, u64)>,
    pub end: u64,
}

impl Room {
    pub fn around(kept: impl Iterator<Item = Range<u64>>) -> Self {
        let mut kept = Vec::from_iter(kept.filter(|place| !place.is_empty()));
        kept.sort_by_key(|place| place.start);
        let mut room = Self::default();
        for place in kept {
            room.add_gap(room.end..place.start);
            room.end = room.end.max(place.end);
        }
        room
    }

    /// The offset of the smallest gap that fits.
    pub fn take(&mut self, size: u64) -> u64 {
        let size = size.next_multiple_of(CHUNK_BYTES);
        match self.by_length.range((size, 0)..).next().copied() {
            _ if size == 0 => 0,
            Some((length, offset)) => {
                self.remove_gap(offset);
                self.add_gap(offset + size..offset + length);
                offset
            }
            None => {
                self.end += size;
                self.end - size
            }
        }
    }

    /// Makes a place free again, joined with the gaps beside it.
    pub fn release(&mut self, mut place: Range<u64>) {
        if place.is_empty() {
            return;
        }
        if let Some((&offset, &length)) = self.gaps.range(..place.start).next_back()
            && offset + length == place.start
        {
            self.remove_gap(offset);
            place.start = offset;
        }
        place.end += self.remove_gap(place.end);
        if place.end == self.end {
            self.end = place.start;
        } else {
            self.add_gap(place);
        }
    }

    fn add_gap(&mut self, gap: Range<u64>) {
        if !gap.is_empty() {
            self.gaps.insert(gap.start, gap.end - gap.start);
            self.by_length.insert((gap.end - gap.start, gap.start));
        }
    }

    /// Returns the gap's length, which is zero if none starts there.
    fn remove_gap(&mut self, offset: u64) -> u64 {
        let length = self.gaps.remove(&offset).unwrap_or(0);
        self.by_length.remove(&(length, offset));
        length
    }
}

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    Remove(&'a str),
    Put(&'a Listed),
    Link { path: &'a str, original: &'a str },
}

/// What turns the tree `present` into `wanted`. Both list parents first. Sockets and devices are left alone.
pub fn plan<'a>(present: &'a [FileEntry], wanted: &'a [Listed]) -> Vec<Step<'a>> {
    let present_by_path: HashMap<&str, &FileEntry> =
        present.iter().map(|entry| (entry.path.as_str(), entry)).collect();
    let wanted_kinds: HashMap<&str, FileKind> =
        wanted.iter().map(|listed| (listed.entry.path.as_str(), listed.entry.kind)).collect();
    let is_directory = |kind| kind == FileKind::Directory;
    let is_in_the_way = |entry: &&FileEntry| match wanted_kinds.get(entry.path.as_str()) {
        Some(&kind) => is_directory(kind) != is_directory(entry.kind),
        None => entry.kind != FileKind::Other && !entry.path.is_empty(),
    };
    let removed: Vec<_> =
        present.iter().rev().filter(is_in_the_way).map(|entry| entry.path.as_str()).collect();
    let stays = |listed: &Listed| {
        let now = present_by_path.get(listed.entry.path.as_str());
        now.is_some_and(|now| is_untouched(&listed.entry, now))
    };
    // The names of one file are made together, or they would end up as several files.
    let changed_inodes: HashSet<u64> =
        wanted.iter().filter(|listed| !stays(listed)).filter_map(|listed| listed.entry.inode).collect();
    let is_made = |listed: &&Listed| {
        !stays(listed) || listed.entry.inode.is_some_and(|inode| changed_inodes.contains(&inode))
    };

    let mut steps = Vec::from_iter(removed.iter().map(|path| Step::Remove(path)));
    let parent = |path: &'a str| path.rsplit_once('/').map_or("", |(parent, _)| parent);
    let mut disturbed: HashSet<&str> = removed.into_iter().map(parent).collect();
    let mut originals = HashMap::new();
    for listed in wanted.iter().filter(is_made) {
        let path = listed.entry.path.as_str();
        disturbed.insert(parent(path));
        let original =
            listed.entry.inode.map(|inode| *originals.entry((inode, listed.digest)).or_insert(path));
        steps.push(match original {
            Some(original) if original != path => Step::Link { path, original },
            _ => Step::Put(listed),
        });
    }
    // Filling a directory changes its time.
    let directories = wanted.iter().filter(|listed| is_directory(listed.entry.kind));
    steps.extend(directories.filter(|listed| disturbed.contains(listed.entry.path.as_str())).map(Step::Put));
    steps
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn listed(path: &str, kind: FileKind, stamp: &str) -> Listed {
        let entry = FileEntry { path: path.into(), kind, stamp: Some(stamp.into()), ..FileEntry::default() };
        Listed { entry, digest: None, offset: 0 }
    }

    #[test]
    fn a_restore_touches_only_what_differs() {
        use FileKind::{Directory, File, Other};
        let tree = |entries: &[(&str, FileKind, &str)]| {
            Vec::from_iter(entries.iter().map(|&(path, kind, stamp)| listed(path, kind, stamp)))
        };
        let wanted = tree(&[
            ("", Directory, "1"),
            ("a", Directory, "1"),
            ("a/x", File, "1"),
            ("b", File, "1"),
            ("c", File, "1"),
        ]);
        let present = tree(&[
            ("", Directory, "1"),
            ("a", Directory, "1"),
            ("a/x", File, "2"),
            ("b", Directory, "2"),
            ("b/y", File, "2"),
            ("c", File, "1"),
            ("socket", Other, "2"),
        ]);
        let present = Vec::from_iter(present.into_iter().map(|listed| listed.entry));
        let puts = [2, 3, 0, 1].map(|at| Step::Put(&wanted[at]));
        assert_eq!(
            plan(&present, &wanted),
            Vec::from_iter([Step::Remove("b/y"), Step::Remove("b")].into_iter().chain(puts))
        );
    }

    proptest! {
        #![proptest_config(crate::model::seeded(128))]

        #[test]
        fn released_places_leave_the_room_that_a_fresh_survey_finds(
            steps in prop::collection::vec((0..5 * CHUNK_BYTES, prop::option::of(0..20usize)), 0..60),
        ) {
            let mut room = Room::default();
            let mut places = Vec::new();
            for (size, released) in steps {
                let offset = room.take(size);
                places.push(offset..offset + size.next_multiple_of(CHUNK_BYTES));
                if let Some(released) = released {
                    room.release(places.remove(released % places.len()));
                }
                let fresh = Room::around(places.iter().cloned());
                prop_assert_eq!((&room.gaps, &room.by_length, room.end), (&fresh.gaps, &fresh.by_length, fresh.end));
            }
        }

        #[test]
        fn new_content_never_lands_on_other_content(
            old in prop::collection::vec((0..5 * CHUNK_BYTES, any::<bool>()), 0..20),
            new in prop::collection::vec(0..5 * CHUNK_BYTES, 0..20),
        ) {
            let place = |room: &mut Room, size| {
                let offset = room.take(size);
                offset..offset + size.next_multiple_of(CHUNK_BYTES)
            };
            let mut room = Room::around(std::iter::empty());
            let mut places = Vec::from_iter(old.iter().filter_map(|&(size, stays)| Some(place(&mut room, size)).filter(|_| stays)));
            let mut room = Room::around(places.iter().cloned());
            places.extend(new.iter().map(|&size| place(&mut room, size)));
            places.retain(|place| !place.is_empty());
            places.sort_by_key(|place| place.start);
            prop_assert!(places.windows(2).all(|pair| pair[0].end <= pair[1].start));
            prop_assert!(places.iter().all(|place| place.start % CHUNK_BYTES == 0 && place.end <= room.end));
        }
    }
}
