//! The guest's half of `torpor cp`: a file or a tree as a tar stream, in either direction.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, symlink};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use tar::{Archive, Builder, Entry, EntryType, Header};

use crate::Doing;

/// These trees are not entered, because the kernel generates their content and reading some of it never ends.
const KERNEL_TREES: [&str; 3] = ["/proc", "/sys", "/dev"];
const MAX_GENERATED_FILE: u64 = 16 << 20;
/// The mode bits that a new file takes from its original, before the umask. A directory may be sticky too.
const FILE_PERMISSIONS: u32 = 0o777;
const DIRECTORY_PERMISSIONS: u32 = 0o1777;
const OWNERS_PERMISSIONS: u32 = 0o700;
const BUFFER_BYTES: usize = 64 << 10;

/// Writes one top-level entry, named after the last component of `path`. If `path` is a link it is
/// followed, and no link inside it is.
pub fn pack(path: &Path, output: impl Write) -> io::Result<()> {
    let reading = |path: &Path| format!("cannot read {}", path.display());
    let name = name_of_copy(path);
    let path = path.canonicalize().doing(reading(path))?;
    let metadata = fs::metadata(&path).doing(reading(&path))?;
    // Dropping a builder writes the archive's end marker, and a failed archive must not look complete.
    let mut archive =
        std::mem::ManuallyDrop::new(Builder::new(BufWriter::with_capacity(BUFFER_BYTES, output)));
    if metadata.is_file() && (metadata.len() == 0 || path.starts_with("/sys")) {
        // The kernel's own files do not know their size.
        let mut content = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(MAX_GENERATED_FILE).read_to_end(&mut content))
            .doing(reading(&path))?;
        let mut header = header(&metadata);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, &name, &content[..])?;
    } else if metadata.is_file() || metadata.is_dir() {
        let mut pending = vec![(path, name)];
        while let Some((path, name)) = pending.pop() {
            append(&mut archive, &path, &name, &mut pending).doing(reading(&path))?;
        }
    } else {
        return Err(io::Error::other(format!("{}: it is not a file or a directory", reading(&path))));
    }
    archive.finish()?;
    archive.get_mut().flush()
}

/// `dir/.`, `..` and `/` have no name of their own, and `.` says that their contents are copied.
fn name_of_copy(path: &Path) -> PathBuf {
    let last = path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty());
    match path.file_name() {
        Some(name) if last == Some(name.as_bytes()) => name.into(),
        _ => ".".into(),
    }
}

fn header(metadata: &Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    header.set_mode(metadata.permissions().mode() & 0o7777);
    header
}

/// Appends one file, and adds a directory's children to `pending`. A socket, pipe or device is only
/// named, so that the receiver can say that it was skipped.
fn append(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    pending: &mut Vec<(PathBuf, PathBuf)>,
) -> io::Result<()> {
    let metadata = match fs::symlink_metadata(path) {
        // The file was deleted after its directory was listed.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        outcome => outcome?,
    };
    let mut header = header(&metadata);
    if metadata.is_symlink() {
        let target = fs::read_link(path)?;
        // `append_link` would tidy up a target that fits the header, such as `a//b`.
        match header.set_link_name_literal(target.as_os_str().as_bytes()) {
            Ok(()) => archive.append_data(&mut header, name, io::empty())?,
            Err(_too_long) => archive.append_link(&mut header, name, target)?,
        }
    } else if metadata.is_file() {
        let mut content = File::open(path)?.take(metadata.len());
        archive.append_data(&mut header, name, &mut content)?;
        if content.limit() > 0 {
            return Err(io::Error::other("it shrank while it was being copied"));
        }
    } else if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())?;
        if !KERNEL_TREES.iter().any(|tree| path == Path::new(tree)) {
            let mut children =
                fs::read_dir(path)?.map(|child| Ok(child?.file_name())).collect::<io::Result<Vec<_>>>()?;
            children.sort();
            pending.extend(children.iter().rev().map(|child| (path.join(child), name.join(child))));
        }
    } else {
        header.set_entry_type(EntryType::Fifo);
        header.set_size(0);
        archive.append_data(&mut header, name, io::empty())?;
    }
    Ok(())
}

