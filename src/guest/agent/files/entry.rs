//! Walks a tree and describes its files, with names encoded so that any bytes survive JSON.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::time::{ClockId, clock_gettime};

use crate::Doing;
use crate::wire::{FileEntry, FileKind};

/// The last 256 code points of Unicode stand for raw bytes, starting at this one.
const FIRST_RAW_BYTE: u32 = 0x10_ff00;

pub fn encode(path: &Path) -> String {
    let raw = |byte: u8| char::from_u32(FIRST_RAW_BYTE + u32::from(byte));
    let mut text = String::new();
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
        for c in chunk.valid().chars() {
            if u32::from(c) < FIRST_RAW_BYTE {
                text.push(c);
            } else {
                text.extend(c.encode_utf8(&mut [0; 4]).bytes().filter_map(raw));
            }
        }
        text.extend(chunk.invalid().iter().copied().filter_map(raw));
    }
    text
}

pub fn decode(text: &str) -> PathBuf {
    let mut bytes = Vec::new();
    for c in text.chars() {
        match u32::from(c).checked_sub(FIRST_RAW_BYTE) {
            Some(byte) => bytes.push(byte as u8),
            None => bytes.extend(c.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    OsString::from_vec(bytes).into()
}

pub fn has_gone(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

type Visit<'a> = &'a mut dyn FnMut(&Path, &Metadata) -> io::Result<()>;

/// Visits parents before their children, in name order. No symbolic link is followed, except `root` itself.
pub fn walk(root: &Path, visit: Visit) -> io::Result<()> {
    walk_from(root, true, visit)
}

/// Like `walk`, but `root` is not followed either.
pub fn walk_without_following(root: &Path, visit: Visit) -> io::Result<()> {
    walk_from(root, false, visit)
}

/// A directory is read only after it has been visited.
fn walk_from(root: &Path, follows_root: bool, visit: Visit) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let metadata = if follows_root && path == root { path.metadata() } else { path.symlink_metadata() };
        let Some(metadata) = unless_gone(metadata, &path)? else { continue };
        visit(&path, &metadata)?;
        if metadata.is_dir() {
            let names = unless_gone(sorted_names(&path), &path)?.unwrap_or_default();
            pending.extend(names.iter().rev().map(|name| path.join(name)));
        }
    }
    Ok(())
}

fn sorted_names(directory: &Path) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(directory)?.map(|child| Ok(child?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

fn unless_gone<T>(outcome: io::Result<T>, path: &Path) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if has_gone(&error) => Ok(None),
        outcome => outcome.map(Some).doing(format_args!("cannot read {}", path.display())),
    }
}

pub fn describe(path: &Path, name: &Path, metadata: &Metadata) -> FileEntry {
    let kind = match metadata.mode() & libc::S_IFMT {
        libc::S_IFREG => FileKind::File,
        libc::S_IFDIR => FileKind::Directory,
        libc::S_IFLNK => FileKind::Symlink,
        libc::S_IFIFO => FileKind::Fifo,
        _ => FileKind::Other,
    };
    // A file that changed in this tick of the filesystem's clock gets no stamp, because a second write
    // would leave the same time. A filesystem that keeps no nanoseconds ticks once a second.
    let now = clock_gettime(ClockId::RealtimeCoarse);
    let changed_this_tick =
        metadata.ctime() == now.tv_sec && [0, now.tv_nsec].contains(&metadata.ctime_nsec());
    FileEntry {
        path: encode(name),
        kind,
        mode: metadata.mode() & 0o7777,
        owner: (metadata.uid(), metadata.gid()),
        modified: (metadata.mtime(), metadata.mtime_nsec()),
        size: if metadata.is_file() { metadata.len() } else { 0 },
        target: metadata.is_symlink().then(|| encode(&fs::read_link(path).unwrap_or_default())),
        inode: (metadata.is_file() && metadata.nlink() > 1).then(|| metadata.ino()),
        stamp: (!changed_this_tick)
            .then(|| format!("{:x}.{:x}.{:x}", metadata.ino(), metadata.ctime(), metadata.ctime_nsec())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_comes_back_as_it_was() {
        for name in [&b"plain"[..], "日本 %\n".as_bytes(), b"\xff\xc3(", "\u{10ff41}".as_bytes()] {
            let path = Path::new(std::ffi::OsStr::from_bytes(name));
            assert_eq!(decode(&encode(path)), path);
        }
        assert_eq!(encode(Path::new("日本 %")), "日本 %");
    }
}
