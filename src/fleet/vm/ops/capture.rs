//! Captures a running guest: a short pause in which what changed is staged in files, and then compression.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::guest;
use crate::fleet::record::Lifecycle;
use crate::fleet::vm::driver::{DiskUse, Driver};
use crate::fleet::vm::inline::millis;
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::{self, files, sparse};
use crate::model::units::Size;
use crate::model::{Cause, Context, Depth, Error, ErrorKind, Result, SnapshotId};
use crate::runtime::{self, CapturedPart, Process, guarded};
use crate::store::{Chunks, Ingest, Lease, Manifest, Origin, Part, SnapshotRecord, Source, Tree};

/// Writing out a large guest on a slow disk is no sign of a hang.
const CAPTURE_LIMIT: Duration = Duration::from_secs(1800);

/// The snapshot that a new one is built on.
pub struct Base {
    pub digest: Digest,
    pub manifest: Manifest,
}

/// The files of one pause, which are not in the store yet.
#[derive(Default)]
pub struct Staged {
    pub parts: Vec<StagedPart>,
    pub paused: Duration,
    /// The warm entry that holds the machine's parts, when those were captured whole.
    pub flat: Option<Lease>,
}

#[derive(Clone)]
pub struct StagedPart {
    pub part: Part,
    pub path: PathBuf,
    pub source: Source,
}

/// A snapshot whose data is durable. It is safe from the collector until this is dropped.
pub struct Stored {
    pub record: SnapshotRecord,
    pub ingest: Ingest,
}

impl Staged {
    /// The parts that the machine wrote, which are all but the disk.
    pub fn machine_parts(&self) -> Vec<Part> {
        self.parts.iter().map(|staged| staged.part).filter(|&part| part != Part::Disk).collect()
    }
}

/// The disk in a VM's directory, for a guest that will not write to it again.
pub fn whole_disk(vm: &Driver) -> StagedPart {
    StagedPart { part: Part::Disk, path: vm.directory().join(runtime::DISK_FILE), source: Source::Whole }
}

/// Captures the guest into a new head, and lets it go on.
pub async fn checkpoint(vm: &mut Driver, cause: Cause) -> Result<SnapshotRecord> {
    let mut outcome = try_checkpoint(vm, cause).await;
    if outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Damaged) {
        // The base has been found damaged, so the second try builds on nothing.
        outcome = try_checkpoint(vm, cause).await;
    }
    vm.clear_directory();
    outcome
}

async fn try_checkpoint(vm: &mut Driver, cause: Cause) -> Result<SnapshotRecord> {
    vm.running()?.machine.wait_until_capturable().await?;
    guest::reach(vm).await?;
    let base = sound_head(vm).await?;
    let should_move = vm.running()?.machine.should_move();
    let machine_base = if should_move { None } else { base.as_ref() };
    make_room(vm, machine_base, true).await?;

    let start = Instant::now();
    let staged = stage_everything(vm, machine_base, base.as_ref()).await;
    let directory = vm.directory();
    let mut disk = DiskUse::measure(&directory, vm.running()?.machine.process());
    let mut former_process = None;
    if should_move && let Ok(Staged { flat: Some(flat), .. }) = &staged {
        match move_to_new_process(vm, flat.clone()).await {
            Ok(former) => former_process = Some(former),
            Err(error) => tracing::warn!("cannot move {} to a new process: {error}", vm.name()),
        }
    }
    resume(vm, former_process.is_some()).await;
    let paused = start.elapsed();
    if let Some(former) = former_process {
        former.kill().await;
        disk.written = 0;
    }

    let staged = Staged { paused, ..staged? };
    let compressing = compress(vm.chunks()?, &staged);
    let compressed = guest::minding_disk(vm, compressing).await;
    let stored = describe(vm, &staged, cause, compressed)?;
    commit_checkpoint(vm, &staged, &stored, disk).await?;
    Ok(stored.record)
}

/// Makes a capture the head of a VM that goes on running. `disk` was measured within the capture's pause.
pub async fn commit_checkpoint(
    vm: &mut Driver,
    staged: &Staged,
    stored: &Stored,
    disk: DiskUse,
) -> Result<()> {
    let mut draft = vm.recorder.draft().await;
    draft.replace_head(&stored.record.id);
    draft.add_snapshot(stored.record.clone());
    draft.commit().await?;
    failpoint("checkpoint.committed").unwrap_or_default();
    let running = vm.running()?;
    running.baseline = Some(stored.record.manifest);
    running.stored_disk = disk;
    if let Some(flat) = &staged.flat {
        vm.shared.store.warm.offer(flat, stored.record.manifest, &staged.machine_parts());
    }
    Ok(())
}

