//! Makes flat files from the chunks, and compares them with the chunks.

use std::collections::BTreeSet;
use std::fs::File;
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::manifest::{BLOCK_BYTES, CHUNK_BYTES, Part, Tree, block_range};
use super::pack::Codec;
use super::read::check_fit;
use super::{Chunks, in_parallel};
use crate::host::digest::Digest;
use crate::host::sparse::{self, Ranges};
use crate::model::{Context, Result};

/// The size of one write. It is small enough to stay in the processor's cache from its unpacking until it is copied.
const PIECE_BYTES: u64 = 256 << 10;

impl Chunks {
    /// Turns a file that holds `from` into one that holds `to`, writing only the chunks that differ.
    pub fn write_file(&self, file: &File, from: &Tree, to: &Tree) -> Result<()> {
        file.set_len(to.length).context("cannot size the file")?;
        let numbers: BTreeSet<u64> = from.blocks.keys().chain(to.blocks.keys()).copied().collect();
        let differing: Vec<u64> =
            numbers.into_iter().filter(|number| from.blocks.get(number) != to.blocks.get(number)).collect();
        in_parallel(&differing, |(codec, buffer): &mut (Codec, Vec<u8>), number| {
            let old = self.block(codec, from.blocks.get(number))?;
            let new = self.block(codec, to.blocks.get(number))?;
            let mut digests = Vec::new();
            let mut data = Ranges::new();
            let mut holes = Ranges::new();
            for (chunk, (old, new)) in
                sparse::pieces(block_range(*number, to.length), CHUNK_BYTES).zip(old.0.iter().zip(new.0))
            {
                match new {
                    _ if *old == new => {}
                    None => sparse::push_range(&mut holes, chunk),
                    Some(digest) => {
                        digests.push(digest);
                        sparse::push_range(&mut data, chunk);
                    }
                }
            }
            let places: Vec<(Range<u64>, Range<u64>)> = data
                .into_iter()
                .flat_map(|run| sparse::pieces(run, PIECE_BYTES))
                .flat_map(|piece| {
                    sparse::pieces(piece.clone(), CHUNK_BYTES).map(move |chunk| (chunk, piece.clone()))
                })
                .collect();
            self.read_onto(codec, &digests, buffer, |at, buffer| {
                let ((chunk, piece), buffer) = (&places[at], buffer?);
                check_fit(buffer.len(), (chunk.end - piece.start) as usize)?;
                if chunk.end < piece.end {
                    return Ok(());
                }
                if from.blocks.is_empty() {
                    supply_pages(file, piece);
                }
                file.write_all_at(buffer, piece.start).map(|()| buffer.clear()).context("cannot write")
            })?;
            holes.into_iter().try_for_each(|hole| sparse::zero(file, hole)).context("cannot write")
        })?;
        Ok(())
    }

    /// Turns a copy of the memory of `old` into `to`. If `old` has been collected, the file itself says what differs.
    pub fn update_memory(&self, file: &File, old: &Digest, to: &Tree) -> Result<()> {
        if self.manifest(old).and_then(|old| self.write_file(file, old.part(Part::Memory)?, to)).is_ok() {
            return Ok(());
        }
        file.set_len(to.length).context("cannot size the file")?;
        let mut reader = self.reader(to);
        for chunk in
            self.differences(file, to)?.into_iter().flat_map(|range| sparse::pieces(range, CHUNK_BYTES))
        {
            sparse::zero(file, chunk.clone()).context("cannot write")?;
            reader.read(&[chunk.start / CHUNK_BYTES], |_, content| {
                file.write_all_at(content, chunk.start).context("cannot write")
            })?;
        }
        Ok(())
    }

    /// The chunks in which a file of the tree's length differs from it.
    pub fn differences(&self, file: &File, tree: &Tree) -> Result<Ranges> {
        let data = sparse::data_ranges(file)?;
        let with_data =
            data.iter().flat_map(|range| range.start / BLOCK_BYTES..range.end.div_ceil(BLOCK_BYTES));
        let numbers: BTreeSet<u64> = with_data.chain(tree.blocks.keys().copied()).collect();
        let found = in_parallel(&Vec::from_iter(numbers), |codec: &mut Codec, number| {
            let block = self.block(codec, tree.blocks.get(number))?;
            let mut buffer = vec![0; CHUNK_BYTES as usize];
            let mut differing = Vec::new();
            for (chunk, expected) in
                sparse::pieces(block_range(*number, tree.length), CHUNK_BYTES).zip(block.0)
            {
                let mut actual = None;
                if sparse::clip(&data, chunk.clone()).next().is_some() {
                    let content = &mut buffer[..(chunk.end - chunk.start) as usize];
                    file.read_exact_at(content, chunk.start)?;
                    actual = (!sparse::is_zero(content)).then(|| Digest::of(content));
                }
                if actual != expected {
                    differing.push(chunk);
                }
            }
            Ok(differing)
        })?;
        let mut chunks: Vec<Range<u64>> = found.into_iter().flatten().collect();
        chunks.sort_by_key(|chunk| chunk.start);
        let mut ranges = Ranges::new();
        chunks.into_iter().for_each(|chunk| sparse::push_range(&mut ranges, chunk));
        Ok(ranges)
    }
}

/// A write gets its pages under the file's lock, one thread at a time. Reading a hole gets them outside it.
fn supply_pages(file: &File, hole: &Range<u64>) {
    let length = NonZero::new(hole.end - hole.start);
    let _ = rustix::fs::fadvise(file, hole.start, length, rustix::fs::Advice::WillNeed);
}
