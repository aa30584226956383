//! Takes a snapshot of a running guest: a short pause that stages what changed, then compression.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::live::DiskUse;
use super::{Driver, Live};
use crate::fleet::roster::Changes;
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::{self, files, sparse};
use crate::model::lifecycle::Verb;
use crate::model::units::Size;
use crate::model::{Cause, Context, Depth, Error, ErrorKind, Result, Snapshot, SnapshotId, VmState};
use crate::runtime::{self, CapturedPart, guarded};
use crate::store::{Chunks, Ingest, Lease, Manifest, Origin, Part, SnapshotRecord, Source, Tree, VmRow};

/// Writing out a large guest on a slow disk is no sign of a hang.
const CAPTURE_LIMIT: Duration = Duration::from_secs(1800);

/// One pause's files, which are not in the store yet.
pub struct Staged {
    pub parts: Vec<(Part, PathBuf, Source)>,
    pub paused: Duration,
    /// The warm entry that holds the memory and the state, when the memory was captured whole.
    pub flat: Option<Lease>,
}

/// A snapshot whose data is durable, and that is safe from the collector until this is dropped.
pub struct Stored {
    pub record: SnapshotRecord,
    pub ingest: Ingest,
}

impl Driver {
    pub async fn snapshot(&mut self, cause: Cause) -> Result<Snapshot> {
        self.admit(Verb::Snapshot)?;
        self.fleet
            .check_storage_quota(&self.record.namespace)
            .map_err(|it| self.explain(Verb::Snapshot, it))?;
        let taken = match (self.record.state, self.head()) {
            (VmState::Hibernated, Some(head)) => self.name_again(head, cause),
            _ => self.checkpoint(cause).await,
        };
        let id = taken.map_err(|error| self.explain(Verb::Snapshot, error))?.id;
        log::info!("took the snapshot {id} of {}", self.name());
        let view = self.entry(|entry| Some(self.fleet.snapshot_view(entry, entry.snapshot(&id)?)));
        view.flatten().ok_or_else(|| Error::not_found(format!("there is no snapshot {id}")))
    }

    /// A sleeping VM is its head, so a snapshot of it is a second record of the same manifest.
    fn name_again(&mut self, head: SnapshotRecord, cause: Cause) -> Result<SnapshotRecord> {
        let (id, created_at) = (SnapshotId::from_random(host::random()), host::now());
        let snapshot = SnapshotRecord {
            id,
            cause,
            kept: true,
            created_at,
            retain: None,
            written_bytes: 0,
            paused_ms: 0.0,
            ..head
        };
        let mut record = self.record.clone();
        let changes = self.replacing_head(&mut record, snapshot.clone());
        self.commit(record, changes).map(|()| snapshot)
    }

    /// Captures the guest and lets it go on.
    pub(super) async fn checkpoint(&mut self, cause: Cause) -> Result<SnapshotRecord> {
        match self.try_checkpoint(cause).await {
            // The base has been found damaged, so the second try builds on nothing.
            Err(error) if error.kind == ErrorKind::Damaged => self.try_checkpoint(cause).await,
            outcome => outcome,
        }
    }

    async fn try_checkpoint(&mut self, cause: Cause) -> Result<SnapshotRecord> {
        self.running()?.machine.wait_until_capturable().await?;
        self.reach_guest().await?;
        let base = self.sound_head().await?;
        let remap = self.running()?.machine.should_move();
        self.make_room(base.as_ref().filter(|_| !remap), true).await?;
        let start = Instant::now();
        let staged = async {
            let mut staged = self.pause(base.as_ref().filter(|_| !remap), false).await?;
            let (chunks, directory) = (self.chunks()?, self.directory());
            let base = base.and_then(|(_, manifest)| manifest.part(Part::Disk).ok().cloned());
            staged.parts.push(host::blocking(move || stage_disk(&chunks, directory, base)).await?);
            Ok(staged)
        };
        let staged: Result<Staged> = staged.await;
        let disk = self.process().map(|vmm| DiskUse::measure(&self.directory(), vmm)).unwrap_or_default();
        let former = match staged.as_ref().ok().and_then(|staged| staged.flat.clone()).filter(|_| remap) {
            Some(flat) => self
                .remap(flat)
                .await
                .inspect_err(|error| log::warn!("cannot remap {}: {error}", self.name()))
                .ok(),
            None => None,
        };
        self.resume(former.is_some()).await;
        let paused = start.elapsed();
        let stored_disk = if former.is_some() { DiskUse { written: 0, ..disk } } else { disk };
        if let Some(former) = former {
            former.kill().await;
        }

        let committed = async {
            let staged = Staged { paused, ..staged? };
            let stored = self.store(&staged, cause).await?;
            let mut record = self.record.clone();
            let changes = self.replacing_head(&mut record, stored.record.clone());
            self.commit(record, changes)?;
            failpoint("checkpoint.committed").unwrap_or_default();
            let live = self.running()?;
            (live.baseline, live.stored_disk) = (Some(stored.record.manifest), stored_disk);
            if let Some(flat) = &staged.flat {
                self.fleet.store.warm.offer(flat, stored.record.manifest, &[Part::Memory, Part::State]);
            }
            Ok(stored.record)
        };
        let committed = committed.await;
        self.clear_directory().await;
        committed
    }

