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
    let (home, cache) = (Path::new(DATA).to_owned(), Default::default());
    let mut settings =
        Settings { home, cache, remote_socket: None, config: Default::default(), config_file: None };
    settings.config.archive.url = Some(directory.display().to_string());
    settings.config.archive.encryption_key_file = Some("key".into());
    Archive::open(Access::read(&settings).unwrap(), "home".into()).await.unwrap()
}

fn assert_holds_the_disk(chunks: &Chunks, manifest: &crate::host::digest::Digest) {
    let tree = chunks.manifest(manifest).unwrap().part(Part::Disk).unwrap().clone();
    assert!(chunks.read_range(&tree, 0..tree.length).unwrap() == disk());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_released_pack_and_archive_read_back_exactly() {
    let (fetching, reading) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (archive, store) =
        (archive(&Path::new(DATA).join("archive")).await, Store::open(fetching.path()).unwrap());
    let entry = archive.entries().await.unwrap().remove(0).unwrap();
    archive.fetch(&store, &entry, fetching.path(), &|_, _| {}).await.unwrap();
    let manifest = entry.head().unwrap().manifest;
    assert_holds_the_disk(&store.chunks(&entry.vm.namespace).unwrap(), &manifest);

    std::fs::create_dir(reading.path().join("packs")).unwrap();
    std::fs::copy(Path::new(DATA).join("pack"), reading.path().join("packs/000000000001.pack")).unwrap();
    assert_holds_the_disk(&Chunks::open(reading.path()).unwrap(), &manifest);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore]
async fn record_once() {
    let scratch = tempfile::tempdir().unwrap();
    let sql = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/data/released/0.1.0/catalog.sql"
    ))
    .unwrap();
    rusqlite::Connection::open(scratch.path().join("catalog.db")).unwrap().execute_batch(&sql).unwrap();
    let store = Store::open(scratch.path()).unwrap();
    let mut vm = store.catalog.vms().unwrap().remove(0);
    let mut head =
        store.catalog.snapshots().unwrap().into_iter().find(|it| Some(&it.id) == vm.head.as_ref()).unwrap();
    std::fs::write(scratch.path().join("disk"), disk()).unwrap();
    std::fs::write(scratch.path().join("base"), "an image").unwrap();
    vm.hardware.base_image = crate::host::digest::Digest::of(b"an image");
    head.origin.hardware = vm.hardware.clone();
    store.artifacts.keep(Artifact::BaseImage(vm.hardware.base_image), &scratch.path().join("base")).unwrap();
    let ingest = store.chunks(&vm.namespace).unwrap().ingest().unwrap();
    head.manifest = ingest
        .finish(&Manifest::new([(
            Part::Disk,
            ingest.put(&scratch.path().join("disk"), &Source::Whole).unwrap(),
        )]))
        .unwrap();
    head.depth = crate::model::Depth::Disk;
    std::fs::create_dir_all(Path::new(DATA).join("archive")).unwrap();
    std::fs::write(Path::new(DATA).join("key"), "the key of a fixture, which guards nothing\n").unwrap();
    std::fs::copy(
        &files::entries(&scratch.path().join("store/default/packs"))[0].1,
        Path::new(DATA).join("pack"),
    )
    .unwrap();
    let archive = archive(&Path::new(DATA).join("archive")).await;
    let snapshots = vec![head];
    let contents = archive
        .upload(
            &store,
            super::archive::Upload { vm: &vm, snapshots: &snapshots, former: None, trusts_nothing: true },
            &|_, _| {},
        )
        .await
        .unwrap();
    let entry = super::archive::Entry {
        term: 1,
        home: "home".into(),
        host: "build-7".into(),
        is_at_rest: true,
        clock: (vm.since, crate::host::now()),
        vm,
        snapshots,
        image: None,
        contents,
    };
    archive.write(&entry).await.unwrap();
}