/// A reader for which the end of input is an error. An archive ends with a marker, so a whole one never
/// gets there.
struct FailAtEnd<R>(R);

impl<R: Read> Read for FailAtEnd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(io::Error::other("the copy was cut off")),
            count => Ok(count),
        }
    }
}

/// A directory whose mode and time are set once it has been filled.
struct NewDirectory {
    path: PathBuf,
    mode: u32,
    mtime: u64,
}

impl NewDirectory {
    fn finish(&self) -> io::Result<()> {
        set_mtime(&self.path, self.mtime)?;
        let lent = OWNERS_PERMISSIONS & !self.mode;
        if lent == 0 {
            return Ok(());
        }
        fs::set_permissions(&self.path, Permissions::from_mode(self.path.metadata()?.mode() & !lent))
    }
}

/// Unpacks as `cp -r` copies: into `destination` if that is a directory, otherwise as `destination`. The
/// name of each entry that is skipped goes to stdout, ended by a NUL.
pub fn unpack(input: impl Read, destination: &Path) -> io::Result<()> {
    let into_directory = destination.is_dir();
    // How many components at the start of each name stand for `destination` itself.
    let mut replaced_parts = None;
    let mut archive = Archive::new(FailAtEnd(input));
    let mut created = Vec::new();
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let replaces_name = !into_directory && name.file_name().is_some();
        let replaced_parts = *replaced_parts.get_or_insert(usize::from(replaces_name));
        let target = target_of(&name, replaced_parts, destination)?;
        let mode = entry.header().mode()?;
        let mtime = entry.header().mtime()?;
        let written = match entry.header().entry_type() {
            EntryType::Directory if target.is_dir() => Ok(()),
            EntryType::Directory => DirBuilder::new()
                .mode(mode & DIRECTORY_PERMISSIONS | OWNERS_PERMISSIONS)
                .create(&target)
                .map(|()| created.push(NewDirectory { path: target.clone(), mode, mtime })),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                // A destination that is a link is written through.
                let real = if target == destination { target.canonicalize().ok() } else { None };
                let real = real.as_ref().unwrap_or(&target);
                let old = fs::symlink_metadata(real).ok().filter(Metadata::is_file);
                replace(real, mtime, |staged| write_file(&mut entry, staged, mode, old))
            }
            EntryType::Symlink => {
                let link = entry.link_name()?.unwrap_or_default();
                replace(&target, mtime, |staged| symlink(&link, staged))
            }
            EntryType::Link => {
                let original = entry.link_name()?.unwrap_or_default();
                let original = target_of(&original, replaced_parts, destination)?;
                replace(&target, mtime, |staged| fs::hard_link(&original, staged))
            }
            _ => io::stdout().write_all(&[name.as_os_str().as_bytes(), b"\0"].concat()),
        };
        written.doing(format_args!("cannot write {}", target.display()))?;
    }
    // This comes last, because filling a directory changes its time and needs its write permission.
    for directory in created.iter().rev() {
        directory.finish().doing(format_args!("cannot write {}", directory.path.display()))?;
    }
    // Read the second half of the end marker too, so that the sender's last write succeeds.
    let _ = archive.into_inner().read_exact(&mut [0; 512]);
    io::stdout().flush()
}

fn target_of(name: &Path, replaced_parts: usize, destination: &Path) -> io::Result<PathBuf> {
    let parts = name.components().filter(|part| *part != Component::CurDir);
    if parts.clone().any(|part| !matches!(part, Component::Normal(_))) {
        return Err(io::Error::other(format!("the name {} leads out of the copy", name.display())));
    }
    Ok(parts.skip(replaced_parts).fold(destination.to_owned(), |path, part| path.join(part)))
}

