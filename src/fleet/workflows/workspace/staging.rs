//! Brings a listing up to date, and gathers the content of the files that changed.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::contents::{check_count, too_large};
use super::index::Index;
use super::listing::Listed;
use crate::guest::{FileEntry, FileKind, Files, Piece};
use crate::host::digest::Digest;
use crate::host::settings::Settings;
use crate::host::{files, sparse};
use crate::model::WORKSPACE;
use crate::model::units::Size;
use crate::model::*;
use crate::store::{BLOCK_BYTES, CHUNK_BYTES, Chunks, Ingest, Source, Tree};

/// So that one request stays small in the guest's memory.
const READ_AT_ONCE: usize = 1000;
static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

pub struct Staging {
    /// New content, each piece at its place in an unnamed file that no crash can leave behind.
    file: File,
    /// The chunks of `file` that were written.
    written: sparse::Ranges,
    /// The places that were taken or given up. Whatever the base has there must go.
    cleared: Vec<Range<u64>>,
    limit: Size,
}

impl Staging {
    /// Applies `differences` to `index`, and reads each changed file from the guest.
    pub async fn gather(
        settings: &Settings,
        guest: &mut Files,
        index: &mut Index,
        differences: BTreeMap<String, Option<FileEntry>>,
    ) -> Result<Self> {
        let mut cleared = Vec::new();
        let mut to_read = Vec::new();
        let mut new_bytes = 0u64;
        for (path, entry) in differences {
            cleared.extend(index.remove(&path).map(|listed| listed.place()));
            match entry {
                Some(entry) if entry.kind == FileKind::File => {
                    new_bytes = new_bytes.saturating_add(entry.size);
                    to_read.push(entry);
                }
                Some(entry) => {
                    index.insert(Listed { entry: FileEntry { size: 0, ..entry }, digest: None, offset: 0 });
                }
                None => {}
            }
        }
        let config = &settings.config.store;
        let file = tempfile::tempfile_in(&settings.home).context("cannot stage the files")?;
        let mut staging = Self { file, written: Vec::new(), cleared, limit: config.workspace_limit };
        staging.check_limit(index, new_bytes)?;
        check_count(index.count() + to_read.len(), index.name_bytes)?;
        // Staged and then packed, and each staged file takes at least a block.
        let needed = 2 * new_bytes + 4096 * to_read.len() as u64 + config.reserve.0;
        let free = files::free_bytes(&settings.home)?;
        if free < needed {
            let error =
                Error::exhausted(format!("the snapshot needs {} and {} is free", Size(needed), Size(free)));
            return Err(error.hint("torpor prune"));
        }
        for batch in to_read.chunks(READ_AT_ONCE) {
            guest.request_whole(batch.iter().map(|entry| format!("{WORKSPACE}/{}", entry.path))).await?;
            for entry in batch {
                staging.receive(guest, entry, index).await?;
                check_count(index.count(), index.name_bytes)?;
            }
        }
        Ok(staging)
    }

    fn check_limit(&self, index: &Index, more_bytes: u64) -> Result<()> {
        if index.content_bytes.saturating_add(more_bytes) > self.limit.0 {
            return Err(too_large(&format!("{}, which is store.workspace_limit", self.limit)));
        }
        Ok(())
    }

    /// Adds nothing for a file that has gone, or has become something else, since it was listed.
    async fn receive(&mut self, guest: &mut Files, reported: &FileEntry, index: &mut Index) -> Result<()> {
        let Some(entry) = guest.entry().await? else { return Ok(()) };
        if entry.kind != FileKind::File {
            return guest.content(|_| Ok(())).await.map(drop);
        }
        self.check_limit(index, entry.size)?;
        let offset = index.room.take(entry.size);
        let mut size = 0;
        let mut hasher = blake3::Hasher::new();
        let take = |piece: Piece| {
            if piece.length() > entry.size - size {
                return Err(Error::failed("the guest sent more of a file than it has"));
            }
            tokio::task::block_in_place(|| self.write(&piece, offset + size, &mut hasher))?;
            size += piece.length();
            Ok(())
        };
        guest.sparse_content(take).await?;
        let taken_end = offset + entry.size.next_multiple_of(CHUNK_BYTES);
        // A file that was reported without a stamp may be mapped, and change while its stamp stays the same.
        let stamp = reported.stamp.as_ref().and(entry.stamp);
        let entry = FileEntry { path: reported.path.clone(), size, target: None, stamp, ..entry };
        let listed = Listed { entry, digest: Some(Digest(hasher.finalize().into())), offset };
        // The file may have shrunk while it was read.
        index.room.release(listed.place().end..taken_end);
        self.cleared.push(listed.place());
        index.insert(listed);
        Ok(())
    }

    fn write(&mut self, piece: &Piece, offset: u64, hasher: &mut blake3::Hasher) -> Result<()> {
        match *piece {
            Piece::Data(bytes) => {
                self.file.write_all_at(bytes, offset).context("cannot stage a file")?;
                hasher.update(bytes);
                let start = offset / CHUNK_BYTES * CHUNK_BYTES;
                let end = (offset + piece.length()).next_multiple_of(CHUNK_BYTES);
                match self.written.last_mut() {
                    Some(last) if (last.start..=last.end).contains(&start) => last.end = last.end.max(end),
                    _ => self.written.push(start..end),
                }
            }
            Piece::Hole(length) => {
                for part in sparse::pieces(0..length, ZEROS.len() as u64) {
                    hasher.update(&ZEROS[..(part.end - part.start) as usize]);
                }
            }
        }
        Ok(())
    }

    /// Lays the new content over `base`. The last file ends at `end`.
    pub fn store(self, chunks: &Chunks, ingest: &Ingest, base: Tree, end: u64) -> Result<Tree> {
        let base = Tree { length: base.length.max(end), ..base };
        let mut changed = self.written;
        for place in self.cleared {
            // A large place may be mostly holes, which need no clearing.
            if place.end - place.start > BLOCK_BYTES {
                changed.extend(chunks.data_ranges(&base, place)?);
            } else if !place.is_empty() {
                changed.push(place);
            }
        }
        changed.sort_by_key(|range| range.start);
        let mut ranges = sparse::Ranges::new();
        for range in changed {
            sparse::push_range(&mut ranges, range);
        }
        self.file.set_len(base.length)?;
        let path = PathBuf::from(format!("/proc/self/fd/{}", self.file.as_raw_fd()));
        ingest.put(&path, &Source::Changes { base, ranges })
    }
}
