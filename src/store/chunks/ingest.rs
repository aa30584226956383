//! Turns files into chunks, writing only those that the store lacks.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::index::Replace;
use super::manifest::{BLOCK_BYTES, Block, CHUNK_BYTES, CHUNKS_PER_BLOCK, Manifest, Tree, block_range};
use super::pack::{self, Codec, PackWriter};
use super::{Chunks, PinSet, in_parallel, key};
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::{files, sparse};
use crate::model::{Context, Error, Result};

/// How to read a captured file.
#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    /// The file is the whole content; holes are zeros.
    Whole,
    /// Inside these ranges the file replaces `base`. The rest of the file is ignored.
    Changes { base: Tree, ranges: sparse::Ranges },
}

/// A snapshot that is being written. Keep it until the catalog names the manifest, because until then
/// nothing else stops the collector from deleting its chunks.
pub struct Ingest {
    pub(super) chunks: Arc<Chunks>,
    packs_directory: PathBuf,
    pub(super) pins: Arc<PinSet>,
    /// The objects that this ingest is writing, which the index does not list yet.
    claimed: Mutex<BTreeSet<Digest>>,
    pack: Mutex<Option<PackWriter>>,
    written: AtomicU64,
}

#[derive(Default)]
struct Worker {
    codec: Codec,
    buffer: Vec<u8>,
}

impl Chunks {
    pub fn ingest(self: &Arc<Self>) -> Result<Ingest> {
        let mut index = self.index.lock();
        // A snapshot must not be built on chunks whose pack has gone.
        index.reconcile()?;
        Ok(Ingest {
            chunks: self.clone(),
            packs_directory: index.packs_directory.clone(),
            pins: self.new_pin_set(),
            claimed: Mutex::default(),
            pack: Mutex::default(),
            written: AtomicU64::new(0),
        })
    }
}

impl Ingest {
    /// Keeps an earlier snapshot's index readable, though not its chunks, after the catalog has let go of it.
    pub fn keep_index(&self, digest: &Digest, manifest: &Manifest) {
        self.pins.lock().extend(manifest.blocks().chain([digest]).map(key));
    }

    /// Stores one file. A `base` must belong to a snapshot that stays in the catalog until this one is there too.
    pub fn put(&self, path: &Path, source: &Source) -> Result<Tree> {
        let file = files::open(path)?;
        let length = file.metadata()?.len();
        let (mut tree, ranges) = match source {
            Source::Whole => (Tree { length, ..Tree::default() }, &sparse::data_ranges(&file)?),
            Source::Changes { base, ranges } => (base.clone(), ranges),
        };
        if tree.length != length {
            return Err(Error::damaged(format!(
                "{} has {length} bytes, not {}",
                path.display(),
                tree.length
            )));
        }
        let touched: BTreeSet<u64> = ranges
            .iter()
            .flat_map(|range| range.start / BLOCK_BYTES..range.end.div_ceil(BLOCK_BYTES))
            .collect();
        let blocks = in_parallel(&Vec::from_iter(touched), |worker: &mut Worker, &number| {
            let block = self.chunks.block(&mut worker.codec, tree.blocks.get(&number))?;
            Ok((number, self.put_block(worker, &file, block_range(number, length), ranges, block)?))
        });
        for (number, digest) in blocks.with_context(|| format!("cannot store {}", path.display()))? {
            match digest {
                Some(digest) => tree.blocks.insert(number, digest),
                None => tree.blocks.remove(&number),
            };
        }
        Ok(tree)
    }

    /// Stores whole chunks, and returns their digests for `assemble`.
    pub fn put_chunks(&self, bytes: &[u8]) -> Result<Vec<Digest>> {
        let objects =
            Vec::from_iter(bytes.chunks(CHUNK_BYTES as usize).map(|chunk| (Digest::of(chunk), chunk)));
        let digests = objects.iter().map(|(digest, _)| *digest).collect();
        self.put_objects(&mut Codec::default(), objects)?;
        Ok(digests)
    }

    /// Makes a file of whole chunks. Each must come from `put_chunks`, or belong to a snapshot that stays in
    /// the catalog until this one is there too.
    pub fn assemble(&self, chunks: &[Digest]) -> Result<Tree> {
        let mut tree = Tree { length: chunks.len() as u64 * CHUNK_BYTES, ..Tree::default() };
        let mut codec = Codec::default();
        for (number, chunks) in chunks.chunks(CHUNKS_PER_BLOCK).enumerate() {
            let mut block = Block(chunks.iter().copied().map(Some).collect());
            block.0.resize(CHUNKS_PER_BLOCK, None);
            let encoded = block.encode();
            let digest = Digest::of(&encoded);
            self.put_objects(&mut codec, vec![(digest, &encoded)])?;
            tree.blocks.insert(number as u64, digest);
        }
        Ok(tree)
    }

