//! Takes a workspace snapshot. Only files that changed since the VM's last one cross the channel.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::listing::{self, Listed, Room, is_untouched};
use super::{WORKSPACE, Workspace, list_workspace, too_large};
use crate::fleet::Fleet;
use crate::guest::{FileEntry, FileKind, FileRequest, Files, Find, Want};
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::{self, files, sparse};
use crate::model::units::Size;
use crate::model::*;
use crate::store::{Ingest, Manifest, Part, Source, Tree};

/// So that one request stays small in the guest's memory.
const READ_AT_ONCE: usize = 1000;

/// New content, each piece at its place in an unnamed file that no crash can leave behind.
struct Staging {
    file: File,
    room: Room,
    /// The places that were filled, or that are no longer in use.
    changed: Vec<Range<u64>>,
    /// How much more the workspace may hold.
    left: u64,
    limit: Size,
}

impl Fleet {
    /// Wakes the VM if it sleeps. The guest is never paused, so this is not one instant's state.
    ///
    /// Older ones of the same cause may go to make room, but never `spare`.
    pub async fn snapshot_workspace(
        self: &Arc<Self>,
        vm: &VmId,
        cause: Cause,
        spare: Option<SnapshotId>,
    ) -> Result<Snapshot> {
        let name = self.vm(&vm.clone().into())?.full_name();
        let turn = self.roster.lock().find(&vm.clone().into())?.workspace_turn.clone();
        let (_turn, _awake) = (turn.lock().await, self.keep_awake(vm, "a workspace snapshot"));
        let taken = match self.try_capture(vm, &name.namespace, cause, spare.clone()).await {
            // The VM was put to sleep meanwhile, or the snapshot that this one builds on is pruned or damaged.
            Err(error) if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Damaged) => {
                self.try_capture(vm, &name.namespace, cause, spare.clone()).await
            }
            outcome => outcome,
        };
        taken.map_err(|error| {
            self.housekeeping.note_change(&name.namespace, true);
            error
                .context(format!("cannot capture the workspace of {name}"))
                .safe("its files were not changed")
        })
    }

    async fn try_capture(
        &self,
        vm: &VmId,
        namespace: &Name,
        cause: Cause,
        spare: Option<SnapshotId>,
    ) -> Result<Snapshot> {
        self.check_storage_quota(namespace)?;
        let mut guest = self.guest(&vm.clone().into()).await?.files(Some("/".into())).await?;
        let mut present = list_workspace(&mut guest).await?;
        present.retain(|entry| entry.kind != FileKind::Other);
        let (base_id, base) = self.latest_workspace(vm).await.unzip();
        let (known, files) = base.map(|base| (base.listing, base.files)).unwrap_or_default();
        let (listing, staging) = self.stage(&mut guest, present, known).await?;
        drop(guest);

        let (chunks, scratch) = (self.store.chunks(namespace)?, self.settings.home.clone());
        let (manifest, ingest) = host::blocking(move || {
            let ingest = chunks.ingest()?;
            let parts = [
                (Part::Files, staging.store(&ingest, files)?),
                (Part::Listing, store_listing(&ingest, &listing, scratch)?),
            ];
            Ok((ingest.finish(&Manifest::new(parts))?, ingest))
        })
        .await?;
        failpoint("workspace.stored")?;
        // The ingest holds off the collector until the commit, even if this future is dropped.
        let commit = move |vm: &mut crate::fleet::driver::Driver| {
            vm.add_workspace(manifest, &ingest, base_id, cause, spare)
        };
        self.call(&vm.clone().into(), |vm| Box::pin(async { commit(vm) })).await
    }

    async fn latest_workspace(&self, vm: &VmId) -> Option<(SnapshotId, Workspace)> {
        let latest = {
            let roster = self.roster.lock();
            roster
                .entries
                .get(vm)?
                .snapshots
                .iter()
                .rfind(|it| it.record.depth == Depth::Workspace)?
                .record
                .clone()
        };
        let workspace = self.open_workspace(vm, &latest.id).await.ok()?;
        tokio::task::block_in_place(|| workspace.chunks.sound_manifest(&latest.manifest)).ok()??;
        Some((latest.id, workspace))
    }

    async fn stage(
        &self,
        guest: &mut Files,
        present: Vec<FileEntry>,
        known: Vec<Listed>,
    ) -> Result<(Vec<Listed>, Staging)> {
        let config = &self.settings.config.store;
        let total = present.iter().fold(0, |sum, entry| entry.size.saturating_add(sum));
        if total > config.workspace_limit.0 {
            return Err(past_limit(config.workspace_limit));
        }
        let mut known: HashMap<String, Listed> =
            known.into_iter().map(|it| (it.entry.path.clone(), it)).collect();
        let (mut listing, mut to_read) = (Vec::new(), Vec::new());
        for entry in present {
            if entry.kind != FileKind::File {
                listing.push(Some(Listed { entry: FileEntry { size: 0, ..entry }, digest: None, offset: 0 }));
            } else if known.get(&entry.path).is_some_and(|was| is_untouched(&was.entry, &entry)) {
                listing.push(known.remove(&entry.path));
            } else {
                to_read.push((listing.len(), entry));
                listing.push(None);
            }
        }
        let new: u64 = to_read.iter().map(|(_, entry)| entry.size).sum();
        // Staged and then packed, and each staged file takes at least a block.
        let needed = 2 * new + 4096 * to_read.len() as u64 + config.reserve.0;
        let free = files::free_bytes(&self.settings.home)?;
        if free < needed {
            let error =
                Error::exhausted(format!("the snapshot needs {} and {} is free", Size(needed), Size(free)));
            return Err(error.hint("torpor prune"));
        }
        let mut staging = Staging {
            file: tempfile::tempfile_in(&self.settings.home).context("cannot stage the files")?,
            room: Room::around(listing.iter().flatten().map(Listed::place)),
            changed: known.values().map(Listed::place).collect(),
            left: config.workspace_limit.0 - (total - new),
            limit: config.workspace_limit,
        };
        for batch in to_read.chunks(READ_AT_ONCE) {
            let paths = batch.iter().map(|(_, entry)| (format!("{WORKSPACE}/{}", entry.path), Find::Exact));
            let want = Want { content: u64::MAX, total: u64::MAX, ..Want::default() };
            guest.send(&FileRequest::Read { paths: paths.collect(), want }).await?;
            for (at, listed) in batch {
                listing[*at] = staging.receive(guest, &listed.path).await?;
            }
        }
        Ok((listing.into_iter().flatten().collect(), staging))
    }
}

