//! Reclaims the space of objects that no snapshot leads to, while ingests and reads go on.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Weak;

use super::index::{Object, Pack, Replace};
use super::pack::{self, Codec, PackId, PackWriter};
use super::{Chunks, Key, key};
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::files;
use crate::model::{Context, ErrorKind, Result};
use crate::store::reserve::Purpose;

/// Packs below this size are merged once there are more than `MOST_SMALL_PACKS` of them.
const SMALL_BYTES: u64 = pack::FULL_BYTES / 8;
const MOST_SMALL_PACKS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reclaim {
    /// Rewrites a pack only when a quarter of it is dead, so that a few bytes never cost a large copy.
    Worthwhile,
    Everything,
    /// Changes nothing, and says what `Everything` would free.
    DryRun,
}

#[derive(Default)]
struct PackUsage {
    live_bytes: u64,
    has_damage: bool,
}

impl Chunks {
    /// Deletes unreachable objects, and returns the bytes freed. `roots` lists the manifests in the catalog.
    pub fn collect(&self, roots: impl FnOnce() -> Vec<Digest>, reclaim: Reclaim) -> Result<u64> {
        let _collecting = self.collecting.lock();
        {
            let mut pins = self.pins.lock();
            pins.held = Some(pins.ingests.iter().filter_map(Weak::upgrade).collect());
        }
        let freed = self.mark(&roots()).and_then(|live| self.sweep(&live, reclaim));
        self.pins.lock().held = None;
        freed
    }

    /// Finds the live objects. Fails if any manifest or index block is unreadable, since it might lead to any.
    fn mark(&self, roots: &[Digest]) -> Result<HashSet<Key>> {
        let mut live = HashSet::new();
        let mut seen = HashSet::new();
        let mut codec = Codec::default();
        for root in roots.iter().collect::<HashSet<&Digest>>() {
            live.insert(key(root));
            for block in self.manifest(root)?.blocks().filter(|block| seen.insert(**block)) {
                live.insert(key(block));
                live.extend(self.block(&mut codec, Some(block))?.chunks().map(key));
            }
        }
        Ok(live)
    }

    fn sweep(&self, live: &HashSet<Key>, reclaim: Reclaim) -> Result<u64> {
        // Packs that appear from here on are not counted in full, so they are left alone.
        let packs = {
            let mut index = self.index.lock();
            index.reconcile()?;
            index.packs()?
        };
        let mut usages = HashMap::<PackId, PackUsage>::new();
        let mut last = None;
        loop {
            let mut index = self.index.lock();
            let page = index.page_after(last)?;
            let Some(end) = page.last() else { break };
            last = Some(end.digest);
            let pinned = self.pins.lock().held.clone().unwrap_or_default();
            let is_kept = |object: &Object| {
                live.contains(&key(&object.digest))
                    || pinned.iter().any(|set| set.lock().contains(&key(&object.digest)))
            };
            let (kept, dead): (Vec<Object>, Vec<Object>) = page.into_iter().partition(is_kept);
            if reclaim != Reclaim::DryRun {
                index.forget(&dead)?;
            }
            for object in kept {
                let usage = usages.entry(object.location.pack).or_default();
                usage.live_bytes += u64::from(object.location.length);
                usage.has_damage |= object.damaged;
            }
            parking_lot::MutexGuard::unlock_fair(index);
        }

        let live_bytes = |pack: &Pack| usages.get(&pack.id).map_or(0, |usage| usage.live_bytes);
        let crowded = packs.iter().filter(|pack| pack.bytes < SMALL_BYTES).count() > MOST_SMALL_PACKS;
        let is_due = |pack: &Pack| {
            let dead = pack.bytes.saturating_sub(pack::MAGIC_BYTES + live_bytes(pack));
            let enough = if reclaim == Reclaim::Worthwhile { pack.bytes / 4 } else { 0 };
            let is_whole = !usages.get(&pack.id).is_some_and(|usage| usage.has_damage);
            is_whole && (dead > enough || (crowded && pack.bytes < SMALL_BYTES))
        };
        let mut due: Vec<Pack> = packs.iter().copied().filter(is_due).collect();
        // The emptiest first: on a full disk they make the room that the others need.
        due.sort_by_key(live_bytes);
        let mut freed = 0;
        for group in groups(&due, live_bytes) {
            let moved: u64 = group.iter().map(live_bytes).sum();
            freed += match (reclaim, moved) {
                (Reclaim::DryRun, 0) => total_bytes(group),
                (Reclaim::DryRun, _) => total_bytes(group).saturating_sub(pack::MAGIC_BYTES + moved),
                _ => self.compact_what_fits(group, moved > 0).context("cannot compact the store")?,
            };
        }
        self.index.lock().checkpoint()?;
        Ok(freed)
    }

