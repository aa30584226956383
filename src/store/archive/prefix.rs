//! A VM's data in the archive: packs of chunks, a list beside each, and the pieces of its artifacts.
//!
//! Packs are never rewritten. A VM relies on one only while it needs a fair part of it, which bounds
//! both the dead space in the archive and what a fetch brings in vain.
//!
//! An upload never lists what other VMs have stored. It looks for its chunks in the VM's own directory,
//! in the packs that the VM and its parent rely on, and in those that the object `recent` names.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::bucket::Stored;
use super::{AT_ONCE, Archive, Entry};
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::{self, files, sparse};
use crate::model::units::MIB;
use crate::model::{Context, Error, ErrorKind, Result};
use crate::store::chunks::Listed;
use crate::store::{Artifact, Closure, SnapshotRecord, Store, VmRow};

const OBJECT_BYTES: u64 = 8 * MIB;
const TRANSFERS_AT_ONCE: usize = 3;
/// A pack is reused if at least one in this many of its bytes is needed.
const LEAST_SHARE: u64 = 4;
/// Besides a VM's own and its parent's, this many of the latest packs are searched for its chunks.
const RECENT_PACKS: usize = 128;
/// The object that names those latest packs. It is only a hint, so it may be stale or missing.
const RECENT: &str = "recent";
const MOST_CACHED: usize = 400_000;

/// The objects that a VM's entry relies on.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    /// The directory that all the names below are in.
    #[serde(rename = "shelf")]
    pub prefix: String,
    pub manifests: BTreeSet<Digest>,
    /// The packs' names, without the endings `.pack` and `.list`.
    pub packs: BTreeSet<String>,
    pub artifacts: BTreeMap<Digest, Vec<String>>,
    pub bytes: u64,
}

impl Contents {
    /// Whether replacing `former` with these leaves anything for `Archive::collect` to delete.
    pub fn frees_any_of(&self, former: &Self) -> bool {
        let kept: HashSet<String> = self.names().collect();
        self.prefix != former.prefix || former.names().any(|name| !kept.contains(&name))
    }

    fn names(&self) -> impl Iterator<Item = String> {
        let packs = self.packs.iter().flat_map(|pack| pack_objects(pack));
        packs.chain(self.artifacts.values().flatten().cloned())
    }
}

/// What earlier requests found out, so that it is not asked again.
#[derive(Default)]
pub struct Cache {
    lists: HashMap<String, Arc<Vec<Listed>>>,
    listed: usize,
    /// Objects that were read whole, as they were listed then.
    sound: HashMap<String, Stored>,
}

pub struct Upload<'a> {
    pub vm: &'a VmRow,
    pub snapshots: &'a [SnapshotRecord],
    pub former: Option<&'a Contents>,
    /// Also read back what is there already, since the local copy is about to go.
    pub trusts_nothing: bool,
}

/// Is called with the bytes that are done, and their total.
type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// One home's directory for one namespace in the archive.
struct ArchivePrefix<'a> {
    archive: &'a Archive,
    path: String,
}

fn artifacts_of(vm: &VmRow, snapshots: &[SnapshotRecord]) -> HashSet<Artifact> {
    let hardware = snapshots.iter().map(|snapshot| &snapshot.origin.hardware).chain([&vm.hardware]);
    hardware.flat_map(|machine| machine.artifacts()).collect()
}

fn pack_objects(pack: &str) -> [String; 2] {
    [format!("{pack}.pack"), format!("{pack}.list")]
}

/// Whether enough of a pack is wanted for a VM to rely on it.
fn is_worth_reusing(list: &[Listed], wanted: &HashSet<Digest>) -> bool {
    let needed = list.iter().filter(|(digest, _)| wanted.contains(digest));
    needed.map(|(_, size)| u64::from(*size)).sum::<u64>() * LEAST_SHARE >= total(list)
}

fn total(objects: &[Listed]) -> u64 {
    objects.iter().map(|(_, size)| u64::from(*size)).sum()
}

