//! Prefetch files: the pages that a cold guest touches first, side by side and uncompressed.
//!
//! A pager installs them with one sequential read, where the chunk store would need a look-up, a read and a
//! decompression for each. They are a cache: nothing is synced, and a file with any fault is ignored.
//!
//! After the magic line and a checksum of all the rest come the snapshot's digest, the count of pages and
//! their numbers in rising order, as little-endian `u32`s. The pages follow from the next page boundary.

use std::io::Write;
use std::path::{Path, PathBuf};

use twox_hash::XxHash32;

use super::{CHUNK_BYTES, Chunks, Part};
use crate::host::digest::Digest;
use crate::host::files;
use crate::host::mapping::Mapping;
use crate::host::sparse::PAGE;
use crate::model::{Context, Result};

pub const PAGES_PER_CHUNK: u32 = (CHUNK_BYTES / PAGE) as u32;
const PAGE_BYTES: usize = PAGE as usize;
const MAGIC: &[u8] = b"torpor prefetch 1\n";
const CHECKED_FROM: usize = MAGIC.len() + 4;
const NUMBERS_FROM: usize = CHECKED_FROM + 32 + 4;

/// A directory with at most one file for each snapshot.
pub struct PrefetchCache {
    directory: PathBuf,
}

impl PrefetchCache {
    pub(super) fn new(directory: PathBuf) -> Self {
        Self { directory }
    }

    pub fn path(&self, manifest: &Digest) -> PathBuf {
        self.directory.join(manifest.to_string())
    }

