//! `torpor-guest files`: lists, reads, compares and restores files for the host, in an image with no tools.

mod entry;
pub mod journal;
mod observe;
mod restore;
mod sparse;
mod survey;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use self::entry::{decode, describe, walk};
use crate::wire::{FileKind, FileReply, FileRequest, Find, LARGEST_PIECE, SQLITE_MAGIC, Want};
use crate::{Doing, wire};

pub fn serve(input: impl AsFd, output: impl Write) -> io::Result<()> {
    // The only buffer is this one, so it is known whether a request is waiting.
    let mut input = BufReader::new(File::from(input.as_fd().try_clone_to_owned()?));
    let mut output = BufWriter::with_capacity(LARGEST_PIECE, output);
    let mut tree = restore::Tree::default();
    let mut mark = None;
    let mut upper = None;
    let mut observed = None;
    let mut line = Vec::new();
    while input.read_until(b'\n', &mut line)? > 0 {
        match serde_json::from_slice(&line).doing("the request is malformed")? {
            FileRequest::List(root) => {
                let root = decode(&root);
                walk(&root, &mut |path, metadata| {
                    let name = path.strip_prefix(&root).unwrap_or(path);
                    reply(&mut output, &FileReply::Entry(describe(path, name, metadata)))
                })?;
                tree = restore::Tree::at(root);
                reply(&mut output, &FileReply::Done)?;
            }
            FileRequest::Changes { root, since, next } => {
                journal::list_changes(&decode(&root), since, next, &mut output)?;
                reply(&mut output, &FileReply::Done)?;
            }
            FileRequest::Read { paths, mut want, sparse } => {
                for (path, find) in paths {
                    read(&decode(&path), find, &mut want, sparse, &mut output)
                        .doing(format_args!("cannot read {path}"))?;
                }
            }
            FileRequest::Mark => {
                let upper = match &mut upper {
                    Some(upper) => upper,
                    None => upper.insert(survey::reach_upper_directory()?),
                };
                mark = Some(survey::Mark::now(upper)?);
                reply(&mut output, &FileReply::Done)?;
            }
            FileRequest::Compare { limit } => {
                let mark = mark.take().ok_or_else(|| io::Error::other("nothing was marked"))?;
                let (paths, more) = mark.compare(limit)?;
                reply(&mut output, &FileReply::Touched { paths, more })?;
            }
            FileRequest::Observe => {
                if !input.buffer().is_empty() {
                    return Err(io::Error::other("a request came before the watching had started"));
                }
                match observe::Observer::start() {
                    Ok(observer) => {
                        reply(&mut output, &FileReply::Done)?;
                        output.flush()?;
                        observed = Some(observer.watch_until(input.get_ref().as_fd())?);
                    }
                    Err(error) => reply(&mut output, &FileReply::Unsupported(error.to_string()))?,
                }
            }
            FileRequest::Observed => {
                let observed = observed.take().ok_or_else(|| io::Error::other("nothing was observed"))?;
                reply(&mut output, &FileReply::Observed(observed))?;
            }
            FileRequest::Put(entry) => {
                tree.put(&entry, &mut input).doing(format_args!("cannot write {}", entry.path))?
            }
            FileRequest::PutSparse { entry, data } => {
                tree.put_file(&entry, &data, &mut input).doing(format_args!("cannot write {}", entry.path))?
            }
            FileRequest::Link { path, original } => {
                tree.link(&path, &original).doing(format_args!("cannot write {path}"))?;
            }
            FileRequest::Remove(path) => tree.remove(&path).doing(format_args!("cannot remove {path}"))?,
            FileRequest::Flush => reply(&mut output, &FileReply::Done)?,
        }
        output.flush()?;
        line.clear();
    }
    Ok(())
}

fn reply(output: &mut impl Write, reply: &FileReply) -> io::Result<()> {
    output.write_all(&wire::json(reply))?;
    output.write_all(b"\n")
}

fn locate(path: &Path, find: Find) -> Option<PathBuf> {
    match find {
        Find::Exact => Some(path.into()),
        Find::Followed => path.canonicalize().ok(),
        Find::Program => {
            let search_path = std::env::var_os("PATH")?;
            let mut candidates = std::env::split_paths(&search_path).map(|directory| directory.join(path));
            candidates.find(|candidate| candidate.is_file())?.canonicalize().ok()
        }
    }
}

fn read(path: &Path, find: Find, want: &mut Want, sparse: bool, output: &mut impl Write) -> io::Result<()> {
    let found = locate(path, find).and_then(|path| Some((fs::symlink_metadata(&path).ok()?, path)));
    let Some((mut metadata, path)) = found else { return reply(output, &FileReply::Absent) };
    let mut limit = want.content;
    let (content, size): (Box<dyn Read>, u64) = if metadata.is_file() {
        // It may have been replaced, even by a pipe, since it was examined.
        let file =
            match File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&path) {
                Err(error) if entry::has_gone(&error) => return reply(output, &FileReply::Absent),
                opened => opened?,
            };
        metadata = file.metadata()?;
        let mut start = [0; SQLITE_MAGIC.len()];
        if want.database > limit && file.read_exact_at(&mut start, 0).is_ok() && start == SQLITE_MAGIC {
            limit = want.database;
        }
        if sparse && !want.digest && sparse::has_holes(&metadata) && metadata.len() <= limit.min(want.total) {
            want.total -= metadata.len();
            reply(output, &FileReply::Entry(describe(&path, &path, &metadata)))?;
            sparse::send(&file, metadata.len(), output)?;
            return reply(output, &FileReply::Read(None));
        }
        (Box::new(file), if metadata.is_file() { metadata.len() } else { 0 })
    } else if metadata.is_dir() && (want.digest || limit.min(want.total) > 0) {
        let mut names = Vec::from_iter(fs::read_dir(&path)?.flatten().map(|child| child.file_name()));
        names.sort();
        let names = Vec::from_iter(names.iter().flat_map(|name| name.as_bytes().iter().copied().chain([0])));
        let size = names.len() as u64;
        (Box::new(io::Cursor::new(names)), size)
    } else {
        (Box::new(io::empty()), 0)
    };
    let entry = describe(&path, &path, &metadata);
    let has_content = matches!(entry.kind, FileKind::File | FileKind::Directory);
    reply(output, &FileReply::Entry(entry))?;

    let sends_content = size <= limit.min(want.total);
    if sends_content {
        want.total -= size;
    }
    let mut hasher = (want.digest && has_content).then(blake3::Hasher::new);
    let mut content = content.take(if sends_content || want.digest { size } else { 0 });
    let mut piece = vec![0; size.min(LARGEST_PIECE as u64) as usize];
    while let count @ 1.. = content.read(&mut piece)? {
        if let Some(hasher) = &mut hasher {
            hasher.update(&piece[..count]);
        }
        if sends_content {
            reply(output, &FileReply::Piece(count))?;
            output.write_all(&piece[..count])?;
        }
    }
    reply(output, &FileReply::Read(hasher.map(|hasher| hasher.finalize().to_string())))
}
