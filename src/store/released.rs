//! A pack and an archive of format 1, which every later Torpor must still read.

use std::path::Path;

use super::archive::{Access, Archive};
use super::*;
use crate::host::settings::Settings;

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format-1");

/// Two stretches with data, holes between them, and a last chunk that is short.
fn disk() -> Vec<u8> {
    let mut bytes = vec![0; 2 * BLOCK_BYTES as usize + 100];
    bytes[..40_000].iter_mut().zip((0..=250).cycle()).for_each(|(byte, value)| *byte = value);
    bytes[2 * BLOCK_BYTES as usize..].fill(7);
    bytes
}

async fn archive(directory: &Path) -> Archive {
    let home = Path::new(DATA).to_owned();
    let cache = Default::default();
    let mut settings = Settings::for_test(home, cache);
    settings.config.archive.url = Some(directory.display().to_string());
    settings.config.archive.encryption_key_file = Some("key".into());
    Archive::open(Access::read(&settings).unwrap(), "home".into(), true).await.unwrap()
}

fn assert_holds_the_disk(chunks: &Chunks, manifest: &crate::host::digest::Digest) {
    let tree = chunks.manifest(manifest).unwrap().part(Part::Disk).unwrap().clone();
    assert!(chunks.read_range(&tree, 0..tree.length).unwrap() == disk());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_released_pack_and_archive_read_back_exactly() {
    let fetching = tempfile::tempdir().unwrap();
    let reading = tempfile::tempdir().unwrap();
    let archive = archive(&Path::new(DATA).join("archive")).await;
    let store = Store::open(fetching.path()).unwrap();
    let entry = archive.entries().await.unwrap().remove(0).unwrap();
    archive.fetch(&store, &entry, fetching.path(), &|_, _| {}).await.unwrap();
    let manifest = entry.head().unwrap().manifest;
    assert_holds_the_disk(&store.chunks(&entry.vm.namespace).unwrap(), &manifest);

    std::fs::create_dir(reading.path().join("packs")).unwrap();
    std::fs::copy(Path::new(DATA).join("pack"), reading.path().join("packs/000000000001.pack")).unwrap();
    assert_holds_the_disk(&Chunks::open(reading.path(), Arc::new(Reserve::none())).unwrap(), &manifest);
}
