//! The warm tier: flat sparse files that a VMM maps, as a cache of the chunk store.
//!
//! Nothing here is synced. A file is trusted while its stamp matches, which no write, truncation or
//! restart of the host leaves alone; any other file is compared with its manifest before it is used.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Chunks, Part, Tree};
use crate::host::digest::Digest;
use crate::host::facts::BOOT_ID;
use crate::host::failpoint::failpoint;
use crate::host::{self, files, sparse};
use crate::model::{Context, Result, Timestamp};

const LABEL_FILE: &str = "label.json";

pub struct Warm {
    root: PathBuf,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    offered: HashMap<Digest, Arc<Entry>>,
    /// Entries that get no new leases. Each is deleted when the last VM that maps it has gone.
    retired: Vec<Arc<Entry>>,
}

/// One snapshot's directory.
struct Entry {
    directory: PathBuf,
    label: Mutex<Label>,
    /// Held while its files change.
    work: Mutex<()>,
}

/// What an entry holds. It is saved beside the files, so that the cache outlives the orchestrator.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Label {
    /// Absent once the entry is retired.
    offered_as: Option<Digest>,
    holds: Option<Digest>,
    last_used: Timestamp,
    /// Something is known to wake its VM, so it is evicted only after the other entries. This is not
    /// saved, because the next orchestrator has expectations of its own.
    #[serde(skip)]
    is_expected: bool,
    stamps: BTreeMap<Part, Stamp>,
}

/// A file's identity and modification time when it was last known to be right.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    boot: String,
    inode: (u64, u64),
    length: u64,
    changed: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        // Not the change time, which also moves when the file is linked into a confined VMM's directory.
        let inode = (file.dev(), file.ino());
        let changed = (file.mtime(), file.mtime_nsec());
        Some(Self { boot: BOOT_ID.clone(), inode, length: file.len(), changed })
    }
}

/// A claim on one snapshot's files. While there is one, they are neither evicted nor patched.
#[derive(Clone)]
pub struct Lease(Arc<Entry>);

impl Warm {
    pub fn open(root: &Path) -> Result<Self> {
        files::create_private_dir(root)?;
        let mut table = Table::default();
        for (_, directory) in files::list(root)?.into_iter().filter(|(name, _)| is_entry_name(name)) {
            let label: Label = match std::fs::read(directory.join(LABEL_FILE)) {
                Ok(json) => serde_json::from_slice(&json).unwrap_or_default(),
                Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Label::default(),
                // An entry without a label would be deleted, and this one may be sound and in use.
                Err(error) => {
                    tracing::warn!(
                        "{} is left alone, because its label cannot be read: {error}",
                        directory.display()
                    );
                    continue;
                }
            };
            let offered_as = label.offered_as;
            let entry = Arc::new(Entry { directory, label: Mutex::new(label), work: Mutex::default() });
            table.retired.extend(match offered_as {
                Some(manifest) => table.offered.insert(manifest, entry),
                None => Some(entry),
            });
        }
        Ok(Self { root: root.into(), table: Mutex::new(table) })
    }

    /// Whether a snapshot's memory is there as a flat file.
    pub fn has(&self, manifest: &Digest) -> bool {
        self.table
            .lock()
            .offered
            .get(manifest)
            .is_some_and(|entry| entry.label.lock().stamps.contains_key(&Part::Memory))
    }

    pub fn offered(&self) -> Vec<Digest> {
        self.table.lock().offered.keys().copied().collect()
    }

    pub fn find(&self, manifest: &Digest) -> Option<Lease> {
        self.table.lock().offered.get(manifest).cloned().map(Lease)
    }

    /// The entry that holds a memory file, for a VM that was found mapping it.
    pub fn find_by_inode(&self, inode: u64) -> Option<Lease> {
        let table = self.table.lock();
        let mut leases = table.offered.values().chain(&table.retired).cloned().map(Lease);
        leases.find(|lease| lease.path(Part::Memory).metadata().is_ok_and(|file| file.ino() == inode))
    }

