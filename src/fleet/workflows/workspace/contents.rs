//! Lists a guest's workspace, and reads or restores a snapshot of one.

use std::sync::Arc;

use super::listing::{self, Listed, Step};
use crate::fleet::request::{ArchiveStep, Request};
use crate::fleet::shared::Shared;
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
    pub(super) chunks: Arc<Chunks>,
    pub(super) files: Tree,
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

pub(super) fn too_large(limit: &str) -> Error {
    Error::exhausted(format!("{WORKSPACE} holds more than {limit}"))
        .hint("a full snapshot, which has no such limit")
}

/// Fails unless the snapshot is one of this VM's workspace.
pub fn find_manifest(shared: &Shared, vm: &VmId, id: &SnapshotId) -> Result<Digest> {
    let name = shared.registry.record(vm)?.full_name();
    match shared.registry.read(vm, |entry| entry.snapshot(id).cloned()).flatten() {
        Some(snapshot) if snapshot.depth == Depth::Workspace => Ok(snapshot.manifest),
        Some(_) => Err(Error::conflict(format!("{id} is not a workspace snapshot"))
            .hint(format!("torpor restore {name} --snapshot {id}, which rolls the whole VM back"))),
        None => Err(Error::not_found(format!("it has no snapshot {}", text::quote(id.as_str())))
            .hint(format!("torpor snapshots {name}"))),
    }
}

impl Workspace {
    pub(in crate::fleet) async fn open(shared: &Shared, vm: &VmId, id: &SnapshotId) -> Result<Self> {
        let manifest = find_manifest(shared, vm, id)?;
        let record = shared.registry.record(vm)?;
        if record.is_away() {
            shared.send(vm, Request::Archive(ArchiveStep::Fetch)).await?;
        }
        let chunks = shared.store.chunks(&record.namespace)?;
        host::blocking(move || {
            let manifest = chunks.manifest(&manifest)?;
            let listing = manifest.part(Part::Listing)?;
            let listing = listing::decode(&chunks.read_range(listing, 0..listing.length)?)?;
            Ok(Self { files: manifest.part(Part::Files)?.clone(), chunks, listing })
        })
        .await
    }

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
