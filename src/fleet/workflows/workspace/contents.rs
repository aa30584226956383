//! Lists a guest's workspace, and reads or restores a snapshot of one.

use std::sync::Arc;

use super::index::{Report, name_bytes};
use super::listing::{self, Listed, Step};
use crate::fleet::request::{ArchiveStep, Request};
use crate::fleet::shared::Shared;
use crate::guest::{Change, FileEntry, FileKind, FileRequest, Files, Guest};
use crate::host::digest::Digest;
use crate::host::{self, sparse};
use crate::model::*;
use crate::store::{Chunks, Part, Tree};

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
async fn list_workspace(files: &mut Files) -> Result<Vec<FileEntry>> {
    files.send(&FileRequest::List(WORKSPACE.into())).await?;
    let mut entries = Vec::new();
    let mut names = 0;
    while let Some(entry) = files.entry().await? {
        names += name_bytes(&entry);
        entries.push(entry);
        check_count(entries.len(), names)?;
    }
    Ok(entries)
}

/// Lists the whole workspace without the guest's journal.
pub(super) async fn report_everything(files: &mut Files) -> Result<Report> {
    Ok(Report { replaced: vec![String::new()], entries: list_workspace(files).await? })
}

/// Asks the guest's journal what has changed. `FileRequest::Changes` explains `since` and `next`.
pub(super) async fn report_changes(
    files: &mut Files,
    since: Option<String>,
    next: Option<String>,
) -> Result<Report> {
    if !files.has_journal() {
        return report_everything(files).await;
    }
    files.send(&FileRequest::Changes { root: WORKSPACE.into(), since, next }).await?;
    let mut report = Report::default();
    let mut names = 0;
    let mut has_restarted = false;
    while let Some(change) = files.change().await? {
        match change {
            // The guest may find part of the way through that it has to list everything.
            Change::Replaced(path) if path.is_empty() && !has_restarted => {
                report = Report { replaced: vec![path], entries: Vec::new() };
                names = 0;
                has_restarted = true;
            }
            Change::Replaced(path) => {
                names += path.len();
                report.replaced.push(path);
            }
            Change::Entry(entry) => {
                names += name_bytes(&entry);
                report.entries.push(entry);
            }
        }
        check_count(report.entries.len().max(report.replaced.len()), names)?;
    }
    Ok(report)
}

pub(super) fn check_count(entries: usize, name_bytes: usize) -> Result<()> {
    if entries > MOST_ENTRIES || name_bytes > MOST_NAME_BYTES {
        return Err(too_large(&format!("{MOST_ENTRIES} entries, or 64 MiB of names")));
    }
    Ok(())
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
                Step::Put(listed) => self.put(listed, &mut files).await?,
            }
        }
        files.ask(&FileRequest::Flush).await
    }

    async fn put(&self, Listed { entry, offset, .. }: &Listed, files: &mut Files) -> Result<()> {
        let size = if entry.kind == FileKind::File { entry.size } else { 0 };
        let whole = *offset..offset + size;
        let ranges = if size > READ_AT_ONCE && files.puts_sparse() {
            let ranges = tokio::task::block_in_place(|| self.chunks.data_ranges(&self.files, whole))?;
            let data = ranges.iter().map(|range| range.start - offset..range.end - offset).collect();
            files.send(&FileRequest::PutSparse { entry: entry.clone(), data }).await?;
            ranges
        } else {
            files.send(&FileRequest::Put(entry.clone())).await?;
            vec![whole]
        };
        for range in ranges {
            for piece in sparse::pieces(range, READ_AT_ONCE) {
                let bytes = tokio::task::block_in_place(|| self.chunks.read_range(&self.files, piece))?;
                files.send_bytes(bytes.into()).await?;
            }
        }
        Ok(())
    }
}
