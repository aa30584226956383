//! Moves a VM's workspace from its old disk to the empty disk of a guest on another image.
//!
//! The old disk is read by a guest that has just booted it. No workload changes the files meanwhile, the
//! agent is the current one, and a failed VM is treated like any other. Between the two guests the contents
//! wait in a file that has no name, so a crash leaves nothing but the VM asleep in its snapshot.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use tokio::task::block_in_place;

use crate::fleet::capacity::DiskWatch;
use crate::fleet::vm::driver::Driver;
use crate::guest::{FileEntry, FileKind, FileRequest, Files, Guest, Piece};
use crate::host::failpoint::failpoint;
use crate::host::sparse;
use crate::model::units::MIB;
use crate::model::{Context, Error, Result, WORKSPACE};
use crate::runtime::{Instance, Runtime};
use crate::store::MachineSpec;

/// The bound on what is held in memory: the entries, their names, and the places of their holes.
const MOST_LISTING_BYTES: usize = 512 << 20;
const FILES_AT_ONCE: usize = 256;
/// The host's free space is looked at again after this much.
const ROOM_STEP: u64 = 16 * MIB;

/// Ends `old`, and returns a guest on `machine` that has its workspace.
pub async fn carry_workspace(
    vm: &Driver,
    old: Instance,
    runtime: &dyn Runtime,
    machine: &MachineSpec,
) -> Result<Instance> {
    let mut copy = WorkspaceCopy {
        entries: Vec::new(),
        contents: tempfile::tempfile_in(vm.directory()).context("cannot make a scratch file")?,
        content_bytes: 0,
        most_content_bytes: machine.disk_bytes,
        listing_bytes: 0,
    };
    let read = vm.interruptible(copy.read_from(&old.guest, &vm.services.disk)).await;
    old.machine.process().kill().await;
    read.with_context(|| format!("cannot read its {WORKSPACE}"))?;
    drop(old);
    vm.clear_directory();
    failpoint("reimage.read")?;

    vm.services.disk.check_room_for_files(copy.content_bytes)?;
    let new = runtime.create(machine, &vm.directory()).await?;
    if let Err(error) = vm.interruptible(copy.write_to(&new.guest)).await {
        new.machine.process().kill().await;
        return Err(error.context(format!("cannot write {WORKSPACE} on the new image")));
    }
    Ok(new)
}

struct WorkspaceCopy {
    /// Parents first, starting with the workspace itself.
    entries: Vec<Copied>,
    /// The data of the regular files end to end, in the order of `entries`.
    contents: File,
    content_bytes: u64,
    most_content_bytes: u64,
    listing_bytes: usize,
}

struct Copied {
    entry: FileEntry,
    /// The parts of a regular file that are not holes.
    data: Vec<Range<u64>>,
    /// An earlier name of the same file.
    original: Option<String>,
}

impl Copied {
    fn has_contents(&self) -> bool {
        self.entry.kind == FileKind::File && self.original.is_none()
    }
}

impl WorkspaceCopy {
    async fn read_from(&mut self, guest: &Guest, disk: &DiskWatch) -> Result<()> {
        let mut files = guest.files(Some("/".into())).await?;
        self.list(&mut files).await?;
        let wanted =
            Vec::from_iter((0..self.entries.len()).filter(|&index| self.entries[index].has_contents()));
        for batch in wanted.chunks(FILES_AT_ONCE) {
            let paths = batch.iter().map(|&index| format!("{WORKSPACE}/{}", self.entries[index].entry.path));
            files.request_whole(Vec::from_iter(paths).into_iter()).await?;
            for &index in batch {
                self.entries[index].data = self.read_contents(&mut files, disk).await?;
            }
        }
        Ok(())
    }

    async fn list(&mut self, files: &mut Files) -> Result<()> {
        files.send(&FileRequest::List(WORKSPACE.into())).await?;
        let mut first_names = HashMap::new();
        while let Some(entry) = files.entry().await? {
            let names = entry.path.len() + entry.target.as_ref().map_or(0, String::len);
            self.count_towards_listing(size_of::<Copied>() + 2 * names)?;
            // The image and the disk number their inodes apart, so the number alone does not identify a file.
            let identity = entry.inode.map(|inode| (inode, entry.modified));
            let first =
                identity.map(|identity| first_names.entry(identity).or_insert_with(|| entry.path.clone()));
            let original = first.filter(|first| **first != entry.path).cloned();
            if entry.kind != FileKind::Other {
                self.entries.push(Copied { entry, data: Vec::new(), original });
            }
        }
        Ok(())
    }