fn past_limit(limit: Size) -> Error {
    too_large(&format!("{limit}, which is store.workspace_limit"))
}

impl Staging {
    /// Nothing for a file that has gone, or has become something else, since it was listed.
    async fn receive(&mut self, guest: &mut Files, path: &str) -> Result<Option<Listed>> {
        let Some(entry) = guest.entry().await? else { return Ok(None) };
        if entry.kind != FileKind::File {
            return guest.content(|_| Ok(())).await.map(|_| None);
        }
        self.left = self.left.checked_sub(entry.size).ok_or_else(|| past_limit(self.limit))?;
        let (offset, mut size, mut hasher) = (self.room.take(entry.size), 0, blake3::Hasher::new());
        let write = |piece: &[u8]| {
            if size + piece.len() as u64 > entry.size {
                return Err(Error::failed("the guest sent more of a file than it has"));
            }
            tokio::task::block_in_place(|| self.file.write_all_at(piece, offset + size))
                .context("cannot stage a file")?;
            size += piece.len() as u64;
            hasher.update(piece);
            Ok(())
        };
        guest.content(write).await?;
        let entry = FileEntry { path: path.into(), size, target: None, ..entry };
        let listed = Listed { entry, digest: Some(Digest(hasher.finalize().into())), offset };
        self.changed.push(listed.place());
        Ok(Some(listed))
    }

    fn store(mut self, ingest: &Ingest, base: Tree) -> Result<Tree> {
        let (length, mut ranges) = (base.length.max(self.room.end), sparse::Ranges::new());
        self.changed.retain(|range| !range.is_empty());
        self.changed.sort_by_key(|range| range.start);
        self.changed.into_iter().for_each(|range| sparse::push_range(&mut ranges, range));
        self.file.set_len(length)?;
        ingest.put(&path_of(&self.file), &Source::Changes { base: Tree { length, ..base }, ranges })
    }
}

fn store_listing(ingest: &Ingest, listing: &[Listed], scratch: PathBuf) -> Result<Tree> {
    let file = tempfile::tempfile_in(scratch)?;
    file.write_all_at(&listing::encode(listing)?, 0).context("cannot stage the listing")?;
    ingest.put(&path_of(&file), &Source::Whole)
}

fn path_of(unnamed: &File) -> PathBuf {
    format!("/proc/self/fd/{}", unnamed.as_raw_fd()).into()
}