    /// Lays the changed ranges of one stretch over its old `block`, and stores the result.
    fn put_block(
        &self,
        Worker { codec, buffer }: &mut Worker,
        file: &File,
        stretch: Range<u64>,
        changed: &[Range<u64>],
        mut block: Block,
    ) -> Result<Option<Digest>> {
        buffer.resize(BLOCK_BYTES as usize, 0);
        let local =
            |range: &Range<u64>| (range.start - stretch.start) as usize..(range.end - stretch.start) as usize;
        let mut touched = Vec::new();
        for (slot, chunk) in sparse::pieces(stretch.clone(), CHUNK_BYTES).enumerate() {
            let covered: u64 =
                sparse::clip(changed, chunk.clone()).map(|range| range.end - range.start).sum();
            if covered == 0 {
                continue;
            }
            if covered < chunk.end - chunk.start {
                self.chunks.read_chunk(codec, block.0[slot].as_ref(), &mut buffer[local(&chunk)])?;
            }
            touched.push((slot, local(&chunk)));
        }
        for range in sparse::clip(changed, stretch.clone()) {
            file.read_exact_at(&mut buffer[local(&range)], range.start)?;
        }
        let mut objects = Vec::new();
        for (slot, chunk) in touched {
            let content = &buffer[chunk];
            block.0[slot] = (!sparse::is_zero(content)).then(|| Digest::of(content));
            objects.extend(block.0[slot].map(|digest| (digest, content)));
        }
        if block.chunks().next().is_none() {
            return Ok(None);
        }
        let encoded = block.encode();
        let digest = Digest::of(&encoded);
        objects.push((digest, &encoded));
        self.put_objects(codec, objects)?;
        Ok(Some(digest))
    }

    pub(super) fn put_objects(&self, codec: &mut Codec, objects: Vec<(Digest, &[u8])>) -> Result<()> {
        let digests: Vec<Digest> = objects.iter().map(|(digest, _)| *digest).collect();
        let missing: Vec<(Digest, &[u8])> = {
            // Pinned under the index's lock, so the collector sees the pin or has already swept the object.
            let index = self.chunks.index.lock();
            self.pins.lock().extend(digests.iter().map(key));
            let mut claimed = self.claimed.lock();
            let known =
                index.find(&digests)?.into_iter().map(|found| found.is_some_and(|object| !object.damaged));
            objects
                .into_iter()
                .zip(known)
                .filter(|((digest, _), known)| !known && claimed.insert(*digest))
                .map(|(object, _)| object)
                .collect()
        };
        let encode = |(digest, content): (Digest, &[u8])| Ok((digest, codec.encode(&digest, content)?));
        let records = missing.into_iter().map(encode).collect::<Result<Vec<(Digest, Vec<u8>)>>>()?;

        let mut pack = self.pack.lock();
        for (digest, record) in records {
            let writer = match &mut *pack {
                Some(writer) => writer,
                empty => empty.insert(PackWriter::new(&self.packs_directory)?),
            };
            writer.append(digest, &record)?;
        }
        let full = pack.take_if(|writer| writer.bytes >= pack::FULL_BYTES);
        drop(pack);
        full.map_or(Ok(()), |writer| self.close(writer))
    }

    fn close(&self, mut writer: PackWriter) -> Result<()> {
        failpoint("pack.written")?;
        writer.sync()?;
        failpoint("pack.synced")?;
        self.written.fetch_add(writer.bytes, Ordering::Relaxed);
        let digests: Vec<Digest> = writer.records.iter().map(|(digest, _)| *digest).collect();
        let mut index = self.chunks.index.lock();
        index.add(writer, Replace::Damaged)?;
        let mut claimed = self.claimed.lock();
        for digest in &digests {
            claimed.remove(digest);
        }
        Ok(())
    }

    /// Stores the manifest. When this returns, all that it leads to is durable.
    pub fn finish(&self, manifest: &Manifest) -> Result<Digest> {
        let encoded = manifest.encode()?;
        let digest = Digest::of(&encoded);
        self.put_objects(&mut Codec::default(), vec![(digest, &encoded)])?;
        self.flush().map(|()| digest)
    }

    /// Makes all that was put so far durable.
    pub fn flush(&self) -> Result<()> {
        let last = self.pack.lock().take();
        last.map_or(Ok(()), |writer| self.close(writer))?;
        // Also when nothing was written: another ingest may have named a pack that this one relies on.
        files::sync(&self.packs_directory)
    }

    pub fn written_bytes(&self) -> u64 {
        self.written.load(Ordering::Relaxed)
    }
}
