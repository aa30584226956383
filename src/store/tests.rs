//! The chunk store and the warm tier together, against a model of what each snapshot holds.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::host::digest::Digest;
use crate::host::sparse::{self, PAGE};
use crate::model::ErrorKind;

/// Two index blocks, the second cut short in mid-chunk.
const PAGES: u64 = 1024 + 18;

/// Which pattern each page holds. Zero is a page of zeros.
type Content = BTreeMap<u64, u8>;

fn page(pattern: u8) -> Vec<u8> {
    let mut page = vec![0; PAGE as usize];
    if pattern != 0 {
        blake3::Hasher::new().update(&[pattern]).finalize_xof().fill(&mut page);
    }
    page
}

fn flat(content: &Content) -> Vec<u8> {
    let mut bytes = vec![0; (PAGES * PAGE) as usize];
    for (number, pattern) in content {
        bytes[(number * PAGE) as usize..][..PAGE as usize].copy_from_slice(&page(*pattern));
    }
    bytes
}

struct Bench {
    home: tempfile::TempDir,
    store: Store,
}

impl Bench {
    fn new() -> Self {
        // Hundreds of syncs are quick on a tmpfs, and nothing here depends on the filesystem.
        let home = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        Self { store: Store::open(home.path()).unwrap(), home }
    }

    fn chunks(&self) -> Arc<Chunks> {
        self.store.chunks(&Name::default()).unwrap()
    }

    fn packs(&self) -> Vec<PathBuf> {
        files::entries(&self.home.path().join("store/default/packs"))
            .into_iter()
            .map(|(_, path)| path)
            .collect()
    }

    fn pack_bytes(&self) -> u64 {
        self.packs().iter().map(|pack| pack.metadata().unwrap().len()).sum()
    }

    fn begin(&self, base: Option<Digest>, writes: &Content) -> (Ingest, Digest) {
        let file = tempfile::NamedTempFile::new_in(self.home.path()).unwrap();
        file.as_file().set_len(PAGES * PAGE).unwrap();
        let mut ranges = sparse::Ranges::new();
        for (number, pattern) in writes {
            file.as_file().write_all_at(&page(*pattern), number * PAGE).unwrap();
            sparse::push_range(&mut ranges, number * PAGE..(number + 1) * PAGE);
        }
        let ingest = self.chunks().ingest().unwrap();
        let source = base.map_or(Source::Whole, |base| {
            let base = self.chunks().manifest(&base).unwrap().part(Part::Memory).unwrap().clone();
            Source::Changes { base, ranges }
        });
        let tree = ingest.put(file.path(), &source).unwrap();
        let digest = ingest.finish(&Manifest::new([(Part::Memory, tree)])).unwrap();
        (ingest, digest)
    }

    fn snapshot(&self, base: Option<Digest>, writes: &Content) -> Digest {
        self.begin(base, writes).1
    }

    fn read_cold(&self, manifest: Digest) -> Result<Vec<u8>> {
        let file = tempfile::NamedTempFile::new_in(self.home.path()).unwrap();
        let manifest = self.chunks().manifest(&manifest)?;
        self.chunks().write_file(file.as_file(), &Tree::default(), manifest.part(Part::Memory)?)?;
        Ok(std::fs::read(file.path()).unwrap())
    }

    fn warm(&self, manifest: Digest) -> Lease {
        let lease = self.store.warm.lease(manifest).unwrap();
        assert_eq!(lease.ensure(&self.chunks(), &[Part::Memory]), Ok(vec![]));
        lease
    }

    fn reopen(self) -> Self {
        let Self { home, store } = self;
        drop(store);
        Self { store: Store::open(home.path()).unwrap(), home }
    }
}

