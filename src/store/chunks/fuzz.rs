//! The stored formats against damage of every kind.

use std::fs::File;

use proptest::prelude::*;

use super::manifest::{BLOCK_BYTES, Manifest, Part, Tree, block_range};
use super::pack::{self, Codec, PackWriter};
use crate::host::digest::Digest;
use crate::model::mutation::{edits, mutate};

proptest! {
    #![proptest_config(crate::model::seeded(2000))]

    #[test]
    fn a_mutated_manifest_is_refused_or_names_only_stretches_inside_its_files(edits in edits()) {
        let blocks = [0, 2].map(|number| (number, Digest::of(b"block"))).into();
        let parts = [(Part::Memory, Tree { length: 2 * BLOCK_BYTES + 1, blocks }), (Part::Disk, Tree::default())];
        if let Ok(manifest) = Manifest::decode(&mutate(&Manifest::new(parts).encode().unwrap(), &edits)) {
            for tree in Part::ALL.iter().filter_map(|&part| manifest.part(part).ok()) {
                prop_assert!(tree.blocks.keys().all(|&block| !block_range(block, tree.length).is_empty()));
            }
            prop_assert_eq!(Manifest::decode(&manifest.encode().unwrap()), Ok(manifest));
        }
    }
}

#[test]
fn a_mutated_pack_yields_true_content_or_an_error() {
    let directory = tempfile::tempdir().unwrap();
    let contents = [vec![7; 16 << 10], b"short".to_vec(), (0..=255).collect()];
    let mut writer = PackWriter::new(directory.path()).unwrap();
    for content in &contents {
        let digest = Digest::of(content);
        writer.append(digest, &Codec::default().encode(&digest, content).unwrap()).unwrap();
    }
    writer.sync().unwrap();
    let id = writer.id;
    let path = pack::path(directory.path(), writer.id);
    writer.publish(directory.path()).unwrap();
    let sound = std::fs::read(&path).unwrap();

    proptest!(crate::model::seeded(1000), |(edits in edits())| {
        // A file that is cut to nothing and written again is flushed, which a new one is not.
        std::fs::remove_file(&path).unwrap();
        std::fs::write(&path, mutate(&sound, &edits)).unwrap();
        let file = File::open(&path).unwrap();
        let mut codec = Codec::default();
        for (digest, location) in pack::scan(&path, id).unwrap_or_default() {
            let content = codec.decode(&digest, &pack::read_record(&file, location).unwrap());
            prop_assert!(content.ok().is_none_or(|content| contents.contains(&content)));
        }
    });
}