    /// A snapshot's entry, which is empty if it is new.
    pub fn lease(&self, manifest: Digest) -> Result<Lease> {
        let mut table = self.table.lock();
        if let Some(entry) = table.offered.get(&manifest) {
            entry.label.lock().last_used = host::now();
            return Ok(Lease(entry.clone()));
        }
        let lease = self.new_entry()?;
        table.offer(&lease, manifest);
        Ok(lease)
    }

    /// An entry for files whose manifest is not known yet. It goes with its lease unless it is offered.
    pub fn unnamed(&self) -> Result<Lease> {
        let lease = self.new_entry()?;
        self.table.lock().retired.push(lease.0.clone());
        Ok(lease)
    }

    fn new_entry(&self) -> Result<Lease> {
        let directory = self.root.join(format!("{:016x}", u64::from_le_bytes(host::random())));
        files::create_private_dir(&directory)?;
        Ok(Lease(Arc::new(Entry { directory, label: Mutex::default(), work: Mutex::default() })))
    }

    /// Declares that the entry's files of `parts` hold those of `manifest`.
    pub fn offer(&self, lease: &Lease, manifest: Digest, parts: &[Part]) {
        let _work = lease.0.work.lock();
        self.table.lock().offer(lease, manifest);
        parts.iter().for_each(|&part| lease.stamp(part));
    }

    /// Turns an entry's memory file into that of another snapshot, by writing the chunks that differ.
    ///
    /// Returns false, having changed nothing, if anyone else holds the entry or its file is in doubt.
    pub fn patch(&self, lease: &Lease, chunks: &Chunks, manifest: Digest) -> Result<bool> {
        let Some(old) = lease.holds() else { return Ok(false) };
        if !lease.is_trusted(Part::Memory) {
            return Ok(false);
        }
        let new = chunks.manifest(&manifest)?;
        {
            let mut table = self.table.lock();
            if Arc::strong_count(&lease.0) > 2 {
                return Ok(false);
            }
            table.retire(&lease.0);
        }
        *lease.0.label.lock() = Label::default();
        lease.0.save_label();
        files::remove(&lease.path(Part::Disk))?;
        files::remove(&lease.path(Part::State))?;
        failpoint("warm.patching")?;
        let file = std::fs::File::options().read(true).write(true).open(lease.path(Part::Memory))?;
        chunks.update_memory(&file, &old, new.part(Part::Memory)?)?;
        self.offer(lease, manifest, &[Part::Memory]);
        Ok(true)
    }

    /// Says whether a snapshot is expected to be woken.
    pub fn set_expected(&self, manifest: &Digest, is_expected: bool) {
        if let Some(Lease(entry)) = self.find(manifest) {
            entry.label.lock().is_expected = is_expected;
        }
    }

    /// Stops offering a snapshot's files. They go at the next `trim` after their last user.
    pub fn withdraw(&self, manifest: &Digest) {
        let Some(lease) = self.find(manifest) else { return };
        self.table.lock().retire(&lease.0);
        // Waits for a build under way, so that the files are free to go when this returns.
        drop(lease.0.work.lock());
    }

    /// Deletes entries that nobody holds: unwanted ones, then the least recently used until the rest fit.
    /// Those that are expected to be woken go last.
    ///
    /// Returns the bytes that remain.
    pub fn trim(&self, budget: u64, is_wanted: impl Fn(&Digest) -> bool) -> u64 {
        let mut table = self.table.lock();
        let mut total: u64 = table.offered.values().chain(&table.retired).map(|entry| entry.bytes()).sum();
        let is_free = |entry: &Arc<Entry>| Arc::strong_count(entry) == 1;
        let mut evicted: Vec<Arc<Entry>> = table.retired.extract_if(.., |entry| is_free(entry)).collect();
        evicted.extend(
            table
                .offered
                .extract_if(|digest, entry| is_free(entry) && !is_wanted(digest))
                .map(|(_, entry)| entry),
        );
        total = total.saturating_sub(evicted.iter().map(|entry| entry.bytes()).sum());

        let free = table.offered.iter().filter(|(_, entry)| is_free(entry));
        let mut in_order = Vec::from_iter(free.map(|(manifest, entry)| (entry.worth(), *manifest)));
        in_order.sort();
        for (_, manifest) in in_order {
            if total > budget
                && let Some(entry) = table.offered.remove(&manifest)
            {
                total = total.saturating_sub(entry.bytes());
                evicted.push(entry);
            }
        }
        drop(table);
        evicted.iter().for_each(|entry| files::discard(&entry.directory));
        total
    }
}