impl Archive {
    /// Puts all that a VM's snapshots need under this home's prefix. Each new object is read back.
    pub async fn upload(
        &self,
        store: &Store,
        upload: Upload<'_>,
        progress: Progress<'_>,
    ) -> Result<Contents> {
        let chunks = store.chunks(&upload.vm.namespace)?;
        let manifests: BTreeSet<Digest> = upload.snapshots.iter().map(|snapshot| snapshot.manifest).collect();
        let for_closure = chunks.clone();
        let roots = manifests.clone();
        let closure = host::blocking(move || for_closure.closure(&roots)).await?;
        let prefix =
            &ArchivePrefix { archive: self, path: format!("homes/{}/{}", self.home, upload.vm.namespace) };
        let mut contents = Contents { prefix: prefix.path.clone(), manifests, ..Contents::default() };
        let recent = prefix.recent_packs().await?;
        let candidates = prefix.candidates(&upload, &recent).await?;
        let mut lacking = prefix.reuse_packs(candidates, &upload, &closure, &mut contents).await?;
        let mut groups = Vec::new();
        while !lacking.is_empty() {
            let mut bytes = 0;
            let has_room = |(_, size): &&Listed| {
                bytes += u64::from(*size);
                bytes - u64::from(*size) < OBJECT_BYTES
            };
            let count = lacking.iter().take_while(has_room).count();
            groups.push(Vec::from_iter(lacking.drain(..count)));
        }

        let artifacts = artifacts_of(upload.vm, upload.snapshots);
        let size_of =
            |artifact: &Artifact| store.artifacts.path(*artifact).metadata().map_or(0, |file| file.len());
        let to_send = groups.iter().map(|group| total(group)).chain(artifacts.iter().map(size_of)).sum();
        let done = AtomicU64::new(0);
        let id = &upload.vm.id;
        let advance = &|bytes: u64| progress(done.fetch_add(bytes, Ordering::Relaxed) + bytes, to_send);
        let send = |group: Vec<Listed>| {
            let chunks = chunks.clone();
            async move {
                let digests: Vec<Digest> = group.iter().map(|(digest, _)| *digest).collect();
                let exported = host::blocking(move || chunks.export(&digests)).await?;
                let pack = format!("{id}/{:016x}", u64::from_le_bytes(host::random()));
                prefix.put(&format!("{pack}.pack"), &exported).await?;
                // A pack without its list is never relied on.
                prefix.put(&format!("{pack}.list"), &encode_list(&group)).await?;
                advance(total(&group));
                Ok::<String, Error>(pack)
            }
        };
        contents.bytes += to_send;
        let sent = stream::iter(groups).map(send).buffer_unordered(TRANSFERS_AT_ONCE);
        let sent: Vec<String> = sent.try_collect().await?;
        if !sent.is_empty() {
            let latest: Vec<&String> = sent.iter().chain(&recent).take(RECENT_PACKS).collect();
            self.bucket.put(&prefix.name(RECENT), &serde_json::to_vec(&latest)?).await?;
        }
        contents.packs.extend(sent);
        failpoint("archive.packed")?;
        for artifact in artifacts {
            let pieces = prefix.put_artifact(store, artifact, &upload, advance).await?;
            contents.artifacts.insert(artifact.digest(), pieces);
        }
        Ok(contents)
    }