    pub(super) fn running(&mut self) -> Result<&mut Live> {
        self.live.as_deref_mut().ok_or_else(|| Error::unavailable("its VMM does not answer"))
    }

    /// Lets the guest go on after a capture, or after a failed attempt at one.
    pub(super) async fn resume(&mut self, in_new_process: bool) {
        let (limit, name) = (self.fleet.settings.config.timeouts.guest.0, self.name());
        if let Some(live) = &mut self.live
            && let Err(error) = live.resume(in_new_process || live.machine.pause_disconnects(), limit).await
        {
            log::warn!("{name} did not answer after its capture: {error}");
        }
    }

    /// The head's manifest, if a new snapshot can be built on it.
    pub(super) async fn sound_head(&self) -> Result<Option<(Digest, Manifest)>> {
        let (chunks, head) = (self.chunks()?, self.head());
        host::blocking(move || {
            let Some(head) = head else { return Ok(None) };
            Ok(chunks.sound_manifest(&head.manifest)?.map(|manifest| (head.manifest, manifest)))
        })
        .await
    }

    /// Fails, with the guest untouched, unless the capture would fit even if nothing compressed.
    pub(super) async fn make_room(
        &mut self,
        base: Option<&(Digest, Manifest)>,
        stages_disk: bool,
    ) -> Result<()> {
        let directory = self.directory();
        let live = self.running()?;
        let whole = base.is_none_or(|(digest, _)| live.baseline != Some(*digest));
        let new_on_disk = DiskUse::measure(&directory, live.machine.process()).since(live.stored_disk);
        let staged_and_packed =
            2 * live.machine.capture_bytes(whole) + (1 + u64::from(stages_disk)) * new_on_disk;
        let fleet = self.fleet.clone();
        host::blocking(move || {
            let needed = staged_and_packed + fleet.settings.config.store.reserve.0;
            let free = || files::free_bytes(&fleet.settings.home);
            let (short, warm) = (needed.saturating_sub(free()?), fleet.housekeeping.totals().warm_bytes);
            if short > 0 && short <= warm {
                fleet.trim_warm(warm - short);
                fleet.housekeeping.ask();
            }
            match free()? {
                free if free >= needed => Ok(()),
                free => Err(Error::exhausted(format!(
                    "the snapshot needs {} and {} is free",
                    Size(needed),
                    Size(free)
                ))
                .hint(
                    "torpor prune, torpor hibernate --cold on a sleeping VM, or a lower store.warm_budget",
                )),
            }
        })
        .await
    }

