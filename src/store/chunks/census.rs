//! Who pays for what: each object's size, divided equally among its uses.

use std::collections::HashMap;

use super::manifest::CHUNK_BYTES;
use super::pack::Codec;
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

impl Chunks {
    /// `snapshots` counts the snapshots that have each manifest. What cannot be read is left out.
    pub fn census(&self, snapshots: &HashMap<Digest, u32>) -> Result<HashMap<Digest, Share>> {
        let mut codec = Codec::default();
        let blocks_of = |manifest: &Digest| -> Vec<Digest> {
            self.manifest(manifest).map(|it| it.blocks().copied().collect()).unwrap_or_default()
        };
        let mut chunks_of = |block: &Digest| -> Vec<Digest> {
            self.block(&mut codec, Some(block)).map(|it| it.chunks().copied().collect()).unwrap_or_default()
        };
        let sizes = |digests: &[Digest]| -> Result<Vec<f64>> {
            let objects = self.index.lock().find(digests)?;
            Ok(objects.into_iter().map(|it| it.map_or(0.0, |it| it.location.length.into())).collect())
        };

        let mut block_uses = HashMap::<Digest, u32>::new();
        for (manifest, count) in snapshots {
            blocks_of(manifest).into_iter().for_each(|block| *block_uses.entry(block).or_default() += count);
        }
        // For each chunk: its uses, and its size once that is looked up.
        let mut chunk_uses = HashMap::<Key, (f32, f32)>::new();
        for (block, &uses) in &block_uses {
            let chunks = chunks_of(block);
            let unseen: Vec<Digest> =
                chunks.iter().filter(|it| !chunk_uses.contains_key(&key(it))).copied().collect();
            chunk_uses.extend(
                unseen.iter().zip(sizes(&unseen)?).map(|(chunk, size)| (key(chunk), (0.0, size as f32))),
            );
            chunks.iter().for_each(|chunk| chunk_uses.entry(key(chunk)).or_default().0 += uses as f32);
        }
        let mut block_shares = HashMap::<Digest, Share>::new();
        for (block, &uses) in &block_uses {
            let chunks = chunks_of(block);
            let of_chunks = chunks
                .iter()
                .filter_map(|it| chunk_uses.get(&key(it)))
                .map(|(uses, size)| f64::from(size / uses));
            let stored_bytes = of_chunks.sum::<f64>() + sizes(&[*block])?[0] / f64::from(uses);
            block_shares
                .insert(*block, Share { stored_bytes, logical_bytes: chunks.len() as u64 * CHUNK_BYTES });
        }

        let (mut shares, mut live_bytes) = (HashMap::new(), 0.0);
        for (manifest, &count) in snapshots {
            let mut share =
                Share { stored_bytes: sizes(&[*manifest])?[0] / f64::from(count), logical_bytes: 0 };
            for of_block in blocks_of(manifest).iter().filter_map(|block| block_shares.get(block)) {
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