    /// Makes all that an entry's snapshots need durable on this host. Keep the result until the catalog names them.
    pub async fn fetch(
        &self,
        store: &Store,
        entry: &Entry,
        scratch: &Path,
        progress: Progress<'_>,
    ) -> Result<Closure> {
        let contents = &entry.contents;
        let chunks = store.chunks(&entry.vm.namespace)?;
        let prefix = &ArchivePrefix { archive: self, path: contents.prefix.clone() };
        let done = AtomicU64::new(0);
        let advance =
            &|bytes: u64| progress(done.fetch_add(bytes, Ordering::Relaxed) + bytes, contents.bytes);
        advance(0);
        let ingest = Arc::new(tokio::task::block_in_place(|| chunks.ingest())?);
        let bring = |pack: String| {
            let ingest = ingest.clone();
            async move {
                let list = prefix.list_of(&pack).await?;
                let digests: Vec<Digest> = list.iter().map(|(digest, _)| *digest).collect();
                if !tokio::task::block_in_place(|| ingest.keeps_all(&digests))? {
                    let exported = prefix.get(&format!("{pack}.pack")).await?;
                    host::blocking(move || ingest.import(&exported)).await?;
                }
                advance(total(&list));
                Ok::<(), Error>(())
            }
        };
        let brought = stream::iter(contents.packs.clone()).map(bring).buffer_unordered(TRANSFERS_AT_ONCE);
        brought.try_collect::<()>().await?;
        for artifact in artifacts_of(&entry.vm, &entry.snapshots) {
            if tokio::task::block_in_place(|| store.artifacts.has(artifact)) {
                continue;
            }
            let mut file = tempfile::tempfile_in(scratch).context("cannot make a scratch file")?;
            for piece in contents.artifacts.get(&artifact.digest()).into_iter().flatten() {
                let bytes = prefix.get(piece).await?;
                tokio::task::block_in_place(|| file.write_all(&bytes)).context("cannot keep its image")?;
                advance(bytes.len() as u64);
            }
            let nameless = format!("/proc/self/fd/{}", file.as_raw_fd());
            tokio::task::block_in_place(|| store.artifacts.keep(artifact, nameless.as_ref()))?;
        }
        let manifests: Vec<Digest> = entry.snapshots.iter().map(|snapshot| snapshot.manifest).collect();
        host::blocking(move || ingest.flush().and_then(|()| chunks.closure(&manifests))).await
    }

    /// The names that an entry lists and the archive lacks.
    pub async fn missing(&self, contents: &Contents) -> Result<Vec<String>> {
        ArchivePrefix { archive: self, path: contents.prefix.clone() }
            .missing(contents.names().collect())
            .await
    }

    /// Deletes what no entry lists from this home's prefixes. No upload may be under way.
    pub async fn collect(&self) -> Result<()> {
        let mut needed = HashSet::new();
        for entry in self.entries().await? {
            // An entry that cannot be read might rely on any object.
            let contents = entry?.contents;
            let names = contents.names().chain([RECENT.into()]);
            needed.extend(names.map(|name| format!("{}/{name}", contents.prefix)));
        }
        let own = format!("homes/{}", self.home);
        let names = self.bucket.list(&own).await?.into_keys().map(|name| format!("{own}/{name}"));
        let garbage: Vec<String> = names.filter(|name| !needed.contains(name)).collect();
        let deleted = stream::iter(garbage).map(|name| async move { self.bucket.delete(&name).await });
        deleted.buffer_unordered(AT_ONCE).try_collect().await
    }
}