    /// Freezes the workloads, pauses the guest and stages its memory and state. The caller resumes or ends it.
    ///
    /// With `force`, a guest whose agent does not answer is captured as it is.
    pub(super) async fn pause(&mut self, base: Option<&(Digest, Manifest)>, force: bool) -> Result<Staged> {
        let (start, fleet) = (Instant::now(), self.fleet.clone());
        let live = self.running()?;
        let process = live.machine.process().clone();
        let frozen = guarded(&process, CAPTURE_LIMIT, live.guest.freeze())
            .await
            .context("cannot freeze its workloads");
        frozen.or_else(|error| if force { Ok(()) } else { Err(error) })?;
        failpoint("capture.frozen")?;
        guarded(&process, fleet.settings.config.timeouts.guest.0, live.machine.pause()).await?;
        failpoint("capture.paused")?;

        // A capture restarts the count of changes, so until it is committed there is nothing to count from.
        let baseline = live.baseline.take();
        let base = base.filter(|(digest, _)| baseline == Some(*digest)).map(|(_, manifest)| manifest);
        let captured = guarded(&process, CAPTURE_LIMIT, live.machine.capture(base.is_none())).await?;
        failpoint("capture.staged")?;
        let is_whole = captured.iter().all(|part| part.changes.is_none());
        let flat = if is_whole { Some(fleet.store.warm.unnamed()?) } else { None };
        let mut parts = Vec::new();
        for CapturedPart { part, mut path, changes } in captured {
            if let Some(flat) = &flat {
                files::rename(&path, &flat.path(part))?;
                path = flat.path(part);
            }
            let source = match (changes, base) {
                (None, _) => Source::Whole,
                (Some(ranges), Some(base)) => Source::Changes { base: base.part(part)?.clone(), ranges },
                (Some(_), None) => {
                    return Err(Error::failed(format!("the VMM saved only some of the {part}")));
                }
            };
            parts.push((part, path, source));
        }
        Ok(Staged { parts, paused: start.elapsed(), flat })
    }

    /// Moves the paused guest to a new VMM that maps the capture, and returns the former one.
    async fn remap(&mut self, flat: Lease) -> Result<runtime::Process> {
        let machine = self.running()?.machine.successor(flat).await?;
        let process = machine.process().clone();
        self.commit(
            VmRow { process: Some(process.identity().clone()), ..self.record.clone() },
            Changes::default(),
        )?;
        process.keep();
        failpoint("remap.committed").unwrap_or_default();
        let live = self.running()?;
        let former = std::mem::replace(&mut live.machine, machine).process().clone();
        self.publish_process();
        Ok(former)
    }

    /// Compresses staged files into the chunk store.
    pub(super) async fn store(&self, staged: &Staged, cause: Cause) -> Result<Stored> {
        let (chunks, parts) = (self.chunks()?, staged.parts.clone());
        let stored = host::blocking(move || {
            let ingest = chunks.ingest()?;
            let trees = parts.iter().map(|(part, path, source)| Ok((*part, ingest.put(path, source)?)));
            let manifest = ingest.finish(&Manifest::new(trees.collect::<Result<Vec<(Part, Tree)>>>()?))?;
            failpoint("capture.stored")?;
            Ok((manifest, ingest))
        });
        let (manifest, ingest) = stored
            .await
            .inspect_err(|_| self.fleet.housekeeping.note_change(&self.record.namespace, true))?;
        let origin = match &self.live {
            Some(live) => live.machine.origin(&self.record.hardware),
            None => Origin::without_host(self.record.hardware.clone()),
        };
        let record = SnapshotRecord {
            id: SnapshotId::from_random(host::random()),
            vm: self.record.id.clone(),
            manifest,
            depth: if staged.parts.iter().any(|it| it.0 == Part::Memory) { Depth::Full } else { Depth::Disk },
            cause,
            created_at: host::now(),
            kept: cause.is_kept(),
            since: self.fleet.clock.now(),
            retain: None,
            written_bytes: ingest.written_bytes(),
            paused_ms: super::wake::millis(staged.paused),
            origin,
        };
        Ok(Stored { record, ingest })
    }
}

/// Sets the paused guest's disk aside: as a reflink, or else only the chunks that differ from `base`.
fn stage_disk(
    chunks: &Arc<Chunks>,
    directory: PathBuf,
    base: Option<Tree>,
) -> Result<(Part, PathBuf, Source)> {
    let path = directory.join("captured.disk");
    let (disk, staged) = (files::open(&directory.join(runtime::DISK_FILE))?, files::create(&path)?);
    if sparse::reflink(&disk, &staged) {
        return Ok((Part::Disk, path, Source::Whole));
    }
    let length = disk.metadata()?.len();
    let base = base.filter(|base| base.length == length).unwrap_or(Tree { length, ..Tree::default() });
    let ranges = if base.blocks.is_empty() {
        sparse::data_ranges(&disk)?
    } else {
        chunks.differences(&disk, &base)?
    };
    staged.set_len(length)?;
    sparse::copy_into_holes(&disk, 0, &staged, &ranges).context("cannot copy its disk")?;
    Ok((Part::Disk, path, Source::Changes { base, ranges }))
}
