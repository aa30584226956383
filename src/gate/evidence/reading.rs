//! Reads a guest's files for comparison, at a cost that does not grow with the size of large ones.

use crate::guest::{FileEntry, FileKind, Files, Find, Found, Want};
use crate::host::digest::Digest;
use crate::model::Result;

/// A larger file is known by its size and its times.
const LARGEST_HASHED: u64 = 128 << 20;
/// Paths are read in batches of this size, so that one request stays small in the guest's memory.
const READ_AT_ONCE: usize = 2000;

pub const ENTRIES: Want = Want { digest: false, content: 0, database: 0, total: 0 };
pub const DIGESTS: Want = Want { digest: true, ..ENTRIES };
pub const CONTENTS: Want = Want { content: 256 << 10, database: 16 << 20, total: 32 << 20, ..DIGESTS };

/// One answer for each path, in order.
pub async fn read_files(
    files: &mut Files,
    paths: &[(String, Find)],
    want: Want,
) -> Result<Vec<Option<Found>>> {
    let mut found = Vec::new();
    for batch in paths.chunks(READ_AT_ONCE) {
        found.extend(files.read(batch, ENTRIES).await?);
    }
    // An answer that was not asked for its content must not read as an empty file.
    for file in found.iter_mut().flatten() {
        file.content = None;
    }
    let is_readable =
        |index: &usize| found[*index].as_ref().is_some_and(|file| file.entry.size <= LARGEST_HASHED);
    let readable: Vec<usize> = (0..paths.len()).filter(is_readable).collect();
    if want.digest && !readable.is_empty() {
        let chosen: Vec<(String, Find)> = readable.iter().map(|&index| paths[index].clone()).collect();
        for (index, file) in readable.into_iter().zip(files.read(&chosen, want).await?) {
            found[index] = file;
        }
    }
    Ok(found)
}

pub fn exactly(paths: &[String]) -> Vec<(String, Find)> {
    paths.iter().map(|path| (path.clone(), Find::Exact)).collect()
}

/// What tells one state of a file from another. Its times count only if it has no digest, because a
/// file that was only touched is the same file.
pub fn fingerprint(found: Option<&Found>, with_entries: bool) -> Option<String> {
    let Found { entry, digest, .. } = found?;
    let FileEntry { path, kind, mode, owner, target, .. } = entry;
    let digest = match digest {
        _ if *kind == FileKind::Directory && !with_entries => None,
        None if *kind == FileKind::File => Some(format!("{:?}", (entry.size, entry.modified, &entry.stamp))),
        digest => digest.clone(),
    };
    let all = serde_json::to_vec(&(path, kind, mode, owner, target, digest)).unwrap_or_default();
    Some(format!("{:.32}", Digest::of(&all)))
}

pub fn is_directory(found: &Found) -> bool {
    found.entry.kind == FileKind::Directory
}