async fn stage_everything(
    vm: &mut Driver,
    machine_base: Option<&Base>,
    disk_base: Option<&Base>,
) -> Result<Staged> {
    let mut staged = pause_and_stage(vm, machine_base, false).await?;
    let (chunks, directory) = (vm.chunks()?, vm.directory());
    let disk_base = disk_base.and_then(|base| base.manifest.part(Part::Disk).ok().cloned());
    staged.parts.push(host::blocking(move || stage_disk(&chunks, &directory, disk_base)).await?);
    Ok(staged)
}

/// Lets the guest go on after a capture, or after a failed attempt at one.
pub async fn resume(vm: &mut Driver, is_new_process: bool) {
    let limit = vm.timeouts().guest.0;
    if let Some(running) = &mut vm.running
        && !running.is_paused_for_disk
        && let Err(error) = running.resume(is_new_process, limit).await
    {
        tracing::warn!("{} did not answer after its capture: {error}", vm.name());
    }
}

/// The VM's head, unless some of its chunks are known to be damaged.
pub async fn sound_head(vm: &Driver) -> Result<Option<Base>> {
    let Some(digest) = vm.head().map(|head| head.manifest) else { return Ok(None) };
    let chunks = vm.chunks()?;
    host::blocking(move || Ok(chunks.sound_manifest(&digest)?.map(|manifest| Base { digest, manifest })))
        .await
}

/// Fails, with the guest untouched, unless the capture would fit even if nothing compressed.
pub async fn make_room(vm: &mut Driver, base: Option<&Base>, stages_disk: bool) -> Result<()> {
    let directory = vm.directory();
    let running = vm.running()?;
    let is_whole = base.is_none_or(|base| running.baseline != Some(base.digest));
    let new_on_disk = DiskUse::measure(&directory, running.machine.process()).since(running.stored_disk);
    // What is staged is on the disk twice for a while: as a file, and in a pack.
    let capture_bytes =
        2 * running.machine.capture_bytes(is_whole) + (1 + u64::from(stages_disk)) * new_on_disk;
    let needed = capture_bytes + vm.shared.settings().config.store.reserve.0;
    let housekeeper = vm.services.housekeeper.clone();
    let free = host::blocking(move || housekeeper.make_room(needed)).await?;
    if free < needed {
        return Err(Error::exhausted(format!(
            "the snapshot needs {} and {} is free",
            Size(needed),
            Size(free)
        ))
        .hint("torpor prune, torpor hibernate --cold on a sleeping VM, or a lower store.warm_budget"));
    }
    Ok(())
}

/// Freezes the workloads, pauses the guest and stages its machine. The caller resumes the guest or ends it.
///
/// With `force`, a guest whose agent does not answer is captured as it is.
pub async fn pause_and_stage(vm: &mut Driver, base: Option<&Base>, force: bool) -> Result<Staged> {
    let start = Instant::now();
    let limit = vm.timeouts().guest.0;
    let store = vm.shared.store.clone();
    let running = vm.running()?;
    let process = running.process();
    if !running.is_paused_for_disk {
        let frozen = guarded(&process, CAPTURE_LIMIT, running.guest.freeze()).await;
        if !force {
            frozen.context("cannot freeze its workloads")?;
        }
    }
    failpoint("capture.frozen")?;
    guarded(&process, limit, running.machine.pause()).await?;
    failpoint("capture.paused")?;

    // A capture restarts the count of changes, so until it is committed there is nothing to count from.
    let baseline = running.baseline.take();
    let base = base.filter(|base| baseline == Some(base.digest));
    let captured = guarded(&process, CAPTURE_LIMIT, running.machine.capture(base.is_none())).await?;
    failpoint("capture.staged")?;
    let is_whole = captured.iter().all(|captured| captured.changes.is_none());
    let flat = if is_whole { Some(store.warm.unnamed()?) } else { None };
    let mut parts = Vec::new();
    for CapturedPart { part, mut path, changes } in captured {
        if let Some(flat) = &flat {
            files::rename(&path, &flat.path(part))?;
            path = flat.path(part);
        }
        let source = match (changes, base) {
            (None, _) => Source::Whole,
            (Some(ranges), Some(base)) => Source::Changes { base: base.manifest.part(part)?.clone(), ranges },
            (Some(_), None) => return Err(Error::failed(format!("the VMM saved only some of the {part}"))),
        };
        parts.push(StagedPart { part, path, source });
    }
    Ok(Staged { parts, paused: start.elapsed(), flat })
}