    /// Copies pages out of a snapshot's memory. Their numbers are in rising order.
    pub fn write(&self, chunks: &Chunks, manifest: &Digest, pages: &[u32]) -> Result<()> {
        let bytes = encode(chunks, manifest, pages)?;
        files::create_private_dir(&self.directory)?;
        let path = self.path(manifest);
        // It is a new file, so a pager that maps an earlier one sees no change.
        let written = files::create(&path)?.write_all(&bytes);
        written
            .inspect_err(|_| files::discard(&path))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Deletes the unwanted files, and then the oldest until the rest fit the budget.
    pub fn trim(&self, budget: u64, is_wanted: impl Fn(&Digest) -> bool) {
        let mut wanted = Vec::new();
        for (name, path) in files::entries(&self.directory) {
            let (Ok(manifest), Ok(metadata)) = (name.parse(), path.metadata()) else { continue };
            if is_wanted(&manifest) {
                wanted.push((path, metadata));
            } else {
                files::discard(&path);
            }
        }
        wanted.sort_by_key(|(_, metadata)| metadata.modified().ok());
        let mut total = 0;
        for (path, metadata) in wanted.iter().rev() {
            total += metadata.len();
            if total > budget {
                files::discard(path);
            }
        }
    }
}

fn contents_from(count: usize) -> usize {
    (NUMBERS_FROM + 4 * count).next_multiple_of(PAGE_BYTES)
}

fn encode(chunks: &Chunks, manifest: &Digest, pages: &[u32]) -> Result<Vec<u8>> {
    let mut bytes = [MAGIC, &[0; 4], &manifest.0, &(pages.len() as u32).to_le_bytes()].concat();
    bytes.extend(pages.iter().flat_map(|page| page.to_le_bytes()));
    bytes.resize(contents_from(pages.len()), 0);

    let mut contents = vec![0; pages.len() * PAGE_BYTES];
    let mut numbers = Vec::from_iter(pages.iter().map(|page| u64::from(page / PAGES_PER_CHUNK)));
    numbers.dedup();
    chunks.reader(chunks.manifest(manifest)?.part(Part::Memory)?).read(&numbers, |chunk, content| {
        for (page, content) in (chunk as u32 * PAGES_PER_CHUNK..).zip(content.chunks_exact(PAGE_BYTES)) {
            if let Ok(position) = pages.binary_search(&page) {
                contents[position * PAGE_BYTES..][..PAGE_BYTES].copy_from_slice(content);
            }
        }
        Ok(())
    })?;
    bytes.append(&mut contents);

    let checksum = XxHash32::oneshot(0, &bytes[CHECKED_FROM..]);
    bytes[MAGIC.len()..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
    Ok(bytes)
}

/// The numbers of a file's pages, if it is whole and belongs to this snapshot.
fn decode(bytes: &[u8], manifest: &Digest) -> Option<Vec<u32>> {
    let (checksum, checked) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (count, numbers) = checked.strip_prefix(&manifest.0)?.split_first_chunk()?;
    let count = u32::from_le_bytes(*count) as usize;
    let has_right_length = bytes.len() == contents_from(count) + count * PAGE_BYTES;
    if !has_right_length || XxHash32::oneshot(0, checked) != u32::from_le_bytes(*checksum) {
        return None;
    }
    Some(numbers.as_chunks().0[..count].iter().copied().map(u32::from_le_bytes).collect())
}

/// A prefetch file that has been read in and checked.
pub struct PrefetchFile {
    bytes: Mapping,
    pages: Vec<u32>,
}

impl PrefetchFile {
    /// Returns nothing unless the file is whole and belongs to this snapshot.
    pub fn open(path: &Path, manifest: &Digest) -> Option<Self> {
        // SAFETY: a prefetch file is written once, before its snapshot is restored, and then only deleted.
        let bytes = unsafe { Mapping::of(&files::open(path).ok()?) }.ok()?;
        Some(Self { pages: decode(&bytes, manifest)?, bytes })
    }

    /// The contents of `count` pages from `first` on, if the file has them all.
    pub fn run(&self, first: u32, count: usize) -> Option<&[u8]> {
        let position = self.pages.binary_search(&first).ok()?;
        let last = self.pages.get(position..position + count)?.last()?;
        if last.checked_sub(first)? as usize != count - 1 {
            return None;
        }
        self.bytes[contents_from(self.pages.len()) + position * PAGE_BYTES..].get(..count * PAGE_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use proptest::prelude::*;

    use super::*;
    use crate::model::Name;
    use crate::store::{Manifest, Source, Store};

    const PAGES: [u32; 5] = [1, 2, 3, 9, 14];

    /// A snapshot of sixteen pages, each filled with its number but for a chunk of zeros, and its prefetch file.
    fn snapshot_with_prefetch_file(home: &Path) -> (Store, Digest, Vec<u8>) {
        let store = Store::open(home).unwrap();
        let byte_of = |page: u8| if (8..12).contains(&page) { 0 } else { page };
        let memory = Vec::from_iter((0..16).flat_map(|page| [byte_of(page); PAGE_BYTES]));
        std::fs::write(home.join("memory"), &memory).unwrap();
        let chunks = store.chunks(&Name::default()).unwrap();
        let ingest = chunks.ingest().unwrap();
        let tree = ingest.put(&home.join("memory"), &Source::Whole).unwrap();
        let manifest = ingest.finish(&Manifest::new([(Part::Memory, tree)])).unwrap();
        store.prefetch.write(&chunks, &manifest, &PAGES).unwrap();
        (store, manifest, memory)
    }

    #[test]
    fn a_file_gives_its_own_snapshots_pages_and_no_others() {
        let home = tempfile::tempdir().unwrap();
        let (store, manifest, memory) = snapshot_with_prefetch_file(home.path());
        let path = store.prefetch.path(&manifest);
        let file = PrefetchFile::open(&path, &manifest).unwrap();
        for first in 0..16 {
            for count in 1..=16 - first {
                let has_all = (first..first + count).all(|page| PAGES.contains(&(page as u32)));
                let expected = has_all.then(|| &memory[first * PAGE_BYTES..][..count * PAGE_BYTES]);
                assert!(file.run(first as u32, count) == expected, "{count} pages from {first}");
            }
        }
        assert!(PrefetchFile::open(&path, &Digest::of(b"another snapshot")).is_none());
    }

    #[test]
    fn a_file_that_is_changed_or_cut_short_is_ignored() {
        let home = tempfile::tempdir().unwrap();
        let (store, manifest, _) = snapshot_with_prefetch_file(home.path());
        let whole = std::fs::read(store.prefetch.path(&manifest)).unwrap();
        let places = prop_oneof![0..NUMBERS_FROM + 4 * PAGES.len(), 0..whole.len()];
        proptest!(crate::model::seeded(256), |(place in places, mask in 1..=255u8)| {
            prop_assert_eq!(decode(&whole[..place], &manifest), None);
            let mut changed = whole.clone();
            changed[place] ^= mask;
            prop_assert_eq!(decode(&changed, &manifest), None);
        });
    }

    #[test]
    fn unwanted_files_go_and_then_the_oldest() {
        let directory = tempfile::tempdir().unwrap();
        let cache = PrefetchCache::new(directory.path().into());
        let manifests = [0, 1, 2, 3].map(|number| Digest::of(&[number]));
        for (age, manifest) in (0..).zip(&manifests) {
            let file = files::create(&cache.path(manifest)).unwrap();
            file.set_len(100).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(60 * age)).unwrap();
        }
        cache.trim(250, |manifest| *manifest != manifests[0]);
        assert_eq!(manifests.map(|manifest| cache.path(&manifest).exists()), [false, true, true, false]);
    }
}
