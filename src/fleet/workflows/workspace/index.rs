//! A snapshot's listing in memory, in a form that can be changed and stored again at the cost of the change.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use super::listing::{self, Listed, Room, is_untouched};
use crate::guest::{FileEntry, FileKind};
use crate::host::digest::Digest;
use crate::model::Result;

/// What the guest says is in its workspace, in the places that may have changed.
#[derive(Debug, Default)]
pub struct Report {
    /// At and under these paths there is nothing but what `entries` has. The empty path is the workspace.
    pub replaced: Vec<String>,
    pub entries: Vec<FileEntry>,
}

/// The chunks that hold a segment of the stored listing. They are absent if it has changed since.
type Segment = Option<Vec<Digest>>;

#[derive(Default)]
pub struct Index {
    /// A path sorts before those under it, so parents come first.
    entries: BTreeMap<String, Listed>,
    /// Each segment but the last, by the path that ends it.
    segments: BTreeMap<String, Segment>,
    last_segment: Segment,
    pub room: Room,
    /// The size of all files together.
    pub content_bytes: u64,
    pub name_bytes: usize,
}

pub fn name_bytes(entry: &FileEntry) -> usize {
    entry.path.len() + [&entry.target, &entry.stamp].into_iter().flatten().map(String::len).sum::<usize>()
}