/// Writes a file, with a hole for each run of zeros. It takes the owner and mode of the `old` file that it
/// is to replace.
fn write_file(entry: &mut Entry<impl Read>, path: &Path, mode: u32, old: Option<Metadata>) -> io::Result<()> {
    static ZEROS: [u8; 4096] = [0; _];
    let first_mode = if old.is_some() { 0o600 } else { mode & FILE_PERMISSIONS };
    let mut file = File::options().write(true).create_new(true).mode(first_mode).open(path)?;
    let mut piece = Vec::with_capacity(BUFFER_BYTES);
    while entry.take(BUFFER_BYTES as u64).read_to_end(&mut piece)? > 0 {
        if piece.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()]) {
            let end = file.seek(io::SeekFrom::Current(piece.len() as i64))?;
            file.set_len(end)?;
        } else {
            file.write_all(&piece)?;
        }
        piece.clear();
    }
    let Some(old) = old else { return Ok(()) };
    // Only root can give a file away. A file that changes hands must not run as its new owner.
    let mode = match fchown(&file, Some(old.uid()), Some(old.gid())) {
        Ok(()) => old.mode(),
        Err(_) => old.mode() & FILE_PERMISSIONS,
    };
    file.set_permissions(Permissions::from_mode(mode))
}

/// Makes the new file beside the old, so that a failure leaves the old one whole.
fn replace(target: &Path, mtime: u64, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    match fs::symlink_metadata(target) {
        Ok(old) if old.is_dir() => return Err(io::Error::other("it is a directory")),
        Ok(old) if !old.is_file() && !old.is_symlink() => {
            return Err(io::Error::other("it is a special file"));
        }
        _ => {}
    }
    let staged = target.with_file_name(format!(".torpor-copy-{}", std::process::id()));
    let _ = fs::remove_file(&staged);
    let outcome =
        make(&staged).and_then(|()| set_mtime(&staged, mtime)).and_then(|()| fs::rename(&staged, target));
    if outcome.is_err() {
        let _ = fs::remove_file(&staged);
    }
    outcome
}

fn set_mtime(path: &Path, mtime: u64) -> io::Result<()> {
    let time = Timespec { tv_sec: mtime as i64, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed(path: &Path) -> Vec<u8> {
        let mut archive = Vec::new();
        pack(path, &mut archive).unwrap();
        archive
    }

    #[test]
    fn a_tree_arrives_with_its_modes_times_and_links_as_cp_would_place_it() {
        let root = tempfile::tempdir().unwrap();
        let tree = root.path().join("tree");
        let copy = root.path().join("copy");
        let long = "n".repeat(150);
        fs::create_dir_all(tree.join("sub")).unwrap();
        fs::write(tree.join("sub").join(&long), "text").unwrap();
        fs::set_permissions(tree.join("sub").join(&long), Permissions::from_mode(0o751)).unwrap();
        symlink("../nowhere", tree.join("link")).unwrap();
        set_mtime(&tree.join("sub"), 1_000_000).unwrap();
        for placed in [copy.clone(), copy.join("tree")] {
            unpack(&packed(&tree)[..], &copy).unwrap();
            assert_eq!(fs::read(placed.join("sub").join(&long)).unwrap(), b"text");
            assert_eq!(fs::metadata(placed.join("sub").join(&long)).unwrap().mode() & 0o7777, 0o751);
            assert_eq!(fs::metadata(placed.join("sub")).unwrap().mtime(), 1_000_000);
            assert_eq!(fs::read_link(placed.join("link")).unwrap(), Path::new("../nowhere"));
        }
    }

    #[test]
    fn a_copy_that_is_cut_off_fails_and_leaves_the_old_file_whole() {
        let root = tempfile::tempdir().unwrap();
        let new = root.path().join("new");
        let old = root.path().join("old");
        fs::write(&new, [7; 2048]).unwrap();
        fs::write(&old, "precious").unwrap();
        let archive = packed(&new);
        for cut in [0, 100, 512, 1024, 2559] {
            assert!(unpack(&archive[..cut], &old).unwrap_err().to_string().contains("cut off"));
            assert_eq!(fs::read(&old).unwrap(), b"precious");
            assert_eq!(fs::read_dir(root.path()).unwrap().count(), 2);
        }
        assert!(unpack(&archive[..2560], &old).is_err(), "the end marker is missing");
    }
}
