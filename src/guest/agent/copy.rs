//! The guest's half of `torpor cp`: a file or a tree as a tar stream, in either direction.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use tar::{Archive, Builder, Entry, EntryType, Header};

use crate::Doing;

/// These trees are not entered, because the kernel generates their content and reading some of it never ends.
const KERNEL_TREES: [&str; 3] = ["/proc", "/sys", "/dev"];
const MAX_GENERATED_FILE: u64 = 16 << 20;

/// Writes one top-level entry, named after the last component of `path`.
pub fn pack(path: &Path, output: impl Write) -> io::Result<()> {
    let reading = |path: &Path| format!("cannot read {}", path.display());
    let metadata = fs::symlink_metadata(path).doing(reading(path))?;
    let path = match path.file_name() {
        Some(_) => path.to_owned(),
        None => path.canonicalize().doing(reading(path))?,
    };
    let name = PathBuf::from(path.file_name().unwrap_or("root".as_ref()));
    // Dropping a builder writes the archive's end marker, and a failed archive must not look complete.
    let mut archive = std::mem::ManuallyDrop::new(Builder::new(BufWriter::with_capacity(64 << 10, output)));
    if metadata.is_file() && (metadata.len() == 0 || path.starts_with("/sys")) {
        // The kernel's own files do not know their size.
        let mut content = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(MAX_GENERATED_FILE).read_to_end(&mut content))
            .doing(reading(&path))?;
        let mut header = header(&metadata);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, &name, &content[..])?;
    } else if metadata.is_file() || metadata.is_dir() || metadata.is_symlink() {
        let mut pending = vec![(path, name)];
        while let Some((path, name)) = pending.pop() {
            append(&mut archive, &path, &name, &mut pending).doing(reading(&path))?;
        }
    } else {
        return Err(io::Error::other(format!("{}: it is not a file, directory or link", reading(&path))));
    }
    archive.finish()?;
    archive.get_mut().flush()
}

fn header(metadata: &Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    header.set_mode(metadata.permissions().mode() & 0o7777);
    header
}

/// Appends one file, and adds a directory's children to `pending`. Sockets, pipes and devices are left out.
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
        archive.append_link(&mut header, name, fs::read_link(path)?)?;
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

/// Unpacks as `cp -r` copies: into `destination` if that is a directory, otherwise as `destination`.
pub fn unpack(input: impl Read, destination: &Path) -> io::Result<()> {
    let into_directory = destination.is_dir();
    let target_of = |name: &Path| {
        let mut parts = name.components().filter(|part| *part != Component::CurDir);
        if parts.clone().any(|part| !matches!(part, Component::Normal(_))) {
            return Err(io::Error::other(format!("the name {} leads out of the copy", name.display())));
        }
        if !into_directory {
            parts.next();
        }
        Ok(parts.fold(destination.to_owned(), |path, part| path.join(part)))
    };
    let mut archive = Archive::new(FailAtEnd(input));
    let mut created = Vec::new();
    for entry in archive.entries()? {
        let mut entry = entry?;
        let target = target_of(&entry.path()?)?;
        let mode = entry.header().mode()? & 0o7777;
        let mtime = entry.header().mtime()?;
        let written = match entry.header().entry_type() {
            EntryType::Directory if target.is_dir() => Ok(()),
            EntryType::Directory => fs::create_dir(&target)
                .map(|()| created.push(NewDirectory { path: target.clone(), mode, mtime })),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                // A destination that is a link is written through.
                let real = if target == destination { target.canonicalize().ok() } else { None };
                replace(real.as_ref().unwrap_or(&target), mtime, |staged| {
                    write_file(&mut entry, staged, mode)
                })
            }
            EntryType::Symlink => {
                let link = entry.link_name()?.unwrap_or_default();
                replace(&target, mtime, |staged| symlink(&link, staged))
            }
            EntryType::Link => {
                let original = target_of(&entry.link_name()?.unwrap_or_default())?;
                replace(&target, mtime, |staged| fs::hard_link(&original, staged))
            }
            _ => Ok(()),
        };
        written.doing(format_args!("cannot write {}", target.display()))?;
    }
    // This comes last, because filling a directory changes its time and needs its write permission.
    for NewDirectory { path, mode, mtime } in created.iter().rev() {
        let restored = set_mtime(path, *mtime).and(fs::set_permissions(path, Permissions::from_mode(*mode)));
        restored.doing(format_args!("cannot write {}", path.display()))?;
    }
    // Read the second half of the end marker too, so that the sender's last write succeeds.
    let _ = archive.into_inner().read_exact(&mut [0; 512]);
    Ok(())
}

fn write_file(entry: &mut Entry<impl Read>, path: &Path, mode: u32) -> io::Result<()> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let mut writer = BufWriter::with_capacity(64 << 10, &file);
    io::copy(entry, &mut writer)?;
    writer.flush()?;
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
    use std::os::unix::fs::MetadataExt;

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
