//! Who pays for what: each object's size, divided equally among its uses.

use std::collections::HashMap;

use super::manifest::{Block, CHUNK_BYTES, Manifest};
use super::pack::Codec;
use super::read::unless_damaged;
use super::{Chunks, Key, key};
use crate::host::digest::Digest;
use crate::model::Result;

/// The cost of one snapshot that has a given manifest.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Share {
    /// Over all snapshots these add up to the size of the packs, dead space included.
    pub stored_bytes: f64,
    /// Its size as flat sparse files.
    pub logical_bytes: u64,
}

/// Kept small, because a census holds one for every chunk.
#[derive(Default)]
struct ChunkUse {
    uses: f32,
    bytes: f32,
}

impl Chunks {
    /// `snapshots` counts the snapshots that have each manifest. What is damaged is left out.
    pub fn census(&self, snapshots: &HashMap<Digest, u32>) -> Result<HashMap<Digest, Share>> {
        let mut codec = Codec::default();
        let blocks_of = |manifest: &Digest| -> Result<Vec<Digest>> {
            let manifest = unless_damaged(self.manifest(manifest))?;
            Ok(manifest.iter().flat_map(Manifest::blocks).copied().collect())
        };
        let mut chunks_of = |block: &Digest| -> Result<Vec<Digest>> {
            let block = unless_damaged(self.block(&mut codec, Some(block)))?;
            Ok(block.iter().flat_map(Block::chunks).copied().collect())
        };
        let sizes = |digests: &[Digest]| -> Result<Vec<f64>> {
            let objects = self.index.lock().find(digests)?.into_iter();
            Ok(objects.map(|found| found.map_or(0.0, |object| object.location.length.into())).collect())
        };

        let mut block_uses = HashMap::<Digest, u32>::new();
        for (manifest, count) in snapshots {
            for block in blocks_of(manifest)? {
                *block_uses.entry(block).or_default() += count;
            }
        }
        let mut chunk_uses = HashMap::<Key, ChunkUse>::new();
        for (block, &uses) in &block_uses {
            let chunks = chunks_of(block)?;
            let unseen: Vec<Digest> =
                chunks.iter().filter(|chunk| !chunk_uses.contains_key(&key(chunk))).copied().collect();
            for (chunk, size) in unseen.iter().zip(sizes(&unseen)?) {
                chunk_uses.insert(key(chunk), ChunkUse { uses: 0.0, bytes: size as f32 });
            }
            for chunk in &chunks {
                chunk_uses.entry(key(chunk)).or_default().uses += uses as f32;
            }
        }
        let mut block_shares = HashMap::<Digest, Share>::new();
        for (block, &uses) in &block_uses {
            let chunks = chunks_of(block)?;
            let of_chunks = chunks
                .iter()
                .filter_map(|chunk| chunk_uses.get(&key(chunk)))
                .map(|chunk| f64::from(chunk.bytes / chunk.uses));
            let stored_bytes = of_chunks.sum::<f64>() + sizes(&[*block])?[0] / f64::from(uses);
            block_shares
                .insert(*block, Share { stored_bytes, logical_bytes: chunks.len() as u64 * CHUNK_BYTES });
        }

        let mut shares = HashMap::new();
        let mut live_bytes = 0.0;
        for (manifest, &count) in snapshots {
            let mut share =
                Share { stored_bytes: sizes(&[*manifest])?[0] / f64::from(count), logical_bytes: 0 };
            for of_block in blocks_of(manifest)?.iter().filter_map(|block| block_shares.get(block)) {
                share.stored_bytes += of_block.stored_bytes;
                share.logical_bytes += of_block.logical_bytes;
            }
            live_bytes += share.stored_bytes * f64::from(count);
            shares.insert(*manifest, share);
        }
        let scale = self.stored_bytes()? as f64 / live_bytes.max(1.0);
        shares.values_mut().for_each(|share| share.stored_bytes *= scale);
        Ok(shares)
    }
}