impl Table {
    fn offer(&mut self, Lease(entry): &Lease, manifest: Digest) {
        self.retired.retain(|other| !Arc::ptr_eq(other, entry));
        if let Some(other) = self.offered.get(&manifest).filter(|other| !Arc::ptr_eq(other, entry)).cloned() {
            self.retire(&other);
        }
        self.offered.insert(manifest, entry.clone());
        let mut label = entry.label.lock();
        label.offered_as = Some(manifest);
        label.holds = Some(manifest);
        label.last_used = host::now();
    }

    fn retire(&mut self, entry: &Arc<Entry>) {
        let offered_as = entry.label.lock().offered_as.take();
        self.retired.extend(offered_as.and_then(|manifest| self.offered.remove(&manifest)));
        entry.save_label();
    }
}

impl Entry {
    /// The entry that is worth least is evicted first.
    fn worth(&self) -> (bool, Timestamp) {
        let label = self.label.lock();
        (label.is_expected, label.last_used)
    }

    fn bytes(&self) -> u64 {
        Part::ALL.iter().map(|part| files::allocated_bytes(&self.directory.join(part.as_str()))).sum()
    }

    /// A label that is lost or torn costs only the entry.
    fn save_label(&self) {
        let label = self.label.lock();
        if let Ok(json) = serde_json::to_vec(&*label) {
            let path = self.directory.join(LABEL_FILE);
            // Truncating a file makes ext4 flush it on close; a new one waits for no disk.
            let _ = std::fs::remove_file(&path);
            let _ = std::fs::write(path, json);
        }
    }
}

impl Lease {
    pub fn path(&self, part: Part) -> PathBuf {
        self.0.directory.join(part.as_str())
    }

    /// The manifest whose files these are.
    pub fn holds(&self) -> Option<Digest> {
        self.0.label.lock().holds
    }

    pub fn is_offered(&self) -> bool {
        self.0.label.lock().offered_as.is_some()
    }

    pub fn is_trusted(&self, part: Part) -> bool {
        self.trusted_stamp(part).is_some()
    }

    /// Identifies a trusted file as it is now. The stamp changes if the file is written to or rebuilt.
    pub fn trusted_stamp(&self, part: Part) -> Option<Stamp> {
        let stamp = Stamp::of(&self.path(part))?;
        (self.0.label.lock().stamps.get(&part) == Some(&stamp)).then_some(stamp)
    }

    /// How much of a trusted memory file is in the page cache.
    pub fn cached_fraction(&self) -> Option<f64> {
        if !self.is_trusted(Part::Memory) {
            return None;
        }
        let file = std::fs::File::open(self.path(Part::Memory)).ok()?;
        sparse::cached_fraction(&file).ok()
    }

    fn stamp(&self, part: Part) {
        let mut label = self.0.label.lock();
        match Stamp::of(&self.path(part)) {
            Some(stamp) => label.stamps.insert(part, stamp),
            None => label.stamps.remove(&part),
        };
        drop(label);
        self.0.save_label();
    }

    /// Moves in a file that is known to hold this part.
    pub fn put(&self, part: Part, file: &Path) -> Result<()> {
        let _work = self.0.work.lock();
        files::rename(file, &self.path(part))?;
        self.stamp(part);
        Ok(())
    }