    fn count_towards_listing(&mut self, bytes: usize) -> Result<()> {
        self.listing_bytes += bytes;
        if self.listing_bytes > MOST_LISTING_BYTES {
            return Err(
                Error::exhausted("it holds too many files").hint("again, after packing some into an archive")
            );
        }
        Ok(())
    }

    /// Stores the next file that the guest sends, and returns where it has data.
    async fn read_contents(&mut self, files: &mut Files, disk: &DiskWatch) -> Result<Vec<Range<u64>>> {
        files.entry().await?.ok_or_else(|| Error::failed("a file vanished"))?;
        let mut data: Vec<Range<u64>> = Vec::new();
        let mut offset = 0u64;
        let take = |piece: Piece| {
            let range = offset..offset.saturating_add(piece.length());
            offset = range.end;
            let Piece::Data(bytes) = piece else { return Ok(()) };
            match data.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => {
                    self.count_towards_listing(size_of::<Range<u64>>())?;
                    data.push(range);
                }
            }
            block_in_place(|| self.store(bytes, disk))
        };
        files.sparse_content(take).await?;
        Ok(data)
    }

    fn store(&mut self, bytes: &[u8], disk: &DiskWatch) -> Result<()> {
        let total = self.content_bytes + bytes.len() as u64;
        if total > self.most_content_bytes {
            return Err(Error::exhausted("it is larger than the VM's disk").hint("a larger --disk"));
        }
        if total.div_ceil(ROOM_STEP) > self.content_bytes.div_ceil(ROOM_STEP) {
            disk.check_room_for_files(ROOM_STEP)?;
        }
        self.content_bytes = total;
        Ok(self.contents.write_all(bytes)?)
    }

    async fn write_to(&mut self, guest: &Guest) -> Result<()> {
        let mut files = guest.files(Some("/".into())).await?;
        if let Some(owner) = empty_workspace(&mut files).await? {
            self.hand_over_to(owner);
        }
        let mut offset = 0;
        for copied in &self.entries {
            let entry = copied.entry.clone();
            let request = match &copied.original {
                Some(original) => FileRequest::Link { path: entry.path, original: original.clone() },
                None if copied.has_contents() => FileRequest::PutSparse { entry, data: copied.data.clone() },
                None => FileRequest::Put(entry),
            };
            files.send(&request).await?;
            let length: u64 = copied.data.iter().map(|range| range.end - range.start).sum();
            for piece in sparse::pieces(offset..offset + length, MIB) {
                let mut bytes = vec![0; (piece.end - piece.start) as usize];
                block_in_place(|| self.contents.read_exact_at(&mut bytes, piece.start))?;
                files.send_bytes(bytes.into()).await?;
            }
            offset += length;
        }
        // Filling a directory has changed its time.
        for copied in self.entries.iter().filter(|copied| copied.entry.kind == FileKind::Directory) {
            files.send(&FileRequest::Put(copied.entry.clone())).await?;
        }
        files.ask(&FileRequest::Flush).await?;
        guest.sync().await
    }

    /// Gives what the workspace's former owner had to the new image's user, who could otherwise not write it.
    /// Root needs no such help.
    fn hand_over_to(&mut self, (user, group): (u32, u32)) {
        let Some((former_user, _)) = self.entries.first().map(|root| root.entry.owner) else { return };
        if user == 0 || user == former_user {
            return;
        }
        for copied in self.entries.iter_mut().filter(|copied| copied.entry.owner.0 == former_user) {
            copied.entry.owner = (user, group);
        }
    }
}

/// Removes what the new image has in the workspace, and returns the directory's owner.
async fn empty_workspace(files: &mut Files) -> Result<Option<(u32, u32)>> {
    files.send(&FileRequest::List(WORKSPACE.into())).await?;
    let mut owner = None;
    let mut children = Vec::new();
    let mut listing_bytes = 0;
    while let Some(entry) = files.entry().await? {
        listing_bytes += size_of::<String>() + entry.path.len();
        if listing_bytes > MOST_LISTING_BYTES {
            return Err(Error::exhausted("the image has too many files there"));
        }
        if entry.path.is_empty() {
            owner = Some(entry.owner);
        } else if !entry.path.contains('/') {
            children.push(entry.path);
        }
    }
    for child in children {
        files.send(&FileRequest::Remove(child)).await?;
    }
    Ok(owner)
}