impl ArchivePrefix<'_> {
    fn name(&self, object: &str) -> String {
        format!("{}/{object}", self.path)
    }

    async fn get(&self, object: &str) -> Result<Vec<u8>> {
        self.archive.bucket.get(&self.name(object)).await
    }

    async fn put(&self, object: &str, content: &[u8]) -> Result<()> {
        self.archive.bucket.put(&self.name(object), content).await?;
        self.get(object).await.map(drop).context("what was uploaded does not read back")
    }

    /// The full names of those objects that are not there.
    async fn missing(&self, objects: Vec<String>) -> Result<Vec<String>> {
        let look_up = |object: String| async move {
            let name = self.name(&object);
            Ok::<_, Error>(self.archive.bucket.stat(&name).await?.is_none().then_some(name))
        };
        let answers: Vec<Option<String>> =
            stream::iter(objects).map(look_up).buffered(AT_ONCE).try_collect().await?;
        Ok(answers.into_iter().flatten().collect())
    }

    async fn can_rely_on(&self, object: &str, upload: &Upload<'_>) -> Result<bool> {
        let name = self.name(object);
        let Some(stored) = self.archive.bucket.stat(&name).await? else { return Ok(false) };
        if !upload.trusts_nothing || self.archive.cache.lock().sound.get(&name) == Some(&stored) {
            return Ok(true);
        }
        let is_sound = unless_damaged(self.get(object).await)?.is_some();
        let mut cache = self.archive.cache.lock();
        if cache.sound.len() > MOST_CACHED / 10 {
            cache.sound.clear();
        }
        if is_sound {
            cache.sound.insert(name, stored);
        }
        Ok(is_sound)
    }

    async fn list_of(&self, pack: &str) -> Result<Arc<Vec<Listed>>> {
        if let Some(list) = self.archive.cache.lock().lists.get(pack) {
            return Ok(list.clone());
        }
        let list = Arc::new(decode_list(&self.get(&format!("{pack}.list")).await?));
        let mut cache = self.archive.cache.lock();
        if cache.listed > MOST_CACHED {
            cache.lists.clear();
            cache.listed = 0;
        }
        cache.listed += list.len();
        cache.lists.insert(pack.into(), list.clone());
        Ok(list)
    }

    /// The latest packs that any VM has written here, latest first.
    async fn recent_packs(&self) -> Result<Vec<String>> {
        let json = unless_damaged(self.archive.bucket.find(&self.name(RECENT)).await)?.flatten();
        Ok(json.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default())
    }

    /// The packs that may hold a VM's chunks, the likeliest first.
    async fn candidates(&self, upload: &Upload<'_>, recent: &[String]) -> Result<Vec<String>> {
        let packs_here = |contents: &Contents| {
            if contents.prefix == self.path { contents.packs.clone() } else { BTreeSet::new() }
        };
        let mut packs: Vec<String> = upload.former.into_iter().flat_map(packs_here).collect();
        // No entry names the packs of an upload that was cut off.
        let id = &upload.vm.id;
        let mut own = Vec::from_iter(self.archive.bucket.list(&self.name(id.as_str())).await?);
        own.sort_by_key(|(_, stored)| Reverse(stored.written_at));
        packs
            .extend(own.iter().filter_map(|(name, _)| Some(format!("{id}/{}", name.strip_suffix(".list")?))));
        if let Some((parent, _)) = &upload.vm.parent
            && let Some(entry) = unless_damaged(self.archive.entry(parent).await)?.flatten()
        {
            packs.extend(packs_here(&entry.contents));
        }
        packs.extend_from_slice(recent);
        let mut seen = HashSet::new();
        packs.retain(|pack| seen.insert(pack.clone()));
        Ok(packs)
    }

    /// A pack's list, if the pack is there and enough of it is wanted.
    async fn useful_list(&self, pack: &str, wanted: &HashSet<Digest>) -> Result<Option<Arc<Vec<Listed>>>> {
        let cached = self.archive.cache.lock().lists.get(pack).cloned();
        if cached.is_some_and(|list| !is_worth_reusing(&list, wanted))
            || !self.missing(pack_objects(pack).into()).await?.is_empty()
        {
            return Ok(None);
        }
        unless_damaged(self.list_of(pack).await)
    }

    /// Adds the packs that can be reused to `contents`, and returns the objects that are still to be uploaded.
    async fn reuse_packs(
        &self,
        candidates: Vec<String>,
        upload: &Upload<'_>,
        closure: &Closure,
        contents: &mut Contents,
    ) -> Result<Vec<Listed>> {
        let wanted: &HashSet<Digest> = &closure.objects.iter().map(|(digest, _)| *digest).collect();
        let mut lacking = wanted.clone();
        let read = |pack: String| async move { (self.useful_list(&pack, wanted).await, pack) };
        let mut lists = stream::iter(candidates).map(read).buffered(AT_ONCE);
        while !lacking.is_empty()
            && let Some((list, pack)) = lists.next().await
        {
            let Some(list) = list?.filter(|list| is_worth_reusing(list, &lacking)) else { continue };
            let [data, index] = pack_objects(&pack);
            if upload.trusts_nothing
                && !(self.can_rely_on(&data, upload).await? && self.can_rely_on(&index, upload).await?)
            {
                continue;
            }
            for (digest, _) in list.iter() {
                lacking.remove(digest);
            }
            contents.bytes += total(&list);
            contents.packs.insert(pack);
        }
        Ok(closure.objects.iter().copied().filter(|(digest, _)| lacking.contains(digest)).collect())
    }

    /// Uploads what the archive lacks of an artifact, and returns the names of all its pieces.
    async fn put_artifact(
        &self,
        store: &Store,
        artifact: Artifact,
        upload: &Upload<'_>,
        advance: &(dyn Fn(u64) + Sync),
    ) -> Result<Vec<String>> {
        let file = files::open(&store.artifacts.path(artifact))?;
        let length = file.metadata()?.len();
        let former = upload.former.and_then(|former| former.artifacts.get(&artifact.digest()));
        if let Some(pieces) = former
            && !upload.trusts_nothing
            && self.missing(pieces.clone()).await?.is_empty()
        {
            advance(length);
            return Ok(pieces.clone());
        }
        tokio::task::block_in_place(|| store.artifacts.verify(artifact))?;
        let mut pieces = Vec::new();
        for range in Vec::from_iter(sparse::pieces(0..length, OBJECT_BYTES)) {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            tokio::task::block_in_place(|| file.read_exact_at(&mut bytes, range.start))?;
            let piece = self.archive.bucket.encryption.name_for(&bytes) + ".piece";
            if !self.can_rely_on(&piece, upload).await? {
                self.put(&piece, &bytes).await?;
            }
            advance(bytes.len() as u64);
            pieces.push(piece);
        }
        Ok(pieces)
    }
}