    /// Compacts `packs` together, or one by one if the disk is too full for that. Returns the bytes freed.
    fn compact_what_fits(&self, packs: &[Pack], has_live_objects: bool) -> Result<u64> {
        let (directory, reserve) = {
            let index = self.index.lock();
            (index.packs_directory.clone(), index.reserve.clone())
        };
        let copy = || if has_live_objects { self.copy_live_objects(&directory, packs) } else { Ok(0) };
        // The reserve is not filled again until the old packs are gone, and have paid for the new one.
        let compacted = reserve.with_room(Purpose::Compaction, || {
            let written = copy()?;
            packs.iter().try_for_each(|pack| self.index.lock().remove_pack(pack.id))?;
            Ok(total_bytes(packs).saturating_sub(written))
        });
        match compacted {
            Err(error) if error.kind == ErrorKind::Exhausted && has_live_objects => {
                if packs.len() > 1 {
                    return packs.chunks(1).map(|pack| self.compact_what_fits(pack, true)).sum();
                }
                tracing::warn!("a pack is left as it is until there is room to compact it: {error}");
                Ok(0)
            }
            compacted => compacted,
        }
    }

    /// Copies what is alive in `packs` to a new pack, and returns that pack's size.
    fn copy_live_objects(&self, directory: &Path, packs: &[Pack]) -> Result<u64> {
        let mut writer = PackWriter::new(directory)?;
        let mut codec = Codec::default();
        for pack in packs {
            let objects = self.index.lock().objects_in(pack.id)?;
            // An earlier try may have emptied this pack, and deleted it.
            if objects.is_empty() {
                continue;
            }
            let file = files::open(&pack::path(directory, pack.id))?;
            for object in &objects {
                let record = pack::read_record(&file, object.location)?;
                // A damaged record stays where it is, so that putting its pack back from a backup mends it.
                if let Err(error) = codec.decode(&object.digest, &record) {
                    self.index.lock().set_damaged(object, true)?;
                    return Err(error.context(format!("chunk {:.16}", object.digest)).hint("torpor verify"));
                }
                writer.append(object.digest, &record)?;
            }
        }
        writer.sync()?;
        let written = writer.bytes;
        self.index.lock().add(writer, Replace::All)?;
        files::sync(directory)?;
        failpoint("compact.copied")?;
        Ok(written)
    }
}

fn total_bytes(packs: &[Pack]) -> u64 {
    packs.iter().map(|pack| pack.bytes).sum()
}

/// Runs of packs whose live objects fill about one new pack. Those with none form a run of their own.
fn groups(packs: &[Pack], live_bytes: impl Fn(&Pack) -> u64) -> Vec<&[Pack]> {
    let mut filled = 0;
    let same_group = |previous: &Pack, next: &Pack| {
        filled += live_bytes(previous);
        let fits = filled + live_bytes(next) <= pack::FULL_BYTES && (filled > 0 || live_bytes(next) == 0);
        if !fits {
            filled = 0;
        }
        fits
    };
    packs.chunk_by(same_group).collect()
}