#[derive(Debug, Clone)]
enum Step {
    Fresh(Content),
    Snapshot(Index, Content),
    /// A snapshot that replaces its base and takes over its warm file.
    Hibernate(Index, Content),
    Fork(Index),
    Delete(Index),
    Map(Index),
    Unmap,
    Evict(u64),
    Collect(bool),
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    let writes = || prop::collection::btree_map(prop_oneof![0..12u64, 1016..PAGES], 0..6u8, 0..10);
    prop_oneof![
        1 => writes().prop_map(Step::Fresh),
        3 => (any::<Index>(), writes()).prop_map(|(of, writes)| Step::Snapshot(of, writes)),
        3 => (any::<Index>(), writes()).prop_map(|(of, writes)| Step::Hibernate(of, writes)),
        2 => any::<Index>().prop_map(Step::Fork),
        3 => any::<Index>().prop_map(Step::Delete),
        2 => any::<Index>().prop_map(Step::Map),
        1 => Just(Step::Unmap),
        1 => (0..200_000u64).prop_map(Step::Evict),
        3 => any::<bool>().prop_map(Step::Collect),
        1 => Just(Step::Restart),
    ]
}

proptest! {
    #![proptest_config(crate::model::seeded(48))]

    #[test]
    fn every_live_snapshot_reads_back_exactly_and_deleting_all_leaves_nothing(
        steps in prop::collection::vec(step(), 1..40),
    ) {
        let mut bench = Bench::new();
        let mut live = vec![(bench.snapshot(None, &[(0, 1)].into()), Content::from([(0, 1)]))];
        let mut mapped: Vec<(Lease, Content)> = Vec::new();
        for step in steps {
            let roots: Vec<Digest> = live.iter().map(|(manifest, _)| *manifest).collect();
            match step {
                Step::Fresh(writes) => live.push((bench.snapshot(None, &writes), writes)),
                Step::Snapshot(of, ref writes) | Step::Hibernate(of, ref writes) => {
                    let (base, mut content) = of.get(&live).clone();
                    content.extend(writes);
                    let manifest = bench.snapshot(Some(base), writes);
                    if matches!(step, Step::Hibernate(..)) {
                        bench.store.warm.patch(&bench.warm(base), &bench.chunks(), manifest).unwrap();
                        live.remove(of.index(live.len()));
                    }
                    live.push((manifest, content));
                }
                Step::Fork(of) => live.push(of.get(&live).clone()),
                Step::Delete(of) if live.len() > 1 => drop(live.remove(of.index(live.len()))),
                Step::Delete(_) => {}
                Step::Map(of) => mapped.push((bench.warm(of.get(&live).0), of.get(&live).1.clone())),
                Step::Unmap => drop(mapped.pop()),
                Step::Evict(budget) => {
                    let left = bench.store.warm.trim(budget, |manifest| roots.contains(manifest));
                    prop_assert!(left <= budget || !mapped.is_empty());
                }
                Step::Collect(false) => drop(bench.chunks().collect(|| roots, Reclaim::Worthwhile).unwrap()),
                Step::Collect(true) => {
                    let before = bench.pack_bytes();
                    let foretold = bench.chunks().collect(|| roots.clone(), Reclaim::DryRun).unwrap();
                    prop_assert_eq!(bench.pack_bytes(), before);
                    let freed = bench.chunks().collect(|| roots, Reclaim::Everything).unwrap();
                    prop_assert_eq!((foretold, freed), (freed, before - bench.pack_bytes()));
                }
                Step::Restart => {
                    mapped.clear();
                    bench = bench.reopen();
                }
            }
        }
        for (lease, content) in mapped.drain(..) {
            prop_assert!(std::fs::read(lease.path(Part::Memory)).unwrap() == flat(&content), "a mapped file changed");
        }
        let mut counts = HashMap::new();
        for (manifest, content) in &live {
            *counts.entry(*manifest).or_insert(0) += 1;
            prop_assert!(bench.read_cold(*manifest).unwrap() == flat(content));
            prop_assert!(std::fs::read(bench.warm(*manifest).path(Part::Memory)).unwrap() == flat(content));
        }
        let shares = bench.chunks().census(&counts).unwrap();
        let billed: f64 = live.iter().map(|(manifest, _)| shares[manifest].stored_bytes).sum();
        prop_assert!((billed - bench.pack_bytes() as f64).abs() < 1.0);

        bench.chunks().collect(Vec::new, Reclaim::Worthwhile).unwrap();
        bench.store.warm.trim(u64::MAX, |_| false);
        prop_assert_eq!((bench.packs(), files::entries(&bench.home.path().join("warm"))), (vec![], vec![]));
    }
}

fn distinct_pages(patterns: std::ops::Range<u8>) -> Content {
    patterns.map(|pattern| (u64::from(pattern), pattern)).collect()
}

