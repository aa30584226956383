//! Reads objects back, each checked against its digest.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use super::manifest::{BLOCK_BYTES, Block, CHUNK_BYTES, CHUNKS_PER_BLOCK, Manifest, Tree};
use super::pack::{self, Codec};
use super::{Chunks, in_parallel};
use crate::host::digest::Digest;
use crate::host::sparse;
use crate::model::{Error, ErrorKind, Result};

/// Reads one file's chunks in any order.
pub struct Reader<'a> {
    chunks: &'a Chunks,
    tree: &'a Tree,
    codec: Codec,
    buffer: Vec<u8>,
    blocks: HashMap<u64, Block>,
}

impl Reader<'_> {
    /// Gives `take` the number and the content of each of these chunks that is not all zeros.
    pub fn read(&mut self, numbers: &[u64], mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let mut stored = Vec::new();
        let mut digests = Vec::new();
        for &number in numbers {
            if let Some(digest) = self.digest(number)? {
                stored.push(number);
                digests.push(digest);
            }
        }
        if digests.is_empty() {
            return Ok(());
        }
        self.chunks.read_onto(&mut self.codec, &digests, &mut self.buffer, |at, content| {
            let content = content?;
            let taken = take(stored[at], content);
            content.clear();
            taken
        })
    }

    fn digest(&mut self, number: u64) -> Result<Option<Digest>> {
        let block = number / CHUNKS_PER_BLOCK as u64;
        let slot = number as usize % CHUNKS_PER_BLOCK;
        let Some(digest) = self.tree.blocks.get(&block) else { return Ok(None) };
        let block = match self.blocks.entry(block) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(self.chunks.block(&mut self.codec, Some(digest))?),
        };
        Ok(block.0[slot])
    }
}

struct CheckedBlock {
    digest: Digest,
    chunks: u64,
    faults: Vec<Error>,
}

impl Chunks {
    /// Reads each object in turn. A damaged one is flagged, and `take` gets an error that names it and its
    /// pack. Any other failure to read ends the call, and flags nothing.
    pub(super) fn read_each(
        &self,
        codec: &mut Codec,
        digests: &[Digest],
        mut take: impl FnMut(usize, Result<Vec<u8>>) -> Result<()>,
    ) -> Result<()> {
        self.read_onto(codec, digests, &mut Vec::new(), |at, buffer| take(at, buffer.map(std::mem::take)))
    }

    /// Like `read_each`, but each object is appended to `buffer`, which `take` empties when it has enough.
    pub(super) fn read_onto(
        &self,
        codec: &mut Codec,
        digests: &[Digest],
        buffer: &mut Vec<u8>,
        mut take: impl FnMut(usize, Result<&mut Vec<u8>>) -> Result<()>,
    ) -> Result<()> {
        // Packs are opened under the lock, so a compaction cannot pull one away after the look-up.
        let mut index = self.index.lock();
        let mut objects = index.find(digests)?;
        if objects.iter().any(Option::is_none) {
            index.reconcile()?;
            objects = index.find(digests)?;
        }
        let mut packs = HashMap::new();
        for object in objects.iter().flatten() {
            packs.entry(object.location.pack).or_insert_with_key(|&id| {
                let path = pack::path(&index.packs_directory, id);
                (pack::open(&path), path)
            });
        }
        let directory = index.packs_directory.clone();
        drop(index);

        for (position, (digest, object)) in digests.iter().zip(objects).enumerate() {
            let Some(object) = object else {
                take(
                    position,
                    Err(Error::damaged(format!(
                        "chunk {digest:.16} is in no pack of {}",
                        directory.display()
                    ))),
                )?;
                continue;
            };
            let (file, path) = &packs[&object.location.pack];
            let content = file.as_ref().map_err(Error::clone).and_then(|file| {
                codec.decode_onto(digest, &pack::read_record(file, object.location)?, buffer)
            });
            if let Err(error) = &content
                && error.kind != ErrorKind::Damaged
            {
                return Err(error.clone().context(format!("cannot read {}", path.display())));
            }
            if content.is_err() != object.damaged {
                self.index.lock().set_damaged(&object, content.is_err())?;
            }
            let named = |error: Error| {
                Error::damaged(format!("chunk {digest:.16} in {} is damaged: {error}", path.display()))
            };
            take(position, content.map(|()| &mut *buffer).map_err(named))?;
        }
        Ok(())
    }

