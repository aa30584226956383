//! Workspace snapshots: the files under `/workspace`, read through the guest while it runs on.
//!
//! The guest sets the pace, so none of this runs on the VM's task, but for the commit.

mod capture;
mod listing;

use std::sync::Arc;

use listing::Step;
pub use listing::{Listed, is_untouched};

use super::Fleet;
use crate::guest::{FileEntry, FileKind, FileRequest, Files, Guest};
use crate::host::digest::Digest;
use crate::host::{self, sparse};
use crate::model::*;
use crate::store::{Chunks, Part, Tree};

pub const WORKSPACE: &str = "/workspace";
const MOST_ENTRIES: usize = 250_000;
/// The length of all names and link targets together.
const MOST_NAME_BYTES: usize = 64 << 20;
const READ_AT_ONCE: u64 = 1 << 20;

/// A workspace snapshot, open for reading.
pub struct Workspace {
    chunks: Arc<Chunks>,
    files: Tree,
    /// Parents first. Paths are relative to the workspace.
    pub listing: Vec<Listed>,
}

/// What is under the workspace now.
pub async fn list_workspace(files: &mut Files) -> Result<Vec<FileEntry>> {
    files.send(&FileRequest::List(WORKSPACE.into())).await?;
    let (mut entries, mut name_bytes) = (Vec::new(), 0);
    while let Some(entry) = files.entry().await? {
        name_bytes += entry.path.len()
            + [&entry.target, &entry.stamp].into_iter().flatten().map(String::len).sum::<usize>();
        if entries.len() == MOST_ENTRIES || name_bytes > MOST_NAME_BYTES {
            return Err(too_large(&format!("{MOST_ENTRIES} entries, or 64 MiB of names")));
        }
        entries.push(entry);
    }
    Ok(entries)
}

fn too_large(limit: &str) -> Error {
    Error::exhausted(format!("{WORKSPACE} holds more than {limit}"))
        .hint("a full snapshot, which has no such limit")
}

impl Fleet {
    /// Fails unless the snapshot is one of this VM's workspace.
    pub fn workspace_manifest(&self, vm: &VmId, id: &SnapshotId) -> Result<(Name, Digest)> {
        let roster = self.roster.lock();
        let entry = roster.find(&vm.clone().into())?;
        let name = entry.record.full_name();
        match entry.snapshot(id).map(|held| &held.record) {
            Some(it) if it.depth == Depth::Workspace => Ok((name.namespace, it.manifest)),
            Some(_) => Err(Error::conflict(format!("{id} is not a workspace snapshot"))
                .hint(format!("torpor restore {name} --snapshot {id}, which rolls the whole VM back"))),
            None => Err(Error::not_found(format!("it has no snapshot {}", text::quote(id.as_str())))
                .hint(format!("torpor snapshots {name}"))),
        }
    }

    pub async fn open_workspace(&self, vm: &VmId, id: &SnapshotId) -> Result<Workspace> {
        let (namespace, manifest) = self.workspace_manifest(vm, id)?;
        if self.roster.lock().find(&vm.clone().into())?.record.is_away() {
            self.call(&vm.clone().into(), |vm| Box::pin(vm.bring_back())).await?;
        }
        let chunks = self.store.chunks(&namespace)?;
        host::blocking(move || {
            let manifest = chunks.manifest(&manifest)?;
            let (listing, files) = (manifest.part(Part::Listing)?, manifest.part(Part::Files)?.clone());
            let listing = listing::decode(&chunks.read_range(listing, 0..listing.length)?)?;
            Ok(Workspace { chunks, files, listing })
        })
        .await
    }
}

impl Workspace {
    pub fn content(&self, file: &Listed) -> Result<Vec<u8>> {
        tokio::task::block_in_place(|| {
            self.chunks.read_range(&self.files, file.offset..file.offset + file.entry.size)
        })
    }

    /// Makes a guest's workspace this one. A failure leaves each file whole, either old or new.
    pub async fn write_to(&self, guest: &Guest) -> Result<()> {
        let mut files = guest.files(Some("/".into())).await?;
        let present = list_workspace(&mut files).await?;
        for step in listing::plan(&present, &self.listing) {
            match step {
                Step::Remove(path) => files.send(&FileRequest::Remove(path.into())).await?,
                Step::Link { path, original } => {
                    files.send(&FileRequest::Link { path: path.into(), original: original.into() }).await?;
                }
                Step::Put(Listed { entry, offset, .. }) => {
                    files.send(&FileRequest::Put(entry.clone())).await?;
                    let size = if entry.kind == FileKind::File { entry.size } else { 0 };
                    for range in sparse::pieces(*offset..offset + size, READ_AT_ONCE) {
                        let piece =
                            tokio::task::block_in_place(|| self.chunks.read_range(&self.files, range))?;
                        files.send_bytes(piece.into()).await?;
                    }
                }
            }
        }
        files.ask(&FileRequest::Flush).await
    }
}