fn is_within(path: &str, top: &str) -> bool {
    top.is_empty() || path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Index {
    pub fn new(listing: Vec<Listed>) -> Self {
        let mut index = Self { room: Room::around(listing.iter().map(Listed::place)), ..Self::default() };
        for listed in listing {
            index.insert(listed);
        }
        index
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, path: &str) -> Option<&Listed> {
        self.entries.get(path)
    }

    /// Each path that may differ from the report, with what is there now. Sockets and devices count as absent.
    pub fn differences(&self, report: Report) -> BTreeMap<String, Option<FileEntry>> {
        let mut present = BTreeMap::new();
        for entry in report.entries {
            if entry.kind != FileKind::Other {
                present.insert(entry.path.clone(), entry);
            }
        }
        // Nested subtrees are dropped, so that no report has an entry visited twice.
        let mut replaced = report.replaced;
        replaced.sort_by(|one, other| one.split('/').cmp(other.split('/')));
        replaced.dedup_by(|path, kept| is_within(path, kept));
        let mut differences = BTreeMap::new();
        for path in replaced.iter().flat_map(|top| self.subtree(top)) {
            if !present.contains_key(path) {
                differences.insert(path.clone(), None);
            }
        }
        for (path, entry) in present {
            if !self.get(&path).is_some_and(|was| is_untouched(&was.entry, &entry)) {
                differences.insert(path, Some(entry));
            }
        }
        differences
    }

    fn subtree<'a>(&'a self, top: &str) -> impl Iterator<Item = &'a String> + use<'a> {
        let itself = self.entries.get_key_value(top);
        // The digit 0 is the character after the slash.
        let below = if top.is_empty() {
            (Excluded(String::new()), Unbounded)
        } else {
            (Included(format!("{top}/")), Excluded(format!("{top}0")))
        };
        itself.into_iter().chain(self.entries.range(below)).map(|(path, _)| path)
    }

    /// Adds an entry whose place was taken from `room`.
    pub fn insert(&mut self, listed: Listed) {
        let path = listed.entry.path.clone();
        self.remove(&path);
        self.mark_changed(&path);
        if listing::ends_segment(&path) {
            self.segments.insert(path.clone(), None);
        }
        self.content_bytes += listed.entry.size;
        self.name_bytes += name_bytes(&listed.entry);
        self.entries.insert(path, listed);
    }

    /// Removes an entry, and gives its place back to `room`.
    pub fn remove(&mut self, path: &str) -> Option<Listed> {
        let listed = self.entries.remove(path)?;
        self.mark_changed(path);
        self.segments.remove(path);
        self.content_bytes -= listed.entry.size;
        self.name_bytes -= name_bytes(&listed.entry);
        self.room.release(listed.place());
        Some(listed)
    }

    /// Marks the segment that holds `path`. If `path` ends one, that is the next, which it splits or joins.
    fn mark_changed(&mut self, path: &str) {
        match self.segments.range_mut::<str, _>((Excluded(path), Unbounded)).next() {
            Some((_, segment)) => *segment = None,
            None => self.last_segment = None,
        }
    }

    /// Hands each changed segment to `put`, and returns the chunks of the whole listing.
    pub fn store(&mut self, mut put: impl FnMut(&[u8]) -> Result<Vec<Digest>>) -> Result<Vec<Digest>> {
        let mut chunks = Vec::new();
        let mut start = Unbounded;
        let ended = self.segments.iter_mut().map(|(last, segment)| (Included(last.as_str()), segment));
        for (end, segment) in ended.chain([(Unbounded, &mut self.last_segment)]) {
            if segment.is_none() {
                let lines = self.entries.range::<str, _>((start, end)).map(|(_, listed)| listed);
                *segment = Some(put(&listing::encode_segment(lines)?)?);
            }
            chunks.extend(segment.iter().flatten());
            if let Included(last) = end {
                start = Excluded(last);
            }
        }
        Ok(chunks)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;
    use crate::store::CHUNK_BYTES;

    #[derive(Default)]
    struct Store {
        chunks: HashMap<Digest, Vec<u8>>,
        puts: usize,
    }

    impl Store {
        /// Stores the index, and returns the bytes that a reader of the snapshot gets.
        fn round_trip(&mut self, index: &mut Index) -> Vec<u8> {
            let put = |bytes: &[u8]| {
                self.puts += 1;
                let chunks = bytes.chunks(CHUNK_BYTES as usize);
                self.chunks.extend(chunks.clone().map(|chunk| (Digest::of(chunk), chunk.to_vec())));
                Ok(chunks.map(Digest::of).collect())
            };
            let digests = index.store(put).unwrap();
            Vec::from_iter(digests.iter().map(|digest| &self.chunks[digest][..])).concat()
        }
    }

    fn listed(path: &str, version: u8) -> Listed {
        let entry = FileEntry { path: path.into(), stamp: Some(version.to_string()), ..FileEntry::default() };
        Listed { entry, digest: None, offset: 0 }
    }

    #[test]
    fn one_more_file_stores_one_segment_of_a_long_listing() {
        let mut index = Index::new((0..2000).map(|number| listed(&format!("src/{number}"), 1)).collect());
        let mut store = Store::default();
        store.round_trip(&mut index);
        assert!(std::mem::take(&mut store.puts) > 30);
        index.insert(listed("src/7 \n\"", 2));
        assert_eq!(listing::decode(&store.round_trip(&mut index)).unwrap().len(), 2001);
        assert_eq!(store.puts, 1);
    }

    proptest! {
        #![proptest_config(crate::model::seeded(32))]

        #[test]
        fn a_listing_that_follows_reports_is_stored_as_a_fresh_one_is(
            rounds in prop::collection::vec(
                (
                    prop::collection::vec("([a0-]{1,2}(/[a0-]{1,2})?)?", 0..4),
                    prop::collection::vec(("[a0-]{1,2}(/[a0-]{1,2}){0,2}", 0..3u8), 0..120),
                ),
                1..6,
            ),
        ) {
            let mut truth = BTreeMap::<String, Listed>::new();
            let mut index = Index::default();
            let mut store = Store::default();
            for (replaced, written) in rounds {
                truth.retain(|path, _| !replaced.iter().any(|top| is_within(path, top)));
                truth.extend(written.iter().map(|(path, version)| (path.clone(), listed(path, *version))));
                let entries = written.iter().map(|(path, version)| listed(path, *version).entry).collect();
                for (path, entry) in index.differences(Report { replaced, entries }) {
                    match entry {
                        Some(entry) => index.insert(Listed { entry, digest: None, offset: 0 }),
                        None => drop(index.remove(&path)),
                    }
                }
                let expected = Vec::from_iter(truth.values().cloned());
                let stored = store.round_trip(&mut index);
                prop_assert_eq!(&listing::decode(&stored).unwrap(), &expected);
                prop_assert!(stored == store.round_trip(&mut Index::new(expected)));
            }
        }
    }
}