#[test]
fn zeros_and_known_chunks_cost_nothing() {
    let bench = Bench::new();
    bench.snapshot(None, &distinct_pages(1..200));
    let mut again = distinct_pages(1..200);
    again.extend((300..900).map(|number| (number, 0)));
    assert_eq!(bench.begin(None, &again).0.written_bytes(), 0);
}

#[test]
fn shared_chunks_are_billed_in_equal_parts() {
    let bench = Bench::new();
    let parent = bench.snapshot(None, &distinct_pages(1..200));
    let child = bench.snapshot(Some(parent), &[(500, 250)].into());
    let shares = bench.chunks().census(&[(parent, 3), (child, 1)].into()).unwrap();
    let quarter = 199.0 * PAGE as f64 / 4.0;
    assert!((shares[&parent].stored_bytes - quarter).abs() < 4000.0, "{shares:?}");
    assert!((shares[&child].stored_bytes - quarter - PAGE as f64).abs() < 4000.0, "{shares:?}");
}

#[test]
fn the_collector_spares_what_a_snapshot_in_the_making_found_in_the_store() {
    let bench = Bench::new();
    let content = distinct_pages(1..20);
    bench.snapshot(None, &content);
    let mut manifest = None;
    // The ingest starts and ends after the collector has looked at an empty catalog.
    let roots = || {
        manifest = Some(bench.snapshot(None, &content));
        Vec::new()
    };
    bench.chunks().collect(roots, Reclaim::Everything).unwrap();
    assert!(bench.read_cold(manifest.unwrap()).unwrap() == flat(&content));
}

#[test]
fn snapshots_and_reads_go_on_while_the_collector_compacts() {
    let bench = Bench::new();
    let catalog = Mutex::new(HashMap::new());
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let writers = [0u8, 1].map(|writer| {
            let bench = &bench;
            let catalog = &catalog;
            scope.spawn(move || {
                let mut head = None;
                let mut content = Content::new();
                for round in 0..40u8 {
                    let writes = Content::from([(u64::from(round % 9) * 3, round % 5), (1030, round % 3)]);
                    content.extend(&writes);
                    let (ingest, manifest) = bench.begin(head, &writes);
                    catalog.lock().insert(writer, manifest);
                    drop(ingest);
                    head = Some(manifest);
                    assert!(bench.read_cold(manifest).unwrap() == flat(&content));
                }
            })
        });
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                bench
                    .chunks()
                    .collect(|| catalog.lock().values().copied().collect(), Reclaim::Everything)
                    .unwrap();
            }
        });
        let results = writers.map(|writer| writer.join());
        done.store(true, Ordering::Relaxed);
        assert!(results.iter().all(std::result::Result::is_ok));
    });
}

#[test]
fn many_small_packs_are_merged() {
    let bench = Bench::new();
    let roots: Vec<Digest> = (1..30).map(|pattern| bench.snapshot(None, &[(0, pattern)].into())).collect();
    bench.chunks().collect(|| roots, Reclaim::Worthwhile).unwrap();
    assert_eq!(bench.packs().len(), 1);
}

#[test]
fn a_lost_index_is_rebuilt_from_the_packs() {
    let mut bench = Bench::new();
    let manifest = bench.snapshot(None, &distinct_pages(1..20));
    bench = bench.reopen();
    std::fs::write(bench.home.path().join("store/default/index.db"), page(1)).unwrap();
    assert!(bench.read_cold(manifest).unwrap() == flat(&distinct_pages(1..20)));
}

#[test]
fn a_damaged_chunk_is_named_never_built_on_and_healed_by_the_next_copy() {
    let bench = Bench::new();
    let content = distinct_pages(1..20);
    let manifest = bench.snapshot(None, &content);
    let pack = bench.packs().remove(0);
    std::fs::OpenOptions::new().write(true).open(&pack).unwrap().write_all_at(b"rot", 2000).unwrap();

    let error = bench.read_cold(manifest).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Damaged);
    assert!(error.message.contains(pack.to_str().unwrap()), "{error}");
    assert_eq!(bench.chunks().verify(&manifest, &mut HashSet::new()).1.len(), 1);
    assert_eq!(bench.chunks().sound_manifest(&manifest), Ok(None));

    bench.snapshot(None, &content);
    assert!(bench.read_cold(manifest).unwrap() == flat(&content));
}