/// What is damaged in the archive is uploaded afresh.
fn unless_damaged<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind == ErrorKind::Damaged => {
            tracing::warn!("{error}; it is not relied on");
            Ok(None)
        }
        read => read.map(Some),
    }
}

fn encode_list(objects: &[Listed]) -> Vec<u8> {
    objects.iter().flat_map(|(digest, size)| digest.0.into_iter().chain(size.to_le_bytes())).collect()
}

fn decode_list(bytes: &[u8]) -> Vec<Listed> {
    let decode =
        |record: &[u8; 36]| (Digest(record.as_chunks().0[0]), u32::from_le_bytes(record.as_chunks().0[8]));
    bytes.as_chunks().0.iter().map(decode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::settings::Settings;
    use crate::store::archive::Access;
    use crate::store::recovery_tests::records;
    use crate::store::{Manifest, Part, Source};

    #[tokio::test(flavor = "multi_thread")]
    async fn an_upload_shares_packs_without_listing_those_of_other_vms() {
        let [home, place] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let store = Store::open(home.path()).unwrap();
        let file = home.path().join("file");
        std::fs::write(&file, host::random::<40_000>()).unwrap();
        let ingest = store.chunks(&Default::default()).unwrap().ingest().unwrap();
        let manifest = Manifest::new([(Part::Disk, ingest.put(&file, &Source::Whole).unwrap())]);
        let digest = ingest.finish(&manifest).unwrap();
        // These records name the manifest's digest as that of their base image too.
        std::fs::write(&file, serde_json::to_vec(&manifest).unwrap()).unwrap();
        store.artifacts.keep(Artifact::BaseImage(digest), &file).unwrap();

        let mut settings = Settings::for_test(home.path().into(), Default::default());
        settings.config.archive.url = Some(place.path().display().to_string());
        let open = || Archive::open(Access::read(&settings).unwrap(), "home".into(), false);
        // No listing gets past a name with a control character.
        let trap = place.path().join("homes/home/default/other");
        files::create_private_dir(&trap).unwrap();
        std::fs::write(trap.join("\u{1}"), "").unwrap();
        assert!(open().await.unwrap().bucket.list("homes/home/default").await.is_err());

        let mut uploaded = Vec::new();
        for name in ["first", "unrelated"] {
            let (vm, snapshots) = &records(name, digest);
            let upload = Upload { vm, snapshots, former: None, trusts_nothing: true };
            uploaded.push(open().await.unwrap().upload(&store, upload, &|_, _| {}).await.unwrap());
        }
        assert_eq!((uploaded[0].packs.len(), &uploaded[0].packs), (1, &uploaded[1].packs));
        assert!(!uploaded[1].frees_any_of(&uploaded[0]));
    }
}
