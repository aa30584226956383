//! Manifests and index blocks: which chunk belongs where. Neither names a parent, so there are no chains.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::host::digest::Digest;
use crate::model::{Error, Result, word_enum};

const FORMAT: u32 = 1;
/// Changed pages are scattered, so larger chunks would make each checkpoint several times larger.
pub const CHUNK_BYTES: u64 = 16 << 10;
pub const CHUNKS_PER_BLOCK: usize = 256;
/// The stretch of a file that one index block covers.
pub const BLOCK_BYTES: u64 = CHUNK_BYTES * CHUNKS_PER_BLOCK as u64;

word_enum! {
    /// The files of a snapshot.
    Part {
        Memory = "memory",
        State = "state",
        Disk = "disk",
        /// A workspace's entries, and their contents.
        Listing = "listing",
        Files = "files",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    parts: BTreeMap<Part, Tree>,
}

/// The chunks of one file, by way of its index blocks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Tree {
    pub length: u64,
    /// Index blocks by their number. A stretch without one is all zeros.
    pub blocks: BTreeMap<u64, Digest>,
}

impl Manifest {
    pub fn new(parts: impl IntoIterator<Item = (Part, Tree)>) -> Self {
        Self { format: FORMAT, parts: parts.into_iter().collect() }
    }

    pub fn part(&self, part: Part) -> Result<&Tree> {
        self.parts.get(&part).ok_or_else(|| Error::conflict(format!("the snapshot holds no {part}")))
    }

    pub fn parts(&self) -> Vec<Part> {
        self.parts.keys().copied().collect()
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = &Digest> {
        self.parts.values().flat_map(|tree| tree.blocks.values())
    }

    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(self)?)
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let malformed =
            |why: &dyn std::fmt::Display| Error::damaged(format!("a manifest is malformed: {why}"));
        let manifest = serde_json::from_slice::<Self>(bytes);
        let format = match &manifest {
            Ok(manifest) => manifest.format,
            Err(error) => serde_json::from_slice::<Versioned>(bytes).map_err(|_| malformed(error))?.format,
        };
        if format != FORMAT {
            return Err(Error::conflict(format!("the snapshot has format {format}")).hint("upgrade Torpor"));
        }
        let manifest = manifest.map_err(|error| malformed(&error))?;
        let fits = |tree: &Tree| {
            tree.length <= i64::MAX as u64
                && tree.blocks.keys().all(|&number| number < tree.length.div_ceil(BLOCK_BYTES))
        };
        if !manifest.parts.values().all(fits) {
            return Err(malformed(&"it lists data past the end of a file"));
        }
        Ok(manifest)
    }
}

/// The bytes that a block covers in a file of `length`.
pub fn block_range(block: u64, length: u64) -> Range<u64> {
    block * BLOCK_BYTES..length.min((block + 1) * BLOCK_BYTES)
}

/// The chunks of one stretch of a file. `None` is a chunk of zeros.
#[derive(Debug, Clone, PartialEq)]
pub struct Block(pub Vec<Option<Digest>>);

impl Default for Block {
    fn default() -> Self {
        Self(vec![None; CHUNKS_PER_BLOCK])
    }
}

impl Block {
    pub fn chunks(&self) -> impl Iterator<Item = &Digest> {
        self.0.iter().flatten()
    }

    pub fn encode(&self) -> Vec<u8> {
        self.0
            .iter()
            .map(|chunk| chunk.map_or([0; 32], |digest| digest.0))
            .collect::<Vec<[u8; 32]>>()
            .into_flattened()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match bytes.as_chunks::<32>() {
            (entries, []) if entries.len() == CHUNKS_PER_BLOCK => {
                Ok(Self(entries.iter().map(|entry| (*entry != [0; 32]).then_some(Digest(*entry))).collect()))
            }
            _ => Err(Error::damaged("an index block has the wrong length")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_manifest_from_a_later_release_asks_for_an_upgrade() {
        let error = Manifest::decode(br#"{"format":2,"parts":"other"}"#).unwrap_err();
        assert_eq!(error.hint.as_deref(), Some("upgrade Torpor"));
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn a_manifest_decodes_only_if_its_blocks_lie_inside_the_file(
            length in prop_oneof![0..20 * BLOCK_BYTES, any::<u64>()],
            block in prop_oneof![0..20u64, any::<u64>()],
        ) {
            let tree = Tree { length, blocks: [(block, Digest::of(b"block"))].into() };
            let manifest = Manifest::new([(Part::Disk, tree)]);
            let inside = u128::from(block) * u128::from(BLOCK_BYTES) < u128::from(length) && length <= i64::MAX as u64;
            prop_assert_eq!(Manifest::decode(&manifest.encode().unwrap()).ok(), inside.then_some(manifest));
        }
    }
}