#[test]
fn a_pack_that_went_missing_works_again_when_it_is_put_back() {
    let bench = Bench::new();
    let manifest = bench.snapshot(None, &distinct_pages(1..20));
    let pack = bench.packs().remove(0);
    let aside = bench.home.path().join("aside");
    std::fs::rename(&pack, &aside).unwrap();
    assert!(bench.read_cold(manifest).is_err());
    assert!(bench.chunks().collect(|| vec![manifest], Reclaim::Everything).is_err());
    std::fs::rename(&aside, &pack).unwrap();
    assert!(bench.read_cold(manifest).unwrap() == flat(&distinct_pages(1..20)));
}

#[test]
fn packs_that_cannot_be_looked_at_give_an_error_and_none_is_flagged() {
    let bench = Bench::new();
    let manifest = bench.snapshot(None, &distinct_pages(1..20));
    let pack = bench.packs().remove(0);
    let aside = bench.home.path().join("aside");
    // Permissions do not stop root, so a link to itself stands in for any failure to open.
    for path in [pack.parent().unwrap(), &pack] {
        std::fs::rename(path, &aside).unwrap();
        files::link(path, path).unwrap();
        let chunks = bench.chunks();
        for error in [
            bench.read_cold(manifest).err(),
            chunks.ingest().err(),
            chunks.sound_manifest(&manifest).err(),
            chunks.census(&[(manifest, 1)].into()).err(),
            chunks.collect(Vec::new, Reclaim::Everything).err(),
        ] {
            assert_eq!(error.map(|error| error.kind), Some(ErrorKind::Failed));
        }
        std::fs::remove_file(path).unwrap();
        std::fs::rename(&aside, path).unwrap();
        // A flagged chunk would be written again.
        assert_eq!(bench.begin(None, &distinct_pages(1..20)).0.written_bytes(), 0);
    }
}

#[test]
fn eviction_takes_the_least_recently_used_and_never_a_mapped_file() {
    let bench = Bench::new();
    let [mapped, old, recent] = [1, 2, 3].map(|pattern| bench.snapshot(None, &[(0, pattern)].into()));
    let lease = bench.warm(mapped);
    for manifest in [recent, old, recent] {
        std::thread::sleep(std::time::Duration::from_millis(2));
        bench.warm(manifest);
    }
    let each = files::allocated_bytes(&lease.path(Part::Memory));
    let kept = || [mapped, old, recent].map(|manifest| bench.store.warm.has(&manifest));
    bench.store.warm.trim(2 * each, |_| true);
    assert_eq!(kept(), [true, false, true]);
    bench.store.warm.trim(0, |_| true);
    assert_eq!(kept(), [true, false, false]);
}

#[test]
fn a_warm_copy_that_is_expected_to_wake_outlasts_a_more_recent_one() {
    let bench = Bench::new();
    let [expected, recent] = [1, 2].map(|pattern| bench.snapshot(None, &[(0, pattern)].into()));
    let each = files::allocated_bytes(&bench.warm(expected).path(Part::Memory));
    std::thread::sleep(std::time::Duration::from_millis(2));
    bench.warm(recent);
    bench.store.warm.set_expected(&expected, true);
    bench.store.warm.trim(each, |_| true);
    assert_eq!([expected, recent].map(|manifest| bench.store.warm.has(&manifest)), [true, false]);
}

#[test]
fn a_home_that_lost_its_catalog_is_not_taken_for_empty() {
    let Bench { home, store } = Bench::new();
    store.chunks(&Name::default()).unwrap();
    drop(store);
    std::fs::remove_file(home.path().join("catalog.db")).unwrap();
    assert_eq!(Store::open(home.path()).err().unwrap().kind, ErrorKind::Damaged);
}

#[test]
fn a_catalog_from_a_later_release_is_left_alone() {
    let Bench { home, store } = Bench::new();
    drop(store);
    rusqlite::Connection::open(home.path().join("catalog.db"))
        .unwrap()
        .pragma_update(None, "user_version", 99)
        .unwrap();
    assert_eq!(Store::open(home.path()).err().unwrap().hint.as_deref(), Some("upgrade Torpor"));
}