    /// Makes the memory file from another snapshot's: a reflink or a copy, with the differing chunks rewritten.
    pub fn derive_memory(&self, chunks: &Chunks, seed: &Lease) -> Result<()> {
        let _work = self.0.work.lock();
        let (Some(old), Some(new)) = (seed.holds(), self.holds()) else { return Ok(()) };
        if self.is_trusted(Part::Memory) || !seed.is_trusted(Part::Memory) {
            return Ok(());
        }
        let new = chunks.manifest(&new)?;
        let path = self.path(Part::Memory);
        let derived = sparse::copy(&seed.path(Part::Memory), &path).and_then(|()| {
            let file = std::fs::File::options().read(true).write(true).open(&path)?;
            chunks.update_memory(&file, &old, new.part(Part::Memory)?)
        });
        derived.inspect(|()| self.stamp(Part::Memory)).inspect_err(|_| files::discard(&path))
    }

    /// Makes `parts` ready, from the chunk store where need be. Returns a line for each damaged file.
    pub fn ensure(&self, chunks: &Chunks, parts: &[Part]) -> Result<Vec<String>> {
        let _work = self.0.work.lock();
        let mut damage = Vec::new();
        for &part in parts.iter().filter(|&&part| !self.is_trusted(part)) {
            damage.extend(self.check_or_rebuild(chunks, part)?);
        }
        Ok(damage)
    }

    /// Compares the files with their manifest whatever their stamps say, and rebuilds those that differ.
    pub fn verify(&self, chunks: &Chunks) -> Result<Vec<String>> {
        let _work = self.0.work.lock();
        let parts: Vec<Part> = self.0.label.lock().stamps.keys().copied().collect();
        parts.into_iter().filter_map(|part| self.check_or_rebuild(chunks, part).transpose()).collect()
    }

    /// Compares a file with its manifest, and rebuilds it if it differs. Returns a line if that was damage.
    fn check_or_rebuild(&self, chunks: &Chunks, part: Part) -> Result<Option<String>> {
        let holds = self.holds().ok_or_else(|| crate::model::Error::failed("the warm copy was withdrawn"))?;
        let manifest = chunks.manifest(&holds)?;
        let tree = manifest.part(part)?;
        let path = self.path(part);
        let fault = match std::fs::File::open(&path) {
            Err(error) if error.kind() == NotFound => "is missing",
            Err(error) => return Err(error).with_context(|| format!("cannot open {}", path.display())),
            Ok(file) if file.metadata()?.len() != tree.length => "has the wrong length",
            Ok(file) if !chunks.differences(&file, tree)?.is_empty() => "is damaged",
            Ok(_) => {
                self.stamp(part);
                return Ok(None);
            }
        };
        let was_ready = self.0.label.lock().stamps.remove(&part).is_some();
        let damage = was_ready.then(|| format!("the warm file {} {fault}", path.display()));
        // A new file, so that a VM which maps the old one sees no change.
        let built = chunks.write_file(&files::create(&path)?, &Tree::default(), tree);
        if let Err(error) = built.and_then(|()| failpoint("warm.built")) {
            files::discard(&path);
            return Err(error.context(damage.unwrap_or_else(|| format!("cannot unpack its {part}"))));
        }
        self.stamp(part);
        Ok(damage.map(|damage| damage + "; it was rebuilt from the cold copy"))
    }

    /// Gives a VM the snapshot's disk: the very file if `keep` is false, and otherwise a copy.
    pub fn hand_out_disk(&self, chunks: &Chunks, to: &Path, keep: bool) -> Result<Option<String>> {
        let _work = self.0.work.lock();
        let damage =
            if self.is_trusted(Part::Disk) { None } else { self.check_or_rebuild(chunks, Part::Disk)? };
        if keep {
            sparse::copy(&self.path(Part::Disk), to).context("cannot copy its disk")?;
        } else {
            files::rename(&self.path(Part::Disk), to)?;
            self.stamp(Part::Disk);
        }
        Ok(damage)
    }
}

fn is_entry_name(name: &str) -> bool {
    name.len() == 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}
