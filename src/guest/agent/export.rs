//! `torpor-guest export`: the guest's root filesystem as a tar stream, from which the host makes an image.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::mem::ManuallyDrop;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use crate::Doing;

/// These are exported empty. The last three are the stores of container engines, whose layers only work
/// on the disk that they were written to.
const LEFT_EMPTY: [&str; 7] = [
    "./dev",
    "./proc",
    "./sys",
    "./tmp",
    "./var/lib/containerd",
    "./var/lib/containers/storage",
    "./var/lib/docker",
];
/// This process opens no terminal, so it can spare this directory.
const MOUNT_POINT: &str = "/dev/pts";
/// The most that Linux allows for an attribute's value, or for a file's list of them.
const ATTRIBUTE_BYTES: usize = 64 << 10;

pub fn export(output: impl Write) -> io::Result<()> {
    // A copy of the root's mount has nothing mounted on it, so no other filesystem is ever touched. One
    // that is served by a frozen process would never answer.
    crate::enter_private_mount_namespace()?;
    rustix::mount::mount_bind("/", MOUNT_POINT).doing("cannot open the root filesystem")?;
    std::env::set_current_dir(MOUNT_POINT)?;
    let mut export = Export {
        // Dropping a builder writes the archive's end marker, and a failed archive must not look complete.
        archive: ManuallyDrop::new(Builder::new(BufWriter::with_capacity(64 << 10, output))),
        first_names: HashMap::new(),
        buffer: vec![0; ATTRIBUTE_BYTES],
    };
    let mut pending = vec![PathBuf::from(".")];
    while let Some(path) = pending.pop() {
        let children = export.add(&path).doing(format_args!("cannot read {}", path.display()))?;
        pending.extend(children.into_iter().rev());
    }
    export.archive.finish()?;
    export.archive.get_mut().flush()
}

struct Export<W: Write> {
    archive: ManuallyDrop<Builder<W>>,
    /// The first name seen for each file that has several, by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
}

impl<W: Write> Export<W> {
    /// Appends one file, and returns what is inside it, in order. Sockets are left out.
    fn add(&mut self, path: &Path) -> io::Result<Vec<PathBuf>> {
        let metadata = fs::symlink_metadata(path)?;
        if metadata.file_type().is_socket() {
            return Ok(Vec::new());
        }
        self.append(path, &metadata)?;
        if !metadata.is_dir() || LEFT_EMPTY.iter().any(|empty| path == Path::new(empty)) {
            return Ok(Vec::new());
        }
        let mut children =
            fs::read_dir(path)?.map(|child| Ok(child?.path())).collect::<io::Result<Vec<_>>>()?;
        children.sort();
        Ok(children)
    }

    fn append(&mut self, path: &Path, metadata: &Metadata) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        if metadata.is_symlink() {
            return self.archive.append_link(&mut header, path, fs::read_link(path)?);
        }
        if metadata.is_file() && metadata.nlink() > 1 {
            let first =
                self.first_names.entry((metadata.dev(), metadata.ino())).or_insert_with(|| path.into());
            if first != path {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                return self.archive.append_link(&mut header, path, first);
            }
        }
        self.append_attributes(path)?;
        if !metadata.is_file() {
            header.set_device_major(rustix::fs::major(metadata.rdev()))?;
            header.set_device_minor(rustix::fs::minor(metadata.rdev()))?;
            return self.archive.append_data(&mut header, path, io::empty());
        }
        let mut content = File::open(path)?.take(metadata.len());
        self.archive.append_data(&mut header, path, &mut content)?;
        if content.limit() > 0 {
            return Err(io::Error::other("it shrank while it was being read"));
        }
        Ok(())
    }

    /// Extended attributes go in a record before their file. Among them are a program's capabilities.
    fn append_attributes(&mut self, path: &Path) -> io::Result<()> {
        let length = rustix::fs::llistxattr(path, &mut self.buffer[..]).unwrap_or(0);
        let names = String::from_utf8_lossy(&self.buffer[..length]).into_owned();
        let mut attributes = Vec::new();
        for name in names.split_terminator('\0') {
            if let Ok(length) = rustix::fs::lgetxattr(path, name, &mut self.buffer[..]) {
                attributes.push((format!("SCHILY.xattr.{name}"), self.buffer[..length].to_vec()));
            }
        }
        self.archive.append_pax_extensions(attributes.iter().map(|(key, value)| (key.as_str(), &value[..])))
    }
}
