//! Takes a workspace snapshot. Only files that changed since the VM's last one cross the channel.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::contents::{WORKSPACE, Workspace, list_workspace, too_large};
use super::listing::{self, Listed, Room, is_untouched};
use crate::fleet::capacity::quota;
use crate::fleet::per_vm::PerVm;
use crate::fleet::request::{Connect, Connection, Request, WorkspaceSnapshot};
use crate::fleet::services::Services;
use crate::guest::{FileEntry, FileKind, FileRequest, Files, Find, Want};
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::{self, files, sparse};
use crate::model::idle::WakeCause;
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

pub struct WorkspaceCapturer {
    services: Arc<Services>,
    /// Each snapshot builds on the one before, so a VM takes one at a time.
    turns: PerVm<tokio::sync::Mutex<()>>,
}

impl WorkspaceCapturer {
    pub fn new(services: Arc<Services>) -> Self {
        Self { services, turns: PerVm::default() }
    }

    /// Wakes the VM if it sleeps. The guest is never paused, so this is not one instant's state.
    ///
    /// Older snapshots of the same cause may go to make room, but never `spare`.
    pub async fn capture(&self, vm: &VmId, cause: Cause, spare: Option<SnapshotId>) -> Result<Snapshot> {
        let shared = &self.services.shared;
        let name = shared.registry.record(vm)?.full_name();
        let turn = self.turns.get_or_insert(vm, Default::default);
        let _turn = turn.lock().await;
        let _awake = shared.idle_tracker(vm).keep_awake("a workspace snapshot".into());
        let mut taken = self.try_capture(vm, &name.namespace, cause, spare.clone()).await;
        // The VM was put to sleep meanwhile, or the snapshot that this one builds on is pruned or damaged.
        if taken
            .as_ref()
            .is_err_and(|error| matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Damaged))
        {
            taken = self.try_capture(vm, &name.namespace, cause, spare).await;
        }
        taken.map_err(|error| {
            self.services.housekeeper.note_garbage(&name.namespace);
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
        let shared = &self.services.shared;
        quota::check_storage(shared, namespace)?;
        let connect = Request::Connect(Connect::waking(WakeCause::Command));
        let guest = shared.ask::<Connection>(vm, connect).await?.guest;
        let mut guest_files = guest.files(Some("/".into())).await?;
        let mut present = list_workspace(&mut guest_files).await?;
        present.retain(|entry| entry.kind != FileKind::Other);
        let (base_id, base) = self.latest_sound_snapshot(vm).await.unzip();
        let (known, files) = base.map(|base| (base.listing, base.files)).unwrap_or_default();
        let (listing, staging) = self.stage(&mut guest_files, present, known).await?;
        drop(guest_files);

        let chunks = shared.store.chunks(namespace)?;
        let scratch = shared.settings().home.clone();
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
        let stored = WorkspaceSnapshot { manifest, ingest, base: base_id, cause, spare };
        shared.ask(vm, Request::AddWorkspaceSnapshot(Box::new(stored))).await
    }

    /// A snapshot that cannot be read is not built on, so every file crosses the channel again.
    async fn latest_sound_snapshot(&self, vm: &VmId) -> Option<(SnapshotId, Workspace)> {
        let shared = &self.services.shared;
        let latest = shared.registry.read(vm, |entry| {
            entry.snapshots().rfind(|snapshot| snapshot.depth == Depth::Workspace).cloned()
        })??;
        let workspace = Workspace::open(shared, vm, &latest.id).await.ok()?;
        tokio::task::block_in_place(|| workspace.chunks.sound_manifest(&latest.manifest)).ok()??;
        Some((latest.id, workspace))
    }

    async fn stage(
        &self,
        guest: &mut Files,
        present: Vec<FileEntry>,
        known: Vec<Listed>,
    ) -> Result<(Vec<Listed>, Staging)> {
        let settings = self.services.shared.settings();
        let config = &settings.config.store;
        let total = present.iter().fold(0, |sum, entry| entry.size.saturating_add(sum));
        if total > config.workspace_limit.0 {
            return Err(past_limit(config.workspace_limit));
        }
        let mut known: HashMap<String, Listed> =
            known.into_iter().map(|listed| (listed.entry.path.clone(), listed)).collect();
        let mut listing = Vec::new();
        let mut to_read = Vec::new();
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
        let free = files::free_bytes(&settings.home)?;
        if free < needed {
            let error =
                Error::exhausted(format!("the snapshot needs {} and {} is free", Size(needed), Size(free)));
            return Err(error.hint("torpor prune"));
        }
        let mut staging = Staging {
            file: tempfile::tempfile_in(&settings.home).context("cannot stage the files")?,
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
        let offset = self.room.take(entry.size);
        let mut size = 0;
        let mut hasher = blake3::Hasher::new();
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
        let length = base.length.max(self.room.end);
        let mut ranges = sparse::Ranges::new();
        self.changed.retain(|range| !range.is_empty());
        self.changed.sort_by_key(|range| range.start);
        for range in self.changed {
            sparse::push_range(&mut ranges, range);
        }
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