/// Moves the paused guest to a new process that maps the capture, and returns the former process.
async fn move_to_new_process(vm: &mut Driver, capture: Lease) -> Result<Process> {
    let machine = vm.running()?.machine.successor(capture).await?;
    let mut draft = vm.recorder.draft().await;
    if let Lifecycle::Running { process, .. } = &mut draft.record.lifecycle {
        *process = machine.process().identity().clone();
    }
    draft.commit().await?;
    machine.process().keep();
    failpoint("remap.committed").unwrap_or_default();
    let former = std::mem::replace(&mut vm.running()?.machine, machine);
    vm.publish();
    Ok(former.process().clone())
}

/// Stores the staged files of a guest that is not running meanwhile.
pub async fn store(vm: &Driver, staged: &Staged, cause: Cause) -> Result<Stored> {
    describe(vm, staged, cause, compress(vm.chunks()?, staged).await)
}

/// Compresses staged files into the chunk store, and returns their manifest.
async fn compress(chunks: Arc<Chunks>, staged: &Staged) -> Result<(Digest, Ingest)> {
    let parts = staged.parts.clone();
    host::blocking(move || {
        let ingest = chunks.ingest()?;
        let mut trees = Vec::new();
        for StagedPart { part, path, source } in &parts {
            trees.push((*part, ingest.put(path, source)?));
        }
        let manifest = ingest.finish(&Manifest::new(trees))?;
        failpoint("capture.stored")?;
        Ok((manifest, ingest))
    })
    .await
}

/// Makes the record of what was compressed. After a failure, it has the chunks that were written collected.
fn describe(
    vm: &Driver,
    staged: &Staged,
    cause: Cause,
    compressed: Result<(Digest, Ingest)>,
) -> Result<Stored> {
    let record = vm.record();
    let (manifest, ingest) =
        compressed.inspect_err(|_| vm.services.housekeeper.note_garbage(&record.namespace))?;
    let depth = if staged.machine_parts().is_empty() { Depth::Disk } else { Depth::Full };
    let mut snapshot = new_snapshot(vm, manifest, depth, cause);
    snapshot.written_bytes = ingest.written_bytes();
    snapshot.paused_ms = millis(staged.paused);
    if let Some(running) = &vm.running {
        snapshot.origin = Arc::new(running.machine.origin(&record.machine));
    }
    Ok(Stored { record: snapshot, ingest })
}

/// The record of a snapshot that is taken now.
pub fn new_snapshot(vm: &Driver, manifest: Digest, depth: Depth, cause: Cause) -> SnapshotRecord {
    let record = vm.record();
    let clock = &vm.shared.clock;
    SnapshotRecord {
        id: SnapshotId::from_random(host::random()),
        vm: vm.id.clone(),
        manifest,
        depth,
        cause,
        created_at: host::now(),
        frozen_at: record.lifecycle.asleep().map(|asleep| clock.date_of(asleep.captured_at)),
        kept: cause.is_kept(),
        since: clock.now(),
        retain: None,
        written_bytes: 0,
        paused_ms: 0.0,
        origin: Arc::new(Origin::without_host(record.machine.as_ref().clone())),
    }
}

/// Sets the paused guest's disk aside: as a reflink, or else only the chunks that differ from `base`.
fn stage_disk(chunks: &Arc<Chunks>, directory: &Path, base: Option<Tree>) -> Result<StagedPart> {
    let path = directory.join("captured.disk");
    let disk = files::open(&directory.join(runtime::DISK_FILE))?;
    let staged = files::create(&path)?;
    if sparse::reflink(&disk, &staged) {
        return Ok(StagedPart { part: Part::Disk, path, source: Source::Whole });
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
    Ok(StagedPart { part: Part::Disk, path, source: Source::Changes { base, ranges } })
}