    fn read(&self, codec: &mut Codec, digest: &Digest) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        self.read_each(codec, &[*digest], |_, read| read.map(|read| content = read))?;
        Ok(content)
    }

    pub fn manifest(&self, digest: &Digest) -> Result<Manifest> {
        Manifest::decode(&self.read(&mut Codec::default(), digest)?)
    }

    pub(super) fn block(&self, codec: &mut Codec, digest: Option<&Digest>) -> Result<Block> {
        digest.map_or_else(|| Ok(Block::default()), |digest| Block::decode(&self.read(codec, digest)?))
    }

    pub(super) fn read_chunk(
        &self,
        codec: &mut Codec,
        digest: Option<&Digest>,
        into: &mut [u8],
    ) -> Result<()> {
        match digest {
            Some(digest) => {
                let content = self.read(codec, digest)?;
                check_fit(content.len(), into.len()).map(|()| into.copy_from_slice(&content))
            }
            None => {
                into.fill(0);
                Ok(())
            }
        }
    }

    /// Reads some of a file's bytes.
    pub fn read_range(&self, tree: &Tree, range: Range<u64>) -> Result<Vec<u8>> {
        if range.end > tree.length {
            return Err(Error::damaged("a snapshot lists data past the end of a file"));
        }
        let mut codec = Codec::default();
        let mut bytes = Vec::new();
        let mut block = Block::default();
        let mut block_number = None;
        let first = range.start / CHUNK_BYTES * CHUNK_BYTES;
        for chunk in
            sparse::pieces(first..range.end.next_multiple_of(CHUNK_BYTES).min(tree.length), CHUNK_BYTES)
        {
            let number = chunk.start / BLOCK_BYTES;
            let at = bytes.len();
            if block_number != Some(number) {
                block = self.block(&mut codec, tree.blocks.get(&number))?;
                block_number = Some(number);
            }
            bytes.resize(at + (chunk.end - chunk.start) as usize, 0);
            let digest = block.0[(chunk.start % BLOCK_BYTES / CHUNK_BYTES) as usize];
            self.read_chunk(&mut codec, digest.as_ref(), &mut bytes[at..])?;
        }
        bytes.truncate((range.end - first) as usize);
        bytes.drain(..(range.start - first) as usize);
        Ok(bytes)
    }

    /// The parts of `range` that have stored chunks. The rest of it is zeros.
    pub fn data_ranges(&self, tree: &Tree, range: Range<u64>) -> Result<sparse::Ranges> {
        let mut codec = Codec::default();
        let mut ranges = sparse::Ranges::new();
        for (number, digest) in tree.blocks.range(range.start / BLOCK_BYTES..range.end.div_ceil(BLOCK_BYTES))
        {
            for (slot, chunk) in self.block(&mut codec, Some(digest))?.0.iter().enumerate() {
                let start = number * BLOCK_BYTES + slot as u64 * CHUNK_BYTES;
                let part = start.max(range.start)..(start + CHUNK_BYTES).min(range.end);
                if chunk.is_some() && !part.is_empty() {
                    sparse::push_range(&mut ranges, part);
                }
            }
        }
        Ok(ranges)
    }

    pub fn reader<'a>(&'a self, tree: &'a Tree) -> Reader<'a> {
        Reader { chunks: self, tree, codec: Codec::default(), buffer: Vec::new(), blocks: HashMap::new() }
    }

    /// A manifest that a new snapshot can be built on: none of its chunks is known to be damaged.
    pub fn sound_manifest(&self, digest: &Digest) -> Result<Option<Manifest>> {
        let Some(manifest) = unless_damaged(self.manifest(digest))? else { return Ok(None) };
        let mut index = self.index.lock();
        index.reconcile()?;
        if !index.has_damage()? {
            return Ok(Some(manifest));
        }
        drop(index);
        let mut codec = Codec::default();
        for block in manifest.blocks() {
            let Some(block) = unless_damaged(self.block(&mut codec, Some(block)))? else { return Ok(None) };
            let objects = self.index.lock().find(&Vec::from_iter(block.chunks().copied()))?;
            if objects.iter().any(|object| object.is_none_or(|object| object.damaged)) {
                return Ok(None);
            }
        }
        Ok(Some(manifest))
    }

    /// Reads all that a manifest leads to, and returns how many chunks that was and every fault.
    ///
    /// Index blocks in `sound` are skipped, and those found whole are added to it.
    pub fn verify(&self, digest: &Digest, sound: &mut HashSet<Digest>) -> (u64, Vec<Error>) {
        let checked = self.manifest(digest).and_then(|manifest| {
            let blocks: BTreeSet<Digest> =
                manifest.blocks().filter(|block| !sound.contains(block)).copied().collect();
            in_parallel(&Vec::from_iter(blocks), |codec: &mut Codec, digest| {
                let mut faults = Vec::new();
                let block = self.block(codec, Some(digest)).unwrap_or_else(|fault| {
                    faults.push(fault);
                    Block::default()
                });
                let chunks: Vec<Digest> = block.chunks().copied().collect();
                self.read_each(codec, &chunks, |_, content| {
                    faults.extend(content.err());
                    Ok(())
                })?;
                Ok(CheckedBlock { digest: *digest, chunks: chunks.len() as u64, faults })
            })
        });
        let blocks = match checked {
            Ok(blocks) => blocks,
            Err(fault) => return (0, vec![fault]),
        };
        sound.extend(blocks.iter().filter(|block| block.faults.is_empty()).map(|block| block.digest));
        let chunks = blocks.iter().map(|block| block.chunks).sum();
        (chunks, blocks.into_iter().flat_map(|block| block.faults).collect())
    }
}

/// Turns damage into `None`, and passes on a failure to look.
pub(super) fn unless_damaged<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind == ErrorKind::Damaged => Ok(None),
        read => read.map(Some),
    }
}

pub(super) fn check_fit(length: usize, place: usize) -> Result<()> {
    if length == place { Ok(()) } else { Err(Error::damaged("a chunk does not fit its place")) }
}
